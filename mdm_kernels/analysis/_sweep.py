"""The results file of a sweep: scored samples at each point, saved after every batch so that a run can resume."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from mdm_kernels import __version__, _files
from mdm_kernels.analysis import _estimates
from mdm_kernels.analysis._journal import Journal
from mdm_kernels.analysis._text_quality import Scorer, sentence_entropy

Record = dict[str, Any]

_FORMAT, _VERSION = "mdm-kernels sweep", 1
_NUMBERS = ("loss", "scored_tokens", "entropy", "model_calls")


def score(
    scorer: Scorer, texts: Sequence[str], tokens: Tensor, calls: Sequence[int], prompts: Sequence[str] | None = None
) -> list[Record]:
    """A record of each sample. `tokens` [B, L] holds the generated ids, and -1 elsewhere."""
    columns = zip(texts, *scorer.losses(texts, prompts), sentence_entropy(tokens).tolist(), calls, strict=True)
    return [dict(zip(("text", *_NUMBERS), row, strict=True)) for row in columns]


def interval(estimate: _estimates.Estimate) -> dict[str, float | None]:
    """For JSON, which has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in estimate._asdict().items()}


def shown(estimate: Record, decimals: int, scale: float = 1.0) -> str:
    """An `interval` as text."""
    value, low, high = ("?" if end is None else f"{end * scale:.{decimals}f}" for end in estimate.values())
    return f"{value} ({low} to {high})"


def summary(samples: Sequence[Record]) -> Record:
    losses, sizes, entropies, calls = ([sample[name] for sample in samples] for name in _NUMBERS)
    return {
        "count": len(samples),
        "perplexity": interval(_estimates.perplexity(losses, sizes)),
        "entropy": interval(_estimates.mean(entropies)),
        "model_calls": sum(calls) / len(calls),
    }


class Sweep:
    """`settings` are what all samples in the file share, and a point's `key` is what sets its samples apart."""

    def __init__(self, path: str | os.PathLike[str], settings: Record, *, overwrite: bool = False) -> None:
        self.path = Path(path)
        self.settings = json.loads(json.dumps(settings))
        self._journal = Journal(self.path)
        self._points: list[tuple[Record, list[Record]]] = []
        self._unsaved = 0  # The samples that the file lacks.
        self._journal_room = 0  # How many it may lack: none, until this run has written it.
        self._journaling = False
        self._stamp = self._current_stamp()
        if self.path.exists() and not overwrite:
            self._resume()

    @property
    def points(self) -> list[Record]:
        return [{"key": key, **summary(samples), "samples": samples} for key, samples in self._points]

    def samples(self, key: Record) -> list[Record]:
        return next((samples for known, samples in self._points if known == key), [])

    def missing(self, key: Record, count: int, batch_size: int) -> Iterator[range]:
        """The numbers of the samples that a point still lacks, a batch at a time."""
        for first in range(len(self.samples(key)), count, batch_size):
            yield range(first, min(first + batch_size, count))

    def add(self, key: Record, samples: Sequence[Record]) -> None:
        """The samples are on disk when this returns."""
        self._check_unchanged()
        self._extend(key, samples)
        self._unsaved += len(samples)
        if self._journaling and self._unsaved <= self._journal_room:
            self._journal.append({"key": key, "samples": samples})
        else:
            self._save()

    @contextlib.contextmanager
    def journaling(self) -> Iterator[None]:
        """Make saving linear: batches go to a journal, and the file is written when it doubles and at the end."""
        self._journaling = True
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):  # The journal keeps the samples, and the first error is the one to show.
                self._save()
            raise
        else:
            self._save()
        finally:
            self._journaling = False

    def _extend(self, key: Record, samples: Sequence[Record]) -> None:
        if known := self.samples(key):
            known.extend(samples)
        else:
            summary(samples)  # Refuses a point with nothing to score, which could never be saved.
            self._points.append((key, list(samples)))

    def _save(self) -> None:
        if not self._unsaved:
            return
        self._check_unchanged()
        head = {"format": _FORMAT, "version": _VERSION, "mdm_kernels": __version__, "settings": self.settings}
        _files.write_json(self.path, {**head, "points": self.points})
        self._stamp = self._current_stamp()
        self._journal.remove()
        self._unsaved = 0
        self._journal_room = sum(len(samples) for _, samples in self._points) if self._stamp else 0

    def _current_stamp(self) -> tuple[int, int] | None:
        if not self.path.is_file():
            return None
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        """For writers that no lock keeps out, as on some network file systems. A file that was removed is made anew."""
        stamp = self._current_stamp()
        if stamp is None:
            self._journal_room = 0
        elif stamp != self._stamp:
            raise FileExistsError(f"{self.path} was changed by another run or program: run again to go on from it")

    def _resume(self) -> None:
        advice = "choose another --out, or pass --overwrite to replace it"
        contents = self.path.read_bytes()
        try:
            stored = json.loads(contents)
        except (ValueError, RecursionError):
            stored = None
        if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
            raise ValueError(f"{self.path} exists, and is damaged or is not a results file: {advice}")
        try:
            if stored["version"] > _VERSION:
                raise ValueError(f"{self.path} has format version {stored['version']}: upgrade mdm_kernels to read it")
            for name in sorted({*self.settings, *stored["settings"]}):
                old, new = stored["settings"].get(name), self.settings.get(name)
                if old != new:
                    raise ValueError(f"{self.path} was made with {name} = {old!r:.80}, not {new!r:.80}: {advice}")
            self._points = [_checked(point) for point in stored["points"]]
        except (KeyError, TypeError, AttributeError):
            raise ValueError(f"{self.path} is damaged: {advice}") from None
        try:
            for key, samples in map(_checked, self._journal.entries(contents)):
                self._extend(key, samples)
                self._unsaved += len(samples)
        except (KeyError, TypeError, AttributeError):
            raise ValueError(f"{self._journal.path} is damaged: remove it, and its samples are drawn again") from None


def _checked(point: Record) -> tuple[Record, list[Record]]:
    samples = list(point["samples"])
    values = [sample[name] for sample in samples for name in _NUMBERS]
    if not values or not all(type(value) in (int, float) and 0 <= value < math.inf for value in values):
        raise TypeError
    return dict(point["key"].items()), samples
