"""Calls a denoiser for one run, and asks it for as few rows as it can give."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mdm_kernels._core import checks, sources
from mdm_kernels._core.kernels import Rows
from mdm_kernels._core.sources import Source

Denoiser = Callable[[Tensor, Tensor], Tensor]
"""`(x [B, L], t [B]) -> logits [B, L, V]`, for any B. It may also have
`logits_at(x, t, positions) -> [B, count, V]`."""


class Call(NamedTuple):
    """What one model call is for. A place is b L + l, for position l of sequence b."""

    sequences: Tensor | None  # int64 [b], rising. None is all of them.
    places: Tensor  # int64 [b, K], contiguous: the rows that are wanted of each, padded with -1.
    t: Tensor  # float32 [b].


class ModelCaller:
    """It owns guidance and the logit shift. A `Call`'s tensors are on `home`, and the denoiser's on x's device."""

    def __init__(
        self,
        denoiser: Denoiser,
        x: Tensor,
        home: torch.device,
        *,
        mask_id: int,
        pad_id: int = -1,
        guidance: float = 0.0,
        shift_logits: bool = False,
    ) -> None:
        self._denoiser = denoiser
        self._logits_at = getattr(denoiser, "logits_at", None)
        self._device = x.device
        self._is_home = x.device == home
        self._mask_id = mask_id
        self._guidance = guidance
        self._shifts = shift_logits
        self.time_conditioning = bool(getattr(denoiser, "time_conditioning", True))
        #: Whether a row costs something to get, even if no kernel then reads it.
        self.pays_for_each_row = self._logits_at is not None or guidance != 0

        batch, length = x.shape
        columns = torch.arange(length, device=home)
        self._columns = ((columns - 1).clamp(min=0) if shift_logits else columns).repeat(batch)  # By place.
        self._starts = torch.arange(batch, device=home)[:, None] * length
        self._numbers = torch.arange(0 if self._logits_at is None else batch * length, device=home)
        if guidance:
            self._prompt = ((x != mask_id) & (x != pad_id) & (x >= 0)).to(home)

    def __call__(self, tokens: Tensor, call: Call) -> Source:
        """The rows at `call.places`, given the current `tokens` [B, L]. The denoiser gets a copy of those."""
        sequences, places, t = call
        x = tokens.clone() if sequences is None else tokens.index_select(0, sequences)
        positions = None if self._logits_at is None else self._columns.take(places)
        if self._guidance:
            prompt = self._prompt if sequences is None else self._prompt.index_select(0, sequences)
            x = torch.cat([x, x.masked_fill(prompt, self._mask_id)])
            t = t.repeat(2)
            positions = None if positions is None else positions.repeat(2, 1)
        logits = self._run_model(x, t, positions)

        if positions is not None:
            picks = self._numbers[: places.numel()]
        elif sequences is None and not self._shifts:
            picks = None
        else:
            picks = self._columns.take(places).add_(self._starts[: len(places)])
        rows = Rows(logits, places.numel(), places, picks)
        if not self._guidance:
            return rows
        return sources.followed_by(rows, sources.guided(logits, len(places) * logits.shape[1], self._guidance))

    def _run_model(self, x: Tensor, t: Tensor, positions: Tensor | None) -> Tensor:
        if not self._is_home:
            x = x.to(self._device)
            t = t.to(self._device)
            positions = None if positions is None else positions.to(self._device)
        if self._logits_at is None or positions is None:
            return self._checked("the denoiser's output", x.shape, self._denoiser(x, t))
        return self._checked("the output of logits_at", positions.shape, self._logits_at(x, t, positions))

    def _checked(self, name: str, leading: torch.Size, logits: Tensor) -> Tensor:
        if type(logits) is not Tensor and hasattr(logits, "logits"):
            raise TypeError(f"{name} must be a tensor, got {type(logits).__name__}: return its .logits")
        shape = checks.rows(name, logits, self._device).shape
        if len(shape) != 3 or shape[0] != leading[0] or shape[1] != leading[1]:
            raise ValueError(f"{name} must have shape [{leading[0]}, {leading[1]}, V], got {list(shape)}")
        checks.readable(name, logits)
        return logits
