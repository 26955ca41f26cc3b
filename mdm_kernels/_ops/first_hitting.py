"""First hitting, one step at a time: in one call, or in two for a network that needs the time first."""

from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import Unpack

from mdm_kernels._core import checks, rng
from mdm_kernels._core.kernels import Backend, Canvas, Choice, Request
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.limits import MAX_COUNT
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._core.runner import KernelRunner, random_words
from mdm_kernels._ops import step_inputs
from mdm_kernels._ops.registration import operator
from mdm_kernels._ops.step_inputs import Count
from mdm_kernels.schedules import Linear, Schedule

_MOST_PADDING = 2**24


@operator(step_inputs.fake_step)
def _first_hitting_step(
    backend: Backend, settings: Settings, logits: Tensor, x: Tensor, mask_id: int, counts: int | PerRow, width: int
) -> Tensor:
    runner = KernelRunner.of(backend, settings, logits, mask_id)
    x = step_inputs.copy_of(x)
    if x.numel() and width:
        places = backend.choose(Choice(x, mask_id, counts, min(width, x.shape[1])), settings.keys)
        runner.at(places).reveal(Request(canvas=Canvas(x, mask_id)))
    return x


def first_hitting_step(
    x: Tensor, logits: Tensor, *, mask_id: int, count: Count = 1, **draw: Unpack[DrawOptions]
) -> Tensor:
    """Reveal `count` masked positions of each sequence, chosen uniformly. Only their rows of `logits` are read.

    With one reveal for each call of a network that ignores time, this is the reverse process with no error.

    Args:
        x: tokens [B, L].
        logits: [B, L, V].
        mask_id: the id of the mask, which is never drawn. It may be V.
        count: an int, or one for each sequence. A sequence with fewer masks reveals what it has.
        **draw: see `DrawOptions`. In a loop with a fixed seed, give each step its own `offset`.

    Returns:
        A new int64 [B, L].

    >>> x = torch.tensor([[2, 0, 2]])
    >>> first_hitting_step(x, torch.tensor([0.0, 50.0, 0.0]).expand(1, 3, 3), mask_id=2, count=2)
    tensor([[1, 0, 1]])
    """
    x = checks.sequences(x)
    mask_id = checks.integer("mask_id", mask_id, 0)
    counts, largest = step_inputs.counts(count, x)
    settings = step_inputs.step_settings(logits, x.shape, x, mask_id, draw)
    return _first_hitting_step(settings, logits, x, mask_id, counts, x.shape[1] if largest is None else largest)


class Hit(NamedTuple):
    """The next reveals of each sequence, in order."""

    positions: Tensor
    """int64 [B, count], padded with -1."""
    times: Tensor
    """[B, count], falling. Padding repeats the time before it, so `times[:, -1]` is always where to go on from."""


def _fake_hit(x: Tensor, mask_id: int, counts: int | PerRow, width: int) -> tuple[Tensor, Tensor]:
    return x.new_empty((x.shape[0], width)), x.new_empty((x.shape[0], width), dtype=torch.float64)


@operator(_fake_hit)
def _first_hit(
    backend: Backend, settings: Settings, x: Tensor, mask_id: int, counts: int | PerRow, width: int
) -> tuple[Tensor, Tensor]:
    """The positions, and the factor by which the mask rate has fallen at each."""
    batch, length = x.shape
    if batch * (width - length) > _MOST_PADDING:
        raise ValueError(f"count is {width:,}, but no sequence has more than L = {length:,} masks: lower it to that")
    positions = x.new_full((batch, width), -1)
    falls = torch.zeros_like(positions, dtype=torch.float64)
    reach = min(width, length)
    if batch and reach:
        places = backend.choose(Choice(x.contiguous(), mask_id, counts, reach), settings.keys)
        starts = torch.arange(0, batch * length, length, device=x.device)
        positions[:, :reach] = (places - starts[:, None]).clamp(min=-1)
        turns = torch.arange(reach, device=x.device).expand(batch, reach)
        keys = settings.keys._replace(ids=starts.repeat_interleave(reach))
        u = rng.uniform(random_words(backend, keys, rng.Purpose.TIME, turns))
        masks_left = (x == mask_id).sum(1, keepdim=True) - turns
        falls[:, :reach] = (torch.log1p(-u) / masks_left).masked_fill(places < 0, 0)
    return positions, falls.cumsum(1).exp()


