"""Backends whose kernels all run in driver.cpp: NEON under qemu, emulated AVX-512, and this machine's under sanitizers.

These builds lack OpenMP, so they also cover the std::thread launcher.

A call is the kernel's number and then its tuple. Each item has a tag: n for None or (), i and f for numbers, t for a
tuple with its length, and m for a tensor's memory with its size. The reply is the number of invalid rows, and then for
each tensor a flag, followed by its memory if the kernel could write to it.
"""

import atexit
import contextlib
import ctypes
import os
import platform
import shutil
import struct
import subprocess

import pytest
import torch

from mdm_kernels._core.kernels import Unavailable
from mdm_kernels.backends._native import Native
from tests.cpu import drivers

KERNELS = ("draw", "select", "choose", "flip_coins", "random_words", "gradient", "draw_by_class", "walk")
LARGEST_BYTES = 2**27


class Crash(RuntimeError):
    """The driver ended in the middle of a call. This has what it printed."""


def _memory(tensor):
    """From its first element to its last, in place."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if span * tensor.itemsize > LARGEST_BYTES:
        pytest.skip("too large to send down a pipe")
    return (ctypes.c_char * (span * tensor.itemsize if tensor.numel() else 0)).from_address(tensor.data_ptr())


def _encoded(item):
    if isinstance(item, torch.Tensor):
        memory = _memory(item)
        yield struct.pack("<cq", b"m", len(memory))
        yield memory
    elif item is None or item == ():
        yield b"n"
    elif isinstance(item, tuple):
        yield struct.pack("<cq", b"t", len(item))
        for field in item:
            yield from _encoded(field)
    else:
        yield struct.pack("<cd", b"f", item) if isinstance(item, float) else struct.pack("<cq", b"i", item)


class Driver(Native):
    runs_on_host = True

    def __init__(self, name, runner=()):
        for tool in (drivers.COMMANDS[name][0], *runner):
            if not shutil.which(tool):
                raise Unavailable(f"needs {tool}")
        self._command = [*runner, drivers.built(name)]
        self._environment = {}
        self._process = None
        atexit.register(self._stop)

    def problem_with(self, device):
        return None

    def run(self, kernel, device, call):
        parts = [bytes([KERNELS.index(kernel)]), *_encoded(call)]
        if self._process is None:
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            self._process = subprocess.Popen(self._command, env={**os.environ, **self._environment}, **pipes)
        try:
            self._process.stdin.writelines(parts)
            self._process.stdin.flush()
            invalid = self._integer()
            for part in parts:
                if isinstance(part, ctypes.Array) and self._integer():
                    part.raw = self._received(len(part))
        except (BrokenPipeError, EOFError):
            raise Crash(self._stop()) from None
        return not invalid

    @contextlib.contextmanager
    def planted(self, fault):
        """Switch on one of the faults in faults.h, which the sanitized build has."""
        self._stop()
        self._environment = {"PLANTED_FAULT": fault, "ASAN_OPTIONS": "symbolize=0"}
        try:
            yield
        finally:
            self._stop()
            self._environment = {}

    def _received(self, size):
        data = self._process.stdout.read(size)
        if len(data) < size:
            raise EOFError
        return data

    def _integer(self):
        return struct.unpack("<q", self._received(8))[0]

    def _stop(self):
        """Returns what it printed. The next call starts it again."""
        process = self._process
        self._process = None
        return "" if process is None else process.communicate()[1].decode()


def Neon():
    if platform.machine() in ("aarch64", "arm64"):
        raise Unavailable("the cpu backend is NEON here")
    return Driver("neon", ["qemu-aarch64"])


def Avx512():
    if torch.backends.cpu.get_cpu_capability() != "AVX2":
        raise Unavailable("it stands in for AVX-512 on a processor that has only AVX2")
    return Driver("avx512")


def Sanitized():
    return Driver("sanitized")
