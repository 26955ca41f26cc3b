"""The reveal order of samplers that can plan it before any model call.

Each mask gets a uniform level, and is masked while the mask rate is above that share of its starting value. The masks
of a block are thus revealed from the top level down, whatever the network says.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mdm_kernels.samplers._run import Run


class Levels(NamedTuple):
    slots: Tensor  # [B, M]: the slots in the order of their reveal, block by block.
    levels: Tensor  # [B, M], in that order.

    def by_slot(self, values: Tensor) -> Tensor:
        """From the order of reveal to that of slots."""
        return torch.empty_like(values).scatter_(1, self.slots, values)


def draw_levels(run: Run) -> Levels:
    levels, slots = run.uniforms().masked_fill(~run.blocks.exists, -1).sort(dim=1, descending=True, stable=True)
    if run.blocks.index[:, -1].any():
        by_block = run.blocks.index.gather(1, slots).argsort(dim=1, stable=True)
        slots = slots.gather(1, by_block)
        levels = levels.gather(1, by_block)
    return Levels(slots, levels.clamp(min=0))


def in_window(values: Tensor, window: Tensor) -> Tensor:
    """[B]: the value that a sequence's window has in `values` >= 0, which is the same all over a block."""
    return (values * window).amax(1)
