"""The remasking samplers that ReMDM's config can name. In its cached loop the mask rate at time t is t itself."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mdm_kernels._core import checks
from mdm_kernels.samplers import Run, Sampler


class Transition(NamedTuple):
    """One step. A chance above 1 counts as 1, as it does in upstream's race."""

    time: float
    reveal: float  # The chance that a mask is revealed.
    remask: float  # The chance that a known token is masked again.


Rule = Callable[[Any, float, float], Transition]
"""(config.sampling, t, s) -> the step from time t to s."""


def _fraction(sampling: Any, name: str) -> float:
    return checks.number(f"config.sampling.{name}", getattr(sampling, name, None), 0, 1)


def _most_remasking(t: float, s: float) -> float:
    return min(1.0, s / (1 - t)) if t < 1 else 1.0


def _balanced(t: float, s: float, remask: float) -> Transition:
    """Reveal enough to make up for the remasking, so that the mask rate still falls from t to s."""
    return Transition(t, (t - s + remask * (1 - t)) / t, remask)


def _cap(sampling: Any, t: float, s: float) -> Transition:
    return _balanced(t, s, min(_fraction(sampling, "eta"), _most_remasking(t, s)))


def _rescale(sampling: Any, t: float, s: float) -> Transition:
    return _balanced(t, s, _fraction(sampling, "eta") * _most_remasking(t, s))


def _forward_backward(_: Any, t: float, s: float) -> Transition:
    return _balanced(t, s, (t - s) / (1 - t) if t < 1 else 1.0)


def _by_confidence(_: Any, t: float, s: float) -> Transition:
    """The known tokens share one chance of remasking among them, and nothing makes up for it."""
    return Transition(t, (t - s) / t, _most_remasking(t, s))


def _loop(sampling: Any, t: float, s: float) -> Transition:
    """Reveal a share `alpha_on` by `t_on`, remask at a constant mask rate until `t_off`, and then reveal the rest."""
    t_on = _fraction(sampling, "t_on")
    alpha_on = _fraction(sampling, "alpha_on")
    if alpha_on == 1:
        raise ValueError("config.sampling.alpha_on must be below 1, or the loop has no masks to reveal")
    if t > t_on:
        speed = alpha_on / (1 - t_on)
        return Transition(t, speed * (t - s) / (1 - speed * (1 - t)), 0.0)
    if t <= _fraction(sampling, "t_off"):
        return Transition(t, (t - s) / t, 0.0)
    eta = _fraction(sampling, "eta")
    return Transition(t, eta * alpha_on / (1 - alpha_on), eta)


RULES: dict[str, Rule] = {
    "remdm-cap": _cap,
    "remdm-rescale": _rescale,
    "remdm-conf": _by_confidence,
    "remdm-loop": _loop,
    "forward-backward": _forward_backward,
}


class Remasking(Sampler):
    """Runs the transitions, and then reveals what is left. A sequence calls the model only at steps that reveal."""

    remasks = True
    leftover: Tensor
    """After `decode`, bool [B, M]: the slots that were still masked at `end`."""

    def __init__(self, transitions: list[Transition], end: float, *, by_confidence: bool = False) -> None:
        self.end = end
        self._by_confidence = by_confidence
        self._table = torch.tensor([*transitions, Transition(end, 1.0, 0.0)], dtype=torch.float64, device="cpu")

    def decode(self, run: Run) -> None:
        times, reveal, remask = self._table.unbind(1)
        last = len(times) - 1
        step = torch.full(run.masked.shape[:1], -1, device="cpu")
        probability = torch.zeros_like(run.masked, dtype=torch.float64)
        self.leftover = torch.zeros_like(run.masked)
        while True:
            shown = torch.zeros_like(run.masked)
            hidden = torch.zeros_like(run.masked)
            # Each sequence runs ahead to its own next reveal, so it is the same alone as in any batch.
            while (moving := (step < last) & ~shown.any(1)).any():
                step = step + moving
                coins = run.uniforms(step).masked_fill(~moving[:, None], torch.inf)
                shown |= run.masked & (coins < reveal[step, None])
                hidden |= ~run.masked & (coins < remask[step, None] * self._shares(run.masked, probability))
                run.remask(hidden & ~shown.any(1, keepdim=True))  # The others wait until the model has seen them.
                hidden &= ~run.masked
            if not shown.any():
                return
            self.leftover |= shown & (step == last)[:, None]
            with run.predict(shown, times[step]) as prediction:
                if self._by_confidence:
                    _, logprob, _, _ = prediction.scores()
                    probability = torch.where(shown, logprob.exp(), probability)
                run.remask(hidden)
                prediction.reveal()

    def _shares(self, masked: Tensor, probability: Tensor) -> Tensor | float:
        """By confidence, a token's share is the softmax of minus the probability that it was drawn with."""
        return (-probability).masked_fill(masked, -torch.inf).softmax(1) if self._by_confidence else 1.0


def on_grid(name: str, sampling: Any, grid: list[float]) -> Remasking:
    transitions = [RULES[name](sampling, t, s) for t, s in itertools.pairwise(grid)]
    return Remasking(transitions, grid[-1], by_confidence=name == "remdm-conf")


def flow_corrector(longest_step: float, stop: float) -> Remasking:
    """The corrector of discrete flow matching. It shortens its steps to keep the chances below 1."""
    transitions = [Transition(1.0, longest_step, 0.0)]
    t = 1 - longest_step
    while t > stop:
        backward = 10 * (t * (1 - t)) ** 0.25
        reveal_rate = (1 + backward) / t
        remask_rate = backward / (1 - t)
        step = min(longest_step, 1 / (reveal_rate + remask_rate))
        transitions.append(Transition(t, step * reveal_rate, step * remask_rate))
        t -= step
    return Remasking(transitions, t)
