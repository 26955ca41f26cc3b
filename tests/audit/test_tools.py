"""The assertions, the ideal denoiser and the strategy."""

import itertools
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given

from mdm_kernels.testing import IdealDenoiser, assert_law, assert_rate, hard_logits
from mdm_kernels.testing._statistics import clumping_p, least_draws
from tests.models.samples import ROOT
from tests.rows import rng

ZIPF = 1 / torch.arange(1, 2001, dtype=torch.float64) ** 1.5


def draws(weights, count=20_000):
    return torch.multinomial(weights, count, replacement=True, generator=rng())


def test_the_import_needs_no_extra():
    script = "import sys; sys.modules.update(scipy=None, hypothesis=None); import mdm_kernels.testing as t\n"
    child = subprocess.run([sys.executable, "-c", script + "t.audit(abs)"], capture_output=True, text=True, cwd=ROOT)
    assert "ImportError: this needs scipy" in child.stderr


def test_right_draws_pass_at_any_scale_and_shape():
    assert_law(draws(ZIPF).view(100, -1), 7 * ZIPF)
    assert_law(torch.zeros(5, dtype=torch.int32), [1.0, 0.0])


@pytest.mark.parametrize(
    "faulty",
    [ZIPF * (torch.arange(2000) < 500), ZIPF**1.05, ZIPF * (1 + 0.3 * (-1) ** torch.arange(2000) * (ZIPF < 0.01))],
    ids=["a tail of tokens too rare for a bin each is lost", "temperature", "many small errors"],
)
def test_a_wrong_law_fails(faulty):
    with pytest.raises(AssertionError, match="do not follow the distribution"):
        assert_law(draws(faulty), ZIPF)


def test_a_few_draws_of_a_very_rare_token_fail():
    with pytest.raises(AssertionError, match="outcome 2: drawn 3 times"):
        assert_law(torch.tensor([0, 1] * 5000 + [2] * 3), torch.tensor([1, 1, 1e-8]))


@pytest.mark.parametrize("stray", [-1, 1, 3])
def test_one_draw_outside_the_support_fails(stray):
    with pytest.raises(AssertionError, match=f"1 of 1,001 draws are outside the support, such as {stray}"):
        assert_law(torch.tensor([0, 2] * 500 + [stray]), torch.tensor([1.0, 0.0, 1.0]))


def test_right_marginals_with_a_wrong_joint_fail():
    pairs = torch.randint(2, (2000, 2), generator=rng())
    assert_law(pairs, torch.ones(2, 2))
    with pytest.raises(AssertionError):
        assert_law(pairs, torch.tensor([[2.0, 1.0], [1.0, 2.0]]))


def ids(size, *shape):
    return torch.randint(size, shape, generator=rng())


def with_column(change, share=1.0):
    sequences = ids(4, 3000, 6)
    sequences[: int(3000 * share), 5] = change(sequences)[: int(3000 * share)]
    return sequences


