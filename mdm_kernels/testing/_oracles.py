"""Denoisers that know their distribution exactly, so that any error in what a sampler writes is the sampler's."""

import abc
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mdm_kernels._core import checks
from mdm_kernels.testing._statistics import as_probs

_MOST_CONTEXTS = 2**26


def without_padding(
    x: Tensor, attention_mask: Tensor | None, mask_id: int, length: int | None
) -> tuple[Tensor, Tensor]:
    """The real tokens of x, followed by masks up to `length`; and the column that each position of x went to."""
    x = checks.sequences(x).cpu()
    is_real = x >= 0 if attention_mask is None else (x >= 0) & (attention_mask.cpu() != 0)
    x = x.masked_fill(~is_real, mask_id)
    length = length or x.shape[1]
    if (is_real.sum(1) > length).any() or (x > mask_id).any():
        raise ValueError(f"x must be [B, at most {length}] with ids up to the mask, {mask_id}")
    context = x.gather(1, (~is_real).byte().argsort(dim=1, stable=True))
    return pad(context, (0, length - x.shape[1]), value=mask_id), (is_real.cumsum(1) - 1).clamp(min=0)


def as_output(logits: Any) -> Any:
    """A plain tensor that also serves as a Hugging Face model's output."""
    logits.logits = logits.detach()  # The tensor itself would make a cycle, and outlive the step.
    return logits


