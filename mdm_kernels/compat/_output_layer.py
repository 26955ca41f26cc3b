"""Runs another codebase's output layer on chosen positions alone, with no change to its model."""

import threading

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


def find(model: object, class_name: str) -> nn.Module | None:
    """The model's one layer of this class, which must treat each position apart."""
    layers = model.modules() if isinstance(model, nn.Module) else ()
    found = [layer for layer in layers if type(layer).__name__ == class_name]
    return found[0] if len(found) == 1 else None


def only_at(layer: nn.Module, positions: Tensor) -> RemovableHandle:
    """A context in which this thread's calls of `layer` get the hidden states at `positions` [B, K], and no others."""
    caller = threading.get_ident()

    def keep_positions(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if threading.get_ident() != caller:
            return inputs
        return (inputs[0].take_along_dim(positions[..., None], 1), *inputs[1:])

    return layer.register_forward_pre_hook(keep_positions)
