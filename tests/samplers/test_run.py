"""`Run`: whenever a sequence joined and however it was moved, it is what it would be alone."""

import dataclasses
import functools
import gc
import itertools
import math
import random
import weakref
from typing import NamedTuple

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels._core import runner
from mdm_kernels._decode import caches
from mdm_kernels.samplers import _first_hitting
from mdm_kernels.testing import IdealDenoiser, assert_law
from tests.rows import packed, rng
from tests.samplers import exact_laws
from tests.samplers.every import EVERY
from tests.samplers.test_generate import MASK, Network

BY_LABEL = torch.randn(4, MASK, generator=rng(), dtype=torch.float64)


class Labelled:
    """A denoiser or a cache, with a class label and without the mask's column. The shift is for SEDD."""

    def __init__(self, inner):
        self._inner = inner

    def __call__(self, x, t, *rest, label):
        return self._inner(x, t, *rest)[..., :MASK] + BY_LABEL[label][:, None] - 8 * t[:, None, None] - 3

    def take(self, rows, length):
        return Labelled(self._inner.take(rows, length))


def steady(x, t):
    """One more token moves the logits a little, so some drafts are right and some wrong."""
    return Network()(x, t) / 4 + ((x >= 0).cumsum(1)[..., None] * torch.arange(2, 9) % 5) / 2


@functools.cache
def transformer(block_size):
    """A real MDM, with its caches. In float64, no rounding moves a token."""
    mdm = mk.models.MDM(mk.models.MDMConfig(MASK + 1, hidden_dim=8, n_blocks=2, n_heads=2, block_size=block_size))
    generator = rng(1)
    for parameter in mdm.double().requires_grad_(False).parameters():
        parameter.normal_(0, 0.5, generator=generator)
    denoiser = Labelled(mdm)
    denoiser.facts = mdm.facts
    denoiser.logits_at = Labelled(mdm.logits_at)
    denoiser.new_cache = lambda *arguments: Labelled(mdm.new_cache(*arguments))
    return denoiser


def shared_options(chance, kind):
    """The denoiser, the keywords that shape its tokens, and those that must not."""
    shaping = {"block_length": chance.choice([None, 2, 4]), "guidance": chance.choice([0, 1.5])}
    shaping |= {"shift_logits": chance.random() < 0.3, "process": chance.choice([None, mk.Penalty(repetition=1.5)])}
    shaping |= {"uncond_kwargs": {"label": 3}}
    ahead = {"lookahead": chance.choice([1, 1, 3])}
    if kind == "no cache":
        return Labelled(steady), shaping, ahead
    if kind == "exact cache":
        return transformer(3), shaping | {"block_length": "auto", "cache": False}, ahead | {"cache": True}
    return transformer(None), shaping | {"block_length": 3, "cache": chance.choice(["prefix", "dual"])}, {}


class Request(NamedTuple):
    x: list
    options: dict
    reseeds: tuple = ()  # Each is the steps taken, and the new seed.


def new_request(chance):
    length = chance.randint(1, 10)
    x = [chance.choice([0, 3, MASK, MASK, MASK, MASK]) for _ in range(length)]
    generator = rng(chance.randrange(99))
    allowed = (torch.rand(1, length, MASK, generator=generator) < 0.7) | (torch.arange(MASK) == 2)
    choices = {
        "temperature": [None, None, 0.0, 0.6, lambda share: 1.5 - share],
        "top_k": [None, None, 3],
        "top_p": [None, None, torch.linspace(0.6, 0.9, length)[None]],
        "allowed": [None, None, allowed, packed(allowed), allowed[0, 0]],
        "bias": [None, None, torch.randn(1, length, MASK, generator=generator), torch.arange(MASK).half() / 4],
        "stop": [(), (), [4], [1, 5]],
    }
    options = {name: chance.choice(values) for name, values in choices.items()}
    label = torch.tensor([chance.randrange(3)])
    return Request(x, options | {"seed": [chance.randrange(2**62)], "model_kwargs": {"label": label}})


def alone(denoiser, request, options):
    run = mk.Run(denoiser, [request.x], **options, **request.options)
    for steps, seed in request.reseeds:
        while run.nfe < steps and not run.done:
            run.step()
        run.take([0], seed=[seed])
    return run.finish()


