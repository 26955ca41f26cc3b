"""The search for a cutoff ends on the very value, however its rows are shaped or shared among blocks."""

import math

import pytest
import torch

from mdm_kernels._core.kernels import Scores
from mdm_kernels._core.params import SamplingParams
from tests.cuda.calls import assert_is_reference, draw
from tests.rows import DTYPES, mixed_logits, rng

INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def test_top_k_of_a_real_vocabulary_in_bfloat16(emulated):
    """Processed scores change with any token that is wrongly kept."""
    logits = (2 * torch.randn(12, 50258, generator=rng())).bfloat16()
    assert_is_reference(emulated(), logits, SamplingParams(top_k=50), Scores.PROCESSED)


@pytest.mark.parametrize("params", [SamplingParams(top_k=4), SamplingParams(top_p=3.5 / 300)], ids=["top-k", "top-p"])
@pytest.mark.parametrize("crowd", [0.125, -2.0])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_crowd_one_step_below_the_cutoff_is_dropped(emulated, dtype, crowd, params):
    """Catches a search that ends while its bin still holds two values."""
    steps = torch.zeros(40, 300, dtype=INTEGERS[dtype.itemsize])
    steps[:, :4] = 1
    steps[:, 0] += torch.arange(40, dtype=steps.dtype)
    bits = torch.tensor(crowd, dtype=dtype).view(steps.dtype)
    logits = (bits + steps if crowd > 0 else bits - steps).view(dtype)
    drawn = assert_is_reference(emulated(), logits, params, Scores.PROCESSED)
    assert drawn.tokens.max() < 4


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocabulary", [30, 1100])
def test_top_k_counts_ties_both_zeros_and_rows_with_too_few_tokens(emulated, vocabulary, dtype):
    """Catches a count that is one off at the end of a bin, and keys that part zero from minus zero."""
    values = torch.tensor([3.0, 1.0, 1.0, 0.0, -0.0, -0.0, -1e-4, -1.0, -2.0, -2.0])
    logits = torch.full((6, vocabulary), -math.inf, dtype=dtype)
    for row in range(6):
        places = torch.randperm(vocabulary, generator=torch.Generator().manual_seed(row))
        logits[row, places[row:10]] = values[row:].to(dtype)
    for top_k in range(1, 12):
        assert_is_reference(emulated(), logits, SamplingParams(top_k=top_k), Scores.PROCESSED)


@pytest.mark.parametrize("scores", [Scores.NONE, Scores.PROCESSED])
@pytest.mark.parametrize("bias", [None, torch.full((4, 3000), 0.1, dtype=torch.float64)], ids=["stored", "fused"])
@pytest.mark.parametrize("gumbel", [False, True])
def test_a_tile_with_one_survivor_or_two(emulated, gumbel, bias, scores):
    """The first tile's top two share a group, a lane or only the tile, or tie. Every other tile has one survivor."""
    logits = torch.zeros(4, 3000)
    logits[:, [7, 1500, 2999]] = torch.tensor([3.0, 2.75, 2.25])
    logits[range(4), [6, 263, 8, 775]] = torch.tensor([2.5, 2.5, 2.5, 3.0])
    places = torch.arange(4).repeat(5)
    uniforms = torch.linspace(0.05, 0.95, 20, dtype=torch.float64)
    for options in [{"top_k": 2}, {"top_k": 3}, {"top_k": 4, "top_p": 0.7}, {"min_p": 0.3}]:
        params = SamplingParams(temperature=0.7, gumbel=gumbel, **options)
        assert_is_reference(emulated(), logits, params, scores, places=places, uniforms=uniforms, bias=bias)


PARAMS = [
    SamplingParams(top_p=0.9123),
    SamplingParams(top_k=7),
    SamplingParams(top_k=4000, top_p=0.6123),
    SamplingParams(top_k=90, top_p=0.3123, top_p_first=True),
]


@pytest.mark.parametrize("params", PARAMS, ids=list("abcd"))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_no_bit_depends_on_how_many_blocks_share_a_row(emulated, dtype, params):
    """One block, with 4 warps or 16, and several. A row that is invalid must release its blocks too."""
    logits = mixed_logits(4, 35_000, dtype)
    logits[1, 20_000] = math.nan
    expected = assert_is_reference(emulated(132), logits, params, Scores.PROCESSED)
    for multiprocessors in (1, 4):
        actual = draw(emulated(multiprocessors), logits, params, Scores.PROCESSED)
        torch.testing.assert_close(actual[:2], expected[:2], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_ranges_that_overflow_or_vanish(emulated, dtype):
    """Catches a bin width of 0 or inf, with which a search would never end."""
    limits = torch.finfo(dtype)
    spread = 2 * torch.rand(2100, dtype=torch.float64, generator=rng()) - 1
    subnormal = (50 * spread).round() * limits.tiny * limits.eps
    every_scale = spread.sign() * (torch.rand(2100, dtype=torch.float64, generator=rng(1)) * 160 - 80).exp()
    logits = torch.stack([spread * limits.max, subnormal, every_scale]).to(dtype)
    for top_k in (2, 1050, 2099):
        assert_is_reference(emulated(), logits, SamplingParams(top_k=top_k, temperature=1e30), Scores.NONE)
