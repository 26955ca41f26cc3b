"""`doctor --full` on the CPU, and its GPU branches rehearsed on a fake device, with faults that only they can see."""

import re

import pytest
import torch

from mdm_kernels._bench import cell, confidence, machine
from mdm_kernels._core.keywords import PerRow
from mdm_kernels.backends import _registry
from mdm_kernels.backends._cpu import Cpu
from mdm_kernels.cli import _doctor, _doctor_cases, main
from tests.devices.rehearsal import STATE, rehearsal

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(_registry.problem("cpu", torch.device("cpu")) is not None, reason="needs the kernels"),
]


class Right(Cpu):
    """The CPU's kernels in the place of a GPU's, which emulated would take minutes."""

    runs_on_host = False

    def run(self, kernel, device, call):
        if STATE.tape is not None and self.is_captured(kernel):
            STATE.tape.append(lambda: Cpu.run(self, kernel, device, call))
        super().run(kernel, device, call)
        return False

    def is_captured(self, kernel):
        return True


class SelectsOnAnotherStream(Right):
    def is_captured(self, kernel):
        return kernel != "select"


class FreezesTheSeed(Right):
    def draw(self, rows, params, keys, request):
        return super().draw(rows, params, keys._replace(seed=0) if STATE.tape is not None else keys, request)


class WaitsForTheSeed(Right):
    def draw(self, rows, params, keys, request):
        if isinstance(keys.seed, PerRow):
            keys.seed.values.tolist()
        return super().draw(rows, params, keys, request)


class MisreadsFloat16(Right):
    def draw(self, rows, params, keys, request):
        if rows.values.dtype == torch.float16:
            rows = rows._replace(values=rows.values.bfloat16())
        return super().draw(rows, params, keys, request)


class LosesFaintWeights(Right):
    def gradient(self, *arguments):
        weights = super().gradient(*arguments)
        return weights.masked_fill(weights.abs() < 1e-9, 0)


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(_doctor, "_BROAD_ROWS", {"cpu": 8, "reference": 8})
    monkeypatch.setattr(confidence, "CONFIDENCE", confidence.CONFIDENCE._replace(block=2, vocabulary=300, mask_id=299))
    monkeypatch.setattr(machine, "cache_bytes", lambda device: 2**14)
    monkeypatch.setattr(_doctor, "_TIMING", cell.Budget(seconds=0.001))


def rehearse(capsys, *kernels):
    with rehearsal(*kernels):
        status = main(["doctor", "--full", "--device", "cuda:0"])
    return status, capsys.readouterr().out


def timed(output, times):
    """The names of the rows that have that many times: one eager, and one in a graph."""
    rows = (line for line in output.splitlines() if len(re.findall(r"\| [\d,.]+ [mu]?s ", line)) == times)
    return {row.split("|")[1].strip() for row in rows}


def test_with_no_gpu_it_does_what_it_can_and_says_so(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(_doctor, "_HOMES", {"cpu": "cpu"})  # The interpreter would let Triton in.
    assert main(["doctor", "--full"]) == 0
    output = capsys.readouterr().out
    assert re.search(rf"cpu with reference +ok, {len(_doctor_cases.broad(8))} checks\n", output)
    assert {"mdm_kernels inverse CDF (cpu)", "confidence_step (cpu)"} < timed(output, 1)
    assert "no GPU, so no GPU kernel or CUDA graph was checked or timed" in output
    assert "No check failed" in output


def test_a_right_backend_is_timed_and_one_that_is_wrong_in_one_format_is_not(capsys):
    status, output = rehearse(capsys, Right, MisreadsFloat16)
    assert status == 1
    assert re.search(r"cuda with cpu +ok, \d+ checks\n +triton with cpu +FAILED\n +\S.* in float16: ", output)
    assert re.search(r"replay:\n +cuda +ok, \d+ checks\n +triton +ok", output)
    assert {"mdm_kernels inverse CDF (cuda)", "confidence_step (cuda)", "two-level float64"} < timed(output, 2)
    assert "(triton)" not in output
    assert "A check FAILED" in output


@pytest.mark.parametrize(("wrong", "name"), [(SelectsOnAnotherStream, "a confidence step"), (FreezesTheSeed, "Gumbel")])
def test_a_fault_that_only_a_replay_shows(wrong, name):
    case = _doctor_cases.capturable()[name]
    with rehearsal(wrong) as gpu:
        assert _doctor._check_call("cuda", gpu.device, "cpu", case) is None
        assert _doctor._check_replay("cuda", gpu.device, "cpu", case).startswith("in replay 1, ")


def test_a_host_sync_during_a_capture_is_reported(capsys):
    with rehearsal(WaitsForTheSeed) as gpu:
        checks = _doctor._checks(_doctor._check_replay, _doctor_cases.capturable(), "cuda", gpu.device, "cpu")
        assert not _doctor._report("cuda", checks)
    assert "inverse CDF: RuntimeError: a CUDA graph cannot hold" in capsys.readouterr().out


def test_a_gradient_is_held_to_its_own_size():
    with rehearsal(LosesFaintWeights) as gpu:
        case = _doctor_cases._in_format(torch.float32, 8)["log_prob's gradient in float32"]
        assert "a weight" in _doctor._check_call("cuda", gpu.device, "cpu", case)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_gpu_with_no_kernels_of_its_own_gets_no_graphs(capsys, monkeypatch):
    monkeypatch.setattr(_doctor, "_BROAD_SECONDS", 0)
    status, output = rehearse(capsys, None)
    assert status == 0
    assert re.search(r"cpu with reference +ok, 1 checks; no time for \d+ more", output)
    assert "CUDA graph replay: not run" in output
    assert {"mdm_kernels inverse CDF (cpu)", "confidence_step (cpu)"} < timed(output, 1)
