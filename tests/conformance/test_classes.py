"""The draw within each class of tokens, and the walk over an automaton: the two kernels of a constrained draw."""

import itertools
import math

import pytest
import torch

from mdm_kernels._core.kernels import Automaton, Classes, ClassStats, Guidance, Penalties, Request, Rows, Scores, Walk
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.params import SamplingParams
from tests.conformance.kernel_calls import KEYS, LOGITS, all_rows, draw
from tests.targets import REFERENCE


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def partition(vocabulary, seed=0):
    """Class 1 has most tokens, class 2 has one, and class 4 is empty."""
    labels = torch.tensor([0, 3, 5, *[1] * 9])[torch.randint(12, (vocabulary,), generator=seeded(seed))]
    labels[vocabulary // 2] = 2
    starts = torch.nn.functional.pad(labels.bincount(minlength=6).cumsum(0), (1, 0))
    return labels, Classes(labels.argsort(stable=True).int(), starts.int(), 6)


def by_class(target, rows, classes, params=LOGITS, **request):
    return target.run("draw_by_class", rows, params, KEYS, Request(**request), classes)


def assert_agrees(target, rows, params=LOGITS, **request):
    """Returns which rows are valid."""
    _, classes = partition(rows.values.shape[-1])
    actual, expected = (by_class(one, rows, classes, params, **request) for one in (target, REFERENCE))
    is_valid = ~expected[0].isnan().any(1)
    assert torch.equal(~actual[0].isnan().any(1), is_valid)
    for name, got, wanted in zip(ClassStats._fields, actual[:, is_valid], expected[:, is_valid], strict=True):
        tolerance = 1e-12 if name in ("second_gap", "rest", "moment") else 0
        torch.testing.assert_close(got, wanted, rtol=tolerance, atol=1e-300, msg=lambda text, name=name: name + text)
    return is_valid


def test_each_class_is_the_draw_that_allows_it_alone(target):
    logits = torch.randn(3, 700, generator=seeded(0)) * 3
    labels, classes = partition(700)
    stats = ClassStats(*by_class(target, all_rows(logits), classes, SamplingParams(temperature=0.7)))
    for number in (0, 1, 2, 3, 5):
        params = SamplingParams(temperature=0.7, allowed=(labels == number).expand(3, -1))
        alone = draw(REFERENCE, all_rows(logits), params, scores=Scores.PROCESSED)
        own = ClassStats(*(field[:, number] for field in stats))
        assert own.token.tolist() == alone.tokens.tolist()
        assert own.argmax.tolist() == alone.stats.argmax.tolist()
        torch.testing.assert_close(own.top / 0.7 + own.rest.log1p(), alone.stats.log_normaliser)
        torch.testing.assert_close((own.value - own.top) / 0.7 - own.rest.log1p(), alone.stats.logprob)
        torch.testing.assert_close(own.rest.log1p() - own.moment / (1 + own.rest), alone.stats.entropy)
        torch.testing.assert_close(-own.second_gap.expm1() / (1 + own.rest), alone.stats.margin)
    assert [field[0, 4] for field in stats] == [-math.inf, -1, -math.inf, 0, 0, -1, -math.inf]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("vocabulary", [1, 33, 2501])
def test_formats_and_sizes(kernel, dtype, vocabulary):
    logits = (torch.randn(kernel.size(40, 3), 2 * vocabulary + 1, generator=seeded(1)) * 2).to(dtype)
    assert assert_agrees(kernel, all_rows(logits[:, 1 : vocabulary + 1])).all()
    assert assert_agrees(kernel, all_rows(logits[:2, 1::2].round()), SamplingParams(temperature=0.0)).all()


def test_a_class_far_below_the_top_keeps_its_own_sums(kernel):
    labels, _ = partition(900)
    logits = torch.randn(5, 900, generator=seeded(2)).double() - 5000 * labels
    temperatures = torch.tensor([1, 0, 1e-3, 1e-310, 1e30], dtype=torch.float64)
    assert assert_agrees(kernel, all_rows(logits), SamplingParams(temperature=PerRow(temperatures, 1))).all()


@pytest.mark.parametrize("has_given", [False, True])
def test_bans_cutoffs_and_given_tokens(kernel, has_given):
    logits = torch.randn(5, 1100, generator=seeded(3)).mul(4).round().div(4)
    logits[0, 256:768] = -math.inf
    allowed = torch.rand(5, 1100, generator=seeded(4)) < 0.8
    params = SamplingParams(temperature=0.8, exclude=(3, 550, 1099), allowed=allowed)
    cutoffs = torch.tensor([-math.inf, 0.5, 2.0, 2.75, 9.0], dtype=torch.float64)
    given = torch.tensor([5, 550, -1, 1100, 700]) if has_given else None
    assert assert_agrees(kernel, all_rows(logits), params, cutoffs=cutoffs, given=given).all()


def test_fused_rows(kernel):
    logits = torch.randn(8, 600, generator=seeded(5)).bfloat16()
    keys = torch.randint(1200, (2, 3), generator=seeded(6)).sort(1).values
    bias = torch.randn(6, 600, generator=seeded(7))
    places, picks = torch.tensor([5, 0, 3]), torch.tensor([0, 3, 1])
    rows = Rows(logits, 3, places, picks, Guidance(4, 1.5), bias, Penalties(keys, 3, 1.3, 0.5, 0.25))
    assert assert_agrees(kernel, rows, SamplingParams(temperature=0.9)).all()


def test_invalid_and_skipped_rows_have_nan(target):
    labels, _ = partition(600)
    logits = torch.randn(9, 600, generator=seeded(8))
    small, large = int((labels == 0).nonzero()[0]), int((labels == 1).nonzero()[-1])
    logits[0, small] = logits[1, large] = logits[2, 300] = logits[4, 7] = logits[5, 9] = math.nan
    logits[3, large] = math.inf
    logits[8] = -math.inf
    allowed = (torch.arange(600) != 9).expand(9, -1)
    temperatures = PerRow(torch.tensor([1.0] * 6 + [-1, 1, 1], dtype=torch.float64), 1)
    rows = Rows(logits, 9, torch.tensor([0, 1, 2, 3, 4, 5, 6, -1, 8]))
    is_valid = assert_agrees(target, rows, SamplingParams(temperature=temperatures, exclude=(7,), allowed=allowed))
    assert is_valid.nonzero()[:, 0].tolist() == [5, 8]


@pytest.mark.parametrize("cutoff", [-math.inf, 50.0])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_one_bad_value_spoils_its_row_wherever_it_lies(kernel, bad, cutoff):
    tokens = torch.arange(kernel.size(64, 2)) * 9
    logits = torch.randn(len(tokens), 600, generator=seeded(9)).scatter(1, tokens[:, None], bad)
    assert not assert_agrees(kernel, all_rows(logits), cutoffs=torch.full_like(tokens, 1).double() * cutoff).any()


def automaton_of(table, accepting):
    origins, classes = (table >= 0).nonzero().T
    starts = torch.nn.functional.pad((table >= 0).sum(1).cumsum(0), (1, 0))
    return Automaton(starts.int(), classes.int().contiguous(), table[origins, classes].int(), accepting)


def walk(target, automaton, call):
    if not target.kernels.runs_on_host:
        pytest.skip("the walk runs on the host")
    return target.run("walk", automaton, call)


@pytest.mark.parametrize("scale", [1, 400])
@pytest.mark.parametrize("seed", range(6))
def test_a_walk_matches_enumeration(target, seed, scale):
    """Positions are pinned, drawn, skipped, pinned, drawn twice, and twice open. At scale 400 products underflow."""
    generator = seeded(seed)
    table = torch.randint(-1, 5, (5, 3), generator=generator)
    accepting = torch.rand(5, generator=generator) < 0.5
    weights = torch.randn(7, 3, generator=generator, dtype=torch.float64) * scale
    weights[6] = torch.tensor([0, -math.inf, 0])
    rows = torch.tensor([[-1, 0, -1, -1, 1, 2, 6, 6], [-1, 3, -1, -1, 4, 5, 6, 6]])
    pinned = torch.tensor([seed % 3, -1, -1, 1, -1, -1, -1, -1]).repeat(2, 1)
    uniforms = torch.rand(7, generator=generator, dtype=torch.float64)
    call = Walk(weights, rows, pinned, torch.tensor([6, 6]), torch.tensor([False, True]), uniforms)
    walked = walk(target, automaton_of(table, accepting), call)

    def accepts(classes):
        state = 0
        for one in classes:
            state = int(table[state, one]) if state >= 0 else -1
        return state >= 0 and bool(accepting[state])

    tails = list(itertools.product((0, 2), repeat=2))
    paths = itertools.product(range(3), repeat=3)
    paths = [path for path in paths if any(accepts((seed % 3, path[0], 1, *path[1:], *tail)) for tail in tails)]
    if not paths:
        assert walked.log_z.tolist() == [-math.inf] * 2 and (walked.path == -1).all()
        return
    paths = torch.tensor(paths)
    scores = weights[torch.arange(3), paths].sum(1)
    best = weights[torch.arange(3, 6), paths].sum(1).max(0)
    torch.testing.assert_close(walked.log_z, torch.stack([scores.logsumexp(0), best.values]), rtol=1e-12, atol=1e-12)
    assert walked.path[3:6].tolist() == paths[best.indices].tolist()
    marginals = torch.einsum("p,pic->ic", scores.softmax(0), torch.nn.functional.one_hot(paths, 3).double())
    torch.testing.assert_close(walked.marginals[:3], marginals, rtol=1e-10, atol=1e-160)
    for position in range(3):
        sums = torch.zeros(3, dtype=torch.float64).index_add(0, paths[:, position], scores.softmax(0)).cumsum(0)
        assert walked.path[position] == torch.searchsorted(sums, uniforms[position], right=True)
        scores = scores.masked_fill(paths[:, position] != walked.path[position], -math.inf)


def test_a_long_walk_does_not_underflow_beside_a_far_better_state(target):
    """State 1 cannot be reached, and its mass ends up e^20,000 times that of state 0."""
    length = 2000
    automaton = automaton_of(torch.tensor([[0, 0, -1], [-1, -1, 1]]), torch.tensor([True, True]))
    weights = torch.tensor([-10, -10 + math.log(3), 0], dtype=torch.float64).repeat(length, 1)
    rows = torch.arange(length)[None]
    uniforms = torch.rand(length, generator=seeded(0), dtype=torch.float64)
    call = Walk(weights, rows, torch.full_like(rows, -1), torch.tensor([length]), torch.tensor([False]), uniforms)
    walked = walk(target, automaton, call)
    assert walked.log_z.item() == pytest.approx(length * (math.log(4) - 10), rel=1e-12)
    assert torch.equal(walked.path, (uniforms >= 0.25).long())
    torch.testing.assert_close(walked.marginals, torch.tensor([0.25, 0.75, 0]).double().expand(length, -1))
