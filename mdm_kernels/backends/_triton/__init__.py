"""The Triton backend, which needs no compiled extension. docs/internals/triton.md describes it.

A draw is `_cutoffs` (with filters), `_scan` and `_decide`, and a selection adds `_select`. `_launcher` and `_stages`
start them, with the arguments of `_records` and the geometry of `_plan`.
"""

import re

from mdm_kernels._core.kernels import Unavailable

__all__ = ["Triton"]

_OLDEST = (3, 6)

try:
    import triton
except ImportError as error:
    raise Unavailable(f'Triton cannot be imported ({error}); install it with pip install ".[triton]"') from error
if tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) < _OLDEST:
    raise Unavailable(f"it needs Triton {_OLDEST[0]}.{_OLDEST[1]} or later, and found {triton.__version__}")

from mdm_kernels.backends._triton._launcher import Triton  # noqa: E402
