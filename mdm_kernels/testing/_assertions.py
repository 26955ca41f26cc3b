"""Statistical assertions, for pytest or any other runner."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mdm_kernels._core import checks
from mdm_kernels.testing._statistics import as_probs, binomial_p, clumping_p, fit, least_draws


def assert_law(samples: Tensor, probs: Tensor, *, false_alarm: float = 1e-6) -> None:
    """Fail unless `samples` look like independent draws from `probs`.

    A draw of probability zero always fails. Rare outcomes are pooled, never dropped, so a lost tail is seen. They are
    also tested for repeats, by position and pair of positions, and by the range and the remainders of their ids.

    Args:
        samples: integer ids of any shape for `probs` [V], or sequences [..., L] for a joint `probs` of L dimensions.
        probs: weights at any scale.
        false_alarm: the chance that right samples fail. It is shared among exact tests, and G-tests over bins that are
            expected at least 25 times, which rely on the chi-square approximation.

    Raises:
        ValueError: if nothing was found, but the samples are so few that half of the outcomes could be missing unseen.

    >>> assert_law(torch.tensor([0, 1] * 50), torch.tensor([0.5, 0.5, 0.0]))
    """
    __tracebackhide__ = True
    probs = as_probs("probs", probs)
    false_alarm = checks.number("false_alarm", false_alarm, 0, 1, above=True)
    draws = checks.integers("samples", torch.as_tensor(samples).cpu())
    shape, length = probs.shape, probs.dim()
    if length > 1 and draws.shape[-1:] != (length,):
        raise ValueError(f"probs has {length} dimensions, so samples must be [..., {length}], got {draws.shape}")
    if not draws.numel():
        raise ValueError("samples is empty, which would pass any test")
    draws = draws.reshape(-1, length)
    inside = ((draws >= 0) & (draws < torch.tensor(shape))).all(1)
    flat = np.ravel_multi_index(tuple((draws * inside[:, None]).T.numpy()), shape)
    chances = probs.flatten().numpy()
    impossible = ~inside.numpy() | (chances[flat] == 0)
    if impossible.any():
        first = draws[int(impossible.argmax())].squeeze(0).tolist()
        raise AssertionError(f"{impossible.sum():,} of {len(draws):,} draws are outside the support, such as {first}")
    counts = np.bincount(flat, minlength=len(chances))
    for p_value, fault in _tests(counts, chances, shape):
        if p_value < false_alarm:
            raise AssertionError(
                f"{len(draws):,} draws do not follow the distribution (p = {p_value:.2g}, limit {false_alarm:g}). "
                + fault
            )
    if len(draws) < (needed := least_draws(chances, false_alarm)):
        raise ValueError(
            f"{len(draws):,} draws are too few to test these probs: they could pass with half of the outcomes missing. "
            f"Give at least {needed:,}, or test something with fewer outcomes"
        )


def _tests(
    counts: NDArray[np.int64], chances: NDArray[np.float64], shape: tuple[int, ...]
) -> Iterator[tuple[float, str]]:
    """Each p-value is divided by its share of the false alarms: a half for the first, a sixth for each other kind."""
    draws = counts.sum()

    def worst(outcome: int, others: str, observed: int, expected: float) -> str:
        name = np.squeeze(np.unravel_index(outcome, shape)).tolist()
        return f"The worst is outcome {name}{others}: drawn {observed:,} times, expected {expected:,.1f}"

    pooled = fit(counts, chances)
    others = f" pooled with {len(pooled.outcomes) - 1:,} rarer ones" if len(pooled.outcomes) > 1 else ""
    yield 2 * pooled.p_value, worst(pooled.outcomes[0], others, pooled.observed, pooled.expected)

    seen = counts.nonzero()[0]
    each = binomial_p(counts[seen], draws, chances[seen])
    spike = seen[each.argmin()]
    yield 6 * np.count_nonzero(chances) * each.min(), worst(spike, "", counts[spike], draws * chances[spike])

    ids = np.indices(shape, sparse=True)
    if len(shape) == 1:
        views = {f"the id modulo {modulus}": ids[0] % modulus for modulus in (2, 3, 16)}
        views["the quarter of the ids"] = ids[0] * 4 // shape[0]
    else:
        views = {f"position {one}": ids[one] for one in range(len(shape))}
        for one, other in itertools.combinations(range(len(shape)), 2):
            views[f"the pair of positions {one} and {other}"] = ids[one] * shape[other] + ids[other]
    for name, view in views.items():
        labels = np.broadcast_to(view, shape).ravel()
        coarse = fit(np.bincount(labels, counts).astype(np.int64), np.bincount(labels, chances).astype(np.float64))
        yield 6 * len(views) * coarse.p_value, f"Already {name} has the wrong distribution"

    yield 6 * clumping_p(counts, chances), f"They repeat too often: only {len(seen):,} are distinct"


def assert_rate(count: int | Tensor, trials: int | Tensor, rate: float | Tensor, *, false_alarm: float = 1e-6) -> None:
    """Fail unless `count` events in `trials` independent trials fit the chance `rate`, by an exact two-sided test.

    >>> assert_rate(95, 1_000_000, 1e-4)
    """
    __tracebackhide__ = True
    plain = [one.item() if isinstance(one, Tensor | np.generic) else one for one in (count, trials, rate)]
    total = checks.integer("trials", plain[1], 1)
    events, chance = checks.integer("count", plain[0], 0, total), checks.number("rate", plain[2], 0, 1)
    p_value = float(binomial_p(events, total, chance))
    if p_value < checks.number("false_alarm", false_alarm, 0, 1, above=True):
        raise AssertionError(
            f"{events:,} events in {total:,} trials is a rate of {events / total:.4g}, not {chance:.4g}: "
            f"expected {chance * total:,.1f} (p = {p_value:.2g}, limit {false_alarm:g})"
        )
