"""`python -m benchmarks.targets`: each CPU speed target, with its measured value, met or missed."""

import argparse
import contextlib
import functools
import operator
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import mdm_kernels as mk
from benchmarks import _baselines, _parts, end_to_end, grid, overheads, scoring
from benchmarks._parts import CPU, Record
from benchmarks._ratios import checked, race, ratio, row, usual_shape, zipf
from mdm_kernels._bench import cell, inputs, memory, peers, report, timing
from mdm_kernels.backends import _registry
from mdm_kernels.backends._cpu import Cpu

_RELATIONS = {"at most": operator.le, "at least": operator.ge, "under": operator.lt, "over": operator.gt}
_DRAWS: dict[str, Callable[..., Tensor]] = {
    "inverse CDF": mk.sample,
    "Gumbel": functools.partial(mk.sample, method="gumbel"),
    "scored": lambda logits, **options: mk.sample_scored(logits, **options).token,
    "top-p 0.9": functools.partial(mk.sample, top_p=0.9),
}
_MOST_READS = {"inverse CDF": 1.75, "Gumbel": 2.25, "scored": 2.5, "top-p 0.9": 5}
_MOST_READS_ON_AVX2 = {"inverse CDF": 1.75, "Gumbel": 2.25, "top-p 0.9": 5}
_METHODS = ("inverse CDF", "Gumbel")


def verdict(record: Record) -> str:
    if record["value"] is None:
        return "not measured"
    if record["target"] is None:
        return ""
    relation, limit = record["target"]
    return "met" if _RELATIONS[relation](record["value"], limit) else "MISSED"


def _in_each_dtype(args: argparse.Namespace) -> dict[str, inputs.Rotation]:
    return {name: zipf(*usual_shape(args), args.quick, getattr(torch, name)) for name in ("float32", "bfloat16")}


def draws(args: argparse.Namespace) -> Iterator[Record]:
    rows, vocabulary = usual_shape(args)
    shape = f"{rows:,} x {vocabulary:,}"
    rotations = _in_each_dtype(args)
    others: dict[str, Callable[[Tensor], Tensor]] = {
        "read": peers.yardsticks(CPU)[0].function,
        "usual": peers.gumbel_float32,
        "sort": functools.partial(peers.sorted_top_p, top_p=0.9),
    }
    timers = {name: timing.timer(function, rotations["float32"].take, CPU) for name, function in others.items()}
    for dtype, rotation in rotations.items():
        timers |= {f"{name}, {dtype}": checked(draw, rotation) for name, draw in _DRAWS.items()}
    timed = race(timers, 1.0, args)
    for name, limit in _MOST_READS.items():
        for dtype in rotations:
            case = f"{name}, {dtype}"
            yield ratio(f"{shape}, {case}", timed[case], timed["read"], "x amax on float32", ("at most", limit))
    for name in _METHODS:
        own = timed[f"{name}, float32"]
        yield ratio(f"{name} against softmax and float32 Gumbel", timed["usual"], own, "x faster", ("at least", 25))
    scored, plain = timed["scored, float32"], timed["inverse CDF, float32"]
    yield ratio("sample_scored against sample", scored, plain, "x the time", ("at most", 1.6))
    yield ratio("top-p against sorting", timed["sort"], timed["top-p 0.9, float32"], "x faster", ("at least", 20))


def step(args: argparse.Namespace) -> Iterator[Record]:
    length, vocabulary = usual_shape(args)
    rotation = zipf(8 * length, vocabulary + 1, args.quick)
    x, logits = torch.full((8, length), vocabulary), rotation.first.view(8, length, -1)
    fused = functools.partial(mk.first_hitting_step, logits=logits, mask_id=vocabulary)
    if not torch.equal(fused(x, seed=1), fused(x, seed=1, backend="reference")):
        raise cell.WrongTokens("first_hitting_step differs from the reference")
    timers = {
        "step": timing.timer(fused, lambda calls: [x] * calls, CPU),
        "rows": timing.timer(mk.sample, functools.partial(rotation.take, rows=8), CPU),
    }
    timed = race(timers, 0.5, args)
    case = f"first_hitting_step on {list(logits.shape)} against drawing 8 rows"
    yield ratio(case, timed["step"], timed["rows"], "x the time", ("at most", 3))


