"""Builds driver.cpp. `python3 tests/cpu/drivers.py NAME...` needs no package, so CI runs it during the install."""

import fcntl
import hashlib
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
CSRC = ROOT / "csrc"
_SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
COMMANDS = {
    "neon": ["aarch64-linux-gnu-g++", "-O2", "-static"],
    "avx512": ["g++", "-O1", "-mavx2", "-mfma", "-mf16c", f"-include{HERE}/avx512.h"],
    "sanitized": ["g++", "-O1", "-march=native", *_SANITIZERS, f"-include{HERE}/faults.h"],
}


def built(name):
    """The program, named by a hash of all that goes into it. Of several processes, one builds and the others wait."""
    command = [*COMMANDS[name], "-std=c++17", "-w", "-ffp-contract=off", "-pthread", "-DMDM_ISA=driven", f"-I{CSRC}"]
    inputs = [HERE / "driver.cpp", *sorted(HERE.glob("*.h")), *sorted(CSRC.glob("c[op]*/*.*"))]
    digest = hashlib.sha256(repr((command, [path.read_bytes() for path in inputs])).encode())
    program = ROOT / "build" / "drivers" / digest.hexdigest()[:16]
    program.parent.mkdir(parents=True, exist_ok=True)
    with open(program.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.exists():
            # As one unit, they parse the standard headers once.
            included = [f"-include{CSRC}/cpu/{unit}.cpp" for unit in ("launch", "select", "choose", "kernels")]
            partial = program.with_suffix(".partial")
            subprocess.run([*command, *included, inputs[0], "-o", partial], check=True)
            partial.rename(program)
    return program


if __name__ == "__main__":
    for name in sys.argv[1:]:
        built(name)
