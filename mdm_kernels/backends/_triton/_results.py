"""Writes what a draw has decided: tokens, statistics and the canvas."""

from typing import Any, NamedTuple

import triton.language as tl

from mdm_kernels._core.kernels import RowStats
from mdm_kernels.backends._triton._language import INF, Tensor, expm1, jit, log1p, nan, per_row, row_max, row_sum
from mdm_kernels.backends._triton._reader import read_exactly
from mdm_kernels.backends._triton._records import Call, Canvas
from mdm_kernels.backends._triton._rows import Row, Tilt, level

STATS = tl.constexpr(len(RowStats._fields))
LOGPROB, ENTROPY, _, MARGIN_DEFICIT, LOG_NORMALISER, ARGMAX, GIVEN_LOGPROB = map(tl.constexpr, range(STATS.value))


class Rest(NamedTuple):
    """Sums over tokens other than the top one, whose weight of 1 would drown them near p = 1."""

    mass: Any
    moment: Any
    second: Any  # The highest level.


@jit
def rest_of(call: Call, x: Tensor, is_top: Tensor, tilt: Tilt) -> Rest:
    levels = tl.where(is_top, -INF, level(call, x, tilt))
    w = tl.exp(levels)
    return Rest(row_sum(w), row_sum(tl.where(w > 0, w * levels, 0.0)), row_max(levels))


@jit
def joined(one: Rest, other: Rest) -> Rest:
    return Rest(one.mass + other.mass, one.moment + other.moment, tl.maximum(one.second, other.second))


@jit
def statistic(call: Call, which: Tensor, number: Tensor) -> Tensor:
    """Pointers into the table."""
    return call.batch.table + call.size.to(tl.int64) * which + number


@jit
def write_canvas(canvas: Canvas, place: Tensor, mask: Tensor, token: Tensor, logprob: Tensor) -> None:
    """A negative token stands for an invalid row."""
    if canvas.tokens:
        valid = mask & (token >= 0)
        tl.store(canvas.tokens + place, token, valid)
        if canvas.order:
            tl.store(canvas.order + place, per_row(canvas.call, place, valid), valid)
        if canvas.logprobs:
            earlier = tl.load(canvas.logprobs + place, mask)
            tl.store(canvas.logprobs + place, tl.where(valid, logprob, nan()), mask & (earlier == earlier))


@jit
def write_token(call: Call, row: Row, valid: Tensor, final: Tensor, token: Tensor, logprob: Tensor) -> None:
    """Only a `final` result reaches the canvas, where a NaN from float32 could never be replaced."""
    token = tl.where(valid, token, -1)
    tl.store(call.batch.tokens + row.number, token, row.present)
    if not call.batch.selecting:
        write_canvas(call.canvas, row.place, row.live & final, token, logprob)  # fault: final-on-canvas


@jit
def write_statistics(
    call: Call, row: Row, valid: Tensor, token: Tensor, argmax: Tensor, rest: Rest, tilt: Tilt
) -> Tensor:
    """Returns the log-probability."""
    point = row.greedy & call.batch.greedy_is_point
    mass = tl.where(point, 0.0, rest.mass)
    second = tl.where(point, -INF, rest.second)
    total = 1.0 + mass
    log_total = log1p(mass)

    given_level = tl.broadcast_to(nan(), token.shape)
    if call.given:
        given = tl.load(call.given + row.number, row.live, -1)
        own = level(call, read_exactly(call, row, given.to(tl.int32)), tilt)
        own = tl.where(point & (given != token), -INF, own)
        given_level = tl.where((given >= 0) & (given < call.vocabulary), own, given_level)

    logprob = level(call, read_exactly(call, row, token), tilt) - log_total
    entropy = log_total - tl.where(point, 0.0, rest.moment) / total
    margin = -expm1(second) / total
    margin_deficit = (mass + tl.exp(second)) / total  # fault: margin-deficit
    log_normaliser = tilt.top / tilt.temperature + log_total
    stats = (logprob, entropy, margin, margin_deficit, log_normaliser, argmax, given_level - log_total)
    for which in tl.static_range(STATS):
        tl.store(statistic(call, which, row.number), tl.where(valid, stats[which], nan()), row.present)
    if call.cutoffs:
        tl.store(call.cutoffs + row.number, row.cutoff, valid)
    return logprob


@jit
def write_skipped(call: Call, row: Row) -> None:
    """For a program with no live entry."""
    tl.store(call.batch.tokens + row.number, -1, row.present)
    if call.plan.scored:
        for which in tl.static_range(STATS):
            tl.store(statistic(call, which, row.number), nan(), row.present)
