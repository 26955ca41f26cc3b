"""`mdm-kernels generate`: write text, and show it filling in."""

import argparse
import json
import re
import sys
import textwrap
from typing import Any

from mdm_kernels.cli import _prompts, _sampling, _session, _values
from mdm_kernels.models._codecs import is_for_proteins
from mdm_kernels.models._kv_cache import APPROXIMATE_KINDS

_FASTA_WIDTH = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _prompts.add_arguments(parser, templates=True)
    add = _values.group(parser, "samples")
    add("--samples N", _values.count, "per prompt or template", 1)
    add("--batch-size N", _values.batch_size, "sequences per model call", 16)
    add("--format", ("text", "jsonl", "fasta"), "jsonl adds tokens, order and scores; fasta is for proteins", "text")
    _session.add_arguments(parser, pace=2.0)


def run(args: argparse.Namespace) -> None:
    infilling = args.infill is not None or args.infill_file is not None
    if infilling and args.length is not None:
        raise ValueError("--length does not apply to a template: size its gaps, as in [MASK*5]")
    inputs = _prompts.read(args.prompt or args.infill, args.infill_file or args.prompt_file, args.encoding)
    texts = list(inputs.values())
    session = _session.Session(args)
    model = session.model
    starts = _prompts.encoded(inputs, model.infill if infilling else lambda text: model.prompt(text, args.length))
    _sampling.warn_if_inexact(args)

    total = len(starts) * args.samples
    for first in range(0, total, args.batch_size):
        indices = range(total)[first : first + args.batch_size]
        seeds = [_sampling.sample_seed(session.seed, index) for index in indices]
        label = f"samples {first + 1} to {indices.stop} of {total}: " if total > 1 else ""
        numbers = [index // args.samples for index in indices]
        given: list[dict[str, Any]] = [{"template" if infilling else "prompt": texts[number]} for number in numbers]
        with session.watching(given if args.format == "text" else [], 0 if first else args.pace, label) as callback:
            result = model.generate(
                [starts[number] for number in numbers], seed=seeds, callback=callback, **session.options
            )
        session.count(result)
        for row, index in enumerate(indices):
            text = model.decode(result.tokens[row], **given[row])
            if args.format == "fasta":  # A protein model's tokenizer ignores typed spaces.
                _print_fasta(index, seeds[row], text.replace(" ", "") if is_for_proteins(model.tokenizer) else text)
            elif args.format == "jsonl":
                real = result.tokens[row] >= 0  # Not the batch's padding, nor the positions that a stop left empty.
                sample = {"index": index, "seed": seeds[row], "input": texts[numbers[row]], "text": text}
                sample |= {name: getattr(result, name)[row, real].tolist() for name in ("tokens", "order", "logprobs")}
                inexact = {"biased": args.gumbel_cap is not None, "approximate": args.cache in APPROXIMATE_KINDS}
                print(json.dumps({**sample, "backend": _sampling.backend_name(args), **inexact}))
            else:
                _session.print_text(f"\n{text}" if index else text)
        sys.stdout.flush()
    session.sum_up()


def _print_fasta(index: int, seed: int, text: str) -> None:
    sequence = text.replace("\n", "")
    if stray := re.search(r"[^A-Za-z*.-]", sequence):
        raise ValueError(
            f"--format fasta is for sequences of residues or bases, and sample {index} holds {stray[0]!r}: "
            "limit the tokens with --allow, or choose another format"
        )
    print(f">sample_{index} seed={seed}", *textwrap.wrap(sequence, _FASTA_WIDTH, break_on_hyphens=False), sep="\n")
