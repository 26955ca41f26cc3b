"""How many masks each call of confidence decoding must reveal, and how much noise its ranks get."""

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import devices
from mdm_kernels._core.ranks import Noise
from mdm_kernels._decode.blocks import Blocks
from mdm_kernels._decode.state import Array

Done = tuple[Array, Array]
"""Sequences, and how many slots each has revealed: an index into [B, M]."""


class Quotas:
    def __init__(self, blocks: Blocks, steps: Tensor, spread: Tensor | None) -> None:
        """Each block has at most its `steps`. They reveal equal shares, or else as `spread` says; see `Blocks`."""
        self._blocks = blocks
        self._steps = steps.numpy()
        self._spread = spread
        self._rest = None if spread is None else _rest_of_call(self.calls())

    def calls(self) -> Array:
        """The call of each sequence's j-th reveal, if none reveals more than it must."""
        spread = self._blocks.spread(torch.from_numpy(self._steps)) if self._spread is None else self._spread
        return self._blocks.calls(spread).numpy()

    def least(self, done: Done, left: Array, spent: Array) -> Array:
        """For blocks that have `left` masks after `spent` calls."""
        if self._rest is not None:
            return self._rest[done]
        return -(-left // np.maximum(self._steps[done] - spent, 1))


def _rest_of_call(calls: Array) -> Array:
    """How many reveals, from the j-th on, share its call."""
    numbers = np.arange(calls.shape[1])
    is_last = np.diff(calls, append=-2) != 0
    ends = np.minimum.accumulate(np.where(is_last, numbers, len(numbers))[:, ::-1], axis=1)[:, ::-1]
    return ends + 1 - numbers


def noise_at(noise: Noise | None, done: Done, home: torch.device) -> Noise | None:
    """That of one call, from a run's, whose scale is [B, M] on the CPU."""
    return None if noise is None else noise._replace(scale=devices.upload(noise.scale.numpy()[done], home))
