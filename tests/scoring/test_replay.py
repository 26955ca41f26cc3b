import math

import pytest
import torch

import mdm_kernels as mk
from tests.scoring.denoisers import MASK, Gathering, Mixer, V, gradient, saved_bytes

X = [[3, 1] + [MASK] * 10, [MASK] * 5 + [2] + [MASK] * 3, [4, 4, 4], [5] + [MASK] * 11]
_GENERATOR = torch.Generator().manual_seed(0)
ALLOWED = torch.rand(4, 12, V, generator=_GENERATOR) < 0.6
ALLOWED[..., 0] = True
BIAS = torch.randn(4, 12, V, generator=_GENERATOR)

SAMPLERS = [
    mk.FirstHitting(),
    mk.FirstHitting(4),
    mk.Ancestral(6),
    mk.Ancestral(times=(0.9, 0.4, 0.3, 0)),
    mk.Confidence(),
    mk.Confidence(4, rank="random"),
    mk.Confidence(threshold=0.6),
]


def by_the_whole_state(rows, at):
    """It writes to its rows, and uses all that it is told."""
    rows[:, 1] += at.call / 4 + at.position / 9 + at.generated[at.sequence].sum(1) / 7
    return rows.mul_(1 + at.tokens[at.sequence].sum(1, keepdim=True) / 100)


OPTIONS = {
    "plain": {},
    "filters": {"temperature": 0.7, "top_k": 4, "top_p": 0.8, "min_p": 0.05, "exclude": [2, MASK]},
    "filters in the other order": {"top_k": 3, "top_p": 0.9, "filter_order": "top_p_first", "top_p_boundary": "drop"},
    "by sequence": {"temperature": [0.5, 0, 1, 2], "top_k": [0, 2, 3, 4], "seed": torch.arange(4), "offset": 3},
    "a falling temperature": {"temperature": lambda share: 1.5 - share, "method": "gumbel"},
    "raw": {"temperature": 0, "top_k": 2, "scores": "raw", "bias": BIAS[0, 0], "allowed": ALLOWED[0, 0]},
    "allowed and bias": {"allowed": ALLOWED, "bias": BIAS},
    "a bitmask": {"allowed": (ALLOWED * 2 ** torch.arange(V)).sum(-1, keepdim=True).int()},
    "guidance and shift": {"guidance": 1.5, "shift_logits": True, "schedule": mk.schedules.Cosine()},
    "process": {"process": by_the_whole_state, "bias": BIAS, "guidance": 0.5},
    "penalty": {"process": mk.Penalty(repetition=1.5, presence=0.5), "pad_id": -7},
    "blocks": {"block_length": 4},
    "absolute blocks": {"block_length": 4, "block_align": "absolute", "shift_logits": True},
    "lookahead": {"lookahead": 4, "method": "gumbel", "process": by_the_whole_state},
}


def run(model, x=X, **options):
    return mk.generate(model, x, mask_id=MASK, **{"seed": 0} | options)


def replayed(model, generation, **options):
    return mk.replay(model, generation, mask_id=MASK, **{"seed": 0, "x": X} | options)


def assert_same(logprobs, generation):
    torch.testing.assert_close(logprobs, generation.logprobs, atol=3e-5, rtol=0)


@pytest.mark.parametrize("name", OPTIONS)
@torch.no_grad()
def test_it_gives_the_runs_own_log_probabilities(name):
    for number, sampler in enumerate(SAMPLERS):
        model = (Mixer, Gathering)[number % 2]()
        generation = run(model, sampler=sampler, **OPTIONS[name])
        assert generation.logprobs.sum() < -1
        assert_same(replayed(model, generation, sampler=sampler, batch_size=5, **OPTIONS[name]), generation)


@torch.no_grad()
def test_rows_that_need_arithmetic_are_the_same_in_chunks(monkeypatch):
    generation = run(Gathering(), sampler=mk.Ancestral(3), **OPTIONS["process"])
    monkeypatch.setattr("mdm_kernels._scoring.scorer.CHUNK_ELEMENTS", {"cpu": 2 * V})
    assert_same(replayed(Gathering(), generation, sampler=mk.Ancestral(3), **OPTIONS["process"]), generation)


