"""Reading text as people save it."""

import codecs
import os
import re
import sys
from pathlib import Path

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def _detect(data: bytes) -> str:
    # With no mark, UTF-16 shows in its zero bytes: Latin letters and spaces put them all on one side.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) > max(len(data) / 40, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def read_text(path: str | os.PathLike[str], encoding: str | None = None) -> str:
    """The text of a file, or of standard input for "-", with "\\n" line ends and no byte order marks.

    A mark decides the encoding, then `encoding`, then UTF-8 or UTF-16 by the look of the bytes.
    """
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder: name the text files in it")
    data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), encoding) or _detect(data)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"unknown text encoding {encoding!r}") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise ValueError(
            f"{path} is not {encoding} text (byte 0x{data[error.start]:02x} on line {line}): "
            "save it as UTF-8, or name its encoding, as in --encoding cp1252"
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} is not text: it holds NUL characters. If it is UTF-16 or UTF-32, pass --encoding")
    # Joined files carry marks in the middle, and DOS editors end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    # The look behind tries a run of returns once, and not again from each of them.
    return re.sub(r"(?<!\r)\r+\n", "\n", text).replace("\r", "\n")


def read_joined(files: list[str], encoding: str | None) -> str:
    texts = [read_text(file, encoding) for file in files]
    if not any(text.strip() for text in texts):
        raise ValueError(f"there is no text in {', '.join(files)}")
    return "".join(text.rstrip("\n") + "\n" for text in texts if text.strip())
