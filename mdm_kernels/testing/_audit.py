"""`audit`: test a sampling function from the outside, and say what is wrong with it."""

import itertools
import textwrap
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from mdm_kernels._core import checks
from mdm_kernels.testing._probes import POWER, PROBES, Outcome
from mdm_kernels.testing._statistics import scipy_stats
from mdm_kernels.testing._subject import Broken, Impossible, RowSampler, Subject

_VOCAB_SIZES = (151_665, 262_144)  # Qwen's and Gemma's: an odd width, and a power of two.
MAX_VOCAB_SIZE = 2**22
_MOST_SIZES = 64
_SEED_STRIDE = 7  # Fixed, so that a new probe leaves the others' draws alone.
_REPR_WIDTH = 240  # pytest cuts the middle out of a longer one.


@dataclass(frozen=True)
class Finding:
    """What one probe saw."""

    probe: str
    passed: bool
    message: str
    p_value: float | None = None
    """Corrected for the probe's number of tests. None where nothing was left to chance."""
    sensitivity: str | None = None
    """The smallest bias that the probe catches nine times in ten. None if it could not finish."""


@dataclass(frozen=True, repr=False)
class Report:
    """True if the sampler passed. It prints in plain words, and its repr is the verdict in one line."""

    findings: tuple[Finding, ...]
    takes: str
    false_alarm: float
    budget: float
    draws: int
    seconds: float

    @property
    def passed(self) -> bool:
        return all(finding.passed for finding in self.findings)

    def __bool__(self) -> bool:
        return self.passed

    @property
    def _failures(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.passed]

    @property
    def _shared_noise(self) -> list[Finding]:
        return [finding for finding in self._failures if "noise is shared" in finding.message]

    @property
    def _verdict(self) -> str:
        return "PASSED: no bias found" if self.passed else f"FAILED: {', '.join(one.probe for one in self._failures)}"

    def __repr__(self) -> str:
        """What pytest shows of a failed `assert audit(fn)`, where line breaks would be escaped."""
        causes = [finding.message for finding in self._shared_noise or self._failures]
        return f"<{textwrap.shorten('. '.join([self._verdict, *causes[:1]]), _REPR_WIDTH - 2, placeholder=' ...')}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """A notebook shows the whole report."""
        printer.text(str(self))

    def __str__(self) -> str:
        lines = [self._verdict, ""]
        shared = [finding.probe for finding in self._shared_noise]
        if shared and len(self._failures) > len(shared):
            lines.insert(1, f"Start with {' and '.join(shared)}: shared noise misleads the other probes.")
        for finding in self.findings:
            text = finding.message
            if not finding.passed and finding.p_value is not None:
                text += f" (p {f'= {finding.p_value:.1g}' if finding.p_value else '< 1e-300'})"
            elif finding.sensitivity:
                text += f" Could have seen: {finding.sensitivity}."
            head = f"{'ok' if finding.passed else 'FAIL':<6}{finding.probe:<12}"
            lines.append(textwrap.fill(text, 100, initial_indent=head, subsequent_indent=" " * len(head)))
        footer = (
            f"{self.draws:,} draws from {'logits' if self.takes == 'logits' else 'probabilities'} in "
            f"{self.seconds:.1f} s, at budget {self.budget:g}. A right sampler fails with chance {self.false_alarm:g} "
            f'at most. "Could have seen" is the least bias that is caught with chance {POWER:g}.'
        )
        return "\n".join([*lines, "", textwrap.fill(footer, 100)])


def audit(
    fn: Callable[[Tensor], Any],
    takes: Literal["probs", "logits"] = "probs",
    *,
    budget: float = 1.0,
    false_alarm: float = 1e-4,
    probes: Iterable[str] | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    seed: int = 0,
    progress: bool = False,
    vocab_size: int | Iterable[int] | None = None,
) -> Report:
    """Test a sampler for bias. Whatever `fn` does wrong, raising included, goes into the report.

    "support" has no false alarms. Each other probe gets a seventh of the rate, whichever are run, and splits it among
    its tests. Those are exact binomial tests, except the temperature test and the G-tests over bins that are expected
    at least 25 times, which use their large-sample distributions.

    Args:
        fn: takes a tensor [rows, V], which it may overwrite, and returns one id for each row, as [rows] or [rows, 1].
        takes: "probs" for rows that sum to 1, or "logits", which may hold -inf.
        budget: scales the number of draws. 1 is about 3.6e9 input numbers; under 0.75, float32 noise may pass.
        false_alarm: the chance that a right sampler fails.
        probes: some of "support", "bulk", "rounding", "tail", "ancestral", "rows", "calls" and "vocabulary".
            By default, all.
        dtype, device: of the input. Use those of your real runs: `rand_like` follows them.
        seed: for PyTorch's default generator, whose state is put back afterwards. Others are left alone.
        progress: show a progress bar.
        vocab_size: the width of your model's rows, or several, for "vocabulary". At most 2^22, and by default
            151,665 and 262,144.

    >>> audit(lambda probs: probs.argmax(-1), probes=["bulk"], budget=0.01).passed
    False
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function from rows to ids, got {type(fn).__name__}")
    names = chosen(PROBES, probes)
    vocab_sizes = _VOCAB_SIZES if vocab_size is None else _checked_sizes(vocab_size)
    if vocab_size is not None and "vocabulary" not in names:
        raise ValueError("vocab_size is for the probe 'vocabulary': add that to the probes")
    subject = RowSampler(fn, takes, dtype, torch.device(device), budget, vocab_sizes)
    report = run_probes(PROBES, names, subject, false_alarm, seed, progress)
    if vocab_size is None and [one.probe for one in report.findings if not one.passed] == ["vocabulary"]:
        hint = " If your rows are narrower, pass vocab_size (--vocab-size)."
        findings = (one if one.passed else replace(one, message=one.message + hint) for one in report.findings)
        return replace(report, findings=tuple(findings))
    return report