def first_hit(
    x: Tensor,
    t: float | Tensor,
    *,
    mask_id: int,
    count: Count = 1,
    schedule: Schedule = Linear(),
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
    generator: torch.Generator | None = None,
    backend: str = "auto",
) -> Hit:
    """Where and when the next `count` masks of each sequence are revealed, from time `t` (a number or [B]).

    For a time-conditioned network: call it at `times[:, 0]`, then pass `positions` and their logits to `unmask`. With
    one seed and offset, the two give what `first_hitting_step` does. Times have the dtype of `t`, or else float64.
    A `count` tensor on a GPU makes this wait for the device, since the shape of the result depends on it.

    >>> first_hit(torch.tensor([[5, 9, 5]]), 1.0, mask_id=9, count=2).positions
    tensor([[ 1, -1]])
    """
    x = checks.sequences(x)
    mask_id = checks.integer("mask_id", mask_id, 0)
    start = step_inputs.times("t", t, x)[:, None]
    schedule = step_inputs.schedule(schedule)
    counts, width = step_inputs.counts(count, x)
    if width is None:
        assert isinstance(counts, PerRow)
        width = int(torch.cat([counts.values, counts.values.new_zeros(1)]).max().clamp(max=MAX_COUNT).item())
    draw: DrawOptions = {"seed": seed, "offset": offset, "generator": generator, "check": False, "backend": backend}
    positions, fall = _first_hit(step_inputs.sequence_settings(draw, x.shape, x.device), x, mask_id, counts, width)
    times = torch.where(
        (positions < 0).all(1, keepdim=True).to(start.device),
        start,
        schedule.time_at(schedule.mask_rate(start) * fall.to(start.device)).minimum(start),
    )
    dtype = t.dtype if isinstance(t, Tensor) and t.is_floating_point() else fall.dtype
    return Hit(positions, times.to(dtype).to(x.device))


def _check_positions(positions: Tensor, inside: Tensor, length: int) -> None:
    outside = positions[~inside & (positions != -1)]
    if len(outside):
        raise ValueError(f"positions must be in [0, L = {length}) or -1 for padding, got {int(outside[0])}")
    ranked = positions.sort(1).values
    if ((ranked[:, 1:] == ranked[:, :-1]) & (ranked[:, 1:] >= 0)).any():
        raise ValueError("positions names a position twice in one sequence")


@operator(step_inputs.fake_step)
def _unmask(backend: Backend, settings: Settings, logits: Tensor, x: Tensor, mask_id: int, positions: Tensor) -> Tensor:
    runner = KernelRunner.of(backend, settings, logits, mask_id)
    batch, length = x.shape
    inside = (positions >= 0) & (positions < length)
    if runner.looks:
        _check_positions(positions, inside, length)
    if not x.numel():
        return step_inputs.copy_of(x)
    x = x.contiguous()
    positions = positions.masked_fill(~inside, 0)

    # Each row gets the random bits of its position in x, which are those that the fused step gives it.
    starts = torch.arange(0, batch * length, length, device=x.device)
    seed, offset, _ = settings.keys
    if isinstance(seed, PerRow) and len(seed.values) > 1:
        seed = PerRow(seed.values, length)
    runner.keys = rng.RngKeys(seed, offset, (positions + starts[:, None]).contiguous().view(-1))
    tokens = runner.only(inside & (x.gather(1, positions) == mask_id)).draw().tokens
    # A maximum lets entries of -1, which all point at position 0, leave a real token there alone.
    drawn = torch.full_like(x, -1).scatter_reduce_(1, positions, tokens.view(positions.shape), "amax")
    return torch.where(drawn >= 0, drawn, x)


def unmask(x: Tensor, positions: Tensor, logits: Tensor, *, mask_id: int, **draw: Unpack[DrawOptions]) -> Tensor:
    """Draw the tokens at `positions` [B, count] from `logits` [B, count, V], and return a new x with them in it.

    Entries of -1, and positions that are not masked, are passed over without being read.

    >>> unmask(torch.tensor([[2, 2]]), torch.tensor([[1]]), torch.tensor([[[50.0, 0.0]]]), mask_id=2)
    tensor([[2, 0]])
    """
    x = checks.sequences(x)
    mask_id = checks.integer("mask_id", mask_id, 0)
    positions = checks.integers("positions", positions, x.device)
    if positions.dim() != 2 or positions.shape[0] != x.shape[0]:
        raise ValueError(f"positions must have shape [{x.shape[0]}, count], got {list(positions.shape)}")
    settings = step_inputs.step_settings(logits, positions.shape, x, mask_id, draw)
    return _unmask(settings, logits, x, mask_id, positions)
