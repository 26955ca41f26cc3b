"""Times contenders in turns, so that a drift in clock speed or load falls on all of them alike."""

import functools
import gc
import math
import random
import time
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

#: One timed run repeats a fast call for about this long. On a GPU, that hides the first launch's latency.
_RUN_SECONDS = {"cpu": 1e-3, "cuda": 5e-3}
_MOST_CALLS, _FEWEST_RUNS, _MOST_RUNS = 256, 3, 101
#: A call this long gains little from a warm-up, so its first run may stand as its only one.
_SLOW_SECONDS = 0.05

Result = TypeVar("Result")
Feed = Callable[[int], Sequence[Any]]
"""Gives the inputs of that many calls."""
Timer = Callable[[int], float]
"""Makes about that many calls, and returns the seconds for each."""


class Timing(NamedTuple):
    """Seconds for a call: the median over the runs, and their quartiles."""

    median: float
    low: float
    high: float
    runs: int

    def record(self, scale: float = 1.0) -> dict[str, Any]:
        median, low, high = (rounded(seconds * scale) for seconds in self[:3])
        return {"seconds": median, "quartiles": [low, high], "runs": self.runs}


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def elapsed(work: Callable[[], object], device: torch.device) -> float:
    if device.type != "cuda":
        started = time.perf_counter()
        work()
        return time.perf_counter() - started
    stream = torch.cuda.current_stream(device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record(stream)
    work()
    end.record(stream)
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def no_input(calls: int) -> list[None]:
    return [None] * calls


def _call_on_each(function: Callable[[Any], object], inputs: Sequence[Any]) -> None:
    for one in inputs:
        function(one)


def timer(function: Callable[[Any], object], feed: Feed, device: torch.device) -> Timer:
    return lambda calls: elapsed(functools.partial(_call_on_each, function, feed(calls)), device) / calls


def captured(work: Callable[[], Result], device: torch.device) -> tuple[torch.cuda.CUDAGraph, Result]:
    """A CUDA graph of `work`, and the result that each replay overwrites."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    side.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(side):  # Whatever is set up lazily, for each stream, must exist before the capture.
        work()
    with torch.cuda.graph(graph, stream=side):  # It first waits for the device.
        return graph, work()


def graph_timer(function: Callable[[Tensor], object], inputs: Sequence[Tensor], evict: Callable[[], object]) -> Timer:
    """Replays one CUDA graph of a call on each input, which leaves out the host's time. `evict` empties the L2."""
    device = inputs[0].device
    graph, _ = captured(functools.partial(_call_on_each, function, inputs), device)

    def run(_calls: int) -> float:
        evict()
        return elapsed(graph.replay, device) / len(inputs)

    return run


def interleave(
    timers: Mapping[str, Timer], seconds: float, device: torch.device, repeated: Container[str] = ()
) -> dict[str, Timing]:
    """Give each timer about `seconds`: at least three runs, or one if that uses it up and it is not in `repeated`."""
    samples: dict[str, list[float]] = {}
    turns, shuffler = [], random.Random(0)
    for name, run in timers.items():
        once = run(1)
        if once > max(seconds, _SLOW_SECONDS) and name not in repeated:
            samples[name] = [once]
            continue
        if once < _SLOW_SECONDS / 10:
            once = min(once, run(1))  # The first call may have mapped memory.
        once = max(once, 1e-7)
        calls = min(math.ceil(_RUN_SECONDS[device.type] / once), _MOST_CALLS)
        runs = min(max(int(seconds / (calls * once)), _FEWEST_RUNS), _MOST_RUNS)
        samples[name] = []
        # Each contender's runs are spread over the whole race, in an order with no fixed neighbours.
        turns += [((turn + shuffler.random()) / runs, name, calls) for turn in range(runs)]
    collecting = gc.isenabled()
    gc.disable()
    try:
        for _, name, calls in sorted(turns):
            samples[name].append(timers[name](calls))
    finally:
        if collecting:
            gc.enable()
    return {name: _summary(runs) for name, runs in samples.items()}


def _summary(runs: list[float]) -> Timing:
    low, median, high = np.percentile(runs, [25, 50, 75]).tolist()
    return Timing(median, low, high, len(runs))
