"""Samplers that know before any model call which positions each step reveals."""

import abc
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import checks
from mdm_kernels._core.devices import CPU
from mdm_kernels._decode.blocks import Array, Blocks, runs
from mdm_kernels._decode.logits import Logits
from mdm_kernels._decode.sampler import Query, Sampler
from mdm_kernels._decode.state import State, Timetable

_SHUFFLE = 2**30  # The index of the uniforms that order a fork's masks. No step has it.


class Events(NamedTuple):
    """Things that happen to masks, as flat arrays."""

    sequences: Array
    masks: Array  # Each one's column in the tensors of `Blocks`.
    moments: Array  # Numbers from 0 that put the events of one block in order.

    @staticmethod
    def of_each_mask(blocks: Blocks, moments: Tensor) -> "Events":
        sequences, masks = blocks.exists.numpy().nonzero()
        return Events(sequences, masks, moments.numpy()[sequences, masks])


class Turns:
    """Makes a step of each moment at which a sequence reveals something, and sets the state's timetable."""

    def __init__(self, state: State, blocks: Blocks, reveals: Events) -> None:
        self._blocks = blocks
        batch, count = blocks.windows.shape[:2]
        keys = np.sort(self._key_of(reveals))
        self._keys = keys[runs(keys)[1] == 0]
        sequences, own_blocks = np.divmod(self._keys >> 32, count)
        steps = runs(sequences)[1]
        last_steps = np.full((batch, count), -1)
        last_steps[sequences, own_blocks] = steps  # Of several, the last stays.
        state.timetable = Timetable.of(last_steps)
        self._shape = state.timetable.ends.shape
        self._cells = sequences * self._shape[1] + steps

    def _key_of(self, events: Events) -> Array:
        own_blocks = self._blocks.index.numpy()[events.sequences, events.masks]
        return (events.sequences * self._blocks.windows.shape[1] + own_blocks) << 32 | events.moments

    def table(self, events: Events) -> Tensor:
        """[B, S, K]: the numbers of each step's events, padded with -1. One between steps goes with the earlier."""
        keys = self._key_of(events)
        order = keys.argsort(kind="stable")
        cells = self._cells[self._keys.searchsorted(keys[order], side="right") - 1]
        ranks = runs(cells)[1]
        table = np.full((self._shape.numel(), ranks.max(initial=0) + 1), -1)
        table[cells, ranks] = order
        return torch.from_numpy(table).unflatten(0, self._shape)


def looked_up(values: Tensor | Array, numbers: Tensor, fill: float) -> Tensor:
    """The value of each event in a `Turns.table`, and `fill` for padding."""
    flat = np.asarray(values)
    return torch.from_numpy(np.append(flat, flat.dtype.type(fill))[numbers.numpy()])


class Plan(NamedTuple):
    """Tables by step, [B, S, ...]."""

    positions: Tensor
    t: Tensor
    remasked: Tensor | None  # After the step's reveals.

    @staticmethod
    def of(state: State, blocks: Blocks, reveals: Events, times: Array, remasks: Events | None = None) -> "Plan":
        """A step's time is the highest of the `times` of its reveals."""
        turns = Turns(state, blocks, reveals)

        def positions(events: Events, numbers: Tensor) -> Tensor:
            return looked_up(blocks.positions.numpy()[events.sequences, events.masks], numbers, -1)

        numbers = turns.table(reveals)
        remasked = None if remasks is None else positions(remasks, turns.table(remasks))
        return Plan(positions(reveals, numbers), looked_up(times, numbers, 0).amax(2).float(), remasked)


class FollowsPlan(Sampler):
    """Its `init` returns a `Plan`."""

    has_fixed_order = True

    def query(self, state: State) -> Query:
        plan = state.carry
        return Query(state.now(plan.positions), state.now(plan.t))

    def update(self, state: State, logits: Logits) -> None:
        logits.reveal()
        if state.carry.remasked is not None:
            state.remask(state.now(state.carry.remasked))

    def upcoming(self, state: State, steps: int) -> Tensor:
        return state.next_steps(state.carry.positions, steps).flatten(1)


class Planned(FollowsPlan):
    """A sampler whose order does not depend on the logits. Its steps never make the host wait for a GPU."""

    @abc.abstractmethod
    def plan(self, state: State, blocks: Blocks) -> tuple[Tensor, Tensor]:
        """Two tensors [B, M] over the masks: when each is revealed, and the time that the denoiser is given then.

        The first has integers in [0, 2^32). In a block the lowest goes first, and equal ones share a step.
        """

    def init(self, state: State, blocks: Blocks) -> Plan:
        moments, times = self.plan(state, blocks)
        checks.shaped("the plan's steps", checks.integers("the plan's steps", moments, CPU), blocks.exists.shape)
        checks.shaped("the plan's times", checks.tensor("the plan's times", times, CPU), blocks.exists.shape)
        reveals = Events.of_each_mask(blocks, moments.long())
        if reveals.moments.min() < 0 or reveals.moments.max() >= 2**32:
            raise ValueError("the plan's steps must be in [0, 2^32) for every mask")
        return Plan.of(state, blocks, reveals, times.double().numpy()[reveals.sequences, reveals.masks])


def levels(state: State, blocks: Blocks) -> Tensor:
    """A uniform number for each mask, which stays masked while the mask rate is above that share of its first value.

    The masks of a block are thus revealed from the top level down, whatever the network says.
    """
    return state.uniforms(blocks.positions, 0)


def shuffled(state: State) -> Plan:
    """The state's plan, in which the masks of each block have traded places at random.

    That keeps the distribution of a plan that treats all masks alike.
    """
    windows = state.windows
    flat = windows.flatten(1)
    is_known = (state.tokens_at(flat) != state.mask_id).view_as(windows)
    keys = state.uniforms(flat, _SHUFFLE).view_as(windows).masked_fill(is_known, 1)
    old, new = (windows.gather(2, order.argsort(dim=2, stable=True)).flatten(1) for order in (is_known, keys))
    moves = flat.new_full((len(flat), 1 + state.tokens.shape[1]), -1).scatter_(1, old + 1, new)

    def moved(table: Tensor) -> Tensor:
        return moves.gather(1, table.flatten(1) + 1).view_as(table)

    plan: Plan = state.carry
    return Plan(moved(plan.positions), plan.t, None if plan.remasked is None else moved(plan.remasked))
