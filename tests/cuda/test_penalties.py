"""A warp deals a tile's keys out 32 at a time. These texts put a token's keys on every side of those rounds."""

import pytest
import torch

from mdm_kernels._core.kernels import Guidance, Penalties, Request, Rows, Scores
from mdm_kernels._core.params import SamplingParams
from tests.conformance.kernel_calls import assert_stats_close
from tests.cuda.calls import KEYS
from tests.rows import rng
from tests.targets import REFERENCE

VOCABULARY = 3100
LENGTH = 1400


def texts():
    """Each row is a sequence. Padding fills what is left, on one side of the vocabulary or the other."""
    edges = torch.tensor([0, 255, 256, 1023, 1024, 3071, 3072, 3099])
    ids = [
        torch.arange(900, 2100),  # Every token of a tile.
        torch.arange(32),
        torch.arange(33),
        edges.repeat_interleave(32),
        edges.repeat_interleave(torch.tensor([31, 2, 33, 1, 64, 65, 1100, 30])),
        torch.multinomial(1 / torch.arange(1.0, VOCABULARY + 1), LENGTH, True, generator=rng()),
        torch.full((LENGTH,), VOCABULARY - 1),
        torch.tensor([VOCABULARY]),
    ]
    padding = [-1, 2**40] * 4
    return torch.stack(
        [torch.cat([own, torch.full((LENGTH - len(own),), pad)]) for own, pad in zip(ids, padding, strict=True)]
    )


@pytest.mark.parametrize("bias_dtype", [None, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "params", [SamplingParams(), SamplingParams(top_p=0.9), SamplingParams(top_k=40, gumbel=True)], ids=list("abc")
)
def test_each_key_counts_once_however_the_keys_crowd(emulated, params, bias_dtype):
    """The penalties are rewards, so one key that is lost or counted twice moves the scores."""
    tokens = texts()
    size = len(tokens)
    keys = (2 * tokens + (torch.rand(tokens.shape, generator=rng(1)) < 0.7)).sort().values
    logits = torch.randn(2 * size, VOCABULARY, generator=rng(2)).bfloat16()
    penalties = Penalties(keys, LENGTH, 0.8, -3.0, -0.004)
    rows = Rows(logits, size, torch.arange(size) * LENGTH, torch.arange(size), penalties=penalties)
    if bias_dtype:
        bias = torch.randn(VOCABULARY, dtype=bias_dtype, generator=rng(3)).expand(size, LENGTH, -1)
        rows = rows._replace(guidance=Guidance(size, 0.3), bias=bias)
    actual = emulated(2).draw(rows, params, KEYS, Request(Scores.PROCESSED))
    expected = REFERENCE.kernels.draw(rows, params, KEYS, Request(Scores.PROCESSED))
    assert actual.tokens.tolist() == expected.tokens.tolist()
    assert_stats_close(actual.stats, expected.stats)
