"""Temperatures and filters that differ among rows, on every backend."""

import math

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels._core.kernels import Scores
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.params import SamplingParams
from tests.conformance.kernel_calls import all_rows, assert_draw_agrees, draw, spread_out
from tests.rows import LARGEST_U, METHODS, assert_agrees, assert_scores_close, f64, mixed_logits, mixed_weights, problem

#: Each filter alone, none, all three, and a greedy row.
EACH_ROW = {
    "temperature": [None, 0.6, 1.0, 2.0, 1.3, 0, 1],
    "top_k": [3, 0, None, 2**40, 12, 2, 1],
    "top_p": [1, 0.81, None, 1.0, 0.9, 0.5, None],
    "min_p": [None, 0, 0.07, 0.0, 0.01, 1, 0],
}


def as_tensors(options):
    off = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
    filled = {name: [off[name] if value is None else value for value in values] for name, values in options.items()}
    return {name: torch.tensor(values) if name == "top_k" else f64(*values) for name, values in filled.items()}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("form", [dict, as_tensors])
@pytest.mark.parametrize("vocabulary", [27, 2100])
def test_each_row_is_drawn_as_with_its_own_numbers(target, method, form, vocabulary):
    logits = mixed_logits(7, vocabulary, seed=vocabulary)
    together = target(mk.sample_scored, logits, method=method, seed=1, **form(EACH_ROW))
    for row in range(7):
        own = {name: values[row] for name, values in EACH_ROW.items()}
        alone = mk.sample_scored(logits, method=method, seed=1, backend="reference", **own)
        assert_scores_close(*(mk.Draw(*(part[row] for part in draw)) for draw in (together, alone)))


@pytest.mark.parametrize("name", ["top_k", "top_p", "min_p"])
@pytest.mark.parametrize("vocabulary", [27, 2100])
def test_one_filter_for_each_sequence(kernel, name, vocabulary):
    values = {"top_k": torch.tensor([0, 4], dtype=torch.int32), "top_p": torch.tensor([0.7, 1]), "min_p": [0.1, 0]}
    shape = (2, kernel.size(14, 2), vocabulary)
    logits = mixed_logits(shape[0] * shape[1], vocabulary, torch.bfloat16).view(shape)
    assert_agrees(kernel, mk.sample, logits, seed=2, **{name: values[name]})
    assert_agrees(kernel, mk.sample_probs, logits.softmax(-1), seed=2, **{name: values[name]})


@pytest.mark.parametrize("order", [{"filter_order": "top_p_first"}, {"top_p_boundary": "drop"}], ids=str)
@pytest.mark.parametrize("vocabulary", [27, 2100])
def test_filters_for_each_row_in_their_other_forms(kernel, order, vocabulary):
    assert_agrees(kernel, mk.sample_scored, mixed_logits(7, vocabulary), seed=3, **EACH_ROW, **order)
    assert_agrees(kernel, mk.sample_probs, mixed_weights(7, vocabulary), seed=3, **EACH_ROW, **order)


def test_hugging_faces_spellings_of_off(target):
    logits = mixed_logits(3, 300, seed=1)
    expected = mk.sample(logits, seed=4, backend="reference")
    assert torch.equal(target(mk.sample, logits, top_k=0, temperature=None, seed=4), expected)
    assert torch.equal(target(mk.sample, logits, top_k=torch.tensor([0, 300, 2**32 + 1]), seed=4), expected)


OUT_OF_RANGE = {
    "temperature": f64(1, -1e-300, math.nan, math.inf, 0),
    "top_k": torch.tensor([2, -1, -(2**32), -(2**63), 0]),
    "top_p": f64(0.5, 0, math.nan, 1 + 2**-52, 1),
    "min_p": f64(1, -1e-300, math.nan, 1 + 2**-52, 0),
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
@pytest.mark.parametrize("vocabulary", [8, 700])
def test_a_value_out_of_range_makes_its_row_invalid_or_is_named(target, name, vocabulary):
    logits = mixed_logits(5, vocabulary)
    law = SamplingParams(**{name: PerRow(OUT_OF_RANGE[name], 1)})
    drawn = assert_draw_agrees(target, all_rows(logits), law, scores=Scores.RAW)
    assert (drawn.tokens < 0).tolist() == [0, 1, 1, 1, 0]
    with pytest.raises(ValueError, match=f"{name} must be"):
        target(mk.sample, logits[:2], check=True, **{name: OUT_OF_RANGE[name][:2]})


def test_a_row_that_is_not_drawn_may_have_any_value(target):
    options = {"where": torch.tensor([True, False, False, False, True]), "check": True, **OUT_OF_RANGE}
    assert (target(mk.sample, mixed_logits(5, 300), **options) < 0).tolist() == [0, 1, 1, 1, 0]


@pytest.mark.parametrize("vocabulary", [2, 1500])
@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_a_token_right_on_min_p_stays(target, vocabulary, temperature):
    """[0, log p] with min_p = p, however the backend's log rounds. One that is 1e-9 lower goes."""
    p = torch.linspace(0.01, 0.99, target.size(200, 5), dtype=torch.float64)
    options = {"temperature": temperature, "uniforms": torch.full_like(p, 0.999)}
    logits = spread_out(torch.stack([0 * p, temperature * p.log()], 1), vocabulary)
    assert (target(mk.sample, logits, min_p=p, **options) == vocabulary - 1).all()
    weights = logits.exp()
    weights[:, -1] = p**temperature
    assert (target(mk.sample_probs, weights, min_p=p, **options) == vocabulary - 1).all()
    assert (target(mk.sample, logits, min_p=p * (1 + 1e-9), **options) == 0).all()
    alone = {"min_p": p[1].item(), "temperature": temperature, "uniforms": f64(LARGEST_U)[0]}
    assert target(mk.sample, logits[1], **alone) == vocabulary - 1


def test_the_steps_take_filters_for_each_position(kernel):
    x, logits = problem(2, kernel.size(30, 3), 400)
    top_k = torch.arange(x.numel()).view(x.shape) % 3
    options = {"mask_id": 399, "top_k": top_k, "top_p": [0.9, 0.6], "seed": 5, "offset": torch.tensor(2)}
    assert_agrees(kernel, mk.first_hitting_step, x, logits, count=2, **options)
    assert_agrees(kernel, mk.ancestral_step, x, logits, 1.0, 0.3, **options)
    assert_agrees(kernel, mk.confidence_step, x, logits, count=2, scores="processed", **options)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("vocabulary", [3, 700])
def test_top_k_of_one_is_greedy_where_the_top_is_tied(target, method, vocabulary):
    logits = spread_out(torch.tensor([21.375, 1, 21.375]).bfloat16(), vocabulary).expand(16, -1)
    options = {"method": method, "seed": 0}
    for temperature in (1.0, [0.5] * 16):
        drawn = target(mk.sample_scored, logits, top_k=1, temperature=temperature, **options)
        assert not drawn.token.any()
        assert not drawn.logprob.any()
    tokens = target(mk.sample, logits, top_k=[1, 2] * 8, **options)
    assert set(tokens[0::2].tolist()) == {0}
    assert set(tokens[1::2].tolist()) == {0, vocabulary - 1}
    assert not target(mk.sample_probs, logits.exp(), top_k=1, **options).any()
    law = SamplingParams(PerRow(f64(1, -1), 1), top_k=1, gumbel=method == "gumbel")
    assert draw(target, all_rows(logits[:2]), law).tokens.tolist() == [0, -1]
