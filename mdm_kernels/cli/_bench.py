"""`mdm-kernels bench`: our kernels against other samplers, on the user's shapes and device."""

import argparse
import contextlib
import itertools
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from mdm_kernels import _files, backends
from mdm_kernels._bench import cell, confidence, inputs, machine, memory, peers, report
from mdm_kernels._core.limits import MAX_VOCABULARY
from mdm_kernels._extras import require
from mdm_kernels.cli import _values

_DTYPES = ("float32", "bfloat16", "float16", "float64")
_DEFAULT_ROWS, _DEFAULT_DTYPES = [1024], ["float32"]
_PLOTS = (".png", ".svg", ".pdf")
_BYTES_PER_ROW = 128  # Its tokens, scores and seeds, and what the checks make of them. It counts when V is small.
_BYTES_PER_ID = 192  # Making and checking the few distinct rows. It counts when V is huge.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count, seconds = _values.integer(1), _values.number(0, exclusive=True)
    add = parser.add_argument_group("logits (every combination is timed)").add_argument
    add("--rows", type=count, nargs="+", default=_DEFAULT_ROWS, metavar="N", help="default: 1024")
    add("--vocab", type=count, nargs="+", metavar="V", help="default: 50257")
    add("--dtype", choices=_DTYPES, nargs="+", default=_DEFAULT_DTYPES, help="default: float32")
    add("--distribution", choices=inputs.DISTRIBUTIONS, nargs="+", help="default: zipf")
    add("--logits", type=Path, metavar="FILE", help="your own rows [..., V], from a .npy or .safetensors file")
    add("--model", metavar="NAME", help="the rows that this MDM or masked LM gives while it writes")
    add("--revision", metavar="NAME", help="a branch, tag or commit of a --model on the hub (default: main)")
    add = parser.add_argument_group("measurement").add_argument
    add("--confidence", action="store_true", help="in place of draws, time a confidence step and a LLaDA step")
    add("--device", type=_values.device, default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    add("--threads", type=_values.integer(1, 1024), metavar="N", help="default: torch's")
    add("--seconds", type=seconds, default=1.0, metavar="S", help="to spend timing each sampler (default: 1)")
    longer = "time a peer that would take longer on a part of the rows (default: 5)"
    add("--longest-call", type=seconds, default=5.0, metavar="S", help=longer)
    add("--peers", choices=("all", "eager", "none"), default="all", help="eager skips torch.compile (default: all)")
    add = parser.add_argument_group("output, beside the table").add_argument
    add("--json", type=Path, metavar="FILE", help="the results, with the hardware and versions")
    add("--plot", type=Path, metavar="FILE", help=f"a plot: {', '.join(_PLOTS)}")


def run(args: argparse.Namespace) -> int:
    """The status is 1 if one of our kernels failed or differed from the reference."""
    _check(args)
    with contextlib.ExitStack() as claims:
        for flag, path in (("--json", args.json), ("--plot", args.plot)):
            if path:
                claims.enter_context(_files.exclusive(path, flag))
                _check_writable(path)
        device = torch.empty(0, device=args.device).device  # With its index.
        if args.threads:
            torch.set_num_threads(args.threads)
        if device.type == "cuda":
            claims.enter_context(torch.cuda.device(device))
        measured = _measure_steps(args, device) if args.confidence else _measure_draws(args, device)
    own = [result for one in measured for result in one["results"] if result["kind"] in ("ours", "variant")]
    return int(any("problem" in result or "problem" in result.get("graph", {}) for result in own))


def _measure_steps(args: argparse.Namespace, device: torch.device) -> list[cell.Record]:
    facts = machine.describe(device)
    steps = []
    for step in confidence.measure(device, cell.Budget(args.seconds), with_peers=args.peers != "none"):
        steps.append(step)
        if args.json:
            report.save(
                args.json, machine=facts, not_exact_because=confidence.inexact_forms(steps), cells=[], steps=steps
            )
        print(f"{report.step_title(step)}\n\n{report.step_table(step)}\n", flush=True)
    print(report.printable(machine.summary(facts)))
    return steps


def _measure_draws(args: argparse.Namespace, device: torch.device) -> list[cell.Record]:
    own = peers.ours(backends.available(device), variants=True, on_gpu=device.type == "cuda")
    contenders = [*peers.yardsticks(device), *own]
    if args.peers != "none":
        contenders += peers.peers(device, "static" if args.peers == "all" else None)
    facts, arena, cells = machine.describe(device), inputs.Arena(device), []
    inexact = {one.name: one.inexact for one in contenders if one.inexact}
    for bank in _banks(args, device):
        for rows in args.rows:
            rotation = inputs.Rotation(bank, rows, arena)
            if sys.stderr.isatty():
                print(f"checking and timing {len(contenders)} contenders on {rows:,} rows...", file=sys.stderr)
            cells.append(cell.measure(contenders, rotation, cell.Budget(args.seconds, args.longest_call)))
            del rotation  # So that the arena can let go of its memory before it grows.
            if args.json:
                report.save(args.json, machine=facts, not_exact_because=inexact, cells=cells)
            print(f"{report.title(cells[-1])}\n\n{report.cell_table(cells[-1])}\n", flush=True)
    print(report.printable(machine.summary(facts)))
    if args.plot:
        report.plot(cells, args.plot)
    return cells


def _check(args: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after minutes of timing."""
    if args.device.type not in ("cpu", "cuda"):
        raise ValueError(f"bench times the cpu and cuda devices, not {args.device}")
    if args.confidence:
        _check_no_draw_flags(args)
    if args.revision is not None and not args.model:
        raise ValueError("--revision needs a --model on the hub")
    if args.logits and args.model:
        raise ValueError("--logits and --model contradict each other: pass one of them")
    if (args.logits or args.model) and (args.vocab or args.distribution):
        raise ValueError("--logits and --model bring their own rows, so they contradict --vocab and --distribution")
    if max(args.vocab or [1]) > MAX_VOCABULARY:
        raise ValueError(f"--vocab must be at most {MAX_VOCABULARY:,}")
    if args.plot:
        if args.plot.suffix.lower() not in _PLOTS:
            raise ValueError(f"--plot must end in one of {', '.join(_PLOTS)}, got {args.plot}")
        require("matplotlib", "bench")
    paths = [os.path.realpath(path) for path in (args.logits, args.json, args.plot) if path]
    if len(set(paths)) < len(paths):
        raise ValueError("--logits, --json and --plot must name different files")


def _check_no_draw_flags(args: argparse.Namespace) -> None:
    defaults = {"rows": _DEFAULT_ROWS, "dtype": _DEFAULT_DTYPES}
    for name in ("rows", "vocab", "dtype", "distribution", "logits", "model", "plot"):
        if getattr(args, name) is not defaults.get(name):
            raise ValueError(f"--confidence has its own logits and no plot, so it contradicts --{name}")


def _check_writable(path: Path) -> None:
    if path.is_file() or not path.exists():  # A pipe or a device is written in place.
        tempfile.TemporaryFile(dir=_files.destination(path).parent).close()


def _check_fit(args: argparse.Namespace, vocabulary: int, device: torch.device) -> None:
    """Refuse the largest combination now. Overcommitted memory would end in a kill, not in an error."""
    rows = max(args.rows)
    itemsize = max(getattr(torch, dtype).itemsize for dtype in args.dtype)
    working = rows * _BYTES_PER_ROW + vocabulary * _BYTES_PER_ID
    needs = {torch.device("cpu"): working, device: working + rows * vocabulary * itemsize}
    for place, needed in needs.items():
        if needed > (free := memory.available(place)):
            raise MemoryError(
                f"--rows {rows} of {vocabulary:,} logits need {needed / 2**30:,.1f} GiB on {place}, and "
                f"{free / 2**30:,.1f} GiB is free"
            )


def _banks(args: argparse.Namespace, device: torch.device) -> Iterator[inputs.Bank]:
    if args.logits:
        sources = iter([(args.logits.name, inputs.from_file(args.logits))])
    elif args.model:
        label = args.model if args.revision is None else f"{args.model}@{args.revision}"
        sources = iter([(label, inputs.from_model(args.model, device, args.revision))])
    else:
        vocabularies = args.vocab or [50_257]
        _check_fit(args, max(vocabularies), device)
        shapes = itertools.product(vocabularies, args.distribution or ["zipf"])
        sources = ((name, inputs.synthetic(name, vocabulary)) for vocabulary, name in shapes)
    for name, logits in sources:
        if args.logits or args.model:
            _check_fit(args, logits.shape[1], device)
        for dtype in args.dtype:
            yield inputs.Bank(name, logits, getattr(torch, dtype))
