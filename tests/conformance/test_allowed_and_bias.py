"""`allowed` gives the tokens of -inf logits, and `bias` those of a float64 sum, on every backend."""

import math

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels._core import runner
from tests.rows import DTYPES, METHODS, assert_scores_close, mixed_logits, mixed_weights, packed, problem, rng
from tests.targets import REFERENCE

forms = pytest.mark.parametrize("form", [torch.clone, packed], ids=["bools", "bits"])
ROW_SHAPES = [(), (1,), (3,), (2, 1), (1, 3), (2, 3)]


def some_of(*shape, seed=0):
    """About half of the tokens, with a long gap and never none."""
    allowed = torch.rand(shape, generator=rng(seed)) < 0.5
    allowed[..., shape[-1] // 4 : shape[-1] // 2] = False
    allowed[..., shape[-1] // 2] = True
    return allowed


def finite_logits(rows, vocabulary, dtype=torch.float32):
    return mixed_logits(rows, vocabulary, dtype).clamp(min=-2000)


def assert_same(actual, expected):
    if isinstance(expected, mk.Draw):
        assert_scores_close(actual, expected)
    else:
        assert torch.equal(actual, expected)


def assert_bans(target, function, values, allowed, mask, **options):
    """`mask` is a form of `allowed`. The target finds at each banned token a value that would win."""
    nothing = 0 if function is mk.sample_probs else -math.inf
    expected = REFERENCE(function, values.masked_fill(~allowed, nothing), seed=1, **options)
    assert_same(target(function, values.masked_fill(~allowed, 5000), allowed=mask, seed=1, **options), expected)


@forms
@pytest.mark.parametrize("vocabulary", [1, 31, 32, 33, 65, 255, 321, 1087, 4100])
def test_allowed_at_every_ragged_end(target, form, vocabulary):
    allowed = some_of(target.size(21, 2), vocabulary)
    allowed[0] = torch.arange(vocabulary) == vocabulary - 1
    for method in METHODS:
        assert_bans(target, mk.sample, finite_logits(*allowed.shape), allowed, form(allowed), method=method)


@forms
@pytest.mark.parametrize("dtype", DTYPES)
def test_allowed_in_every_format_and_with_weights(target, form, dtype):
    allowed = some_of(target.size(14, 2), target.size(20_011, 1300))
    assert_bans(target, mk.sample_scored, finite_logits(*allowed.shape, dtype), allowed, form(allowed))
    assert_bans(target, mk.sample_probs, mixed_weights(*allowed.shape, dtype) + 0.01, allowed, form(allowed))


@forms
@pytest.mark.parametrize("rows", ROW_SHAPES, ids=str)
def test_allowed_broadcasts(target, form, rows):
    allowed = some_of(*rows, 300)
    assert_bans(target, mk.sample, finite_logits(6, 300).view(2, 3, 300), allowed, form(allowed))


@forms
def test_allowed_broadcasts_in_the_middle_of_many_dimensions(target, form):
    allowed = some_of(2, 1, 2, 70)
    assert_bans(target, mk.sample, finite_logits(8, 70).view(2, 2, 2, 70), allowed, form(allowed))


def test_one_flag_serves_a_whole_row(target):
    logits = finite_logits(2, 300)
    tokens = target(mk.sample, logits, allowed=torch.tensor([[False], [True]]), seed=1, check=False)
    assert tokens.tolist() == [-1, REFERENCE(mk.sample, logits, seed=1)[1]]


@forms
@pytest.mark.parametrize("start", [1, 3, 6])
def test_allowed_at_any_alignment_and_stride(target, form, start):
    """Everything around the mask allows, and the logits are unaligned in another way."""
    allowed = some_of(3, 777)
    mask = form(allowed)
    width = mask.shape[1]
    buffer = torch.full((3, 2 * width + 7), -1).to(mask.dtype)
    view = buffer[:, start : start + width] if start < 6 else buffer[:, start : start + 2 * width : 2]
    view.copy_(mask)
    logits = torch.empty(3, 783, dtype=torch.bfloat16)[:, 5:782].copy_(finite_logits(3, 777))
    expected = REFERENCE(mk.sample_scored, logits.masked_fill(~allowed, -math.inf), seed=1)
    assert_same(target(mk.sample_scored, logits.masked_fill_(~allowed, 5000), allowed=view, seed=1), expected)


@forms
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "scores": "raw"},
        {"exclude": [0, 1, 2, 17], "method": "gumbel"},
        {"top_k": 4, "exclude": [5]},
        {"top_p": 0.83, "temperature": 1.4},
        {"min_p": 0.1, "scores": "raw"},
    ],
    ids=str,
)
@pytest.mark.parametrize("vocabulary", [40, 2100])
def test_filters_see_only_what_is_allowed(target, form, options, vocabulary):
    allowed = some_of(target.size(21, 2), vocabulary)
    assert_bans(target, mk.sample_scored, finite_logits(*allowed.shape), allowed, form(allowed), **options)


