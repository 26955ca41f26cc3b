"""Runs a backend's kernels on a source of rows, with one set of options."""

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn, TypeGuard

import torch
from numpy.typing import NDArray
from torch import Tensor

from mdm_kernels._core import devices, invalid, rng, sources
from mdm_kernels._core.kernels import (
    TOKENS_ONLY,
    Backend,
    Backward,
    Classes,
    ClassStats,
    Drawn,
    Outcome,
    Request,
    Rows,
    RowStats,
    Rule,
    Scores,
    Selected,
    Window,
)
from mdm_kernels._core.options import Settings
from mdm_kernels._core.params import SamplingParams, for_vocabulary
from mdm_kernels._core.rng import Purpose, RngKeys
from mdm_kernels._core.sources import Source

#: How many logits are held in float64 at a time.
CHUNK_ELEMENTS = {"cpu": 2**20, "cuda": 2**24}

Namer = Callable[[int], str]
"""Names the row at a place, for an error."""


def work_device(backend: Backend, device: torch.device) -> torch.device:
    """Where every tensor but the logits must be, for `backend` to serve `device`."""
    return devices.CPU if backend.runs_on_host else device


def random_words(backend: Backend, keys: RngKeys, purpose: Purpose, indices: Tensor) -> Tensor:
    """int64 [..., 4]: the words at `indices`, which has an entry for each of the first places."""
    if not indices.numel():
        return indices.new_empty(*indices.shape, 4)
    return backend.random_words(keys, purpose, indices.reshape(-1).contiguous()).view(*indices.shape, 4)


