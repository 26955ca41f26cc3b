import functools
import math

import numpy as np
import pytest
import torch

import mdm_kernels as mk
from benchmarks.reproduce.audits import CASES
from mdm_kernels.testing import audit
from mdm_kernels.testing._probes import PROBES, _visible_ratios
from mdm_kernels.testing._statistics import binomial_p

compiled = pytest.mark.skipif("cpu" not in mk.backends.available("cpu"), reason="3e9 numbers need the compiled backend")


def failure(name, probe, **options):
    """The message with which one probe rejects a case. A probe has the same seed and limit alone as in a full audit."""
    report = audit(CASES[name].function, CASES[name].takes, probes=[probe], **options)
    assert not report.passed
    assert report.findings[0].p_value is not None, report  # It was caught as biased, and did not merely crash.
    return report.findings[0].message


@compiled
@pytest.mark.parametrize("name", ["mk.sample", "mk.sample_probs, Gumbel"])
@pytest.mark.slow
def test_our_samplers_pass_at_the_default_budget(name):
    report = audit(CASES[name].function, CASES[name].takes)
    assert report.passed, report
    assert [finding.probe for finding in report.findings] == list(PROBES)
    assert all(finding.sensitivity and "no loss" not in finding.sensitivity for finding in report.findings)


@pytest.mark.slow
def test_eager_float64_gumbel_passes_and_a_small_budget_owns_up():
    report = audit(CASES["float64 Gumbel, eager"].function, budget=0.02)
    assert report, report
    assert "no loss at this budget" in report.findings[4].sensitivity


@pytest.mark.slow
def test_float32_gumbel_is_rejected():
    assert "stay masked too long" in failure("float32 Gumbel", "ancestral", budget=0.75)


@pytest.mark.toolchain
def test_float64_gumbel_compiled_by_inductor_is_rejected():
    options = {"budget": 0.42, "false_alarm": 0.01}  # Its noise is slow. benchmarks/results has the default's verdict.
    report = audit(CASES["float64 Gumbel, compiled by Inductor"].function, probes=["ancestral"], **options)
    if report:  # Only now is a second compilation worth its time.
        noise = torch.compile(torch.rand_like, dynamic=True)(torch.empty(64, dtype=torch.float64))
        if not torch.equal(noise, noise.float().double()):
            pytest.skip("this release of Inductor makes true float64 noise")
    assert "stay masked too long" in report.findings[0].message and not report


@compiled
@pytest.mark.parametrize(
    ("name", "probe", "words"),
    [
        ("bfloat16 softmax", "bulk", "frequencies are wrong"),
        ("float32 softmax, rounded to bfloat16", "rounding", "too often"),
        ("temperature 1.03", "bulk", "as if at temperature 1.03"),
        ("noise shared between rows", "rows", "shared between rows"),
        ("the same seed at every call", "calls", "shared between calls"),
    ],
)
def test_a_fault_is_rejected_in_plain_words(name, probe, words):
    assert words in failure(name, probe)


@pytest.mark.slow
def test_a_float32_running_sum_is_rejected():
    assert "lose the tail" in failure("float32 running sum", "tail", budget=0.6)


@compiled
def test_a_tail_of_the_right_mass_on_one_token_is_rejected():
    """What a stalled running sum does when it clamps: a test of the tail's rate alone would pass it."""
    report = audit(
        lambda probs: mk.sample_probs(probs).clamp(max=1) * (probs.shape[1] - 1), probes=["tail"], budget=0.3
    )
    assert "Id 50,256 took" in report.findings[0].message


