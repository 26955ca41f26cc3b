"""Every public draw, step and swap, and runs of `generate`, as functions of inputs that may be on any device."""

from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

import mdm_kernels as mk
from mdm_kernels import compat

VOCABULARY = 40
MASK = VOCABULARY - 1


class Inputs(NamedTuple):
    """All that a call needs, made beforehand so that making it is no part of the call's cost."""

    x: Tensor
    logits: Tensor
    weights: Tensor
    masked: Tensor
    positions: Tensor  # [B, 2].
    counts: Tensor  # [B], as are the next two.
    fractions: Tensor
    seeds: Tensor
    offset: Tensor
    allowed: Tensor  # [B, 1, V].
    bits: Tensor  # One packed mask for all rows.
    bias: Tensor


def inputs(batch=3, length=8, seed=0, vocabulary=VOCABULARY):
    generator = torch.Generator().manual_seed(seed)
    masked = torch.rand(batch, length, generator=generator) < 0.8
    logits = 2 * torch.randn(batch, length, vocabulary, generator=generator)
    return Inputs(
        x=torch.where(masked, MASK, 7),
        logits=logits,
        weights=logits.exp(),
        masked=masked,
        positions=torch.rand(batch, length, generator=generator).argsort(1)[:, :2].contiguous(),
        counts=2 + (torch.arange(batch) + seed) % 3,
        fractions=0.5 + 0.4 * torch.rand(batch, generator=generator),
        seeds=torch.arange(batch) + 10 * seed,
        offset=torch.tensor(seed + 1),
        allowed=torch.rand(batch, 1, vocabulary, generator=generator) < 0.5,
        bits=torch.randint(-(2**31), 2**31, (-(-vocabulary // 32),), generator=generator).int(),
        bias=torch.randn(vocabulary, generator=generator),
    )


#: Each takes the inputs, and the keywords of a draw.
STEPS = {
    "sample": lambda i, **draw: mk.sample(i.logits, **draw),
    "sample where": lambda i, **draw: mk.sample(i.logits, where=i.masked, **draw),
    "sample_probs": lambda i, **draw: mk.sample_probs(i.weights, **draw),
    "sample_scored": lambda i, **draw: mk.sample_scored(i.logits, **draw),
    "first_hitting_step": lambda i, **draw: mk.first_hitting_step(i.x, i.logits, mask_id=MASK, count=2, **draw),
    "first_hitting_step, counts": lambda i, **draw: mk.first_hitting_step(
        i.x, i.logits, mask_id=MASK, count=i.counts, **draw
    ),
    "unmask": lambda i, **draw: mk.unmask(i.x, i.positions, i.logits[:, :2], mask_id=MASK, **draw),
    "ancestral_step": lambda i, **draw: mk.ancestral_step(i.x, i.logits, 0.9, 0.4, mask_id=MASK, **draw),
    "ancestral_step, times": lambda i, **draw: mk.ancestral_step(i.x, i.logits, i.fractions, 0.2, mask_id=MASK, **draw),
    "ancestral_step, remasking": lambda i, **draw: mk.ancestral_step(
        i.x, i.logits, 0.9, 0.4, mask_id=MASK, remask="cap", eta=0.5, **draw
    ),
    "confidence_step": lambda i, **draw: mk.confidence_step(i.x, i.logits, mask_id=MASK, count=2, **draw),
    "confidence_step, counts and a window": lambda i, **draw: mk.confidence_step(
        i.x, i.logits, mask_id=MASK, count=i.counts, window=i.masked, **draw
    ),
    "confidence_step, threshold": lambda i, **draw: mk.confidence_step(
        i.x, i.logits, mask_id=MASK, threshold=0.3, **draw
    ),
    "confidence_step, last": lambda i, **draw: mk.confidence_step(i.x, i.logits, mask_id=MASK, last=[1, 5], **draw),
}
#: These flip their coins and make their noise with PyTorch's ops, around the kernels.
OTHER_FAMILIES = {
    "sedd_step": lambda i, **draw: mk.sedd_step(i.x, i.logits - 5, i.fractions, 0.4, mask_id=MASK, **draw),
    "uniform_step": lambda i, **draw: mk.uniform_step(i.x, i.logits, i.fractions, 0.3, given=~i.masked, **draw),
    "entropy_bound_step": lambda i, **draw: mk.entropy_bound_step(i.x, i.logits, entropy_bound=2.5, **draw),
    "confidence_step, noise": lambda i, **draw: mk.confidence_step(i.x, i.logits, mask_id=MASK, noise=1.5, **draw),
    "confidence_step, edit": lambda i, **draw: mk.confidence_step(i.x, i.logits, mask_id=MASK, edit=0.1, **draw),
}
STEPS |= OTHER_FAMILIES

#: Keywords of a draw, from the inputs.
OPTIONS = {
    "plain": lambda i: {},
    "tensor offset": lambda i: {"offset": i.offset},
    "scattered exclude": lambda i: {"exclude": [0, 3]},
    "filters for each row": lambda i: {"temperature": i.fractions, "top_p": i.fractions, "top_k": i.counts},
    "allowed": lambda i: {"allowed": i.allowed},
    "allowed bits": lambda i: {"allowed": i.bits},
    "bias": lambda i: {"bias": i.bias},
}


def _transfer(i, temperature=0.0, counts=None, remasking="low_confidence", **keywords):
    return compat.fast_dllm.get_transfer_index(
        i.logits, temperature, remasking, i.masked, i.x, counts, **{"mask_id": MASK, **keywords}
    )


#: These take no keywords of a draw. Their seeds come from torch's generator.
SWAPS = {
    "sample_categorical": lambda i: compat.sample_categorical(i.weights),
    "dream": lambda i: compat.dream.sample_tokens(i.logits),
    "dream, filters and entropy": lambda i: compat.dream.sample_tokens(i.logits, 0.7, 0.9, 20, neg_entropy=True),
    "fast_dllm, counts": lambda i: _transfer(i, counts=i.counts),
    "fast_dllm, threshold": lambda i: _transfer(i, threshold=0.3),
    "fast_dllm, factor and temperature": lambda i: _transfer(i, 0.7, factor=2.0),
    "radd": lambda i: compat.radd.sample_with_strategy(i.logits, "top_p", 0.9),
}


def transfer_as_upstream_calls_it(i):
    return _transfer(i, threshold=0.3, mask_id=None)


def first_hit(i, **keywords):
    return mk.first_hit(i.x, i.fractions, mask_id=MASK, count=2, **keywords)


class Dense:
    """A denoiser whose rows follow the tokens and the time, so that a stale or misplaced input shows."""

    def __init__(self, device, vocabulary=VOCABULARY):
        self.device = device
        self._table = (2 * torch.randn(101, vocabulary, generator=torch.Generator().manual_seed(0))).to(device)

    def rows(self, x, t, positions):
        assert x.device == t.device == positions.device == self.device
        state = x.clamp(min=0).sum(1) + (16 * t).long()
        return self._table[(state[:, None] + positions) % len(self._table)]

    def __call__(self, x, t):
        return self.rows(x, t, torch.arange(x.shape[1], device=x.device))


class Sparse(Dense):
    def logits_at(self, x, t, positions):
        return self.rows(x, t, positions)


def prompts(masks, given=2):
    """A batch with these numbers of masks, padded with -1."""
    columns = torch.arange(given + max(masks))
    x = torch.where(columns < given + torch.tensor(masks)[:, None], MASK, -1)
    return torch.where(columns < given, columns % MASK, x)


def as_llada(denoiser):
    def model(x, attention_mask=None):
        return SimpleNamespace(logits=denoiser(x, x[:, 0]))

    return model


def as_mdlm(denoiser, batch, length, **sampling):
    """What `compat.mdlm.sample` reads of MDLM's `Diffusion` module."""

    def backbone(x, sigma):
        return denoiser(x, sigma)

    weight = torch.zeros(1, device=denoiser.device)
    backbone.parameters = lambda: iter([weight])
    config = SimpleNamespace(
        noise=SimpleNamespace(type="loglinear"),
        loader=SimpleNamespace(eval_batch_size=batch),
        model=SimpleNamespace(length=length),
        sampling=SimpleNamespace(predictor="ddpm_cache", steps=6, noise_removal=True, **sampling),
    )
    return SimpleNamespace(
        backbone=backbone,
        config=config,
        mask_index=MASK,
        noise=SimpleNamespace(eps=1e-3),
        parameterization="subs",
        time_conditioning=False,
    )


def as_radd(denoiser, batch, length):
    """What `compat.radd.sample` reads of RADD's `DiffusionSampler`."""
    return SimpleNamespace(
        model=SimpleNamespace(logits=lambda x: denoiser(x, x[:, 0]), eval=lambda: None),
        batch_dims=(batch, length),
        token_dim=VOCABULARY,
        device=denoiser.device,
        eps=1e-5,
        strategy="direct",
        get_update_rate=lambda t, steps: 1 / steps / t,
    )


def sedd_loop(denoiser, batch, length):
    def model(x, sigma):
        return denoiser(x, sigma)

    model.eval = lambda: None
    graph = SimpleNamespace(absorb=True, dim=VOCABULARY, sample_limit=lambda *shape: torch.full(shape, MASK))
    steps = compat.sedd.get_pc_sampler(
        graph, lambda t: (t / 128, t), (batch, length), "analytic", 4, device=denoiser.device
    )
    return steps(model)


#: The swaps that do a whole run, as functions of a denoiser and a prompt [B, P].
WHOLE_SWAPS = {
    "llada": lambda d, prompt: compat.llada.generate(as_llada(d), prompt, None, 8, 8, 4, mask_id=MASK),
    "llada, temperature": lambda d, prompt: compat.llada.generate(
        as_llada(d), prompt, None, 4, 8, 4, 0.7, mask_id=MASK
    ),
    "llada, guidance": lambda d, prompt: compat.llada.generate(
        as_llada(d), prompt, None, 8, 8, 4, cfg_scale=1.5, mask_id=MASK
    ),
    "mdlm": lambda d, prompt: compat.mdlm.sample(as_mdlm(d, len(prompt), 8)),
    "remdm": lambda d, prompt: compat.mdlm.sample(as_mdlm(d, len(prompt), 8, sampler="remdm-cap", eta=0.3)),
    "radd": lambda d, prompt: compat.radd.sample(as_radd(d, len(prompt), 8), 6),
    "sedd": lambda d, prompt: sedd_loop(d, len(prompt), 8),
}

#: Samplers that know their calls without looking at a result.
PLANNED = {
    "first hitting": mk.FirstHitting(),
    "parallel first hitting": mk.FirstHitting(6),
    "ancestral": mk.Ancestral(9),
    "confidence": mk.Confidence(),
    "confidence in steps": mk.Confidence(6),
}
PLANNED_ON_THE_HOST = {
    "remasking": mk.Ancestral(9, remask="cap", eta=0.3),
    "extrapolation": mk.FirstHitting(6, solver="extrapolation"),
    "predictor corrector": mk.FirstHitting(6, solver="predictor_corrector"),
}
ADAPTIVE = {"threshold": mk.Confidence(threshold=0.4), "entropy bound": mk.Confidence(entropy_bound=2.5)}
SAMPLERS = PLANNED | PLANNED_ON_THE_HOST | ADAPTIVE
