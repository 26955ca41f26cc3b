"""The parts of a backend's draw and random words that the public draws do not reach."""

import math

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels._core.kernels import Canvas, Rows, RowStats, Rule, Scores, Window
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.limits import MAX_ROWS
from mdm_kernels._core.params import SamplingParams
from mdm_kernels._core.rng import Purpose, RngKeys
from tests.conformance.kernel_calls import (
    KEYS,
    UNTOUCHED,
    all_rows,
    assert_draw_agrees,
    assert_select_agrees,
    assert_stats_close,
    canvas_of,
    draw,
    spread_out,
)
from tests.rows import assert_scores_close, f64, mixed_logits, mixed_weights, rng
from tests.targets import REFERENCE

KINDS = [Scores.PROCESSED, Scores.RAW, Scores.FILTERED]


def test_philox_known_answer(target):
    """Random123's published vector for a key and counter of zero."""
    words = target.run("random_words", RngKeys(0), Purpose.INVERSE_CDF, torch.zeros(1, dtype=torch.int64))
    assert words.tolist() == [[0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]]


def test_random_words(kernel):
    ids, indices = torch.randint(MAX_ROWS, (2, 300), generator=rng())
    seeds = PerRow(torch.tensor([-1, 2**62, 7]), 100)
    offsets = PerRow(torch.tensor([2**56 - 1, 0, 2**56 + 2**40, -3, 5, 6]), 50)
    for keys in [KEYS, RngKeys(-5, 2**56 - 1, ids), RngKeys(seeds, 2**33, ids % 300), RngKeys(seeds, offsets)]:
        call = ("random_words", keys, Purpose.SEQUENCE_SEED, 2 * indices)
        assert torch.equal(kernel.run(*call), REFERENCE.run(*call))


@pytest.mark.parametrize("method", ["inverse_cdf", "gumbel"])
@pytest.mark.parametrize("vocabulary", [40, 700])
def test_each_seed_can_have_its_own_offset(target, method, vocabulary):
    logits = torch.zeros(3, 2, vocabulary)
    seeds, offsets = [5, 5, -9], [0, 2**40 + 1, 2**56 - 1]
    keys = RngKeys(PerRow(torch.tensor(seeds), 2), PerRow(torch.tensor(offsets), 2))
    tokens = draw(target, all_rows(logits), SamplingParams(gumbel=method == "gumbel"), keys).tokens.view(3, 2)
    for own, seed, offset in zip(tokens, seeds, offsets, strict=True):
        assert torch.equal(own, mk.sample(logits[0], method=method, seed=seed, offset=offset, backend="reference"))


@pytest.mark.parametrize(
    "params",
    [SamplingParams(temperature=0.7), SamplingParams(gumbel=True, top_p=0.93), SamplingParams(temperature=0.0)],
    ids=list("abc"),
)
@pytest.mark.parametrize("scores", KINDS)
@pytest.mark.parametrize("vocabulary", [17, 2700])
def test_forced_scores_are_float64(kernel, params, scores, vocabulary):
    rows = all_rows(mixed_logits(kernel.size(14, 3), vocabulary, torch.bfloat16))
    request = {"scores": scores, "force_float64": True}
    both = assert_draw_agrees(kernel, rows, params, **request), draw(REFERENCE, rows, params, **request)
    assert_scores_close(*(mk.Draw(drawn.tokens, *drawn.stats[:3]) for drawn in both), absolute=1e-11, relative=1e-11)


