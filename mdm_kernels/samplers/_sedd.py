"""SEDD's Euler and analytic predictors on the absorbing graph."""

from dataclasses import KW_ONLY, dataclass
from typing import get_args

import torch
from torch import Tensor

from mdm_kernels._core import checks
from mdm_kernels._decode.blocks import Blocks
from mdm_kernels._decode.logits import Logits
from mdm_kernels._decode.sampler import Query, Sampler
from mdm_kernels._decode.state import State
from mdm_kernels._ops.sedd_step import PredictorName, reveal_by_score, score_factor
from mdm_kernels.samplers._grids import Grid, Times, checked_times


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

    def init(self, state: State, blocks: Blocks) -> Tensor:
        """Each step's time, and its factor c."""
        if state.capped:
            raise ValueError("SEDD flips its coins in float64, so it contradicts gumbel_cap, which sedd_step takes")
        grid = Grid(state.schedule, blocks, self.steps, self.times)
        step, steps = grid.every_step()
        t = grid.time(step, steps)
        if (grid.rate(step, steps) >= 1).any():
            raise ValueError(
                "SEDD's scores are 0 where the mask rate is 1: pass the model's schedule, such as "
                "schedule=mdm_kernels.schedules.Linear(1e-3)"
            )
        factor = score_factor(state.schedule, self.predictor, t, grid.time(step + 1, steps))
        return grid.table(t, factor.masked_fill(step + 1 >= steps, torch.inf))

    def query(self, state: State) -> Query:
        return Query(state.masks(), state.of_step(state.carry)[:, 0].float())

    def update(self, state: State, logits: Logits) -> None:
        coins = state.uniforms(logits.positions, state.clock)
        factor = state.of_step(state.carry)[:, 1:].expand_as(coins)
        tokens = reveal_by_score(logits.runner, factor.flatten(), coins.flatten())
        logits.reveal(tokens.view_as(coins) >= 0)
