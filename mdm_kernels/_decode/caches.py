"""What `generate` asks of a denoiser's key-value cache. docs/guides/caches.md is the protocol."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._decode.blocks import Blocks
from mdm_kernels._decode.state import Progress, State


class Span(NamedTuple):
    """What a cache needs to know of each row of x: int64 [b] each, on the CPU."""

    row: Tensor
    """Which sequence it is. That stays the same all through the run, and may come several times in one call."""
    start: Tensor
    """The tokens before this position are final, until a later call gives a lower one."""
    end: Tensor
    """The positions that are asked for lie in [start, end)."""


Cache = Callable[[Tensor, Tensor, Tensor, Span], Tensor]
"""`(x [b, L], t [b], positions [b, count], span) -> logits [b, count, V]`."""


def open_cache(denoiser: object, kind: object, rows: int, length: int) -> Cache | None:
    """`kind` is `generate`'s `cache`."""
    if kind is False:
        return None
    if not (kind is None or kind is True or isinstance(kind, str)):
        raise TypeError(f"cache must be None, True, False or the name of an approximate cache, got {kind!r}")
    new_cache = getattr(denoiser, "new_cache", None)
    cache: Cache | None = None if new_cache is None else new_cache(None if kind is True else kind, rows, length)
    if cache is None and kind is not None:
        wanted = "exact cache" if kind is True else f"cache named {kind!r}"
        raise ValueError(f"cache={kind!r}, but the denoiser, a {type(denoiser).__name__}, has no {wanted}")
    if cache is not None and not callable(cache):
        raise TypeError(f"new_cache must return a callable or None, got {type(cache).__name__}")
    return cache


class Spans:
    """Makes each call's `Span` from the blocks, on the host."""

    def __init__(self, state: State, blocks: Blocks, *, shift_logits: bool, guided: bool) -> None:
        positions = state.places % max(1, state.tokens.shape[1])
        first_slots = np.arange(positions.shape[1]) - blocks.rank.numpy()
        last_slots = np.minimum(first_slots + blocks.sizes.numpy(), positions.shape[1]) - 1
        self._starts = np.maximum(np.take_along_axis(positions, first_slots, 1) - shift_logits, 0)
        self._ends = np.take_along_axis(positions, last_slots, 1) + 1
        self._guided = guided

    def of(self, progress: Progress) -> Span:
        batch = len(self._starts)
        rows = progress.sequences % batch  # Lookahead's copies of a sequence are numbered a batch apart.
        fields = np.stack([rows, self._starts[rows, progress.first], self._ends[rows, progress.last]])
        if self._guided:
            fields = np.concatenate([fields, fields + np.array([[batch], [0], [0]])], axis=1)
        return Span(*torch.from_numpy(fields))
