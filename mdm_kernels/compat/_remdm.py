"""The remasking samplers that ReMDM's config can name. In its cached loop the mask rate at time t is t itself."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mdm_kernels._core import checks
from mdm_kernels._core.chances import chances
from mdm_kernels._core.kernels import Remask
from mdm_kernels.samplers import Blocks, Logits, Query, Sampler, State, _remasking

RULES = ("remdm-cap", "remdm-rescale", "remdm-conf", "remdm-loop", "forward-backward")


def _fraction(sampling: Any, name: str) -> float:
    return checks.number(f"config.sampling.{name}", getattr(sampling, name, None), 0, 1)


def _chances(rule: str, sampling: Any, t: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """That a step from t to s reveals a mask, and that it masks a known token again."""
    plain = (t - s) / t
    if rule == "remdm-conf":  # The known tokens share one chance of remasking among them, and nothing makes up for it.
        return plain, chances(t, s, Remask.RESCALE, 1.0)[1]
    if rule == "forward-backward":
        remask = torch.where(t < 1, (t - s) / (1 - t), 1.0)
        return (t - s + remask * (1 - t)) / t, remask
    if rule != "remdm-loop":
        return chances(t, s, Remask.CAP if rule == "remdm-cap" else Remask.RESCALE, _fraction(sampling, "eta"))

    # Reveal a share `alpha_on` by `t_on`, remask at a constant mask rate until `t_off`, and then reveal the rest.
    t_on, t_off, alpha_on, eta = (_fraction(sampling, name) for name in ("t_on", "t_off", "alpha_on", "eta"))
    if alpha_on == 1:
        raise ValueError("config.sampling.alpha_on must be below 1, or the loop has no masks to reveal")
    speed = alpha_on / (1 - t.new_tensor(t_on))
    is_looping = (t_off < t) & (t <= t_on)
    reveal = torch.where(t > t_on, speed * (t - s) / (1 - speed * (1 - t)), plain)
    return reveal.masked_fill(is_looping, eta * alpha_on / (1 - alpha_on)), is_looping.double() * eta


class Remasking(NamedTuple):
    """The steps, and then one more at the time `end`, which reveals what is left."""

    steps: Tensor  # float64 [N, 3], as in `Chances`. A chance above 1 counts as 1, as it does in upstream's race.
    end: float
    by_confidence: bool = False

    def sampler(self) -> Sampler:
        table = torch.cat([self.steps, self.steps.new_tensor([[self.end, 1.0, 0.0]])])

        def transitions(state: State, blocks: Blocks) -> _remasking.Chances:
            steps = blocks.by_block(torch.full_like(blocks.index, len(table)))
            return _remasking.Chances(table.expand(*steps.shape, -1, -1), steps)

        return (_remasking.WeightedRemasking if self.by_confidence else _remasking.Remasking)(transitions)


class NoiseRemoval(Sampler):
    """Reveals every mask at one time."""

    def __init__(self, time: float) -> None:
        self._time = time

    def query(self, state: State) -> Query:
        return Query(state.masks(), torch.full_like(state.key, self._time, dtype=torch.float32))

    def update(self, state: State, logits: Logits) -> None:
        logits.reveal()


def on_grid(name: str, sampling: Any, grid: Tensor) -> Remasking:
    steps = torch.stack([grid[:-1], *_chances(name, sampling, grid[:-1], grid[1:])], 1)
    return Remasking(steps, float(grid[-1]), name == "remdm-conf")


def flow_corrector(longest_step: float, stop: float) -> Remasking:
    """The corrector of discrete flow matching. It shortens its steps to keep the chances below 1."""
    steps = [(1.0, longest_step, 0.0)]
    t = 1 - longest_step
    while t > stop:
        backward = 10 * (t * (1 - t)) ** 0.25
        reveal_rate = (1 + backward) / t
        remask_rate = backward / (1 - t)
        step = min(longest_step, 1 / (reveal_rate + remask_rate))
        steps.append((t, step * reveal_rate, step * remask_rate))
        t -= step
    return Remasking(torch.tensor(steps, dtype=torch.float64, device="cpu"), t)
