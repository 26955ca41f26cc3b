"""The filters, with no sort: each is a cutoff, found by a search over the values that the format can hold.

A rank numbers those values in order. One pass over the row measures what lies at or above each of several pivots.
"""

import triton
import triton.language as tl

from mdm_kernels._core.limits import TIE_SLACK
from mdm_kernels.backends._triton._language import INF, any_of, jit, steps
from mdm_kernels.backends._triton._records import Call
from mdm_kernels.backends._triton._rows import (
    CUTOFFS,
    LOG2_E,
    Row,
    Tilt,
    may_exclude,
    nothing,
    open_rows,
    program_entries,
    read_allowed,
    row_array,
    tilted,
    weight,
)

#: min-p's cutoff is a hair low, so that a token right on it stays however the device's log rounds.
MIN_P_STRETCH = tl.constexpr(1 + TIE_SLACK)  # fault: min-p-slack

# What a search measures.
COUNT = tl.constexpr(0)
ROUGH_MASS = tl.constexpr(1)
EXACT_MASS = tl.constexpr(2)

#: After the hints, each pass with 8 pivots or more leaves at most a ninth of the ranks, and 9^21 > 2^64.
MOST_PASSES = tl.constexpr(23)


@triton.constexpr_function
def _spare_bits(plan: tl.constexpr) -> int:
    """The low bits of a float32 that are always zero."""
    return {"fp16": 13, "bf16": 16}.get(plan.format, 0)


@jit
def _value(rank: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    if PLAN.format == "fp64":
        size = tl.abs(rank).to(tl.float64, bitcast=True)
    else:
        size = (tl.abs(rank) << _spare_bits(PLAN)).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -size, size)


