"""How many states of each sequence a model call gets under lookahead."""

import numpy as np

from mdm_kernels._core import checks
from mdm_kernels._decode.blocks import Array

_MOST = 64
_MOST_FOR_AUTO = 16
_GAIN_NEEDED = 1.03  # A wider chain must beat a narrower by this much, as times are noisy.
_RETRY_AFTER = 32  # Calls without a draft, after which one is tried again: they get better as a text fills in.


class Width:
    """With "auto" it doubles for as long as that gives more steps in a second. Any choice gives the same tokens."""

    def __init__(self, lookahead: object) -> None:
        self.is_auto = isinstance(lookahead, str)
        if self.is_auto:
            checks.one_of("lookahead", lookahead, "auto")
        self.current = 1 if self.is_auto else checks.integer("lookahead", lookahead, 1, _MOST)
        self._seconds: dict[int, list[float]] = {}  # The latest few, by width.
        self._sequences = 0  # That they were measured with.
        self._tried = 1.0  # Drafts, with a memory that fades,
        self._kept = 0.9  # and those of them that were right.
        self._calls_without_drafts = 0

    def record(self, states: Array, steps: Array, seconds: float) -> None:
        """A call took so long. It had that many `states` of each sequence, which then took that many `steps`."""
        if not self.is_auto:
            return
        self._calls_without_drafts += 1
        if tried := np.minimum(steps, states - 1).clip(min=0).sum():
            self._tried = 0.95 * self._tried + tried
            self._kept = 0.95 * self._kept + (steps - 1).clip(min=0).sum()
            self._calls_without_drafts = 0
        sequences = int(np.count_nonzero(states))
        if not 0.7 * self._sequences < sequences <= self._sequences:
            self._sequences = sequences  # The first call, which warms up, or a batch of another size.
            self._seconds.clear()
            self.current = 1
            return
        width = int(states.max())
        self._seconds[width] = [*self._seconds.get(width, [])[-2:], seconds]
        self.current = self._best_width()

    def _best_width(self) -> int:
        if 1 not in self._seconds:
            return 1
        if len(self._seconds) == 1:
            return 2
        could_pay = 2 / self._expected_seconds(2) > _GAIN_NEEDED / self._expected_seconds(1)
        if could_pay and self._calls_without_drafts >= _RETRY_AFTER:
            return 2
        chance = self._kept / self._tried
        best, best_rate = 1, 1 / self._expected_seconds(1)
        width = 2
        while width <= min(_MOST_FOR_AUTO, 2 * max(self._seconds)):
            rate = sum(chance**depth for depth in range(width)) / self._expected_seconds(width)
            if rate > best_rate * _GAIN_NEEDED:
                best, best_rate = width, rate
            width *= 2
        return best

    def _expected_seconds(self, width: int) -> float:
        """What was measured, or else the line through the two nearest measurements."""
        if width in self._seconds:
            return min(self._seconds[width])
        low, high = sorted(sorted(self._seconds, key=lambda measured: abs(measured - width))[:2])
        slope = max(0.0, (min(self._seconds[high]) - min(self._seconds[low])) / (high - low))
        return max(min(self._seconds[low]), min(self._seconds[high]) + slope * (width - high))
