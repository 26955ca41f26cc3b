"""LLaDA's `generate`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from mdm_kernels import _checks
from mdm_kernels.compat import _arguments
from mdm_kernels.compat._transfer import rule_for, transfer

__all__ = ["generate"]

_EOS, _EOT = 126081, 126348


def _shares(total: int, parts: int) -> list[int]:
    """As equal as can be, the larger first, and none empty."""
    return [total // parts + (part < total % parts) for part in range(min(parts, total))]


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
    prompt = _checks.integers("prompt", prompt).to(getattr(model, "device", None))
    if prompt.dim() != 2:
        raise ValueError(f"prompt must be [B, P], got shape {list(prompt.shape)}")
    steps, gen_length = _checks.integer("steps", steps, 1), _checks.integer("gen_length", gen_length, 0)
    block_length, mask_id = _checks.integer("block_length", block_length, 1), _checks.integer("mask_id", mask_id, 0)
    temperature = _arguments.gumbel_temperature(temperature)
    cfg_scale = _arguments.finite_or_off("cfg_scale", cfg_scale)
    eos_banned = (_EOS,) if logits_eos_inf else ()
    last = (_EOS, _EOT) if confidence_eos_eot_inf else ()
    banned = (*eos_banned, *_checks.token_ids("exclude", exclude))
    rule = rule_for(remasking, round_to, last=last)
    if (prompt == mask_id).any():
        raise ValueError(f"prompt holds the mask, {mask_id}: use mdm_kernels.generate to fill in gaps")
    batch, given = prompt.shape
    x = torch.nn.functional.pad(prompt, (0, gen_length), value=mask_id)
    if attention_mask is not None:
        _checks.shaped("attention_mask", _checks.tensor("attention_mask", attention_mask), prompt.shape)
        attention_mask = torch.nn.functional.pad(attention_mask.to(x.device), (0, gen_length), value=1)
        attention_mask = attention_mask.repeat(2 if cfg_scale else 1, 1)

    def logits_in(block: slice) -> Tensor:
        tokens = x.repeat(2 if cfg_scale else 1, 1)
        tokens[batch:, :given] = mask_id
        logits = _checks.rows("the model's logits", model(tokens, attention_mask=attention_mask).logits)
        _checks.shaped("the model's logits", logits, (*tokens.shape, logits.shape[-1]))
        if any(token >= logits.shape[-1] for token in (*eos_banned, *last)):
            raise ValueError(f"the EOS flags need LLaDA's ids {_EOS} and {_EOT}, but V is {logits.shape[-1]}")
        logits = logits[:, block].to(x.device)
        if not cfg_scale:
            return logits
        # Upstream's operations in upstream's order, so that they round alike.
        guided = (logits[:batch] - logits[batch:]).mul_(cfg_scale + 1).add_(logits[batch:])
        return guided.masked_fill_(logits[:batch].isneginf(), -torch.inf)  # A ban holds; the sum would be NaN.

    starts = range(given, given + gen_length, block_length)
    for start, budget in zip(starts, _shares(max(steps, len(starts)), len(starts)), strict=True):
        block = slice(start, start + block_length)
        for count in _shares(x[:, block].shape[1], budget):
            masked, counts = x[:, block] == mask_id, x.new_full((batch,), count)
            drawn, kept = transfer(logits_in(block), masked, counts, rule, mask_id, temperature, banned)
            x[:, block] = torch.where(kept, drawn, x[:, block])
    return x
