"""Confidence decoding where float32, or the last bit of float64, would choose wrongly."""

import math

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels._core.kernels import Rule, Scores, Window
from mdm_kernels._core.params import SamplingParams
from tests.conformance.kernel_calls import all_rows, assert_select_agrees, draw, spread_out
from tests.rows import f64, rng
from tests.targets import REFERENCE

lengths = pytest.mark.parametrize("vocabulary", [None, 2000], ids=["short", "long"])
RANKS = ["probability", "margin", "entropy"]
HAIR = 2e-9  # Far below float32's error, and above the 32 bits that are ranked.


def revealed(target, logits, vocabulary=None, **options):
    """Which of the rows [L, V] a greedy step reveals."""
    logits = logits if vocabulary is None else spread_out(logits, vocabulary)
    mask_id = logits.shape[-1]
    x = torch.full((1, len(logits)), mask_id)
    stepped = target(mk.confidence_step, x, logits[None], mask_id=mask_id, temperature=0, **options)
    return (stepped[0] != mask_id).tolist()


@lengths
@pytest.mark.parametrize("rank", RANKS)
def test_confidences_that_round_to_one_are_still_ranked(target, vocabulary, rank):
    assert revealed(target, torch.tensor([[37.0, 0], [40, 0]]), vocabulary, rank=rank) == [0, 1]
    assert revealed(target, torch.tensor([[300.0, 0], [0, 301]]), vocabulary, rank=rank) == [0, 1]


