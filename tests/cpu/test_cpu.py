"""What is particular to the CPU backend: its error bound, its threads and its instruction sets."""

import math
import re
import sys
import threading

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels import backends
from mdm_kernels._core.kernels import Canvas, Request, Rows, Rule, Unavailable, Window
from mdm_kernels._core.params import SamplingParams
from mdm_kernels._core.rng import RngKeys
from mdm_kernels.backends._cpu import Cpu
from tests.conformance.kernel_calls import all_rows, assert_draw_agrees
from tests.cpu import drivers
from tests.rows import METHODS, assert_agrees, mixed_logits, rng

ULP = 2.0**-24
SOURCE = (drivers.ROOT / "csrc/cpu/exponential.h").read_text()
WEIGHT_ERROR, MASS_ERROR = map(int, re.search(r"kWeightError = (\d+) \* 0x1p-24, kMassError = (\d+) ", SOURCE).groups())
pytestmark = pytest.mark.skipif("cpu" not in backends.available(), reason="the C++ extension was not built")


def test_the_polynomial_is_as_good_as_the_derivation_says():
    """docs/internals/exactness.md gives it 1.7 of the bound's 5 units."""
    series = [
        float.fromhex(c) for c in re.findall(r"(0x[\w.+-]+?)f[,}]", re.search(r"kSeries\[\] = .*?;", SOURCE, re.S)[0])
    ]
    r = torch.linspace(-0.504, 0.504, 200_001, dtype=torch.float64)
    assert len(series) == 6
    assert (sum(c * r**power for power, c in enumerate(series)) / 2**r - 1).abs().max() < 1.7 * ULP


@pytest.mark.parametrize("temperature", [1.0, 0.013, 7.3])
@pytest.mark.parametrize("kind", ["one token", "equal tokens", "one large among small", "spread"])
def test_block_masses_keep_to_the_error_bound(width, temperature, kind):
    """A top token alone in its block leaves 1 / p - 1 as the float32 mass of the next block."""
    rows = width.size(20_000, 500)
    level = (torch.rand(rows, 1, generator=rng()) - 0.5) * torch.tensor([20, 500, 40_000]).repeat(rows)[:rows, None]
    gaps = torch.full((rows, 512), -math.inf)
    gaps[:, 0] = 20 + 20 * torch.rand(rows, generator=rng(2))  # The next block may or may not share this one's scale.
    if kind == "one token":
        gaps[:, 300] = 0
    else:
        spread = {"equal tokens": 0, "one large among small": 0.1, "spread": 25}[kind]
        gaps[:, 256:] = -spread * torch.rand(rows, 256, generator=rng(1))
        gaps[:, 256:272] += 16.6 * (kind == "one large among small")
    logits = (level + gaps) * temperature
    measured = torch.expm1(-width(mk.sample_scored, logits, temperature=temperature, seed=0).logprob)
    true = ((logits[:, 256:].double() - logits[:, :1].double()) / temperature).exp().sum(1)
    error = (measured / true - 1).abs()[measured < 1].max() / ULP
    assert 0.1 < error < (WEIGHT_ERROR if kind == "one token" else MASS_ERROR)  # Above 0.1: float32 really ran.


@pytest.mark.parametrize("cap", [None, 2])
def test_short_rows_race_to_the_reference_token(width, cap):
    """Enough rows for some to be too close to call from their leads alone."""
    logits = mixed_logits(7, 33).expand(width.size(3000, 300), -1, -1)
    assert_agrees(width, mk.sample, logits, method="gumbel", gumbel_cap=cap, seed=1)


def test_few_rows_need_float64_and_rows_on_an_edge_all_do():
    cpu = Cpu()
    rows = Rows(torch.zeros(50_000).expand(2000, -1), 2000)
    cpu.draw(rows, SamplingParams(), RngKeys(0), Request())
    assert cpu.rows_redone == 0  # Float32 leaves 1.6% in doubt, and refining their masses settles them.
    cpu.draw(rows, SamplingParams(), RngKeys(0), Request(uniforms=torch.arange(2000).double() / 2000))
    assert cpu.rows_redone == 2000


@pytest.mark.parametrize("spread", [0.0, 2.0])
def test_a_target_within_float32s_margin_is_settled_by_refining(width, spread):
    """Each u is 1e-9 from an edge: far less than float32's error, and far more than float64's."""
    logits = 0.3 + spread * torch.randn(9000, generator=rng())
    logits[::2] += 0.7
    edges = logits.double().softmax(-1).cumsum(-1)
    tokens = torch.arange(300, 9000, 400)
    uniforms = torch.cat([edges[tokens] - 1e-9, edges[tokens] + 1e-9])
    drawn = width(mk.sample, logits.expand(len(uniforms), -1), uniforms=uniforms)
    assert torch.equal(drawn, torch.cat([tokens, tokens + 1]))
    assert getattr(width.kernels, "rows_redone", 0) == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_late_token_of_a_streamed_row_can_win_the_race(width, dtype):
    """By then the bar is high, so a block's few hopeful tokens are looked at one by one."""
    logits = (1.5 * torch.randn(5000, generator=rng())).to(dtype).expand(200, -1)
    assert (assert_agrees(width, mk.sample, logits, method="gumbel", seed=2) > 2500).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{}, {"method": "gumbel"}, {"top_p": 0.9}, {"temperature": 0}], ids=str)
