"""The two ways to choose masks without looking at the logits."""

import triton.language as tl

from mdm_kernels._core.kernels import Remask
from mdm_kernels.backends._triton._language import element, jit, only_if, optional, per_row, steps
from mdm_kernels.backends._triton._noise import CHOICE, COIN, only_uniform, row_keys, uniform
from mdm_kernels.backends._triton._records import Choice, CoinFlips

NEVER = tl.constexpr(int(Remask.NEVER))
CAP = tl.constexpr(int(Remask.CAP))


@jit
def _masks(call: Choice, starts: tl.tensor, present: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """int32 [sequences, n]: 1 at each mask."""
    inside = present[:, None] & (positions < call.length)
    tokens = tl.load(element(call.x, starts[:, None] + positions, tl.int64), inside)
    return (inside & (tokens == call.mask_id)).to(tl.int32)


@jit
def choose(call: Choice, PLAN: tl.constexpr) -> None:
    """Each mask follows its own rank among those not yet taken, so the tiles of a sequence need not talk."""
    sequence = tl.program_id(0).to(tl.int64) * PLAN.rows + tl.arange(0, PLAN.rows)
    present = sequence < call.batch
    starts = sequence * call.length
    keys = row_keys(call.keys, starts, present)
    tile = tl.arange(0, PLAN.block)[None, :]
    begin = tl.program_id(1).to(tl.int64) * call.span

    total = tl.full((PLAN.rows,), 0, tl.int32)
    before = total
    for first in steps(0, call.length.to(tl.int64), PLAN.block):
        total += tl.sum(_masks(call, starts, present, first + tile), 1)
        before = tl.where(first < begin, total, before)
    wanted = tl.minimum(per_row(call.counts, sequence, present, tl.int64), call.width)
    taken = tl.maximum(tl.minimum(wanted, total), 0).to(tl.int32)
    turns = tl.max(taken, 0)
    results = element(call.places, sequence[:, None] * call.width, tl.int64)

    for first in steps(begin, tl.minimum(begin + call.span, call.length), PLAN.block):
        positions = first + tile
        masked = _masks(call, starts, present, positions)
        rank = tl.where(masked != 0, before[:, None] + tl.cumsum(masked, 1) - 1, -1)
        own_turn = tl.full(rank.shape, -1, tl.int32)
        for turn in steps(0, turns, 1):
            u = uniform(keys, CHOICE, turn)
            chosen = tl.where(turn < taken, (u * (total - turn).to(tl.float64)).to(tl.int32), total)[:, None]
            own_turn = tl.where(rank == chosen, turn, own_turn)
            rank = tl.where(rank == chosen, -1, rank - (rank > chosen).to(tl.int32))
        tl.store(results + own_turn, starts[:, None] + positions, own_turn >= 0)
        # As width <= L, this covers all the padding.
        tl.store(results + positions, -1, present[:, None] & (positions >= taken[:, None]) & (positions < call.width))
        before += tl.sum(masked, 1)


@jit
def _chances(call: CoinFlips, sequence: tl.tensor, present: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`_core/chances.py`, operation for operation: to be revealed, and to be masked again."""
    t = tl.load(element(call.rate_t, sequence, tl.float64), present)
    s = tl.load(element(call.rate_s, sequence, tl.float64), present)
    bound = tl.where(s > 0, tl.minimum(s / (1.0 - t), 1.0), 0.0)
    again = tl.where(call.remask == CAP, tl.minimum(bound, call.eta), bound * call.eta)
    return tl.where(t > 0, (t - s + again * (1.0 - t)) / t, 1.0), again


@jit
def flip_coins(call: CoinFlips, PLAN: tl.constexpr) -> None:
    place = tl.program_id(0).to(tl.int64) * PLAN.block + tl.arange(0, PLAN.block)
    present = place < call.size
    reveal, again = _chances(call, place.to(tl.int32) // call.length, present)
    coin = only_uniform(row_keys(call.keys, place, present), COIN)
    x = element(call.x, place, tl.int64)
    token = tl.load(x, present)
    masked = token == call.mask_id
    tl.store(element(call.places, place, tl.int64), tl.where(masked & (coin < reveal), place, -1), present)

    given = optional(call.given, place, present, tl.full(place.shape, 0, tl.uint8)) != 0
    free = only_if(call.remask != NEVER, present & ~masked & (token >= 0) & ~given)
    tl.store(x, token * 0 + call.mask_id, free & (coin < again))
