"""The steps of the check. Each runs until a deadline, and returns what it found."""

import importlib.util
import json
import os
import platform
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scripts.gpu_check import processes
from scripts.gpu_check.processes import Done
from scripts.gpu_check.report import Step, count_tests, outcome, skipped

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ("pyproject.toml", "setup.py", "CMakeLists.txt", "MANIFEST.in", "README.md", "csrc", "mdm_kernels")
TEST_SOURCES = ("pyproject.toml", "conftest.py", "tests", "benchmarks", "scripts")
SHAPES = ((8192, 50258), (64, 128256))
SANITIZERS = ("memcheck", "racecheck", "synccheck")
BACKENDS = ("cuda", "triton")
GPU_TEST = r'mark\.gpu|-gpu"|def test_\w+\((?:target|kernel)\b'
PYTHON = (sys.executable, "-B")

PROBE = """
import json, torch
gpus = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
gpus = [{"name": g.name, "architecture": f"{g.major}{g.minor}", "memory_bytes": g.total_memory} for g in gpus]
print(json.dumps({"torch": torch.__version__, "cuda": torch.version.cuda, "gpus": gpus}))
"""


def missing(*modules: str) -> list[str]:
    return [module for module in modules if importlib.util.find_spec(module) is None]


def toolkit_program(name: str) -> str | None:
    places = [os.environ.get("PATH", ""), os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")]
    return shutil.which(name, path=os.pathsep.join(places))


def copy(names: tuple[str, ...], destination: Path) -> None:
    destination.mkdir(exist_ok=True)
    for name in names:
        if (ROOT / name).is_dir():
            ignored = shutil.ignore_patterns("__pycache__", "*.so", "*.pyd")
            shutil.copytree(ROOT / name, destination / name, ignore=ignored, dirs_exist_ok=True)
        else:
            shutil.copyfile(ROOT / name, destination / name)


class Check:
    def __init__(self, folder: Path, rehearsal: bool, jobs: int) -> None:
        self.folder, self.site, self.rehearsal, self.jobs = folder, folder / "site", rehearsal, jobs
        self.device, self.architectures = "cpu" if rehearsal else "cuda", ["90"]
        self.sanitizer_program = toolkit_program("compute-sanitizer")
        self.environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
        self.environment.update(
            PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
            PYTHONPATH=os.pathsep.join(filter(None, [str(self.site), os.environ.get("PYTHONPATH")])),
            PYTHONDONTWRITEBYTECODE="1",
            TRITON_CACHE_DIR=str(folder / "triton"),
            TORCHINDUCTOR_CACHE_DIR=str(folder / "inductor"),
            HF_HUB_OFFLINE="1",
            OMP_NUM_THREADS="1",
        )
        self.site.mkdir()

    def run(self, command: list[str], deadline: float, **variables: str) -> Done:
        return processes.run(command, self.environment | variables, self.site, deadline)

    def run_all(self, commands: list[list[str]], deadline: float, **variables: str) -> list[Done]:
        with ThreadPoolExecutor(len(commands)) as pool:
            return list(pool.map(lambda command: self.run(command, deadline, **variables), commands))

    def _command(self, *words: str) -> list[str]:
        return [*PYTHON, "-m", "mdm_kernels", *words, "--device", self.device]

    def machine(self, deadline: float) -> Step:
        done = self.run([*PYTHON, "-W", "ignore", "-c", PROBE], deadline)
        if done.status != 0:
            return {**outcome([done]), "status": "failed", "reason": f"{sys.executable} cannot import torch"}
        facts = json.loads(done.output.splitlines()[-1])
        facts.update(python=platform.python_version(), system=f"{platform.system()} {platform.machine()}")
        if not facts["gpus"] and not self.rehearsal:
            return {"status": "failed", "reason": "PyTorch finds no GPU; --rehearse runs without one", **facts}
        self.architectures = sorted({gpu["architecture"] for gpu in facts["gpus"]}) or self.architectures
        return {"status": "passed", **facts}

    def build(self, deadline: float) -> Step:
        source, nvcc = self.folder / "source", os.environ.get("CUDACXX") or toolkit_program("nvcc")
        copy(SOURCES, source)
        command = [*PYTHON, "-m", "pip", "install", "--no-build-isolation", "--no-index", "--no-deps", "--no-cache-dir"]
        command += ["--disable-pip-version-check", "--target", str(self.site), str(source)]
        variables = {"MDM_KERNELS_STRICT": "1", "MDM_KERNELS_CUDA": "ON" if nvcc else "OFF"}
        if nvcc:
            variables.update(CUDACXX=nvcc, CUDAARCHS=";".join(f"{name}-real" for name in self.architectures))
        step = outcome([self.run(command, deadline, **variables)], architectures=self.architectures)
        if step["status"] != "passed":
            copy(("mdm_kernels",), self.site)  # Triton needs no build, so the other steps can still check it.
        copy(TEST_SOURCES, self.site)
        return {**step, **skipped("nvcc was not found")} if step["status"] == "passed" and not nvcc else step

    def doctor(self, deadline: float) -> Step:
        done = self.run(self._command("doctor"), deadline)
        step = outcome([done], report=done.output.splitlines()[-100:])
        absent = [" ".join(line.split()) for line in done.output.splitlines() if " absent: " in line]
        return {**step, **skipped("; ".join(absent))} if absent and step["status"] == "passed" else step

    def generate(self, deadline: float) -> Step:
        """The main job. Each backend must write the reference's text."""
        backends = ("reference", "cpu") if self.rehearsal else ("reference", *BACKENDS)
        command = self._command("generate", "--quiet", "--seed", "1", "--prompt", "And the king said")
        command += ["--length", "24", "--samples", "2", "--backend"]
        results = self.run_all([[*command, backend] for backend in backends], deadline)
        step = outcome(results, texts={name: done.output for name, done in zip(backends, results, strict=True)})
        if step["status"] == "passed" and len(set(step["texts"].values())) > 1:
            step.update(status="failed", reason="the backends wrote different texts", output=str(step["texts"]))
        return step

    def tests(self, deadline: float) -> Step:
        return self._pytest("not triton", deadline)

    def triton(self, deadline: float) -> Step:
        """Triton's tests go last: they mostly wait for its compiler, and must not use up the other steps' time."""
        return self._pytest("triton", deadline)

    def _pytest(self, keywords: str, deadline: float) -> Step:
        if lacking := missing("pytest", "xdist", "hypothesis", "scipy"):
            return skipped(f"needs {' and '.join(lacking)}")
        # Only files with GPU tests are collected, since the others import packages that need not be here.
        marked = [path for path in sorted(self.site.glob("tests/**/test_*.py")) if _names_a_gpu_test(path)]
        choice = ["-m", "gpu", "-k", keywords, *map(str, marked)]
        if self.rehearsal:
            stand_ins = "test_models or (known_answer and (reference or triton))"
            choice = ["-m", "not gpu", "-k", f"{keywords} and ({stand_ins})", "tests/gpu", "tests/conformance"]
        report = self.folder / f"{keywords}.xml"
        command = [*PYTHON, "-m", "pytest", "-q", "--tb=short", "-p", processes.__name__, "-p", "no:cacheprovider"]
        # Neighbouring tests share Triton's compiled kernels, so each process starts on a stretch of its own.
        command += ["--numprocesses", str(self.jobs), "--dist", "worksteal", f"--junitxml={report}", *choice]
        done = self.run(command, deadline)
        step = outcome([done], **count_tests(report))
        if step["status"] == "incomplete" and step["failures"]:
            step.update(status="failed", reason="a test failed, and then time ran out")
        if step["status"] == "passed" and not step["counts"].get("passed"):
            step.update(skipped("every test was skipped"))
        return step

    def sanitizer(self, deadline: float) -> Step:
        if self.sanitizer_program is None:
            return skipped("compute-sanitizer was not found")
        options = ["--error-exitcode", "1", "--report-api-errors", "no", "--kernel-name", "kns=mdm"]
        options += ["--require-cuda-init", "no" if self.rehearsal else "yes"]
        commands = [[self.sanitizer_program, "--tool", tool, *options, *self._command("doctor")] for tool in SANITIZERS]
        # With PyTorch's allocator caching, a read past the end of a tensor would land in memory that is valid.
        results = self.run_all(commands, deadline, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
        last_lines = [done.output.strip().rpartition("\n")[2] for done in results]
        step = outcome(results, summaries=dict(zip(SANITIZERS, last_lines, strict=True)))
        if any("Device not supported" in done.output for done in results):
            return {**step, **skipped("compute-sanitizer does not support this device")}
        # The sanitizer can exit with 0 though its program crashed on starting, and so was never checked.
        if step["status"] == "passed" and not all(re.search(r"reference +ok", done.output) for done in results):
            step.update(skipped("the doctor did not run to its end under compute-sanitizer"), output=results[0].output)
        return step

    def timings(self, deadline: float) -> Step:
        options = ["--dtype", "bfloat16", "--peers", "eager"]
        shapes = [["--rows", str(2 if self.rehearsal else rows), "--vocab", str(size)] for rows, size in SHAPES]
        return self._bench([[*options, *shape] for shape in shapes], deadline)

    def decoding(self, deadline: float) -> Step:
        return self._bench([["--confidence"]], deadline)

    def _bench(self, runs: list[list[str]], deadline: float) -> Step:
        results, measured, path = [], [], self.folder / "bench.json"
        command = self._command("bench", "--seconds", "0.02" if self.rehearsal else "0.3", "--json", str(path))
        for options in runs:
            results.append(self.run([*command, *options], deadline))
            if path.exists():
                measured.append(json.loads(path.read_text(encoding="utf-8")))
                path.unlink()
        return outcome(results, tables=[done.output.splitlines()[-100:] for done in results], bench=measured)


def _names_a_gpu_test(path: Path) -> bool:
    text = path.read_text(encoding="utf-8")
    return path.parent.name in ("conformance", "gpu") or bool(re.search(GPU_TEST, text))
