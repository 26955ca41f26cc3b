"""The time that the denoiser was given when each token of a run was revealed. A `Generation` does not record it."""

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core.devices import CPU
from mdm_kernels._core.options import DrawOptions, on_host
from mdm_kernels._decode.blocks import BlockRule
from mdm_kernels._decode.processing import At
from mdm_kernels._decode.state import Array
from mdm_kernels._generate import generate
from mdm_kernels._scoring.inputs import first_place
from mdm_kernels._scoring.record import Record
from mdm_kernels.samplers import Sampler
from mdm_kernels.schedules import Schedule

_IF_TIME_FREE = "If the denoiser ignores t, set its time_conditioning = False"
_HIGH = 1e3
_MASK = 2  # Of a rehearsal, whose vocabulary is 0 and 1.


def by_masks_left(record: Record, schedule: Schedule) -> Array:
    """[B, L], as `Confidence` has them: the mask rate is the block's share of masks left."""
    blocks = record.blocks
    first_rate = schedule.mask_rate(torch.ones((), dtype=torch.float64, device=CPU))
    by_slot = schedule.time_at(first_rate * (blocks.sizes - blocks.rank) / blocks.sizes).numpy()
    times = np.zeros(record.tokens.shape)
    times[record.kept] = by_slot[record.kept.nonzero()[0], record.revealed_before()[record.kept]]
    return times


def by_rehearsal(
    record: Record, padding: Array, sampler: Sampler, schedule: Schedule, rule: BlockRule, draw: DrawOptions
) -> Array:
    """[B, L], from running the sampler again, with its seed, on a stand-in for the denoiser.

    A sampler may go by the rows, as SEDD does. So a row has a high and certain score at its own step, and none before.
    """
    if draw.get("seed") is None:
        raise ValueError(f"to find the times of {type(sampler).__name__}, replay needs the run's seed. {_IF_TIME_FREE}")
    times = torch.zeros(record.tokens.shape, dtype=torch.float64, device=CPU)
    order = torch.from_numpy(record.order)

    def show_time(x: Tensor, t: Tensor) -> Tensor:
        return t[:, None, None].expand(*x.shape, _MASK)

    def note_time(rows: Tensor, at: At) -> Tensor:
        times[at.sequence, at.position] = rows[:, 0]
        is_due = order[at.sequence, at.position] == at.call
        return torch.where(is_due[:, None], rows.new_tensor([_HIGH, 0.0]), -_HIGH)

    rehearsed = generate(
        show_time,
        torch.from_numpy(np.where(record.generated, _MASK, np.where(padding, -1, 0))),
        mask_id=_MASK,
        sampler=sampler,
        schedule=schedule,
        block_length=rule.length,
        block_align=rule.align,
        process=note_time,
        seed=on_host(draw["seed"]),
        offset=on_host(draw.get("offset", 0)),
    )
    if (differs := record.kept & (rehearsed.order.numpy() != record.order)).any():
        raise ValueError(
            f"the run's times cannot be rebuilt: with this seed, schedule and blocks, {sampler!r} reveals "
            f"{first_place(differs)} at another step. Pass the run's own, unless its steps depended on the logits. "
            f"{_IF_TIME_FREE}"
        )
    return times.numpy()
