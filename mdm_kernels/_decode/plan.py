"""Sorts a plan, which gives each slot its model call, into the order in which a loop needs it."""

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import devices
from mdm_kernels._decode.caller import Call
from mdm_kernels._decode.state import Array, Progress


def _run_starts(values: Array) -> Array:
    return np.flatnonzero(np.diff(values, prepend=-1))


def _run_lengths(starts: Array, total: int) -> Array:
    return np.diff(starts, append=total)


class Plan:
    """A *turn* is one sequence's part in one call. Turns are sorted by call and then by sequence."""

    def __init__(self, calls: Array, times: Array, home: torch.device) -> None:
        """Both are [B, M]. A call of -1 is none, and a turn's time is the highest of its slots'."""
        self._batch, width = calls.shape
        slots = np.flatnonzero(calls >= 0)
        slots = slots[np.argsort(calls.reshape(-1)[slots], kind="stable")]
        numbers = calls.reshape(-1)[slots]
        #: b M + j for each planned slot, turn by turn.
        self.slots = slots
        #: Where in `slots` each turn starts, and how many it has.
        self.turn_starts = np.flatnonzero(np.diff(numbers, prepend=-1) | np.diff(slots // width, prepend=-1))
        self.turn_sizes = _run_lengths(self.turn_starts, len(slots))
        #: The first turn of each call, and how many it has.
        self.call_starts = _run_starts(numbers[self.turn_starts])
        self.call_sizes = _run_lengths(self.call_starts, len(self.turn_starts))

        turn_times = np.maximum.reduceat(times.reshape(-1)[slots], self.turn_starts).astype(np.float32)
        self._times = devices.upload(turn_times, home)
        #: The sequence of each turn, and its lowest slot.
        self.sequences, self.first_slots = np.divmod(slots[self.turn_starts], width)
        #: Each call's number in `calls`.
        self.numbers = numbers[self.turn_starts[self.call_starts]]
        self._sequences = devices.upload(self.sequences, home)

    def turns(self) -> list[tuple[int, int]]:
        """The first turn of each call, and its number of turns."""
        return list(zip(self.call_starts.tolist(), self.call_sizes.tolist(), strict=True))

    def over_calls(self, reduction: np.ufunc, by_turn: Array) -> Array:
        return reduction.reduceat(by_turn, self.call_starts)

    def call(self, first: int, size: int, places: Tensor, progress: Progress | None) -> Call:
        """The call whose turns those are."""
        sequences = None if size == self._batch else self._sequences[first : first + size]
        return Call(sequences, places, self._times.as_strided((size,), (1,), first), progress)
