"""The CUDA backend on CPU tensors: its own Python, binding, launch code and kernels, built against emulator/."""

import contextlib
import ctypes
import functools
import importlib.machinery
import importlib.util
import shutil
import sysconfig

import numpy as np

from mdm_kernels._core.kernels import Unavailable
from mdm_kernels.backends._cuda import Cuda
from tests.cuda import builds


@functools.cache
def _native(fault=None):
    """`fault` is (file, expression, what replaces it). Such a build serves a few calls, so it is not optimised."""
    try:
        import pybind11
    except ImportError:
        raise Unavailable("needs pybind11") from None
    common = [builds.compiler("g++"), *builds.HOST_FLAGS, "-fPIC", "-fvisibility=hidden"]
    includes = [f"-I{folder}" for folder in (builds.CSRC, pybind11.get_include(), sysconfig.get_paths()["include"])]
    binding = [*common, *includes, "-c", builds.CSRC / "cuda/module.cpp"]
    kernels = [*common, "-shared", "-O0" if fault else "-O1", builds.EMULATOR / "scheduler.cpp"]

    def build_binding(folder):
        builds.run(*binding, "-o", folder / "module.o")

    def build_kernels(folder):
        csrc = _planted(folder, *fault) if fault else builds.CSRC
        builds.run(*kernels, bound, *builds.kernel_unit(csrc, folder), "-o", folder / "emulated.so")

    inputs = [*builds.sources(builds.EMULATOR), binding, pybind11.__version__]
    bound = builds.cached("cuda-binding", inputs, build_binding) / "module.o"
    path = builds.cached("cuda-emulated", [*inputs, kernels, fault], build_kernels) / "emulated.so"
    # A name of its own keeps this module apart from the real one, whose entry point it shares.
    loader = importlib.machinery.ExtensionFileLoader(f"emulated_{path.parent.name}._cuda_native", str(path))
    module = importlib.util.module_from_spec(importlib.util.spec_from_loader(loader.name, loader))
    loader.exec_module(module)
    return module


def _planted(folder, name, right, wrong):
    for part in ("common", "cuda"):
        shutil.copytree(builds.CSRC / part, folder / part)
    path = folder / "cuda" / name
    text = path.read_text()
    assert text.count(right) == 1, f"{name} no longer has one `{right}`"
    path.write_text(text.replace(right, wrong))
    return folder


class Emulated(Cuda):
    """With few `multiprocessors` or a small `workspace_limit`, small inputs reach the launch shapes of huge ones."""

    fault = None
    device_index = 0
    #: What each 8 bytes of a new workspace hold: on a GPU they are seldom fresh. This is kUndecided, and a NaN.
    garbage = -2
    workspace = None  # The latest.

    def __init__(self, multiprocessors=2, workspace_limit=Cuda.workspace_limit):
        self._native = _native(self.fault)
        self.multiprocessors = multiprocessors
        self.workspace_limit = workspace_limit

    def problem_with(self, device):
        return None if device.type == "cpu" else "the emulator serves CPU tensors only"

    def _record(self, kind, name):
        return kind.in_dll(ctypes.CDLL(self._native.__file__), f"emulated_{name}")

    def device_changes(self):
        """How often `cudaSetDevice` has been called."""
        return self._record(ctypes.c_int, "device_changes").value

    def shapes_of(self, call):
        """(blocks, threads, shared bytes) of each launch that `call()` makes, of which there may be 32."""
        launches = self._record(ctypes.c_uint, "launches")
        launches.value = 0
        call()
        shapes = self._record(ctypes.c_uint * 3 * 32, "shapes")
        return [tuple(shapes[launch]) for launch in range(launches.value)]

    def _allocate(self, device, size):
        self.workspace = super()._allocate(device, size)
        words = (ctypes.c_int64 * (size // 8)).from_address(self.workspace.data_ptr())
        np.frombuffer(words, np.int64).fill(self.garbage)  # Not with PyTorch, whose ops some tests count.
        return self.workspace

    def _guard(self, device):
        return contextlib.nullcontext()

    def _queue(self, device):
        return self.device_index, 0, self.multiprocessors, self.workspace_limit
