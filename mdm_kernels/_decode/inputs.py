"""What the caller gives for each sequence: its tokens, and the denoiser's keywords."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import checks, devices
from mdm_kernels._core.facts import Facts
from mdm_kernels._decode import trees
from mdm_kernels._decode.blocks import Array

Sequences = Tensor | Sequence[Tensor] | Sequence[Sequence[int]]
Keywords = Mapping[str, Any] | None


def as_batch(x: Sequences, pad_id: int) -> Tensor:
    """x as int64 [B, L]. A list of sequences is padded on the right."""
    if isinstance(x, list | tuple):
        if not x:
            raise ValueError("x is an empty list: expected at least one sequence")
        listed: list[Tensor] = []
        for number, one in enumerate(x):
            if isinstance(one, list | tuple):
                one = torch.tensor([checks.integer(f"each id in x[{number}]", token, -(2**63)) for token in one]).long()
            listed.append(checks.integers(f"x[{number}]", one, listed[0].device if listed else None))
            if listed[-1].dim() != 1:
                raise ValueError(f"x[{number}] must be one sequence, [L], got shape {list(listed[-1].shape)}")
        x = torch.nn.utils.rnn.pad_sequence(listed, batch_first=True, padding_value=pad_id)
    return checks.option_tensor("x", checks.sequences(x), x.device)  # type: ignore[union-attr]


class Inputs(NamedTuple):
    """Tensors are [B, L] and on the CPU, but for the keywords."""

    tokens: Tensor  # As the caller gave them, with masks at the positions to fill in or to score.
    padding: Tensor
    is_text: Tensor  # Neither padding nor a delimiter.
    keywords: dict[str, Tensor]  # Those that follow their sequence.
    uncond_keywords: dict[str, Tensor]  # The same, for guidance's unconditional pass.
    device: torch.device  # The caller's and the denoiser's.

    def joined(self, other: "Inputs", pad_id: int) -> "Inputs":
        if other.device != self.device:
            raise ValueError(f"x is on {other.device}, expected {self.device} like the run's")
        if set(other.keywords) != set(self.keywords):
            raise ValueError(f"model_kwargs must give the new sequences their own {sorted(self.keywords)}")
        for name, values in self.keywords.items():
            old = values.shape[1:]
            new = other.keywords[name].shape[1:]
            is_by_position = old[:1] == self.tokens.shape[1:] and new[:1] == other.tokens.shape[1:]
            if old != new and not (is_by_position and old[1:] == new[1:]):
                raise ValueError(f"model_kwargs[{name!r}] has shape {list(old)} for each sequence, got {list(new)}")
        fills = (pad_id, True, False, 0, 0, 0)
        return Inputs._make(trees.join(*pair, fill=fill) for *pair, fill in zip(self, other, fills, strict=True))


def read_inputs(x: Sequences, batch: Tensor, pad_id: int, facts: Facts) -> Inputs:
    """`batch` is `as_batch(x, pad_id)`. The sequences of a list end where they end, whatever ids they hold."""
    checks.readable("x", batch.detach())  # Inside a torch.func transform, only a new tensor shows it.
    tokens = devices.download(batch).copy()
    padding = tokens < 0
    if isinstance(x, Tensor):
        padding |= tokens == pad_id
    else:
        padding |= np.arange(tokens.shape[1]) >= np.array([len(one) for one in x])[:, None]
    if facts.tokenizer_pad_id is not None:
        padding = _at_either_end(padding | (tokens == facts.tokenizer_pad_id)) | padding
    is_text = ~padding & ~np.isin(tokens, facts.delimiters) if facts.delimiters else ~padding
    return Inputs(torch.from_numpy(tokens), torch.from_numpy(padding), torch.from_numpy(is_text), {}, {}, batch.device)


def _at_either_end(flags: Array) -> Array:
    return np.logical_and.accumulate(flags, axis=1) | np.logical_and.accumulate(flags[:, ::-1], axis=1)[:, ::-1]


def with_keywords(inputs: Inputs, keywords: Keywords, uncond: Keywords) -> tuple[Inputs, dict[str, Any]]:
    """Returns `inputs` with the keywords that follow their sequence, and the keywords that all sequences share."""
    for name, given in (("model_kwargs", keywords), ("uncond_kwargs", uncond)):
        if not isinstance(given, Mapping | None):
            raise TypeError(f"{name} must be a dict of the denoiser's keywords, got {type(given).__name__}")
    shared = dict(keywords or {})
    size = len(inputs.tokens)
    own = {name: shared.pop(name) for name in list(shared) if has_a_row_each(shared[name], size)}
    twins = dict(own)
    for name, value in (uncond or {}).items():
        if name not in own:
            raise ValueError(
                f"both passes of guidance share a call, so uncond_kwargs[{name!r}] can only replace a tensor "
                f"of model_kwargs that has a row for each of the {size} sequences"
            )
        try:
            twins[name] = torch.as_tensor(value).to(own[name]).expand_as(own[name])
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"uncond_kwargs[{name!r}] must broadcast to shape {list(own[name].shape)}") from error
    return inputs._replace(keywords=own, uncond_keywords=twins), shared


def has_a_row_each(value: object, size: int) -> bool:
    return isinstance(value, Tensor) and value.shape[:1] == (size,)
