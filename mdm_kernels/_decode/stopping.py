"""Ends a sequence once a generated stop id has no mask before it."""

from collections.abc import Sequence

import numpy as np

from mdm_kernels._core import devices
from mdm_kernels._decode.state import Array, State


class Stopper:
    def __init__(self, state: State, ids: Sequence[int], pad_id: int) -> None:
        self._state = state
        self._ids = np.array(ids)
        self._pad_id = pad_id

    def stops(self, tokens: Array) -> Array:
        """Which of tokens [..., B, M], over slots, are a stop id with no mask before it."""
        is_open = np.logical_or.accumulate(tokens == self._state.mask_id, axis=-1)
        return np.isin(tokens, self._ids) & ~is_open & (self._state.places >= 0)

    def end_sequences(self, before: Array | None = None) -> bool:
        """Pad each sequence that has such an id, at a slot below `before` [B] if that is given.

        It waits for the device, and returns whether any sequence ended.
        """
        state = self._state
        tokens = state.by_slot(state.tokens)
        stops = self.stops(tokens) & ~state.stopped[:, None]
        if before is not None:
            stops &= np.arange(stops.shape[1]) < before[:, None]
        ending = stops.any(1)
        if not ending.any():
            return False
        after = (stops.cumsum(1) > stops) & (state.places >= 0)
        places = devices.upload(state.places[after], state.home)
        state.tokens.view(-1).index_fill_(0, places, self._pad_id)
        state.order.view(-1).index_fill_(0, places, -1)
        state.logprobs.view(-1).index_fill_(0, places, 0)
        state.remaining -= int((tokens[after] == state.mask_id).sum())
        state.masked[ending] = False
        state.stopped |= ending
        return True
