"""Float64 work on a tile of [rows, n] tokens: the part of a draw that decides."""

import triton.language as tl

from mdm_kernels.backends._triton._language import INF, any_of, jit, optional
from mdm_kernels.backends._triton._noise import INVERSE_CDF, as_columns, exponential, only_uniform
from mdm_kernels.backends._triton._records import Call
from mdm_kernels.backends._triton._results import Rest, write_skipped, write_statistics, write_token
from mdm_kernels.backends._triton._rows import (
    Row,
    Tilt,
    is_valid,
    level,
    open_rows,
    program_entries,
    read_exactly,
    scored_tilt,
    tilted,
    weight,
)

NO_TOKEN = tl.constexpr(2**31 - 1)


@jit
def first_best(values: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's largest value, and the lowest id that has it."""
    best = tl.max(values, 1)
    return best, tl.min(tl.where(values == best[:, None], ids, NO_TOKEN), 1)


@jit
def row_uniform(call: Call, row: Row) -> tl.tensor:
    return optional(call.uniforms, row.entry.number, row.live, only_uniform(row.keys, INVERSE_CDF))


@jit
def crossing(w: tl.tensor, before: tl.tensor, target: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where the running sum from `before` first passes `target`, the sum up to there, and whether it does pass.

    Sums in another order round otherwise, so a weight of zero is ruled out by name. If the target is never passed,
    the place is that of the last weight above zero, or -1.
    """
    places = tl.arange(0, w.shape[1])[None, :]
    passed = before[:, None] + tl.cumsum(w, 1) > target[:, None]
    ranks = tl.where(w > 0, tl.where(passed, 2 * w.shape[1] - places, places), -1)
    rank = tl.max(ranks, 1)
    found = rank >= w.shape[1]
    place = tl.where(found, 2 * w.shape[1] - rank, rank)
    return place, before + tl.sum(tl.where(places < place[:, None], w, 0.0), 1), found


@jit
def race(
    call: Call, row: Row, x: tl.tensor, columns: tl.tensor, tilt: Tilt, PLAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The best Gumbel score among these tokens, and who has it."""
    noise = exponential(as_columns(row.keys), columns + call.params.first_token) + call.params.noise_floor
    return first_best(level(x, tilt, PLAN) - tl.log(noise), columns)


@jit
def rest_of_block(x: tl.tensor, is_top: tl.tensor, tilt: Tilt, PLAN: tl.constexpr) -> Rest:
    levels = tl.where(is_top, -INF, level(x, tilt, PLAN))
    w = tl.exp(levels)
    return Rest(tl.sum(w, 1), tl.sum(tl.where(w > 0, w * levels, 0.0), 1), tl.max(levels, 1))


@jit
def _draw_whole(call: Call, row: Row, PLAN: tl.constexpr) -> None:
    columns = tl.arange(0, PLAN.block)[None, :]
    x = read_exactly(call, row, columns, PLAN)
    top, argmax = first_best(tl.where(x < INF, x, INF), columns)
    valid = is_valid(row, top, PLAN)
    tilt = tilted(top, row.temperature, row.cutoff)
    zero = tl.full(top.shape, 0.0, tl.float64)
    token = argmax
    if PLAN.method == "gumbel":
        _, token = race(call, row, x, columns, tilt, PLAN)
    elif PLAN.method == "inverse_cdf":
        w = weight(x, tilt, PLAN)
        token, _, _ = crossing(w, zero, row_uniform(call, row) * tl.sum(w, 1))
    token = tl.where(row.greedy, argmax, token)

    logprob = zero
    if PLAN.scored:
        tilt = scored_tilt(call, row, top)
        rest = rest_of_block(x, columns == argmax[:, None], tilt, PLAN)
        logprob = write_statistics(call, row, valid, token, argmax, rest, tilt, PLAN)
    write_token(call, row, valid, row.live, token, logprob)


@jit
def draw_short(call: Call, PLAN: tl.constexpr) -> None:
    """The whole draw, for rows of one block."""
    entry = program_entries(call, PLAN)
    if any_of(entry.live):
        _draw_whole(call, open_rows(call, entry, PLAN), PLAN)
    else:
        write_skipped(call, entry, PLAN)
