"""The filters, with no sort: each is a cutoff, found by a search over the values that the row's format can hold.

A *rank* numbers those values in order. A pass measures what lies at or above each of several pivots, and so narrows a
bracket of ranks. It passes over the tiles that a first scan has found to lie wholly below the bracket.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mdm_kernels._core.limits import TIE_SLACK
from mdm_kernels.backends._triton._language import INF, INTERPRETED, any_of, jit, steps
from mdm_kernels.backends._triton._reader import may_exclude, nothing
from mdm_kernels.backends._triton._records import Call
from mdm_kernels.backends._triton._rows import (
    CUTOFFS,
    LOG2_E,
    TOP,
    Row,
    Tilt,
    block_count,
    field,
    is_valid,
    open_rows,
    program_entries,
    read_columns,
    read_exactly,
    row_array,
    tilted,
    weight,
)
from mdm_kernels.backends._triton._scan import fast_weights
from mdm_kernels.backends._triton._summaries import block_scale, row_mass, sums_hold

#: min-p's cutoff is a hair low, so that a token right on it stays however the device's log rounds.
MIN_P_STRETCH = tl.constexpr(1 + TIE_SLACK)  # fault: min-p-slack
#: The relative error of a float32 mass against the scan's total. docs/internals/triton.md derives it.
MASS_ERROR = tl.constexpr(24 * 2.0**-24)  # fault: mass-error

# What a search measures.
COUNT = tl.constexpr(0)
ROUGH_MASS = tl.constexpr(1)
EXACT_MASS = tl.constexpr(2)

PIVOTS = tl.constexpr(32 if INTERPRETED.value else 8)
#: The first passes space their pivots evenly by value, over at most 14 nats. Each later one leaves at most an eighth of
#: the ranks, and 8^22 > 2^64.
PASSES_BY_VALUE = tl.constexpr(4)
MOST_PASSES = tl.constexpr(PASSES_BY_VALUE.value + 22)


class Measured(NamedTuple):
    above: Any  # At or above each pivot.
    whole: Any
    least: Any  # The least and the greatest value within the bracket.
    greatest: Any


@triton.constexpr_function
def _spare_bits(plan: tl.constexpr) -> int:
    """The low bits of a float32 that are always zero."""
    return {"float16": 13, "bfloat16": 16}.get(plan.format, 0)


@jit
def _value(rank: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    if PLAN.wide:
        size = tl.abs(rank).to(tl.float64, bitcast=True)
    else:
        size = (tl.abs(rank) << _spare_bits(PLAN)).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -size, size)


@jit
def _rank(value: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The lowest rank whose value is at least this one."""
    if PLAN.wide:
        size = tl.abs(value).to(tl.int64, bitcast=True)
    else:
        size = (tl.abs(value).to(tl.float32).to(tl.int32, bitcast=True) >> _spare_bits(PLAN)).to(tl.int64)
    rank = tl.where(value < 0, -size, size)
    return rank + (_value(rank, PLAN) < value).to(tl.int64)


