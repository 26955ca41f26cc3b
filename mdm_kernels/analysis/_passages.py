"""Texts and answers as passages that fit a model, and their likelihood bounds. `score` and the harness share it."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from mdm_kernels.models import TextModel

#: A model may take far more, but attention is quadratic and every masked position of a window needs a row of logits.
_LONGEST_DEFAULT_WINDOW = 1024


class Passage(NamedTuple):
    """One input of the model: ids that it is given, and then ids that are scored."""

    given: list[int]
    scored: list[int]


class Bound(NamedTuple):
    """The estimate of a lower bound on log p(scored | given), and its standard error over the random masks."""

    nats: float
    stderr: float


def default_window(model: TextModel) -> int:
    return min(model.max_length, _LONGEST_DEFAULT_WINDOW)


def windows(ids: list[int], length: int, context: int = 0, start: int = 0) -> list[Passage]:
    """Passages of `length` ids that score each id from `start` once. Later ones are given `context` ids or more."""
    passages = []
    while start < len(ids):
        end = min(max(start + length - context, length), len(ids))
        passages.append(Passage(ids[max(end - length, 0) : start], ids[start:end]))
        start = end
    return passages


def answer(model: TextModel, prompt: str, text: str) -> Passage:
    """`text` as it follows `prompt`. A word's token carries the space before it, so such spaces go with `text`."""
    stem = prompt.rstrip(" ")
    given = model.encode(stem)
    whole = model.encode(prompt + text)
    if whole[: len(given)] == given:
        return Passage(given, whole[len(given) :])
    return Passage(given, model.encode(prompt[len(stem) :] + text, continues=True))  # One token would span the two.


def derived_seed(seed: int, *labels: object) -> int:
    """Seeds that follow what is scored, and not its place in a batch, let a run resume with the same results."""
    digest = hashlib.sha256(json.dumps([seed, *labels]).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def bounds(model: TextModel, passages: Sequence[Passage], seeds: Sequence[int], **options: Any) -> Iterator[Bound]:
    """One for each passage, as soon as it is known. `options` are those of `elbo`, with `draws` and `batch_size`."""
    start = copies = 0
    for end, passage in enumerate(passages, 1):
        # Take just enough passages to fill a batch. One that scores n tokens has only 2^n - 1 masked copies.
        copies += min(options["draws"], 2 ** len(passage.scored) - 1)
        if copies < options["batch_size"] and end < len(passages):
            continue
        group = passages[start:end]
        x = [torch.tensor(given + scored, dtype=torch.int64, device=model.device) for given, scored in group]
        where = [[False] * len(given) + [True] * len(scored) for given, scored in group]
        with torch.no_grad():
            found = model.elbo(x, where=where, seed=seeds[start:end], **options)
        yield from map(Bound, found.value.tolist(), found.stderr.tolist())
        start = end
        copies = 0
