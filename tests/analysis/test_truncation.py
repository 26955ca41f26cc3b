import itertools
import math

import mpmath
import pytest
import torch
from hypothesis import given

import mdm_kernels as mk
from mdm_kernels.analysis import cap_effect, expected_model_calls, gumbel_cap, truncated_gumbel_probs
from mdm_kernels.testing import assert_law, assert_rate, hard_logits
from tests.rows import f64, rng

EXAMPLE = f64(0.05, 0.1, 0.15, 0.3, 0.4)


def papers_formula(weights, cap):
    """As the paper writes it, with 700 digits to survive its cancellations."""
    with mpmath.workdps(700):
        order = sorted((n for n in range(len(weights)) if weights[n]), key=weights.__getitem__)
        p, floor, result, total = [mpmath.mpf(weights[n]) for n in order], mpmath.exp(-cap), [0.0] * len(weights), 0
        for i, token in enumerate(order):
            rest = sum(p[i:])
            upper, lower = (
                mpmath.exp((len(p) - i - rest / q) * floor) if q else 0 for q in (p[i], p[i - 1] if i else 0)
            )
            total += (upper - lower) / rest
            result[token] = float(p[i] * total)
        return f64(*result)


def simulate(weights, cap, count):
    """Gumbel noise drawn from below the cap by inversion, which shares no step with the kernels or the closed form."""
    u = torch.rand(count, len(weights), dtype=torch.float64, generator=rng()) * math.exp(-math.exp(-cap))
    return (weights.log() - (-u.log()).log()).argmax(-1)


def test_the_cap_of_each_format_is_its_largest_noise():
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        largest = torch.nextafter(torch.ones((), dtype=dtype), torch.zeros((), dtype=dtype)).double()
        assert gumbel_cap(dtype) == pytest.approx(float(-(-largest.log()).log()), rel=1e-14)
    assert (round(gumbel_cap(torch.float32), 4), round(gumbel_cap(torch.float64), 2)) == (16.6355, 36.74)


def test_the_worked_example():
    expected = f64(0.00020, 0.01390, 0.06368, 0.34578, 0.57645)
    torch.testing.assert_close(truncated_gumbel_probs(EXAMPLE, 1), expected, rtol=0, atol=6e-6)


@pytest.mark.parametrize("cap", [0, 1, 16.6355, 36.74, 600])
@pytest.mark.parametrize(
    "weights",
    [
        [3, 1, 3, 0, 1, 1, 0],
        [1, 1 + 2**-52, 1 - 2**-53],
        [1, 1e-8, 3e-9, 1e-9, 1e-9, 1e-10, 1e-17, 1e-18, 1e-250, 1e-262],
        [1e308, 1e308, 1e300],
        [1, 5e-324, 5e-324],
        [5e-324, 1e-323],
        [0, 2],
        [1 / n**4 for n in range(1, 41)],
    ],
)
def test_it_agrees_with_a_high_precision_evaluation(weights, cap):
    """Catches cancellation between near ties, 0 * inf at zeros and ties, and a tail with only absolute accuracy."""
    torch.testing.assert_close(
        truncated_gumbel_probs(weights, cap), papers_formula(weights, cap), rtol=1e-11, atol=1e-300
    )


@pytest.mark.parametrize(("weights", "cap"), [(EXAMPLE, 1.0), (f64(2, 0, 2, 1, 1, 0.1, 0.3), 2.5), (f64(1, 1.5), 0.0)])
def test_it_agrees_with_simulation(weights, cap):
    tokens = simulate(weights, cap, 200_000)
    assert_law(tokens, truncated_gumbel_probs(weights, cap))
    with pytest.raises(AssertionError):
        assert_law(tokens, truncated_gumbel_probs(weights, cap + 0.2))


@given(hard_logits())
def test_any_row_gives_a_law_that_favours_likely_tokens(logits):
    probs = logits.double().softmax(-1)
    capped = truncated_gumbel_probs(probs, 3.0)
    torch.testing.assert_close(capped.sum(-1), torch.ones(len(probs)).double(), rtol=1e-10, atol=0)
    assert (capped[probs == 0] == 0).all()
    assert (capped.amax(-1) >= probs.amax(-1) * (1 - 1e-10)).all()
    torch.testing.assert_close(truncated_gumbel_probs(probs, math.inf), probs, rtol=1e-10, atol=1e-300)
    effect = cap_effect(logits, 10**7)
    assert (effect.entropy_loss > -1e-9).all() and (effect.total_variation <= 1).all()
    assert ((effect.unmask_ratio >= 0) & (effect.unmask_ratio < 1 + 1e-6)).all()


