"""Fast-dLLM's `get_transfer_index`, with the `factor` that dllm adds to it."""

from collections.abc import Iterable

import torch
from torch import Tensor

from mdm_kernels._core import checks, devices, options, rules
from mdm_kernels._core.kernels import TOKENS_ONLY, Backend, Outcome, Rule, Window
from mdm_kernels._core.keywords import PerRow, per_row
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._core.runner import KernelRunner
from mdm_kernels._ops.registration import operator
from mdm_kernels.compat import _arguments
from mdm_kernels.compat._llada_rule import llada_rule, uses_randomness

__all__ = ["get_transfer_index"]


def _fake_transfer(logits: Tensor, x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.bool)


@operator(_fake_transfer)
def _transfer(
    backend: Backend,
    settings: Settings,
    logits: Tensor,
    x: Tensor,
    mask_index: Tensor,
    mask_id: int,
    rule: Rule,
    counts: int | PerRow,
) -> tuple[Tensor, Tensor]:
    runner = KernelRunner.of(backend, settings, logits, mask_id)
    if not x.numel():
        return _fake_transfer(logits, x)
    window = Window(x.shape[1], counts, mask_index.contiguous())
    rule = rules.rule_for_vocabulary(rule, runner.params, logits.shape[2])
    selected = runner.select(TOKENS_ONLY, rule, window)
    proposed = torch.where(mask_index, selected.tokens.view(x.shape), x).contiguous()
    return proposed, selected.outcomes.view(x.shape) == Outcome.REVEALED


def _mask_id_in(x: Tensor, mask_index: Tensor, vocabulary: int) -> int:
    """Upstream does not pass the mask's id, but x holds it wherever `mask_index` is set. V stands for "none"."""
    if devices.is_capturing(x.device):
        raise ValueError("a CUDA graph cannot read the mask's id from x: pass mask_id")
    found = set(x[mask_index].tolist())
    return found.pop() if len(found) == 1 and 0 <= min(found) < vocabulary else vocabulary


def _quotas(num_transfer_tokens: object, x: Tensor) -> int | PerRow:
    """As in dllm, fractions are cut off and a negative number is 0."""
    name = "num_transfer_tokens"
    if num_transfer_tokens is None:
        raise ValueError(f"{name} is needed when there is no threshold and no factor")
    if type(num_transfer_tokens) is int:
        return min(max(num_transfer_tokens, 0), x.shape[1])
    try:
        quotas = torch.as_tensor(num_transfer_tokens, device=x.device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must hold a number for each sequence, got {num_transfer_tokens!r}") from error
    if quotas.is_floating_point():
        if devices.can_look_at(quotas) and quotas.isnan().any():
            raise ValueError(f"{name} holds NaN")
        quotas = quotas.float().clamp(0, x.shape[1]).long()
    return per_row(name, checks.integers(name, checks.option_tensor(name, quotas, x.device)), x.shape[:1])


def _limits(threshold: float | None, factor: float | None, length: int) -> tuple[float | None, float | None]:
    """The threshold or the factor that counts, within its usual range. Neither, if no probability can meet it."""
    if factor is not None:
        factor = _arguments.real("factor", factor)
        return None, None if factor < 0 else min(factor, length + 1.0)
    threshold = _arguments.real("threshold", threshold)
    return None if threshold > 1 else max(threshold, 0.0), None


def _passing_by_chance(mask_index: Tensor, threshold: float | None, factor: float | None) -> Tensor:
    """[B]: how many uniform confidences meet the limit. Which masks hold them is uniform too, so it is drawn apart."""
    confidence = torch.rand(mask_index.shape, device=mask_index.device).masked_fill(~mask_index, -torch.inf)
    if threshold is not None:
        return (confidence >= threshold).sum(1)
    assert factor is not None
    ranks = torch.arange(1, mask_index.shape[1] + 1, device=mask_index.device)
    return (confidence.sort(dim=1, descending=True).values >= 1 - factor / (ranks + 1)).sum(1)


def get_transfer_index(
    logits: Tensor,
    temperature: float,
    remasking: str,
    mask_index: Tensor,
    x: Tensor,
    num_transfer_tokens: Tensor | None = None,
    threshold: float | None = None,
    factor: float | None = None,
    *,
    mask_id: int | None = None,
    round_to: torch.dtype | None = None,
    exclude: Iterable[int] | Tensor = (),
) -> tuple[Tensor, Tensor]:
    """Draw a token for each mask, and choose those to keep. Rows outside `mask_index` are not read.

    Args:
        logits: [B, L, V].
        remasking: the confidence is the token's untempered probability for "low_confidence", and uniform for "random".
        mask_index: bool [B, L].
        x: tokens [B, L].
        num_transfer_tokens: how many to keep, [B] or [B, 1]. It is ignored when there is a threshold or a factor.
        threshold: keep every token whose confidence is at least this, and always the best.
        factor: keep the best, and the k-th while its confidence is at least 1 - factor / (k + 1). It wins over
            `threshold`.
        mask_id: the id that is never drawn. By default it is read from x, which waits for a GPU and breaks a graph.
        round_to: round each confidence to this dtype first.
        exclude: ids whose logits count as -inf, such as the padded columns, `range(len(tokenizer), V)`.

    Returns:
        `x0`, with a draw at each mask and x elsewhere, and the bool `transfer_index`, both [B, L].

    >>> logits, x = torch.tensor([[[0.0, 1.0], [5.0, 0.0]]]), torch.tensor([[2, 2]])
    >>> get_transfer_index(logits, 0.0, "low_confidence", x == 2, x, None, threshold=0.9)
    (tensor([[1, 0]]), tensor([[False,  True]]))
    """
    x = checks.sequences(x)
    vocabulary = checks.rows("logits", logits, x.device).shape[-1]
    checks.shaped("logits", logits, (*x.shape, vocabulary))
    checks.flags("mask_index", mask_index, x.shape, x.device)
    temperature = _arguments.gumbel_temperature(temperature)
    banned = checks.token_ids("exclude", exclude)
    mask_id = _mask_id_in(x, mask_index, vocabulary) if mask_id is None else checks.integer("mask_id", mask_id, 0)

    counts: int | PerRow = 1
    if threshold is None and factor is None:
        counts = _quotas(num_transfer_tokens, x)
    else:
        threshold, factor = _limits(threshold, factor, x.shape[1])
    if remasking == "random" and (threshold is not None or factor is not None):
        counts = PerRow(_passing_by_chance(mask_index, threshold, factor).clamp(min=1), 1)
        threshold = factor = None
    rule = llada_rule(remasking, mask_id, banned, round_to, threshold=threshold, factor=factor)

    draw: DrawOptions = {
        "temperature": temperature,
        "exclude": banned,
        "seed": None if uses_randomness(rule, temperature) else 0,
        "check": _arguments.can_check(logits),
    }
    return _transfer(options.resolve(draw, x.shape, x.device), logits, x, mask_index, mask_id, rule, counts)
