"""What every kernel of a draw shares: a row's state, its scratch memory, and the float64 weights of its tokens."""

from typing import Any, NamedTuple

import triton.language as tl

from mdm_kernels._core.rng import Purpose
from mdm_kernels.backends._triton._language import (
    INF,
    Tensor,
    any_of,
    column,
    filled,
    jit,
    optional,
    per_row,
    row_max,
    row_sum,
)
from mdm_kernels.backends._triton._noise import row_keys, uniform
from mdm_kernels.backends._triton._records import Call, Matrix

INVERSE_CDF = tl.constexpr(Purpose.INVERSE_CDF.value)

#: A row's scratch memory has this many words of 8 bytes for itself, and then as many for each of its blocks.
WORDS = tl.constexpr(4)
CUTOFF = tl.constexpr(0)  # Of the row's own words. `_decide` keeps its queue in the next two.


class Row(NamedTuple):
    """The entries that a program works on. Each field is a column."""

    number: Any  # Within the call.
    present: Any
    place: Any
    live: Any  # Present, and not skipped. Nothing may be looked up for any other.
    logits: Any  # This and the next four point to the row's first token.
    twin: Any
    bias: Any
    counts: Any
    allowed: Any
    keys: Any
    u: Any
    in_range: Any  # Its options are. If not, the row is invalid.
    greedy: Any
    temperature: Any  # 1 where greedy or out of range.
    top_k: Any
    top_p: Any
    min_p: Any
    cutoff: Any
    scratch: Any


class Tilt(NamedTuple):
    """How values become weights."""

    top: Any
    temperature: Any
    cutoff: Any


@jit
def block_count(call: Call) -> Tensor:
    return (call.vocabulary - 1) // call.plan.block + 1


@jit
def scratch_of(call: Call, slot: Tensor) -> Tensor:
    """A *slot* is an entry's number within its batch."""
    return call.batch.scratch + slot.to(tl.int64) * call.batch.row_words


@jit
def _start(matrix: Matrix, rows: Tensor, mask: Tensor, DTYPE: tl.constexpr) -> Tensor:
    offset = rows * matrix.outer_stride
    if matrix.inner > 1:
        outer = (rows.to(tl.int32) // matrix.inner).to(tl.int64)
        offset = outer * matrix.outer_stride + (rows - outer * matrix.inner) * matrix.inner_stride
    return matrix.data.to(tl.pointer_type(DTYPE)) + optional(matrix.starts, rows, mask, offset)


@jit
def open_rows(call: Call, slot: Tensor, present: Tensor) -> Row:
    """The compiler drops whatever a kernel does not use."""
    PLAN: tl.constexpr = call.plan
    number = slot.to(tl.int64) + call.batch.first
    place = optional(call.batch.places, number, present, number)
    live = present & (place >= 0)
    if call.batch.selecting:
        live &= optional(call.flags, place, live, 1) != 0
        live &= optional(call.canvas.tokens, place, live, call.canvas.mask_id) == call.canvas.mask_id
    pick = optional(call.picks, number, live, place)
    logits = _start(call.logits, pick, live, PLAN.stored)
    twin = _start(call.logits, pick + call.guidance.distance, live, PLAN.stored) if PLAN.guided else logits
    bias = logits if PLAN.bias is None else _start(call.bias, place, live, PLAN.bias)
    counts = _start(call.counts, place, live, tl.int32) if PLAN.penalised else logits
    allowed = logits if PLAN.allowed is None else _start(call.allowed, place, live, PLAN.allowed)

    keys = row_keys(call.keys, place, live)
    u = optional(call.uniforms, number, live, uniform(keys, INVERSE_CDF, 0) if PLAN.method == "inverse_cdf" else 0)
    temperature = per_row(call.params.temperature, place, live)
    top_k = per_row(call.params.top_k, place, live)
    top_p = per_row(call.params.top_p, place, live)
    min_p = per_row(call.params.min_p, place, live)
    in_range = (temperature >= 0) & (temperature < INF) & (u >= 0) & (u < 1)
    in_range &= (top_k >= 0) & (top_p > 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)
    greedy = (temperature == 0) | (top_k == 1)
    temperature = tl.where(in_range & ~greedy, temperature, 1.0)

    scratch = scratch_of(call, slot)
    cutoff = tl.load(scratch + CUTOFF, live, -INF) if PLAN.filtered else optional(call.cutoffs, number, live, -INF)
    return Row(
        number,
        present,
        place,
        live,
        logits,
        twin,
        bias,
        counts,
        allowed,
        keys,
        u,
        in_range,
        greedy,
        temperature,
        top_k,
        top_p,
        min_p,
        cutoff,
        scratch,
    )


@jit
def open_group(call: Call, group: Tensor) -> Row:
    """A batch is cut into groups of `plan.rows` entries."""
    slot = group * call.plan.rows + column(call.plan.rows)
    return open_rows(call, slot, slot < call.batch.size)


@jit
def is_valid(call: Call, row: Row, top: Tensor) -> Tensor:
    return row.live & row.in_range & (top > call.plan.nothing) & (top < INF)


@jit
def drawn_tilt(row: Row, top: Tensor) -> Tilt:
    return Tilt(top, row.temperature, row.cutoff)


@jit
def scored_tilt(call: Call, row: Row, top: Tensor) -> Tilt:
    return Tilt(top, filled(top, 1), filled(top, -INF)) if call.plan.raw else drawn_tilt(row, top)


@jit
def level(call: Call, x: Tensor, tilt: Tilt) -> Tensor:
    """The logarithm of the weight, which is 0 at the top."""
    gap = tl.log(x) - tl.log(tilt.top) if call.plan.weights else x - tilt.top
    boost = tl.where(
        tilt.temperature < 2.0**-500, filled(tilt.top, 2.0**500), 1.0
    )  # 1 / T overflows for a subnormal T.
    return tl.where(x >= tilt.cutoff, gap * boost * (1.0 / (tilt.temperature * boost)), -INF)


@jit
def unit(top: Tensor) -> Tensor:
    """Untempered weights are used as they are, times this power of two, which keeps their sum in range."""
    return tl.where(top > 2.0**500, filled(top, 2.0**-600), tl.where(top < 2.0**-500, filled(top, 2.0**600), 1.0))


@jit
def weight(call: Call, x: Tensor, tilt: Tilt) -> Tensor:
    if call.plan.weights:
        w = tl.where(x >= tilt.cutoff, x * unit(tilt.top), 0.0)
        if any_of(tilt.temperature != 1):
            w = tl.where(tilt.temperature == 1, w, tl.exp(level(call, x, tilt)))
    else:
        w = tl.exp(level(call, x, tilt))
    return w


@jit
def crossing(w: Tensor, before: Tensor, target: Tensor) -> tuple:
    """Where the running sum from `before` first passes `target`, the sum up to there, and whether it does pass.

    Sums in another order round otherwise, so a weight of zero is ruled out by name. If the target is never passed,
    the place is that of the last weight above zero, or -1.
    """
    WIDTH: tl.constexpr = w.shape[1]
    places = tl.arange(0, WIDTH)
    passed = before + tl.cumsum(w, 1) > target
    rank = row_max(tl.where(w > 0, tl.where(passed, 2 * WIDTH - places, places), -1))
    found = rank >= WIDTH
    place = tl.where(found, 2 * WIDTH - rank, rank)
    return place, before + row_sum(tl.where(places < place, w, 0.0)), found
