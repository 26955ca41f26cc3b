"""The tokens of one run with their record, and what the host knows of them without looking."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mdm_kernels._core import checks, devices
from mdm_kernels._core.kernels import Canvas

Array = NDArray[Any]


def left_aligned(flags: Array, values: Array | None = None) -> Array:
    """[n, most]: the columns of each row's set flags, or `values` there, in order and padded with -1."""
    counts = flags.sum(1)
    kept = np.arange(counts.max(initial=0)) < counts[:, None]
    result = np.full(kept.shape, -1)
    result[kept] = flags.nonzero()[1] if values is None else values[flags]
    return result


class Progress(NamedTuple):
    """How far the sequences of one call have come: [b] each."""

    sequences: Array
    done: Array  # The slots that are revealed.
    first: Array  # A slot in the leftmost block that may still change.
    last: Array  # A slot in the rightmost block that is asked for.
    share: Array | None = None  # What a temperature function gets, if not the share of slots that are revealed.


class State:
    """Slot j of a sequence is its j-th mask at the start. Arrays are [B, M] over slots; tensors are [B, L]."""

    def __init__(self, x: Tensor, mask_id: int, home: torch.device) -> None:
        self.device = x.device  # The caller's and the denoiser's.
        self.home = home  # The kernels'.
        self.mask_id = mask_id
        self.tokens = checks.option_tensor("x", x, x.device).to(home, memory_format=torch.contiguous_format, copy=True)
        checks.readable("x", self.tokens)  # Inside a torch.func transform, even a new tensor is wrapped.
        self.order = torch.full_like(self.tokens, -1)
        self.logprobs = torch.zeros_like(self.tokens, dtype=torch.float64)
        self.length = x.shape[1]
        self.calls = 0  # Steps, which number the random keys and `order`.
        self.model_calls = 0  # Fewer, with lookahead.

        self.start = devices.download(self.tokens).copy()  # [B, L].
        is_mask = self.start == mask_id
        self.places = left_aligned(is_mask, np.arange(is_mask.size).reshape(is_mask.shape))  # -1 past the last slot.
        #: Loops that choose on the device bring it up to date at their end.
        self.masked = self.places >= 0
        self.stopped = np.zeros(len(self.places), dtype=bool)
        self.totals = self.masked.sum(1)
        self.total = int(self.totals.sum())
        self.remaining = self.total

    @functools.cached_property
    def generated(self) -> Tensor:
        """bool [B, L]: the positions that have a slot."""
        flags = np.zeros(self.tokens.shape, dtype=bool)
        flags.reshape(-1)[self.places[self.places >= 0]] = True
        return devices.upload(flags, self.home)

    def by_slot(self, values: Tensor) -> Array:
        """A copy of [B, L] as [B, M], with -1 past the last slot. This waits for the device."""
        return np.where(self.places >= 0, devices.download(values).reshape(-1)[self.places], -1)

    def progress(self, slots: Array) -> Progress:
        """Of a call for these slots, which are b M + j and rising. It goes by `masked`."""
        sequences, own_slots = np.divmod(slots, self.places.shape[1])
        is_last = np.append(sequences[1:] != sequences[:-1], True)
        sequences = sequences[is_last]
        masked = self.masked[sequences]
        return Progress(sequences, self.totals[sequences] - masked.sum(1), masked.argmax(1), own_slots[is_last])

    def canvas(self) -> Canvas:
        """For the call under way."""
        return Canvas(self.tokens, self.mask_id, self.logprobs, self.order, self.calls)

    def remask(self, slots: Array) -> None:
        """The record of those slots stays until they are revealed again, which replaces it."""
        slots = slots & (self.places >= 0) & ~self.masked & ~self.stopped[:, None]
        places = self.places[slots]
        if len(places):
            self.masked |= slots
            self.remaining += len(places)
            self.tokens.view(-1).index_fill_(0, devices.upload(places, self.home), self.mask_id)

    def write(self, slots: Array, tokens: Array, logprobs: Array) -> None:
        """Put `tokens` at these slots, as of the call under way. All three are [B, M]."""
        if not slots.any():
            return
        places, new, scores = devices.upload_together([self.places[slots], tokens[slots], logprobs[slots]], self.home)
        self.tokens.view(-1).index_copy_(0, places, new)
        self.order.view(-1).index_fill_(0, places, self.calls)
        before = self.logprobs.take(places)
        self.logprobs.view(-1).index_copy_(0, places, before.where(before.isnan(), scores))  # NaN marks an invalid row.
        self.mark_revealed(slots)

    def mark_revealed(self, slots: Array) -> None:
        self.remaining -= int((slots & self.masked).sum())
        self.masked &= ~slots

    def name(self, place: int) -> str:
        sequence, position = divmod(place, self.length)
        return f"the denoiser's row for position {position} of sequence {sequence}"

    def masks_left(self) -> int:
        """A sampler can overwrite `masked`, so the tokens decide. It waits only if some seem to be left."""
        return int((self.tokens == self.mask_id).sum()) if self.remaining or self.masked.any() else 0

    def refuse_invalid_rows(self) -> None:
        """Raise for any that a kernel has met. This waits for the device."""
        for place in self.logprobs.view(-1).isnan().nonzero()[:1, 0].tolist():
            raise ValueError(
                f"{self.name(place)} held NaN or +inf, had nothing left to draw, or had an option out of range; "
                "check=True stops at once and says which"
            )
