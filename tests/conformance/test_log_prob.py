"""`log_prob` and the `gradient` kernel under it, on every backend, against PyTorch's own float64 autograd."""

import math

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels._core.kernels import Backward, Rows
from mdm_kernels._core.params import SamplingParams
from tests import targets
from tests.conformance.kernel_calls import spread_out
from tests.rows import DTYPES, f64, mixed_logits, packed, rng


def with_gradient(logits, tokens, upstream, **options):
    logits = logits.detach().requires_grad_()
    result = mk.log_prob(logits, tokens, **options)
    return result.detach(), torch.autograd.grad(result, logits, upstream.to(result))[0]


def by_autograd(logits, tokens, upstream, kept, temperature=1.0):
    """A token that is not `kept` has no gradient."""
    logits = logits.detach().double().requires_grad_()
    logprobs = (logits / temperature).masked_fill(~kept, -math.inf).log_softmax(-1)
    result = logprobs.gather(-1, tokens[..., None])[..., 0]
    return result.detach(), torch.autograd.grad(result, logits, upstream.double() * result.isfinite())[0]


def assert_matches(target, logits, tokens, kept, bias=None, **options):
    upstream = torch.randn(tokens.shape, generator=rng(3))
    temperature = torch.as_tensor(options.get("temperature", 1.0), dtype=torch.float64)[..., None]
    biased = logits if bias is None else logits.double() + bias.double()
    expected, expected_gradient = by_autograd(biased, tokens, upstream, kept, temperature)
    result, gradient = target(with_gradient, logits, tokens, upstream, bias=bias, **options)
    in_float64 = logits.dtype == torch.float64
    assert (result.dtype, gradient.dtype) == (torch.float64 if in_float64 else torch.float32, logits.dtype)
    torch.testing.assert_close(
        result.double(), expected, rtol=1e-12 if in_float64 else 1e-7, atol=1e-11 if in_float64 else 1e-5
    )
    format = torch.finfo(logits.dtype)
    least = max(format.tiny * format.eps, 1e-14)  # Autograd itself cancels at a token that is nearly certain.
    relative = 1e-10 if in_float64 else 5e-5 + format.eps / 2
    torch.testing.assert_close(gradient.double(), expected_gradient, rtol=relative, atol=least)
    assert not gradient[~kept].any()
    return result


def tokens_for(logits):
    """The likeliest, the second likeliest, and any at all, by turns."""
    anywhere = torch.randint(logits.shape[-1], logits.shape[:-1], generator=rng(2))
    choices = torch.cat([logits.topk(2).indices, anywhere[:, None]], 1)
    return choices[torch.arange(len(logits)), torch.arange(len(logits)) % 3]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocabulary", [19, 2311])
def test_values_and_gradients(target, dtype, vocabulary):
    logits = mixed_logits(target.size(21, 7), vocabulary, dtype)
    assert_matches(target, logits, tokens_for(logits), logits > -math.inf, temperature=0.8)


@pytest.mark.parametrize("vocabulary", [40, 1100])
def test_filters_for_each_row(target, vocabulary):
    logits = 2 * torch.randn(6, vocabulary, generator=rng())
    temperature, top_k = f64(1, 0.5, 2, 1, 0.7, 1), torch.tensor([5, 0, 0, 0, 9, 0])
    top_p, min_p = f64(1, 0.9, 1, 1, 0.8, 0.3), f64(0, 0, 0.2, 0, 0, 0)
    ranked, order = (logits.double() / temperature[:, None]).sort(descending=True)
    stays = torch.arange(vocabulary) < top_k.masked_fill(top_k == 0, vocabulary)[:, None]
    p = ranked.masked_fill(~stays, -math.inf).softmax(-1)
    stays &= (p.cumsum(-1) - p < top_p[:, None]) & (p >= min_p[:, None] * p[:, :1])
    kept = torch.zeros_like(stays).scatter(1, order, stays)
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    assert assert_matches(target, logits, tokens_for(logits), kept, **options).isinf().any()


@pytest.mark.parametrize("vocabulary", [3, 700])
def test_a_token_a_hair_below_the_cutoff_has_no_gradient(target, vocabulary):
    """Rounded to the nearest float32, the cutoff would be that token's own logit."""
    logits = spread_out(torch.tensor([[0.0, -0.5, -1.0]]), vocabulary)
    assert_matches(target, logits, torch.tensor([0]), logits > -1, min_p=math.exp(-1 + 1e-9))


