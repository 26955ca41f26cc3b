"""Any sampler, under a constraint. Each step draws its whole block together, and the sampler reveals a part of that."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import devices
from mdm_kernels._core.kernels import Drawn, Request
from mdm_kernels._core.sources import Chunk, Stage
from mdm_kernels._decode.blocks import Array
from mdm_kernels._decode.guides import Guide, Guides
from mdm_kernels._decode.joint import Joint, Layout
from mdm_kernels._decode.logits import Logits, StepRunner
from mdm_kernels._decode.sampler import Query, Sampler, Wrapper
from mdm_kernels._decode.state import State
from mdm_kernels.backends._reference.draw import write

_LAST_RESORT = 1000.0  # In nats. A token that a sampler's transform rules out may be one that the constraint needs.


class Outlook(NamedTuple):
    """What `steer` needs of a step. It is on the host."""

    guess: Array  # [B, L]: the tokens after the step, with the rest of the block from its draw.
    log_z: Array  # [2, B]: before the step and after it, both under its logits.


class _Group(NamedTuple):
    guide: Guide
    sequences: Array
    layout: Layout
    places: Array
    joint: Joint


class _JointStep:
    """The joint draws of one step, which are made when the sampler first reads a row."""

    def __init__(self, plain: StepRunner, guides: Guides, is_noise: bool) -> None:
        state, places = plain.state, plain.places
        self.plain = plain
        self.transformed: StepRunner | None = None  # The sampler's, if it has made rows of its own.
        self._guides = guides
        self._picks = places.new_zeros(state.tokens.numel() + 1)  # By place. -1 gets the spare one.
        self._picks[places] = places if plain.rows.picks is None else plain.rows.picks.view(-1)

        self._tokens = devices.download(state.tokens).copy()
        has_row = np.zeros(self._tokens.size + 1, dtype=bool)
        has_row[devices.download(places)] = True
        self._has_row = has_row[:-1].reshape(self._tokens.shape)
        is_ahead = (self._has_row.cumsum(1) > 0) & (devices.download(state.rank) >= 0)
        self._is_free = is_ahead if is_noise else self._tokens == state.mask_id

    def at(self, places: Tensor) -> StepRunner:
        """The step's rows for any places of the block."""
        return self.plain.at(places, self._picks[places])

    @functools.cached_property
    def groups(self) -> list[_Group]:
        members: dict[Guide, list[tuple[int, int]]] = {}
        for sequence in np.flatnonzero(self._has_row.any(1)).tolist():
            if guided := self._guides[sequence]:
                members.setdefault(guided[0], []).append((sequence, guided[1]))
        groups = []
        for guide, pairs in members.items():
            sequences, numbers = np.array(pairs).T
            tokens, is_free, has_row = (
                part[sequences, : guide.length] for part in (self._tokens, self._is_free, self._has_row)
            )
            layout = Layout(numbers, tokens, is_free & ~has_row, is_free & has_row, has_row)
            places = (sequences[:, None] * self._tokens.shape[1] + np.arange(guide.length))[has_row]
            runner = self.at(devices.upload(places, self.plain.device))
            if self.transformed is not None:
                runner = runner.with_stage(
                    Stage("the sampler's transform", functools.partial(_transform, self.transformed))
                )
            groups.append(_Group(guide, sequences, layout, places, Joint(guide, layout, runner)))
        return groups


def _transform(transformed: StepRunner, rows: Tensor, chunk: Chunk) -> Tensor:
    own, entries = (chunk.places[:, None] == transformed.places).nonzero().T
    rows[own] = transformed.read(entries).maximum(rows[own].log_softmax(1) - _LAST_RESORT)
    return rows


