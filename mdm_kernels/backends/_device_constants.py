"""Small read-only tensors that GPU kernels need, made without waiting for the device."""

import functools
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from mdm_kernels._core.kernels import RunIds

Rest = ParamSpec("Rest")
Converted = TypeVar("Converted")


def once_for_a_run(
    convert: Callable[Concatenate[Sequence[int], Rest], Converted],
) -> Callable[Concatenate[Sequence[int], Rest], Converted]:
    """Keep what `convert(ids, ...)` makes of `RunIds`."""

    def kept(ids: Sequence[int], /, *rest: Rest.args, **named: Rest.kwargs) -> Converted:
        if not isinstance(ids, RunIds):
            return convert(ids, *rest, **named)
        if ids.converted is None:
            ids.converted = convert(ids, *rest, **named)
        return cast(Converted, ids.converted)

    return kept


def _runs(ids: tuple[int, ...]) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    for token in ids:
        if runs and runs[-1][1] == token:
            runs[-1] = (runs[-1][0], token + 1)
        else:
            runs.append((token, token + 1))
    return runs


@functools.lru_cache(maxsize=256)
def _on_host(ids: tuple[int, ...], pinned: bool) -> Tensor:
    host = torch.tensor(ids, dtype=torch.int32, device="cpu")
    return host.pin_memory() if pinned else host


def id_list(ids: tuple[int, ...], device: torch.device) -> Tensor:
    """`ids` as an int32 tensor on `device`, for use on its current stream.

    Nothing is cached on a GPU: torch.compile's CUDA graphs refuse a tensor that outlives the call that made it.
    """
    if device.type != "cuda":
        return _on_host(ids, False)
    if ids and torch.cuda.is_current_stream_capturing():
        # A graph outlives the host's cache, so it builds its own tensor on each replay.
        return torch.cat([torch.arange(*run, dtype=torch.int32, device=device) for run in _runs(ids)])
    return _on_host(ids, True).to(device, non_blocking=True)
