"""The N-step ancestral sampler of the MDLM family, with ReMDM's remasking and the capped race."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch

from mdm_kernels._core import checks
from mdm_kernels._core.chances import RemaskName, check_remask
from mdm_kernels._core.devices import CPU
from mdm_kernels.samplers._grids import ConfGrids, Grids, LoopGrids, Times, checked_times
from mdm_kernels.samplers._levels import draw_levels, in_window
from mdm_kernels.samplers._remasking import remask
from mdm_kernels.samplers._run import Run, Sampler

#: The rule of `ancestral_step` that each kind of remasking starts from.
_CHANCES: dict[str | None, RemaskName] = {
    None: None,
    "cap": "cap",
    "rescale": "rescale",
    "conf": "rescale",
    "loop": "cap",
}
_LOOP = (0.55, 0.05, 0.9)


@dataclass(frozen=True)
class Ancestral(Sampler):
    """The law of N ancestral steps, in at most min(N, L) model calls: each sequence jumps over its own empty steps.

    Args:
        steps: N equal steps from t = 1 to 0.
        times: in place of `steps`, a falling grid of N + 1 times in [0, 1]. The last step reveals all that is left.
        remask, eta: ReMDM's rule and its strength, in up to N calls. See `ancestral_step` for "cap" and "rescale".
            With "conf", known tokens share the chance of "rescale" in proportion to exp(-p), where p is the probability
            that each was drawn with. "loop" is "cap" during the loop alone.
        loop: (t_on, t_off, alpha_on), by default (0.55, 0.05, 0.9). The steps from t_on to t_off all stand at the time
            where 1 - m is alpha_on. Those before and after cover the rest of the way.

    With `gumbel_cap`, which is biased on purpose, "stay masked" joins the capped race at every step. That takes N calls
    unless the denoiser has `time_conditioning = False`.
    """

    steps: int | None = None
    _: KW_ONLY
    times: Times | None = None
    remask: Literal["cap", "rescale", "conf", "loop"] | None = None
    eta: float | None = None
    loop: Sequence[float] | None = None

    def __post_init__(self) -> None:
        checks.one_of("remask", self.remask, *_CHANCES)
        check_remask(_CHANCES[self.remask], self.eta)
        object.__setattr__(self, "times", checked_times(self, self.steps, self.times))
        if self.loop is None:
            return
        if self.remask != "loop":
            raise ValueError("loop needs remask='loop'")
        listed = self.loop if isinstance(self.loop, Sequence) else (self.loop,)
        loop = tuple(checks.number("each of loop", value, 0, 1, above=True) for value in listed)
        if len(loop) != 3 or not loop[1] < loop[0] < 1 or loop[2] == 1:
            raise ValueError(f"loop must be (t_on, t_off, alpha_on), all below 1 and with t_off < t_on, got {loop}")
        object.__setattr__(self, "loop", loop)

    @property
    def remasks(self) -> bool:  # type: ignore[override]
        return self.remask is not None

    def _grids(self, run: Run) -> Grids:
        rule, eta = check_remask(_CHANCES[self.remask], self.eta)
        if self.remask == "loop":
            return LoopGrids(run, self.steps, self.times, eta, self.loop or _LOOP)
        return (ConfGrids if self.remask == "conf" else Grids)(run, self.steps, self.times, rule, eta)

    def decode(self, run: Run) -> None:
        grids = self._grids(run)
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