@dataclasses.dataclass(slots=True)
class _JointRunner(StepRunner):
    """It answers every read of one step from the same joint draws. Kernels draw for sequences with no constraint."""

    step: _JointStep

    @staticmethod
    def serving(step: _JointStep, runner: StepRunner) -> "_JointRunner":
        return _JointRunner(
            **{field.name: getattr(runner, field.name) for field in dataclasses.fields(runner)}, step=step
        )

    def reads_in_place(self) -> bool:
        return False

    def draw_unchecked(self, request: Request) -> Drawn:
        step = self.step
        plain = dataclasses.replace(step.plain, rows=self.rows, keys=self.keys, stages=self.stages)
        if len(self.stages) > len(step.plain.stages):
            step.transformed = plain
        places = self.places
        on_host = devices.download(places)
        entry_at = np.full(self.state.tokens.numel() + 1, -1)
        entry_at[on_host] = np.arange(len(on_host))
        others = on_host.copy()
        for group in step.groups:
            entries = entry_at[group.places]
            others[entries[entries >= 0]] = -1
        drawn = plain.at(devices.upload(others, self.device)).draw_unchecked(request)

        for group in step.groups:
            entries = entry_at[group.places]
            wanted = entries >= 0
            if not wanted.any():
                continue
            index = devices.upload(entries[wanted], self.device)
            drawn.tokens[index] = devices.upload(group.joint.tokens[wanted], self.device)
            if drawn.table is not None:
                given = None if request.given is None else devices.download(request.given)[entries]
                table = group.joint.stats(request.scores, given)[:, wanted]
                drawn.table[:, index] = devices.upload(table, self.device)
            if request.canvas is not None:
                logprobs = drawn.stats.logprob[index] if request.scores else None
                write(request.canvas, places[index], drawn.tokens[index], logprobs)
        return drawn

    def refuse(self, entry: int, name: Callable[[int], str] | None = None) -> NoReturn:
        place = int(self.places[entry])
        if any(group.joint.is_stuck[group.places == place].any() for group in self.step.groups):
            sequence = place // self.state.tokens.shape[1]
            raise ValueError(f"the logits of sequence {sequence} are -inf for every way to meet its constraint")
        self.step.plain.refuse(entry, name)


class Constrained(Wrapper):
    """It asks for every row of the block, and shows the sampler only those that it asked for."""

    def __init__(self, sampler: Sampler, guides: Guides, watch: Callable[[Outlook], object] | None) -> None:
        super().__init__(sampler)
        self._guides = guides
        self._watch = watch

    def query(self, state: State) -> Query:
        return self.sampler.query(state)._replace(positions=self.upcoming(state, 1), most=None)

    def update(self, state: State, logits: Logits) -> Tensor | None:
        step = _JointStep(logits.runner, self._guides, self.starts_from_noise)
        logits.runner = _JointRunner.serving(step, step.plain)
        positions = self.sampler.query(state).positions.where((logits.positions >= 0).any(1, keepdim=True), -1)
        runner = _JointRunner.serving(step, step.at(state.places(positions.clone())))
        ends = self.sampler.update(state, dataclasses.replace(logits, positions=positions, runner=runner))
        for group in step.groups:
            failed = group.places[group.joint.tokens < 0]
            if len(failed):
                state.logprobs.view(-1)[devices.upload(failed, positions.device)] = torch.nan
                state.all_valid = False
            self._repair(state, logits, group, ends if state.timetable is None else state.now(state.timetable.ends))
        if self._watch is not None:
            self._watch(self._outlook(state, logits.runner, step.groups))
        return ends

    def _repair(self, state: State, logits: Logits, group: _Group, ends: Tensor | None) -> None:
        """If a sampler's own tokens, or its last noise, cannot be completed, those off the drawn path are replaced."""
        guide, sequences, layout, places, joint = group
        tokens = devices.download(state.tokens)[sequences, : guide.length]
        draws = np.full_like(tokens, -1)
        draws[layout.has_row] = joint.tokens
        is_mask = tokens == state.mask_id
        strays = (draws >= 0) & ~is_mask & (guide.class_of(tokens) != guide.class_of(draws))
        if self.starts_from_noise and ends is not None:
            strays &= devices.download(ends)[sequences, None]
        if not strays.any():
            return
        strays &= ~guide.is_possible(layout.numbers, tokens, layout.is_open | is_mask)[:, None]
        by_place = np.full(state.tokens.numel() + 1, -1)
        by_place[places] = np.where(strays, draws, -1)[layout.has_row]
        repairs = devices.upload(by_place, logits.runner.device)[logits.runner.places].view_as(logits.positions)
        logits.write(repairs >= 0, repairs)

    def _outlook(self, state: State, runner: StepRunner, groups: list[_Group]) -> Outlook:
        tokens = devices.download(state.tokens)
        log_z = np.zeros((2, len(tokens)))
        for guide, sequences, _, _, joint in groups:
            own = tokens[sequences, : guide.length]
            log_z[:, sequences] = joint.log_z(), joint.log_z_after(own, own == state.mask_id)
        if not self.starts_from_noise:
            runner = runner.only(state.tokens.take(runner.places) == state.mask_id)
        guess = np.append(tokens, 0)
        guess[devices.download(runner.places)] = devices.download(runner.draw().tokens)
        return Outlook(guess[:-1].reshape(tokens.shape), log_z)
