"""A whole step, model included, captured once in a CUDA graph and then replayed."""

from collections.abc import Callable

import torch
from torch import Tensor

from mdm_kernels._decode import trees
from mdm_kernels._decode.record import Steps
from mdm_kernels._decode.state import State

#: Steps that run eagerly first. They load kernels, fit the options, and bring every tensor to its lasting shape.
_WARM_UP = 2


class Graph:
    """Shapes are fixed, so finished sequences stay in the denoiser's batch."""

    def __init__(self, step: Callable[[State, Steps], object]) -> None:
        self._step = step
        self._calls = 0

    def step(self, state: State, history: Steps) -> State:
        """Returns the state to go on with."""
        self._calls += 1
        if self._calls <= _WARM_UP:
            self._step_unfinished(state, history)
            return state
        if self._calls == _WARM_UP + 1:
            self._capture(state)
        self._graph.replay()
        history += trees.map_tensors(torch.clone, self._entries)
        return state.replaced(self._leaves)

    def _step_unfinished(self, state: State, history: Steps) -> None:
        state.clock = state.clocks
        state.active = ~state.finished
        self._step(state, history)

    def _capture(self, state: State) -> None:
        """The graph reads `_leaves`, and ends by writing the next state over them."""
        self._leaves = trees.map_tensors(torch.clone, state.leaves())
        state = state.replaced(self._leaves)
        entries: Steps = []
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(state.tokens.device), torch.cuda.graph(self._graph):
            self._step_unfinished(state, entries)
            self._entries = trees.map_tensors(torch.clone, entries)
            results = trees.map_tensors(_apart_from, self._leaves, state.leaves())
            trees.map_tensors(_overwrite, self._leaves, results)


def _apart_from(old: Tensor, new: Tensor) -> Tensor:
    """A new leaf may be a view of an old one, which is about to be overwritten."""
    return old if new is old else new.clone()


def _overwrite(old: Tensor, new: Tensor) -> Tensor:
    return old if new is old else old.copy_(new)