def test_nan_anywhere_in_a_streamed_row(width, options, dtype):
    logits = torch.zeros(70, 4400, dtype=dtype)
    logits[torch.arange(70), torch.arange(70) * 63] = math.nan
    assert (width(mk.sample, logits, check=False, **options) == -1).all()
    assert (width(mk.sample_scored, logits, scores="raw", check=False, **options).token == -1).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_bad_weight_anywhere_in_a_streamed_row(width, dtype):
    weights = torch.rand(30, 2000, generator=rng()).to(dtype)
    weights[::2, 300:1500] = 0
    weights[torch.arange(30), torch.arange(30) * 67] = torch.tensor([-0.5, -math.inf, math.nan]).repeat(10).to(dtype)
    assert (width(mk.sample_probs, weights, check=False) == -1).all()
    clamped = assert_draw_agrees(width, all_rows(weights), SamplingParams(weights=True, negatives_are_zero=True))
    assert (clamped.tokens < 0).tolist() == [False, False, True] * 10


def test_an_excluded_id_that_is_the_largest_value(width):
    logits = torch.randn(4, 1000, generator=rng())
    logits[:, 300] = 500
    assert_agrees(width, mk.sample_scored, logits, exclude=[300], seed=0)


@pytest.mark.parametrize(("count", "redone"), [(1, 0), (2, 2), (3, 0)])
def test_a_selection_redoes_only_the_rows_that_tie_at_its_cut(count, redone):
    logits = torch.zeros(4, 1000)
    logits[:, 0] = torch.tensor([5, 3, 1, 3])
    cpu = Cpu()
    cpu.select(Rows(logits, 4), SamplingParams(temperature=0.0), RngKeys(0), Request(), Rule(), Window(4, count), None)
    assert cpu.rows_redone == redone


@pytest.mark.parametrize("rank", ["probability", "margin", "entropy"])
def test_rows_whose_doubt_is_subnormal_are_still_ranked(width, rank):
    """The first block sets a unit that the second keeps, and whose own weight is 0 in float64."""
    logits = torch.zeros(1, 2, 513)
    logits[..., :256] = -26
    logits[..., -1] = torch.tensor([724, 726])
    stepped = width(mk.confidence_step, torch.full((1, 2), 513), logits, mask_id=513, rank=rank, temperature=0)
    assert stepped.tolist() == [[513, 512]]


@pytest.mark.parametrize("options", [{"method": method} for method in METHODS] + [{"top_p": 0.9}], ids=str)
@pytest.mark.parametrize(("rows", "vocabulary"), [(3001, 33), (97, 5000)])
def test_the_thread_count_changes_no_bit(options, rows, vocabulary):
    logits, before = mixed_logits(rows, vocabulary), torch.get_num_threads()
    where, results = torch.rand(rows, generator=rng()) < 0.8, []
    try:
        for threads in (1, 2, 3, 8, 8):
            torch.set_num_threads(threads)
            results.append(
                [mk.sample(logits, where=where, seed=1, **options), *mk.sample_scored(logits, seed=1, **options)]
            )
    finally:
        torch.set_num_threads(before)
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.7, "top_k": 40, "method": "gumbel"}, {"exclude": 3}], ids=str
)
@pytest.mark.parametrize("shape", [(33,), (0, 33), (5, 33), (2, 3, 300)], ids=str)
def test_a_repeated_call_gives_the_tokens_of_the_long_way(shape, options):
    """Naming the backend takes the long way."""
    for seed in (1, 2, -1, None):
        weights = torch.rand(shape, generator=rng(seed or 0))
        for function in (mk.sample, mk.sample_probs):
            drawn = []
            for backend in ({}, {"backend": "cpu"}):
                torch.manual_seed(0)
                drawn.append(function(weights, **options, **backend, **({"seed": seed, "offset": 9} if seed else {})))
            assert torch.equal(*drawn)


def test_a_repeated_call_is_still_checked():
    logits = torch.zeros(2, 33)
    mk.sample(logits, top_k=2, seed=0)
    with pytest.raises(TypeError, match="top_k must be an integer"):
        mk.sample(logits, top_k=2.0, seed=0)
    with pytest.raises(ValueError, match="offset must be at least 0"):
        mk.sample(logits, top_k=2, seed=0, offset=-1)
    with pytest.raises(ValueError, match="row 0 of the logits holds NaN"):
        mk.sample(logits / 0, top_k=2, seed=0)
    logits.untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="does not hold its data"):
        mk.sample(logits, top_k=2, seed=0)


def test_the_gil_is_released():
    """With switching off, another thread can only see the half-written result if the kernel let go of the GIL."""
    logits, tokens = torch.zeros(100_000).expand(3000, -1), torch.full((3000,), -1)
    view, seen, running = tokens.numpy(), [], threading.Event()

    def watch():
        while not running.wait(0.0005):
            seen.append(view[0] >= 0 and view[-1] < 0)

    cpu, interval, watcher = Cpu(), sys.getswitchinterval(), threading.Thread(target=watch)
    sys.setswitchinterval(100)
    try:
        watcher.start()
        cpu.draw(
            Rows(logits, 3000), SamplingParams(), RngKeys(0), Request(canvas=Canvas(tokens, -1), force_float64=True)
        )
    finally:
        running.set()
        watcher.join()
        sys.setswitchinterval(interval)
    assert any(seen)


def test_an_instruction_set_can_be_forced(monkeypatch):
    narrowest = Cpu().native.instruction_sets()[-1]
    monkeypatch.setenv("MDM_KERNELS_CPU", narrowest)
    assert Cpu().instruction_set == narrowest
    monkeypatch.setenv("MDM_KERNELS_CPU", "mmx")
    with pytest.raises(Unavailable, match="and not 'mmx'"):
        Cpu()