@pytest.mark.parametrize("kind", [Mixer, Gathering])
def test_the_gradient_is_that_of_the_states_which_the_denoiser_saw(kind):
    """Of another model than the run's, as in a policy gradient."""
    old, new = Mixer(0), kind(1)
    options = {"sampler": mk.FirstHitting(5), "temperature": 0.8, "guidance": 0.5, "bias": BIAS[0, 0]}
    options["process"] = lambda rows, at: rows.mul_(1 + at.call)
    generation = run(old, X[:1], **options)
    expected = 0
    for step, state in enumerate(old.inputs):
        conditional, unconditional = new(*state)
        logits = (1.5 * conditional - 0.5 * unconditional + BIAS[0, 0]) * (1 + step) / 0.8
        expected += logits.log_softmax(1).gather(1, generation.tokens.T)[generation.order[0] == step].sum()
    total = replayed(new, generation, x=None, batch_size=2, **options).sum()
    torch.testing.assert_close(total, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(gradient(total, new), gradient(expected, new), atol=1e-3, rtol=1e-5)


def test_what_is_kept_for_the_backward_pass_is_one_calls():
    model = Mixer()
    generation = run(model)
    few, few_bytes = saved_bytes(lambda: replayed(model, generation, batch_size=1).sum())
    whole, whole_bytes = saved_bytes(lambda: replayed(model, generation, batch_size=64).sum())
    assert few_bytes < whole_bytes / 10
    torch.testing.assert_close(gradient(few, model), gradient(whole, model))


@pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
@pytest.mark.parametrize("name", ["plain", "a falling temperature", "process", "blocks"])
@torch.no_grad()
def test_a_run_with_stop_is_rebuilt_from_its_history(sampler, name):
    model, history = Mixer(), []
    options = {"sampler": sampler, "stop": [1, 3, 5], **OPTIONS[name]}
    generation = run(model, callback=history.append, **options)
    assert (generation.tokens[[0, 3], -1] == -1).any()
    assert_same(replayed(model, generation, history=history, **options), generation)


@torch.no_grad()
def test_a_run_with_stop_needs_a_history_only_if_an_erased_token_may_have_been_seen():
    model = Mixer()
    for options in ({"block_length": 1}, {"block_length": 4, "sampler": mk.Confidence(1)}):
        generation = run(model, stop=[1, 3, 5], **options)
        assert (generation.tokens[[0, 3], -1] == -1).any()
        assert_same(replayed(model, generation, **options), generation)
    generation = run(model, stop=[1, 3, 5])
    with pytest.raises(ValueError, match=r"`stop` erased position \d+ of sequence \d.*history"):
        replayed(model, generation)
    for stop in (None, [1, 3, 5]):
        with pytest.raises(ValueError, match="pass the run's x"):
            replayed(model, generation, x=None, stop=stop)


@torch.no_grad()
def test_a_padded_run_without_stop_needs_no_x():
    generation = run(Mixer())
    assert_same(replayed(Mixer(), generation, x=None, stop=()), generation)


def test_a_history_that_misses_steps_is_refused():
    history = []
    generation = run(Mixer(), callback=history.append, lookahead=4, method="gumbel")
    with pytest.raises(ValueError, match="no lookahead"):
        replayed(Mixer(), generation, history=history)


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (mk.FirstHitting(4, solver="extrapolation"), "solver='extrapolation'"),
        (mk.FirstHitting(4, solver="predictor_corrector"), "solver='predictor_corrector'"),
        (mk.FirstHitting(12, solver="predictor_corrector"), "solver='predictor_corrector'"),
        (mk.Ancestral(8, remask="cap", eta=0.3), "remask='cap'.*rewrites tokens"),
        (mk.Ancestral(1000, remask="cap", eta=0.002), "remask='cap'.*rewrites tokens"),
    ],
)
def test_a_run_that_cannot_be_rebuilt_is_refused_even_if_its_sampler_is_not_named(sampler, message):
    model = Mixer(time_conditioning=False)
    generation = run(model, sampler=sampler)
    with pytest.raises(ValueError, match=message):
        replayed(model, generation, sampler=sampler)
    with pytest.raises(ValueError, match="pass its sampler"):
        replayed(model, generation)


