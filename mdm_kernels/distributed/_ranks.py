"""Exchanges between ranks. A rank whose work fails still takes part, so that all raise and none is left waiting."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._core.params import KEYWORDS, without_repeats

Result = TypeVar("Result")


class _Failure(NamedTuple):
    kind: type[Exception]  # Always built in: the other ranks may be unable to unpickle the real one.
    message: str


def digest(value: object) -> object:
    """A short stand-in for an option, to compare across ranks."""
    if isinstance(value, PerRow):
        return f"{digest(value.values)}, each for {value.rows_per_value:,} rows"
    if not isinstance(value, Tensor):
        return value
    values = without_repeats(value.detach()).cpu()
    values = values.double() if values.is_floating_point() else values
    return f"{list(values.shape)} with hash {hashlib.sha256(values.numpy().tobytes()).hexdigest()[:16]}"


def describe(settings: Settings, draw: DrawOptions) -> dict[str, object]:
    """What must be equal on every rank for a draw. A seed that was not given is not: rank 0's is used."""
    params = {keyword.name: keyword.describe(getattr(settings.params, field)) for field, keyword in KEYWORDS.items()}
    seed = None if draw.get("seed") is None else settings.keys.seed
    others = {"bias": settings.bias, "seed": seed, "offset": settings.keys.offset, "check": settings.check}
    return {name: digest(value) for name, value in (params | others).items()}


def require_equal(descriptions: Sequence[Mapping[str, object]]) -> None:
    for rank, description in enumerate(descriptions):
        for name, value in description.items():
            if value != descriptions[0][name]:
                raise ValueError(
                    f"{name} must be the same on every rank, but rank 0 has {descriptions[0][name]} "
                    f"and rank {rank} has {value}"
                )


class Ranks:
    """A process group, or this process alone if torch.distributed is not in use."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self.group, self.rank, self.size = group, 0, 1
        if dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
            if self.rank < 0:
                raise ValueError(f"rank {dist.get_rank()} is not a member of group")
        elif os.environ.get("WORLD_SIZE", "1") != "1":
            raise RuntimeError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but there is no process group: "
                "call torch.distributed.init_process_group first"
            )

    def gather(self, work: Callable[[], Result]) -> list[Result]:
        """Each rank's result, which is pickled, so its tensors should be on the CPU."""
        if self.size == 1:
            return [work()]
        try:
            result = work()
        except Exception as error:
            self._report(error)
            raise
        return self._results(result)

    def stack(self, work: Callable[[], Tensor], shape: Sequence[int], device: torch.device) -> Tensor:
        """Each rank's float64 tensor of this shape, as [ranks, *shape], in one collective that stays on the device."""
        if self.size == 1:
            return work()[None]
        # The last entry says that the work failed.
        mine = torch.zeros(torch.Size(shape).numel() + 1, dtype=torch.float64, device=device)
        everyone = mine.new_empty(self.size, len(mine))
        try:
            mine[:-1] = work().reshape(-1)
        except Exception as error:
            dist.all_gather(list(everyone), mine.fill_(1), self.group)
            self._report(error)
            raise
        dist.all_gather(list(everyone), mine, self.group)
        if everyone[:, -1].any():
            self._results(None)
        return everyone[:, :-1].reshape(self.size, *shape)

    def broadcast(self, values: Tensor, rank: int) -> None:
        """Overwrite the contiguous `values` with that rank's. They travel as bytes, which every backend takes."""
        source = rank if self.group is None else dist.get_global_rank(self.group, rank)
        dist.broadcast(values.view(torch.uint8), source, self.group)

    def _report(self, error: Exception) -> None:
        kind = next((kind for kind in (ValueError, TypeError) if isinstance(error, kind)), RuntimeError)
        message = f"rank {self.rank} failed with {type(error).__name__}: {error}"
        dist.all_gather_object([None] * self.size, _Failure(kind, message), self.group)

    def _results(self, mine: object) -> list[Any]:
        everyone: list[Any] = [None] * self.size
        dist.all_gather_object(everyone, mine, self.group)
        for result in everyone:
            if isinstance(result, _Failure):
                raise result.kind(result.message)
        return everyone
