"""The steps of confidence decoding: in set counts, up to a limit, and with edits."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import ranks
from mdm_kernels._core.kernels import Rule, Scores
from mdm_kernels._core.ranks import Noise
from mdm_kernels._decode.blocks import Array, Blocks, runs
from mdm_kernels._decode.logits import Logits
from mdm_kernels._decode.sampler import Query, Sampler
from mdm_kernels._decode.state import State
from mdm_kernels.samplers import _counts
from mdm_kernels.samplers._counts import CountsName
from mdm_kernels.samplers._planned import Events, by_step, looked_up


class Ranking(NamedTuple):
    """The checked options of `Confidence` that all its forms share."""

    rule: Rule
    steps: int | None
    counts: CountsName = "equal"
    noise: float = 0.0
    anneal: bool = False
    on_log: bool = True
    passes_steps_on: bool = True  # Whether a short block gives the others the equal steps that it cannot use.

    def shares(self, blocks: Blocks) -> Tensor:
        """[B, M]: the steps of each mask's block."""
        if self.steps is None:
            return blocks.sizes
        return blocks.share(self.steps, one_token_or_more=self.passes_steps_on and self.counts == "equal")

    def noise_at(self, step: Tensor, steps: Tensor) -> Tensor:
        cooled = (step + 1).double() / steps
        return self.noise * (1 - cooled * self.anneal)


def _masks_or_window(state: State) -> Tensor:
    """The kernel passes over known tokens itself, so they are left out only where their rows cost something."""
    return state.window if state.rows_are_free else state.masks()


class _Schedule(NamedTuple):
    """Tables by step, [B, S]."""

    t: Tensor
    counts: Tensor
    noise: Tensor
    most: Array  # [S]: the most masks that any block has before each step.


class Counted(Sampler):
    """The host knows how many each step reveals, and only the device knows which."""

    def __init__(self, ranking: Ranking) -> None:
        self._ranking = ranking

    def init(self, state: State, blocks: Blocks) -> _Schedule:
        ranking = self._ranking
        steps = ranking.shares(blocks)
        spread = _counts.spread(ranking.counts, state.schedule, blocks, steps)
        reveals = Events.of_each_mask(blocks, spread)
        (numbers,) = by_step(state, blocks, reveals)
        is_event = numbers >= 0
        firsts = numbers.min(2, where=is_event, initial=len(reveals.masks))
        masks_left = blocks.sizes - blocks.rank
        times = state.times.flatten(1).gather(1, blocks.index * (blocks.length + 1) + masks_left)
        t, noise, left = (
            looked_up(reveals.of_mask(values), firsts, 0)
            for values in (times, ranking.noise_at(spread, steps), masks_left)
        )
        return _Schedule(t, torch.from_numpy(is_event.sum(2)), noise, left.numpy().max(0))

    def query(self, state: State) -> Query:
        schedule = state.carry
        most = int(schedule.most[state.clock]) if type(state.clock) is int and not state.rows_are_free else None
        return Query(_masks_or_window(state), state.now(schedule.t), None, most)

    def update(self, state: State, logits: Logits) -> None:
        ranking = self._ranking
        noise = Noise(state.now(state.carry.noise), ranking.on_log) if ranking.noise else None
        is_one_by_one = ranking.steps is None and ranking.counts == "equal"
        logits.select(ranking.rule, 1 if is_one_by_one else state.now(state.carry.counts), noise)


class _Quotas(NamedTuple):
    steps: Tensor  # [B, blocks + 1].
    rest: Tensor  # By block and masks left: how many more reveals the counts put in the same step.
    noise: Tensor  # By the same.
    extra_steps: Tensor  # [B]: those that the block has had with no mask.


class Adaptive(Sampler):
    """A threshold, a factor or an entropy bound may reveal more than a step's count."""

    def __init__(self, ranking: Ranking) -> None:
        self._ranking = ranking

    def init(self, state: State, blocks: Blocks) -> _Quotas:
        ranking = self._ranking
        steps = ranking.shares(blocks)
        spread = _counts.spread(ranking.counts, state.schedule, blocks, steps)
        labels = np.where(blocks.exists.numpy(), (blocks.index << 32 | spread).numpy(), -1)
        rest = torch.from_numpy(runs(labels[:, ::-1])[1][:, ::-1] + 1)
        noise = blocks.by_masks_left(ranking.noise_at(spread, steps))
        return _Quotas(blocks.by_block(steps), blocks.by_masks_left(rest), noise, torch.zeros_like(state.key))

    def query(self, state: State) -> Query:
        return Query(_masks_or_window(state), state.time())

    def update(self, state: State, logits: Logits) -> Tensor | None:
        ranking = self._ranking
        noise = Noise(state.of_step(state.carry.noise, state.mask_counts), ranking.on_log) if ranking.noise else None
        logits.select(ranking.rule, self._least(state), noise)
        return None

    def _least(self, state: State) -> int | Tensor:
        if self._ranking.counts != "equal":
            return state.of_step(state.carry.rest, state.mask_counts)
        if self._ranking.steps is None:
            return 1
        steps_left = (state.of_block(state.carry.steps) - state.block_step).clamp(min=1)
        return (state.mask_counts + steps_left - 1) // steps_left


class Editing(Adaptive):
    """LLaDA2's loop: a confident draw may also replace a token that is already there."""

    remasks = True

    def __init__(self, ranking: Ranking, threshold: float, scores: Scores, extra_steps: int) -> None:
        """A block gets at most `extra_steps` once it has no mask."""
        super().__init__(ranking)
        self._threshold = threshold
        self._scores = scores
        self._extra_steps = extra_steps

    def query(self, state: State) -> Query:
        return Query(state.window, state.time())

    def update(self, state: State, logits: Logits) -> Tensor:
        before = state.tokens_at(logits.positions)
        was_full = state.mask_counts == 0
        known = logits.only(before != state.mask_id)
        draws = ranks.confident_draws(known, self._threshold, self._scores).view_as(before)
        edits = (draws >= 0) & (draws != before)
        super().update(state, logits)
        logits.reveal(edits)
        extra_steps = (state.carry.extra_steps + 1) * was_full
        state.carry = state.carry._replace(extra_steps=extra_steps)
        is_still = was_full & ~edits.any(1)
        return is_still | ((state.mask_counts == 0) & (extra_steps >= self._extra_steps))
