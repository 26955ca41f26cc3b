"""Text that fills in on a terminal."""

import contextlib
import os
import re
import unicodedata
from typing import TextIO

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def harmless(text: str) -> str:
    """The text with control codes spelled out, so that a prompt or a model cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _cells(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in text)


def wrap(text: str, width: int) -> list[str]:
    """Lines of at most `width` terminal cells. textwrap counts characters, and a wide one takes two cells."""
    lines = []
    for paragraph in text.expandtabs().split("\n"):
        line, used = "", 0
        for word in re.findall(r" *[^ ]+", paragraph.rstrip(" ")):  # Trailing spaces would make it quadratic.
            for part in word if _cells(word) > width else [word]:
                if used + _cells(part) > width:
                    lines.append(line)
                    line, used, part = "", 0, part.lstrip(" ")
                line, used = line + part, used + _cells(part)
        lines.append(line)
    return lines


def _size(stream: TextIO) -> tuple[int, int]:
    """The usable columns and lines. A serial line or a bare pseudo-terminal reports zeros."""
    columns = lines = 0
    with contextlib.suppress(OSError):  # Windows calls NUL a terminal.
        columns, lines = os.get_terminal_size(stream.fileno())
    return max((columns or 80) - 1, 2), max((lines or 24) - 2, 1)


def screen_lines(text: str, stream: TextIO) -> list[str]:
    """The text as the terminal `stream` will show it."""
    return wrap(harmless(text).encode(stream.encoding, "backslashreplace").decode(stream.encoding), _size(stream)[0])


class LiveText:
    """Redraws a block of lines in place. The block never outgrows the screen, as scrolled lines cannot be erased."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._height = stream, 0
        self.mask = "_"
        with contextlib.suppress(UnicodeError):
            self.mask = "░░".encode(stream.encoding).decode(stream.encoding)

    def show(self, text: str, status: str) -> None:
        width, height = _size(self._stream)
        lines = screen_lines(text, self._stream) if text else []
        if len(lines) > height:  # Follow the first gap, for samplers that work from the left.
            gap = next((number for number, line in enumerate(lines) if self.mask[0] in line), len(lines))
            first = min(max(gap - height // 2, 0), len(lines) - height)
            lines = lines[first : first + height]
        self._draw([*lines, status[:width]])

    def clear(self) -> None:
        self._draw([])

    def _draw(self, lines: list[str]) -> None:
        # Line by line: erasing the rest of the screen from its top row makes tmux copy it to the scrollback.
        self._stream.write("\r" + "\x1b[A\x1b[K" * self._height + "".join(f"{line}\n" for line in lines))
        self._stream.flush()
        self._height = len(lines)
