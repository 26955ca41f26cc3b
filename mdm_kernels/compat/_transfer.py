"""The step that LLaDA and Fast-dLLM share: `confidence_step`, ranked by their own definition of confidence."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mdm_kernels import _checks, _options
from mdm_kernels._confidence_step import Rule, check_rule, select
from mdm_kernels._ops import operator
from mdm_kernels._options import Settings
from mdm_kernels._rowset import RowSet, stream_of, whole
from mdm_kernels._token_values import values_at
from mdm_kernels.backends._interface import Scores


class _UpstreamRows(RowSet):
    """Scores a token by upstream's softmax, which covers the mask and leaves out the ids that go last."""

    mask_id: int
    last: Sequence[int]

    def draw(
        self,
        where: Tensor | None = None,
        scores: Scores = Scores.NONE,
        *,
        exact: bool = False,
        uniforms: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        tokens, table = super().draw(where, scores, exact=exact, uniforms=uniforms)
        if not scores:
            return tokens, table
        drawn = values_at(self.values, tokens)
        logprob = self._without_last(tokens, drawn, exact) if self.last else table[0]
        if self.mask_id < self.values.shape[-1]:
            logprob = -torch.logaddexp(-logprob, values_at(self.values, torch.full_like(tokens, self.mask_id)) - drawn)
        return tokens, torch.stack([logprob, table[1], table[2]])

    def _without_last(self, tokens: Tensor, drawn: Tensor, exact: bool) -> Tensor:
        """A second read, since subtracting the mass of a likely EOS from the total would cancel."""
        law = self.settings.law
        law = law._replace(temperature=0.0, temperatures=None, exclude=(*law.exclude, *self.last))
        others = tokens >= 0
        for token in self.last:
            others &= tokens != token
        top, table = whole(self.values, self.settings._replace(law=law)).draw(others, Scores.RAW, exact=exact)
        return torch.where(others, drawn - values_at(self.values, top) + table[0], -math.inf)


def _fake(logits: Tensor, candidates: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return logits.new_empty(candidates.shape, dtype=torch.int64), candidates.new_empty(candidates.shape)


@operator(
    "Tensor logits, Tensor candidates, Tensor counts, SymInt mask_id, str rank, float? threshold, float? factor, "
    "float? entropy_bound, SymInt[] last, int scores, ScalarType? round_to",
    "(Tensor, Tensor)",
    _fake,
)
def _transfer(
    settings: Settings, logits: Tensor, candidates: Tensor, counts: Tensor, mask_id: int, *rule: Any
) -> tuple[Tensor, Tensor]:
    if candidates.numel() == 0:
        return _fake(logits, candidates)
    rows = _UpstreamRows(logits, settings, stream_of(settings, candidates.numel()))
    rows.mask_id, rows.last = mask_id, Rule(*rule).last
    tokens, chosen = select(Rule(*rule), rows, candidates, counts)
    return tokens, chosen.contiguous()


def rule_for(
    remasking: str,
    round_to: torch.dtype | None,
    threshold: float | None = None,
    factor: float | None = None,
    last: Sequence[int] = (),
) -> Rule:
    _checks.one_of("remasking", remasking, "low_confidence", "random")
    rule = check_rule("probability", threshold, factor, None, last, "raw", round_to)
    if remasking == "low_confidence":
        return rule
    return rule._replace(rank="random", last=(), round_to=None)


def transfer(
    logits: Tensor,
    candidates: Tensor,
    counts: Tensor,
    rule: Rule,
    mask_id: int,
    temperature: float,
    banned: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:
    """Draw the candidates [B, K] of logits [B, K, V]. Returns their tokens, -1 elsewhere, and which ones to keep."""
    if mask_id > logits.shape[2] or mask_id in banned:
        mask_id = logits.shape[2]  # It has no column in the softmax.
    # Always checked: upstream's loops run until no mask is left, and an invalid row would stay masked for ever.
    options: _options.DrawOptions = {"temperature": temperature, "exclude": banned, "check": True}
    if temperature == 0 and rule.rank != "random":
        options["seed"] = 0  # Like upstream, greedy decoding leaves torch's generator alone.
    settings = _options.without_mask(
        _options.resolve(options, candidates.shape, logits.device), mask_id, logits.shape[2]
    )
    return _transfer(settings, logits, candidates, counts, mask_id, *rule)
