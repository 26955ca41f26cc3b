import pytest

from mdm_kernels._core.kernels import Unavailable
from tests.cuda.emulated import Emulated


@pytest.fixture(scope="session")
def emulated():
    """The class, once it is known to build."""
    try:
        Emulated()
    except Unavailable as reason:
        pytest.skip(f"cuda-emulated: {reason}")
    return Emulated
