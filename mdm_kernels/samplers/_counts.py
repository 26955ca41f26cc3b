"""How the steps of confidence decoding share out a block's masks."""

import math
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core.devices import CPU
from mdm_kernels._decode.state import Array
from mdm_kernels.samplers._run import Run
from mdm_kernels.schedules import Schedule

CountsName = Literal["equal", "schedule", "cosine", "dream"]

_DREAM_LAST_TIME = 1e-3
_SLACK = 1e-9  # A product that should be whole must not be rounded down to the number below.


def _dream(size: int, steps: int) -> Array:
    """A step from t to s reveals the share 1 - s / t of the masks that are left, rounded down."""
    masks = np.full(steps, size)
    stride = (1 - _DREAM_LAST_TIME) / steps
    left = size
    for step in range(max(0, steps - size), steps):  # Before that, the share is less than one mask.
        left -= int(left * stride / (1 - step * stride) + _SLACK)
        masks[step] = left
    return masks


def _masks_after(counts: CountsName, schedule: Schedule, size: int, steps: int) -> Array:
    """[steps]: how many of a block's masks are left after each step."""
    taken = np.arange(1, steps + 1)
    if counts == "equal":
        masks = size - taken * (size // steps) - np.minimum(taken, size % steps)
    elif counts == "dream":
        masks = _dream(size, steps)
    else:
        times = 1 - torch.arange(steps + 1, dtype=torch.float64, device=CPU) / steps
        rates = torch.sin(math.pi / 2 * times) if counts == "cosine" else schedule.mask_rate(times)
        masks = (size * rates[1:] / rates[0] + _SLACK).long().numpy()
    masks[-1] = 0
    return masks


class Counts:
    """The counts of every block of a run. Blocks with the same size and steps share theirs."""

    def __init__(self, run: Run, counts: CountsName, steps: Tensor) -> None:
        self._blocks = run.blocks
        self._reveals_at_every_step = counts != "dream"
        base = run.blocks.length + 1
        kinds, of_slot = np.unique((steps * base + run.blocks.sizes).numpy(), return_inverse=True)
        self._sizes = (kinds % base).tolist()
        self._masks = [_masks_after(counts, run.schedule, kind % base, kind // base) for kind in kinds.tolist()]
        #: [B, M]: which counts each slot's block has.
        self.kinds = torch.from_numpy(of_slot.reshape(steps.shape))

    def masks_after(self, kinds: Tensor, step: Tensor) -> Tensor:
        """[B]: how many masks blocks of these kinds have after their steps of these numbers."""
        result = np.zeros(len(kinds), dtype=np.int64)
        for kind, masks in enumerate(self._masks):
            result = np.where(kinds.numpy() == kind, masks.take(step.numpy(), mode="clip"), result)
        return torch.from_numpy(result)

    def spread(self) -> Tensor:
        """As `Blocks.spread`. As in MaskGIT, a schedule's steps reveal at least one and leave one for the last."""
        steps_of_reveals = np.zeros((len(self._masks), self._blocks.length), dtype=np.int64)
        for kind, (size, masks) in enumerate(zip(self._sizes, self._masks, strict=True)):
            revealed = size - masks
            if self._reveals_at_every_step:
                taken = np.arange(1, len(masks) + 1)
                revealed[:-1] = revealed[:-1].clip(max=size - 1)
                revealed = taken + np.maximum.accumulate((revealed - taken).clip(min=0))
            steps_of_reveals[kind, :size] = revealed.searchsorted(np.arange(size), side="right")
        return torch.from_numpy(steps_of_reveals)[self.kinds, self._blocks.rank]
