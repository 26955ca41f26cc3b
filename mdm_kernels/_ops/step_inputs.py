"""Checks of the arguments that the steps share."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import checks, devices, options
from mdm_kernels._core.keywords import PerRow, per_row
from mdm_kernels._core.limits import MAX_COUNT
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._core.params import check_mask_id
from mdm_kernels.schedules import Schedule

Count = int | Sequence[int] | Tensor

_TIME_ROUNDING = 1e-6  # A loop's last `t - dt` is often a hair below 0.


def sequence_settings(draw: DrawOptions, leading: Sequence[int], device: torch.device) -> Settings:
    settings = options.resolve(draw, leading, device)
    if "seed" in draw and math.prod((shape := options.seed_shape(draw))[1:]) != 1:
        raise ValueError(f"seed must be an int or one per sequence, [B], got shape {list(shape)}")
    return settings


def step_settings(
    logits: Tensor, leading: Sequence[int], x: Tensor, mask_id: int | None, draw: DrawOptions
) -> Settings:
    """Check that `logits` is [*leading, V] beside `x`, and resolve the options."""
    device = x.device
    shape = checks.rows("logits", logits, device).shape
    if len(shape) != 3 or shape[0] != leading[0] or shape[1] != leading[1]:
        raise ValueError(f"logits must have shape [{leading[0]}, {leading[1]}, V], got {list(shape)}")
    if mask_id is not None:
        check_mask_id(mask_id, shape[2])
    return sequence_settings(draw, leading, device)


def counts(count: Count, x: Tensor) -> tuple[int | PerRow, int | None]:
    """The count of each sequence, and the largest. That is None if looking would mean waiting."""
    if type(count) is int or not isinstance(count, (Tensor, list, tuple, np.ndarray)):
        count = checks.integer("count", count, 0, MAX_COUNT)
        return count, count
    if isinstance(count, Tensor):
        each = checks.integers("count", checks.option_tensor("count", count, x.device))
        listed = each.reshape(-1).tolist() if each.dim() <= 1 and devices.can_look_at(each) else None
    else:
        listed = list(count)
    if listed is not None:
        listed = [checks.integer("count", value, 0, MAX_COUNT) for value in listed]
    if not isinstance(count, Tensor):
        assert listed is not None
        each = devices.listed("count", listed, torch.int64, x.device)
    if each.dim():
        checks.shaped("count", each, x.shape[:1])
    return per_row("count", each, x.shape[:1]), None if listed is None else max([0, *listed])


def times(name: str, value: float | Tensor, x: Tensor) -> Tensor:
    """A time in [0, 1] for each sequence, as float64 [B]."""
    device = devices.with_float64(x.device)
    if not isinstance(value, Tensor):
        value = checks.number(name, value, -_TIME_ROUNDING, 1 + _TIME_ROUNDING)
        if devices.is_symbolic(value):
            return devices.filled(value, x.shape[:1], device).clamp(0, 1)
        return devices.filled(min(max(value, 0.0), 1.0), x.shape[:1], device)
    checks.reals(name, checks.tensor(name, value, x.device if value.dim() else None))
    each = checks.over_leading(name, value.detach(), x.shape[:1]).to(device, non_blocking=x.is_cuda).double()
    clamped = each.clamp(0, 1)
    if devices.can_look_at(each) and not ((each - clamped).abs() <= _TIME_ROUNDING).all():
        raise ValueError(f"{name} must be in [0, 1], got {value}")
    return clamped.expand(x.shape[0])


def interval(t: float | Tensor, s: float | Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The `times` at which a step starts and ends."""
    start = times("t", t, x)
    end = times("s", s, x)
    are_numbers = not isinstance(t, Tensor) and not isinstance(s, Tensor)
    if s > t if are_numbers else devices.can_look_at(start) and (end > start).any():
        raise ValueError(f"time runs backwards in sampling, so s must be at most t, got t={t} and s={s}")
    return start, end


def schedule(value: object) -> Schedule:
    if not isinstance(value, Schedule):
        raise TypeError(f"schedule must be a Schedule, such as mdm_kernels.schedules.Linear(), got {value!r}")
    return value


def mask_rates(value: object, at: Tensor) -> Tensor:
    """float64 [B], whatever a user's schedule returns."""
    rates = checks.tensor("the schedule's mask rate", schedule(value).mask_rate(at), at.device)
    if rates.dtype == torch.float64 and rates.shape == at.shape:
        return rates
    return rates.double().expand(at.shape)


def by_place(values: Tensor, x: Tensor) -> Tensor:
    """[B L], from one value for each sequence."""
    return values[:, None].expand(x.shape).reshape(-1)


def may_change(x: Tensor, vocabulary: int, given: Tensor | None) -> Tensor:
    """bool [B, L]: the positions that a step without a mask works on."""
    is_token = (x >= 0) & (x < vocabulary)
    return is_token if given is None else is_token & ~given


def written(x: Tensor, tokens: Tensor) -> Tensor:
    """A new x with `tokens` [B L] in it, except where they are -1."""
    return torch.where(tokens >= 0, tokens, x.reshape(-1)).view(x.shape)


def copy_of(x: Tensor) -> Tensor:
    """The tokens that a step writes on and returns."""
    return x.clone(memory_format=torch.contiguous_format)


def fake_step(logits: Tensor, x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)
