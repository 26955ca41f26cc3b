"""The laws of SEDD's, uniform noise's and DiffusionGemma's steps, each against one that is enumerated another way."""

import math

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels.schedules import Cosine, GeometricSigma, Linear
from mdm_kernels.testing import assert_law
from tests.core.memory import at_most_bytes
from tests.rows import METHODS, f64, problem, rng

DRAWS = 40_000
P = f64(0.5, 0.3, 0.15, 0.05)
V = MASK = len(P)


def many(step, token, logits, *args, **options):
    return step(torch.full((1, DRAWS), token), logits.expand(1, DRAWS, -1), *args, seed=1, **options)


def assert_law_and_not(samples, law, neighbour):
    assert_law(samples, law)
    with pytest.raises(AssertionError):
        assert_law(samples, neighbour)


def sedd_law(scores, t, s, schedule, predictor):
    """From the absorbing graph's rate matrix, for a mask, whose own score is 1."""
    rates = torch.zeros(V + 1, V + 1, dtype=torch.float64)  # [to, from].
    rates[MASK, :V] = 1
    rates -= rates.sum(0).diag()
    scores = torch.cat([scores, f64(1)])
    times = f64(t, s).requires_grad_()
    sigmas = -torch.log1p(-schedule.mask_rate(times))
    if predictor == "euler":
        law = (t - s) * torch.autograd.grad(sigmas[0], times)[0][0] * rates[MASK] * scores
        law[MASK] = 1 - law.sum()
    else:
        elapsed = (sigmas[0] - sigmas[1]).detach()
        law = (torch.matrix_exp(-elapsed * rates) @ scores) * torch.matrix_exp(elapsed * rates)[MASK]
    return law.clamp(min=0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("predictor", "other"), [("euler", "analytic"), ("analytic", "euler")])
def test_sedds_law(predictor, other, method):
    schedule = GeometricSigma()
    tokens = many(
        mk.sedd_step, MASK, (2 * P).log(), 0.6, 0.5, mask_id=MASK, schedule=schedule, predictor=predictor, method=method
    )
    assert_law_and_not(tokens, *(sedd_law(2 * P, 0.6, 0.5, schedule, name) for name in (predictor, other)))


def test_sedd_reveals_every_mask_whose_stay_weight_is_negative_and_ignores_the_masks_column():
    scores = torch.cat([40 * P, f64(1000)])
    tokens = many(mk.sedd_step, MASK, scores.log(), 0.6, 0.5, mask_id=MASK)
    assert_law(tokens, sedd_law(40 * P, 0.6, 0.5, Linear(1e-3), "analytic"))


def test_a_temperature_and_a_filter_change_sedds_tokens_but_not_their_times():
    plain, cold = (
        many(mk.sedd_step, MASK, P.log(), 0.6, 0.4, mask_id=MASK, **draw)
        for draw in ({}, {"temperature": 0.5, "top_k": 3})
    )
    assert torch.equal(plain == MASK, cold == MASK)
    assert_law_and_not(cold[cold != MASK], P[:3] ** 2, P[:3])


@pytest.mark.parametrize("draw", [{}, {"method": "gumbel", "gumbel_cap": 1.0}], ids=["exact", "capped"])
def test_sedd_with_a_masked_models_scores_is_the_ancestral_step(draw):
    x, logits = problem(4, 50, 30, torch.float64)
    rate = Cosine().mask_rate(f64(0.7))
    log_scores = logits[..., :29].log_softmax(-1) + ((1 - rate) / rate).log()
    options = {"mask_id": 29, "schedule": Cosine(), "seed": 2, **draw}
    expected = mk.ancestral_step(x, logits, 0.7, 0.5, **options)
    assert 0 < (expected == 29).sum() < (x == 29).sum()
    assert torch.equal(mk.sedd_step(x, log_scores, 0.7, 0.5, **options), expected)


