"""The two kinds of sampler that can look ahead: what each does in a state, and how it guesses at its next states."""

import abc

import numpy as np

from mdm_kernels._core import devices
from mdm_kernels._core.kernels import Rule, Window
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.ranks import Noise
from mdm_kernels._core.sources import Source, at_places, stored
from mdm_kernels._decode.blocks import Blocks
from mdm_kernels._decode.lookahead.lanes import Chain, Lanes, Turns
from mdm_kernels._decode.quotas import Quotas, noise_at
from mdm_kernels._decode.state import Array


class Policy(abc.ABC):
    def __init__(self, lanes: Lanes) -> None:
        self.lanes = lanes
        self.mask_id = lanes.state.mask_id

    @abc.abstractmethod
    def turns(self, chain: Chain) -> Turns:
        """A state with nothing left to do has no slots."""

    @abc.abstractmethod
    def wanted(self, chain: Chain, turns: Turns, width: int) -> Array:
        """The turns' slots, and any more that are needed to draft a chain of this width afterwards."""

    @abc.abstractmethod
    def step(self, source: Source, chain: Chain, turns: Turns) -> Array:
        """Draw on the lanes' canvas, and return it, [k, B, M]. Only the turns' own slots are real draws."""

    @abc.abstractmethod
    def draft(self, source: Source, chain: Chain, drawn: Array, newest: Array, true: Chain, width: int) -> Chain:
        """A chain that starts with `true`, from the output for `chain`, whose `newest` [B] lane was true."""


def _deepest(chain: Chain) -> Array:
    """[B]: the last live lane."""
    return np.maximum(chain.live.sum(0) - 1, 0)


def _turn_numbers(steps: Array) -> Array:
    """[B, M]: the rank of each slot's step among the distinct ones of its sequence, or -1 where it has none."""
    by_step = np.argsort(steps, axis=1, kind="stable")
    is_new = np.diff(np.take_along_axis(steps, by_step, 1), prepend=-1) != 0
    numbers = np.empty_like(steps)
    np.put_along_axis(numbers, by_step, is_new.cumsum(1) - 1, 1)
    return numbers


class Planned(Policy):
    """Each slot's step is known, so one draw gives the real tokens and, with the noise of later steps, the drafts."""

    def __init__(self, lanes: Lanes, steps: Array, times: Array) -> None:
        """Both are [B, M]. A step of -1 is none."""
        super().__init__(lanes)
        batch, width = steps.shape
        self._turn_of_slot = _turn_numbers(steps)
        planned = steps >= 0
        turns = (planned.nonzero()[0], self._turn_of_slot[planned])
        self._steps = np.zeros((batch, width), dtype=np.int64)  # By turn, as is the next.
        self._steps[turns] = steps[planned]
        self._times = np.full((batch, width), -np.inf)
        np.maximum.at(self._times, turns, times[planned])
        self._keys = lanes.keys_by_slot(np.maximum(steps, 0))

    def turns(self, chain: Chain) -> Turns:
        own = (np.arange(len(self._steps)), np.minimum(chain.turn, self._steps.shape[1] - 1))
        return Turns(self._turn_of_slot == chain.turn[..., None], self._steps[own], self._times[own])

    def wanted(self, chain: Chain, turns: Turns, width: int) -> Array:
        ahead = self._turn_of_slot - chain.turn[..., None]
        is_deepest = np.arange(len(chain.live))[:, None] == _deepest(chain)
        return (ahead >= 0) & (ahead < np.where(is_deepest, width, min(width, 2))[..., None])

    def step(self, source: Source, chain: Chain, turns: Turns) -> Array:
        self.lanes.decoder.reveal(source, self._keys)
        return self.lanes.read(self.lanes.state.tokens, len(chain.live))

    def draft(self, source: Source, chain: Chain, drawn: Array, newest: Array, true: Chain, width: int) -> Chain:
        """A rejected state had nearly the right context for its own slots, so its draws are the next drafts for them.

        The very next turn is better served by the newest true state, and turns beyond the chain by its deepest.
        """
        lane = np.clip(self._turn_of_slot - chain.turn[0, :, None], 0, _deepest(chain)[:, None])
        lane = np.where(self._turn_of_slot == true.turn[0, :, None], newest[:, None], lane)
        guesses = np.take_along_axis(drawn, lane[None], 0)
        turn = true.turn + np.arange(width)[:, None]
        is_drafted = (self._turn_of_slot >= true.turn[..., None]) & (self._turn_of_slot < turn[..., None])
        tokens = np.where(is_drafted, guesses, true.tokens)
        has_gap = (is_drafted & (tokens == self.mask_id)).any(-1)  # From an invalid row.
        return Chain(tokens, np.broadcast_to(true.order, tokens.shape), turn, true.live & ~has_gap)


