"""A denoiser's exact cache, for states of given sequences. A block's copies then cost a block each, not a sequence."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._decode.caches import Cache, Span, open_cache
from mdm_kernels._decode.caller import Model
from mdm_kernels._decode.state import Array


@dataclass(frozen=True)
class _ThroughCache:
    """The denoiser of one call."""

    cache: Cache
    span: Span

    def logits_at(self, x: Tensor, t: Tensor, positions: Tensor) -> Tensor:
        return self.cache(x, t, positions, self.span)

    def __call__(self, x: Tensor, t: Tensor) -> Tensor:
        raise AssertionError("a cache gives only the rows in its span")


class CachedModel:
    """It holds one call's sequences, and starts afresh when another comes, so `batch_size` bounds its memory."""

    def __init__(self, model: Model, tokens: Array, kind: bool | None) -> None:
        """`tokens` [B, L] are the true ones, and `kind` is as `generate`'s `cache`."""
        self._model = model
        self._tokens = tokens
        self._kind = kind
        self._sequences = np.zeros(0, dtype=np.int64)
        self._cache: Cache | None = None

    def for_call(self, sequences: Array, states: Array, scored: Array) -> Model:
        """For these states [b, L] of `sequences` [b]. It is the plain model if the denoiser has no exact cache."""
        model = self._model
        copies = 2 if model.guidance else 1
        length = states.shape[1]
        if not np.isin(sequences, self._sequences).all():
            self._sequences = np.unique(sequences)
            self._cache = open_cache(model.denoiser, self._kind, copies * len(self._sequences), length)
        if self._cache is None:
            return model

        rows = np.searchsorted(self._sequences, sequences)
        first_changes = np.full(len(self._sequences), length)  # Before these, all of a sequence's states are true.
        np.minimum.at(first_changes, rows, (states != self._tokens[sequences]).argmax(1))
        starts = np.maximum(first_changes[rows] - model.shift_logits, 0)
        ends = length - scored[:, ::-1].argmax(1)
        with_twins = np.concatenate([rows + copy * len(self._sequences) for copy in range(copies)])
        span = Span(*torch.from_numpy(np.stack([with_twins, np.tile(starts, copies), np.tile(ends, copies)])))
        return model._replace(denoiser=_ThroughCache(self._cache, span))
