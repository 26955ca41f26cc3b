"""Fused rows where a float is not enough. Near 2,000 floats are 1.2e-4 apart, and the kernels still use them."""

import math

import pytest
import torch

from mdm_kernels._core.kernels import Guidance, Penalties, Request, Rows, Scores
from mdm_kernels._core.params import SamplingParams
from mdm_kernels.backends._cpu import Cpu
from mdm_kernels.backends._reference import philox
from tests.conformance.kernel_calls import KEYS, assert_draw_agrees, draw
from tests.cpu.test_cpu import MASS_ERROR, ULP
from tests.cpu.test_cpu import pytestmark as pytestmark
from tests.rows import rng

LEVEL = 2000.0
TIES = {
    "greedy": (SamplingParams(temperature=0.0), Scores.RAW),
    "scored": (SamplingParams(), Scores.PROCESSED),
    "top 3": (SamplingParams(top_k=3), Scores.PROCESSED),
    "top 3, then top-p": (SamplingParams(top_k=3, top_p=0.9), Scores.PROCESSED),
    "top 3, raced": (SamplingParams(top_k=3, gumbel=True), Scores.RAW),
    "top-p": (SamplingParams(top_p=0.5), Scores.NONE),
    "top-p, dropping": (SamplingParams(top_p=0.5, drop_crossing=True), Scores.PROCESSED),
    "min-p": (SamplingParams(min_p=1 - 2e-5), Scores.PROCESSED),
}


def biased(logits, bias):
    return Rows(logits, len(logits), bias=bias.expand(logits.shape))


def penalties(tokens, **amounts):
    """For one sequence for each row, which has generated `tokens` [rows, n]. Its row is at its first place."""
    keys = (2 * tokens + 1).sort().values
    record = Penalties(keys, keys.shape[1], **{"repetition": 1.0, "presence": 0.0, "frequency": 0.0} | amounts)
    rows = torch.arange(len(keys))
    return {"places": rows * keys.shape[1], "picks": rows, "penalties": record}


@pytest.mark.parametrize("term", ["bias", "float16 bias", "float64 bias", "guidance", "penalty"])
def test_masses_keep_to_the_error_bound(width, term):
    """A top token alone in its block leaves 1 / p - 1 as the float32 mass of the others."""
    count = 60
    logits = torch.full((2 * count, 1024), -math.inf)
    logits[count:] = LEVEL + torch.randn(count, 1024, generator=rng())
    logits[:count, 256:] = LEVEL + torch.randn(count, 768, generator=rng(1))
    logits[:count, 0] = LEVEL + 30
    values = logits[:count].double()
    if term == "guidance":
        rows = Rows(logits, count, guidance=Guidance(count, 0.3))
        values = (values - logits[count:]) * 0.3 + values
    elif term == "penalty":
        rows = Rows(logits, count, **penalties(torch.arange(256, 1024).repeat(count, 1), presence=0.3))
        values[:, 256:] -= 0.3
    else:
        dtype = {"bias": torch.float32, "float16 bias": torch.float16, "float64 bias": torch.float64}[term]
        bias = (0.01 * torch.randn(1024, generator=rng(2))).to(dtype)
        rows = biased(logits[:count], bias)
        values += bias
    measured = torch.expm1(-draw(width, rows, SamplingParams(temperature=0.0), scores=Scores.RAW).stats.logprob)
    true = (values[:, 256:] - values[:, :1]).exp().sum(1)
    assert 0.01 < (measured / true - 1).abs().max() / ULP < MASS_ERROR  # Above 0.01: float32 really ran.


@pytest.mark.parametrize("case", TIES)
def test_values_that_tie_as_floats(width, case):
    """A few tokens are far above the rest, and only the bias tells those apart."""
    logits = torch.full((24, 1300), LEVEL - 9)
    logits[:, [7, 300]] = LEVEL
    logits[8:, [600, 900, 1290]] = LEVEL
    logits[16:, [310, 610, 910]] = LEVEL
    logits[::2, 7] += 2**-13  # One float higher, so that the tie is for second place.
    bias = 5e-5 * torch.rand(24, 1300, generator=rng()) * torch.tensor([1, 1, -1]).repeat(8)[:, None]
    params, scores = TIES[case]
    assert_draw_agrees(width, biased(logits, bias), params, scores=scores)


def test_a_race_that_rounding_would_decide(width):
    """Each bias cancels its token's noise but for 1e-6, in one of two tokens."""
    noise = -philox.exponentials(KEYS, torch.arange(16), 0, 1000).log()
    bias = torch.full_like(noise, -math.inf)
    bias[:, [100, 900]] = 1e-6 * torch.eye(2).repeat(8, 1) - noise[:, [100, 900]]
    drawn = draw(width, biased(torch.full((16, 1000), LEVEL), bias), SamplingParams(gumbel=True))
    assert drawn.tokens.tolist() == [100, 900] * 8


def test_values_beyond_what_floats_can_do(width):
    logits = torch.tensor([3e38, -3e38, 1e7, 1e7])[:, None].repeat(1, 1000)
    bias = torch.cat([logits[:2], 0.4 * torch.rand(2, 1000, generator=rng())]).repeat(10, 1)
    bias[2::4, 5::256] = 0.49
    bias[3::4] *= 25
    drawn = assert_draw_agrees(width, biased(logits.repeat(10, 1), bias), SamplingParams(gumbel=True, temperature=0.1))
    assert drawn.all_valid


def test_a_ban_holds_under_guidance(width):
    logits = torch.randn(8, 1000, generator=rng())
    logits[:, ::3] = -math.inf
    assert assert_draw_agrees(width, Rows(logits, 4, guidance=Guidance(4, 2.0)), scores=Scores.RAW).all_valid


def test_penalties_on_the_largest_values(width):
    logits = 3 * torch.randn(16, 3000, generator=rng())
    for presence in (2.0, -2.0):
        rows = Rows(logits, 16, **penalties(logits.topk(5).indices, presence=presence, repetition=1.1))
        assert_draw_agrees(width, rows, scores=Scores.PROCESSED)


@pytest.mark.parametrize(
    "params",
    [
        SamplingParams(),
        SamplingParams(gumbel=True),
        SamplingParams(temperature=0.2, top_p=0.95),
        SamplingParams(top_p=0.9),
    ],
    ids=range(4),
)
def test_ordinary_fused_rows_stay_in_float32(params):
    logits = 3 * torch.randn(64, 5000, generator=rng()) - 100
    terms = penalties(logits[:32].topk(5).indices, repetition=1.3) | {"guidance": Guidance(32, 1.5)}
    cpu = Cpu()
    cpu.draw(Rows(logits, 32, bias=logits[0].expand(160, -1), **terms), params, KEYS, Request(Scores.RAW))
    assert cpu.rows_redone == 0
