"""Reads what the scan has left of each block."""

import triton.language as tl

from mdm_kernels.backends._triton._language import INF, Tensor, filled, first_best, jit, row_sum, steps
from mdm_kernels.backends._triton._records import Call
from mdm_kernels.backends._triton._rows import Row, Tilt, block_count, unit
from mdm_kernels.backends._triton._scan import DRAW, LOG2_E, TOP, anchor, summary

#: Blocks whose summaries are taken at once.
CHUNK = tl.constexpr(128)


@jit
def summarised(call: Call, row: Row, WORD: tl.constexpr, blocks: Tensor, other: Tensor) -> Tensor:
    # Past the first-level cache, since in a redo other programs of this launch wrote them.
    inside = row.live & (blocks < block_count(call))
    return tl.load(summary(row.scratch, blocks) + WORD, inside, other, cache_modifier=".cg")


@jit
def find_top(call: Call, row: Row) -> tuple:
    """The row's largest value, and the first block that has it."""
    top = filled(row.live, -INF)
    top_block = tl.full(row.live.shape, 0, tl.int32)
    for first in steps(0, block_count(call), CHUNK):
        blocks = first + tl.arange(0, CHUNK)
        best, block = first_best(summarised(call, row, TOP, blocks, -INF), blocks)
        top_block = tl.where(best > top, block, top_block)
        top = tl.maximum(top, best)
    return top, top_block


@jit
def sums_hold(call: Call, tilt: Tilt) -> Tensor:
    """Whether the scan's sums mean anything. A block that is out of range while the top is within has no weight."""
    if call.plan.weights:
        holds = tilt.temperature == 1  # fault: untempered-weights
    else:
        rate = LOG2_E.value / tilt.temperature
        holds = (tl.abs(tilt.top * rate) < 2.0**19) & (rate > 2.0**-60) & (rate < 2.0**60)  # fault: range-of-sums
    return holds


@jit
def block_scale(call: Call, tops: Tensor, tilt: Tilt) -> Tensor:
    """What turns the scan's sum of a block into its share of the row."""
    if call.plan.weights:
        scale = unit(tilt.top)
    else:
        rate = LOG2_E.value / tilt.temperature
        scale = tl.exp2(anchor(tops, rate) - tilt.top * rate)
    return tl.where(tops > call.plan.nothing, scale, 0.0)


@jit
def block_masses(call: Call, row: Row, first: Tensor, tilt: Tilt) -> Tensor:
    blocks = first + tl.arange(0, CHUNK)
    masses = summarised(call, row, DRAW, blocks, 0.0)
    if not call.plan.redone:
        scale = block_scale(call, summarised(call, row, TOP, blocks, -INF), tilt)
        masses = tl.where(scale > 0, scale * masses, 0.0)
    return masses


@jit
def row_mass(call: Call, row: Row, tilt: Tilt) -> Tensor:
    """Threads keep their own sums until the end. With a sum in each turn, Triton 3.6 gives every thread all blocks."""
    masses = tl.full((call.plan.rows, CHUNK), 0, tl.float64)
    for first in steps(0, block_count(call), CHUNK):
        masses += block_masses(call, row, first, tilt)
    return row_sum(masses)
