"""Shapes that the conformance suite's small inputs do not reach, reached by shrinking the emulated GPU."""

import ctypes
import functools
import math
import random
import types

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels.backends._interface import MAX_ROWS, MAX_VOCABULARY, Law, Rows, Scores, Stream
from tests.rows import DTYPES, assert_scores_close, mixed_logits, mixed_weights, rng
from tests.targets import REFERENCE

STREAM = Stream(5, None, MAX_ROWS, 1)
LAWS = [Law(temperature=0.9), Law(gumbel=True, exclude=(3, 4)), Law(top_k=300, top_p=0.87), Law(temperature=0.0)]


def draw(backend, values, law, scores=Scores.RAW, picks=None, uniforms=None):
    rows = Rows(values, len(values if picks is None else picks), picks)
    return backend.draw(rows, law, STREAM, uniforms, scores, False)


def assert_is_reference(backend, values, law, scores=Scores.RAW, **more):
    actual, expected = (draw(kernels, values, law, scores, **more) for kernels in (backend, REFERENCE.kernels))
    assert actual.tokens.tolist() == expected.tokens.tolist()
    if scores:
        assert_scores_close(mk.Draw(actual.tokens, *actual.scores), mk.Draw(expected.tokens, *expected.scores))
    return actual


def assert_same_bits(first, second):
    assert torch.equal(first.tokens, second.tokens)
    torch.testing.assert_close(first.scores, second.scores, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("law", LAWS, ids=list("abcd"))
def test_no_bit_depends_on_the_grid_or_the_batching(emulated, law):
    """Catches a tile lost between spans, a row lost between batches, and a sum whose order follows the schedule."""
    logits = mixed_logits(23, 11000, torch.bfloat16)
    uniforms = torch.rand(23, dtype=torch.float64, generator=rng())
    uniforms[::5] = 0  # Never certified, so every batch has a redo.
    expected = assert_is_reference(emulated(132), logits, law, uniforms=uniforms)
    for backend in [emulated(1), emulated(3), emulated(2, workspace_limit=2000), emulated(2, workspace_limit=1)]:
        assert_same_bits(draw(backend, logits, law, uniforms=uniforms), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocabulary", [100, 3100])
def test_no_bit_depends_on_alignment(emulated, dtype, vocabulary):
    """Catches a wrong shift for any of the offsets that a row can have in a 16-byte vector."""
    logits, buffer = mixed_logits(2, vocabulary, dtype), torch.full((2, 3200), math.nan, dtype=dtype)
    for law in LAWS[:2]:
        expected = assert_is_reference(emulated(), logits, law)
        for offset in range(8):
            view = buffer.fill_(math.nan)[:, offset : offset + vocabulary].copy_(logits)
            assert_same_bits(draw(emulated(), view, law), expected)


@pytest.mark.parametrize("law", LAWS, ids=list("abcd"))
@pytest.mark.parametrize("vocabulary", [40, 2100])
def test_a_few_rows_among_many_that_are_skipped(emulated, law, vocabulary):
    """Catches a row that is lost, or a result left unwritten, when a warp tests several rounds of 32 items."""
    picks = torch.full((3000,), -1)
    picks[[0, 31, 32, 777, 2048, 2999]] = torch.arange(6)
    law = law._replace(top_k=min(law.top_k, 30))
    assert_is_reference(emulated(1), mixed_logits(6, vocabulary), law, picks=picks)


def dirtied(backend, fill):
    """Make `backend` find `fill` in its workspace and results. Returns a list that gets each workspace's size."""
    native, sizes = backend._native, []

    def launch(queue, rows, law, stream, rest):
        size, (tokens, table, _, workspace, room) = rows[3], rest[3:]
        for address, words in [(tokens, size), (table, 3 * size), (workspace, room // 8)]:
            if address:
                torch.frombuffer((ctypes.c_int64 * words).from_address(address), dtype=torch.int64).fill_(fill)
        sizes.append(room)
        native.draw(queue, rows, law, stream, rest)

    backend._native = types.SimpleNamespace(draw=launch, workspace_per_row=native.workspace_per_row)
    return sizes


@pytest.mark.parametrize("fill", [-2, 0x7FE0 << 48], ids=["undecided or NaN", "huge"])
@pytest.mark.parametrize("law", LAWS, ids=list("abcd"))
def test_nothing_is_read_before_it_is_written(emulated, law, fill):
    """Catches a kernel that counts on fresh memory, as the host's often is and PyTorch's GPU allocator's is not."""
    backend, logits = emulated(), mixed_logits(5, 2100)
    logits[1, 7], logits[2], logits[3, 1024:] = math.nan, -math.inf, -math.inf
    dirtied(backend, fill)
    for values in [logits, logits.double()]:
        assert_is_reference(backend, values, law, picks=torch.tensor([0, -1, 1, 2, 3, -1, 4]))


def test_the_workspace_keeps_to_its_cap_at_the_largest_vocabulary(emulated):
    """Catches a workspace that is sized for every row, which here would be 2 MiB for each."""
    backend = emulated(1)
    sizes = dirtied(backend, -2)
    drawn = draw(backend, torch.zeros(1, 1).expand(1, MAX_VOCABULARY), Law(), picks=torch.full((40,), -1))
    assert drawn.tokens.tolist() == [-1] * 40
    assert 0 < sizes[0] <= backend.workspace_limit


@pytest.mark.parametrize("vocabulary", [8, 9, 16, 17, 32, 64, 65, 128, 129, 256])
def test_every_team_width(emulated, vocabulary):
    """Catches a shuffle that crosses into the next team, or a team that follows its neighbour's temperature."""
    temperatures = torch.tensor([1.0, 0.0, 0.5]).double().repeat(15)
    logits = mixed_logits(45, vocabulary)
    logits[7, 0] = math.nan
    for law in [Law(), Law(gumbel=True, top_k=5, top_p=0.77), Law(top_p=0.77, drop_crossing=True)]:
        assert_is_reference(emulated(1), logits, law._replace(temperatures=temperatures), Scores.PROCESSED)


@pytest.mark.parametrize("tiles", range(1, 13))
def test_a_draw_from_long_rows_is_resident_at_once_on_a_t4(emulated, tiles):
    """These grids are sized to stay on the GPU together. A T4's multiprocessor holds the least of any target's."""
    backend, logits = emulated(1), mixed_logits(20, 1024 * tiles, torch.bfloat16)
    for law, picks in [(Law(top_p=0.9), None), (Law(top_k=5, gumbel=True), torch.arange(20))]:
        shapes = backend.shapes_of(functools.partial(draw, backend, logits, law, picks=picks))
        assert len(shapes) >= 5
        for blocks, threads, shared_bytes in shapes:
            assert blocks <= 16
            assert blocks * threads <= 1024
            assert blocks * math.ceil(shared_bytes / 256) * 256 <= 64 * 1024


def test_more_short_rows_than_the_grid_holds(emulated):
    assert_is_reference(emulated(1), mixed_logits(500, 50), Law(), Scores.NONE)


@pytest.mark.parametrize("law", LAWS[:3], ids=list("abc"))
def test_rows_longer_than_one_round_of_summaries(emulated, law):
    """Past 131,072 tokens the decision takes several rounds, and past 360,448 all the filter's live bits are shared."""
    assert_is_reference(emulated(), mixed_logits(2, 370_000, seed=5), law)


def test_offsets_past_32_bits(emulated):
    """The pages between the rows are never touched, so they take no memory."""
    stride, vocabulary = 2**31 + 3, 1500
    try:
        buffer = torch.empty(stride + vocabulary, dtype=torch.bfloat16)
    except RuntimeError:
        pytest.skip("cannot reserve 4 GiB of address space")
    logits = buffer.as_strided((2, vocabulary), (stride, 1)).copy_(mixed_logits(2, vocabulary))
    assert_is_reference(emulated(), logits, Law())
    assert_is_reference(emulated(), logits.T[:5], Law(gumbel=True))
    x = torch.full((2, 1), vocabulary)
    arguments = x, logits[:, None], vocabulary, None, 1, Law(), STREAM
    assert torch.equal(emulated().first_hitting_step(*arguments).x, REFERENCE.kernels.first_hitting_step(*arguments).x)


@pytest.mark.parametrize(("batch", "length", "width"), [(70, 20, 20), (3, 1500, 1200)])
def test_choosing_in_several_rounds(emulated, batch, length, width):
    """More sequences than blocks, and more slots than threads."""
    x = (torch.rand(batch, length, generator=rng()) < 0.9).long()
    expected = REFERENCE.kernels.choose(x, 1, None, width, STREAM)
    assert torch.equal(emulated(1).choose(x, 1, None, width, STREAM), expected)


def random_case(seed):
    pick = random.Random(seed).choice
    vocabulary, weights = pick([3, 61, 200, 257, 1024, 1031, 2048, 3333, 9000]), pick([False, False, True])
    values = (mixed_weights if weights else mixed_logits)(pick([1, 4, 7]), vocabulary, pick(DTYPES), seed)
    if not weights and values.dtype != torch.float16:
        values[:, pick([slice(0), slice(1, None, 3), slice(vocabulary // 2)])] = pick([-1e30, -1e9, -math.inf])
    law = Law(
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
    return values, law, Scores.NONE if weights else pick(list(Scores))


@pytest.mark.parametrize("start", range(0, 300, 100))
def test_options_in_random_combination(emulated, start):
    """Catches options that are right alone and wrong together."""
    for seed in range(start, start + 100):
        assert_is_reference(emulated(1 + seed % 3), *random_case(seed))
