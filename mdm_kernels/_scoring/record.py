"""The states that a finished run went through, rebuilt from its tokens and their order."""

from collections.abc import Sequence

import numpy as np
import torch

from mdm_kernels._core import checks, devices
from mdm_kernels._core.devices import CPU
from mdm_kernels._decode.blocks import BlockRule
from mdm_kernels._decode.caller import Model
from mdm_kernels._decode.state import Array, State
from mdm_kernels._generate import Generation, Sequences, Step, as_batch
from mdm_kernels._scoring.inputs import first_place

_NEVER = 2**62


class Record:
    """Arrays are [B, L]. A generated position is *erased* if `stop` made it padding, and otherwise *kept*."""

    def __init__(self, generation: Generation, model: Model, rule: BlockRule, x: Sequences | None) -> None:
        self._model = model
        self.tokens, self.order = _checked(generation, model)
        self.kept = self.order >= 0
        self.start = np.where(self.kept, model.mask_id, self.tokens) if x is None else self._checked_start(x)
        self.generated = self.start == model.mask_id
        self.erased = self.generated & ~self.kept
        self._last_steps = self.order.max(1, keepdims=True, initial=-1)
        # What each generated position held, and from which step on, erased ones included.
        self._drawn = self.tokens.copy()
        self._drawn_at = np.where(self.erased, _NEVER, self.order)

        self.slots = State(torch.from_numpy(self.start), model.mask_id, CPU)
        self.blocks = rule.blocks(self.slots.places, model.is_padding(self.start))

    def _checked_start(self, x: Sequences) -> Array:
        start = devices.download(checks.shaped("x", as_batch(x, self._model.pad_id), self.tokens.shape)).copy()
        could_be_generated = self.kept | (self.tokens == self._model.pad_id)
        fits = np.where(start == self._model.mask_id, could_be_generated, ~self.kept & (start == self.tokens))
        if not fits.all():
            raise ValueError(f"x and pad_id must be those of the run, but they differ from it at {first_place(~fits)}")
        return start

    def check_nothing_was_erased(self, stop: Sequence[int] | None) -> None:
        """Without x, padding after a sequence's last generated token may have been masks. None is any stop id."""
        ends = self.kept if stop is None else self.kept & np.isin(self.tokens, stop)
        is_after = (self.kept.cumsum(1) == self.kept.sum(1, keepdims=True)) & ~self.kept & ends.any(1, keepdims=True)
        if (doubtful := is_after & self._model.is_padding(self.tokens)).any():
            raise ValueError(
                f"{first_place(doubtful)} is padding, which `stop` may have put in place of a mask: "
                "pass the run's x, or stop=() if it had none"
            )

    def check_no_erased_token_was_seen(self) -> None:
        """One may have been, if it shared a block with a kept token that came after that block's first step."""
        block_of = np.full(self.tokens.shape, -1)
        block_of[self.generated] = self.blocks.index[self.blocks.exists].numpy()
        last_blocks = np.where(self.kept, block_of, -1).max(1, keepdims=True, initial=-1)
        first_steps = np.where(block_of < last_blocks, self.order, -1).max(1, keepdims=True, initial=-1) + 1
        if (doubtful := self.erased & (block_of == last_blocks) & (self._last_steps > first_steps)).any():
            raise ValueError(
                f"`stop` erased {first_place(doubtful)}, whose token the denoiser may have seen: generate with "
                "callback=history.append and pass that list as history, or generate without stop"
            )

    def recover_erased_tokens(self, history: Sequence[Step]) -> None:
        self._drawn_at = np.where(self.generated, _NEVER, -1)
        for number, step in enumerate(history):
            if not isinstance(step, Step):
                raise TypeError(f"history must list the Steps that the callback got, but has a {type(step).__name__}")
            tokens = devices.download(checks.shaped(f"history[{number}].tokens", step.tokens, self.tokens.shape))
            is_new = (self._drawn_at == _NEVER) & (tokens != self._model.mask_id)
            self._drawn[is_new] = tokens[is_new]
            self._drawn_at[is_new] = number
        if (differs := self.kept & ((self._drawn_at != self.order) | (self._drawn != self.tokens))).any():
            raise ValueError(
                f"history does not show the step that revealed {first_place(differs)}: it must have every Step of "
                "this run, and the run must have no lookahead"
            )

    def reveals_one_token_a_step(self) -> bool:
        seen = self.kept | self.erased & (self._drawn_at < self._last_steps)
        steps = np.sort(np.where(seen, self._drawn_at, _NEVER), axis=1)
        return bool(((steps == np.arange(steps.shape[1])) | (steps == _NEVER)).all())

    def revealed_before(self) -> Array:
        """At each kept position, how many tokens its sequence had generated before that step."""
        counts = np.zeros_like(self.order)
        for sequence, (steps, generated) in enumerate(zip(self._drawn_at, self.generated, strict=True)):
            counts[sequence] = np.searchsorted(np.sort(steps[generated]), self.order[sequence])
        return counts

    def before(self, step: int, sequences: int | slice = slice(None)) -> Array:
        """The tokens before a step."""
        running = np.where(self._drawn_at[sequences] >= step, self._model.mask_id, self._drawn[sequences])
        return np.where(self._last_steps[sequences] >= step, running, self.tokens[sequences])


def _checked(generation: Generation, model: Model) -> tuple[Array, Array]:
    if not isinstance(generation, Generation):
        raise TypeError(f"generation must be the Generation that generate returned, got {type(generation).__name__}")
    tokens = checks.integers("generation.tokens", generation.tokens)
    if tokens.dim() != 2:
        raise ValueError(f"generation.tokens must be [B, L], got shape {list(tokens.shape)}")
    order = checks.shaped("generation.order", checks.integers("generation.order", generation.order), tokens.shape)
    ids, steps = devices.download(tokens).copy(), devices.download(order).copy()  # The backward pass reads them again.
    if (is_mask := ids == model.mask_id).any():
        raise ValueError(f"{first_place(is_mask)} holds the mask, {model.mask_id}, which no finished run does")
    if (is_negative := (steps >= 0) & (ids < 0)).any():
        raise ValueError(f"{first_place(is_negative)} is padding, but its order says that it was generated")
    return ids, steps
