"""`process`: the user's own arithmetic on the rows that are needed."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from mdm_kernels._core import checks


@dataclass(frozen=True)
class At:
    """Where the rows that `process` is given belong. Its tensors are on the rows' device."""

    sequence: Tensor
    """int64 [n]: each row's sequence, as numbered in x."""
    position: Tensor
    """int64 [n]: the position that each row will fill."""
    call: int
    """The number of the step, as in `Generation.order`."""
    tokens: Tensor
    """int64 [B, L]: the tokens before this step."""
    generated: Tensor
    """bool [B, L]: the positions that were masks at the start."""


Process = Callable[[Tensor, At], Tensor]


def processed(process: Process, rows: Tensor, at: At) -> Tensor:
    shape = list(rows.shape)
    result = process(rows, at)
    if isinstance(result, Tensor) and list(result.shape) == shape:
        return checks.returned_rows("the result of process", result, rows.device)
    found = f"shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
    raise ValueError(
        f"process must return rows of the shape that it was given, {shape}, but gave {found} for those from position "
        f"{int(at.position[0])} of sequence {int(at.sequence[0])} on"
    )