def scaling(args: argparse.Namespace) -> Iterator[Record]:
    rows, vocabulary = usual_shape(args)
    base = zipf(rows, vocabulary, args.quick)
    methods = {name: _DRAWS[name] for name in _METHODS}
    if "avx2" in _compiled_backend().native.instruction_sets()[1:]:
        on_avx2 = functools.partial(_on_kernels, Cpu("avx2"))
        methods |= {f"{name}, avx2 kernels": functools.partial(on_avx2, _DRAWS[name]) for name in _METHODS}
    for grown, shape in {"rows": (10 * rows, vocabulary), "vocabulary": (rows, 10 * vocabulary)}.items():
        large = zipf(*shape, args.quick)
        timers = {f"{name}, base": checked(draw, base) for name, draw in methods.items()}
        timed = race(timers | {name: checked(draw, large) for name, draw in methods.items()}, 0.7, args)
        for name in methods:
            case = f"ten times the {grown}, {name}"
            yield ratio(case, timed[name], timed[f"{name}, base"], "x the time", ("at most", 11))
        # Allowed: 64 bytes for each row, and for each thread a row of float64 values and weights.
        allowed = 64 * shape[0] + 16 * shape[1] * torch.get_num_threads() + memory.RESOLUTION
        peaks = [memory.peak(functools.partial(draw, large.first), CPU)[1] for draw in _DRAWS.values()]
        yield row(
            f"extra memory at {shape[0]:,} x {shape[1]:,}, the most of the four draws",
            None if None in peaks else max(peak or 0 for peak in peaks) / 2**20,
            "MiB",
            ("at most", round(allowed / 2**20, 1)),
            f"the logits are {report.size(large.first.nbytes)}",
        )
        del large, timers


def _on_threads(count: int, timer: timing.Timer, calls: int) -> float:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return timer(calls)
    finally:
        torch.set_num_threads(before)


