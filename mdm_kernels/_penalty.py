"""The usual penalties on tokens that a sequence already has."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mdm_kernels._core import checks
from mdm_kernels._decode.processing import At


@dataclass(frozen=True, kw_only=True)
class Penalty:
    """A `process` for `generate`. It sees the tokens on both sides of a position, but not those of the same step.

    Args:
        repetition: as in transformers. The logit of each id in the sequence, prompt included, is divided by this if it
            is positive, and multiplied if not.
        presence: subtracted, after that, from the logit of each id that the sequence has generated.

    >>> from mdm_kernels import generate
    >>> flat = lambda x, t: torch.zeros(*x.shape, 3)
    >>> generate(flat, [[3, 3, 3]], mask_id=3, process=Penalty(presence=99)).tokens.sort().values
    tensor([[0, 1, 2]])
    """

    repetition: float = 1.0
    presence: float = 0.0

    def __post_init__(self) -> None:
        checks.number("repetition", self.repetition, 0, above=True)
        checks.number("presence", self.presence, -math.inf)

    def __call__(self, rows: Tensor, at: At) -> Tensor:
        tokens = at.tokens[at.sequence]
        if self.repetition != 1:
            penalised = torch.where(rows > 0, rows / self.repetition, rows * self.repetition)
            rows = torch.where(_holds(tokens, rows.shape[1]), penalised, rows)
        if self.presence:
            generated = tokens.masked_fill(~at.generated[at.sequence], -1)
            rows = torch.where(_holds(generated, rows.shape[1]), rows - self.presence, rows)
        return rows


def _holds(tokens: Tensor, vocabulary: int) -> Tensor:
    """bool [n, V]: the ids in each row of `tokens`. Padding, and a mask beyond the logits, go to a spare column."""
    columns = tokens.masked_fill((tokens < 0) | (tokens > vocabulary), vocabulary)
    seen = torch.zeros(len(tokens), vocabulary + 1, dtype=torch.bool, device=tokens.device)
    return seen.scatter_(1, columns, True)[:, :vocabulary]
