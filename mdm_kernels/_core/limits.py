"""The sizes and formats that the kernels are written for."""

import torch

MAX_VOCABULARY = 2**26
MAX_ROWS = 2**31 - 1
MAX_OFFSET = 2**56 - 1
MAX_COUNT = 2**26
MAX_STEPS = 2**24

#: The index of a dtype here is its `Format` in csrc/common/formats.h.
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
FORMATS = {dtype: number for number, dtype in enumerate(DTYPES)}

#: A value within this share of a limit has reached it. So an exact tie holds whichever way a backend's log rounds.
TIE_SLACK = 2.0**-40
