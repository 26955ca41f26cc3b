"""Where and when first hitting next reveals, for networks that need the time before they give logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from mdm_kernels._core import checks, rng
from mdm_kernels._core.kernels import Backend, Choice
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.limits import MAX_COUNT
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._core.runner import random_words
from mdm_kernels._ops import step_inputs
from mdm_kernels._ops.registration import operator
from mdm_kernels._ops.step_inputs import Count
from mdm_kernels.schedules import Linear, Schedule

_MOST_PADDING = 2**24


class Hit(NamedTuple):
    """The next reveals of each sequence, in order."""

    positions: Tensor
    """int64 [B, count], padded with -1."""
    times: Tensor
    """[B, count], falling. Padding repeats the time before it, so `times[:, -1]` is always where to go on from."""


def _fake_hit(x: Tensor, mask_id: int, counts: int | PerRow, width: int) -> tuple[Tensor, Tensor]:
    return x.new_empty((x.shape[0], width)), x.new_empty((x.shape[0], width), dtype=torch.float64)


@operator(_fake_hit)
def _first_hit(
    backend: Backend, settings: Settings, x: Tensor, mask_id: int, counts: int | PerRow, width: int
) -> tuple[Tensor, Tensor]:
    """The positions, and the factor by which the mask rate has fallen at each."""
    batch, length = x.shape
    if batch * (width - length) > _MOST_PADDING:
        raise ValueError(f"count is {width:,}, but no sequence has more than L = {length:,} masks: lower it to that")
    positions = x.new_full((batch, width), -1)
    falls = torch.zeros_like(positions, dtype=torch.float64)
    reach = min(width, length)
    if batch and reach:
        places = backend.choose(Choice(x.contiguous(), mask_id, counts, reach), settings.keys)
        starts = torch.arange(0, batch * length, length, device=x.device)
        positions[:, :reach] = (places - starts[:, None]).clamp(min=-1)
        turns = torch.arange(reach, device=x.device).expand(batch, reach)
        keys = settings.keys._replace(ids=starts.repeat_interleave(reach))
        u = rng.uniform(random_words(backend, keys, rng.Purpose.TIME, turns))
        masks_left = (x == mask_id).sum(1, keepdim=True) - turns
        falls[:, :reach] = (torch.log1p(-u) / masks_left).masked_fill(places < 0, 0)
    return positions, falls.cumsum(1).exp()


def first_hit(
    x: Tensor,
    t: float | Tensor,
    *,
    mask_id: int,
    count: Count = 1,
    schedule: Schedule = Linear(),
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
    generator: torch.Generator | None = None,
    backend: str = "auto",
) -> Hit:
    """Where and when the next `count` masks of each sequence are revealed, from time `t` (a number or [B]).

    For a time-conditioned network: call it at `times[:, 0]`, then pass `positions` and their logits to `unmask`. With
    one seed and offset, the two give what `first_hitting_step` does. Times have the dtype of `t`, or else float64.
    A `count` tensor on a GPU makes this wait for the device, since the shape of the result depends on it.

    >>> first_hit(torch.tensor([[5, 9, 5]]), 1.0, mask_id=9, count=2).positions
    tensor([[ 1, -1]])
    """
    x = checks.sequences(x)
    mask_id = checks.integer("mask_id", mask_id, 0)
    start = step_inputs.times("t", t, x)[:, None]
    schedule = step_inputs.schedule(schedule)
    counts, width = step_inputs.counts(count, x)
    if width is None:
        assert isinstance(counts, PerRow)
        width = int(torch.cat([counts.values, counts.values.new_zeros(1)]).max().clamp(max=MAX_COUNT).item())
    draw: DrawOptions = {"seed": seed, "offset": offset, "generator": generator, "check": False, "backend": backend}
    positions, fall = _first_hit(step_inputs.sequence_settings(draw, x.shape, x.device), x, mask_id, counts, width)
    times = torch.where(
        (positions < 0).all(1, keepdim=True).to(start.device),
        start,
        schedule.time_at(schedule.mask_rate(start) * fall.to(start.device)).minimum(start),
    )
    dtype = t.dtype if isinstance(t, Tensor) and t.is_floating_point() else fall.dtype
    return Hit(positions, times.to(dtype).to(x.device))
