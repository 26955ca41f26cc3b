"""Launches the kernels through Triton and runs their sm_90 PTX on the CPU. Prints as JSON which cases were right.

    python -m tests.triton_backend.executed [CASE ...]

It is a process of its own for the reason that report.py gives.
"""

import json
import math
import sys
import tempfile

import torch

from mdm_kernels._core.kernels import (
    Backward,
    Choice,
    CoinFlips,
    Limit,
    Rank,
    Remask,
    Request,
    Rows,
    Rule,
    Scores,
    Window,
)
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.params import SamplingParams
from mdm_kernels._core.rng import Purpose, RngKeys
from mdm_kernels.backends._reference import Reference
from mdm_kernels.backends._triton import Triton
from tests.conformance.kernel_calls import canvas_of, copied
from tests.conformance.test_fused_rows import fused
from tests.rows import f64, mixed_logits, mixed_weights, rng
from tests.triton_backend.cases import KEYS, agrees, exact_draws, near_ties, selects_alike
from tests.triton_backend.driver import on_the_stub
from tests.triton_backend.mutants import mutant

BF16 = torch.bfloat16


def executed(backend=Triton):
    return on_the_stub(backend, processors=1, emulated=True)


def spoiled(dtype, vocabulary):
    """Rows at every alignment, and three invalid ones."""
    logits = mixed_logits(11, vocabulary, dtype)
    logits[8, 7] = math.nan
    logits[9, -1] = math.inf
    logits[10] = -math.inf
    return logits


def inverse_cdf(backend):
    return agrees(backend, spoiled(BF16, 12301), SamplingParams(temperature=0.8, exclude=(5, 12299)))


def gumbel(backend):
    keys = RngKeys(PerRow(torch.tensor([-1, 2**40]), 6), PerRow(torch.tensor([2**56 + 3, 7, -1]), 4))
    return agrees(
        backend, spoiled(BF16, 12301), SamplingParams(gumbel=True, noise_floor=1e-3, first_token=16), keys=keys
    )


def filters(backend):
    """Each row has its own, and the last one's is out of range."""
    params = SamplingParams(top_k=PerRow(torch.tensor([500, 0, -1]), 1), top_p=0.9, min_p=PerRow(f64(0, 1e-4, 0), 1))
    return agrees(backend, mixed_logits(3, 8203, BF16), params, uniforms=f64(0.9999, 0.9999, 0))


def allowed(backend):
    """Flags at odd addresses and then bits, with NaN wherever they ban a token."""
    flags = torch.rand(3, 8224, generator=rng()) < 0.1
    bits = (flags.view(3, -1, 32) << torch.arange(32)).sum(-1).int()
    flags = flags[:, :8203].contiguous()
    logits = mixed_logits(3, 8203, BF16).masked_fill(~flags, math.nan)
    return all(agrees(backend, logits, SamplingParams(allowed=mask)) for mask in (flags, bits))


def scored(backend):
    canvas = canvas_of(torch.zeros(11, dtype=torch.int64), 0)
    request = {"scores": Scores.RAW, "given": torch.arange(-1, 11) * 71, "canvas": canvas}
    return agrees(backend, spoiled(torch.float16, 701), places=torch.arange(-1, 11), **request)


def fused_rows(backend):
    """Token by token, and then in vectors."""

    def alike(vocabulary, params):
        call = fused("guidance bias penalties", vocabulary, BF16, size=2), params, KEYS, Request(Scores.RAW)
        actual, expected = backend.draw(*call), Reference().draw(*call)
        return torch.equal(actual.tokens, expected.tokens) and torch.allclose(
            actual.table, expected.table, 0, 1e-5, True
        )

    return alike(8203, SamplingParams(top_p=0.9)) and alike(8208, SamplingParams(top_p=0.9))


def weights(backend):
    return agrees(backend, mixed_weights(7, 701), SamplingParams(weights=True, gumbel=True, temperature=0.6))


def near_edges(backend):
    """Every row is redone, at a temperature that float32 cannot hold."""
    logits = torch.randn(1, 12301, generator=rng()).to(BF16)
    edge = (logits[0].double() / 0.7).softmax(-1).cumsum(-1)[9000]
    return agrees(backend, logits.expand(2, -1), SamplingParams(temperature=0.7), uniforms=edge + f64(-1e-12, 1e-12))


def tied_at_min_p(backend):
    """The second token is right on the cutoff, which the device's log and exp may miss."""
    min_p = torch.arange(1, 16).double() / 16
    rows = torch.stack([min_p**0, min_p**2], 1)
    params = SamplingParams(weights=True, temperature=2.0, min_p=PerRow(min_p, 1))
    return agrees(backend, rows, params, uniforms=torch.full_like(min_p, 0.999))


def select_near_ties(backend):
    """The cut is redone in float64, with a counted id."""
    logits = torch.nn.functional.pad(near_ties(4, torch.float16), (1, 0), value=3.0)
    request = {"canvas": canvas_of(torch.zeros(4, dtype=torch.int64), 0), "scores": Scores.RAW}
    params = SamplingParams(temperature=PerRow(f64(0), 4), exclude=(0,))
    return selects_alike(backend, logits, Rule(counted=0), Window(4, 2), params, **request)


