"""Everything that the conformance suite runs on: each backend, on hardware or in its stand-in."""

import functools
from dataclasses import dataclass

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from mdm_kernels.backends import _registry


@dataclass(frozen=True)
class Target:
    backend: str
    device: str = "cpu"
    slow: bool = False  # Emulated or interpreted: for exact comparison on few rows, not for statistics.

    def __call__(self, function, *args, **kwargs):
        """Call a public function on this target, with CPU tensors in and out."""
        args, kwargs = tree_map_only(torch.Tensor, self.put, (args, kwargs))
        result = function(*args, **kwargs, backend=self.backend)
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)

    def run(self, kernel, *args):
        """Call a method of the backend, with CPU tensors in and out. What it writes in place is copied back."""
        moved = tree_map_only(torch.Tensor, self.put, args)
        result = getattr(self.kernels, kernel)(*moved)
        for own, copy in zip(tree_leaves(args), tree_leaves(moved), strict=True):
            if isinstance(own, torch.Tensor) and copy is not own and own.is_contiguous():
                own.copy_(copy)
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)

    def put(self, tensor):
        """Move a tensor with its whole storage, so that its strides and alignment stay as they are."""
        if tensor.device.type == self.device:
            return tensor
        storage = tensor.untyped_storage().to(device=self.device)
        moved = torch.empty(0, dtype=tensor.dtype, device=self.device)
        return moved.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def size(self, usual, slow):
        return slow if self.slow else usual

    @property
    def kernels(self):
        return _registry.select(self.backend, torch.empty(0, device=self.device).device)


def __getattr__(name):
    """`Cpu_avx2` and its kin: the CPU backend held to one instruction set."""
    if not name.startswith("Cpu_"):
        raise AttributeError(name)
    from mdm_kernels.backends._cpu import Cpu

    return functools.partial(Cpu, name.removeprefix("Cpu_"))


NARROWER_CPUS = ("avx2", "baseline")
for _name in NARROWER_CPUS:
    _registry.SOURCES[f"cpu-{_name}"] = (__name__, f"Cpu_{_name}")
_registry.SOURCES["cpu-neon"] = ("tests.cpu.out_of_process", "Neon")
_registry.SOURCES["cpu-avx512-emulated"] = ("tests.cpu.out_of_process", "Avx512")
_registry.SOURCES["cpu-sanitized"] = ("tests.cpu.out_of_process", "Sanitized")
_registry.SOURCES["cuda-emulated"] = ("tests.cuda.emulated", "Emulated")

REFERENCE = Target("reference")
TARGETS = {
    "reference": REFERENCE,
    "cpu": Target("cpu"),
    **{f"cpu-{name}": Target(f"cpu-{name}") for name in NARROWER_CPUS},
    "cpu-neon": Target("cpu-neon", slow=True),
    "cpu-avx512-emulated": Target("cpu-avx512-emulated", slow=True),
    "cpu-sanitized": Target("cpu-sanitized", slow=True),
    "cuda-emulated": Target("cuda-emulated", slow=True),
    "triton-interpreted": Target("triton", slow=True),
    "cuda-gpu": Target("cuda", "cuda"),
    "triton-gpu": Target("triton", "cuda"),
}


def problem_with(target):
    if target.device == "cuda" and not torch.cuda.is_available():
        return "needs a GPU"
    return _registry.problem(target.backend, torch.device(target.device))


def parameters(names):
    on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
    return [pytest.param(name, marks=on_gpu if name.endswith("-gpu") else []) for name in names]
