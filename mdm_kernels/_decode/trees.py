"""Selecting and joining sequences, in any nest of tuples, lists and dicts whose tensors are [B, ...]."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from mdm_kernels._core import checks

Tree = TypeVar("Tree")


def map_tensors(function: Callable[..., Tensor], tree: Tree, *others: Any) -> Tree:
    """Leaves that are not tensors come from the first tree. torch's pytree takes ten times as long."""
    result: Any = tree
    if isinstance(tree, Tensor):
        result = function(tree, *others)
    elif isinstance(tree, dict):
        result = {key: map_tensors(function, value, *[other[key] for other in others]) for key, value in tree.items()}
    elif isinstance(tree, (tuple, list)):
        parts = [map_tensors(function, *leaves) for leaves in zip(tree, *others, strict=True)]
        result = getattr(tree, "_make", type(tree))(parts)
    return cast(Tree, result)


def checked_index(index: Tensor | Sequence[int], size: int) -> Tensor:
    """Sequence numbers on the CPU, from numbers or from a bool for each sequence."""
    values = torch.as_tensor(index, dtype=None if len(index) else torch.int64).cpu()
    if values.dtype == torch.bool:
        return checks.shaped("index", values, [size]).nonzero()[:, 0]
    numbers = checks.shaped("index", checks.integers("index", values), [values.numel()])
    outside = numbers[(numbers < 0) | (numbers >= size)]
    if len(outside):
        raise ValueError(f"index must hold sequence numbers in [0, {size}), got {int(outside[0])}")
    return numbers.clone()


def take(tree: Tree, index: Tensor) -> Tree:
    on = functools.cache(index.to)
    return map_tensors(lambda values: values.index_select(0, on(values.device)), tree)


def same_width(tensors: list[Tensor], fill: float | None = None) -> list[Tensor]:
    """Pad every dimension but the first at its end. By default integers get -1, and other types get 0."""
    dtype = functools.reduce(torch.promote_types, (values.dtype for values in tensors))
    if fill is None:
        fill = 0 if dtype.is_floating_point or not dtype.is_signed else -1
    shape = [max(sizes) for sizes in zip(*(values.shape[1:] for values in tensors), strict=True)]
    padded = []
    for values in tensors:
        margins: list[int] = []
        for size, own in zip(shape, values.shape[1:], strict=True):
            margins = [0, size - own, *margins]
        padded.append(torch.nn.functional.pad(values.to(dtype), margins, value=fill) if any(margins) else values)
    return padded


def join(*parts: Tree, fill: float | None = None) -> Tree:
    return map_tensors(lambda *tensors: torch.cat(same_width(list(tensors), fill)), *parts)


def where(flags: Tensor, chosen: Tree, other: Tree) -> Tree:
    """Each sequence from `chosen` if its flag is set, or else from `other`."""

    def choose(first: Tensor, second: Tensor) -> Tensor:
        if first is second:
            return first
        first, second = same_width([first, second])
        return torch.where(flags.view(-1, *[1] * (first.dim() - 1)), first, second)

    return map_tensors(choose, chosen, other)
