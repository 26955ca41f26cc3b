"""diffusers' schedulers for discrete diffusion, with their steps done by the kernels. Importing this needs diffusers.

Each swaps in as `pipe.scheduler = Scheduler.from_config(pipe.scheduler.config)`. Pipelines choose what to pass by the
signature of `step`, so the names there are upstream's. A pipeline that was saved with one loads once this module is
imported.
"""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from mdm_kernels import sample_probs, sample_scored, uniform_step
from mdm_kernels._core import checks, options
from mdm_kernels._core.options import DrawOptions
from mdm_kernels._ops.entropy_bound_step import step_and_accepted
from mdm_kernels._ops.sample import score_rows
from mdm_kernels.compat import _arguments
from mdm_kernels.compat._block_refinement import refine

try:
    # A pipeline finds how to load a saved scheduler by looking for this base class in the scheduler's module.
    from diffusers import SchedulerMixin as SchedulerMixin
    from diffusers.schedulers import scheduling_block_refinement as _block
    from diffusers.schedulers import scheduling_discrete_ddim as _ddim
    from diffusers.schedulers import scheduling_entropy_bound as _entropy
except ImportError as error:
    raise ImportError(f'this needs diffusers 0.44 or later: run `pip install "diffusers>=0.44"` ({error})') from error

__all__ = ["BlockRefinementScheduler", "DiscreteDDIMScheduler", "EntropyBoundScheduler"]


def _one_seed(generator: torch.Generator | None, logits: Tensor) -> int | Tensor:
    """For two calls that must draw the same tokens."""
    seed = options.resolve({"generator": generator}, (), checks.rows("model_output", logits).device).keys.seed
    return seed if isinstance(seed, int) else seed.values


def _returned(output: Any, return_dict: bool) -> Any:
    return output if return_dict else output.to_tuple()


class EntropyBoundScheduler(_entropy.EntropyBoundScheduler):
    """DiffusionGemma's step. The only copy of the logits is the tempered one that it returns."""

    def step(
        self,
        model_output: Tensor,
        timestep: int | Tensor,
        sample: Tensor,
        *,
        entropy_bound: float | None = None,
        generator: torch.Generator | None = None,
        return_dict: bool = True,
    ) -> Any:
        bound = _arguments.real("entropy_bound", self.config.entropy_bound if entropy_bound is None else entropy_bound)
        seed = _one_seed(generator, model_output)
        left = (self.num_inference_steps - int(timestep)) / self.num_inference_steps
        temperature = self.config.t_min + (self.config.t_max - self.config.t_min) * left
        logits = model_output / checks.number("the temperature at this timestep", temperature, 0, above=True)
        canvas, accepted = step_and_accepted(sample, logits, min(bound, sys.float_info.max), None, {"seed": seed})
        drawn = sample_scored(logits, seed=seed, check=_arguments.can_check(logits))
        output = _entropy.EntropyBoundSchedulerOutput(
            prev_sample=canvas,
            accepted_index=accepted,
            sampled_tokens=drawn.token,
            sampled_probs=drawn.logprob.exp().float(),
            pred_logits=logits,
        )
        return _returned(output, return_dict)


class DiscreteDDIMScheduler(_ddim.DiscreteDDIMScheduler):
    """Uniform noise. `step` copies no logits, and `step_correct` only the rows that it draws again."""

    def step(
        self,
        model_output: Tensor,
        timestep: int | Tensor,
        sample: Tensor,
        *,
        temperature: float = 0.0,
        generator: torch.Generator | None = None,
        return_dict: bool = True,
    ) -> Any:
        steps = self.num_inference_steps
        left = steps - checks.integer("timestep", int(timestep), 0, steps - 1)
        temperature = _arguments.real("temperature", temperature)
        seed = _one_seed(generator, model_output)
        canvas = uniform_step(
            sample, model_output, left / steps, (left - 1) / steps, posterior="ddim", temperature=temperature, seed=seed
        )
        drawn = sample_scored(
            model_output,
            scores="raw",
            temperature=temperature,
            seed=seed,
            check=_arguments.can_check(model_output),
        )
        output = _ddim.DiscreteDDIMSchedulerOutput(
            prev_sample=canvas,
            sampled_tokens=drawn.token,
            sampled_probs=drawn.logprob.exp().float(),
            pred_logits=model_output,
        )
        return _returned(output, return_dict)

    def step_correct(
        self,
        model_output: Tensor,
        timestep: int | Tensor,
        sample: Tensor,
        *,
        generator: torch.Generator | None = None,
        return_dict: bool = True,
    ) -> Any:
        # The last step leaves no noise to correct with.
        step = checks.integer("the corrector's timestep", int(timestep), 0, self.num_inference_steps - 2)
        alpha = self._alpha(step + 1)
        x = checks.sequences(sample)
        checks.rows("model_output", model_output)
        # Upstream's choice looks only at each position's own token and the best other, so two columns stand for V.
        rivals = _own_and_best_other(model_output, x, alpha)
        positions = self._select_positions(torch.zeros_like(x), rivals.log(), generator)
        rows = model_output[torch.arange(len(x), device=x.device)[:, None], positions].double()
        left_out = self._to_loo_logits(rows, x.gather(1, positions), alpha).softmax(-1)
        chances = _with_noise(left_out, alpha, rows.shape[-1])
        tokens = sample_probs(chances, generator=generator)
        output = _ddim.DiscreteDDIMSchedulerOutput(
            prev_sample=x.scatter(1, positions, tokens),
            sampled_tokens=tokens,
            sampled_probs=chances.gather(-1, tokens[..., None])[..., 0],
            pred_logits=model_output,
        )
        return _returned(output, return_dict)


