"""Writes `log_prob`'s gradient: one read and one write, with a program for each block of a row."""

import triton.language as tl

from mdm_kernels.backends._triton._language import INF, element, expm1, jit
from mdm_kernels.backends._triton._reader import stored_type
from mdm_kernels.backends._triton._records import Gradient
from mdm_kernels.backends._triton._results import ARGMAX, GIVEN_LOGPROB, LOGPROB, statistic
from mdm_kernels.backends._triton._rows import block_count, open_entries, open_rows, read_columns


@jit
def _rounded(weights: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """To the nearest stored value. The interpreter would cut bfloat16 off."""
    if PLAN.format == "bfloat16":
        bits = weights.to(tl.uint32, bitcast=True)
        weights = tl.where(weights == weights, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
    return weights.to(stored_type(PLAN.format))


@jit
def gradient(call: Gradient, PLAN: tl.constexpr) -> None:
    draw = call.draw
    blocks = block_count(draw, PLAN)
    slot = tl.program_id(0) // blocks * PLAN.rows + tl.arange(0, PLAN.rows)
    entry = open_entries(draw, slot, slot < draw.batch.size)
    row = open_rows(draw, entry, PLAN)
    columns = tl.program_id(0) % blocks * PLAN.block + tl.arange(0, PLAN.block)[None, :]
    x = read_columns(draw, row, columns, draw.params.exclude.high > 0, PLAN)

    given_logprob = tl.load(statistic(draw, GIVEN_LOGPROB, entry.number), row.live, other=-INF)
    curved = (given_logprob > -INF) & ~row.greedy
    argmax = tl.load(statistic(draw, ARGMAX, entry.number), curved, other=-1.0).to(tl.int32)
    top = read_columns(draw, row, argmax[:, None], False, PLAN)
    cutoff = tl.load(element(draw.cutoffs, entry.number, tl.float64), curved, other=INF).to(x.dtype)
    # The gap is taken in the row's own precision. The rest needs float64 only if the result has it.
    REAL: tl.constexpr = tl.float64 if PLAN.format == "float64" else tl.float32
    rate = tl.minimum(1.0 / row.temperature, tl.full((), 2.0**1023 if PLAN.wide else 2.0**127, tl.float64)).to(x.dtype)
    weights = tl.where((x > -INF) & (x >= cutoff[:, None]), tl.exp(((x - top) * rate[:, None]).to(REAL)), 0.0)

    slope = -tl.load(element(call.upstream, entry.number, tl.float64), curved)
    height = slope * tl.exp(tl.load(statistic(draw, LOGPROB, entry.number), curved)) / row.temperature
    weights = tl.where(curved[:, None] & (weights > 0), weights * height.to(REAL)[:, None], 0.0)
    at_given = tl.where(curved, slope * expm1(given_logprob) / row.temperature, 0.0)  # 1 - p would cancel.
    at_given = tl.where(given_logprob == given_logprob, at_given, given_logprob).to(REAL)
    given = tl.load(element(draw.given, entry.number, tl.int64), row.live, other=0)
    given = tl.minimum(tl.maximum(given, 0), draw.vocabulary - 1).to(tl.int32)
    weights = tl.where(columns == given[:, None], at_given[:, None], weights)

    index = entry.number[:, None] * draw.vocabulary + columns
    exists = entry.present[:, None] & (columns < draw.vocabulary)
    tl.store(element(call.weights, index, stored_type(PLAN.format)), _rounded(weights, PLAN), exists)
