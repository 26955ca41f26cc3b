"""First hitting (Zheng et al., 2024), with its parallel and second-order forms."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from mdm_kernels._core import checks
from mdm_kernels._core.limits import MAX_STEPS
from mdm_kernels.samplers._levels import draw_levels
from mdm_kernels.samplers._run import Run, Sampler
from mdm_kernels.samplers._second_order import extrapolate, predict_and_correct

_SOLVERS = {"parallel": Run.follow, "extrapolation": extrapolate, "predictor_corrector": predict_and_correct}


@dataclass(frozen=True)
class FirstHitting(Sampler):
    """Reveal the masks in random order, each at the time that the reverse process gives it.

    Args:
        steps: None makes one model call for each token, which is the reverse process with no error. N makes at most N
            calls, each revealing an equal share.
        solver: with `steps`, how a call's tokens are drawn. "parallel" draws them all from its output.
            "extrapolation" continues the line through the last two outputs to each token's own time.
            "predictor_corrector" also redoes the step before with the new output. Neither makes an extra call.
    """

    steps: int | None = None
    _: KW_ONLY
    solver: Literal["parallel", "extrapolation", "predictor_corrector"] = "parallel"

    def __post_init__(self) -> None:
        checks.one_of("solver", self.solver, *_SOLVERS)
        if self.steps is not None:
            checks.integer("steps", self.steps, 1, MAX_STEPS)
        elif self.solver != "parallel":
            raise ValueError(
                f"solver={self.solver!r} needs steps: with one call for each token there is no error to fix"
            )

    @property
    def remasks(self) -> bool:  # type: ignore[override]
        return self.solver == "predictor_corrector"

    def decode(self, run: Run) -> None:
        blocks = run.blocks
        order = draw_levels(run)
        steps = None if self.steps is None else blocks.share(self.steps, one_token_or_more=True)
        calls = order.by_slot(blocks.calls(blocks.spread(steps)))
        first_rate = run.schedule.mask_rate(order.levels.new_ones(()))
        times = order.by_slot(run.schedule.time_at(order.levels * first_rate))
        _SOLVERS[self.solver](run, calls, times)
