"""What Triton's language lacks, or spells differently for its compiler and for its interpreter.

A program works on a few rows at once. A number that each row has is a column, [rows, 1], and tokens are [rows, n].
"""

from collections.abc import Callable, Iterator
from typing import Any

import triton
import triton.language as tl
from triton.language import tensor as Tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
INF = tl.constexpr(float("inf"))
NO_TOKEN = tl.constexpr(2**31 - 1)


def jit(function: Callable[..., Any]) -> Any:
    """`triton.jit` for a function that kernels call. The interpreter would set itself up again on every such call."""
    jitted = triton.jit(function)
    return jitted.rewrite() if INTERPRETED.value else jitted


def _interpreted_steps(start: Any, end: Any, step: Any) -> Iterator[Tensor]:
    value = end * 0 + start
    while value < end:
        yield value
        value += step


#: `range` with a run-time end. In Triton 3.6 the interpreter fails on such a `for`, and the compiler on some `while`s.
steps = _interpreted_steps if INTERPRETED.value else tl.range


@jit
def column(SIZE: tl.constexpr) -> Tensor:
    """0, 1, 2 and so on, as [SIZE, 1]."""
    return tl.arange(0, SIZE)[:, None]


@jit
def filled(like: Tensor, value: Tensor) -> Tensor:
    """float64, in the shape of `like`."""
    return tl.full(like.shape, value, tl.float64)


@jit
def bits_of(x: Tensor) -> Tensor:
    return x.to(tl.uint64 if x.dtype == tl.float64 else tl.uint32, bitcast=True)


@jit
def from_bits(bits: Tensor) -> Tensor:
    return bits.to(tl.float64 if bits.dtype.primitive_bitwidth == 64 else tl.float32, bitcast=True)


@jit
def bfloat16_bits(x: Tensor) -> Tensor:
    """Of the nearest to a float32. The interpreter would cut it off."""
    bits = bits_of(x)
    return tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)


@jit
def row_sum(x: Tensor) -> Tensor:
    return tl.sum(x, 1, keep_dims=True)


@jit
def row_max(x: Tensor) -> Tensor:
    return tl.max(x, 1, keep_dims=True)


@jit
def row_min(x: Tensor) -> Tensor:
    return tl.min(x, 1, keep_dims=True)


@triton.jit
def larger(a: Tensor, b: Tensor) -> Tensor:
    """NaN if either is. For float64, `tl.maximum` would take more instructions."""
    return tl.maximum(a, b, tl.PropagateNan.ALL) if a.dtype == tl.float32 else tl.where((a > b) | (a != a), a, b)


@jit
def first_best(values: Tensor, ids: Tensor) -> tuple:
    """Each row's largest value, and the lowest id that has it."""
    best = row_max(values)
    return best, row_min(tl.where(values == best, ids, NO_TOKEN))


@jit
def any_of(flags: Tensor) -> Tensor:
    return tl.sum(flags.to(tl.int32)) != 0


@jit
def nan() -> Tensor:
    """Not a global: Triton checks that those still equal themselves."""
    return from_bits(tl.full((), -1, tl.int64))


@jit
def fma32(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Triton 3.6's interpreter rounds the product of `tl.fma`."""
    return (a.to(tl.float64) * b + c).to(tl.float32) if INTERPRETED else tl.fma(a, b, c)


@jit
def log1p(y: Tensor) -> Tensor:
    """Good to a few ulp: the quotient undoes the rounding of 1 + y. The interpreter has no libdevice."""
    rounded = 1.0 + y
    return tl.where(rounded == 1.0, y, tl.log(rounded) * (y / (rounded - 1.0)))


@jit
def expm1(y: Tensor) -> Tensor:
    """For y <= 0, by the same means as `log1p`."""
    rounded = tl.exp(y)
    return tl.where(y < -0.5, rounded - 1.0, tl.where(rounded == 1.0, y, (rounded - 1.0) * (y / tl.log(rounded))))


@jit
def optional(array: Tensor, index: Tensor, mask: Tensor, default: Tensor) -> Tensor:
    """Entries of an array where `mask` is set. Elsewhere, and if the array is null, `default`."""
    result = tl.broadcast_to(tl.cast(default, array.dtype.element_ty), index.shape)
    if array:
        result = tl.load(array + index, mask, result)
    return result


@jit
def per_row(numbers: tl.tuple, rows: Tensor, mask: Tensor) -> Tensor:
    """Each row's own number from a `Reals` or an `Integers`."""
    result = tl.broadcast_to(numbers.constant, rows.shape)
    if numbers.array:
        result = tl.load(numbers.array + rows.to(tl.uint32) // numbers.rows_per_value.to(tl.uint32), mask, result)
    return result
