"""MDLM's `Diffusion` module as a denoiser, and a replacement for its sampling loop."""

import contextlib
import contextvars
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mdm_kernels import schedules
from mdm_kernels._core import checks
from mdm_kernels._core.facts import Facts
from mdm_kernels._decode.inputs import Sequences, as_batch
from mdm_kernels._decode.record import Generation
from mdm_kernels._run import generate
from mdm_kernels.compat import _arguments, _output_layer, _sampling_config
from mdm_kernels.compat._remdm import NoiseRemoval, Remasking
from mdm_kernels.samplers import Sampler

__all__ = ["Denoiser", "sample"]

_SCALED: dict[str, Callable[[float], schedules.Schedule]] = {
    "loglinear": schedules.Linear,
    "cosine": schedules.Cosine,
    "cosinesqr": schedules.CosineSquared,
}
_BY_SIGMA = {"linear": schedules.LinearSigma, "geometric": schedules.GeometricSigma}
#: Looking for padding waits for a GPU, so a run does it once and not in each call.
_IN_A_CHECKED_RUN = contextvars.ContextVar("in a checked run", default=False)
_ATTRIBUTES = ("backbone", "config", "mask_index", "noise", "parameterization", "time_conditioning")
_KEEP_ITS_LOOP = "keep its own loop, and swap in mdm_kernels.compat.sample_categorical"


def _is_from_bd3lm(diffusion: Any) -> bool:
    """BD3-LM's codebase also holds MDLM baselines. Its module has every attribute of MDLM's, with other meanings."""
    return hasattr(diffusion.config, "algo") and hasattr(diffusion, "block_size")


def _check_bd3lm(diffusion: Any) -> None:
    if getattr(diffusion, "cross_attn", False) or getattr(diffusion.config.algo, "name", None) == "bd3lm":
        raise ValueError(f"BD3-LM's backbone denoises one block at a time, not a whole sequence: {_KEEP_ITS_LOOP}")
    if diffusion.time_conditioning or diffusion.config.noise.type != "loglinear":
        raise ValueError(
            "BD3-LM's noise module differs from MDLM's, so its baselines need time_conditioning=False and "
            f"config.noise.type='loglinear': {_KEEP_ITS_LOOP}"
        )


def _schedule_of(diffusion: Any) -> schedules.Schedule:
    noise = diffusion.config.noise
    checks.one_of("config.noise.type", noise.type, *_SCALED, *_BY_SIGMA)
    if noise.type in _SCALED:
        return _SCALED[noise.type](float(diffusion.noise.eps))
    return _BY_SIGMA[noise.type](float(noise.sigma_min), float(noise.sigma_max))


def _refuse_padding(x: Tensor) -> None:
    if (x < 0).any():
        raise ValueError("x holds padding, which MDLM's attention cannot ignore: give sequences of one length")


class Denoiser:
    """Calls the backbone of MDLM's (or ReMDM's) `Diffusion` module, with the noise level that it expects.

    It passes over `Diffusion.forward`, whose normalised copies of the logits change no probability. With MDLM's DiT it
    has `logits_at`, so that the output layer runs only on the rows that are drawn.
    """

    def __init__(self, diffusion: Any) -> None:
        _arguments.check_attributes(diffusion, "MDLM's Diffusion module", *_ATTRIBUTES)
        if diffusion.parameterization != "subs":
            raise ValueError(
                f"only parameterization 'subs' is a masked diffusion denoiser, got {diffusion.parameterization!r}: "
                f"{_KEEP_ITS_LOOP}"
            )
        if _is_from_bd3lm(diffusion):
            _check_bd3lm(diffusion)
        self._diffusion = diffusion
        self.mask_id = int(diffusion.mask_index)
        self.schedule = _schedule_of(diffusion)
        self.time_conditioning = bool(diffusion.time_conditioning)
        self.facts = Facts(schedule=self.schedule)
        _output_layer.add_logits_at(self, diffusion.backbone, "DDitFinalLayer")

    def __call__(self, x: Tensor, t: Tensor) -> Tensor:
        if not _IN_A_CHECKED_RUN.get():
            _refuse_padding(x)
        sigma = self._diffusion.noise(t)[0] if self.time_conditioning else torch.zeros_like(t)
        # As Diffusion.forward does. It keeps the time embedding in float32 under Lightning's mixed precision.
        with torch.autocast("cuda", torch.float32) if x.is_cuda else contextlib.nullcontext():
            output = self._diffusion.backbone(x, sigma)
        return getattr(output, "logits", output)

    def generate(self, x: Sequences, **options: Any) -> Generation:
        """`mdm_kernels.generate`, with this model's mask id and schedule. It reads nothing of `config.sampling`."""
        x = as_batch(x, checks.integer("pad_id", options.get("pad_id", -1), -(2**53), 2**53))
        _refuse_padding(x[(x == self.mask_id).any(1)])
        token = _IN_A_CHECKED_RUN.set(True)
        try:
            return generate(self, x, mask_id=self.mask_id, **options)
        finally:
            _IN_A_CHECKED_RUN.reset(token)


