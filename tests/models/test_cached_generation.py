"""Whole runs of an MDM, with and without its caches."""

import pytest
import torch

import mdm_kernels as mk
from tests.models.samples import tiny_mdm

MASK = 40
SAMPLERS = [
    mk.FirstHitting(),
    mk.FirstHitting(6),
    mk.FirstHitting(9, solver="extrapolation"),
    mk.FirstHitting(9, solver="predictor_corrector"),
    mk.Ancestral(12),
    mk.Ancestral(24, remask="cap", eta=0.3),
    mk.Confidence(),
    mk.Confidence(6, rank="entropy"),
    mk.Confidence(threshold=0.2),
    mk.Confidence(factor=1.5),
    mk.Confidence(entropy_bound=3.0),
]
ALONE = [[3, 1, 4, 1, 5, 9] + [MASK] * 11]
RAGGED = [
    *ALONE,
    [MASK] * 9,
    [2, 7, 1, 8, 2, 8, 1, 8, 2] + [MASK] * 4,
    [6, MASK, MASK, 2, 8, 3, 1, 8, 5, MASK, 3, MASK],
]
LEFT_PADDED = [[-1] * (17 - len(row)) + row for row in RAGGED]
CASES = {
    "alone": (ALONE, {}),
    "ragged": (RAGGED, {}),
    "padded on the left": (LEFT_PADDED, {}),
    "guidance": (RAGGED, {"guidance": 1.5}),
    "stop": (RAGGED, {"stop": list(range(6))}),
    "guidance and stop": (LEFT_PADDED, {"guidance": 0.5, "stop": list(range(6))}),
    "other blocks": (RAGGED, {"block_length": 3, "block_align": "masks"}),
    "no blocks": (RAGGED, {"block_length": None}),
}


def model_of(**changes):
    return tiny_mdm(**{"time_conditioning": False, "model_length": 64} | changes).double()


def counted(model, x, **options):
    """A run, and how many tokens went through the network in it."""
    sizes = []
    with model.backbone.vocab_embed.register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].numel())):
        result = model.generate(x, **{"seed": 0} | options)
    return result, sum(sizes)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
def test_the_exact_cache_changes_no_token(sampler, case):
    model, (x, options) = model_of(block_size=4), CASES[case]
    cached, less = counted(model, x, sampler=sampler, **options)
    plain, more = counted(model, x, sampler=sampler, cache=False, **options)
    assert torch.equal(cached.tokens, plain.tokens)
    assert torch.equal(cached.order, plain.order)
    torch.testing.assert_close(cached.logprobs, plain.logprobs, atol=1e-10, rtol=0)
    assert cached.nfe == plain.nfe
    assert less < more


def test_a_block_model_decodes_in_its_own_absolute_blocks():
    order = model_of(block_size=4).generate(ALONE, seed=0).order[0]
    blocks = [sorted(block.tolist()) for block in order.split(4)]
    assert blocks == [[-1] * 4, [-1, -1, 0, 1], [2, 3, 4, 5], [6, 7, 8, 9], [10]]


def test_a_time_conditioned_block_model_runs_uncached():
    model = model_of(block_size=4, time_conditioning=True)
    default, work = counted(model, RAGGED)
    plain, plain_work = counted(model, RAGGED, cache=False)
    assert torch.equal(default.tokens, plain.tokens)
    assert work == plain_work


@pytest.mark.parametrize("kind", ["prefix", "dual"])
def test_an_approximate_cache_is_used_by_name_only(kind):
    model = model_of()
    plain, work = counted(model, ALONE, block_length=4)
    named, less = counted(model, ALONE, block_length=4, cache=kind)
    assert work == 17 * plain.nfe > less
    assert not torch.allclose(named.logprobs, plain.logprobs)


@pytest.mark.parametrize("kind", ["prefix", "dual"])
def test_an_approximate_cache_that_refreshes_at_each_call_changes_no_token(kind):
    model = model_of()
    named = model.generate(RAGGED, block_length=1, cache=kind, seed=0)
    assert torch.equal(named.tokens, model.generate(RAGGED, block_length=1, seed=0).tokens)


@pytest.mark.parametrize(
    ("changes", "options"), [({"block_size": 4}, {}), ({}, {"cache": "prefix"}), ({}, {"cache": "dual"})]
)
def test_a_cached_sequence_is_the_same_alone_as_in_a_batch(changes, options):
    model, seeds = model_of(**changes), torch.arange(4)
    batch = model.generate(RAGGED, block_length=4, seed=seeds, **options).tokens
    for row, x in enumerate(RAGGED):
        alone = model.generate([x], block_length=4, seed=seeds[row, None], **options).tokens
        assert torch.equal(alone[0], batch[row, : len(x)])
