"""Where tensors live, what it costs to look at one, and whether a compiler is watching."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.compiler import is_compiling

CPU = torch.device("cpu")

_is_jit_tracing = getattr(torch._C, "_is_tracing", lambda: False)  # torch is removing TorchScript.
_dispatch_modes = torch._C._len_torch_dispatch_stack


def is_traced() -> bool:
    """Whether a compiler or a dispatch mode, such as make_fx, is watching. Neither can see into native code."""
    if is_compiling():
        return True
    if _is_jit_tracing():
        raise RuntimeError("torch.jit.trace cannot record mdm_kernels' draws: use torch.compile or torch.export")
    return _dispatch_modes() > 0


def is_symbolic(value: float) -> bool:
    """Whether torch.compile is keeping this number variable. As an op's argument it would be fixed in the graph."""
    if not is_compiling():
        return False
    from torch.fx.experimental import symbolic_shapes  # Slow to import, and already there while compiling.

    # An old torch cannot tell. A constant that is taken for a variable gives the same results.
    return not hasattr(symbolic_shapes, "has_static_value") or not symbolic_shapes.has_static_value(value)


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded, during which nothing may wait for the device or copy from the host."""
    return device.type == "cuda" and not is_compiling() and torch.cuda.is_current_stream_capturing()


def can_look_at(value: Tensor) -> bool:
    """Whether reading a tensor's values costs no wait for a device and breaks no graph."""
    return not (value.is_cuda or value.is_meta or is_traced())


def with_float64(device: torch.device) -> torch.device:
    """`device`, or the CPU in place of one that may lack float64, such as MPS."""
    return device if device.type in ("cpu", "cuda", "meta") else CPU


def filled(value: float, shape: Sequence[int], device: torch.device) -> Tensor:
    """`torch.full` in float64, in a form that needs no new graph when the number changes."""
    if is_symbolic(value):
        return torch.ones(shape, dtype=torch.float64, device=device) * value
    return torch.full(shape, value, dtype=torch.float64, device=device)


def listed(name: str, values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor of the numbers that the argument `name` lists."""
    if is_capturing(device):
        raise ValueError(f"a CUDA graph cannot copy a list from the host: give {name} as a tensor on the GPU")
    return upload(torch.tensor(values, dtype=dtype, device=CPU), device)


def upload(values: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """Queue a copy from the host, without waiting for the device. On the CPU the result shares `values`' memory."""
    host = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type == "cuda" and not is_compiling():
        return host.pin_memory().to(device, non_blocking=True)
    return host if device.type == "cpu" else host.to(device)


def download(values: Tensor) -> NDArray[Any]:
    """The values on the host. This waits for the device."""
    return values.numpy(force=True)


def wait_for(values: Tensor) -> NDArray[Any]:
    """`download`, for a check that the user has asked for."""
    if is_capturing(values.device):
        raise ValueError("check=True waits for the device, which a CUDA graph cannot: leave check at its default")
    return download(values)


def delivered(result: Tensor, device: torch.device) -> Tensor:
    """`result` on the caller's device, in float32 if that has no float64."""
    if result.is_floating_point() and with_float64(device) != device:
        result = result.float()
    return result.to(device)