def _sample_with_remasking(
    denoiser: Denoiser, x: Tensor, sampler: Remasking, noise_removal: bool, options: dict[str, Any]
) -> Tensor:
    """Some of ReMDM's samplers end with many masks, which upstream keeps or, with `noise_removal`, decodes greedily."""
    for name in ("block_length", "gumbel_cap"):
        if options.get(name) is not None:
            raise ValueError(f"{name} contradicts the remasking that config.sampling asks for: pass your own sampler=")
    options = {**options, "scores": "processed", "exclude": checks.token_ids("exclude", options.get("exclude"))}
    generation = denoiser.generate(x, sampler=sampler.sampler(), **options)
    if not x.numel():
        return generation.tokens
    assert generation.record is not None
    times = generation.record.history.tabulated().t.to(x.device).gather(1, generation.order.clamp(min=0))
    tokens = generation.tokens.masked_fill((times == sampler.end) & (generation.order >= 0), denoiser.mask_id)
    if not noise_removal:
        return tokens
    greedy = {name: options[name] for name in ("exclude", "shift_logits", "backend") if name in options}
    return denoiser.generate(tokens, sampler=NoiseRemoval(sampler.end), temperature=0.0, seed=0, **greedy).tokens


def sample(
    diffusion: Any, num_steps: int | None = None, eps: float = 1e-5, *, sampler: Sampler | None = None, **options: Any
) -> Tensor:
    """Replaces the method `Diffusion._sample`: returns tokens [config.loader.eval_batch_size, config.model.length].

    It follows `config.sampling`, with ReMDM's `nucleus_p` and remasking samplers.

    Args:
        num_steps: equal steps from t = 1 to `eps`, by default `config.sampling.steps`. Steps that reveal nothing cost
            nothing. Masks that are left at `eps` are then drawn, or after remasking follow `noise_removal`.
        sampler: in place of those steps and of the config's sampler, such as `mdm_kernels.FirstHitting()`.
        **options: for `mdm_kernels.generate`. `top_p` takes the place of `nucleus_p`.
    """
    denoiser = Denoiser(diffusion)
    if sampler is None and _is_from_bd3lm(diffusion):
        raise ValueError(f"BD3-LM's _sample decodes in strides and returns text, which this does not: {_KEEP_ITS_LOOP}")
    config = diffusion.config
    sampling = _sampling_config.read(config)
    if "top_p" not in options:
        options = _sampling_config.nucleus(sampling) | options
    chosen = sampler or _sampling_config.sampler(sampling, config.noise.type, num_steps, eps, denoiser.schedule)
    device = next(diffusion.backbone.parameters()).device
    x = torch.full((config.loader.eval_batch_size, config.model.length), denoiser.mask_id, device=device)
    if isinstance(chosen, Remasking):
        return _sample_with_remasking(denoiser, x, chosen, getattr(sampling, "noise_removal", True), options)
    return denoiser.generate(x, sampler=chosen, **options).tokens
