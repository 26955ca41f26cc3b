"""What the parts of `benchmarks.targets` share: their records, their inputs, and the race."""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks import _parts
from benchmarks._parts import CPU, Record
from mdm_kernels._bench import cell, inputs, report, timing

Target = tuple[str, float]


def row(case: str, value: float | None, unit: str, target: Target | None = None, basis: str = "") -> Record:
    """A figure, and the target that it is held to. A value of None was not measured."""
    return {"case": case, "value": value, "unit": unit, "target": target, "basis": basis}


def ratio(case: str, top: timing.Timing, bottom: timing.Timing, unit: str, target: Target | None = None) -> Record:
    basis = " / ".join(report.duration(one.median) + " (one run)" * (one.runs == 1) for one in (top, bottom))
    seconds = [one.record()["seconds"] for one in (top, bottom)]
    return {**row(case, top.median / bottom.median, unit, target, basis), "seconds": seconds}


def usual_shape(args: argparse.Namespace) -> tuple[int, int]:
    return (4, 257) if args.quick else (1024, 50_257)


def zipf(rows: int, vocabulary: int, quick: bool, dtype: torch.dtype = torch.float32) -> inputs.Rotation:
    bank = inputs.Bank("zipf", inputs.synthetic("zipf", vocabulary, 8 if quick else None), dtype)
    return _parts.rotation(bank, rows, inputs.Arena(CPU), quick)


def checked(draw: Callable[..., Tensor], rotation: inputs.Rotation) -> timing.Timer:
    cell.compare_with_reference(draw, rotation.first)
    return timing.timer(draw, rotation.take, CPU)


def race(timers: dict[str, timing.Timer], seconds: float, args: argparse.Namespace) -> dict[str, timing.Timing]:
    return timing.interleave(timers, 0.0005 if args.quick else seconds, CPU)
