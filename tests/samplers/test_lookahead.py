"""Lookahead gives the plain run, in fewer calls."""

import math

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import mdm_kernels as mk
from mdm_kernels._decode.lookahead import Lookahead
from mdm_kernels._decode.width import Width
from tests.rows import rng
from tests.samplers.test_blocks_and_caches import BlockCausal
from tests.samplers.test_generate import MASK, Network, WithHead, each_sampler, run


class Steady(WithHead):
    """Exact arithmetic, in which one more token moves the logits a little: so some drafts are right and some wrong."""

    def __call__(self, x, t):
        return super().__call__(x, t) / 4 + ((x >= 0).cumsum(1)[..., None] * torch.arange(2, 9) % 5) / 2


def by_neighbour(rows, at):
    """Depends on all that `process` is told."""
    context = at.tokens[at.sequence].clamp(min=0).sum(1) + at.sequence + 2 * at.position + at.call
    return rows + (context[:, None] * torch.arange(7) % 3) / 4


def own_options(batch, length):
    return {
        "allowed": (torch.rand(batch, length, 7, generator=rng()) < 0.7) | (torch.arange(7) == 2),
        "bias": torch.randn(batch, 1, 7, generator=rng()),
        "top_k": [0, 3, 4][:batch],
        "min_p": torch.rand(batch, length, generator=rng()) / 4,
    }


CASES = {
    "sequences": st.lists(
        st.lists(st.sampled_from([0, 3, MASK, MASK, MASK, MASK]), min_size=1, max_size=14), min_size=1, max_size=3
    ),
    "steps": st.integers(1, 16),
    "lookahead": st.sampled_from([2, 3, 4, 8, "auto"]),
    "network": st.sampled_from([Steady, Steady, Network, BlockCausal]),
    "with_own_options": st.booleans(),
    "options": st.fixed_dictionaries(
        {"seed": st.integers(0, 2**62), "method": st.sampled_from(["gumbel", "inverse_cdf"])},
        optional={
            "block_length": st.integers(1, 6),
            "guidance": st.just(1.5),
            "shift_logits": st.just(True),
            "top_p": st.just(0.83),
            "temperature": st.sampled_from([0, 0.5, lambda share: 1 - share]),
            "stop": st.sampled_from([[4], [1, 5]]),
            "process": st.sampled_from([by_neighbour, mk.Penalty(repetition=1.5, presence=0.25)]),
            "scores": st.just("raw"),
            "schedule": st.just(mk.schedules.Polynomial(2)),
        },
    ),
}


def assert_same_run(name, sequences, steps, lookahead, network, with_own_options, options):
    if with_own_options:
        options = options | own_options(len(sequences), max(map(len, sequences)))
    if network is BlockCausal and "block_length" in options:
        options = options | {"block_align": "absolute"}
    plain = run(name, sequences, steps, network(), cache=False, **options)
    seen = []
    ahead = run(name, sequences, steps, network(), lookahead=lookahead, callback=seen.append, **options)
    torch.testing.assert_close(ahead[:3], plain[:3], rtol=0, atol=0)
    assert [step.call for step in seen] == list(range(ahead.nfe)) and ahead.nfe <= plain.nfe
    assert all(step.remaining == (step.tokens == MASK).sum() for step in seen)


@each_sampler
@settings(max_examples=10)
@given(case=st.fixed_dictionaries(CASES))
def test_the_run_is_the_plain_one_and_never_takes_more_calls(name, case):
    assert_same_run(name, **case)


@pytest.mark.parametrize("name", ["first hitting", "ancestral", "confidence"])
def test_that_property_catches_drafts_that_are_kept_unchecked(name, monkeypatch):
    def with_stale_rows(self, chain):
        logits, rows = honest(self, chain)
        return logits, rows[:1].expand_as(rows)

    honest = Lookahead._call
    monkeypatch.setattr(Lookahead, "_call", with_stale_rows)

    @settings(phases=[Phase.generate], report_multiple_bugs=False)
    @given(case=st.fixed_dictionaries(CASES))
    def check(case):
        assert_same_run(name, **case)

    with pytest.raises((AssertionError, RuntimeError), match=r"Tensor-likes are not equal|masks left"):
        check()


def blind(x, t):
    return (torch.arange(x.shape[1])[:, None] * torch.arange(7) % 5 / 2).expand(len(x), -1, -1)


@pytest.mark.parametrize(("name", "width"), [("first hitting", 8), ("first hitting", 64), ("confidence", 4)])
def test_right_drafts_are_all_kept_and_no_call_is_wider_than_asked(name, width):
    batches = []
    x = torch.full((2, 65), MASK)
    result = run(name, x, 65, lambda x, t: batches.append(len(x)) or blind(x, t), lookahead=width)
    assert result.nfe == len(batches) == 1 + 64 // width and max(batches) == 2 * width


