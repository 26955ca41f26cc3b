"""`mdm-kernels generate`: write text, and show it filling in."""

import argparse
import io
import json
import secrets
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

from mdm_kernels._generate import Generation
from mdm_kernels.cli import _model_flags, _prompts, _proteins, _sampling, _token_flags, _values
from mdm_kernels.cli._display import Display, Summary
from mdm_kernels.cli._live_text import screen_lines
from mdm_kernels.models import TextModel, _memory


class _Sample(NamedTuple):
    tokens: list[int]
    order: list[int]
    logprobs: list[float]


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
    formats = "jsonl adds tokens, reveal order and scores; fasta is for proteins and DNA"
    add("--format", choices=("text", "jsonl", "fasta"), default="text", help=formats)
    pace = _values.number(0, 3600)
    add("--pace", type=pace, default=2.0, metavar="SECONDS", help="least time to fill in on a terminal (default: 2)")
    add("--quiet", action="store_true", help="print the samples alone")
    _model_flags.add_arguments(parser)
    _sampling.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    infilling = args.infill is not None or args.infill_file is not None
    if infilling and args.length is not None:
        raise ValueError("--length does not apply to a template: size its gaps, as in [MASK*5]")
    path = args.infill_file if infilling else args.prompt_file
    texts = _prompts.read(args.prompt or args.infill, path, args.encoding)
    model = _model_flags.load(args)
    starts = _prompts.encoded(texts, model.infill if infilling else lambda text: model.prompt(text, args.length))
    total = len(starts) * args.samples
    _check_batch(model, starts, args)
    options = _sampling.generate_options(args, model)
    seed = secrets.randbelow(2**32) if args.seed is None else args.seed
    _sampling.warn_if_inexact(args)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

    summary = Summary()
    residues = _proteins.ResidueWatch(model, allowed_by_name=bool(args.allow))
    for first in range(0, total, args.batch_size):
        indices = range(first, min(first + args.batch_size, total))
        x = [starts[index // args.samples] for index in indices]
        seeds = [_sampling.sample_seed(seed, index) for index in indices]
        label = f"samples {first + 1} to {indices.stop} of {total}: " if total > 1 else ""
        pace = 0.0 if first else args.pace
        with Display(model, args, pace=pace, as_text=args.format == "text", label=label) as display:
            result = model.generate(
                x, seed=torch.tensor(seeds, device=model.device), callback=display.callback, **options
            )
        summary.add(result, display.working_seconds)
        for index, own_seed, sample in zip(indices, seeds, _samples(result), strict=True):
            residues.see(token for token, step in zip(sample.tokens, sample.order, strict=True) if step >= 0)
            print(_formatted(model, args, index, own_seed, texts[index // args.samples][1], sample))
        sys.stdout.flush()
    if not args.quiet:
        if warning := residues.warning(total):
            print(f"mdm-kernels: warning: {warning}", file=sys.stderr)
        print(summary.line(model, args, seed), file=sys.stderr)


def _samples(result: Generation) -> Iterator[_Sample]:
    """Without the batch's padding, or the positions that a stop left empty."""
    for tokens, order, logprobs in zip(result.tokens.cpu(), result.order.cpu(), result.logprobs.cpu(), strict=True):
        real = tokens >= 0
        yield _Sample(tokens[real].tolist(), order[real].tolist(), logprobs[real].tolist())


def _formatted(model: TextModel, args: argparse.Namespace, index: int, seed: int, given: str, sample: _Sample) -> str:
    text = _token_flags.text_of(args, model, sample.tokens, sample.order)
    if args.format == "fasta":
        return _proteins.fasta_record(index, seed, text)
    if args.format == "jsonl":
        record = {"index": index, "seed": seed, "input": given, "text": text, **sample._asdict()}
        record |= {"backend": _sampling.backend_name(args), "biased": args.gumbel_cap is not None}
        return json.dumps(record | {"approximate": _sampling.is_approximate(args)})
    shown = "\n".join(screen_lines(text, sys.stdout)) if sys.stdout.isatty() else text
    return f"\n{shown}" if index else shown


def _check_batch(model: TextModel, starts: list[torch.Tensor], args: argparse.Namespace) -> None:
    """Samples are printed batch by batch, so only the size of a batch is limited."""
    longest = max(range(len(starts)), key=lambda number: len(starts[number]))
    first = longest * args.samples // args.batch_size * args.batch_size
    size = min(args.batch_size, len(starts) * args.samples - first)
    _memory.check_generation(model.denoiser, size, len(starts[longest]), "lower --batch-size")
