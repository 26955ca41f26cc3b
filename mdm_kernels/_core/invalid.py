"""Says why a row is invalid. Kernels only say that it is, which keeps their common path short."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.params import NUMBERS, SamplingParams


def row_name(number: int, leading: Sequence[int]) -> str:
    index = tuple(int(coordinate) for coordinate in np.unravel_index(number, tuple(leading)))
    return f"row {index if len(index) > 1 else sum(index)}"


def check_options(params: SamplingParams, places: Tensor) -> None:
    """Raise if a per-row option is out of range at one of these places."""
    for field, keyword in NUMBERS.items():
        option = getattr(params, field)
        if isinstance(option, PerRow):
            values = option.take(places)
            bad = values[~keyword.holds(values)]
            if bad.numel():
                keyword.check(bad[0].item())


def check_uniforms(uniforms: Tensor) -> None:
    bad = uniforms[~((uniforms >= 0) & (uniforms < 1))]
    if bad.numel():
        raise ValueError(f"uniforms must be in [0, 1), got {bad[0].item()}")


def cause(row: Tensor, params: SamplingParams, allowed: Tensor | None = None) -> str:
    """What is wrong with `row` [V], whose `allowed` tokens are bool [V]."""
    causes = [("NaN", row.isnan()), ("+inf", row == math.inf)]
    if params.weights and not params.negatives_are_zero:
        causes.append(("a negative weight", row < 0))
    for name, found in causes:
        tokens = (found if allowed is None else found & allowed).nonzero()
        if len(tokens):
            return f"holds {name} at token {int(tokens[0])}"
    if allowed is not None and not allowed.any():
        return "has nothing to draw: no token is allowed"
    states = ["zero" if params.weights else "-inf"]
    if params.exclude:
        states.append("excluded")
    if allowed is not None:
        states.append("not allowed")
    return f"has nothing left to draw: every token is {' or '.join(states)}"
