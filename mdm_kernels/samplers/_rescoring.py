"""Mask-Predict and P2: each step ranks a block's known tokens together with its draws, and masks the worst."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from mdm_kernels._core import ranks
from mdm_kernels.samplers._counts import Counts
from mdm_kernels.samplers._prediction import Prediction, ScoresName, Stats
from mdm_kernels.samplers._run import Run
from mdm_kernels.samplers._walk import Walk, settled, time_with_masks

RescoringName = Literal["mask_predict", "p2"]


class Rescoring(NamedTuple):
    name: RescoringName
    eta: float  # Multiplies the log-probabilities of known tokens.
    scores: ScoresName
    noise: float
    anneal: bool


def remask_the_worst(run: Run, rescoring: Rescoring, counts: Counts, block_steps: Tensor) -> None:
    walk = Walk(run)
    # Mask-Predict never scores a token again.
    remembered = torch.zeros_like(run.masked, dtype=torch.float64) if rescoring.name == "mask_predict" else None
    while walk.slots.any():
        masks = walk.masks()
        sizes = walk.of_block(run.blocks.sizes)
        steps = walk.of_block(block_steps)
        to_mask = counts.masks_after(walk.of_block(counts.kinds), walk.step)
        if remembered is not None:
            to_mask = to_mask.maximum(walk.step + 1 < steps)  # It makes every call, if only for one token.
        wanted = walk.slots if remembered is None else masks
        with run.predict(wanted, time_with_masks(run, masks.sum(1), sizes)) as prediction:
            rank = _ranking(prediction, walk, rescoring, remembered, _noise(run, walk, rescoring, steps))
            stays = walk.slots & (rank < (sizes - to_mask)[:, None])
            if remembered is not None:
                scores = prediction.stats(masks & stays, scores=rescoring.scores).logprob
                remembered = scores.where(masks, remembered)
            prediction.reveal(masks & stays)
            run.remask(walk.slots & ~stays)
        walk.advance(to_mask == 0)


def _noise(run: Run, walk: Walk, rescoring: Rescoring, steps: Tensor) -> Tensor | float:
    if not rescoring.noise:
        return 0.0
    cooling = 1 - (walk.step + 1).double()[:, None] / steps[:, None] if rescoring.anneal else 1.0
    return rescoring.noise * cooling * ranks.gumbels(run.uniforms(walk.call))


def _ranking(
    prediction: Prediction, walk: Walk, rescoring: Rescoring, remembered: Tensor | None, noise: Tensor | float
) -> Tensor:
    masks = walk.masks()

    def scores(stats: Stats) -> Tensor:
        known = rescoring.eta * (stats.logprob if remembered is None else remembered)
        return stats.logprob.where(masks, known).masked_fill(~walk.slots, torch.nan)

    def is_close(stats: Stats) -> Tensor:
        return ranks.may_swap(scores(stats) + noise, scores(stats))

    return ranks.ranking(scores(settled(prediction, walk.slots, rescoring.scores, is_close)) + noise)
