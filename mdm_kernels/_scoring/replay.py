"""`replay`: the log-probabilities of a finished run, computed again with gradients."""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import checks, devices, rules
from mdm_kernels._core.kernels import Scores
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._core.params import KEYWORDS, NUMBERS
from mdm_kernels._decode.blocks import Array
from mdm_kernels._decode.draws import Draws, scaled_temperature
from mdm_kernels._decode.inputs import with_keywords
from mdm_kernels._decode.model import Denoiser, Network, checked_network
from mdm_kernels._decode.processing import At, Process, processed
from mdm_kernels._decode.record import Generation, Record
from mdm_kernels._scoring.scorer import Noisy, Policy, Scorer, check_exact_cache, first_place

#: Keywords of a run that shaped its states, which are on record, and not how a state is scored.
_ON_RECORD = {"sampler", "schedule", "block_length", "block_align", "stop", "lookahead", "graph", "callback"}
_ON_RECORD |= {"progress", "seed", "offset", "generator", "x", "history", "constraint"}


def replay(
    denoiser: Denoiser,
    generation: Generation,
    *,
    mask_id: int,
    batch_size: int = 16,
    cache: bool | None = None,
    **options: Any,
) -> Tensor:
    """Each generated token's log-probability under `denoiser`, in the state in which it was last written.

    With the run's denoiser the result is `generation.logprobs`, with a gradient. Dropout is off. A run with an
    approximate cache or with extrapolation is refused, as its draws did not depend on a state alone.

    Args:
        generation: from `generate` or `Run.result`. For some of its sequences, pass `generation.take(index)`.
        batch_size: the states in one model call, twice that with guidance. Memory follows it, with gradients too.
        cache: None or True uses the denoiser's exact cache, unless there is a gradient. False never does.
        **options: any keywords of `generate`. Those that shape a row, such as `temperature`, `scores`, `guidance` or
            `model_kwargs`, replace the run's. The others have no effect.

    Returns:
        float64 [B, L], and 0 where a token was given or erased.

    >>> from mdm_kernels import generate
    >>> def denoiser(x, t):
    ...     return torch.zeros(*x.shape, 2)
    >>> replay(denoiser, generate(denoiser, [[0, 2, 2]], mask_id=2), mask_id=2).exp().float()
    tensor([[1.0000, 0.5000, 0.5000]])
    """
    record = _record_of(generation)
    batch_size = checks.integer("batch_size", batch_size, 1)
    check_exact_cache(cache)
    given = {name: value for name, value in (record.options | options).items() if name not in _ON_RECORD}
    network = checked_network(
        denoiser, mask_id, given.pop("pad_id"), given.pop("guidance"), given.pop("shift_logits"), None
    )
    inputs, shared = record.inputs._replace(device=generation.tokens.device), record.keywords
    twins = {name: twin for name, twin in inputs.uncond_keywords.items() if not twin.equal(inputs.keywords[name])}
    if "model_kwargs" in given:
        inputs, shared = with_keywords(inputs, given.pop("model_kwargs"), given.pop("uncond_kwargs", twins))
    elif "uncond_kwargs" in given:
        inputs, _ = with_keywords(inputs, inputs.keywords, given.pop("uncond_kwargs"))
    network = dataclasses.replace(network, keywords=shared)
    process = given.pop("process")
    if process is not None and not callable(process):
        raise TypeError(f"process must be callable, got {type(process).__name__}")

    steps = _Steps(record, devices.download(generation.order) >= 0, network)
    settings = functools.cache(functools.partial(_settings, record, steps, given, generation.tokens, network))
    policy = Policy(settings, None if process is None else functools.partial(_process_by_step, process, steps))
    scorer = Scorer(network, inputs, policy, steps.tokens)
    scorer.check_vocabulary(steps.kept)

    device = devices.with_float64(inputs.device)
    result = torch.zeros(steps.tokens.size, dtype=torch.float64, device=device)
    if len(steps.places):
        logprobs = torch.cat([part for _, part in scorer.scores(map(steps.noisy, *steps.turns), batch_size, cache)])
        result = result.index_copy(0, devices.upload(steps.places, device), logprobs)
    result = result.view(steps.tokens.shape)
    if (is_invalid := np.isnan(devices.download(result))).any():
        raise ValueError(
            f"the denoiser's row for {first_place(is_invalid)} held NaN or +inf, had nothing left to draw, or "
            "had an option out of range"
        )
    return devices.delivered(result, inputs.device)


def _record_of(generation: Generation) -> Record:
    if not isinstance(generation, Generation):
        raise TypeError(f"generation must be the Generation that generate returned, got {type(generation).__name__}")
    if generation.record is None:
        raise ValueError(
            "this Generation has no record of its steps, as it was rebuilt from its parts, or copied from a run with "
            "a function that cannot be pickled: pass the one that generate returned, or its take(index)"
        )
    if generation.record.obstacle is not None:
        raise ValueError(f"the run cannot be replayed, as {generation.record.obstacle}: score its result with elbo")
    return generation.record


