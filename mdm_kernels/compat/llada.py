"""LLaDA's `generate`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from mdm_kernels._core import checks, devices, options
from mdm_kernels._core.rng import RngKeys
from mdm_kernels._run import Run
from mdm_kernels.compat import _arguments
from mdm_kernels.compat._llada_rule import guided, llada_rule, uses_randomness
from mdm_kernels.samplers import Blocks, Logits, State
from mdm_kernels.samplers._ranking import Counted, Ranking

__all__ = ["generate"]

_EOS, _EOT = 126081, 126348


class _Steps(Counted):
    """Each call takes a seed from torch's generator. A block gets the bits of a [B, its size] tensor of its own."""

    takes_any_mask_id = True

    def __init__(self, ranking: Ranking, device: torch.device, is_random: bool) -> None:
        super().__init__(ranking)
        self._device = device
        self._is_random = is_random

    def init(self, state: State, blocks: Blocks) -> Any:
        ids = state.sequences[:, None] * blocks.sizes + blocks.rank
        self._ids = torch.zeros_like(state.tokens).scatter_(1, blocks.positions, ids).view(-1)
        return super().init(state, blocks)

    def update(self, state: State, logits: Logits) -> None:
        seed = options.fresh_seed(self._device) if self._is_random else 0
        if state.tokens.is_cpu:
            seed = options.on_host(seed)
        elif self._ids.is_cpu:
            self._ids = devices.upload(self._ids, self._device)
        logits.runner.keys = RngKeys(seed, 0, self._ids)
        super().update(state, logits)


@torch.no_grad()
def generate(
    model: Any,
    prompt: Tensor,
    attention_mask: Tensor | None = None,
    steps: int = 128,
    gen_length: int = 128,
    block_length: int = 128,
    temperature: float = 0.0,
    cfg_scale: float = 0.0,
    remasking: str = "low_confidence",
    mask_id: int = 126336,
    logits_eos_inf: bool = False,
    confidence_eos_eot_inf: bool = False,
    *,
    round_to: torch.dtype | None = None,
    exclude: Iterable[int] | Tensor = (),
) -> Tensor:
    """Continue `prompt` [B, P] by `gen_length` tokens, and return both, [B, P + gen_length].

    Args:
        model: called as `model(x, attention_mask=...).logits`.
        attention_mask: [B, P], for prompts that are padded on the left.
        steps: the model calls, shared among the blocks. Each block gets at least one, and at most one for each token.
        block_length: blocks are decoded from left to right. The last may be shorter.
        cfg_scale: classifier-free guidance against a pass with the prompt masked. 0 or less turns it off.
        remasking: "low_confidence" keeps the tokens of highest untempered probability, and "random" any.
        logits_eos_inf: never draw EOS.
        confidence_eos_eot_inf: with "low_confidence", reveal EOS and EOT after every other token of their block.
        round_to: round each confidence to this dtype. Upstream rounds to the logits', which is usually bfloat16.
        exclude: ids whose logits count as -inf, such as the padded columns, `range(len(tokenizer), V)`.
    """
    prompt = checks.integers("prompt", prompt).to(getattr(model, "device", None))
    if prompt.dim() != 2:
        raise ValueError(f"prompt must be [B, P], got shape {list(prompt.shape)}")
    steps = checks.integer("steps", steps, 1)
    gen_length = checks.integer("gen_length", gen_length, 0)
    block_length = checks.integer("block_length", block_length, 1)
    mask_id = checks.integer("mask_id", mask_id, 0)
    temperature = _arguments.gumbel_temperature(temperature)
    cfg_scale = _arguments.finite_or_off("cfg_scale", cfg_scale)
    eos_banned = (_EOS,) if logits_eos_inf else ()
    last = (_EOS, _EOT) if confidence_eos_eot_inf else ()
    banned = (*eos_banned, *checks.token_ids("exclude", exclude))
    rule = llada_rule(remasking, mask_id, banned, round_to, last=last)
    if (prompt == mask_id).any():
        raise ValueError(f"prompt holds the mask, {mask_id}: use mdm_kernels.generate to fill in gaps")
    checks.sequences(prompt.new_zeros(()).expand(len(prompt), prompt.shape[1] + gen_length))  # Before it is made.
    x = torch.nn.functional.pad(prompt, (0, gen_length), value=mask_id)
    if attention_mask is not None:
        checks.shaped("attention_mask", checks.tensor("attention_mask", attention_mask), prompt.shape)
        attention_mask = torch.nn.functional.pad(attention_mask.to(x.device), (0, gen_length), value=1)
        attention_mask = attention_mask.repeat(2 if cfg_scale else 1, 1)
    least_vocabulary = max((0, *eos_banned, *last)) + 1

    def plain(x: Tensor, t: Tensor) -> Tensor:
        """Every sequence is in every call, so one attention mask serves them all."""
        logits = checks.rows("the model's logits", model(x, attention_mask=attention_mask).logits)
        checks.shaped("the model's logits", logits, (*x.shape, logits.shape[-1]))
        if logits.shape[-1] < least_vocabulary:
            raise ValueError(f"the EOS flags need LLaDA's ids {_EOS} and {_EOT}, but V is {logits.shape[-1]}")
        return logits.to(x.device)

    def guided_at(x: Tensor, t: Tensor, positions: Tensor) -> Tensor:
        """Both passes are in one call, and only the rows that are needed get combined."""
        both = x.repeat(2, 1)
        both[len(x) :, : prompt.shape[1]] = mask_id
        sequences = torch.arange(len(x), device=x.device)[:, None]
        conditional, unconditional = (half[sequences, positions] for half in plain(both, t).chunk(2))
        return guided(conditional, unconditional, cfg_scale)

    if cfg_scale:  # A run then calls nothing else.
        plain.logits_at = guided_at  # type: ignore[attr-defined]
    sampler = _Steps(Ranking(rule, steps, passes_steps_on=False), x.device, uses_randomness(rule, temperature))
    draw: Any = {"temperature": temperature, "exclude": banned, "scores": "raw" if temperature else "processed"}
    return Run(plain, x, mask_id=mask_id, sampler=sampler, block_length=block_length, seed=0, **draw).finish().tokens