class KernelRunner:
    """It is made once for an op, or once for a whole run, for logits with the vocabulary and device of `logits`."""

    __slots__ = ("_bias", "_in_place", "_is_queued", "backend", "check", "params")

    def __init__(self, backend: Backend, settings: Settings, logits: Tensor, mask_id: int | None = None) -> None:
        vocabulary = logits.shape[-1]
        self.backend = backend
        self.params = for_vocabulary(settings.params, vocabulary, mask_id)
        self.check = settings.check
        self._bias = settings.bias
        if self._bias is not None:
            sources.check_bias(self._bias, vocabulary)
        self._is_queued = not backend.runs_on_host
        self._in_place = self._is_queued or logits.is_cpu

    def _with_bias(self, source: Source) -> Source:
        return source if self._bias is None else sources.biased(source, self._bias)

    def _reads_in_place(self, source: Source) -> TypeGuard[Rows]:
        return self._in_place and type(source) is Rows and source.size > 0

    def draw(self, source: Source, keys: RngKeys, request: Request = TOKENS_ONLY) -> Drawn:
        """With `check`, an invalid row raises."""
        rows = self._with_bias(source)
        if self._reads_in_place(rows):
            drawn = self.backend.draw(rows, self.params, keys, request)
        else:
            drawn = self.draw_unchecked(source, self.params, keys, request)
        if not drawn.all_valid and (self.check or self.backend.runs_on_host):
            places = sources.stored(source).places
            failed = drawn.tokens < 0 if places is None else (drawn.tokens < 0) & (places.view(-1) >= 0)
            self._report(source, devices.wait_for(failed).nonzero()[0], request.uniforms)
        return drawn

    def reveal(self, source: Source, keys: RngKeys, request: Request) -> bool:
        """`draw`, for a caller that wants only what goes on the canvas. Returns `all_valid`."""
        rows = self._with_bias(source)
        if not self._reads_in_place(rows) or (self.check and self._is_queued):
            return self.draw(source, keys, request).all_valid
        all_valid = self.backend.reveal(rows, self.params, keys, request)
        if not all_valid and not self._is_queued:
            self.draw(source, keys)  # Only now is it worth knowing which row was invalid.
        return all_valid

    def draw_unchecked(self, source: Source, params: SamplingParams, keys: RngKeys, request: Request) -> Drawn:
        return self._over_rows(source, request, lambda rows, part: self.backend.draw(rows, params, keys, part))

    def _over_rows(self, source: Source, request: Request, draw: Callable[[Rows, Request], Drawn]) -> Drawn:
        """Run `draw` on the rows where they lie, or else on copies of them, a chunk at a time."""
        source = self._with_bias(source)
        if self._reads_in_place(source):
            return draw(source, request)
        rows = sources.stored(source)
        device = work_device(self.backend, rows.values.device)
        places = sources.places_of(rows, device)
        tokens = torch.full_like(places, -1)
        shape = (len(RowStats._fields), rows.size)
        table = torch.full(shape, math.nan, dtype=torch.float64, device=device) if request.scores else None
        all_valid = True
        for entries in self._chunks(rows, places):
            part = request.take(entries)
            drawn = draw(self._copy_of(source, entries, places), part)
            tokens[entries] = drawn.tokens
            if request.cutoffs is not None and part.cutoffs is not None:
                request.cutoffs[entries] = part.cutoffs
            if table is not None and drawn.table is not None:
                table[:, entries] = drawn.table
            all_valid = all_valid and drawn.all_valid
        return Drawn(tokens, table, all_valid)

    def gradient(self, rows: Rows, backward: Backward) -> Tensor:
        """`Backend.gradient`, with the bias."""
        source = self._with_bias(rows)
        if self._reads_in_place(source):
            return self.backend.gradient(source, self.params, backward)
        places = sources.places_of(rows, work_device(self.backend, rows.values.device))
        weights = torch.zeros(rows.size, rows.values.shape[-1], dtype=rows.values.dtype, device=places.device)
        for entries in self._chunks(rows, places):
            own = Backward(*(part[..., entries] for part in backward))
            chunk = self.backend.gradient(self._copy_of(source, entries, places), self.params, own)
            weights[entries] = chunk.to(weights.dtype)
        return weights

    def by_class(
        self, source: Source, params: SamplingParams, keys: RngKeys, request: Request, classes: Classes
    ) -> Tensor:
        """`Backend.draw_by_class`, with the bias, for entries of which none is skipped."""
        source = self._with_bias(source)
        if self._reads_in_place(source):
            return self.backend.draw_by_class(source, params, keys, request, classes)
        rows = sources.stored(source)
        places = sources.places_of(rows, classes.members.device)
        table = places.new_empty(len(ClassStats._fields), rows.size, classes.size, dtype=torch.float64)
        for entries in self._chunks(rows, places):
            copy = self._copy_of(source, entries, places)
            table[:, entries] = self.backend.draw_by_class(copy, params, keys, request.take(entries), classes)
        return table

    def _copy_of(self, source: Source, entries: Tensor, places: Tensor) -> Rows:
        numbers = torch.arange(len(entries), device=entries.device)
        return Rows(sources.read(source, entries), len(entries), places[entries], numbers)

    def _chunks(self, rows: Rows, places: Tensor) -> tuple[Tensor, ...]:
        """The entries to compute. On a GPU that is all of them, as finding the skipped ones would mean a wait."""
        if self.backend.runs_on_host:
            entries = (places >= 0).nonzero()[:, 0]
        else:
            entries = torch.arange(rows.size, device=places.device)
        size = max(1, CHUNK_ELEMENTS[places.device.type] // rows.values.shape[-1])
        return entries.split(size) if len(entries) else ()

    def select(self, source: Source, keys: RngKeys, request: Request, rule: Rule, window: Window) -> Selected:
        """One step of confidence decoding, for N >= 1 entries. It raises as `draw` does."""
        rows = self._with_bias(source)
        if self._reads_in_place(rows) and not (rule.counted >= 0 and rule.last):
            selected = self.backend.select(rows, self.params, keys, request, rule, window, None)
        else:
            selected = self._select_from_exact_draws(source, keys, request, rule, window)
        if not selected.all_valid and (self.check or self.backend.runs_on_host):
            self._report(source, (devices.wait_for(selected.outcomes) == Outcome.INVALID).nonzero()[0])
        return selected

    def _select_from_exact_draws(
        self, source: Source, keys: RngKeys, request: Request, rule: Rule, window: Window
    ) -> Selected:
        rows = sources.stored(source)
        places = sources.places_of(rows, work_device(self.backend, rows.values.device))
        places = sources.candidates(places, window, request.canvas)
        source = sources.at_places(source, places)
        exact = Request(rule.scores, force_float64=True)
        if rule.counted < 0:
            drawn = self.draw_unchecked(source, self.params, keys, exact)
        else:
            exact = exact._replace(scores=Scores.RAW)
            drawn = self._over_rows(source, exact, functools.partial(self._draw_scored_as_llada, keys, rule))
        rescored = request.scores not in (Scores.NONE, rule.scores)
        first = Request(canvas=request.canvas) if rescored else request
        selected = self.backend.select(rows, self.params, keys, first, rule._replace(counted=-1), window, drawn)
        if rescored:
            revealed = torch.where(selected.outcomes == Outcome.REVEALED, places, -1)
            self.draw_unchecked(sources.at_places(source, revealed), self.params, keys, request)
        return selected

    def _draw_scored_as_llada(self, keys: RngKeys, rule: Rule, rows: Rows, request: Request) -> Drawn:
        """LLaDA's softmax has the counted id and lacks those that go last. Subtracting a likely EOS would cancel."""
        drawn = self.backend.draw(rows, self.params, keys, TOKENS_ONLY)
        vocabulary = rows.values.shape[-1]
        left_out = {*self.params.exclude} - {rule.counted} | {*rule.last}
        params = self.params._replace(
            temperature=0.0, exclude=tuple(sorted(id_ for id_ in left_out if id_ < vocabulary))
        )
        scored = self.backend.draw(rows, params, keys, request._replace(given=drawn.tokens))
        stats = scored.stats
        stats.logprob.copy_(stats.given_logprob.nan_to_num(-math.inf, neginf=-math.inf))
        return drawn._replace(table=scored.table)

    def uniforms(self, keys: RngKeys, purpose: Purpose, places: Tensor) -> Tensor:
        """One float64 in [0, 1) for each place."""
        return rng.uniform(self._words(keys, purpose, places, torch.zeros_like(places)))

    def exponentials(self, keys: RngKeys, places: Tensor, tokens: Tensor) -> Tensor:
        """The E, before any cap, that the Gumbel race gives to one token at each place."""
        tokens = tokens.clamp(min=0) + self.params.first_token
        lead = self._words(keys, Purpose.GUMBEL_LEAD, places, tokens // rng.TOKENS_PER_LEAD)
        tail = self._words(keys, Purpose.GUMBEL_TAIL, places, tokens)
        return rng.exponential(lead, tail, tokens)

    def _words(self, keys: RngKeys, purpose: Purpose, places: Tensor, indices: Tensor) -> Tensor:
        places = places.clamp(min=0).reshape(-1)
        ids = places if keys.ids is None else keys.ids[places]
        return random_words(self.backend, keys._replace(ids=ids), purpose, indices)

    def _report(self, source: Source, failed: NDArray[Any], uniforms: Tensor | None = None) -> None:
        """Raise for the first of these entries. An option that is out of range is an error even without `check`."""
        if not len(failed):
            return
        rows = sources.stored(source)
        entries = devices.upload(failed, work_device(self.backend, rows.values.device))
        invalid.check_options(self.params, sources.places_of(rows, entries.device)[entries])
        if uniforms is not None:
            invalid.check_uniforms(uniforms.view(-1)[entries])
        if self.check:
            self.refuse(source, int(failed[0]))

    def refuse(self, source: Source, entry: int, name: Namer | None = None) -> NoReturn:
        """Raise, saying what is wrong with the row of an entry that gave no token."""
        source = self._with_bias(source)
        rows = sources.stored(source)
        entries = torch.tensor([entry], device=work_device(self.backend, rows.values.device))
        places = sources.places_of(rows, entries.device)[entries]
        invalid.check_options(self.params, places)
        if name is None:
            noun = "weights" if self.params.weights else "logits"
            subject = f"{invalid.row_name(int(places), rows.values.shape[:-1])} of the {noun}"
        else:
            subject = name(int(places))
        if stages := sources.stages_of(source):
            subject = f"after {' and '.join(stage.name for stage in stages)}, {subject}"
        row = sources.read(source, entries)[0]
        allowed = None if self.params.allowed is None else sources.is_allowed(self.params.allowed, places, len(row))[0]
        raise ValueError(f"{subject} {invalid.cause(row, self.params, allowed)}")
