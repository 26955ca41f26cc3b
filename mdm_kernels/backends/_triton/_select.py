"""Ranks the candidates that a draw has scored. It then either queues those in doubt for float64, or reveals the best.

A tile is [sequences, n]. A *column* is an entry's number within its sequence, and a *rank* its number from the best.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mdm_kernels._core.kernels import Outcome
from mdm_kernels.backends._triton._decide import enqueue
from mdm_kernels.backends._triton._language import element, jit, only_if, per_row, steps
from mdm_kernels.backends._triton._records import Rule, Selection
from mdm_kernels.backends._triton._results import ENTROPY, LOGPROB, statistic, write_canvas
from mdm_kernels.backends._triton._rows import open_entries
from mdm_kernels.backends._triton._rule import (
    ENTROPY_BOUND,
    NO_LIMIT,
    OUT,
    coarsened,
    confident_enough,
    key_of,
    shortfall_of,
    tier_of,
    within_bound,
)

# Bits of `Selection.phases`. Each phase needs the one before it to be done for the whole sequence.
MEASURE = tl.constexpr(1)
SORT = tl.constexpr(2)
CUT = tl.constexpr(4)

#: Relative; three times what float32 sums may get a shortfall or an entropy wrong by.
SCORE_ERROR = tl.constexpr(1e-4)  # fault: score-error

INVALID = tl.constexpr(int(Outcome.INVALID))
PASSED_OVER = tl.constexpr(int(Outcome.PASSED_OVER))
REVEALED = tl.constexpr(int(Outcome.REVEALED))


class Sequences(NamedTuple):
    """Those of one program, as [sequences, 1]."""

    number: Any  # Within the call.
    present: Any
    start: Any  # The number of its first entry.


class Ranked(NamedTuple):
    """The entries that have some ranks."""

    number: Any
    inside: Any
    tier: Any  # OUT if it is not inside.
    shortfall: Any


class Counts(NamedTuple):
    """Of each sequence: its valid candidates, and the least and the most that it may reveal."""

    valid: Any
    fewest: Any
    most: Any


class KeyRange(NamedTuple):
    """Where the keys that float64 would give may lie."""

    tier: Any
    lowest: Any
    highest: Any


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@jit
def _measure(call: Selection, sequences: Sequences, columns: tl.tensor, PLAN: tl.constexpr) -> None:
    draw = call.draw
    work = call.workspace
    entry = open_entries(draw, sequences.start - draw.batch.first + columns, sequences.present & (columns < call.width))
    token = tl.load(element(draw.tokens, entry.number, tl.int64), entry.live, other=-1)
    shortfall = shortfall_of(draw, call.rule, entry, token >= 0, PLAN)
    # Doubt is judged before a confidence is rounded to its format, which would hide how near the next one is.
    key = tl.where(call.doubting != 0, coarsened(shortfall), key_of(call.rule, shortfall))
    # As integers, keys are cheap to compare on any GPU, and have an order even if one is NaN.
    size = tl.abs(key).to(tl.int64, bitcast=True)
    tl.store(element(work.keys, entry.number, tl.int64), tl.where(key < 0, -size, size), entry.present)
    tl.store(element(work.places, entry.number, tl.int64), tl.where(entry.live, entry.place, -1), entry.present)
    tl.store(element(work.tiers, entry.number, tl.int32), tier_of(call.rule, token), entry.present)
    tl.store(element(work.shortfalls, entry.number, tl.float64), shortfall, entry.present)


@jit
def _tier_and_key(call: Selection, sequences: Sequences, columns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    inside = sequences.present & (columns < call.width)
    tier = tl.load(element(call.workspace.tiers, sequences.start + columns, tl.int32), inside, other=OUT + 1)
    return tier, tl.load(element(call.workspace.keys, sequences.start + columns, tl.int64), inside)


@jit
def _sort(call: Selection, sequences: Sequences, columns: tl.tensor, PLAN: tl.constexpr) -> None:
    """An entry's rank is the number of entries that go before it, so programs need not talk to each other."""
    tier, key = _tier_and_key(call, sequences, columns)
    rank = tl.full(tier.shape, 0, tl.int32)
    for first in steps(0, call.width, PLAN.block):
        rivals = first + tl.arange(0, PLAN.block)[None, :]
        rival_tier, rival_key = _tier_and_key(call, sequences, rivals)
        wins_tie = rivals[:, None, :] < columns[:, :, None]  # fault: leftmost-wins
        wins = tl.where(rival_key[:, None, :] == key[:, :, None], wins_tie, rival_key[:, None, :] > key[:, :, None])
        wins = tl.where(rival_tier[:, None, :] == tier[:, :, None], wins, rival_tier[:, None, :] < tier[:, :, None])
        rank += tl.sum(wins.to(tl.int32), 2)
    tl.store(element(call.workspace.order, sequences.start + rank, tl.int32), columns, tier <= OUT)


