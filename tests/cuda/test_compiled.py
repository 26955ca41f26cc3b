"""What nvcc makes of the kernels. These inspect the built extension or, if that is stale, one cached build."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import cuda_instructions
from benchmarks.cuda_instructions import H100_INSTRUCTIONS_PER_BYTE, LOGITS_PER_LANE, cuobjdump
from mdm_kernels._core.kernels import Unavailable
from tests.cuda import builds

pytestmark = pytest.mark.toolchain

ARCHITECTURES = ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"]
KERNELS = 19
FLOAT64 = ("DADD", "DMUL", "DFMA", "DSETP", "F2F")


def fresh_extension():
    spec = importlib.util.find_spec("mdm_kernels.backends._cuda_native")
    newest = max(path.stat().st_mtime for path in builds.sources())
    return Path(spec.origin) if spec and Path(spec.origin).stat().st_mtime >= newest else None


def cached_extension():
    cmake, nvcc = builds.compiler("cmake"), builds.compiler("nvcc")
    pybind11 = pytest.importorskip("pybind11")

    def build(folder):
        options = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
        builds.run(cmake, "-S", builds.ROOT, "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *options)
        builds.run(cmake, "--build", folder, "--target", "_cuda_native")

    inputs = [*builds.sources(), builds.ROOT / "CMakeLists.txt", builds.run(nvcc, "--version"), sys.version]
    return next(builds.cached("cuda-compiled", inputs, build).glob("csrc/cuda/_cuda_native*.so"))


@pytest.fixture(scope="module")
def extension():
    try:
        cuobjdump("--version")
        return fresh_extension() or cached_extension()
    except (Unavailable, FileNotFoundError) as reason:
        pytest.skip(str(reason))


@pytest.fixture(scope="module", params=ARCHITECTURES)
def architecture(request, extension):
    """A target that is missing is a failure, unless this nvcc or this build was never meant to have it."""
    name = request.param
    if f".{name}." not in cuobjdump("-lelf", extension):
        if extension == fresh_extension() or name not in builds.run("nvcc", "--list-gpu-code").split():
            pytest.skip(f"the extension was not built for {name}")
        pytest.fail(f"nvcc knows {name}, but the default build leaves it out")
    return name


@pytest.mark.parametrize(
    ("known", "targets"),
    [
        ("sm_75 sm_80 sm_86 sm_90 sm_100 sm_103 sm_120", "75;80-real;90-real;100-real;120-real"),
        ("sm_70 sm_75 sm_80 sm_90", "75;80-real;90-real"),
        ("sm_80 sm_120", "80;120-real"),
        ("", "75"),
    ],
)
def test_the_default_targets_start_at_the_t4_and_the_oldest_has_ptx(tmp_path, monkeypatch, known, targets):
    """Runs the build file up to where it would first compile, with a stand-in for nvcc that lists `known`."""
    monkeypatch.delenv("CUDAARCHS", raising=False)
    nvcc, script = tmp_path / "nvcc", tmp_path / "targets.cmake"
    nvcc.write_text(f"#!/bin/sh\nprintf '%s\\n' {known}\n")
    nvcc.chmod(0o755)
    script.write_text(f"""
cmake_minimum_required(VERSION 3.22)
macro(enable_language)
  message(STATUS "${{CMAKE_CUDA_ARCHITECTURES}}")
  return()
