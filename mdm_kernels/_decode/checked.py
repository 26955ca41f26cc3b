"""Stands between a run and a user's sampler, as kernels trust their positions and later steps trust the state."""

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from mdm_kernels._core import checks, devices
from mdm_kernels._decode import trees
from mdm_kernels._decode.inputs import has_a_row_each
from mdm_kernels._decode.logits import Logits
from mdm_kernels._decode.sampler import Query, Sampler, Wrapper
from mdm_kernels._decode.state import State


def checked(sampler: Sampler, state: State, may_undo: bool) -> Sampler:
    """`may_undo` says that the run may go back to the carry of before a step."""
    if _is_ours(sampler.query) and _is_ours(sampler.update):
        return sampler
    for leaf in tree_leaves(state.carry):  # The arrays are those of our own samplers, for a subclass.
        if not (isinstance(leaf, np.ndarray | None) or has_a_row_each(leaf, len(state.key))):
            raise ValueError(f"the carry of {type(sampler).__name__} must hold tensors [B, ...] only, got {leaf!r}")
    return _Checked(sampler, may_undo)


def _is_ours(method: object) -> bool:
    return method.__module__.startswith("mdm_kernels.")


class _Checked(Wrapper):
    """The sampler may change what it is given in place, so it gets no tensor that is used again, but the tokens."""

    def __init__(self, sampler: Sampler, may_undo: bool) -> None:
        super().__init__(sampler)
        self._name = type(sampler).__name__
        self._may_undo = may_undo

    def query(self, state: State) -> Query:
        """On a GPU, where looking would be a host sync, wrong positions are left out."""
        if _is_ours(self.sampler.query):
            return self.sampler.query(state)
        state.forget()
        query = self.sampler.query(state)
        state.forget()
        positions = checks.integers("a query's positions", query.positions, state.key.device).contiguous()
        if positions.dim() != 2 or len(positions) != len(state.key) or not positions.shape[1]:
            raise ValueError(f"a query's positions must have shape [{len(state.key)}, n], got {list(positions.shape)}")
        may_ask = self.upcoming(state, 1)
        is_open = torch.zeros_like(state.tokens).scatter_add_(1, may_ask.clamp(min=0), (may_ask >= 0).long()).bool()
        inside = positions.clamp(0, is_open.shape[1] - 1)
        is_valid = is_open.gather(1, inside) & (inside == positions)
        if devices.can_look_at(positions) and (~is_valid & (positions != -1) & ~state.finished[:, None]).any():
            raise ValueError(
                f"{self._name} asked for a position that is not a mask of the current block. "
                "With remasks = True it may ask for any position of that block"
            )
        progress = None if query.progress is None else _by_sequence("progress", query.progress, torch.float64, state)
        return Query(positions.where(is_valid, -1), _by_sequence("t", query.t, torch.float32, state), progress)

    def update(self, state: State, logits: Logits) -> Tensor | None:
        carry = state.carry
        if self._may_undo:
            state.carry = trees.map_tensors(torch.clone, carry)
        logits.positions = logits.positions.clone()
        state.forget()
        ends = self.sampler.update(state, logits)
        state.forget()
        if carry is None and state.carry is not None:  # Sequences at different steps share one tensor.
            raise ValueError(f"{self._name} sets state.carry, so its init must return the first one")
        return None if ends is None else checks.flags("the result of update", ends, state.key.shape, state.key.device)

    def upcoming(self, state: State, steps: int) -> Tensor:
        """A query of the user's may ask for any position that it has a right to."""
        return self.sampler.upcoming(state, steps) if _is_ours(self.sampler.query) else super().upcoming(state, steps)


def _by_sequence(name: str, value: Tensor | float, dtype: torch.dtype, state: State) -> Tensor:
    """A copy [B], as the history keeps it."""
    values = checks.over_leading(f"a query's {name}", value, state.key.shape) if isinstance(value, Tensor) else value
    return torch.zeros_like(state.key, dtype=dtype).add_(values)
