"""The blocks in which each sequence's masks are decoded, and how they share a sampler's steps."""

import torch
from torch import Tensor

from mdm_kernels._core.devices import CPU


class Blocks:
    """Slot j is in block j // length. Tensors are [B, M] over slots, on the CPU."""

    length: int
    """The slots in a full block."""
    exists: Tensor
    """False past the last slot of a sequence that has fewer than M."""
    index: Tensor
    """Each slot's block."""
    sizes: Tensor
    """The number of slots in each slot's block."""

    def __init__(self, exists: Tensor, length: int | None) -> None:
        batch, width = exists.shape
        self.length = max(1, min(length or width, width))
        self.exists = exists
        self.index = (torch.arange(width, device=CPU) // self.length).expand(batch, width)
        self._totals = exists.sum(1, keepdim=True)
        self.sizes = (self._totals - self.index * self.length).clamp(1, self.length)

    def share(self, steps: int, *, one_token_or_more: bool = False) -> Tensor:
        """The part of `steps` that each slot's block gets: as equal as can be, the larger first, and at least one.

        Where each step reveals one token or more, a short last block passes on the steps that it could not use.
        """
        totals = self._totals.clamp(min=1)
        full = (totals - 1) // self.length  # The blocks before the last.
        last = steps // (full + 1)
        if one_token_or_more:
            last = last.minimum(totals - full * self.length)
        each = (steps - last) // full.clamp(min=1)
        larger = (steps - last) % full.clamp(min=1)
        return torch.where(self.index < full, each + (self.index < larger), last).clamp(min=1)

    def spread(self, steps: Tensor | None) -> Tensor:
        """The step, within its block, of each sequence's j-th reveal. A block's `steps` reveal equal numbers.

        The first steps take what is left over. With None, each step reveals one.
        """
        rank = (torch.arange(self.exists.shape[1], device=CPU) % self.length).expand_as(self.exists)
        if steps is None:
            return rank
        each = self.sizes // steps
        larger = self.sizes % steps
        return torch.where(rank < larger * (each + 1), rank // (each + 1), (rank - larger) // each.clamp(min=1))

    def calls(self, steps: Tensor) -> Tensor:
        """The model call of each sequence's j-th reveal, from its step within its block. Empty steps get no call."""
        moves_on = (steps.diff(dim=1) != 0) | (self.index.diff(dim=1) != 0)
        return torch.nn.functional.pad(moves_on.cumsum(1), (1, 0)).masked_fill(~self.exists, -1)
