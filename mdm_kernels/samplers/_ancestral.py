"""The N-step ancestral sampler of the MDLM family, with ReMDM's remasking and the capped race."""

import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from mdm_kernels._core import checks
from mdm_kernels._core.chances import RemaskName, check_remask
from mdm_kernels._core.devices import CPU
from mdm_kernels._core.limits import MAX_STEPS
from mdm_kernels.samplers._grids import Grids
from mdm_kernels.samplers._levels import draw_levels, in_window
from mdm_kernels.samplers._remasking import remask
from mdm_kernels.samplers._run import Run, Sampler


@dataclass(frozen=True)
class Ancestral(Sampler):
    """The law of N ancestral steps, in at most min(N, L) model calls: each sequence jumps over its own empty steps.

    Args:
        steps: N equal steps from t = 1 to 0.
        times: in place of `steps`, a falling grid of N + 1 times in [0, 1]. The last step reveals all that is left.
        remask, eta: ReMDM's "cap" or "rescale" rule and its strength; see `ancestral_step`. Up to N calls.

    With `gumbel_cap`, which is biased on purpose, "stay masked" joins the capped race at every step. That takes N calls
    unless the denoiser has `time_conditioning = False`.
    """

    steps: int | None = None
    _: KW_ONLY
    times: Sequence[float] | Tensor | None = None
    remask: RemaskName = None
    eta: float | None = None

    def __post_init__(self) -> None:
        check_remask(self.remask, self.eta)
        if (self.steps is None) == (self.times is None):
            raise ValueError("Ancestral needs either steps or times, and not both")
        if self.times is None:
            checks.integer("steps", self.steps, 1, MAX_STEPS)
            return
        listed = self.times.tolist() if isinstance(self.times, Tensor) else self.times
        times = tuple(checks.number("each of times", time, 0, 1) for time in listed)
        if not 2 <= len(times) <= MAX_STEPS + 1 or any(s >= t for t, s in itertools.pairwise(times)):
            raise ValueError(
                f"times must be a strictly falling grid of 2 to {MAX_STEPS + 1:,} times, such as (1, 0.5, 0)"
            )
        object.__setattr__(self, "times", times)

    @property
    def remasks(self) -> bool:  # type: ignore[override]
        return self.remask is not None

    def decode(self, run: Run) -> None:
        grid = int(self.steps or 0) if self.times is None else tuple(self.times)
        grids = Grids(run, grid, *check_remask(self.remask, self.eta))
        if run.capped and self.remask is not None:
            raise ValueError("gumbel_cap reproduces float32 samplers that never remask, so it contradicts remask")
        if run.capped:
            _race_every_step(run, grids)
        elif self.remask is not None:
            remask(run, grids)
        else:
            _jump_over_empty_steps(run, grids)


def _jump_over_empty_steps(run: Run, grids: Grids) -> None:
    order = draw_levels(run)
    # Bisect for the last step that starts with the mask rate still above each slot's level.
    low = torch.zeros_like(grids.steps)
    high = grids.steps
    rates = order.levels * grids.rate(low, grids.steps)
    for _ in range(int(high.max()).bit_length()):
        middle = (low + high) // 2
        still_masked = grids.rate(middle, grids.steps) > rates
        low = torch.where(still_masked, middle, low)
        high = torch.where(still_masked, high, middle)
    run.follow(order.by_slot(run.blocks.calls(low)), order.by_slot(grids.time(low, grids.steps)))


def _race_every_step(run: Run, grids: Grids) -> None:
    """Under a cap a reveal depends on the row, so every step is run. An output is reused while it still holds."""
    step = torch.zeros(len(run.masked), dtype=torch.int64, device=CPU)
    while (window := run.window()).any():
        steps = in_window(grids.steps, window).clamp(min=1)
        with run.predict(window, grids.time(step, steps)) as prediction:
            racing = window
            while racing.any():
                reveal, _ = grids.chances(step, steps)
                has_changed = prediction.race(racing, reveal).any(1, keepdim=True)
                step += racing.any(1)
                racing = racing & ~has_changed & (not run.time_conditioning)
        step.masked_fill_(~(window & run.masked).any(1), 0)
