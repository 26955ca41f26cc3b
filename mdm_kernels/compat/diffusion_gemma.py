"""The denoising step of transformers' DiffusionGemma, whose only copy of the logits is the one that it returns."""

import functools
import inspect
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mdm_kernels import entropy_bound_step
from mdm_kernels._core import devices
from mdm_kernels._core.runner import CHUNK_ELEMENTS, TOO_CLOSE
from mdm_kernels._extras import require
from mdm_kernels._ops.sample import score_rows

__all__ = ["patch", "unpatch"]

_METHOD = "_denoising_step"


def _upstream() -> ModuleType:
    return require("transformers.models.diffusion_gemma.generation_diffusion_gemma", "hf")


def patch(model: Any) -> None:
    """Make `generate` of this one `DiffusionGemmaForBlockDiffusion` use the kernels, until `unpatch`.

    It overrides a private method, and so refuses a version of transformers in which that has other parameters.
    """
    if not hasattr(type(model), _METHOD):
        raise TypeError(
            f"expected a DiffusionGemmaForBlockDiffusion, but the class {type(model).__name__} has no {_METHOD!r}. "
            "If it is a wrapper, such as PEFT's, patch the model inside it"
        )
    method = getattr(type(model), _METHOD)
    if method is not getattr(_upstream().DiffusionGemmaGenerationMixin, _METHOD):
        raise TypeError(f"{type(model).__name__} has a {_METHOD} of its own, which the patch would hide")
    theirs = list(inspect.signature(method).parameters)
    ours = list(inspect.signature(_denoising_step).parameters)
    if theirs != ours:
        raise RuntimeError(
            f"transformers {require('transformers', 'hf').__version__} is not supported: its {_METHOD} takes "
            f"({', '.join(theirs)}), and the patch is written for that of 5.27, which takes ({', '.join(ours)})"
        )
    setattr(model, _METHOD, functools.partial(_denoising_step, model))


def unpatch(model: Any) -> None:
    """Undo `patch`. A model that is not patched is left alone."""
    if getattr(vars(model).get(_METHOD), "func", None) is _denoising_step:
        delattr(model, _METHOD)


def _denoising_step(
    self: Any,
    decoder_forward: Any,
    current_canvas: Tensor,
    argmax_canvas: Tensor,
    input_ids: Tensor,
    decoder_position_ids: Tensor,
    self_conditioning_logits: Tensor | None,
    mask_mapping: Any,
    cache: Any,
    finished_denoising: Tensor,
    cur_step: int,
    sampler: Any,
    logits_processor: Any,
    diffusion_stopping_criteria: Any,
    **model_kwargs: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the canvas, its argmax, the logits for self-conditioning, and which sequences have finished."""
    _refuse_other_rules(sampler, diffusion_stopping_criteria)
    torch.compiler.cudagraph_mark_step_begin()
    logits = decoder_forward(
        decoder_input_ids=current_canvas,
        self_conditioning_logits=self_conditioning_logits,
        decoder_attention_mask=mask_mapping,
        cache=cache,
        decoder_position_ids=decoder_position_ids,
        **model_kwargs,
    ).logits
    others, temperature = _without_the_temperature(logits_processor, cur_step)
    logits = others(input_ids, logits, cur_step=torch.full((), cur_step, dtype=torch.int32, device=logits.device))

    frozen = finished_denoising[:, None].expand(current_canvas.shape)
    canvas = entropy_bound_step(
        current_canvas, logits, entropy_bound=sampler.entropy_bound, given=frozen, temperature=temperature
    )
    _, stats = score_rows(logits, {"temperature": temperature, "seed": 0, "check": True}, where=~frozen)
    argmax = torch.where(frozen, argmax_canvas, stats.argmax.nan_to_num().long())
    conditioning = _tempered(logits, temperature, self.model.decoder.embed_tokens.weight.dtype)
    if diffusion_stopping_criteria is None:
        return canvas, argmax, conditioning, finished_denoising

    if self_conditioning_logits is not None:
        for sequence in finished_denoising.nonzero()[:, 0].tolist():
            conditioning[sequence] = self_conditioning_logits[sequence]
    # Rows of one token have no entropy, so the criterion then says only whether the argmax has been stable.
    stable = diffusion_stopping_criteria(argmax, logits.new_zeros(len(logits), 1, 1))
    confident = _is_confident(logits, temperature, stats.entropy, diffusion_stopping_criteria.confidence_threshold)
    return canvas, argmax, conditioning, finished_denoising | (stable & confident)


def _refuse_other_rules(sampler: Any, criterion: Any) -> None:
    upstream = _upstream()
    for rule, known in (
        (sampler, upstream.EntropyBoundSampler),
        (criterion, upstream.StableAndConfidentStoppingCriteria),
    ):
        if rule is not None and type(rule) is not known:
            raise TypeError(f"the patch implements {known.__name__}, not {type(rule).__name__}: unpatch the model")


def _without_the_temperature(processors: Any, step: int) -> tuple[Any, float]:
    """`generate` puts its temperature schedule last. The kernels apply that one as they read."""
    if not processors or type(processors[-1]) is not _upstream().LinearTemperatureScheduleLogitsProcessor:
        return processors, 1.0
    *others, last = processors
    return type(processors)(others), last.t_min + (last.t_max - last.t_min) * step / last.max_denoising_steps


def _tempered(logits: Tensor, temperature: float, dtype: torch.dtype) -> Tensor:
    """A few positions at a time, since a CPU would make the whole quotient in float32 before it converts it."""
    result = torch.empty_like(logits, dtype=dtype)
    if not logits.is_cpu:
        return torch.div(logits, temperature, out=result)
    width = max(1, CHUNK_ELEMENTS["cpu"] // logits[:, 0].numel())
    for part, quotient in zip(logits.split(width, 1), result.split(width, 1), strict=True):
        torch.div(part, temperature, out=quotient)
    return result


def _is_confident(logits: Tensor, temperature: float, entropies: Tensor, threshold: float) -> Tensor:
    """bool [B]: whether the mean entropy is below the threshold, as float64 would have it."""
    means = entropies.mean(1)
    close = (means - threshold).abs() < TOO_CLOSE * threshold
    if devices.can_look_at(close) and not close.any():
        return means < threshold
    in_doubt = close[:, None].expand(entropies.shape)
    _, exact = score_rows(logits, {"temperature": temperature, "seed": 0}, where=in_doubt, force_float64=True)
    return torch.where(close, exact.entropy.mean(1), means) < threshold
