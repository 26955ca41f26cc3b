"""ReMDM's steps. Each position flips a coin at each step, and only a step that reveals something is a model call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._decode.blocks import Blocks
from mdm_kernels._decode.logits import Logits
from mdm_kernels._decode.sampler import Query, Sampler
from mdm_kernels._decode.state import State
from mdm_kernels.samplers._planned import Events, FollowsPlan, Plan, shuffled


class Chances(NamedTuple):
    #: [B, blocks + 1, N, 3]: each step's time, the chance that it reveals a mask, and that it masks a token again.
    table: Tensor
    steps: Tensor  # [B, blocks + 1].

    @property
    def earlier_steps(self) -> Tensor:
        """Those of the blocks before each. A step's coins are numbered from the start of the run."""
        return self.steps.cumsum(1) - self.steps


Transitions = Callable[[State, Blocks], Chances]


def _flip_every_coin(state: State, blocks: Blocks, chances: Chances) -> tuple[Events, Events]:
    """The reveals and the remasks of a whole run. Blocks are independent, so all take their steps together."""
    sequences = state.sequences[:, None]
    steps = chances.steps[sequences, blocks.index] * blocks.exists
    first_coins = chances.earlier_steps[sequences, blocks.index]
    masked = blocks.exists
    reveals, remasks = [], []
    for step in range(int(steps.max())):
        _, reveal, again = chances.table[sequences, blocks.index, step].unbind(2)
        coins = state.uniforms(blocks.positions, first_coins + step)
        flips = (coins < reveal.where(masked, again)) & (step < steps)
        reveals.append(_events(flips & masked, step))
        remasks.append(_events(flips & ~masked, step))
        masked = masked ^ flips
    return Events(*np.concatenate(reveals, 1)), Events(*np.concatenate(remasks, 1))


def _events(flags: Tensor, step: int) -> Any:
    masks = np.flatnonzero(flags.numpy())
    return np.stack([masks, np.full_like(masks, step)])


class Remasking(FollowsPlan):
    """The coins ignore the network, so the whole run is planned."""

    remasks = True

    def __init__(self, transitions: Transitions) -> None:
        self._transitions = transitions

    def init(self, state: State, blocks: Blocks) -> Plan:
        chances = self._transitions(state, blocks)
        reveals, remasks = _flip_every_coin(state, blocks, chances)
        sequences = reveals.masks // blocks.index.shape[1]
        times = chances.table.numpy()[sequences, reveals.of_mask(blocks.index), reveals.moments, 0]
        return Plan.of(state, blocks, times, reveals, remasks)

    def reseed(self, state: State) -> Any:
        return shuffled(state)


class _Weighted(NamedTuple):
    chances: Chances
    tick: Tensor  # [B]: the step of the block's grid.
    weights: Tensor  # [B, K].
    coins: Tensor  # [B, K]: those of a `tick` above 0. It was chosen for them, so a new seed must not flip them again.


class WeightedRemasking(Sampler):
    """ReMDM's "conf". A block's known tokens share one chance to be masked again, in proportion to their weights."""

    remasks = True
    needs_host = True

    def __init__(self, transitions: Transitions) -> None:
        self._transitions = transitions

    def init(self, state: State, blocks: Blocks) -> _Weighted:
        weights = torch.zeros_like(state.window, dtype=torch.float64)
        return _Weighted(self._transitions(state, blocks), torch.zeros_like(state.key), weights, weights)

    def query(self, state: State) -> Query:
        """`update` has run ahead to the next reveal, unless the block is new. There no step before it does anything."""
        tick = self._run_ahead(state, state.carry.tick)
        shown, _ = self._flip(state, tick)
        return Query(state.window.where(shown, -1), state.of_step(state.carry.chances.table, tick)[:, 0].float())

    def update(self, state: State, logits: Logits) -> Tensor:
        carry = state.carry
        tick = self._run_ahead(state, carry.tick)
        shown, hidden = self._flip(state, tick)
        state.carry = carry._replace(weights=(-logits.stats().logprob.exp()).exp().where(shown, carry.weights))
        logits.reveal()
        state.remask(state.window.where(hidden, -1))
        tick = self._run_ahead(state, tick + 1)
        ends = tick >= state.of_block(carry.chances.steps)
        state.carry = state.carry._replace(tick=tick * ~ends, coins=self._coins(state, tick))
        return ends

    def _coins(self, state: State, tick: Tensor) -> Tensor:
        return state.uniforms(state.window, state.of_block(state.carry.chances.earlier_steps) + tick)

    def _flip(self, state: State, tick: Tensor) -> tuple[Tensor, Tensor]:
        """Which positions of the window this step reveals, and which it masks again."""
        chances, own_tick, weights, own_coins = state.carry
        _, reveal, again = state.of_step(chances.table, tick)[..., None].unbind(1)
        coins = own_coins.where(((tick == own_tick) & (tick > 0))[:, None], self._coins(state, tick))
        masked = state.masks() >= 0
        weights = weights * ((state.window >= 0) & ~masked)
        return masked & (coins < reveal), coins < again * (weights / weights.sum(1, keepdim=True))

    def _run_ahead(self, state: State, tick: Tensor) -> Tensor:
        """Take the steps that need no model call. Returns the next that does, or the block's end."""
        steps = state.of_block(state.carry.chances.steps)
        while True:
            shown, hidden = self._flip(state, tick)
            is_idle = ~shown.any(1) & (tick < steps) & (~state.finished if state.active is None else state.active)
            if not is_idle.any():
                return tick
            state.remask(state.window.where(hidden & is_idle[:, None], -1))
            tick = tick + is_idle
