"""Each short cut of the CPU kernels' top-p, on the rows that should defeat it."""

import math

import pytest
import torch

import mdm_kernels as mk
from tests.rows import assert_agrees, rng


def lowest_kept(target, ranked, **options):
    """The last token that top-p keeps in rows that are sorted from the top down."""
    uniforms = torch.full(ranked.shape[:1], 1 - 1e-6, dtype=torch.float64)
    return target(mk.sample, ranked, uniforms=uniforms, **options)


def test_a_first_block_far_below_the_top(width):
    """Weights are first made relative to that block, beside which the others overflow float32, or wrap round."""
    logits = torch.randn(9, 5000, generator=rng())
    logits[:, :256] -= torch.tensor([10, 27, 29, 95, 200, 313, 1e5, 3e38, math.inf])[:, None]
    for function in (mk.sample, mk.sample_scored):
        assert_agrees(width, function, logits.expand(2, -1, -1), top_p=0.8, seed=0)


def test_a_row_that_misleads_the_sample(width):
    """The first vector of each block is always sampled, and here it is unlike the rest."""
    logits = torch.randn(6, 40, 256, generator=rng())
    logits[..., :16] += torch.tensor([-30, -3, -1, 1, 2, 3])[:, None, None]
    top_p = torch.tensor([0.1, 0.5, 0.9, 0.99])
    assert_agrees(width, mk.sample_scored, logits.flatten(1).expand(4, -1, -1), top_p=top_p, seed=0)


@pytest.mark.parametrize("boundary", ["keep", "drop"])
def test_a_share_within_float32s_margin_of_an_edge(width, boundary):
    """Each p is 1e-11 from an edge: far less than float32's error, and more than float64's."""
    logits = torch.randn(6000, generator=rng()).sort(descending=True).values
    edges = logits.double().softmax(-1).cumsum(-1)
    tokens = torch.arange(200, 6000, 400)
    top_p = torch.cat([edges[tokens] - 1e-11, edges[tokens] + 1e-11])
    kept = lowest_kept(width, logits.expand(len(top_p), -1), top_p=top_p, top_p_boundary=boundary)
    assert torch.equal(kept + (boundary == "drop"), torch.cat([tokens, tokens + 1]))


@pytest.mark.parametrize("boundary", ["keep", "drop"])
def test_a_token_in_doubt_moves_the_others_edges(width, boundary):
    """Float32 cannot tell that it is kept, and the tokens are so alike that it changes most draws."""
    logits = 0.1 * torch.randn(1500, generator=rng())
    edges = logits.double().softmax(-1).sort(descending=True).values.cumsum(-1)
    top_p = edges[300:1300:25] + 1e-11
    assert_agrees(width, mk.sample, logits.expand(len(top_p), -1), top_p=top_p, top_p_boundary=boundary, seed=0)


def test_a_target_near_an_edge_of_a_thin_nucleus(width):
    """A block's mass is a difference of sums that are 60 times as large. Their terms repeat, so roundings add up."""
    levels = 0.05 * torch.rand(12, 2, 1, 1, 1, generator=rng()) + 1e-4 * torch.rand(12, 2, 1, 4, 1, generator=rng(2))
    logits = levels.expand(-1, -1, 100, -1, 16).flatten(1)
    logits[:, 25::64] = 0.1 + 0.1 * torch.rand(12, 200, generator=rng(1))  # None of these is ever sampled.
    edges = logits.double().softmax(-1)[:, 25::64].cumsum(-1)
    for hair, token in ((-1e-9, 99), (1e-9, 100)):
        uniforms = edges[:, 99] / edges[:, -1] + hair
        assert (width(mk.sample, logits, top_p=edges[:, -1] - 1e-5, uniforms=uniforms) == 25 + 64 * token).all()


def test_the_faint_tail_of_a_steep_row_counts(width):
    """It holds 1e-5 of the mass, in blocks that the short cut does not read."""
    logits = torch.full((4000,), math.log(1e-5 / 4000))
    logits[:3] = torch.tensor([0.5, 0.3, 0.2]).log()
    kept = lowest_kept(width, logits.expand(2, -1), top_p=[0.8 - 1e-5, 0.8 - 1e-6])
    assert kept.tolist() == [1, 2]
