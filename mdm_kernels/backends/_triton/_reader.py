"""Reads tokens of a row: their formats, the terms of a fused row, and the bans."""

import triton.language as tl

from mdm_kernels.backends._triton._language import INF, Tensor, from_bits, jit, nan
from mdm_kernels.backends._triton._records import Call, IdSet
from mdm_kernels.backends._triton._rows import Row


@jit
def any_listed(ids: IdSet, first: Tensor, end: Tensor) -> Tensor:
    """Whether the set has an id in [first, end)."""
    nearest = tl.minimum(tl.maximum(first, ids.low), ids.high - 1)
    if ids.table:
        nearest = tl.load(ids.table + (nearest - ids.low))
    return (first <= nearest) & (nearest < end)


@jit
def load_tokens(call: Call, start: Tensor, offsets: Tensor, mask: Tensor) -> Tensor:
    x = tl.load(start + offsets, mask)
    if x.dtype == tl.uint16:  # It stands for bfloat16, which the interpreter gets wrong.
        x = from_bits(x.to(tl.uint32) << 16)
    elif x.dtype == tl.float16:
        x = x.to(tl.float32)
    return x


@jit
def values(call: Call, row: Row, tokens: Tensor, mask: Tensor, LOAD: tl.constexpr) -> Tensor:
    """As float32 or float64, before the bans. A fused row takes the reference's operations, in its order."""
    PLAN: tl.constexpr = call.plan
    offsets = tokens * call.logits.token_stride if PLAN.strided else tokens
    x = LOAD(call, row.logits, offsets, mask)
    if PLAN.wide:
        x = x.to(tl.float64)
    if PLAN.guided:
        x = tl.where(x == -INF, x, (x - LOAD(call, row.twin, offsets, mask)) * call.guidance.scale + x)
    if PLAN.bias is not None:
        x += LOAD(call, row.bias, tokens * call.bias.token_stride if PLAN.strided else tokens, mask)
    if PLAN.penalised:
        penalties = call.penalties
        counts = LOAD(call, row.counts, tokens, mask)
        if PLAN.divided:
            x = tl.where(counts > 0, tl.where(x > 0, x / penalties.repetition, x * penalties.repetition), x)
        x = tl.where(counts > 1, x - penalties.presence - penalties.frequency * (counts - 1), x)
    if PLAN.weights:  # After this, NaN and +inf are all that can make a row invalid.
        x = tl.where(x < 0, tl.where(call.params.negatives_are_zero, 0.0, nan()).to(x.dtype), x)
    return x


@jit
def only_allowed(call: Call, row: Row, x: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
    if call.plan.allowed is not None:
        if call.plan.allowed == tl.int32:
            flags = tl.load(row.allowed + (tokens >> 5), mask) & 1 << (tokens & 31)
        else:
            flags = tl.load(row.allowed + tokens, mask)
        x = tl.where(flags != 0, x, call.plan.nothing)
    return x


@jit
def read(call: Call, row: Row, tokens: Tensor, excluding: Tensor) -> Tensor:
    """Any tokens, one by one. Those that are banned or outside the row are `plan.nothing`."""
    inside = row.live & (tokens.to(tl.uint32) < call.vocabulary)
    x = tl.where(inside, values(call, row, tokens, inside, load_tokens), call.plan.nothing)
    if excluding:  # An excluded NaN still spoils its row.
        x = tl.where(any_listed(call.exclude, tokens, tokens + 1) & (x < INF), call.plan.nothing, x)
    return only_allowed(call, row, x, tokens, inside)  # fault: end-of-mask


@jit
def read_exactly(call: Call, row: Row, tokens: Tensor) -> Tensor:
    return read(call, row, tokens, call.exclude.high > 0).to(tl.float64)
