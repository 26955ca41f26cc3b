"""The options of each sequence's draws, and its random key. docs/reference/randomness.md says how keys are made."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import checks, devices, sources
from mdm_kernels._core.devices import CPU
from mdm_kernels._core.facts import Facts
from mdm_kernels._core.kernels import Backend
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.limits import MAX_ROWS
from mdm_kernels._core.options import DrawOptions, Settings, on_host, seed_shape, settings_on_host
from mdm_kernels._core.params import NUMBERS, SamplingParams, for_vocabulary, without_repeats
from mdm_kernels._core.rng import Purpose, RngKeys
from mdm_kernels._core.runner import random_words
from mdm_kernels._decode import trees
from mdm_kernels._decode.blocks import Array
from mdm_kernels._ops import step_inputs
from mdm_kernels.backends import _registry

TemperatureFunction = Callable[[float], float]


def batch_settings(
    draw: DrawOptions, shape: torch.Size, device: torch.device, exclude: tuple[int, ...] = ()
) -> Settings:
    """Checked options, without a temperature function, and with more ids to `exclude`."""
    if callable(draw.get("temperature")):
        draw = {**draw, "temperature": None}
    settings = step_inputs.sequence_settings(draw, shape, device)
    if exclude:
        settings = settings._replace(params=settings.params._replace(exclude=(*exclude, *settings.params.exclude)))
    seed = settings.keys.seed
    if shape[0] == 1 and isinstance(seed, PerRow) and seed_shape(draw):
        own = PerRow(seed.values, 1)  # A sequence's own seed, even in a batch of one.
        return settings._replace(keys=settings.keys._replace(seed=own))
    return settings


def host_backend(settings: Settings) -> Backend:
    """Plans are made on the CPU, wherever the logits are."""
    is_reference = settings.backend == "reference" or _registry.problem("cpu", CPU) is not None
    return _registry.select("reference" if is_reference else "cpu", CPU)


def _derived_seeds(settings: Settings, keys: RngKeys, batch: int, index: int) -> Tensor:
    indices = torch.from_numpy(np.full(batch, index))
    words = random_words(host_backend(settings), keys, Purpose.SEQUENCE_SEED, indices).numpy()
    return torch.from_numpy(words[:, 0] << 32 | words[:, 1])


def sequence_seeds(settings: Settings, batch: int, first: int = 0) -> Tensor:
    """One seed for each sequence, on the CPU. A single seed stands for those from number `first` on."""
    seed = on_host(settings.keys.seed)
    if isinstance(seed, PerRow) and seed.rows_per_value < MAX_ROWS:
        return seed.values
    return _derived_seeds(settings, RngKeys(seed, 0, torch.from_numpy(np.arange(first, first + batch))), batch, index=0)


def sequence_keys(settings: Settings, seeds: Tensor) -> Tensor:
    """The caller's offset goes into the keys, which leaves the counter's offset free to number the steps."""
    return _derived_seeds(settings, RngKeys(PerRow(seeds, 1), on_host(settings.keys.offset)), len(seeds), index=1)


class _Part(NamedTuple):
    """The options of some sequences that came together."""

    settings: Settings
    shape: tuple[int, ...]  # [B, L].
    device: torch.device  # Of the tensors in `settings`.


class Draws:
    """Sequence b has row `index[b]` of the parts. They are merged only once V is known, as masks depend on it."""

    def __init__(
        self, parts: list[_Part], index: Array, functions: list[TemperatureFunction | None], vocabulary: int = 0
    ) -> None:
        self._vocabulary = vocabulary  # 0 until the first model call.
        self.parts = parts
        self.index = index
        self.functions = functions
        self.has_temperature_function = any(functions)

    @staticmethod
    def of(draw: DrawOptions, shape: torch.Size, device: torch.device, facts: Facts) -> "Draws":
        avoided = facts.avoid if draw.get("allowed") is None else ()
        settings = batch_settings(draw, shape, device, (*facts.exclude, *avoided))
        if not shape.numel():  # Tensors with no rows could not be merged with those of other sequences.
            off: dict[str, Any] = {field: keyword.off for field, keyword in NUMBERS.items()}
            settings = settings._replace(params=settings.params._replace(allowed=None, **off), bias=None)
        temperature: Any = draw.get("temperature")
        functions = [temperature if callable(temperature) else None] * shape[0]
        return Draws([_Part(settings, shape, devices.with_float64(device))], np.arange(shape[0]), functions)

    @property
    def common(self) -> Settings:
        """For the options that all sequences of a run share."""
        return self.parts[-1].settings

    def take(self, index: Array) -> "Draws":
        """A part goes with its last sequence, as its options may be the ones that do not fit V."""
        rows = self.index[index]
        part_of = np.arange(len(self.parts)).repeat([part.shape[0] for part in self.parts])
        is_used = np.bincount(part_of[rows], minlength=len(self.parts)) > 0
        parts = list(itertools.compress(self.parts, is_used)) or self.parts
        functions = [self.functions[number] for number in index]
        return Draws(parts, is_used[part_of].cumsum()[rows] - 1, functions, self._vocabulary)

    def joined(self, other: "Draws", mask_id: int) -> "Draws":
        """Options that do not fit V are refused now, as the next step would fail for every sequence."""
        if self._vocabulary:
            _fitted(other.common, self._vocabulary, mask_id)
        own = self.parts if len(self.index) else []
        index = np.concatenate([self.index, other.index + sum(part.shape[0] for part in own)])
        copies = trees.map_tensors(_copied, other.parts)  # A server may fill one buffer for each request.
        return Draws(own + copies, index, self.functions + other.functions, self._vocabulary)

    def settings(self, length: int, vocabulary: int, mask_id: int, to_host: bool) -> Settings:
        """Those of the whole batch, [B, `length`]. `to_host` moves them there."""
        self._vocabulary = vocabulary
        shape = (len(self.index), length)
        if len(self.parts) > 1 or self.parts[0].shape != shape or (self.index != np.arange(shape[0])).any():
            self.parts = [_Part(self._merged(shape, vocabulary, mask_id), shape, self.parts[0].device)]
            self.index = np.arange(shape[0])
        return settings_on_host(self.common) if to_host else self.common

    def _merged(self, shape: tuple[int, int], vocabulary: int, mask_id: int) -> Settings:
        each = [_fitted(part.settings, vocabulary, mask_id) for part in self.parts]
        fields: dict[str, Any] = {"exclude": tuple(sorted(set.intersection(*({*params.exclude} for params in each))))}
        for name, keyword in NUMBERS.items():
            values = [getattr(params, name) for params in each]
            if any(isinstance(value, PerRow) or value != values[0] for value in values):
                stacked = self._stacked([_as_rows(*pair, keyword.dtype) for pair in zip(values, self.parts)], shape)  # noqa: B905
                stacked = stacked.expand(shape[0], -1, -1)
                fields[name] = PerRow(stacked.contiguous().view(-1), max(1, shape[1] // stacked.shape[1]))
        masks = [params.allowed for params in each]
        if len({(params.exclude, getattr(params.allowed, "dtype", None)) for params in each}) > 1:
            masks = [_as_flags(params, vocabulary) for params in each]
        if masks[0] is not None:
            fields["allowed"] = self._stacked(masks, shape).expand(*shape, -1)  # type: ignore[arg-type]
        biases = [part.settings.bias for part in self.parts]
        bias = None
        if any(one is not None for one in biases):
            zero = torch.zeros(1, 1, 1, dtype=torch.float16, device=CPU)
            bias = self._stacked([zero if one is None else one for one in biases], shape).expand(*shape, -1)
        return self.common._replace(params=each[-1]._replace(**fields), bias=bias)

    def _stacked(self, values: list[Tensor], shape: tuple[int, int]) -> Tensor:
        """[B or 1, L or 1, W], from one tensor for each part that broadcasts to its [B, L, W]."""
        values = [without_repeats(one) if 0 in one.stride()[:2] else one for one in values]
        device = self.parts[0].device
        if len(values) == 1 and len(values[0]) == 1 and values[0].shape[1] in (1, shape[1]):
            return values[0].to(device)
        by_position = any(one.shape[1] > 1 for one in values)
        width = max(one.shape[2] for one in values)
        expanded = [
            one.to(device).expand(part.shape[0], part.shape[1] if by_position else 1, width)
            for one, part in zip(values, self.parts, strict=True)
        ]
        if by_position:
            expanded.append(expanded[0].new_empty(0, shape[1], width))
        return torch.cat(trees.same_width(expanded))[devices.upload(self.index, device)]

    def temperatures(self, sequences: Array, progress: Array) -> Array:
        """What the function of each of these sequences gives for its progress, or 1 if it has none."""
        values: dict[tuple[int, float], float] = {}
        calls = [(self.functions[number], share) for number, share in zip(sequences, progress.tolist(), strict=True)]
        for function, share in calls:
            if function is not None and (id(function), share) not in values:
                value: Any = function(share)
                number = value.item() if isinstance(value, Tensor) and value.dim() == 0 else value
                values[id(function), share] = checks.number(f"temperature({share:.4g})", number, 0)
        return np.array([values.get((id(function), share), 1.0) for function, share in calls])


def scaled_temperature(params: SamplingParams, factors: Tensor, length: int) -> SamplingParams:
    """`params` with its temperature multiplied by float64 `factors`, which are [B, 1] or [B, L]."""
    own = params.temperature
    if isinstance(own, PerRow):
        rows = 1 if own.rows_per_value == MAX_ROWS else len(factors)
        scaled = own.values.view(rows, -1) * factors
    else:
        scaled = own * factors
    return params._replace(temperature=PerRow(scaled.view(-1), length // scaled.shape[1]))


def _fitted(settings: Settings, vocabulary: int, mask_id: int) -> SamplingParams:
    """It raises if an option does not fit V."""
    if settings.bias is not None:
        sources.checked_bias(settings.bias, vocabulary)
    return for_vocabulary(settings.params, vocabulary, mask_id)


def _copied(values: Tensor) -> Tensor:
    return without_repeats(values).clone().expand_as(values)


def _as_rows(value: float | PerRow, part: _Part, dtype: torch.dtype) -> Tensor:
    if not isinstance(value, PerRow):
        return torch.full((1, 1, 1), value, dtype=dtype, device=CPU)
    return value.values.view(1 if value.rows_per_value == MAX_ROWS else part.shape[0], -1, 1)


def _as_flags(params: SamplingParams, vocabulary: int) -> Tensor:
    """bool [B or 1, L or 1, V]: the ids that `params` neither excludes nor disallows."""
    flags = torch.ones(1, 1, vocabulary, dtype=torch.bool, device=CPU)
    flags[..., list(params.exclude)] = False
    if params.allowed is None:
        return flags
    rows = without_repeats(params.allowed)
    places = torch.arange(rows.shape[0] * rows.shape[1], device=rows.device)
    return sources.is_allowed(rows, places, vocabulary).view(*rows.shape[:2], -1) & flags.to(rows.device)
