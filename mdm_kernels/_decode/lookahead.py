"""Lookahead: the tokens of the plain run, in fewer model calls. docs/guides/lookahead.md has the argument.

A call runs each sequence's true state beside a chain of drafts, which are the sampler's next steps on stale logits.
The sampler then takes real steps for as long as they lead to a state that the call has logits for.
"""

import time
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import devices
from mdm_kernels._decode import trees
from mdm_kernels._decode.blocks import Array
from mdm_kernels._decode.model import Which
from mdm_kernels._decode.record import Steps
from mdm_kernels._decode.sampler import Query
from mdm_kernels._decode.state import State
from mdm_kernels._decode.step import Stepper
from mdm_kernels._decode.width import Width


class _Link(NamedTuple):
    """One state of each sequence, for the next call. A chain's first is true, and each later one is a draft."""

    tokens: Tensor
    t: Tensor
    positions: Tensor  # Those that its step asks for, and those that drafts made from it may.
    window: Tensor | None  # For a cache.
    live: Tensor  # Whether the state exists, and has a step to take.


class Lookahead:
    """`state.drafts` holds the chain, and how many steps each sequence took in the call before."""

    def __init__(self, stepper: Stepper, width: Width, finished: Array | None) -> None:
        """With no `finished`, every state is in every call, as a CUDA graph needs."""
        self._stepper = stepper
        self._width = width
        self._live = None if finished is None else ~finished[None]  # The host's copy, [k, B].
        self._started = 0.0

    def step(self, state: State, history: Steps) -> bool:
        self._started = time.perf_counter()
        state.active = None
        chain = [self._link(state, self._stepper.sampler.query(state))] if state.drafts is None else state.drafts[0]
        chain = chain if self._live is None else chain[: len(self._live)]
        logits, rows = self._call(chain)
        first = state.clocks
        for depth, (link, own_rows) in enumerate(zip(chain, rows.unbind(), strict=True)):
            query = self._stepper.sampler.query(state)
            is_next = link.live
            if depth:
                is_next = (state.tokens == link.tokens).all(1) & (query.t == link.t) & ~state.finished
            if not self._advance(state, query, logits, own_rows, is_next, history):
                break
        taken = state.clock - first
        state.drafts = (self._draft(state.copy(), logits, rows, taken), taken)
        return True

    def finished(self, state: State, calls: int) -> Array:
        """bool [B]. This is a call's one host sync."""
        chain, taken = state.drafts
        seen = devices.download(torch.stack([taken, *(link.live for link in chain)]))
        if self._live is not None:
            self._width.record(self._live.sum(0), seen[0], time.perf_counter() - self._started)
            self._live = seen[1 : 1 + self._width.current] > 0
        return seen[1] == 0

    def _link(self, state: State, query: Query) -> _Link:
        positions = self._stepper.sampler.upcoming(state, self._width.current)
        window = None if self._stepper.model.cache is None else state.window
        live = ~state.finished if state.active is None else state.active & ~state.finished
        return _Link(state.tokens.clone(), query.t, positions, window, live)

    def _call(self, chain: list[_Link]) -> tuple[Tensor, Tensor]:
        """The logits, and [k, B, 1 + L]: the row of each position, or -1. Column 0 is -1 if the state is not live."""
        batch, length = chain[0].tokens.shape
        size = len(chain) * batch
        states = trees.map_tensors(lambda *parts: torch.cat(parts), *(link[:4] for link in chain))
        numbers = np.arange(size) if self._live is None else np.flatnonzero(self._live)
        if len(numbers) == size:
            index = torch.arange(size, device=states[0].device)
        else:
            index = devices.upload(numbers, states[0].device)
            states = trees.take(states, index)
        x, t, positions, window = states
        logits, picks = self._stepper.model(x, t, positions, Which(numbers % batch, index % batch), window)
        assert picks is not None
        rows = index.new_full((size, 1 + length), -1)
        rows[index[:, None], positions + 1] = picks
        rows[:, 0].index_fill_(0, index, 0)
        return logits, rows.view(len(chain), batch, -1)

    def _advance(
        self, state: State, query: Query, logits: Tensor, rows: Tensor, may_step: Tensor, history: Steps | None
    ) -> bool:
        """Step the active sequences that may, if `rows` has all that they ask for. False means that none did."""
        picks = rows.gather(1, query.positions + 1)
        active = may_step & (picks.amin(1) >= 0)
        state.active = active if state.active is None else active & state.active
        if devices.can_look_at(picks):
            flags = state.active.tolist()
            if True not in flags:
                return False
            if False not in flags:
                state.active = None  # Sequences that keep step share a clock on the host, which spares many ops.
        self._stepper.update(state, query, logits, picks if state.active is None else picks.clamp(min=0), history)
        return True

    def _draft(self, state: State, logits: Tensor, rows: Tensor, taken: Tensor) -> list[_Link]:
        state.active = None
        query = self._stepper.sampler.query(state)
        chain = [self._link(state, query)]
        for stale in self._stale_rows(state, rows, taken):
            if not self._advance(state, query, logits, stale, chain[-1].live, None):
                break
            query = self._stepper.sampler.query(state)
            chain.append(self._link(state, query))
        return chain

    def _stale_rows(self, state: State, rows: Tensor, taken: Tensor) -> list[Tensor]:
        """For each draft. They are those of the newest true state.

        In a fixed order, a rejected state had nearly the right context for its own step. So from the second draft on,
        its rows draft that step again, and steps beyond the chain get those of its deepest state.
        """
        drafts = self._width.current - 1
        newest = rows[taken - 1, state.sequences]
        if drafts < 2 or not self._stepper.sampler.has_fixed_order:
            return [newest] * drafts
        deepest = rows[1:, :, 0].sum(0) + (len(rows) - 1)
        depths = taken + torch.arange(1, drafts, device=taken.device)[:, None]
        later = rows[depths.minimum(deepest), state.sequences]
        return [newest, *later.where(later >= 0, newest)]
