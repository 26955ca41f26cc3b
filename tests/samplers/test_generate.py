"""What `generate` does for every sampler."""

import gc
import math
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mdm_kernels as mk
from mdm_kernels._core import runner

MASK = 6


class Network:
    """Depends on the time and on every token but padding, and on where each lies after the padding."""

    def __init__(self):
        self.calls = []

    def __call__(self, x, t):
        self.calls.append((x.clone(), t.clone()))
        place = (x >= 0).cumsum(1)
        context = torch.where(x >= 0, (x + 1) * place, 0).sum(1, keepdim=True)
        return ((context + place)[..., None] * torch.arange(1, 8) % 11) / 3 + t[:, None, None] * torch.arange(7)


class WithHead(Network):
    def logits_at(self, x, t, positions):
        self.widths = [*getattr(self, "widths", []), positions.shape[1]]
        return self(x, t)[torch.arange(len(x))[:, None], positions]


SAMPLERS = {
    "first hitting": lambda steps: mk.FirstHitting(),
    "parallel": mk.FirstHitting,
    "extrapolation": lambda steps: mk.FirstHitting(steps, solver="extrapolation"),
    "predictor-corrector": lambda steps: mk.FirstHitting(steps, solver="predictor_corrector"),
    "ancestral": mk.Ancestral,
    "custom grid": lambda steps: mk.Ancestral(times=torch.linspace(0.9, 0.1, steps + 1) ** 2),
    "remask cap": lambda steps: mk.Ancestral(steps, remask="cap", eta=0.4),
    "remask rescale": lambda steps: mk.Ancestral(steps, remask="rescale", eta=1),
    "capped": mk.Ancestral,
    "confidence": mk.Confidence,
    "margin": lambda steps: mk.Confidence(rank="margin", threshold=0.2, last=[1]),
    "factor": lambda steps: mk.Confidence(steps, factor=1.5, scores="processed"),
    "entropy bound": lambda steps: mk.Confidence(entropy_bound=2),
    "random rank": lambda steps: mk.Confidence(steps, rank="random"),
    "noisy": lambda steps: mk.Confidence(steps, counts="cosine", noise=2, anneal=True, last=[1], scores="processed"),
    "dream's counts": lambda steps: mk.Confidence(steps, counts="dream", threshold=0.5, scores="processed"),
}
each_sampler = pytest.mark.parametrize("name", SAMPLERS)


def run(name, x, steps=3, network=None, **options):
    if name == "capped":
        options |= {"method": "gumbel", "gumbel_cap": 3}
    return mk.generate(network or Network(), x, mask_id=MASK, sampler=SAMPLERS[name](steps), **{"seed": 0, **options})


@each_sampler
@settings(max_examples=8)
@given(
    sequences=st.lists(
        st.lists(st.sampled_from([0, 3, MASK, MASK, MASK]), min_size=1, max_size=9), min_size=1, max_size=3
    ),
    steps=st.integers(1, 12),
    seed=st.integers(0, 2**62),
    options=st.fixed_dictionaries(
        {},
        optional={
            "block_length": st.integers(1, 5),
            "guidance": st.just(1.5),
            "shift_logits": st.just(True),
            "top_k": st.just(3),
            "temperature": st.sampled_from([0, 0.5]),
        },
    ),
)
def test_properties(name, sequences, steps, seed, options):
    """No mask is left, no given token changes, blocks go in order, and a sequence is the same alone as in a batch."""
    seeds = seed + torch.arange(len(sequences))
    together = run(name, sequences, steps, WithHead(), seed=seeds, **options)
    assert (together.tokens != MASK).all()
    for n, sequence in enumerate(sequences):
        x = torch.tensor(sequence)
        alone = run(name, x[None], steps, seed=seeds[n : n + 1], **options)
        for batched, single, padding in zip(together[:3], alone[:3], (-1, -1, 0), strict=True):
            torch.testing.assert_close(batched[n, : len(x)], single[0], rtol=0, atol=1e-12)
            assert (batched[n, len(x) :] == padding).all()
        tokens, order = alone.tokens[0], alone.order[0]
        assert torch.equal(tokens[x != MASK], x[x != MASK])
        assert torch.equal(order >= 0, x == MASK)
        blocks = order[x == MASK].split(options.get("block_length", 9))
        assert all(left.max() < right.min() for left, right in zip(blocks, blocks[1:], strict=False))  # noqa: RUF007
        if name in ("parallel", "extrapolation", "predictor-corrector", "ancestral", "capped", "confidence", "factor"):
            assert alone.nfe <= max(steps, len(blocks))


