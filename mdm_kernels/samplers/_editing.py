"""LLaDA2's loop: confidence decoding in which a confident draw may also replace a token that is already there."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mdm_kernels._core import ranks
from mdm_kernels._decode.quotas import Quotas
from mdm_kernels.samplers._prediction import Prediction, ScoresName
from mdm_kernels.samplers._run import Run
from mdm_kernels.samplers._walk import Walk, settled, time_with_masks


class Editing(NamedTuple):
    threshold: float
    scores: ScoresName
    extra_steps: int  # The most calls that a block gets once it has no mask.


def reveal_and_edit(run: Run, editing: Editing, quotas: Quotas, noise: Tensor | None, rule: dict[str, Any]) -> None:
    """`noise` and `rule` are as for `Run.reveal_best`."""
    walk = Walk(run)
    sequences = torch.arange(len(run.masked), device=run.masked.device)
    extra_steps = torch.zeros_like(sequences)
    while walk.slots.any():
        masks = walk.masks()
        left = masks.sum(1)
        done = (run.blocks.exists & ~run.masked).sum(1).clamp(max=run.masked.shape[1] - 1)
        least = quotas.least((sequences.numpy(), done.numpy()), left.numpy(), walk.step.numpy())
        with run.predict(walk.slots, time_with_masks(run, left, walk.of_block(run.blocks.sizes))) as prediction:
            edits = _edits(run, prediction, walk.slots & ~masks, editing)
            scale = None if noise is None else noise[sequences, done]
            prediction.reveal_best(torch.from_numpy(least), noise=scale, **rule)
            prediction.reveal(edits)
        extra_steps = (extra_steps + 1) * (left == 0)
        is_still = (left == 0) & ~edits.any(1)
        walk.advance(is_still | (~walk.masks().any(1) & (extra_steps >= editing.extra_steps)))


def _edits(run: Run, prediction: Prediction, known: Tensor, editing: Editing) -> Tensor:
    stats = settled(prediction, known, editing.scores, lambda stats: ranks.is_near(stats.logprob, editing.threshold))
    return ranks.meets(stats.logprob, editing.threshold) & (stats.tokens != run.tokens())
