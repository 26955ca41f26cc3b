"""What `generate` and `chat` share: a model with its options, and what is shown while the text fills in."""

import argparse
import contextlib
import math
import secrets
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text
from torch import Tensor

from mdm_kernels import Constraint, Generation, Step
from mdm_kernels.cli import _model_flags, _sampling, _text_files, _values, printable
from mdm_kernels.cli._live_text import harmless, is_terminal

_FRAME_SECONDS = 1 / 30
_MOST_SHOWN = 16


def add_arguments(parser: argparse.ArgumentParser, *, pace: float, needs_model: bool = False) -> None:
    add = _values.group(parser, "running")
    add("--seed N", _values.seed, "default: a random one, which is printed")
    add("--pace SECONDS", _values.number(0, 3600), "least time to fill in on a terminal", pace)
    add("--quiet", bool, "print the text alone")
    _model_flags.add_arguments(parser, required=needs_model)
    add = _values.group(
        parser, "constraint (a stop token may end it early; without one, it fills --length)", one_of=True
    )
    add("--regex PATTERN", str, "the new text matches this as a whole")
    add("--json-schema FILE", str, "the new text is JSON that is valid under this schema")
    add("--choice TEXT", str, "the new text is one of these", action="extend", nargs="+")
    _sampling.add_arguments(parser)


def print_text(text: str) -> None:
    """A terminal gets it wrapped, with control codes spelled out."""
    if sys.stdout.isatty():
        Console().print(Text(harmless(text)))
    else:
        print(text)


class Session:
    """Shows each batch as it fills in, and adds up the work of them all."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self.model, self.options = _sampling.configured(args, _model_flags.load(args))
        if constraint := self._constraint():
            if args.stop_text:
                raise ValueError("--stop-text would cut a match short: make the text part of the constraint")
            self.options["constraint"] = constraint
            self.model.stop_strings = ()
        self.seed = secrets.randbelow(2**32) if args.seed is None else args.seed
        self._tokens = 0
        self._calls = 0
        self._steps = 0
        self._seconds = 0.0

    @contextlib.contextmanager
    def watching(
        self, inputs: list[dict[str, Any]], pace: float, label: str = ""
    ) -> Iterator[Callable[[Step], None] | None]:
        """A callback that shows the text on a terminal, or a count when only standard error is one.

        `inputs` has the `prompt` or `template` of each sequence to show, as keywords of `decode`.
        """
        shows_text = inputs and is_terminal(sys.stdout)
        stream = sys.stdout if shows_text else sys.stderr
        live = Live(console=Console(file=stream), auto_refresh=False, transient=True, redirect_stdout=False)
        start = time.perf_counter()
        drawn = -math.inf

        def show(step: Step) -> None:
            nonlocal drawn
            done = step.total - step.remaining
            now = time.perf_counter()
            if shows_text:
                time.sleep(max(start + pace * done / max(step.total, 1) - now, 0))
            if time.perf_counter() - drawn >= _FRAME_SECONDS:
                drawn = time.perf_counter()
                lines = self._lines(live.console, step.tokens, inputs) if shows_text else []
                live.update(Group(*lines, Text(f"{label}{done} of {step.total} tokens")), refresh=True)
            self._seconds -= time.perf_counter() - now  # Showing is no part of the work.

        try:
            if self._args.quiet or not is_terminal(stream):
                yield None
            else:
                with live:
                    yield show
        finally:
            self._seconds += time.perf_counter() - start

    def count(self, result: Generation) -> None:
        self._tokens += int((result.order >= 0).sum())
        self._calls += result.nfe
        self._steps += int(result.order.max()) + 1

    def note(self, text: str) -> None:
        if not self._args.quiet:
            print(harmless(text), file=sys.stderr)

    def sum_up(self) -> None:
        steps = "" if self._args.lookahead in (None, 1) else f" ({self._steps:,} steps)"
        work = f"{self._tokens:,} tokens in {self._calls:,} model calls{steps} and {self._seconds:.2f} s"
        self.note(f"{self.model.name}: {work}; backend {_sampling.backend_name(self._args)}, seed {self.seed}")

    def _constraint(self) -> Constraint | None:
        args = self._args
        if args.regex is not None:
            return Constraint.regex(args.regex, self.model)
        if args.choice:
            return Constraint.choice(args.choice, self.model)
        if args.json_schema is None:
            return None
        text = _text_files.read([args.json_schema], args.encoding)
        with _text_files.located(args.json_schema), warnings.catch_warnings(record=True) as notes:
            warnings.simplefilter("always")
            constraint = Constraint.json_schema(text, self.model)
        for note in notes:  # They quote the schema's keys.
            print(f"mdm-kernels: {printable(str(note.message))}", file=sys.stderr)
        return constraint

    def _lines(self, console: Console, tokens: Tensor, inputs: list[dict[str, Any]]) -> list[Text]:
        """No more than fit, as lines that scroll away cannot be erased. They follow the first gap."""
        mask = "_" if console.options.ascii_only else "░░"
        rows = zip(tokens[:_MOST_SHOWN], inputs, strict=False)
        text = "\n\n".join(self.model.decode(row, mask=mask, **given) for row, given in rows)
        lines = list(Text(harmless(text)).wrap(console, console.width))
        height = max(console.height - 2, 1)
        gap = next((number for number, line in enumerate(lines) if mask[0] in line), len(lines))
        first = max(min(gap - height // 2, len(lines) - height), 0)
        return lines[first : first + height]
