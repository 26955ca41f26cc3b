"""The audit's probes. Each feeds a sampler the rows on which one kind of fault shows soonest.

A probe gets its share of the false-alarm rate as `limit`, and splits that evenly among its tests.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from mdm_kernels._extras import require
from mdm_kernels.testing._statistics import binomial_p, fit, scipy_stats
from mdm_kernels.testing._subject import Impossible, RowSampler

POWER = 0.9  # A bias counts as visible when it is caught with this chance.
_WIDE = 50_257
_STEPS = 2048
_SHIFT = 20.0  # Real logits are about this large, and lose their low bits when a sampler narrows them.


class Outcome(NamedTuple):
    tests: list[tuple[float, str]]
    """Each test's p-value, and what it means if that is too small."""
    measured: str
    sensitivity: str | None = None


def support(subject: RowSampler, limit: float) -> Outcome:
    """One-hot rows and rows with gaps. `RowSampler.calls` itself refuses an id of probability zero."""
    generator, before = torch.Generator().manual_seed(0), subject.draws
    for rows, size, calls in ((64, 2, 8), (4096, 33, 8), (512, 1025, 8), (16, _WIDE, 32)):
        weights = torch.rand(rows, size, dtype=torch.float64, generator=generator)
        weights *= torch.rand(rows, size, generator=generator) < 0.5
        weights[::2], weights[:, 0], weights[:, -1] = 0, 0, 0
        hot = torch.randint(size, (rows,), generator=generator)
        hot[0], hot[2] = 0, size - 1
        weights[torch.arange(rows), hot] = 1
        for _ in subject.calls(*subject.encode(weights), subject.scaled(calls)):
            pass
    draws = subject.draws - before
    leak = -math.log(1 - POWER) / draws
    return Outcome([], f"None of {draws:,} draws had probability zero.", f"such draws at a rate of {leak:.1g}")


def bulk(subject: RowSampler, limit: float) -> Outcome:
    """Zipf distributions: a narrow one for temperature and many small errors, and a wide one for truncation."""
    counts, probs = subject.counts(zipf(128), 2**18, _SHIFT)
    wide_counts, wide_probs = subject.counts(zipf(_WIDE), 2**11, _SHIFT)
    found = temperature_test(counts, probs, limit / 3)
    tests = [found.test, fit_test(counts, probs), fit_test(wide_counts, wide_probs)]
    tests.sort(key=lambda test: test[0])  # Temperature gets the blame only where it explains more than the others.
    return Outcome(tests, f"The frequencies fit, with a temperature of {found.temperature:.3f}.", found.visible)


def rounding(subject: RowSampler, limit: float) -> Outcome:
    """Six probabilities a hair either side of a midpoint between bfloat16 numbers, so that rounding parts them."""
    near = (1 + torch.tensor([1.03, 0.97] * 3, dtype=torch.float64) * 2**-8) / 8
    counts, probs = subject.counts(torch.cat([near, 1 - near.sum(0, keepdim=True)]), 6 * 2**20)
    above, trials, share = int(counts[:6:2].sum()), int(counts[:6].sum()), probs[:6:2].sum() / probs[:6].sum()
    error = above / max(trials * share, 1e-300) - 1
    fault = (
        f"Of nearly equal probabilities, those that bfloat16 rounds up are drawn {abs(error):.2%} too "
        f"{'often' if error > 0 else 'seldom'}. A bfloat16 softmax gives 0.38% too often."
    )
    visible = _visible_ratios(trials, share, limit)[1] - 1
    measured = f"Probabilities that bfloat16 would round up are off by {error:+.2%}, within chance."
    return Outcome([(float(binomial_p(above, trials, share)), fault)], measured, f"an error of {visible:.2%}")


def tail(subject: RowSampler, limit: float) -> Outcome:
    """A likely token, then many that are each under half a float32 step, which a running sum near 1 drops."""
    weights = torch.full((_WIDE,), 0.95 * 2**-25, dtype=torch.float64)
    weights[0] = 1
    counts, probs = subject.counts(weights, 2**14)
    rare = Rare(int(counts.sum()), counts[1:], float(probs[1:].sum()), first_id=1)
    measured = f"A tail of {_WIDE - 1:,} tokens of probability {probs[1]:.1e} each was drawn {rare}."
    causes = " A float32 running sum, float32 Gumbel noise and filters such as top-p all lose the tail."
    tests = [(rare.p_value, measured + causes * rare.too_few), rare.evenness()]
    return Outcome(tests, measured, f"a tail with {rare.visible(limit / len(tests))} of its mass")


