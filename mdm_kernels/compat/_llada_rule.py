"""What LLaDA and Fast-dLLM share: how they draw, and their own definition of confidence."""

from collections.abc import Sequence

import torch

from mdm_kernels._core import checks, rules
from mdm_kernels._core.kernels import Rank, Rule


def llada_rule(
    remasking: str,
    mask_id: int,
    banned: Sequence[int],
    round_to: torch.dtype | None,
    *,
    threshold: float | None = None,
    factor: float | None = None,
    last: Sequence[int] = (),
) -> Rule:
    """A token's confidence is its untempered probability in a softmax that covers the mask, which is never drawn."""
    checks.one_of("remasking", remasking, "low_confidence", "random")
    rule = rules.check_rule(threshold=threshold, factor=factor, last=last, round_to=round_to)
    if remasking == "random":
        return rules.check_rule(rank="random")
    return rule if mask_id in banned else rule._replace(counted=mask_id)


def uses_randomness(rule: Rule, temperature: float) -> bool:
    """Like upstream, greedy decoding leaves torch's generator alone."""
    return temperature != 0 or rule.rank == Rank.RANDOM
