"""The steps on every backend."""

import math

import pytest
import torch

import mdm_kernels as mk
from tests.rows import DTYPES, METHODS, assert_agrees, f64, mixed_logits, problem, rng


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("length", "vocabulary"), [(5, 1500), (45, 12)])
def test_first_hitting_step(kernel, method, dtype, length, vocabulary):
    x, logits = problem(4, length, vocabulary, dtype)
    options = {"mask_id": vocabulary - 1, "method": method}
    assert_agrees(kernel, mk.first_hitting_step, x, logits, seed=1, **options)
    assert_agrees(kernel, mk.first_hitting_step, x, logits, count=3, seed=torch.arange(4), offset=9, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"count": torch.tensor([2, 0, 9, 1])},
        {"count": 100},
        {"count": 2, "temperature": 0},
        {"count": 2, "temperature": 0.4, "exclude": [0, 1]},
        {"count": 2, "top_p": 0.7},
        {"count": 2, "temperature": f64(1, 0, 0.5, 2)},
        {"count": 2, "temperature": torch.linspace(0, 2, 24).view(4, 6)},
    ],
    ids=list("abcdefg"),
)
def test_first_hitting_step_draws_what_sample_would(target, options):
    x, logits = problem(4, 6, 700)
    logits = logits.transpose(0, 1).contiguous().transpose(0, 1)
    stepped = target(mk.first_hitting_step, x.T.contiguous().T, logits, mask_id=699, seed=2, **options)
    draw = {key: value for key, value in options.items() if key != "count"}
    draw["exclude"] = [*options.get("exclude", []), 699]
    drawn = mk.sample(logits, seed=2, backend="reference", **draw)
    changed = stepped != x
    assert torch.equal(changed.sum(1), (x == 699).sum(1).minimum(torch.as_tensor(options["count"])))
    assert torch.equal(stepped[changed], drawn[changed])
    assert (x[changed] == 699).all()


@pytest.mark.parametrize(("length", "count"), [(1, 1), (33, 40), (300, 7), (5000, 3)])
def test_first_hit(kernel, length, count):
    """Catches a miscount of masks across a warp, tile or block boundary."""
    x, _ = problem(3, length, 2)
    assert_agrees(kernel, mk.first_hit, x, 0.8, mask_id=1, count=count, seed=3)
    assert_agrees(kernel, mk.first_hit, x, f64(1, 0.5, 0.1), mask_id=1, count=[count, 1, 0], seed=torch.arange(3))


def test_first_hit_then_unmask_is_the_fused_step(target):
    x, logits = problem(4, 9, 300)
    options = {"mask_id": 299, "seed": 4, "offset": 2}
    positions = target(mk.first_hit, x, 1.0, count=3, **options).positions
    rows = logits[torch.arange(4)[:, None], positions].masked_fill(positions[..., None] < 0, math.nan)
    fused = target(mk.first_hitting_step, x, logits, count=3, **options)
    assert torch.equal(target(mk.unmask, x, positions, rows, check=True, **options), fused)


@pytest.mark.parametrize("vocabulary", [8, 1100])
def test_an_invalid_row_stays_masked_or_is_named(target, vocabulary):
    x, logits = torch.tensor([[0, vocabulary]] * 3), torch.zeros(3, 2, vocabulary)
    logits[:, 0] = logits[1, 1, 5] = math.nan
    for step, args in [(mk.first_hitting_step, ()), (mk.ancestral_step, (1, 0)), (mk.confidence_step, ())]:
        stepped = target(step, x, logits, *args, mask_id=vocabulary, check=False)
        assert (stepped == vocabulary).tolist() == [[0, 0], [0, 1], [0, 0]]
        with pytest.raises(ValueError, match=r"row \(1, 1\) of the logits holds NaN at token 5"):
            target(step, x, logits, *args, mask_id=vocabulary, check=True)


@pytest.mark.parametrize(
    "options",
    [{}, {"remask": "cap", "eta": 0.5}, {"remask": "rescale", "eta": 0.9}, {"method": "gumbel", "gumbel_cap": 3}],
    ids=str,
)
def test_ancestral_step(kernel, options):
    x, logits = problem(3, kernel.size(40, 4), 600)
    assert_agrees(kernel, mk.ancestral_step, x, logits, f64(0.9, 0.5, 1), 0.3, mask_id=599, seed=5, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"count": 2},
        {"count": 2, "rank": "margin", "temperature": 0},
        {"count": 2, "rank": "random", "last": [3]},
        {"threshold": 0.3, "scores": "processed", "temperature": 0.5},
        {"factor": 1.5, "round_to": torch.bfloat16},
        {"entropy_bound": 3.0},
    ],
    ids=str,
)
def test_confidence_step(kernel, options):
    x, logits = problem(3, kernel.size(40, 5), 600)
    assert_agrees(kernel, mk.confidence_step, x, logits, mask_id=599, seed=6, **options)


def test_confidence_ties_and_near_ties_are_decided_in_float64(target):
    """Rolled copies of one row tie, so the leftmost goes first; a lead of 1e-8 must be enough to beat it."""
    row = mixed_logits(1, 1501)[0]
    logits = torch.stack([row.roll(shift) for shift in (0, 1, 259, 700)]).repeat(2, 1, 1)
    logits[1, 2, logits[1, 2].argmin()] -= 1e-3
    stepped = target(mk.confidence_step, torch.full((2, 4), 1501), logits, mask_id=1501, temperature=0)
    assert (stepped != 1501).tolist() == [[1, 0, 0, 0], [0, 0, 1, 0]]


@pytest.mark.parametrize("hair", [1e-10, -1e-10])
def test_a_limit_a_hair_from_the_scores_is_decided_in_float64(target, hair):
    """The entropy bound sums every row before the cut, so each of them has to be exact."""
    x, logits = torch.full((1, 5), 1200), 3 * torch.randn(1, 5, 1200, generator=rng())
    exact = mk.sample_scored(logits, temperature=0, scores="raw", backend="reference")
    limits = {
        "entropy_bound": exact.entropy[0].sort().values[:3].sum().item() + hair,
        "threshold": exact.logprob[0].sort().values[1].exp().item() - hair,
    }
    for name, limit in limits.items():
        stepped = target(mk.confidence_step, x, logits, mask_id=1200, temperature=0, **{name: limit})
        assert (stepped != 1200).sum() == 3 + (hair > 0)
