"""Sources of rows: stored logits, and logits that need arithmetic first. That is done in float64, a chunk at a time."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mdm_kernels._core import devices
from mdm_kernels._core.kernels import Canvas, Rows, Window
from mdm_kernels._core.law import Law


class Chunk(NamedTuple):
    """Some entries of a `Rows`, as int64 [n] each. One that is to be skipped has the place and pick of row 0 here."""

    entries: Tensor
    places: Tensor
    picks: Tensor


class Stage(NamedTuple):
    name: str  # For errors.
    apply: Callable[[Tensor, Chunk], Tensor]  # From the float64 logits [n, V] of a chunk, which it may overwrite.


class Computed(NamedTuple):
    stored: Rows
    stages: tuple[Stage, ...]


Source = Rows | Computed


def stored(source: Source) -> Rows:
    return source.stored if isinstance(source, Computed) else source


def followed_by(source: Source, stage: Stage) -> Computed:
    earlier = source.stages if isinstance(source, Computed) else ()
    return Computed(stored(source), (*earlier, stage))


def at_places(source: Source, places: Tensor) -> Source:
    """The same rows with some entries skipped: `places` has the source's own, or -1."""
    rows = stored(source)._replace(places=places)
    return source._replace(stored=rows) if isinstance(source, Computed) else rows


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


def read(source: Source, entries: Tensor) -> Tensor:
    """A copy [n, V] of these entries' rows, on the device of `entries`."""
    rows = stored(source)
    places = entries if rows.places is None else rows.places.view(-1)[entries].clamp(min=0)
    picks = places if rows.picks is None else rows.picks.view(-1)[entries].clamp(min=0)
    values = copy_rows(rows.values, picks)
    if isinstance(source, Computed):
        for stage in source.stages:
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


def biased(bias: Tensor, vocabulary: int) -> Stage:
    """Adds the row of `bias` at each place."""
    if bias.shape[-1] not in (1, vocabulary):
        raise ValueError(f"bias must have V = {vocabulary} values in its last dimension, got {bias.shape[-1]}")

    def add(logits: Tensor, chunk: Chunk) -> Tensor:
        if any(bias.stride()[:-1]):
            return logits.add_(copy_rows(bias, chunk.places))
        return logits.add_(bias[(0,) * (bias.dim() - 1)].to(logits.device))

    return Stage("the bias", add)


def guided(values: Tensor, distance: int, guidance: float) -> Stage:
    """Classifier-free guidance. Each row's unconditional twin lies `distance` rows further on in `values`."""

    def guide(conditional: Tensor, chunk: Chunk) -> Tensor:
        unconditional = copy_rows(values, chunk.picks + distance)
        result = (conditional - unconditional).mul_(guidance).add_(conditional)
        return result.masked_fill_(conditional == -math.inf, -math.inf)  # A ban holds; the sum would be NaN.

    return Stage("guidance", guide)


def is_allowed(allowed: Tensor, places: Tensor, vocabulary: int) -> Tensor:
    """bool [n, V], from either form of `Law.allowed`."""
    rows = copy_rows(allowed, places)
    if rows.dtype == torch.bool:
        return rows
    tokens = torch.arange(vocabulary, device=rows.device)
    return (rows[:, tokens // 32] >> tokens % 32 & 1).bool()


def with_bans(logits: Tensor, law: Law, places: Tensor) -> Tensor:
    """Put -inf, in place, at the banned tokens of logits [n, V]. NaN at an excluded id still spoils its row."""
    if law.allowed is not None:
        logits.masked_fill_(~is_allowed(law.allowed, places, logits.shape[1]), -math.inf)
    if law.exclude:
        excluded = devices.upload(torch.tensor(law.exclude, device=devices.CPU), logits.device)
        logits[:, excluded] -= math.inf
    return logits
