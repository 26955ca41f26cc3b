"""The hardware and the versions that a result belongs to."""

import contextlib
import datetime
import functools
import importlib.metadata
import os
import platform
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

import mdm_kernels
from mdm_kernels.backends import _registry

_ASSUMED_CACHE = 64 * 2**20


@functools.cache
def cache_bytes(device: torch.device) -> int:
    """A GPU's L2, or all of the last-level caches that this process can run on."""
    if device.type == "cuda":
        return int(getattr(torch.cuda.get_device_properties(device), "L2_cache_size", 0)) or _ASSUMED_CACHE
    sizes = {}
    with contextlib.suppress(OSError, ValueError, AttributeError):  # Only Linux tells.
        for cpu in os.sched_getaffinity(0):
            last = max(Path(f"/sys/devices/system/cpu/cpu{cpu}/cache").glob("index*"))
            sizes[(last / "shared_cpu_list").read_text()] = int((last / "size").read_text().strip("K\n")) * 1024
    return sum(sizes.values()) or _ASSUMED_CACHE


def _processor() -> str:
    with contextlib.suppress(OSError, KeyError):
        lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        fields = {key.strip(): value.strip() for key, _, value in lines}
        return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    return platform.processor() or platform.machine()


def describe(device: torch.device) -> dict[str, Any]:
    versions = {
        "mdm_kernels": mdm_kernels.__version__,
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "python": platform.python_version(),
    }
    facts: dict[str, Any] = {
        "date": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "pinned": os.environ.get("OMP_PROC_BIND", "false").lower() != "false",
        "cache_bytes": cache_bytes(device),
        "backends": mdm_kernels.backends.available(device),
        "versions": versions,
        "memory_bytes": psutil.virtual_memory().total,
        "load_average": round(psutil.getloadavg()[0], 2),
    }
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        facts["gpu"] = {"name": gpu.name, "capability": f"{gpu.major}.{gpu.minor}", "memory_bytes": gpu.total_memory}
        versions["cuda"] = str(torch.version.cuda)
        for package in ("triton", "flashinfer-python"):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[package] = importlib.metadata.version(package)
    elif instruction_set := getattr(_registry.load("cpu"), "instruction_set", None):
        facts["instruction_set"] = instruction_set
    return facts


def summary(facts: dict[str, Any]) -> str:
    cache = f"{facts['cache_bytes'] / 2**20:.0f} MiB"
    if "gpu" in facts:
        hardware = "{name}, capability {capability}".format(**facts["gpu"]) + f", {cache} of L2"
    else:
        cores = f"{facts['threads']} of {facts['cores']} cores{' (pinned)' if facts.get('pinned') else ''}"
        hardware = ", ".join(
            filter(None, [facts["processor"], cores, facts.get("instruction_set"), f"{cache} of cache"])
        )
    return f"{hardware}; {', '.join(f'{name} {version}' for name, version in facts['versions'].items())}"
