"""Shapes that the conformance suite's small inputs do not reach, reached by shrinking the emulated GPU."""

import functools
import math
import random

import pytest
import torch

from mdm_kernels._core.kernels import Choice, CoinFlips, Remask, Scores
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.limits import MAX_VOCABULARY
from mdm_kernels._core.params import SamplingParams
from mdm_kernels.backends import _native
from tests.cuda.calls import KEYS, assert_is_reference, draw
from tests.rows import DTYPES, f64, mixed_logits, mixed_weights, packed, rng
from tests.targets import REFERENCE

PARAMS = [
    SamplingParams(temperature=0.9),
    SamplingParams(gumbel=True, exclude=(3, 4)),
    SamplingParams(top_k=300, top_p=0.87),
    SamplingParams(temperature=0.0),
]


def assert_same_bits(first, second):
    assert torch.equal(first.tokens, second.tokens)
    torch.testing.assert_close(first.table, second.table, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("params", PARAMS, ids=list("abcd"))
def test_no_bit_depends_on_the_grid_or_the_batching(emulated, params):
    """Catches a tile lost between spans, a row lost between batches, and a sum whose order follows the schedule."""
    logits = mixed_logits(23, 11000, torch.bfloat16)
    uniforms = torch.rand(23, dtype=torch.float64, generator=rng())
    uniforms[::5] = 0  # Never certified, so every batch has a redo.
    expected = assert_is_reference(emulated(132), logits, params, uniforms=uniforms)
    for backend in [emulated(1), emulated(3), emulated(2, workspace_limit=2000), emulated(2, workspace_limit=1)]:
        assert_same_bits(draw(backend, logits, params, uniforms=uniforms), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocabulary", [100, 3100])
def test_no_bit_depends_on_alignment(emulated, dtype, vocabulary):
    """Catches a wrong shift for any of the offsets that a row can have in a 16-byte vector."""
    logits, buffer = mixed_logits(2, vocabulary, dtype), torch.full((2, 3200), math.nan, dtype=dtype)
    for params in PARAMS[:2]:
        expected = assert_is_reference(emulated(), logits, params)
        for offset in range(8):
            view = buffer.fill_(math.nan)[:, offset : offset + vocabulary].copy_(logits)
            assert_same_bits(draw(emulated(), view, params), expected)


@pytest.mark.parametrize("vocabulary", [100, 3101])
def test_no_bit_depends_on_the_alignment_or_the_form_of_a_mask(emulated, vocabulary):
    """Catches a wrong shift for any offset in an 8-byte word, and a flag that counts only if its byte is 1."""
    allowed = torch.rand(2, vocabulary, generator=rng()) < 0.5
    logits = mixed_logits(2, vocabulary).masked_fill(~allowed, math.nan)
    expected = assert_is_reference(emulated(), logits, SamplingParams(allowed=packed(allowed)))
    flags = allowed * torch.randint(1, 256, allowed.shape, dtype=torch.uint8, generator=rng(1))
    for offset in range(8):
        view = torch.ones(2, 3200, dtype=torch.uint8)[:, offset : offset + vocabulary].copy_(flags)
        assert_same_bits(draw(emulated(), logits, SamplingParams(allowed=view.view(torch.bool))), expected)


@pytest.mark.parametrize("params", PARAMS, ids=list("abcd"))
@pytest.mark.parametrize("vocabulary", [40, 2100])
def test_a_few_rows_among_many_that_are_skipped(emulated, params, vocabulary):
    """Catches a row that is lost, or a result left unwritten, when a warp tests several rounds of 32 items."""
    places = torch.full((3000,), -1)
    places[[0, 31, 32, 777, 2048, 2999]] = torch.arange(6)
    params = params._replace(top_k=min(params.top_k, 30))
    assert_is_reference(emulated(1), mixed_logits(6, vocabulary), params, places=places)


class TorchWithGarbage:
    """`torch`, but a new result holds `fill` in each 8 bytes."""

    def __init__(self, fill):
        self.fill = fill

    def __getattr__(self, name):
        return getattr(torch, name)

    def empty(self, *shape, dtype, device):
        return torch.full(shape, self.fill, device=device).view(dtype)


@pytest.mark.parametrize("fill", [-2, 0x7FE0 << 48], ids=["undecided or NaN", "huge"])
@pytest.mark.parametrize("params", PARAMS, ids=list("abcd"))
def test_nothing_is_read_before_it_is_written(emulated, monkeypatch, params, fill):
    """Catches a kernel that counts on fresh memory, as the host's often is and PyTorch's GPU allocator's is not."""
    backend, logits = emulated(), mixed_logits(5, 2100)
    logits[1, 7], logits[2], logits[3, 1024:] = math.nan, -math.inf, -math.inf
    backend.garbage = fill
    monkeypatch.setattr(_native, "torch", TorchWithGarbage(fill))
    for values in [logits, logits.double()]:
        assert_is_reference(backend, values, params, places=torch.tensor([0, -1, 1, 2, 3, -1, 4]))


def test_the_workspace_keeps_to_its_cap_at_the_largest_vocabulary(emulated):
    """Catches a workspace that is sized for every row, which here would be 2 MiB for each."""
    backend = emulated(1)
    drawn = draw(backend, torch.zeros(1, 1).expand(1, MAX_VOCABULARY), SamplingParams(), places=torch.full((40,), -1))
    assert drawn.tokens.tolist() == [-1] * 40
    assert 0 < len(backend.workspace) <= backend.workspace_limit


@pytest.mark.parametrize("vocabulary", [8, 9, 16, 17, 32, 64, 65, 128, 129, 256])
def test_every_team_width(emulated, vocabulary):
    """Catches a shuffle that crosses into the next team, or a team that follows its neighbour's options."""
    temperatures = PerRow(f64(1.0, 0.0, 0.5).repeat(15), 1)
    mixed = SamplingParams(top_k=PerRow(torch.arange(45) % 4, 1), top_p=PerRow(f64(1, 0.6, 0.9, 1, 0).repeat(9), 1))
    logits = mixed_logits(45, vocabulary)
    logits[7, 0] = math.nan
    for params in [
        SamplingParams(),
        SamplingParams(gumbel=True, top_k=5, top_p=0.77),
        SamplingParams(top_p=0.77, drop_crossing=True),
        mixed,
    ]:
        for scores in [Scores.PROCESSED, Scores.FILTERED]:
            assert_is_reference(emulated(1), logits, params._replace(temperature=temperatures), scores)


@pytest.mark.parametrize("tiles", range(1, 13))
def test_a_draw_from_long_rows_is_resident_at_once_on_a_t4(emulated, tiles):
    """These grids are sized to stay on the GPU together. A T4's multiprocessor holds the least of any target's."""
    backend, logits = emulated(1), mixed_logits(20, 1024 * tiles, torch.bfloat16)
    for params, places in [(SamplingParams(top_p=0.9), None), (SamplingParams(top_k=5, gumbel=True), torch.arange(20))]:
        shapes = backend.shapes_of(functools.partial(draw, backend, logits, params, places=places))
        assert len(shapes) >= 4
        for blocks, threads, shared_bytes in shapes:
            assert blocks <= 16
            assert blocks * threads <= 1024
            assert blocks * math.ceil(shared_bytes / 256) * 256 <= 64 * 1024


def test_more_short_rows_than_the_grid_holds(emulated):
    assert_is_reference(emulated(1), mixed_logits(500, 50), SamplingParams(), Scores.NONE)


@pytest.mark.parametrize("params", PARAMS[:3], ids=list("abc"))
def test_rows_longer_than_one_round_of_summaries(emulated, params):
    """Past 131,072 tokens the decision takes several rounds, and past 360,448 all the filter's live bits are shared."""
    assert_is_reference(emulated(), mixed_logits(2, 370_000, seed=5), params)


def test_offsets_past_32_bits(emulated):
    """The pages between the rows are never touched, so they take no memory."""
    stride, vocabulary = 2**31 + 3, 1500
    try:
        buffer = torch.empty(stride + vocabulary, dtype=torch.bfloat16)
    except RuntimeError:
        pytest.skip("cannot reserve 4 GiB of address space")
    logits = buffer.as_strided((2, vocabulary), (stride, 1)).copy_(mixed_logits(2, vocabulary))
    assert_is_reference(emulated(), logits, SamplingParams())
    assert_is_reference(emulated(), logits.T[:5], SamplingParams(gumbel=True))
    allowed = buffer.view(torch.bool).as_strided((2, vocabulary), (stride + 2**30, 1), 4000)
    allowed.copy_(torch.rand(2, vocabulary, generator=rng()) < 0.5)
    assert_is_reference(emulated(), logits, SamplingParams(allowed=allowed))


@pytest.mark.parametrize(("batch", "length", "width"), [(70, 20, 20), (3, 1500, 1200)])
def test_choosing_in_several_rounds(emulated, batch, length, width):
    """More sequences than blocks, and more slots than threads."""
    x = (torch.rand(batch, length, generator=rng()) < 0.9).long()
    choice = Choice(x, 1, width, width)
    assert torch.equal(emulated(1).choose(choice, KEYS), REFERENCE.kernels.choose(choice, KEYS))


def test_more_coin_flips_than_the_grid_has_threads(emulated):
    x = (torch.rand(3, 1501, generator=rng()) < 0.5).long()
    flips = CoinFlips(x, 1, f64(0.9, 0.5, 0.3), f64(0.5, 0.4, 0.0), Remask.RESCALE, 0.5, None)
    own = flips._replace(x=x.clone())
    assert torch.equal(emulated(1).flip_coins(own, KEYS), REFERENCE.kernels.flip_coins(flips, KEYS))
    assert torch.equal(own.x, flips.x)


def random_case(seed):
    pick = random.Random(seed).choice
    vocabulary, weights = pick([3, 61, 200, 257, 1024, 1031, 2048, 3333, 9000]), pick([False, False, True])
    values = (mixed_weights if weights else mixed_logits)(pick([1, 4, 7]), vocabulary, pick(DTYPES), seed)
    if not weights and values.dtype != torch.float16:
        values[:, pick([slice(0), slice(1, None, 3), slice(vocabulary // 2)])] = pick([-1e30, -1e9, -math.inf])
    params = SamplingParams(
        weights=weights,
        temperature=pick([1.0, 1.0, 0.0, 0.31, 2.7, 1e-3, 1e-7, 1e25]),
        exclude=tuple(pick([(), (vocabulary - 1,), range(1, vocabulary // 2), range(0, vocabulary - 1, 7)])),
        top_k=pick([0, 0, 1, 2, vocabulary // 9, vocabulary - 1]),
        top_p=pick([1.0, 1.0, 0.3141592, 0.9512347]),
        min_p=pick([0.0, 0.0, 0.0123]),
        top_p_first=pick([False, True]),
        drop_crossing=pick([False, True]),
        gumbel=pick([False, True]),
        noise_floor=pick([0.0, 0.0, 6e-8, 0.37]),
    )
    allowed = torch.rand(values.shape, generator=rng(seed)) < 0.7
    params = params._replace(allowed=pick([None, None, allowed, packed(allowed)]))
    for field, others in {"temperature": [0.0, 1.0], "top_k": [0, 3], "top_p": [1.0, 0.7], "min_p": [0.0, 0.1]}.items():
        if pick([False, False, True]):
            each = [pick([getattr(params, field), *others]) for _ in values]
            params = params._replace(**{field: PerRow(torch.tensor(each) if field == "top_k" else f64(*each), 1)})
    return values, params, Scores.NONE if weights else pick(list(Scores))


@pytest.mark.parametrize("start", range(0, 300, 100))
def test_options_in_random_combination(emulated, start):
    """Catches options that are right alone and wrong together."""
    for seed in range(start, start + 100):
        assert_is_reference(emulated(1 + seed % 3), *random_case(seed))
