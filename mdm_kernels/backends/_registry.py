"""Finds the backend for a call."""

import functools
import importlib
import os
import threading
import warnings

import torch

from mdm_kernels._core import devices
from mdm_kernels._core.kernels import Backend, Unavailable

#: name -> (module, class), imported on first use.
SOURCES = {
    "cpu": ("mdm_kernels.backends._cpu", "Cpu"),
    "cuda": ("mdm_kernels.backends._cuda", "Cuda"),
    "triton": ("mdm_kernels.backends._triton", "Triton"),
    "reference": ("mdm_kernels.backends._reference", "Reference"),
}
#: These serve every device, by copying the rows that they need.
_ON_HOST = ("cpu", "reference")

_selected: dict[tuple[str, torch.device], Backend] = {}
#: (name, the GPU's index) -> what the guard found wrong, or None if it passed. One that is unchecked has no entry.
_faults: dict[tuple[str, int], str | None] = {}
_guard_lock = threading.Lock()


@functools.cache
def load(name: str) -> Backend | str:
    """The backend, or why there is none."""
    module, attribute = SOURCES[name]
    try:
        backend: Backend = getattr(importlib.import_module(module), attribute)()
    except (Unavailable, ImportError) as error:
        return str(error)
    return backend


def problem(name: str, device: torch.device) -> str | None:
    """Why the named backend cannot serve `device`, or None if it can."""
    backend = load(name)
    return backend if isinstance(backend, str) else backend.problem_with(device)


def candidates(device: torch.device) -> tuple[str, ...]:
    """Best first."""
    return ("cuda", "triton", *_ON_HOST) if device.type == "cuda" else _ON_HOST


def _index(gpu: torch.device) -> int:
    return torch.cuda.current_device() if gpu.index is None else gpu.index


def _objection(name: str, device: torch.device) -> str | None:
    """Why "auto" passes over the named backend, as far as is known without running it."""
    reason = problem(name, device)
    if reason is None and name not in _ON_HOST and _faults:
        return _faults.get((name, _index(device)))
    return reason


def available(device: torch.device | str = "cpu") -> list[str]:
    """The names of the backends that serve `device`, best first. `backend="auto"` takes the first.

    A GPU backend leaves the list if it fails the check that "auto" makes on first using it.
    """
    device = torch.device(device)
    return [name for name in candidates(device) if _objection(name, device) is None]


def _best(device: torch.device) -> str:
    names = candidates(device)
    return next((name for name in names if _objection(name, device) is None), names[-1])


def _needs_check(name: str, device: torch.device) -> bool:
    if name in _ON_HOST or os.environ.get("MDM_KERNELS_GUARD") == "0":
        return False
    # Not only if it has no entry: one that another thread has just failed leaves the next backend to be checked.
    return _faults.get((name, _index(device)), "unchecked") is not None


def _may_check(device: torch.device) -> bool:
    """Not in a trace or a capture, which would record the check, nor in torch.func, where any kernel would fail it."""
    if devices.is_traced() or devices.is_capturing(device):
        return False
    return torch._C._functorch.peek_interpreter_stack() is None


def _check_until_one_passes(device: torch.device) -> None:
    """The guard. No GPU has vouched for these backends yet, so "auto" tries each before it trusts it."""
    with _guard_lock:
        while _needs_check(name := _best(device), device):
            from mdm_kernels.backends import _guard  # Users with no GPU never need it.

            fault = _guard.fault(select(name, device), device)
            _faults[name, _index(device)] = fault and f"it failed its first check ({fault})"
            if fault:
                message = (
                    f"mdm_kernels is passing over its {name} backend on {device}, which failed its first check "
                    f"({fault}). Capture or compile again any graph made before now, and please report the output "
                    "of `mdm-kernels doctor --full`"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=4)


def _warn_if_slow(name: str, device: torch.device) -> None:
    names = candidates(device)
    if name in _ON_HOST and name != names[0]:
        reasons = "; ".join(f"{better}: {_objection(better, device)}" for better in names[: names.index(name)])
        message = f"mdm_kernels is using its {name} backend on {device}: the same tokens, but slow ({reasons})"
        warnings.warn(message, RuntimeWarning, stacklevel=4)


def _named(name: str, device: torch.device) -> Backend:
    if name not in SOURCES:
        raise ValueError(f"backend must be 'auto' or one of {', '.join(map(repr, SOURCES))}, got {name!r}")
    backend = load(name)
    if isinstance(backend, str) or backend.problem_with(device):
        raise ValueError(f"backend {name!r} cannot run on {device}: {problem(name, device)}")
    _selected[name, device] = backend
    return backend


def _automatic(device: torch.device) -> Backend:
    name = _best(device)
    if _needs_check(name, device):
        if not _may_check(device):
            return select(name, device)  # For this call alone: the next that may wait makes the check.
        _check_until_one_passes(device)
    name = _best(device)
    _warn_if_slow(name, device)
    backend = _selected["auto", device] = select(name, device)
    return backend


def select(name: str, device: torch.device) -> Backend:
    """The backend for a call. Remembering the choice is also what limits the fallback warning to once."""
    return _selected.get((name, device)) or (_automatic(device) if name == "auto" else _named(name, device))


def _forget_choices() -> None:
    _selected.clear()
    _faults.clear()


def copies_to_host(name: str, device: torch.device) -> bool:
    """Whether the backend that `select` would now give has to wait for a GPU, to copy its rows. It runs no check."""
    return device.type == "cuda" and (_best(device) if name == "auto" else name) in _ON_HOST


setattr(select, "cache_clear", _forget_choices)  # noqa: B010  As `load` has, for tests that swap backends.
# What `torch.compiler.assume_constant_result` does, without the second that importing the compiler takes.
setattr(copies_to_host, "_dynamo_marked_constant", True)  # noqa: B010
