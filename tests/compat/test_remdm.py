"""`mdlm.sample` under each setting of ReMDM's `config.sampling`, against the exact law of a chain of two tokens."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import mdm_kernels as mk
from mdm_kernels.compat import mdlm
from tests.compat.oracles import noise
from tests.compat.test_mdlm import Diffusion

MASK, STEPS = 3, 6
TABLE = noise(4, 4, 2, 4, seed=3).double() * 1.5  # The logits of both positions, for each pair of tokens.
LOOP = {"sampler": "remdm-loop", "eta": 0.3, "t_on": 0.7, "t_off": 0.3, "alpha_on": 0.6}
REMASKING = [
    {"sampler": "remdm-cap", "eta": 0.4},
    {"sampler": "remdm-rescale", "eta": 0.7},
    {"sampler": "remdm-conf"},
    {"sampler": "forward-backward"},
    {"dfm": True},
    LOOP,
    {**LOOP, "t_off": 0},
]


class Table(nn.Module):
    """Logits that depend on both tokens, and grow with the noise level."""

    def __init__(self, table):
        super().__init__()
        self.table, self.calls = nn.Parameter(table), 0

    def forward(self, x, sigma):
        self.calls += 1
        return self.table[x[:, 0], x[:, 1]] * (1 + sigma[:, None, None] / 4)


def module_with(table=TABLE, batch=20000, **sampling):
    module = Diffusion(time_conditioning=True, batch=batch, length=2)
    module.backbone, module.mask_index = Table(table), MASK
    module.config.sampling = SimpleNamespace(**{"steps": STEPS, "predictor": "ddpm_cache", **sampling})
    return module


def steps_of(sampler="mdlm", dfm=False, eta=0, t_on=0, t_off=0, alpha_on=0):
    """The time, the chance of staying masked and the chance of remasking at each step, and the time at the end."""
    t, dt, steps = 1.0, (1 - 1e-5) / STEPS, []
    while t > dt if dfm else len(steps) < STEPS:
        h, most = dt, min(1, (t - dt) / max(1 - t, 1e-30))
        if dfm:
            b = 10 * t**0.25 * (1 - t) ** 0.25
            h = min(1 / STEPS, t * (1 - t) / (1 - t + b)) if b else 1 / STEPS
            stay, again = 1 - (1 + b) * h / t, b and b * h / (1 - t)
        elif sampler == "remdm-loop" and t > t_on:
            stay, again = (1 - t_on - (1 - t + dt) * alpha_on) / (1 - t_on - (1 - t) * alpha_on), 0
        elif sampler == "remdm-loop" and t > t_off:
            stay, again = (1 - alpha_on - alpha_on * eta) / (1 - alpha_on), eta
        elif sampler == "remdm-conf":
            stay, again = (t - dt) / t, most
        else:
            rules = {"remdm-cap": min(eta, most), "remdm-rescale": eta * most, "forward-backward": dt / max(1 - t, dt)}
            again = rules.get(sampler, 0)
            stay = (t - dt - again * (1 - t)) / t
        steps.append((t, max(stay, 0), again))
        t -= h
    return steps, t


def predictions(x, t, nucleus_p):
    sigma = -torch.tensor(1 - 0.999 * t).log()
    p = (TABLE[x][:, :MASK] * (1 + sigma / 4)).softmax(1)
    through = (p[:, None] * (p[:, None] >= p[..., None])).sum(2)
    p = p * ((through <= nucleus_p + 1e-12) | (p == p.amax(1, keepdim=True)))
    return (p / p.sum(1, keepdim=True)).tolist()


def exact_law(nucleus_p=1, noise_removal=True, **settings):
    """A state holds each position's token, and for "remdm-conf" the probability that it was drawn with."""
    by_confidence = settings.get("sampler") == "remdm-conf"
    steps, end = steps_of(**settings)
    states = {((MASK, 0.0), (MASK, 0.0)): 1.0}
    for t, stay, again in steps:
        after = {}
        for state, chance in states.items():
            rows = predictions(tuple(token for token, _ in state), t, nucleus_p)
            weights = [math.exp(-p) * (token != MASK) for token, p in state]
            moves = []
            for held, row, weight in zip(state, rows, weights, strict=True):
                if held[0] == MASK:
                    drawn = [((token, p * by_confidence), (1 - stay) * p) for token, p in enumerate(row) if p]
                    moves.append([(held, stay), *drawn])
                else:
                    hide = again * (weight / sum(weights) if by_confidence else 1)
                    moves.append([(held, 1 - hide), ((MASK, 0.0), hide)])
            for (left, p), (right, q) in itertools.product(*moves):
                after[left, right] = after.get((left, right), 0) + chance * p * q
        states = after
    law = torch.zeros(4, 4, dtype=torch.float64)
    for state, chance in states.items():
        x = tuple(token for token, _ in state)
        if noise_removal:
            rows = predictions(x, end, 1)
            x = tuple(row.index(max(row)) if token == MASK else token for token, row in zip(x, rows, strict=True))
        law[x] += chance
    return law.clamp(min=0)


@pytest.mark.parametrize("extra", [{}, {"nucleus_p": 0.9, "noise_removal": False}])
@pytest.mark.parametrize("settings", REMASKING, ids=lambda settings: "-".join(map(str, settings.values())))
def test_each_remasking_sampler_has_its_law(settings, extra):
    tokens = module_with(**settings, **extra)._sample(seed=0)
    mk.testing.assert_law(tokens, exact_law(**settings, **extra))
    with pytest.raises(AssertionError):  # The planted fault: no remasking.
        mk.testing.assert_law(tokens, exact_law(**extra))


