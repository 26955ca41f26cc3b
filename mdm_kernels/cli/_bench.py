"""`mdm-kernels bench`: our kernels against other samplers and the user's own, on the user's shapes and device."""

import argparse
import contextlib
import functools
import itertools
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import mdm_kernels as mk
from mdm_kernels import _files
from mdm_kernels._bench import cell, confidence, inputs, machine, peers, report, writing
from mdm_kernels._core.limits import MAX_VOCABULARY
from mdm_kernels._extras import require
from mdm_kernels.cli import _values
from mdm_kernels.cli._audit import _load
from mdm_kernels.testing import _bench as yours

_PLOTS = (".png", ".svg", ".pdf")
_DRAW_FLAGS = ("function", "takes", "rows", "vocab", "dtype", "distribution", "logits", "model", "plot")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    seconds = _values.number(0, exclusive=True)
    own = "your sampler, to race and audit: it maps a tensor [rows, V] to ids [rows]; or FILE.py:FUNCTION"
    parser.add_argument("function", nargs="?", metavar="MODULE:FUNCTION", help=own)
    add = _values.group(parser, "input (every combination is timed)")
    add("--takes", ("probs", "logits"), "what samplers are given (default: probs with a function, else logits)")
    add("--rows N", _values.count, "default: 1024", nargs="+")
    add("--vocab V", _values.integer(1, MAX_VOCABULARY), "default: 50257", nargs="+")
    add("--dtype", _values.DTYPES, "default: float32", nargs="+")
    add("--distribution", inputs.DISTRIBUTIONS, "default: zipf", nargs="+")
    add("--logits FILE", Path, "your own rows [..., V], from a .npy or .safetensors file")
    add("--model NAME", str, "the rows that this model gives while it writes, and sampling's share of that run")
    add("--revision NAME", str, "a branch, tag or commit of a --model on the hub (default: main)")
    add = _values.group(parser, "measurement")
    add("--confidence", bool, "in place of draws, time a confidence step and a LLaDA step")
    add("--device DEVICE", _values.device, "cpu, cuda or cuda:N", "cpu")
    add("--threads N", _values.integer(1, 1024), "default: torch's")
    add("--seconds S", seconds, "to spend timing each sampler", 1.0)
    add("--longest-call S", seconds, "time a baseline that would take longer on a part of the rows", 5.0)
    add("--peers", ("all", "eager", "none"), "the baselines; eager skips torch.compile", "all")
    add("--budget X", _values.number(1e-3, 1e6), "scales the number of draws in the audit of your function", 1.0)
    add = _values.group(parser, "output, beside the table")
    add("--json FILE", Path, "the results, with the hardware and versions")
    add("--plot FILE", Path, f"a plot: {', '.join(_PLOTS)}")


def run(args: argparse.Namespace) -> int:
    """The status is 1 if one of our kernels failed or differed from the reference, or the user's function is wrong."""
    _check(args)
    with contextlib.ExitStack() as claims:
        for flag, path in (("--json", args.json), ("--plot", args.plot)):
            if path:
                claims.enter_context(_files.exclusive(path, flag))
                if not _files.is_stream(path):
                    tempfile.TemporaryFile(dir=_files.destination(path).parent).close()
        device = torch.empty(0, device=args.device).device  # With its index.
        if args.threads:
            torch.set_num_threads(args.threads)
        if device.type == "cuda":
            claims.enter_context(torch.cuda.device(device))
        facts = machine.describe(device)
        stored: dict[str, Any] = {"machine": facts, "not_exact_because": {}, "cells": []}
        for text in (_measure_steps if args.confidence else _measure_draws)(args, device, stored):
            if args.json:
                _files.write_json(args.json, {"format": report.FORMAT, "version": report.VERSION, **stored})
            print(f"{text}\n", flush=True)
        print(report.printable(machine.summary(facts)))
        if args.plot:
            report.plot(stored["cells"], args.plot)
    return int(any(cell.went_wrong(one["results"]) for one in stored.get("steps", stored["cells"])))


