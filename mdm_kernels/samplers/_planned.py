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

    masks: Array  # Each one's index in the flattened tensors of `Blocks`.
    moments: Array  # Numbers from 0 that put the events of one block in order.

    @staticmethod
    def of_each_mask(blocks: Blocks, moments: Tensor) -> "Events":
        masks = np.flatnonzero(blocks.exists.numpy())
        return Events(masks, moments.numpy().take(masks))

    def of_mask(self, values: Tensor) -> Array:
        """Each event's entry of `values` [B, M]."""
        return values.numpy().take(self.masks)


def by_step(state: State, blocks: Blocks, reveals: Events, *others: Events) -> list[Array]:
    """Make a step of each moment at which a sequence reveals something, and set the state's timetable.

    Returns:
        [B, S, K] for each set of events: the numbers of each step's, padded with -1. One that falls between two steps
        goes with the earlier.
    """
    batch, count = blocks.windows.shape[:2]
    block_numbers = blocks.index + state.sequences[:, None] * count
    keys = [events.of_mask(block_numbers) << 32 | events.moments for events in (reveals, *others)]
    step_keys = np.sort(keys[0])
    step_keys = step_keys[runs(step_keys)[1] == 0]
    sequences = (step_keys >> 32) // count
    steps = runs(sequences)[1]
    last_steps = np.full(batch * count, -1)
    last_steps[step_keys >> 32] = steps  # Of several, the last stays.
    state.timetable = Timetable.of(last_steps.reshape(batch, count))

    length = state.timetable.ends.shape[1]
    tables = []
    for own_keys in keys:
        order = own_keys.argsort()
        cells = (sequences * length + steps)[step_keys.searchsorted(own_keys[order], side="right") - 1]
        ranks = runs(cells)[1]
        table = np.full((batch * length, ranks.max(initial=0) + 1), -1)
        table[cells, ranks] = order
        tables.append(table.reshape(batch, length, -1))
    return tables


def looked_up(values: Array, numbers: Array, fill: float) -> Tensor:
    """The value of each event in a table from `by_step`, and `fill` for padding."""
    return torch.from_numpy(np.append(values, values.dtype.type(fill)).take(numbers))


class Plan(NamedTuple):
    """Tables by step, [B, S, ...]."""

    positions: Tensor
    t: Tensor
    remasked: Tensor | None = None  # After the step's reveals.

    @staticmethod
    def of(state: State, blocks: Blocks, times: Array, *events: Events) -> "Plan":
        """From the reveals, and any remasks. A step's time is the highest of the `times` of its reveals."""
        tables = by_step(state, blocks, *events)
        positions, *remasked = (
            looked_up(own.of_mask(blocks.positions), table, -1) for own, table in zip(events, tables, strict=True)
        )
        return Plan(positions, looked_up(times, tables[0], 0).amax(2).float(), *remasked)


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
        return Plan.of(state, blocks, reveals.of_mask(times.double()), reveals)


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
