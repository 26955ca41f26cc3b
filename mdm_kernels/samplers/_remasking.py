"""ReMDM's steps. Their coins still ignore the network, so each sequence runs ahead to its next reveal with no call."""

import torch
from torch import Tensor

from mdm_kernels._core.devices import CPU
from mdm_kernels.samplers._grids import ConfGrids, Grids
from mdm_kernels.samplers._run import Run

_MOST_COINS = 2**18  # At a time, unless a single step has more.


def remask(run: Run, grids: Grids) -> None:
    weights = torch.zeros_like(run.masked, dtype=torch.float64) if isinstance(grids, ConfGrids) else None
    clocks = _Clocks(run, grids, weights)
    while True:
        shown = torch.zeros_like(run.masked)
        hidden = torch.zeros_like(run.masked)
        t = torch.zeros(len(shown), dtype=torch.float64, device=CPU)
        waiting = clocks.unfinished(torch.arange(len(shown), device=CPU))
        while len(waiting):
            waiting = clocks.unfinished(clocks.run_ahead(waiting, shown, hidden, t))
        if not shown.any():
            return
        with run.predict(shown, t) as prediction:
            if weights is not None:
                weights[shown] = (-prediction.stats().logprob[shown].exp()).exp()
            run.remask(hidden)
            prediction.reveal()


class _Clocks:
    """How far each sequence has come."""

    def __init__(self, run: Run, grids: Grids, weights: Tensor | None) -> None:
        """With `weights` [B, M], a block's known tokens share the chance to be masked again in that proportion."""
        self._weights = weights
        self._run = run
        self._grids = grids
        self._totals = run.blocks.exists.sum(1)
        self._first_slot = torch.zeros_like(self._totals)  # Of the current block.
        self._step = torch.zeros_like(self._totals)  # Within that block.
        self._clock = torch.zeros_like(self._totals)  # In all. It numbers the coins.
        # Weighted chances change with every token that is masked, so their steps go one at a time.
        self._usual_gap = 1 + 2 * int(grids.steps.max()) // run.blocks.length if weights is None else 1

    def unfinished(self, sequences: Tensor) -> Tensor:
        return sequences[(self._first_slot[sequences] < self._totals[sequences]) & ~self._run.stopped[sequences]]

    def run_ahead(self, sequences: Tensor, shown: Tensor, hidden: Tensor, t: Tensor) -> Tensor:
        """Take some steps of these sequences, but none past a reveal. Returns those that came to none.

        The step with the reveal is for a model call, so its slots go into `shown` and `hidden`, and its time into `t`.
        """
        run, length = self._run, self._run.blocks.length
        ahead = torch.arange(max(1, min(self._usual_gap, _MOST_COINS // (len(sequences) * length))), device=CPU)
        steps = self._grids.steps[sequences, self._first_slot[sequences]]
        slots = self._first_slot[sequences, None] + torch.arange(length, device=CPU)
        exists = torch.arange(length, device=CPU) < run.blocks.sizes[sequences, self._first_slot[sequences], None]
        slots = slots * exists

        # These are [sequences, steps ahead, slots]. Until the first reveal, tokens can only be masked again.
        step = self._step[sequences, None] + ahead
        reveal, again = self._grids.chances(step, steps[:, None])
        happens = (step < steps[:, None])[..., None] & exists[:, None]
        clock = self._clock[sequences, None] + ahead
        coins = run.uniforms_at(sequences[:, None, None], slots[:, None], clock[..., None])
        again = again[..., None]
        if self._weights is not None:
            weights = self._weights[sequences[:, None], slots] * (exists & ~run.masked[sequences[:, None], slots])
            again = again * (weights / weights.sum(1, keepdim=True)).nan_to_num(0)[:, None]
        loses = happens & (coins < again)
        masked = run.masked[sequences[:, None], slots][:, None] | (loses.cumsum(1) > loses)
        shows = happens & masked & (coins < reveal[..., None])

        needs_call = shows.any(2).any(1)
        last = torch.where(needs_call, shows.any(2).byte().argmax(1), len(ahead) - 1)
        at_last = (torch.arange(len(sequences), device=CPU), last)
        hides = loses[at_last] & ~masked[at_last]
        run.remask(self._flags(sequences, slots, exists & masked[at_last] | hides & ~needs_call[:, None]))
        shown |= self._flags(sequences, slots, shows[at_last])
        hidden |= self._flags(sequences, slots, hides & needs_call[:, None])
        t[sequences] = self._grids.time(step[at_last], steps)
        self._advance(sequences, (last + 1).minimum(steps - self._step[sequences]), steps)
        return sequences[~needs_call]

    def _flags(self, sequences: Tensor, slots: Tensor, chosen: Tensor) -> Tensor:
        """[B, M], from flags over a block of each sequence."""
        flags = torch.zeros_like(self._run.masked)
        flags[sequences[:, None].expand_as(slots)[chosen], slots[chosen]] = True
        return flags

    def _advance(self, sequences: Tensor, taken: Tensor, steps: Tensor) -> None:
        self._clock[sequences] += taken
        self._step[sequences] += taken
        finished = sequences[self._step[sequences] == steps]
        self._step[finished] = 0
        self._first_slot[finished] += self._run.blocks.sizes[finished, self._first_slot[finished]]
