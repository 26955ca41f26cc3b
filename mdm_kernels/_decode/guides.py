"""A constraint fitted to some sequences: to their stop ids, their gaps and their bans. It lives on the host."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

from mdm_kernels._constraints.constraint import Constraint
from mdm_kernels._core import devices
from mdm_kernels._core.kernels import Automaton, Classes, Walk, Walked
from mdm_kernels._core.options import Settings
from mdm_kernels._core.params import without_repeats
from mdm_kernels._decode.blocks import Array
from mdm_kernels._decode.draws import host_backend
from mdm_kernels._decode.inputs import Inputs
from mdm_kernels._decode.stopping import gaps

Constraints = Constraint | Sequence[Constraint | None] | None


def _as_int32(values: Array) -> torch.Tensor:
    return torch.from_numpy(values.astype(np.int32))


class _Ending:
    """A constraint with two more classes: the tokens that it does not know, and the stop ids.

    A stop id leads from an accepting state to a new last one, which takes anything, as a run erases what follows.
    """

    def __init__(self, constraint: Constraint, stop: tuple[int, ...]) -> None:
        targets, accepting, columns = constraint.table
        self.unknown = targets.shape[1]
        self.labels = np.full(max([len(columns) - 1, *stop]) + 2, self.unknown)  # The last serves all later ids.
        self.labels[: len(columns)] = np.where(columns < 0, self.unknown, columns)
        self.labels[list(stop)] = self.unknown + 1
        self.accepting = np.append(accepting, True)
        self.targets = np.pad(targets, ((0, 1), (0, 2)), constant_values=-1)
        self.targets[-1] = len(targets)
        self.targets[self.accepting, -1] = len(targets) if stop else -1
        has_edge = self.targets >= 0
        self.automaton = Automaton(
            starts=_as_int32(np.append(0, has_edge.sum(1).cumsum())),
            classes=_as_int32(has_edge.nonzero()[1]),
            targets=_as_int32(self.targets[has_edge]),
            accepting=torch.from_numpy(self.accepting),
        )
        self.classes = functools.cache(self._classes)

    def _classes(self, vocabulary: int, device: torch.device) -> Classes:
        labels = self.labels.take(np.arange(vocabulary), mode="clip")
        starts = np.append(0, np.bincount(labels, minlength=self.unknown + 2).cumsum())
        members = _as_int32(labels.argsort(kind="stable"))
        return Classes(members.to(device), _as_int32(starts).to(device), len(starts) - 1)

    def lengths(self, through: int) -> list[int]:
        """The lengths that it accepts, up to this one or else up to the least."""
        lengths = []
        states = np.zeros(1, dtype=int)
        for length in range(through + len(self.targets)):
            if self.accepting[states].any():
                lengths.append(length)
            if lengths and length >= through:
                break
            states = np.setdiff1d(self.targets[states], [-1])
        return lengths


_ending = functools.lru_cache(maxsize=8)(_Ending)


class Guide:
    """It walks the automaton over any of the sequences that it was made for, which it knows by their numbers."""

    def __init__(
        self, constraint: Constraint, stop: Sequence[int], settings: Settings, is_read: Array, may_stop: Array
    ) -> None:
        """The last two are bool [B, L]: the positions that the automaton reads, and those that may hold a stop id."""
        if settings.params.noise_floor:
            raise ValueError("a constrained draw is exact, so it contradicts gumbel_cap")
        self._ending = ending = _ending(constraint, tuple(stop))
        self.classes = ending.classes
        self.length = is_read.shape[1]
        self._backend = host_backend(settings)
        self._is_read = is_read
        self._may_stop = may_stop
        flags = _drawable(settings, len(ending.labels) - 1)
        count = math.prod(flags.shape[:2])
        #: Rows of 0 for the classes that have a token to draw, and -inf. The second half has no stop id.
        self._possible = np.full((2 * count, ending.unknown + 2), -np.inf)
        for number, row in enumerate(flags.reshape(count, -1)):
            self._possible[number][ending.labels[:-1][row]] = 0
        self._possible[count:, :-1] = self._possible[:count, :-1]
        self._rows = np.arange(count).reshape(flags.shape[:2]) + count * ~may_stop

    def class_of(self, tokens: Array) -> Array:
        return self._ending.labels.take(tokens, mode="clip")

    def walk(
        self,
        numbers: Array,
        tokens: Array,
        is_open: Array,
        is_drawn: Array,
        weights: Array | None = None,
        greedy: Array | None = None,
        uniforms: Array | None = None,
    ) -> Walked:
        """For these of its sequences. Each drawn position has a row of `weights`, and open ones must stay possible."""
        count = 0 if weights is None else len(weights)
        own = self._rows[numbers]
        rows = np.where(is_open, count + own, -1)
        rows[is_drawn] = np.arange(count)
        classes = self.class_of(tokens)
        classes[(classes > self._ending.unknown) & ~self._may_stop[numbers]] = self._ending.unknown
        parts = [
            self._possible if weights is None else np.vstack([weights + self._possible[own[is_drawn]], self._possible]),
            rows,
            np.where(self._is_read[numbers] & (rows < 0), classes, -1),
            (is_drawn * np.arange(1, self.length + 1)).max(1, initial=0),
            np.zeros(len(numbers), dtype=bool) if greedy is None else greedy,
        ]
        if uniforms is not None:
            parts.append(np.pad(uniforms, (0, len(self._possible))))
        return self._backend.walk(self._ending.automaton, Walk(*(torch.from_numpy(part.copy()) for part in parts)))

    def is_possible(self, numbers: Array, tokens: Array, is_open: Array) -> Array:
        return self.walk(numbers, tokens, is_open, np.zeros_like(is_open)).log_z.numpy() == 0

    def check(self, numbers: Array, tokens: Array, is_open: Array) -> None:
        """Raise for the first sequence that nothing can complete."""
        failed = np.flatnonzero(~self.is_possible(numbers, tokens, is_open))[:1]
        if not len(failed):
            return
        number = numbers[failed]
        is_read = self._is_read[number]
        length = is_read.sum()
        if self.is_possible(number, tokens[failed], is_read)[0]:
            raise ValueError(f"the given tokens of sequence {number[0]} contradict its constraint")
        lengths = self._ending.lengths(length)
        if length in lengths:
            raise ValueError(f"allowed, exclude and bias leave sequence {number[0]} no tokens that meet its constraint")
        cause = f"no {length} tokens can meet the constraint of sequence {number[0]}: the least length is {lengths[0]}"
        if lengths[0] < length:
            nearest = max(shorter for shorter in lengths if shorter < length)
            cause += f". With no stop id the text must fill every mask, so try {nearest} masks"
        raise ValueError(cause)


Guides = list[tuple[Guide, int] | None]
"""For each sequence of a run, its guide and its number there."""


def _drawable(settings: Settings, size: int) -> Array:
    """bool [B or 1, L or 1, size]. V is not known before the first model call, so masks may be wider or narrower."""
    flags = np.ones((1, 1, size), dtype=bool)
    flags[..., [token for token in settings.params.exclude if token < size]] = False
    masks = []
    if settings.bias is not None:
        masks.append(devices.download(without_repeats(settings.bias) != -math.inf))
    if settings.params.allowed is not None:
        mask = devices.download(without_repeats(settings.params.allowed)).copy()
        masks.append(mask if mask.dtype == bool else np.unpackbits(mask.view(np.uint8), 2, bitorder="little") > 0)
    for mask in masks:
        flags = flags & (mask if mask.shape[2] == 1 else np.pad(mask, ((0, 0), (0, 0), (0, size)))[..., :size])
    return flags


def guides_for(given: Constraints, inputs: Inputs, stop: Sequence[int], settings: Settings, mask_id: int) -> Guides:
    """A sequence that nothing can complete raises."""
    size = len(inputs.tokens)
    guides: Guides = [None] * size
    each = list(given) if isinstance(given, list | tuple) else [given] * size
    if len(each) != size or not all(isinstance(one, Constraint | None) for one in each):
        raise TypeError(f"constraint must be a Constraint, or a list with one or None for each of {size} sequences")
    tokens = inputs.tokens.numpy()
    is_mask = tokens == mask_id
    is_read = (is_mask.cumsum(1) > 0) & (is_mask[:, ::-1].cumsum(1)[:, ::-1] > 0) & ~inputs.padding.numpy()
    settings = settings._replace(params=settings.params._replace(exclude=(*settings.params.exclude, mask_id)))
    for constraint in filter(None, dict.fromkeys(each)):
        guide = Guide(constraint, stop, settings, is_read, gaps(inputs, mask_id).numpy() == 0)  # type: ignore[arg-type]
        numbers = np.flatnonzero(np.array([one is constraint for one in each]) & is_mask.any(1))
        guide.check(numbers, tokens[numbers], is_mask[numbers])
        for number in numbers.tolist():
            guides[number] = (guide, number)
    return guides
