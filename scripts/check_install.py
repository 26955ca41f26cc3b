"""Check the installed package: its compiled modules load, and the CPU kernels run on PyTorch's own threads.

    python scripts/check_install.py

With MDM_KERNELS_CUDA=ON, the CUDA module must load too. Threads are checked on Linux only.
"""

import importlib
import os
import re
import sys
from pathlib import Path

import numpy as np
import torch

import mdm_kernels as mk


def thread_count() -> int:
    return len(os.listdir("/proc/self/task"))


def openmp_runtimes() -> set[str]:
    return set(re.findall(r"/\S*/lib[gi]?omp[^/\s]*$", Path("/proc/self/maps").read_text(), re.MULTILINE))


def check_threads() -> None:
    """A pool's threads outlive the call that starts them, so counting threads shows whose pool a call used."""
    torch.set_num_threads(2)
    logits = torch.from_numpy(np.zeros((64, 50_000), np.float32))  # NumPy's zeros start no thread.
    at_first = thread_count()
    mk.sample(logits, seed=0, backend="cpu")
    after_ours = thread_count()
    logits.amax(-1)
    started = (after_ours - at_first, thread_count() - after_ours)
    runtimes = openmp_runtimes()
    assert started == (1, 0), f"a draw left {started[0]} new threads, and PyTorch then needed {started[1]} more"
    assert len(runtimes) == 1, f"expected one OpenMP runtime, found {sorted(runtimes)}"
    print(f"2 threads, shared with PyTorch, from {runtimes.pop()}")


def main() -> None:
    print(f"{Path(mk.__file__).parent}, with torch {torch.__version__}")
    if os.environ.get("MDM_KERNELS_CUDA") == "ON":
        importlib.import_module("mdm_kernels.backends._cuda_native")
    if sys.platform == "linux":
        check_threads()
    assert mk.sample(torch.tensor([0.0, 99.0]), backend="cpu") == 1


if __name__ == "__main__":
    main()