@jit
def _tops(call: Call, row: Row, first: tl.tensor, TOKENS: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    """[rows, n]: the tops of the blocks that hold these tokens. A short row is one block."""
    if PLAN.surveyed:
        blocks = first // PLAN.block + tl.arange(0, TOKENS // PLAN.block)[None, :]
        tops = tl.load(field(row.summary[:, None], TOP, blocks, PLAN), blocks < block_count(call, PLAN), other=-INF)
    else:
        tops = tl.max(read_exactly(call, row, tl.arange(0, PLAN.block)[None, :], PLAN), 1)[:, None]
    return tops


@jit
def _measure(
    call: Call,
    row: Row,
    tilt: Tilt,
    pivots: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    WHAT: tl.constexpr,
    PLAN: tl.constexpr,
) -> Measured:
    """Threads keep their own sums until the end."""
    # A thread has 8 tokens at a time, or 4 where they take two registers each.
    EACH: tl.constexpr = 1 if not PLAN.surveyed else 4 if PLAN.wide or WHAT == EXACT_MASS else 8
    TILE: tl.constexpr = EACH * PLAN.lanes
    SUMS: tl.constexpr = tl.int32 if WHAT == COUNT else tl.float64
    above = tl.full((PLAN.rows, PIVOTS, PLAN.lanes), 0, SUMS)
    whole = tl.full((PLAN.rows, PLAN.lanes), 0, SUMS)
    least = tl.full(whole.shape, INF, low.dtype)
    greatest = -least
    floor = tilt.cutoff if WHAT == EXACT_MASS else low
    for first in steps(0, call.vocabulary, TILE):
        if not PLAN.surveyed or any_of(_tops(call, row, first, TILE, PLAN) >= floor):
            columns = first + tl.arange(0, TILE)[None, :]
            x = read_columns(call, row, columns, may_exclude(call, first, first + TILE), PLAN)
            if WHAT == COUNT:
                amounts = tl.full(x.shape, 1, tl.int32)
            elif WHAT == EXACT_MASS:
                amounts = weight(x.to(tl.float64), tilt, PLAN)
            else:
                amounts, _ = fast_weights(x, tilt.top.to(x.dtype), LOG2_E.value / row.temperature[:, None])
            x = tl.reshape(x, (PLAN.rows, EACH, PLAN.lanes))
            amounts = tl.reshape(amounts, x.shape)
            above += tl.sum(tl.where(x[:, None, :, :] >= pivots[:, :, None, None], amounts[:, None, :, :], 0), 2)
            whole += tl.sum(amounts, 1)
            least = tl.minimum(least, tl.min(tl.where((x >= low[:, :, None]) & (x > nothing(PLAN)), x, INF), 1))
            greatest = tl.maximum(greatest, tl.max(tl.where(x <= high[:, :, None], x, -INF), 1))
    return Measured(
        tl.sum(above, 2), tl.sum(whole, 1)[:, None], tl.min(least, 1)[:, None], tl.max(greatest, 1)[:, None]
    )


@jit
def _pivots(low: tl.tensor, high: tl.tensor, by_value: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Ranks in (low, high]. The first is just above `low`, which is often the answer."""
    place = tl.arange(0, PIVOTS)[None, :]
    stride = (high - low).to(tl.uint64) // PIVOTS  # float64's ranks span more than 2^63.
    pivots = low + (stride * place.to(tl.uint64)).to(tl.int64) + place + 1
    if by_value and not PLAN.weights:
        end = _value(high, PLAN)
        start = tl.maximum(_value(low, PLAN), end - 14.0)
        pivots = _rank(start + (end - start) * (place.to(end.dtype) / PIVOTS), PLAN)
    return tl.minimum(tl.maximum(pivots, low + 1), high)


@jit
def _search(
    call: Call,
    row: Row,
    tilt: Tilt,
    low: tl.tensor,
    high: tl.tensor,
    target: tl.tensor,
    WHAT: tl.constexpr,
    PLAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Narrow [low, high] to the highest rank at or above which the row has enough, or until float32 cannot tell.

    `target` is a count, a mass in the units of `fast_weights`, or for the exact mass a share of the whole.
    """
    searching = tl.max((low < high).to(tl.int32))
    for turn in steps(0, searching * MOST_PASSES, 1):
        if searching != 0:
            pivots = _pivots(low, high, turn < PASSES_BY_VALUE, PLAN)
            found = _measure(call, row, tilt, _value(pivots, PLAN), _value(low, PLAN), _value(high, PLAN), WHAT, PLAN)
            if WHAT == ROUGH_MASS:
                enough = found.above > target + target * MASS_ERROR
                too_little = found.above < target - target * MASS_ERROR
            else:
                needed = target if WHAT == COUNT else target * found.whole
                must_exceed = (call.params.drop_crossing != 0) & (WHAT == EXACT_MASS)
                enough = tl.where(must_exceed, found.above > needed, found.above >= needed)
                too_little = ~enough
            low = tl.max(tl.where(enough, pivots, low), 1)[:, None]
            high = tl.min(tl.where(too_little, pivots - 1, high), 1)[:, None]
            # The answer is a value of the row. Without this, the search would go on among ranks that none has.
            high = tl.maximum(tl.minimum(high, _rank(found.greatest, PLAN)), low)
            low = tl.minimum(tl.maximum(low, _rank(found.least, PLAN)), high)
            searching = tl.max((low < high).to(tl.int32)) & tl.min((enough | too_little).to(tl.int32))
    return low, high


@jit
def _floor(tops: tl.tensor, amounts: tl.tensor, needed: tl.tensor, tilt: Tilt, PLAN: tl.constexpr) -> tl.tensor:
    """A rank at which the tops of a row's blocks have enough by themselves. In a peaked row it is near the answer."""
    floor = tilt.cutoff
    if PLAN.surveyed:
        levels = tilt.top - tl.arange(0, 16)[:, None] * 0.75
        above = tl.sum(tl.where(tops >= levels, amounts, 0), 1)[:, None]
        floor = tl.max(tl.where(above >= needed, levels, floor), 0)[:, None]
    return _rank(floor, PLAN)


@jit
def _top_p(
    call: Call, row: Row, tilt: Tilt, tops: tl.tensor, low: tl.tensor, high: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    """Float32 narrows the bracket as far as it can be sure. Float64 does the rest, which is seldom any."""
    top_p = row.filters.top_p[:, None]
    if PLAN.surveyed and not PLAN.weights:
        has_total = (tilt.cutoff == -INF) & sums_hold(tilt.top, row.temperature, PLAN)  # Top-k would change it.
        if any_of((low < high) & has_total):
            target = top_p * row_mass(call, row, tilt, False, PLAN)
            floor = _floor(tops, weight(tops, tilt, PLAN).to(tl.float32), target * 1.001, tilt, PLAN)  # Past any error.
            low = tl.maximum(low, floor)
            target /= block_scale(tilt.top, tilt, row.temperature, False, PLAN)
            low, high = _search(call, row, tilt, low, high, target, ROUGH_MASS, PLAN)
    low, _ = _search(call, row, tilt, low, high, top_p, EXACT_MASS, PLAN)
    return low + (call.params.drop_crossing != 0).to(tl.int64)


@jit
def _at_weight(share: tl.tensor, row: Row, tilt: Tilt, PLAN: tl.constexpr) -> tl.tensor:
    """The value of a token that weighs this share of the top."""
    fall = row.temperature[:, None] * MIN_P_STRETCH * tl.log(share)
    return tilt.top * tl.where(tilt.plain, share, tl.exp(fall)) if PLAN.weights else tilt.top + fall


@jit
def _cutoff(call: Call, row: Row, PLAN: tl.constexpr) -> tl.tensor:
    REACH: tl.constexpr = 128 * PLAN.block
    tops = _tops(call, row, call.vocabulary * 0, REACH, PLAN)
    for first in steps(REACH, call.vocabulary, REACH):
        tops = tl.maximum(tops, _tops(call, row, first, REACH, PLAN))
    top = tl.max(tops, 1)
    valid = is_valid(row, top, PLAN)[:, None]  # Any cutoff will do for the others.
    tilt = tilted(top, row.temperature, tl.full(top.shape, -INF, tl.float64))
    rank = _rank(tilt.cutoff, PLAN)
    top_k, top_p, min_p = [number[:, None] for number in row.filters]
    high = _rank(tilt.top, PLAN)
    if any_of(top_k > 0):
        low = tl.where(valid & (top_k > 0), _floor(tops, 1, top_k, tilt, PLAN), high)
        low, _ = _search(call, row, tilt, low, high, top_k, COUNT, PLAN)
        rank = tl.where(top_k > 0, low, rank)
    if any_of(top_p < 1):
        seen = tl.where(call.params.top_p_first != 0, -INF, _value(rank, PLAN).to(tl.float64))
        # All the tokens that weigh less than this, where the top weighs 1, could not make up the rest of the mass.
        low = _rank(tl.maximum(_at_weight(0.5 * (1 - top_p) / call.vocabulary, row, tilt, PLAN), seen), PLAN)
        low = tl.where(valid & (top_p < 1), low, high)
        low = _top_p(call, row, Tilt(tilt.top, tilt.boost, tilt.inverse, tilt.plain, seen), tops, low, high, PLAN)
        rank = tl.where(top_p < 1, tl.maximum(rank, low), rank)
    if any_of(min_p > 0):
        rank = tl.where(min_p > 0, tl.maximum(rank, _rank(_at_weight(min_p, row, tilt, PLAN), PLAN)), rank)
    return tl.minimum(tl.reshape(_value(rank, PLAN).to(tl.float64), top.shape), top)


@jit
def find_cutoffs(call: Call, PLAN: tl.constexpr) -> None:
    entry = program_entries(call, PLAN)
    if any_of(entry.live):
        cutoff = _cutoff(call, open_rows(call, entry, PLAN), PLAN)
        tl.store(row_array(call, CUTOFFS, entry.slot, tl.float64), cutoff, entry.live)
