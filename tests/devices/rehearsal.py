"""Streams, events and CUDA graphs for the fake device, so that the guard and the doctor can take their GPU branches.

A graph keeps the ops and launches of its capture, and a replay repeats them on the same memory. A real capture runs
nothing. This one has to, for the shapes, so at its end it restores the old memory and spoils the new.
"""

import contextlib
import ctypes
import time
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mdm_kernels._bench import machine, memory
from mdm_kernels._core.devices import CPU
from mdm_kernels._ops import log_prob
from mdm_kernels.cli import _doctor_cases
from tests.cuda.emulated import Emulated
from tests.devices.conftest import fake_device

#: `tape` is that of the graph being captured, or None.
STATE = SimpleNamespace(tape=None, stream="the user's", sync_debug_mode=0)


class Recorded(Emulated):
    """The CUDA kernels, emulated, whose launches a graph can hold."""

    def run(self, kernel, device, call):
        if STATE.tape is not None:
            STATE.tape.note(call, is_new=False)
            STATE.tape.append(lambda: Emulated.run(self, kernel, CPU, call))
        return super().run(kernel, device, call)


class _Taping(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        STATE.tape.note((args, kwargs), is_new=False)
        result = op(*args, **kwargs or {})
        STATE.tape.note(result, is_new=True)

        def repeat():
            for kept, fresh in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs or {})), strict=True):
                if kept is not fresh:
                    kept.copy_(fresh)

        if isinstance(result, torch.Tensor | tuple) and not op.is_view and "empty" not in op.__name__:
            STATE.tape.append(repeat)
        return result


class _Graph(list):
    def __init__(self):
        super().__init__()
        self._before = {}  # By address: a storage, and what it is to hold after the capture.

    def note(self, tensors, *, is_new):
        with torch._C.DisableTorchFunction():
            for tensor in tree_leaves(tensors):
                if isinstance(tensor, torch.Tensor) and tensor.untyped_storage().data_ptr() not in self._before:
                    storage = tensor.untyped_storage()
                    size, address = storage.nbytes(), storage.data_ptr()
                    self._before[address] = (storage, b"\xff" * size if is_new else ctypes.string_at(address, size))

    def undo(self):
        for address, (_, contents) in self._before.items():
            ctypes.memmove(address, contents, len(contents))

    def replay(self):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for work in self:
                work()


class _Event:
    def __init__(self, **_):
        self.time = None

    def record(self, _stream=None):
        self.time = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return (end.time - self.time) * 1000


@contextlib.contextmanager
def _capturing(fake, graph):
    with mock.patch.object(STATE, "tape", graph), mock.patch.object(fake, "is_capturing", True), _Taping():
        yield
    graph.undo()


def _gradient_by_hand(logits, tokens, **options):
    """Inside autograd and the dispatcher a fake tensor is seen for what it is, so this makes their two calls itself."""
    forward = log_prob._log_prob
    with mock.patch.object(log_prob, "_log_prob", wraps=forward) as spy:
        upstream = torch.ones_like(log_prob.log_prob(logits, tokens, **options))
    arguments = spy.call_args.args
    return log_prob._derivative(upstream, forward(*arguments)[1:], *arguments)[0]


@contextlib.contextmanager
def rehearsal(kernels, triton=None):
    """A fake GPU with these classes as its `cuda` and `triton` backends."""
    fake = fake_device("cuda", gpu_kernels=kernels)
    if triton:
        fake._backends["triton"] = fake._serving(triton, on_device=True)
    stand_ins = {
        "CUDAGraph": _Graph,
        "Event": _Event,
        "Stream": lambda _: mock.Mock(),
        "current_device": lambda: 0,
        "current_stream": lambda _: STATE.stream,
        "device": contextlib.nullcontext,
        "device_count": lambda: 1,
        "get_device_capability": lambda _: (9, 0),
        "get_device_name": lambda _: "a fake",
        "get_device_properties": lambda _: SimpleNamespace(name="a fake", major=9, minor=0, total_memory=2**30),
        "get_sync_debug_mode": lambda: STATE.sync_debug_mode,
        "graph": lambda graph, stream=None: _capturing(fake, graph),
        "set_sync_debug_mode": lambda mode: setattr(STATE, "sync_debug_mode", mode),
        "stream": lambda stream: mock.patch.object(STATE, "stream", stream),
    }
    with (
        mock.patch.multiple(torch.cuda, **stand_ins),
        mock.patch.dict("os.environ", MDM_KERNELS_GUARD="1"),
        mock.patch.object(machine, "cache_bytes", lambda _: 1024),
        mock.patch.object(memory, "available", lambda _: 2**30),
        mock.patch.object(_doctor_cases, "_gradient", _gradient_by_hand),
        fake.installed(),
    ):
        yield fake
