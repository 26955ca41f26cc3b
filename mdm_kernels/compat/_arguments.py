"""Upstream checks no argument, so its callers rely on numbers that the rest of this library refuses."""

import math

from torch import Tensor

from mdm_kernels._core import checks


def real(name: str, value: object) -> float:
    """Any number but NaN, which may come in a tensor of one element."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, float) and value == math.inf:
        return value
    return checks.number(name, value, -math.inf)


def finite_or_off(name: str, value: object) -> float:
    """For a setting that upstream applies only `if value > 0`. Any other number gives 0."""
    return checks.number(name, max(real(name, value), 0.0), 0)


def gumbel_temperature(value: object) -> float:
    """LLaDA and Fast-dLLM turn their noise upside down below 0, which gives no softmax at all."""
    return checks.number("temperature", real("temperature", value), 0)
