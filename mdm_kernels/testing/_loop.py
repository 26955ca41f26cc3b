"""The loop under audit: the denoiser that it is given, and what the calls of that denoiser show.

A prompt is a marker and the sequence's number, so a sequence is known wherever the loop puts it. A token that was a
mask when its sequence was last shown must have been drawn from that call's row.
"""

import collections
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from mdm_kernels.testing._oracles import MarkovChain, as_output, without_padding
from mdm_kernels.testing._probes import zipf
from mdm_kernels.testing._subject import Broken, Subject, ids_from

CHAIN = MarkovChain.counting()
PROMPT = 2
SPECIAL = 2  # The marker and the mask are the last ids.
_BATCH = 64
_PILOT = 16
_MOST_CALLS = 12_000  # Besides one for each mask. Papers go up to 10,000 steps.
_NEVER = -1e4  # For -inf, which no network gives and which guidance would turn into NaN.
_CALL_COST = 100_000  # What a call costs besides its logits, counted in logits.
_SEQUENCE_COST = 170_000  # Of a batched loop that makes 16 calls, at the default sizes.


class _Endless(BaseException):
    """Not an `Exception`, which the loop might catch."""


class Reveals(NamedTuple):
    """What several runs revealed. Each array is [runs, sequences, positions], of a position's first token."""

    tokens: NDArray[np.int64]
    steps: NDArray[np.int64]
    """Equal for tokens that came from one call."""
    scores: NDArray[np.float64]
    """The token's probability less its mean. Unlike its logarithm, that is soon normal in a sum."""
    kl: NDArray[np.float64]
    """[runs, sequences], on the chain."""
    calls: NDArray[np.int64]
    """[runs, sequences]."""


class _Denoiser:
    """Gives the chain's rows, or one fixed row, and keeps what it is shown. Like a network, it copies no prompt."""

    time_conditioning = False

    def __init__(self, loop: "Loop", rows: MarkovChain | Tensor, mask_id: int) -> None:
        self.mask_id = mask_id
        self.device = loop.device
        self.shown: list[Tensor] = []
        self.saw_a_late_prompt = False
        self._loop = loop
        self._rows = rows
        self._calls: collections.Counter[int] = collections.Counter()

    def __call__(self, input_ids: Tensor, t: object = None, *, attention_mask: Tensor | None = None, **_: Any) -> Any:
        context, columns = without_padding(input_ids, attention_mask, self.mask_id, None)
        self.shown.append(pad(context, (0, PROMPT + self._loop.length - context.shape[1]), value=self.mask_id))
        self.saw_a_late_prompt |= bool((context[:, 1:] == self.mask_id - 1).any())
        first = int(context[:1, 1].sum())  # Counted by sequence, since a loop may take them one at a time.
        self._calls[first] += 1
        if self._calls[first] > _MOST_CALLS + self._loop.length:
            raise _Endless
        rows = self._rows
        if isinstance(rows, MarkovChain):
            rows = rows(context[:, PROMPT:].clamp(max=rows.mask_id))[..., :-1].clamp(min=_NEVER)
            rows = pad(rows, (0, 0, PROMPT, 0))[torch.arange(len(context))[:, None], columns]
        logits = torch.empty(*input_ids.shape, self.mask_id + 1, dtype=self._loop.dtype, device=self.device)
        logits[..., : rows.shape[-1]] = rows.to(logits)
        logits[..., rows.shape[-1] :] = _NEVER
        return as_output(logits)


