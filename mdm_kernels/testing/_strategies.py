"""A hypothesis strategy for the logits that break samplers."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mdm_kernels._core import checks
from mdm_kernels._extras import require

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_EDGES = (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 2**15, 2**16)  # Where vectors, warps and blocks end.

#: Each turns a row of standard normal noise into a hard one. Hypothesis shrinks toward the first.
_KINDS: dict[str, Callable[[Tensor, torch.finfo], Tensor]] = {
    "flat": lambda z, _: torch.zeros_like(z),
    "normal": lambda z, _: z,
    "tied": lambda z, _: z.round(),
    "peaked": lambda z, _: 12 * z,
    "zipf": lambda z, _: -1.1 * (z.argsort() + 1.0).log(),
    "long tail": lambda z, _: torch.where(z == z.max(), 0.0, -20.7),
    "rising": lambda z, _: (3 * z).sort().values,
    "half banned": lambda z, _: z.masked_fill((z < 0) & (z < z.max()), -math.inf),
    "one token": lambda z, _: z.masked_fill(z < z.max(), -math.inf),
    "last token": lambda z, _: torch.cat([torch.full_like(z[1:], -math.inf), z[:1]]),
    "nearly tied": lambda z, info: 1 + info.eps * z.round(),
    "far above zero": lambda z, _: 2 * z + 900,
    "far below zero": lambda z, _: 2 * z - 900,
    "underflowing": lambda z, _: torch.where(z > 1, z, 10 * z - 100),
    "subnormal": lambda z, info: z * info.tiny / 4,
    "whole range": lambda z, info: z.tanh() * info.max,
}


def hard_logits(
    *, max_rows: int = 4, min_vocabulary: int = 1, max_vocabulary: int = 1100, dtypes: Sequence[torch.dtype] = _DTYPES
) -> "SearchStrategy[Tensor]":
    """A hypothesis strategy for valid logits [rows, V] on the CPU: no NaN or +inf, and a finite value in each row.

    Rows are flat, tied, peaked, long-tailed, partly -inf, far from zero, subnormal or as wide as the dtype. V is often
    next to a power of two. The tensor may be a slice of a buffer full of large values, transposed or expanded.
    """
    st = require("hypothesis.strategies", "testing")
    max_rows, least = checks.integer("max_rows", max_rows, 1), checks.integer("min_vocabulary", min_vocabulary, 1)
    most = checks.integer("max_vocabulary", max_vocabulary, least)
    if not dtypes or any(dtype not in _DTYPES for dtype in dtypes):
        raise ValueError(f"dtypes must list some of {', '.join(map(str, _DTYPES))}, got {dtypes!r}")
    edges = [edge + step for edge in _EDGES for step in (-1, 0, 1) if least <= edge + step <= most]

    @st.composite
    def logits(draw: Any) -> Tensor:
        vocabulary = draw(st.integers(least, most) | st.sampled_from([*edges, most]))
        kinds = draw(st.lists(st.sampled_from(list(_KINDS)), min_size=1, max_size=max_rows))
        dtype, generator = draw(st.sampled_from(dtypes)), torch.Generator().manual_seed(draw(st.integers(0, 2**32)))
        noise = torch.randn(len(kinds), vocabulary, dtype=torch.float64, generator=generator)
        rows = torch.stack(
            [_KINDS[kind](z, torch.finfo(dtype)).to(dtype) for kind, z in zip(kinds, noise, strict=True)]
        )
        return _laid_out(rows, draw(st.sampled_from(["contiguous", "contiguous", "sliced", "transposed", "expanded"])))

    return logits()


def _laid_out(rows: Tensor, layout: str) -> Tensor:
    if layout == "sliced":
        return torch.nn.functional.pad(rows, (1, 2), value=torch.finfo(rows.dtype).max)[:, 1:-2]
    if layout == "transposed":
        return rows.T.contiguous().T
    return rows[:1].expand_as(rows) if layout == "expanded" else rows
