"""Reads a tile of [rows, 8, depth, warps, 32] tokens for the scan. A warp has a block, and a thread groups of 8 tokens.

A row may start `shift` tokens past a multiple of 8 in memory, so that each group straddles two aligned ones. Taking
each of the 8 places from one or the other gives the group's tokens, rotated by `shift`. Order within a group matters
to no sum or maximum, and a group keeps to one call of Philox.
"""

import triton.language as tl

from mdm_kernels.backends._triton._language import Tensor, column, from_bits, jit
from mdm_kernels.backends._triton._reader import any_listed, load_tokens, only_allowed, read, values
from mdm_kernels.backends._triton._records import Call
from mdm_kernels.backends._triton._rows import Row


@jit
def shift_of(call: Call, start: Tensor) -> Tensor:
    BYTES: tl.constexpr = start.dtype.element_ty.primitive_bitwidth // 8
    return (start.to(tl.int64) // BYTES).to(tl.int32) & (7 if call.plan.loads == "shifted" else 0)


@jit
def _dealt(call: Call, n: Tensor, EACH: tl.constexpr) -> Tensor:
    """Triton deals a vector out to the warps in lines of 32. This renumbers it so that a warp has `EACH` in a row."""
    line = n // 32
    return line % call.plan.abreast * EACH + line // call.plan.abreast * 32 + n % 32


@jit
def _load_vectors(call: Call, start: Tensor, first: Tensor, mask: Tensor) -> Tensor:
    """The tile from token `first` on, in loads of 16 bytes."""
    PLAN: tl.constexpr = call.plan
    STORED: tl.constexpr = start.dtype.element_ty
    VECTORS: tl.constexpr = STORED.primitive_bitwidth // 16  # In a group.
    UNITS: tl.constexpr = 2 if VECTORS == 4 else 4  # In a vector. Pairs of 16-bit tokens are moved as words.
    GROUPS: tl.constexpr = PLAN.tile // 8
    n = tl.arange(0, VECTORS * GROUPS * UNITS)
    unit = n // (GROUPS * UNITS) * UNITS + n % UNITS
    group = _dealt(call, n // UNITS % GROUPS, PLAN.block // 8)
    shift = shift_of(call, start)
    aligned = start + (first - shift)  # fault: aligned-load
    aligned = aligned.to(tl.int64).to(tl.pointer_type(tl.uint32 if VECTORS == 1 else STORED))
    pointers = tl.max_contiguous(aligned + (group * (VECTORS * UNITS) + unit), [1, UNITS])
    pointers = tl.multiple_of(pointers, [16, 16])  # fault: wide-load
    x = tl.load(pointers, mask)
    if PLAN.loads == "shifted":
        following = tl.load(pointers + VECTORS * UNITS, mask)
        if VECTORS == 1:
            x ^= (x ^ following) & tl.where(2 * unit + 1 < shift, -1, tl.where(2 * unit < shift, 0xFFFF, 0)).to(x.dtype)
        else:
            x = tl.where(unit < shift, following, x)
    if tl.uint16 == STORED:
        x = from_bits(tl.join(x << 16, x & 0xFFFF0000))
    elif tl.float16 == STORED:
        x = tl.join(x.to(tl.uint16), (x >> 16).to(tl.uint16)).to(STORED, bitcast=True).to(tl.float32)
    return x.reshape(PLAN.rows, VECTORS, GROUPS, 8 // VECTORS).permute(0, 1, 3, 2).reshape(PLAN.rows, PLAN.tile)


@jit
def _tokens(call: Call, row: Row, first: Tensor, n: Tensor) -> Tensor:
    """The tokens at these places of the flattened tile."""
    PLAN: tl.constexpr = call.plan
    GROUPS: tl.constexpr = PLAN.tile // 8
    if PLAN.loads == "single" and PLAN.method != "gumbel":  # Only the race needs groups, and neighbours load faster.
        tokens = first + _dealt(call, n, PLAN.block)
    else:  # Written so, the compiler sees that a group's tokens share their word of a bitmask.
        group = (first >> 3) + _dealt(call, n % GROUPS, PLAN.block // 8)
        tokens = group << 3 | n // GROUPS - shift_of(call, row.logits) & 7
    return tokens


@jit
def read_tile(call: Call, row: Row, first: Tensor) -> Tensor:
    """The tile that starts at token `first`, as `read` would give it. Nothing outside the row is touched."""
    PLAN: tl.constexpr = call.plan
    DEPTH: tl.constexpr = PLAN.block // 256
    PART: tl.constexpr = PLAN.tile // DEPTH
    excluding = any_listed(call.exclude, first, first + PLAN.tile)
    before: tl.constexpr = 8 if PLAN.loads == "shifted" else 0  # fault: before-the-row
    after: tl.constexpr = 8 if PLAN.loads == "shifted" else 0  # fault: after-the-row
    if (first >= before) & (first + PLAN.tile + after <= call.vocabulary) & ~excluding:
        mask = None if PLAN.rows == 1 else row.live
        tokens = _tokens(call, row, first, tl.arange(0, PLAN.tile))
        if PLAN.loads == "single":
            x = values(call, row, tokens, mask, load_tokens)
        else:
            x = values(call, row, first, mask, _load_vectors)
        x = only_allowed(call, row, x, tokens, mask).reshape(PLAN.rows, DEPTH, PART)
    else:
        x = tl.full((PLAN.rows, DEPTH, PART), 0, tl.float64 if PLAN.wide else tl.float32)
        for part in range(DEPTH):  # In parts, to keep this rare path from costing registers.
            found = read(call, row, _tokens(call, row, first, part * PART + tl.arange(0, PART)), excluding)
            x = tl.where(column(DEPTH) == part, found[:, None], x)
    return x.reshape(PLAN.rows, 8, DEPTH, PLAN.abreast, 32)