@lengths
def test_a_confidence_right_on_a_factors_limit_passes(target, vocabulary):
    """The second has 1/3 = 1 - 2 / 3."""
    assert revealed(target, torch.zeros(6, 3), vocabulary, factor=2) == [1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("tokens", [14, 3, 49, 1000, 3001])
def test_a_confidence_right_on_the_threshold_passes(target, tokens):
    for vocabulary in [None, 3500][: target.size(2, 1 + (tokens == 14))]:
        assert revealed(target, torch.zeros(2, tokens), vocabulary, threshold=1 / tokens) == [1, 1]
        assert revealed(target, torch.zeros(2, tokens), vocabulary, threshold=(1 + 1e-10) / tokens) == [1, 0]


@lengths
def test_a_margin_right_on_the_threshold_passes(target, vocabulary):
    logits = f64(0.7, 0.2, 0.1).log().expand(2, -1)
    assert revealed(target, logits, vocabulary, rank="margin", threshold=0.5) == [1, 1]
    assert revealed(target, torch.zeros(2, 3), vocabulary, rank="margin", threshold=0) == [1, 1]


@pytest.mark.parametrize("tokens", [2, 7, 10, 1000, 3001])
def test_entropies_right_on_the_bound_pass(target, tokens):
    logits = torch.full((3, tokens), 0.3)
    for vocabulary in [None, 3500][: target.size(2, 1 + (tokens == 7))]:
        assert revealed(target, logits, vocabulary, entropy_bound=math.log(tokens)) == [1, 1, 0]
        assert revealed(target, logits, vocabulary, entropy_bound=math.log(tokens) - 1e-10) == [1, 0, 0]


@lengths
def test_processed_scores_of_greedy_rows_are_filtered_ones_at_temperature_one(target, vocabulary):
    assert revealed(target, torch.tensor([[0, 0.1], [5, 0]]), vocabulary, scores="processed") == [0, 1]
    logits = torch.tensor([[0.6, 0.39, 0.01], [0.5, 0.26, 0.24]]).log()
    assert revealed(target, logits, vocabulary, top_k=2, scores="raw") == [1, 0]
    assert revealed(target, logits, vocabulary, top_k=2, scores="processed") == [0, 1]
    assert not target(mk.sample_scored, logits, temperature=0, top_k=2).logprob.any()


def close_rows(count, dtype=torch.float32):
    """Long rows of one distribution, but for a faint token that costs each a hair more than the one before.

    Each is shuffled and shifted, so it has its own float32 error. With few distinct values that does not average out.
    """
    row = 0.75 * torch.randint(-1, 2, (1400,), generator=rng()).to(dtype)
    row[0] = 6
    faint = row.double().logsumexp(0) + (HAIR * torch.arange(1, count + 1)).log()
    rows = torch.cat([row.expand(count, -1), faint[:, None].to(dtype)], 1)
    rows += torch.randint(64, (count, 1), generator=rng()) / 8
    return torch.stack([own[torch.randperm(1401, generator=rng(n))] for n, own in enumerate(rows)])


def exact_stats(logits):
    return draw(REFERENCE, all_rows(logits), SamplingParams(temperature=0.0), scores=Scores.RAW).stats


def shuffled(target):
    return torch.randperm(target.size(24, 6), generator=rng(3))


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_count_that_cuts_through_near_ties(target, rank, dtype):
    order = shuffled(target)
    count = len(order) // 2
    assert revealed(target, close_rows(len(order), dtype)[order], rank=rank, count=count) == (order < count).tolist()


@pytest.mark.parametrize("rank", RANKS[:2])
@pytest.mark.parametrize("limit", ["threshold", "factor"])
def test_a_limit_that_cuts_through_near_ties(target, rank, limit):
    order = shuffled(target)
    count = len(order) // 2
    logits = close_rows(len(order))
    stats = exact_stats(logits)
    between = (stats.margin if rank == "margin" else stats.logprob.exp())[count - 1 : count + 1].mean().item()
    # A factor's limit rises with the rank, so it is put between the two where the first that fails will meet it.
    value = between if limit == "threshold" else (1 - between) * (count + 2)
    assert revealed(target, logits[order], rank=rank, **{limit: value}) == (order < count).tolist()


@pytest.mark.parametrize("rank", [*RANKS, "random"])
@pytest.mark.parametrize("hair", [1e-10, -1e-10])
def test_an_entropy_bound_that_cuts_through_near_ties(target, rank, hair):
    logits = close_rows(target.size(24, 5))[torch.randperm(target.size(24, 5), generator=rng(3))]
    best = torch.tensor(revealed(REFERENCE, logits, rank=rank, count=4, seed=0))
    entropies = exact_stats(logits).entropy[best]
    bound = (entropies.sum() - entropies.max()).item() + hair
    expected = revealed(REFERENCE, logits, rank=rank, count=3 + (hair > 0), seed=0)
    assert revealed(target, logits, rank=rank, entropy_bound=bound, seed=0) == expected


@pytest.mark.parametrize("rank", RANKS[:2])
def test_near_ties_on_either_side_of_a_rounding_step(target, rank):
    """Rounded to float32, the rows fall into a few groups, and the leftmost of a group go first."""
    logits = close_rows(120)[torch.randperm(120, generator=rng())[: target.size(60, 6)]]
    stats = exact_stats(logits)
    rounded = (stats.margin if rank == "margin" else stats.logprob.exp()).float()
    best = rounded.argsort(descending=True, stable=True)[: len(logits) // 2]
    expected = torch.zeros(len(logits)).index_fill(0, best, 1).tolist()
    assert revealed(target, logits, rank=rank, count=len(best), round_to=torch.float32) == expected
    threshold = rounded.median().item()
    options = {"rank": rank, "threshold": threshold, "round_to": torch.float32}
    assert revealed(target, logits, **options) == (rounded >= threshold).tolist()


def test_near_ties_among_ids_that_go_last(target):
    order = shuffled(target)
    logits = close_rows(len(order))[order]
    last = logits.argmax(1)[order != len(order) - 1].tolist()
    expected = (order < 2) | (order == len(order) - 1)
    assert revealed(target, logits, count=3, last=last) == expected.tolist()


def test_near_ties_with_a_counted_id(target):
    order = shuffled(target)
    logits = close_rows(len(order))[order]
    logits = torch.cat([logits.amax(1, keepdim=True) - 1, logits], 1)
    law = SamplingParams(temperature=0.0, exclude=(0,))
    selected = assert_select_agrees(target, all_rows(logits), Rule(counted=0), Window(len(order), 3), law)
    assert selected.outcomes.tolist() == (order < 3).tolist()