def test_batches_of_any_shape_are_their_rows(monkeypatch):
    monkeypatch.setattr("mdm_kernels.analysis._closed_forms._CHUNK_ELEMENTS", 20)
    probs = torch.rand(5, 3, 2, generator=rng()).bfloat16().permute(2, 1, 0)
    together, effects = truncated_gumbel_probs(probs, torch.bfloat16), cap_effect(probs, 100, cap=5)
    for index in itertools.product(range(2), range(3)):
        torch.testing.assert_close(together[index], truncated_gumbel_probs(probs[index], torch.bfloat16))
        torch.testing.assert_close([field[index] for field in effects], list(cap_effect(probs[index], 100, cap=5)))
    assert truncated_gumbel_probs(torch.ones(0, 4), 1).shape == (0, 4)
    probs[1, 2, 3] = -1
    with pytest.raises(ValueError, match=r"row \(1, 2\) of probs holds a negative weight at token 3"):
        truncated_gumbel_probs(probs, 1)


@pytest.mark.parametrize(("t", "schedule"), [(1.0, mk.schedules.Linear()), (0.6, mk.schedules.Cosine())])
def test_the_predicted_effect_is_that_of_a_simulated_step(t, schedule):
    rate_t, rate_s = schedule.mask_rate(f64(t, t - 1 / 8))
    tokens = simulate(torch.cat([EXAMPLE * (rate_t - rate_s), rate_s[None]]), 3.0, 400_000)
    effect, revealed = cap_effect(EXAMPLE.log(), 8, cap=3.0, t=t, schedule=schedule), tokens[tokens < 5]
    assert effect.unmask_ratio < 0.8
    assert_rate(len(revealed), len(tokens), effect.unmask_ratio * (1 - rate_s / rate_t))
    seen = revealed.bincount(minlength=5) / len(revealed)
    assert float(effect.total_variation) == pytest.approx(float((seen - EXAMPLE).abs().sum() / 2), abs=0.01)
    loss = torch.special.entr(EXAMPLE).sum() - torch.special.entr(seen).sum()
    assert float(effect.entropy_loss) == pytest.approx(float(loss), abs=0.02)


def test_a_reveal_too_rare_for_float64_still_has_a_law():
    effect = cap_effect(torch.zeros(50_257), 10**6)
    assert (float(effect.unmask_ratio), float(effect.total_variation)) == pytest.approx((0, 0), abs=1e-9)


def test_one_step_is_a_plain_draw():
    effect = cap_effect(EXAMPLE.log(), 1, cap=1)
    distance = (truncated_gumbel_probs(EXAMPLE, 1) - EXAMPLE).abs().sum() / 2
    assert (float(effect.unmask_ratio), float(effect.total_variation)) == pytest.approx((1, float(distance)))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: truncated_gumbel_probs([0, 0], 1), "every token is zero"),
        (lambda: truncated_gumbel_probs([1, math.nan], 1), "NaN"),
        (lambda: truncated_gumbel_probs([1], -1), "cap"),
        (lambda: truncated_gumbel_probs([], 1), "probs"),
        (lambda: cap_effect(f64(0, math.inf), 8), "inf at token 1"),
        (lambda: cap_effect(f64(0), 0), "steps"),
        (lambda: gumbel_cap(torch.int32), "dtype"),
        (lambda: expected_model_calls(8, 0), "length"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises((ValueError, TypeError), match=words):
        call()


@pytest.mark.parametrize(
    "schedule", [mk.schedules.Linear(1e-3), mk.schedules.Polynomial(3), mk.schedules.GeometricSigma(0.1, 5)]
)
def test_expected_calls_are_those_that_ancestral_makes(schedule):
    def denoiser(x, t):
        return torch.zeros(*x.shape, 2)

    result = mk.generate(
        denoiser, torch.full((4000, 10), 2), mask_id=2, sampler=mk.Ancestral(12), schedule=schedule, seed=0
    )
    calls = (result.order.amax(1) + 1).double()
    assert abs(calls.mean() - expected_model_calls(12, 10, schedule=schedule)) < 5 * calls.std() / math.sqrt(4000)


def test_expected_calls_of_the_shared_cache():
    assert [round(expected_model_calls(10_000, 1024, batch)) for batch in (1, 16)] == [973, 8057]
    assert expected_model_calls(1, 5) == 1
