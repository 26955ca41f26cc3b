"""The times and chances of an ancestral sampler's steps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mdm_kernels._core.chances import chances
from mdm_kernels._core.devices import CPU
from mdm_kernels._core.kernels import Remask
from mdm_kernels.samplers._run import Run


class Grids:
    """The time grid of each block. Blocks share a number of steps out, so their grids differ; each runs all of a list.

    Methods take a step's number, and the number of `steps` of its block.
    """

    steps: Tensor  # [B, M].

    def __init__(self, run: Run, grid: int | Sequence[float], remask: Remask, eta: float) -> None:
        self._schedule = run.schedule
        self._remask = remask
        self._eta = eta
        if isinstance(grid, int):
            self._times = None
            self.steps = run.blocks.share(grid)
        else:
            self._times = torch.tensor(grid, dtype=torch.float64, device=CPU)
            self.steps = torch.full_like(run.blocks.index, len(grid) - 1)

    def time(self, step: Tensor, steps: Tensor) -> Tensor:
        step = step.minimum(steps)
        return 1 - step.double() / steps if self._times is None else self._times[step]

    def rate(self, step: Tensor, steps: Tensor) -> Tensor:
        return self._schedule.mask_rate(self.time(step, steps)).masked_fill(step >= steps, 0)

    def chances(self, step: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """That a mask is revealed, and that a known token is masked again."""
        return chances(self.rate(step, steps), self.rate(step + 1, steps), self._remask, self._eta)
