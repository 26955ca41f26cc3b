"""The kinds of keyword that shape a draw. Each turns what the user gave into a field of `SamplingParams`."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from mdm_kernels._core import checks, devices
from mdm_kernels._core.limits import MAX_ROWS


class PerRow(NamedTuple):
    """A number that differs among rows. Each value serves a run of rows, such as the positions of one sequence."""

    values: Tensor  # Flat and contiguous; float64 or int64.
    rows_per_value: int

    def take(self, rows: Tensor) -> Tensor:
        return self.values[rows // self.rows_per_value]


def per_row(name: str, values: Tensor, leading: Sequence[int]) -> PerRow:
    """From a tensor over the first few of the `leading` dimensions."""
    if values.dim():
        values = checks.over_leading(name, values, leading)
    if not values.dim():
        return PerRow(values.view(1), MAX_ROWS)
    return PerRow(values.reshape(-1).contiguous(), max(1, math.prod(leading[values.dim() :])))


def take(value: float | PerRow, rows: Tensor) -> Tensor:
    """The value of each of these rows, whether or not they differ."""
    if isinstance(value, PerRow):
        return value.take(rows)
    return torch.full_like(rows, value, dtype=torch.float64 if isinstance(value, float) else torch.int64)


def checked_list(value: Any, check: Callable[[object], float]) -> Any:
    """Nested lists, tuples or an array as nested lists, with `check` applied to each entry."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return [checked_list(item, check) for item in value] if isinstance(value, (list, tuple)) else check(value)


class Keyword(abc.ABC):
    def __init__(self, name: str) -> None:
        self.name = name

    @abc.abstractmethod
    def parse(self, value: Any, leading: Sequence[int], device: torch.device) -> object:
        """`leading` is the shape of the call's rows."""

    def describe(self, value: Any) -> object:
        """The field's value as the user would write it, and the same for any two ways to write one value."""
        return value


class Numbers(Keyword):
    """A finite number from 0 to `high`, or a tensor or nested list of them. None stands for `off`."""

    dtype = torch.float64

    def __init__(self, name: str, *, off: float, high: float = math.inf, positive: bool = False) -> None:
        super().__init__(name)
        self.off = off
        self.high = high
        self.positive = positive

    def check(self, value: object) -> float:
        return checks.number(self.name, value, 0, self.high, above=self.positive)

    def holds(self, values: Tensor) -> Tensor:
        """`check` for each entry. Kernels make this test, so that no call has to wait for a tensor's values."""
        return (values > 0 if self.positive else values >= 0) & (values <= self.high) & (values < math.inf)

    def parse(self, value: Any, leading: Sequence[int], device: torch.device) -> float | PerRow:
        if type(value) is float and not is_compiling() and 0 < value < self.high:
            return value  # The usual case, in the fewest steps. A compiler would guard on the range.
        if type(value) is not float and type(value) is not int:
            if value is None:
                return self.off
            if isinstance(value, Tensor) and (value.dim() or value.device == device):
                return per_row(self.name, self._converted(checks.option_tensor(self.name, value, device)), leading)
            if isinstance(value, (list, tuple, np.ndarray)):
                entries = checked_list(value, self._checked_entry)
                values = devices.listed(self.name, entries, self.dtype, devices.with_float64(device))
                return per_row(self.name, values, leading)
            if isinstance(value, Tensor):
                value = value.item()
        number = self.check(value)
        if type(number) is not int and devices.is_symbolic(number):
            return per_row(self.name, devices.filled(number, (), devices.with_float64(device)), leading)
        return number

    def _converted(self, values: Tensor) -> Tensor:
        return checks.reals(self.name, values).to(devices.with_float64(values.device)).double()

    def _checked_entry(self, value: object) -> float:
        return self.off if value is None else self.check(value)


class Counts(Numbers):
    """Like `Numbers`, for integers."""

    dtype = torch.int64

    def check(self, value: object) -> int:
        return checks.integer(self.name, value, 0)

    def parse(self, value: Any, leading: Sequence[int], device: torch.device) -> float | PerRow:
        if isinstance(value, (int, float, torch.SymInt)):  # A tuple, as torch 2.6 cannot compile a union.
            return self.check(value)
        return super().parse(value, leading, device)

    def _converted(self, values: Tensor) -> Tensor:
        return checks.integers(self.name, values)


class Switch(Keyword):
    """One of two words."""

    def __init__(self, name: str, *, off: str, on: str) -> None:
        super().__init__(name)
        self.off = off
        self.on = on

    def parse(self, value: Any, leading: Sequence[int], device: torch.device) -> bool:
        if type(value) is not str or (value != self.on and value != self.off):
            checks.one_of(self.name, value, self.off, self.on)
        return bool(value == self.on)

    def describe(self, value: Any) -> str:
        return self.on if value else self.off


class NoiseCap(Keyword):
    """Capping Gumbel noise at M is adding exp(-M) to its exponential."""

    def parse(self, value: Any, leading: Sequence[int], device: torch.device) -> float:
        return 0.0 if value is None else math.exp(-checks.number(self.name, value, 0))

    def describe(self, value: Any) -> str | None:
        return f"{-math.log(value):.12g}" if value else None


class Ids(Keyword):
    def parse(self, value: Any, leading: Sequence[int], device: torch.device) -> Sequence[int]:
        return checks.token_ids(self.name, value)

    def describe(self, value: Any) -> list[int]:
        return sorted(set(value))


class TokenMask(Keyword):
    """A flag for each token: bools, or bits in int32 words."""

    def parse(self, value: Any, leading: Sequence[int], device: torch.device) -> Tensor | None:
        if value is None:
            return None
        mask = checks.option_tensor(self.name, value, device)
        if mask.dtype not in (torch.bool, torch.int32):
            raise TypeError(f"{self.name} must be a bool tensor or an int32 bitmask, got {mask.dtype}")
        return checks.broadcast_rows(self.name, mask, leading)
