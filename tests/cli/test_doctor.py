"""`mdm-kernels doctor` tells a right backend from a wrong one, and says why one is absent."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mdm_kernels import __version__, backends
from mdm_kernels._core.kernels import Rank, Unavailable
from mdm_kernels.backends import _cases, _registry
from mdm_kernels.backends._reference import Reference
from mdm_kernels.cli import main
from tests.cuda.emulated import Emulated


class InFloat32(Reference):
    """Rounds u, as a kernel that decided in float32 would."""

    def draw(self, rows, params, keys, request):
        uniforms = None if request.uniforms is None else request.uniforms.float().double()
        return super().draw(rows, params, keys, request._replace(uniforms=uniforms))


class WrongScores(Reference):
    def draw(self, *arguments):
        drawn = super().draw(*arguments)
        return drawn if drawn.table is None else drawn._replace(table=drawn.table + 1e-4)


class WrongStream(Reference):
    def random_words(self, *arguments):
        return super().random_words(*arguments) ^ 1


class Unranked(Reference):
    def select(self, rows, params, keys, request, rule, window, drawn):
        return super().select(rows, params, keys, request, rule._replace(rank=Rank.RANDOM), window, drawn)


class Crashing(Reference):
    def choose(self, *arguments):
        raise KeyError("no kernel\x1b[2J")


class EndsEarly(Emulated):
    """The CUDA kernels, with a search for cutoffs that ends while its bin still holds several values."""

    fault = ("cutoff.cuh", "crossed.least == crossed.most", "true")


class Missing:
    def __init__(self):
        raise Unavailable("it was left out")


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Runs the command with a stand-in as the cpu backend, and no Triton."""

    def run(stand_in):
        monkeypatch.setitem(_registry.SOURCES, "cpu", (stand_in.__module__, stand_in.__name__))
        monkeypatch.setitem(_registry.SOURCES, "triton", (__name__, "Missing"))
        forget_backends()
        return main(["doctor", "--device", "cpu"]), capsys.readouterr().out

    def forget_backends():
        _registry.load.cache_clear()
        _registry.select.cache_clear()

    yield run
    forget_backends()


@pytest.mark.parametrize(
    ("stand_in", "message"),
    [
        (InFloat32, "the guard's cases: u near an edge: "),
        (WrongScores, "scores: a score is more than 1e-5 off"),
        (WrongStream, "the guard's cases: random words"),
        (Unranked, "a confidence step: "),
        (Crashing, "first hitting: KeyError"),
    ],
)
@pytest.mark.slow
def test_a_faulty_backend_is_named_and_fails_the_command(doctor, stand_in, message):
    status, output = doctor(stand_in)
    assert status == 1
    assert f"\n    {message}" in output.partition("cpu        FAILED")[2]
    assert "reference  ok" in output
    assert "\x1b" not in output


@pytest.mark.toolchain
def test_a_cutoff_that_is_a_few_steps_low_is_seen_in_the_cuda_kernels(doctor):
    status, output = doctor(Emulated)
    if "cpu        absent: needs" in output:
        pytest.skip("the emulator cannot be built")
    assert status == 0
    assert "cpu        ok" in output
    status, output = doctor(EndsEarly)
    assert status == 1
    assert "cpu        FAILED\n    the guard's cases: top-" in output
    crowd = _cases.kernel_cases()["top-k in a crowd"]  # The case that is made for this fault, whichever came first.
    assert "tokens differ" in crowd.difference(crowd.run(EndsEarly()), crowd.run(Reference()))


def test_an_absent_backend_gets_its_reason_and_is_no_fault(doctor):
    status, output = doctor(Missing)
    assert status == 0
    assert "cpu        absent: it was left out" in output
    assert 'backend="auto" is reference' in output


def test_this_machine_with_its_gpus_hidden():
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "mdm_kernels", "doctor"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"mdm_kernels {__version__}" in done.stdout
    assert f"torch {torch.__version__}" in done.stdout
    assert all(f"{name:<10} ok" in done.stdout for name in backends.available("cpu"))
    assert all(f"{name:<10} absent: " in done.stdout.partition("cuda: no GPU")[2] for name in ("cuda", "triton"))
