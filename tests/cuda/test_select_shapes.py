"""A selection's launches: every width of block and kind of storage, any grid and batching, and a fixed sequence."""

import functools
import math
import random

import pytest
import torch

from mdm_kernels._core.kernels import Drawn, Limit, Rank, Request, Rows, RowStats, Rule, Scores, Window
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.params import SamplingParams
from tests.conformance.kernel_calls import assert_canvases_close, canvas_of
from tests.cuda.calls import KEYS
from tests.rows import DTYPES, mixed_logits, rng
from tests.targets import REFERENCE

GREEDY = SamplingParams(temperature=0.0)
RULE = Rule()


def select(backend, rows, window, rule=RULE, params=GREEDY, scores=Scores.RAW, drawn=None):
    """The results, and a canvas that had a mask at all but every tenth place."""
    canvas = canvas_of(torch.where(torch.arange(rows.size) % 10 == 9, 0, 2**26), 2**26)
    return backend.select(rows, params, KEYS, Request(scores, canvas), rule, window, drawn), canvas


def assert_is_reference(backend, *arguments, **options):
    selected, canvas = select(backend, *arguments, **options)
    expected, expected_canvas = select(REFERENCE.kernels, *arguments, **options)
    assert torch.equal(selected.table, expected.table)
    assert_canvases_close(canvas, expected_canvas)
    return selected, canvas


def close_rows(count, vocabulary):
    """Shuffled copies of one row. Each has a faint token of its own, which float32 cannot tell from the others'."""
    rows = torch.randn(vocabulary, generator=rng()).repeat(count, 1)
    rows[:, 0] = 6
    rows[:, 1] = (torch.randperm(count, generator=rng()) + 1.0).log() - 13
    return torch.stack([row[torch.randperm(vocabulary, generator=rng(n))] for n, row in enumerate(rows)])


@pytest.mark.parametrize("width", [1, 2, 31, 32, 33, 64, 100, 512, 513, 1025, 4096, 4097, 70_000])
def test_every_size_of_block_and_both_places_to_sort(emulated, width):
    """Catches a pair that the network misses, a scan that drops a round, and an index that outgrows 16 bits."""
    sequences = 40 if width < 64 else 2
    size = sequences * width
    table = torch.zeros(len(RowStats._fields), size, dtype=torch.float64)
    drawn = Drawn(torch.randint(-1, 20, (size,), generator=rng()), table, False)
    drawn.stats.logprob.copy_(torch.randint(0, 50, (size,), generator=rng(1)) / -16)
    drawn.stats.entropy.uniform_(generator=rng(2))
    window = Window(width, PerRow(torch.arange(sequences) * width // sequences, 1))
    rows = Rows(torch.empty(1, 20).expand(size, -1), size)
    for rule in [Rule(limit=Limit.ENTROPY_BOUND, value=width / 7, last=(0, 4)), Rule(limit=Limit.THRESHOLD, value=0.4)]:
        assert_is_reference(emulated(1), rows, window, rule, drawn=drawn)


def test_near_ties_in_a_window_that_is_sorted_in_the_workspace(emulated):
    window = Window(4200, 5, torch.arange(4200) % 300 == 298)
    assert_is_reference(emulated(), Rows(close_rows(14, 300), 4200, picks=torch.arange(4200) // 300), window)


@pytest.mark.parametrize(
    "params", [GREEDY, SamplingParams(temperature=0.0, top_p=1 - 1e-12, top_k=2099)], ids=["plain", "filtered"]
)
def test_no_bit_depends_on_the_grid_the_batching_or_what_the_workspace_held(emulated, params):
    """The cut falls among near ties, so that rows of every batch are redone."""
    logits = close_rows(18, 2100)
    arguments = Rows(logits, 18), Window(6, 3), Rule(scores=Scores.FILTERED), params, Scores.FILTERED
    expected = assert_is_reference(emulated(132), *arguments)
    for backend in [emulated(1), emulated(2, workspace_limit=500), emulated(2, workspace_limit=1)]:
        backend.garbage = 0x7FE0 << 48
        torch.testing.assert_close(select(backend, *arguments), expected, rtol=0, atol=0)


def test_only_the_rows_in_doubt_are_redone(emulated):
    """A row that was redone has a float64 log-probability on the canvas."""
    logits = close_rows(8, 1100)
    logits[:3, 0] = 9 + torch.arange(3.0)
    arguments = Rows(logits, 8), Window(8, 5)
    _, canvas = assert_is_reference(emulated(), *arguments)
    errors = (canvas.logprobs - select(REFERENCE.kernels, *arguments)[1].logprobs).abs()
    assert (errors[:3] > 1e-11).all()
    assert (errors[3:] < 1e-13).all()


@pytest.mark.parametrize(
    ("vocabulary", "rule", "scores", "launches"),
    [
        (50, Rule(), Scores.RAW, 2),
        (300, Rule(), Scores.RAW, 4),
        (300, Rule(), Scores.PROCESSED, 7),
        (300, Rule(Rank.RANDOM, scores=Scores.NONE), Scores.NONE, 3),
        (300, Rule(limit=Limit.ENTROPY_BOUND, value=1.0), Scores.RAW, 2),
    ],
)
def test_the_launches_do_not_depend_on_the_data(emulated, vocabulary, rule, scores, launches):
    """Otherwise a CUDA graph would replay the wrong ones."""
    backend = emulated()
    shapes = [
        backend.shapes_of(functools.partial(select, backend, Rows(logits, 8), Window(4, 2), rule, scores=scores))
        for logits in (close_rows(8, vocabulary), mixed_logits(8, vocabulary), torch.full((8, vocabulary), math.nan))
    ]
    assert shapes[0] == shapes[1] == shapes[2]
    assert len(shapes[0]) == launches


def random_case(seed):
    pick = random.Random(seed).choice
    width = pick([1, 3, 8, 35])
    size = width * pick([1, 2])
    vocabulary = pick([7, 200, 300, 1100])
    logits = pick([close_rows, functools.partial(mixed_logits, seed=seed)])(size, vocabulary).to(pick(DTYPES))
    rank = pick(list(Rank))
    limit = pick(list(Limit) if rank in (Rank.PROBABILITY, Rank.MARGIN) else [Limit.NONE, Limit.ENTROPY_BOUND])
    rule = Rule(rank, limit, pick([0.1, 0.5, 0.9]) * (1 if limit == Limit.THRESHOLD else 9))
    rule = rule._replace(scores=pick([Scores.RAW, Scores.FILTERED]), last=pick([(), range(0, vocabulary, 3)]))
    if rank != Rank.RANDOM:
        rule = rule._replace(round_to=pick([-1, -1, 0, 1, 2, 3]))
    params = SamplingParams(temperature=pick([0.0, 0.7]), top_k=pick([0, 0, 5]), gumbel=pick([False, True]))
    return Rows(logits, size), Window(width, pick([0, 1, width // 2])), rule, params, pick(list(Scores))


def test_options_in_random_combination(emulated):
    for seed in range(150):
        assert_is_reference(emulated(1 + seed % 3, workspace_limit=2 ** (8 + seed % 7)), *random_case(seed))
