"""Confidence decoding, as in LLaDA, Fast-dLLM, Dream, MaskGIT, LLaDA2, Mask-Predict and P2."""

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from mdm_kernels._core import checks, rules
from mdm_kernels._core.kernels import Limit
from mdm_kernels._core.limits import MAX_STEPS
from mdm_kernels._core.rules import RankName
from mdm_kernels._decode.blocks import Blocks
from mdm_kernels._decode.logits import Logits
from mdm_kernels._decode.sampler import Query, Sampler
from mdm_kernels._decode.state import State
from mdm_kernels.samplers._counts import CountsName
from mdm_kernels.samplers._ranking import Adaptive, Counted, Editing, Ranking
from mdm_kernels.samplers._rescoring import Rescoring, RescoringName

_RULE = ("rank", "threshold", "factor", "entropy_bound", "last", "scores", "round_to")
_EDIT_STEPS = 16


@dataclass(frozen=True)
class Confidence(Sampler):
    """At each call, draw every mask in the window and keep the most confident. `confidence_step` explains the keywords.

    Args:
        steps: at most this many calls, each revealing at least its share of the masks. None reveals one for each call,
            or as many as `threshold`, `factor` or `entropy_bound` allows.
        counts: the shares. They are "equal", or leave the share of masks that the run's "schedule" or MaskGIT's
            "cosine" gives, or follow "dream".
        anneal: multiply `noise` by 1 - i / N at a block's step i = 1, ..., N, as MaskGIT does.
        remask: rank a block's known tokens too, by log-probability, and mask the worst of all. With "mask_predict" a
            token keeps the score that it was drawn with. With "p2" it has that of a fresh draw at its position.
        eta: with `remask`, multiplies the known tokens' scores. Above 1, more are masked again. Default 1.
        edit_steps: with `edit`, a block that has no mask left goes on until a call changes nothing, for at most this
            many calls beyond `steps`. Default 16.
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
    counts: CountsName = "equal"
    noise: float = 0.0
    anneal: bool = False
    remask: RescoringName | None = None
    eta: float | None = None
    edit: float | None = None
    edit_steps: int | None = None

    def __post_init__(self) -> None:
        if self.steps is not None:
            checks.integer("steps", self.steps, 1, MAX_STEPS)
        rule = rules.check_rule(**self._rule())
        object.__setattr__(self, "last", rule.last)
        checks.one_of("counts", self.counts, *get_args(CountsName))
        if not isinstance(self.anneal, bool):
            raise TypeError(f"anneal must be True or False, got {self.anneal!r}")
        if checks.number("noise", self.noise, 0):
            rules.check_noisy(rule)
        elif self.anneal:
            raise ValueError("anneal lowers the noise on the ranks, so it needs noise")
        self._check_edit()
        self._check_remask()

    def _check_edit(self) -> None:
        if self.edit is not None:
            rules.check_edit(self.edit)
        if self.edit_steps is not None:
            checks.integer("edit_steps", self.edit_steps, 0, MAX_STEPS)
            if self.edit is None:
                raise ValueError("edit_steps needs edit")

    def _check_remask(self) -> None:
        checks.one_of("remask", self.remask, None, *get_args(RescoringName))
        if self.eta is not None:
            checks.number("eta", self.eta, 0)
            if self.remask is None:
                raise ValueError("eta weighs the scores of known tokens, so it needs remask")
        if self.remask is None:
            return
        unused = ("threshold", "factor", "entropy_bound", "round_to", "edit")
        named = [name for name in unused if getattr(self, name) is not None]
        if self.last:
            named.append("last")
        if self.rank not in (None, "log_probability"):
            named.append(f"rank={self.rank!r}")
        if named:
            raise ValueError(f"remask keeps a set count of the highest log-probabilities, so it contradicts {named[0]}")

    @property
    def remasks(self) -> bool:  # type: ignore[override]
        return self.remask is not None or self.edit is not None

    def _rule(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _RULE}

    @functools.cached_property
    def _form(self) -> Sampler:
        """The sampler that these options stand for."""
        rule = rules.check_rule(**self._rule())
        scores = rules.confidence_kind(self.scores)
        ranking = Ranking(rule, self.steps, self.counts, self.noise, self.anneal, rules.noise_is_on_log(self.rank))
        if self.remask is not None:
            return Rescoring(ranking, self.remask, 1.0 if self.eta is None else self.eta)
        if self.edit is not None:
            return Editing(ranking, self.edit, scores, _EDIT_STEPS if self.edit_steps is None else self.edit_steps)
        return Counted(ranking) if rule.limit == Limit.NONE else Adaptive(ranking)

    def init(self, state: State, blocks: Blocks) -> Any:
        return self._form.init(state, blocks)

    def query(self, state: State) -> Query:
        return self._form.query(state)

    def update(self, state: State, logits: Logits) -> Tensor | None:
        return self._form.update(state, logits)
