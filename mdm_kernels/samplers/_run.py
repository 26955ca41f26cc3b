"""One `generate` call, as a sampler sees it."""

import abc
import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import checks
from mdm_kernels._core.devices import CPU
from mdm_kernels._decode import loops
from mdm_kernels._decode.blocks import Blocks
from mdm_kernels._decode.decoder import Decoder
from mdm_kernels._decode.keys import SlotKeys
from mdm_kernels._decode.lookahead import loop as ahead
from mdm_kernels._decode.quotas import Quotas
from mdm_kernels._decode.state import Array
from mdm_kernels.samplers._prediction import Prediction, checked_rule, checked_tokens
from mdm_kernels.schedules import Schedule


class Sampler(abc.ABC):
    """Decides which masks each model call reveals, and at what time."""

    remasks = False
    """Set it if `decode` may remask or rewrite a token of the current block. `stop` then waits for the block's end."""

    @abc.abstractmethod
    def decode(self, run: "Run") -> None:
        """Call `run.predict` or `run.follow` until no slot is masked."""


class Run:
    """Samplers work on slots: slot j of a sequence is its j-th mask at the start, so padding changes nothing.

    Everything here is a CPU tensor, [B, M] over slots unless it says otherwise, wherever the tokens are.
    """

    masked: Tensor
    """Which slots are masked now. Read it; the methods that write or remask change it."""
    stopped: Tensor
    """bool [B]: the sequences that `stop` has ended. They have no masks, and `predict` passes over them."""
    mask_id: int
    schedule: Schedule
    blocks: Blocks
    time_conditioning: bool
    """False if the denoiser says that it ignores t."""
    capped: bool
    """Whether `gumbel_cap` is in use."""

    def __init__(self, decoder: Decoder, keys: SlotKeys, blocks: Blocks, schedule: Schedule) -> None:
        self._decoder = decoder
        self._state = decoder.state
        self._keys = keys
        self.masked = torch.from_numpy(decoder.state.masked)
        self.stopped = torch.from_numpy(decoder.state.stopped)
        self.mask_id = decoder.state.mask_id
        self.schedule = schedule
        self.blocks = blocks
        self.time_conditioning = bool(getattr(decoder.caller.model.denoiser, "time_conditioning", True))
        self.capped = decoder.settings.law.noise_floor > 0

    def window(self) -> Tensor:
        """The masked slots of each sequence's leftmost unfinished block."""
        masked = self._state.masked
        index = self.blocks.index.numpy()
        return torch.from_numpy(masked & (index == np.take_along_axis(index, masked.argmax(1)[:, None], 1)))

    def tokens(self) -> Tensor:
        """A copy of what each slot holds now, with -1 past a sequence's last. It waits for the device."""
        return torch.from_numpy(self._state.by_slot(self._state.tokens))

    def uniforms(self, index: int | Tensor = 0) -> Tensor:
        """A float64 in [0, 1) for each slot, from its sequence's seed and `index` (an int or [B], below 2^32) alone."""
        indices = self._per_sequence("index", _below("index", torch.as_tensor(index, device=CPU), 2**32))
        return self._keys.uniforms(indices[:, None].expand(self.masked.shape))

    def uniforms_at(self, sequences: Tensor, slots: Tensor, index: Tensor) -> Tensor:
        """`uniforms(index)[sequences, slots]`, entry by entry, for integer tensors that broadcast."""
        batch, width = self.masked.shape
        ids = _below("sequences", sequences, batch) * width + _below("slots", slots, width)
        return self._keys.uniforms(*torch.broadcast_tensors(_below("index", index, 2**32), ids))

    def follow(self, calls: Tensor, times: Tensor) -> None:
        """Reveal each slot at model call number `calls`, or not at all for -1. No call then waits for the device.

        A sequence is given the highest of the `times` of its slots in a call. A number that no slot has is passed over.
        """
        planned = self._by_slot("calls", checks.integers("calls", calls, CPU))
        is_planned = planned >= 0
        if (is_planned & ~self._state.masked & ~self._state.stopped[:, None]).any():
            raise ValueError("calls must be -1 at each slot that is not masked")
        steps = np.full_like(planned, -1)
        steps[is_planned] = self._state.calls + _ranks(planned[is_planned])
        end = max(self._state.calls, int(steps.max()) + 1)
        follow = loops.follow if self._decoder.options.lookahead == 1 else ahead.follow
        follow(self._decoder, steps, self._times(times))
        self._state.calls = end

    def reveal_best(
        self,
        steps: Tensor | None,
        times: Tensor,
        *,
        spread: Tensor | None = None,
        noise: Tensor | None = None,
        **rule: Any,
    ) -> None:
        """Do the whole run by confidence, with the keywords of `confidence_step` that rank and set a limit.

        Each block gets at most its `steps`, such as `blocks.share(n)`, or with None a call for each slot. `times[b, j]`
        is for a call before which j slots of sequence b were revealed, and so is `noise[b, j]`. The steps reveal equal
        shares, unless `spread` gives the step of each j-th reveal. A call then reveals at least the rest of its step.
        """
        if self._state.calls:
            raise ValueError("reveal_best does a whole run, so no model call may come before it")
        steps = self.blocks.sizes if steps is None else checks.integers("steps", steps, CPU)
        if self._by_slot("steps", steps).min() < 1:
            raise ValueError("steps must be at least 1 for every block")
        if spread is not None:
            spread = checks.shaped("spread", checks.integers("spread", spread, CPU), self.masked.shape)
        checked, own_noise = checked_rule(rule, noise, self.masked.shape)
        reveal_best = loops.reveal_best if self._decoder.options.lookahead == 1 else ahead.reveal_best
        reveal_best(
            self._decoder, self.blocks, checked, Quotas(self.blocks, steps, spread), self._times(times), own_noise
        )

    @contextlib.contextmanager
    def predict(self, wanted: Tensor, t: float | Tensor, progress: Tensor | None = None) -> Iterator[Prediction]:
        """Call the denoiser at times t [B] for the wanted slots. A sequence that wants none costs nothing.

        They must be masked, unless the sampler has `remasks`. A temperature function gets `progress` [B], by default
        the share of each sequence's slots that are revealed.
        """
        slots = checks.flags("wanted", wanted, self.masked.shape, CPU).numpy()
        options = self._decoder.options
        may_ask = self.blocks.exists.numpy() if options.remasks else self._state.masked
        if (slots & ~may_ask & ~self._state.stopped[:, None]).any() or not slots.any():
            raise ValueError(
                "a sampler must ask for at least one slot, and only for masked ones; "
                "with remasks = True, for any that exist"
            )
        if options.lookahead not in (1, "auto"):
            raise ValueError(
                "lookahead needs a sampler that plans its steps or decodes by confidence, so it contradicts a "
                "second-order solver, remask, edit, Ancestral with gumbel_cap, SEDD, UniformNoise, EntropyBound, "
                "and any sampler that calls run.predict"
            )
        if options.stopper is not None and options.remasks:
            first = slots.argmax(1)
            options.stopper.end_sequences(before=first - self.blocks.rank.numpy()[np.arange(len(first)), first])
        times = self._per_sequence("t", torch.as_tensor(t, device=CPU)).detach().float().numpy()
        shares = None
        if progress is not None:
            shares = self._per_sequence("progress", checks.tensor("progress", progress, CPU)).detach().double().numpy()
        prediction = Prediction(self._decoder, self._keys.ids, slots & ~self._state.stopped[:, None], times, shares)
        yield prediction
        prediction.close()

    def fill(self, slots: Tensor, tokens: Tensor) -> None:
        """Put `tokens` at those of `slots` that are masked, with no model call, and a log-probability of 0."""
        chosen = checks.flags("slots", slots, self.masked.shape, CPU).numpy() & self._state.masked
        self._state.write(chosen, checked_tokens(tokens, chosen, self.mask_id), np.zeros(chosen.shape))

    def remask(self, slots: Tensor) -> None:
        """Mask these slots again. Given tokens have no slot, so they are safe."""
        self._state.remask(np.broadcast_to(checks.tensor("slots", slots, CPU).numpy(), self.masked.shape) != 0)

    def _per_sequence(self, name: str, values: Tensor) -> Tensor:
        return checks.over_leading(name, values, self.masked.shape[:1]).expand(self.masked.shape[0])

    def _by_slot(self, name: str, values: Tensor) -> Array:
        return checks.shaped(name, values, self.masked.shape).numpy()

    def _times(self, times: Tensor) -> Array:
        return self._by_slot("times", checks.reals("times", checks.tensor("times", times, CPU)).detach().double())


def _ranks(numbers: Array) -> Array:
    """Each number's rank among the distinct ones."""
    if len(numbers) and numbers.max() < len(numbers):
        return (np.bincount(numbers).astype(bool).cumsum() - 1)[numbers]  # The usual case needs no sort.
    return np.unique(numbers, return_inverse=True)[1]


def _below(name: str, values: Tensor, limit: int) -> Tensor:
    values = checks.integers(name, values, CPU)
    numbers = values.numpy()
    outside = numbers[(numbers < 0) | (numbers >= limit)]
    if len(outside):
        raise ValueError(f"{name} must be in [0, {limit:,}), got {int(outside[0])}")
    return values
