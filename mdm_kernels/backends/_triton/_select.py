"""Ranks the candidates that a draw has scored. It then either queues those in doubt for float64, or reveals the best.

A tile is [sequences, n], and `start` is the number of each sequence's first entry. A *position* is an entry's number
within its sequence, and a *rank* its number from the best.
"""

from typing import Any, NamedTuple

import triton.language as tl

from mdm_kernels._core.kernels import Outcome
from mdm_kernels.backends._triton._decide import enqueue
from mdm_kernels.backends._triton._entry import Float64s, Int32, Int32s, Int64s, Integers, Switch
from mdm_kernels.backends._triton._language import (
    Tensor,
    bits_of,
    column,
    filled,
    jit,
    larger,
    optional,
    per_row,
    row_max,
    row_sum,
    steps,
)
from mdm_kernels.backends._triton._reader import any_listed
from mdm_kernels.backends._triton._records import Call
from mdm_kernels.backends._triton._results import ENTROPY, LOGPROB, statistic, write_canvas
from mdm_kernels.backends._triton._rows import open_rows
from mdm_kernels.backends._triton._rule import (
    ENTROPY_BOUND,
    NO_LIMIT,
    WITH_SLACK,
    Rule,
    coarsened,
    confident_enough,
    key_of,
    shortfall_of,
)

#: Each phase needs the one before it to be done for the whole sequence.
MEASURE, SORT, CUT, ALL_PHASES = map(tl.constexpr, (1, 2, 4, 7))
#: Tiers. A lower one always goes first.
NORMAL, LAST, SPOILED, NO_CANDIDATE = map(tl.constexpr, range(4))
INVALID, PASSED_OVER, REVEALED = (tl.constexpr(outcome.value) for outcome in Outcome)

#: Relative; three times what float32 sums may get a shortfall or an entropy wrong by.
SCORE_ERROR = tl.constexpr(1e-4)  # fault: score-error


class Selection(NamedTuple):
    rule: Rule
    width: Int32
    counts: Integers
    left: Int64s
    scored: Switch  # The canvas gets the draw's log-probabilities.
    rescored: Switch  # Another draw will write the revealed tokens.
    results: Int64s
    # The rest is scratch memory, with a word for each entry.
    tiers: Int32s
    shortfalls: Float64s
    keys: Int64s
    order: Int32s  # Each sequence's positions, from best to worst.
    revealed: Int64s  # The places of that other draw.


class Ranked(NamedTuple):
    """The entries that have some ranks."""

    number: Any
    inside: Any
    tier: Any
    valid: Any
    shortfall: Any


@jit
def _inside(call: Call, selection: Selection, start: Tensor, positions: Tensor) -> Tensor:
    return (start - call.batch.first < call.batch.size) & (positions >= 0) & (positions < selection.width)


@jit
def _measure(call: Call, selection: Selection, start: Tensor, positions: Tensor) -> None:
    row = open_rows(call, start - call.batch.first + positions, _inside(call, selection, start, positions))
    token = tl.load(call.batch.tokens + row.number, row.live, -1).to(tl.int32)
    tier = tl.where(any_listed(selection.rule.last, token, token + 1), LAST, NORMAL)
    tier = tl.where(token >= 0, tier, tl.where(row.live, SPOILED, NO_CANDIDATE))
    shortfall = shortfall_of(call, selection.rule, row, token >= 0)
    # Doubt is judged before a confidence is rounded to its format, which would hide how near the next one is.
    key = tl.where(call.batch.doubting, coarsened(shortfall), key_of(selection.rule, shortfall))
    # As integers, keys are cheap to compare on any GPU, and have an order even if one is NaN.
    size = bits_of(tl.abs(key)).to(tl.int64)
    tl.store(selection.keys + row.number, tl.where(key < 0, -size, size), row.present)
    tl.store(selection.tiers + row.number, tier, row.present)
    tl.store(selection.shortfalls + row.number, shortfall, row.present)


@jit
def _tier_and_key(call: Call, selection: Selection, start: Tensor, positions: Tensor) -> tuple:
    inside = _inside(call, selection, start, positions)
    number = start + positions
    return tl.load(selection.tiers + number, inside, NO_CANDIDATE + 1), tl.load(selection.keys + number, inside)


