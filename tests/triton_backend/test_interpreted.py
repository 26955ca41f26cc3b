"""What the conformance suite leaves out: a GPU's launch geometry, each memory access, and a GPU's inexact exp2."""

import math
import traceback

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mdm_kernels._core.kernels import Choice, Limit, Rank, Request, Rows, Rule, Scores, Window
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.params import SamplingParams
from mdm_kernels.backends._reference import Reference
from mdm_kernels.backends._reference.philox import exponentials
from tests.conformance.kernel_calls import canvas_of
from tests.rows import f64, mixed_logits, mixed_weights, rng
from tests.triton_backend.cases import GREEDY, KEYS, agrees, cut_among_near_ties, exact_draws, near_ties, selects_alike
from tests.triton_backend.mutants import mutant

interpreter = pytest.importorskip("triton.runtime.interpreter")
from mdm_kernels.backends._triton import Triton, _draw, _plan  # noqa: E402
from tests.triton_backend.interpreter import set_up_once  # noqa: E402

if Triton().problem_with(torch.device("cpu")):
    pytest.skip("needs TRITON_INTERPRET=1", allow_module_level=True)

BUILDER = interpreter.interpreter_builder
set_up_once()


def as_on_a_gpu(backend=Triton, processors=1):
    class Fine(backend):
        def machine(self, device):
            return _plan.Machine(processors)

    return Fine()


@pytest.fixture(autouse=True)
def poisoned_memory():
    """`torch.empty` then gives NaN or the largest integer, so a read of scratch that nothing wrote shows."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def reversed_programs(monkeypatch):
    """A GPU runs programs in any order. The interpreter's is always rising."""
    real = BUILDER.set_grid_idx
    monkeypatch.setattr(
        BUILDER, "set_grid_idx", lambda *at: real(*(n - 1 - i for n, i in zip(BUILDER.grid_dim, at, strict=True)))
    )


def near_edges(row, hairs):
    edges = torch.softmax(row.double(), -1).cumsum(-1)
    return edges[torch.searchsorted(edges, f64(0.5))] + f64(*hairs)


@pytest.mark.parametrize(
    ("dtype", "vocabulary", "params"),
    [
        (torch.bfloat16, 12301, SamplingParams(temperature=0.8, exclude=(5, 12299))),
        (torch.float16, 12301, SamplingParams(gumbel=True, top_p=0.9)),
        (torch.float32, 8200, SamplingParams(gumbel=True, exclude=(8199,))),
        (torch.float64, 700, SamplingParams(top_k=9)),
        (torch.bfloat16, 33, SamplingParams(top_p=0.8)),
    ],
)
def test_the_geometry_of_a_gpu(reversed_programs, dtype, vocabulary, params):
    """Catches a piece lost or done twice when a row is split among programs, or when several rows share one."""
    logits = mixed_logits(2, vocabulary, dtype)
    picks = torch.tensor([1, -1, 0] * (7 if vocabulary < 100 else 1))
    assert agrees(as_on_a_gpu(), logits, params, picks, scores=Scores.PROCESSED, force_float64=vocabulary == 8200)


def test_choosing_with_the_geometry_of_a_gpu(reversed_programs):
    choice = Choice(torch.randint(2, (2, 3100), generator=rng()), 1, PerRow(torch.tensor([4, -1]), 1), 1500)
    assert torch.equal(as_on_a_gpu(processors=4).choose(choice, KEYS), Reference().choose(choice, KEYS))


def test_selecting_with_the_geometry_of_a_gpu(reversed_programs):
    """Two sequences are wider than a tile, and the few candidates of each, in both its tiles, are near ties."""
    flags = torch.arange(520) % 130 >= 128
    logits = near_ties(8).repeat(65, 1)
    request = {"canvas": canvas_of(torch.zeros(520, dtype=torch.int64), 0), "scores": Scores.RAW}
    assert selects_alike(as_on_a_gpu(), logits, Rule(), Window(260, PerRow(torch.tensor([1, 2]), 1), flags), **request)


