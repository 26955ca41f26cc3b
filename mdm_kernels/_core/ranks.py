"""Rankings that the select kernel cannot make alone: with Gumbel noise, or among scores from several calls."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mdm_kernels._core import rules, sources
from mdm_kernels._core.kernels import (
    TOKENS_ONLY,
    Drawn,
    Outcome,
    Rank,
    Request,
    RowStats,
    Rule,
    Scores,
    Selected,
    Window,
)
from mdm_kernels._core.limits import TIE_SLACK
from mdm_kernels._core.rng import Purpose
from mdm_kernels._core.runner import TOO_CLOSE, KernelRunner

_DROPPED_BITS = 20  # As in the select kernel, so that equal distributions tie in whatever order their terms were added.


class Noise(NamedTuple):
    """A candidate is ranked by its confidence plus `scale` times Gumbel noise."""

    scale: Tensor  # float64, by sequence.
    on_log: bool  # Whether a probability is taken as its log first.


def gumbels(uniforms: Tensor) -> Tensor:
    return -(-uniforms.clamp(min=2.0**-54).log()).log()


def ranking(keys: Tensor) -> Tensor:
    """The rank of each of float64 [b, K], from 0 for the highest. Ties go to the leftmost, and NaN goes last."""
    bits = keys.nan_to_num(-math.inf).contiguous().view(torch.int64)
    rounded = ((bits + 2 ** (_DROPPED_BITS - 1)) & -(2**_DROPPED_BITS)).view(torch.float64)
    return rounded.argsort(dim=1, descending=True, stable=True).argsort(dim=1)


def may_swap(keys: Tensor, sizes: Tensor) -> Tensor:
    """Which of [b, K] could change places with another, if each rests on a kernel's statistic of this size."""
    errors = TOO_CLOSE * sizes.abs() + 2.0 ** (_DROPPED_BITS - 50) * keys.abs()
    lows, order = (keys - errors).sort(dim=1)  # NaN goes last, and then fails every comparison.
    highs = (keys + errors).gather(1, order)
    swaps = torch.zeros_like(keys, dtype=torch.bool)
    swaps[:, 1:] = lows[:, 1:] <= highs.cummax(1).values[:, :-1]
    swaps[:, :-1] |= lows[:, 1:] <= highs[:, :-1]
    return torch.zeros_like(swaps).scatter_(1, order, swaps)


def confident_draws(runner: KernelRunner, threshold: float, scores: Scores) -> Tensor:
    """int64 [N]: each draw whose probability is at least `threshold` > 0, and -1 for the others."""
    least = math.log(threshold)
    request = Request(rules.simplest(scores, runner.params))
    drawn = runner.draw_settled(request, lambda drawn: (drawn.stats.logprob - least).abs() < TOO_CLOSE)
    # An exact tie meets the threshold, as in the select kernel.
    return torch.where(drawn.stats.logprob >= least * (1 + TIE_SLACK) - 2.0**-54, drawn.tokens, -1)


def _shortfalls(rank: Rank, stats: RowStats) -> Tensor:
    if rank == Rank.PROBABILITY:
        return stats.logprob
    return -stats.entropy if rank == Rank.ENTROPY else -stats.margin_deficit


def select_with_noise(runner: KernelRunner, request: Request, rule: Rule, window: Window, noise: Noise) -> Selected:
    """`KernelRunner.select`, for a rule with no limit. It has no host sync."""
    runner = runner.at(sources.candidates(runner.places, window, request.canvas))
    shifts = noise.scale[:, None] * gumbels(runner.uniforms(Purpose.RANK)).view(-1, window.width)

    def noisy(stats: RowStats) -> Tensor:
        shortfalls = _shortfalls(rule.rank, stats).view_as(shifts)
        return shifts + (shortfalls.expm1() if rule.rank == Rank.PROBABILITY and not noise.on_log else shortfalls)

    def is_close(drawn: Drawn) -> Tensor:
        return may_swap(noisy(drawn.stats), _shortfalls(rule.rank, drawn.stats).view_as(shifts))

    drawn = runner.draw_settled(Request(rule.scores), is_close)
    # The kernel still applies the counts and `last`. It gets the ranks in place of entropies.
    drawn.stats.entropy.copy_(ranking(noisy(drawn.stats)).view(-1))
    selected = runner.select_among(drawn, TOKENS_ONLY, rule._replace(rank=Rank.ENTROPY), window)
    runner.only(selected.outcomes != Outcome.PASSED_OVER).reveal(request)  # An invalid row leaves its mark too.
    return selected
