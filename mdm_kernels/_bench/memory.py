"""How much memory is free, and how much a call takes.

On a CPU the measure is the process's resident memory. Nothing else sees every allocator: tracemalloc misses torch's,
and torch's profiler misses NumPy's and our kernels' scratch.
"""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import psutil
import torch

#: The kernel counts resident pages in batches, so a smaller peak cannot be told from none.
RESOLUTION = 2**20

Result = TypeVar("Result")


def available(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return int(torch.cuda.mem_get_info(device)[0])
    return int(psutil.virtual_memory().available)


def peak(call: Callable[[], Result], device: torch.device) -> tuple[Result, int | None]:
    """The call's result, and the most bytes that it held at once. None on a CPU without Linux and glibc."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return call(), torch.cuda.max_memory_allocated(device) - before
    try:
        ctypes.CDLL(None).malloc_trim(0)  # Or the call could reuse pages that are free but still resident.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark, which psutil cannot.
    except (OSError, AttributeError, TypeError):
        return call(), None
    before = psutil.Process().memory_info().rss
    result = call()
    kibibytes = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return result, max(0, 1024 * int(kibibytes) - before)
