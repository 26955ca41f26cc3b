"""Sizes at which many blocks really run at once: races, and offsets that need 64 bits."""

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels._core.kernels import Request, Rows, Scores
from mdm_kernels._core.law import Law
from mdm_kernels._core.rng import RngKeys
from tests.gpu.calls import CALLS, VOCABULARY, expected, inputs
from tests.rows import METHODS, mixed_logits, rng


def runs(target):
    return 200 if target.device == "cuda" else 2


@pytest.mark.parametrize("name", CALLS)
def test_repeated_runs_give_the_same_tokens(device_target, name):
    x, logits = inputs(batch=8)
    moved = device_target.put(x), device_target.put(logits)
    results = [CALLS[name](*moved, seed=3, backend=device_target.backend) for _ in range(runs(device_target))]
    assert (torch.stack(results).cpu() == expected(name, x, logits, 3)).all()


@pytest.mark.parametrize("rows", [3, 300])
def test_repeated_redos_give_the_same_bits(device_target, rows):
    """Every u is 1e-11 from an edge, so every row is summed again in float64 by blocks that must hand over in order."""
    logits = torch.randn(rows, VOCABULARY, generator=rng()).bfloat16()
    tokens = torch.randint(VOCABULARY - 1, (rows,), generator=rng())
    uniforms = logits.double().softmax(-1).cumsum(-1)[torch.arange(rows), tokens] - 1e-11
    request = Request(Scores.PROCESSED, uniforms=device_target.put(uniforms), given=device_target.put(tokens))
    arguments = Rows(device_target.put(logits), rows), Law(), RngKeys(0), request
    draws = [device_target.kernels.draw(*arguments) for _ in range(runs(device_target))]
    assert all(torch.equal(draw.tokens.cpu(), tokens) and torch.equal(draw.table, draws[0].table) for draw in draws)


@pytest.mark.parametrize("method", METHODS)
def test_thousands_of_rows(device_target, method):
    """Each row has its own noise, so a token that is wrong once in a thousand shows."""
    logits = mixed_logits(7, VOCABULARY, torch.bfloat16).repeat(600 if device_target.device == "cuda" else 6, 1)
    wanted = mk.sample(logits, method=method, seed=4)  # The cpu backend, which is held to the reference elsewhere.
    assert torch.equal(device_target(mk.sample, logits, method=method, seed=4), wanted)


@pytest.mark.parametrize("method", METHODS)
def test_every_row_of_a_tensor_past_two_to_the_31(gpu, method):
    """The conformance suite reads two such rows. Here all are read, by a grid of full size."""
    rows = 2**31 // VOCABULARY + 100
    if torch.cuda.mem_get_info()[0] < 2.5 * rows * VOCABULARY:
        pytest.skip("needs 5 GiB of free GPU memory")
    hot = torch.randint(VOCABULARY, (rows,), generator=rng()).cuda()
    logits = torch.zeros(rows, VOCABULARY, dtype=torch.bfloat16, device="cuda").scatter_(1, hot[:, None], 100.0)
    tokens = mk.sample(logits, method=method, seed=5, backend=gpu.backend)
    del logits
    torch.cuda.empty_cache()  # Other test processes share the GPU.
    assert torch.equal(tokens, hot)
