"""Makes an allocation that should not happen fail, where it would otherwise swap or get the process killed."""

import contextlib
import sys

import pytest


@contextlib.contextmanager
def at_most_bytes(extra):
    if sys.platform != "linux":
        pytest.skip("needs Linux's limit on a process's data")
    import resource

    with open("/proc/self/status") as status:
        used = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmData"))
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used + extra, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
