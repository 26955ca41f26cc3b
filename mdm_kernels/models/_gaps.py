"""A text with gaps: reading a template, spelling what fills a gap, and ending a gap at a stop string."""

import bisect
import re
from collections.abc import Callable, Iterable, Sequence

import torch

from mdm_kernels import Generation, Run

Decode = Callable[[list[int]], str]

_GAP = re.compile(r"\[MASK(?:\*(\d{1,10}))?\]|<mask>")


def split(template: str) -> tuple[list[str], list[int]]:
    """The texts around the gaps, and the number of tokens after each: 0 after the last."""
    parts = _GAP.split(template)
    counts = [int(count or 1) for count in parts[1::2]]
    if not counts or not all(counts) or any("[MASK*" in text for text in parts[::2]):
        raise ValueError("write each gap in the template as [MASK] for one token, or as [MASK*5] for five")
    return [*map(before_gap, parts[:-1:2]), parts[-1]], [*counts, 0]


def before_gap(text: str) -> str:
    """A word's token carries the space before it, so a space before a mask would split the next word."""
    return text.rstrip(" ")


def spelled_after(context: list[int], ids: list[int], decode: Decode) -> str:
    """The text that `ids` add. Alone, many tokenizers would drop their first space, or show the ## of a part word."""
    before = decode(context)
    whole = decode(context + ids)
    return whole[len(before) :] if whole.startswith(before) else decode(ids)


def checked_stop_strings(given: str | Iterable[str]) -> tuple[str, ...]:
    strings = (given,) if isinstance(given, str) else tuple(given)
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"stop_strings must be strings that are not empty, got {strings!r}")
    return strings


def before_stop(text: str, stop_strings: Sequence[str]) -> str:
    return text[: min((text.index(string) for string in stop_strings if string in text), default=None)]


def finish_at(stop_strings: Sequence[str], run: Run, decode: Decode, mask_id: int, pad_id: int) -> Generation:
    """`run.finish()`, with padding after the token that ends a gap's first stop string. Each step is a host sync."""
    edges = torch.nn.functional.pad(run.tokens == mask_id, (1, 1)).diff().nonzero()
    gaps = [(row, start, end) for row, start, _, end in edges.reshape(-1, 4).tolist()]
    cuts = {}
    while not run.done and not run.errors:
        run.step()
        rows = run.tokens.tolist()
        is_open = run.remasks
        for row, start, end in gaps:
            cuts[row, end] = cut = _end_of_gap(rows[row][:end], start, stop_strings, decode, mask_id)
            is_open |= mask_id in rows[row][start:cut]
        if not is_open:
            break
    result = run.finish() if run.errors else run.result()
    for (row, end), cut in cuts.items():
        result.tokens[row, cut:end] = pad_id
        result.order[row, cut:end] = -1
        result.logprobs[row, cut:end] = 0
    return result


def _end_of_gap(ids: list[int], start: int, stop_strings: Sequence[str], decode: Decode, mask_id: int) -> int:
    """Of the gap `ids[start:]`: just after its first stop string, if no mask comes before that."""
    first_mask = [*ids, mask_id].index(mask_id, start)

    def has_stop(end: int) -> bool:
        text = spelled_after(ids[:start], ids[start:end], decode)
        return any(string in text for string in stop_strings)

    return bisect.bisect_left(range(first_mask), True, start, key=has_stop) if has_stop(first_mask) else len(ids)
