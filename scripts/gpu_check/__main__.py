"""Build, test, sanitize and time the GPU backends with no network, within a time limit, and write one results file.

Everything happens in a temporary folder, so neither the checkout nor the Python environment changes. The status is 0
if every step passed, 1 if one failed, and 3 if one could not be run. docs/guides/gpu.md lists what must be installed.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock  # PyTorch depends on it.

from scripts.gpu_check import processes
from scripts.gpu_check.report import Report, Step
from scripts.gpu_check.steps import ROOT, Check

STATUSES = {"passed": 0, "failed": 1, "incomplete": 3}

#: Steps that run at once, by name. Each takes its deadline.
Stage = dict[str, Callable[[float], Step]]


def run_together(stage: Stage, deadline: float) -> dict[str, Step]:
    def timed(step: Callable[[float], Step]) -> Step:
        began = time.monotonic()
        return {**step(deadline), "seconds": round(time.monotonic() - began, 1)}

    with ThreadPoolExecutor(len(stage)) as pool:
        try:
            return dict(zip(stage, pool.map(timed, stage.values()), strict=True))
        except KeyboardInterrupt:
            processes.INTERRUPTED.set()
            pool.shutdown()
            processes.INTERRUPTED.clear()
            raise


def run_stages(stages: dict[float, Stage], seconds: float, report: Report) -> str:
    """Each stage must end by its share of `seconds`, so it also gets what the earlier ones left. Returns the status."""
    start = time.monotonic()
    for share, stage in stages.items():
        for name, step in run_together(stage, start + share * seconds).items():
            report.add(name, step)
            if name == "machine" and step["status"] == "failed":
                return "failed"  # Nothing was checked, so an earlier results file stays.
        report.write()  # So that a run that is killed leaves what it had.
    return report.finish()


def stages_of(check: Check) -> dict[float, Stage]:
    checks: Stage = {"doctor": check.doctor, "generate": check.generate, "tests": check.tests}
    if check.sanitizer_program or not check.rehearsal:  # With no GPU it has no kernel to watch.
        checks["sanitizer"] = check.sanitizer
    return {
        0.1: {"machine": check.machine},
        0.3: {"build": check.build},
        0.65: checks,
        0.78: {"timings": check.timings},
        0.88: {"decoding": check.decoding},
        1.0: {"triton": check.triton},
    }


def main() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: gpu-check.json in runs/")
    parser.add_argument("--rehearse", action="store_true", help="run each step on the CPU, in a small form")
    parser.add_argument("--seconds", type=int, default=580, help="the time limit of the whole check (default: 580)")
    parser.add_argument(
        "--jobs", type=int, default=min(cores, 16), help="test processes, of about 1 GiB of GPU memory each"
    )
    args = parser.parse_args()
    output = args.output or ROOT / "runs" / ("gpu-check-rehearsal.json" if args.rehearse else "gpu-check.json")
    if args.seconds < 1 or args.jobs < 1:
        parser.error("--seconds and --jobs must be at least 1")
    if output.exists() and not output.is_file():
        parser.error(f"{output} is a folder or a device, expected a file name")
    processes.unwind_on_sigterm()  # That ends the children and cleans up.
    try:
        output = output.resolve()
        claim = filelock.FileLock(output.with_name(f".{output.name}.lock"), timeout=0)
        with claim, tempfile.TemporaryDirectory(prefix="mdm-gpu-check-") as folder:
            stages = stages_of(Check(Path(folder), args.rehearse, args.jobs))
            return STATUSES[run_stages(stages, args.seconds, Report(output, args.rehearse))]
    except KeyboardInterrupt:
        print("gpu-check: interrupted", file=sys.stderr)
        return 130
    except filelock.Timeout:
        print(f"gpu-check: another run is writing {output}: wait for it, or choose another --output", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"gpu-check: error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