def test_remasking_by_confidence_spares_the_likelier_token():
    """Position 0 is certain, and position 1 has three equal tokens. The last of three steps shows which is masked."""
    table = torch.tensor([[30.0, 0, 0, 0], [0, 0, 0, 0]]).expand(4, 4, 2, 4)
    module, seen = module_with(table, sampler="remdm-conf", steps=3), []
    module.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][(inputs[1] - 0.4).abs() < 0.1]))
    module._sample(seed=0)

    def law(first_share):
        """In ninths. One ninth of the sequences had both tokens to share the second step's remasking."""
        a, b = first_share, 1 - first_share
        return torch.tensor([[0, 2 + b * b], [2 + a * a, 3 + a * b]])

    masks = (torch.cat(seen) == MASK).long()
    mk.testing.assert_law(masks, law(1 / (1 + math.exp(1 - 1 / 3))))
    with pytest.raises(AssertionError):  # The planted fault: equal shares.
        mk.testing.assert_law(masks, law(0.5))


@pytest.mark.parametrize(
    ("settings", "options", "law"),
    [
        ({"nucleus_p": 0.9}, {}, [5, 3, 0]),
        ({"nucleus_p": 0.9}, {"sampler": mk.FirstHitting()}, [5, 3, 0]),
        ({"nucleus_p": 0.3}, {}, [1, 0, 0]),
        ({"nucleus_p": 0}, {}, [1, 0, 0]),
        ({"nucleus_p": 2}, {}, [5, 3, 2]),
        ({"nucleus_p": 0.3}, {"top_p": 0.6}, [5, 3, 0]),
        ({"nucleus_p": 0.3, "predictor": "ddpm"}, {}, [5, 3, 2]),  # Upstream reads it only in its cached loop.
    ],
)
def test_the_nucleus_drops_the_token_that_crosses_it(settings, options, law):
    module = module_with(torch.tensor([0.5, 0.3, 0.2, 9]).log().expand(4, 4, 2, 4), 2000, **settings)
    module.time_conditioning = False
    tokens = module._sample(seed=0, **options)
    mk.testing.assert_law(tokens, torch.tensor([*law, 0.0]))
    with pytest.raises(AssertionError):  # The planted fault: another nucleus.
        mk.testing.assert_law(tokens, torch.tensor([5, 3, 0 if law[2] else 2, 0.0]))


@pytest.mark.parametrize(
    "settings",
    [
        {"sampler": "mdlm", "eta": 0.5, "nucleus_p": 1.0, "dfm": False, "noise_removal": True, "semi_ar": False},
        {"sampler": "remdm-cap", "eta": 0},
        {"predictor": "ddpm", **LOOP},
        {"predictor": "analytic"},
    ],
)
@pytest.mark.filterwarnings("error")
def test_settings_that_leave_the_law_alone_leave_the_tokens_alone(settings):
    plain = mdlm.sample(module_with(batch=50), seed=0)
    assert torch.equal(module_with(batch=50, **settings)._sample(seed=0), plain)


def test_a_remasked_sequence_is_the_same_alone_and_skips_empty_steps():
    seeds, settings = torch.arange(5), {**LOOP, "eta": 0.02, "steps": 200}
    together = module_with(batch=5, **settings)._sample(seed=seeds)
    for seed, expected in zip(seeds, together, strict=True):
        module = module_with(batch=1, **settings)
        assert torch.equal(module._sample(seed=seed[None])[0], expected) and module.backbone.calls < 20


def test_exclude_holds_for_leftover_masks_too():
    tokens = module_with(batch=200, sampler="forward-backward")._sample(seed=0, exclude=iter([0, 1]))
    assert (tokens == 2).all()


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"predictor": "ancestral"}, {}, "config.sampling.predictor must be"),
        ({"sampler": "remdm-new"}, {}, "config.sampling.sampler must be"),
        ({"sampler": "remdm-cap", "eta": 2}, {}, r"config.sampling.eta must be in \[0, 1\]"),
        ({**LOOP, "alpha_on": 1}, {}, "config.sampling.alpha_on must be below 1"),
        ({"nucleus_p": float("nan")}, {}, "config.sampling.nucleus_p must be"),
        (LOOP, {"block_length": 1}, "block_length contradicts"),
        (LOOP, {"method": "gumbel", "gumbel_cap": 16}, "gumbel_cap contradicts"),
        ({}, {"eps": 1}, "eps must be below 1"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(settings, options, message):
    module = module_with(**settings)
    with pytest.raises(ValueError, match=message):
        module._sample(**options)
    assert module.backbone.calls == 0


def test_remasking_needs_the_loglinear_schedule_as_upstream():
    module = module_with(**LOOP)
    module.config.noise.type = "cosine"
    with pytest.raises(ValueError, match=r"config\.noise\.type must be 'loglinear'"):
        module._sample()


def test_a_given_sampler_replaces_a_forks_own():
    assert (module_with(batch=4, predictor="new", sampler="new")._sample(sampler=mk.FirstHitting()) < MASK).all()


def test_what_is_passed_over_is_named():
    with pytest.warns(UserWarning, match=r"ignores config\.sampling\.temperature"):
        module_with(batch=1, temperature=0.5)._sample()
    with pytest.warns(UserWarning, match=r"20\.00% of the masks .* config\.sampling\.noise_removal"):
        module_with(batch=1, noise_removal=True)._sample(eps=0.2)
