"""Results that survive a kill: a JSON file, and beside it a journal of what was added since the file was written."""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mdm_kernels import __version__, _files

Record = dict[str, Any]

_VERSION = 2
#: A setting of results that were begun in version 1, which did not record all that they depend on.
FROM_VERSION_1 = "from_version_1"


def as_json(value: Any) -> Any:
    """As it will be read back, so that it can be compared with what is stored."""
    return json.loads(json.dumps(value, default=repr))


def are_numbers(record: Record, names: tuple[str, ...]) -> bool:
    return all(type(record[name]) in (int, float) and math.isfinite(record[name]) for name in names)


class Store:
    """A file of the format `kind`. Its `entries`, under the key `listed_as`, all share its `settings`."""

    def __init__(
        self, path: Path, kind: str, listed_as: str, is_valid: Callable[[Any], bool], *, overwrite: bool = False
    ) -> None:
        self.path = path
        self.settings: Record = {}
        self.entries: list[Any] = []
        self._kind = kind
        self._journal = Path(f"{_files.destination(path)}.journal")
        self._is_journaling = False
        self._has_unsaved = False
        self._is_resumed = path.is_file() and path.stat().st_size > 0 and not overwrite  # `mktemp` leaves one empty.
        if self._is_resumed:
            try:
                self._read(listed_as)
                is_whole = all(map(is_valid, self.entries))
            except (json.JSONDecodeError, UnicodeError, LookupError, TypeError, AttributeError, RecursionError):
                is_whole = False
            if not is_whole:
                raise self.refusal(f'or its journal is damaged, or it does not hold results of the format "{kind}"')
        self.is_from_version_1 = FROM_VERSION_1 in self.settings

    def require(self, settings: Record) -> None:
        """Refuse stored results that were made with other settings."""
        for name, value in as_json(settings).items():
            if not self._is_resumed:
                self.settings[name] = value
            elif self.settings.get(name) != value:
                raise self.refusal(f"was made with {name} = {self.settings.get(name)!r:.80}, not {value!r:.80}")

    def require_repeat(self, stored: float, again: float) -> None:
        """Before results from version 1 get more, one of them is computed again. Devices differ in the last digits."""
        if not math.isclose(stored, again, rel_tol=1e-4):
            raise self.refusal("has results that come out differently now, as a model, its config or a default changed")

    def refusal(self, cause: str) -> ValueError:
        return ValueError(f"{self.path} {cause}: choose another --out, or pass --overwrite to replace it")

    @contextlib.contextmanager
    def recording(self, contents: Callable[[], Record]) -> Iterator[None]:
        """Within this, `append` saves. `contents` gives the file but for its head: after the first entry, and last."""
        self._contents = contents
        try:
            yield
        finally:
            if self._has_unsaved:
                self.save()

    def append(self, entry: Any) -> None:
        """It is on disk when this returns."""
        self.entries.append(entry)
        self._has_unsaved = True
        if self._is_journaling:
            self._log(entry)
        elif not _files.is_stream(self.path):  # A pipe can be written only once.
            self.save()
            self._journal.touch(self.path.stat().st_mode | 0o600)  # As private as the file.
            self._log(_journal_head(self.path.read_bytes()))
            self._is_journaling = True
            self._has_unsaved = True

    def save(self) -> None:
        head = {"format": self._kind, "version": _VERSION, "mdm_kernels": __version__, "settings": self.settings}
        _files.write_json(self.path, head | self._contents())
        self._is_journaling = False
        self._has_unsaved = False
        if self._journal.exists():
            self._journal.unlink()

    def _log(self, line: Any) -> None:
        with _files.naming(self._journal), self._journal.open("a") as journal:
            journal.write(json.dumps(line, allow_nan=False) + "\n")
            journal.flush()
            os.fsync(journal.fileno())

    def _read(self, listed_as: str) -> None:
        contents = self.path.read_bytes()
        stored = json.loads(contents)
        if stored["format"] != self._kind:
            raise KeyError("format")
        if stored["version"] > _VERSION:
            raise ValueError(f"{self.path} has format version {stored['version']}: upgrade mdm_kernels to read it")
        self.settings = {**stored["settings"]}
        if stored["version"] == 1:
            self.settings[FROM_VERSION_1] = True
        added: list[Any] = []
        with contextlib.suppress(FileNotFoundError, ValueError):  # As far as a line that a kill cut short.
            lines = map(json.loads, self._journal.read_bytes().splitlines())
            if next(lines, None) == _journal_head(contents):
                added.extend(lines)
        self.entries = stored[listed_as] + added
        self._has_unsaved = bool(added)


def _journal_head(contents: bytes) -> Record:
    """It names the contents that the journal continues, so a journal counts for nothing once the file has changed."""
    return {"format": "mdm-kernels journal", "version": 1, "continues_sha256": hashlib.sha256(contents).hexdigest()}
