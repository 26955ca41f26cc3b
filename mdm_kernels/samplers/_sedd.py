"""SEDD's Euler and analytic predictors on the absorbing graph."""

from dataclasses import KW_ONLY, dataclass
from typing import get_args

import torch
from torch import Tensor

from mdm_kernels._core import checks
from mdm_kernels._core.near_ties import TOO_CLOSE
from mdm_kernels._core.sedd import PredictorName, score_factor
from mdm_kernels.samplers._grids import Grids, Times, checked_times
from mdm_kernels.samplers._prediction import Prediction
from mdm_kernels.samplers._run import Run, Sampler
from mdm_kernels.samplers._walk import Walk, settled


@dataclass(frozen=True)
class SEDD(Sampler):
    """The steps of `sedd_step`, for a denoiser that returns log-scores. The last step reveals all that is left.

    The mask rate must stay below 1, so give `generate` the model's schedule: SEDD's "loglinear" is `Linear(1e-3)`.

    Args:
        steps, times: as in `Ancestral`. When a mask is revealed depends on the network, so every step is a call.
        predictor: "analytic" or "euler".
    """

    steps: int | None = None
    _: KW_ONLY
    times: Times | None = None
    predictor: PredictorName = "analytic"

    def __post_init__(self) -> None:
        checks.one_of("predictor", self.predictor, *get_args(PredictorName))
        object.__setattr__(self, "times", checked_times(self, self.steps, self.times))

    def decode(self, run: Run) -> None:
        grids = Grids(run, self.steps, self.times)
        if run.capped:
            raise ValueError("SEDD flips its coins in float64, so it contradicts gumbel_cap, which sedd_step takes")
        if (grids.rate(torch.zeros_like(grids.steps), grids.steps) >= 1).any():
            raise ValueError(
                "SEDD's scores are 0 where the mask rate is 1: pass the model's schedule, such as "
                "schedule=mdm_kernels.schedules.Linear(1e-3)"
            )
        walk = Walk(run)
        while (masks := walk.masks()).any():
            steps = walk.of_block(grids.steps)
            needed = run.uniforms(walk.call).log() - self._factor(run, grids, walk.step, steps).log()[:, None]
            is_last = (walk.step + 1 == steps)[:, None]
            with run.predict(masks, grids.time(walk.step, steps)) as prediction:
                prediction.reveal(is_last | _has_enough_score(prediction, masks & ~is_last, needed))
            walk.advance(~walk.masks().any(1))

    def _factor(self, run: Run, grids: Grids, step: Tensor, steps: Tensor) -> Tensor:
        rate = grids.rate(step, steps)
        if self.predictor == "analytic":
            return score_factor(rate, rate - grids.rate(step + 1, steps))
        t = grids.time(step, steps)
        return score_factor(rate, (t - grids.time(step + 1, steps)) * run.schedule.derivative(t))


def _has_enough_score(prediction: Prediction, slots: Tensor, needed: Tensor) -> Tensor:
    stats = settled(prediction, slots, "raw", lambda stats: (stats.log_normaliser - needed).abs() < TOO_CLOSE)
    return stats.log_normaliser > needed
