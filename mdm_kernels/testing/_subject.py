"""The sampler under audit: what it is fed, and the checks of what it gives back."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mdm_kernels._core import checks
from mdm_kernels._core.limits import DTYPES

_CALL_ELEMENTS = {"cpu": 2**20}  # Few enough for a sampler's temporaries to stay in the cache.
_DEVICE_CALL_ELEMENTS = 2**25


class Broken(Exception):
    """The sampler raised, or gave something that cannot be its answer."""


class Impossible(Exception):
    """The sampler gave an id of probability zero."""


@dataclass
class Subject:
    """A function under audit, and the input that it is to get."""

    function: Callable[..., Any]
    takes: Literal["probs", "logits"]
    dtype: torch.dtype
    device: torch.device
    budget: float

    def __post_init__(self) -> None:
        checks.one_of("takes", self.takes, "probs", "logits")
        check_dtype(self.dtype)
        self.budget = checks.number("budget", self.budget, 1e-3, 1e6)
        self.draws = 0

    def scaled(self, count: float) -> int:
        return math.ceil(count * self.budget)


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise TypeError(f"dtype must be torch.float16, bfloat16, float32 or float64, got {dtype!r}")


@dataclass
class RowSampler(Subject):
    """One that maps rows [N, V] to ids [N]."""

    vocab_sizes: tuple[int, ...]

    def encode(self, weights: Tensor, shift: float = 0.0) -> tuple[Tensor, Tensor]:
        """The input for float64 `weights` [..., V], and the probabilities that it stands for in the dtype."""
        probs = weights / weights.sum(-1, keepdim=True)
        if self.takes == "logits":
            values = (probs.log() + shift).to(self.dtype)
            return values.to(self.device), values.double().softmax(-1)
        info = torch.finfo(self.dtype)
        values = torch.where(probs > 0, probs.clamp(min=info.tiny * info.eps), 0).to(self.dtype)
        return values.to(self.device), values.double() / values.double().sum(-1, keepdim=True)

    def rows_per_call(self, vocabulary: int) -> int:
        return max(2, _CALL_ELEMENTS.get(self.device.type, _DEVICE_CALL_ELEMENTS) // vocabulary)

    def calls(self, values: Tensor, probs: Tensor, count: int) -> Iterator[NDArray[np.int64]]:
        """The ids from `count` calls on `values` [rows, V], whose `probs` is [rows, V] or [V]."""
        rows, vocabulary = values.shape
        possible, every_row = np.broadcast_to((probs > 0).numpy(), (rows, vocabulary)), np.arange(rows)
        buffer = torch.empty(values.shape, dtype=values.dtype, device=values.device)
        for _ in range(count):
            # It may write to its input, or reshape it.
            ids = draw_with(self.function, buffer.copy_(values).view(rows, vocabulary), self.takes)
            self.draws += rows
            if (outside := (ids < 0) | (ids >= vocabulary)).any():
                raise Impossible(f"It returned id {ids[outside.argmax()]:,} for a row of {vocabulary:,} tokens.")
            if (wrong := ~possible[every_row, ids]).any():
                raise Impossible(
                    f"It drew a token of probability zero in {wrong.sum():,} of a call's {rows:,} rows, such as id "
                    f"{ids[wrong.argmax()]:,} of {vocabulary:,}."
                )
            yield ids

    def counts(self, weights: Tensor, draws: int, shift: float = 0.0) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """How often each token of one row [V] comes up in the budget's share of `draws`, and its probability."""
        values, probs = self.encode(weights, shift)
        draws = self.scaled(draws)
        rows = max(2, min(draws, self.rows_per_call(len(probs))))
        counts = np.zeros(len(probs), dtype=np.int64)
        for ids in self.calls(values.expand(rows, -1), probs, math.ceil(draws / rows)):
            np.add.at(counts, ids, 1)
        return counts, probs.numpy()


def draw_with(function: Callable[[Tensor], Any], rows: Tensor, takes: str) -> NDArray[np.int64]:
    count = len(rows)
    given = f"{'logits' if takes == 'logits' else 'probabilities'} of shape {list(rows.shape)} in {rows.dtype}"
    return ids_from(lambda: function(rows), given, [(count,), (count, 1)]).numpy().ravel()


def ids_from(call: Callable[[], Any], given: str, shapes: Sequence[tuple[int, ...]]) -> Tensor:
    """A copy of what the user's function returns, as int64 on the CPU."""
    try:
        result = call()
        if isinstance(result, Tensor):
            result = result.detach().cpu()  # A device reports its errors here.
    except (Exception, SystemExit) as error:
        raise Broken(f"Given {given}, it raised {type(error).__name__}: {str(error)[:500]}") from error
    if isinstance(result, list) and all(isinstance(one, int | np.integer) for one in result):
        result = np.array(result)
    if isinstance(result, np.ndarray) and result.dtype.kind in "iuf":
        result = torch.from_numpy(result.copy())
    if not isinstance(result, Tensor):
        raise Broken(
            f"Given {given}, it returned a {type(result).__name__}, not a tensor of {math.prod(shapes[0]):,} ids."
        )
    if result.shape not in shapes:
        raise Broken(f"Given {given}, it returned shape {list(result.shape)}, not {list(shapes[0])}.")
    if result.is_floating_point() or result.is_complex() or result.dtype == torch.bool:
        raise Broken(f"Given {given}, it returned {result.dtype}, not integer ids.")
    return result.to(torch.int64, copy=True)
