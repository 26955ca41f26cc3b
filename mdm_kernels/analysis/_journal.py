"""JSON lines beside a file, holding what was added since that file was last written whole."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mdm_kernels import _files

_FORMAT, _VERSION = "mdm-kernels journal", 1


class Journal:
    """Its first line names the contents that it continues, so it counts for nothing once the file has changed."""

    def __init__(self, continued: Path) -> None:
        self._continued = _files.destination(continued)
        self.path = self._continued.with_name(f"{self._continued.name}.journal")

    def entries(self, contents: bytes) -> Iterator[Any]:
        """What was added to `contents`, as far as the first line that a kill or a full disk cut short."""
        if not self._exists():
            return
        with self.path.open("rb") as lines:
            head = _parsed(lines.readline())
            if isinstance(head, dict) and type(head.get("version")) is int and head["version"] > _VERSION:
                raise ValueError(f"{self.path} has format version {head['version']}: upgrade mdm_kernels to read it")
            if head == _head(contents):
                yield from iter(lambda: _parsed(lines.readline()), None)

    def append(self, entry: object) -> None:
        new = not self._exists()
        lines = [_head(self._continued.read_bytes()), entry] if new else [entry]
        text = "".join(json.dumps(line, allow_nan=False) + "\n" for line in lines)
        with _files.naming(self.path):
            if new:
                _files.create_like(self.path, self._continued)
            with self.path.open("ab") as file:
                file.write(text.encode())
                file.flush()
                os.fsync(file.fileno())

    def remove(self) -> None:
        if self._exists():
            self.path.unlink()

    def _exists(self) -> bool:
        return os.path.isfile(self.path)


def _head(contents: bytes) -> dict[str, object]:
    return {"format": _FORMAT, "version": _VERSION, "continues_sha256": hashlib.sha256(contents).hexdigest()}


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