@jit
def _rank(value: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The lowest rank whose value is at least this float64."""
    if PLAN.format == "fp64":
        size = tl.abs(value).to(tl.int64, bitcast=True)
    else:
        size = (tl.abs(value).to(tl.float32).to(tl.int32, bitcast=True) >> _spare_bits(PLAN)).to(tl.int64)
    rank = tl.where(value < 0, -size, size)
    return rank + (_value(rank, PLAN).to(tl.float64) < value).to(tl.int64)


@jit
def _tile(call: Call, row: Row, first: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """[rows, abreast * block]."""
    columns = first + tl.arange(0, PLAN.abreast * PLAN.block)[None, :]
    excluding = may_exclude(call, first, first + PLAN.abreast * PLAN.block)
    return read_allowed(call, row, columns, excluding, PLAN)


@jit
def _top(call: Call, row: Row, PLAN: tl.constexpr) -> tl.tensor:
    top = _tile(call, row, call.vocabulary * 0, PLAN)
    for first in steps(PLAN.abreast * PLAN.block, call.vocabulary, PLAN.abreast * PLAN.block):
        top = tl.maximum(top, _tile(call, row, first, PLAN))
    top = tl.max(top, 1).to(tl.float64)
    return tl.where((top > nothing(PLAN)) & (top < INF), top, 1.0)  # Any cutoff will do for an invalid row.


@jit
def _amounts(x: tl.tensor, tilt: Tilt, WHAT: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    if WHAT == COUNT:
        amounts = tl.full(x.shape, 1, tl.int32)
    elif WHAT == EXACT_MASS:
        amounts = weight(x.to(tl.float64), tilt, PLAN)
    else:
        top = tilt.top.to(x.dtype)
        rate = (tilt.inverse * (1.0 if PLAN.weights else LOG2_E)).to(tl.float32)
        powers = tl.log2((x / top).to(tl.float32)) if PLAN.weights else (x - top).to(tl.float32)
        amounts = tl.where(x >= tilt.cutoff.to(x.dtype), tl.exp2(powers * rate), 0.0)
    return amounts


@jit
def _measure(
    call: Call, row: Row, tilt: Tilt, pivots: tl.tensor, WHAT: tl.constexpr, PLAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What lies at or above each of the [rows, n] values, and the whole. Threads keep their own sums until the end."""
    SUMS: tl.constexpr = tl.int32 if WHAT == COUNT else tl.float64 if WHAT == EXACT_MASS else tl.float32
    TOTALS: tl.constexpr = tl.int32 if WHAT == COUNT else tl.float64
    above = tl.full((PLAN.rows, PLAN.pivots, PLAN.block), 0, SUMS)
    whole = tl.full((PLAN.rows, PLAN.block), 0, SUMS)
    for first in steps(0, call.vocabulary, PLAN.abreast * PLAN.block):
        flat = _tile(call, row, first, PLAN)
        x = tl.reshape(flat, (PLAN.rows, PLAN.abreast, PLAN.block))
        amounts = tl.reshape(_amounts(flat, tilt, WHAT, PLAN), x.shape)
        above += tl.sum(tl.where(x[:, None, :, :] >= pivots[:, :, None, None], amounts[:, None, :, :], 0), 2)
        whole += tl.sum(amounts, 1)
    return tl.sum(above.to(TOTALS), 2), tl.sum(whole.to(TOTALS), 1)


@jit
def _search(call: Call, row: Row, tilt: Tilt, hints: tl.tensor, WHAT: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    """The highest rank at or above which the row has enough. `hints` are the first pivots, and affect only the time."""
    wanted = row.live & (row.filters.top_k > 0 if WHAT == COUNT else row.filters.top_p < 1)
    high = _rank(tilt.top, PLAN)
    low = tl.where(wanted[:, None], tl.minimum(_rank(tl.maximum(tilt.cutoff, nothing(PLAN)), PLAN), high), high)
    pivots = tl.minimum(tl.maximum(hints, low), high)
    unsettled = tl.max((low < high).to(tl.int32))
    for _ in steps(0, unsettled * MOST_PASSES, 1):
        if unsettled != 0:
            above, whole = _measure(call, row, tilt, _value(pivots, PLAN), WHAT, PLAN)
            if WHAT == COUNT:
                enough = above >= row.filters.top_k[:, None]
            else:
                target = (whole * row.filters.top_p)[:, None]
                enough = tl.where(call.law.drop_crossing != 0, above > target, above >= target)
            low = tl.max(tl.where(enough, pivots, low), 1)[:, None]
            high = tl.maximum(tl.min(tl.where(enough, high, pivots - 1), 1)[:, None], low)
            width = (high - low).to(tl.uint64)  # float64's ranks span more than 2^63.
            strides = (width // (PLAN.pivots + 1) + 1) * (tl.arange(0, PLAN.pivots)[None, :] + 1).to(tl.uint64)
            pivots = low + tl.minimum(strides, width).to(tl.int64)
            unsettled = tl.max((low < high).to(tl.int32))
    return low


@jit
def _top_p(call: Call, row: Row, tilt: Tilt, hints: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Float32 finds a guess. Float64 has the last word, in one pass if the guess is right."""
    guess = _search(call, row, tilt, hints, ROUGH_MASS, PLAN)
    place = tl.arange(0, PLAN.pivots)[None, :].to(tl.int64)
    stride = 1 << tl.minimum((place >> 1) * (12 if PLAN.format == "fp64" else 5), 48)
    near = tl.where((place & 1) == 0, guess + stride, guess + 1 - stride)
    rank = _search(call, row, tilt, near, EXACT_MASS, PLAN)  # fault: top-p-in-float64
    return rank + (call.law.drop_crossing != 0).to(tl.int64)


@jit
def _min_p(row: Row, tilt: Tilt, PLAN: tl.constexpr) -> tl.tensor:
    min_p = row.filters.min_p[:, None]
    fall = row.temperature[:, None] * MIN_P_STRETCH * tl.log(min_p)
    return _rank(tilt.top * tl.where(tilt.plain, min_p, tl.exp(fall)) if PLAN.weights else tilt.top + fall, PLAN)


@jit
def _cutoff(call: Call, row: Row, PLAN: tl.constexpr) -> tl.tensor:
    filters = row.filters
    top = _top(call, row, PLAN)
    tilt = tilted(top, row.temperature, tl.full(top.shape, -INF, tl.float64))
    rank = _rank(tilt.cutoff, PLAN)
    # Most cutoffs lie within 14 nats of the top.
    falls = (tl.arange(0, PLAN.pivots)[None, :] + 1).to(tl.float64) * (-14.0 / PLAN.pivots)
    hints = _rank(tilt.top * tl.exp(falls) if PLAN.weights else tilt.top + falls, PLAN)
    if any_of(filters.top_k > 0):
        rank = tl.where(filters.top_k[:, None] > 0, _search(call, row, tilt, hints, COUNT, PLAN), rank)
    if any_of(filters.top_p < 1):
        seen = tl.where(call.law.top_p_first != 0, -INF, _value(rank, PLAN).to(tl.float64))
        tilt_seen = Tilt(tilt.top, tilt.boost, tilt.inverse, tilt.plain, seen)
        rank = tl.where(filters.top_p[:, None] < 1, tl.maximum(rank, _top_p(call, row, tilt_seen, hints, PLAN)), rank)
    if any_of(filters.min_p > 0):
        rank = tl.where(filters.min_p[:, None] > 0, tl.maximum(rank, _min_p(row, tilt, PLAN)), rank)
    return tl.minimum(tl.reshape(_value(rank, PLAN).to(tl.float64), top.shape), top)


@jit
def find_cutoffs(call: Call, PLAN: tl.constexpr) -> None:
    entry = program_entries(call, PLAN)
    if any_of(entry.live):
        cutoff = _cutoff(call, open_rows(call, entry, PLAN), PLAN)
        tl.store(row_array(call, CUTOFFS, entry.slot, tl.float64), cutoff, entry.live)
