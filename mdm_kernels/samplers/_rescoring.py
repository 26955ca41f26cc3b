"""Mask-Predict and P2: each step ranks a block's known tokens together with its draws, and masks the worst."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from mdm_kernels._core import ranks
from mdm_kernels._core.devices import CPU
from mdm_kernels._core.kernels import Drawn, Request
from mdm_kernels._decode.blocks import Blocks
from mdm_kernels._decode.logits import Logits
from mdm_kernels._decode.sampler import Query, Sampler
from mdm_kernels._decode.state import State, Timetable
from mdm_kernels.samplers._counts import masks_after
from mdm_kernels.samplers._ranking import Ranking

RescoringName = Literal["mask_predict", "p2"]


class _Carry(NamedTuple):
    table: Tensor  # [B, blocks + 1, N, 2]: how many tokens each step keeps, and the scale of its noise.
    remembered: Tensor  # [B, K]: the score that each token was drawn with. Mask-Predict never scores it again.


class Rescoring(Sampler):
    remasks = True

    def __init__(self, ranking: Ranking, name: RescoringName, eta: float) -> None:
        """`eta` multiplies the log-probabilities of known tokens."""
        self._ranking = ranking
        self._remembers = name == "mask_predict"
        self._eta = eta

    def init(self, state: State, blocks: Blocks) -> _Carry:
        shares = self._ranking.shares(blocks)
        to_mask = masks_after(self._ranking.counts, state.schedule, blocks, shares)
        step = torch.arange(to_mask.shape[2], device=CPU)
        steps = blocks.by_block(shares)[..., None]
        if self._remembers:
            to_mask = to_mask.maximum(step + 1 < steps)  # It makes every call, if only for one token.
        state.timetable = Timetable.of_lengths((to_mask > 0).sum(2) + (steps[..., 0] > 0))
        kept = blocks.by_block(blocks.sizes)[..., None] - to_mask
        table = torch.stack([kept.double(), self._ranking.noise_at(step, steps.clamp(min=1))], 3)
        return _Carry(table, torch.zeros_like(state.window, dtype=torch.float64))

    def query(self, state: State) -> Query:
        return Query(state.masks() if self._remembers else state.window, state.time())

    def update(self, state: State, logits: Logits) -> None:
        table, remembered = state.carry
        kept, scale = state.of_step(table)[..., None].unbind(1)
        window = state.window
        masks = state.masks() >= 0
        noise = scale * ranks.gumbels(state.uniforms(window, state.clock)) if self._ranking.noise else 0.0

        def scores(drawn: Drawn) -> Tensor:
            fresh = drawn.stats.logprob.view_as(window)
            known = self._eta * (remembered if self._remembers else fresh)
            return fresh.where(masks, known).masked_fill(window < 0, torch.nan)

        def is_close(drawn: Drawn) -> Tensor:
            own = scores(drawn)
            return ranks.may_swap(own + noise, own)

        request = Request(logits.kind(self._ranking.rule.scores))
        stays = ranks.ranking(scores(logits.runner.draw_settled(request, is_close)) + noise) < kept
        if self._remembers:
            exact = logits.only(stays).draw(request._replace(force_float64=True))
            state.carry = _Carry(table, exact.stats.logprob.view_as(window).where(masks, remembered))
        logits.reveal(masks & stays)
        state.remask(window.masked_fill(stays, -1))
