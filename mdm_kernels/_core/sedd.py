"""SEDD on the absorbing graph: a mask is revealed with chance min(1, c S), where S is the sum of its scores."""

from typing import Literal

import torch
from torch import Tensor

from mdm_kernels._core.capped_race import capped_race
from mdm_kernels._core.kernels import Request, RowStats, Scores
from mdm_kernels._core.near_ties import TOO_CLOSE, draw_settled
from mdm_kernels._core.rng import RngKeys
from mdm_kernels._core.runner import KernelRunner
from mdm_kernels._core.sources import Source

PredictorName = Literal["analytic", "euler"]


def score_factor(rate_t: Tensor, fall: Tensor) -> Tensor:
    """c, as the mask rate falls by `fall` from `rate_t`.

    With sigma = -log(1 - m), the analytic predictor's exp(sigma_t - sigma_s) - 1 is this for the fall m(t) - m(s), and
    Euler's (t - s) sigma'(t) is this for (t - s) m'(t).
    """
    return torch.where(fall > 0, fall / (1 - rate_t), 0.0)


def reveal_by_score(runner: KernelRunner, source: Source, keys: RngKeys, factor: Tensor, coins: Tensor) -> Tensor:
    """int64 [N]: the token of each entry that is revealed, and -1 elsewhere. Its c and its coin are float64 [N].

    S is the network's own: a temperature or a filter changes which token is drawn, but not when.
    """
    if runner.params.noise_floor:
        scored = runner.draw(source, keys, Request(Scores.RAW, force_float64=True))
        chance = (factor.log() + scored.stats.log_normaliser).exp().clamp(max=1)
        tokens, won = capped_race(runner, source, keys, chance)
        return torch.where(won, tokens, -1)
    needed = coins.log() - factor.log()

    def is_close(stats: RowStats) -> Tensor:
        return (stats.log_normaliser - needed).abs() < TOO_CLOSE

    drawn = draw_settled(runner, source, keys, Request(Scores.RAW), is_close)
    return torch.where(drawn.stats.log_normaliser > needed, drawn.tokens, -1)
