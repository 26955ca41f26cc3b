"""The N-step ancestral sampler of the MDLM family, with ReMDM's remasking and the capped race."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from mdm_kernels._core import checks
from mdm_kernels._core.chances import RemaskName, chances, check_remask
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.rng import RngKeys
from mdm_kernels._decode.blocks import Blocks
from mdm_kernels._decode.logits import Logits
from mdm_kernels._decode.sampler import Query, Sampler
from mdm_kernels._decode.state import State
from mdm_kernels._ops.ancestral_step import capped_race
from mdm_kernels.samplers._grids import Grid, Times, checked_times
from mdm_kernels.samplers._planned import Planned, levels, shuffled
from mdm_kernels.samplers._remasking import Chances, Remasking, Transitions, WeightedRemasking

#: The rule of `ancestral_step` that each kind of remasking starts from.
_CHANCES: dict[str | None, RemaskName] = {
    None: None,
    "cap": "cap",
    "rescale": "rescale",
    "conf": "rescale",
    "loop": "cap",
}
_LOOP = (0.55, 0.05, 0.9)
_ON_THE_GRID = 1e-9  # A time that is meant to be an end of the loop counts as that, however it was rounded.


@dataclass(frozen=True)
class Ancestral(Planned):
    """N ancestral steps, in at most min(N, L) model calls: each sequence jumps over its own empty steps.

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

    def for_run(self, state: State) -> Sampler:
        if self.remask is None:
            return _CappedRace(self._transitions, state.time_conditioning) if state.capped else self
        if state.capped:
            raise ValueError("gumbel_cap reproduces float32 samplers that never remask, so it contradicts remask")
        return WeightedRemasking(self._transitions) if self.remask == "conf" else Remasking(self._transitions)

    def plan(self, state: State, blocks: Blocks) -> tuple[Tensor, Tensor]:
        """Bisect for the last step that starts with the mask rate still above each mask's level."""
        grid = Grid(state.schedule, blocks, self.steps, self.times)
        low = torch.zeros_like(grid.steps)
        high = grid.steps
        rates = levels(state, blocks) * grid.rate(low, grid.steps)
        for _ in range(int(high.max()).bit_length()):
            middle = (low + high) // 2
            still_masked = grid.rate(middle, grid.steps) > rates
            low = torch.where(still_masked, middle, low)
            high = torch.where(still_masked, high, middle)
        return low, grid.time(low, grid.steps)

    def reseed(self, state: State) -> Any:
        return shuffled(state)

    def _transitions(self, state: State, blocks: Blocks) -> Chances:
        grid = Grid(state.schedule, blocks, self.steps, self.times)
        step, steps = grid.every_step()
        times = [grid.time(step + ahead, steps) for ahead in (0, 1)]
        if self.remask == "loop":
            on, off, _ = loop = self.loop or _LOOP
            is_looping = (off < times[0] - _ON_THE_GRID) & (times[0] - _ON_THE_GRID <= on)
            times = [_time_in_loop(state, clock, loop) for clock in times]
        rate_t = state.schedule.mask_rate(times[0])
        rate_s = state.schedule.mask_rate(times[1]).masked_fill(step + 1 >= steps, 0)
        plain, _ = chances(rate_t, rate_s)
        reveal, again = chances(rate_t, rate_s, *check_remask(_CHANCES[self.remask], self.eta))
        if self.remask == "conf":
            reveal = plain  # Reveals do not make up for its remasking.
        elif self.remask == "loop":
            reveal = reveal.where(is_looping, plain)
            again = again * is_looping
        return Chances(grid.table(times[0], reveal, again), blocks.by_block(grid.steps))


def _time_in_loop(state: State, clock: Tensor, loop: Sequence[float]) -> Tensor:
    """ReMDM's "loop". Time runs down to where alpha is `alpha_on`, stands while tokens are remasked, and goes on."""
    on, off, alpha_on = loop
    held = state.schedule.time_at(clock.new_tensor(1 - alpha_on))
    before = ((clock - on) / (1 - on)).clamp(min=0)
    return held * (clock / off).clamp(max=1) + (1 - held) * before


class _Race(NamedTuple):
    table: Tensor  # As in `Chances`.
    tick: Tensor  # [B]: the step of the block's grid.


class _CappedRace(Sampler):
    """Under a cap a reveal depends on the row, so every step is run. An output is reused while it still holds."""

    def __init__(self, transitions: Transitions, time_conditioning: bool) -> None:
        self._transitions = transitions
        self.needs_host = not time_conditioning

    def init(self, state: State, blocks: Blocks) -> _Race:
        return _Race(self._transitions(state, blocks).table, torch.zeros_like(state.key))

    def query(self, state: State) -> Query:
        return Query(state.masks(), state.of_step(*state.carry)[:, 0].float())

    def update(self, state: State, logits: Logits) -> None:
        table, tick = state.carry
        racing = logits.positions >= 0
        while True:
            chance = state.of_step(table, tick)[:, 1:2].expand_as(racing).flatten()
            tokens, won = (part.view_as(racing) for part in capped_race(logits.only(racing), chance))
            logits.reveal(won)
            tick = tick + racing.any(1)
            racing = racing & ~(won | racing & (tokens < 0)).any(1, keepdim=True)
            if not (self.needs_host and racing.any()):
                break
            seed, offset, ids = logits.runner.keys  # Each further race has fresh noise.
            offset = offset._replace(values=offset.values + 1) if isinstance(offset, PerRow) else offset + 1
            logits.runner.keys = RngKeys(seed, offset, ids)
        state.carry = _Race(table, tick * (state.mask_counts > 0))
