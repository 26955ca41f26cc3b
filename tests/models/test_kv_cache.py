"""An MDM's caches, called as `generate` calls them."""

import collections
import random

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mdm_kernels.models import _layers
from tests.models.samples import tiny_mdm

Span = collections.namedtuple("Span", "row start end")
MASK = 40
LENGTH = 22
approximate = pytest.mark.parametrize("kind", ["prefix", "dual"])


def model_of(**changes):
    return tiny_mdm(**{"time_conditioning": False, "model_length": 512} | changes).double().requires_grad_(False)


def tokens(rows, length=LENGTH, seed=0):
    return torch.randint(MASK, (rows, length), generator=torch.Generator().manual_seed(seed))


def ragged():
    x = tokens(4)
    x[1, 17:] = -1
    x[2, :5] = -1
    x[3, [0, 7, 8, 21]] = -7
    return x


def call(cache, x, row, start, end, positions=None):
    """Logits at the first position of each span, unless others are named."""
    span = Span(*(torch.tensor(part) for part in (row, start, end)))
    positions = span.start[:, None] if positions is None else torch.tensor(positions)
    return cache(x, torch.full((len(x),), 0.5), positions, span)


def uncached(model, x, positions):
    return model.logits_at(x, torch.full((len(x),), 0.5), torch.tensor(positions))


def same(a, b):
    return a.shape == b.shape and torch.allclose(a, b, atol=1e-11, rtol=0)


@pytest.mark.parametrize("size", [1, 3, 4, 64])
def test_the_exact_cache_agrees_with_logits_at_through_any_allowed_calls(size):
    """Rows come and go in any order and several times over, starts rise and fall, and all from a start on changes."""
    model, x, draw = model_of(block_size=size), ragged(), random.Random(size)
    cache, columns, reached = (
        model.new_cache(None, 4, LENGTH),
        [row.nonzero()[:, 0].tolist() for row in x >= 0],
        [0] * 4,
    )
    for step in range(80):
        row = draw.choices(range(4), k=draw.randint(1, 5)) if step % 2 else [0, 1, 2, 3][draw.randrange(4) :]
        for one in set(row):
            lowest = reached[one]
            reached[one] = min(max(reached[one] + draw.choice([0, 0, 1, 2, 5, -6]), 0), len(columns[one]) - 1)
            x[one, columns[one][min(lowest, reached[one]) :]] = draw.randrange(MASK)
        states, start, end, positions = x[row], [], [], []
        for state, one in zip(states, row, strict=True):
            open_columns = columns[one][reached[one] :]
            state[open_columns] = torch.tensor(draw.choices(range(MASK + 1), k=len(open_columns)))
            block = open_columns[: draw.randint(1, 6)]
            start.append(block[0])
            end.append(block[-1] + 1)
            positions.append(draw.choices(block, k=3))
        assert same(call(cache, states, row, start, end, positions), uncached(model, states, positions)), step


def test_a_drafted_state_that_is_a_block_ahead_is_not_kept():
    model, x = model_of(block_size=4), tokens(1)
    cache, draft = model.new_cache(None, 1, LENGTH), torch.cat([x[:, :4], tokens(1, seed=1)[:, 4:]], 1)
    both = torch.cat([draft, x])
    assert same(call(cache, both, [0, 0], [8, 4], [12, 8]), uncached(model, both, [[8], [4]]))
    assert same(call(cache, x, [0], [8], [12]), uncached(model, x, [[8]]))


def test_stored_blocks_are_really_read_from_the_cache():
    model, x = model_of(block_size=4), tokens(1)
    cache = model.new_cache(None, 1, LENGTH)
    first = call(cache, x, [0], [9], [12])
    x[0, :8] = 0
    assert same(call(cache, x, [0], [9], [12]), first)
    assert not same(uncached(model, x, [[9]]), first)


def computed_shapes(model):
    shapes = []
    model.backbone.vocab_embed.register_forward_hook(lambda _, inputs, __: shapes.append(tuple(inputs[0].shape)))
    return shapes


def test_a_prompt_is_computed_once_and_a_finished_block_once_more():
    model, x = model_of(block_size=4), tokens(1)
    cache, shapes = model.new_cache(None, 1, LENGTH), computed_shapes(model)
    for start, end in [(9, 12), (9, 12), (12, 16), (13, 16), (16, 20), (20, 22), (20, 22)]:
        call(cache, x, [0], [start], [end])
    assert [width for _, width in shapes] == [12, 4, 8, 4, 8, 6, 2]


def test_a_call_after_a_long_prompt_costs_a_block():
    model, x = model_of(block_size=16), tokens(1, 400)
    cache = model.new_cache(None, 1, 400)
    call(cache, x, [0], [384], [400])
    with FlopCounterMode(display=False) as cached:
        call(cache, x, [0], [384], [400])
    with FlopCounterMode(display=False) as whole:
        uncached(model, x, [[384]])
    assert 0 < 15 * cached.get_total_flops() < whole.get_total_flops()


def test_there_is_no_exact_cache_where_stored_keys_would_change():
    assert model_of().new_cache(None, 1, 8) is None
    assert model_of(block_size=4, time_conditioning=True).new_cache(None, 1, 8) is None
    assert model_of(block_size=4).train().new_cache(None, 1, 8) is None
    assert model_of(block_size=4, dropout=0).train().new_cache(None, 1, 8) is not None