@pytest.mark.parametrize("scores", KINDS)
@pytest.mark.parametrize("gumbel", [False, True])
@pytest.mark.parametrize("vocabulary", [23, 1900])
def test_every_statistic(kernel, scores, gumbel, vocabulary):
    """Each row has its own mix of temperature and filters, and its own kind of given token."""
    count = kernel.size(84, 6)
    logits = mixed_logits(count, vocabulary).clamp(min=-2000)
    params = SamplingParams(
        temperature=PerRow(f64(1, 0, 0.4).repeat(count // 3), 1),
        top_k=PerRow(torch.tensor([0, 6]).repeat(count // 6), 3),
        exclude=(2,),
        gumbel=gumbel,
    )
    anywhere = torch.randint(vocabulary, (count,), generator=rng())
    for given in [anywhere, logits.topk(2).indices[:, 1].contiguous()][: kernel.size(2, 1)]:
        assert_draw_agrees(kernel, all_rows(logits), params, scores=scores, given=given)


@pytest.mark.parametrize("vocabulary", [4, 1300])
@pytest.mark.parametrize(
    ("scores", "temperature", "weights"),
    [
        (Scores.RAW, 0.0, (1, 4, 2, 1)),
        (Scores.RAW, 0.5, (1, 4, 2, 1)),
        (Scores.FILTERED, 0.0, (0, 4, 2, 0)),
        (Scores.FILTERED, 0.5, (0, 16, 4, 0)),
        (Scores.PROCESSED, 0.5, (0, 16, 4, 0)),
        (Scores.PROCESSED, 0.0, (0, 4, 0, 0)),
    ],
)
def test_statistics_by_hand(target, vocabulary, scores, temperature, weights):
    logits = spread_out(torch.tensor([1.0, 4, 2, 1]).log(), vocabulary)
    ids = logits.isfinite().nonzero()[:, 0]
    request = {"scores": scores, "uniforms": f64(0.3, 0.3, 0.3), "given": ids[:3]}
    drawn = draw(target, all_rows(logits.expand(3, -1)), SamplingParams(temperature=temperature, top_k=2), **request)
    p = f64(*weights) / sum(weights)
    same_in_each_row = {
        "logprob": p[1].log(),
        "entropy": torch.special.entr(p).sum(),
        "margin": p[1] - p[2],
        "margin_deficit": 1 - (p[1] - p[2]),
        "log_normaliser": f64(sum(weights)).log(),
        "argmax": ids[1].double(),
    }
    expected = RowStats(given_logprob=p[:3].log(), **{name: one.expand(3) for name, one in same_in_each_row.items()})
    assert (drawn.tokens == ids[1]).all()
    assert_stats_close(drawn.stats, expected)


@pytest.mark.parametrize("vocabulary", [9, 1100])
def test_a_given_token_that_is_banned_or_is_no_token(target, vocabulary):
    logits = torch.zeros(7, vocabulary)
    logits[:, 3] = -math.inf
    logits[:, -1] = -900  # Its weight underflows, and its log-probability does not.
    params = SamplingParams(exclude=(1,), allowed=(torch.arange(vocabulary) != 2).expand(7, -1))
    given = torch.tensor([1, 2, 3, vocabulary - 1, -1, vocabulary, 2**32])
    found = draw(target, all_rows(logits), params, scores=Scores.RAW, given=given).stats.given_logprob
    expected = f64(*[-math.inf] * 3, -900 - math.log(vocabulary - 4), *[math.nan] * 3)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5, equal_nan=True)
    assert draw(target, all_rows(logits[:1]), scores=Scores.RAW).stats.given_logprob.isnan().all()


@pytest.mark.parametrize("vocabulary", [2, 3000])
def test_the_margins_deficit_keeps_its_relative_accuracy(target, vocabulary):
    gaps = f64(7, 37, 40, 90, 600)
    logits = spread_out(torch.stack([gaps, 0 * gaps], 1).float(), vocabulary)
    deficit = draw(target, all_rows(logits), scores=Scores.RAW).stats.margin_deficit
    torch.testing.assert_close(deficit, 2 / (1 + gaps.exp()), rtol=3e-5, atol=0)


@pytest.mark.parametrize("vocabulary", [10, 5000])
def test_the_argmax_is_the_lowest_id_on_ties_whatever_is_drawn(target, vocabulary):
    logits = torch.zeros(2, vocabulary)
    logits[1, [vocabulary - 1, vocabulary // 2, 3]] = 1
    drawn = draw(target, all_rows(logits), SamplingParams(exclude=(0,)), scores=Scores.RAW, uniforms=f64(0.99, 0.99))
    assert drawn.stats.argmax.tolist() == [1, 3]


def layouts(vocabulary):
    """Views with 1, 2, 2, 2, 3 and 4 levels of strides, in a buffer that would win any draw."""
    buffer = torch.full((2, 3, 2, 3, vocabulary + 3), 1000.0)
    views = [
        buffer[0, :, 1, 1],
        buffer[:, :2, 0, 0],
        buffer[:, :, 0, 0].transpose(0, 1),
        buffer[:, 1:, :, 2:],
        buffer[:, ::2, :, ::2].transpose(0, 2)[0],
        buffer[:, :2, :, :2].permute(3, 1, 2, 0, 4),
    ]
    for view in views:
        buffer.fill_(1000.0)
        view = view[..., 1:-2]
        yield view.copy_(mixed_logits(view[..., 0].numel(), vocabulary).view(view.shape))


@pytest.mark.parametrize("vocabulary", [11, 600])
def test_rows_are_numbered_as_in_a_contiguous_copy(target, vocabulary):
    plain = mixed_logits(3, vocabulary)
    for view in [plain.expand(2, 3, -1), plain[:, None].expand(3, 2, -1)]:
        assert torch.equal(draw(target, all_rows(view)).tokens, draw(REFERENCE, all_rows(view.contiguous())).tokens)
    for view in layouts(vocabulary):
        places = torch.randperm(view[..., 0].numel(), generator=rng())[: target.size(None, 4)]
        expected = draw(REFERENCE, Rows(view.contiguous(), len(places), places)).tokens
        assert torch.equal(draw(target, Rows(view, len(places), places)).tokens, expected)


@pytest.mark.parametrize("gumbel", [False, True])
@pytest.mark.parametrize("vocabulary", [14, 900])
def test_a_pick_finds_the_row_and_a_place_finds_all_else(target, gumbel, vocabulary):
    stored = mixed_logits(3, vocabulary).clamp(min=-2000)
    places = torch.tensor([7, -1, 0, 4, -1, 5])
    picks = torch.tensor([0, 2**40, 2, 2, -(2**40), 1])  # Following a skipped entry's pick would crash.
    live = places >= 0
    params = SamplingParams(
        temperature=PerRow(f64(1, 9, 0, 3), 2),
        top_k=PerRow(torch.tensor([0, 1, 1, 1, 0, 5, 1, 3]), 1),
        allowed=torch.rand(8, vocabulary, generator=rng()) < 0.8,
        gumbel=gumbel,
    )
    keys = RngKeys(PerRow(torch.tensor([1, 2]), 10), PerRow(torch.tensor([8, 9]), 10), torch.arange(19, 3, -2))
    by_place = torch.zeros(8, vocabulary).index_copy(0, places[live], stored[picks[live]])
    expected = draw(REFERENCE, all_rows(by_place), params, keys).tokens[places].masked_fill(~live, -1)
    for scores in (Scores.NONE, Scores.PROCESSED):
        drawn = assert_draw_agrees(target, Rows(stored, 6, places, picks), params, keys, scores=scores)
        assert torch.equal(drawn.tokens, expected)
    assert drawn.table[:, ~live].isnan().all()


@pytest.mark.parametrize("vocabulary", [14, 900])
def test_picks_without_places_and_a_call_that_skips_every_entry(kernel, vocabulary):
    stored = mixed_logits(3, vocabulary)
    assert_draw_agrees(kernel, Rows(stored, 5, picks=torch.tensor([2, 2, 0, 1, 2])))
    assert assert_draw_agrees(kernel, Rows(stored, 2, torch.tensor([-1, -1]))).tokens.tolist() == [-1, -1]


@pytest.mark.parametrize("scores", [Scores.NONE, Scores.PROCESSED])
@pytest.mark.parametrize("vocabulary", [14, 900])
def test_a_draw_writes_on_the_canvas_by_place(target, scores, vocabulary):
    logits = mixed_logits(6, vocabulary)
    logits[3, 1] = math.nan
    canvas = canvas_of(torch.full((2, 3), vocabulary), vocabulary)
    canvas.logprobs[0, 1] = math.nan  # An earlier invalid row must not be forgotten.
    rows = Rows(logits, 4, torch.tensor([4, -1, 3, 1]))
    drawn = assert_draw_agrees(target, rows, scores=scores, canvas=canvas)
    first, _, _, last = drawn.tokens.tolist()
    logprob = drawn.stats.logprob[0] if scores else 0
    assert canvas.tokens.tolist() == [[vocabulary, last, vocabulary], [vocabulary, first, vocabulary]]
    assert canvas.order.tolist() == [[UNTOUCHED, canvas.call, UNTOUCHED], [UNTOUCHED, canvas.call, UNTOUCHED]]
    assert canvas.logprobs.nan_to_num(9).tolist() == [[UNTOUCHED, 9, UNTOUCHED], [9, logprob, UNTOUCHED]]

    bare = Canvas(torch.full((2, 3), vocabulary), vocabulary)
    draw(target, rows, scores=scores, canvas=bare)
    assert torch.equal(bare.tokens, canvas.tokens)


@pytest.mark.parametrize("vocabulary", [14, 900])
def test_each_sequence_records_its_own_call(target, vocabulary):
    rows = Rows(mixed_logits(6, vocabulary), 4, torch.tensor([0, 2, 3, 5]))
    masks, calls = torch.full((2, 3), vocabulary), PerRow(torch.tensor([2**33, 4]), 3)
    drawn, selected = (canvas_of(masks, vocabulary)._replace(call=calls) for _ in range(2))
    draw(target, rows, canvas=drawn)
    assert_select_agrees(target, rows, Rule(), Window(2, 2), canvas=selected)
    assert drawn.order.tolist() == selected.order.tolist() == [[2**33, UNTOUCHED, 2**33], [4, UNTOUCHED, 4]]


@pytest.mark.parametrize("vocabulary", [14, 900])
def test_a_uniform_out_of_range_makes_its_row_invalid(target, vocabulary):
    drawn = draw(target, all_rows(torch.zeros(5, vocabulary)), uniforms=f64(-1e-300, 0, 1, math.nan, 1 - 1e-9))
    assert drawn.tokens.tolist() == [-1, 0, -1, -1, vocabulary - 1]
    assert not drawn.all_valid


@pytest.mark.parametrize("vocabulary", [13, 1500])
def test_a_shard_takes_the_noise_of_its_own_tokens(kernel, vocabulary):
    rows = all_rows(torch.zeros(kernel.size(30, 3), vocabulary))
    tokens = assert_draw_agrees(kernel, rows, SamplingParams(gumbel=True, first_token=2**25 + 8)).tokens
    assert not torch.equal(draw(REFERENCE, rows, SamplingParams(gumbel=True)).tokens, tokens)


@pytest.mark.parametrize("gumbel", [False, True])
@pytest.mark.parametrize("vocabulary", [13, 1500])
def test_negative_weights_can_count_as_zero(target, gumbel, vocabulary):
    weights = mixed_weights(5, vocabulary, torch.float16) + 0.01
    weights[:, ::3], weights[1, 1], weights[3], weights[4, 2] = -40, -math.inf, -1, math.nan
    params = SamplingParams(weights=True, gumbel=gumbel)
    actual = draw(target, all_rows(weights), params._replace(negatives_are_zero=True)).tokens
    assert torch.equal(actual, draw(REFERENCE, all_rows(weights.clamp(min=0)), params).tokens)
    assert (actual < 0).tolist() == [0, 0, 0, 1, 1]