def ancestral(subject: RowSampler, limit: float) -> Outcome:
    """The first of 2,048 steps, with "stay masked" last. A flat, wide row is the one that a cap hurts most.

    float32 noise differs from exact noise once in 2^24 numbers, so no probe can show it in far fewer than 2^31.
    """
    steps = []
    for size, draws in ((_WIDE, 21 * _STEPS), (3, 2**21)):
        weights = torch.ones(size + 1, dtype=torch.float64)
        weights[-1] = size * (_STEPS - 1)
        counts, probs = subject.counts(weights, draws)
        steps.append(Rare(int(counts.sum()), counts[:-1], float(probs[:-1].sum())))
    wide, narrow = steps
    told = [f"With {len(one.counts):,} equal tokens, the first of {_STEPS:,} steps unmasked {one}." for one in steps]
    cause = (
        " Uncertain positions stay masked too long, as when Gumbel noise is float32. That includes float64 noise "
        "under torch.compile, which may be float32 cast up."
    )
    tests = [(wide.p_value, told[0] + cause * wide.too_few), (narrow.p_value, told[1]), wide.evenness()]
    visible = [one.visible(limit / len(tests)) for one in steps]
    return Outcome(tests, " ".join(told), f"{visible[0]} of the right rate ({visible[1]} with 3 tokens)")


def rows(subject: RowSampler, limit: float) -> Outcome:
    return _independence(subject, limit, "row", "call")


def calls(subject: RowSampler, limit: float) -> Outcome:
    return _independence(subject, limit, "call", "row")


def vocabulary(subject: RowSampler, limit: float) -> Outcome:
    """Rows as wide as the user's. Ids kept in too few bits, rows cut short and noise that repeats all show here."""
    tests, visible = [], []
    for size in subject.vocab_sizes:
        _reach_landmarks(subject, size)
        counts, probs = subject.counts(torch.ones(size, dtype=torch.float64), 2**9)
        half = size // 2
        upper = Rare(int(counts.sum()), counts[half:], float(probs[half:].sum()), first_id=half)
        uneven = f"Of {size:,} equal tokens, those from id {half:,} up were drawn {upper}."
        causes = " Noise that repeats along a row does this, and so does a sum that stops early."
        tests.append((upper.p_value, uneven + causes * upper.too_few))
        tests.append((fit(counts, probs).p_value, f"Of {size:,} equal tokens, some ranges of ids are favoured."))
        visible.append(upper.visible(limit / (2 * len(subject.vocab_sizes))))
    sizes = " and ".join(f"{size:,}" for size in subject.vocab_sizes)
    measured = f"On rows of {sizes} tokens, it reached every id that was tried, and drew evenly."
    return Outcome(tests, measured, f"a row's upper half with {visible[-1]} of its mass")


PROBES: dict[str, Callable[[RowSampler, float], Outcome]] = {
    probe.__name__: probe for probe in (support, bulk, rounding, tail, ancestral, rows, calls, vocabulary)
}


def _reach_landmarks(subject: RowSampler, size: int) -> None:
    """One-hot rows at the ends, either side of each power of two, and at a few other ids. No budget thins them."""
    edges = {2**bits - below for bits in range(7, size.bit_length()) for below in (0, 1)}
    others = torch.randint(size, (8,), generator=torch.Generator().manual_seed(0)).tolist()
    landmarks = torch.tensor(sorted({0, size - 1, *edges, *others} - {size}))
    anything = torch.ones(size)  # As the weights, so that the message can be this one's, which says what was due.
    for due in landmarks.split(subject.rows_per_call(size)):
        due = due.expand(max(2, len(due)))  # A lone row would trip a sampler that squeezes its result.
        weights = torch.zeros(len(due), size, dtype=torch.float64).scatter_(1, due[:, None], 1)
        drawn = next(subject.calls(subject.encode(weights)[0], anything, 1))
        for wanted, got in zip(due.tolist(), drawn.tolist(), strict=True):
            if got != wanted:
                raise Impossible(f"On a row of {size:,} tokens where only id {wanted:,} is possible, it drew {got:,}.")


