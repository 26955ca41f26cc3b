"""The blocks in which each sequence's masks are decoded, and how they share a sampler's steps."""

from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import checks
from mdm_kernels._decode.state import Array


class Blocks:
    """A block is a stretch of a sequence's slots. Tensors are [B, M] over slots, on the CPU."""

    length: int
    """The slots in the largest block."""
    exists: Tensor
    """False past the last slot of a sequence that has fewer than M."""
    index: Tensor
    """Each slot's block, from 0."""
    rank: Tensor
    """How many slots of its block come before each slot."""
    sizes: Tensor
    """The number of slots in each slot's block."""

    def __init__(self, exists: Array, labels: Array) -> None:
        """A new block starts wherever `labels` changes."""
        batch, width = exists.shape
        opens = exists.copy()
        opens[:, 1:] &= labels[:, 1:] != labels[:, :-1]
        index = np.maximum(opens.cumsum(1) - 1, 0)
        most = int(index.max(initial=0)) + 1
        numbers = np.arange(batch)[:, None] * most + index
        self._block_sizes = np.bincount(numbers[exists], minlength=batch * most).reshape(batch, most)
        starts = np.maximum.accumulate(opens * np.arange(width), axis=1)
        self.length = max(1, int(self._block_sizes.max(initial=0)))
        self.exists = torch.from_numpy(exists)
        self.index = torch.from_numpy(index)
        self.rank = torch.from_numpy((np.arange(width) - starts) * exists)
        self.sizes = self._by_slot(self._block_sizes)

    def _by_slot(self, by_block: Array) -> Tensor:
        return torch.from_numpy(np.maximum(by_block, 1)).gather(1, self.index)

    def share(self, steps: int, *, one_token_or_more: bool = False) -> Tensor:
        """The part of `steps` that each slot's block gets: as equal as can be, the larger first, and at least one.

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
        return self._by_slot(shares + (has_room & (has_room.cumsum(1) <= left_over)))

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

    def calls(self, steps: Tensor) -> Tensor:
        """The model call of each sequence's j-th reveal, from its step within its block. Empty steps get no call."""
        own, index = steps.numpy(), self.index.numpy()
        calls = np.zeros(index.shape, dtype=np.int64)
        calls[:, 1:] = ((own[:, 1:] != own[:, :-1]) | (index[:, 1:] != index[:, :-1])).cumsum(1)
        return torch.from_numpy(np.where(self.exists.numpy(), calls, -1))


def blocks_of_masks(places: Array, length: int | None) -> Blocks:
    """Every `length` slots. `places` is as in `State`."""
    width = places.shape[1]
    return Blocks(places >= 0, np.arange(width)[None] // (length or max(1, width)))


def _absolute_blocks(places: Array, is_padding: Array, length: int) -> Blocks:
    """Every `length` positions, from the first of each sequence that is not padding."""
    batch, positions = is_padding.shape
    first = np.arange(batch) * positions + np.logical_and.accumulate(is_padding, axis=1).sum(1)
    return Blocks(places >= 0, (places - first[:, None]) // length)


class BlockRule(NamedTuple):
    """`block_length` and `block_align`."""

    length: int | None
    align: Literal["masks", "absolute"]

    def blocks(self, places: Array, padding: Array) -> Blocks:
        """`places` is as in `State`, and `padding` is bool [B, L]."""
        if self.length is None or self.align == "masks":
            return blocks_of_masks(places, self.length)
        return _absolute_blocks(places, padding, self.length)


def checked_block_rule(length: int | None, align: Literal["masks", "absolute"]) -> BlockRule:
    checks.one_of("block_align", align, "masks", "absolute")
    if length is None and align == "absolute":
        raise ValueError("block_align='absolute' needs block_length")
    return BlockRule(None if length is None else checks.integer("block_length", length, 1), align)