@pytest.mark.parametrize(("options", "most"), [({}, 13), ({"sampler": mk.Confidence(), "temperature": 0}, 21)], ids=str)
def test_drafts_save_the_embedded_model_calls(options, most):
    """Each kind of sampler has its own best rows to draft from."""
    model = mk.models.load()
    assert model.generate(model.prompt("And the king", 32), method="gumbel", seed=0, lookahead=4, **options).nfe <= most


def test_sequences_advance_at_their_own_pace():
    """Sequence 0 ignores its context, and sequence 1 is thrown by every token."""

    def mixed(x, t):
        batches.append(x[:, 0].tolist())
        return torch.where(x[:, :1, None] == 0, blind(x, t), 9 * Network()(x, t))

    batches = []
    result = run("first hitting", [[0, *[MASK] * 17], [1, *[MASK] * 17]], network=mixed, lookahead=8)
    assert sum(0 in batch for batch in batches) == 3 and result.nfe > 9


@pytest.mark.parametrize("name", ["first hitting", "confidence", "margin"])
def test_an_invalid_row_raises_only_in_a_true_state(name):
    x = torch.full((2, 12), MASK)
    network = Steady()
    plain = run(name, x, 12, network)
    true_states = {tuple(row.tolist()) for states, _ in network.calls for row in states}
    spoiled = []

    def broken_off_the_path(x, t):
        is_true = torch.tensor([tuple(row.tolist()) in true_states for row in x])
        spoiled.append(int((~is_true).sum()))
        return Steady()(x, t).masked_fill(~is_true[:, None, None], math.nan)

    torch.testing.assert_close(run(name, x, 12, broken_off_the_path, lookahead=4)[:3], plain[:3])
    assert sum(spoiled)

    with pytest.raises(ValueError, match=r"^the denoiser's row for position 1 of sequence 1 holds NaN at token 5"):
        run(name, [[0, *[MASK] * 3], [3, MASK, 3, *[MASK] * 3]], 6, broken_for_the_second, lookahead=4)


def broken_for_the_second(x, t):
    logits = Steady()(x, t)
    logits[x[:, 0] == 3, 1, 5] = math.nan
    return logits


def test_a_plan_of_ones_own_can_look_ahead():
    class InTwoParts(mk.samplers.Planned):
        def plan(self, state, blocks):
            return torch.where(blocks.rank % 2 == 0, blocks.rank, 99 - blocks.rank), blocks.rank / 16

    x = torch.full((3, 12), MASK)
    plain, ahead = (
        mk.generate(Steady(), x, mask_id=MASK, sampler=InTwoParts(), seed=0, method="gumbel", lookahead=k)
        for k in (1, 4)
    )
    torch.testing.assert_close(ahead[:3], plain[:3], rtol=0, atol=0)
    assert ahead.nfe < plain.nfe / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lookahead": 0}, "lookahead must be at least 1"),
        ({"lookahead": 65}, "lookahead must be at most 64"),
        ({"lookahead": "fast"}, "lookahead must be 'auto'"),
        ({"lookahead": 2, "cache": "stale"}, "contradicts the approximate cache='stale'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        mk.generate(BlockCausal(), [[MASK]], mask_id=MASK, **options)


def simulated(seconds, chance, steps=512):
    """The time that "auto" takes for so many steps, as a share of the time without lookahead."""
    auto, generator = Width("auto"), np.random.default_rng(0)
    total, done, lanes = 0.0, 0, 1
    while done < steps:
        kept = min(lanes - 1, generator.geometric(1 - chance) - 1)
        took = seconds(lanes) * generator.uniform(1, 1.05)
        width = auto.current
        auto.record(np.array([lanes]), np.array([kept + 1]), took)
        total, done, lanes = total + took, done + 1 + kept, min(width, auto.current)
    return total / (steps * seconds(1) * 1.025)


@pytest.mark.parametrize(
    ("seconds", "chance", "most"),
    [
        (lambda lanes: lanes, 0.9, 1.03),  # Saturated hardware.
        (lambda lanes: 0.2 + 0.8 * lanes, 0.1, 1.05),  # Drafts that are nearly always wrong.
        (lambda lanes: 1.0, 0.9, 0.16),  # Idle hardware: 16 lanes would give 0.12.
        (lambda lanes: 0.75 + 0.25 * lanes, 0.85, 0.6),  # 4 lanes would give 0.55.
    ],
)
def test_auto_comes_near_the_best_width(seconds, chance, most):
    assert simulated(seconds, chance) <= most
