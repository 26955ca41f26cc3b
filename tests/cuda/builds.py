"""Builds that tests share: made on first use under build/, named by a hash of all that goes into them."""

import fcntl
import hashlib
import shutil
import subprocess
from pathlib import Path

from mdm_kernels._core.kernels import Unavailable

ROOT = Path(__file__).resolve().parents[2]
CSRC = ROOT / "csrc"
EMULATOR = Path(__file__).resolve().parent / "emulator"

#: No contraction, so that one run stands for every host. Like most CUDA code, the kernels view a buffer as many types.
HOST_FLAGS = ("-std=c++17", "-ffp-contract=off", "-fno-strict-aliasing", "-Wno-unknown-pragmas", f"-I{EMULATOR}")
HOST_FLAGS += ("-include", str(EMULATOR / "library.h"))


def compiler(name):
    path = shutil.which(name)
    if path is None:
        raise Unavailable(f"needs {name}")
    return path


def run(*command):
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{' '.join(result.args)} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def succeeds(*command):
    try:
        run(*command)
    except (OSError, RuntimeError):
        return False
    return True


def sources(*folders):
    return sorted(path for folder in (CSRC / "common", CSRC / "cuda", *folders) for path in folder.iterdir())


def kernel_unit(csrc, folder):
    """Arguments that make a host compiler build the kernels under `csrc`. As one unit they take half the time."""
    unit = folder / "kernels.cpp"
    unit.write_text("".join(f'#include "cuda/{path.name}"\n' for path in sorted((csrc / "cuda").glob("*.cu"))))
    return [f"-I{csrc}", unit]


def cached(name, inputs, build):
    """The folder that `build(folder)` has filled. Of several processes, one builds and the others wait for it."""
    digest = hashlib.sha256()
    for item in inputs:
        digest.update(hashlib.sha256(item.read_bytes() if isinstance(item, Path) else repr(item).encode()).digest())
    home = ROOT / "build" / name
    home.mkdir(parents=True, exist_ok=True)
    folder = home / digest.hexdigest()[:16]
    with open(home / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.is_dir():
            partial = home / "partial"
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            build(partial)
            partial.rename(folder)
    return folder
