"""Confidence steps as they would be written in plain PyTorch, each in several ways, so that the fastest can be raced.

They check nothing and reveal one mask in each sequence. None bans the mask, so its column must be absent or hopeless.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from mdm_kernels._bench import peers

Proposal = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Logits [..., V] -> the confidence and the token of each row, both [...]."""


def drawn_by(pick: Callable[[Tensor], Tensor]) -> Proposal:
    def propose(logits: Tensor) -> tuple[Tensor, Tensor]:
        probs = logits.softmax(-1, dtype=torch.float64)
        tokens = pick(probs)
        return probs.gather(-1, tokens[..., None]).squeeze(-1), tokens

    return propose


def greedy(logits: Tensor) -> tuple[Tensor, Tensor]:
    return logits.softmax(-1, dtype=torch.float64).max(-1)


def greedy_rounded(logits: Tensor) -> tuple[Tensor, Tensor]:
    """LLaDA's own arithmetic: the softmax stays in the dtype of the logits."""
    tokens = logits.argmax(-1, keepdim=True)
    return logits.softmax(-1).gather(-1, tokens).squeeze(-1), tokens.squeeze(-1)


# torch.multinomial is the Gumbel form with checks added.
DRAWN = {"float64 cumsum": drawn_by(peers.search), "float64 Gumbel": drawn_by(peers.gumbel_race)}
GREEDY: dict[str, Proposal] = {"float64 softmax": greedy, "bfloat16 softmax": greedy_rounded}


def score_every_row(x: Tensor, logits: Tensor, mask_id: int, propose: Proposal) -> tuple[Tensor, Tensor]:
    """The confidence and the token at each position of x. A position with no mask has a confidence of -inf."""
    confidence, tokens = propose(logits)
    return confidence.masked_fill_(x != mask_id, -math.inf), tokens


def score_masked_rows(x: Tensor, logits: Tensor, mask_id: int, propose: Proposal) -> tuple[Tensor, Tensor]:
    """The same with less arithmetic, but finding the masks is a host sync."""
    masks = (x == mask_id).nonzero(as_tuple=True)
    confidence, tokens = propose(logits[masks])
    return confidence.new_full(x.shape, -math.inf).index_put_(masks, confidence), x.index_put(masks, tokens)


Scorer = Callable[[Tensor, Tensor, int, Proposal], tuple[Tensor, Tensor]]
SCORERS: dict[str, Scorer] = {"every row": score_every_row, "masked rows": score_masked_rows}


def reveal_best(block: Tensor, logits: Tensor, mask_id: int, score: Scorer, propose: Proposal) -> Tensor:
    """One step, in place, on `block` [B, n] with its logits [B, n, V]."""
    confidence, tokens = score(block, logits, mask_id, propose)
    best = confidence.argmax(1, keepdim=True)
    return block.scatter_(1, best, tokens.gather(1, best))


def step(x: Tensor, logits: Tensor, *, mask_id: int, score: Scorer, propose: Proposal, start: int = 0) -> Tensor:
    """A new x. Rows before position `start` are not read."""
    x = x.clone()
    if start:
        reveal_best(x[:, start:], logits[:, start:], mask_id, score, propose)
        return x
    return reveal_best(x, logits, mask_id, score, propose)