WIDE = 50_257
SHUFFLED = torch.randperm(WIDE, generator=rng())
HIDDEN_BY_POOLING = {
    "a copied position": (with_column(lambda x: x[:, 0]), [4] * 6, "positions 0 and 5|outcome"),
    "a position copied at times": (with_column(lambda x: x[:, 0], 0.15), [4] * 6, "positions 0 and 5"),
    "a checksum of all positions": (with_column(lambda x: x[:, :5].sum(1) % 4), [4] * 6, "repeat too often|outcome"),
    "even ids": (2 * ids(WIDE // 2, 3000), [WIDE], "modulo 2"),
    "even ids, in few draws": (2 * ids(WIDE // 2, 100), [WIDE], "modulo 2"),
    "a random half of the ids": (SHUFFLED[ids(WIDE // 2, 4000)], [WIDE], "repeat too often"),
    "some draws twice": (ids(WIDE, 2800).repeat(2)[:3000], [WIDE], "repeat too often"),
    "all draws equal": (torch.full((50,), 7), [1000], "outcome 7: drawn 50 times"),
    "some draws equal": (torch.cat([ids(WIDE, 980), torch.full((20,), 7)]), [WIDE], "outcome 7: drawn 20 times"),
}


@pytest.mark.parametrize("name", HIDDEN_BY_POOLING)
def test_a_fault_among_rare_outcomes_fails(name):
    samples, shape, words = HIDDEN_BY_POOLING[name]
    with pytest.raises(AssertionError, match=words):
        assert_law(samples, torch.ones(shape))


def test_the_right_samples_of_those_sizes_pass():
    assert_law(ids(4, 3000, 6), torch.ones([4] * 6))
    assert_law(ids(WIDE, 3000), torch.ones(WIDE))


@pytest.mark.parametrize(
    ("samples", "weights"),
    [(ids(1000, 50), torch.ones(1000)), (ids(2, 10), torch.ones(2)), (ids(WIDE, 1000) * (ids(5, 1000) > 0), None)],
)
def test_a_test_with_no_power_is_refused(samples, weights):
    weights = torch.ones(WIDE).index_fill(0, torch.tensor(0), WIDE / 4) if weights is None else weights
    with pytest.raises(ValueError, match=r"too few .* at least \d"):
        assert_law(samples, weights)


def failures(samples, weights, **options):
    failed = 0
    for one in samples:
        try:
            assert_law(one, weights, **options)
        except AssertionError:
            failed += 1
    return failed


@pytest.mark.parametrize("size", [4, 100, 5000])
def test_the_fewest_draws_that_are_accepted_see_a_missing_half(size):
    count = least_draws(np.full(size, 1 / size), 1e-6)
    halves = torch.stack([torch.randperm(size, generator=rng(seed))[: size // 2] for seed in range(40)])
    assert failures(halves.gather(1, ids(size // 2, 40, count)), torch.ones(size)) >= 34


@pytest.mark.slow
@pytest.mark.parametrize(
    "law",
    [ZIPF, torch.ones(300), torch.ones(20_000), torch.tensor([1, 0.02, 1e-4]), torch.rand([4] * 5, generator=rng())],
    ids=["zipf", "flat", "sparse", "small", "joint"],
)
def test_false_alarms_are_no_commoner_than_stated(law):
    samples = draws(law.flatten(), 200 * 3000).view(200, -1)
    samples = torch.stack(torch.unravel_index(samples, law.shape), -1) if law.dim() > 1 else samples
    assert failures(samples, law, false_alarm=0.05) <= 10


def test_the_p_value_of_repeats_is_never_too_small():
    """Over every way to make four draws."""
    probs = np.array([0.5, 0.3, 0.15, 0.05])
    outcomes = np.array(list(itertools.product(range(4), repeat=4)))
    p_values = np.array([clumping_p(np.bincount(one, minlength=4), probs) for one in outcomes])
    assert p_values.min() < 0.5
    assert all(probs[outcomes].prod(1)[p_values <= limit].sum() <= limit + 1e-12 for limit in p_values)


def test_rates_are_tested_on_both_sides():
    assert_rate(torch.tensor(100), 10**6, 1e-4)
    assert_rate(0, 10, 0.0)
    for count, rate in ((40, 1e-4), (170, 1e-4), (1, 0.0)):
        with pytest.raises(AssertionError, match="is a rate of"):
            assert_rate(count, 10**6, rate)


@pytest.mark.parametrize(
    "call",
    [
        lambda: assert_law(torch.zeros(0).long(), torch.ones(2)),
        lambda: assert_law(torch.zeros(3), torch.ones(2)),
        lambda: assert_law(torch.zeros(3).long(), torch.ones(2, 2)),
        lambda: assert_law(torch.zeros(3).long(), torch.tensor([1, math.nan])),
        lambda: assert_rate(0, 0, 0.5),
        lambda: assert_rate(3, 2, 0.5),
        lambda: assert_rate(1, 2, math.nan),
        lambda: IdealDenoiser(torch.ones(2, 3)),
        lambda: IdealDenoiser(torch.ones(2, 2))(torch.tensor([[0, 3]])),
        lambda: hard_logits(dtypes=[torch.int8]),
    ],
)
def test_bad_input_is_an_error_and_never_a_pass(call):
    with pytest.raises((ValueError, TypeError)):
        call()


def test_the_ideal_denoiser_gives_every_conditional():
    joint = torch.rand(3, 3, 3, dtype=torch.float64, generator=rng())
    joint[0, 1] = 0
    contexts = torch.tensor(list(itertools.product(range(4), repeat=3)))
    for context, rows in zip(contexts.tolist(), IdealDenoiser(joint)(contexts).exp(), strict=True):
        fitting = torch.zeros_like(joint)
        index = tuple(slice(None) if token == 3 else token for token in context)
        fitting[index] = joint[index]
        for position, row in enumerate(rows):
            expected = (fitting if fitting.any() else joint).movedim(position, 0).sum((1, 2))
            if context[position] != 3:
                expected = torch.eye(3, dtype=torch.float64)[context[position]]
            torch.testing.assert_close(row, expected / expected.sum())


def test_the_ideal_denoiser_ignores_padding():
    denoiser = IdealDenoiser(torch.rand(2, 2, 2, generator=rng()))
    assert torch.equal(denoiser(torch.tensor([[0, 2, -1]]))[:, :2], denoiser(torch.tensor([[0, 2]])))


def test_hard_logits_are_valid_and_varied():
    seen = set()

    @given(hard_logits(max_rows=3, min_vocabulary=2, max_vocabulary=70))
    def check(logits):
        assert 1 <= len(logits) <= 3 and 2 <= logits.shape[1] <= 70
        assert logits.amax(-1).isfinite().all()
        seen.update({logits.dtype, ("strided", not logits.is_contiguous()), ("banned", bool(logits.isinf().any()))})

    check()
    assert len(seen) == 8
