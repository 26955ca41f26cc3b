"""The bookkeeping of a key-value cache over ragged rows, for any transformer.

A column is an index into x. A place counts only the tokens that are not padding, which is any negative id. Keys and
values are stored by place, so a network never sees padding. The counts are on the host, and a device is waited for
only when a row's start changes.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mdm_kernels._core import devices
from mdm_kernels.models._layers import WithStored

APPROXIMATE_KINDS = ("prefix", "dual")
_NARROW = 4  # Rows with this many times less to compute than the widest get a pass of their own.

Counts = NDArray[np.int64]
Flags = NDArray[np.bool_]
Span = tuple[Tensor, Tensor, Tensor]  # Row, start and end, as `generate` gives them.


class Stretch(NamedTuple):
    """The W tokens of each row that one pass computes. A row with fewer repeats its last."""

    tokens: Tensor  # [b, W]
    t: Tensor  # [b]
    places: Tensor  # [b, W]: the position ids.
    asked: Tensor  # [b, count]: indices into W, where logits are wanted.
    key_count: int  # K. Key k is that of place k.
    visible: Tensor | None  # bool [b, 1, W, K]. None if every query sees every key.
    with_stored: WithStored


class KeyValueCache:
    """What `new_cache` returns: `cache(x, t, positions, span) -> logits`, in place of `logits_at`.

    With a `block_size` it is exact, if a token sees its own block and those before it, and nothing stored depends on t.
    The others are Fast-dLLM's, for a bidirectional network: one full pass whenever a row's start changes, and stale
    keys between. There "prefix" computes the block and all that follows it, and "dual" the block alone.
    """

    def __init__(
        self, network: Callable[[Stretch], Tensor], kind: str | None, rows: int, length: int, block_size: int | None
    ) -> None:
        """`network` gives logits [b, count, V] at `asked`. Each of its layers calls `with_stored` once."""
        if block_size and kind is not None:
            raise ValueError(
                f"a block-causal model has no approximate cache such as {kind!r}: "
                "leave cache out, and its exact one is used if it has one"
            )
        if not block_size and kind not in APPROXIMATE_KINDS:
            raise ValueError(f"this model's approximate caches are 'prefix' and 'dual', got {kind!r}")
        self._network = network
        self._kind = kind
        self._block_size = block_size
        self._starts = np.full(rows, -1)  # The column that each row was last given.
        self._places = np.zeros((rows, length + 1), np.int64)  # By column: the tokens before it.
        self._columns = np.zeros((rows, length), np.int64)  # By place.
        self._held = np.zeros(rows, np.int64)  # The places of each row that are stored and final, if it is exact.
        self._buffers: dict[tuple[int, str], Tensor] = {}  # Each is [rows, heads, length, width].

    @torch.no_grad()
    def __call__(self, x: Tensor, t: Tensor, positions: Tensor, span: Span) -> Tensor:
        row, start, end = (part.numpy() for part in span)
        moved = self._starts[row] != start
        if moved.any():
            real = (x >= 0).cpu().numpy()[moved]
            self._places[row[moved], 1:] = real.cumsum(1)
            self._columns[row[moved]] = np.argsort(~real, axis=1, kind="stable")
        plan = self._plan(row, self._places[row, start], self._places[row, end], moved)
        writes = np.zeros(len(row), bool)  # Of several states of one sequence, the first is stored.
        writes[np.unique(row, return_index=True)[1]] = True
        self._starts[row[writes]] = start[writes]

        def run(group: Any) -> Tensor:
            index = group if isinstance(group, slice) else _sent(group, x)
            stretch = self._stretch(x[index], t[index], positions[index], row[group], plan[:, group], writes[group])
            return self._network(stretch)

        widths = plan[1] - plan[0]
        narrow = _NARROW * widths <= widths.max()
        if not narrow.any():
            return run(slice(None))
        groups = [np.flatnonzero(narrow), np.flatnonzero(~narrow)]
        return torch.cat([run(group) for group in groups])[_sent(np.concatenate(groups).argsort(), x)]

    def take(self, rows: Tensor, length: int) -> "KeyValueCache":
        """A cache of these rows, where -1 is an empty one, with room for `length` positions or more than now."""
        taken = copy.copy(self)
        taken.keep(rows.numpy(), length - self._columns.shape[1])
        return taken

    def keep(self, rows: Counts, more: int) -> None:
        """Each table gets a spare row at its end, which is where -1 points."""
        self._starts = np.append(self._starts, -1)[rows]
        self._held = np.append(self._held, 0)[rows]
        self._places = np.pad(np.pad(self._places, [(0, 0), (0, more)], "edge"), [(0, 1), (0, 0)])[rows]
        self._columns = np.pad(self._columns, [(0, 1), (0, more)])[rows]
        self._buffers = {
            name: torch.nn.functional.pad(buffer, (0, 0, 0, more, 0, 0, 0, 1))[_sent(rows, buffer)]
            for name, buffer in self._buffers.items()
        }

    def _plan(self, row: Counts, start: Counts, end: Counts, moved: Flags) -> Counts:
        """[3, b], in places: each row computes [first, last), and attends to [0, seen).

        `start` and `end` are places. `moved` marks the rows that are new, or whose start has changed.
        """
        total = self._places[row, -1]
        size = self._block_size
        if not size:
            last = np.where(moved, total, end) if self._kind == "dual" else total
            return np.stack([np.where(moved, 0, start), last, total])
        final = start // size * size
        last = np.minimum(-(-end // size) * size, total)
        held = self._held[row]
        self._held[row] = final
        np.minimum.at(self._held, row, final)  # Several states of one sequence agree only up to their lowest start.
        return np.stack([np.minimum(held, self._held[row]), last, last])

    def _stretch(self, x: Tensor, t: Tensor, positions: Tensor, row: Counts, plan: Counts, writes: Flags) -> Stretch:
        first, last, seen = plan[..., None]
        unclipped = first + np.arange((last - first).max())
        places = np.minimum(unclipped, last - 1)
        if self._block_size:
            seen = np.minimum(seen, (places // self._block_size + 1) * self._block_size)
        key_count = int(seen.max())
        visible = None
        if seen.min() < key_count:
            limits = _sent(seen, x).expand(places.shape)
            visible = torch.arange(key_count, device=x.device) < limits[:, None, :, None]
        index_by_column = np.clip(self._places[row, :-1], first, last - 1) - first

        # A whole stretch goes into the buffers, which saves a copy. What is not final is written over later.
        def entries(chosen: Flags) -> Tensor:
            line, index = np.nonzero((unclipped < last) & chosen[:, None])
            return _sent(np.stack([line, index, row[line], places[line, index]]), x)

        stored = entries(writes).unbind()
        drafted = None if writes.all() else entries(~writes).unbind()
        is_slice = drafted is None and bool((np.diff(row) == 1).all())
        rows = slice(int(row[0]), int(row[-1]) + 1) if is_slice else _sent(row, x)

        def merged(name: tuple[int, str], fresh: Tensor) -> Tensor:
            if name not in self._buffers:  # Zeros, since a hidden NaN would still spoil attention's sum.
                size, length = self._columns.shape
                self._buffers[name] = fresh.new_zeros(size, fresh.shape[1], length, fresh.shape[3])
            line, index, owner, place = stored
            self._buffers[name][owner, :, place] = fresh[line, :, index]
            whole = self._buffers[name][rows, :, :key_count]
            if drafted is not None:
                line, index, _, place = drafted
                whole[line, :, place] = fresh[line, :, index]
            return whole

        return Stretch(
            tokens=x.gather(1, _sent(self._columns[row[:, None], places], x)),
            t=t,
            places=_sent(places, x),
            asked=_sent(index_by_column, x).gather(1, positions.long()),
            key_count=key_count,
            visible=visible,
            with_stored=lambda layer, key, value: (merged((layer, "key"), key), merged((layer, "value"), value)),
        )


def _sent(counts: Counts, beside: Tensor) -> Tensor:
    return devices.upload(counts, beside.device)