X = torch.tensor([[1, 2, *[MASK] * 6], [MASK, 0, 0, 0, 0, 0, 0, 0], [3] * 8])


@each_sampler
def test_padding_on_the_left_changes_nothing(name):
    padded = torch.nn.functional.pad(X, (3, 0), value=-1)
    assert torch.equal(run(name, padded, guidance=1).tokens[:, 3:], run(name, X, guidance=1).tokens)


@each_sampler
def test_the_reference_backend_gives_the_same_generation(name):
    torch.testing.assert_close(run(name, X, top_p=0.9)[:3], run(name, X, top_p=0.9, backend="reference")[:3])


@pytest.mark.parametrize("name", ["first hitting", "parallel", "ancestral", "confidence", "remask cap", "capped"])
@pytest.mark.parametrize("scores", ["processed", "raw"])
def test_order_and_logprobs_replay_the_generation(name, scores):
    """As RL training does: each log-probability is that of the call which `order` names."""
    network = Network()
    result = run(name, X[:1], network=network, temperature=0.7, scores=scores)
    assert result.nfe == len(network.calls)
    for position in range(2, 8):
        x, t = network.calls[result.order[0, position]]
        logits = Network()(x, t)[0, position, :MASK].double() / (1 if scores == "raw" else 0.7)
        assert x[0, position] == MASK
        assert result.logprobs[0, position].item() == pytest.approx(logits.log_softmax(0)[result.tokens[0, position]])


@each_sampler
def test_finished_sequences_cost_nothing(name):
    network = Network()
    run(name, X, network=network)
    assert all(
        (x == MASK).any(1).all() and t.shape == x.shape[:1] and t.dtype == torch.float32 for x, t in network.calls
    )


def test_nothing_to_do():
    for x in (X[2:], X[:0], X[:, :0]):
        result = mk.generate(None.__eq__, x, mask_id=MASK)
        assert (result.nfe, result.tokens.tolist()) == (0, x.tolist())


def test_logits_at_is_asked_for_the_chosen_rows_only():
    network = WithHead()
    run("parallel", X, steps=4, network=network, guidance=2)
    assert network.widths == [2, 2, 1, 1]


def test_steps_share_the_masks_as_llada_does():
    for name in ("parallel", "confidence"):
        order = run(name, torch.full((1, 11), MASK), steps=4).order
        assert order[0].bincount().tolist() == [3, 3, 3, 2]


@pytest.mark.parametrize("name", ["first hitting", "ancestral", "confidence", "extrapolation"])
def test_guidance_and_the_shift_equal_a_denoiser_that_does_them(name, monkeypatch):
    monkeypatch.setitem(runner.CHUNK_ELEMENTS, "cpu", 14)  # Two rows at a time.
    x = torch.tensor([[MASK, 1, 2, MASK, MASK, MASK, MASK, 5, 5]] * 2)
    prompt = (x[0] != MASK) & (x[0] != 5)

    def by_hand(x, t):
        cond, uncond = Network()(x, t).double(), Network()(x.masked_fill(prompt, MASK), t).double()
        logits = uncond + 3 * (cond - uncond)
        return torch.cat([logits[:, :1], logits[:, :-1]], 1)

    options = {"temperature": torch.linspace(0.5, 3, 18).view(2, 9)}
    ours = run(name, x, guidance=2, shift_logits=True, pad_id=5, **options)
    torch.testing.assert_close(ours[:3], run(name, x, network=by_hand, **options)[:3])


