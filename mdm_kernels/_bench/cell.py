"""One cell of a benchmark: every contender on one shape, checked first and then timed."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mdm_kernels._bench import machine, memory, peers, timing
from mdm_kernels._bench.inputs import Rotation
from mdm_kernels._bench.peers import Contender

Record = dict[str, Any]

_PILOT_LOGITS = _COMPARED_LOGITS = 2**17
_CHECKED_DRAWS, _CHECK_SECONDS = 1024, 0.005
_GRAPH_LOGITS, _GRAPH_CALLS = 2**24, 32
_USABLE_SHARE = 0.85  # Of the free memory.


class Budget(NamedTuple):
    seconds: float
    """For each contender's timed runs."""
    longest_call: float = math.inf
    """A peer that would take longer is timed on a part of the rows, and its time is scaled up."""


class WrongTokens(RuntimeError):
    pass


class _Entry(NamedTuple):
    function: Callable[..., Tensor]
    rows: int
    first_seconds: float
    peak_bytes: int | None


def measure(contenders: Sequence[Contender], inputs: Rotation, budget: Budget, *, peaks: bool = True) -> Record:
    """A contender that does not fit, fails or draws wrongly gets a `problem` in place of a time."""
    logits, device = inputs.first, inputs.device
    results = {one.name: _identity(one) for one in contenders}
    entries, free = {}, memory.available(device)
    for one in contenders:
        needed = one.bytes_per_logit * logits.numel()
        if needed > _USABLE_SHARE * free:
            results[one.name]["problem"] = f"would not fit: needs {needed / 2**30:,.1f} GiB of {free / 2**30:,.1f} free"
            continue
        try:
            entries[one.name] = _enter(one, inputs, budget, peaks)
        except WrongTokens as error:
            results[one.name]["problem"] = f"wrong: {error}"
        except Exception as error:  # A missing compiler, or a peer's own limits, must not cost the other results.
            results[one.name]["problem"] = failure(error)

    timers = {
        name: timing.timer(entry.function, functools.partial(inputs.take, rows=entry.rows), device)
        for name, entry in entries.items()
    }
    # A slow peer may get by with the run that checked it. Not on a GPU, where that run also filled torch's allocator.
    first = {
        name: min(entry.first_seconds, math.inf if results[name]["kind"] == "peer" else budget.seconds)
        for name, entry in entries.items()
        if device.type == "cpu"
    }
    for name, timed in timing.interleave(timers, budget.seconds, device, first).items():
        entry, result = entries[name], results[name]
        result.update(timed.record(len(logits) / entry.rows))
        traffic = logits.nbytes * (2 if name == peers.COPY else 1)
        result["gb_per_second"] = float(f"{traffic / result['seconds'] / 1e9:.4g}")
        if entry.rows < len(logits):
            result["scaled_from_rows"] = entry.rows
        elif entry.peak_bytes is not None:
            result["peak_bytes"] = entry.peak_bytes
    if read := results.get(peers.READ, {}).get("seconds"):
        for name in entries:
            results[name]["reads"] = float(f"{results[name]['seconds'] / read:.4g}")
    if device.type == "cuda" and logits.numel() <= _GRAPH_LOGITS:
        functions = {
            one.name: entries[one.name].function for one in contenders if one.capturable and one.name in entries
        }
        replay(functions, inputs, budget, results)
    return {
        "rows": len(logits),
        "vocab": logits.shape[1],
        "dtype": str(logits.dtype).removeprefix("torch."),
        "logits": inputs.bank.name,
        "device": str(device),
        "results": list(results.values()),
    }


def _identity(contender: Contender) -> Record:
    record: Record = {"name": contender.name, "kind": contender.kind}
    if contender.kind != "yardstick":
        record["exact"] = contender.inexact is None
    return record


def failure(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return "would not fit: it ran out of memory"
    return f"failed: {type(error).__name__}: {' '.join(str(error).split())[:160]}"


def _enter(contender: Contender, inputs: Rotation, budget: Budget, peaks: bool) -> _Entry:
    device, function = inputs.device, peers.prepared(contender, inputs.first)
    logits = inputs.first[: _affordable_rows(function, inputs, budget) if contender.slow else None].detach()
    drawn: list[Tensor] = []

    def call() -> float:
        return timing.elapsed(lambda: drawn.append(function(logits)), device)

    seconds, peak_bytes = memory.peak(call, device) if peaks else (call(), None)
    if contender.kind == "peer":
        spent = seconds
        while len(drawn) * len(logits) < _CHECKED_DRAWS and spent < _CHECK_SECONDS:
            spent += call()
        if drawn[0].shape != logits.shape[:1] or drawn[0].is_floating_point():
            raise WrongTokens(f"it returned {drawn[0].dtype} of shape {list(drawn[0].shape)}")
        if fault := inputs.bank.fault_in(torch.stack(drawn).cpu().long()):
            raise WrongTokens(fault)
    elif contender.kind != "yardstick":
        compare_with_reference(function, logits)
    return _Entry(function, len(logits), seconds, peak_bytes)


def _affordable_rows(function: Callable[..., Tensor], inputs: Rotation, budget: Budget) -> int:
    rows, vocabulary = inputs.first.shape
    fewest = max(2, torch.get_num_threads(), _PILOT_LOGITS // vocabulary)
    if rows <= fewest or budget.longest_call == math.inf:
        return rows
    pilot = timing.timer(function, functools.partial(inputs.take, rows=fewest), inputs.device)
    per_row = pilot(1) / fewest
    if per_row * rows > budget.longest_call:
        per_row = min(per_row, pilot(1) / fewest)  # The first call may have been setting up.
    if per_row * rows <= budget.longest_call:
        return rows
    return min(rows, max(fewest, int(min(budget.seconds, budget.longest_call) / 5 / per_row)))


def compare_with_reference(function: Callable[..., Tensor], logits: Tensor) -> None:
    """Draw every row, and raise unless rows spread over the input have the reference backend's tokens."""
    rows, vocabulary = logits.shape
    count = min(rows, max(1, _COMPARED_LOGITS // vocabulary))
    where = torch.zeros(rows, dtype=torch.bool)
    where[rows - 1 - torch.arange(count) * rows // count] = True
    tokens = function(logits, seed=1).cpu()
    expected = function(logits, seed=1, where=where.to(logits.device), backend="reference").cpu()
    wrong = (tokens < 0) | (tokens >= vocabulary) | (where & (tokens != expected))
    for row in wrong.nonzero()[:1, 0].tolist():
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