class Oracle(abc.ABC):
    """A distribution over sequences of the ids below `mask_id`, and its exact denoiser.

    `oracle(x, t)` gives float64 log-probabilities [B, L, V], with a one-hot row at each known position. It can also be
    called as a Hugging Face model: `oracle(input_ids, attention_mask=...).logits`. Padding is skipped, whether it is a
    negative id or a 0 in the attention mask.
    """

    mask_id: int
    length: int | None = None
    """The length of its sequences, or None for any. Positions past the end of a shorter x count as masks."""
    device = torch.device("cpu")
    time_conditioning = False

    def __call__(self, input_ids: Tensor, t: object = None, *, attention_mask: Tensor | None = None, **_: Any) -> Any:
        context, columns = self._without_padding(input_ids, attention_mask)
        weights = self._weights(context)
        known = context[..., None] == torch.arange(weights.shape[-1])
        weights = torch.where(context[..., None] == self.mask_id, weights / weights.sum(-1, keepdim=True), known)
        return as_output(weights[torch.arange(len(context))[:, None], columns].log().to(input_ids.device))

    def log_prob(self, x: Tensor) -> Tensor:
        """The true log-probability of each sequence of x [B, L], as float64 [B]. Masks are summed out."""
        return self._log_prob(self._without_padding(x, None)[0]).to(x.device)

    def sample(self, count: int, length: int | None = None, *, seed: int | None = None) -> Tensor:
        """Exact samples [count, length], made with none of this library's samplers."""
        length = checks.integer("length", length or self.length, 1, self.length or 2**31)
        random = np.random.default_rng(int(torch.randint(2**62, ())) if seed is None else seed)
        return self._sample(checks.integer("count", count, 1), length, random)[:, :length]

    def _without_padding(self, x: Tensor, attention_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        return without_padding(x, attention_mask, self.mask_id, self.length)

    @abc.abstractmethod
    def _weights(self, context: Tensor) -> Tensor:
        """[B, L, V], at any scale. Only the rows of masks count."""

    @abc.abstractmethod
    def _log_prob(self, context: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def _sample(self, count: int, length: int, random: np.random.Generator) -> Tensor: ...


class MarkovChain(Oracle):
    """An oracle for sequences of any length, in which each token depends on the one before.

    Args:
        transitions: weights [K, K], at any scale: row a is for the token after a. The mask id is K, and V is K + 1.
        start: weights [K] of the first token. By default they are equal.

    Parallel decoding can reveal two tokens that no path joins. The masks between them then follow the left one.

    >>> MarkovChain([[3, 1], [0, 1]])(torch.tensor([[0, 2]]))[0, 1].exp()
    tensor([0.7500, 0.2500, 0.0000], dtype=torch.float64)
    """

    def __init__(self, transitions: Any, start: Any = None) -> None:
        weights = as_probs("transitions", transitions)
        self.mask_id = len(weights)
        self.start = as_probs("start", torch.ones(self.mask_id) if start is None else start)
        if weights.shape != (self.mask_id,) * 2 or self.start.shape != (self.mask_id,) or not weights.sum(1).all():
            raise ValueError("transitions must be [K, K] with some weight in each row, and start must be [K]")
        self.transitions = weights / weights.sum(1, keepdim=True)

    @classmethod
    def counting(cls, size: int = 16) -> "MarkovChain":
        """The chain that `audit_loop` uses. It counts up modulo `size`, by a step of k with weight 1 / k^2."""
        ids = torch.arange(checks.integer("size", size, 2, 2**12), dtype=torch.float64)
        return cls(((ids - ids[:, None] - 1) % size + 1) ** -2)

    def _weights(self, context: Tensor) -> Tensor:
        forward = self._from_the_left(context, self.transitions, self.start)
        both = forward * self._from_the_left(context.flip(1), self.transitions.T, torch.ones_like(self.start)).flip(1)
        return pad(torch.where(both.sum(-1, keepdim=True) > 0, both, forward), (0, 1))

    def _log_prob(self, context: Tensor) -> Tensor:
        forward = pad(self._from_the_left(context, self.transitions, self.start), (0, 1), value=1)
        return forward.gather(2, context[..., None]).log().sum((1, 2))

    def _from_the_left(self, context: Tensor, matrix: Tensor, start: Tensor) -> Tensor:
        """[B, L, K]: the nearest known token before each position, or else `start`, carried there by `matrix`."""
        positions = torch.arange(context.shape[1])
        before = pad(context, (1, -1), value=self.mask_id)
        nearest = (positions * (before != self.mask_id)).cummax(1).values
        width = self.mask_id + 1
        pairs, which = ((positions - nearest) * width + before.gather(1, nearest)).unique(return_inverse=True)
        rows = torch.cat([matrix, start[None]])[pairs % width]
        distances = pairs // width
        while distances.any():  # One pass for each bit of the longest gap.
            rows = torch.where(distances[:, None] % 2 == 1, rows @ matrix, rows)
            matrix = matrix @ matrix
            distances = distances // 2
        return rows[which]

    def _sample(self, count: int, length: int, random: np.random.Generator) -> Tensor:
        columns = [random.choice(self.mask_id, count, p=self.start.numpy())]
        for _ in range(length - 1):
            columns.append(random.multinomial(1, self.transitions.numpy()[columns[-1]]).argmax(1))
        return torch.from_numpy(np.stack(columns, 1))


class SequenceList(Oracle):
    """An oracle that draws one of a list of sequences. It is the denoiser that training on them tends to.

    Args:
        sequences: ids [N, L]. A sequence that is listed twice is twice as likely. The mask id is the largest id
            plus 1, and is the last of the V columns.

    Parallel decoding can reach a state that fits no sequence. Its masks then follow those that agree with it most.

    >>> SequenceList([[0, 0], [1, 1], [1, 1]]).log_prob(torch.tensor([[1, 1], [0, 1]])).exp()
    tensor([0.6667, 0.0000], dtype=torch.float64)
    """

    def __init__(self, sequences: Any) -> None:
        self.sequences = checks.integers("sequences", torch.as_tensor(sequences)).cpu()
        if self.sequences.dim() != 2 or not self.sequences.numel() or self.sequences.min() < 0:
            raise ValueError("sequences must be ids >= 0 of shape [N, L], and not empty")
        self.mask_id = int(self.sequences.max()) + 1
        self.length = self.sequences.shape[1]

    @classmethod
    def sudoku(cls) -> "SequenceList":
        """The 288 Sudokus of 4 x 4, row by row, with the digits 0 to 3."""
        rows = list(itertools.permutations(range(4)))
        bands = [top + low for top in rows for low in rows if {*top[:2]} == {*low[2:]}]
        grids = (top + low for top in bands for low in bands)
        return cls([grid for grid in grids if all(len({*grid[column::4]}) == 4 for column in range(4))])

    def _agreement(self, context: Tensor) -> Tensor:
        """[B, N]: at how many positions each listed sequence has the context's token."""
        differing = torch.cdist(context.double(), self.sequences.double(), p=0)
        return context.shape[1] - differing

    def _weights(self, context: Tensor) -> Tensor:
        agreement = self._agreement(context)
        is_best = (agreement == agreement.amax(1, keepdim=True)).double()
        zeros = is_best.new_zeros(len(context), self.mask_id + 1)
        return torch.stack([zeros.index_add(1, listed, is_best) for listed in self.sequences.T], 1)

    def _log_prob(self, context: Tensor) -> Tensor:
        return (self._agreement(context) == (context != self.mask_id).sum(1, keepdim=True)).double().mean(1).log()

    def _sample(self, count: int, length: int, random: np.random.Generator) -> Tensor:
        return self.sequences[random.integers(len(self.sequences), size=count)]


class IdealDenoiser(Oracle):
    """An oracle for a small distribution that is given as a table.

    Args:
        joint: weights of shape [K] * L, at any scale. The mask id is K, and so is V.

    In a context of probability zero, which parallel decoding can reach, a mask gets its position's marginal
    distribution. A negative id counts as a mask.

    >>> denoiser = IdealDenoiser(torch.tensor([[3.0, 1.0], [0.0, 4.0]]))
    >>> denoiser(torch.tensor([[0, 2]]))[0, 1].exp()
    tensor([0.7500, 0.2500], dtype=torch.float64)
    """

    def __init__(self, joint: Tensor) -> None:
        self.joint = as_probs("joint", joint)
        if len(set(self.joint.shape)) != 1:
            raise ValueError(f"joint must have shape [K] * L, got {list(self.joint.shape)}")
        self.mask_id, self.length = len(self.joint), self.joint.dim()
        if (self.mask_id + 1) ** self.length > _MOST_CONTEXTS:
            raise ValueError(f"joint has (K + 1)^L = {self.mask_id + 1}^{self.length} contexts, and the most is 2^26")
        table = self.joint
        for dim in range(self.length):  # Index K of a dimension sums that position out.
            table = torch.cat([table, table.sum(dim, keepdim=True)], dim)
        self._chances = table.reshape(-1)
        self._strides = (self.mask_id + 1) ** torch.arange(self.length - 1, -1, -1)
        self._marginals = self._filled_in(torch.full((1, self.length), self.mask_id))

    def _without_padding(self, x: Tensor, attention_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        return super()._without_padding(x.masked_fill(x < 0, self.mask_id), attention_mask)

    def _weights(self, context: Tensor) -> Tensor:
        weights = self._filled_in(context)
        return torch.where(weights.sum(-1, keepdim=True) > 0, weights, self._marginals)

    def _filled_in(self, context: Tensor) -> Tensor:
        """[B, L, K]: the chance of each context with each position set to each token."""
        index = (context @ self._strides)[:, None, None]
        return self._chances[index + (torch.arange(self.mask_id) - context[..., None]) * self._strides[:, None]]

    def _log_prob(self, context: Tensor) -> Tensor:
        return self._chances[context @ self._strides].log()

    def _sample(self, count: int, length: int, random: np.random.Generator) -> Tensor:
        flat = random.choice(self.joint.numel(), count, p=self.joint.flatten().numpy())
        return torch.from_numpy(np.stack(np.unravel_index(flat, self.joint.shape), 1))
