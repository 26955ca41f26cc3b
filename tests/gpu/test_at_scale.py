"""Sizes at which many blocks really run at once: races, and offsets that need 64 bits."""

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels._core.kernels import Guidance, Request, Rows, Rule, Scores, Window
from mdm_kernels._core.params import SamplingParams
from mdm_kernels._core.rng import RngKeys
from tests.cuda.test_select_shapes import close_rows
from tests.gpu.calls import CALLS, VOCABULARY, expected, inputs
from tests.rows import METHODS, mixed_logits, rng
from tests.targets import TARGETS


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
    arguments = Rows(device_target.put(logits), rows), SamplingParams(), RngKeys(0), request
    draws = [device_target.kernels.draw(*arguments) for _ in range(runs(device_target))]
    assert all(torch.equal(draw.tokens.cpu(), tokens) and torch.equal(draw.table, draws[0].table) for draw in draws)


@pytest.mark.parametrize("sequences", [1, 150])
def test_repeated_rankings_of_near_ties_give_the_same_choice(device_target, sequences):
    """Every sequence is in doubt, and is ranked by whichever block finishes its last row."""
    size = 8 * sequences
    logits = close_rows(8, VOCABULARY)
    rows = Rows(logits, size, picks=torch.arange(size) % 8)
    options = RngKeys(0), Request(), Rule(), Window(8, 3), None
    moved = rows._replace(values=device_target.put(logits), picks=device_target.put(rows.picks))
    for params in (SamplingParams(), SamplingParams(temperature=0.0)):
        wanted = TARGETS["cpu"].kernels.select(rows, params, *options).table
        tables = [device_target.kernels.select(moved, params, *options).table for _ in range(runs(device_target))]
        assert (torch.stack(tables).cpu() == wanted).all()


@pytest.mark.parametrize("rows", [1, 30, 900])
@pytest.mark.parametrize("kind", ["bfloat16", "float32", "guided"])
def test_repeated_searches_give_the_cpus_tokens(device_target, kind, rows):
    """A few rows are each shared among blocks, and many share a multiprocessor. Rows go from flat to peaked."""
    logits = torch.randn(60, VOCABULARY, generator=rng()) * torch.linspace(0, 6, 30).repeat(2)[:, None]
    logits = logits.float() if kind == "float32" else logits.bfloat16()
    picks = (torch.arange(rows) + 12) % 30
    stored = Rows(logits, rows, picks=picks, guidance=Guidance(30, 0.7) if kind == "guided" else None)
    moved = stored._replace(values=device_target.put(logits), picks=device_target.put(picks))
    for params in (SamplingParams(top_p=0.9123), SamplingParams(top_k=50, top_p=0.8123), SamplingParams(top_k=3000)):
        arguments = params, RngKeys(1), Request()
        tokens = [device_target.kernels.draw(moved, *arguments).tokens for _ in range(runs(device_target) // 10 + 1)]
        assert (torch.stack(tokens).cpu() == TARGETS["cpu"].kernels.draw(stored, *arguments).tokens).all()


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
