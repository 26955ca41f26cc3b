"""Where the rows of a tensor lie in memory, for the backends that read through pointers."""

from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    """Row r starts at element `starts[r]`, or else r // inner * outer_stride + r % inner * inner_stride.

    Two levels serve every slice, transpose and broadcast of [B, L, V] with no table.
    """

    inner: int
    outer_stride: int
    inner_stride: int
    starts: Tensor | None = None


def layout_of(values: Tensor) -> Layout:
    """Of [..., V]."""
    strides = values.stride()
    if len(strides) == 2:
        return Layout(1, strides[0], 0)
    levels: list[tuple[int, int]] = []  # (size, stride), innermost first.
    for size, stride in zip(values.shape[-2::-1], strides[-2::-1], strict=True):
        if levels and stride == levels[-1][0] * levels[-1][1]:
            levels[-1] = (levels[-1][0] * size, levels[-1][1])
        elif size != 1:
            levels.append((size, stride))
    if len(levels) <= 1:
        return Layout(1, levels[0][1] if levels else 0, 0)
    if len(levels) == 2:
        return Layout(levels[0][0], levels[1][1], levels[0][1])
    starts = torch.zeros(1, dtype=torch.int64, device=values.device)
    for size, stride in levels:
        starts = (torch.arange(size, device=values.device)[:, None] * stride + starts).view(-1)
    return Layout(1, 0, 0, starts)


def pointer(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
