"""From the blocks' summaries to a row's token and scores, and the float64 redo of the rows that they leave in doubt."""

import triton.language as tl

from mdm_kernels.backends._triton._language import (
    INF,
    NO_TOKEN,
    Tensor,
    any_of,
    bits_of,
    column,
    filled,
    first_best,
    from_bits,
    jit,
    row_max,
    row_sum,
    steps,
)
from mdm_kernels.backends._triton._noise import exponential
from mdm_kernels.backends._triton._reader import read_exactly
from mdm_kernels.backends._triton._records import Call
from mdm_kernels.backends._triton._results import Rest, joined, rest_of, write_skipped, write_statistics, write_token
from mdm_kernels.backends._triton._rows import (
    Row,
    Tilt,
    block_count,
    crossing,
    drawn_tilt,
    is_valid,
    level,
    open_group,
    open_rows,
    scored_tilt,
    scratch_of,
    weight,
)
from mdm_kernels.backends._triton._scan import COUNTERS, DRAW, MASS, MOMENT, TOP, summary
from mdm_kernels.backends._triton._summaries import (
    CHUNK,
    block_masses,
    block_scale,
    find_top,
    row_mass,
    summarised,
    sums_hold,
)

#: The relative error of a block's float32 sum. docs/internals/triton.md derives it, and the two below.
SUM_ERROR = tl.constexpr(10 * 2.0**-24)  # fault: sum-error
#: Float64 rounding and the tokens beyond the scan's reach, as a share of the row's total.
SUM_SLACK = tl.constexpr(2.0**-40)
#: How far the logarithm of a float32 cost may lie above the truth.
RACE_SLACK = tl.constexpr(2.0**-10)  # fault: race-slack

#: This word of row n's own holds turn n of the queue: the slot to redo, and how many pieces of it are done.
QUEUE = tl.constexpr(1)


@jit
def _tokens(call: Call, block: Tensor) -> Tensor:
    return block * call.plan.block + tl.arange(0, call.plan.block)


@jit
def _inverse_cdf(call: Call, row: Row, tilt: Tilt) -> tuple:
    """The token, and whether no error in the float32 sums could change it."""
    total = row_mass(call, row, tilt)
    target = row.u * total
    block = tl.full(total.shape, 0, tl.int32)
    before = block.to(tl.float64)
    passed = before
    settled = block != 0
    for first in steps(0, block_count(call), CHUNK):
        masses = block_masses(call, row, first, tilt)
        place, low, found = crossing(masses, passed, target)
        moves = ~settled & (place >= 0)
        block = tl.where(moves, first + place, block)
        before = tl.where(moves, low, before)
        passed += row_sum(masses)
        settled |= found

    tokens = _tokens(call, block)
    w = weight(call, read_exactly(call, row, tokens), tilt)
    place, low, found = crossing(w, before, target)
    token = block * call.plan.block + place
    high = low + row_sum(tl.where(tokens == token, w, 0.0))
    doubt = ((1.0 - row.u) * before + row.u * (total - before)) * SUM_ERROR + total * SUM_SLACK
    return token, found & (target - low > doubt) & (high - target > doubt) & sums_hold(call, tilt)


@jit
def _race(call: Call, row: Row, x: Tensor, tokens: Tensor, tilt: Tilt) -> tuple:
    """The best Gumbel score among these tokens, and who has it."""
    noise = exponential(row.keys, tokens + call.params.first_token) + call.params.noise_floor
    return first_best(level(call, x, tilt) - tl.log(noise), tokens)


@jit
def _challenged(call: Call, row: Row, best: Tensor, token: Tensor, rivals: Tensor, tilt: Tilt) -> tuple:
    score, rival = _race(call, row, read_exactly(call, row, rivals), rivals, tilt)
    wins = (score > best) | (score == best) & (rival < token)
    return tl.where(wins, score, best), tl.where(wins, rival, token)