@compiled
@pytest.mark.parametrize(
    "function",
    [
        lambda probs: mk.sample_probs(probs) % 65536,
        lambda probs: mk.sample_probs(probs) % 2**17,
        lambda probs: mk.sample_probs(probs).clamp(max=2**18 - 2),
        lambda probs: mk.sample_probs(probs).numpy().astype(np.uint16),
        lambda probs: mk.sample_probs(probs[:, : 2**17], check=False).clamp(min=0),
        lambda probs: (ids := mk.sample_probs(probs)) - (ids >= 65536) * (ids % 2),
    ],
)
def test_a_sampler_that_only_fails_on_wide_rows_is_rejected_at_any_budget(function):
    report = audit(function, budget=0.001)
    assert [finding.probe for finding in report.findings if not finding.passed] == ["vocabulary"]
    assert "where only id" in report.findings[-1].message


def noise_that_repeats(probs):
    """Gumbel noise whose column index has 17 bits. Every one-hot row comes out right."""
    noise = -torch.rand(len(probs), 2**17, dtype=torch.float64).log()
    return (probs / noise.repeat(1, 2)[:, : probs.shape[1]]).argmax(-1)


def test_noise_that_repeats_along_a_wide_row_is_rejected():
    report = audit(noise_that_repeats, probes=["vocabulary"], budget=0.1, vocab_size=2**18)
    assert "from id 131,072 up were drawn 0 times" in report.findings[0].message


@compiled
def test_the_named_widths_replace_the_default_ones():
    def wrapping_at(limit, **options):
        return audit(lambda probs: mk.sample_probs(probs) % limit, probes=["vocabulary"], budget=0.05, **options)

    assert "pass vocab_size" in str(wrapping_at(2**16))
    assert wrapping_at(2**16, vocab_size=[2, 3, np.int64(2**16)])
    assert wrapping_at(2**18)
    assert "only id 262,144 is possible, it drew 0." in repr(wrapping_at(2**18, vocab_size=2**18 + 1))


def test_a_failed_assertion_gives_the_verdict_and_the_cause_in_one_whole_line():
    with pytest.raises(AssertionError) as caught:  # pytest writes the message, as it would in a user's test.
        assert audit(functools.partial(mk.sample, temperature=0.5), "logits", probes=["support", "bulk"], budget=0.01)
    line = str(caught.value).splitlines()[0]
    assert line.startswith("assert <FAILED: bulk. ") and line.endswith(".>")
    assert "\\n" not in line and "..." not in line


def test_a_long_verdict_fits_what_pytest_shows_and_leads_with_the_root_cause():
    report = audit(CASES["noise shared between rows"].function, probes=["bulk", "rows"], budget=0.25)
    assert repr(report).startswith("<FAILED: bulk, rows. Rows ")
    wordy = audit(lambda probs: int("two\nlines " * 100))
    assert len(repr(wordy)) <= 240 < len(str(wordy)) and repr(wordy).endswith(" ...>")


def two_rows_share(probs):
    tokens = mk.sample_probs(probs)
    tokens[400] = tokens[7]
    return tokens


def antithetic(probs):
    u = torch.rand(len(probs) // 2, dtype=torch.float64)
    return mk.sample_probs(probs, uniforms=torch.stack([u, 1 - u], 1).view(-1))


def sliding_seeds():
    """Row i of one call gets the seed that row i + 1 had in the call before."""
    calls = iter(range(10**6))
    return lambda probs: mk.sample_probs(probs, seed=torch.arange(len(probs)) + next(calls))


@pytest.mark.parametrize("function", [two_rows_share, antithetic, sliding_seeds()])
def test_subtler_dependence_is_rejected(function):
    assert not audit(function, probes=["rows", "calls"], budget=0.25)


@pytest.mark.parametrize(
    ("name", "innocent"), [("noise shared between rows", "calls"), ("the same seed at every call", "rows")]
)
def test_shared_noise_is_not_blamed_on_the_other_axis(name, innocent):
    report = audit(CASES[name].function, probes=["bulk", "rows", "calls"], budget=0.25)
    assert [finding.probe for finding in report.findings if finding.passed] == [innocent]
    assert "shared noise misleads the other probes" in str(report)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda probs: 1 / 0, "raised ZeroDivisionError"),
        (lambda probs: exit(3), "raised SystemExit"),
        (lambda probs: probs, "returned shape [64, 2], not [64]"),
        (lambda probs: probs.argmax(), "returned shape [], not [64]"),
        (lambda probs: probs.argmax(-1).float(), "torch.float32, not integer ids"),
        (lambda probs: None, "returned a NoneType"),
        (lambda probs: probs.max(-1), "not a tensor of 64 ids"),
        (lambda probs: probs.argmax(-1) - 1, "returned id -1"),
        (lambda probs: probs.argmax(-1) + 1, "returned id 2 for a row of 2"),
        (lambda probs: mk.sample_probs(probs + 1e-3), "probability zero"),
        (lambda probs: mk.sample_probs(probs).flip(0), "probability zero"),
        (mk.sample, "If it takes logits"),
    ],
)
def test_a_broken_sampler_gets_a_report_and_no_exception(function, words):
    report = audit(function, probes=["support"], budget=0.1)
    assert not report.passed
    assert words in report.findings[0].message
    assert str(report).startswith("FAILED: support")


