"""`python -m benchmarks.targets`: each CPU speed target, with its measured value, met or missed."""

import argparse
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

import mdm_kernels as mk
from benchmarks import _parts, grid, overheads, scoring
from benchmarks._parts import CPU, Record
from benchmarks._ratios import call_timer, check_run, checked, race, ratio, row, usual_shape, verdict, zipf
from mdm_kernels._bench import cell, inputs, memory, report, timing
from mdm_kernels.backends import _registry
from mdm_kernels.backends._cpu import Cpu

Draw = Callable[..., Tensor]

_MOST_READS = {"inverse CDF": 1.35, "Gumbel": 1.75}
_MOST_PLAIN_DRAWS = {"`sample_categorical`": 1.15, "`bias` of [V]": 1.5, "top-p 0.9": 1.75}
#: name -> the keywords of `generate`, and the most plain runs that it may take.
_RUN_OPTIONS: dict[str, tuple[dict[str, Any], float]] = {
    "guidance": ({"guidance": 1.5}, 3),
    "`Penalty`": ({"process": mk.Penalty(repetition=1.2, presence=0.5)}, 1.5),
    "temperature 0.2 and top-p 0.95": ({"temperature": 0.2, "top_p": 0.95}, 2),
}
_PROMPT = 8
_MOST_GROWTH = 11


def _scored(logits: Tensor, **options: Any) -> Tensor:
    return mk.sample_scored(logits, **options).token


def _draws(vocabulary: int) -> dict[str, Draw]:
    generator = torch.Generator().manual_seed(0)
    half = torch.rand(vocabulary, generator=generator) < 0.5
    padded = torch.nn.functional.pad(half, (0, -vocabulary % 32))
    options: dict[str, dict[str, Any]] = {
        "plain": {},
        "Gumbel": {"method": "gumbel"},
        "top-p 0.9": {"top_p": 0.9},
        "top-k 50": {"top_k": 50},
        "min-p 0.05": {"min_p": 0.05},
        "`bias` of [V]": {"bias": torch.randn(vocabulary, generator=generator)},
        "`allowed`": {"allowed": torch.from_numpy(np.packbits(padded.numpy(), bitorder="little").view(np.int32))},
    }
    return {name: functools.partial(mk.sample, **own) for name, own in options.items()} | {"`sample_scored`": _scored}


def _with_kernels(kernels: Cpu, timer: timing.Timer, calls: int) -> float:
    with mock.patch.object(_registry.select("cpu", CPU), "run", kernels.run):
        return timer(calls)


def draws(args: argparse.Namespace) -> Iterator[Record]:
    """Each option, dtype and narrower instruction set, over the plain draw from float32."""
    rows, vocabulary = usual_shape(args)
    logits, options = zipf(rows, vocabulary, args.quick), _draws(vocabulary)
    timers = {name: checked(draw, logits) for name, draw in options.items() if name != "Gumbel"}
    timers["bfloat16 logits"] = checked(mk.sample, zipf(rows, vocabulary, args.quick, torch.bfloat16))
    probs = zipf(rows, vocabulary, args.quick, takes="probs")
    if not grid.is_categorical_right(probs.first):
        raise cell.WrongTokens("sample_categorical differs from the reference")
    timers["`sample_categorical`"] = timing.timer(mk.compat.sample_categorical, probs.take, CPU)
    for name in Cpu().native.instruction_sets()[1:]:
        timers[f"`MDM_KERNELS_CPU={name}`"] = functools.partial(_with_kernels, Cpu(name), timers["plain"])
    timed = race(timers, 0.8, args)
    plain = timed.pop("plain")
    for name, own in timed.items():
        yield ratio(name, own, plain, "plain draws", _MOST_PLAIN_DRAWS.get(name))


def _prompted(batch: int, length: int, mask_id: int) -> Tensor:
    x = torch.full((batch, length), mask_id)
    x[:, :_PROMPT] = torch.arange(_PROMPT)
    return x