def assert_each_is_itself_alone(name, kind, seed):
    chance = random.Random(f"{name} {kind} {seed}")
    denoiser, options, neutral = shared_options(chance, kind)
    options |= {"mask_id": MASK, **EVERY[name]}
    requests = [new_request(chance)]
    run = mk.Run(denoiser, [requests[0].x], **options | neutral, **requests[0].options)
    for action in chance.sample(["add"] * 4 + ["step"] * 6 + ["take", "take", "reseed"], 13):
        if action == "step":
            run.step()
        elif action == "add":
            requests.append(new_request(chance))
            run.add([requests[-1].x], **requests[-1].options)
        else:
            index = chance.choices(range(len(requests)), k=chance.randint(1, 4))
            requests = [requests[number] for number in index]
            seeds = None
            if action == "reseed":
                seeds = [chance.randrange(2**62) for _ in index]
                events = zip(run.batch.state.step[index].tolist(), seeds, strict=True)
                requests = [one._replace(reseeds=(event,)) for one, event in zip(requests, events, strict=True)]
            run.take(index, seeds)
    together = run.finish()
    for number, request in enumerate(requests):
        length = len(request.x)
        for part, own, padding in zip(together, alone(denoiser, request, options), (-1, -1, 0), strict=False):
            torch.testing.assert_close(part[number, :length], own[0], rtol=0, atol=1e-5)
            assert (part[number, length:] == padding).all()
    if name != "extrapolation" and kind != "approximate cache":
        torch.testing.assert_close(mk.replay(denoiser, together, mask_id=MASK), together.logprobs, rtol=0, atol=1e-4)


KINDS = ["no cache", "exact cache", "approximate cache"]