@pytest.mark.parametrize("params", [SamplingParams(), SamplingParams(gumbel=True)], ids=["inverse_cdf", "gumbel"])
def test_rows_with_more_blocks_than_are_taken_at_once(params):
    logits = mixed_logits(2, 128 * 512 + 300, torch.float64, seed=1)
    logits[0, -5] = 9.5
    logits[1, 7] = 45
    assert agrees(Triton(), logits, params, uniforms=f64(0.9, 0.3), scores=Scores.RAW)


def test_rows_go_in_batches_when_scratch_is_short(monkeypatch):
    """Catches a per-row array that is indexed within the batch where it should be within the call, or the reverse."""
    monkeypatch.setattr(_draw, "SCRATCH_WORDS", 40)
    params = SamplingParams(temperature=PerRow(f64(1, 0.5, 2, 0, 3), 1), top_k=50)
    request = {"uniforms": f64(0, 0.2, 0.4, 0.6, 0.8), "given": torch.arange(5), "force_float64": True}
    places = torch.tensor([4, 3, -1, 1, 0])
    assert agrees(Triton(), mixed_logits(5, 300), params, places, scores=Scores.PROCESSED, **request)


def test_sequences_go_in_batches_when_scratch_is_short(monkeypatch):
    """The same for a selection, which redoes near ties from its batch's scratch and then draws again for the canvas."""
    monkeypatch.setattr(_draw, "SCRATCH_WORDS", 40)
    window = Window(4, PerRow(torch.tensor([1, 3]), 1))
    request = {"canvas": canvas_of(torch.zeros(8, dtype=torch.int64), 0), "scores": Scores.FILTERED}
    assert selects_alike(Triton(), near_ties(8), Rule(), window, GREEDY._replace(top_k=5), **request)