def _measure_steps(args: argparse.Namespace, device: torch.device, stored: dict[str, Any]) -> Iterator[str]:
    """Adds each result to `stored`, and then yields its text. So does the next."""
    names = mk.backends.available(device)
    backends = [name for name in names if name in (device.type, "triton")] or names[:1]
    for step in (confidence.CONFIDENCE, confidence.LLADA):
        forms = [
            one for one in confidence.contenders(step, device, backends) if args.peers != "none" or one.kind == "ours"
        ]
        results = cell.race(forms, step.rotation(device), cell.Budget(args.seconds), peaks=False)
        measured = {
            "case": step.name,
            "shape": step.shape,
            "dtype": "bfloat16",
            "device": str(device),
            "results": results,
        }
        stored.setdefault("steps", []).append(measured)
        stored["not_exact_because"] |= {one.name: one.inexact for one in forms if one.inexact}
        yield report.shown(measured)


def _measure_draws(args: argparse.Namespace, device: torch.device, stored: dict[str, Any]) -> Iterator[str]:
    takes: peers.Takes = args.takes or ("probs" if args.function else "logits")
    function = args.function and _load(args.function)
    run = writing.Writing(mk.models.load(args.model, revision=args.revision, device=device)) if args.model else None
    ours = peers.ours(mk.backends.available(device), takes, variants=True, on_gpu=device.type == "cuda")
    baselines = [] if args.peers == "none" else peers.peers(device, takes, compiled=args.peers == "all")
    audited = functools.cache(functools.partial(mk.testing.audit, function, takes, budget=args.budget, device=device))
    for bank in _banks(args, device, takes, run):
        for rows in args.rows or [1024]:
            rotation, dtype = inputs.Rotation(bank, rows, device), bank.rows.dtype
            if sys.stderr.isatty():
                print(f"checking and timing on {rows:,} rows...", file=sys.stderr)
            contenders = [*peers.yardsticks(device), *ours, *baselines]
            with contextlib.redirect_stdout(sys.stderr):  # What the user's code prints must not spoil the table.
                if function:
                    own = yours.contender(function, rotation.first, takes)
                    contenders.append(yours.judged(own, audited(dtype=dtype)))
                measured = cell.measure(contenders, rotation, cell.Budget(args.seconds, args.longest_call))
            del rotation  # Free it before the next is made.
            stored["cells"].append(measured)
            stored["not_exact_because"] |= {one.name: one.inexact for one in contenders if one.inexact}
            yield yours.shown(measured, audited(dtype=dtype)) if function else report.shown(measured)
    if run:
        stored["run_seconds"] = run.shares(function, takes)
        yield writing.describe(stored["run_seconds"])


def _check(args: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after minutes of timing."""
    if args.device.type not in ("cpu", "cuda"):
        raise ValueError(f"bench times the cpu and cuda devices, not {args.device}")
    if args.confidence and (given := _values.given(args, _DRAW_FLAGS)):
        name = next(iter(given))
        flag = "a function" if name == "function" else f"--{name}"
        raise ValueError(f"--confidence has its own logits and no plot, so it contradicts {flag}")
    if args.revision is not None and not args.model:
        raise ValueError("--revision needs a --model on the hub")
    if args.logits and args.model:
        raise ValueError("--logits and --model contradict each other: pass one of them")
    if (args.logits or args.model) and (args.vocab or args.distribution):
        raise ValueError("--logits and --model bring their own rows, so they contradict --vocab and --distribution")
    if args.plot:
        if args.plot.suffix.lower() not in _PLOTS:
            raise ValueError(f"--plot must end in one of {', '.join(_PLOTS)}, got {args.plot}")
        require("matplotlib", "bench")
    paths = [os.path.realpath(path) for path in (args.logits, args.json, args.plot) if path]
    if len(set(paths)) < len(paths):
        raise ValueError("--logits, --json and --plot must name different files")


def _banks(
    args: argparse.Namespace, device: torch.device, takes: peers.Takes, run: writing.Writing | None
) -> Iterator[inputs.Bank]:
    dtypes = [_values.DTYPES[name] for name in args.dtype or ["float32"]]
    if run or args.logits:
        logits = run.rows() if run else inputs.from_file(args.logits)
        name = "@".join(filter(None, (args.model, args.revision))) if run else args.logits.name
        sources, vocabularies = iter([(name, logits)]), [logits.shape[1]]
    else:
        vocabularies = args.vocab or [50_257]
        shapes = itertools.product(vocabularies, args.distribution or ["zipf"])
        sources = ((name, inputs.synthetic(name, vocabulary)) for vocabulary, name in shapes)
    inputs.check_fit(max(args.rows or [1024]), max(vocabularies), max(dtype.itemsize for dtype in dtypes), device)
    for name, logits in sources:
        for dtype in dtypes:
            yield inputs.Bank(name, logits, dtype, takes)
