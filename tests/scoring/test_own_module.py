"""The slips that are easy to make with a plain `nn.Module` as the denoiser."""

import warnings

import pytest
import torch

import mdm_kernels as mk

MASK = 5
X = torch.full((2, 4), MASK)


class Network(torch.nn.Module):
    def __init__(self, ids=MASK + 1):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Embedding(ids, MASK), torch.nn.Dropout(0.1))

    def forward(self, x, t):
        return self.layers(x)


def test_dropout_is_warned_of_only_where_it_breaks_a_promise():
    network = Network()
    options = {"mask_id": MASK, "seed": 0, "callback": lambda step: None, "progress": False}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        generation = mk.generate(network, X, **options)
        mk.generate(network.eval(), X, lookahead=2, **options)
        mk.replay(network, generation, **options)
    with pytest.warns(UserWarning, match="dropout is on, so lookahead") as from_generate:
        mk.generate(network.train(), X, lookahead=2, **options)
    with pytest.warns(UserWarning, match="dropout is on, so replay") as from_replay:
        mk.replay(network, generation, **options)
    assert from_generate[0].filename == from_replay[0].filename == __file__


def test_an_id_that_the_embedding_lacks_is_named():
    with pytest.raises(IndexError, match="embedding for mask_id=5"):
        mk.elbo(Network(ids=MASK), [[0, 1]], mask_id=MASK)
    with pytest.raises(IndexError, match="given padding, pad_id=-1"):
        mk.generate(Network(), [[MASK], [0, MASK]], mask_id=MASK)
    with pytest.raises(IndexError, match=r"^list index out of range$"):
        mk.generate(lambda x, t: [x][1], X, mask_id=MASK)


def test_steps_is_sent_to_the_sampler():
    with pytest.raises(TypeError, match="steps belongs to the sampler"):
        mk.generate(Network(), X, mask_id=MASK, steps=4)
