"""`process`: the user's own arithmetic on the rows that are needed, or a `Penalty`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import checks, devices, sources
from mdm_kernels._core.kernels import Penalties
from mdm_kernels._core.sources import Chunk, Stage
from mdm_kernels._decode.logits import StepRunner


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
    """int64 [B, L]: the tokens before this step. Padding, and a model's delimiters such as [CLS], are -1."""
    generated: Tensor
    """bool [B, L]: the positions that were masks at the start."""


Process = Callable[[Tensor, At], Tensor]


@dataclass(frozen=True, kw_only=True)
class Penalty:
    """A `process` for `generate`. It sees the tokens on both sides of a position, but not those of the same step.

    Padding does not count. The kernels apply it as they read the logits, unless it is wrapped in another function.

    Args:
        repetition: as in transformers. The logit of each id in the sequence, prompt included, is divided by this if it
            is positive, and multiplied if not.
        presence: subtracted, after that, from the logit of each id that the sequence has generated.
        frequency: subtracted last, once for each time that the sequence has generated the id.

    >>> from mdm_kernels import generate
    >>> flat = lambda x, t: torch.zeros(*x.shape, 3)
    >>> generate(flat, [[3, 3, 3]], mask_id=3, process=Penalty(presence=99)).tokens.sort().values
    tensor([[0, 1, 2]])
    """

    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0

    def __post_init__(self) -> None:
        checks.number("repetition", self.repetition, 0, above=True)
        checks.number("presence", self.presence, -math.inf)
        checks.number("frequency", self.frequency, -math.inf)

    def __call__(self, rows: Tensor, at: At) -> Tensor:
        return sources.with_penalties(rows, self.for_kernels(at.tokens, at.generated), at.sequence)

    def for_kernels(self, tokens: Tensor, generated: Tensor) -> Penalties:
        keys = torch.add(generated, tokens, alpha=2).contiguous().sort().values
        return Penalties(keys, keys.shape[1], float(self.repetition), float(self.presence), float(self.frequency))


def needs_pytorch(process: Process | None) -> bool:
    """Kernels apply a `Penalty` as they read. A subclass may do more, so they do not apply that."""
    return process is not None and type(process) is not Penalty


def with_process(runner: StepRunner, process: Process, tokens: Tensor, generated: Tensor) -> StepRunner:
    """`tokens` is a copy. Sequences may be at different steps, and an `At` describes one."""
    if type(process) is Penalty:
        return runner.with_penalties(process.for_kernels(tokens, generated))
    step = runner.state.clock
    length = tokens.shape[1]

    def at(places: Tensor, call: int) -> At:
        return At(places // length, places % length, call, tokens, generated)

    def stage(rows: Tensor, chunk: Chunk) -> Tensor:
        if isinstance(step, int):
            return processed(process, rows, at(chunk.places, step)).detach()
        steps = devices.download(step[chunk.places // length])
        for call in np.unique(steps).tolist():
            chosen = devices.upload(np.flatnonzero(steps == call), rows.device)
            rows[chosen] = processed(process, rows[chosen], at(chunk.places[chosen], call)).to(torch.float64)
        return rows

    return runner.with_stage(Stage("process", stage))


def processed(process: Process, rows: Tensor, at: At) -> Tensor:
    shape = list(rows.shape)
    result = process(rows, at)
    if isinstance(result, Tensor) and list(result.shape) == shape:
        checks.returned_rows("the result of process", result, rows.device)
        return result
    found = f"shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
    raise ValueError(
        f"process must return rows of the shape that it was given, {shape}, but gave {found} for those from position "
        f"{int(at.position[0])} of sequence {int(at.sequence[0])} on"
    )
