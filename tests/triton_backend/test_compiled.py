"""What the interpreter cannot show: the kernels compile for each GPU, and the machine code is what the design needs."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.toolchain,
    pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton"),
]

JOBS = [("main", 80), ("main", 90), ("main", 100), ("main", 120), ("formats", 90)]
DRAW_STAGES = ("find_cutoffs", "scan", "finish", "redo")
OTHER_STAGES = ("rank", "gradient", "draw_by_class", "choose", "flip_coins", "random_words")


def printed_by(module, *arguments, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"} | variables
    command = [sys.executable, "-m", f"tests.triton_backend.{module}", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@functools.cache
def report(job, architecture):
    return printed_by("report", job, str(architecture))


def spills(name, facts):
    return facts["spilled"] > 0


def loses_float64(name, facts):
    """A Python float becomes float32 unless it is annotated, and so does a constant that is assigned to a local."""
    if name.endswith(("choose", "random_words")):  # They take no float.
        return False
    arguments = facts["float64_parameters"] == facts["float64"] > 0
    return not arguments or "fp32" in facts["types"] or (name.startswith("inverse_cdf") and not facts["has_log2_e"])


def has_narrow_loads(name, facts):
    """Logits come in 16 bytes. The only other loads are those of `allowed`, and a guarded one of the excluded ids."""
    if "loop" not in facts:
        return False
    loads = {opcode: count for opcode, count in facts["loop"].items() if opcode.startswith("LDG")}
    narrow = {opcode: count for opcode, count in loads.items() if ".128" not in opcode}
    groups = facts["tokens"] // 8
    expected = {
        "allowed flags": {"LDG.E.U8": facts["tokens"]},
        "allowed bits": {"LDG.E": groups},
        "float64": {"LDG.E.64": groups},  # No shift needs the following group's last token, so ptxas halves its load.
    }
    return narrow == loads or narrow != expected.get(name.partition("/")[0], {}) or len(facts["guarded_loads"]) > 1


def faults(kernels):
    checks = (spills, loses_float64, has_narrow_loads)
    return {(name, check.__name__) for name, facts in kernels.items() for check in checks if check(name, facts)}


@pytest.mark.parametrize(("job", "architecture"), JOBS)
def test_the_machine_code(job, architecture):
    """One test for each compilation, so that parallel workers never repeat one."""
    found = report(job, architecture)
    kernels = found["kernels"]
    assert faults(kernels) == set()
    for name, facts in kernels.items():
        if name.endswith(("finish", "redo", "rank", "flip_coins")):
            # What decides uses no approximate float32. The one exception is a range check inside float64's exp.
            assert set(facts["inexact"]) <= {"abs.ftz.f32"}, name
    if job != "main":
        guided = kernels["guided/scan"]
        assert sum(guided["loop"].values()) <= 42 * guided["tokens"]
        return

    assert {name.partition("/")[2] for name in kernels} == {*DRAW_STAGES, *OTHER_STAGES}
    assert found["variants"] == 4, "a number, a rule, a width or an optional tensor caused a recompilation"
    for name, most in [("inverse_cdf/scan", 16), ("gumbel/scan", 27)]:
        scan = kernels[name]
        assert scan["inexact"] == ["ex2.approx.ftz.f32"], "the error bound knows of no other approximation"
        # These catch a change of layout, after which warps would share blocks and trade them through shared memory.
        assert not any(opcode.startswith(("BAR", "STS", "LDS.")) for opcode in scan["loop"]), name
        assert sum(scan["loop"].values()) <= most * scan["tokens"], name
        assert scan["registers"] <= 128, name


def test_planted_faults_are_caught():
    side_effect = ("narrow/scan", "spills")  # Under Triton 3.6, the mutant's many small loads really do spill.
    assert faults(report("planted", 90)["kernels"]) - {side_effect} == {
        ("narrow/scan", "has_narrow_loads"),
        ("float32/scan", "loses_float64"),
        ("spill/scan", "spills"),
    }


def test_the_compiled_code_gives_the_tokens_of_the_reference():
    """Catches what only the compiler does: a narrowed constant, a wrong layout, a misaligned load, libdevice's log."""
    agreed = printed_by("executed")
    assert {name for name in agreed if not agreed[name]} == {"planted_float32", "planted_min_p"}


def test_triton_debug_asserts_nothing_of_the_sums_that_wrap_on_purpose():
    assert printed_by("report", "asserts", "90", TRITON_DEBUG="1") == {"asserts": False}
