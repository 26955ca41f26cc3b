"""Checks of single arguments. Native code trusts its pointers, so everything that keeps them valid is here."""

import itertools
import math
import numbers
import sys
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from mdm_kernels._core import devices
from mdm_kernels._core.limits import FORMATS, MAX_ROWS, MAX_VOCABULARY

_INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32)
_LARGEST_FLOAT = sys.float_info.max
_STRIDED = torch.strided
_LONG_RANGE = 2**16
_LONGEST_ITERATOR = 2**22


def tensor(name: str, value: object, device: torch.device | None = None) -> Tensor:
    if type(value) is not Tensor:
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
        if type(value).__name__ == "DTensor":
            raise TypeError(
                f"{name} is a DTensor: pass its .full_tensor(), or pass the .to_local() of logits that are sharded "
                "by vocabulary to mdm_kernels.distributed.sample_sharded"
            )
    if value.layout is not _STRIDED or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, expected {device} like the other inputs")
    return value


def rows(name: str, value: object, device: torch.device | None = None) -> Tensor:
    """Logits or weights, [..., V]."""
    values = tensor(name, value, device)
    if values.dtype not in FORMATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {values.dtype}")
    shape = values.shape
    if not shape or not 1 <= shape[-1] <= MAX_VOCABULARY:
        raise ValueError(f"{name} must be [..., V] with 1 <= V <= {MAX_VOCABULARY:,}, got shape {list(shape)}")
    if values.numel() > MAX_ROWS * shape[-1]:
        raise ValueError(f"{name} may have at most {MAX_ROWS:,} rows, got shape {list(shape)}")
    return values


def returned_rows(name: str, value: object, device: torch.device) -> Tensor:
    """Rows that the user's own function made, and that go straight to a kernel."""
    values = rows(name, value, device)
    readable(name, values)
    return values.detach()


def readable(name: str, value: Tensor) -> None:
    """Refuse a tensor whose pointer does not lead to its values. It looks at memory, so it cannot be traced."""
    try:
        held = value.untyped_storage().nbytes() if value.data_ptr() else 0
    except RuntimeError:
        held = 0
    if value.is_contiguous():
        span = value.numel()
    else:
        span = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    if span and held < (value.storage_offset() + span) * value.itemsize and (value.is_cpu or value.is_cuda):
        raise ValueError(f"{name} {_why_unreadable(value)}")
    if value.is_neg():
        raise ValueError(f"{name} is a lazily negated view: call .resolve_neg() on it")


def _why_unreadable(value: Tensor) -> str:
    if torch._C._functorch.is_functorch_wrapped_tensor(value):
        return (
            "is inside a torch.func transform, such as vmap or grad, where kernels cannot read it: draw outside the "
            "transform. Draws take any leading dimensions, and have no gradient"
        )
    if type(value) not in (Tensor, torch.nn.Parameter):
        return f"is a {type(value).__name__} that does not hold its own data: pass the plain tensor that it wraps"
    return "does not hold its data: its storage was freed or shrunk"


def option_tensor(name: str, value: object, device: torch.device) -> Tensor:
    """A tensor that is converted before it reaches an op, so that the op's own look at its memory would be too late."""
    values = tensor(name, value, device)
    if not devices.is_traced() and type(values) in (Tensor, torch.nn.Parameter):
        readable(name, values)
    return values.detach() if values.requires_grad else values


def reals(name: str, value: Tensor) -> Tensor:
    if value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"{name} must hold real numbers, got {value.dtype}")
    return value


def integers(name: str, value: object, device: torch.device | None = None, most: int = MAX_ROWS) -> Tensor:
    """As int64. The size is checked first, as the conversion would make a full copy of an expanded tensor."""
    values = tensor(name, value, device)
    if values.dtype not in _INTEGER_DTYPES:
        raise TypeError(f"{name} must hold integers, got {values.dtype}")
    if values.numel() > most:
        raise ValueError(f"{name} may have at most {most:,} entries, got shape {list(values.shape)}")
    return values if values.dtype == torch.int64 else values.long()


def sequences(value: object) -> Tensor:
    x = integers("x", value)
    if x.dim() != 2:
        raise ValueError(f"x must be [B, L], got shape {list(x.shape)}")
    return x


def shaped(name: str, value: Tensor, shape: Sequence[int]) -> Tensor:
    if tuple(value.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(value.shape)}")
    return value


def flags(name: str, value: object, shape: Sequence[int], device: torch.device) -> Tensor:
    values = tensor(name, value, device)
    if values.dtype != torch.bool:
        raise TypeError(f"{name} must be a bool tensor, got {values.dtype}")
    return shaped(name, values, shape)


