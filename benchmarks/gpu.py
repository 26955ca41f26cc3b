"""The GPU figures: each fused call beside the fastest read and PyTorch's own way, on bfloat16 logits.

    python -m benchmarks.gpu [--backends cuda triton] [--counts] [--output FILE]

Device times are medians over replays of a CUDA graph. The graph makes one call on each of several inputs, which
together are larger than the L2 cache, so every call reads device memory.
"""

import argparse
import csv
import functools
import json
import math
import re
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import mdm_kernels as mk
from mdm_kernels._bench import peers
from mdm_kernels._core.kernels import Canvas, Guidance, Request, Rows, Rule, Window
from mdm_kernels._core.params import SamplingParams
from mdm_kernels._core.rng import RngKeys
from mdm_kernels.backends import _registry

RESULTS = Path(__file__).parent / "results" / "gpu.json"
STEP, DRAW = (32, 126_464), (8_192, 50_258)
BYTES_IN_ROTATION = 2**28
REPLAYS = 9
GUIDANCE = 1.5

Call = Callable[[Tensor], object]
#: Name -> our call, which also takes a backend, and then its baselines, of which the fastest counts.
Cases = dict[str, tuple[Callable[..., object], ...]]


def inputs(rows: int, vocabulary: int, kind: str) -> list[Tensor]:
    """Zipf rows are peaked, as a language model's are. Top-p keeps about 60 of their tokens, and 4% of a normal row."""
    torch.manual_seed(0)
    ranks = torch.randperm(vocabulary, device="cuda") + 1
    mean, deviation = (-1.5 * ranks.log(), 1) if kind == "zipf" else (0, 3)
    count = -(-BYTES_IN_ROTATION // (2 * rows * vocabulary))
    return [(mean + deviation * torch.randn(1, rows, vocabulary, device="cuda")).bfloat16() for _ in range(count)]


def device_microseconds(call: Call, logits: list[Tensor]) -> float:
    call(logits[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for each in logits:
            call(each)
    times = []
    for _ in range(REPLAYS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # Keeps the device busy while the host queues the timed replay.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / len(logits))
    return round(statistics.median(times), 1)


def host_microseconds(call: Call, logits: Tensor) -> float:
    times = []
    for _ in range(30):
        start = time.perf_counter()
        call(logits)
        times.append(1e6 * (time.perf_counter() - start))
    torch.cuda.synchronize()
    return round(statistics.median(times), 1)


def launches(call: Call, logits: Tensor) -> list[tuple[str, float]]:
    """Everything that one call puts on the device, with its microseconds."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        call(logits)
        torch.cuda.synchronize()
    events = [event for event in trace.events() if event.device_type.name == "CUDA"]
    return [(event.name.removeprefix("void ").partition("(")[0][:60], round(event.device_time, 1)) for event in events]


def gumbel(logits: Tensor) -> Tensor:
    """The usual float32 sampler, which is not exact."""
    probabilities = logits.softmax(-1, dtype=torch.float32)
    return probabilities.div_(torch.empty_like(probabilities).exponential_()).argmax(-1)


def two_level(logits: Tensor) -> Tensor:
    return peers.two_level(logits[0], "logits", torch.float32)


def top_k_by_torch(logits: Tensor) -> Tensor:
    values, ids = logits.topk(50, sorted=False)
    return ids.gather(-1, gumbel(values)[..., None])


def top_p_by_torch(logits: Tensor) -> Tensor:
    values, ids = logits.sort(descending=True)
    probabilities = values.softmax(-1, dtype=torch.float32)
    values.masked_fill_(probabilities.cumsum(-1) - probabilities >= 0.9, -torch.inf)
    return ids.gather(-1, gumbel(values)[..., None])


def step_by_torch(draw: Callable[[Tensor], Tensor], x: Tensor, logits: Tensor) -> Tensor:
    tokens = draw(logits).view_as(x)
    confidence = logits.softmax(-1, dtype=torch.float32).gather(-1, tokens[..., None])[..., 0]
    best = confidence.topk(2).indices
    return x.scatter(1, best, tokens.gather(1, best))


def gradient(score: Call, logits: Tensor) -> object:
    leaf = logits.detach().requires_grad_()
    scores = score(leaf)
    return torch.autograd.grad(scores, leaf, torch.ones_like(scores))


def reads(vocabulary: int) -> dict[str, Call]:
    ones = torch.ones(vocabulary, dtype=torch.bfloat16, device="cuda")
    return {"amax": lambda x: x.amax(-1), "sum": lambda x: x.sum(), "x @ v": lambda x: x @ ones}


def guided_by_torch(logits: Tensor) -> Tensor:
    conditional, unconditional = logits.chunk(2, 1)
    return torch.lerp(unconditional, conditional, 1 + GUIDANCE)


def guided_rows(logits: Tensor) -> Rows:
    """Only a decode loop makes guided or penalised rows, so these cases call the backend as it does."""
    size = logits.shape[1] // 2
    return Rows(logits, size, guidance=Guidance(size, GUIDANCE))


def select(rows: Rows, x: Tensor, backend: str) -> object:
    request = Request(canvas=Canvas(x.clone(), rows.values.shape[-1] - 1))
    kernels = _registry.select(backend, x.device)
    return kernels.select(rows, SamplingParams(), RngKeys(0), request, Rule(), Window(rows.size, 2), None)


def step_cases(rows: int, vocabulary: int) -> Cases:
    x = torch.full((1, rows), vocabulary - 1, device="cuda")
    step = functools.partial(mk.confidence_step, x, mask_id=vocabulary - 1, count=2, seed=0)
    bias = torch.randn(vocabulary, device="cuda")
    text = torch.randint(vocabulary, (1, 1024), device="cuda")
    penalties = mk.Penalty(repetition=1.2).for_kernels(text, text >= 0)
    by_torch = functools.partial(functools.partial, step_by_torch)
    return {
        "plain": (step, by_torch(gumbel, x), by_torch(two_level, x)),
        "greedy": (functools.partial(step, temperature=0), by_torch(lambda logits: logits.argmax(-1), x)),
        "top-p": (functools.partial(step, top_p=0.9), by_torch(top_p_by_torch, x)),
        "top-p, cold": (functools.partial(step, temperature=0.2, top_p=0.95),),
        "top-k": (functools.partial(step, top_k=50), by_torch(top_k_by_torch, x)),
        "bias": (functools.partial(step, bias=bias), lambda logits: step(logits + bias)),
        "penalty": (lambda logits, backend: select(Rows(logits, rows, penalties=penalties), x, backend),),
        "guidance": (
            lambda logits, backend: select(guided_rows(logits), x, backend),
            lambda logits: step(guided_by_torch(logits)),
        ),
    }


def draw_cases(rows: int, vocabulary: int) -> Cases:
    tokens = torch.arange(rows, device="cuda")[None] % vocabulary
    draw = functools.partial(mk.sample, seed=0)

    bias = torch.randn(vocabulary, device="cuda")

    def guided(logits: Tensor, backend: str) -> object:
        return _registry.select(backend, logits.device).draw(
            guided_rows(logits), SamplingParams(), RngKeys(0), Request()
        )

    def log_prob(logits: Tensor, backend: str) -> object:
        return gradient(lambda leaf: mk.log_prob(leaf, tokens, backend=backend), logits)

    def cross_entropy(logits: Tensor) -> object:
        return gradient(lambda leaf: F.cross_entropy(leaf[0], tokens[0], reduction="none"), logits)

    return {
        "plain": (draw, gumbel, two_level),
        "Gumbel": (functools.partial(draw, method="gumbel"), gumbel, two_level),
        "greedy": (functools.partial(draw, temperature=0), lambda logits: logits.argmax(-1)),
        "top-p": (functools.partial(draw, top_p=0.9), top_p_by_torch),
        "top-p, cold": (functools.partial(draw, temperature=0.2, top_p=0.95),),
        "top-k": (functools.partial(draw, top_k=50), top_k_by_torch),
        "bias": (functools.partial(draw, bias=bias), lambda logits: draw(logits + bias)),
        "guidance": (guided, lambda logits: draw(guided_by_torch(logits))),
        "log_prob and its gradient": (log_prob, cross_entropy),
    }


def for_case(name: str, logits: list[Tensor]) -> list[Tensor]:
    """A guided case has an unconditional row for each of its own."""
    return [torch.cat([each, each.roll(1, 1)], 1) for each in logits] if name == "guidance" else logits


def measure(shape: tuple[int, int], cases: Callable[[int, int], Cases], backends: list[str]) -> dict[str, Any]:
    zipf, normal = inputs(*shape, "zipf"), inputs(*shape, "normal")
    read_times = {name: device_microseconds(read, zipf) for name, read in reads(shape[1]).items()}
    print(shape, read_times, flush=True)
    measured: dict[str, Any] = {}
    for name, (ours, *baselines) in cases(*shape).items():
        logits = for_case(name, zipf)
        measured[name] = {"baseline_us": min((device_microseconds(each, logits) for each in baselines), default=None)}
        for backend in backends:
            call = functools.partial(ours, backend=backend)
            measured[name][backend] = {
                "us": device_microseconds(call, logits),
                "normal_rows_us": device_microseconds(call, for_case(name, normal)),
                "host_us": host_microseconds(call, logits[0]),
                "launches": launches(call, logits[0]),
            }
        times = {backend: measured[name][backend]["us"] for backend in backends}
        print(f"  {name}: {times}, baseline {measured[name]['baseline_us']}", flush=True)
    return {"shape": shape, "reads_us": read_times, "cases": measured}


def call_each_once() -> None:
    """For the profiler. A kernel that only sleeps ends each case."""
    logits = inputs(*DRAW, "zipf")
    for name, (ours, *_) in draw_cases(*DRAW).items():
        ours(for_case(name, logits)[0], backend="cuda")
        torch.cuda._sleep(1)
    torch.cuda.synchronize()


def count() -> dict[str, dict[str, dict[str, float]]]:
    """Case -> kernel of the `cuda` backend -> its instructions for each logit, and its reads of the logits' size."""
    units = {"smsp__inst_executed.sum": ("instructions", 32), "dram__bytes_read.sum": ("reads", 0.5)}
    command = ["ncu", "--csv", "--print-units", "base", "--clock-control", "none", "--cache-control", "none"]
    command += ["--metrics", ",".join(units), "--kernel-name", "regex:^(scan|filter|decide|redo|gradient|spin)_kernel"]
    command += [sys.executable, "-m", "benchmarks.gpu", "--once"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    names, counts = iter(draw_cases(*DRAW)), {}
    kernels: dict[str, Counter[str]] = defaultdict(Counter)
    for row in csv.DictReader(line for line in output.splitlines() if line.startswith('"')):
        kernel = re.findall(r"(\w+)_kernel", row["Kernel Name"])[0]
        if kernel != "spin":
            quantity, factor = units[row["Metric Name"]]
            kernels[kernel][quantity] += round(
                float(row["Metric Value"].replace(",", "")) * factor / math.prod(DRAW), 2
            )
        elif kernels:
            counts[next(names)] = {name: dict(amounts) for name, amounts in kernels.items()}
            kernels.clear()
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backends", nargs="+", default=["cuda", "triton"])
    parser.add_argument("--output", type=Path, default=RESULTS)
    parser.add_argument("--counts", action="store_true", help="also count instructions and reads, with Nsight Compute")
    parser.add_argument("--once", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.once:
        return call_each_once()
    results: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    parts = {"step": functools.partial(measure, STEP, step_cases, args.backends)}
    parts["draw"] = functools.partial(measure, DRAW, draw_cases, args.backends)
    if args.counts:
        parts["counts"] = count
    for name, part in parts.items():
        results[name] = part()
        args.output.write_text(json.dumps(results) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