@jit
def _sort(call: Call, selection: Selection, start: Tensor, first: Tensor) -> None:
    """An entry's rank is the number of entries that go before it, so programs need not talk to each other."""
    start = start[:, None]
    positions = first + column(call.plan.abreast)
    tier, key = _tier_and_key(call, selection, start, positions)
    rank = tl.full(tier.shape, 0, tl.int32)
    for first_rival in steps(0, selection.width, call.plan.block):
        rivals = first_rival + tl.arange(0, call.plan.block)
        rival_tier, rival_key = _tier_and_key(call, selection, start, rivals)
        wins = tl.where(rival_key == key, rivals < positions, rival_key > key)  # fault: leftmost-wins
        wins = tl.where(rival_tier == tier, wins, rival_tier < tier)
        rank += tl.sum(wins.to(tl.int32), 2, keep_dims=True)
    tl.store(selection.order + start + rank, positions, tier <= NO_CANDIDATE)


@jit
def _ranked(call: Call, selection: Selection, start: Tensor, ranks: Tensor) -> Ranked:
    inside = _inside(call, selection, start, ranks)
    number = start + tl.load(selection.order + start + ranks, inside)
    tier = tl.load(selection.tiers + number, inside, NO_CANDIDATE)
    return Ranked(number, inside, tier, tier < SPOILED, tl.load(selection.shortfalls + number, inside, 0.0))


