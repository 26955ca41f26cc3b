"""What the samplers that look at every call's output share."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from mdm_kernels._core.devices import CPU
from mdm_kernels.samplers._prediction import Prediction, ScoresName, Stats
from mdm_kernels.samplers._run import Run


class Walk:
    """Takes each sequence through its blocks, one step for each model call.

    A sequence is in every call until it is finished, so `call` numbers its random choices alike in any batch.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._block = torch.zeros(len(run.masked), dtype=torch.int64, device=CPU)
        self.call = 0
        #: [B]: the steps that the current block has had.
        self.step = torch.zeros_like(self._block)
        #: The slots of each unfinished sequence's current block.
        self.slots = self._current_slots()

    def _current_slots(self) -> Tensor:
        blocks = self._run.blocks
        return blocks.exists & (blocks.index == self._block[:, None]) & ~self._run.stopped[:, None]

    def of_block(self, values: Tensor) -> Tensor:
        """[B], from `values` [B, M] that are the same all over a block."""
        return values.gather(1, self.slots.byte().argmax(1, keepdim=True))[:, 0]

    def masks(self) -> Tensor:
        return self.slots & self._run.masked

    def advance(self, ends_block: Tensor) -> None:
        self.call += 1
        self._block = self._block + ends_block
        self.step = (self.step + 1).masked_fill(ends_block, 0)
        self.slots = self._current_slots()


def settled(prediction: Prediction, slots: Tensor, scores: ScoresName, is_close: Callable[[Stats], Tensor]) -> Stats:
    """A fast read of these slots. Those that `is_close` flags, as a decision hangs on them, get float64's numbers."""
    rough = prediction.stats(slots, scores=scores, exact=False)
    close = slots & is_close(rough)
    if not close.any():
        return rough
    exact = prediction.stats(close, scores=scores)
    names = (field.name for field in dataclasses.fields(Stats))
    return Stats(**{name: getattr(exact, name).where(close, getattr(rough, name)) for name in names})


def time_with_masks(run: Run, left: Tensor, sizes: Tensor) -> Tensor:
    """The time at which the mask rate is a block's share of masks left."""
    first_rate = run.schedule.mask_rate(torch.ones((), dtype=torch.float64, device=CPU))
    return run.schedule.time_at(first_rate * left / sizes)
