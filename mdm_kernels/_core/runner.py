"""Runs a backend's kernels on some rows of logits, with one set of options."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import Self

from mdm_kernels._core import devices, invalid, rng, sources
from mdm_kernels._core.kernels import (
    TOKENS_ONLY,
    Backend,
    Backward,
    Classes,
    ClassStats,
    Drawn,
    Outcome,
    Penalties,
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
from mdm_kernels._core.sources import Stage

#: How many logits are held in float64 at a time.
CHUNK_ELEMENTS = {"cpu": 2**20, "cuda": 2**24}
#: Ten times the error that a kernel's statistic may have, and three times the relative one where that is promised.
TOO_CLOSE = 1e-4


def work_device(backend: Backend, device: torch.device) -> torch.device:
    """Where every tensor but the logits must be, for `backend` to serve `device`."""
    return devices.CPU if backend.runs_on_host else device


def random_words(backend: Backend, keys: RngKeys, purpose: Purpose, indices: Tensor) -> Tensor:
    """int64 [..., 4]: the words at `indices`, which has an entry for each of the first places."""
    if not indices.numel():
        return indices.new_empty(*indices.shape, 4)
    return backend.random_words(keys, purpose, indices.reshape(-1).contiguous()).view(*indices.shape, 4)


@dataclasses.dataclass(slots=True)
class KernelRunner:
    """Kernels read `rows` in place. With `stages`, PyTorch first computes them in float64, a chunk at a time."""

    backend: Backend
    params: SamplingParams  # After `for_vocabulary`.
    keys: RngKeys
    rows: Rows
    stages: tuple[Stage, ...]
    check: bool  # Whether an invalid row raises.
    looks: bool  # Whether the host looks for one. If so, an option that is out of range raises even without `check`.

    @staticmethod
    def of(backend: Backend, settings: Settings, values: Tensor, mask_id: int | None = None) -> "KernelRunner":
        """For every row of `values` [..., V]."""
        params, keys, bias, check, _ = settings
        vocabulary = values.shape[-1]
        params = for_vocabulary(params, vocabulary, mask_id)
        bias = None if bias is None else sources.checked_bias(bias, vocabulary)
        rows = Rows(values, values.numel() // vocabulary, None, None, None, bias)
        return KernelRunner(backend, params, keys, rows, (), check, check or backend.runs_on_host)

    @property
    def vocabulary(self) -> int:
        return self.rows.values.shape[-1]

    @property
    def device(self) -> torch.device:
        """Of every tensor but the logits."""
        return work_device(self.backend, self.rows.values.device)

    @property
    def places(self) -> Tensor:
        """int64 [N]."""
        return sources.places_of(self.rows, self.device)

    def at(self, places: Tensor, picks: Tensor | None = None) -> Self:
        """For other entries. With no `picks` of their own, they are the same ones, or rows stored at their places."""
        picks = self.rows.picks if picks is None else picks
        return dataclasses.replace(self, rows=self.rows._replace(size=places.numel(), places=places, picks=picks))

    def only(self, flags: Tensor | None) -> Self:
        """With the entries skipped whose flag is not set. None keeps all."""
        return self if flags is None else self.at(self.places.view(flags.shape).where(flags, -1).contiguous())

    def with_params(self, params: SamplingParams) -> Self:
        return dataclasses.replace(self, params=params)

    def with_stage(self, stage: Stage) -> Self:
        return dataclasses.replace(self, stages=(*self.stages, stage))

    def with_penalties(self, penalties: Penalties) -> Self:
        return dataclasses.replace(self, rows=self.rows._replace(penalties=penalties))

    def read(self, entries: Tensor) -> Tensor:
        """A copy [n, V] of these entries' rows."""
        return sources.read(self.rows, entries, self.stages)

    def reads_in_place(self) -> bool:
        return not self.stages and self.rows.size > 0 and (self.rows.values.is_cpu or not self.backend.runs_on_host)

    def _copies(self) -> Iterator[tuple[Tensor, Rows]]:
        """Some entries at a time, with their rows. On a GPU skipped ones are among them, as finding those is a sync."""
        places = self.places
        wanted = (
            (places >= 0).nonzero()[:, 0]
            if self.backend.runs_on_host
            else torch.arange(len(places), device=places.device)
        )
        size = max(1, CHUNK_ELEMENTS[places.device.type] // self.vocabulary)
        for entries in wanted.split(size) if len(wanted) else ():
            numbers = torch.arange(len(entries), device=places.device)
            yield entries, Rows(self.read(entries), len(entries), places[entries], numbers)

    def draw(self, request: Request = TOKENS_ONLY) -> Drawn:
        drawn = self.draw_unchecked(request)
        if self.looks and not drawn.all_valid:
            failed = drawn.tokens < 0 if self.rows.places is None else (drawn.tokens < 0) & (self.places >= 0)
            self._report(devices.wait_for(failed), request.uniforms)
        return drawn

    def reveal(self, request: Request) -> bool:
        """`draw`, for a caller that wants only what goes on the canvas. Returns `all_valid`."""
        if not (self.backend.runs_on_host and self.reads_in_place()):
            return self.draw(request).all_valid
        all_valid = self.backend.reveal(self.rows, self.params, self.keys, request)
        if self.looks and not all_valid:
            self.draw()  # Only now is it worth knowing which row was invalid.
        return all_valid

    def draw_unchecked(self, request: Request) -> Drawn:
        if self.reads_in_place():
            return self.backend.draw(self.rows, self.params, self.keys, request)
        return self.draw_copies(request, lambda rows, part: self.backend.draw(rows, self.params, self.keys, part))

    def draw_copies(self, request: Request, draw: Callable[[Rows, Request], Drawn]) -> Drawn:
        tokens = torch.full((self.rows.size,), -1, device=self.device)
        shape = (len(RowStats._fields), self.rows.size)
        table = tokens.new_full(shape, math.nan, dtype=torch.float64) if request.scores else None
        all_valid = True
        for entries, rows in self._copies():
            part = request.take(entries)
            drawn = draw(rows, part)
            tokens[entries] = drawn.tokens
            if request.cutoffs is not None and part.cutoffs is not None:
                request.cutoffs[entries] = part.cutoffs
            if table is not None and drawn.table is not None:
                table[:, entries] = drawn.table
            all_valid = all_valid and drawn.all_valid
        return Drawn(tokens, table, all_valid)

    def draw_settled(self, request: Request, is_close: Callable[[Drawn], Tensor]) -> Drawn:
        """A scored draw in which the entries that `is_close` flags are read again, for float64's statistics.

        A decision that hangs on them then comes out as float64's. On a GPU the second kernel is always launched, as
        looking would be a host sync. It reads only the flagged rows.
        """
        exact = request._replace(force_float64=True)
        if self.stages:  # Their rows are float64 already, and dear to make twice.
            return self.draw(exact)
        drawn = self.draw(request)
        close = is_close(drawn).view(-1)
        if self.backend.runs_on_host and not close.any():
            return drawn
        table = self.only(close).draw_unchecked(exact).table
        assert table is not None and drawn.table is not None
        return drawn._replace(table=table.where(close, drawn.table))

    def gradient(self, backward: Backward) -> Tensor:
        if self.reads_in_place():
            return self.backend.gradient(self.rows, self.params, backward)
        result = self.rows.values.new_zeros(self.rows.size, self.vocabulary, device=self.device)
        for entries, rows in self._copies():
            own = Backward(*(part[..., entries] for part in backward))
            result[entries] = self.backend.gradient(rows, self.params, own).to(result.dtype)
        return result

    def draw_by_class(self, request: Request, classes: Classes) -> Tensor:
        """For entries of which none is skipped."""
        if self.reads_in_place():
            return self.backend.draw_by_class(self.rows, self.params, self.keys, request, classes)
        table = classes.members.new_empty(len(ClassStats._fields), self.rows.size, classes.size, dtype=torch.float64)
        for entries, rows in self._copies():
            table[:, entries] = self.backend.draw_by_class(rows, self.params, self.keys, request.take(entries), classes)
        return table

    def select(self, request: Request, rule: Rule, window: Window) -> Selected:
        """One step of confidence decoding, for N >= 1 entries."""
        if self.reads_in_place() and not (rule.counted >= 0 and rule.last):
            selected = self.backend.select(self.rows, self.params, self.keys, request, rule, window, None)
        else:
            selected = self._select_in_float64(request, rule, window)
        if self.looks and not selected.all_valid:
            self._report(devices.wait_for(selected.outcomes) == Outcome.INVALID)
        return selected

    def select_among(self, drawn: Drawn, request: Request, rule: Rule, window: Window) -> Selected:
        """`select`, from tokens and statistics that are taken as exact. It reads no row."""
        return self.backend.select(self.rows, self.params, self.keys, request, rule, window, drawn)

    def _select_in_float64(self, request: Request, rule: Rule, window: Window) -> Selected:
        candidates = self.at(sources.candidates(self.places, window, request.canvas))
        if rule.counted < 0:
            drawn = candidates.draw_unchecked(Request(rule.scores, force_float64=True))
        else:
            draw = functools.partial(self._draw_scored_as_llada, rule)
            exact = Request(Scores.RAW, force_float64=True)
            drawn = draw(candidates.rows, exact) if self.reads_in_place() else candidates.draw_copies(exact, draw)
        rescored = request.scores not in (Scores.NONE, rule.scores)
        first = Request(canvas=request.canvas) if rescored else request
        selected = self.select_among(drawn, first, rule._replace(counted=-1), window)
        if rescored:
            candidates.only(selected.outcomes == Outcome.REVEALED).draw_unchecked(request)
        return selected

    def _draw_scored_as_llada(self, rule: Rule, rows: Rows, request: Request) -> Drawn:
        """LLaDA's softmax has the counted id and lacks those that go last. Subtracting a likely EOS would cancel."""
        drawn = self.backend.draw(rows, self.params, self.keys, TOKENS_ONLY)
        left_out = {*self.params.exclude} - {rule.counted} | {*rule.last}
        params = self.params._replace(temperature=0.0, exclude=tuple(sorted(left_out)))
        scored = self.backend.draw(rows, params, self.keys, request._replace(given=drawn.tokens))
        stats = scored.stats
        stats.logprob.copy_(stats.given_logprob.nan_to_num(-math.inf, neginf=-math.inf))
        return drawn._replace(table=scored.table)

    def uniforms(self, purpose: Purpose) -> Tensor:
        """One float64 in [0, 1) for each entry."""
        return rng.uniform(self._words(purpose, torch.zeros(self.rows.size, dtype=torch.int64, device=self.device)))

    def exponentials(self, tokens: Tensor) -> Tensor:
        """The E, before any cap, that the Gumbel race gives to one token of each entry."""
        tokens = tokens.clamp(min=0) + self.params.first_token
        lead = self._words(Purpose.GUMBEL_LEAD, tokens // rng.TOKENS_PER_LEAD)
        return rng.exponential(lead, self._words(Purpose.GUMBEL_TAIL, tokens), tokens)

    def _words(self, purpose: Purpose, indices: Tensor) -> Tensor:
        keys = self.keys
        if self.rows.places is not None:
            places = self.places.clamp(min=0)
            keys = keys._replace(ids=places if keys.ids is None else keys.ids[places])
        return random_words(self.backend, keys, purpose, indices)

    def _report(self, failed: NDArray[Any], uniforms: Tensor | None = None) -> None:
        """Raise for the first entry that is flagged."""
        numbers = failed.nonzero()[0]
        if not len(numbers):
            return
        entries = devices.upload(numbers, self.device)
        invalid.check_options(self.params, self.places[entries])
        if uniforms is not None:
            invalid.check_uniforms(uniforms.view(-1)[entries])
        if self.check:
            self.refuse(int(numbers[0]))

    def refuse(self, entry: int, name: Callable[[int], str] | None = None) -> NoReturn:
        """Raise, saying what is wrong with the row of an entry that gave no token. `name` names the row at a place."""
        params = self.params
        entries = torch.tensor([entry], device=self.device)
        places = self.places[entries]
        invalid.check_options(params, places)
        if name is None:
            noun = "weights" if params.weights else "logits"
            subject = f"{invalid.row_name(int(places), self.rows.values.shape[:-1])} of the {noun}"
        else:
            subject = name(int(places))
        if stages := (*sources.fused_stages(self.rows), *self.stages):
            subject = f"after {' and '.join(stage.name for stage in stages)}, {subject}"
        row = self.read(entries)[0]
        allowed = None if params.allowed is None else sources.is_allowed(params.allowed, places, len(row))[0]
        raise ValueError(f"{subject} {invalid.cause(row, params, allowed)}")