def stale_logits(model, old, new, fresh, positions):
    """Fast-dLLM written plainly: a whole pass on `new`, whose keys and values outside `fresh` are those of `old`."""
    kept = {}

    def replaced(layer, *current):
        stale = kept.setdefault(layer, current)
        return tuple(torch.where(fresh[:, None], now, then) for now, then in zip(current, stale, strict=True))

    context = _layers.attention_context(old, model.backbone.head_dim, None)._replace(with_stored=replaced)
    sigma = -torch.log1p(-model.schedule.mask_rate(torch.tensor([0.5]))) * model.time_conditioning
    model.backbone(old, sigma.float(), context=context)
    return _layers.take_rows(model.backbone(new, sigma.float(), context=context), torch.tensor(positions))


@approximate
@pytest.mark.parametrize("timed", [True, False])
def test_an_approximate_cache_is_exact_when_a_start_changes_and_stale_between(kind, timed):
    model, x = model_of(time_conditioning=timed), ragged()
    cache, rows = model.new_cache(kind, 4, LENGTH), [0, 1, 2, 3]
    for step, start in enumerate((9, 13, 9)):
        positions = [[start, start + 3]] * 4
        span = (rows, [start] * 4, [start + 4] * 4, positions)
        assert same(call(cache, x, *span), uncached(model, x, positions))
        fresh = (torch.arange(LENGTH) >= start) & (torch.arange(LENGTH) < (start + 4 if kind == "dual" else LENGTH))
        for seed in (1, 2):
            new = x.clone()
            new[:, start : start + 4] = tokens(4, 4, seed + 2 * step)
            logits = call(cache, new, *span)
            assert same(logits, stale_logits(model, x, new, fresh, positions))
            assert not same(logits, uncached(model, new, positions))
        x = new


@approximate
def test_rows_refresh_apart_and_get_what_they_would_alone(kind):
    model, x = model_of(), ragged()
    together, alone = model.new_cache(kind, 4, LENGTH), [model.new_cache(kind, 1, LENGTH) for _ in x]
    for step, starts in enumerate([[3, 5, 9, 11], [3, 7, 9, 13], [5, 7, 9, 13], [5, 7, 19, 15], [7, 7, 19, 15]]):
        x[range(4), starts] = step
        row = [0, 1, 2, 3] if step < 3 else [3, 0, 2]
        start = [starts[one] for one in row]
        expected = [call(alone[one], x[one, None], [0], [at], [at + 2]) for one, at in zip(row, start, strict=True)]
        assert same(call(together, x[row], row, start, [at + 2 for at in start]), torch.cat(expected))


@approximate
def test_drafted_states_get_what_each_would_alone(kind):
    model, x = model_of(), tokens(1).repeat(3, 1)
    x[:, 8] = torch.tensor([MASK, 1, 2])
    cache = model.new_cache(kind, 1, LENGTH)
    call(cache, x[:1], [0], [8], [12])
    each = torch.cat([call(cache, state[None], [0], [8], [12]) for state in x])
    assert same(call(cache, x, [0] * 3, [8] * 3, [12] * 3), each)


@pytest.mark.parametrize(("kind", "widths"), [("prefix", [22, 14]), ("dual", [22, 4])])
def test_an_approximate_cache_computes_what_its_name_says(kind, widths):
    model, x = model_of(), tokens(1)
    cache, shapes = model.new_cache(kind, 1, LENGTH), computed_shapes(model)
    for _ in range(2):
        call(cache, x, [0], [8], [12])
    assert [width for _, width in shapes] == widths


def test_one_rows_refresh_does_not_widen_the_others():
    model, x = model_of(), tokens(3)
    cache = model.new_cache("dual", 3, LENGTH)
    call(cache, x, [0, 1, 2], [8, 8, 8], [12, 12, 12])
    shapes = computed_shapes(model)
    call(cache, x, [0, 1, 2], [8, 12, 8], [12, 16, 12])
    assert shapes == [(2, 4), (1, LENGTH)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cache_runs_in_the_models_dtype(dtype):
    model, x = model_of(block_size=4).to(dtype), ragged().int()
    cache = model.new_cache(None, 4, LENGTH)
    for start in (9, 13):
        logits = call(cache, x, [0, 1, 2, 3], [start] * 4, [start + 2] * 4)
        tolerance = 50 * torch.finfo(dtype).eps
        torch.testing.assert_close(logits, uncached(model, x, [[start]] * 4), atol=tolerance, rtol=0)


def test_an_unknown_cache_is_refused_with_those_that_there_are():
    with pytest.raises(ValueError, match="'prefix' and 'dual', got 'triple'"):
        model_of().new_cache("triple", 1, 8)
    with pytest.raises(ValueError, match="block-causal model has no approximate cache"):
        model_of(block_size=4).new_cache("dual", 1, 8)


def test_a_cache_warns_past_the_models_length():
    cache = model_of(block_size=4, model_length=12).new_cache(None, 1, LENGTH)
    with pytest.warns(UserWarning, match="longer than the model's length of 12"):
        call(cache, tokens(1), [0], [12], [16])
