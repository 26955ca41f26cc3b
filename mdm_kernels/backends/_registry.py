"""Finds the backend for a call."""

import functools
import importlib
import warnings

import torch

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


def available(device: torch.device | str = "cpu") -> list[str]:
    """The names of the backends that serve `device`, best first. `backend="auto"` takes the first."""
    device = torch.device(device)
    return [name for name in candidates(device) if problem(name, device) is None]


def _best(device: torch.device) -> str:
    names = candidates(device)
    best = next((name for name in names if problem(name, device) is None), names[-1])
    if best in _ON_HOST and best != names[0]:
        reasons = "; ".join(f"{name}: {problem(name, device)}" for name in names[: names.index(best)])
        message = f"mdm_kernels is using its {best} backend on {device}: the same tokens, but slow ({reasons})"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return best


@functools.cache
def select(name: str, device: torch.device) -> Backend:
    """The backend for a call. The cache is also what limits the fallback warning to once."""
    if name == "auto":
        name = _best(device)
    if name not in SOURCES:
        raise ValueError(f"backend must be 'auto' or one of {', '.join(map(repr, SOURCES))}, got {name!r}")
    backend = load(name)
    if isinstance(backend, str) or backend.problem_with(device):
        raise ValueError(f"backend {name!r} cannot run on {device}: {problem(name, device)}")
    return backend


def copies_to_host(name: str, device: torch.device) -> bool:
    """Whether the named backend has to wait for a GPU, to copy its rows."""
    if device.type != "cuda":
        return False
    return name in _ON_HOST or (name == "auto" and all(problem(own, device) for own in ("cuda", "triton")))


# What `torch.compiler.assume_constant_result` does, without the second that importing the compiler takes.
setattr(copies_to_host, "_dynamo_marked_constant", True)  # noqa: B010
