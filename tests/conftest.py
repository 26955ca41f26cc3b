import collections
import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it when a kernel is defined.

from tests import targets

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


#: A test is slow if it is marked so, or if it has one of these, or an emulated or interpreted target as a parameter.
SLOW_MARKERS = {"toolchain", "network", "gpu"}
SLOW_FIXTURES = {"emulated", "gpu"}
SLOW_FOLDERS = {"cuda", "triton_backend", "gpu", "examples"}


def pytest_itemcollected(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = {value for value in parameters if isinstance(value, str)}
    if (
        any(targets.TARGETS[name].slow for name in names & targets.TARGETS.keys())
        or SLOW_MARKERS.intersection(marker.name for marker in item.iter_markers())
        or SLOW_FIXTURES.intersection(item.fixturenames)
        or item.path.parent.name in SLOW_FOLDERS
    ):
        item.add_marker(pytest.mark.slow)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Workers take whole files, so the long ones go first: those that compile, then those with the most tests."""
    sizes = collections.Counter(item.path for item in items)
    compiling = {item.path for item in items if item.get_closest_marker("toolchain")}
    items.sort(key=lambda item: (item.path not in compiling, -sizes[item.path]))


def pytest_collection_finish():
    """Otherwise each full garbage collection walks every imported library and every collected test again."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_unconfigure():
    gc.unfreeze()  # Or native modules report leaks at exit.


def _target(name):
    """A missing target is skipped, unless MDM_KERNELS_REQUIRE lists it: CI must not pass by skipping a backend."""
    target = targets.TARGETS[name]
    problem = targets.problem_with(target)
    if problem and name in os.environ.get("MDM_KERNELS_REQUIRE", "").split(","):
        pytest.fail(f"{name} is required, but: {problem}")
    if problem:
        pytest.skip(f"{name}: {problem}")
    if name == "triton-interpreted":
        from tests.triton_backend.interpreter import set_up_once

        set_up_once()
    return target


@pytest.fixture(scope="session", params=targets.parameters(targets.TARGETS))
def target(request):
    """Every backend."""
    return _target(request.param)


@pytest.fixture(scope="session", params=targets.parameters(list(targets.TARGETS)[1:]))
def kernel(request):
    """Every backend but the reference, for tests that compare with it."""
    return _target(request.param)