@jit
def _gumbel(call: Call, row: Row, racing: Tensor, tilt: Tilt) -> Tensor:
    """Race each block's favourite in float64, and then the whole of each block whose runner-up might still win."""
    best = filled(racing, -INF)
    token = tl.full(racing.shape, NO_TOKEN, tl.int32)
    for first in steps(0, block_count(call), CHUNK):
        blocks = first + tl.arange(0, CHUNK)
        entrants = bits_of(summarised(call, row, DRAW, blocks, 0.0))
        best, token = _challenged(call, row, best, token, blocks * call.plan.block + entrants.to(tl.int32), tilt)
        cost = from_bits((entrants >> 32).to(tl.int32)).to(tl.float64)
        hope = level(call, summarised(call, row, TOP, blocks, call.plan.nothing), tilt) - tl.log(cost) + RACE_SLACK
        hope = tl.where(racing & (hope >= best), hope, -INF)
        for _ in steps(0, tl.max(row_sum((hope > -INF).to(tl.int32))), 1):
            highest, block = first_best(hope, blocks)
            hope = tl.where(blocks == block, -INF, hope)
            if any_of(highest >= best):
                for part in range(
                    0, call.plan.block, CHUNK
                ):  # In parts, to keep this rare path from costing registers.
                    rivals = block * call.plan.block + part + tl.arange(0, CHUNK)
                    best, token = _challenged(call, row, best, token, rivals, tilt)
    return token


@jit
def _with_other_blocks(call: Call, row: Row, rest: Rest, top_block: Tensor, tilt: Tilt) -> Rest:
    for first in steps(0, block_count(call), CHUNK):
        blocks = first + tl.arange(0, CHUNK)
        tops = tl.where(blocks == top_block, -INF, summarised(call, row, TOP, blocks, -INF))
        levels = level(call, tops, tilt)
        counted = levels > -INF
        masses = summarised(call, row, MASS, blocks, 0.0)
        moments = summarised(call, row, MOMENT, blocks, 0.0)
        if not call.plan.redone:
            scale = block_scale(call, tops, tilt)
            counted &= scale > 0
            moments = scale * (moments + masses * levels)
            masses *= scale
        mass = row_sum(tl.where(counted, masses, 0.0))
        rest = joined(rest, Rest(mass, row_sum(tl.where(counted, moments, 0.0)), row_max(levels)))
    return rest


@jit
def _decide(call: Call, row: Row) -> Tensor:
    """Write the rows' results. Returns which of them float32 sums leave in doubt."""
    top, top_block = find_top(call, row)
    valid = is_valid(call, row, top)
    token = top_block
    sure = row.live
    if call.plan.method == "gumbel":
        token = _gumbel(call, row, valid & ~row.greedy, drawn_tilt(row, top))
    elif call.plan.method == "inverse_cdf":
        token, sure = _inverse_cdf(call, row, drawn_tilt(row, top))
        sure |= row.greedy

    logprob = filled(top, 0)
    if call.plan.scored or any_of(row.greedy):
        tokens = _tokens(call, top_block)
        x = read_exactly(call, row, tokens)
        _, argmax = first_best(x, tokens)
        token = argmax if call.plan.method == "greedy" else tl.where(row.greedy, argmax, token)
        if call.plan.scored:
            tilt = scored_tilt(call, row, top)
            rest = _with_other_blocks(call, row, rest_of(call, x, tokens == argmax, tilt), top_block, tilt)
            logprob = write_statistics(call, row, valid, token, argmax, rest, tilt)
            sure &= tl.where(call.force_float64, False, sums_hold(call, tilt))
    doubtful = valid & ~sure
    write_token(call, row, valid, row.live if call.plan.redone else ~doubtful, token, logprob)
    return doubtful


