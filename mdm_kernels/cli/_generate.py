"""`mdm-kernels generate`: write text, and show it filling in."""

import argparse
import io
import json
import math
import secrets
import sys
import time

import torch

from mdm_kernels._generate import Step
from mdm_kernels.cli import _sampling, _values
from mdm_kernels.cli._live_text import LiveText, harmless, is_terminal, screen_lines
from mdm_kernels.models import TextModel, _memory
from mdm_kernels.models._text_files import read_text

_FRAME_SECONDS = 1 / 30
_MOST_SHOWN = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = _values.integer(1)
    group = parser.add_argument_group("text")
    add = group.add_mutually_exclusive_group().add_argument
    add("--prompt", action="append", metavar="TEXT", help="text to continue; repeatable")
    add("--infill", action="append", metavar="TEMPLATE", help="text with gaps, [MASK] or [MASK*5]; repeatable")
    add("--prompt-file", metavar="FILE", help="one prompt per line; - is standard input")
    add("--infill-file", metavar="FILE", help="one template per line; - is standard input")
    add = group.add_argument
    add("--encoding", help="of a file that is neither UTF-8 nor UTF-16, such as cp1252")
    add("--length", type=count, metavar="N", help="new tokens (default: all that an MDM has room for; else 64)")
    add("--samples", type=count, default=1, metavar="N", help="per prompt or template (default: 1)")
    add("--batch-size", type=count, default=16, metavar="N", help="sequences per model call (default: 16)")
    add("--seed", type=_values.seed, help="default: a random one, which is printed")

    add = parser.add_argument_group("output").add_argument
    add("--format", choices=("text", "jsonl"), default="text", help="jsonl adds tokens, reveal order and scores")
    pace = _values.number(0, 3600)
    add("--pace", type=pace, default=2.0, metavar="SECONDS", help="least time to fill in on a terminal (default: 2)")
    add("--quiet", action="store_true", help="print the samples alone")
    _sampling.add_model_arguments(parser)
    _sampling.add_sampling_arguments(parser)


def run(args: argparse.Namespace) -> None:
    infilling = args.infill is not None or args.infill_file is not None
    if infilling and args.length is not None:
        raise ValueError("--length does not apply to a template: size its gaps, as in [MASK*5]")
    texts = _texts(args)
    model = _sampling.load_model(args)
    starts = []
    for place, text in texts:
        try:
            starts.append(model.infill(text) if infilling else model.prompt(text, args.length))
        except ValueError as error:
            raise ValueError(f"{place}{error}") from None
    total = len(starts) * args.samples
    _check_batch(model, starts, args)
    options = _sampling.generate_options(args, model)
    seed = secrets.randbelow(2**32) if args.seed is None else args.seed
    backend = _sampling.backend_name(args)
    if args.gumbel_cap is not None:
        print(f"BIASED sampling: the Gumbel noise is capped at {args.gumbel_cap:g}", file=sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

    tokens, calls, seconds = 0, 0, 0.0
    for first in range(0, total, args.batch_size):
        indices = range(first, min(first + args.batch_size, total))
        x = [starts[index // args.samples] for index in indices]
        seeds = [_sampling.sample_seed(seed, index) for index in indices]
        with _Display(model, args, indices, total) as display:
            result = model.generate(
                x, seed=torch.tensor(seeds, device=model.device), callback=display.callback, **options
            )
            rows = zip(result.tokens.tolist(), result.order.tolist(), result.logprobs.tolist(), strict=True)
        tokens += sum(int((start == model.mask_id).sum()) for start in x)
        calls, seconds = calls + result.nfe, seconds + display.working_seconds
        for index, start, own_seed, row in zip(indices, x, seeds, rows, strict=True):
            ids, order, logprobs = (values[: len(start)] for values in row)
            text = model.decode(ids)
            if args.format == "jsonl":
                record = {"index": index, "seed": own_seed, "input": texts[index // args.samples][1], "text": text}
                record |= {"tokens": ids, "order": order, "logprobs": logprobs}
                print(json.dumps(record | {"backend": backend, "biased": args.gumbel_cap is not None}))
            else:
                shown = "\n".join(screen_lines(text, sys.stdout)) if sys.stdout.isatty() else text
                print(f"\n{shown}" if index else shown)
        sys.stdout.flush()
    if not args.quiet:
        summary = f"{tokens:,} tokens in {calls:,} model calls and {seconds:.2f} s; backend {backend}, seed {seed}"
        print(f"{harmless(model.name)}: {summary}", file=sys.stderr)


def _check_batch(model: TextModel, starts: list[torch.Tensor], args: argparse.Namespace) -> None:
    """Samples are printed batch by batch, so only the size of a batch is limited."""
    longest = max(range(len(starts)), key=lambda number: len(starts[number]))
    first = longest * args.samples // args.batch_size * args.batch_size
    size = min(args.batch_size, len(starts) * args.samples - first)
    _memory.check_generation(model.denoiser, size, len(starts[longest]), "lower --batch-size")


def _texts(args: argparse.Namespace) -> list[tuple[str, str]]:
    """Each prompt or template, after the words that locate it in an error."""
    path = args.infill_file if args.prompt_file is None else args.prompt_file
    if path is None:
        return [("", text) for text in args.prompt or args.infill or [""]]
    lines = enumerate(read_text(path, args.encoding).split("\n"), 1)
    texts = [(f"{path}, line {number}: ", line) for number, line in lines if line.strip()]
    if not texts:
        raise ValueError(f"there is no text in {path}")
    return texts


class _Display:
    """One batch's progress: its text on a terminal, or a count when only standard error is one."""

    def __init__(self, model: TextModel, args: argparse.Namespace, indices: range, total: int) -> None:
        self._model = model
        self._shows_text = args.format == "text" and is_terminal(sys.stdout)
        stream = sys.stdout if self._shows_text else sys.stderr
        self._live = LiveText(stream) if is_terminal(stream) and not args.quiet else None
        self._pace = args.pace if self._shows_text and indices.start == 0 else 0.0
        self._batch = f"samples {indices.start + 1} to {indices.stop} of {total}: " if total > 1 else ""
        self.callback = self._update if self._live else None
        self.working_seconds = 0.0

    def __enter__(self) -> "_Display":
        self._start, self._drawn, self._idle = time.perf_counter(), -math.inf, 0.0
        return self

    def __exit__(self, *error: object) -> None:
        self.working_seconds = time.perf_counter() - self._start - self._idle
        if self._live:
            self._live.clear()

    def _update(self, step: Step) -> None:
        assert self._live
        done, total = step.total - step.remaining, step.total
        now = time.perf_counter()
        time.sleep(max(self._start + self._pace * done / max(total, 1) - now, 0))
        if time.perf_counter() - self._drawn >= _FRAME_SECONDS:
            self._drawn = time.perf_counter()
            shown = step.tokens[: _MOST_SHOWN if self._shows_text else 0]
            text = "\n\n".join(self._model.decode(row, mask=self._live.mask) for row in shown)
            self._live.show(text, f"{self._batch}{done} of {total} tokens")
        self._idle += time.perf_counter() - now