def test_sedd_at_the_ends_of_time():
    """Where m = 1 the rate is infinite, unless no time passes."""
    options = {"mask_id": MASK, "schedule": Linear()}
    assert (many(mk.sedd_step, MASK, P.log(), 1.0, 1.0, **options) == MASK).all()
    assert (many(mk.sedd_step, MASK, P.log(), 0.0, 0.0, **options) == MASK).all()
    assert_law(many(mk.sedd_step, MASK, P.log(), 1.0, 0.9, **options), P)


def uniform_law(p, token, rate_t, rate_s, posterior):
    """By Bayes' rule, from the forward process's matrices."""

    def forward(kept):
        return kept * torch.eye(V, dtype=torch.float64) + (1 - kept) / V

    joint = forward(1 - rate_s) * forward((1 - rate_t) / (1 - rate_s))[:, token]  # [clean, z].
    return p @ (joint / joint.sum(1, keepdim=True) if posterior == "ddim" else joint)


@pytest.mark.parametrize(("posterior", "other"), [("duo", "ddim"), ("ddim", "duo")])
@pytest.mark.parametrize(("token", "t", "s"), [(0, 0.6, 0.3), (2, 0.4, 0.0), (1, 0.3, 0.2)])
def test_the_law_of_uniform_noise(posterior, other, token, t, s):
    tokens = many(mk.uniform_step, token, P.log(), t, s, posterior=posterior)
    assert_law_and_not(tokens, *(uniform_law(P, token, t, s, name) for name in (posterior, other)))


@pytest.mark.parametrize(
    ("draw", "p"),
    [
        ({"temperature": 0.5, "method": "gumbel"}, P**2),
        ({"temperature": 0}, f64(1, 0, 0, 0)),
        ({"top_k": 2}, f64(5, 3, 0, 0)),
        ({"exclude": [1]}, f64(10, 0, 3, 1)),
        ({"bias": -P.log()}, f64(1, 1, 1, 1)),
    ],
    ids=["temperature", "greedy", "top_k", "exclude", "bias"],
)
def test_options_shape_p_and_not_the_noise(draw, p):
    rate_t, rate_s = Cosine().mask_rate(f64(0.8, 0.5))
    tokens = many(mk.uniform_step, 1, P.log(), 0.8, 0.5, schedule=Cosine(), **draw)
    assert_law_and_not(tokens, *(uniform_law(law, 1, rate_t, rate_s, "duo") for law in (p / p.sum(), P)))


@pytest.mark.parametrize("posterior", ["duo", "ddim"])
def test_uniform_noise_at_the_ends_of_time(posterior):
    for t in (0.0, 0.5, 1.0):
        assert (many(mk.uniform_step, 1, P.log(), t, t, posterior=posterior, exclude=[1]) == 1).all()
    assert_law(many(mk.uniform_step, 1, P.log(), 1.0, 0.0, posterior=posterior), P)
    assert (many(mk.uniform_step, 1, P.log(), 0.1, 0.0, posterior=posterior, exclude=[1]) != 1).all()


def test_a_short_uniform_step_reads_few_rows():
    """A row that is read and invalid is the only kind that raises."""
    x, logits = torch.zeros(1, 1, dtype=torch.int64), torch.full((1, 1, V), math.nan)
    read = 0
    for seed in range(200):
        try:
            mk.uniform_step(x, logits, 0.5, 0.49, seed=seed)
        except ValueError:
            read += 1
    assert 0 < read < 20  # The chance is 0.01 / (0.51 * 0.5).


def test_the_entropy_bounds_law():
    """The entropies are 0.17, 1.14 and 0.59, so the second position has 0.76 before it and the third 0.17."""
    rows = torch.stack([f64(0.97, 0.01, 0.01, 0.01), P, f64(0.05, 0.85, 0.05, 0.05)])
    flat = torch.ones_like(P)
    x, logits = torch.zeros(DRAWS, 3, dtype=torch.int64), (rows.log() / 2).expand(DRAWS, 3, V)
    tokens = mk.entropy_bound_step(x, logits, entropy_bound=0.5, temperature=0.5, seed=1)
    counting_its_own = torch.einsum("a,b,c->abc", rows[0], flat, flat)
    assert_law_and_not(tokens, torch.einsum("a,b,c->abc", rows[0], flat, rows[2]), counting_its_own)


