"""The kernels are clean under ASan, UBSan and TSan, and the same runs catch faults that are planted in them.

To compile once for each sanitizer, a copy of the source holds every fault behind a switch that the environment sets.
With no switch set, the copy does what the source does.
"""

import os
import re
import shutil
import subprocess

import pytest

from mdm_kernels.backends._interface import Unavailable
from tests.cuda import builds

pytestmark = pytest.mark.toolchain

#: name -> (file, expression, what replaces it, what must be reported)
FAULTS = {
    "wide load past the row": ("row.cuh", "to > dense_bytes_", "to > dense_bytes_ + 16", "AddressSanitizer"),
    "wide load before the row": ("row.cuh", "from < 0", "false", "AddressSanitizer"),
    "single load past the row": ("row.cuh", "first + k < rows_.vocabulary", "true", "AddressSanitizer"),
    "prefetch past the row": ("row.cuh", "offset + 32 * bytes_ > dense_bytes_", "false", "AddressSanitizer"),
    "skipped row read": ("row.cuh", "rows.index[n] >= 0", "true", "AddressSanitizer"),
    "shared memory too small": ("cutoff.cuh", "(threads + 1)", "threads", "AddressSanitizer"),
    "no room for cutoffs": ("launch.cu", "sizeof(double)", "0", "AddressSanitizer"),
    "alignment assumed": ("row.cuh", "reinterpret_cast<uintptr_t>(data_) % 16", "0", "misaligned address"),
    "shuffle in a divergent branch": (
        "packed.cuh",
        "__any_sync(kAllLanes, live)",
        "live",
        "the lanes of a warp wait at different places",
    ),
    "margin too thin": ("decide.cuh", "kSumError", "kSumError / 20", "wrong token"),
    "top-p margin too thin": ("cutoff.cuh", "kWeightError", "kWeightError / 20", "wrong token"),
    "lead of zero forgotten": ("race.cuh", "1u << j", "0u", "wrong token"),
}

BARRIER = re.compile(r"__sync(?:threads|warp)\(\)")
#: Every barrier in the source. Each one is a fault too, by its absence.
BARRIERS = [
    f"{path.name}:{number}"
    for path in sorted((builds.CSRC / "cuda").iterdir())
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if BARRIER.search(line)
]

SWITCH = """
#include <cstdlib>
#include <cstring>
inline const char* const planted_fault = getenv("PLANTED_FAULT");
#define PLANTED(name) (planted_fault && __builtin_strcmp(planted_fault, name) == 0)
"""


def plant(folder):
    for barrier in BARRIERS:
        name, number = barrier.split(":")
        lines = (folder / name).read_text().splitlines()
        lines[int(number) - 1] = BARRIER.sub(rf'(PLANTED("{barrier}") ? void() : \g<0>)', lines[int(number) - 1])
        (folder / name).write_text("\n".join(lines))
    for fault, (name, right, wrong, _) in FAULTS.items():
        text = (folder / name).read_text()
        assert text.count(right) == 1, f"{name} no longer has one `{right}`: update FAULTS"
        (folder / name).write_text(text.replace(right, f'(PLANTED("{fault}") ? ({wrong}) : ({right}))'))


def driver(sanitizers, *defines):
    """Returns a function that runs the driver with a fault, or with none."""
    try:
        compiler = builds.compiler("g++")
    except Unavailable as reason:
        pytest.skip(str(reason))
    flags = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-O1", "-g1", *defines, *builds.HOST_FLAGS]
    # Older sanitizer runtimes fail at random under the address randomisation of newer kernels.
    launcher = ["setarch", "-R"] if builds.succeeds("setarch", "-R", "true") else []

    def build(folder):
        (folder / "probe.cpp").write_text("int main() {}")
        probe = folder / "probe"
        if not builds.succeeds(compiler, *flags, folder / "probe.cpp", "-o", probe):
            pytest.skip(f"g++ cannot link with -fsanitize={sanitizers}")
        for part in ("common", "cuda"):
            shutil.copytree(builds.CSRC / part, folder / part)
        plant(folder / "cuda")
        (folder / "switch.h").write_text(SWITCH)
        builds.run(compiler, "-O1", "-c", builds.EMULATOR / "scheduler.cpp", "-o", folder / "scheduler.o")
        units = [folder / "scheduler.o", builds.EMULATOR / "driver.cpp", "-xc++", folder / "cuda/launch.cu"]
        builds.run(compiler, *flags, f"-I{folder}", "-include", folder / "switch.h", *units, "-o", folder / "driver")

    inputs = [*builds.sources(builds.EMULATOR), flags, FAULTS, SWITCH]
    program = builds.cached(f"cuda-{sanitizers.partition(',')[0]}", inputs, build) / "driver"

    def run(fault=None):
        options = f"halt_on_error=1:detect_leaks=0:symbolize={int(fault is None)}"
        environment = {**os.environ, "ASAN_OPTIONS": options, "TSAN_OPTIONS": options}
        environment.update({"PLANTED_FAULT": fault} if fault else {})
        result = subprocess.run([*launcher, program], env=environment, capture_output=True, text=True, timeout=300)
        return result.returncode, result.stdout + result.stderr

    return run


@pytest.fixture(scope="module")
def asan():
    """Every other build emulates the other toolkit and GPU, so both run with no build more."""
    return driver("address,shift,signed-integer-overflow,float-cast-overflow", "-DEMULATE_T4")


@pytest.fixture(scope="module")
def tsan():
    return driver("thread")


def test_no_bad_access_or_overflow(asan):
    assert asan() == (0, "finished\n")


def test_no_race(tsan):
    assert tsan() == (0, "finished\n")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(asan, fault):
    status, output = asan(fault)
    assert status != 0
    assert FAULTS[fault][-1] in output


@pytest.mark.parametrize("barrier", BARRIERS)
def test_a_missing_barrier_is_caught(tsan, barrier):
    status, output = tsan(barrier)
    assert status != 0
    assert "ThreadSanitizer: data race" in output