def select_by_each_rule(backend):
    """One window is wider than a tile."""
    logits = torch.randn(300, 20, generator=rng()) * 14 * torch.rand(300, 1, generator=rng(1))
    logits[::7] = logits[0].clone()
    logits[5] = math.nan
    flags = torch.arange(300) % 11 != 3
    cases = [
        (Rule(Rank.ENTROPY, Limit.ENTROPY_BOUND, 250.0), 300),
        (Rule(Rank.MARGIN, Limit.FACTOR, 2.5, round_to=0), 20),
        (Rule(limit=Limit.THRESHOLD, value=0.9, last=(0, 2, 3, 5, 7), round_to=3), 20),
        (Rule(Rank.RANDOM), 20),
    ]
    return all(
        selects_alike(backend, logits[:size], rule, Window(size, 3, flags), drawn=exact_draws(logits[:size]))
        for rule, size in cases
    )


def select_at_a_limit(backend):
    """A probability of 1/3 right on a threshold, and a hair below one, which float32 could not tell apart."""
    logits = torch.zeros(2, 3)
    rules = [Rule(limit=Limit.THRESHOLD, value=(1 + hair) / 3) for hair in (1e-13, 1e-10)]
    return all(selects_alike(backend, logits, rule, Window(2, 1), drawn=exact_draws(logits)) for rule in rules)


def launched_again(backend):
    """The first call has each value that Triton would specialise on: 1, a multiple of 16, a small integer, or null.

    The others start the same compiled kernels directly. Their numbers are odd and large, and their arrays unaligned.
    """
    logits = mixed_logits(5, 1101, BF16)
    keys = RngKeys(PerRow(torch.tensor([0, -1, 2**40])[1:], 2), 2**56 - 1)
    odd = SamplingParams(temperature=PerRow(f64(0, 0.3, 0, 2)[1:], 1), exclude=(3, 1000))
    return (
        agrees(backend, logits[1:2, :1024], keys=RngKeys(1, 16))
        and agrees(backend, logits, odd, torch.tensor([0, 2, -1, 0, 1])[1:], keys)
        and agrees(backend, logits[:, 1:], SamplingParams(temperature=1 + 2**-30), keys=KEYS)
    )


def gradient(backend):
    logits = mixed_logits(3, 1301, BF16)
    rows, params, given = (
        Rows(logits, 3, torch.tensor([0, -1, 2])),
        SamplingParams(0.7, exclude=(3,)),
        logits.argmax(-1),
    )
    table = Reference().draw(rows, params, KEYS, Request(Scores.PROCESSED, given=given, take_argmax=True)).table
    call = rows, params, Backward(table, (logits.amax(-1) - 20).double(), given, f64(2, 1, -3))
    return torch.allclose(backend.gradient(*call), Reference().gradient(*call), rtol=2**-7, atol=0)


def choose(backend):
    choice = Choice(torch.randint(32, 34, (3, 1500), generator=rng()), 32, PerRow(torch.tensor([4, -1, 2]), 1), 5)
    return torch.equal(backend.choose(choice, KEYS), Reference().choose(choice, KEYS))


def flip_coins(backend):
    x = torch.randint(-1, 3, (3, 100), generator=rng())
    actual = CoinFlips(
        x, 2, f64(1, 0.6, 0), f64(0.5, 0.2, 0), Remask.RESCALE, 0.7, torch.arange(300).view(3, 100) % 3 == 0
    )
    expected = copied(actual)
    return torch.equal(backend.flip_coins(actual, KEYS), Reference().flip_coins(expected, KEYS)) and torch.equal(
        x, expected.x
    )


def random_words(backend):
    keys = RngKeys(PerRow(torch.tensor([-1, 2**40]), 2), 2**56 - 1)
    arguments = keys, Purpose.COIN, torch.tensor([0, 1, 2**31, 2**32 - 1])
    return torch.equal(backend.random_words(*arguments), Reference().random_words(*arguments))


def planted(case, *fault):
    def run(_):
        with tempfile.TemporaryDirectory() as folder:
            return case(executed(mutant(folder, *fault)))

    return run


DRAWS = (launched_again, inverse_cdf, gumbel, filters, allowed, scored, fused_rows, weights, near_edges, tied_at_min_p)
OTHERS = (select_near_ties, select_by_each_rule, select_at_a_limit, gradient, choose, flip_coins, random_words)
CASES = {
    **{case.__name__: case for case in DRAWS + OTHERS},
    "planted_float32": planted(
        select_at_a_limit, "float64-arguments", 'Float64 = Annotated[Any, "float32", "float({})", "{}.to(tl.float64)"]'
    ),
    "planted_min_p": planted(tied_at_min_p, "min-p-slack", "MIN_P_STRETCH = tl.constexpr(1.0)"),
}

if __name__ == "__main__":
    print(json.dumps({name: CASES[name](executed()) for name in sys.argv[1:] or CASES}))
