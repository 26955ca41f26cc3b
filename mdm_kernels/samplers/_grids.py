"""The times and chances of an ancestral sampler's steps."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from mdm_kernels._core import checks
from mdm_kernels._core.chances import chances
from mdm_kernels._core.devices import CPU
from mdm_kernels._core.kernels import Remask
from mdm_kernels._core.limits import MAX_STEPS
from mdm_kernels.samplers._run import Run

Times = Sequence[float] | Tensor

_ON_THE_GRID = 1e-9  # A time that is meant to be an end of the loop counts as that, however it was rounded.


def checked_times(sampler: object, steps: int | None, times: Times | None) -> tuple[float, ...] | None:
    """For a sampler that takes either."""
    if (steps is None) == (times is None):
        raise ValueError(f"{type(sampler).__name__} needs either steps or times, and not both")
    if times is None:
        checks.integer("steps", steps, 1, MAX_STEPS)
        return None
    listed = times.tolist() if isinstance(times, Tensor) else times
    grid = tuple(checks.number("each of times", time, 0, 1) for time in listed)
    if not 2 <= len(grid) <= MAX_STEPS + 1 or any(s >= t for t, s in itertools.pairwise(grid)):
        raise ValueError(f"times must be a strictly falling grid of 2 to {MAX_STEPS + 1:,} times, such as (1, 0.5, 0)")
    return grid


class Grids:
    """The time grid of each block. Blocks share a number of steps out, so their grids differ; each runs all of a list.

    Methods take a step's number, and the number of `steps` of its block.
    """

    steps: Tensor  # [B, M].

    def __init__(
        self, run: Run, steps: int | None, times: Times | None, remask: Remask = Remask.NEVER, eta: float = 0.0
    ) -> None:
        self._schedule = run.schedule
        self._remask = remask
        self._eta = eta
        if times is None:
            self._times = None
            self.steps = run.blocks.share(int(steps or 0))
        else:
            self._times = torch.tensor(times, dtype=torch.float64, device=CPU)
            self.steps = torch.full_like(run.blocks.index, len(times) - 1)

    def time(self, step: Tensor, steps: Tensor) -> Tensor:
        step = step.minimum(steps)
        return 1 - step.double() / steps if self._times is None else self._times[step]

    def rate(self, step: Tensor, steps: Tensor) -> Tensor:
        return self._schedule.mask_rate(self.time(step, steps)).masked_fill(step >= steps, 0)

    def chances(self, step: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """That a mask is revealed, and that a known token is masked again."""
        return chances(self.rate(step, steps), self.rate(step + 1, steps), self._remask, self._eta)


class ConfGrids(Grids):
    """ReMDM's "conf". Known tokens share one chance to be masked again, and reveals do not make up for it."""

    def chances(self, step: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        reveal, _ = chances(self.rate(step, steps), self.rate(step + 1, steps))
        return reveal, super().chances(step, steps)[1]


class LoopGrids(Grids):
    """ReMDM's "loop". Time runs down to where alpha is `alpha_on`, stands while tokens are remasked, and goes on."""

    def __init__(self, run: Run, steps: int | None, times: Times | None, eta: float, loop: Sequence[float]) -> None:
        super().__init__(run, steps, times, Remask.CAP, eta)
        self._on, self._off, alpha_on = loop
        self._held = run.schedule.time_at(torch.tensor(1 - alpha_on, dtype=torch.float64, device=CPU))

    def time(self, step: Tensor, steps: Tensor) -> Tensor:
        clock = super().time(step, steps)
        before = ((clock - self._on) / (1 - self._on)).clamp(min=0)
        return self._held * (clock / self._off).clamp(max=1) + (1 - self._held) * before

    def chances(self, step: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        clock = super().time(step, steps) - _ON_THE_GRID
        is_looping = (self._off < clock) & (clock <= self._on)
        plain, _ = chances(self.rate(step, steps), self.rate(step + 1, steps))
        reveal, again = super().chances(step, steps)
        return reveal.where(is_looping, plain), again * is_looping
