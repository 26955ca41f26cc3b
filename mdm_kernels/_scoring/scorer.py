"""Runs a denoiser on noisy states of given sequences, and scores their tokens, a bounded number of states at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mdm_kernels._core import checks, devices, sources
from mdm_kernels._core.devices import CPU
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.options import Settings
from mdm_kernels._core.params import NUMBERS, check_mask_id, for_vocabulary
from mdm_kernels._core.rng import RngKeys
from mdm_kernels._core.runner import CHUNK_ELEMENTS
from mdm_kernels._decode import trees
from mdm_kernels._decode.blocks import Array, left_aligned
from mdm_kernels._decode.inputs import Inputs, Sequences
from mdm_kernels._decode.model import Model, Network, Which
from mdm_kernels._ops.log_prob import _log_prob as log_prob_op


class Noisy(NamedTuple):
    """One state of one sequence, or with a first dimension all those of a model call."""

    sequence: Any
    tokens: Array  # [L]: what the denoiser sees.
    scored: Array  # bool [L]: the positions whose true tokens are scored.
    t: Any


class Policy(NamedTuple):
    """What turns logits into the distribution that is scored. A place is b L + l, for position l of sequence b."""

    settings: Callable[[int], Settings]  # Given V.
    process: Callable[[Tensor, Array], Tensor] | None = None  # Of float64 rows [n, V], and their places.


def check_exact_cache(cache: object) -> None:
    if isinstance(cache, str):
        raise ValueError(
            f"the stale keys of the approximate cache={cache!r} cannot be rebuilt: "
            "leave it out to score with the exact model"
        )
    if cache is not None and not isinstance(cache, bool):
        raise TypeError(f"cache must be None, True or False, got {cache!r}")


def first_place(flags: Array) -> str:
    """Names the first true entry of [B, L], for an error."""
    sequence, position = np.argwhere(flags)[0]
    return f"position {position} of sequence {sequence}"


def scored_positions(where: object, x: Sequences, inputs: Inputs, mask_id: int) -> Array:
    """bool [B, L]: the text that `where` picks, or all of it."""
    scored = inputs.is_text.numpy().copy()
    if isinstance(where, list | tuple):
        scored &= _padded_flags(where, [len(one) for one in x], scored.shape[1])
    elif where is not None:
        flags = checks.tensor("where", where)
        scored &= devices.download(checks.flags("where", flags, scored.shape, flags.device))
    if (is_mask := scored & (inputs.tokens.numpy() == mask_id)).any():
        raise ValueError(
            f"{first_place(is_mask)} holds the mask, {mask_id}, which has no likelihood: "
            "fill it in, or leave it out of `where`"
        )
    return scored


def _padded_flags(where: Sequence[object], lengths: list[int], width: int) -> Array:
    if len(where) != len(lengths):
        raise ValueError(f"where lists {len(where)} sequences, but x has {len(lengths)}")
    padded = np.zeros((len(lengths), width), dtype=bool)
    for number, (one, length) in enumerate(zip(where, lengths, strict=True)):
        if isinstance(one, list | tuple):
            one = torch.tensor(one, dtype=None if one else torch.bool, device=CPU)
        flags = checks.tensor(f"where[{number}]", one)
        padded[number, :length] = devices.download(checks.flags(f"where[{number}]", flags, [length], flags.device))
    return padded


def rows_at(model: Model, x: Tensor, t: Tensor, positions: Tensor, which: Which) -> Tensor:
    """[1 or 2, n K, V], with a gradient: the rows at `positions` [n, K], and under guidance their twins."""
    logits, picks = model(x, t, positions, which, most=positions.shape[1])
    assert picks is not None
    check_mask_id(model.network.mask_id, logits.shape[2])
    model.network.eval_mode.hold_in_backward(logits)
    halves = logits.unflatten(0, (-1, len(x)))
    if model.gathers and logits.shape[1] == positions.shape[1]:
        return halves.flatten(1, 2)
    picks = picks.view(-1)
    return halves[:, picks // logits.shape[1], picks % logits.shape[1]]


class Scorer:
    def __init__(self, network: Network, inputs: Inputs, policy: Policy, tokens: Array) -> None:
        """`tokens` [B, L] are the true ones. `inputs` has a mask wherever guidance is not to see a prompt."""
        self._model = Model(network, inputs, inputs.device)
        self._policy = policy
        self._tokens = tokens
        self._device = inputs.device
        self._float64_device = devices.with_float64(inputs.device)

    def check_vocabulary(self, scored: Array) -> None:
        """Refuse a scored token that has no logit, before the denoiser's embedding fails on it.

        Ids below the mask's all have one. Only a higher id makes it worth a model call to learn V.
        """
        model = self._model
        ids = np.where(scored, self._tokens, -1)
        if ids.max(initial=-1) <= model.network.mask_id:
            return
        sequences, position = np.divmod([ids.argmax()], ids.shape[1])
        start = model.network.first_tokens(model.inputs).numpy()[sequences]
        call = Noisy(sequences, start, np.arange(ids.shape[1])[None] == position, np.ones(1))
        with torch.no_grad():
            vocabulary = self._rows(model, sequences, call).shape[-1]
        if (outside := ids >= vocabulary).any():
            raise ValueError(
                f"{first_place(outside)} holds id {ids[outside][0]}, but the denoiser scores ids below V = {vocabulary}"
            )

    def scores(self, states: Iterable[Noisy], batch_size: int, cache: bool | None) -> Iterator[tuple[int, Tensor]]:
        """For each model call: how many states it had, and the float64 log-probabilities of their scored tokens.

        If the first call's have a gradient, later calls keep no activations, and are run again in the backward pass.
        If not, later calls may use the denoiser's cache, which has no gradient. It holds one call's sequences, and
        starts afresh when another comes, so `batch_size` bounds its memory.
        """
        remaining = iter(states)
        network = self._model.network
        has_gradient = None
        held = np.zeros(0, dtype=np.int64)
        while batch := list(itertools.islice(remaining, batch_size)):
            call = Noisy(*map(np.array, zip(*batch, strict=True)))
            if has_gradient is None:
                logprobs = self._score(self._model, call.sequence, call)
                has_gradient = logprobs.requires_grad
            elif has_gradient:
                logprobs = checkpoint(self._score, self._model, call.sequence, call, use_reentrant=False)
            else:
                if not np.isin(call.sequence, held).all():
                    held = np.unique(call.sequence)
                    inputs = trees.take(self._model.inputs, torch.from_numpy(held))
                    own_cache = network.open_cache(cache, *inputs.tokens.shape)
                    cached = Model(network, inputs, self._device, own_cache)
                logprobs = self._score(cached, held.searchsorted(call.sequence), call)
            yield len(batch), logprobs

    def _rows(self, model: Model, sequences: Array, call: Noisy) -> Tensor:
        """`sequences` are the call's, as `model` numbers them."""
        arrays = (call.tokens.copy(), call.t.astype(np.float32), left_aligned(call.scored), sequences)
        x, t, positions, numbers = (devices.upload(part, self._device) for part in arrays)
        return rows_at(model, x, t, positions, Which(sequences, numbers))

    def _score(self, model: Model, sequences: Array, call: Noisy) -> Tensor:
        rows = self._rows(model, sequences, call)
        positions = left_aligned(call.scored)
        places = np.where(positions < 0, -1, call.sequence[:, None] * call.tokens.shape[1] + positions).ravel()
        wanted = np.flatnonzero(places >= 0)
        settings = self._policy.settings(rows.shape[2])
        if self._policy.process is None:
            guidance = model.network.guidance
            logprobs = self._log_prob(settings, rows if guidance else rows.squeeze(0), guidance, places)
            return logprobs[devices.upload(wanted, logprobs.device)]
        size = max(1, CHUNK_ELEMENTS[self._float64_device.type] // rows.shape[2])
        chunks = rows[:, devices.upload(wanted, self._device)].split(size, 1)
        own_places = np.split(places[wanted], range(size, len(wanted), size))
        return torch.cat([self._processed(settings, *pair) for pair in zip(chunks, own_places, strict=True)])

    def _processed(self, settings: Settings, pair: Tensor, places: Array) -> Tensor:
        """The arithmetic of `generate`, in float64 and in its order, but with gradients."""
        assert self._policy.process is not None
        rows, *twin = pair.to(self._float64_device).double()
        if twin:
            rows = sources.guided(rows, twin[0], self._model.network.guidance)
        if settings.bias is not None:
            bias = sources.checked_bias(settings.bias, rows.shape[1])
            rows = rows + sources.rows_by_place(bias, devices.upload(places, rows.device))
        return self._log_prob(settings._replace(bias=None), self._policy.process(rows, places), 0.0, places)

    def _log_prob(self, settings: Settings, rows: Tensor, guidance: float, places: Array) -> Tensor:
        """Of rows [n, V], with the options of their places. An invalid row gives NaN, for the caller to name."""
        params = for_vocabulary(settings.params, rows.shape[-1], self._model.network.mask_id)
        some_places = devices.upload(np.maximum(places, 0), self._float64_device)
        own: dict[str, Any] = {"gumbel": False, "noise_floor": 0.0}
        for name in NUMBERS:
            if isinstance(value := getattr(params, name), PerRow):
                own[name] = PerRow(value.take(some_places), 1)
        own["allowed"], bias = (
            None if values is None else sources.rows_by_place(values, some_places.to(rows.device))
            for values in (params.allowed, settings.bias)
        )
        settings = Settings(params._replace(**own), RngKeys(0), bias, False, settings.backend)
        tokens = devices.upload(np.where(places < 0, 0, self._tokens.take(places)), rows.device)
        logprobs = log_prob_op(settings, rows, guidance, tokens, devices.upload(places >= 0, rows.device))[0]
        return logprobs.to(self._float64_device).double()
