"""The sequences of a run, with all that follows them when they are taken or joined."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import devices
from mdm_kernels._core.devices import CPU
from mdm_kernels._core.kernels import Scores
from mdm_kernels._decode import stopping, trees
from mdm_kernels._decode.blocks import Array, BlockRule
from mdm_kernels._decode.caches import Cache
from mdm_kernels._decode.draws import Draws, batch_settings, host_backend, sequence_keys, sequence_seeds
from mdm_kernels._decode.guides import Guides, guides_for
from mdm_kernels._decode.inputs import Inputs, Sequences
from mdm_kernels._decode.model import Model, Network
from mdm_kernels._decode.processing import Process
from mdm_kernels._decode.record import Generation, History, Record
from mdm_kernels._decode.sampler import Sampler
from mdm_kernels._decode.state import State
from mdm_kernels.backends import _registry


class Setup(NamedTuple):
    """The options that all sequences of a run share."""

    network: Network
    sampler: Sampler
    block_rule: BlockRule
    scores: Scores
    process: Process | None
    cache: object
    watch: Callable[[Any], object] | None = None  # It gets the `Outlook` of each step.


def row_name(sequence: int, position: int) -> str:
    return f"the denoiser's row for position {position} of sequence {sequence}"


@dataclasses.dataclass
class Batch:
    setup: Setup
    inputs: Inputs
    draws: Draws
    state: State
    history: History
    errors: dict[int, str]  # What was wrong with a sequence's row, where a step could tell.
    guides: Guides
    cache: Cache | None = None  # It is opened for the first model call.

    @staticmethod
    def start(setup: Setup, x: Sequences, options: dict[str, Any], first: int = 0) -> "Batch":
        """`options` are those that `Run.add` takes, and the draw's. One seed numbers the sequences from `first`."""
        draw: Any = dict(options)
        network, inputs = setup.network.with_inputs(x, draw.pop("model_kwargs"), draw.pop("uncond_kwargs"))
        shape = inputs.tokens.shape
        stop = draw.pop("stop")
        constraint = draw.pop("constraint")
        draws = Draws.of(draw, shape, inputs.device, network.facts)
        guides: Guides = [None] * shape[0]
        if constraint is not None:
            guides = guides_for(constraint, inputs, stop, draws.common, network.mask_id)
        key = sequence_keys(draws.common, sequence_seeds(draws.common, shape[0], first))
        stop_ids = torch.tensor(stop, dtype=torch.int64, device=CPU).expand(shape[0], -1)
        sampler, state = _first_state(setup, inputs, draws, key, stop_ids)
        return Batch(
            setup._replace(sampler=sampler, network=network), inputs, draws, state, History.empty(*shape), {}, guides
        )

    def model(self) -> Model:
        network = self.setup.network
        if self.cache is None:
            self.cache = network.open_cache(self.setup.cache, *self.inputs.tokens.shape)
        return Model(network, self.inputs, self.state.tokens.device, self.cache)

    def taken(self, index: Tensor, seed: Tensor | Sequence[int] | None) -> "Batch":
        numbers = index.numpy()
        state = self.state.replaced(trees.take({**self.state.leaves(), "drafts": None}, index))
        errors = {new: self.errors[old] for new, old in enumerate(numbers.tolist()) if old in self.errors}
        inputs = trees.take(self.inputs, index)
        if seed is not None:
            state = self._reseeded(state, inputs, seed)
        cache = self._cache_for(numbers, state.tokens.shape[1])
        guides = [self.guides[number] for number in numbers.tolist()]
        draws = self.draws.take(numbers)
        return Batch(self.setup, inputs, draws, state, self.history.take(index), errors, guides, cache)

    def joined(self, new: "Batch") -> "Batch":
        network = self.setup.network
        if not all(_is_same(network.keywords.get(name), value) for name, value in new.setup.network.keywords.items()):
            raise ValueError("of model_kwargs, only tensors with a row for each sequence may differ from the run's")
        draws = self.draws.joined(new.draws, network.mask_id)
        size = len(self.inputs.tokens)
        if not size and new.inputs.device == self.inputs.device:
            inputs = trees.map_tensors(torch.clone, new.inputs)
            return dataclasses.replace(new, setup=self.setup, inputs=inputs, draws=draws)
        inputs = self.inputs.joined(new.inputs, network.pad_id)
        state = self.state.joined(new.state, network.own_pad_id)
        history = History(trees.join(self.history.tabulated(), new.history.table), [])
        sequences = np.arange(len(inputs.tokens))
        cache = self._cache_for(np.where(sequences < size, sequences, -1), state.tokens.shape[1])
        guides = self.guides + new.guides
        return Batch(self.setup, inputs, draws, state, history, dict(self.errors), guides, cache)

    def _cache_for(self, sequences: Array, length: int) -> Cache | None:
        """-1 is a new sequence. An exact cache that has no `take` is opened again, and fills up as it is used."""
        if self.cache is None:
            return None
        taken = self.cache.take(self.setup.network.cache_rows(sequences, len(self.inputs.tokens)), length)
        if taken is None and isinstance(self.setup.cache, str):
            raise ValueError(f"the approximate cache={self.setup.cache!r} has no take, so its rows cannot be moved")
        return taken

    def _reseeded(self, state: State, inputs: Inputs, seed: Tensor | Sequence[int]) -> State:
        """A sequence that has taken no step starts afresh, so it is the one that this seed gives alone."""
        if np.shape(seed) != state.key.shape:
            raise ValueError(f"seed must have an entry for each of the {len(state.key)} sequences that are kept")
        seeds = batch_settings({"seed": seed.cpu() if isinstance(seed, Tensor) else seed}, inputs.tokens.shape, CPU)
        key = sequence_keys(self.draws.common, sequence_seeds(seeds, len(state.key)))
        is_new = state.step == 0
        state.key = devices.upload(key, state.key.device)
        if state.carry is not None:
            state.carry = self.setup.sampler.reseed(state)
        if not is_new.any():
            return state
        _, fresh = _first_state(self.setup, inputs, self.draws, key, state.stop.cpu())
        if is_new.all():
            return fresh
        both = state.joined(fresh, self.setup.network.own_pad_id)
        return both.replaced(trees.take(both.leaves(), state.sequences + is_new * len(key)))

    def all_errors(self) -> dict[int, str]:
        invalid = devices.download(self.state.logprobs.isnan())
        cause = "held NaN or +inf, had nothing left to draw, or had an option out of range; check=True says which"
        return {
            sequence: self.errors.get(sequence) or f"{row_name(sequence, int(invalid[sequence].argmax()))} {cause}"
            for sequence in np.flatnonzero(invalid.any(1)).tolist()
        }

    def shown(self, values: Tensor, erased: int) -> Tensor:
        """A copy of a record [B, L] for the caller, with this value where `stop` has erased a token."""
        state = self.state
        if values is state.tokens:  # The denoiser may have other padding than the caller.
            values = torch.where(state.rank >= 0, values, devices.upload(self.inputs.tokens, values.device))
        else:
            values = values.clone()
        if state.stop.shape[1]:
            values.masked_fill_(stopping.erased(state, self.setup.sampler.remasks), erased)
        return devices.delivered(values, self.inputs.device)

    def generation(self, nfe: int) -> Generation:
        state, network = self.state, self.setup.network
        order, logprobs = state.order, state.logprobs
        if self.setup.sampler.remasks:  # A token that was masked again has left its record behind.
            is_mask = (state.tokens == state.mask_id) & ~logprobs.isnan()
            order = order.masked_fill(is_mask, -1)
            logprobs = logprobs.masked_fill(is_mask, 0)
        parts = (self.shown(state.tokens, network.pad_id), self.shown(order, -1), self.shown(logprobs, 0))
        generation = Generation(*parts, nfe)
        obstacle = None
        if isinstance(self.setup.cache, str):
            obstacle = f"the stale keys of its approximate cache={self.setup.cache!r} cannot be rebuilt"
        elif any(self.guides):
            obstacle = "its tokens were drawn together under a constraint, so their chances are not the denoiser's"
        elif state.is_transformed:
            obstacle = (
                "its sampler drew from rows of its own making, as extrapolation does, and not from the denoiser's"
            )
        options = {"process": self.setup.process, "scores": self.setup.scores.name.lower(), **network.options()}
        history = self.history._replace(steps=list(self.history.steps))
        generation.record = Record(
            self.inputs,
            state.tokens.clone(),
            state.order.clone(),
            history,
            self.draws,
            options,
            network.keywords,
            obstacle,
        )
        return generation