def overwrites_its_input(probs):
    tokens = mk.sample_probs(probs)
    probs.zero_().unsqueeze_(0)
    return tokens


@pytest.mark.parametrize(
    "function",
    [
        overwrites_its_input,
        lambda probs: torch.multinomial(probs, 1),
        lambda probs: mk.sample_probs(probs).numpy().astype(np.uint32),
        lambda probs: mk.sample_probs(probs).tolist(),
    ],
)
def test_other_right_habits_pass(function):
    assert audit(function, probes=["support", "bulk", "calls"], budget=0.02)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(("function", "takes"), [(mk.sample, "logits"), (mk.sample_probs, "probs")])
def test_the_rounding_of_the_input_is_not_blamed_on_the_sampler(function, takes, dtype):
    assert audit(function, takes, dtype=dtype, probes=["bulk"], budget=0.2)
    assert audit(function, takes, dtype=dtype, budget=0.002)


def test_it_repeats_and_leaves_the_global_generator_alone():
    run, state = functools.partial(audit, mk.sample_probs, budget=0.01), torch.get_rng_state()
    alone = run(probes=["bulk"]).findings
    assert torch.equal(torch.get_rng_state(), state)
    assert run(probes=["support", "bulk"]).findings[1:] == alone != run(probes=["bulk"], seed=1).findings


@compiled
def test_false_alarms_are_no_commoner_than_stated():
    """Catches p-values that are not corrected for the number of tests. The three probes have half of the rate."""
    options = {"probes": ["bulk", "rounding", "calls"], "budget": 0.002, "false_alarm": 0.2}
    alarms = sum(not audit(mk.sample_probs, seed=seed, **options) for seed in range(40))
    assert alarms <= 10  # 4 are expected at most, and 11 have a chance of 0.0015.


def test_the_stated_sensitivity_is_caught_nine_times_in_ten():
    trials, rate, limit, generator = 10**6, 1e-3, 1e-5, np.random.default_rng(0)
    for ratio in _visible_ratios(trials, rate, limit):
        caught = binomial_p(generator.binomial(trials, rate * ratio, 4000), trials, rate) < limit
        mk.testing.assert_rate(caught.sum(), 4000, 0.9)


@pytest.mark.parametrize(
    "options",
    [
        {"takes": "weights"},
        {"budget": 0},
        {"budget": math.nan},
        {"false_alarm": 1},
        {"probes": []},
        {"probes": ["x"]},
        {"dtype": torch.int64},
        {"vocab_size": 1},
        {"vocab_size": 2 * 10**9},
        {"vocab_size": range(2, 2 * 10**9)},
        {"vocab_size": []},
        {"vocab_size": "50257"},
        {"vocab_size": 50_257.0},
        {"vocab_size": 50_257, "probes": ["bulk"]},
    ],
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        audit(mk.sample_probs, **options)
