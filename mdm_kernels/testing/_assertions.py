"""Statistical assertions, for pytest or any other runner."""

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import checks
from mdm_kernels.testing._statistics import as_law, binomial_p, fit


def assert_law(samples: Tensor, probs: Tensor, *, false_alarm: float = 1e-6) -> None:
    """Fail unless `samples` look like independent draws from `probs`.

    A draw of probability zero always fails. Rare outcomes are pooled, never dropped, so a lost tail is seen.

    Args:
        samples: integer ids of any shape for `probs` [V], or sequences [..., L] for a joint law with L dimensions.
        probs: weights at any scale.
        false_alarm: the chance that right samples fail. Half goes to an exact binomial test of each bin, and half to a
            G-test of all bins, which relies on the chi-square approximation.

    >>> assert_law(torch.tensor([0, 1] * 50), torch.tensor([0.5, 0.5, 0.0]))
    """
    __tracebackhide__ = True
    law, false_alarm = as_law("probs", probs), checks.number("false_alarm", false_alarm, 0, 1, above=True)
    draws = checks.integers("samples", torch.as_tensor(samples).cpu())
    if law.dim() > 1 and draws.shape[-1:] != (law.dim(),):
        raise ValueError(f"probs has {law.dim()} dimensions, so samples must be [..., {law.dim()}], got {draws.shape}")
    if not draws.numel():
        raise ValueError("samples is empty, which would pass any test")
    draws, shape = draws.reshape(-1, law.dim()), tuple(law.shape)
    inside = ((draws >= 0) & (draws < torch.tensor(shape))).all(1)
    flat = np.ravel_multi_index(tuple((draws * inside[:, None]).T.numpy()), shape)
    chances = law.reshape(-1).numpy()
    impossible = ~inside.numpy() | (chances[flat] == 0)
    if impossible.any():
        first = draws[int(impossible.argmax())].squeeze(0).tolist()
        raise AssertionError(f"{impossible.sum():,} of {len(draws):,} draws are outside the support, such as {first}")
    result = fit(np.bincount(flat, minlength=len(chances)), chances)
    if result.p_value < false_alarm:
        first = np.squeeze(np.unravel_index(result.outcomes[0], shape)).tolist()
        others = f" pooled with {len(result.outcomes) - 1:,} rarer ones" if len(result.outcomes) > 1 else ""
        raise AssertionError(
            f"{len(draws):,} draws do not follow the law (p = {result.p_value:.2g}, limit {false_alarm:g}). The worst "
            f"is outcome {first}{others}: drawn {result.observed:,} times, expected {result.expected:,.1f}"
        )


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
