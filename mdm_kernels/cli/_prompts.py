"""Prompts and templates, from flags or from a file."""

from collections.abc import Callable

from torch import Tensor

from mdm_kernels.models._text_files import read_text


def read(given: list[str] | None, path: str | None, encoding: str | None) -> list[tuple[str, str]]:
    """Each prompt or template, after the words that locate it in an error."""
    if path is None:
        return [("", text) for text in given or [""]]
    lines = enumerate(read_text(path, encoding).split("\n"), 1)
    texts = [(f"{path}, line {number}: ", line) for number, line in lines if line.strip()]
    if not texts:
        raise ValueError(f"there is no text in {path}")
    return texts


def encoded(texts: list[tuple[str, str]], encode: Callable[[str], Tensor]) -> list[Tensor]:
    starts = []
    for place, text in texts:
        try:
            starts.append(encode(text))
        except ValueError as error:
            raise ValueError(f"{place}{error}") from None
    return starts
