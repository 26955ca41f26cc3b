"""The two ways to choose masks without looking at the logits."""

from typing import NamedTuple

import triton.language as tl

from mdm_kernels._core.kernels import Remask
from mdm_kernels._core.rng import Purpose
from mdm_kernels.backends._triton._entry import Flags, Float64, Float64s, Int32, Int64, Int64s, Integers
from mdm_kernels.backends._triton._language import Tensor, column, jit, optional, per_row, row_sum, steps
from mdm_kernels.backends._triton._noise import row_keys, uniform
from mdm_kernels.backends._triton._records import Keys

CHOICE = tl.constexpr(Purpose.CHOICE.value)
COIN = tl.constexpr(Purpose.COIN.value)
NEVER = tl.constexpr(Remask.NEVER.value)
CAP = tl.constexpr(Remask.CAP.value)


class Choice(NamedTuple):
    x: Int64s
    mask_id: Int64
    counts: Integers
    width: Int32


class CoinFlips(NamedTuple):
    x: Int64s
    mask_id: Int64
    rate_t: Float64s
    rate_s: Float64s
    remask: Int32
    eta: Float64
    given: Flags


@jit
def _masks(choice: Choice, places: Tensor, inside: Tensor) -> Tensor:
    """1 at each mask."""
    return (inside & (tl.load(choice.x + places, inside) == choice.mask_id)).to(tl.int32)


@jit
def choose(results: "Int64s", keys: Keys, choice: Choice, batch: "Int32", length: "Int32", PLAN: tl.constexpr) -> None:
    """A program has one block. Each mask follows its own rank among those not yet taken, so blocks need not talk."""
    blocks = (length - 1) // PLAN.block + 1
    sequence = tl.program_id(0).to(tl.int64) // blocks * PLAN.rows + column(PLAN.rows)
    begin = tl.program_id(0) % blocks * PLAN.block
    present = sequence < batch
    start = sequence * length

    total = tl.full(start.shape, 0, tl.int32)
    before = total
    for first in steps(0, length, PLAN.block):
        positions = first + tl.arange(0, PLAN.block)
        total += row_sum(_masks(choice, start + positions, present & (positions < length)))
        before = tl.where(first < begin, total, before)
    taken = tl.minimum(tl.maximum(per_row(choice.counts, sequence, present), 0), tl.minimum(choice.width, total))

    positions = begin + tl.arange(0, PLAN.block)
    masked = _masks(choice, start + positions, present & (positions < length))
    rank = tl.where(masked != 0, before + tl.cumsum(masked, 1) - 1, -1)
    own_turn = tl.full(rank.shape, -1, tl.int32)
    own_keys = row_keys(keys, start, present)
    for turn in steps(0, tl.max(taken).to(tl.int32), 1):
        chosen = tl.where(turn < taken, (uniform(own_keys, CHOICE, turn) * (total - turn)).to(tl.int32), total)
        own_turn = tl.where(rank == chosen, turn, own_turn)
        rank = tl.where(rank == chosen, -1, rank - (rank > chosen).to(tl.int32))
    places = results + sequence * choice.width
    tl.store(places + own_turn, start + positions, own_turn >= 0)
    # As width <= L, this covers all the padding.
    tl.store(places + positions, -1, present & (positions >= taken) & (positions < choice.width))


@jit
def flip_coins(
    results: "Int64s", keys: Keys, flips: CoinFlips, size: "Int32", length: "Int32", PLAN: tl.constexpr
) -> None:
    place = tl.program_id(0).to(tl.int64) * PLAN.block + tl.arange(0, PLAN.block)
    present = place < size
    sequence = place.to(tl.int32) // length

    # `_core/chances.py`, operation for operation: to be masked again, and to be revealed.
    t = tl.load(flips.rate_t + sequence, present)
    s = tl.load(flips.rate_s + sequence, present)
    bound = tl.where(s > 0, tl.minimum(s / (1.0 - t), 1.0), 0.0)
    again = tl.where(flips.remask == CAP, tl.minimum(bound, flips.eta), bound * flips.eta)
    reveal = tl.where(t > 0, (t - s + again * (1.0 - t)) / t, 1.0)

    coin = uniform(row_keys(keys, place, present), COIN, 0)
    token = tl.load(flips.x + place, present)
    masked = token == flips.mask_id
    tl.store(results + place, tl.where(masked & (coin < reveal), place, -1), present)
    if flips.remask != NEVER:
        free = present & ~masked & (token >= 0) & (optional(flips.given, place, present, 0) == 0)
        tl.store(flips.x + place, flips.mask_id, free & (coin < again))
