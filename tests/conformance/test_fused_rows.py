"""A fused row gives what a float64 row with the same values gives: guidance, then the bias, then the penalties."""

import collections
import math

import pytest
import torch

from mdm_kernels._core.kernels import Backward, Guidance, Limit, Penalties, Rank, Request, Rows, Rule, Scores, Window
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.params import SamplingParams
from tests.conformance.kernel_calls import KEYS, LOGITS, assert_canvases_close, assert_stats_close, canvas_of, draw
from tests.rows import DTYPES, f64, mixed_logits, packed, rng
from tests.targets import REFERENCE

TERMS = ["guidance", "bias", "penalties", "guidance bias penalties"]
LENGTH = 48  # Of a sequence. Entries lie in the first two.
lengths = pytest.mark.parametrize("vocabulary", [21, 2311])


def penalties_of(tokens, generated, repetition=1.3, presence=0.7, frequency=0.11):
    return Penalties((2 * tokens + generated).sort().values, tokens.shape[1], repetition, presence, frequency)


def fused(terms, vocabulary, dtype=torch.float32, size=6):
    """Entries at scattered places. Sequences hold padding, a mask beyond the logits, repeats and each row's top."""
    stored = mixed_logits(size, vocabulary).clamp(min=-2000)
    twins = stored + torch.randn(stored.shape, generator=rng(1))
    places = torch.linspace(1, 2 * LENGTH - 1, size).long()
    rows = Rows(torch.cat([stored, twins]).to(dtype), size, places, torch.arange(size).flip(0))
    if "guidance" in terms:
        rows = rows._replace(guidance=Guidance(size, 1.7))
    if "bias" in terms:
        rows = rows._replace(bias=(2 * torch.randn(2, 1, vocabulary, generator=rng(2))).expand(2, LENGTH, -1))
    if "penalties" in terms:
        tokens = torch.randint(vocabulary, (2, LENGTH), generator=rng(3))
        tokens[:, :size] = stored.argmax(1)
        tokens[:, -14:] = torch.tensor([-1, -100, 0, 1, 2, 2, 2, 2, 2, 8, 8, vocabulary - 1, vocabulary, 2**40])
        rows = rows._replace(penalties=penalties_of(tokens, torch.rand(2, LENGTH, generator=rng(4)) < 0.6))
    return rows


