import pytest

from mdm_kernels._core.kernels import Unavailable
from tests.cuda.emulated import Emulated
from tests.devices.fake import FakeDevice


def fake_device(kind, **traits):
    try:
        return FakeDevice(kind, **traits)
    except Unavailable as reason:
        pytest.skip(f"a fake device needs compiled kernels: {reason}")


@pytest.fixture
def gpu():
    """A fake GPU whose kernels are the `cuda` backend's, emulated."""
    with fake_device("cuda", gpu_kernels=Emulated).installed() as fake:
        yield fake
