"""Each fault is planted in a loop and must be named, and sound loops must pass."""

import contextlib
import itertools
from functools import partial

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels.testing import MarkovChain, _loop, assert_rate, audit_loop
from tests.audit import loops
from tests.audit.loops import ancestral, gumbel, one_by_one, top_few


def generating(**options):
    return lambda denoiser, x, mask_id: mk.generate(denoiser, x, mask_id=mask_id, **options).tokens


def like_llada(denoiser, x, mask_id, *, with_mask=True):
    def model(tokens, t):
        return denoiser(tokens, attention_mask=x >= 0 if with_mask else None).logits

    return top_few(model, x.clamp(min=0), mask_id)


def growing(denoiser, x, mask_id):
    """As block-causal loops do, it shows the denoiser no position past the block."""
    for end in (-16, None):
        x[:, :end] = top_few(denoiser, x[:, :end], mask_id, steps=2)
    return x


SOUND = {
    "random order": top_few,
    "one step": partial(top_few, steps=1),
    "lowest entropy first": partial(top_few, rank=loops.by_entropy),
    "ancestral": ancestral,
    "drops and reorders sequences": loops.shuffling,
    "attention mask": like_llada,
    "growing": growing,
    "a Sampler": mk.Ancestral(8),
    "guidance": generating(sampler=mk.FirstHitting(4), guidance=2.0),
    "lookahead": generating(sampler=mk.FirstHitting(16), lookahead=4, method="gumbel"),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_loop_passes_and_has_a_price(name):
    report = audit_loop(SOUND[name], budget=0.1)
    assert report.passed, str(report)
    assert 0 < report.kl.low < report.kl.value < report.kl.high
    assert f"kl {report.kl.value:.2f} nats" in str(report)


def test_one_token_a_call_is_free_in_a_batch_or_alone():
    def unbatched(denoiser, x, mask_id):
        return torch.cat([one_by_one(denoiser, row[None], mask_id) for row in x])

    for loop in (one_by_one, unbatched):
        report = audit_loop(loop, length=6, budget=0.05)
        assert (report.passed, report.calls, report.kl) == (True, 6, mk.testing.KL(0, 0, 0))


def test_a_loop_that_remasks_passes_with_no_kl():
    report = audit_loop(mk.Ancestral(8, remask="cap", eta=0.2), budget=0.1)
    assert (report.passed, report.kl) == (True, None)
    assert "no kl" in str(report)


def test_the_loops_own_format_is_not_held_against_it():
    assert audit_loop(mk.FirstHitting(2), dtype=torch.bfloat16, vocab_size=300, budget=0.5)


def with_noise(shape):
    return partial(top_few, noise=lambda logits, step: gumbel(*shape(*logits.shape)))


def reseeding(logits, step):
    """Noise for as many rows as a packed tensor of the masks would have, from one seed in every step of a run."""
    if step == 0:
        reseeding.noise = gumbel(*logits.shape).flatten(0, 1)
    return reseeding.noise.roll(step * 1001, 0).view(logits.shape)


def stale(denoiser, x, mask_id):
    calls = []

    def late(tokens, t):
        calls.append(denoiser(tokens))
        return calls[max(0, len(calls) - 2)]

    return top_few(late, x, mask_id)


def steps_by_width(denoiser, x, mask_id):
    return top_few(denoiser, x, mask_id, steps=x.shape[1] // 8)


def shifted_when_padded(denoiser, x, mask_id):
    return top_few(denoiser, x, mask_id, edit=lambda logits: logits.roll(int(x[0, 0] < 0), 1))


def cooler_when_padded(denoiser, x, mask_id):
    return top_few(denoiser, x, mask_id, edit=lambda logits: logits / (0.85 if x[0, 0] < 0 else 1))


def cooler_in_a_batch(logits):
    return logits * (1.5 if len(logits) > 1 else 1)


def draws_everywhere(denoiser, x, mask_id):
    return mk.sample(denoiser(x))


FAULTS = {
    "prompt": (draws_everywhere, "result", "changed the prompt"),
    "masks left": (partial(top_few, stop_after=3), "result", "left 128 of 512 masks"),
    "impossible id": (lambda *given: top_few(*given).index_fill(1, torch.tensor([5]), 126), "result", "id 126"),
    "no call for some": (lambda d, x, m: top_few(d, x[:1], m).expand_as(x).where(x == m, x), "result", "not yet shown"),
    "one noise for the batch": (with_noise(lambda b, n, v: (1, n, v)), "noise", "shared among sequences"),
    "one noise for a sequence": (with_noise(lambda b, n, v: (b, 1, v)), "noise", "among the positions"),
    "one uniform for all steps": (partial(one_by_one, reuse=True), "noise", "reused between steps"),
    "noise moves between rows": (partial(top_few, steps=8, noise=reseeding), "noise", "reused between steps"),
    "ancestral, one noise": (partial(ancestral, reuse=True), "context", "reused between steps"),
    "a fixed seed": (generating(sampler=mk.FirstHitting(4), seed=0), "noise", "leave its seed unset"),
    "ranks the whole batch": (loops.best_of_the_batch, "batch", "changes with the batch: .* steps"),
    "cooler in a batch": (
        partial(top_few, edit=cooler_in_a_batch),
        "batch",
        "changes with the batch: .* probability",
    ),
    "no attention mask": (partial(like_llada, with_mask=False), "padding", "padding to the denoiser as text"),
    "counts padding": (steps_by_width, "padding", "changes with padding"),
    "cooler when padded": (cooler_when_padded, "padding", "changes with padding: .* probability"),
    "shifted when padded": (shifted_when_padded, "padding", "another position"),
    "confidence": (partial(top_few, rank=loops.by_confidence), "confidence", "keeps only its confident draws"),
    "our Confidence": (mk.Confidence(4), "confidence", "keeps only its confident draws"),
    "top-k": (partial(top_few, edit=loops.top_k(50)), "tail", "never drew the 76 least likely"),
    "top-p": (partial(top_few, edit=loops.top_p(0.99)), "tail", "cuts the tail"),
    "cold": (partial(top_few, edit=lambda logits: logits / 0.93), "temperature", "at temperature 0.9"),
    "very cold": (partial(top_few, edit=lambda logits: logits / 0.3), "temperature", "at temperature 0.[23]"),
    "hot": (partial(top_few, edit=lambda logits: logits / 1.1), "temperature", "at temperature 1.[01]"),
    "greedy": (partial(top_few, noise=lambda *_: 0, rank=loops.by_confidence), "noise", "as at temperature 0"),
    "cold and cut": (generating(sampler=mk.FirstHitting(4), temperature=0.2, top_p=0.9), "temperature", "always"),
    "a banned id": (generating(sampler=mk.FirstHitting(4), exclude=[40]), "frequency", "id 40"),
    "stale logits": (stale, "context", "stale logits"),
    "shifted logits": (partial(top_few, edit=lambda logits: logits.roll(1, 1)), "context", "another position"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught_and_named(name):
    loop, probe, words = FAULTS[name]
    report = audit_loop(loop, budget=0.25)
    assert [finding.probe for finding in report.findings if not finding.passed] == [probe], str(report)
    with pytest.raises(AssertionError, match=words):
        assert report, report.findings[-1].message
    assert report.kl is None


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "passed"), [(torch.float32, False), (torch.float64, True)])
def test_float32s_cap_shows_at_a_larger_budget(dtype, passed):
    loop = partial(ancestral, steps=16, dtype=dtype) if not passed else mk.Ancestral(16)
    assert "Not tested" in audit_loop(loop, probes=["float32"]).findings[-1].message
    report = audit_loop(loop, probes=["float32"], budget=3.5, false_alarm=0.1)
    assert (report.passed, "Gumbel noise in float32" in str(report)) == (passed, not passed), str(report)
    assert "was drawn" in str(report)


def endless(denoiser, x, mask_id):
    while True:
        with contextlib.suppress(Exception):
            denoiser(x)


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        (lambda denoiser, x, mask_id: 1 / 0, "it raised ZeroDivisionError"),
        (lambda denoiser, x: x, "it raised TypeError"),
        (lambda *given: top_few(*given)[:, 2:], "returned shape [16, 32], not [16, 34]"),
        (lambda *given: (top_few(*given), 4), "returned a tuple"),
        (lambda *given: top_few(*given).float(), "not integer ids"),
        (lambda denoiser, x, mask_id: x.masked_fill(x == mask_id, 0), "never called the denoiser"),
        (endless, "still calling the denoiser"),
    ],
)
def test_a_broken_function_gets_one_clear_line(loop, words, monkeypatch):
    monkeypatch.setattr(_loop, "_MOST_CALLS", 50)
    (finding,) = audit_loop(loop).findings
    assert not finding.passed
    assert words in finding.message


