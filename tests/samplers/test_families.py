"""What `generate` does for the samplers that look at every output, and for noise and editing in a single step."""

import math
import sys

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels._core import runner
from mdm_kernels._core.rng import Purpose, RngKeys, uniform
from mdm_kernels._core.runner import TOO_CLOSE
from mdm_kernels.backends._reference import Reference
from mdm_kernels.distributed._batches import _description
from mdm_kernels.samplers import SEDD, EntropyBound, UniformNoise
from tests.rows import rng
from tests.samplers.test_generate import MASK, WithHead
from tests.samplers.test_stop import cut

SAMPLERS = {
    "mask-predict": mk.Confidence(7, counts="cosine", remask="mask_predict"),
    "p2": mk.Confidence(9, counts="schedule", remask="p2", eta=2, noise=0.3, anneal=True),
    "editing": mk.Confidence(threshold=0.6, edit=0.3, edit_steps=3, scores="processed"),
    "noisy editing": mk.Confidence(5, counts="dream", noise=0.5, edit=0.3, edit_steps=0),
    "conf": mk.Ancestral(12, remask="conf", eta=1),
    "loop": mk.Ancestral(12, remask="loop", eta=0.2, loop=(0.7, 0.2, 0.6)),
    "sedd": SEDD(9, predictor="euler"),
    "uniform": UniformNoise(12),
    "entropy bound": EntropyBound(5, entropy_bound=1.5, stop_entropy=1.4),
}
each_sampler = pytest.mark.parametrize("name", SAMPLERS)
SEQUENCES = [[0, MASK, 3], [1, *[MASK] * 4, 3, *[MASK] * 4], [2, 2], [MASK] * 7]
X = torch.nn.utils.rnn.pad_sequence([torch.tensor(one) for one in SEQUENCES], True, -1)
SEEDS = torch.arange(4) + 10


class Network(WithHead):
    """The mask is V. The shift gives SEDD chances below 1."""

    def __call__(self, x, t):
        return super().__call__(x, t)[..., :MASK] - 10 * t[:, None, None] - 2


def run(name, x=X, network=None, **options):
    options = {"seed": SEEDS, "schedule": mk.schedules.Linear(0.01), "sampler": SAMPLERS.get(name), **options}
    return mk.generate(network or Network(), x, mask_id=MASK, **options)


def by_context(rows, at):
    context = at.tokens[at.sequence].clamp(min=0).sum(1) + at.position + at.call
    return rows + context[:, None] * torch.arange(MASK) % 3


OPTIONS = [
    {},
    {"block_length": 3, "guidance": 1.5, "shift_logits": True, "top_k": 3, "process": by_context},
    {"block_length": 4, "block_align": "absolute", "temperature": lambda share: 1 - share, "exclude": [4]},
    {"temperature": 0, "scores": "raw"},
]


@each_sampler
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: " ".join(options))
@pytest.mark.parametrize("backend", ["auto", pytest.param("reference", marks=pytest.mark.slow)])
def test_a_sequence_is_the_same_alone_and_on_the_reference_backend(name, options, backend):
    together = run(name, **options)
    assert torch.equal(together.tokens[X != MASK], X[X != MASK])
    assert torch.equal(together.order >= 0, X == MASK)
    assert all(token in range(MASK) and token not in options.get("exclude", ()) for token in together.tokens[X == MASK])
    for n in (0, 1, 3):
        alone = run(name, [SEQUENCES[n]], Network().__call__, seed=SEEDS[n : n + 1], backend=backend, **options)
        torch.testing.assert_close([part[n, : len(SEQUENCES[n])] for part in together[:3]], [p[0] for p in alone[:3]])


@each_sampler
def test_order_and_logprobs_name_the_call_that_last_wrote_a_token(name):
    network, steps = Network(), []
    result = run(name, X[1:2], network, seed=3, block_length=5, temperature=0.7, callback=steps.append)
    assert result.nfe == len(network.calls) == len(steps)
    for position in (X[1] == MASK).nonzero()[:, 0]:
        call, token = result.order[0, position], result.tokens[0, position]
        logits = Network()(*network.calls[call])[0, position].double() / 0.7
        assert result.logprobs[0, position].item() == pytest.approx(logits.log_softmax(0)[token])
        assert all(step.tokens[0, position] == token for step in steps[call:])
    assert all(step.remaining == (step.tokens == MASK).sum() for step in steps)


