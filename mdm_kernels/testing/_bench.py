"""`bench`: race a sampling function against our kernels and the baselines, and audit it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from mdm_kernels import backends
from mdm_kernels._bench import cell, inputs, peers, report
from mdm_kernels._core import checks
from mdm_kernels._core.limits import MAX_VOCABULARY
from mdm_kernels.testing._audit import Report, audit
from mdm_kernels.testing._subject import Broken, check_dtype, draw_with

_NAME = "your function"


@dataclass(frozen=True)
class Benchmark:
    """It prints as a table, with the audit's verdict."""

    results: dict[str, dict[str, Any]]
    """By name, of which one is "your function". Each has `seconds`, `reads` and `peak_bytes`, or else a `problem`."""
    audit: Report
    text: str

    def __str__(self) -> str:
        return self.text


def contender(fn: Callable[[Tensor], Any], rows: Tensor, takes: peers.Takes) -> peers.Contender:
    """Raises a ValueError unless `fn` gives an id for each of these rows."""
    own = rows.clone()
    try:
        draw_with(fn, own, takes)
    except Broken as error:
        raise ValueError(f"{_NAME} cannot be timed. {error}") from error
    return peers.Contender(_NAME, "yours", fn, capturable=False, overwrites=not torch.equal(own, rows))


def judged(yours: peers.Contender, verdict: Report) -> peers.Contender:
    return yours._replace(inexact=None if verdict else "it failed the audit")


def shown(measured: cell.Record, verdict: Report) -> str:
    text = f"{report.shown(measured)}\n\nThe audit of {_NAME}: {report.printable(repr(verdict)[1:-1])}"
    return f"{text}, but a budget under 1 can miss float32's bias" if verdict and verdict.budget < 1 else text


def bench(
    fn: Callable[[Tensor], Any],
    takes: Literal["probs", "logits"] = "probs",
    *,
    rows: int = 1024,
    vocab_size: int = 50_257,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    seconds: float = 1.0,
    budget: float = 1.0,
) -> Benchmark:
    """Time a sampler beside our kernels and plain PyTorch, measure its memory, and test its draws with `audit`.

    Args:
        fn, takes, dtype, device, budget: as in `audit`.
        rows, vocab_size: the shape of the input that is timed.
        seconds: how long each sampler is timed.

    Raises:
        ValueError: if `fn` raises, or does not return one id for each row.
    """
    checks.one_of("takes", takes, "probs", "logits")
    timing = cell.Budget(checks.number("seconds", seconds, 0, above=True), longest_call=5.0)
    place = torch.empty(0, device=device).device  # With its index.
    rows = checks.integer("rows", rows, 1)
    vocab_size = checks.integer("vocab_size", vocab_size, 1, MAX_VOCABULARY)
    check_dtype(dtype)
    inputs.check_fit(rows, vocab_size, dtype.itemsize, place)
    bank = inputs.Bank("zipf", inputs.synthetic("zipf", vocab_size), dtype, takes)
    rotation = inputs.Rotation(bank, rows, place)
    yours = contender(fn, rotation.first, takes)
    verdict = audit(fn, takes, budget=budget, dtype=dtype, device=place)
    ours = peers.ours(backends.available(place)[:1], takes, on_gpu=place.type == "cuda")
    contenders = [judged(yours, verdict), *peers.yardsticks(place), *ours, *peers.peers(place, takes)]
    measured = cell.measure(contenders, rotation, timing)
    return Benchmark({result["name"]: result for result in measured["results"]}, verdict, shown(measured, verdict))
