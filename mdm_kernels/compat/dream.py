"""Dream's `sample_tokens`."""

import math
from collections.abc import Iterable

from torch import Tensor

from mdm_kernels._core import checks
from mdm_kernels._core.kernels import Scores
from mdm_kernels._core.options import DrawOptions
from mdm_kernels._ops.sample import score_rows
from mdm_kernels.compat import _arguments

__all__ = ["sample_tokens"]


def sample_tokens(
    logits: Tensor,
    temperature: float = 0.0,
    top_p: float | None = None,
    top_k: int | None = None,
    margin_confidence: bool = False,
    neg_entropy: bool = False,
    *,
    exclude: Iterable[int] | Tensor = (),
) -> tuple[Tensor, Tensor]:
    """Draw from logits [..., V] after temperature, top-p and then top-k, and score each row after those too.

    Args:
        temperature: 0 or less takes the likeliest token, and scores it by the filtered distribution at temperature 1.
        top_p: 0 or less keeps one token, the likeliest with the lowest id.
        top_k: ties with the k-th token stay, as upstream, so 1 is not greedy.
        margin_confidence: the confidence is the largest probability less the second, not the drawn token's.
        neg_entropy: the confidence is minus the entropy. It wins over `margin_confidence`.
        exclude: ids that are never drawn, such as the mask's.

    Returns:
        The confidence, rounded to the dtype of `logits`, and the int64 token, both [...].

    >>> import torch
    >>> sample_tokens(torch.tensor([[1.0, 1.0, 0.0]]), top_k=2)
    (tensor([0.5000]), tensor([0]))
    """
    temperature = _arguments.finite_or_off("temperature", temperature)
    top_p = 1.0 if top_p is None else _arguments.real("top_p", top_p)
    options: DrawOptions = {
        "top_p": top_p if 0 < top_p < 1 else None,
        **_arguments.top_k_with_ties(None if top_k == math.inf else top_k),
        "filter_order": "top_p_first",
        "exclude": checks.token_ids("exclude", exclude),
        "temperature": temperature if top_p > 0 else 0.0,
        "seed": None if temperature else 0,  # Like upstream, only a positive temperature moves torch's generator.
        "check": _arguments.can_check(checks.tensor("logits", logits)),
    }
    token, stats = score_rows(logits, options, Scores.FILTERED if top_p > 0 else Scores.PROCESSED)
    confidence = -stats.entropy if neg_entropy else stats.margin if margin_confidence else stats.logprob.exp()
    return confidence.to(logits.dtype), token
