"""SEDD's loop, against the law of its chain, which is enumerated for two positions."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch

from mdm_kernels.compat.sedd import get_pc_sampler
from mdm_kernels.testing import assert_law
from tests.compat.oracles import noise

V = MASK = 2
RUNS, STEPS, EPS = 20_000, 3, 0.1
GRAPH = SimpleNamespace(absorb=True, dim=V + 1, sample_limit=lambda *shape: torch.full(shape, MASK))


def geometric(t):
    sigma = 0.05 * 40**t
    return sigma, sigma * math.log(40)


class Scores(torch.nn.Module):
    """They follow the other position and the noise, and do not sum to what a masked model's would."""

    def __init__(self):
        super().__init__()
        self.table, self.sigmas = noise(V + 1, 2, V + 1) / 2 - 1.5, []

    def forward(self, x, sigma):
        assert not self.training and not torch.is_grad_enabled()
        assert sigma.shape == x.shape[:1] and sigma.dtype == torch.float32
        self.sigmas.append(float(sigma[0]))
        return (self.table[x.flip(1), torch.arange(2)] - sigma.log()[:, None, None]).scatter(-1, x[..., None], 0)


@torch.no_grad()
def chain_law(predictor, denoise):
    model, times = Scores().eval(), torch.linspace(1, EPS, STEPS + 1, dtype=torch.float64)
    sigmas, rates = geometric(times)
    factors = (times[0] - times[1]) * rates[:-1] if predictor == "euler" else sigmas.diff().neg().expm1()
    law = torch.zeros(V + 1, V + 1, dtype=torch.float64)
    law[MASK, MASK] = 1
    for sigma, factor in zip(sigmas, [*factors, 1e30] if denoise else factors, strict=False):
        after = torch.zeros_like(law)
        for state in itertools.product(range(V + 1), repeat=2):
            x = torch.tensor([state])
            weights = factor * model(x, sigma[None].float())[0].double().exp()
            weights[:, MASK] = (1 - weights[:, :V].sum(1)).clamp(min=0)
            weights = torch.where(x.T == MASK, weights / weights.sum(1, keepdim=True), torch.eye(V + 1)[x[0]])
            after += law[state] * torch.outer(*weights)
        law = after
    return law


@pytest.mark.parametrize("denoise", [False, True])
@pytest.mark.parametrize(("predictor", "other"), [("euler", "analytic"), ("analytic", "euler")])
def test_the_loop_has_the_chains_law(predictor, other, denoise):
    torch.manual_seed(0)
    model = Scores()
    tokens = get_pc_sampler(GRAPH, geometric, (RUNS, 2), predictor, STEPS, denoise, EPS)(model)
    assert model.sigmas == geometric(torch.linspace(1, EPS, STEPS + 1))[0].tolist()[: STEPS + denoise]
    assert_law(tokens, chain_law(predictor, denoise))
    with pytest.raises(AssertionError):
        assert_law(tokens, chain_law(other, denoise))


def test_one_seed_gives_each_step_its_own_bits():
    sampler = get_pc_sampler(GRAPH, geometric, (RUNS, 2), "euler", STEPS, False, EPS, seed=1)
    tokens = sampler(Scores())
    assert_law(tokens, chain_law("euler", False))
    assert torch.equal(sampler(Scores()), tokens)


def test_with_no_predictor_only_the_last_call_is_made_and_sees_the_given_tokens():
    def prompt(x):
        x[:, 0] = 1
        return x

    model = Scores()
    tokens = get_pc_sampler(GRAPH, geometric, (RUNS, 2), "none", STEPS, proj_fun=prompt, seed=1)(model)
    assert len(model.sigmas) == 1 and (tokens[:, 0] == 1).all()
    assert_law(tokens[:, 1], model.table[1, 1, :V].exp())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"graph": SimpleNamespace(absorb=False)}, "only the absorbing graph"),
        ({"predictor": "mine"}, "predictor must be"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"eps": 2}, "eps must be in"),
        ({"noise": lambda t: (1 - t, -torch.ones_like(t))}, "rises with t"),
    ],
)
def test_what_it_cannot_honour_is_refused(change, message):
    arguments = {"graph": GRAPH, "noise": geometric, "batch_dims": (1, 2), "predictor": "euler", "steps": 2}
    with pytest.raises(ValueError, match=message):
        get_pc_sampler(**arguments | change)(Scores())
