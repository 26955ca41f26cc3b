"""The compiled CPU backend, csrc/cpu."""

import importlib
import os
from collections.abc import Callable

import torch
from torch import Tensor

from mdm_kernels._core.devices import CPU
from mdm_kernels._core.kernels import Unavailable
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.limits import FORMATS
from mdm_kernels._core.params import SamplingParams
from mdm_kernels.backends._native import Native

PreparedDraw = Callable[[Tensor, int | PerRow, int], Tensor | None]
"""`(values, seed, offset)` -> their tokens, or None if a row is invalid."""


class Cpu(Native):
    runs_on_host = True

    def __init__(self, instruction_set: str | None = None) -> None:
        """By default the widest instruction set is used, or the one that MDM_KERNELS_CPU names."""
        try:
            self.native = importlib.import_module("mdm_kernels.backends._cpu_native")
        except ModuleNotFoundError:
            raise Unavailable("the C++ extension was not built: install a C++17 compiler and reinstall") from None
        supported = self.native.instruction_sets()
        self.instruction_set: str = instruction_set or os.environ.get("MDM_KERNELS_CPU") or supported[0]
        if self.instruction_set not in supported:
            raise Unavailable(f"this processor runs {', '.join(supported)}, and not {self.instruction_set!r}")
        self._kernels = supported.index(self.instruction_set)
        self.rows_redone = 0  # In float64, by the latest call. For tests and benchmarks.

    def problem_with(self, device: torch.device) -> str | None:
        return "meta tensors hold no data" if device.type == "meta" else None

    def run(self, kernel: str, device: torch.device, call: tuple[object, ...]) -> bool:
        invalid, self.rows_redone = getattr(self.native, kernel)(call, self._kernels, torch.get_num_threads())
        return not invalid

    def prepared_draw(self, shape: torch.Size, dtype: torch.dtype, params: SamplingParams) -> PreparedDraw:
        """For contiguous rows of this shape and dtype, under params that ban no id."""
        *leading, vocabulary = shape
        fields = (FORMATS[dtype], vocabulary, (1, vocabulary, 0, None), 1, shape[:-1].numel(), *[None] * 5)

        def draw(values: Tensor, seed: int | PerRow, offset: int) -> Tensor | None:
            tokens = torch.empty(*leading, dtype=torch.int64, device=CPU)
            call = ((values, *fields), params, (seed, offset, None), None, tokens, None)
            return tokens if self.run("draw", CPU, call) else None

        return draw
