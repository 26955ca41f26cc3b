"""Confidence decoding, as in LLaDA, Fast-dLLM and Dream."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch

from mdm_kernels._core import checks, rules
from mdm_kernels._core.devices import CPU
from mdm_kernels._core.limits import MAX_STEPS
from mdm_kernels._core.rules import RankName
from mdm_kernels.samplers._run import Run, Sampler

_RULE = ("rank", "threshold", "factor", "entropy_bound", "last", "scores", "round_to")


@dataclass(frozen=True)
class Confidence(Sampler):
    """At each call, draw every mask in the window and keep the most confident. `confidence_step` explains the keywords.

    Args:
        steps: at most this many calls, each revealing at least its share of the masks. None reveals one for each call,
            or as many as `threshold`, `factor` or `entropy_bound` allows.
    """

    steps: int | None = None
    _: KW_ONLY
    rank: RankName | None = None
    threshold: float | None = None
    factor: float | None = None
    entropy_bound: float | None = None
    last: Sequence[int] = ()
    scores: Literal["raw", "processed"] = "raw"
    round_to: torch.dtype | None = None

    def __post_init__(self) -> None:
        if self.steps is not None:
            checks.integer("steps", self.steps, 1, MAX_STEPS)
        object.__setattr__(self, "last", rules.check_rule(**self._rule()).last)

    def _rule(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _RULE}

    def decode(self, run: Run) -> None:
        blocks = run.blocks
        steps = None if self.steps is None else blocks.share(self.steps, one_token_or_more=True)
        # The time is that at which the mask rate is the block's share of masks left.
        left = blocks.sizes - blocks.rank
        first_rate = run.schedule.mask_rate(torch.ones((), dtype=torch.float64, device=CPU))
        run.reveal_best(steps, run.schedule.time_at(first_rate * left / blocks.sizes), **self._rule())
