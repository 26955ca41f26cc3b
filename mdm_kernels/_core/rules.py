"""The keywords of confidence decoding, and of the distributions that are scored, in their checked form."""

from collections.abc import Iterable
from typing import Literal

import torch

from mdm_kernels._core import checks
from mdm_kernels._core.kernels import Limit, Rank, Rule, Scores
from mdm_kernels._core.limits import FORMATS
from mdm_kernels._core.params import SamplingParams

RankName = Literal["probability", "log_probability", "margin", "entropy", "random"]

_RANKS = {
    "probability": Rank.PROBABILITY,
    "log_probability": Rank.PROBABILITY,
    "margin": Rank.MARGIN,
    "entropy": Rank.ENTROPY,
    "random": Rank.RANDOM,
}


def score_kind(scores: object) -> Scores:
    checks.one_of("scores", scores, "processed", "raw")
    return Scores.RAW if scores == "raw" else Scores.PROCESSED


def confidence_kind(scores: object) -> Scores:
    """A single point would rank every position alike, so greedy rows are ranked at temperature 1, as in Dream."""
    return Scores.RAW if score_kind(scores) == Scores.RAW else Scores.FILTERED


def simplest(scores: Scores, params: SamplingParams) -> Scores:
    """One name for the kinds that coincide under `params`, so that a kernel can see that one read serves them all."""
    if scores == Scores.NONE or not isinstance(params.temperature, float):
        return scores
    if params.greedy and scores == Scores.PROCESSED:
        return Scores.NONE  # A single point, whose log-probability is 0.
    if params.temperature in (0, 1) and not params.filtered:
        return Scores.RAW
    none_is_greedy = isinstance(params.top_k, int) and not params.greedy
    return Scores.PROCESSED if none_is_greedy and scores == Scores.FILTERED else scores


def check_rule(
    rank: RankName | None = None,
    threshold: float | None = None,
    factor: float | None = None,
    entropy_bound: float | None = None,
    scores: str = "raw",
    round_to: torch.dtype | None = None,
    last: Iterable[int] = (),
) -> Rule:
    limit, value = _check_limit(threshold, factor, entropy_bound)
    if rank is None:
        rank = "entropy" if limit == Limit.ENTROPY_BOUND else "probability"
    checks.one_of("rank", rank, *_RANKS)
    if limit in (Limit.THRESHOLD, Limit.FACTOR) and rank not in ("probability", "margin"):
        name = "threshold" if limit == Limit.THRESHOLD else "factor"
        raise ValueError(f"{name} compares a probability or a margin, so it contradicts rank={rank!r}")
    if round_to is not None and not (isinstance(round_to, torch.dtype) and round_to in FORMATS):
        raise TypeError(f"round_to must be a float dtype, such as torch.bfloat16, got {round_to!r}")
    if round_to is not None and rank in ("random", "log_probability"):
        raise ValueError(f"round_to rounds a confidence, so it contradicts rank={rank!r}")
    kind = confidence_kind(scores)
    if rank == "random" and limit == Limit.NONE:
        kind = Scores.NONE
    return Rule(
        _RANKS[rank], limit, value, kind, checks.token_ids("last", last), -1 if round_to is None else FORMATS[round_to]
    )


def check_noisy(rule: Rule) -> None:
    """That `rule` can have noise on its ranks."""
    if rule.limit != Limit.NONE:
        raise ValueError(f"noise ranks for a set count, so it contradicts {rule.limit.name.lower()}")
    if rule.rank == Rank.RANDOM or rule.round_to >= 0:
        other = "rank='random'" if rule.rank == Rank.RANDOM else "round_to"
        raise ValueError(f"noise is added to an exact confidence, so it contradicts {other}")


def noise_is_on_log(rank: RankName | None) -> bool:
    """MaskGIT adds its noise to the log-probability, and Dream to the probability."""
    return rank != "probability"


def check_edit(edit: object) -> float:
    return checks.number("edit", edit, 0, 1, above=True)


def _check_limit(threshold: float | None, factor: float | None, entropy_bound: float | None) -> tuple[Limit, float]:
    if (threshold is not None) + (factor is not None) + (entropy_bound is not None) > 1:
        limits = {"threshold": threshold, "factor": factor, "entropy_bound": entropy_bound}
        named = " and ".join(name for name, value in limits.items() if value is not None)
        raise ValueError(f"{named} contradict each other: each decides how many positions to reveal")
    if threshold is not None:
        return Limit.THRESHOLD, checks.number("threshold", threshold, 0, 1)
    if factor is not None:
        return Limit.FACTOR, checks.number("factor", factor, 0)
    if entropy_bound is not None:
        return Limit.ENTROPY_BOUND, checks.number("entropy_bound", entropy_bound, 0)
    return Limit.NONE, 0.0


def rule_for_vocabulary(rule: Rule, params: SamplingParams, vocabulary: int) -> Rule:
    """`rule` in the form that kernels expect."""
    if rule.last:
        last = rule.last[:vocabulary] if isinstance(rule.last, range) and rule.last.step > 0 else rule.last
        rule = rule._replace(last=tuple(sorted({token for token in last if token < vocabulary})))
    if rule.counted >= vocabulary:
        rule = rule._replace(counted=-1)
    scores = simplest(rule.scores, params)
    return rule if scores == rule.scores else rule._replace(scores=scores)
