"""A small denoiser whose every row depends on all the tokens and on the time."""

import torch
from torch import nn

V = MASK = 7


class Mixer(nn.Module):
    """In float64. Negative ids are padding. `inputs` has the (x, t) of each call."""

    def __init__(self, seed=0, *, time_conditioning=True, vocabulary=V):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        shapes = [(vocabulary + 1, 6), (64, 6), (6, vocabulary)]
        self.tokens, self.places, self.head = (
            nn.Parameter(torch.randn(shape, dtype=torch.float64, generator=generator)) for shape in shapes
        )
        self.time_conditioning = time_conditioning
        self.inputs = []

    def forward(self, x, t):
        self.inputs.append((x.clone(), t.clone()))
        real = x >= 0
        places = self.places[(real.cumsum(1) - 1).clamp(min=0)]
        context = (self.tokens[x.clamp(min=0)] * places * real[..., None]).sum(1, keepdim=True)
        time = 3 * t.double()[:, None, None] * self.time_conditioning
        return (places + context / 3 + time).sin() @ self.head


class Gathering(Mixer):
    def logits_at(self, x, t, positions):
        return self(x, t)[torch.arange(len(x))[:, None], positions]


def gradient(total, model):
    return torch.cat([part.flatten() for part in torch.autograd.grad(total, list(model.parameters()))])


def saved_bytes(function):
    """The result, and how much it keeps for the backward pass."""
    sizes = []

    def note(tensor):
        sizes.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        return function(), sum(sizes)
