"""Writes `log_prob`'s gradient: one read and one write, with a program for each block of a row."""

import triton.language as tl

from mdm_kernels.backends._triton._entry import Address, Float64s
from mdm_kernels.backends._triton._language import INF, bfloat16_bits, expm1, filled, jit
from mdm_kernels.backends._triton._reader import any_listed, read
from mdm_kernels.backends._triton._records import Call
from mdm_kernels.backends._triton._results import ARGMAX, GIVEN_LOGPROB, LOGPROB, statistic
from mdm_kernels.backends._triton._rows import block_count, open_group


@jit
def gradient(call: Call, upstream: "Float64s", results: "Address") -> None:
    """The call's table, cutoffs and given tokens are inputs."""
    PLAN: tl.constexpr = call.plan
    row = open_group(call, tl.program_id(0) // block_count(call))
    first = tl.program_id(0) % block_count(call) * PLAN.block
    tokens = first + tl.arange(0, PLAN.block)
    x = read(call, row, tokens, any_listed(call.exclude, first, first + PLAN.block))

    given_logprob = tl.load(statistic(call, GIVEN_LOGPROB, row.number), row.live, -INF)
    curved = (given_logprob > -INF) & ~row.greedy
    top = read(call, row, tl.load(statistic(call, ARGMAX, row.number), curved, -1.0).to(tl.int32), False)
    # The gap is taken in the row's own precision. The rest needs float64 only if the result has it.
    REAL: tl.constexpr = tl.float64 if PLAN.stored == tl.float64 else tl.float32
    rate = tl.minimum(1.0 / row.temperature, filled(top, 2.0**1023 if PLAN.wide else 2.0**127)).to(x.dtype)
    w = tl.exp(((x - top) * rate).to(REAL))

    slope = -tl.load(upstream + row.number, curved)
    height = slope * tl.exp(tl.load(statistic(call, LOGPROB, row.number), curved)) / row.temperature
    w = tl.where(curved & (x >= row.cutoff.to(x.dtype)) & (w > 0), w * height.to(REAL), 0.0)
    at_given = tl.where(curved, slope * expm1(given_logprob) / row.temperature, 0.0)  # 1 - p would cancel.
    at_given = tl.where(given_logprob == given_logprob, at_given, given_logprob).to(REAL)
    given = tl.minimum(tl.maximum(tl.load(call.given + row.number, row.live), 0), call.vocabulary - 1)
    w = tl.where(tokens == given.to(tl.int32), at_given, w)

    if PLAN.stored == tl.uint16:
        w = bfloat16_bits(w)
    start = results.to(tl.pointer_type(PLAN.stored)) + row.number * call.vocabulary
    tl.store(start + tokens, w, row.present & (tokens < call.vocabulary))
