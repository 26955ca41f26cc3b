"""The kernel of confidence decoding gives the reference's choice, and writes it."""

import math

import pytest
import torch

from mdm_kernels._core.kernels import Drawn, Limit, Outcome, Rank, Request, Rows, RowStats, Rule, Scores, Window
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.limits import DTYPES, FORMATS
from mdm_kernels._core.params import SamplingParams
from mdm_kernels._core.rng import RngKeys
from tests.conformance.kernel_calls import UNTOUCHED, all_rows, assert_select_agrees, canvas_of, draw, spread_out
from tests.rows import f64, mixed_logits, rng
from tests.targets import REFERENCE

GREEDY = SamplingParams(temperature=0.0)
BFLOAT16 = FORMATS[torch.bfloat16]
RULES = {
    "probability": Rule(),
    "margin": Rule(Rank.MARGIN),
    "entropy": Rule(Rank.ENTROPY),
    "random": Rule(Rank.RANDOM, scores=Scores.NONE),
    "threshold": Rule(limit=Limit.THRESHOLD, value=0.3),
    "threshold of 0": Rule(limit=Limit.THRESHOLD, value=0.0),
    "threshold of 1": Rule(limit=Limit.THRESHOLD, value=1.0, round_to=BFLOAT16),
    "margin threshold": Rule(Rank.MARGIN, Limit.THRESHOLD, 0.2),
    "factor": Rule(limit=Limit.FACTOR, value=2.5),
    "margin factor": Rule(Rank.MARGIN, Limit.FACTOR, 2.5, round_to=FORMATS[torch.float16]),
    "entropy bound": Rule(Rank.ENTROPY, Limit.ENTROPY_BOUND, 2.0),
    "entropy bound by probability": Rule(Rank.PROBABILITY, Limit.ENTROPY_BOUND, 2.0),
    "entropy bound at random": Rule(Rank.RANDOM, Limit.ENTROPY_BOUND, 2.0),
    "rounded entropy bound": Rule(Rank.ENTROPY, Limit.ENTROPY_BOUND, 2.0, round_to=BFLOAT16),
    "filtered": Rule(scores=Scores.FILTERED),
    "counted": Rule(limit=Limit.THRESHOLD, value=0.3, counted=1),
    "last": Rule(limit=Limit.THRESHOLD, value=0.1, last=(0, 2, 3, 5, 7, 11, 13, 200, 300)),
}
each_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)


def of_all_confidences(rows, vocabulary, dtype=torch.float32):
    logits = torch.randn(rows, vocabulary, generator=rng()) * 14 * torch.rand(rows, 1, generator=rng(1))
    logits[::2, :16] *= 2  # So that the rules' own ids are often the likeliest.
    return logits.to(dtype)


def two_tokens(*chances):
    """Rows whose first token has these chances."""
    return torch.stack([f64(*chances), 1 - f64(*chances)], 1).log().float()


@each_rule
@pytest.mark.parametrize("vocabulary", [20, 700])
def test_each_rule(kernel, rule, vocabulary):
    batch, width = kernel.size((12, 19), (2, 4))
    rows = all_rows(of_all_confidences(batch * width, vocabulary, torch.bfloat16))
    canvas = canvas_of(torch.ones(batch, width, dtype=torch.int64), 1)
    canvas.tokens[0, 1] = 9
    params = SamplingParams(temperature=0.8, exclude=(1,))
    assert_select_agrees(kernel, rows, rule, Window(width, 2), params, canvas=canvas, scores=rule.scores)


def test_the_candidates_that_are_left_are_counted(target):
    flags = torch.tensor([1, 1, 1, 0, 0, 0, 1, 0, 1]).bool()
    window = Window(3, 1, flags, torch.full((3,), -7))
    rows = all_rows(two_tokens(0.6, 0.99, 0.7, *[0.99] * 6))
    target.run("select", rows, GREEDY, RngKeys(0), Request(), Rule(limit=Limit.THRESHOLD, value=0.9), window, None)
    assert window.left.tolist() == [2, -7, 0]


