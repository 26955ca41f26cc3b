"""Reads any tokens of a row, one by one: their formats, the terms of a fused row, and the bans."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mdm_kernels.backends._triton._language import INF, NAN_BITS, element, jit, only_if, optional
from mdm_kernels.backends._triton._plan import BYTES
from mdm_kernels.backends._triton._records import Call, IdSet, Layout

#: The table of an `IdSet` has a flag for each page of this many ids.
PAGE = tl.constexpr(4096)


class Reader(NamedTuple):
    """The addresses at which the parts of a row begin."""

    start: Any
    twin: Any
    bias: Any
    counts: Any
    allowed: Any


@triton.constexpr_function
def stored_type(format: str) -> Any:
    return tl.uint16 if format == "bfloat16" else getattr(tl, format)


@triton.constexpr_function
def value_bytes(format: str) -> int:
    return BYTES[format] if format else 0


@triton.constexpr_function
def nothing(plan: Any) -> float:
    """The value of a token that cannot be drawn."""
    return 0.0 if plan.weights else float("-inf")


@jit
def _offset(layout: Layout, rows: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Where these rows start, in elements."""
    offset = rows * layout.outer_stride
    if layout.inner != 1:
        outer = (rows.to(tl.int32) // layout.inner).to(tl.int64)
        offset = outer * layout.outer_stride + (rows - outer * layout.inner) * layout.inner_stride
    return optional(layout.starts, rows, mask, offset)


@jit
def open_reader(call: Call, entry: tl.tuple, PLAN: tl.constexpr) -> Reader:
    live, place, mask = entry.live, entry.place, call.params.allowed
    pick = optional(call.picks, entry.number, live, place)
    return Reader(
        start=call.data + _offset(call.layout, pick, live) * value_bytes(PLAN.format),
        twin=call.data + _offset(call.layout, pick + call.guidance.distance, live) * value_bytes(PLAN.format),
        bias=call.bias.data + _offset(call.bias.layout, place, live) * value_bytes(PLAN.bias),
        counts=call.penalties.counts + place // call.penalties.length * (call.vocabulary + 2) * 8,
        allowed=mask.flags + _offset(mask.layout, place, live) * tl.where(mask.packed != 0, 4, 1),
    )


@jit
def is_listed(ids: IdSet, tokens: tl.tensor) -> tl.tensor:
    within = (tokens >= ids.low) & (tokens < ids.high)
    flags = tl.load(element(ids.table, tokens >> 3, tl.int32), only_if(ids.table != 0, within), other=-1)
    return within & ((flags >> (tokens & 7) & 1) != 0)


@jit
def may_exclude(call: Call, first: tl.tensor, end: tl.tensor) -> tl.tensor:
    """False if no id in [first, end) is excluded. The range must lie within one page."""
    exclude = call.params.exclude
    overlaps = (first < exclude.high) & (end > exclude.low)
    page = element(exclude.table, (exclude.high + 7) // 8 + first // PAGE, tl.int32)
    return overlaps & (tl.load(page, overlaps & (exclude.table != 0), other=1) != 0)


@jit
def screen(call: Call, x: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Turn negative weights into zero or NaN. NaN and +inf are then all that can make a row invalid."""
    if PLAN.weights:
        negative = tl.where(call.params.negatives_are_zero != 0, 0, NAN_BITS).to(tl.float32, bitcast=True)
        x = tl.where(x < 0, negative.to(x.dtype), x)
    return x


@jit
def load(start: tl.tensor, index: tl.tensor, mask: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """As float32 or float64."""
    x = tl.load(start.to(tl.pointer_type(STORED)) + index, mask)
    if tl.uint16 == STORED:
        x = (x.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif tl.float16 == STORED:
        x = x.to(tl.float32)
    return x


@jit
def _values(call: Call, reader: Reader, columns: tl.tensor, inside: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """A fused row takes the reference's operations, in its order, and in float64."""
    STORED: tl.constexpr = stored_type(PLAN.format)
    index = columns * call.token_stride if PLAN.strided else columns
    x = load(reader.start, index, inside, STORED)
    if PLAN.fused:
        x = x.to(tl.float64)
    if PLAN.guided:
        x = tl.where(x == -INF, x, (x - load(reader.twin, index, inside, STORED)) * call.guidance.scale + x)
    if PLAN.bias != "":
        index = columns * call.bias.token_stride if PLAN.strided else columns
        x += load(reader.bias, index, inside, stored_type(PLAN.bias))
    if PLAN.penalised:
        penalties = call.penalties
        counts = tl.load(reader.counts.to(tl.pointer_type(tl.int64)) + columns, inside)
        generated = (counts >> 32).to(tl.int32)
        x = tl.where(counts == 0, x, tl.where(x > 0, x / penalties.repetition, x * penalties.repetition))
        x = tl.where(generated == 0, x, x - penalties.presence - penalties.frequency * generated.to(tl.float64))
    return x


@jit
def read(
    call: Call, reader: Reader, live: tl.tensor, columns: tl.tensor, excluding: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    """As float32 or float64. Tokens that are banned or outside the row are `nothing`."""
    inside = live & (columns >= 0) & (columns < call.vocabulary)
    x = tl.where(inside, screen(call, _values(call, reader, columns, inside, PLAN), PLAN), nothing(PLAN))
    if excluding:  # An excluded NaN still spoils its row.
        x = tl.where(is_listed(call.params.exclude, columns) & (x < INF), nothing(PLAN), x)
    if call.params.allowed.flags != 0:
        packed = call.params.allowed.packed != 0
        byte = tl.load(element(reader.allowed, columns >> tl.where(packed, 3, 0), tl.uint8), inside)
        x = tl.where((byte.to(tl.int32) & tl.where(packed, 1 << (columns & 7), 0xFF)) != 0, x, nothing(PLAN))
    return x
