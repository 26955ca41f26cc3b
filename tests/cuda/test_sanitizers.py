"""The kernels are clean under ASan, UBSan and TSan, and the same runs catch faults that are planted in them.

To compile once for each sanitizer, a copy of the source holds every fault behind a switch that the environment sets.
With no switch set, the copy does what the source does. A fault replaces the value that is assigned on a line that
ends in `// Fault site: <name>`.
"""

import os
import re
import shutil
import subprocess

import pytest

from mdm_kernels._core.kernels import Unavailable
from tests.cuda import builds

pytestmark = pytest.mark.toolchain

DRIVER = builds.EMULATOR.with_name("driver")
OUT_OF_STEP = "the lanes of a warp wait at different places"

#: name -> (site, the wrong value with {} for the right one, what must be reported)
FAULTS = {
    "wide load past the row": ("load_end", "{} - 16", "AddressSanitizer"),
    "wide load before the row": ("load_start", "max({}, 0)", "AddressSanitizer"),
    "single load past the row": ("token_exists", "true", "AddressSanitizer"),
    "prefetch past the row": ("prefetch_end", "0", "AddressSanitizer"),
    "skipped row read": ("skipped", "false", "AddressSanitizer"),
    "weight written past the row": ("weight_exists", "true", "AddressSanitizer"),
    "shared memory too small": ("room_for_queues", "{} / 2", "AddressSanitizer"),
    "no room to list rows": ("room_for_lists", "int64_t{{0}}", "AddressSanitizer"),
    "no room for a rule's filters": ("room_to_filter", "needs_cutoffs(call)", "AddressSanitizer"),
    "no room to pool histograms": ("room_for_pool", "{} - 1", "AddressSanitizer"),
    "gradient's alignment assumed": ("weight_skew", "0u", "misaligned address"),
    "margin of the scanned mass too thin": ("scanned_error", "{} / 200", "wrong token"),
    "carry between a bin's words lost": ("carry", "false", "wrong cutoff"),
    "a slice's histogram left out": ("slices_pooled", "{} - 1", "wrong cutoff"),
    "search ends in a bin of several values": ("one_value", "true", "wrong cutoff"),
    "top skipped that is the floor": ("has_any", "top_of(index) > least", "wrong cutoff"),
    "tile unread whose runner-up is the floor": ("has_several", "runner_up_of(index) > least", "wrong cutoff"),
    "runner-up missed in the top's lane": ("beside_top", "-kInfinity", "wrong score"),
    "runner-up dropped that is the cutoff": ("top_is_alone", "runners_up_[index] <= cutoff_", "wrong score"),
    "no room to deal a lane's values": ("room_to_deal", "{} / 2", "AddressSanitizer"),
    "tile dropped whose top is the cutoff": ("tile_dropped", "index && top <= cutoff_", "wrong score"),
    "penalty at the end of a tile missed": ("end_of_penalties", "{} - 2", "wrong token"),
    "penalty at the end of a tile not dealt": ("end_of_dealt_keys", "{} - 2", "wrong token"),
    "keys beyond a warp's lanes not counted": ("generated_further", "0", "wrong token"),
    "no room for stripes": ("room_for_stripes", "{} / 8", "AddressSanitizer"),
    "alignment assumed": ("skew", "0", "misaligned address"),
    "shuffle in a divergent branch": ("any_live", "live", OUT_OF_STEP),
    "margin too thin": ("edge_error", "{} / 20", "wrong token"),
    "top-p margin too thin": ("top_p_error", "{} / 20", "wrong token"),
    "lead of zero forgotten": ("unbounded_groups", "0u", "wrong token"),
    "packed mask read past its row": ("mask_byte_exists", "true", "AddressSanitizer"),
    "mask read past its row": ("mask_load_end", "{} - 8", "AddressSanitizer"),
    "mask's alignment assumed": ("mask_skew", "0", "misaligned address"),
    "one team searches alone": ("teams_in_step", "own_.top_k > 0", OUT_OF_STEP),
    "undecided row taken as final": ("is_final", "true", "wrong token"),
    "no float64 redo of near ties": ("may_doubt", "false", "wrong outcome"),
    "limit never in doubt": ("most_revealed", "fewest", "wrong outcome"),
    "sum of entropies never in doubt": ("sum_in_doubt", "false", "wrong outcome"),
    "ranking that does not wait for a redo": ("holds_up_a_ranking", "false", "wrong outcome"),
    "rounded confidences ranked unrounded": ("rules_order", "true", "wrong outcome"),
    "no room to sort": ("room_to_sort", "{} - 1", "AddressSanitizer"),
    "sort past the last candidate": ("partner_exists", "true", "AddressSanitizer"),
    "ties not to the left": ("ranked_by_tag", "!same_tier(front, back)", "wrong outcome"),
    "last ids ranked with the others": ("ranked_by_tag", "front_key == back_key", "wrong outcome"),
    "entropy of earlier rounds forgotten": ("spent_so_far", "costs.total", "wrong outcome"),
}

SITE = re.compile(r"(?<= = )(.*);( +// Fault site: (\w+))$", re.MULTILINE)
BARRIER = re.compile(r"__(?:syncthreads|syncwarp|threadfence)\(\)(?!;  // For the compiler)")
#: Every barrier and fence. Each one is a fault too, by its absence.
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
    for path in folder.iterdir():
        path.write_text(SITE.sub(switched, path.read_text()))


def switched(match):
    right, comment, name = match.groups()
    value = f"({right})"
    for fault, (site, wrong, _) in FAULTS.items():
        if site == name:
            value = f'PLANTED("{fault}") ? ({wrong.format(f"({right})")}) : {value}'
    return f"{value};{comment}"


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
        units = [folder / "scheduler.o", DRIVER / "main.cpp", *builds.kernel_unit(folder, folder)]
        builds.run(compiler, *flags, "-include", folder / "switch.h", *units, "-o", folder / "driver")

    inputs = [*builds.sources(builds.EMULATOR, DRIVER), flags, FAULTS, SWITCH]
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


def test_the_sites_in_the_source_are_those_of_the_faults():
    sites = [name for path in builds.sources() for *_, name in SITE.findall(path.read_text())]
    assert sorted(sites) == sorted({site for site, *_ in FAULTS.values()})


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
    assert re.search("ThreadSanitizer: (data race|SEGV)", output)  # An index that is read too early is garbage.
