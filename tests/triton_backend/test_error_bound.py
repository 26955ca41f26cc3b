"""The scan's float32 weights are as accurate as docs/internals/triton.md derives. On a GPU this measures its exp2."""

import math

import pytest
import torch

from tests import targets
from tests.rows import rng

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from mdm_kernels.backends._triton._decide import SUM_ERROR  # noqa: E402
from mdm_kernels.backends._triton._scan import anchor, fast_weights  # noqa: E402

SUMMING_ERROR = 3 * 2.0**-24


@triton.jit
def weigh(values, tops, rates, weights, anchors, WIDTH: tl.constexpr):
    row = tl.program_id(0)
    places = row * WIDTH + tl.arange(0, WIDTH)
    top, rate = tl.load(tops + row), tl.load(rates + row)
    tl.store(weights + places, fast_weights(tl.load(values + places), top, rate))
    tl.store(anchors + row, anchor(top, rate))


@pytest.mark.parametrize("name", targets.parameters(["triton-interpreted", "triton-gpu"]))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_error_does_not_grow_with_the_gap_or_the_top(name, dtype):
    target = targets.TARGETS[name]
    if problem := targets.problem_with(target):
        pytest.skip(problem)
    cases = [(top, t) for top in (0.0, 13.7, -900.0, 3.5e5) for t in (1.0, 0.37, 1e-17, 1e17)]
    rates = torch.tensor([math.log2(math.e) / t for _, t in cases], dtype=torch.float64)
    tops = torch.tensor([top * t for top, t in cases], dtype=dtype)
    values = (tops[:, None] - 99 * torch.rand(16, 4096, generator=rng(), dtype=torch.float64) / rates[:, None]).to(
        dtype
    )
    weights, anchors = target.put(torch.empty(16, 4096)), target.put(torch.empty(16))
    weigh[(16,)](*map(target.put, (values, tops, rates)), weights, anchors, 4096, enable_fp_fusion=False)
    truth = (values.double() * rates[:, None] - anchors.cpu().double()[:, None]).exp2()
    assert (weights.cpu() / truth - 1).abs().max() < SUM_ERROR.value - SUMMING_ERROR