def threads(args: argparse.Namespace) -> Iterator[Record]:
    """Compute-bound: the rows are views of two, which stay in each core's own cache."""
    rows, vocabulary = usual_shape(args)
    logits = inputs.synthetic("zipf", vocabulary, 2).expand(rows // 2, -1, -1)
    for name in _METHODS:
        case, target = f"two threads against one, in cache, {name}", ("at least", 1.7)
        if (os.cpu_count() or 1) < 2:
            yield row(case, None, "x faster", target, "this machine has one core")
            continue
        timer = timing.timer(_DRAWS[name], lambda calls: [logits] * calls, CPU)
        timed = race({str(count): functools.partial(_on_threads, count, timer) for count in (1, 2)}, 0.5, args)
        yield ratio(case, timed["1"], timed["2"], "x faster", target)


class _Enough(Exception):
    pass


def _time_in_generate(model: mk.models.MDM, x: Tensor, calls: int) -> tuple[float, float]:
    """Seconds in all, and in the model, from the start of a run to the end of that many calls."""
    in_model: list[float] = []
    logits_at = model.logits_at

    def timed_logits_at(*arguments: Any) -> Tensor:
        if len(in_model) == calls:
            raise _Enough
        started = time.perf_counter()
        logits = logits_at(*arguments)
        in_model.append(time.perf_counter() - started)
        return logits

    with mock.patch.object(model, "logits_at", timed_logits_at):
        started = time.perf_counter()
        with contextlib.suppress(_Enough):
            mk.generate(model, x, mask_id=model.mask_id)
        return time.perf_counter() - started, sum(in_model)


def generate(args: argparse.Namespace) -> Iterator[Record]:
    name, length, calls = ("tiny", 8, 4) if args.quick else ("MDLM's size", 256, 32)
    model = _baselines.random_model(name, usual_shape(args)[1] + 1)
    x, position = torch.full((1, length), model.mask_id), torch.zeros(1, 1, dtype=torch.int64)
    forms = {"whole": lambda _: model(x), "one row": lambda _: model.logits_at(x, None, position)}
    timed = race({form: timing.timer(call, timing.no_input, CPU) for form, call in forms.items()}, 3.0, args)
    _time_in_generate(model, x, 1)
    total, in_model = _time_in_generate(model, x, calls)
    basis = f"{report.duration(total - in_model)} of {report.duration(total)}: the set-up and the first {calls} calls"
    case = f"{name}, L = {length}"
    yield row(f"generate outside the model, {case}", 100 * (1 - in_model / total), "% of the time", ("under", 1), basis)
    yield ratio(f"logits_at, {case}", timed["whole"], timed["one row"], "x faster", ("at least", 1.2))


def _compiled_backend() -> Cpu:
    backend = _registry.select("cpu", CPU)
    assert isinstance(backend, Cpu)
    return backend


def _on_kernels(kernels: Cpu, draw: Callable[..., Tensor], logits: Tensor, **options: Any) -> Tensor:
    backend = _compiled_backend()
    backend.draw = kernels.draw  # type: ignore[method-assign]
    try:
        return draw(logits, **options)
    finally:
        del backend.draw


def instruction_sets(args: argparse.Namespace) -> Iterator[Record]:
    """`torch.amax` uses the widest instructions throughout."""
    rotations = _in_each_dtype(args)
    cases = {
        f"{kernels} kernels, {name}, {dtype}": (kernels, name, dtype)
        for kernels in _compiled_backend().native.instruction_sets()
        for dtype in rotations
        for name in _DRAWS
    }
    timers = {
        case: checked(functools.partial(_on_kernels, Cpu(kernels), _DRAWS[name]), rotations[dtype])
        for case, (kernels, name, dtype) in cases.items()
    }
    timers["read"] = timing.timer(peers.yardsticks(CPU)[0].function, rotations["float32"].take, CPU)
    timed = race(timers, 0.6, args)
    for case, (kernels, name, dtype) in cases.items():
        target = ("at most", _MOST_READS_ON_AVX2[name]) if kernels == "avx2" and name in _MOST_READS_ON_AVX2 else None
        record = ratio(case, timed[case], timed["read"], "x amax on float32", target)
        yield {**record, "kernels": kernels, "draw": name, "dtype": dtype}


PARTS: dict[str, _parts.Part] = {
    part.__name__: part for part in (draws, scoring.log_prob, step, scaling, threads, generate, instruction_sets)
} | overheads.PARTS


def from_other_results(folder: Path) -> list[Record]:
    """The targets that the grid and the end-to-end runs measure."""
    parts = _parts.load(folder, "grid")
    cells, found = _parts.records(parts), []
    whole = all(name in parts and parts[name]["complete"] for name in grid.PARTS)
    for method in _METHODS:
        leads = [(lead, report.title(one)) for one in cells if (lead := grid.lead(one, method)) is not None]
        least, where = min(leads, default=(None, ""))
        basis = f"faster in {sum(lead > 1 for lead, _ in leads)} of {len(leads)} cells; least at {where}"
        basis = basis + "; the grid is incomplete" * (not whole) if leads else "run python -m benchmarks.grid"
        found.append(row(f"the grid's fastest peer in every cell, {method}", least, "x faster", ("over", 1), basis))
    runs = _parts.records(_parts.load(folder, "end_to_end"), "tiny", "batch")
    for batch in (1, 8):
        run = next((one for one in runs if (one["batch"], one["paper_steps"]) == (batch, end_to_end.PAPER_STEPS)), None)
        value, basis = None, "run python -m benchmarks.end_to_end"
        if run:
            value, basis = end_to_end.speedup(run), f"{run['model']} model, L = {run['length']}, {run['steps']} steps"
        found.append(row(f"the paper's comparison, batch {batch}", value, "x faster", ("at least", 20), basis))
    return found


def _line(record: Record) -> str:
    value = "" if record["value"] is None else f"{report.figure(record['value'])} {record['unit']}"
    target = "{} {:g}".format(*record["target"]) if record["target"] else ""
    details = "; ".join(filter(None, (value, target, record["basis"])))
    return report.printable(f"{verdict(record):12} {record['case']}: {details}")


def main(argv: list[str] | None = None) -> None:
    folder = _parts.run("targets", PARTS, _line, argv)
    try:
        print("\n".join(map(_line, from_other_results(folder))))
    except ValueError as error:
        sys.exit(f"targets: error: {report.printable(str(error))}")


if __name__ == "__main__":
    main()
