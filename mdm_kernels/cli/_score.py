"""`mdm-kernels score`: the likelihood bound of a text, of each FASTA record, or of each answer to a prompt."""

import argparse
import hashlib
import json
import math
import os
import re
import sys
from pathlib import Path

from mdm_kernels import _files
from mdm_kernels.analysis import _passages
from mdm_kernels.analysis._store import Record, Store, are_numbers
from mdm_kernels.cli import _model_flags, _text_files, _values
from mdm_kernels.cli._live_text import progress_bar
from mdm_kernels.cli._score_jobs import Answers, Fasta, Job, Text
from mdm_kernels.models import TextModel
from mdm_kernels.models._training_state import flag

_JOBS: dict[str, type[Job]] = {"text": Text, "fasta": Fasta, "answers": Answers}
#: The flags that a bound depends on, apart from the model's.
_SETTINGS = ("draws", "guidance", "seed", "length", "context", "separator")
#: A header and then a line of letters alone, which a text that opens with a quotation does not have.
_FASTA_OPENING = r"\s*>.*\n\s*[A-Za-z*.-]+ *(\n|$)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = _values.group(parser, "input")
    add("file FILE", str, 'a text, FASTA, or JSON lines of "prompt", "answers" and "label"; - is standard input')
    add("--format", _JOBS, "default: by the file's suffix, or else by its first lines")
    add("--encoding NAME", _values.encoding, _text_files.ENCODING_HELP)

    add = _values.group(parser, "a text, or FASTA")
    add("--length N", _values.count, "tokens in each window (default: the model's, up to 1,024)")
    add("--context N", _values.integer(0), "of those, how many are given (default: 0)")

    add = _values.group(parser, "answers")
    add("--separator TEXT", str, "put between a prompt and each answer (default: nothing)")
    add("--per-token", bool, "rank by nats per token, and not by their sum")

    add = _values.group(parser, "the estimate")
    add("--draws N", _values.integer(16, 2**20), "masked copies, 16 or more", 128)
    add("--guidance SCALE", _values.number(-1), "classifier-free", 0.0)
    add("--seed N", _values.seed, "for the masks", 0)
    add("--batch-size N", _values.count, "copies in a model call", 16)

    add = _values.group(parser, "output")
    add("--out FILE", Path, "save the results as JSON; the same command then resumes")
    add("--overwrite", bool, "start afresh, and replace --out")
    add("--quiet", bool, "print the results alone")
    _model_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    out = args.out or Path(os.devnull)
    if _files.destination(out) == Path(args.file).resolve():
        raise ValueError(f"--out would replace {args.file}: choose another")
    text = _text_files.read([args.file], args.encoding)
    kind = _format(args, text)
    with _files.exclusive(out, "--out"):
        store = Store(
            out,
            "mdm-kernels scores",
            "bounds",
            lambda bound: are_numbers(bound, ("nats", "stderr")),
            overwrite=args.overwrite,
        )
        if store.is_from_version_1 and kind != "answers" and args.format != "fasta":
            print(
                "These results are of the text and a line end after it. --overwrite leaves that out.", file=sys.stderr
            )
            kind, text = "text", f"{text}\n"
        model = _model_flags.load(args)
        _score(args, model, _JOBS[kind](args, model, text), store)


def _format(args: argparse.Namespace, text: str) -> str:
    name = args.file.lower()
    if args.format:
        chosen = args.format
    elif name.endswith((".jsonl", ".ndjson", ".json")) or text.lstrip().startswith("{"):
        chosen = "answers"
    elif name.endswith((".fasta", ".fa", ".faa", ".fna")) or re.match(_FASTA_OPENING, text):
        chosen = "fasta"
    else:
        chosen = "text"
    owner, names = ("text", ("length", "context")) if chosen == "answers" else ("answers", ("separator", "per_token"))
    if stray := list(_values.given(args, names)):
        raise ValueError(f"{flag(stray[0])} needs --format {owner}, and the format is {chosen}")
    return chosen


def _score(args: argparse.Namespace, model: TextModel, job: Job, store: Store) -> None:
    """Add the bounds that `store` lacks. It is refused at once if its own were computed in another way."""
    passages = [passage for item in job.items for passage in item.passages]
    seeds = [seed for item in job.items for seed in item.seeds]
    text_digest = hashlib.sha256(json.dumps([passages, seeds]).encode()).hexdigest()[:16]
    store.require(_model_flags.settings(args, model, _SETTINGS) | {"model": model.name, "text_digest": text_digest})
    options = _values.given(args, ("draws", "batch_size", "guidance")) | _model_flags.shift(args)
    done = len(store.entries)
    if not store.is_from_version_1:
        store.require(_model_flags.identity(model))
    elif 0 < done < len(passages):
        store.require_repeat(store.entries[0]["nats"], next(_passages.bounds(model, passages, seeds, **options)).nats)
    new_bounds = _passages.bounds(model, passages[done:], seeds[done:], **options)
    results: list[Record] = []

    def contents() -> Record:
        totals = job.totals(results) if results else {}
        return {"complete": len(results) == len(job.items), **totals, "bounds": store.entries}

    end = 0
    try:
        with store.recording(contents), progress_bar(len(passages), done, "passage", args.quiet) as bar:
            for item in job.items:
                start, end = end, end + len(item.passages)
                while len(store.entries) < end:
                    bound = next(new_bounds)
                    if not all(map(math.isfinite, bound)):
                        raise ValueError(f"{item.place}: the bound is {bound.nats} in {args.dtype}")
                    store.append(bound._asdict())
                    bar.update()
                results.append(job.result(item, store.entries[start:end]))
                for line in job.lines(results[-1]):
                    bar.write(line)
                sys.stdout.flush()
            store.save()
    finally:  # After an interrupt or a full disk too.
        if results:
            print("\n".join(job.summary(job.totals(results))))