@pytest.mark.parametrize("name", EVERY)
def test_each_sequence_is_itself_alone(name):
    assert_each_is_itself_alone(name, KINDS[list(EVERY).index(name) % 3], 0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", EVERY)
def test_each_sequence_is_itself_alone_with_every_kind_of_cache(name, kind):
    for seed in range(4):
        assert_each_is_itself_alone(name, kind, seed)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_that_property_catches_a_cache_whose_rows_are_mixed_up(kind, monkeypatch):
    take = caches.Cache.take

    def mixed_up(self, rows, length):
        taken = take(self, rows, length)
        taken._own = self._own.take(torch.from_numpy(rows).flip(0), length)
        return taken

    monkeypatch.setattr(caches.Cache, "take", mixed_up)
    with pytest.raises((AssertionError, ValueError), match=r"Tensor-likes|span"):
        for seed in range(10):
            assert_each_is_itself_alone("first hitting", kind, seed)


X = [[1, *[MASK] * 7], [MASK] * 5, [2, 2, *[MASK] * 6]]


def start(x=X, denoiser=steady, **options):
    return mk.Run(denoiser, x, mask_id=MASK, **{"seed": 0, **options})


def test_under_one_seed_a_sequence_that_joins_is_the_runs_next():
    run = start(X[:1], temperature=0.7, stop=[4])
    run.step()
    run.add(X[1:])
    torch.testing.assert_close(run.finish()[:3], start(temperature=0.7, stop=[4]).finish()[:3], rtol=0, atol=0)


def test_an_empty_run_takes_sequences_and_is_as_narrow_as_they_are():
    run = start()
    run.step()
    run.take([])
    assert run.done and run.result().tokens.shape == (0, 8)
    run.add(X[1:2], seed=[5])
    assert not run.done and torch.equal(run.finish().tokens, start(X[1:2], seed=[5]).finish().tokens)


@pytest.mark.parametrize("name", ["first hitting", "remask cap", "p2"])
def test_a_result_on_the_way_stays_as_it_is_and_can_be_replayed(name):
    run = start(X[1:2], **EVERY[name])
    results = []
    while not run.done:
        run.step()
        if run.nfe == 2:
            run.add(X[:1])
        results.append((run.result(), run.tokens))
    for result, tokens in results:
        assert torch.equal(result.tokens, tokens)
        assert (result.order[tokens == MASK] == -1).all()
        torch.testing.assert_close(mk.replay(steady, result, mask_id=MASK), result.logprobs, rtol=0, atol=1e-4)


JOINT = exact_laws.correlated_joint()
RATES = [1, 0.75, 0.5, 0.25, 0]
LAWS = {
    "first hitting": (mk.FirstHitting(), JOINT),
    "parallel": (mk.FirstHitting(3), exact_laws.parallel(JOINT, 3)),
    "predictor-corrector": (mk.FirstHitting(3, solver="predictor_corrector"), exact_laws.parallel(JOINT, 3, True)),
    "ancestral": (mk.Ancestral(4), exact_laws.ancestral(JOINT, RATES)),
    "remasking": (mk.Ancestral(4, remask="cap", eta=0.4), exact_laws.ancestral(JOINT, RATES, lambda b: min(0.4, b))),
}


def forked(sampler, parents, count=12_000):
    run = mk.Run(IdealDenoiser(JOINT), torch.full((parents, 4), 2), mask_id=2, sampler=sampler, seed=1)
    run.step()
    first = run.tokens
    run.take(torch.arange(count) % parents, seed=torch.arange(count))
    return first, run.finish()


@pytest.mark.parametrize("name", LAWS)
def test_a_new_seed_keeps_the_distribution(name):
    sampler, law = LAWS[name]
    assert_law(forked(sampler, 12_000)[1].tokens, law)


@pytest.mark.parametrize("name", ["ancestral", "remask cap", "remask conf"])
def test_a_new_seed_does_not_put_off_a_reveal_that_is_due(name):
    """These samplers have skipped ahead to it, so to flip its coins again would slow the process down."""
    times = []
    run = start(X[:1], lambda x, t: times.append(t) or steady(x, t), **EVERY[name])
    run.step()
    run.take([0] * 20, seed=list(range(20)))
    run.step()
    assert len(times[1].unique()) == 1


def assert_forks_are_independent():
    """Given their common first token, in their tokens and in their order."""
    first, result = forked(mk.FirstHitting(), 1, 4000)
    is_open = first[0] == 2
    given = JOINT[tuple(slice(None) if token == 2 else token for token in first[0].tolist())]
    assert_law(result.tokens[:, is_open], given)
    assert_law(result.order[:, is_open].argmin(1), torch.ones(3))


def test_forks_with_new_seeds_are_independent():
    assert_forks_are_independent()


def test_that_check_catches_forks_that_keep_their_order(monkeypatch):
    monkeypatch.setattr(_first_hitting, "shuffled", lambda state: state.carry)
    with pytest.raises(AssertionError):
        assert_forks_are_independent()


def test_that_check_catches_forks_that_keep_their_noise(monkeypatch):
    monkeypatch.setattr("mdm_kernels._decode.batch.sequence_keys", lambda _, seeds: seeds * 0)
    with pytest.raises(AssertionError):
        assert_forks_are_independent()


def broken_for_twos(x, t):
    logits = steady(x, t)[..., :MASK] - 8 * t[:, None, None] - 3
    logits[x[:, 0] == 2, 3] = math.nan
    return logits


@pytest.mark.parametrize("lookahead", [1, 3])
@pytest.mark.parametrize("name", EVERY)
def test_an_invalid_row_ends_its_sequence_alone(name, lookahead):
    x = [[1, *[MASK] * 6], [2, *[MASK] * 6]]
    options = {"denoiser": broken_for_twos, "block_length": 3, **EVERY[name]}
    run = start(x, seed=[1, 2], lookahead=lookahead, **options)
    while not run.done:
        run.step()
    assert list(run.errors) == [1] and "position 3 of sequence 1 holds NaN" in run.errors[1]
    with pytest.raises(ValueError, match="position 3 of sequence 1 holds NaN"):
        run.finish()
    run.take([1, 0])
    assert list(run.errors) == [0]
    run.take([1])
    torch.testing.assert_close(run.finish()[:3], start(x[:1], seed=[1], **options).finish()[:3])


@pytest.mark.parametrize("name", ["first hitting", "confidence", "p2"])
def test_an_option_out_of_range_in_a_tensor_ends_its_sequence_alone(name):
    run = start(X[:1], seed=[1], **EVERY[name])
    run.add(X[1:2], temperature=torch.tensor([-1.0]))
    while not run.done:
        run.step()
    assert list(run.errors) == [1] and "temperature" in run.errors[1]
    assert torch.equal(run.tokens[:1], start(X[:1], seed=[1], **EVERY[name]).finish().tokens)


def test_keywords_that_are_not_by_sequence_are_passed_as_they_are():
    def denoiser(x, t, *, scale, table, segments):
        assert table is BY_LABEL and torch.equal(segments, (x >= 0).long())
        return scale * steady(x, t)

    def keywords(length):
        return {"scale": float("0.5"), "table": BY_LABEL, "segments": torch.ones(1, length, dtype=torch.int64)}

    run = start(X[1:2], denoiser, model_kwargs=keywords(5), guidance=1.0, lookahead=2)
    run.step()
    run.add(X[:1], model_kwargs=keywords(8))
    assert (run.finish().tokens != MASK).all()


class CacheWithoutTake:
    def __call__(self, x, t):
        return steady(x, t)

    def new_cache(self, kind, rows, length):
        def cache(x, t, positions, span):
            assert span.row.max() < rows and x.shape[1] == length
            return steady(x, t)[torch.arange(len(x))[:, None], positions]

        return cache


def test_an_exact_cache_without_take_is_opened_again_and_an_approximate_one_is_refused():
    exact, stale = (start(X[1:2], CacheWithoutTake(), seed=[0], cache=cache) for cache in (True, "stale"))
    exact.step()
    stale.step()
    exact.add(X[:1], seed=[1])
    assert torch.equal(exact.finish().tokens, start(X[1::-1], seed=[0, 1]).finish().tokens)
    with pytest.raises(ValueError, match="cache='stale' has no take"):
        stale.take([0, 0])


LABELS = {"label": torch.tensor([0, 1, 2])}
MISUSES = {
    r"index must hold sequence numbers in \[0, 3\), got 3": lambda run: run.take([0, 3]),
    r"index must hold sequence numbers in \[0, 3\), got -1": lambda run: run.take([-1]),
    r"index must have shape \[3\]": lambda run: run.take([True]),
    "index must hold integers": lambda run: run.take([0.5]),
    "seed must have an entry for each of the 2": lambda run: run.take([0, 0], seed=5),
    "all sequences of a run share guidance": lambda run: run.add(X, guidance=1),
    "its own top_k, so add needs top_k too": lambda run: run.add(X, model_kwargs=LABELS),
    r"their own \['label'\]": lambda run: run.add(X, top_k=0),
    r"has shape \[\] for each sequence, got \[2\]": lambda run: run.add(
        X, top_k=0, model_kwargs={"label": torch.zeros(3, 2)}
    ),
    "only tensors with a row for each sequence may differ": lambda run: run.add(
        X, top_k=0, model_kwargs={**LABELS, "scale": 2}
    ),
    "temperature must be in": lambda run: run.add(X, top_k=0, model_kwargs=LABELS, temperature=-1),
    "allowed must": lambda run: run.add(X, top_k=0, model_kwargs=LABELS, allowed=torch.ones(99, dtype=torch.bool)),
    "bias must": lambda run: run.add(X, top_k=0, model_kwargs=LABELS, bias=torch.ones(99)),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_named_and_leaves_the_run_as_it_was(message):
    run, untouched = (start(X, Labelled(steady), top_k=[0, 2, 3], model_kwargs=LABELS) for _ in range(2))
    run.step()
    with pytest.raises((ValueError, TypeError), match=message):
        MISUSES[message](run)
    torch.testing.assert_close(run.finish(), untouched.finish())


@pytest.mark.parametrize("shape", [(1, 0), (0, 4)])
def test_an_empty_request_with_options_leaves_the_others_alone(shape):
    run = start(X[:1])
    options = {"allowed": torch.arange(7) > 0, "bias": torch.ones(7), "temperature": torch.ones(shape)}
    run.add(torch.zeros(shape, dtype=torch.int64), **options)
    assert torch.equal(run.finish().tokens[:1], start(X[:1]).finish().tokens)


@pytest.mark.parametrize("lookahead", [1, 3])
def test_a_step_that_raised_can_be_made_again(lookahead, monkeypatch):
    monkeypatch.setitem(runner.CHUNK_ELEMENTS, "cpu", 14)  # So that `process` is called between a step's writes.
    options = {"lookahead": lookahead, **EVERY["parallel"]}
    expected = start(process=lambda rows, at: rows, **options).finish()
    for failure in (1, 4, 7):
        calls = itertools.count()

        def process(rows, at, calls=calls, failure=failure):
            return rows * (1 / (next(calls) != failure))

        run = start(process=process, **options)
        with pytest.raises(ZeroDivisionError):
            run.finish()
        torch.testing.assert_close(run.finish()[:3], expected[:3])


def test_options_that_do_not_fit_are_named_at_every_step():
    run = start(bias=torch.ones(99))
    for _ in range(2):
        with pytest.raises(ValueError, match="bias must"):
            run.step()


@pytest.mark.parametrize("lookahead", [1, 3])
def test_a_cache_is_freed_as_soon_as_another_takes_its_place(lookahead):
    """The cycle collector does not know how much of a GPU's memory that holds."""
    run = start(X, CacheWithoutTake(), lookahead=lookahead)
    gc.disable()
    try:
        run.step()
        cache = weakref.ref(run.batch.cache)
        run.take([0])
        run.step()
        assert cache() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_denoiser_may_scale_its_time_in_place(mode):
    def denoiser(x, t):
        return steady(x, t.mul_(8))

    with mode():
        result = start(X[:1], denoiser).finish()
    torch.testing.assert_close(mk.replay(denoiser, result, mask_id=MASK), result.logprobs, rtol=0, atol=1e-4)


def test_on_a_cpu_a_denoiser_may_begin_to_scale_its_time_in_place_at_a_later_step():
    def denoiser(x, t):
        return steady(x, t.mul_(8) if (x == MASK).sum() <= 2 else t)

    ours, plain = (start(X[:1], model).finish() for model in (denoiser, lambda x, t: denoiser(x, t.clone())))
    replay = functools.partial(mk.replay, steady, mask_id=MASK)
    torch.testing.assert_close(replay(ours), replay(plain), rtol=0, atol=0)


def test_a_temperature_function_need_not_be_hashable():
    cooling = dataclasses.make_dataclass("Cooling", [], namespace={"__call__": lambda self, share: 1 - share})
    ours, plain = (start(temperature=function).finish() for function in (cooling(), lambda share: 1 - share))
    torch.testing.assert_close(ours, plain)


def test_one_buffer_can_serve_every_request():
    run = start(
        torch.zeros(0, 0, dtype=torch.int64), lambda x, t, shift: torch.eye(MASK)[shift, None].expand(-1, 2, -1)
    )
    bias, shift = torch.zeros(MASK), torch.zeros(1, dtype=torch.int64)
    for token in (1, 2):
        bias.fill_(-9)[[0, token]] = torch.tensor([0.0, -0.5])
        run.add([[MASK] * 2], temperature=0, bias=bias, model_kwargs={"shift": shift.fill_(token)})
    assert run.finish().tokens.tolist() == [[1, 1], [2, 2]]


@pytest.mark.parametrize("shape", [(2, 0), (0, 4)])
def test_an_empty_batch_can_be_steered_and_has_no_loss(shape):
    x = torch.zeros(shape, dtype=torch.int64)
    steered = mk.steer(steady, x, mask_id=MASK, particles=3)
    assert (steered.tokens.shape, steered.ess.tolist()) == (shape, [3] * len(x))
    assert mk.loss(steady, x, mask_id=MASK).tolist() == [0] * len(x)


def test_dropping_a_sequence_drops_its_options_that_do_not_fit_the_vocabulary():
    def flat(x, t):
        return torch.zeros(*x.shape, 3)

    run = mk.Run(flat, [[3, 3]], mask_id=3, seed=[0])
    run.add([[3, 3, 3]], bias=torch.zeros(5), seed=[1])
    run.add([[3]], bias=torch.tensor([0.0, 0.0, 99.0]), seed=[2])
    with pytest.raises(ValueError, match="bias must have V = 3"):
        run.step()
    run.take([2, 0])
    assert run.finish().tokens[0, 0] == 2


def test_lookahead_has_the_rows_of_a_planned_sampler_that_asks_for_others():
    class AllAtOnce(mk.samplers.Planned):
        def plan(self, state, blocks):
            return blocks.rank // 9, blocks.rank.double()

        def query(self, state):
            return mk.samplers.Query(state.masks(), state.time())

        def upcoming(self, state, steps):
            return state.window[:, :1]

    run = mk.Run(lambda x, t: torch.zeros(*x.shape, 3), [[3, 3, 3]], mask_id=3, sampler=AllAtOnce(), lookahead=2)
    run.step()
    assert run.done