@jit
def _ranked(call: Selection, sequences: Sequences, ranks: tl.tensor) -> Ranked:
    work = call.workspace
    inside = sequences.present & (ranks >= 0) & (ranks < call.width)
    number = sequences.start + tl.load(element(work.order, sequences.start + ranks, tl.int32), inside)
    tier = tl.load(element(work.tiers, number, tl.int32), inside, other=OUT)
    return Ranked(number, inside, tier, tl.load(element(work.shortfalls, number, tl.float64), inside, other=0.0))


@jit
def _entropy(call: Selection, ranked: Ranked) -> tl.tensor:
    return tl.load(statistic(call.draw, ENTROPY, ranked.number), ranked.tier != OUT, other=0.0)


@jit
def _counts(call: Selection, sequences: Sequences, PLAN: tl.constexpr) -> Counts:
    rule = call.rule
    error = tl.where(call.doubting != 0, tl.full((), SCORE_ERROR, tl.float64), 0.0)
    valid = tl.full((PLAN.rows, 1), 0, tl.int32)
    fewest = valid + (rule.limit != NO_LIMIT).to(tl.int32)  # A limit always lets one through.
    most = fewest
    best_tier = _ranked(call, sequences, valid).tier
    spent_so_far = tl.full((PLAN.rows, 1), 0.0, tl.float64)
    largest_so_far = spent_so_far
    for first in steps(0, call.width, PLAN.block):
        ranks = first + tl.arange(0, PLAN.block)[None, :]
        own = _ranked(call, sequences, ranks)
        valid += tl.sum((own.tier != OUT).to(tl.int32), 1)[:, None]
        if rule.limit != NO_LIMIT:
            if rule.limit == ENTROPY_BOUND:
                entropy = _entropy(call, own)
                earlier = _entropy(call, _ranked(call, sequences, ranks - 1))
                largest_before = tl.maximum(tl.associative_scan(earlier, 1, _larger), largest_so_far)
                largest = tl.maximum(entropy, largest_before)
                costs = tl.minimum(entropy, largest_before)  # Subtracting the largest from the sum would cancel.
                spent = spent_so_far + tl.cumsum(costs, 1)
                surely = within_bound(rule, spent * (1.0 + error), largest)
                possibly = within_bound(rule, spent * (1.0 - error), largest)
                spent_so_far += tl.sum(costs, 1)[:, None]  # fault: entropy-carried
                largest_so_far = tl.max(largest, 1)[:, None]
            else:
                surely = confident_enough(rule, own.shortfall * (1.0 + error), ranks)
                possibly = confident_enough(rule, own.shortfall * (1.0 - error), ranks)
            passed = tl.where(own.tier == best_tier, ranks + 1, 0)
            fewest = tl.maximum(fewest, tl.max(tl.where(surely, passed, 0), 1)[:, None])
            most = tl.maximum(most, tl.max(tl.where(possibly, passed, 0), 1)[:, None])
    asked = tl.maximum(per_row(call.counts, sequences.number, sequences.present, tl.int64), 0)
    least = tl.minimum(asked, valid).to(tl.int32)
    return Counts(valid, tl.minimum(tl.maximum(fewest, least), valid), tl.minimum(tl.maximum(most, least), valid))


@jit
def _key_range(rule: Rule, ranked: Ranked) -> KeyRange:
    lowest = key_of(rule, ranked.shortfall * (1 + SCORE_ERROR))
    return KeyRange(ranked.tier, lowest, key_of(rule, ranked.shortfall * (1 - SCORE_ERROR)))


@jit
def _may_swap(better: KeyRange, worse: KeyRange) -> tl.tensor:
    return (better.tier == worse.tier) & (better.lowest <= worse.highest)