@jit
def _counts(call: Call, selection: Selection, start: Tensor, error: Tensor) -> tuple:
    """Of each sequence: its valid candidates, and the least and the most that it may reveal with this error."""
    rule = selection.rule
    valid = tl.full(start.shape, 0, tl.int32)
    fewest = tl.where(rule.limit == NO_LIMIT, valid, 1)  # A limit always lets one through.
    most = fewest
    best_tier = _ranked(call, selection, start, valid).tier
    spent_so_far = valid.to(tl.float64)
    largest_so_far = spent_so_far
    for first in steps(0, selection.width, call.plan.block):
        ranks = first + tl.arange(0, call.plan.block)
        own = _ranked(call, selection, start, ranks)
        valid += row_sum(own.valid.to(tl.int32))
        if rule.limit != NO_LIMIT:
            if rule.limit == ENTROPY_BOUND:
                previous = _ranked(call, selection, start, ranks - 1)
                entropy = tl.load(statistic(call, ENTROPY, own.number), own.valid, 0.0)
                earlier = tl.load(statistic(call, ENTROPY, previous.number), previous.valid, 0.0)
                largest_before = tl.maximum(tl.associative_scan(earlier, 1, larger), largest_so_far)
                largest = tl.maximum(entropy, largest_before)
                costs = tl.minimum(entropy, largest_before)  # Subtracting the largest from the sum would cancel.
                spent = spent_so_far + tl.cumsum(costs, 1)
                bound = rule.value * WITH_SLACK + largest * 2.0**-53
                surely = spent * (1.0 + error) <= bound
                possibly = spent * (1.0 - error) <= bound
                spent_so_far += row_sum(costs)  # fault: entropy-carried
                largest_so_far = row_max(largest)
            else:
                surely = confident_enough(rule, own.shortfall * (1.0 + error), ranks)
                possibly = confident_enough(rule, own.shortfall * (1.0 - error), ranks)
            passed = tl.where(own.tier == best_tier, ranks + 1, 0)
            fewest = tl.maximum(fewest, row_max(tl.where(surely, passed, 0)))
            most = tl.maximum(most, row_max(tl.where(possibly, passed, 0)))
    asked = per_row(selection.counts, start // selection.width, _inside(call, selection, start, start * 0))
    fewest = tl.minimum(tl.maximum(fewest, asked), valid)
    most = tl.minimum(tl.maximum(most, asked), valid)
    return valid, fewest.to(tl.int32), most.to(tl.int32)


@jit
def _may_swap(rule: Rule, better: Ranked, worse: Ranked) -> Tensor:
    lowest = key_of(rule, better.shortfall * (1 + SCORE_ERROR))
    return (better.tier == worse.tier) & (lowest <= key_of(rule, worse.shortfall * (1 - SCORE_ERROR)))


@jit
def _queue_those_in_doubt(
    call: Call, selection: Selection, start: Tensor, valid: Tensor, fewest: Tensor, most: Tensor
) -> None:
    """Each candidate whose error could change the outcome. docs/internals/exactness.md shows why these are enough."""
    rule = selection.rule
    last_in = fewest - 1
    first_out = tl.minimum(most, valid - 1)
    worst_in = _ranked(call, selection, start, last_in)
    best_out = _ranked(call, selection, start, first_out)
    count_in_doubt = fewest < most  # fault: count-in-doubt
    in_doubt = count_in_doubt | (most > 0) & (most < valid) & _may_swap(rule, worst_in, best_out)
    sum_in_doubt = tl.where(rule.limit == ENTROPY_BOUND, count_in_doubt, False)  # fault: sum-in-doubt

    for first in steps(0, tl.max(tl.where(in_doubt, valid, 0)), call.plan.block):
        ranks = first + tl.arange(0, call.plan.block)
        own = _ranked(call, selection, start, ranks)
        may_fall = (ranks >= last_in) | sum_in_doubt | _may_swap(rule, own, worst_in)  # fault: may-fall
        may_rise = (ranks <= first_out) | _may_swap(rule, best_out, own)  # fault: may-rise
        may_move = key_of(rule, own.shortfall * (1 + SCORE_ERROR)) < key_of(rule, own.shortfall * (1 - SCORE_ERROR))
        enqueue(call, own.number, in_doubt & own.valid & may_fall & may_rise & may_move)


@jit
def _reveal(call: Call, selection: Selection, start: Tensor, count: Tensor) -> None:
    for first in steps(0, selection.width, call.plan.block):
        ranks = first + tl.arange(0, call.plan.block)
        own = _ranked(call, selection, start, ranks)
        place = optional(call.batch.places, own.number, own.inside, own.number)
        token = tl.load(call.batch.tokens + own.number, own.valid, -1)
        revealed = ranks < count
        spoiled = own.tier == SPOILED
        outcome = tl.where(spoiled, INVALID, tl.where(revealed, REVEALED, PASSED_OVER))
        tl.store(selection.results + own.number, token, own.inside)
        tl.store(selection.results + own.number + call.size, outcome, own.inside)

        tl.store(selection.revealed + own.number, tl.where(revealed, place, -1), own.inside)
        logprob = tl.load(statistic(call, LOGPROB, own.number), revealed & selection.scored, 0.0)
        write_canvas(call.canvas, place, tl.where(selection.rescored, spoiled, spoiled | revealed), token, logprob)


@jit
def rank(call: Call, selection: Selection, phases: "Int32", span: "Int32") -> None:
    """A program has `span` positions. With several phases, or with CUT, that must be the whole sequence."""
    PLAN: tl.constexpr = call.plan
    parts = (selection.width - 1) // span + 1
    sequence = tl.program_id(0) // parts * PLAN.rows + column(PLAN.rows)
    start = sequence.to(tl.int64) * selection.width + call.batch.first
    begin = tl.program_id(0) % parts * span
    end = tl.minimum(begin + span, selection.width)

    if phases & MEASURE:
        for first in steps(begin, end, PLAN.block):
            _measure(call, selection, start, first + tl.arange(0, PLAN.block))
    tl.debug_barrier()
    if phases & SORT:
        for first in steps(begin, end, PLAN.abreast):
            _sort(call, selection, start, first)
    tl.debug_barrier()
    if phases & CUT:
        valid, fewest, most = _counts(
            call, selection, start, tl.where(call.batch.doubting, filled(start, SCORE_ERROR), 0.0)
        )
        if call.batch.doubting:
            _queue_those_in_doubt(call, selection, start, valid, fewest, most)
        else:
            _reveal(call, selection, start, most)
            if selection.left:
                tl.store(selection.left + start // selection.width, valid - most, valid > 0)