def chosen(known: Iterable[str], probes: Iterable[str] | None) -> list[str]:
    names = list(known) if probes is None else [probes] if isinstance(probes, str) else list(dict.fromkeys(probes))
    for name in names or [""]:
        checks.one_of("each of probes", name, *known)
    return names


def run_probes(
    probes: Mapping[str, Callable[[Any, float], Outcome]],
    names: list[str],
    subject: Subject,
    false_alarm: float,
    seed: int,
    progress: bool,
    *,
    until_a_fault: bool = False,
) -> Report:
    """A probe's seed comes from its place in the table, so it does not depend on which others are run."""
    false_alarm = checks.number("false_alarm", false_alarm, 1e-12, 0.5)
    first_seed = checks.integer("seed", seed, 0) * _SEED_STRIDE
    limit = false_alarm / (len(probes) - 1)  # The first probe has no false alarms.
    scipy_stats()  # A missing extra is the caller's error, and must not wait for the first probe.
    findings, start = [], time.perf_counter()
    device = subject.device
    on_cpu = device.type == "cpu"
    accelerators = [] if on_cpu else range(torch.get_device_module(device).device_count())
    with torch.random.fork_rng(accelerators, device_type="cuda" if on_cpu else device.type), torch.no_grad():
        for name in track(names, "Probing", console=Console(stderr=True), transient=True) if progress else names:
            (torch.default_generator if on_cpu else torch).manual_seed((first_seed + list(probes).index(name)) % 2**63)
            try:
                findings.append(_finding(name, probes[name](subject, limit), limit))
            except Impossible as error:
                hint = " If it takes logits, audit it as such." if (name, subject.takes) == ("support", "probs") else ""
                findings.append(Finding(name, False, f"{error}{hint}"))
            except Broken as error:
                findings.append(Finding(name, False, f"{str(error).rstrip('.')}. The audit stopped here."))
                break
            if until_a_fault and not findings[-1].passed:
                break
    seconds = time.perf_counter() - start
    return Report(tuple(findings), subject.takes, false_alarm, subject.budget, subject.draws, seconds)


def _checked_sizes(vocab_size: Any) -> tuple[int, ...]:
    several = isinstance(vocab_size, Iterable) and getattr(vocab_size, "ndim", 1) > 0
    given = list(itertools.islice(vocab_size, _MOST_SIZES + 1)) if several else [vocab_size]
    if not 1 <= len(given) <= _MOST_SIZES:
        raise ValueError(f"vocab_size must hold from 1 to {_MOST_SIZES} sizes, or be None for the default ones")
    return tuple(sorted({checks.integer("vocab_size", size, 2, MAX_VOCAB_SIZE) for size in given}))


def _finding(name: str, outcome: Outcome, limit: float) -> Finding:
    corrected = [(min(1.0, float(p_value) * len(outcome.tests)), fault) for p_value, fault in outcome.tests]
    faults = [fault for p_value, fault in corrected if p_value < limit]
    p_value = min((p_value for p_value, _ in corrected), default=None)
    # The first fault is the most specific one, and the later ones tend to follow from it.
    return Finding(name, not faults, faults[0] if faults else outcome.measured, p_value, outcome.sensitivity)
