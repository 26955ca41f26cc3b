import math
import pickle

import pytest
import torch

import mdm_kernels as mk
from tests.samplers.every import EVERY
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
    return mk.replay(model, generation, mask_id=MASK, **options)


def assert_same(logprobs, generation):
    torch.testing.assert_close(logprobs, generation.logprobs, atol=3e-5, rtol=0)


@pytest.mark.parametrize("name", OPTIONS)
@torch.no_grad()
def test_it_gives_the_runs_own_log_probabilities(name):
    for number, sampler in enumerate(SAMPLERS):
        model = (Mixer, Gathering)[number % 2]()
        generation = run(model, sampler=sampler, **OPTIONS[name])
        assert generation.logprobs.sum() < -1
        repeated = {"sampler": sampler, "x": X, **OPTIONS[name]} if number % 3 == 0 else {}  # They may be left out.
        assert_same(replayed(model, generation, batch_size=5, **repeated), generation)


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
    total = replayed(new, generation, batch_size=2).sum()
    torch.testing.assert_close(total, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(gradient(total, new), gradient(expected, new), atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("guidance", [0.5, -1.0])
def test_guidance_and_a_bias_are_read_by_the_kernels_with_both_derivatives(guidance, monkeypatch):
    old, new = Mixer(0), Gathering(1)
    generation = run(old, X[:1], sampler=mk.FirstHitting(3), temperature=0.8, guidance=guidance, bias=BIAS[:1])
    expected = 0
    for step, state in enumerate(old.inputs):
        conditional, unconditional = new(*state)
        logits = (conditional + guidance * (conditional - unconditional) + BIAS[0]) / 0.8
        expected += logits.log_softmax(1).gather(1, generation.tokens.T)[generation.order[0] == step].sum()
    monkeypatch.setattr("mdm_kernels._core.sources.guided", None)
    total = replayed(new, generation).sum()

    def derivatives(value):
        (first,) = torch.autograd.grad(value, new.head, create_graph=True)
        return value, first, gradient(first.square().sum(), new)

    torch.testing.assert_close(derivatives(total), derivatives(expected))


def test_what_is_kept_for_the_backward_pass_is_one_calls():
    model = Mixer()
    generation = run(model)
    few, few_bytes = saved_bytes(lambda: replayed(model, generation, batch_size=1).sum())
    whole, whole_bytes = saved_bytes(lambda: replayed(model, generation, batch_size=64).sum())
    assert few_bytes < whole_bytes / 10
    torch.testing.assert_close(gradient(few, model), gradient(whole, model))


@pytest.mark.parametrize("name", [name for name in EVERY if name != "extrapolation"])
@torch.no_grad()
def test_every_sampler_is_replayed_with_the_tokens_that_stop_erased(name):
    model = Mixer()
    options = {"stop": [1, 3, 5], "process": by_the_whole_state, "temperature": lambda share: 1.5 - share}
    for more in ({}, {"block_length": 4, "lookahead": 2}):
        generation = run(model, **options | EVERY[name] | more)
        assert (generation.tokens[[0, 3], -1] == -1).any()
        assert_same(replayed(model, generation), generation)


@torch.no_grad()
def test_some_sequences_of_a_run_are_replayed_with_their_own_options():
    generation = run(Mixer(), sampler=mk.Ancestral(6, remask="cap", eta=0.3), **OPTIONS["by sequence"], bias=BIAS)
    some = generation.take([3, 0, 0])
    assert torch.equal(some.tokens, generation.tokens[[3, 0, 0]])
    assert_same(replayed(Mixer(), some), some)
    assert_same(replayed(Mixer(), pickle.loads(pickle.dumps(some))), some)


@torch.no_grad()
def test_an_option_that_is_given_replaces_the_runs():
    options = {"sampler": mk.FirstHitting(1), "temperature": lambda share: 0.5, "top_k": 3}
    generation = run(Mixer(), X[:1], **options)
    logits = Mixer()(torch.tensor(X[:1]), generation.record.history.tabulated().t[:, 0])
    for given, scale in (({"scores": "raw"}, 1), ({"temperature": 2, "top_k": 0}, 0.5), ({"top_k": 0}, 2)):
        expected = (scale * logits).log_softmax(2).gather(2, generation.tokens[..., None])[:, 2:, 0]
        torch.testing.assert_close(replayed(Mixer(), generation, **given)[:, 2:], expected, atol=3e-5, rtol=0)


def test_it_leaves_torchs_generator_alone():
    generation = run(Mixer(), seed=None)
    before = torch.get_rng_state()
    assert_same(replayed(Mixer(), generation), generation)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_token_that_the_law_cannot_draw_gets_minus_infinity():
    generation = run(Mixer())
    logprobs = replayed(Mixer(), generation, exclude=[1])
    assert logprobs.isinf().any()
    assert torch.equal(logprobs == -math.inf, (generation.tokens == 1) & (generation.order >= 0))


@pytest.mark.parametrize("options", [{"temperature": lambda share: 1 - share}, {"process": lambda rows, at: 2 * rows}])
def test_a_run_with_a_lambda_is_pickled_without_its_record(options):
    generation = run(Mixer(), **options)
    opened = pickle.loads(pickle.dumps(generation))
    assert all(map(torch.equal, opened[:3], generation[:3]))
    assert_same(replayed(Mixer(), generation), generation)
    with pytest.raises(ValueError, match="cannot be pickled"):
        replayed(Mixer(), opened)


def test_a_run_with_nothing_to_fill_in_makes_no_call():
    model = Mixer()
    for x in ([[1, 2]], [[]], torch.zeros(0, 3, dtype=torch.int64)):
        generation = run(model, x)
        assert_same(replayed(model, generation), generation)
    assert not model.inputs


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda: {"generation": run(Mixer()).tokens}, TypeError, "must be the Generation"),
        (lambda: {"generation": mk.Generation(*run(Mixer()))}, ValueError, "rebuilt from its parts"),
        (lambda: {"generation": run(Mixer(), **EVERY["extrapolation"])}, ValueError, "as extrapolation does"),
        (lambda: {"model": lambda x, t: torch.zeros(*x.shape, 3)}, ValueError, "mask_id must be at most V = 3"),
        (lambda: {"cache": "prefix"}, ValueError, "approximate cache='prefix'"),
        (lambda: {"temprature": 2}, TypeError, "unexpected keyword argument 'temprature'"),
        (lambda: {"temperature": lambda share: -1}, ValueError, r"temperature\(0\) must be in"),
        (lambda: {"process": lambda rows, at: rows[:, :2]}, ValueError, "process must return rows of the shape"),
        (lambda: {"bias": torch.full((V,), math.nan)}, ValueError, "row for position 2 of sequence 0 held NaN"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        replayed(**{"model": Mixer(), "generation": run(Mixer())} | change())


def test_new_keywords_for_one_pass_of_guidance_keep_those_of_the_other():
    def denoiser(x, t, scale):
        return scale[:, None, None] * torch.arange(V).sin().expand(*x.shape, V)

    options = {"model_kwargs": {"scale": torch.arange(4.0)}, "uncond_kwargs": {"scale": 0}, "constraint": None}
    result = mk.generate(denoiser, X, mask_id=MASK, guidance=1, seed=0, **options)
    for name, value in options.items():
        again = mk.replay(denoiser, result, mask_id=MASK, **{name: value})
        torch.testing.assert_close(again, result.logprobs, rtol=0, atol=1e-4)


def test_a_run_in_inference_mode_is_replayed_with_a_gradient():
    logits = torch.zeros(V, requires_grad=True)

    def denoiser(x, t):
        return logits.expand(*x.shape, V)

    with torch.inference_mode():
        result = mk.generate(denoiser, [[0, MASK]], mask_id=MASK, allowed=torch.arange(V) < 2, bias=torch.ones(V))
    mk.replay(denoiser, result, mask_id=MASK).sum().backward()
    assert logits.grad[result.tokens[0, 1]].item() == pytest.approx(0.5)