def over_leading(name: str, value: Tensor, leading: Sequence[int]) -> Tensor:
    """A tensor with one entry for each index of the first few `leading` dimensions. Trailing 1s are dropped."""
    while value.dim() and value.shape[-1] == 1:
        value = value.squeeze(-1)
    if tuple(value.shape) != tuple(leading[: value.dim()]):
        raise ValueError(
            f"{name} must have the shape of the first dimensions of {list(leading)}, got shape {list(value.shape)}"
        )
    return value


def broadcast_rows(name: str, value: Tensor, leading: Sequence[int]) -> Tensor:
    """A view [*leading, W] of a tensor with a row for some or all of the leading dimensions, as in NumPy."""
    own, missing = list(value.shape[:-1]), len(leading) - value.dim() + 1
    if value.dim() and (missing < 0 or not _broadcasts(own, leading[missing:])):
        raise ValueError(f"{name} must broadcast to {_row_shape(leading)}, got {list(value.shape)}")
    if missing and any(size != 1 for size in own) and _broadcasts(own, leading[: len(own)]):
        by_sequence, by_position = _row_shape(own + [1] * missing), _row_shape([1] * missing + own)
        raise ValueError(
            f"{name} of shape {list(value.shape)} is ambiguous for rows of shape {_row_shape(leading)}: "
            f"pass {by_sequence} for each sequence, or {by_position} for each position"
        )
    return value.expand(*leading, value.shape[-1] if value.dim() else 1)


def _broadcasts(sizes: Sequence[int], full: Sequence[int]) -> bool:
    return all(size in (1, wanted) for size, wanted in zip(sizes, full, strict=True))


def _row_shape(leading: Sequence[int]) -> str:
    return f"[{''.join(f'{size}, ' for size in leading)}V]"


def integer(name: str, value: object, low: int, high: int = 2**63 - 1) -> int:
    if type(value) is not int and type(value) is not torch.SymInt:
        if isinstance(value, Tensor) and value.dim() == 0 and value.dtype in _INTEGER_DTYPES:
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
        value = int(value)
    if not low <= value <= high:
        expected = f"at least {low:,}" if value < low else f"at most {high:,}"
        raise ValueError(f"{name} must be {expected}, got {value}")
    return value  # type: ignore[return-value]  # A symbolic size stands for an int.


def number(name: str, value: object, low: float, high: float = math.inf, *, above: bool = False) -> float:
    """A finite number in [low, high], or in (low, high] with `above`."""
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
        value = float(value)
    if not ((value > low if above else value >= low) and value <= high and value <= _LARGEST_FLOAT):
        interval = f"{'(' if above else '['}{round(low, 5) + 0.0:g}, {high:.5g}{')' if high == math.inf else ']'}"
        raise ValueError(f"{name} must be in {interval}, got {value}")
    return value


def one_of(name: str, value: object, *choices: object) -> None:
    if not isinstance(value, (str, type(None))) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}")


def token_ids(name: str, value: object) -> Sequence[int]:
    """A tuple, or a long range as it came: that is not spelled out until its ends are known to be ids."""
    if value is None or (type(value) is tuple and not value):
        return ()
    if isinstance(value, Tensor):
        value = integers(name, value, most=MAX_VOCABULARY).flatten().tolist()
    elif isinstance(value, (numbers.Integral, torch.SymInt)):
        value = [value]
    if isinstance(value, (str, bytes)) or not hasattr(value, "__iter__"):
        raise TypeError(f"{name} must be a sequence of token ids, got {type(value).__name__}")
    if isinstance(value, range) and len(value[:_LONG_RANGE]) == _LONG_RANGE:
        integer(f"each id in {name}", min(value[0], value[-1]), 0)
        integer(f"each id in {name}", max(value[0], value[-1]), 0, MAX_VOCABULARY - 1)
        return value
    tokens = value if isinstance(value, Collection) else _drained(name, value)
    if len(tokens) > MAX_VOCABULARY:
        raise ValueError(f"{name} may have at most {MAX_VOCABULARY:,} ids, got {len(tokens):,}")
    return tuple(integer(f"each id in {name}", token, 0) for token in tokens)


def _drained(name: str, tokens: Any) -> list[object]:
    """An iterator's items. It may never end, so far fewer are taken than a list may have."""
    taken = list(itertools.islice(tokens, _LONGEST_ITERATOR + 1))
    if len(taken) > _LONGEST_ITERATOR:
        raise ValueError(f"{name} yields more than {_LONGEST_ITERATOR:,} ids: give that many as a range or a tensor")
    return taken