def test_guidance_keeps_a_ban():
    result = mk.generate(lambda x, t: torch.tensor([-math.inf, 0]).expand(*x.shape, 2), [[0, 2]], mask_id=2, guidance=1)
    assert result.tokens.tolist() == [[0, 1]]


@each_sampler
def test_the_callback_sees_each_step(name):
    steps = []
    result = run(name, X, callback=steps.append)
    assert [step.call for step in steps] == list(range(result.nfe))
    assert all(step.total == 7 and step.remaining == (step.tokens == MASK).sum() for step in steps)
    assert torch.equal(steps[-1].tokens, result.tokens)


def test_the_progress_bar_counts_tokens(capsys):
    run("parallel", X, progress=True)
    assert "7/7" in capsys.readouterr().err


@each_sampler
@pytest.mark.parametrize("check", [True, False])
def test_an_invalid_row_always_raises(name, check):
    def broken(x, t):
        return Network()(x, t).index_fill(1, torch.tensor(4), math.nan)

    with pytest.raises(ValueError, match=r"position 4 of sequence 1 h(olds|eld) NaN"):
        run(name, X[[1, 0]], network=broken, check=check)


@each_sampler
def test_logits_are_freed_before_the_next_call(name):
    """Or the peak would hold two of them."""
    last = [lambda: None]

    def watched(x, t):
        assert last[0]() is None
        logits = Network()(x, t)
        last[0] = weakref.ref(logits.untyped_storage())
        return logits

    gc.disable()
    try:
        assert run(name, X, network=watched, guidance=1).nfe > 1
    finally:
        gc.enable()


def test_inputs_are_unchanged_and_no_graph_is_built():
    def meddling(x, t):
        assert not torch.is_grad_enabled()
        logits = Network()(x, t)
        x.zero_()
        return logits

    x = X.clone()
    assert torch.equal(run("parallel", x, network=meddling).tokens, run("parallel", X).tokens)
    assert torch.equal(x, X)


def test_a_sampler_of_ones_own_sees_the_scores_of_what_it_reveals():
    class BestFirst(mk.samplers.Sampler):
        def update(self, state, logits):
            logprob = logits.stats().logprob.nan_to_num(-math.inf)
            logits.reveal(torch.arange(logprob.shape[1]) == logprob.argmax(1, keepdim=True))

    def timeless(x, t):
        return Network()(x, t * 0) + 1e-3 * torch.arange(56).view(8, 7).sin()

    ours, built_in = (mk.generate(timeless, X, mask_id=MASK, sampler=s, seed=0) for s in (BestFirst(), mk.Confidence()))
    torch.testing.assert_close(ours, built_in)


def test_a_sampler_that_stops_early_is_named():
    class Lazy(mk.samplers.Sampler):
        def update(self, state, logits):
            return torch.ones_like(state.finished)

    with pytest.raises(RuntimeError, match="the sampler ended its last block with 7 masks left"):
        mk.generate(Network(), X, mask_id=MASK, sampler=Lazy())


@pytest.mark.parametrize("name", ["parallel", "confidence"])
def test_a_short_last_block_passes_on_its_steps(name):
    """With as many steps as masks, no call may reveal two."""
    assert run(name, torch.full((1, 18), MASK), steps=18, block_length=8).nfe == 18


def test_a_sampler_of_ones_own_cannot_corrupt_the_run():
    class Careless(mk.samplers.Sampler):
        def update(self, state, logits):
            window = state.window
            assert torch.equal(state.uniforms(window, torch.ones(3, dtype=torch.int32)), state.uniforms(window, 1))
            for index in (-1, 0.5, torch.arange(2), torch.ones(3)):
                with pytest.raises((TypeError, ValueError), match="index must"):
                    state.uniforms(window, index)
            state.remask(torch.zeros_like(window))
            logits.reveal(state.uniforms(window, 0) < 0.5)
            logits.reveal()

    result = mk.generate(lambda x, t: torch.zeros(*x.shape, MASK), X, mask_id=MASK, sampler=Careless(), seed=0)
    torch.testing.assert_close(result.logprobs, (X == MASK).double() * -math.log(MASK))
    assert torch.equal(result.tokens[X != MASK], X[X != MASK])