@jit
def _queue_those_in_doubt(call: Selection, sequences: Sequences, counts: Counts, PLAN: tl.constexpr) -> None:
    """Each candidate whose error could change the outcome. docs/internals/exactness.md shows why these are enough."""
    rule = call.rule
    last_in = counts.fewest - 1
    first_out = tl.minimum(counts.most, counts.valid - 1)
    worst_in = _key_range(rule, _ranked(call, sequences, last_in))
    best_out = _key_range(rule, _ranked(call, sequences, first_out))
    count_in_doubt = counts.fewest < counts.most  # fault: count-in-doubt
    cut_in_doubt = (counts.most > 0) & (counts.most < counts.valid) & _may_swap(worst_in, best_out)
    in_doubt = count_in_doubt | cut_in_doubt
    sum_in_doubt = only_if(rule.limit == ENTROPY_BOUND, count_in_doubt)  # fault: sum-in-doubt

    for first in steps(0, tl.max(tl.where(in_doubt, counts.valid, 0)), PLAN.block):
        ranks = first + tl.arange(0, PLAN.block)[None, :]
        ranked = _ranked(call, sequences, ranks)
        own = _key_range(rule, ranked)
        may_fall = (ranks >= last_in) | sum_in_doubt | _may_swap(own, worst_in)  # fault: may-fall
        may_rise = (ranks <= first_out) | _may_swap(best_out, own)  # fault: may-rise
        doubtful = in_doubt & (own.tier != OUT) & may_fall & may_rise & (own.lowest < own.highest)
        slot = ranked.number - call.draw.batch.first
        enqueue(call.draw, tl.reshape(slot, (slot.numel,)), tl.reshape(doubtful, (slot.numel,)))


@jit
def _reveal(call: Selection, sequences: Sequences, count: tl.tensor, PLAN: tl.constexpr) -> None:
    for first in steps(0, call.width, PLAN.block):
        ranks = first + tl.arange(0, PLAN.block)[None, :]
        own = _ranked(call, sequences, ranks)
        place = tl.load(element(call.workspace.places, own.number, tl.int64), own.inside, other=-1)
        token = tl.load(element(call.draw.tokens, own.number, tl.int64), own.tier != OUT, other=-1)
        revealed = ranks < count
        invalid = (place >= 0) & (own.tier == OUT)
        outcome = tl.where(invalid, INVALID, tl.where(revealed, REVEALED, PASSED_OVER))
        tl.store(element(call.results, own.number, tl.int64), token, own.inside)
        tl.store(element(call.results, own.number + call.draw.size, tl.int64), outcome, own.inside)

        tl.store(element(call.workspace.revealed, own.number, tl.int64), tl.where(revealed, place, -1), own.inside)
        written = only_if(call.rescored == 0, revealed)
        logprob = tl.load(statistic(call.draw, LOGPROB, own.number), only_if(call.scored != 0, written), other=0.0)
        write_canvas(call.canvas, place, written | invalid, token, logprob)


@jit
def rank(call: Selection, PLAN: tl.constexpr) -> None:
    """A launch with several phases, or with CUT, has one program for each sequence."""
    batch = call.draw.batch
    parts = (call.width - 1) // call.span + 1
    own = (tl.program_id(0) // parts * PLAN.rows + tl.arange(0, PLAN.rows)[:, None]).to(tl.int64)
    number = own + batch.first // call.width
    sequences = Sequences(number, own * call.width < batch.size, number * call.width)
    begin = tl.program_id(0) % parts * call.span
    end = tl.minimum(begin + call.span, call.width)

    if (call.phases & MEASURE) != 0:
        for first in steps(begin, end, PLAN.block):
            _measure(call, sequences, first + tl.arange(0, PLAN.block)[None, :], PLAN)
    tl.debug_barrier()
    if (call.phases & SORT) != 0:
        for first in steps(begin, end, PLAN.abreast):
            _sort(call, sequences, first + tl.arange(0, PLAN.abreast)[None, :], PLAN)
    tl.debug_barrier()
    if (call.phases & CUT) != 0:
        counts = _counts(call, sequences, PLAN)
        if call.doubting != 0:
            _queue_those_in_doubt(call, sequences, counts, PLAN)
        else:
            _reveal(call, sequences, counts.most, PLAN)
