"""`loss`: the training objective of a masked diffusion model."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import checks, devices
from mdm_kernels._decode.blocks import checked_block_rule, left_aligned
from mdm_kernels._decode.inputs import Inputs, Keywords, Sequences
from mdm_kernels._decode.model import Denoiser, Model, Network, Which, checked_network
from mdm_kernels._ops.log_prob import is_transformed, log_prob
from mdm_kernels._scoring.corruption import LOSSES, in_blocks, one_block_each
from mdm_kernels._scoring.scorer import first_place, rows_at, scored_positions
from mdm_kernels.schedules import Schedule


def loss(
    denoiser: Denoiser,
    x: Sequences,
    *,
    mask_id: int,
    where: Tensor | Sequence[Tensor] | Sequence[Sequence[bool]] | None = None,
    kind: Literal["time_free", "continuous"] = "time_free",
    max_weight: float = math.inf,
    generator: torch.Generator | None = None,
    schedule: Schedule | None = None,
    model_kwargs: Keywords = None,
    shift_logits: bool | None = None,
    pad_id: int = -1,
) -> Tensor:
    """An unbiased estimate [B] of a bound on each clean sequence's negative log-likelihood, in nats per scored token.

    It makes one model call, with dropout as the denoiser has it. The number of masks, or the time, is stratified over
    the batch. The keywords that are not listed here are those of `generate`.

    For a block-causal denoiser it is the sum of each block's bound, given the clean blocks before it. If the denoiser
    has `logits_of_masked(x, masked, t) -> [N, V]`, as an `MDM` does, one pass serves every block. Otherwise each
    sequence has one block picked at random.

    Args:
        where: bools in the shape of x: the tokens to learn, such as a reply. The others are never masked.
        kind: "time_free" masks n of the N tokens, with n uniform, and weights by N / n. "continuous" draws a time, and
            masks each token with the schedule's chance.
        max_weight: limits the weight of sequences with few masks. That steadies the gradient and keeps the same ideal
            denoiser, but the result is then no bound.
        generator: a CPU generator, on every device.

    >>> loss(lambda x, t: torch.zeros(*x.shape, 2), [[0, 1, 1]], mask_id=2).exp()
    tensor([2.])
    """
    network = checked_network(denoiser, mask_id, pad_id, 0.0, shift_logits, schedule)
    checks.one_of("kind", kind, *LOSSES)
    if not max_weight > 0:
        raise ValueError(f"max_weight must be positive, got {max_weight}")
    schedule = network.schedule
    in_one_pass = None if network.shift_logits else getattr(denoiser, "logits_of_masked", None)
    with torch._C._DisableFuncTorch():  # noqa: SLF001  # Masks are chosen on the host, also under torch.func.grad.
        if isinstance(x, Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(x):
            x = torch._C._functorch.get_unwrapped(x)
        network, inputs = network.with_inputs(x, model_kwargs)
        scored = torch.from_numpy(scored_positions(where, x, inputs, network.mask_id))
        blocks = checked_block_rule("auto", None, network.facts).blocks(scored.numpy(), inputs.padding.numpy())
    if in_one_pass is None and not scored.numel():
        return torch.zeros(len(scored), device=inputs.device)
    network = dataclasses.replace(network, has_dropout=True)
    clean = visible = network.first_tokens(inputs)

    if network.facts.block_size is None:
        noise = LOSSES[kind](scored, schedule, generator, 1)
    else:
        one_time = in_one_pass is None or getattr(denoiser, "time_conditioning", True)
        noise = in_blocks(LOSSES[kind], blocks, scored, schedule, generator, one_time=one_time)
    noise = noise._replace(weight=noise.weight.clamp(max=max_weight))
    if network.facts.block_size is not None and in_one_pass is None:
        noise, later = one_block_each(noise, blocks, scored, generator)
        visible = clean.masked_fill(later, network.mask_id)
    masked, t, weight = noise
    t = torch.atleast_2d(t)[0]  # A call has one time for each sequence.

    device = inputs.device
    if in_one_pass is None:
        logits = _rows_of_masked(network, inputs, visible.masked_fill(masked, network.mask_id), masked, t)
    else:
        logits = in_one_pass(clean.to(device), masked.to(device), t, **(model_kwargs or {}))
    if (is_outside := scored & (clean >= logits.shape[1])).any():
        raise ValueError(f"{first_place(is_outside.numpy())} holds an id that is not below V = {logits.shape[1]}")
    nats = _cross_entropy(logits, clean[masked].to(device), network)
    nats = nats.new_zeros(clean.shape).masked_scatter(masked.to(device), nats)
    weight = weight.float().to(device)
    total = nats.sum(1) * weight if weight.dim() == 1 else (nats * weight).sum(1)
    return total / scored.sum(1).clamp(min=1).to(device)


def _rows_of_masked(network: Network, inputs: Inputs, noisy: Tensor, masked: Tensor, t: Tensor) -> Tensor:
    positions = left_aligned(masked.numpy())
    sequences = np.arange(len(noisy))
    arrays = (noisy, t.float(), positions, sequences, np.flatnonzero(positions >= 0))
    x, times, asked, numbers, wanted = (devices.upload(part, inputs.device) for part in arrays)
    return rows_at(Model(network, inputs, inputs.device), x, times, asked, Which(sequences, numbers))[0, wanted]


def _cross_entropy(logits: Tensor, tokens: Tensor, network: Network) -> Tensor:
    banned = [token for token in (network.mask_id, *network.facts.exclude) if token < logits.shape[1]]
    if is_transformed(logits):
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return torch.nn.functional.cross_entropy(
            wide.index_fill(1, tokens.new_tensor(banned), -math.inf), tokens, reduction="none"
        )
    # Unchecked, so that a run that diverges gets a loss of NaN, which its trainer knows how to handle.
    return -log_prob(logits, tokens, exclude=banned, check=False)
