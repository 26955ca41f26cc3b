"""`audit_loop`: test a whole decoding loop, and tell its faults from the price of its method."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mdm_kernels import generate
from mdm_kernels._core import checks
from mdm_kernels.samplers import Sampler
from mdm_kernels.testing._audit import MAX_VOCAB_SIZE, Report, chosen, run_probes
from mdm_kernels.testing._loop import CHAIN, Loop
from mdm_kernels.testing._loop_probes import LOOP_PROBES
from mdm_kernels.testing._oracles import Oracle
from mdm_kernels.testing._statistics import scipy_stats

MAX_LENGTH = 1024
_REWRITES = "it changes tokens that it has revealed"


@dataclass(frozen=True)
class KL:
    """What revealing tokens together costs, in nats a sequence, with a 95% interval.

    It is the KL divergence of the sampler from the truth if the order is fixed, and an upper bound if it is random.
    """

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, terms: ArrayLike) -> "KL":
        """From each sequence's log-probability under the sampler, less its true one. It may be infinite."""
        values = np.asarray(terms, dtype=np.float64).ravel().round(9) + 0.0  # An exact sampler gives 0, and not -1e-15.
        mean = float(values.mean())
        if math.isinf(mean):
            return cls(mean, mean, mean)
        if len(values) == 1:
            return cls(mean, 0.0, math.inf)
        margin = float(scipy_stats().t.isf(0.025, len(values) - 1) * scipy_stats().sem(values))
        return cls(mean, mean - margin, mean + margin)


@dataclass(frozen=True, repr=False)
class LoopReport(Report):
    """A `Report` with the price of the loop's method, on `MarkovChain.counting()`."""

    kl: KL | None
    """None if `calls` is, or if the loop changes tokens that it has revealed."""
    calls: float | None
    """The mean number of model calls for a sequence. None if the loop has a fault, or without the probe "context"."""

    def __str__(self) -> str:
        if self.calls is None:
            return super().__str__()
        kl = f"no kl, as {_REWRITES}"
        if self.kl:
            kl = f"kl {self.kl.value:.2f} nats (95% interval {self.kl.low:.2f} to {self.kl.high:.2f})"
        return super().__str__().replace("\n", f"\nPrice: {self.calls:.1f} model calls for each sequence, {kl}.\n", 1)


def audit_loop(
    fn: Callable[[Any, Tensor, int], Tensor] | Sampler,
    *,
    length: int = 32,
    budget: float = 1.0,
    false_alarm: float = 1e-4,
    probes: Iterable[str] | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    seed: int = 0,
    progress: bool = False,
    vocab_size: int = 128,
) -> LoopReport:
    """Test that a loop draws each token from the row that its denoiser gave. It stops at the first fault.

    Whatever `fn` does wrong, raising included, goes into the report.

    Args:
        fn: `fn(denoiser, x, mask_id) -> tokens`, or a `Sampler`. x is [B, P + length]: a prompt, which may be padded
            on the left with -1, and then masks. The result has that shape. The denoiser is called as an `Oracle` is,
            on whole prompts, and the loop may drop and reorder sequences.
        length: the masks in a sequence, at most 1,024.
        budget: scales the number of sequences. float32's cap shows from 9.
        false_alarm: the chance that a sound loop fails.
        probes: some of "noise", "batch", "confidence", "tail", "temperature", "frequency", "padding", "context" and
            "float32". By default, all. "result" always runs.
        dtype, device: of the logits.
        seed: for PyTorch's default generator, whose state is put back afterwards.
        progress: show a progress bar.
        vocab_size: the width of the logits, from 128. Only a top-k below it can be seen.

    >>> audit_loop(lambda denoiser, x, mask_id: denoiser(x).argmax(-1))
    <FAILED: result. It changed the prompt of 16 of 16 sequences. Only masks may be written to. The audit stopped here.>
    """
    if not callable(fn) and not isinstance(fn, Sampler):
        raise TypeError(f"fn must be a function of (denoiser, x, mask_id) or a Sampler, got {type(fn).__name__}")
    wanted = chosen(LOOP_PROBES, probes)
    names = [name for name in LOOP_PROBES if name in ("result", *wanted)]
    length = checks.integer("length", length, 1, MAX_LENGTH)
    vocab_size = checks.integer("vocab_size", vocab_size, 128, MAX_VOCAB_SIZE)
    function = _as_function(fn) if isinstance(fn, Sampler) else fn
    loop = Loop(function, "logits", dtype, torch.device(device), budget, length, vocab_size)
    report = run_probes(LOOP_PROBES, names, loop, false_alarm, seed, progress, until_a_fault=True)
    if not report or "context" not in names:
        return LoopReport(**vars(report), kl=None, calls=None)
    kl = None if loop.rewrites else KL.of(loop.on_chain.kl)
    return LoopReport(**vars(report), kl=kl, calls=float(loop.on_chain.calls.mean()))


def why_no_kl(sampler: Sampler, **options: Any) -> str | None:
    """None if `generate`'s `logprobs` give this sampler's `KL`, and otherwise the reason. It tries the sampler out."""
    loop = Loop(_as_function(sampler, **options), "logits", torch.float32, torch.device("cpu"), budget=0.125)
    report = run_probes(LOOP_PROBES, ["result", "confidence"], loop, 1e-6, 0, progress=False)
    if not report:
        return report.findings[-1].message
    with torch.random.fork_rng([]):
        loop.sample(CHAIN, 160)  # Some samplers change a token only when its context has changed.
    return f"{_REWRITES.capitalize()}." if loop.rewrites else None


def measure_kl(
    oracle: Oracle, sampler: Sampler, length: int | None = None, *, count: int = 2048, seed: int = 0, **options: Any
) -> KL:
    """A sampler's `KL` on any oracle, from `count` sequences. `options` go to `generate`.

    It refuses a sampler that keeps only confident draws or changes its tokens, whose own probabilities are unknown.

    >>> from mdm_kernels import FirstHitting, testing
    >>> measure_kl(testing.SequenceList.sudoku(), FirstHitting(), count=100)
    KL(value=0.0, low=0.0, high=0.0)
    """
    shape = checks.integer("count", count, 1), checks.integer("length", length or oracle.length, 1)
    x = torch.full(shape, oracle.mask_id)
    done = generate(oracle, x, mask_id=oracle.mask_id, sampler=sampler, scores="processed", seed=seed, **options)
    if reason := why_no_kl(sampler, **options):
        raise ValueError(f"kl does not apply to {sampler!r}. {reason}")
    return KL.of(done.logprobs.sum(1) - oracle.log_prob(done.tokens))


def _as_function(sampler: Sampler, **options: Any) -> Callable[[Any, Tensor, int], Tensor]:
    return lambda denoiser, x, mask_id: generate(denoiser, x, mask_id=mask_id, sampler=sampler, **options).tokens
