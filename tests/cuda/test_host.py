"""The Python that only runs beside a GPU, with torch.cuda and the compiled module replaced by recorders."""

import contextlib
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from mdm_kernels._core.kernels import Choice, CoinFlips, Remask, Request, Rows, Rule, Unavailable, Window
from mdm_kernels._core.params import SamplingParams
from mdm_kernels._core.rng import Purpose, RngKeys
from mdm_kernels.backends import _cuda, _native
from tests.cuda.calls import draw

NATIVE = "mdm_kernels.backends._cuda_native"
KEYS = RngKeys(0)
KERNELS = ("draw", "select", "choose", "flip_coins", "random_words")


def call_each_kernel(backend):
    x = torch.zeros(2, 3, dtype=torch.int64)
    rows = Rows(torch.zeros(2, 3, 5), 6)
    rates = torch.ones(2, dtype=torch.float64)
    backend.draw(rows, SamplingParams(), KEYS, Request())
    backend.select(rows, SamplingParams(), KEYS, Request(), Rule(), Window(3, 1), None)
    backend.choose(Choice(x, 0, 1, 1), KEYS)
    backend.flip_coins(CoinFlips(x, 0, rates, rates, Remask.NEVER, 0.0, None), KEYS)
    backend.random_words(KEYS, Purpose.COIN, x[0])


@pytest.fixture
def two_gpus(monkeypatch):
    """A backend on a machine whose current device is 0, and whose device 1 has no code. Also the devices entered."""
    entered = []

    @contextlib.contextmanager
    def guard(device):
        entered.append(device)
        yield
        entered.pop()

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for name, stand_in in {
        "is_available": lambda: True,
        "current_device": lambda: 0,
        "device_count": lambda: 2,
        "device": guard,
        "get_device_name": lambda index: "Tesla V100",
        "get_device_capability": lambda index: (7, 0),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 1000 + (index or 0), raising=False)
    monkeypatch.setattr(_cuda, "_multiprocessors", lambda index: 40)
    backend = object.__new__(_cuda.Cuda)
    backend._native = types.SimpleNamespace(problem_with=lambda index: "no kernel image" * index)
    return backend, entered


def test_a_missing_module_is_a_reason_not_a_crash(monkeypatch):
    monkeypatch.setitem(sys.modules, NATIVE, None)
    with pytest.raises(Unavailable, match=r"not built.*nvcc"):
        _cuda.Cuda()


def test_a_module_from_an_older_install_is_refused_by_name(monkeypatch):
    monkeypatch.setitem(sys.modules, NATIVE, types.SimpleNamespace(draw=print, choose=print, random_words=print))
    with pytest.raises(Unavailable, match=f"{NATIVE} is out of date: install"):
        _cuda.Cuda()


def test_the_module_reads_records_as_the_cpu_module_does(emulated):
    assert emulated()._native.field_names() == pytest.importorskip("mdm_kernels.backends._cpu_native").field_names()


def test_a_device_without_code_is_refused_with_the_cure(two_gpus):
    backend, _ = two_gpus
    assert backend.problem_with(torch.device("cuda")) is None
    problem = backend.problem_with(torch.device("cuda:1"))
    assert "Tesla V100: no kernel image" in problem
    assert "CUDAARCHS=70" in problem
    assert backend.problem_with(torch.device("cuda:2")) == "there is no CUDA device 2"
    assert backend.problem_with(torch.device("cpu")) == "it serves CUDA tensors only"


def test_the_queue_is_that_of_the_tensor_and_not_of_the_current_device(two_gpus):
    assert two_gpus[0]._queue(torch.device("cuda:1")) == (1, 1001, 40, _cuda.Cuda.workspace_limit)


def test_pytorch_still_declares_the_private_call_that_gives_the_stream():
    """A build without CUDA lacks the function, but has the stubs of one with it."""
    stubs = (Path(torch.__file__).parent / "_C/__init__.pyi").read_text()
    assert "def _cuda_getCurrentRawStream(device: _int) -> _int" in stubs


def test_only_another_device_is_entered(two_gpus):
    backend, entered = two_gpus
    with backend._guard(torch.device("cuda:0")), backend._guard(torch.device("cuda:1")):
        assert entered == [torch.device("cuda:1")]


@pytest.mark.parametrize(("exclude", "uploads"), [((), 0), ((7,), 0), ((5, 6, 7), 0), ((5, 7), 1)])
@pytest.mark.parametrize("vocabulary", [9, 300])
def test_one_run_of_excluded_ids_needs_no_list(emulated, monkeypatch, vocabulary, exclude, uploads):
    """Catches a copy to the device on every step for the mask alone, and a gap that is taken for a run."""
    spy = mock.Mock(wraps=_native.id_list)
    monkeypatch.setattr(_native, "id_list", spy)
    logits = torch.zeros(1, vocabulary)
    logits[0, 4:8] = torch.arange(1.0, 5.0)
    drawn = draw(emulated(), logits, SamplingParams(temperature=0.0, exclude=exclude))
    assert drawn.tokens.tolist() == [max({4, 5, 6, 7} - set(exclude))]
    assert spy.call_count == uploads


def test_every_launch_is_inside_the_device_guard(two_gpus):
    backend, entered = two_gpus
    launches = []

    def launch(*_):
        launches.append(list(entered))

    backend._native = types.SimpleNamespace(**dict.fromkeys(KERNELS, launch))
    call_each_kernel(backend)
    assert launches == [[torch.device("cpu")]] * len(KERNELS)


def test_the_device_is_set_only_when_it_differs(emulated):
    """Each thread has a current device of its own, so a record of the last one set, kept for all, would be wrong."""
    backend = emulated()

    def changes_on(*devices):
        before = backend.device_changes()
        for device in devices:
            backend.device_index = device
            assert backend._native.problem_with(device) == ""
            call_each_kernel(backend)
        return backend.device_changes() - before

    def on_a_new_thread(*devices):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(changes_on, *devices).result()

    assert on_a_new_thread(0, 0) == 0
    assert on_a_new_thread(1, 1, 0, 1) == 3
    assert on_a_new_thread(1) == 1
    backend.device_index = 2
    with pytest.raises(RuntimeError, match="cannot select the CUDA device: invalid device ordinal"):
        call_each_kernel(backend)


def test_a_failed_launch_raises_and_the_next_one_works(emulated):
    """A tensor that starts in the middle of an element faults, here as on a GPU."""
    odd = torch.frombuffer(bytearray(41), dtype=torch.float32, offset=1).view(1, 10)
    with pytest.raises(RuntimeError, match="cannot launch a CUDA kernel: misaligned address"):
        draw(emulated(), odd, SamplingParams())
    drawn = draw(emulated(), odd.clone(), SamplingParams(temperature=0.0))
    assert drawn.tokens.tolist() == [0]