def stray_reads(backend, monkeypatch, dtype, params, stride):
    """Draw from rows at every alignment. Count the bytes read outside them, and the wide loads a GPU would refuse."""
    buffer = torch.zeros(10, stride, dtype=dtype)
    values, picks = buffer[:, 8 : 8 + 3075], torch.tensor([1, 2, 3, 4, -1, 5, 6, 7, 8])
    values.copy_(mixed_logits(10, 3075, dtype))
    allowed = torch.zeros_like(buffer, dtype=torch.bool)
    allowed[1:9, 8 : 8 + 3075] = True
    allowed, strays, wide = allowed.view(-1).repeat_interleave(dtype.itemsize).numpy(), [], []
    real = BUILDER.create_masked_load

    def load(pointers, mask, *rest):
        size = pointers.get_element_ty().primitive_bitwidth // 8
        offsets = pointers.data.astype(np.int64) - buffer.data_ptr()
        read = np.broadcast_to(mask.data, offsets.shape) & (offsets >= 0) & (offsets < len(allowed))
        strays.append((~allowed[offsets[read][:, None] + np.arange(size)]).sum())
        if read.any() and any(frame.f_code.co_name == "_load_vectors" for frame, _ in traceback.walk_stack(None)):
            wide.append(read.sum())
            vectors = pointers.data[read].reshape(-1, 16 // size)
            strays.append((vectors != vectors[:, :1] // 16 * 16 + size * np.arange(16 // size, dtype=np.uint64)).sum())
        return real(pointers, mask, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(BUILDER, "create_masked_load", load)
        right = agrees(backend, values, params, picks)
    assert wide, "no wide load was seen"
    return sum(strays), right


@pytest.mark.parametrize("stride", [3097, 3096], ids=["unaligned", "aligned"])
@pytest.mark.parametrize(
    ("dtype", "params"), [(torch.bfloat16, SamplingParams(gumbel=True)), (torch.float32, SamplingParams())]
)
def test_no_byte_outside_a_wanted_row_is_read(monkeypatch, dtype, params, stride):
    assert stray_reads(Triton(), monkeypatch, dtype, params, stride) == (0, True)


@pytest.mark.parametrize(
    "fault",
    [
        ("after-the-row", "after: tl.constexpr = 0"),
        ("before-the-row", "before: tl.constexpr = 0"),
        ("aligned-load", "aligned = start + first"),
    ],
    ids=["past the end", "before the start", "misaligned"],
)
def test_a_planted_stray_read_is_seen(monkeypatch, tmp_path, fault):
    assert stray_reads(mutant(tmp_path, *fault)(), monkeypatch, torch.bfloat16, SamplingParams(), 3097)[0] > 0


def strays_from_mask(backend, monkeypatch):
    """Count the bytes read outside the wanted rows of `allowed`, which lie at odd addresses."""
    buffer = torch.rand(4, 711, generator=rng()) < 0.5
    wanted = torch.zeros_like(buffer)
    wanted[1:3, 3:703] = True
    strays = []
    real = BUILDER.create_masked_load

    def load(pointers, mask, *rest):
        offsets = pointers.data.astype(np.int64) - buffer.data_ptr()
        read = np.broadcast_to(mask.data, offsets.shape) & (offsets >= -1000) & (offsets < buffer.numel())
        if pointers.get_element_ty().primitive_bitwidth == 8:
            strays.append((~wanted.view(-1).numpy()[offsets[read]]).sum())
        return real(pointers, mask, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(BUILDER, "create_masked_load", load)
        assert agrees(
            backend, mixed_logits(4, 700), SamplingParams(allowed=buffer[:, 3:703], top_k=9), torch.tensor([2, -1, 1])
        )
    return sum(strays)


def test_no_byte_outside_a_wanted_row_of_flags_is_read(monkeypatch, tmp_path):
    assert strays_from_mask(Triton(), monkeypatch) == 0
    faulty = mutant(
        tmp_path, "end-of-mask", "return only_allowed(call, row, x, tokens, row.live & (tokens <= call.vocabulary))"
    )
    assert strays_from_mask(faulty(), monkeypatch) > 0


@pytest.fixture
def worst_exp2(monkeypatch):
    """A GPU's exp2 may be 2 ulp off. Here it is, upward for arguments above zero and downward for the others."""
    real = BUILDER.create_exp2

    def exp2(argument):
        if argument.data.dtype != np.float32:
            return real(argument)
        rounded = np.exp2(argument.data.astype(np.float64)).astype(np.float32)
        moved = (rounded.view(np.int32) + np.where(argument.data > 0, 2, -2).astype(np.int32)).view(np.float32)
        return interpreter.TensorHandle(
            np.where((rounded > 1e-37) & (rounded < 1e38), moved, rounded), argument.dtype.scalar
        )

    monkeypatch.setattr(BUILDER, "create_exp2", exp2)


def lopsided_errors(backend):
    """Every weight in the first half errs upward, and every one in the second downward."""
    row = torch.cat([torch.full((1024,), 0.01), torch.full((1024,), -0.01)])
    hairs = (-2e-7, -8e-8, -3e-8, -1e-11, 1e-11, 3e-8, 8e-8, 2e-7)
    return agrees(backend, row.expand(8, -1), uniforms=near_edges(row, hairs))


def dead_heat(backend):
    """The two tokens of one block with the least noise lead the race, 1e-9 apart, in each order."""
    noise = exponentials(KEYS, torch.arange(8), 0, 300).log()
    leaders = noise[:, :64].topk(2, largest=False).indices
    lead = noise.gather(1, leaders) + 1e-9 * f64(1, -1) * f64(1, -1).repeat(4)[:, None]
    return agrees(backend, torch.full_like(noise, -math.inf).scatter(1, leaders, lead), SamplingParams(gumbel=True))


def top_p_by_a_hair(backend):
    """As in `lopsided_errors`, the weights above the cutoff err one way and those below it the other."""
    row = torch.cat([torch.full((512,), 0.01), torch.full((512,), -0.01)])
    edge = row.double().softmax(0)[:512].sum()
    params = SamplingParams(top_p=PerRow(edge + f64(-1e-11, 1e-11), 1))
    return agrees(backend, row.expand(2, -1), params, uniforms=f64(0.9, 0.9))


def far_from_zero(backend):
    """Here x * rate has no fraction left in float32."""
    return agrees(backend, 3e7 + 2.0 * torch.randint(3, (4, 600), generator=rng()))


def tempered_weights(backend):
    return agrees(backend, mixed_weights(4, 600), SamplingParams(weights=True, temperature=3.0))


def canvas_beyond_float32(backend):
    """The float32 sums of these rows are no numbers, but their log-probabilities are."""
    logits = 1e37 * torch.randint(30, 32, (4, 600), generator=rng())
    return agrees(backend, logits, scores=Scores.RAW, canvas=canvas_of(torch.zeros(4, dtype=torch.int64), 0))


def nearly_certain_margins(backend):
    return selects_alike(backend, torch.tensor([[40.0, 0], [42, 0]]), Rule(Rank.MARGIN), Window(2, 1))


def exact_ties(backend):
    return selects_alike(backend, torch.zeros(4, 3), Rule(), Window(4, 2))


def on_the_threshold(backend):
    rule = Rule(limit=Limit.THRESHOLD, value=(1 + 1e-13) / 3)
    return selects_alike(backend, torch.zeros(2, 3), rule, Window(2, 1))


def threshold_by_a_hair(backend):
    """Each sequence has a sure row, and one that is near the threshold and near no other row."""
    logits = near_ties(8).repeat_interleave(2, 0)
    logits[::2, 0] = 30
    threshold = exact_draws(logits).stats.logprob[1::2].exp().mean().item()
    return selects_alike(backend, logits, Rule(limit=Limit.THRESHOLD, value=threshold), Window(2, 1))


def entropy_bound_by_a_hair(backend):
    """The bound is met or missed by the errors of rows that are far from the cut."""
    logits = near_ties(4) * torch.tensor([[1.0], [1.1], [1.2], [1.3]])
    spent = exact_draws(logits).stats.entropy[1:].sum().item()
    rules = [Rule(Rank.ENTROPY, Limit.ENTROPY_BOUND, spent + hair) for hair in (-1e-10, 1e-10)]
    return all(selects_alike(backend, logits, rule, Window(4, 1)) for rule in rules)


def entropy_bound_over_two_tiles(backend):
    logits = torch.zeros(1100, 2)
    rule = Rule(Rank.ENTROPY, Limit.ENTROPY_BOUND, 1050.5 * math.log(2))
    return selects_alike(backend, logits, rule, Window(1100, 1), drawn=exact_draws(logits))


#: A site -> a faulty statement for it, and the case that tells the two apart.
FAULTS = {
    "sum-error": ("SUM_ERROR = tl.constexpr(2.0**-24)", lopsided_errors),
    "race-slack": ("RACE_SLACK = tl.constexpr(-1.0)", dead_heat),
    "mass-error": ("MASS_ERROR = tl.constexpr(2.0**-24)", top_p_by_a_hair),
    "range-of-sums": ("holds = rate > 0", far_from_zero),
    "untempered-weights": ("holds = tilt.temperature > 0", tempered_weights),
    "final-on-canvas": ("write_canvas(call.canvas, row.place, row.live, token, logprob)", canvas_beyond_float32),
    "margin-deficit": ("margin_deficit = 1.0 - margin", nearly_certain_margins),
    "leftmost-wins": ("wins = tl.where(rival_key == key, rivals > positions, rival_key > key)", exact_ties),
    "limit-slack": ("WITH_SLACK = tl.constexpr(1.0)", on_the_threshold),
    "redo-in-doubt": ("pass", cut_among_near_ties),
    "score-error": ("SCORE_ERROR = tl.constexpr(1e-9)", cut_among_near_ties),
    "may-fall": ("may_fall = ranks >= last_in", cut_among_near_ties),
    "may-rise": ("may_rise = ranks <= first_out", cut_among_near_ties),
    "count-in-doubt": ("count_in_doubt = most < 0", threshold_by_a_hair),
    "sum-in-doubt": ("sum_in_doubt = most < 0", entropy_bound_by_a_hair),
    "entropy-carried": ("pass", entropy_bound_over_two_tiles),
}


@pytest.mark.parametrize("site", FAULTS)
def test_each_guard_of_exactness_is_needed_and_enough(worst_exp2, tmp_path, site):
    statement, case = FAULTS[site]
    assert case(Triton())
    assert not case(mutant(tmp_path, site, statement)())


@pytest.fixture
def queued(monkeypatch):
    """How many rows each program hands to float64."""
    counts = []
    real = BUILDER.create_atomic_rmw

    def count(operation, pointer, value, mask, semantics, scope):
        if "RELAXED" in str(semantics):
            counts.append(int(value.data.sum()))
        return real(operation, pointer, value, mask, semantics, scope)

    monkeypatch.setattr(BUILDER, "create_atomic_rmw", count)
    return counts


def test_few_rows_are_redone(queued):
    """Catches a bound so loose, or a fast path so broken, that float64 does all the work and hides it."""
    for dtype in (torch.bfloat16, torch.float64):
        logits = mixed_logits(7, 2000, dtype)
        assert agrees(Triton(), logits, scores=Scores.RAW)
    assert agrees(Triton(), mixed_weights(7, 2000), SamplingParams(weights=True))
    assert queued == []
    assert agrees(Triton(), torch.zeros(2, 2048), uniforms=f64(0.5, 0.3))
    assert queued == [1]


def test_only_candidates_near_the_cut_are_redone(queued):
    logits = torch.cat([near_ties(3), 1.5 * near_ties(2), 0.5 * near_ties(2)])
    assert selects_alike(Triton(), logits, Rule(), Window(7, 2))
    assert queued == []
    assert selects_alike(Triton(), logits, Rule(), Window(7, 3))
    assert queued == [3]


@pytest.mark.parametrize(
    "params",
    [SamplingParams(temperature=0.2, top_p=0.95), SamplingParams(top_p=0.9), SamplingParams(top_k=3)],
    ids=["cold", "p", "k"],
)
def test_the_search_reads_only_the_tiles_that_can_hold_the_cutoff(monkeypatch, params):
    logits = torch.randn(1, 60_000, generator=rng())
    logits[0, [5, 2000, 2001, 3000]] = torch.tensor([16.0, 15.8, 13.5, 15.0])
    counts, real = [], BUILDER.create_masked_load

    def load(pointers, mask, *rest):
        offsets = pointers.data.astype(np.int64) - logits.data_ptr()
        counts.append((mask.data & (offsets >= 0) & (offsets < logits.nbytes)).sum())
        return real(pointers, mask, *rest)

    monkeypatch.setattr(BUILDER, "create_masked_load", load)
    assert agrees(Triton(), logits, params)
    assert sum(counts) < 2.4 * logits.numel()  # The two scans, and a tile for each pass.


def test_a_selection_allocates_twice_and_runs_no_other_op():
    ops = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            ops.append(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    rows = Rows(mixed_logits(4, 300).view(2, 2, 300).transpose(0, 1), 4)
    params = SamplingParams(exclude=(7,), top_k=5, allowed=torch.ones(300, dtype=torch.bool).expand(2, 2, 300))
    request = Request(Scores.PROCESSED, canvas_of(torch.full((2, 2), 7), 7))
    with Recorder():
        Triton().select(rows, params, KEYS, request, Rule(counted=7), Window(2, 1), None)
    assert ops == ["empty", "new_empty"]
