"""The bounds of docs/internals/cuda.md, held against the summaries that the float32 scan leaves in its workspace."""

import math

import pytest
import torch

from mdm_kernels._core.kernels import Request, Rows
from mdm_kernels._core.params import SamplingParams
from mdm_kernels._core.rng import RngKeys
from mdm_kernels.backends._reference import philox
from tests.rows import mixed_logits, mixed_weights, rng

KEYS = RngKeys(3)
TILE = 1024
ULP = 2.0**-24


def summaries(emulated, values, params, **request):
    """The `top` and the `key` of each tile, both [rows, tiles], as the last kernel left them."""
    backend = emulated()
    backend.draw(Rows(values, len(values)), params, KEYS, Request(**request))
    shape = len(values), -(-values.shape[1] // TILE), 4
    table = backend.workspace.view(torch.float64)[: math.prod(shape)].view(shape)
    return table[..., 0], table[..., 1]


def hard_tiles(temperature, offset):
    """In each lane one top and 31 equal values near the gap that maximises the rounding error, all erring one way."""
    generator = rng(1)
    top = offset + torch.rand(300, 1, dtype=torch.float64, generator=generator)
    gaps = 2 + torch.rand(300, 1, dtype=torch.float64, generator=generator) * 2
    tiles = (top - gaps * (torch.arange(TILE) % 8 + torch.arange(TILE) // 256 > 0)) * temperature
    return tiles.float().view(1, -1)


@pytest.mark.parametrize(("temperature", "offset"), [(1.0, 0), (0.37, -50), (1e-6, 1.7e5), (3e9, -1.7e5)])
def test_a_tile_sum_is_within_its_bound_and_comes_near_it(emulated, temperature, offset):
    """Catches an error that grows with |x|, and an emulator too kind to exercise the bound."""
    logits = hard_tiles(temperature, offset)
    mass = torch.softmax(logits.double()[0] / temperature, 0)
    middle_of_a_token = (mass.cumsum(0) - mass / 2)[mass.argmax()]
    # This u is certain, so no redo replaces the float32 sums.
    _, sums = summaries(emulated, logits, SamplingParams(temperature=temperature), uniforms=middle_of_a_token[None])
    exponents = logits.double().view(-1, TILE) * (math.log2(math.e) / temperature)
    ratios = sums[0] / (exponents - exponents.amax(1, keepdim=True).round()).exp2().sum(1)
    errors = (ratios / ratios.log2().round().exp2() - 1).abs()  # Frames differ by powers of two.
    assert 5 * ULP < errors.max() < 15 * ULP


def test_few_rows_are_redone(emulated):
    """Catches a bound so loose that float64 does the bulk. The derivation predicts 3.2% of these rows."""
    logits = torch.randn(50258, generator=rng()).mul(0.3).bfloat16().expand(200, -1)
    _, exact = summaries(emulated, logits[:1], SamplingParams(), force_float64=True)
    redone = (summaries(emulated, logits, SamplingParams())[1] == exact).all(1)
    assert 1 <= redone.sum() <= 14


@pytest.mark.parametrize("weights", [False, True])
@pytest.mark.parametrize("temperature", [1.0, 0.01, 50.0])
@pytest.mark.parametrize("noise_floor", [0.0, 6e-8, 1.0])
def test_a_race_bound_is_above_every_score_of_its_tile(emulated, weights, temperature, noise_floor):
    """Catches a bound that is too low, which changes a token only once in millions of rows, or one of +inf."""
    values = (mixed_weights if weights else mixed_logits)(7, 24 * TILE)
    params = SamplingParams(weights=weights, temperature=temperature, gumbel=True, noise_floor=noise_floor)
    tops, bounds = summaries(emulated, values, params)
    levels, tops = (values.double().log(), tops.log()) if weights else (values.double(), tops)
    noise = (philox.exponentials(KEYS, torch.arange(7), 0, 24 * TILE) + noise_floor).log()
    scores = ((levels.view(7, -1, TILE) - tops[..., None]) / temperature - noise.view(7, -1, TILE)).amax(-1)
    looseness = (bounds * math.log(2) - scores)[tops > -math.inf]
    assert looseness.min() > 0
    assert looseness.max() < 4


@pytest.mark.parametrize(
    ("offset", "temperature"), [(1e4, 1.0), (-3e6, 1.0), (30, 1e-6), (1e30, 1.0), (3e38, 0.01), (-3e38, 0.01)]
)
def test_a_race_bound_holds_for_logits_far_from_zero(emulated, offset, temperature):
    """Catches x c rounded to nearest or the top taken off inexactly, and a product that overflows into the bound."""
    values = (offset + temperature * torch.randn(7, 24 * TILE, dtype=torch.float64, generator=rng())).float()
    tops, bounds = summaries(emulated, values, SamplingParams(temperature=temperature, gumbel=True))
    noise = philox.exponentials(KEYS, torch.arange(7), 0, 24 * TILE).log().view(7, -1, TILE)
    scores = ((values.double().view(7, -1, TILE) - tops[..., None]) / temperature - noise).amax(-1)
    assert (bounds * math.log(2) > scores).all()
    assert bounds.isfinite().all()


@pytest.mark.parametrize("temperature", [1.0, 0.37, 1e-6])
def test_a_fused_tile_sum_is_within_the_same_bound_whatever_cancels(emulated, temperature):
    """Catches a value that is rounded to float32 before its tile's top comes off."""
    values = hard_tiles(temperature, 1e3).double() + temperature * torch.rand(300 * TILE, generator=rng(2)) / 100
    logits = torch.full(values.shape, 1e4)
    bias = values - logits
    exact = (logits + bias).view(-1, TILE)
    backend = emulated()
    params = SamplingParams(temperature=temperature)
    mass = torch.softmax(exact.flatten() / temperature, 0)
    middle_of_a_token = (mass.cumsum(0) - mass / 2)[mass.argmax()]
    backend.draw(Rows(logits, 1, bias=bias), params, KEYS, Request(uniforms=middle_of_a_token[None]))
    tops, sums = backend.workspace.view(torch.float64)[: 300 * 4].view(300, 4).T[:2]
    assert torch.equal(tops, exact.amax(1))
    errors = (sums / ((exact - tops[:, None]) / temperature).exp().sum(1) - 1).abs()
    assert ULP < errors.max() < 12.3 * ULP