@dataclass
class Loop(Subject):
    length: int = 32
    vocab_size: int = 128
    steps: float = 0.0
    """The calls that a sequence takes part in, once `try_out` has run."""
    rewrites: bool = False
    """Whether a run has changed a token that it had revealed."""
    _share: float = 1.0

    def try_out(self) -> None:
        """One small run. A loop that costs more gets fewer sequences, so that its audit takes no longer."""
        reveals, calls = self._run(self.flat_row, _PILOT, 0)
        self.steps = float(reveals.calls.mean())
        cost = self.steps * (PROMPT + self.length) * self.vocab_size + _CALL_COST * calls / _PILOT
        self._share = min(1.0, _SEQUENCE_COST / cost)

    @property
    def flat_row(self) -> Tensor:
        return torch.zeros(self.vocab_size - SPECIAL)

    @functools.cached_property
    def on_chain(self) -> Reveals:
        return self.sample(CHAIN, 2048)

    @property
    def zipf_row(self) -> Tensor:
        return zipf(self.vocab_size - SPECIAL).log().to(self.dtype)

    @functools.cached_property
    def on_zipf(self) -> tuple[Reveals, NDArray[np.int64], NDArray[np.float64]]:
        """With one row at every position: also how often each token came, and its probability."""
        row = self.zipf_row
        reveals = self.sample(row, 1024)
        return reveals, np.bincount(reveals.tokens.ravel(), minlength=len(row)), row.double().softmax(0).numpy()

    def sample(self, rows: MarkovChain | Tensor, count: int, batch: int = _BATCH, padding: int = 0) -> Reveals:
        """The budget's share of `count` sequences, in at least two runs."""
        count = max(4, self.scaled(count * self._share))
        batch = min(batch, math.ceil(count / 2))
        return self.runs(rows, math.ceil(count / batch), batch, padding)

    def runs(self, rows: MarkovChain | Tensor, count: int, batch: int, padding: int = 0) -> Reveals:
        runs = [self._run(rows, batch, padding)[0] for _ in range(count)]
        return Reveals(*map(np.stack, zip(*runs, strict=True)))

    def _run(self, rows: MarkovChain | Tensor, batch: int, padding: int) -> tuple[Reveals, int]:
        """One call of the function, and the number of calls that it made of the denoiser."""
        mask_id = max(self.vocab_size, _width(rows) + SPECIAL) - 1
        x = torch.full((batch, PROMPT + self.length), mask_id)
        x[:, 0] = mask_id - 1
        x[:, 1] = torch.arange(batch)
        x = pad(x, (padding, 0), value=-1)
        denoiser = _Denoiser(self, rows, mask_id)
        given = f"x of shape {list(x.shape)}" + (", padded on the left with -1" if padding else "")
        try:
            result = ids_from(lambda: self.function(denoiser, x.to(self.device, copy=True), mask_id), given, [x.shape])
        except _Endless:
            raise Broken(
                f"It was still calling the denoiser after {_MOST_CALLS:,} calls, so it may never end."
            ) from None
        tokens = result[:, -self.length :]
        if not denoiser.shown:
            raise Broken("It never called the denoiser.")
        if changed := int(((result != x) & (x >= 0) & (x != mask_id)).any(1).sum()):
            raise Broken(f"It changed the prompt of {changed} of {batch} sequences. Only masks may be written to.")
        if left := int((tokens == mask_id).sum()):
            raise Broken(f"It left {left:,} of {tokens.numel():,} masks in its result.")
        if padding and denoiser.saw_a_late_prompt:
            raise Broken("It showed padding to the denoiser as text. Keep its -1, or pass an attention mask.")
        reveals = _follow(denoiser.shown, tokens, mask_id, rows, self.dtype)
        if (reveals.steps < 0).any():
            raise Broken(
                "It filled in masks of a sequence that it had not yet shown, with its prompt, to the denoiser."
            )
        self.rewrites |= not np.array_equal(reveals.tokens, tokens)
        self.draws += tokens.numel()
        return reveals, len(denoiser.shown)


def _states(shown: list[Tensor], result: Tensor, mask_id: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The states that the sequences went through, in order, as (their numbers, their tokens)."""
    for states in shown:
        states = states[(states[:, 0] == mask_id - 1) & (states[:, 1] < len(result))]  # Guidance masks the prompt.
        numbers, tokens = states[:, 1], states[:, PROMPT:]
        if len(numbers.unique()) == len(numbers):
            yield numbers, tokens
            continue
        is_mask = tokens == mask_id
        came_true = (is_mask | (tokens == result[numbers])).all(1)  # Lookahead also shows drafts.
        for masks in is_mask.sum(1).unique().flip(0):
            chosen = came_true & (is_mask.sum(1) == masks)
            yield numbers[chosen], tokens[chosen]
    yield torch.arange(len(result)), result


def _follow(
    shown: list[Tensor], result: Tensor, mask_id: int, rows: MarkovChain | Tensor, dtype: torch.dtype
) -> Reveals:
    """One run's reveals. A token's step is -1 if no call came before it."""
    possible = _width(rows)
    state = torch.full_like(result, mask_id)
    tokens = state.clone()
    steps = torch.zeros_like(result)
    last_step = torch.full((len(result),), -1)
    logits = rows if isinstance(rows, Tensor) else torch.zeros(*result.shape, possible, dtype=torch.float64)
    for step, (numbers, after) in enumerate(_states(shown, result, mask_id)):
        if len(wrong := after[(after != mask_id) & ((after < 0) | (after >= possible))]):
            raise Broken(f"It wrote id {int(wrong[0]):,}, to which the denoiser gave no probability.")
        row, position = ((tokens[numbers] == mask_id) & (after != mask_id)).nonzero().T
        sequence = numbers[row]
        tokens[sequence, position] = after[row, position]
        steps[sequence, position] = last_step[sequence]
        if rows is CHAIN and len(row):
            logits[sequence, position] = CHAIN(state[numbers].clamp(max=possible))[row, position, :-1]
        state[numbers] = after
        last_step[numbers] = step

    def of_tokens(values: Tensor) -> Tensor:
        return values.expand(*tokens.shape, -1).gather(2, tokens[..., None])[..., 0]

    probs = logits.to(dtype).double().softmax(-1)
    scores = of_tokens(probs) - (probs**2).sum(-1)
    kl = of_tokens(logits).sum(1) - CHAIN.log_prob(result) if rows is CHAIN else 0
    calls = sum(torch.isin(torch.arange(len(result)), states[:, 1]) for states in shown)
    return Reveals(*map(np.asarray, (tokens, steps, scores, kl, calls)))


def _width(rows: MarkovChain | Tensor) -> int:
    """The number of ids that have a probability."""
    return len(rows) if isinstance(rows, Tensor) else rows.mask_id
