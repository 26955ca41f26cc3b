"""One cell of a benchmark: every contender on one shape, checked first and then timed."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mdm_kernels._bench import machine, memory, peers, timing
from mdm_kernels._bench.inputs import Rotation
from mdm_kernels._bench.peers import Contender

Record = dict[str, Any]

_PILOT_LOGITS = _COMPARED_LOGITS = 2**17
_CHECKED_DRAWS, _CHECKED_LOGITS = 1024, 2**19
_GRAPH_LOGITS, _GRAPH_CALLS = 2**24, 32
_USABLE_SHARE = 0.85  # Of the free memory.


class Budget(NamedTuple):
    seconds: float
    """For each contender's timed runs."""
    longest_call: float = math.inf
    """A baseline that would take longer is timed on a part of the rows, and its time is scaled up."""


class WrongTokens(RuntimeError):
    pass


def measure(contenders: Sequence[Contender], inputs: Rotation, budget: Budget, *, peaks: bool = True) -> Record:
    """The race of draws, with only the fastest of its reads."""
    results = race(contenders, inputs, budget, peaks=peaks)
    reads = [result for result in results if result["name"].startswith(peers.READ)]
    reads.sort(key=lambda result: result.get("seconds", math.inf))
    results = [result for result in results if result not in reads[1:]]
    rows = inputs.first
    for result in (result for result in results if "seconds" in result):
        traffic = rows.nbytes * (2 if result["name"] == peers.COPY else 1)
        result["gb_per_second"] = timing.rounded(traffic / result["seconds"] / 1e9)
        if reads and "seconds" in reads[0]:
            result["reads"] = timing.rounded(result["seconds"] / reads[0]["seconds"])
    return {
        "rows": len(rows),
        "vocab": rows.shape[1],
        "dtype": str(rows.dtype).removeprefix("torch."),
        "logits": inputs.bank.name,
        "takes": inputs.bank.takes,
        "device": str(inputs.device),
        "results": results,
    }


def race(contenders: Sequence[Contender], inputs: Rotation, budget: Budget, *, peaks: bool = True) -> list[Record]:
    """A contender that does not fit, fails or draws wrongly gets a `problem` in place of a time."""
    device, all_rows = inputs.device, len(inputs.first)
    results: dict[str, Record] = {}
    timers, scales, capturable, free = {}, {}, {}, memory.available(device)
    for one in contenders:
        result = results[one.name] = {"name": one.name, "kind": one.kind}
        if one.kind != "yardstick":
            result["exact"] = one.inexact is None
        needed = one.bytes_per_logit * inputs.first.numel()
        if needed > _USABLE_SHARE * free:
            result["problem"] = f"would not fit: needs {needed / 2**30:,.1f} GiB of {free / 2**30:,.1f} free"
            continue
        try:
            function = peers.prepared(one, inputs.first)
            rows = _affordable_rows(function, inputs, budget) if one.slow else all_rows
            peak = _first_call(one, function, inputs, rows, peaks)
        except Exception as error:  # A missing compiler, or a baseline's own limits, must not cost the other results.
            result["problem"] = failure(error)
            continue
        if rows < all_rows:
            result["scaled_from_rows"] = rows
        elif peak is not None:
            result["peak_bytes"] = peak
        timers[one.name] = timing.timer(function, _feed(one, inputs, rows), device)
        scales[one.name] = all_rows / rows / one.steps
        if one.capturable and (one.is_right or inputs.first.numel() <= _GRAPH_LOGITS):
            capturable[one.name] = function
    repeated = [one.name for one in contenders if one.kind != "peer"]  # Only a slow baseline gets by with one run.
    for name, timed in timing.interleave(timers, budget.seconds, device, repeated).items():
        results[name].update(timed.record(scales[name]))
    if device.type == "cuda":
        replay(capturable, inputs, budget, results)
    return list(results.values())