@each_sampler
@pytest.mark.parametrize("stop", [[3], [5, 1]])
def test_up_to_its_stop_a_sequence_is_that_of_the_whole_run(name, stop):
    whole, stopped = (run(name, block_length=2, stop=ids) for ids in ((), stop))
    torch.testing.assert_close(list(stopped[:3]), cut(whole, X, stop, -1), rtol=0, atol=0)


@each_sampler
def test_a_run_ends_when_every_sequence_has_stopped(name):
    whole, stopped = (run(name, X[1:], seed=0, block_length=2, stop=ids) for ids in ((), range(MASK)))
    assert stopped.nfe < whole.nfe and (stopped.order >= 0).sum(1).tolist() == [2, 0, 1]


@each_sampler
def test_a_cache_is_told_the_truth(name):
    class Cached(Network):
        def new_cache(self, kind, rows, length):
            final = [X[0, :0]] * rows

            def cache(x, t, positions, span):
                for tokens, own, row, start, end in zip(x, positions, *span, strict=True):
                    assert torch.equal(tokens[: len(final[row])], final[row]) and start <= own.min() <= own.max() < end
                    final[row] = tokens[:start].clone()
                return self.logits_at(x, t, positions)

            return cache

    options = {"block_length": 3, "guidance": 1.0}
    torch.testing.assert_close(run(name, network=Cached(), cache=True, **options), run(name, **options))


@each_sampler
def test_lookahead_changes_nothing_and_remasks_is_declared(name):
    options = {"block_length": 3, "process": by_context, "temperature": lambda share: 1.5 - share}
    plain = run(name, **options)
    for lookahead in (3, "auto"):
        torch.testing.assert_close(run(name, lookahead=lookahead, **options)[:3], plain[:3])
    assert SAMPLERS[name].remasks == (name != "sedd")


@each_sampler
@pytest.mark.parametrize("check", [True, False])
def test_an_invalid_row_always_raises(name, check):
    with pytest.raises(ValueError, match=r"position 4 of sequence 1 h(olds|eld) NaN"):
        run(name, X[:2], lambda x, t: Network()(x, t).index_fill(1, torch.tensor(4), math.nan), seed=0, check=check)


def test_ranks_can_tell_samplers_apart():
    others = [UniformNoise(12, posterior="ddim"), SEDD(times=torch.tensor([1, 0.5])), SEDD(times=[1, 0.4])]
    descriptions = [repr(_description(sampler)) for sampler in [*SAMPLERS.values(), *others]]
    assert len(set(descriptions)) == len(descriptions)


@pytest.mark.parametrize("name", ["uniform", "entropy bound"])
def test_a_model_without_a_mask_never_sees_one(name):
    network, shares = Network(), []
    run(name, X[3:], network, seed=0, block_length=4, temperature=lambda share: shares.append(share) or 1)
    assert not any((x == MASK).any() for x, _ in network.calls)
    assert shares == pytest.approx([1 - t.item() for _, t in network.calls], abs=1e-6) and shares.count(0) == 2
    with pytest.raises(ValueError, match="must be V = 7, got 6"):
        run(name, network=WithHead())


def test_uniform_noise_asks_only_for_rows_that_might_change():
    network = Network()
    run(None, torch.full((1, 200), MASK), network, seed=0, sampler=UniformNoise(50))
    assert network.widths[0] == network.widths[-1] == 200 and sum(network.widths) < 50 * 200 / 4


MAGNIFIED = 30_000


class Sloppy(Reference):
    """Unless float64 is asked for, its statistics have a kernel's largest errors, magnified."""

    def draw(self, rows, law, keys, request):
        drawn = super().draw(rows, law, keys, request)
        if drawn.table is not None and not request.force_float64:
            stats = drawn.stats
            signs = 1 - 2 * (drawn.tokens % 2)
            for relative in (stats.logprob, stats.entropy, stats.margin_deficit):
                relative += MAGNIFIED * signs * (3e-5 * relative.abs()).clamp(max=1e-5)
            for absolute in (stats.log_normaliser, stats.given_logprob):
                absolute += MAGNIFIED * signs * 1e-5
        return drawn


NOISY = {"noise": mk.Confidence(3, noise=0.05), "noisy margin": mk.Confidence(3, noise=0.05, rank="margin")}


