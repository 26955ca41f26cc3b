"""DiffusionGemma's step: the draws of lowest entropy are accepted, and every other position becomes noise again."""

from typing import NamedTuple

import torch
from torch import Tensor

from mdm_kernels._core import rules, sources
from mdm_kernels._core.drawer import Drawer
from mdm_kernels._core.kernels import TOKENS_ONLY, Limit, Outcome, Rank, Rule, Scores, Window
from mdm_kernels._core.rng import RngKeys
from mdm_kernels._core.sources import Source
from mdm_kernels._core.uniform import uniform_ids


class Renoised(NamedTuple):
    tokens: Tensor  # int64 [N]: the draw where it was accepted, else a uniform id. -1 if skipped or invalid.
    accepted: Tensor  # bool [N].


def accept_or_renoise(drawer: Drawer, source: Source, keys: RngKeys, bound: float, width: int) -> Renoised:
    """For N >= 1 entries, `width` to a sequence. Entropies are those of the distribution that is drawn from.

    In order of rising entropy, a draw is accepted while the entropies before it sum to at most `bound`.
    """
    rows = sources.stored(source)
    vocabulary = rows.values.shape[-1]
    rule = rules.fitted_rule(Rule(Rank.ENTROPY, Limit.ENTROPY_BOUND, bound, Scores.FILTERED), drawer.law, vocabulary)
    selected = drawer.select(source, keys, TOKENS_ONLY, rule, Window(width, 1))
    accepted = selected.outcomes == Outcome.REVEALED
    noise = uniform_ids(drawer, keys, sources.places_of(rows, accepted.device), vocabulary)
    return Renoised(torch.where(accepted | (selected.tokens < 0), selected.tokens, noise), accepted)
