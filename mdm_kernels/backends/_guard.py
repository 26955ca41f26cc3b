"""Checks a GPU backend against the reference, in the middle of a user's program and without disturbing it."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from mdm_kernels._core.kernels import Backend
from mdm_kernels.backends._cases import kernel_cases
from mdm_kernels.backends._reference import Reference


@contextlib.contextmanager
def _aside(device: torch.device) -> Iterator[None]:
    """On a stream of its own, the check neither waits for the user's work nor holds it up."""
    sync_debug_mode = torch.cuda.get_sync_debug_mode()
    with contextlib.ExitStack() as stack:
        if sync_debug_mode:  # It would turn the check's waits into errors, and those would condemn the backend.
            torch.cuda.set_sync_debug_mode(0)
            stack.callback(torch.cuda.set_sync_debug_mode, sync_debug_mode)
        stack.enter_context(torch.cuda.stream(torch.cuda.Stream(device)))
        yield


@functools.cache
def _wanted(name: str) -> list[Tensor]:
    return kernel_cases()[name].run(Reference())


def fault(backend: Backend, device: torch.device) -> str | None:
    """The first case that `backend` gets wrong or crashes on, and how. None if it passes them all."""
    with _aside(device) if device.type == "cuda" else contextlib.nullcontext():
        for name, case in kernel_cases().items():
            wanted = _wanted(name)
            try:
                difference = case.difference(case.to(device).run(backend), wanted)
            except torch.OutOfMemoryError:
                raise  # That says nothing of the backend, which the next call will check again.
            except Exception as error:  # A compiler or a driver can raise anything.
                difference = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            if difference:
                return f"{name}: {difference}"
    return None
