"""DiffusionGemma's loop."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from mdm_kernels._core import checks
from mdm_kernels._core.limits import MAX_STEPS
from mdm_kernels._core.near_ties import TOO_CLOSE
from mdm_kernels.samplers._mask_free import check_vocabulary, start_from_noise, uniform_ids
from mdm_kernels.samplers._prediction import Prediction, Stats
from mdm_kernels.samplers._run import Run, Sampler
from mdm_kernels.samplers._walk import Walk, settled


@dataclass(frozen=True)
class EntropyBound(Sampler):
    """The steps of `entropy_bound_step`, from uniform ids. Mark the positions to generate with `mask_id` = V.

    A block becomes the argmax of its last call, which `order` and `logprobs` describe. A temperature function gets the
    share of `block_steps` that are done: DiffusionGemma's is `lambda done: 0.8 - 0.4 * done`.

    Args:
        block_steps: the most calls for each block.
        entropy_bound: in order of rising entropy, a draw is kept while the entropies before it sum to at most this.
        stop_entropy: a block ends early once its argmax repeats and its mean entropy is below this.
    """

    remasks = True

    block_steps: int = 48
    _: KW_ONLY
    entropy_bound: float = 0.1
    stop_entropy: float = 0.005

    def __post_init__(self) -> None:
        checks.integer("block_steps", self.block_steps, 1, MAX_STEPS)
        checks.number("entropy_bound", self.entropy_bound, 0)
        checks.number("stop_entropy", self.stop_entropy, 0)

    def decode(self, run: Run) -> None:
        start_from_noise(run)
        walk = Walk(run)
        argmax = torch.full_like(run.blocks.index, -1)
        while walk.slots.any():
            done = walk.step.double() / self.block_steps
            with run.predict(walk.slots, 1 - done, done) as prediction:
                check_vocabulary(run, prediction)
                before = argmax
                argmax, is_certain = self._look(prediction, walk.slots)
                ends = (is_certain & ((argmax == before) | ~walk.slots).all(1)) | (walk.step + 1 == self.block_steps)
                prediction.write(walk.slots & ends[:, None], argmax)
                run.remask(walk.slots & ~ends[:, None])
                prediction.reveal_best(torch.ones_like(walk.step), entropy_bound=self.entropy_bound, scores="processed")
                run.fill(walk.slots, uniform_ids(run, walk.call + 1))
            walk.advance(ends)

    def _look(self, prediction: Prediction, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Each slot's argmax, and whether each sequence's mean entropy is low enough to stop."""

        def excess(stats: Stats) -> Tensor:
            return stats.entropy.nanmean(1, keepdim=True) - self.stop_entropy

        stats = settled(
            prediction, slots, "filtered", lambda stats: excess(stats).abs() < TOO_CLOSE * self.stop_entropy
        )
        return stats.argmax, excess(stats)[:, 0] < 0
