"""`mdm-kernels audit [--loop] module:function`. It exits with 0 if that passes, 1 if it fails and 2 on misuse."""

import argparse
import ast
import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import json
import operator
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from mdm_kernels.cli import _values
from mdm_kernels.cli._live_text import harmless, is_terminal
from mdm_kernels.samplers import Sampler
from mdm_kernels.testing import Report, audit, audit_loop
from mdm_kernels.testing._audit import MAX_VOCAB_SIZE
from mdm_kernels.testing._audit_loop import MAX_LENGTH
from mdm_kernels.testing._loop_probes import LOOP_PROBES
from mdm_kernels.testing._probes import PROBES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subject = "maps a tensor [rows, V] to ids [rows]; or FILE.py:FUNCTION"
    parser.add_argument("function", metavar="MODULE:FUNCTION", help=subject)
    add = _values.group(parser, "the function and its input")
    add("--loop", bool, "it is a whole loop, (denoiser, x, mask_id) -> tokens, or a Sampler")
    add("--length N", _values.integer(1, MAX_LENGTH), "with --loop, the masks in a sequence (default: 32)")
    add("--takes", ("probs", "logits"), "what a function of rows takes (default: probs)")
    add("--keyword NAME=VALUE", _keyword, "passed to the function; repeatable", action="append")
    add("--dtype", _values.DTYPES, "of the input", "float32")
    add("--device DEVICE", _values.device, "of the input", "cpu")
    widths = "the width of your model's rows; repeatable (default: 151665 and 262144; with --loop, only one: 128)"
    add("--vocab-size V", _values.integer(2, MAX_VOCAB_SIZE), widths, action="append")
    add = _values.group(parser, "the audit")
    add("--budget X", _values.number(1e-3, 1e6), "scales the number of draws", 1.0)
    add("--false-alarm CHANCE", _values.number(1e-12, 0.5), "that a right sampler fails", 1e-4)
    add("--probe", PROBES | LOOP_PROBES, "run this probe alone; repeatable", action="append")
    add("--seed N", _values.seed, "for PyTorch's default generator", 0)
    add("--format", ("text", "json"), "of the report", "text")


def run(args: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # What the user's code prints must not spoil the report.
        report = _report(args)
    if args.format == "json":
        head = {"version": 1, "function": args.function, "dtype": args.dtype, "passed": report.passed}
        print(json.dumps(head | dataclasses.asdict(report), indent=1))
    else:
        print(harmless(str(report)))
    return 0 if report.passed else 1


def _report(args: argparse.Namespace) -> Report:
    options = {name: getattr(args, name) for name in ("budget", "false_alarm", "device", "seed")}
    options |= {"probes": args.probe, "dtype": _values.DTYPES[args.dtype], "progress": is_terminal(sys.stderr)}
    if args.loop and (args.takes or len(args.vocab_size or ()) > 1):
        raise ValueError("--loop takes no --takes, and at most one --vocab-size")
    found = _load(args.function)
    keywords = dict(args.keyword or ())
    if isinstance(found, type) and issubclass(found, Sampler):
        found = found(**keywords)
    elif keywords:
        found = functools.partial(found, **keywords)
    if args.loop:
        return audit_loop(found, length=args.length or 32, vocab_size=max(args.vocab_size or [128]), **options)
    if args.length or isinstance(found, Sampler):
        raise ValueError("--length and a Sampler are for the audit of a whole loop: add --loop")
    return audit(found, args.takes or "probs", vocab_size=args.vocab_size, **options)


def _load(target: str) -> Any:
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise ValueError(f"name the sampler as MODULE:FUNCTION or FILE.py:FUNCTION, got {target!r}")
    if source.endswith(".py") and not Path(source).is_file():
        raise FileNotFoundError(f"there is no file {source}")
    try:
        module = _import(source)
    except (Exception, SystemExit) as error:
        raise ImportError(f"cannot import {source}: {type(error).__name__}: {error}") from error
    try:
        found = operator.attrgetter(name)(module)
    except AttributeError:
        raise ValueError(f"{source} has no {name}") from None
    if not callable(found) and not isinstance(found, Sampler):
        raise TypeError(f"{target} is a {type(found).__name__}, not a function")
    return found


def _import(source: str) -> ModuleType:
    """As `python -m` and `python FILE.py` would, so that the module finds its neighbours."""
    is_file = source.endswith(".py")
    sys.path.insert(0, str(Path(source).resolve().parent if is_file else Path.cwd()))
    if not is_file:
        return importlib.import_module(source)
    spec = importlib.util.spec_from_file_location("_audited_module", source)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _keyword(word: str) -> tuple[str, object]:
    name, equals, value = word.partition("=")
    if not equals or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, such as temperature=1.0, got {word!r}")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value
