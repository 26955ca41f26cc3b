"""The RADD swaps, on stand-ins with the attributes of its `DiffusionSampler` and its model."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import mdm_kernels as mk
from mdm_kernels.compat import radd
from tests.compat.oracles import noise


class Fixed(nn.Module):
    def __init__(self, row):
        super().__init__()
        self.row, self.seen = row, []

    def logits(self, x):
        self.seen.append(x)
        return self.row.expand(*x.shape, -1)


class DDitFinalLayerWot(nn.Module):
    def forward(self, hidden):
        self.width = hidden.shape[1]
        return (hidden[..., None] * noise(3, 5)).sum(2)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.output_layer = DDitFinalLayerWot()

    def logits(self, x):
        return self.output_layer(noise(5, 3)[x].cumsum(1).sin())


class DiffusionSampler:
    from mdm_kernels.compat.radd import sample  # The line that the docs give.

    method, device, eps, update_cnt = "tweedie", torch.device("cpu"), 1e-5, 0

    def __init__(self, model, batch_dims, token_dim, strategy="direct", strategy_para=None):
        self.model, self.batch_dims, self.token_dim = model, batch_dims, token_dim
        self.strategy, self.strategy_para = strategy, strategy_para

    def get_update_rate(self, t, steps):
        return (1 - self.eps) / steps / t


def test_a_flat_tail_keeps_its_half_of_the_mass():
    """Scaled by the rates of 1,024 steps in float16, the tail's probabilities round to zero, and a third is left."""
    row = torch.zeros(50258, dtype=torch.float16).index_fill(0, torch.tensor([0, 50257]), math.log(50256))
    tokens = DiffusionSampler(Fixed(row), (3000, 1), 50258).sample(1024, seed=0)
    assert (tokens != 50257).all()
    mk.testing.assert_law((tokens > 0).long(), torch.stack([row[0].double().exp(), torch.tensor(50256.0)]))
    with pytest.raises(AssertionError):  # The planted fault.
        mk.testing.assert_law((tokens > 0).long(), torch.tensor([0.67, 0.33]))


@pytest.mark.parametrize(
    ("rate", "together"),
    [
        (lambda t: 0.6 * t, 0.6**2 + (0.4 * 0.4) ** 2 + (0.4 * 0.6) ** 2),  # At t = 1 and 2/3. The last takes the rest.
        (lambda t: 3.9 * (1 - t) + 0.2, 0.2**2 + 0.8**2),  # Euler's rate can pass 1.
        (lambda t: 0 * t, 1.0),
    ],
)
def test_masks_are_revealed_at_the_samplers_own_rates(rate, together):
    """A sequence of two tokens takes one model call if they come in the same step, and else two."""
    sampler = DiffusionSampler(Fixed(torch.zeros(3)), (4000, 2), 3)
    sampler.get_update_rate = lambda t, steps: rate(t)
    sampler.sample(3, seed=0)
    twice = (torch.arange(4000) < sampler.update_cnt - 4000).long()
    assert sampler.update_cnt == sum(map(len, sampler.model.seen))
    mk.testing.assert_law(twice, torch.tensor([together, 1 - together]))
    with pytest.raises(AssertionError):  # The planted fault: three equal steps.
        mk.testing.assert_law(twice, torch.tensor([1.0, 2.0]))


STRATEGIES = [
    ("direct", 0.1, [4, 3, 2, 1]),
    ("top_p", 0.75, [4, 3, 2, 0]),
    ("top_p", 1.5, [4, 3, 2, 1]),
    ("top_p", 0, [1, 0, 0, 0]),
    ("top_k", 2.9, [4, 3, 0, 0]),
]


@pytest.mark.parametrize(("strategy", "para", "law"), STRATEGIES)
def test_each_strategy_has_its_law_and_the_mask_takes_no_share(strategy, para, law):
    row, law = torch.tensor([4.0, 3, 2, 1, 50]).log(), torch.tensor(law).double()
    torch.manual_seed(0)
    whole_loop = DiffusionSampler(Fixed(row), (1000, 3), 5, strategy, para).sample(4)
    for tokens in (whole_loop, radd.sample_with_strategy(row[:-1].expand(3000, -1), strategy, para)):
        mk.testing.assert_law(tokens, law)
        with pytest.raises(AssertionError):  # The planted fault: the kept tokens are equally likely, or all are.
            mk.testing.assert_law(tokens, (law > 0).double() if law[1] else torch.ones(4))


@pytest.mark.parametrize(("strategy", "para"), [("top_k", 1), ("top_p", -1)])
def test_one_token_is_kept_among_ties(strategy, para):
    assert (radd.sample_with_strategy(torch.tensor([0.0, 2, 2]).expand(50, 3), strategy, para) == 1).all()


def test_no_rows_give_no_tokens():
    assert radd.sample_with_strategy(torch.zeros(0, 9), "top_p", 0.9).shape == (0,)


def test_given_tokens_stay_and_the_output_layer_sees_the_drawn_rows_alone():
    def project(x):
        return x.index_fill(1, torch.tensor([0, 5]), 2)

    model, wrapper = Network(), nn.Module()
    wrapper.module = model  # As DistributedDataParallel does.
    tokens = DiffusionSampler(wrapper, (3, 6), 5).sample(500, proj_fun=project, seed=0)
    assert (tokens[:, [0, 5]] == 2).all() and (tokens < 4).all()
    assert model.output_layer.width == 1 and not model.training
    whole_rows = SimpleNamespace(logits=model.logits, eval=model.eval)
    assert torch.equal(tokens, DiffusionSampler(whole_rows, (3, 6), 5).sample(500, project, seed=0))
    assert model.output_layer.width == 6


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"strategy": "min_p"}, ValueError, "strategy must be"),
        ({"strategy": "top_k", "strategy_para": 0.8}, ValueError, "the parameter of strategy 'top_k' must be"),
        ({"strategy": "top_p"}, TypeError, "the parameter of strategy 'top_p' must be a number"),
        ({"method": "heun"}, ValueError, "method must be"),
        ({"get_update_rate": lambda t, steps: t * math.nan}, ValueError, "get_update_rate gave NaN"),
        ({"model": nn.Identity()}, TypeError, "Identity has no 'logits'"),
        ({"model": Fixed(torch.full((5,), math.nan))}, ValueError, "holds NaN"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    sampler = DiffusionSampler(Network(), (1, 2), 5)
    vars(sampler).update(changes)
    with pytest.raises(error, match=message):
        sampler.sample(4)


def test_another_sampler_is_refused():
    with pytest.raises(TypeError, match="expected RADD's DiffusionSampler, but Network has no 'model'"):
        radd.sample(Network(), 4)
