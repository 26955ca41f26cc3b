"""The probes of a whole loop. They run in the order of their table, from the most specific fault to the least."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from mdm_kernels.testing._loop import CHAIN, PROMPT, Loop, Reveals
from mdm_kernels.testing._probes import Outcome, Rare, fit_test, temperature_test
from mdm_kernels.testing._statistics import differ, fit, scipy_stats

_PADDING = 13
_WIDE = 8192
_WIDE_BATCH = 4
_WIDE_LOGITS = 6e8  # For each unit of the budget.


def result(loop: Loop, limit: float) -> Outcome:
    """Every later run is checked in the same way."""
    loop.try_out()
    return Outcome([], "It kept the prompts, and filled in every mask with a possible token.")


def noise(loop: Loop, limit: float) -> Outcome:
    """On flat rows, neither temperature nor confidence matters, and only shared noise makes tokens equal."""
    tokens, step, *_ = loop.sample(loop.flat_row, 512)
    run, sequence, position = np.indices(tokens.shape)
    counts = np.stack([np.bincount(one.ravel(), minlength=len(loop.flat_row)) for one in tokens])
    chance = ((counts.sum(0) / tokens.size) ** 2).sum()  # More than 1 / V if a filter splits the ties.

    def test(cause: str, other: Any, *same: Any) -> tuple[float, str]:
        """Compare each token with the next that has the `same` keys and another value of `other`."""
        table = np.stack([tokens, other, *same]).reshape(len(same) + 2, -1)
        is_equal = np.diff(table[:, np.lexsort(table[1:])]) == 0
        matches = is_equal[0, ~is_equal[1] & is_equal[2:].all(0)]
        return scipy_stats().binom.sf(matches.sum() - 1, len(matches), min(chance, 1)), (
            f"{cause}: on flat rows, {matches.sum():,} of {len(matches):,} such pairs of tokens were equal, "
            f"where {chance * len(matches):,.0f} are expected."
        )

    shared = "Noise is shared among sequences"
    seen = np.tile(counts.any(0), len(counts))
    tests = [
        (
            float(counts.sum(0).max() < tokens.size),
            "It has no noise: it takes the likeliest token, as at temperature 0.",
        ),
        test("Noise is shared among the positions of a sequence", position, run, sequence, step),
        test("Noise is reused between steps", step, run, sequence),
        test(shared, sequence, run, step, position),
        test(shared, sequence, run, step),
        test(shared, sequence, run, position),
        test("Every run has the same noise, so leave its seed unset", run, sequence, position),
        (
            fit(counts.ravel(), seen / seen.sum()).p_value,
            "Draws from flat rows cluster: noise is reused between steps, or some ids are favoured.",
        ),
    ]
    return Outcome(tests, "No noise is shared among sequences, positions, steps or runs.")


def batch(loop: Loop, limit: float) -> Outcome:
    alone = loop.sample(CHAIN, 64, batch=1)
    return _compared(loop.on_chain, alone, "the batch", "alone")


def confidence(loop: Loop, limit: float) -> Outcome:
    """The last step keeps whatever it draws. With one row everywhere, the others differ from it only if they choose."""
    (tokens, steps, *_), _, probs = loop.on_zipf
    is_last = steps == steps.max(-1, keepdims=True)
    if is_last.all():
        return Outcome([], "It reveals everything in one step.")
    early, last = probs[tokens[~is_last]], probs[tokens[is_last]]
    cause = "It keeps only its confident draws" if early.mean() > last.mean() else "It keeps its unlikely draws first"
    fault = (
        f"{cause}, or its temperature changes: from equal rows, the tokens of its last step had a mean probability of "
        f"{last.mean():.3f}, and earlier ones {early.mean():.3f}."
    )
    return Outcome([(differ(early, last), fault)], "Which tokens it keeps does not depend on what it drew.")


def tail(loop: Loop, limit: float) -> Outcome:
    """A low temperature also empties the tail, so the loss must be too large for the temperature that fits best."""
    _, counts, probs = loop.on_zipf
    is_lost = probs < probs[counts > 0].min()
    lost = min(probs[is_lost].sum(), temperature_test(counts, probs, limit).tempered[is_lost].sum())
    fault = (
        f"It cuts the tail, as top-k, top-p and min-p do: it never drew the {is_lost.sum():,} least likely of "
        f"{len(probs):,} tokens, which hold {probs[is_lost].sum():.1%} of the probability."
    )
    visible = f"a cut of {max(1 - limit ** (1 / counts.sum()), probs.min()):.2%} of the probability"
    return Outcome([((1 - lost) ** counts.sum(), fault)], "It reaches the least likely tokens.", visible)


def temperature(loop: Loop, limit: float) -> Outcome:
    """Frequencies that no temperature explains are left to the next probe."""
    _, counts, probs = loop.on_zipf
    found = temperature_test(counts, probs, limit)
    if counts[probs.argmax()] == counts.sum():
        fault = "It always takes the likeliest token: its temperature is near 0, or a filter keeps no other."
        return Outcome([(probs.max() ** counts.sum(), fault)], "")
    if fit(counts, found.tempered).p_value < limit:
        return Outcome([], "No other temperature explains its draws.")
    return Outcome([found.test], f"It draws at a temperature of {found.temperature:.3f}.", found.visible)


def frequency(loop: Loop, limit: float) -> Outcome:
    return Outcome([fit_test(*loop.on_zipf[1:])], "Each token comes as often as it should.")


def padding(loop: Loop, limit: float) -> Outcome:
    """The comparison has one row at every position, so that it cannot matter which of them is revealed first.

    On the chain it would. Many of its positions tie, and `torch.topk` breaks a tie by the width of its input.
    """
    outcome = _compared(loop.on_zipf[0], loop.sample(loop.zipf_row, 512, padding=_PADDING), "padding", "padded")
    if _score_p(loop.on_chain) > limit:  # Only the chain shows a mix-up of positions, and only if all else is right.
        fault = "Padded, its tokens do not follow their rows, as when it reads the logits of another position."
        outcome.tests.append((_score_p(loop.sample(CHAIN, 128, padding=_PADDING)), fault))
    return outcome


def context(loop: Loop, limit: float) -> Outcome:
    """Rows that change with each reveal."""
    cause = "likely. Noise is reused between steps, it keeps draws above a threshold"
    if loop.on_chain.scores.sum() < 0:
        cause = "unlikely. It reads stale logits or those of another position or sequence"
    fault = f"Where rows depend on the context, its tokens are too {cause}, or it edits the logits."
    return Outcome([(_score_p(loop.on_chain), fault)], "Each token follows the row of the last call before it.")


def float32(loop: Loop, limit: float) -> Outcome:
    """One likely token, and a tail whose tokens each have a chance of about 2^-26 in an ancestral step.

    float32 noise loses about 63% of that tail. The evidence grows with the logits that are read, whatever their shape.
    """
    chance = min(2**-26 * loop.steps, 0.5 / _WIDE)
    sequences = _WIDE_LOGITS / (loop.steps * (PROMPT + loop.length) * _WIDE)
    least_expected = -6.5 * math.log(limit)  # Draws from the tail, for such a loss to show nine times in ten.
    needed = least_expected / (sequences * loop.length * _WIDE * chance)
    if loop.budget < needed:
        return Outcome([], f"Not tested: float32's cap shows only at a budget of {math.ceil(needed):,} or more.")
    weights = torch.full((1 + _WIDE,), chance, dtype=torch.float64)
    weights[0] = 1 - _WIDE * chance
    row = weights.log().to(loop.dtype)
    tokens = loop.runs(row, loop.scaled(sequences / _WIDE_BATCH), _WIDE_BATCH).tokens
    rare = Rare(tokens.size, np.bincount(tokens.ravel())[1:], float(row.double().softmax(0)[1:].sum()))
    measured = f"A tail of tokens of probability {chance:.1e} was drawn {rare}."
    cause = " Gumbel noise in float32 is capped at 16.6, which loses such tokens." if rare.too_few else ""
    return Outcome([(rare.p_value, measured + cause)], measured, f"a tail with {rare.visible(limit)} of its mass")


LOOP_PROBES: dict[str, Callable[[Loop, float], Outcome]] = {
    probe.__name__: probe
    for probe in (result, noise, batch, confidence, tail, temperature, frequency, padding, context, float32)
}


def _compared(usual: Reveals, other: Reveals, what: str, how: str) -> Outcome:
    """The distribution of a sequence changes if its tokens' does, or if others are revealed together.

    It takes each sequence as one sample, and so holds whether or not the draws follow their rows.
    """
    usual_steps, steps = ((np.diff(np.sort(one.steps)) > 0).sum(-1).ravel() + 1 for one in (usual, other))
    usual_scores, scores = (one.scores.mean(-1).ravel() for one in (usual, other))
    change = scores.mean() - usual_scores.mean()
    variance = np.append(usual_scores, scores).var() * (1 / len(usual_scores) + 1 / len(scores))
    fault = f"Its distribution changes with {what}: {how}, a sequence"
    tests = [
        (differ(usual_steps, steps), f"{fault} is revealed in {steps.mean():.1f} steps, not {usual_steps.mean():.1f}."),
        (_normal_p(change, variance), f"{fault} gets tokens whose mean probability differs by {change:+.3f}."),
    ]
    return Outcome(tests, f"{len(steps):,} sequences, {how}, are like those of a plain batch.")


def _score_p(reveals: Reveals) -> float:
    """The scores of a sound loop are a martingale, whatever its order."""
    return _normal_p(reveals.scores.sum(), (reveals.scores**2).sum())


def _normal_p(value: float, variance: float) -> float:
    return 2 * scipy_stats().norm.sf(abs(value) / math.sqrt(variance + 1e-12))  # Flat rows have no variance.