@forms
@pytest.mark.parametrize("options", [{}, {"method": "gumbel"}, {"top_p": 0.9, "exclude": [0]}], ids=str)
@pytest.mark.parametrize("vocabulary", [12, 1100])
def test_nothing_at_a_banned_token_makes_a_row_invalid(target, form, options, vocabulary):
    allowed = some_of(3, vocabulary)
    allowed[:, 0] = False
    junk = torch.tensor([[math.nan], [math.inf], [-1.0]])
    for function, nothing in [(mk.sample, -math.inf), (mk.sample_probs, 0)]:
        values = mixed_weights(3, vocabulary) + 0.01
        expected = REFERENCE(function, values.masked_fill(~allowed, nothing), seed=1, **options)
        spoiled = values.where(allowed, junk)
        assert_same(target(function, spoiled, allowed=form(allowed), seed=1, check=True, **options), expected)


@forms
@pytest.mark.parametrize("vocabulary", [12, 1100])
def test_a_row_with_nothing_allowed_is_invalid(target, form, vocabulary):
    logits = torch.zeros(5, vocabulary)
    logits[2, 7] = -math.inf
    logits[3, 7] = math.nan
    allowed = (torch.arange(vocabulary) == torch.tensor([-1, 3, 7, 7, 7])[:, None]).contiguous()
    options = {"allowed": form(allowed), "exclude": [3]}
    assert target(mk.sample, logits, check=False, **options).tolist() == [-1, -1, -1, -1, 7]
    with pytest.raises(ValueError, match=r"row 0 of the logits .* no token is allowed"):
        target(mk.sample, logits, check=True, **options)


@pytest.fixture
def small_chunks(monkeypatch):
    """Two rows of 400 at a time."""
    monkeypatch.setattr(runner, "CHUNK_ELEMENTS", dict.fromkeys(runner.CHUNK_ELEMENTS, 900))


@pytest.mark.parametrize("rows", ROW_SHAPES, ids=str)
def test_bias_broadcasts(target, rows):
    logits = finite_logits(6, 300, torch.bfloat16).view(2, 3, 300)
    bias = 3 * torch.randn(*rows, 300, generator=rng())
    expected = REFERENCE(mk.sample, logits.double() + bias.double(), seed=1)
    assert_same(target(mk.sample, logits, bias=bias, seed=1), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_bias_is_added_in_float64(target, dtype):
    """In float32 the sums would tie."""
    bias = torch.zeros(300, dtype=dtype)
    bias[200] = 2.0**-14
    assert target(mk.sample, torch.full((300,), 4096.0), bias=bias, temperature=0) == 200


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("method", METHODS)
def test_bias_in_several_chunks_with_every_other_option(target, method):
    logits = finite_logits(6, 400).view(2, 3, 400)
    bias = torch.randn(2, 3, 400, generator=rng()).half().index_fill(2, torch.tensor([9, 399]), -math.inf)
    options = {
        "where": torch.tensor([[True, False, True], [True, True, True]]),
        "allowed": packed(some_of(3, 400)),
        "temperature": [0.5, 1.5],
        "top_k": [[0, 1, 9], [30, 0, 2]],
        "exclude": [4],
        "method": method,
        "seed": torch.tensor([1, 2]),
    }
    expected = REFERENCE(mk.sample_scored, logits.double() + bias.double(), **options)
    assert_same(target(mk.sample_scored, logits, bias=bias, **options), expected)


def test_a_bias_of_nan_makes_its_row_invalid(target):
    bias = torch.zeros(2, 20)
    bias[1, 3] = math.nan
    assert (target(mk.sample, torch.zeros(2, 20), bias=bias, check=False) < 0).tolist() == [0, 1]
    with pytest.raises(ValueError, match="after the bias, row 1 of the logits holds NaN at token 3"):
        target(mk.sample, torch.zeros(2, 20), bias=bias, check=True)


def unmask_in_reverse(x, logits, **options):
    """Its options are for the rows of its logits, so every position has one."""
    positions = torch.arange(x.shape[1], device=x.device).flip(0).expand(x.shape)
    return mk.unmask(x, positions, logits, **options)


STEPS = {
    "first hitting": (mk.first_hitting_step, {"count": 2}),
    "unmask": (unmask_in_reverse, {}),
    "ancestral": (mk.ancestral_step, {"t": 1.0, "s": 0.3}),
    "capped ancestral": (mk.ancestral_step, {"t": 1.0, "s": 0.1, "method": "gumbel", "gumbel_cap": 3}),
    "confidence": (mk.confidence_step, {"count": 2}),
    "threshold": (mk.confidence_step, {"threshold": 0.4, "scores": "processed", "temperature": 0.5}),
}


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("option", ["allowed", "bias"])
def test_every_step_takes_them(target, name, option):
    step, options = STEPS[name]
    options = {"mask_id": 399, "seed": 2, **options}
    x, logits = problem(target.size(4, 2), target.size(12, 4), 400)
    allowed = some_of(*logits.shape)
    bias = 4 * torch.randn(logits.shape, generator=rng())
    if option == "allowed":
        expected = REFERENCE(step, x, logits.masked_fill(~allowed, -math.inf), **options)
    else:
        expected = REFERENCE(step, x, logits.double() + bias.double(), **options)
    assert_same(target(step, x, logits, **{option: allowed if option == "allowed" else bias}, **options), expected)
    assert not torch.equal(REFERENCE(step, x, logits, **options), expected)
