"""Sorts a plan, which gives each slot its model call, into the order in which a loop needs it."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import devices
from mdm_kernels._decode.state import Array


def _run_starts(values: Array) -> Array:
    is_new = np.ones(len(values), dtype=bool)
    is_new[1:] = values[1:] != values[:-1]
    return is_new.nonzero()[0]


def _run_lengths(starts: Array, total: int) -> Array:
    return np.concatenate([starts[1:], [total]]) - starts


class Plan:
    """A *turn* is one sequence's part in one call. Turns are sorted by call and then by sequence."""

    def __init__(self, calls: Array, times: Array, home: torch.device) -> None:
        """Both are [B, M]. A call of -1 is none, and a turn's time is the highest of its slots'."""
        self._batch, width = calls.shape
        slots = np.flatnonzero(calls >= 0)
        numbers = calls.take(slots)
        # NumPy sorts 16-bit numbers by radix, several times faster.
        by_call = np.argsort(numbers.astype(np.uint16) if numbers.max() < 2**16 else numbers, kind="stable")
        slots = slots[by_call]
        numbers = numbers[by_call]
        #: b M + j for each planned slot, turn by turn.
        self.slots = slots
        #: Where in `slots` each turn starts, and how many it has.
        self.turn_starts = _run_starts(numbers * self._batch + slots // width)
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

    def over_calls(self, reduction: np.ufunc, by_turn: Array) -> Array:
        return reduction.reduceat(by_turn, self.call_starts)

    def turns(self) -> Iterator[slice]:
        """Those of each call."""
        return map(slice, self.call_starts.tolist(), (self.call_starts + self.call_sizes).tolist())

    def batches(self) -> Iterator[tuple[Tensor | None, Tensor]]:
        """The `sequences` and `t` of each `Call`."""
        sizes = self.call_sizes.tolist()
        in_all = int((self.call_sizes == self._batch).cumprod().sum())  # Usually most calls.
        skipped = in_all * self._batch
        later = self._sequences[skipped:].split_with_sizes(sizes[in_all:]) if sizes[in_all:] else ()
        return zip(itertools.chain([None] * in_all, later), self._times.split_with_sizes(sizes), strict=True)

    def grids(self, places: Array, home: torch.device) -> Iterator[Tensor]:
        """The `places` of each `Call`, given those of all slots: [its turns, the longest of them]."""
        widths = self.over_calls(np.maximum, self.turn_sizes)
        row_widths = widths.repeat(self.call_sizes)
        row_starts = row_widths.cumsum() - row_widths
        flat = np.full(row_widths.sum(), -1)
        rank_in_turn = np.arange(len(self.slots)) - self.turn_starts.repeat(self.turn_sizes)
        flat[row_starts.repeat(self.turn_sizes) + rank_in_turn] = places.take(self.slots)
        end_to_end = devices.upload(flat, home)
        # Views are far cheaper to make together, so calls of one shape are taken as a group.
        shape_ids = self.call_sizes * (int(widths.max()) + 1) + widths
        groups = _run_starts(shape_ids)
        starts = row_starts[self.call_starts[groups]]
        layouts = np.array([starts, _run_lengths(groups, len(widths)), self.call_sizes[groups], widths[groups]])
        for start, calls, rows, width in layouts.T.tolist():
            yield from end_to_end.as_strided((calls, rows, width), (rows * width, width, 1), start).unbind()