def test_a_seed_gives_one_report_and_leaves_the_generator_alone():
    before = torch.get_rng_state()
    first, again, other = (audit_loop(top_few, probes=["context"], budget=0.02, seed=seed).kl for seed in (1, 1, 2))
    assert first == again != other
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "options", [{"fn": 3}, {"length": 0}, {"probes": ["bulk"]}, {"vocab_size": 5}, {"dtype": torch.int8}, {"budget": 0}]
)
def test_a_bad_option_is_an_error_and_no_verdict(options):
    with pytest.raises((TypeError, ValueError)):
        audit_loop(**{"fn": top_few, **options})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loop", "orders"),
    [
        (partial(top_few, steps=2, rank=loops.from_the_left), [(0, 0, 1)]),
        (partial(ancestral, steps=2), list(itertools.product(range(2), repeat=3))),
    ],
    ids=["fixed order", "ancestral"],
)
def test_over_200_seeds_false_alarms_are_as_rare_as_stated_and_the_interval_covers_the_enumerated_kl(loop, orders):
    exact = sum(loops.enumerated_kl(MarkovChain.counting(), steps) for steps in orders) / len(orders)
    reports = [audit_loop(loop, length=3, budget=1 / 16, false_alarm=0.1, seed=seed) for seed in range(200)]
    found = [report.kl for report in reports if report.passed]
    assert len(found) >= 180
    assert_rate(sum(kl.low <= exact <= kl.high for kl in found), len(found), 0.95, false_alarm=0.01)
    assert sum(kl.low <= 1.4 * exact <= kl.high for kl in found) < 100


def outwards(denoiser, x, mask_id):
    """It spreads both ways from the first position that it reveals, so its number of steps depends on that one."""
    while (is_mask := x == mask_id).any():
        logits = denoiser(x)
        sureness = logits.softmax(-1).amax(-1).masked_fill(~is_mask, -1)
        is_due = (sureness > 0.5).scatter(1, sureness.topk(1).indices, True) & is_mask
        x = torch.where(is_due, (logits + loops.fresh(logits, 0)).argmax(-1), x)
    return x


@pytest.mark.parametrize(
    ("loop", "budget"),
    [
        (outwards, 0.05),
        (partial(top_few, steps=8, rank=loops.by_entropy, edit=lambda logits: 5 * logits), 0.35),
    ],
    ids=["sound", "cold"],
)
def test_padding_is_not_blamed_for_how_topk_breaks_ties(loop, budget):
    report = audit_loop(loop, probes=["padding"], budget=budget)
    assert report, str(report)
