"""`mdm-kernels score`: the likelihood bound of a text, or of each candidate answer to a prompt."""

import argparse
import contextlib
import hashlib
import io
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mdm_kernels import _files
from mdm_kernels._extras import require
from mdm_kernels.analysis import _passages
from mdm_kernels.analysis._passages import Bound
from mdm_kernels.cli import _model_flags, _questions, _values
from mdm_kernels.cli._live_text import harmless
from mdm_kernels.cli._questions import Question
from mdm_kernels.cli._score_file import ScoreFile
from mdm_kernels.cli._score_jobs import Job, QuestionsJob, TextJob
from mdm_kernels.models import TextModel
from mdm_kernels.models._text_files import read_joined

_LOG_SECONDS = 30  # Between two reports of progress, where there is no terminal.
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
#: The flags that belong to one format alone.
_FORMAT_FLAGS = {"text": ("length", "context"), "answers": ("separator", "per_token")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = _values.integer(1)
    add = parser.add_argument
    add("file", metavar="FILE", help='a text, or JSON lines of "prompt", "answers" and "label"; - is standard input')
    add("--format", choices=_FORMAT_FLAGS, help="default: answers for .jsonl or a file that opens with {, else text")
    add("--encoding", help="of a file that is neither UTF-8 nor UTF-16, such as cp1252")

    add = parser.add_argument_group("a text").add_argument
    add("--length", type=count, metavar="N", help="tokens in each window (default: the model's, up to 1,024)")
    add("--context", type=_values.integer(0), metavar="N", help="of those, how many are given (default: 0)")

    add = parser.add_argument_group("answers").add_argument
    add("--separator", metavar="TEXT", help="put between a prompt and each answer (default: nothing)")
    add("--per-token", action="store_true", default=None, help="rank by nats per token, and not by their sum")

    add = parser.add_argument_group("the estimate").add_argument
    add(
        "--draws",
        type=_values.integer(16, 2**20),
        default=128,
        metavar="N",
        help="masked copies, 16 or more (default: 128)",
    )
    add("--guidance", type=_values.number(-1), default=0.0, metavar="SCALE", help="classifier-free (default: 0)")
    add("--seed", type=_values.seed, default=0, help="default: 0")
    add("--batch-size", type=count, default=16, metavar="N", help="copies in a model call (default: 16)")

    add = parser.add_argument_group("output").add_argument
    add("--out", type=Path, metavar="FILE", help="save the results as JSON; the same command then resumes")
    add("--overwrite", action="store_true", help="start afresh, and replace --out")
    add("--quiet", action="store_true", help="print the results alone")
    _model_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    require("tqdm", "models")
    if args.out is not None and args.file != "-" and _files.destination(args.out) == Path(args.file).resolve():
        raise ValueError(f"--out would replace {args.file}: choose another")
    text = read_joined([args.file], args.encoding)
    name = "standard input" if args.file == "-" else args.file
    questions = list(_questions.read(text, name)) if _format(args, text) == "answers" else None
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

    with contextlib.nullcontext() if args.out is None else _files.exclusive(args.out, "--out"):
        model = _model_flags.load(args)
        job = _text_job(args, model, text, name) if questions is None else _questions_job(args, model, questions, name)
        file = None
        if args.out is not None:
            file = ScoreFile(args.out, _settings(args, model, job), len(job.passages), overwrite=args.overwrite)
            file.begin()
        bounds = [] if file is None else file.bounds
        try:
            _score(args, model, job, bounds, bounds.append if file is None else file.add)
        finally:  # After an interrupt too.
            if bounds:
                _report(job, bounds, file)


def _report(job: Job, bounds: list[Bound], file: ScoreFile | None) -> None:
    try:
        print("\n".join(job.summary(bounds)), flush=True)
    finally:  # Neither a closed pipe nor a full disk costs the other its results.
        if file is not None:
            file.save(job.results(bounds))


def _format(args: argparse.Namespace, text: str) -> str:
    looks_like_json = args.file.lower().endswith(_JSON_SUFFIXES) or text.lstrip().startswith("{")
    chosen: str = args.format or ("answers" if looks_like_json else "text")
    for owner, flags in _FORMAT_FLAGS.items():
        if owner != chosen and (stray := [flag for flag in flags if getattr(args, flag) is not None]):
            raise ValueError(f"--{stray[0].replace('_', '-')} needs --format {owner}, and the format is {chosen}")
    return chosen


def _text_job(args: argparse.Namespace, model: TextModel, text: str, name: str) -> Job:
    length = args.length or _passages.default_window(model)
    context = args.context or 0
    if length > model.max_length:
        raise ValueError(f"--length {length} is more than the {model.max_length} tokens that {model.name} takes")
    if context >= length:
        raise ValueError(f"--context {context} leaves nothing to score in a window of {length} tokens")
    return TextJob(model, text, name, length=length, context=context, seed=args.seed)


def _questions_job(args: argparse.Namespace, model: TextModel, questions: list[Question], name: str) -> Job:
    separator = args.separator or ""
    job = QuestionsJob(model, questions, name, separator=separator, per_token=bool(args.per_token), seed=args.seed)
    if args.separator is None and (joined := next(filter(_runs_together, questions), None)):
        warning = f"{name}, line {joined.line}: no space parts the prompt from an answer; --separator ' ' adds one"
        print(f"mdm-kernels: warning: {harmless(warning)}", file=sys.stderr)
    return job


def _runs_together(question: Question) -> bool:
    """A prompt with no space at all is a protein, say, or Chinese."""
    is_open = " " in question.prompt and not question.prompt[-1].isspace()
    return is_open and any(answer[0].isalnum() for answer in question.answers)


def _settings(args: argparse.Namespace, model: TextModel, job: Job) -> dict[str, Any]:
    tokens = hashlib.sha256(json.dumps([job.passages, job.seeds]).encode())
    flags = ("family", "mask_id", "block_size", "dtype", "draws", "guidance", "seed", "length", "context", "separator")
    digests = {"weights_digest": _model_flags.weights_digest(model), "text_digest": tokens.hexdigest()[:16]}
    return {"model": model.name, **{flag: getattr(args, flag) for flag in flags}, **digests}


def _score(
    args: argparse.Namespace, model: TextModel, job: Job, bounds: list[Bound], add: Callable[[Bound], None]
) -> None:
    """Go on from the `bounds` that are known. `add` appends to them."""
    tqdm = require("tqdm", "models").tqdm
    on_terminal = sys.stderr.isatty()
    write = tqdm.write if on_terminal else print  # The first draws the bar again each time, which would flood a log.

    def tell(count: int) -> None:
        if lines := job.news(bounds, count):
            write("\n".join(lines))
            sys.stdout.flush()

    done = len(bounds)
    for count in range(1, done + 1):
        tell(count)
    options = {"draws": args.draws, "batch_size": args.batch_size, "guidance": args.guidance}
    looks = {"leave": False} if on_terminal else {"mininterval": _LOG_SECONDS, "delay": _LOG_SECONDS}
    with tqdm(total=len(job.passages), initial=done, unit="passage", disable=args.quiet, **looks) as bar:
        for bound in _passages.bounds(model, job.passages[done:], job.seeds[done:], **options):
            if not all(map(math.isfinite, bound)):
                raise ValueError(f"{job.places[len(bounds)]}: the bound is {bound.nats} in {args.dtype}")
            add(bound)
            bar.update()
            tell(len(bounds))
