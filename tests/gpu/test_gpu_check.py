"""`make gpu-check` never calls a check passed that was not, and keeps to its time. These need no GPU."""

import json
import os
import subprocess
import sys
import time

import filelock
import pytest

from scripts.gpu_check import processes, steps
from scripts.gpu_check.__main__ import run_stages
from scripts.gpu_check.report import Report, outcome
from scripts.gpu_check.steps import Check

ONLY_XDIST = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "xdist.plugin"}


def python(code):
    return [sys.executable, "-c", code]


def run_the_check(output):
    command = [sys.executable, "-m", "scripts.gpu_check", "--output", output]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=steps.ROOT, env=environment, capture_output=True, text=True)


def test_a_command_that_hangs_is_ended_and_keeps_its_output(tmp_path):
    hanging = python("import os, time; print(os.getpid(), flush=True); time.sleep(600)")
    commands = [hanging, python("raise SystemExit(4)")]
    late, quick = Check(tmp_path, False, 1).run_all(commands, time.monotonic() + 2)
    assert (late.status, quick.status) == (None, 4)
    with pytest.raises(ProcessLookupError):
        os.kill(int(late.output), 0)
    assert outcome([late])["status"] == "incomplete"
    assert outcome([late, quick])["status"] == "failed"


@pytest.mark.parametrize(
    ("statuses", "overall"),
    [(["passed"] * 2, "passed"), (["incomplete", "passed"], "incomplete"), (["failed", "incomplete"], "failed")],
)
def test_the_worst_step_decides(tmp_path, statuses, overall):
    stage = {str(n): lambda deadline, status=status: {"status": status} for n, status in enumerate(statuses)}
    assert run_stages({1: stage}, 10, Report(tmp_path / "out.json", False)) == overall
    stored = json.loads((tmp_path / "out.json").read_text())
    assert (stored["version"], stored["status"], len(stored["steps"])) == (1, overall, 2)


def test_failures_are_printed_last(tmp_path, capsys):
    failure = {"status": "failed", "failures": [{"test": "test_it", "text": "assert 1 == 2"}]}
    timings = {"status": "incomplete", "reason": "out of time", "tables": [["a long table"]]}
    stages = {0.5: {"tests": lambda _: failure}, 1: {"timings": lambda _: timings}}
    run_stages(stages, 10, Report(tmp_path / "out", False))
    shown = capsys.readouterr().out
    assert shown.index("a long table") < shown.rindex("out of time") < shown.index("assert 1 == 2")
    assert shown.splitlines()[-2] == "FAILED test_it"


@pytest.mark.parametrize(("tritons", "status"), [("a text", "passed"), ("another text", "failed")])
def test_both_backends_must_write_the_references_text(tmp_path, monkeypatch, tritons, status):
    def write_text(command, *_):
        return processes.Done(0, tritons if command[-1] == "triton" else "a text")

    monkeypatch.setattr(processes, "run", write_text)
    assert Check(tmp_path, False, 1).generate(0)["status"] == status


def test_an_interrupted_run_leaves_its_steps_and_is_not_called_passed(tmp_path):
    def interrupt(deadline):
        raise KeyboardInterrupt

    stages = {0.5: {"build": lambda deadline: {"status": "passed"}}, 1: {"tests": interrupt}}
    with pytest.raises(KeyboardInterrupt):
        run_stages(stages, 10, Report(tmp_path / "out.json", False))
    stored = json.loads((tmp_path / "out.json").read_text())
    assert (stored["status"], list(stored["steps"])) == ("incomplete", ["build"])


def test_missing_tools_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(steps, "missing", lambda *modules: ["hypothesis"])
    check = Check(tmp_path, False, 1)
    assert check.sanitizer(0) == {"status": "incomplete", "reason": "compute-sanitizer was not found"}
    assert check.tests(0) == {"status": "incomplete", "reason": "needs hypothesis"}


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("echo '  reference  ok, 9 checks'", "passed"),
        ("echo 'Target application terminated'", "incomplete"),
        ("exit 1", "failed"),
        ("echo '========= Error: Device not supported.'; exit 1", "incomplete"),
    ],
)
def test_a_sanitizer_that_checked_nothing_has_not_passed(tmp_path, monkeypatch, script, status):
    (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert Check(tmp_path, False, 1).sanitizer(time.monotonic() + 60)["status"] == status


def test_the_processes_share_out_every_test_and_report_a_failure(tmp_path):
    check = Check(tmp_path, False, 2)
    steps.copy(("scripts",), check.site)
    (check.site / "tests" / "gpu").mkdir(parents=True)
    (check.site / "tests" / "gpu" / "test_some.py").write_text(
        "import pytest\n"
        "@pytest.mark.gpu\n"
        "@pytest.mark.parametrize('n', range(5))\n"
        "def test_it(n): assert n != 3\n"
        "def test_unmarked(): assert False\n"
    )
    check.environment.update(ONLY_XDIST)
    step = check.tests(time.monotonic() + 300)
    assert (step["status"], step["counts"]) == ("failed", {"passed": 4, "failed": 1})
    assert step["failures"][0]["test"].endswith("test_it[3]")


def test_a_failure_is_kept_when_time_then_runs_out(tmp_path, monkeypatch):
    """Catches a pytest that is killed before it writes its report, which would turn a failure into "incomplete"."""
    check, hanging, real = Check(tmp_path, False, 1), tmp_path / "hanging", processes._wait
    steps.copy(("scripts",), check.site)
    (check.site / "tests" / "gpu").mkdir(parents=True)
    (check.site / "tests" / "gpu" / "test_some.py").write_text(
        "import pathlib, time, pytest\n"
        "pytestmark = pytest.mark.gpu\n"
        "def test_wrong(): assert False\n"
        f"def test_slow(): pathlib.Path({str(hanging)!r}).touch(); time.sleep(600)\n"
    )

    def wait_until_it_hangs(process, deadline):
        while not hanging.exists() and process.poll() is None:
            time.sleep(0.05)
        time.sleep(1)  # The worker's report of the failure is on its way.
        return real(process, deadline)

    monkeypatch.setattr(processes, "_wait", wait_until_it_hangs)
    check.environment.update(ONLY_XDIST)
    step = check.tests(0)
    assert (step["status"], step["counts"]) == ("failed", {"failed": 1})


def test_with_no_gpu_it_says_so_and_keeps_earlier_results(tmp_path):
    (tmp_path / "out.json").write_text("earlier")
    done = run_the_check(tmp_path / "out.json")
    assert done.returncode == 1
    assert "PyTorch finds no GPU" in done.stdout
    assert (tmp_path / "out.json").read_text() == "earlier"


def test_a_second_check_on_the_same_output_is_refused(tmp_path):
    output = tmp_path / "out.json"
    with filelock.FileLock(tmp_path / ".out.json.lock"):
        done = run_the_check(output)
    assert (done.returncode, done.stdout) == (2, "")
    assert f"another run is writing {output}: wait for it, or choose another --output" in done.stderr
    assert not output.exists()
