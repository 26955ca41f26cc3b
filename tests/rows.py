"""Rows for tests, and a comparison with the reference."""

import math

import torch

import mdm_kernels as mk
from tests.targets import REFERENCE

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
METHODS = ["inverse_cdf", "gumbel"]
LARGEST_U = 1 - 2.0**-53


def rng(seed=0):
    return torch.Generator().manual_seed(seed)


def f64(*values):
    return torch.tensor(values, dtype=torch.float64)


def mixed_logits(rows, vocabulary, dtype=torch.float32, seed=0):
    """Rows that take turns at being Zipf-like, nearly flat, peaked, tied, half banned, rising and far from zero."""
    generator = rng(seed)
    x = torch.randn(rows, vocabulary, dtype=torch.float64, generator=generator)
    for n, row in enumerate(x):
        kind = (n + seed) % 7
        if kind == 0:
            row.copy_(-1.1 * (torch.randperm(vocabulary, generator=generator) + 1.0).log())
        elif kind == 1:
            row.mul_(0.05)
        elif kind == 2:
            row.mul_(9)
        elif kind == 3:
            row.round_()
        elif kind == 4:
            row[(row < 0) & (row < row.max())] = -math.inf
        elif kind == 5:
            row.copy_((3 * row).sort().values)
        else:
            row.mul_(2).add_(-700 if n % 2 else 900)
    return x.to(dtype)


def mixed_weights(rows, vocabulary, dtype=torch.float32, seed=0):
    logits = mixed_logits(rows, vocabulary, torch.float64, seed)
    return (7 * (logits - logits.amax(-1, keepdim=True)).exp()).to(dtype)


def problem(batch, length, vocabulary, dtype=torch.float32):
    """Sequences that go from no masks to all masks, with the mask as the last id."""
    x = torch.randint(vocabulary - 1, (batch, length), generator=rng())
    x[torch.rand(batch, length, generator=rng(1)) < torch.linspace(0, 1, batch)[:, None]] = vocabulary - 1
    return x, mixed_logits(batch * length, vocabulary, dtype).clamp(min=-2000).view(batch, length, vocabulary)


def packed(allowed, spare=1):
    """Bools [..., V] as int32 words, with `spare` in the bits past the last token."""
    bits = torch.nn.functional.pad(allowed.long(), (0, -allowed.shape[-1] % 32), value=spare)
    return (bits.unflatten(-1, (-1, 32)) << torch.arange(32)).sum(-1).to(torch.int32)


def assert_scores_close(actual, expected, absolute=1e-5, relative=3e-5):
    assert torch.equal(actual.token, expected.token)
    pairs = [(actual.logprob, expected.logprob, 1e-300), (actual.entropy, expected.entropy, 1e-300)]
    for got, wanted, floor in [*pairs, (1 - actual.margin, 1 - expected.margin, 1e-15)]:
        torch.testing.assert_close(got, wanted, rtol=0, atol=absolute, equal_nan=True)
        torch.testing.assert_close(got, wanted, rtol=relative, atol=floor, equal_nan=True)


def assert_agrees(target, function, *args, **kwargs):
    """The target gives the reference's result, which is returned."""
    actual, expected = target(function, *args, **kwargs), REFERENCE(function, *args, **kwargs)
    if isinstance(expected, mk.Draw):
        assert_scores_close(actual, expected)
    else:
        torch.testing.assert_close(actual, expected, rtol=1e-12, atol=0)
    return expected
