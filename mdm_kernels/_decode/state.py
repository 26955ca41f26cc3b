"""Everything that a run knows of its sequences, as tensors whose first dimension is the sequence."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import checks, devices, rng
from mdm_kernels._core.kernels import Backend
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.rng import Purpose, RngKeys
from mdm_kernels._core.runner import random_words
from mdm_kernels._decode import trees
from mdm_kernels._decode.blocks import Array, Blocks
from mdm_kernels.schedules import Schedule

#: The tensors, and nests of them, that follow a sequence wherever it goes.
_CHANGING = ("tokens", "order", "logprobs", "clock", "block", "began", "finished", "carry", "drafts")
_LEAVES = (*_CHANGING, "timetable", "key", "rank", "gap", "stop", "windows", "times", "blocks")
#: The cached properties that hold for the current blocks, and those that hold for a batch.
_OF_BLOCKS = ("window", "_columns", "_mask_ids", "_block_times")
_OF_BATCH = ("sequences", "starts", "ids", "_time_starts")
_STEPS_AT_ONCE = 64
_NO_TOKEN = -(2**62)


class Timetable(NamedTuple):
    """When a sampler's blocks end, if it knows that in advance. The host then never has to look at the tokens."""

    steps: Tensor  # [B]: how many each sequence takes.
    ends: Tensor  # bool [B, S]: whether each step ends a block.
    ending_steps: frozenset[int]  # Those at which any sequence's does.

    @staticmethod
    def of(last_steps: Array) -> "Timetable":
        """From the last step of each block, [B, blocks], which is -1 for an empty one. It has a spare step."""
        steps = last_steps.max(1) + 1
        ends = np.zeros((len(steps), steps.max() + 1), dtype=bool)
        ends[(last_steps >= 0).nonzero()[0], last_steps[last_steps >= 0]] = True
        return Timetable(torch.from_numpy(steps), torch.from_numpy(ends), frozenset(last_steps.ravel().tolist()))

    @staticmethod
    def of_lengths(steps: Tensor) -> "Timetable":
        """From the number of steps of each block."""
        return Timetable.of((steps.cumsum(1) * (steps > 0) - 1).numpy())


