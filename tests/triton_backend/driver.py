"""Runs the backend's launches through Triton's own launcher, over a stub of NVIDIA's driver that stands for an H100.

Import this only in a process without TRITON_INTERPRET.
"""

import contextlib
import ctypes
import functools
import os
import sys
import traceback
from pathlib import Path

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from mdm_kernels.backends._triton._plan import Machine
from tests.cuda import builds
from tests.triton_backend import ptx

_SOURCE = Path(__file__).with_name("libcuda.c")
_PROGRAMS = {}  # A function's handle -> its PTX.


@functools.cache
def _start():
    def build(folder):
        library = folder / "libcuda.so.1"
        builds.run(
            builds.compiler("gcc"), "-shared", "-fPIC", "-O2", f"-Wl,-soname,{library.name}", _SOURCE, "-o", library
        )

    folder = builds.cached("libcuda", [_SOURCE], build)
    library = ctypes.CDLL(str(folder / "libcuda.so.1"))
    triton.knobs.nvidia.libcuda_path = str(folder)
    sys.setdlopenflags(os.RTLD_LAZY)  # Triton's module also names functions that no launch calls.
    torch.cuda.current_device = lambda: 0
    driver = CudaDriver()
    driver.get_device_capability = lambda device: (9, 0)
    driver.get_current_stream = lambda device: 0
    triton.runtime.driver.set_active(driver)
    triton.knobs.runtime.kernel_load_end_hook.add(_loaded)
    return library


def _loaded(module, function, name, files, digest):
    _PROGRAMS[function] = Path(files[f"{name}.ptx"]).read_text()


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_uint * 7), ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p))
def _emulate(config, function, parameters):
    try:
        programs, height, depth, threads, _, _, shared_bytes = config.contents
        assert height == depth == 1
        ptx.launch(_PROGRAMS[function], programs, threads, shared_bytes, parameters)
    except Exception:  # None can cross the C code. Triton raises one of its own.
        traceback.print_exc()
        return 1
    return 0


def on_the_stub(backend, processors, emulated):
    """The backend, for CPU tensors. Its launches run as `emulated` PTX, or else do nothing."""
    ctypes.c_void_p.in_dll(_start(), "on_launch").value = (
        ctypes.cast(_emulate, ctypes.c_void_p).value if emulated else None
    )
    machine = Machine(processors)

    class Stubbed(backend):
        def problem_with(self, device):
            return None

        def machine(self, device):
            return machine

        def _on(self, device):
            return contextlib.nullcontext()

    return Stubbed()