def fused_runs(args: argparse.Namespace) -> Iterator[Record]:
    """LLaDA's vocabulary and blocks, with a denoiser that costs nothing."""
    length, vocabulary = (_PROMPT + 4, 257) if args.quick else (_PROMPT + 128, 126_464)
    logits = inputs.varied(2 * length, vocabulary).view(2, length, vocabulary)
    x = _prompted(1, length, vocabulary)
    plain = functools.partial(
        mk.generate, lambda x, t: logits[: len(x)], x, mask_id=vocabulary, sampler=mk.Confidence(), block_length=32
    )
    runs = {name: functools.partial(plain, **options) for name, (options, _) in _RUN_OPTIONS.items()}
    for name, run in runs.items():
        check_run(name, run, calls=2)
    timed = race({name: call_timer(run) for name, run in {"plain": plain, **runs}.items()}, 1.0, args)
    for name, (_, most) in _RUN_OPTIONS.items():
        yield ratio(
            f"a confidence run at V = {vocabulary:,}, with {name}", timed[name], timed["plain"], "plain runs", most
        )


def _one_step(logits: Tensor, **options: Any) -> Tensor:
    """A run of one model call, which is how `generate`'s own options reach the kernels. It draws half the rows."""
    pair = logits.view(2, -1, logits.shape[1])
    x, mask_id = _prompted(1, pair.shape[1], pair.shape[2]), pair.shape[2]
    return mk.generate(lambda x, t: pair[: len(x)], x, mask_id=mask_id, sampler=mk.FirstHitting(1), **options).tokens


def scaling(args: argparse.Namespace) -> Iterator[Record]:
    """Ten times the vocabulary, with each option, and the memory that any of them takes there."""
    rows, vocabulary = (2 * _PROMPT + 4, 257) if args.quick else (256, 50_257)
    steps = {name: functools.partial(_one_step, **_RUN_OPTIONS[name][0]) for name in ("guidance", "`Penalty`")}
    timers = {}
    for size in (vocabulary, 10 * vocabulary):
        logits = zipf(rows, size, args.quick)
        calls = _draws(size) | steps
        timers |= {f"{name}, {size}": timing.timer(call, logits.take, CPU) for name, call in calls.items()}
    peaks = [memory.peak(functools.partial(call, logits.first), CPU)[1] for call in calls.values()]
    timed = race(timers, 2.0, args)  # A call at the larger size takes 50 ms, and a median of a few is easily moved.
    for name in calls:
        large, small = timed[f"{name}, {10 * vocabulary}"], timed[f"{name}, {vocabulary}"]
        yield ratio(f"ten times the vocabulary: {name}", large, small, "times as long", _MOST_GROWTH)
    share = None if None in peaks else 100 * max(peak or 0 for peak in peaks) / logits.first.nbytes
    yield row(f"the most extra memory at {rows} x {10 * vocabulary:,}", share, "% of the logits")


PARTS: dict[str, _parts.Part] = {part.__name__: part for part in (draws, fused_runs, scaling, scoring.log_prob)}
PARTS |= overheads.PARTS


def from_the_headline(parts: _parts.Parts) -> list[Record]:
    """The plain draws over the fastest read, which `benchmarks.grid` times with the baselines."""
    found = []
    for measured in _parts.records(parts, "headline")[:1]:
        for method, most in _MOST_READS.items():
            own = grid.fastest(measured, "ours", method)
            found.append(row(f"`mk.sample`, {method}", own and own["reads"], "reads", most))
    return found


def _line(record: Record) -> str:
    value = "" if record["value"] is None else f"{report.figure(record['value'])} {record['unit']}"
    target = f"at most {record['most']:g}" if record["most"] else ""
    details = "; ".join(filter(None, (value, target, record["basis"])))
    return report.printable(f"{verdict(record):12} {record['case']}: {details}")


def main(argv: list[str] | None = None) -> None:
    folder: Path = _parts.run("targets", PARTS, _line, argv)
    try:
        print("\n".join(map(_line, from_the_headline(_parts.load(folder, "grid")))))
    except ValueError as error:
        sys.exit(f"targets: error: {report.printable(str(error))}")


if __name__ == "__main__":
    main()
