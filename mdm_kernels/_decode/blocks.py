"""The blocks in which each sequence's masks are decoded, and how they share a sampler's steps."""

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mdm_kernels._core import checks
from mdm_kernels._core.facts import Facts

Array = NDArray[Any]
BlockLength = int | Literal["auto"] | None
BlockAlign = Literal["masks", "absolute"] | None


def left_aligned(flags: Array) -> Array:
    """The columns of each row's set flags, in order and padded with -1. It has at least one column."""
    counts = flags.sum(1)
    kept = np.arange(counts.max(initial=1)) < counts[:, None]
    columns = np.full(kept.shape, -1)
    columns[kept] = flags.nonzero()[1]
    return columns


def runs(labels: Array) -> tuple[Array, Array]:
    """Number the runs of equal labels along the last axis. Returns each entry's run, and its rank in that run."""
    opens = np.ones(labels.shape, dtype=bool)
    opens[..., 1:] = labels[..., 1:] != labels[..., :-1]
    columns = np.arange(labels.shape[-1])
    return opens.cumsum(-1) - 1, columns - np.maximum.accumulate(opens * columns, axis=-1)


class Blocks:
    """The masks that each sequence starts with, from left to right. Tensors are [B, M] over them, on the CPU."""

    length: int
    """The number of masks in the largest block."""
    positions: Tensor
    """Where each mask is, or -1 past the last one of a sequence that has fewer than M."""
    exists: Tensor
    """Whether `positions` is not -1."""
    index: Tensor
    """Each mask's block, from 0."""
    rank: Tensor
    """How many masks of its block come before each mask."""
    sizes: Tensor
    """The number of masks in each mask's block."""
    windows: Tensor
    """[B, blocks + 1, length]: the positions of each block, padded with -1. The last block is empty."""

    def __init__(self, positions: Array, labels: Array) -> None:
        """A new block starts wherever `labels` changes."""
        exists = positions >= 0
        index, rank = runs(np.maximum.accumulate(labels * exists, axis=1))
        rank *= exists
        self.length = int(rank.max(initial=0)) + 1
        windows = np.full((len(positions), index.max(initial=0) + 2, self.length), -1)
        windows[exists.nonzero()[0], index[exists], rank[exists]] = positions[exists]
        self._block_sizes = (windows >= 0).sum(2)
        self.positions = torch.from_numpy(positions)
        self.exists = torch.from_numpy(exists)
        self.index = torch.from_numpy(index)
        self.rank = torch.from_numpy(rank)
        self.sizes = self._by_mask(self._block_sizes)
        self.windows = torch.from_numpy(windows)

    def _by_mask(self, by_block: Array) -> Tensor:
        return torch.from_numpy(np.maximum(by_block, 1)).gather(1, self.index)

    def by_block(self, values: Tensor) -> Tensor:
        """[B, blocks + 1], from `values` >= 0 that are the same all over a block. An empty block gets 0."""
        empty = values.new_zeros(self.windows.shape[:2])
        return empty.scatter_reduce(1, self.index, values * self.exists, "amax")

    def by_masks_left(self, values: Tensor) -> Tensor:
        """[B, blocks + 1, length + 1], from `values` for each sequence's j-th reveal, by the masks that are left."""
        table = values.new_zeros(*self.windows.shape[:2], self.length + 1)
        cells = self.index * (self.length + 1) + (self.sizes - self.rank) * self.exists
        return table.flatten(1).scatter_(1, cells, values).view_as(table)

    def share(self, steps: int, *, one_token_or_more: bool = False) -> Tensor:
        """The part of `steps` that each mask's block gets: as equal as can be, the larger first, and at least one.

        Where each step reveals one token or more, a short block passes on the steps that it could not use.
        """
        steps = min(steps, 2**31)
        room = self._block_sizes if one_token_or_more else (self._block_sizes > 0) * steps
        # Bisect for the highest level up to which every block can be filled.
        low = np.zeros((len(room), 1), dtype=np.int64)
        high = room.max(1, keepdims=True) + 1
        while (high - low > 1).any():
            middle = (low + high) // 2
            fits = np.minimum(room, middle).sum(1, keepdims=True) <= steps
            low = np.where(fits, middle, low)
            high = np.where(fits, high, middle)
        shares = np.minimum(room, low)
        has_room = room > low
        left_over = steps - shares.sum(1, keepdims=True)
        return self._by_mask(shares + (has_room & (has_room.cumsum(1) <= left_over)))

    def spread(self, steps: Tensor | None) -> Tensor:
        """The step, within its block, of each sequence's j-th reveal. A block's `steps` reveal equal numbers.

        The first steps take what is left over. With None, each step reveals one.
        """
        if steps is None:
            return self.rank
        each = self.sizes // steps
        larger = self.sizes % steps
        in_larger = self.rank < larger * (each + 1)
        return torch.where(in_larger, self.rank // (each + 1), (self.rank - larger) // each.clamp(min=1))


class BlockRule(NamedTuple):
    """`block_length` and `block_align`."""

    length: int | None
    is_absolute: bool

    def blocks(self, masked: Array, padding: Array) -> Blocks:
        """Both are bool [B, L]."""
        positions = left_aligned(masked)
        counts = np.arange(positions.shape[1])
        if self.is_absolute and masked.size:
            counts = np.take_along_axis((~padding).cumsum(1), positions, 1) - 1
        return Blocks(positions, counts // (self.length or positions.shape[1]))


def checked_block_rule(length: BlockLength, align: BlockAlign, facts: Facts) -> BlockRule:
    checks.one_of("block_align", align, None, "masks", "absolute")
    if isinstance(length, str) and length == "auto":
        length = facts.block_size
    if length is None:
        if align == "absolute":
            raise ValueError("block_align='absolute' needs block_length")
        return BlockRule(None, False)
    is_absolute = facts.block_size is not None if align is None else align == "absolute"
    return BlockRule(checks.integer("block_length", length, 1), is_absolute)