@torch.no_grad()
def test_only_a_denoiser_that_uses_the_time_needs_the_seed():
    model = Mixer(time_conditioning=False)
    for options in ({}, {"sampler": mk.Ancestral(20), "method": "gumbel", "gumbel_cap": 2.0}):
        generation = run(model, **options)
        before = torch.get_rng_state()
        assert_same(replayed(model, generation, seed=None, **options), generation)
        assert torch.equal(torch.get_rng_state(), before)
    generation = run(Mixer())
    with pytest.raises(ValueError, match=r"needs the run's seed.*time_conditioning = False"):
        replayed(Mixer(), generation, seed=None)
    with pytest.raises(ValueError, match="times cannot be rebuilt"):
        replayed(Mixer(), generation, seed=1)


def test_a_token_that_the_law_cannot_draw_gets_minus_infinity():
    generation = run(Mixer())
    logprobs = replayed(Mixer(), generation, exclude=[1])
    assert logprobs.isinf().any()
    assert torch.equal(logprobs == -math.inf, (generation.tokens == 1) & (generation.order >= 0))


def test_a_run_with_nothing_to_fill_in_makes_no_call():
    model = Mixer()
    for x in ([[1, 2]], [[]], torch.zeros(0, 3, dtype=torch.int64)):
        generation = run(model, x)
        assert_same(replayed(model, generation, x=None), generation)
    assert not model.inputs


def with_token(token):
    generation = run(Mixer())
    generation.tokens[0, 5] = token
    return generation


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda: {"generation": with_token(MASK)}, ValueError, "position 5 of sequence 0 holds the mask"),
        (lambda: {"generation": with_token(99)}, ValueError, "position 5 of sequence 0 holds id 99.*below V = 7"),
        (lambda: {"generation": with_token(-1)}, ValueError, "position 5 of sequence 0 is padding"),
        (lambda: {"generation": run(Mixer()).tokens}, TypeError, "must be the Generation"),
        (lambda: {"generation": run(Mixer())._replace(order=torch.arange(3))}, ValueError, "order must have shape"),
        (lambda: {"x": X[:2]}, ValueError, r"x must have shape \[4, 12\]"),
        (lambda: {"x": X[::-1]}, ValueError, "differ from it at position 0 of sequence 0"),
        (lambda: {"history": [torch.zeros(4, 12)]}, TypeError, "history must list the Steps"),
        (lambda: {"cache": "prefix"}, ValueError, "approximate cache='prefix'"),
        (lambda: {"sampler": "confidence"}, TypeError, "sampler must be a Sampler"),
        (lambda: {"temprature": 2}, TypeError, "unexpected keyword argument 'temprature'"),
        (lambda: {"temperature": lambda share: -1}, ValueError, r"temperature\(0\) must be in"),
        (lambda: {"process": lambda rows, at: rows[:, :2]}, ValueError, "process must return rows of the shape"),
        (lambda: {"bias": torch.full((V,), math.nan)}, ValueError, "row for position 2 of sequence 0 held NaN"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        replayed(**{"model": Mixer(), "generation": run(Mixer())} | change())


@pytest.mark.parametrize("blocks", [{}, {"block_length": 4}, {"block_length": 4, "stop": [1, 3]}])
@pytest.mark.parametrize(
    "sampler", [mk.samplers.SEDD(6), mk.Confidence(6, counts="cosine", noise=2.0, anneal=True)], ids=repr
)
@torch.no_grad()
def test_steps_that_depend_on_the_logits_get_their_times(sampler, blocks):
    history = []
    options = {"sampler": sampler, "schedule": mk.schedules.Linear(1e-3), **blocks}
    generation = run(Mixer(), callback=history.append, **options)
    assert_same(replayed(Mixer(), generation, history=history, **options), generation)


@pytest.mark.parametrize(
    "sampler",
    [mk.Confidence(edit=0.3), mk.Confidence(remask="p2"), mk.samplers.EntropyBound(4), mk.samplers.UniformNoise(4)],
    ids=repr,
)
def test_samplers_that_edit_or_have_no_mask_are_refused(sampler):
    model = Mixer(time_conditioning=False)
    generation = run(model, sampler=sampler)
    with pytest.raises(ValueError, match=f"{type(sampler).__name__}.*rewrites tokens"):
        replayed(model, generation, sampler=sampler)
    with pytest.raises(ValueError, match="pass its sampler"):
        replayed(model, generation)