def went_wrong(results: Iterable[Record]) -> bool:
    """With one of our own contenders, or with the user's."""
    own = (one for one in results if one["kind"] not in ("yardstick", "peer"))
    return any("problem" in one or "problem" in one.get("graph", {}) or not one["exact"] for one in own)


def failure(error: Exception) -> str:
    if isinstance(error, WrongTokens):
        return f"wrong: {error}"
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return "would not fit: it ran out of memory"
    return f"failed: {type(error).__name__}: {' '.join(str(error).split())[:160]}"


def _feed(contender: Contender, inputs: Rotation, rows: int) -> timing.Feed:
    own = Tensor.clone if contender.overwrites else Tensor.detach
    return lambda calls: [own(one[:rows]) for one in inputs.take(calls)]


def _first_call(
    contender: Contender, function: Callable[..., Tensor], inputs: Rotation, count: int, peaks: bool
) -> int | None:
    """Raises `WrongTokens`, or returns its peak memory."""
    rows = inputs.first[:count].detach()
    call = functools.partial(function, rows.clone() if contender.overwrites else rows)
    first, peak = memory.peak(call, inputs.device) if peaks else (call(), None)
    if contender.is_right:
        if not contender.is_right(rows):
            raise WrongTokens("its tokens are not the reference's")
    elif contender.kind == "peer":
        calls = min(_CHECKED_DRAWS // count, _CHECKED_LOGITS // rows.numel())
        if first.shape != (count,) or first.is_floating_point():
            raise WrongTokens(f"it returned {first.dtype} of shape {list(first.shape)}")
        drawn = torch.stack([first, *(call() for _ in range(1, calls))])
        if fault := inputs.bank.fault_in(drawn.cpu().long()):
            raise WrongTokens(fault)
    elif contender.kind in ("ours", "variant"):
        compare_with_reference(function, rows)
    return peak


def _affordable_rows(function: Callable[..., Tensor], inputs: Rotation, budget: Budget) -> int:
    rows, vocabulary = inputs.first.shape
    fewest = max(2, torch.get_num_threads(), _PILOT_LOGITS // vocabulary)
    if rows <= fewest:
        return rows
    pilot = functools.partial(function, inputs.first[:fewest])
    per_row = min(timing.elapsed(pilot, inputs.device) for _ in range(2)) / fewest  # The first may be setting up.
    if per_row * rows <= budget.longest_call:
        return rows
    return min(rows, max(fewest, int(min(budget) / 5 / per_row)))


def compare_with_reference(function: Callable[..., Tensor], logits: Tensor) -> None:
    """Draw every row, and raise unless rows spread over the input have the reference backend's tokens."""
    rows, vocabulary = logits.shape
    count = min(rows, max(1, _COMPARED_LOGITS // vocabulary))
    where = torch.zeros(rows, dtype=torch.bool)
    where[rows - 1 - torch.arange(count) * rows // count] = True
    tokens = function(logits, seed=1).cpu()
    expected = function(logits, seed=1, where=where.to(logits.device), backend="reference").cpu()
    wrong = (tokens < 0) | (tokens >= vocabulary) | (where & (tokens != expected))
    if wrong.any():
        row = int(wrong.nonzero()[0])
        raise WrongTokens(f"row {row} gave token {int(tokens[row])}, which is not the reference's")


def replay(
    functions: dict[str, Callable[..., Tensor]], inputs: Rotation, budget: Budget, results: dict[str, Record]
) -> None:
    """Add the times under CUDA graph replay. This comes last, since a failed capture can spoil later calls."""
    device, timers = inputs.device, {}
    # Read, and not written: dirty lines would be written back during the replay.
    ballast = torch.zeros(machine.cache_bytes(device), dtype=torch.float32, device=device)
    for name, function in functions.items():
        try:
            timers[name] = timing.graph_timer(function, inputs.take(min(len(inputs.copies), _GRAPH_CALLS)), ballast.sum)
        except Exception as error:
            results[name]["graph"] = {"problem": failure(error)}
    for name, timed in timing.interleave(timers, budget.seconds / 4, device).items():
        results[name]["graph"] = timed.record()