def test_greedy_rows_are_bounded_by_their_entropy_at_temperature_1():
    x, logits = torch.zeros(DRAWS, 2, dtype=torch.int64), P.log().expand(DRAWS, 2, V)
    tokens = mk.entropy_bound_step(x, logits, temperature=0, seed=1)
    assert_law(tokens, torch.outer(f64(1, 0, 0, 0), torch.ones_like(P)))


WITHOUT_A_MASK = {
    "duo": lambda x, logits, **options: mk.uniform_step(x, logits, 1.0, 0.5, **options),
    "ddim": lambda x, logits, **options: mk.uniform_step(x, logits, 1.0, 0.5, posterior="ddim", **options),
    "entropy bound": mk.entropy_bound_step,
}
STEPS = {**WITHOUT_A_MASK, "sedd": lambda x, logits, **draw: mk.sedd_step(x, logits, 1.0, 0.5, mask_id=0, **draw)}


@pytest.mark.parametrize("step", WITHOUT_A_MASK.values(), ids=WITHOUT_A_MASK)
def test_given_positions_and_padding_are_neither_read_nor_changed(step):
    x = torch.tensor([[3, -1, 1000, 5, 6]])
    logits = torch.randn(1, 5, 1000, generator=rng())
    logits[0, :3] = math.nan
    changed = step(x, logits, given=x == 3, seed=1) != x
    assert changed.tolist() == [[False, False, False, True, True]]


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_an_invalid_row_raises_or_keeps_its_token(step):
    x, logits = torch.zeros(1, 2, dtype=torch.int64), torch.randn(1, 2, 1000, generator=rng())
    logits[0, 1, 7] = math.nan
    with pytest.raises(ValueError, match=r"row \(0, 1\) of the logits holds NaN at token 7"):
        step(x, logits, seed=1)
    assert (step(x, logits, seed=1, check=False) == x).tolist() == [[False, True]]


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_sequence_with_its_own_seed_ignores_the_batch(step):
    x, logits = torch.zeros(3, 9, dtype=torch.int64), torch.randn(3, 9, 50, generator=rng())
    assert torch.equal(step(x, logits, seed=torch.arange(3))[2:], step(x[2:], logits[2:], seed=2))
    assert step(x[:0], logits[:0]).shape == (0, 9)
    assert step(x[:, :0], logits[:, :0]).shape == (3, 0)


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_step_makes_no_copy_of_the_logits(step):
    x = torch.zeros(1, 256, dtype=torch.int64)
    logits = torch.randn(2**17, generator=rng()).expand(1, 256, -1)  # A copy would take 128 MiB.
    expected = step(x, logits, seed=1)
    with at_most_bytes(2**25):
        assert torch.equal(step(x, logits, seed=1), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, logits: mk.sedd_step(x, logits, 0.5, 0.4, mask_id=4, predictor="none"), "predictor must be"),
        (lambda x, logits: mk.sedd_step(x, logits, 0.4, 0.5, mask_id=4), "s must be at most t"),
        (lambda x, logits: mk.sedd_step(x, logits, 0.5, 0.4, mask_id=5), "mask_id must be at most"),
        (lambda x, logits: mk.uniform_step(x, logits, 0.5, 0.4, posterior="udlm"), "posterior must be"),
        (lambda x, logits: mk.uniform_step(x, logits, 0.5, 0.4, schedule="linear"), "schedule must be"),
        (lambda x, logits: mk.uniform_step(x, logits, 0.5, 0.4, given=x), "given must be a bool"),
        (lambda x, logits: mk.entropy_bound_step(x, logits, entropy_bound=-1), "entropy_bound must be in"),
        (lambda x, logits: mk.entropy_bound_step(x, logits[:, :1]), "logits must have shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.zeros(1, 2, dtype=torch.int64), torch.zeros(1, 2, 4))