def _is_same(first: object, second: object) -> bool:
    return first is second or (type(first) is type(second) and isinstance(first, str | int | float) and first == second)


def _first_state(setup: Setup, inputs: Inputs, draws: Draws, key: Tensor, stop: Tensor) -> tuple[Sampler, State]:
    """It is made on the CPU, where a sampler can plan with no host sync."""
    network = setup.network
    blocks = setup.block_rule.blocks(inputs.tokens.numpy() == network.mask_id, inputs.padding.numpy())
    state = State(network.first_tokens(inputs), blocks, key, network.mask_id, network.schedule)
    state.gap = stopping.gaps(inputs, network.mask_id)
    state.stop = stop
    state.backend = host_backend(draws.common)
    state.capped = draws.common.params.noise_floor > 0
    state.time_conditioning = bool(getattr(network.denoiser, "time_conditioning", True))
    sampler = setup.sampler.for_run(state)
    if not state.finished.numpy().all():
        state.carry = sampler.init(state, blocks)
        state.forget()
        if not sampler.remasks and state.order.numpy().max() >= 0:  # `replay` could not tell what step 0 saw.
            raise ValueError(f"{type(sampler).__name__} writes tokens in init, so it must set remasks = True")
    backend = _registry.select(draws.common.backend, inputs.device)
    if not backend.runs_on_host:
        state = state.map(lambda values: devices.upload(values.contiguous(), inputs.device))
    state.backend = backend
    return sampler, state