class State:
    """What a sampler sees of a run. K is the size of the largest block, and positions are padded with -1."""

    tokens: Tensor
    """int64 [B, L]. Only `Logits`, `write` and `remask` may change it."""
    carry: Any
    """The sampler's own tensors, [B, ...] each, alone or in tuples, lists and dicts."""
    mask_id: int
    schedule: Schedule
    time_conditioning: bool
    """False if the denoiser says that it ignores t."""

    def __init__(self, tokens: Tensor, blocks: Blocks, key: Tensor, mask_id: int, schedule: Schedule) -> None:
        """On the CPU. The run sets the rest."""
        self.mask_id = mask_id
        self.schedule = schedule
        self.tokens = tokens
        self.order = torch.full_like(tokens, -1)
        self.logprobs = torch.zeros_like(tokens, dtype=torch.float64)
        self.key = key
        is_mask = tokens.numpy() == mask_id
        #: [B, L]: a position's rank among the masks at the start, or -1. It picks the random bits, so padding cannot.
        self.rank = torch.from_numpy(np.where(is_mask, is_mask.cumsum(1) - 1, -1))
        self.gap: Tensor
        self.stop: Tensor
        self.backend: Backend
        self.capped = False  # Whether `gumbel_cap` is in use.
        self.rows_are_free = True  # Whether the denoiser gives every row, asked for or not.
        #: Whether a draw has depended on more than the tokens, which `replay` cannot repeat.
        self.is_transformed = False
        self.carry = None
        self.timetable: Timetable | None = None
        self.drafts: Any = None  # Lookahead's.
        #: The steps taken: one number for as long as all sequences keep step, which costs no op.
        self.clock: int | Tensor = 0
        #: bool [B]: the sequences that take part in this step. None is all of them.
        self.active: Tensor | None = None
        self.all_valid = True  # Whether every row of this step is known to be, without a host sync.

        self.windows = blocks.windows
        sizes = (blocks.windows.numpy() >= 0).sum(2, keepdims=True)
        shares = torch.from_numpy(np.minimum(np.arange(blocks.length + 1), sizes)).double()
        first_rate = schedule.mask_rate(shares.new_ones(()))
        #: [B, blocks, K + 1]: the time at which the mask rate is a block's share of masks left.
        self.times = schedule.time_at(first_rate * shares / torch.from_numpy(sizes.clip(min=1))).float()
        self.blocks = torch.from_numpy((sizes[..., 0] > 0).sum(1))  # How many each sequence has.
        self.block = torch.zeros_like(key)
        self.began = self.block  # The step at which the current block did.
        self.finished = self.blocks == 0
        self._masks: Tensor | None = None
        self._masks_left: Tensor | None = None
        self._ahead: dict[int, tuple[Tensor | None, int, tuple[Tensor, ...]]] = {}  # For `now`, by table.

    @functools.cached_property
    def window(self) -> Tensor:
        """int64 [B, K]: the positions of each sequence's current block."""
        return self.of_block(self.windows)

    @property
    def masks_left(self) -> Tensor:
        """int64 [B]: the number of masks in the current block."""
        return self.mask_counts.clone()

    @property
    def mask_counts(self) -> Tensor:
        """`masks_left` with no copy. A selection changes it in place."""
        if self._masks_left is None:
            self._masks_left = self.tokens.gather(1, self._columns).eq_(self._mask_ids).sum(1)  # Bools sum slowly.
        return self._masks_left

    @property
    def step(self) -> Tensor:
        """int64 [B]: the steps that each sequence has taken."""
        return self.clocks.clone()

    @property
    def clocks(self) -> Tensor:
        return self.clock if isinstance(self.clock, Tensor) else torch.full_like(self.block, self.clock)

    @property
    def block_step(self) -> Tensor:
        """int64 [B]: the steps that the current block has had."""
        return self.clock - self.began

    def masks(self) -> Tensor:
        """`window`, with -1 at each position that is not masked."""
        if self._masks is None:
            self._masks = self.window.masked_fill(self.tokens.gather(1, self._columns) != self._mask_ids, -1)
        return self._masks

    def tokens_at(self, positions: Tensor) -> Tensor:
        """The tokens at `positions` [B, n], and -1 at -1."""
        return self.tokens.gather(1, positions.clamp(min=0)).masked_fill(positions < 0, -1)

    def time(self) -> Tensor:
        """float32 [B]: the time at which the schedule's mask rate is the current block's share of masks."""
        return self._block_times.take(
            self.mask_counts if self.key.shape[0] == 1 else self.mask_counts + self._time_starts
        )

    def uniforms(self, positions: Tensor, index: int | Tensor) -> Tensor:
        """A float64 in [0, 1) for each of `positions` [B, n], fixed by its sequence's seed and by `index`.

        `index` is below 2^32: an int, one for each sequence [B], or one for each position [B, n].
        """
        if isinstance(index, Tensor):
            indices = checks.over_leading("index", checks.integers("index", index, positions.device), positions.shape)
            indices = indices.reshape(len(positions), -1) if indices.dim() else indices
        else:
            indices = positions.new_full((1, 1), checks.integer("index", index, 0, 2**32 - 1))
        ids = self.ids.view_as(self.tokens).gather(1, positions.clamp(min=0))
        keys = RngKeys(PerRow(self.key, self.tokens.shape[1]), 0, ids.view(-1))
        return rng.uniform(random_words(self.backend, keys, Purpose.TIME, indices.expand(positions.shape)))

    def remask(self, positions: Tensor) -> None:
        """Mask these `positions` [B, n] of the current block again."""
        written, _ = self._written(positions)
        self.tokens.masked_fill_(written, self.mask_id)

    def write(self, positions: Tensor, tokens: Tensor, logprobs: Tensor | None = None) -> None:
        """Put `tokens` at `positions` [B, n], with no model call. Their log-probabilities are 0 unless given."""
        checks.shaped("tokens", checks.integers("tokens", tokens, positions.device), positions.shape)
        written, entries = self._written(positions)
        tokens = tokens.gather(1, entries)
        if devices.can_look_at(tokens):
            wrong = tokens[written & ((tokens < 0) | (tokens == self.mask_id))]
            if wrong.numel():
                raise ValueError(f"tokens must be ids other than the mask, got {int(wrong[0])}")
        self.tokens.copy_(torch.where(written, tokens, self.tokens))
        self.order.copy_(torch.where(written, self.clocks[:, None], self.order))
        scores = 0.0 if logprobs is None else logprobs.gather(1, entries)
        self.logprobs.copy_(torch.where(written & ~self.logprobs.isnan(), scores, self.logprobs))  # NaN marks an error.

    def _written(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """[B, L] each: where `positions` point, and from which of their columns. Given tokens are never among them."""
        self.note_write()
        batch, length = self.tokens.shape
        numbers = torch.arange(positions.shape[1], device=positions.device).expand_as(positions)
        entries = positions.new_full((batch, length + 1), -1).scatter_(1, positions + 1, numbers)[:, 1:]
        written = entries.minimum(self.rank) >= 0
        return written if self.active is None else written & self.active[:, None], entries.clamp(min=0)

    def now(self, table: Tensor) -> Tensor:
        """Each sequence's entry for this step in a table [B, S, ...] from `init`. After step S - 1 it stays at that."""
        clock = self.clock
        if isinstance(clock, Tensor):
            return table[self.sequences, clock.clamp(max=table.shape[1] - 1)]
        source, first, entries = self._ahead.get(id(table), (None, 0, ()))
        if source is not table or not first <= clock < first + len(entries):
            first = min(clock, table.shape[1] - 1)
            entries = table[:, first : first + _STEPS_AT_ONCE].unbind(1)  # Views are far cheaper to make together.
            self._ahead[id(table)] = (table, first, entries)
            return entries[0]
        return entries[clock - first]

    def next_steps(self, table: Tensor, steps: int) -> Tensor:
        """[B, `steps`, ...]: what `now` gives at this step and the following ones."""
        if type(self.clock) is int and self.clock + steps <= table.shape[1]:
            return table.narrow(1, self.clock, steps)
        ahead = self.clocks[:, None] + torch.arange(steps, device=table.device)
        return table[self.sequences[:, None], ahead.clamp(max=table.shape[1] - 1)]

    def of_block(self, table: Tensor) -> Tensor:
        """Each sequence's entry of `table` [B, blocks + 1, ...] for its current block."""
        return table[self.sequences, self.block]

    def of_step(self, table: Tensor, step: Tensor | None = None) -> Tensor:
        """The same from [B, blocks + 1, N, ...], for this `step` of the block, by default `block_step`."""
        step = self.block_step if step is None else step
        return table[self.sequences, self.block, step.clamp(max=table.shape[2] - 1)]

    @functools.cached_property
    def sequences(self) -> Tensor:
        return torch.arange(len(self.tokens), device=self.tokens.device)

    @functools.cached_property
    def starts(self) -> Tensor:
        """[B, 1]: the place of each sequence's first position."""
        return self.sequences[:, None] * self.tokens.shape[1]

    @functools.cached_property
    def ids(self) -> Tensor:
        """By place, as `RngKeys` takes them."""
        return (self.rank.clamp(min=0) + self.starts).view(-1)

    def places(self, positions: Tensor) -> Tensor:
        """Position l of sequence b has the place b L + l. -1 stays."""
        return positions.contiguous() if positions.shape[0] == 1 else positions.addcmul(positions >= 0, self.starts)

    @functools.cached_property
    def _columns(self) -> Tensor:
        return self.window.clamp(min=0)

    @functools.cached_property
    def _mask_ids(self) -> Tensor:
        """The mask's id, or past the end of a block one that no token has."""
        return torch.where(self.window < 0, _NO_TOKEN, self.mask_id)

    @functools.cached_property
    def _block_times(self) -> Tensor:
        return self.of_block(self.times)

    @functools.cached_property
    def _time_starts(self) -> Tensor:
        return self.sequences * self.times.shape[2]

    def note_select(self) -> Tensor | None:
        """`note_write`, for a selection among all of the block's masks. It keeps the returned count up to date."""
        self._masks = None
        return self._masks_left

    def note_write(self) -> None:
        self._masks = self._masks_left = None

    def next_block(self, ends: Tensor) -> None:
        """Move the sequences whose flag is set on to their next block, or finish them."""
        self.block = self.block + ends
        self.began = torch.where(ends, self.clock, self.began)
        self.finished = self.finished | (self.block == self.blocks)
        self.forget()

    def forget(self) -> None:
        """Drop what is cached of the current blocks. A user's sampler may have changed that in place."""
        self.note_write()
        for name in _OF_BLOCKS:
            vars(self).pop(name, None)

    def leaves(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _LEAVES}

    def replaced(self, leaves: dict[str, Any]) -> "State":
        """A state of the same run with other leaves, which may be those of other sequences."""
        state = copy.copy(self)
        for name in _OF_BLOCKS + _OF_BATCH:
            vars(state).pop(name, None)
        vars(state).update(leaves, active=None, _masks=None, _masks_left=None, _ahead={})
        return state

    def map(self, function: Callable[[Tensor], Tensor]) -> "State":
        return self.replaced(trees.map_tensors(function, self.leaves()))

    def copy(self) -> "State":
        """Only the tensors that a step changes in place are copied."""
        state = copy.copy(self)
        state.tokens = self.tokens.clone()
        state.order = self.order.clone()
        state.logprobs = self.logprobs.clone()
        state.note_write()
        return state

    def joined(self, other: "State", pad_id: int) -> "State":
        if not len(self.tokens):
            return other
        parts: list[dict[str, Any]] = [
            {**state.leaves(), "clock": state.step, "drafts": None} for state in (self, other)
        ]
        for own, others in (parts, parts[::-1]):
            for name in ("carry", "timetable"):
                if own[name] is None:  # These sequences had no masks, so no sampler has seen them.
                    own[name] = trees.take(others[name], torch.zeros_like(own["block"]))
        leaves = trees.join(*parts)
        leaves["tokens"] = trees.join(self.tokens, other.tokens, fill=pad_id)
        return self.replaced(leaves)