endmacro()
include("{builds.CSRC}/cuda/CMakeLists.txt")
""")
    try:
        cmake = builds.compiler("cmake")
    except Unavailable as reason:
        pytest.skip(str(reason))
    assert builds.run(cmake, f"-DCMAKE_CUDA_COMPILER={nvcc}", "-P", script) == f"-- {targets}\n"


def test_no_kernel_spills_or_keeps_an_array_in_local_memory(extension, architecture):
    report = cuobjdump("-res-usage", "-arch", architecture, extension)
    usage = re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", report)
    assert len(usage) == KERNELS
    assert [entry for entry in usage if entry[1:] != ("0", "0")] == []


def test_hot_loops_have_wide_loads_and_little_float64(extension, architecture):
    """Catches loads that the compiler split, float64 that crept into the bulk, and a loop that outgrew its budget."""
    for (name, size, _), opcodes in cuda_instructions.hot_loops(extension, architecture).items():
        assert opcodes["LDG.128"] * 16 >= LOGITS_PER_LANE * size
        assert opcodes["LDG"] == 0
        assert sum(opcodes[opcode] for opcode in FLOAT64) < LOGITS_PER_LANE / 2
        if architecture == "sm_90" and (name, size) != ("Gumbel, scored", 2):
            assert opcodes.total() / LOGITS_PER_LANE < size * H100_INSTRUCTIONS_PER_BYTE


def blocks_without_float64(extension, architecture, kernel):
    (name,) = set(re.findall(rf"Function (\w*{kernel}\w+)", cuobjdump("-res-usage", extension)))
    blocks = cuda_instructions.parse(cuobjdump("-sass", "-arch", architecture, "-fun", name, extension))
    return [block.opcodes for block in blocks.values() if not any(block.opcodes[opcode] for opcode in FLOAT64)]


def test_top_k_is_counted_with_no_float64(extension, architecture):
    """A long row compares each value of a tile with a range, and bins those in it. A short one compares 8 with 8."""
    long_rows = blocks_without_float64(extension, architecture, "filter_kernelIf")
    assert any(opcodes["FSETP"] >= 2 * LOGITS_PER_LANE for opcodes in long_rows)
    assert any(opcodes["ATOMS"] >= 3 for opcodes in long_rows)
    short_rows = blocks_without_float64(extension, architecture, "packed_kernel")
    assert any(opcodes["SHFL"] >= 8 and opcodes["ISETP"] >= 64 for opcodes in short_rows)


def parameter_loads(ptx):
    """(parameter, offset, bits) of each load from a kernel's parameters, which may go through address registers."""
    places = {name: (int(number), 0) for name, number in re.findall(r"(\w+_param_(\d))\[", ptx)}
    for target, source, step in re.findall(r"(?:mov|add)\.[bsu]64\s+(%\w+), (%?\w+)(?:, (-?\d+))?;", ptx):
        if source in places:
            places[target] = places[source][0], places[source][1] + int(step or 0)
    for bits, base, step in re.findall(r"ld\.param[.\w]*\.[a-z](\d+)\s[^;]*\[(%?\w+)(?:\+(-?\d+))?\];", ptx):
        if base in places:
            yield places[base][0], places[base][1] + int(step or 0), int(bits)


def test_float64_arguments_stay_float64(extension, tmp_path):
    """Catches an option that is narrowed on its way into a kernel. Every target is compiled from the same structs."""
    fields = ["Draw, params.top_p.value", "Draw, params.min_p.value", "Draw, params.noise_floor"]
    fields += [f"Batch, temperature.{name}" for name in ("value", "boost", "rate")]
    prints = "".join(f'printf("%zu ", offsetof({field}));' for field in fields)
    namespaces = "using namespace mdm;\nusing namespace mdm::cuda;"
    source = f'#include <cstdio>\n#include "cuda/batch.cuh"\n{namespaces}\nint main() {{ {prints} }}'
    (tmp_path / "offsets.cpp").write_text(source)
    flags = [*builds.HOST_FLAGS, f"-I{builds.CSRC}", "-O1", builds.EMULATOR / "scheduler.cpp"]
    builds.run(builds.compiler("g++"), *flags, tmp_path / "offsets.cpp", "-o", tmp_path / "offsets")
    ptx = cuobjdump("-ptx", extension)
    if ".entry" not in ptx:
        pytest.skip("the extension was built without PTX")
    loads = [load for entry in ptx.split(".entry")[1:] if "5Batch" in entry for load in parameter_loads(entry)]
    for field, offset in zip(fields, builds.run(tmp_path / "offsets").split(), strict=True):
        place = int(field.startswith("Batch")), int(offset)
        assert {bits for parameter, start, bits in loads if (parameter, start) == place} == {64}, field


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_the_extension_loads_with_no_driver_and_says_what_is_wrong(extension):
    """Catches a link to libcuda or libtorch, and a launch whose failure goes unnoticed."""
    script = f"""
import sys
sys.path.insert(0, {str(extension.parent)!r})
import _cuda_native
print(_cuda_native.problem_with(0))
try:
    _cuda_native.random_words((), (), None)
except RuntimeError as error:
    print(error)
"""
    problem, error = builds.run(sys.executable, "-c", script).splitlines()
    assert "cudaError" in problem
    assert error == f"mdm_kernels: cannot select the CUDA device: {problem}"
