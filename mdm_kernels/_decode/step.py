"""One step: ask the sampler what it needs, call the model, and let the sampler write."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import devices, rules, sources
from mdm_kernels._core.kernels import Canvas, Rule, RunIds, Scores
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.limits import MAX_STEPS
from mdm_kernels._core.params import SamplingParams, check_mask_id, for_vocabulary
from mdm_kernels._core.rng import RngKeys
from mdm_kernels._decode import stopping, trees
from mdm_kernels._decode.batch import Batch, row_name
from mdm_kernels._decode.blocks import Array
from mdm_kernels._decode.checked import checked
from mdm_kernels._decode.constrained import Constrained
from mdm_kernels._decode.draws import scaled_temperature
from mdm_kernels._decode.logits import Logits, StepRunner
from mdm_kernels._decode.model import Which
from mdm_kernels._decode.processing import needs_pytorch, with_process
from mdm_kernels._decode.record import Steps
from mdm_kernels._decode.sampler import Query
from mdm_kernels._decode.state import State


class Stepper:
    """It serves one batch: a run makes another when sequences are taken or added."""

    def __init__(self, batch: Batch, finished: Array, calls: int, *, has_graph: bool, has_lookahead: bool) -> None:
        """`calls` is the number of model calls that the run has made."""
        state = batch.state
        self.sampler = checked(batch.setup.sampler, state, has_lookahead or needs_pytorch(batch.setup.process))
        if any(batch.guides) or batch.setup.watch:
            self.sampler = Constrained(self.sampler, batch.guides, batch.setup.watch)
        self.model = batch.model()
        self._draws = batch.draws
        self._errors = batch.errors
        self._scores = batch.setup.scores
        self._process = batch.setup.process
        self._has_stop = state.stop.shape[1] > 0
        self._has_lookahead = has_lookahead
        self._copies_t = True  # The history holds the original. A GPU saves the launch if the first call leaves it.
        self._seeds = PerRow(state.key, state.tokens.shape[1])
        self._vocabulary = 0
        self._asked: Tensor | None = None
        self._active: Tensor | None = None
        if self._process is not None:
            self._is_text = devices.upload(batch.inputs.is_text, state.tokens.device)
            self._generated = state.rank >= 0
        state.rows_are_free = not self.model.gathers and not has_lookahead

        must_look = state.backend.runs_on_host or batch.draws.common.check
        #: The call after which each sequence is finished, if the host can go by that and never look at the device.
        self._due: Array | None = None
        if state.timetable is not None and not (must_look or self._has_stop or has_lookahead):
            self._due = np.where(finished, 0, calls + devices.download(state.timetable.steps - state.clock))
        self._drops_finished = not (has_graph or has_lookahead)
        self._explains = must_look
        #: Whether a step looks at the device, to skip work that no sequence needs.
        self._looks = must_look or (self._drops_finished and self._due is None)
        self._running: Which | None = None  # The sequences that the denoiser gets, if not all.
        self._leave_out(state, finished)

    def finished(self, state: State, calls: int) -> Array:
        """bool [B], after that many model calls."""
        finished = devices.download(state.finished).copy() if self._due is None else self._due <= calls
        self._leave_out(state, finished)
        return finished

    def _leave_out(self, state: State, finished: Array) -> None:
        """Keep these sequences from the denoiser from now on."""
        running = np.flatnonzero(~finished)
        before = len(finished) if self._running is None else len(self._running.on_host)
        if self._drops_finished and 0 < len(running) < before:
            rows = np.maximum((~finished).cumsum() - 1, 0)  # Each sequence's among those that are running.
            uploaded = devices.upload(np.concatenate([running, rows, finished]), state.tokens.device)
            on_device, self._rows, is_finished = uploaded.split([len(running), len(rows), len(rows)])
            state.active = is_finished == 0
            self._running = Which(running, on_device)

    def step(self, state: State, history: Steps) -> bool:
        """Returns whether any sequence may have finished."""
        query = self.sampler.query(state)
        running = self._running
        window = None if self.model.cache is None else state.window
        if running is None:
            t = query.t.clone() if self._copies_t else query.t
            logits, picks = self.model(state.tokens.clone(), t, query.positions, None, window, query.most)
            self._copies_t = self._copies_t and (t.is_cpu or t.is_inference() or t._version > 0)  # noqa: SLF001
        else:
            x, t, positions = (
                part.index_select(0, running.on_device) for part in (state.tokens, query.t, query.positions)
            )
            window = None if window is None else window.index_select(0, running.on_device)
            logits, picks = self.model(x, t, positions, running, window, query.most)
            assert picks is not None
            picks = picks.index_select(0, self._rows)
        return self.update(state, query, logits, picks, history)

    def update(self, state: State, query: Query, values: Tensor, picks: Tensor | None, history: Steps | None) -> bool:
        """Take the step of the active sequences. With no `history` it is a draft, whose errors do not count."""
        if values.shape[2] != self._vocabulary:
            self._fit(state, values)
        if self._draws.has_temperature_function:
            self._set_temperatures(state, query)
        if history is not None:
            seen = state.tokens.int() if self.sampler.remasks else None
            history.append((state.clock, query.t, query.progress, seen))
        logits = self._logits(state, query.positions, values, picks, is_draft=history is None)
        carry = state.carry
        ends = self.sampler.update(state, logits)

        timetable = state.timetable
        if timetable is None:
            ends = state.mask_counts.logical_not() if ends is None else ends
        elif type(state.clock) is not int:
            ends = state.now(timetable.ends)
        elif state.clock in timetable.ending_steps:
            ends = timetable.ends.select(1, state.clock)
        if self._has_lookahead and state.active is not None:  # The others take this step later.
            state.clock = state.active + state.clock
            state.carry = carry if state.carry is carry else trees.where(state.active, state.carry, carry)
        else:
            state.clock = state.clock + 1
        has_failed = None if self._due is not None or state.all_valid else state.logprobs.amax(1).isnan()
        if ends is None and has_failed is None and not self._has_stop:
            return False
        if not self._advance(state, ends, has_failed):
            return False
        if has_failed is not None and history is not None and self._explains:
            self._explain(state, logits, has_failed)
        return True

    def _advance(self, state: State, ends: Tensor | None, has_failed: Tensor | None) -> bool:
        """End blocks and sequences. Returns False if none is known to have ended."""
        remasks = self.sampler.remasks
        is_over = has_failed
        if self._has_stop and not remasks:
            is_over = _either(is_over, stopping.has_stopped(state, remasks))
        if self._looks and not _any_active(state, _either(ends, is_over)):
            return False
        if ends is not None:
            state.next_block(ends if state.active is None else ends & state.active)
        if self._has_stop and remasks:
            is_over = _either(is_over, stopping.has_stopped(state, remasks))
        state.finished = _either(state.finished, is_over)
        return True

    def _fit(self, state: State, values: Tensor) -> None:
        """Options are fitted to the vocabulary once, and not at each step."""
        self._vocabulary = values.shape[2]
        if not self.sampler.takes_any_mask_id:
            check_mask_id(state.mask_id, self._vocabulary)
        to_host = values.device != state.tokens.device
        settings = self._draws.settings(state.tokens.shape[1], self._vocabulary, state.mask_id, to_host)
        self._bias = None if settings.bias is None else sources.checked_bias(settings.bias, self._vocabulary)
        params = for_vocabulary(settings.params, self._vocabulary, state.mask_id)
        self._params = self._given_params = params._replace(exclude=RunIds(params.exclude))
        if self._draws.has_temperature_function:  # Nothing may be assumed of its values.
            params = scaled_temperature(params, torch.ones_like(state.logprobs[:, :1]), state.tokens.shape[1])
        self._recorded = rules.simplest(self._scores, params)
        # A bound method here would be a reference cycle, which keeps the denoiser's cache alive.
        self._fitted_rule = functools.lru_cache(maxsize=1)(functools.partial(_fit_rule, params, self._vocabulary))

    def _set_temperatures(self, state: State, query: Query) -> None:
        progress = query.progress
        if progress is None:
            generated = state.rank >= 0
            progress = (generated & (state.tokens != state.mask_id)).sum(1).double() / generated.sum(1)
        idle = state.finished if state.active is None else ~state.active
        shares = devices.download(progress.double().masked_fill(idle, torch.nan))
        running = np.flatnonzero(~np.isnan(shares))
        temperatures = np.ones(len(shares))
        temperatures[running] = self._draws.temperatures(running, shares[running])
        factors = devices.upload(temperatures, state.tokens.device)
        self._params = scaled_temperature(self._given_params, factors[:, None], state.tokens.shape[1])

    def _logits(self, state: State, positions: Tensor, values: Tensor, picks: Tensor | None, is_draft: bool) -> Logits:
        if positions is not self._asked or state.active is not self._active:  # A block's window serves many steps.
            self._asked = positions
            self._active = state.active
            self._positions = positions if state.active is None else torch.where(state.active[:, None], positions, -1)
            self._places = state.places(self._positions)

        # The MAX_STEPS - 1 offsets after a step's own are for more tries on its logits.
        call: Any = state.clock
        offset: Any = call * MAX_STEPS
        if type(call) is not int:
            call, offset = (PerRow(values, state.tokens.shape[1]) for values in (call, offset))
        keys = RngKeys(self._seeds, offset, state.ids)
        rows = self.model.rows(values, self._places, picks, self._bias)
        canvas = Canvas(state.tokens, state.mask_id, state.logprobs, state.order, call)
        runner = StepRunner(state.backend, self._params, keys, rows, (), False, False, state, canvas)
        if self._process is not None:
            runner = with_process(runner, self._process, torch.where(self._is_text, state.tokens, -1), self._generated)
        state.all_valid = True
        return Logits(self._positions, runner, Scores.NONE if is_draft else self._recorded, self._fitted_rule)

    def _explain(self, state: State, logits: Logits, has_failed: Tensor) -> None:
        """Read each invalid row again, to say what is wrong with it."""
        length = state.tokens.shape[1]
        is_invalid = state.logprobs.take(self._places).isnan() & (self._places >= 0)
        invalid = devices.download(is_invalid & has_failed[:, None])
        for sequence in np.flatnonzero(invalid.any(1)).tolist():
            entry = sequence * invalid.shape[1] + int(invalid[sequence].argmax())
            try:
                logits.runner.refuse(entry, lambda place: row_name(*divmod(place, length)))
            except ValueError as error:
                self._errors[sequence] = str(error)


def _fit_rule(params: SamplingParams, vocabulary: int, rule: Rule) -> Rule:
    rule = rules.rule_for_vocabulary(rule, params, vocabulary)
    return rule._replace(last=RunIds(rule.last))


def _either(first: Any, second: Any) -> Any:
    """The union of two sets of flags, where None has none."""
    if first is None:
        return second
    return first if second is None else first | second


def _any_active(state: State, flags: Tensor | None) -> bool:
    """On a GPU this is a host sync."""
    return flags is not None and True in (flags if state.active is None else flags & state.active).tolist()