@pytest.mark.parametrize("form", [torch.clone, packed])
@pytest.mark.parametrize("vocabulary", [45, 1301])
def test_bans_in_strided_rows(target, form, vocabulary):
    allowed = torch.rand(4, vocabulary, generator=rng()) < 0.6
    logits = torch.randn(vocabulary, 4, generator=rng(1)).T
    kept = allowed.index_fill(1, torch.tensor([2, 30]), False)
    tokens = tokens_for(logits.masked_fill(~kept, -math.inf))
    assert_matches(target, logits, tokens, kept, allowed=form(allowed), exclude=[2, 30])


def test_a_bias_with_a_filter(target):
    logits, bias = torch.randn(2, 3, 300, generator=rng()).bfloat16(), torch.randn(3, 300, generator=rng(1))
    biased = logits.double() + bias.double()
    kept = biased >= biased.topk(7).values[..., -1:]
    assert_matches(target, logits, biased.topk(3).indices[..., 2], kept, bias, top_k=7)


@pytest.mark.parametrize("vocabulary", [5, 600])
def test_rows_that_are_left_out_greedy_or_invalid(target, vocabulary):
    logits = spread_out(torch.tensor([0.0, 1.0]).repeat(6, 1), vocabulary)
    logits[[0, 3]] = math.nan
    tokens = torch.tensor([-100, vocabulary - 1, 0, 0, vocabulary, -1])
    options = {"where": torch.arange(6) > 0, "temperature": f64(1, 0, 0, 1, 1, 1), "check": False}
    result, gradient = target(with_gradient, logits, tokens, torch.ones(6), **options)
    expected = torch.tensor([0, 0, -math.inf, math.nan, math.nan, math.nan])
    torch.testing.assert_close(result, expected, equal_nan=True)
    assert not gradient[:3].any()
    assert gradient[3:].isnan().any(1).all()


@pytest.mark.parametrize("vocabulary", [2, 600])
@pytest.mark.parametrize("shift", [0, -1e6, 3e7])
def test_a_nearly_certain_token_keeps_its_gradient(target, vocabulary, shift):
    logits = spread_out(torch.tensor([[40.0, 0.0]]) + shift, vocabulary)
    _, gradient = target(with_gradient, logits, torch.tensor([0]), torch.ones(1))
    torch.testing.assert_close(gradient[0, [0, -1]], math.exp(-40) * torch.tensor([1, -1]), rtol=5e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_weights_round_as_pytorch_does(target, dtype):
    """Every token is at the top, so each weight is its row's height: ties, subnormals, overflow and NaN."""
    format = torch.finfo(dtype)
    least = format.tiny * format.eps if dtype == torch.float16 else 1e-30
    ties = [1 + format.eps / 2, 1 + 3 * format.eps / 2, 2 - format.eps / 2, least / 2, 1.5 * least]
    heights = f64(*ties, -0.3, 700.3 * least, format.max, format.max * (1 + format.eps / 3), 1e39, math.nan)
    table = torch.zeros(7, len(heights), dtype=torch.float64)
    rows = Rows(torch.zeros(len(heights), 300, dtype=dtype), len(heights))
    weights = target.run("gradient", rows, SamplingParams(), Backward(table, table[0], table[0].long(), -heights))[
        :, 1:
    ]
    torch.testing.assert_close(weights, heights.to(dtype)[:, None].expand(-1, 299), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("options", [{}, {"bias": torch.zeros(300), "top_p": 0.9}], ids=["plain", "fused"])
def test_few_ops_surround_the_kernels(options):
    """Apart from views and allocations, the forward pass fills the cutoffs, and each pass converts one vector."""
    if targets.problem_with(targets.TARGETS["cpu"]):
        pytest.skip("the reference is made of PyTorch ops")
    logits, tokens = torch.randn(2, 3, 300).requires_grad_(), torch.zeros(2, 3, dtype=torch.int64)
    upstream = torch.ones(2, 3)
    with torch.profiler.profile() as profile:
        torch.autograd.grad(mk.log_prob(logits, tokens, check=False, **options), logits, upstream)
    is_op = lambda event: event is not None and event.name.startswith("aten::")  # noqa: E731
    ops = [event.name[6:] for event in profile.events() if is_op(event) and not is_op(event.cpu_parent)]
    free = {"view", "expand", "unbind", "detach", "empty", "new_empty", "promote_types"}
    assert [op for op in ops if op not in free] == ["full_like", "to", "to"]
