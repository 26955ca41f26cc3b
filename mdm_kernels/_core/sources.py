"""Rows as PyTorch reads them: copied from where they are stored, with their arithmetic done in float64."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mdm_kernels._core import devices
from mdm_kernels._core.kernels import Canvas, Penalties, Rows, Window
from mdm_kernels._core.params import SamplingParams


class Chunk(NamedTuple):
    """Some entries of a `Rows`, as int64 [n] each. One that is to be skipped has the place and pick of row 0 here."""

    entries: Tensor
    places: Tensor
    picks: Tensor


class Stage(NamedTuple):
    name: str  # For errors.
    apply: Callable[[Tensor, Chunk], Tensor]  # From the float64 logits [n, V] of a chunk, which it may overwrite.


def places_of(rows: Rows, device: torch.device) -> Tensor:
    return torch.arange(rows.size, device=device) if rows.places is None else rows.places.view(-1)


def candidates(places: Tensor, window: Window, canvas: Canvas | None) -> Tensor:
    """`places`, with -1 for each entry that `Window` says is no candidate."""
    wanted = places >= 0
    if window.flags is not None:
        wanted &= window.flags.take(places)
    if canvas is not None:
        wanted &= canvas.tokens.take(places) == canvas.mask_id
    return torch.where(wanted, places, -1)


def read(rows: Rows, entries: Tensor, stages: Sequence[Stage] = ()) -> Tensor:
    """A copy [n, V] of these entries' rows, on the device of `entries`."""
    places = entries if rows.places is None else rows.places.view(-1)[entries].clamp(min=0)
    picks = places if rows.picks is None else rows.picks.view(-1)[entries].clamp(min=0)
    values = copy_rows(rows.values, picks)
    for stage in (*fused_stages(rows), *stages):
        values = stage.apply(values.double(), Chunk(entries, places, picks))
    return values


def copy_rows(values: Tensor, picks: Tensor) -> Tensor:
    """Copy the picked rows of [..., V], and only those, to a [n, V] tensor on the device of `picks`."""
    values = values.detach()[None]
    index = []
    rest = picks.to(values.device)
    for size in values.shape[-2::-1]:
        index.append(rest % size)
        rest = rest // size
    return values[tuple(reversed(index))].to(picks.device)


def fused_stages(rows: Rows) -> list[Stage]:
    """The arithmetic that kernels do as they read."""
    guidance, bias, penalties = rows.guidance, rows.bias, rows.penalties
    stages = []
    if guidance is not None:
        stages.append(
            Stage(
                "guidance",
                lambda x, at: guided(x, copy_rows(rows.values, at.picks + guidance.distance), guidance.scale),
            )
        )
    if bias is not None:
        stages.append(Stage("the bias", lambda x, at: x.add_(rows_by_place(bias, at.places))))
    if penalties is not None:
        stages.append(Stage("the penalty", lambda x, at: with_penalties(x, penalties, at.places // penalties.length)))
    return stages


def rows_by_place(values: Tensor, places: Tensor) -> Tensor:
    """`copy_rows` for an option. One row that serves every place is copied once."""
    if any(values.stride()[:-1]):
        return copy_rows(values, places)
    return values[(0,) * (values.dim() - 1)].to(places.device, copy=True).expand(len(places), -1)


def guided(conditional: Tensor, unconditional: Tensor, scale: float) -> Tensor:
    result = (conditional - unconditional).mul_(scale).add_(conditional)
    return result.masked_fill_(conditional == -math.inf, -math.inf)  # A ban holds; the sum would be NaN.


def checked_bias(bias: Tensor, vocabulary: int) -> Tensor:
    """[..., V], from that or from [..., 1]."""
    if bias.shape[-1] not in (1, vocabulary):
        raise ValueError(f"bias must have V = {vocabulary} values in its last dimension, got {bias.shape[-1]}")
    return bias.expand(*bias.shape[:-1], vocabulary)


def with_penalties(logits: Tensor, penalties: Penalties, sequences: Tensor) -> Tensor:
    """For logits [n, V] of these sequences. The keys need not be sorted."""
    keys, _, repetition, presence, frequency = penalties
    if len(keys) <= len(sequences):  # Whichever are fewer are counted, so no copy is made of a sequence for each row.
        counts = token_counts(keys, logits.shape[1])[sequences]
    else:
        counts = token_counts(keys[sequences], logits.shape[1])
    given, generated = counts.unbind(2)
    if repetition != 1:
        damped = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(given + generated > 0, damped, logits)
    if presence or frequency:
        logits = torch.where(generated > 0, logits - presence - frequency * generated.to(logits.dtype), logits)
    return logits


def token_counts(keys: Tensor, vocabulary: int) -> Tensor:
    """int32 [B, V, 2]: how often each sequence of `Penalties.keys` was given each token, and has generated it."""
    counts = keys.new_zeros(len(keys), vocabulary + 2, 2, dtype=torch.int32)
    columns = keys.clamp(-1, 2 * vocabulary) + 2  # Padding, and a mask beyond the logits, go to spare columns.
    counts.view(len(keys), -1).scatter_add_(1, columns, counts.new_ones(1).expand_as(columns))
    return counts[:, 1:-1]


def is_allowed(allowed: Tensor, places: Tensor, vocabulary: int) -> Tensor:
    """bool [n, V], from either form of `SamplingParams.allowed`."""
    rows = copy_rows(allowed, places)
    if rows.dtype == torch.bool:
        return rows
    tokens = torch.arange(vocabulary, device=rows.device)
    return (rows[:, tokens // 32] >> tokens % 32 & 1).bool()


def with_bans(logits: Tensor, params: SamplingParams, places: Tensor) -> Tensor:
    """Logits [n, V] with -inf at the banned tokens. NaN at an excluded id still spoils its row."""
    if params.allowed is not None:
        logits = logits.masked_fill(~is_allowed(params.allowed, places, logits.shape[1]), -math.inf)
    if not params.exclude:
        return logits
    excluded = devices.upload(torch.tensor(params.exclude, device=devices.CPU), logits.device)
    return logits.index_add(1, excluded, logits.new_full((), -math.inf).expand(len(logits), len(excluded)))
