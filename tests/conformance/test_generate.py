"""Whole runs, with the options that put arithmetic between the logits and the kernels."""

import pytest
import torch

import mdm_kernels as mk
from tests.rows import packed, rng
from tests.targets import REFERENCE

MASK = 299
X = torch.tensor([[7, MASK, MASK, MASK, 8], [MASK, 9, 9, MASK, 9]])
TABLE = 3 * torch.randn(23, MASK + 1, generator=rng())


def denoiser(x, t):
    """Depends on every token, and is the same on every device."""
    return TABLE.to(x.device)[(x.sum(1, keepdim=True) + torch.arange(x.shape[1], device=x.device)) % len(TABLE)]


def run(target, x=X, **options):
    return target(mk.generate, denoiser, x, mask_id=MASK, seed=3, **options)


def assert_runs_agree(kernel, **options):
    actual, expected = run(kernel, **options), run(REFERENCE, **options)
    assert torch.equal(actual.tokens, expected.tokens)
    assert torch.equal(actual.order, expected.order)
    assert actual.nfe == expected.nfe
    torch.testing.assert_close(actual.logprobs, expected.logprobs, rtol=0, atol=1e-5)
    return expected


SAMPLERS = {
    "first hitting": mk.FirstHitting(),
    "ancestral": mk.Ancestral(2),
    "confidence": mk.Confidence(2),
    "threshold": mk.Confidence(threshold=0.3),
}
each_sampler = pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)


@each_sampler
def test_guidance(kernel, sampler):
    guided = assert_runs_agree(kernel, sampler=sampler, guidance=1.5, temperature=0.8)
    assert not torch.equal(guided.tokens, run(REFERENCE, sampler=sampler, temperature=0.8).tokens)


@pytest.mark.parametrize("solver", ["extrapolation", "predictor_corrector"])
@pytest.mark.parametrize("guidance", [0.0, 0.5])
def test_second_order_solvers(kernel, solver, guidance):
    options = {"x": torch.tensor([[7, *[MASK] * 6]]), "guidance": guidance}
    second_order = assert_runs_agree(kernel, sampler=mk.FirstHitting(2, solver=solver), **options)
    assert not torch.equal(second_order.logprobs, run(REFERENCE, sampler=mk.FirstHitting(2), **options).logprobs)


@each_sampler
def test_options_follow_their_sequence(kernel, sampler):
    allowed = torch.rand(2, 5, MASK + 1, generator=rng(1)) < 0.2
    options = {"allowed": packed(allowed), "top_k": [0, 3], "temperature": [0.7, 1.2], "offset": torch.tensor(5)}
    tokens = assert_runs_agree(kernel, sampler=sampler, shift_logits=True, **options).tokens
    assert allowed.gather(2, tokens[..., None])[X == MASK].all()
    assert_runs_agree(kernel, sampler=sampler, bias=torch.randn(2, 1, MASK + 1, generator=rng(2)), block_length=2)
