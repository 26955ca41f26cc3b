"""`sample_tokens` against the filtered distribution in float64."""

import math

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels.compat.dream import sample_tokens
from tests.compat.oracles import dream_probabilities, noise


@pytest.mark.parametrize("temperature", [0.0, 0.6])
@pytest.mark.parametrize(("top_p", "top_k"), [(None, None), (0.8, None), (None, 3), (0.7, 4), (1.5, 99), (0.0, None)])
def test_each_confidence_is_taken_after_the_filters(temperature, top_p, top_k):
    """Catches top-k before top-p, raw scores, and a point mass in place of the filtered distribution at T = 0."""
    logits = noise(60, 20)
    p = dream_probabilities(logits, temperature, top_p, top_k)
    torch.manual_seed(0)
    confidence, x0 = sample_tokens(logits, temperature, top_p, top_k)
    assert temperature or torch.equal(x0, logits.argmax(1))
    margin = sample_tokens(logits, temperature, top_p, top_k, margin_confidence=True)[0]
    neg_entropy = sample_tokens(logits, temperature, top_p, top_k, True, True)[0]
    expected = torch.stack([p[torch.arange(60), x0], -p.topk(2).values.diff()[:, 0], p.xlogy(p).sum(1)])
    torch.testing.assert_close(torch.stack([confidence, margin, neg_entropy]), expected.float(), rtol=0, atol=1e-5)


def test_the_law_at_a_temperature():
    logits = torch.tensor([1.0, 0.8, 0.5, 0.1, 0.0, -0.5])
    torch.manual_seed(0)
    x0 = sample_tokens(logits.expand(5000, -1), 0.6, 0.7, 3)[1]
    mk.testing.assert_law(x0, dream_probabilities(logits, 0.6, 0.7, 3))
    with pytest.raises(AssertionError):  # The planted fault: no temperature.
        mk.testing.assert_law(x0, dream_probabilities(logits, 1.0, 0.7, 3))


def test_confidence_has_the_logits_dtype_and_so_its_ties():
    """Dream's loop assigns it into a tensor of that dtype."""
    confidence, _ = sample_tokens(torch.tensor([[6.25, 0.0], [9.0, 0.0]], dtype=torch.bfloat16))
    assert confidence.dtype == torch.bfloat16 and confidence.tolist() == [1, 1]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_no_rows_excluded_ids_and_invalid_rows(temperature):
    assert [part.shape for part in sample_tokens(torch.zeros(0, 5), temperature, 0.9)] == [(0,), (0,)]
    assert sample_tokens(torch.tensor([[0.0, 50.0]]), temperature, 0.9, exclude=[1])[1].tolist() == [0]
    with pytest.raises(ValueError, match="holds NaN"):  # Upstream falls back to the argmax, silently.
        sample_tokens(torch.tensor([[0.0, math.nan]]), temperature)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("top_p", [0, -1])
def test_an_empty_nucleus_keeps_one_token_where_top_k_keeps_its_ties(temperature, top_p):
    logits = torch.tensor([0.0, 2.0, 2.0]).expand(64, 3)
    torch.manual_seed(0)
    for flags, certain in [((False, False), 1), ((True, False), 1), ((False, True), 0)]:
        confidence, x0 = sample_tokens(logits, temperature, top_p, 2, *flags)
        assert (confidence == certain).all() and (x0 == 1).all()
    confidence, x0 = sample_tokens(logits, temperature, top_k=1)
    assert (confidence == 0.5).all() and x0.unique().tolist() == ([1, 2] if temperature else [1])


@pytest.mark.parametrize("top_p", [None, 0, 0.9])
def test_only_a_positive_temperature_moves_torchs_generator(top_p):
    before = torch.get_rng_state()
    sample_tokens(noise(3, 5), 0.0, top_p)
    assert torch.equal(torch.get_rng_state(), before)
    sample_tokens(noise(3, 5), 0.5, top_p)
    assert not torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ((-1.0, 0.8), (0.0, 0.8)),
        ((0.5, math.inf, math.inf), (0.5,)),
        ((torch.tensor(0.5), torch.tensor(0.75), torch.tensor(3)), (0.5, 0.75, 3)),
    ],
)
def test_numbers_that_upstream_takes(given, meant):
    results = []
    for arguments in (given, meant):
        torch.manual_seed(0)
        results.append(sample_tokens(noise(30, 9), *arguments))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_exclude_holds_for_both_reads_of_a_greedy_filtered_row():
    confidence, x0 = sample_tokens(torch.tensor([[0.0, 0.0, 50.0]]), 0.0, 0.9, exclude=iter([2]))
    assert confidence.tolist() == [0.5] and x0.tolist() == [0]


@pytest.mark.parametrize("arguments", [{"top_k": -1}, {"top_p": math.nan}, {"temperature": math.nan}])
def test_bad_numbers_are_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        sample_tokens(noise(2, 5), **arguments)
