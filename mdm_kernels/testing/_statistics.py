"""The p-values behind the assertions and the audit."""

import math
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from mdm_kernels._extras import require

_RARE = 25  # An outcome that is expected fewer times than this is pooled.


def scipy_stats() -> ModuleType:
    return require("scipy.stats", "testing")


def as_probs(name: str, weights: Any) -> Tensor:
    """Weights of any shape as float64 probabilities on the CPU."""
    probs = torch.as_tensor(weights, dtype=None if isinstance(weights, Tensor) else torch.float64)
    probs = probs.detach().cpu().double()
    if not probs.dim() or not (probs.isfinite() & (probs >= 0)).all() or not probs.sum() > 0:
        raise ValueError(f"{name} must be an array of finite weights >= 0, not all of them zero")
    return probs / probs.sum()


def binomial_p(count: ArrayLike, trials: ArrayLike, rate: ArrayLike) -> NDArray[np.float64]:
    """Exact and two-sided: twice the smaller tail."""
    binom = scipy_stats().binom
    return np.minimum(1, 2 * np.minimum(binom.cdf(count, trials, rate), binom.sf(np.subtract(count, 1), trials, rate)))


def differ(first: NDArray[Any], second: NDArray[Any]) -> float:
    """The p-value that two samples have one distribution: Fisher's exact test, on each side of their median."""
    median = np.median(np.concatenate([first, second]))
    tables = [
        [np.bincount(side(one, median), minlength=2) for one in (first, second)] for side in (np.less, np.greater)
    ]
    return 2 * min(scipy_stats().fisher_exact(table).pvalue for table in tables)


class Fit(NamedTuple):
    """How well counts follow a distribution, and the bin that follows it worst."""

    p_value: float
    outcomes: NDArray[np.int64]
    observed: int
    expected: float


def fit(counts: NDArray[np.int64], probs: NDArray[np.float64]) -> Fit:
    """An exact test of each bin, for one large error, and a G-test of all, for many small ones."""
    draws, order = int(counts.sum()), np.argsort(-probs, kind="stable")
    expected = draws * probs[order]
    common = int((expected >= _RARE).sum())
    pools = (np.cumsum(expected[common:]) - expected[common:]) // (2 * _RARE)
    bins = np.unique(np.concatenate([np.arange(common), common + pools]), return_inverse=True)[1]
    observed, expected = np.bincount(bins, counts[order]), np.bincount(bins, expected).astype(np.float64)
    each = binomial_p(observed, draws, np.minimum(expected / draws, 1))
    worst = int(each.argmin())
    p_value = 2 * min(each[worst] * len(each), _g_test(observed, expected))
    return Fit(min(1.0, float(p_value)), order[bins == worst], int(observed[worst]), float(expected[worst]))


def clumping_p(counts: NDArray[np.int64], probs: NDArray[np.float64]) -> float:
    """For what pooling hides: that each rare outcome is, by the toss of a coin, too likely or too unlikely.

    The likelihood ratio of Poisson counts has a mean of at most 1 for right draws, as a total of exactly n is likeliest
    at a mean of n. So its inverse is an exact p-value. Outcomes of like rarity share one size of error, of a few.
    """
    expected = counts.sum() * probs
    is_rare = (expected > 0) & (expected < _RARE)
    counts, expected = counts[is_rare], expected[is_rare]
    bands = np.log2(_RARE / expected).astype(np.int64) // 3
    ratios = []
    for error in (0, 0.2, 0.4, 0.7, 1 - 1e-9):
        more, less = (counts * math.log1p(change) - expected * change for change in (error, -error))
        ratios.append(np.bincount(bands, np.logaddexp(more, less) - math.log(2)))
    return math.exp(-max(0, (np.logaddexp.reduce(ratios) - math.log(len(ratios))).sum()))


def least_draws(probs: NDArray[np.float64], false_alarm: float) -> int:
    """The draws that show, nine times in ten, that a random half of the outcomes never comes.

    An outcome that is expected m times gives about m^2 / (5 + m) nats of evidence. The median draw stands for all.
    """
    rising = np.sort(probs)
    median = rising[np.searchsorted(rising.cumsum(), 0.5)]
    nats = 8 - 1.5 * math.log(false_alarm)
    return 1 if np.count_nonzero(probs) == 1 else math.ceil((nats + math.sqrt(nats**2 + 20 * nats / median)) / 2)


def _g_test(observed: NDArray[Any], expected: NDArray[Any]) -> float:
    if (
        len(expected) > 1 and expected[-1] < _RARE
    ):  # Too small for the chi-square approximation; its exact test covers it.
        observed, expected = (np.append(part[:-2], part[-2:].sum()) for part in (observed, expected))
    freedom, draws = len(expected) - 1, observed.sum()
    if not freedom:
        return 1.0
    seen = observed > 0
    statistic = 2 * (observed[seen] * np.log(observed[seen] / expected[seen])).sum()
    williams = 1 + ((draws / expected).sum() - 1) / (6 * draws * freedom)
    return float(scipy_stats().chi2.sf(statistic / williams, freedom))
