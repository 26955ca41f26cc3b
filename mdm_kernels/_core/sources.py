"""Sources of rows. Kernels read `Rows` in place, fused or not. `Computed` rows are made in float64 chunks."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mdm_kernels._core import devices
from mdm_kernels._core.kernels import Canvas, Guidance, Penalties, Rows, Window
from mdm_kernels._core.params import SamplingParams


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
    for stage in stages_of(source):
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


def stages_of(source: Source) -> list[Stage]:
    """All the arithmetic between the stored rows and the source's, that of fused rows included."""
    rows = stored(source)
    stages = []
    if rows.guidance is not None:
        stages.append(_guidance_stage(rows.values, rows.guidance))
    if rows.bias is not None:
        stages.append(_bias_stage(rows.bias))
    if rows.penalties is not None:
        stages.append(_penalty_stage(rows.penalties))
    if isinstance(source, Computed):
        stages += source.stages
    return stages


def guided(source: Source, distance: int, guidance: float) -> Source:
    """Classifier-free guidance. Each row's unconditional twin is stored `distance` rows further on."""
    term = Guidance(distance, float(guidance))
    if isinstance(source, Rows) and not stages_of(source):
        return source._replace(guidance=term)
    return followed_by(source, _guidance_stage(stored(source).values, term))


def biased(source: Source, bias: Tensor) -> Source:
    """Adds the row of `bias`, which is [..., V] or [..., 1], at each place."""
    values = stored(source).values
    check_bias(bias, values.shape[-1])
    if bias.shape[-1] == 1:
        bias = bias.expand(*bias.shape[:-1], values.shape[-1])
    if isinstance(source, Rows) and source.bias is None and source.penalties is None and bias.device == values.device:
        return source._replace(bias=bias)
    return followed_by(source, _bias_stage(bias))


def penalised(source: Source, penalties: Penalties) -> Source:
    if isinstance(source, Rows) and source.penalties is None:
        return source._replace(penalties=penalties)
    return followed_by(source, _penalty_stage(penalties))


def check_bias(bias: Tensor, vocabulary: int) -> None:
    if bias.shape[-1] not in (1, vocabulary):
        raise ValueError(f"bias must have V = {vocabulary} values in its last dimension, got {bias.shape[-1]}")


def _guidance_stage(values: Tensor, guidance: Guidance) -> Stage:
    def guide(conditional: Tensor, chunk: Chunk) -> Tensor:
        unconditional = copy_rows(values, chunk.picks + guidance.distance)
        result = (conditional - unconditional).mul_(guidance.scale).add_(conditional)
        return result.masked_fill_(conditional == -math.inf, -math.inf)  # A ban holds; the sum would be NaN.

    return Stage("guidance", guide)


def _bias_stage(bias: Tensor) -> Stage:
    def add(logits: Tensor, chunk: Chunk) -> Tensor:
        if any(bias.stride()[:-1]):
            return logits.add_(copy_rows(bias, chunk.places))
        return logits.add_(bias[(0,) * (bias.dim() - 1)].to(logits.device))

    return Stage("the bias", add)


def _penalty_stage(penalties: Penalties) -> Stage:
    def penalise(logits: Tensor, chunk: Chunk) -> Tensor:
        return with_penalties(logits, penalties, chunk.places // penalties.length)

    return Stage("the penalty", penalise)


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
    """Put -inf, in place, at the banned tokens of logits [n, V]. NaN at an excluded id still spoils its row."""
    if params.allowed is not None:
        logits.masked_fill_(~is_allowed(params.allowed, places, logits.shape[1]), -math.inf)
    if params.exclude:
        excluded = devices.upload(torch.tensor(params.exclude, device=devices.CPU), logits.device)
        logits[:, excluded] -= math.inf
    return logits