def _with_noise(chances: Tensor, alpha: float, vocabulary: int) -> Tensor:
    """It overwrites `chances`."""
    return chances.mul_(alpha).add_((1 - alpha) / vocabulary)


def _own_and_best_other(logits: Tensor, x: Tensor, alpha: float) -> Tensor:
    """[B, L, 2]: the corrector's chances of each position's token, and of the likeliest other token.

    The second largest probability is a difference of two statistics, so they are needed in float64.
    """
    _, stats = score_rows(
        logits, {"temperature": 0.0, "seed": 0, "check": _arguments.can_check(logits)}, given=x, force_float64=True
    )
    second = (stats.margin_deficit + stats.logprob.expm1()).clamp(min=0)
    other = torch.where(stats.argmax == x, second, stats.logprob.exp())
    # Leaving a position out divides its own token's weight by this.
    own = stats.given_logprob.exp() / (1 + logits.shape[-1] * alpha / (1 - alpha))
    total = own - stats.given_logprob.expm1()
    return _with_noise(torch.stack([own, other], -1) / total[..., None], alpha, logits.shape[-1])


class BlockRefinementScheduler(_block.BlockRefinementScheduler):
    """LLaDA2's step, with or without a mask. It copies no logits, and has no loop over the batch."""

    _committed: Tensor | None

    def step(
        self,
        model_output: Tensor,
        timestep: int | Tensor,
        sample: Tensor,
        *,
        mask_token_id: int | None = None,
        temperature: float = 0.0,
        top_p: float | None = None,
        top_k: int | None = None,
        sampling_method: str = "auto",
        threshold: float | None = None,
        editing_threshold: float | None = None,
        minimal_topk: int | None = None,
        prompt_mask: Tensor | None = None,
        generator: torch.Generator | None = None,
        return_dict: bool = True,
    ) -> Any:
        """As upstream, `minimal_topk` is for the pipeline alone, and `prompt_mask` counts only with a mask."""
        x = checks.sequences(sample)
        step = checks.integer("timestep", int(timestep), 0)
        draw = _block_options(temperature, top_p, top_k, sampling_method, generator)
        draw["check"] = _arguments.can_check(checks.rows("model_output", model_output))
        threshold = _arguments.real("threshold", self.config.threshold if threshold is None else threshold)
        editing = self.config.editing_threshold if editing_threshold is None else editing_threshold
        editing = math.inf if editing is None else _arguments.real("editing_threshold", editing)

        if mask_token_id is None:  # The block is shared evenly among the steps.
            if step == 0 or self._committed is None or self._committed.shape != x.shape:
                self._committed = torch.zeros_like(x, dtype=torch.bool)
            is_open = ~self._committed
            quotas = -(-(step + 1) * x.shape[1] // self.num_inference_steps) - self._committed.sum(1)
        elif self._transfer_schedule is None:
            raise ValueError("call set_timesteps before step: without it, no mask would ever be revealed")
        else:
            is_open = x == mask_token_id
            quotas = self._transfer_schedule[min(step, len(self._transfer_schedule) - 1)].to(x.device).expand(len(x))
            editing = editing if editing > 0 else math.inf
        tokens, chances, committed, edited = refine(x, model_output, is_open, quotas, threshold, editing, draw)
        kept = x
        if mask_token_id is None:
            self._committed = ~is_open | committed
            noise = torch.randint(model_output.shape[-1], x.shape, device=x.device, generator=generator)
            kept = torch.where(is_open, noise, x)
        elif prompt_mask is not None:
            edited &= ~checks.flags("prompt_mask", prompt_mask, x.shape[1:], x.device)
        output = _block.BlockRefinementSchedulerOutput(
            prev_sample=torch.where(committed | edited, tokens, kept),
            transfer_index=committed,
            editing_transfer_index=edited,
            sampled_tokens=tokens,
            sampled_probs=chances,
            pred_logits=model_output,
        )
        return _returned(output, return_dict)


def _block_options(
    temperature: float, top_p: float | None, top_k: int | None, method: str, generator: torch.Generator | None
) -> DrawOptions:
    checks.one_of("sampling_method", method, "auto", "greedy", "multinomial")
    temperature = _arguments.gumbel_temperature(temperature)
    if method == "greedy" or not temperature:
        return {"temperature": 0.0, "seed": 0}  # As upstream, this has no filters, and leaves the generator alone.
    return {
        "temperature": temperature,
        "top_p": None if top_p is None else min(_arguments.real("top_p", top_p), 1.0),
        **_arguments.top_k_with_ties(None if top_k is None else max(top_k, 0)),
        "generator": generator,
    }
