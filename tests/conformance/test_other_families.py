"""SEDD's, uniform noise's and DiffusionGemma's steps on every backend."""

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels._core.rng import Purpose, RngKeys
from mdm_kernels._ops import sedd_step, uniform_step
from mdm_kernels.backends._reference import philox
from tests.rows import assert_agrees, f64, problem, rng
from tests.targets import TARGETS

VOCABULARY = 300  # Shorter rows are always done in float64.
SEQUENCES = 8


def test_the_steps_agree_with_the_reference(kernel):
    x, logits = problem(2, 5, VOCABULARY, torch.bfloat16)
    t = f64(0.9, 0.6)
    log_scores = logits.log_softmax(-1)
    assert_agrees(kernel, mk.sedd_step, x, log_scores, t, 0.3, mask_id=VOCABULARY - 1, temperature=0.7, seed=1)
    assert_agrees(kernel, mk.uniform_step, x, logits, t, 0.3, given=x % 5 == 0, top_k=200, seed=torch.arange(2))
    assert_agrees(kernel, mk.uniform_step, x, logits, t, 0.3, posterior="ddim", method="gumbel", seed=2, offset=3)
    assert_agrees(kernel, mk.entropy_bound_step, x, logits, entropy_bound=2.0, given=x % 5 == 0, seed=3)


def near_ties():
    """A row for each sequence, the chance that is a hair above or below its coin, and which of the two it is."""
    logits = torch.randn(SEQUENCES, 1, VOCABULARY, generator=rng())
    above = torch.arange(SEQUENCES) % 2 == 0
    coins = philox.uniforms(RngKeys(1), Purpose.COIN, torch.arange(SEQUENCES))
    return logits, coins * (1 + 1e-11 * (2 * above.double() - 1)), above


def sedd_follows_float64(target):
    log_scores, chance, above = near_ties()
    fall = 0.5 * chance / log_scores.double().exp().sum(-1)[:, 0]
    x = torch.full((SEQUENCES, 1), VOCABULARY)
    options = {"mask_id": VOCABULARY, "schedule": mk.schedules.Linear(), "seed": 1}
    return torch.equal(target(mk.sedd_step, x, log_scores, 0.5, 0.5 - fall, **options)[:, 0] != VOCABULARY, above)


def duo_follows_float64(target):
    logits, chance, above = near_ties()
    x = logits.argmin(-1)
    fresh = chance * (0.5 * VOCABULARY * logits.double().softmax(-1).amin(-1)[:, 0] + 0.5)
    s = 1 - 0.5 / (1 - fresh)
    possible = s >= 0
    moved = target(mk.uniform_step, x, logits, 0.5, s.clamp(min=0), seed=1) != x
    assert possible.sum() > SEQUENCES / 2
    return torch.equal(moved[possible, 0], above[possible])


CASES = pytest.mark.parametrize(
    ("follows", "module"), [(sedd_follows_float64, sedd_step), (duo_follows_float64, uniform_step)]
)


@CASES
def test_a_coin_within_a_hair_of_its_chance_falls_as_in_float64(target, follows, module):
    assert follows(target)


@CASES
def test_it_would_not_without_the_redo(monkeypatch, follows, module):
    pytest.importorskip("mdm_kernels.backends._cpu_native")
    monkeypatch.setattr(module, "TOO_CLOSE", 0.0)
    assert not follows(TARGETS["cpu"])