def spelled_out(rows):
    """The same entries as stored float64 rows, with none of the package's arithmetic."""
    picks = torch.arange(rows.size) if rows.picks is None else rows.picks
    places = torch.arange(rows.size) if rows.places is None else rows.places.clamp(min=0)
    x = rows.values[picks].double()
    if rows.guidance:
        guided = (x - rows.values[picks + rows.guidance.distance].double()) * rows.guidance.scale + x
        x = torch.where(x == -math.inf, x, guided)
    if rows.bias is not None:
        x = x + rows.bias.flatten(0, -2)[places].double()
    if rows.penalties:
        keys, length, repetition, presence, frequency = rows.penalties
        for row, place in zip(x, places.tolist(), strict=True):
            counts = collections.Counter(keys[place // length].tolist())
            for token in {key // 2 for key in counts if 0 <= key < 2 * len(row)}:
                value = float(row[token])
                value = value / repetition if value > 0 else value * repetition
                count = counts[2 * token + 1]
                row[token] = value - presence - frequency * count if count else value
    return Rows(x, rows.size, rows.places, torch.arange(rows.size))


def assert_draws_alike(target, rows, params=LOGITS, **request):
    expected = draw(REFERENCE, spelled_out(rows), params, **request)
    actual = draw(target, rows, params, **request)
    assert actual.tokens.tolist() == expected.tokens.tolist()
    if expected.table is not None:
        assert_stats_close(actual.stats, expected.stats, *(1e-11, 1e-11) * ("force_float64" in request))
    return actual


@pytest.mark.parametrize("terms", TERMS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@lengths
def test_each_term_in_each_format(target, terms, dtype, vocabulary):
    rows = fused(terms, vocabulary, dtype, target.size(14, 3))
    given = rows.values.argmax(1)[rows.picks]
    assert_draws_alike(target, rows, SamplingParams(temperature=0.8), scores=Scores.PROCESSED, given=given)
    assert_draws_alike(target, rows, SamplingParams(gumbel=True))


@pytest.mark.parametrize(
    ("params", "request_"),
    [
        (SamplingParams(temperature=0.0), {"scores": Scores.RAW}),
        (SamplingParams(temperature=0.2, top_p=0.95), {"scores": Scores.RAW}),
        (SamplingParams(top_k=7, exclude=(0, 2, 3), gumbel=True), {"scores": Scores.PROCESSED}),
        (SamplingParams(temperature=0.0, top_p=0.8, min_p=0.01), {"scores": Scores.FILTERED}),
        (SamplingParams(temperature=1e-9), {"scores": Scores.PROCESSED}),
        (SamplingParams(temperature=1.5), {"scores": Scores.PROCESSED, "force_float64": True}),
    ],
    ids=["greedy", "top-p", "top-k", "filtered", "cold", "float64"],
)
@pytest.mark.parametrize("terms", TERMS)
@lengths
def test_options(target, terms, params, request_, vocabulary):
    assert_draws_alike(target, fused(terms, vocabulary, torch.bfloat16, target.size(14, 3)), params, **request_)


def test_long_rows_with_skips_bans_and_options_of_their_own(target):
    rows = fused(TERMS[-1], 9001, torch.bfloat16, 4)
    rows.places[1] = -1
    allowed = packed(torch.rand(2, 1, 9001, generator=rng()) < 0.7).expand(2, LENGTH, -1)
    params = SamplingParams(PerRow(f64(0.7, 0), LENGTH), top_k=PerRow(torch.tensor([50, 0]), LENGTH), allowed=allowed)
    assert assert_draws_alike(target, rows, params, scores=Scores.RAW).tokens[1] == -1


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", ["unaligned", "strided", "one number", "strided logits"])
def test_a_bias_in_any_format_and_layout(target, dtype, layout):
    rows = fused("guidance", 1301, torch.float16, 3)
    wide = torch.randn(2 * LENGTH, 2 * 1301 + 3, generator=rng()).to(dtype)
    views = {"strided": wide[:, :-3:2], "one number": wide[:, :1].expand(-1, 1301)}
    rows = rows._replace(bias=views.get(layout, wide[:, 3:1304]))
    if layout == "strided logits":
        rows = rows._replace(values=rows.values.T.contiguous().T)
    assert_draws_alike(target, rows, scores=Scores.RAW)


def cancelling(kind, vocabulary, size):
    """Rows with values of a few units. They are sums of terms of 1e4, or have that size, where float32 errs by 1e-3."""
    noise = torch.randn(2, size, vocabulary, dtype=torch.float64, generator=rng())
    large = 1e4 * torch.randn(vocabulary, dtype=torch.float64, generator=rng(1)).sign()
    rows = Rows((noise[0] + large).float(), size)
    if kind == "float32 bias":
        return rows._replace(bias=(noise[1] - large).float())
    if kind == "float64 bias":
        return rows._replace(bias=noise[1] - large)
    if kind == "large sum":
        return Rows(noise[0].float(), size, bias=(noise[1] + 1e4).float())
    if kind == "guidance":  # 3.3 x - 2.3 y
        twins = (noise[1] + large * 3.3 / 2.3).float()
        return rows._replace(values=torch.cat([rows.values, twins]), guidance=Guidance(size, 2.3))
    tokens = (large > 0).nonzero().T.expand(size, -1)
    penalties = penalties_of(tokens, True, 1.1, 1e4 / 1.1, 0.0)
    values = torch.where(large > 0, rows.values, noise[0].float())
    return Rows(values, size, torch.arange(size) * tokens.shape[1], torch.arange(size), penalties=penalties)


def beside_edges(rows, temperature, distances):
    """For each row, a u at this signed distance from an edge of its CDF, and the token that it must give."""
    cdf = (spelled_out(rows).values / temperature).softmax(-1).cumsum(-1)
    nearest = (cdf.masked_fill(cdf > 0.999, 9) - torch.linspace(0.1, 0.9, rows.size)[:, None]).abs().argmin(1)
    uniforms = (cdf[torch.arange(rows.size), nearest] + distances).clamp(min=0)
    return uniforms, torch.searchsorted(cdf, uniforms[:, None], right=True)[:, 0]


@pytest.mark.parametrize("kind", ["float32 bias", "float64 bias", "large sum", "guidance", "penalties"])
@pytest.mark.parametrize("temperature", [1.0, 0.3])
def test_the_certificate_holds_where_large_terms_cancel(target, kind, temperature):
    """u comes at an edge from both sides, from beyond the margin to well within it. A wider error would show."""
    distances = torch.logspace(-10, -5, target.size(40, 4), dtype=torch.float64)
    distances = torch.cat([distances, -distances])
    rows, params = cancelling(kind, 1500, len(distances)), SamplingParams(temperature)
    uniforms, expected = beside_edges(rows, temperature, distances)
    assert torch.equal(assert_draws_alike(target, rows, params, uniforms=uniforms).tokens, expected)
    assert_draws_alike(target, rows, params._replace(top_p=0.9), scores=Scores.PROCESSED)

    # The planted fault: values that are off by a thirtieth of what float32 would lose at the size of their terms.
    exact = spelled_out(rows)
    blurred = exact._replace(values=exact.values + 1e-5 * torch.randn(exact.values.shape, generator=rng(2)))
    assert not torch.equal(draw(REFERENCE, blurred, params, uniforms=uniforms).tokens, expected)


@pytest.mark.parametrize("scale", [1.5, -0.5])
@lengths
def test_infinities_on_either_side_of_guidance(target, scale, vocabulary):
    """Token 5 of each row in turn: banned in the row, in both, in the twin, and so on."""
    pairs = [(-math.inf, 0), (-math.inf, -math.inf), (-math.inf, math.nan), (9, -math.inf), (9, math.inf)]
    pairs += [(9, math.nan), (math.inf, 0)]
    stored = torch.randn(2, len(pairs), vocabulary, generator=rng())
    stored[:, :, 5] = torch.tensor(pairs).T
    rows = Rows(stored.flatten(0, 1), len(pairs), guidance=Guidance(len(pairs), scale))
    for params in (LOGITS, SamplingParams(gumbel=True, exclude=(5,), top_k=9)):
        tokens = assert_draws_alike(target, rows, params, scores=Scores.RAW).tokens
        assert (tokens < 0).tolist() == [0, 0, 0, scale > 0, scale < 0, 1, 1]
    banned = SamplingParams(allowed=(torch.arange(vocabulary) != 5).expand(len(pairs), -1))
    assert (assert_draws_alike(target, rows, banned).tokens >= 0).all()


@lengths
def test_sums_beyond_float32_and_infinite_biases(target, vocabulary):
    logits, bias = torch.randn(2, 6, vocabulary, generator=rng())
    logits[:, 7] = torch.tensor([3e38, 50, -math.inf, 0, 0, 0])
    bias[:, 7] = torch.tensor([3e38, -math.inf, math.inf, math.inf, 0, 0])
    logits[4], bias[4], bias[5] = -3e38, -3e38, -math.inf
    for params in (LOGITS, SamplingParams(gumbel=True), SamplingParams(temperature=0.0), SamplingParams(top_k=3)):
        tokens = assert_draws_alike(target, Rows(logits, 6, bias=bias), params).tokens
        assert (tokens < 0).tolist() == [0, 0, 1, 1, 0, 1]


def nearly_tied(terms, vocabulary):
    """Tokens 3, V - 2 and V // 2 rise in that order, by steps that float32 would lose. The last two rows are twins."""
    contenders = [3, vocabulary - 2, vocabulary // 2]
    stored = torch.zeros(4, vocabulary).index_fill(1, torch.tensor(contenders), 16.0)
    if terms == "bias":
        bias = torch.zeros(2, vocabulary)
        bias[:, contenders] = torch.tensor([0, 1e-9, 2e-9])
        return Rows(stored, 2, bias=bias), contenders
    if terms == "guidance":
        stored[2:, contenders] = torch.tensor([0, -1e-9, -2e-9])
        return Rows(stored, 2, guidance=Guidance(2, 1.0)), contenders
    tokens = torch.tensor([[3, 3, vocabulary - 2]])
    return Rows(stored, 2, penalties=penalties_of(tokens, True, 1.0, 0.0, 1e-9)), contenders


@pytest.mark.parametrize("terms", TERMS[:3])
@lengths
def test_values_that_tie_in_float32_are_still_ordered(target, terms, vocabulary):
    rows, (_, second, best) = nearly_tied(terms, vocabulary)
    assert assert_draws_alike(target, rows, SamplingParams(temperature=0.0), scores=Scores.RAW).tokens.tolist() == [
        best,
        best,
    ]
    assert assert_draws_alike(target, rows, SamplingParams(temperature=1e-12, gumbel=True)).tokens.tolist() == [
        best,
        best,
    ]
    for params in (SamplingParams(top_k=2), SamplingParams(top_p=0.5), SamplingParams(min_p=1 - 1.5e-9)):
        drawn = assert_draws_alike(target, rows, params, scores=Scores.PROCESSED, uniforms=f64(0, 0.9))
        assert drawn.tokens.tolist() == [best, second]


@pytest.mark.parametrize(
    "rule",
    [Rule(), Rule(Rank.ENTROPY, Limit.ENTROPY_BOUND, 3.0), Rule(limit=Limit.THRESHOLD, value=0.3, counted=2)],
    ids=["count", "entropy bound", "counted"],
)
@pytest.mark.parametrize("terms", TERMS)
@lengths
def test_select(target, terms, rule, vocabulary):
    rows = fused(terms, vocabulary, torch.bfloat16, target.size(14, 4))
    params, window = SamplingParams(temperature=0.7, exclude=(2,)), Window(rows.size // 2, 1)
    actual, expected = (canvas_of(torch.full((2, LENGTH), 2), 2) for _ in range(2))
    target.run("select", rows, params, KEYS, Request(Scores.PROCESSED, actual), rule, window, None)
    REFERENCE.run("select", spelled_out(rows), params, KEYS, Request(Scores.PROCESSED, expected), rule, window, None)
    assert_canvases_close(actual, expected)


@lengths
def test_select_ranks_confidences_that_tie_in_float32(target, vocabulary):
    logits = torch.randn(vocabulary, generator=rng()).index_fill(0, torch.tensor(9), 8).add(1e4).expand(4, -1)
    bias = torch.full((4, vocabulary), -1e4, dtype=torch.float64)
    bias[:, 9] += f64(0, 2e-7, 3e-7, 1e-7)
    call = Rows(logits, 4, bias=bias), SamplingParams(temperature=0.0), KEYS, Request(), Rule(), Window(4, 2), None
    assert target.run("select", *call).outcomes.tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("terms", [*TERMS, "float64 bias", "large sum"])
@lengths
def test_the_gradient(target, terms, vocabulary):
    rows = fused(terms, vocabulary, size=3) if terms in TERMS else cancelling(terms, vocabulary, 3)
    given = spelled_out(rows).values.topk(2).indices[:, 1].contiguous()

    def gradient(target, rows):
        params, cutoffs = SamplingParams(temperature=0.8, top_k=12), torch.full((3,), -math.inf, dtype=torch.float64)
        drawn = draw(target, rows, params, scores=Scores.PROCESSED, given=given, cutoffs=cutoffs, take_argmax=True)
        assert torch.equal(drawn.tokens, drawn.stats.argmax.long())
        return target.run("gradient", rows, params, Backward(drawn.table, cutoffs, given, f64(1, -2, 0.5)))

    expected = gradient(REFERENCE, spelled_out(rows))
    torch.testing.assert_close(gradient(target, rows), expected.float(), rtol=5e-5, atol=1e-28)
