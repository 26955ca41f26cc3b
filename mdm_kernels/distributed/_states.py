"""A denoiser whose calls are shared among ranks. All of them run one loop, and each computes some of its states."""

import functools
import zlib
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core.limits import DTYPES
from mdm_kernels._decode.caches import Cache, Span
from mdm_kernels._decode.model import Denoiser, checked_logits, facts_of
from mdm_kernels._decode.record import Generation
from mdm_kernels.distributed._ranks import Ranks

_OUTPUT = "the denoiser's output"
_NO_LOGITS = (0, 0)  # In place of V and the index of a dtype.


def _fingerprint(*tensors: Tensor) -> int:
    return zlib.crc32(b"".join(repr(one.shape).encode() + one.cpu().numpy().tobytes() for one in tensors))


def _raise(error: Exception) -> NoReturn:
    raise error


class _Lockstep:
    """Ranks meet in every model call and at the end of a run, always with a message of one shape.

    So a rank that fails anywhere can go to the next meeting, whichever that is for the others, and tell them.
    """

    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        self._ranks = ranks
        self._device = device
        self._is_expected = True  # False once a meeting has failed, since every rank then raises.

    def meet(self, work: Callable[[], tuple[int, int, int]]) -> list[tuple[int, int]]:
        """`work` gives a fingerprint, which must be the same on every rank, and two numbers for the others."""
        self._is_expected = False
        messages = self._ranks.stack(lambda: torch.tensor(work(), device=self._device), (3,), self._device).tolist()
        for rank, message in enumerate(messages):
            if message[0] != messages[0][0]:
                raise RuntimeError(
                    f"ranks 0 and {rank} have come to different states. With split='states', "
                    "every rank needs the same kind of denoiser, and a process and a sampler that act alike"
                )
        self._is_expected = True
        return [(int(first), int(second)) for _, first, second in messages]

    def run(self, work: Callable[[], Generation]) -> Generation:
        try:
            result = work()
        except Exception as error:
            if self._is_expected:
                self.meet(functools.partial(_raise, error))
            raise
        self.meet(lambda: (_fingerprint(result.tokens), *_NO_LOGITS))
        return result


class _Exchange:
    """One model call. Rank r computes the states [bounds[r], bounds[r + 1]), and every rank gets all their rows."""

    _rows: Tensor  # [distinct, V].

    def __init__(self, ranks: Ranks, x: Tensor, positions: Tensor) -> None:
        self._ranks = ranks
        self._positions = positions
        self._fingerprint = _fingerprint(x, positions)
        bounds = [-(-len(x) * rank // ranks.size) for rank in range(ranks.size + 1)]
        self.share = slice(bounds[ranks.rank], bounds[ranks.rank + 1])
        # A state that needs fewer rows than another is padded with one position, which is sent once.
        self._is_distinct = positions.diff(prepend=positions[:, :1] - 1) != 0
        rows_before = [0, *self._is_distinct.sum(1).cumsum(0).tolist()]
        self._sizes = np.diff([rows_before[bound] for bound in bounds]).tolist()
        self._mine: Tensor | None = None

    def logits(self, lockstep: _Lockstep, compute: Callable[[slice], Tensor]) -> Tensor:
        """[b, count, V]. All that can fail on one rank comes before a meeting, the room for the rows included."""
        formats = lockstep.meet(lambda: self._compute(compute))
        lockstep.meet(lambda: self._make_room(formats))
        for rank, part in enumerate(self._rows.split(self._sizes)):
            if len(part):
                self._ranks.broadcast(part, rank)
        return self._rows[self._is_distinct.flatten().cumsum(0).view_as(self._positions) - 1]

    def _compute(self, compute: Callable[[slice], Tensor]) -> tuple[int, int, int]:
        own = self._positions[self.share]
        if not len(own):
            return self._fingerprint, *_NO_LOGITS
        self._mine = checked_logits(_OUTPUT, compute(self.share), own.shape, own.device)[self._is_distinct[self.share]]
        return self._fingerprint, self._mine.shape[1], DTYPES.index(self._mine.dtype)

    def _make_room(self, formats: list[tuple[int, int]]) -> tuple[int, int, int]:
        vocabulary, dtype = formats[0]  # Rank 0 always has a state.
        for rank, other in enumerate(formats):
            if other not in (formats[0], _NO_LOGITS):
                raise ValueError(
                    f"the denoiser's output must be alike on every rank, but rank 0 has V = {vocabulary:,} in "
                    f"{DTYPES[dtype]} and rank {rank} has V = {other[0]:,} in {DTYPES[other[1]]}"
                )
        self._rows = self._positions.new_empty(sum(self._sizes), vocabulary, dtype=DTYPES[dtype])
        if self._mine is not None:
            self._rows.split(self._sizes)[self._ranks.rank].copy_(self._mine)
        return self._fingerprint, *_NO_LOGITS


class SharedDenoiser:
    """Stands in for this rank's denoiser, inside `run`."""

    def __init__(self, denoiser: Denoiser, ranks: Ranks, device: torch.device, cache: object, shared: set[str]) -> None:
        """`cache` is that of `generate`. `shared` names the denoiser's keywords that have no row for each state."""
        self._denoiser = denoiser
        self._ranks = ranks
        self._cache = cache
        self._shared = shared
        self._lockstep = _Lockstep(ranks, device)
        self.facts = facts_of(denoiser)
        self.time_conditioning = getattr(denoiser, "time_conditioning", True)

    def run(self, work: Callable[[], Generation]) -> Generation:
        """If `work` raises on any rank, this does on all."""
        return self._lockstep.run(work)

    def __call__(self, x: Tensor, t: Tensor, **keywords: Any) -> Tensor:
        return self.logits_at(x, t, torch.arange(x.shape[1], device=x.device).expand_as(x), **keywords)

    def logits_at(self, x: Tensor, t: Tensor, positions: Tensor, **keywords: Any) -> Tensor:
        own = getattr(self._denoiser, "logits_at", self._logits_of_whole_pass)
        return self._exchanged(
            lambda share: own(x[share], t[share], positions[share], **self._own(keywords, share)), x, positions
        )

    def new_cache(self, kind: str | None, rows: int, length: int) -> Callable[..., Tensor] | None:
        """Each rank has its own, which catches up on a row when it next gets one of its states."""
        own = Cache.open(self._denoiser, self._cache, rows, length)
        if own is None:
            return None

        def cache(x: Tensor, t: Tensor, positions: Tensor, span: Span, **keywords: Any) -> Tensor:
            window = torch.stack([span.start, span.end - 1], 1).to(x.device)

            def compute(share: slice) -> Tensor:
                parts = (x[share], t[share], positions[share], window[share], span.row[share].numpy())
                return own(*parts, **self._own(keywords, share))

            return self._exchanged(compute, x, positions)

        return cache

    def _exchanged(self, compute: Callable[[slice], Tensor], x: Tensor, positions: Tensor) -> Tensor:
        return _Exchange(self._ranks, x, positions).logits(self._lockstep, compute)

    def _own(self, keywords: dict[str, Any], share: slice) -> dict[str, Any]:
        return {name: value if name in self._shared else value[share] for name, value in keywords.items()}

    def _logits_of_whole_pass(self, x: Tensor, t: Tensor, positions: Tensor, **keywords: Any) -> Tensor:
        logits = checked_logits(_OUTPUT, self._denoiser(x, t, **keywords), x.shape, x.device)
        return logits[torch.arange(len(x), device=x.device)[:, None], positions]
