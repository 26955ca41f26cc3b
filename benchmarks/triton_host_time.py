"""Time the host's part of a confidence step on the Triton backend and on the CUDA one, over drivers that do nothing.

    python -m benchmarks.triton_host_time

It needs no GPU. Each backend runs its own Python and its compiled launcher, on CPU tensors. So the times leave out the
driver's own work for each launch, and PyTorch's lookups of the device and the stream.
"""

import contextlib
import importlib.machinery
import importlib.util
import os
import sysconfig
import timeit
from pathlib import Path
from typing import Any

import pybind11
import torch

import mdm_kernels as mk
from mdm_kernels.backends import _registry
from mdm_kernels.backends._cuda import Cuda
from tests.cuda import builds

PROCESSORS = 132
ROWS, VOCABULARY = 32, 126464

#: The arguments are copied, as a driver would, and the kernel is dropped.
_IDLE_LAUNCH = """
#include <cuda_runtime.h>
template <class... Arguments>
cudaError_t idle_launch(Arguments... arguments) {
  const void* all[] = {&arguments...};
  asm volatile("" : : "r"(all) : "memory");
  return cudaSuccess;
}
#define cudaLaunchKernelEx(config, kernel, ...) idle_launch(*config, __VA_ARGS__)
"""


def _build(folder: Path) -> None:
    (folder / "idle.h").write_text(_IDLE_LAUNCH)
    includes = f"-I{pybind11.get_include()}", f"-I{sysconfig.get_paths()['include']}", "-include", folder / "idle.h"
    units = *builds.kernel_unit(builds.CSRC, folder), builds.CSRC / "cuda/module.cpp", builds.EMULATOR / "scheduler.cpp"
    flags = *builds.HOST_FLAGS, "-O2", "-shared", "-fPIC", "-fvisibility=hidden"
    builds.run(builds.compiler("g++"), *flags, *includes, *units, "-o", folder / "idle.so")


class IdleCuda(Cuda):
    def __init__(self) -> None:
        path = builds.cached("cuda-idle", [*builds.sources(builds.EMULATOR), _IDLE_LAUNCH], _build) / "idle.so"
        loader = importlib.machinery.ExtensionFileLoader("idle._cuda_native", str(path))
        self._native = importlib.util.module_from_spec(importlib.util.spec_from_loader(loader.name, loader))
        loader.exec_module(self._native)

    def problem_with(self, device: torch.device) -> None:
        return None

    def _guard(self, device: torch.device) -> contextlib.nullcontext:
        return contextlib.nullcontext()

    def _queue(self, device: torch.device) -> tuple[int, int, int, int]:
        return 0, 0, PROCESSORS, self.workspace_limit


def idle_triton() -> Any:
    from mdm_kernels.backends._triton import Triton
    from tests.triton_backend.driver import on_the_stub

    return on_the_stub(Triton, PROCESSORS, emulated=False)


def main() -> None:
    os.environ.pop("TRITON_INTERPRET", None)  # Triton reads it on import.
    _registry.SOURCES.update(cuda=(__name__, "IdleCuda"), triton=(__name__, "idle_triton"))
    x = torch.full((1, ROWS), VOCABULARY - 1)
    logits = torch.empty(1, ROWS, VOCABULARY, dtype=torch.bfloat16)

    def microseconds(backend: str) -> float:
        def step() -> None:
            mk.confidence_step(x, logits, mask_id=VOCABULARY - 1, count=2, seed=0, check=False, backend=backend)

        return timeit.timeit(step, number=100) * 1e4

    rounds = [(microseconds("triton"), microseconds("cuda")) for _ in range(30)]
    on_triton, on_cuda = map(min, zip(*rounds, strict=True))
    print(
        f"Over stubbed drivers: triton {on_triton:.0f} us, cuda {on_cuda:.0f} us, a ratio of {on_triton / on_cuda:.1f}"
    )


if __name__ == "__main__":
    main()