def _independence(subject: RowSampler, limit: float, unit: str, repeat: str) -> Outcome:
    """Equal flat rows give equal tokens only if they share noise. Every pair of rows, or of calls, is compared."""
    size, classes = 2048, 4
    values, probs = subject.encode(torch.ones(size, dtype=torch.float64))
    count = min(max(subject.scaled(64), 16), 1024)
    table = np.stack(list(subject.calls(values.expand(512, -1), probs, count)))
    # Copies along the other axis are the other probe's finding, and would multiply chance matches here.
    table = np.unique(table if unit == "row" else table.T, axis=0).T
    units, repeats = table.shape
    matches = np.stack([(table == one).sum(1) for one in table]) * np.tri(units, k=-1, dtype=np.int64)
    later, earlier = np.unravel_index(matches.argmax(), matches.shape)
    pairs, binom = units * (units - 1) // 2, scipy_stats().binom
    coarse = table[: units // 2 * 2] * classes // size
    neighbours = np.bincount((coarse[::2] * classes + coarse[1::2]).ravel(), minlength=classes**2)
    flat = fit(np.bincount(table.ravel(), minlength=size), probs.numpy())
    tests = [
        (
            pairs * binom.sf(matches.max() - 1, repeats, 1 / size),
            f"{unit.capitalize()}s {earlier} and {later} drew the same one of {size:,} equal tokens in "
            f"{matches.max():,} of {repeats:,} distinct {repeat}s: noise is shared between {unit}s.",
        ),
        (
            fit(neighbours, np.full(classes**2, 1 / classes**2)).p_value,
            f"The tokens of neighbouring {unit}s are related, or are not spread evenly over a flat row.",
        ),
        (flat.p_value, "Draws from flat rows cluster: noise is used again elsewhere, or some ids are favoured."),
    ]
    needed = binom.isf(limit / len(tests) / pairs, repeats, 1 / size) + 1
    share = scipy_stats().beta.ppf(POWER, needed, repeats - needed + 1) if needed <= repeats else 1
    measured = f"No two of {units:,} {unit}s agree more often than chance allows."
    return Outcome(tests, measured, f"two {unit}s that share noise in {share:.0%} of {repeat}s")


class Rare(NamedTuple):
    """The draws that fell on a group of equally likely tokens, whose total chance is `rate`."""

    trials: int
    counts: NDArray[np.int64]
    rate: float
    first_id: int = 0

    def __str__(self) -> str:
        return f"{self.counts.sum():,} times in {self.trials:,}, where {self.trials * self.rate:,.1f} are expected"

    @property
    def too_few(self) -> bool:
        return bool(self.counts.sum() < self.trials * self.rate)

    @property
    def p_value(self) -> float:
        return float(binomial_p(self.counts.sum(), self.trials, self.rate))

    def evenness(self) -> tuple[float, str]:
        """A running sum that stalls can keep the rate right, by giving all of the lost mass to one token."""
        most, total, size = int(self.counts.max()), int(self.counts.sum()), len(self.counts)
        return size * float(scipy_stats().binom.sf(most - 1, total, 1 / size)), (
            f"Id {self.first_id + self.counts.argmax():,} took {most:,} of the {total:,} draws from {size:,} equally "
            "rare tokens. A float32 running sum that stops growing does this."
        )

    def visible(self, limit: float) -> str:
        low, high = _visible_ratios(self.trials, self.rate, limit)
        return f"under {low:.0%} or over {high:.0%}" if low else f"no loss at this budget, and over {high:.0%}"


def _visible_ratios(trials: int, rate: float, limit: float) -> tuple[float, float]:
    """The multiples of `rate` nearest to 1 that the two-sided binomial test catches. 0 or inf if there is none."""
    stats = scipy_stats()
    fewest, most = stats.binom.ppf(limit / 2, trials, rate), stats.binom.isf(limit / 2, trials, rate)
    low = stats.beta.isf(POWER, fewest, trials - fewest + 1) if fewest > 0 else 0.0
    high = stats.beta.ppf(POWER, most + 1, trials - most) if most < trials else math.inf
    return float(low / rate), float(high / rate)


def zipf(size: int) -> torch.Tensor:
    return 1 / (torch.randperm(size, generator=torch.Generator().manual_seed(0)) + 1).double()


class Temperature(NamedTuple):
    test: tuple[float, str]
    temperature: float
    """The likeliest."""
    tempered: NDArray[np.float64]
    """The probabilities at that temperature."""
    visible: str


def temperature_test(counts: NDArray[np.int64], probs: NDArray[np.float64], limit: float) -> Temperature:
    """The score test, which is the most powerful one for a small error."""
    logs, draws, normal = np.log(probs), counts.sum(), scipy_stats().norm
    centred = logs - probs @ logs
    error = math.sqrt(probs @ centred**2 / draws)

    def tempered(log_temperature: float) -> NDArray[np.float64]:
        scaled = logs * math.exp(-log_temperature)
        return scaled - np.logaddexp.reduce(scaled)

    best = require("scipy.optimize", "testing").minimize_scalar(lambda one: -counts @ tempered(one), bounds=(-9, 9)).x
    favoured = "likely" if best < 0 else "unlikely"
    fault = f"It draws as if at temperature {math.exp(best):.3f}, not 1: it favours {favoured} tokens."
    p_value = 2 * normal.sf(abs(counts @ centred / draws) / error)
    visible = (normal.isf(limit / 2) + normal.ppf(POWER)) / (error * draws)
    return Temperature(
        (p_value, fault), math.exp(best), np.exp(tempered(best)), f"a temperature error of {visible:.1%}"
    )


def fit_test(counts: NDArray[np.int64], probs: NDArray[np.float64]) -> tuple[float, str]:
    result = fit(counts, probs)
    first, others = result.outcomes[0], len(result.outcomes) - 1
    return result.p_value, (
        f"On a Zipf law over {len(probs):,} tokens the frequencies are wrong. The worst is id {first:,} (probability "
        f"{probs[first]:.2g}){f' with {others:,} rarer ones' if others else ''}: drawn {result.observed:,} times, "
        f"where {result.expected:,.0f} are expected."
    )
