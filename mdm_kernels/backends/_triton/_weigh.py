"""Writes the weight of every token: one read and one write, with a program for each block of a row."""

import triton.language as tl

from mdm_kernels.backends._triton._language import INF, element, jit
from mdm_kernels.backends._triton._records import Weighing
from mdm_kernels.backends._triton._rows import block_count, open_entries, open_rows, read_allowed, stored_type

_LARGEST_FLOAT32 = tl.constexpr(3.4028234663852886e38)
_LARGEST_FLOAT64 = tl.constexpr(1.7976931348623157e308)


@jit
def _rounded(weights: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """To the nearest stored value. The interpreter would cut bfloat16 off."""
    if PLAN.format == "bf16":
        bits = weights.to(tl.uint32, bitcast=True)
        weights = tl.where(weights == weights, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
    return weights.to(stored_type(PLAN))


@jit
def weigh(call: Weighing, PLAN: tl.constexpr) -> None:
    draw = call.draw
    blocks = block_count(draw, PLAN)
    slot = tl.program_id(0) // blocks * PLAN.rows + tl.arange(0, PLAN.rows)
    entry = open_entries(draw, slot, slot < draw.batch.size)
    row = open_rows(draw, entry, PLAN)
    columns = tl.program_id(0) % blocks * PLAN.block + tl.arange(0, PLAN.block)[None, :]
    x = read_allowed(draw, row, columns, draw.law.exclude.high > 0, PLAN)

    top = tl.load(element(call.tops, entry.number, tl.float64), row.live, other=0.0).to(x.dtype)
    height = tl.load(element(call.heights, entry.number, tl.float64), row.live, other=0.0).to(x.dtype)
    cutoff = tl.load(element(call.cutoffs, entry.number, tl.float64), row.live, other=0.0).to(x.dtype)
    largest = tl.full(top.shape, _LARGEST_FLOAT64 if PLAN.format == "fp64" else _LARGEST_FLOAT32, tl.float64)
    rate = tl.minimum(1.0 / row.temperature, largest).to(x.dtype)
    counts = (x > -INF) & (x >= cutoff[:, None])
    weights = tl.where(counts, tl.exp((x - top[:, None]) * rate[:, None]), 0.0)
    weights = tl.where(weights > 0, weights * height[:, None], 0.0)

    index = entry.number[:, None] * draw.vocabulary + columns
    exists = entry.present[:, None] & (columns < draw.vocabulary)
    tl.store(element(call.weights, index, stored_type(PLAN)), _rounded(weights, PLAN), exists)
