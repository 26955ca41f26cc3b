"""`generate`: fill in every mask, with any sampler."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Unpack

from mdm_kernels import _extras
from mdm_kernels._core import checks, devices, rules
from mdm_kernels._core.drawer import home
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._decode.blocks import Blocks
from mdm_kernels._decode.caller import Denoiser as Denoiser
from mdm_kernels._decode.caller import ModelCaller
from mdm_kernels._decode.decoder import Decoder
from mdm_kernels._decode.keys import SlotKeys
from mdm_kernels._decode.state import State
from mdm_kernels._ops import step_inputs
from mdm_kernels.backends import _registry
from mdm_kernels.samplers import FirstHitting, Run, Sampler
from mdm_kernels.schedules import Linear, Schedule

Sequences = Tensor | Sequence[Tensor] | Sequence[Sequence[int]]


class Generation(NamedTuple):
    tokens: Tensor
    """int64 [B, L], with no mask left."""
    order: Tensor
    """int64 [B, L]: the model call, from 0, that revealed each position. -1 where it was given."""
    logprobs: Tensor
    """float64 [B, L]: each token's log-probability at that call. 0 where it was given."""
    nfe: int
    """The number of model calls."""


class Step(NamedTuple):
    """What `callback` gets after each model call."""

    call: int
    tokens: Tensor
    """A copy of the tokens so far, [B, L]."""
    remaining: int
    """The masks that are left in the batch."""
    total: int
    """The masks that there were at the start."""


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
    return checks.sequences(x)


def batch_settings(draw: DrawOptions, x: Tensor) -> Settings:
    settings = step_inputs.sequence_settings(draw, x.shape, x.device)
    given, seed = draw.get("seed"), settings.keys.seed
    if isinstance(given, Tensor) and given.dim() and len(x) == 1 and isinstance(seed, PerRow):
        own = PerRow(seed.values, 1)  # A sequence's own seed, even in a batch of one.
        return settings._replace(keys=settings.keys._replace(seed=own))
    return settings


@torch.no_grad()
def generate(
    denoiser: Denoiser,
    x: Sequences,
    *,
    mask_id: int,
    sampler: Sampler = FirstHitting(),
    schedule: Schedule = Linear(),
    block_length: int | None = None,
    guidance: float = 0.0,
    shift_logits: bool = False,
    pad_id: int = -1,
    scores: Literal["processed", "raw"] = "processed",
    callback: Callable[[Step], object] | None = None,
    progress: bool = False,
    **draw: Unpack[DrawOptions],
) -> Generation:
    """Fill in every mask of x. The other tokens are a prompt, or the text around a gap, and never change.

    Args:
        denoiser: `(x [b, L], t [b]) -> logits [b, L, V]`, called on the unfinished sequences only, with float32 t. If
            it has `logits_at(x, t, positions) -> [b, count, V]`, that is called instead.
        x: tokens [B, L], or a list of sequences of any lengths, which is padded on the right with `pad_id`.
        mask_id: the id of the mask, which is never drawn. It may be V.
        sampler: `FirstHitting`, `Ancestral`, `Confidence`, or your own.
        schedule: turns mask rates into the times that the denoiser is given.
        block_length: decode each sequence's masks from left to right, this many at a time. Blocks share the sampler's
            steps, and each gets at least one.
        guidance: classifier-free guidance: logits = cond + guidance * (cond - uncond), where the unconditional pass, in
            the same call, has the given tokens masked.
        shift_logits: position i takes the logits of position i - 1, as in Dream. Position 0 keeps its own.
        pad_id: marks padding, which the denoiser must ignore and which guidance leaves alone.
        scores: the distribution that `logprobs` refers to; see `sample_scored`.
        callback: gets a `Step` after each model call.
        progress: show a progress bar, which needs tqdm.
        **draw: see `DrawOptions`. With a seed for each sequence, [B], a sequence is the same alone as in any batch. An
            invalid row always raises: at once with `check`, or else at the end.

    >>> def denoiser(x, t):
    ...     return torch.tensor([0.0, 50.0]).expand(*x.shape, 2)
    >>> generate(denoiser, torch.tensor([[0, 2, 2]]), mask_id=2).tokens
    tensor([[0, 1, 1]])
    """
    if not callable(denoiser):
        raise TypeError(f"denoiser must be callable as denoiser(x, t), got {type(denoiser).__name__}")
    if not isinstance(sampler, Sampler):
        raise TypeError(f"sampler must be a Sampler, such as mdm_kernels.FirstHitting(), got {sampler!r}")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be callable, got {type(callback).__name__}")
    mask_id = checks.integer("mask_id", mask_id, 0)
    pad_id = checks.integer("pad_id", pad_id, -(2**53), 2**53)
    if pad_id == mask_id:
        raise ValueError(f"pad_id and mask_id are both {mask_id}, so padding would be filled in")
    if block_length is not None:
        block_length = checks.integer("block_length", block_length, 1)
    guidance = checks.number("guidance", guidance, -1)
    x = as_batch(x, pad_id)
    schedule = step_inputs.schedule(schedule)
    recorded = rules.score_kind(scores)
    settings = batch_settings(draw, x)
    backend = _registry.select(settings.backend, x.device)

    state = State(x, mask_id, home(backend, x.device))
    caller = ModelCaller(
        denoiser, x, state.home, mask_id=mask_id, pad_id=pad_id, guidance=guidance, shift_logits=bool(shift_logits)
    )
    keys = SlotKeys(settings, state)
    blocks = Blocks(torch.from_numpy(state.places >= 0), block_length)
    with _reporting(state.total, callback, progress) as after_call:
        decoder = Decoder(state, caller, backend, settings, keys, scores=recorded, after_call=after_call)
        if state.total:
            sampler.decode(Run(decoder, keys, blocks, schedule))
    state.refuse_invalid_rows()
    if state.masked.any():
        raise RuntimeError(f"{type(sampler).__name__}.decode returned with {state.masked.sum()} masks left")
    tokens, order, logprobs = (
        devices.delivered(part, x.device) for part in (state.tokens, state.order, state.logprobs)
    )
    return Generation(tokens, order, logprobs, state.calls)


@contextlib.contextmanager
def _reporting(
    total: int, callback: Callable[[Step], object] | None, progress: bool
) -> Iterator[Callable[[State], None] | None]:
    """What to do after each call. Neither the bar nor a `Step` makes the host wait for the device."""
    bar: Any = _extras.require("tqdm.auto", "models").tqdm(total=total, unit="token") if progress else None

    def after_call(state: State) -> None:
        if bar is not None:
            bar.update(total - state.remaining - bar.n)
        if callback is not None:
            callback(Step(state.calls - 1, state.tokens.to(state.device, copy=True), state.remaining, total))

    with contextlib.nullcontext() if bar is None else bar:
        yield None if bar is None and callback is None else after_call