class _Steps:
    """The states that a run went through. Arrays are [B, L]. A token is *kept* if it is part of the result."""

    def __init__(self, record: Record, kept: Array, network: Network) -> None:
        self.tokens = devices.download(record.tokens)
        self.order = devices.download(record.order)
        self.generated = record.inputs.tokens.numpy() == network.mask_id
        self.is_text = record.inputs.is_text.numpy()
        self._start = network.first_tokens(record.inputs).numpy()
        self._times, self._progress, self._states = (table.numpy() for table in record.history.tabulated())  # type: ignore[union-attr]
        self._mask_id = network.mask_id
        if (is_stray := (self.order >= 0) & ~self.generated).any():
            raise ValueError(f"mask_id must be the run's, but {first_place(is_stray)} did not start as {self._mask_id}")
        # A sampler may have masked a token again, or have written one before its first step.
        self.kept = kept & (self.tokens != self._mask_id) & (self.order < self._times.shape[1])
        places = np.flatnonzero(self.kept)
        #: Those of the kept tokens, sorted by step and then by sequence.
        self.places = places[self.order.take(places).argsort(kind="stable")]
        batch, length = kept.shape
        #: The step and the sequence of each state that wrote a kept token.
        self.turns = np.divmod(np.unique(self.order.take(places) * batch + places // max(1, length)), max(1, batch))

    def before(self, step: int, sequences: int | slice = slice(None)) -> Array:
        """The tokens that the denoiser saw."""
        if self._states.shape[1]:
            drawn = self._states[sequences, step]
        else:
            drawn = np.where(self.order[sequences] < step, self.tokens[sequences], self._mask_id)
        return np.where(self.generated[sequences], drawn, self._start[sequences])

    def noisy(self, step: int, sequence: int) -> Noisy:
        scored = self.kept[sequence] & (self.order[sequence] == step)
        return Noisy(sequence, self.before(step, sequence), scored, self._times[sequence, step])

    def temperatures(self, draws: Draws) -> Array:
        """What a temperature function gives for each kept token's step."""
        steps, sequences = self.turns
        if self._progress.shape[1]:
            shares = self._progress[sequences, steps]
        else:
            done = [(self.generated[b] & (self.before(step, b) != self._mask_id)).sum() for step, b in zip(*self.turns)]  # noqa: B905
            shares = np.array(done) / self.generated.sum(1)[sequences]
        by_step = np.ones(self._times.shape)
        by_step[sequences, steps] = draws.temperatures(sequences, shares)
        return np.take_along_axis(by_step, np.where(self.kept, self.order, 0), 1)


def _settings(record: Record, steps: _Steps, given: Any, x: Tensor, network: Network, vocabulary: int) -> Settings:
    """The run's options, with the `given` ones in their place."""
    device = devices.with_float64(x.device)
    draw: DrawOptions = {name: value for name, value in given.items() if name != "scores"}  # type: ignore[assignment]
    new_draws = Draws.of({**draw, "seed": 0}, x.shape, x.device, network.facts)
    own, new = (
        one.settings(x.shape[1], vocabulary, network.mask_id, device != x.device) for one in (record.draws, new_draws)
    )
    fields = {field: getattr(new.params, field) for field, keyword in KEYWORDS.items() if keyword.name in draw}
    params = own.params._replace(**fields)
    functions = new_draws if "temperature" in draw else record.draws
    if rules.score_kind(given["scores"]) == Scores.RAW:
        params = params._replace(**{field: keyword.off for field, keyword in NUMBERS.items()})  # type: ignore[arg-type]
    elif functions.has_temperature_function:
        params = scaled_temperature(params, devices.upload(steps.temperatures(functions), device), x.shape[1])
    return own._replace(params=params, **{name: getattr(new, name) for name in ("bias", "backend") if name in draw})


def _process_by_step(process: Process, steps: _Steps, rows: Tensor, places: Array) -> Tensor:
    """A model call has states of several steps, and an `At` describes one."""
    numbers, starts, sizes = np.unique(steps.order.take(places), return_index=True, return_counts=True)
    generated = devices.upload(steps.generated, rows.device)
    results = []
    for step, own_places, own_rows in zip(
        numbers.tolist(), np.split(places, starts[1:]), rows.split(sizes.tolist()), strict=True
    ):
        sequence, position = (devices.upload(part, rows.device) for part in np.divmod(own_places, generated.shape[1]))
        tokens = devices.upload(np.where(steps.is_text, steps.before(step), -1), rows.device)
        at = At(sequence, position, step, tokens, generated)
        results.append(processed(process, own_rows.clone(), at).double())  # It may write to its rows.
    return torch.cat(results)