@pytest.mark.parametrize("name", [*NOISY, "mask-predict", "p2", "editing", "sedd", "uniform", "entropy bound"])
def test_near_ties_are_settled_in_float64(name, monkeypatch):
    def decoded(too_close):
        for path, module in sys.modules.items():
            if path.startswith("mdm_kernels.") and "TOO_CLOSE" in vars(module):
                monkeypatch.setattr(module, "TOO_CLOSE", too_close)
        return run(None, X[1:2].repeat(24, 1), network, sampler=(SAMPLERS | NOISY)[name], seed=0, backend="reference")[
            :2
        ]

    def network(x, t):
        if name == "entropy bound":  # The argmax repeats, and the entropy is just low enough to stop.
            return torch.tensor([0.0, 0, 0, 0, -9, -9]).expand(*x.shape, MASK)
        return Network()(x, t)

    exact = decoded(TOO_CLOSE)
    monkeypatch.setattr(mk.backends._registry, "select", lambda *_: Sloppy())
    torch.testing.assert_close(decoded(MAGNIFIED * TOO_CLOSE), exact)
    assert not all(map(torch.equal, decoded(0), exact))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("rank", [None, "probability", "margin", "entropy"])
def test_a_noisy_step_ranks_as_float64_does(rank, backend):
    logits = (3 * torch.randn(2, 40, 700, generator=rng())).bfloat16()
    x = torch.full((2, 40), 700).index_fill(1, torch.tensor([3, 9]), 5)
    window = torch.arange(40).expand(2, 40) < 35
    drawn = mk.sample(logits, seed=4)
    p = logits.double().softmax(2)
    own = p.gather(2, drawn[..., None])[..., 0]
    confidence = {None: own.log(), "probability": own, "margin": -p.topk(2).values.diff()[..., 0]}
    words = runner.random_words(Reference(), RngKeys(4), Purpose.RANK, torch.zeros_like(x))
    keys = confidence.get(rank, (p * p.log()).sum(2)) - 0.7 * (-uniform(words).log()).log()
    last = drawn[0, keys[0].argmax()]
    keys = (keys - 99 * (drawn == last)).masked_fill((x != 700) | ~window, -math.inf)
    expected = torch.where(keys >= keys.topk(9).values[:, -1:], drawn, x)
    options = {"count": 9, "rank": rank, "window": window, "last": [int(last)], "seed": 4, "backend": backend}
    assert torch.equal(mk.confidence_step(x, logits, mask_id=700, noise=0.7, **options), expected)
    assert not torch.equal(mk.confidence_step(x, logits, mask_id=700, **options), expected)


def test_a_step_edits_only_where_it_may():
    logits = torch.tensor([[0.0, 3], [0, 3], [0, 3], [0, 3], [0, 0.5], [0, 3], [1, 0], [0, math.log(3)]])[None]
    x = torch.tensor([[0, -1, 0, 0, 0, 2, 2, 0]])
    flags = {"given": torch.arange(8)[None] == 0, "window": torch.arange(8)[None] != 2}
    assert mk.confidence_step(x, logits.double(), mask_id=2, edit=0.74, temperature=0, **flags).tolist() == [
        [0, -1, 0, 1, 0, 1, 2, 1]
    ]


REFUSED = {
    "noise ranks for a set count, so it contradicts threshold": lambda: mk.Confidence(noise=1, threshold=0.5),
    "contradicts rank='random'": lambda: mk.Confidence(noise=1, rank="random"),
    "contradicts round_to": lambda: mk.Confidence(noise=1, round_to=torch.bfloat16),
    "contradicts rank='log_probability'": lambda: mk.Confidence(rank="log_probability", threshold=0.5),
    "noise must be in": lambda: mk.Confidence(noise=math.nan),
    "it needs noise": lambda: mk.Confidence(anneal=True),
    "counts must be": lambda: mk.Confidence(counts="linear"),
    "it needs remask": lambda: mk.Confidence(eta=1),
    "contradicts edit": lambda: mk.Confidence(remask="p2", edit=0.5),
    "contradicts last": lambda: mk.Confidence(remask="p2", last=[1]),
    "contradicts rank='margin'": lambda: mk.Confidence(remask="p2", rank="margin"),
    r"edit must be in \(0, 1\]": lambda: mk.Confidence(edit=0),
    "edit_steps needs edit": lambda: mk.Confidence(edit_steps=2),
    "loop needs remask='loop'": lambda: mk.Ancestral(4, loop=(0.5, 0.1, 0.9)),
    "t_off < t_on": lambda: mk.Ancestral(4, remask="loop", eta=0.1, loop=(0.1, 0.5, 0.9)),
    "remask and eta go together": lambda: mk.Ancestral(4, remask="conf"),
    "SEDD needs either steps or times": SEDD,
    "predictor must be": lambda: SEDD(4, predictor="tweedie"),
    "posterior must be": lambda: UniformNoise(4, posterior="udlm"),
    "block_steps must be": lambda: EntropyBound(0),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_options_are_named(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()
