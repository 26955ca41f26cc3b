"""DiffusionGemma's step: the draws of lowest entropy are accepted, and every other position becomes noise again."""

from typing import NamedTuple

import torch
from torch import Tensor

from mdm_kernels._core import rules, sources
from mdm_kernels._core.kernels import TOKENS_ONLY, Limit, Outcome, Rank, Rule, Scores, Window
from mdm_kernels._core.rng import RngKeys
from mdm_kernels._core.runner import KernelRunner
from mdm_kernels._core.sources import Source


class Renoised(NamedTuple):
    tokens: Tensor  # int64 [b, K]: the draw where it was accepted, else a uniform id. -1 if skipped or invalid.
    accepted: Tensor  # bool [b, K].


def accept_or_renoise(runner: KernelRunner, source: Source, keys: RngKeys, bound: float, noise: Tensor) -> Renoised:
    """For the entries of `noise`, int64 [b, K]. Entropies are those of the distribution that is drawn from.

    In order of rising entropy, a draw is accepted while the entropies before it sum to at most `bound`.
    """
    vocabulary = sources.stored(source).values.shape[-1]
    rule = rules.rule_for_vocabulary(
        Rule(Rank.ENTROPY, Limit.ENTROPY_BOUND, bound, Scores.FILTERED), runner.params, vocabulary
    )
    selected = runner.select(source, keys, TOKENS_ONLY, rule, Window(noise.shape[1], 1))
    tokens = selected.tokens.view_as(noise)
    accepted = selected.outcomes.view_as(noise) == Outcome.REVEALED
    return Renoised(torch.where(accepted | (tokens < 0), tokens, noise), accepted)
