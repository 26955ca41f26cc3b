"""The results file of `score`. It gains each bound as that is found, so that a run can resume."""

import json
import math
from pathlib import Path
from typing import Any

from mdm_kernels import _files
from mdm_kernels.analysis._journal import Journal
from mdm_kernels.analysis._passages import Bound

Record = dict[str, Any]

_FORMAT, _VERSION = "mdm-kernels scores", 1
_ADVICE = "choose another --out, or pass --overwrite to replace it"


class ScoreFile:
    """`settings` are all that a bound depends on. Bounds that came after the last `save` are in a journal."""

    def __init__(self, path: Path, settings: Record, total: int, *, overwrite: bool) -> None:
        self._path = path
        self._settings = settings
        self._total = total
        self._is_stream = path.exists() and not path.is_file()  # Such as a pipe, which can be written only once.
        self._journal = Journal(path)
        self.bounds = self._stored_bounds() if path.is_file() and not overwrite else []

    def begin(self) -> None:
        """Fail now if the file cannot be written, and give the journal something to continue."""
        if not self._is_stream and len(self.bounds) < self._total:
            self.save({})

    def add(self, bound: Bound) -> None:
        self.bounds.append(bound)
        if not self._is_stream:
            self._journal.append(bound._asdict())

    def save(self, results: Record) -> None:
        head = {"format": _FORMAT, "version": _VERSION, "settings": self._settings}
        progress = {"complete": len(self.bounds) == self._total, **results}
        _files.write_json(self._path, {**head, **progress, "bounds": [bound._asdict() for bound in self.bounds]})
        self._journal.remove()

    def _stored_bounds(self) -> list[Bound]:
        contents = self._path.read_bytes()
        if not contents:  # As `mktemp` leaves it.
            return []
        try:
            stored = json.loads(contents)
        except (ValueError, RecursionError):
            stored = None
        if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
            raise ValueError(f"{self._path} does not hold the results of `score`: {_ADVICE}")
        version, settings, entries = (stored.get(key) for key in ("version", "settings", "bounds"))
        if type(version) is int and version > _VERSION:
            raise ValueError(f"{self._path} has format version {version}: upgrade mdm_kernels to read it")
        if version != _VERSION or not isinstance(settings, dict) or not isinstance(entries, list):
            raise ValueError(f"{self._path} is damaged: {_ADVICE}")
        for name, value in self._settings.items():
            if settings.get(name) != value:
                raise ValueError(f"{self._path} was made with {name} {settings.get(name)!r}, not {value!r}: {_ADVICE}")
        entries += self._journal.entries(contents)
        if len(entries) > self._total or not all(map(_is_bound, entries)):
            raise ValueError(f"{self._path} is damaged: {_ADVICE}")
        return [Bound(**entry) for entry in entries]


def _is_bound(entry: object) -> bool:
    if not isinstance(entry, dict) or entry.keys() != set(Bound._fields):
        return False
    return all(type(value) is float and math.isfinite(value) for value in entry.values())
