"""The adapter, on a stand-in with the attributes of MDLM's `Diffusion` module."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import mdm_kernels as mk
from mdm_kernels.compat import mdlm
from tests.compat.oracles import noise

MASK = 5
SIGMAS = {
    "loglinear": lambda t: -(1 - 0.999 * t).log(),
    "cosine": lambda t: -(0.001 + 0.999 * (t * math.pi / 2).cos()).log(),
    "cosinesqr": lambda t: -(0.001 + 0.999 * (t * math.pi / 2).cos() ** 2).log(),
    "linear": lambda t: 0.01 + t * 6.99,
    "geometric": lambda t: 0.01 ** (1 - t) * 7**t,
}


class DDitFinalLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.widths = nn.Parameter(noise(4, MASK + 1)), []

    def forward(self, hidden, sigma):
        self.widths.append(hidden.shape[1])
        return (hidden[..., None] * self.weight).sum(2) * (1 + sigma[:, None, None])


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.output_layer, self.sigmas = DDitFinalLayer(), []

    def forward(self, x, sigma):
        self.sigmas.append(sigma)
        return self.output_layer(noise(MASK + 1, 4)[x].cumsum(1).sin(), sigma)


class Noise:
    eps = 1e-3

    def __init__(self, kind):
        self.sigma = SIGMAS[kind]

    def __call__(self, t):
        return self.sigma(t), None


class Diffusion:
    from mdm_kernels.compat.mdlm import sample as _sample  # The line that the docs give.

    parameterization, mask_index = "subs", MASK

    def __init__(self, kind="loglinear", time_conditioning=False, batch=3, length=8):
        self.backbone, self.noise, self.time_conditioning = Backbone(), Noise(kind), time_conditioning
        self.config = SimpleNamespace(
            noise=SimpleNamespace(type=kind, sigma_min=0.01, sigma_max=7),
            loader=SimpleNamespace(eval_batch_size=batch),
            model=SimpleNamespace(length=length),
            sampling=SimpleNamespace(steps=1000),
        )


@pytest.mark.parametrize("kind", SIGMAS)
def test_the_schedule_is_the_modules(kind):
    t = torch.linspace(0, 1, 9, dtype=torch.float64)
    torch.testing.assert_close(mdlm.Denoiser(Diffusion(kind)).schedule.mask_rate(t), 1 - (-SIGMAS[kind](t)).exp())


@pytest.mark.parametrize("time_conditioning", [False, True])
def test_the_backbone_gets_sigma_or_zero_and_never_t(time_conditioning):
    module, t = Diffusion(time_conditioning=time_conditioning), torch.tensor([0.9, 0.2])
    mdlm.Denoiser(module)(torch.full((2, 4), MASK), t)
    assert torch.equal(module.backbone.sigmas[0], SIGMAS["loglinear"](t) * time_conditioning)


def test_logits_at_runs_the_output_layer_on_the_drawn_rows_alone():
    """Catches rows from the wrong positions, and a hook that stays on the module."""
    module = Diffusion(time_conditioning=True)
    denoiser, x = mdlm.Denoiser(module), torch.tensor([[1, MASK, MASK, 0, MASK], [MASK] * 5])
    tokens = denoiser.generate(x, seed=2).tokens
    whole_rows = mk.generate(denoiser.__call__, x, mask_id=MASK, schedule=denoiser.schedule, seed=2).tokens
    assert torch.equal(tokens, whole_rows) and module.backbone.output_layer.widths == [1] * 5 + [5] * 5


def test_another_backbone_gives_whole_rows():
    module = Diffusion()
    module.backbone.output_layer = nn.Module()
    module.backbone.forward = lambda x, sigma: SimpleNamespace(logits=torch.eye(6)[3].log().expand(*x.shape, 6))
    assert mdlm.Denoiser(module).generate([[0, MASK]]).tokens.tolist() == [[0, 3]]


@pytest.mark.parametrize(
    "options",
    [{}, {"eps": 0.0}, {"sampler": mk.FirstHitting()}, {"num_steps": 20, "method": "gumbel", "gumbel_cap": 16.6355}],
)
def test_sample_replaces_the_method_and_skips_empty_steps(options):
    module = Diffusion()
    tokens = module._sample(**options)
    assert tokens.shape == (3, 8) and (tokens < MASK).all() and len(module.backbone.sigmas) <= 8


def test_sample_keeps_upstreams_grid():
    """Two steps to eps = 0.2 call the model at t = 1 and 0.6, and the leftover fifth of the masks at 0.2."""
    module = Diffusion(time_conditioning=True, batch=4000, length=1)
    module._sample(num_steps=2, eps=0.2, seed=0)
    times = -(-module.backbone.sigmas[0].double()).expm1() / 0.999
    steps = ((1 - times) / 0.4).round()
    torch.testing.assert_close(times, 1 - 0.4 * steps, rtol=0, atol=1e-6)
    mk.testing.assert_law(steps.long(), torch.tensor([0.4, 0.4, 0.2]))
    with pytest.raises(AssertionError):  # The planted fault: three equal steps.
        mk.testing.assert_law(steps.long(), torch.ones(3))


def test_what_the_adapter_cannot_serve_is_refused():
    with pytest.raises(TypeError, match="Backbone has no 'backbone'"):
        mdlm.Denoiser(Backbone())
    module = Diffusion()
    with pytest.raises(ValueError, match="x holds padding"):  # The embedding would read id -1 as the mask.
        mdlm.Denoiser(module).generate([[MASK], [MASK, MASK]])
    module.config.noise.type = "other"
    with pytest.raises(ValueError, match=r"config\.noise\.type must be"):
        mdlm.Denoiser(module)
    module.parameterization = "sedd"
    with pytest.raises(ValueError, match="only parameterization 'subs'"):
        mdlm.Denoiser(module)


def from_bd3lm(algo, **arguments):
    """That codebase's module has no `sampling.steps`, and its noise module returns a loss weight and a mask rate."""
    module = Diffusion(**arguments)
    module.block_size, module.cross_attn = 4, algo == "bd3lm"
    module.config.algo, module.config.sampling = SimpleNamespace(name=algo), SimpleNamespace(nucleus_p=1.0)
    return module


@pytest.mark.parametrize("algo", ["bd3lm", "mdlm"])
@pytest.mark.parametrize("arguments", [{}, {"num_steps": 8}, {"seqlen": 8, "batch_size_per_gpu": 1, "num_steps": 8}])
def test_a_bd3lm_module_is_told_which_swap_serves_it(algo, arguments):
    with pytest.raises(ValueError, match=r"BD3-LM's .* swap in mdm_kernels\.compat\.sample_categorical"):
        from_bd3lm(algo)._sample(**arguments)


def test_only_bd3lms_plain_baseline_is_a_denoiser():
    assert (from_bd3lm("mdlm")._sample(sampler=mk.FirstHitting()) < MASK).all()
    for module in (from_bd3lm("bd3lm"), from_bd3lm("mdlm", time_conditioning=True), from_bd3lm("mdlm", kind="cosine")):
        with pytest.raises(ValueError, match="BD3-LM's"):
            mdlm.Denoiser(module)
