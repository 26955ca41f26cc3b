"""What is shown while a batch is generated, and after."""

import argparse
import math
import sys
import time

from mdm_kernels._generate import Generation, Step
from mdm_kernels.cli import _sampling, _token_flags
from mdm_kernels.cli._live_text import LiveText, harmless, is_terminal
from mdm_kernels.models import TextModel

_FRAME_SECONDS = 1 / 30
_MOST_SHOWN = 16


class Display:
    """One batch's progress: its text on a terminal, or a count when only standard error is one."""

    def __init__(
        self, model: TextModel, args: argparse.Namespace, *, pace: float, as_text: bool = True, label: str = ""
    ) -> None:
        self._model = model
        self._args = args
        self._shows_text = as_text and is_terminal(sys.stdout)
        stream = sys.stdout if self._shows_text else sys.stderr
        self._live = LiveText(stream) if is_terminal(stream) and not args.quiet else None
        self._pace = pace if self._shows_text else 0.0
        self._label = label
        self.callback = self._update if self._live else None
        self.working_seconds = 0.0

    def __enter__(self) -> "Display":
        self._start = time.perf_counter()
        self._drawn = -math.inf
        self._idle = 0.0
        return self

    def __exit__(self, *error: object) -> None:
        self.working_seconds = time.perf_counter() - self._start - self._idle
        if self._live:
            self._live.clear()

    def _update(self, step: Step) -> None:
        assert self._live
        done = step.total - step.remaining
        now = time.perf_counter()
        time.sleep(max(self._start + self._pace * done / max(step.total, 1) - now, 0))
        if time.perf_counter() - self._drawn >= _FRAME_SECONDS:
            self._drawn = time.perf_counter()
            rows = step.tokens[: _MOST_SHOWN if self._shows_text else 0].tolist()
            text = "\n\n".join(_token_flags.text_of(self._args, self._model, row, mask=self._live.mask) for row in rows)
            self._live.show(text, f"{self._label}{done} of {step.total} tokens")
        self._idle += time.perf_counter() - now


class Summary:
    """The work of a whole run."""

    def __init__(self) -> None:
        self._tokens = 0
        self._calls = 0
        self._steps = 0
        self._seconds = 0.0

    def add(self, result: Generation, seconds: float) -> None:
        self._tokens += int((result.order >= 0).sum())
        self._calls += result.nfe
        self._steps += int(result.order.max()) + 1
        self._seconds += seconds

    def line(self, model: TextModel, args: argparse.Namespace, seed: int) -> str:
        steps = "" if args.lookahead in (None, 1) else f" ({self._steps:,} steps)"
        work = f"{self._tokens:,} tokens in {self._calls:,} model calls{steps} and {self._seconds:.2f} s"
        return f"{harmless(model.name)}: {work}; backend {_sampling.backend_name(args)}, seed {seed}"
