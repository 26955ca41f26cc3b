"""The second-order forms of first hitting. Each takes the plan of the first-order one, and makes no extra call."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mdm_kernels._core import devices
from mdm_kernels.samplers._levels import in_window
from mdm_kernels.samplers._run import Run


class _Earlier(NamedTuple):
    """What the call before gave for the slots that this one reveals."""

    logits: Tensor  # [n, V].
    row_of_slot: Tensor  # [B, M]; -1 where there is none.
    t: Tensor  # [B].


def _continue_line(earlier: Tensor, row_of_slot: Tensor, slopes: Tensor, logits: Tensor, slots: Tensor) -> Tensor:
    slope = slopes[slots, None]
    now = logits.softmax(-1)
    before = earlier[row_of_slot[slots]].double().softmax(-1)
    return torch.where(slope > 0, (now + slope * (now - before)).clamp(min=0).log(), logits)


def _calls_until_all_stop(run: Run, calls: Tensor) -> Iterator[int]:
    return itertools.takewhile(lambda _: bool(run.masked.any()), range(int(calls.max()) + 1))


def extrapolate(run: Run, calls: Tensor, times: Tensor) -> None:
    """Each call also fetches the rows that the next will reveal, which then has two points of their line."""
    earlier = None
    for call in _calls_until_all_stop(run, calls):
        chosen = calls == call
        coming = (calls == call + 1) & run.window()
        t = (times * chosen).amax(1)
        with run.predict(chosen | coming, t) as prediction:
            row_of_slot = torch.where(coming, coming.view(-1).cumsum(0).view_as(coming) - 1, -1)
            current = _Earlier(prediction.logits(coming), row_of_slot, t) if coming.any() else None
            if earlier is not None:
                span = (earlier.t - t)[:, None]
                slopes = torch.where((earlier.row_of_slot >= 0) & (span > 0), (t[:, None] - times) / span, 0.0)
                tables = [earlier.row_of_slot.view(-1).numpy(), slopes.view(-1).numpy()]
                on_device = devices.upload_together(tables, earlier.logits.device)
                prediction.transform(functools.partial(_continue_line, earlier.logits, *on_device))
            prediction.reveal(chosen)
        earlier = current


def predict_and_correct(run: Run, calls: Tensor, times: Tensor) -> None:
    """Rewind the step before, then choose its positions and this step's afresh.

    The network has seen the rewound tokens, so its answer at their positions is those tokens: one that is chosen again
    stays, and the others are masked again.
    """
    predicted = torch.zeros_like(run.masked)
    for call in _calls_until_all_stop(run, calls):
        planned = calls == call
        window = run.window()
        predicted &= run.blocks.index == in_window(run.blocks.index, window)[:, None]
        predicted &= window.any(1, keepdim=True)
        keys = run.uniforms(1 + call).masked_fill(~(window | predicted), 2)
        rank = keys.argsort(dim=1, stable=True).argsort(dim=1)
        redone = predicted.sum(1, keepdim=True)
        chosen = rank < redone + planned.sum(1, keepdim=True)
        with run.predict(chosen & ~predicted, (times * planned).amax(1)) as prediction:
            run.remask(predicted & ~chosen)
            prediction.reveal()
        predicted = chosen & (rank >= redone)