@jit
def _draw_short(call: Call, row: Row) -> None:
    """The whole draw in float64, for rows of one block."""
    tokens = tl.arange(0, call.plan.block)
    x = read_exactly(call, row, tokens)
    top, argmax = first_best(tl.where(x < INF, x, INF), tokens)
    valid = is_valid(call, row, top)
    token = argmax
    if call.plan.method == "gumbel":
        _, token = _race(call, row, x, tokens, drawn_tilt(row, top))
    elif call.plan.method == "inverse_cdf":
        w = weight(call, x, drawn_tilt(row, top))
        token, _, _ = crossing(w, 0.0, row.u * row_sum(w))
    token = tl.where(row.greedy, argmax, token)
    logprob = 0.0
    if call.plan.scored:
        tilt = scored_tilt(call, row, top)
        logprob = write_statistics(call, row, valid, token, argmax, rest_of(call, x, tokens == argmax, tilt), tilt)
    write_token(call, row, valid, row.live, token, logprob)


@jit
def _queue_length(call: Call) -> Tensor:
    return (call.batch.scratch + COUNTERS).to(tl.pointer_type(tl.int32)) + call.batch.doubting.to(tl.int32)


@jit
def _queue(call: Call, turn: Tensor) -> Tensor:
    return (scratch_of(call, turn) + QUEUE).to(tl.pointer_type(tl.int32))


@jit
def enqueue(call: Call, number: Tensor, wanted: Tensor) -> None:
    """Hand entries to the next `redo`. Their order in the queue varies from run to run, but no result depends on it."""
    wanted = wanted.reshape(wanted.numel)
    ones = wanted.to(tl.int32)
    count = tl.sum(ones)
    if count > 0:
        turns = _queue(call, tl.atomic_add(_queue_length(call), count, sem="relaxed") + tl.cumsum(ones) - 1)
        tl.store(turns, number.reshape(wanted.shape) - call.batch.first, wanted)
        tl.store(turns + 1, 0, wanted)


@jit
def finish(call: Call) -> None:
    row = open_group(call, tl.program_id(0))
    if not any_of(row.live):
        write_skipped(call, row)
    elif call.plan.short:
        _draw_short(call, row)
    else:
        enqueue(call, row.number, _decide(call, row))


@jit
def _queued_rows(call: Call, turns: Tensor, length: Tensor) -> Row:
    return open_rows(call, tl.load(_queue(call, turns), turns < length, 0), turns < length)


@jit
def _sum_again(call: Call, row: Row, block: Tensor) -> None:
    """Replace one block's sums for each entry of `row` by its share of the row, in float64."""
    top, _ = find_top(call, row)
    x = read_exactly(call, row, _tokens(call, block))
    sums = summary(row.scratch, block)
    wanted = row.live & (block < block_count(call))
    if call.plan.method == "inverse_cdf":
        tl.store(sums + DRAW, row_sum(weight(call, x, drawn_tilt(row, top))), wanted)
    if call.plan.scored:
        everything = rest_of(call, x, False, scored_tilt(call, row, top))
        tl.store(sums + MASS, everything.mass, wanted)
        tl.store(sums + MOMENT, everything.moment, wanted)


@jit
def redo(call: Call) -> None:
    """Share the queued rows out in pieces among all programs. Whichever ends a row's last piece decides the row."""
    PLAN: tl.constexpr = call.plan
    length = tl.load(_queue_length(call))
    parts = (call.vocabulary - 1) // PLAN.tile + 1
    worker = column(PLAN.rows * PLAN.abreast)
    for piece in steps(tl.program_id(0), (length + PLAN.rows - 1) // PLAN.rows * parts, tl.num_programs(0)):
        first = piece // parts * PLAN.rows
        workers = _queued_rows(call, first + worker // PLAN.abreast, length)
        _sum_again(call, workers, piece % parts * PLAN.abreast + worker % PLAN.abreast)
        tl.debug_barrier()  # One thread counts the piece, and it must vouch for the stores of all.
        if tl.atomic_add(_queue(call, first) + 1, 1, sem="acq_rel") == parts - 1:
            _decide(call, _queued_rows(call, first + column(PLAN.rows), length))