@each_rule
@pytest.mark.parametrize(("batch", "width"), [(70, 1), (5, 33), (2, 300), (1, 2500)])
def test_given_draws_in_narrow_and_wide_windows(kernel, rule, batch, width):
    """Catches a sort or a running sum that goes wrong across a warp, tile or block boundary. Many rows tie."""
    if kernel.slow and width > 33 and rule not in (RULES["factor"], RULES["entropy bound"], RULES["last"]):
        pytest.skip("three rules are enough for a stand-in")
    size = batch * width
    logits = of_all_confidences(size, 20)
    logits[::3] = logits[0].clone()
    logits[5::17] = math.nan
    rule = rule._replace(counted=-1, value=rule.value * (width / 9 if rule.limit > Limit.THRESHOLD else 1))
    drawn = draw(REFERENCE, all_rows(logits), scores=rule.scores)
    unread = Rows(torch.full((1, 20), math.nan).expand(size, -1), size)
    window = Window(width, PerRow(torch.arange(1, batch + 1) * width // 7, 1), torch.arange(size) % 11 != 3)
    canvas = canvas_of(torch.full((batch, width), 20), 20)
    assert_select_agrees(kernel, unread, rule, window, drawn=drawn, canvas=canvas, scores=rule.scores)


@pytest.mark.parametrize("name", ["probability", "factor", "entropy bound"])
def test_a_wide_window_of_long_rows(kernel, name):
    """Seven rows take turns, so the cut falls among ties."""
    size = kernel.size(3000, 40)
    rows = Rows(of_all_confidences(7, 300), size, picks=torch.arange(size) % 7)
    rule = RULES[name]._replace(value=RULES[name].value * size / 9)
    selected = assert_select_agrees(kernel, rows, rule, Window(size, size // 5), GREEDY)
    assert size // 5 <= selected.outcomes.sum() < size


def test_given_statistics_are_taken_as_they_are(target):
    table = torch.zeros(len(RowStats._fields), 4, dtype=torch.float64)
    table[0] = f64(-math.inf, -0.5, -0.5 + 1e-9, -math.inf)
    drawn = Drawn(torch.tensor([4, 5, 6, 7]), table, True)
    for count, outcomes in [(1, [0, 0, 1, 0]), (3, [1, 1, 1, 0])]:
        selected = assert_select_agrees(target, all_rows(torch.zeros(4, 300)), Rule(), Window(4, count), drawn=drawn)
        assert selected.table.tolist() == [[4, 5, 6, 7], outcomes]


@pytest.mark.parametrize("vocabulary", [2, 600])
@pytest.mark.parametrize(
    ("rule", "counts", "revealed"),
    [
        (Rule(), [-1, 0, 2, 2**40], [0, 0, 2, 3]),
        (Rule(limit=Limit.THRESHOLD, value=0.99), [-1, 0, 2, 2**40], [1, 1, 2, 3]),
        (Rule(limit=Limit.THRESHOLD, value=0.7), [-(2**40), 1, 2, 3], [2, 2, 2, 3]),
    ],
)
def test_each_sequence_has_its_own_count(target, vocabulary, rule, counts, revealed):
    rows = all_rows(spread_out(two_tokens(0.9, 0.8, 0.6), vocabulary).expand(4, 3, -1))
    selected = assert_select_agrees(target, rows, rule, Window(3, PerRow(torch.tensor(counts), 1)), GREEDY)
    assert selected.outcomes.view(4, 3).tolist() == [[rank < count for rank in range(3)] for count in revealed]


def test_a_factor_takes_the_largest_count_that_passes(target):
    """Here the limits are 0.5, 0.667, 0.75 and 0.8, so the fourth alone fails."""
    rows = all_rows(two_tokens(0.76, 0.79, 0.77, 0.78))
    selected = assert_select_agrees(target, rows, Rule(limit=Limit.FACTOR, value=1.0), Window(4, 1), GREEDY)
    assert selected.outcomes.tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize("vocabulary", [5, 600])
@pytest.mark.parametrize("rank", [Rank.PROBABILITY, Rank.RANDOM])
def test_only_candidates_are_read_and_an_invalid_one_is_passed_by(target, vocabulary, rank):
    """In order: skipped, not flagged, known, invalid and two good ones; then a sequence with no candidate."""
    logits = torch.full((3, vocabulary), math.nan)
    logits[1:] = mixed_logits(2, vocabulary)
    places = torch.tensor([-1, 7, 6, 4, 3, 1, *[-1] * 5, 0])
    rows = Rows(logits, 12, places, torch.tensor([2**40, 0, 0, 0, 1, 2, *[2**40] * 5, 0]))
    canvas = canvas_of(torch.tensor([[0, 9, 9, 9], [9, 9, 0, 9]]), 9)
    canvas.logprobs[0, 1] = math.nan
    keys = RngKeys(PerRow(torch.tensor([1, 2]), 4), 5, torch.arange(8).flip(0))
    window = Window(6, 6, torch.arange(8) != 7)
    selected = assert_select_agrees(target, rows, Rule(rank), window, keys=keys, canvas=canvas)
    assert selected.outcomes.tolist() == [0, 0, 0, Outcome.INVALID, 1, 1, *[0] * 6]
    assert (selected.tokens >= 0).tolist() == [0, 0, 0, 0, 1, 1, *[0] * 6]
    assert canvas.tokens.tolist() == [[0, selected.tokens[5], 9, selected.tokens[4]], [9, 9, 0, 9]]
    assert (canvas.order.view(-1) == canvas.call).nonzero()[:, 0].tolist() == [1, 3]
    assert canvas.logprobs.nan_to_num(9).tolist() == [[UNTOUCHED, 9, UNTOUCHED, 0], [9, *[UNTOUCHED] * 3]]


@pytest.mark.parametrize("vocabulary", [20, 700])
@pytest.mark.parametrize(
    ("rule", "wanted"),
    [
        (Rule(), {"scores": Scores.PROCESSED}),
        (Rule(), {"scores": Scores.PROCESSED, "force_float64": True}),
        (Rule(), {"scores": Scores.RAW, "force_float64": True}),
        (Rule(Rank.MARGIN, scores=Scores.FILTERED), {"scores": Scores.RAW}),
        (RULES["random"], {"scores": Scores.PROCESSED}),
        (RULES["counted"], {"scores": Scores.RAW}),
    ],
    ids=list("abcdef"),
)
def test_the_canvas_gets_the_scores_that_it_asks_for(target, vocabulary, rule, wanted):
    rows = all_rows(of_all_confidences(6, vocabulary) / 4)
    params = SamplingParams(temperature=PerRow(f64(0.5, 0), 3), top_k=5, exclude=(1,), gumbel=True)
    canvas = canvas_of(torch.ones(2, 3, dtype=torch.int64), 1)
    revealed = assert_select_agrees(target, rows, rule, Window(3, 2), params, canvas=canvas, **wanted).outcomes == 1
    logprobs = draw(REFERENCE, rows, params, scores=wanted["scores"]).stats.logprob
    torch.testing.assert_close(canvas.logprobs.view(-1), logprobs.masked_fill(~revealed, UNTOUCHED), rtol=0, atol=1e-5)


@pytest.mark.parametrize("vocabulary", [2, 600])
@pytest.mark.parametrize(
    ("rule", "count", "outcomes"),
    [
        (Rule(), 3, [1, 1, 0, 1]),
        (Rule(limit=Limit.THRESHOLD, value=0.5), 1, [0, 1, 0, 1]),
        (Rule(Rank.RANDOM, scores=Scores.NONE), 2, [0, 1, 0, 1]),
    ],
)
def test_ids_that_go_last_wait_for_all_the_others(target, vocabulary, rule, count, outcomes):
    rows = all_rows(spread_out(two_tokens(0.99, 0.4, 0.9, 0.3), vocabulary))
    selected = assert_select_agrees(target, rows, rule._replace(last=(0,)), Window(4, count), GREEDY)
    assert selected.outcomes.tolist() == outcomes


def test_a_limit_applies_to_last_ids_once_they_alone_are_left(target):
    rule = Rule(limit=Limit.THRESHOLD, value=0.8, last=(0,))
    selected = assert_select_agrees(target, all_rows(two_tokens(0.9, 0.7, 0.99)), rule, Window(3, 1), GREEDY)
    assert selected.outcomes.tolist() == [1, 0, 1]


@pytest.mark.parametrize("vocabulary", [3, 600])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_counted_id_is_in_the_denominator(target, vocabulary, dtype):
    """Without it the chances are 0.9, 0.6 and 0.7. With it they are 0.45, 0.6 and nearly 0."""
    logits = spread_out(torch.tensor([[9, 1, 10], [6, 4, 0], [7, 3, 1e30]]).log(), vocabulary).to(dtype)
    rows = all_rows(logits.T.contiguous().T)
    params = GREEDY._replace(exclude=(vocabulary - 1,))
    for counted, outcomes in [(-1, [1, 0, 0]), (vocabulary - 1, [0, 1, 0])]:
        assert (
            assert_select_agrees(target, rows, Rule(counted=counted), Window(3, 1), params).outcomes.tolist()
            == outcomes
        )


@pytest.mark.parametrize("vocabulary", [2, 600])
@pytest.mark.parametrize("rank", [Rank.PROBABILITY, Rank.MARGIN])
def test_rounding_makes_ties_that_go_to_the_left(target, vocabulary, rank):
    """Each row is the first that rounds to 1 in one format. The last is more confident still."""
    gaps = torch.tensor([7.5, 10, 20, 45, 50])
    rows = all_rows(spread_out(torch.stack([gaps, 0 * gaps], 1), vocabulary))
    formats = [FORMATS[dtype] for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64)]
    for best, round_to in enumerate([*formats, -1]):
        selected = assert_select_agrees(target, rows, Rule(rank, round_to=round_to), Window(5, 1), GREEDY)
        assert selected.outcomes.nonzero().tolist() == [[best]]
