"""Sums and draws each class of a row in float64, with a program for each."""

import triton.language as tl

from mdm_kernels.backends._triton._entry import Int32, Int32s
from mdm_kernels.backends._triton._language import INF, Tensor, filled, first_best, jit, nan, row_sum, steps
from mdm_kernels.backends._triton._reader import read_exactly
from mdm_kernels.backends._triton._records import Call
from mdm_kernels.backends._triton._results import Rest, joined, rest_of
from mdm_kernels.backends._triton._rows import Row, Tilt, crossing, open_group, weight


@jit
def _tile(call: Call, row: Row, members: Tensor, first: Tensor, end: Tensor) -> tuple:
    """The class's tokens from this index on, and their values."""
    index = first + tl.arange(0, call.plan.block)
    tokens = tl.load(members + index, index < end, -1)
    return tokens, read_exactly(call, row, tokens)


@jit
def draw_by_class(call: Call, members: "Int32s", starts: "Int32s", classes: "Int32") -> None:
    number = tl.program_id(0) // call.size
    row = open_group(call, tl.program_id(0) % call.size)
    begin = tl.load(starts + number)
    end = tl.load(starts + number + 1)

    top = filled(row.live, -INF)
    argmax = tl.full((1, 1), -1, tl.int32)
    for first in steps(begin, end, call.plan.block):
        tokens, x = _tile(call, row, members, first, end)
        best, token = first_best(tl.where(x < INF, x, INF), tokens)
        argmax = tl.where(best > top, token, argmax)
        top = tl.maximum(top, best)

    tilt = Tilt(tl.where(top > -INF, top, 0.0), row.temperature, row.cutoff)
    before = filled(top, 0)
    rest = Rest(before, before, before - INF)
    for first in steps(begin, end, call.plan.block):
        tokens, x = _tile(call, row, members, first, end)
        rest = joined(rest, rest_of(call, x, tokens == argmax, tilt))

    token = argmax
    is_open = ~row.greedy & (top > -INF)
    for first in steps(begin, end, call.plan.block):
        tokens, x = _tile(call, row, members, first, end)
        w = tl.where(tokens == argmax, 1.0, weight(call, x, tilt))
        place, _, found = crossing(w, before, row.u * (1.0 + rest.mass))
        token = tl.load(members + first + place, is_open & (place >= 0), token)
        is_open &= ~found
        before += row_sum(w)
    if call.given:
        given = tl.load(call.given + row.number)
        token = tl.where((given >= 0) & (given < call.vocabulary), given, -1).to(tl.int32)

    top = tl.where(row.live & row.in_range & (top < INF), top, nan())
    stats = (top, argmax, rest.second, rest.mass, rest.moment, token, read_exactly(call, row, token))
    for which in tl.static_range(len(stats)):
        tl.store(call.batch.table + (call.size.to(tl.int64) * which + row.number) * classes + number, stats[which])