class Confident(Policy):
    """A step's slots depend on the one before, so drafts are the rule's next choices from the newest true output."""

    def __init__(
        self, lanes: Lanes, blocks: Blocks, rule: Rule, quotas: Quotas, times: Array, noise: Noise | None
    ) -> None:
        super().__init__(lanes)
        self._exists = blocks.exists.numpy()
        self._index = blocks.index.numpy()
        self._rule = rule
        self._quotas = quotas
        self._noise = noise
        self._times = times

    def turns(self, chain: Chain) -> Turns:
        masked = self._exists & (chain.order < 0)
        done = np.minimum((self._exists & ~masked).sum(-1), masked.shape[-1] - 1)
        own = (np.arange(len(self._index)), done)
        in_block = self._index == self._index[own][..., None]
        began = np.where(in_block & (chain.order >= 0), chain.order, chain.turn[..., None]).min(-1)
        slots = masked & in_block
        counts = self._quotas.least(own, slots.sum(-1), chain.turn - began)
        return Turns(slots, chain.turn, self._times[own], counts, done)

    def wanted(self, chain: Chain, turns: Turns, width: int) -> Array:
        return turns.slots

    def step(self, source: Source, chain: Chain, turns: Turns) -> Array:
        return self._select(source, chain.live, turns)

    def _select(self, source: Source, live: Array, turns: Turns) -> Array:
        """`turns` may have a single lane, which then stands for all."""
        assert turns.counts is not None and turns.done is not None
        lanes = self.lanes
        counts = devices.upload(np.broadcast_to(turns.counts, live.shape)[live], lanes.state.home)
        window = Window(stored(source).size // len(counts), PerRow(counts, 1))
        keys = lanes.keys_by_lane(np.broadcast_to(turns.step, live.shape))
        noise = None
        if self._noise is not None:
            done = np.broadcast_to(turns.done, live.shape)[live]
            noise = noise_at(self._noise, (live.nonzero()[1], done), lanes.state.home)
        lanes.decoder.select(source, keys, self._rule, window, noise)
        return lanes.read(lanes.state.tokens, len(live))

    def draft(self, source: Source, chain: Chain, drawn: Array, newest: Array, true: Chain, width: int) -> Chain:
        """That lane's canvas holds the true state, so its next steps can be taken there, until its block ends."""
        is_newest = np.arange(len(chain.live))[:, None] == newest
        places = stored(source).places
        assert places is not None
        is_kept = devices.upload(is_newest[chain.live], places.device)
        source = at_places(source, places.where(is_kept[:, None], -1))
        links = [true]
        while len(links) < width and links[-1].live.any():
            link = links[-1]
            canvas = self._select(source, chain.live, self.turns(link))
            tokens = canvas[newest, np.arange(len(newest))][None]
            revealed = tokens != link.tokens
            order = np.where(revealed, link.turn[..., None], link.order)
            links.append(Chain(tokens, order, link.turn + 1, link.live & revealed.any(-1)))
        return Chain(*map(np.concatenate, zip(*links, strict=True)))
