"""SEDD on the absorbing graph: a mask is revealed with chance min(1, c S), where S is the sum of its scores."""

from typing import Literal

import torch
from torch import Tensor
from typing_extensions import Unpack

from mdm_kernels._core import checks
from mdm_kernels._core.kernels import Backend, Request, Scores
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._core.rng import Purpose
from mdm_kernels._core.runner import TOO_CLOSE, KernelRunner
from mdm_kernels._ops import step_inputs
from mdm_kernels._ops.ancestral_step import capped_race
from mdm_kernels._ops.registration import operator
from mdm_kernels.schedules import Linear, Schedule

PredictorName = Literal["analytic", "euler"]


def score_factor(schedule: Schedule, predictor: PredictorName, t: Tensor, s: Tensor) -> Tensor:
    """c, for the step from t to s.

    With sigma = -log(1 - m), the analytic predictor's exp(sigma_t - sigma_s) - 1 is the fall m(t) - m(s) over 1 - m(t).
    Euler's (t - s) sigma'(t) is the same for the fall (t - s) m'(t).
    """
    rate = step_inputs.mask_rates(schedule, t)
    if predictor == "analytic":
        fall = rate - step_inputs.mask_rates(schedule, s)
    else:
        fall = (t - s) * checks.tensor("the schedule's derivative", schedule.derivative(t), t.device)
    return torch.where(fall > 0, fall / (1 - rate), 0.0)


def reveal_by_score(runner: KernelRunner, factor: Tensor, coins: Tensor) -> Tensor:
    """int64 [N]: the token of each entry that is revealed, and -1 elsewhere. Its c and its coin are float64 [N].

    S is the network's own: a temperature or a filter changes which token is drawn, but not when.
    """
    if runner.params.noise_floor:
        scored = runner.draw(Request(Scores.RAW, force_float64=True))
        tokens, won = capped_race(runner, (factor.log() + scored.stats.log_normaliser).exp().clamp(max=1))
        return torch.where(won, tokens, -1)
    needed = coins.log() - factor.log()
    drawn = runner.draw_settled(
        Request(Scores.RAW), lambda drawn: (drawn.stats.log_normaliser - needed).abs() < TOO_CLOSE
    )
    return torch.where(drawn.stats.log_normaliser > needed, drawn.tokens, -1)


@operator(step_inputs.fake_step)
def _sedd_step(backend: Backend, settings: Settings, logits: Tensor, x: Tensor, mask_id: int, factor: Tensor) -> Tensor:
    runner = KernelRunner.of(backend, settings, logits, mask_id)
    if not x.numel():
        return step_inputs.copy_of(x)
    tokens = reveal_by_score(runner.only(x == mask_id), step_inputs.by_place(factor, x), runner.uniforms(Purpose.COIN))
    return step_inputs.written(x, tokens)


def step_by_factor(x: Tensor, log_scores: Tensor, mask_id: int, factor: Tensor, draw: DrawOptions) -> Tensor:
    """`sedd_step` for a caller that has its own c, as float64 [B]."""
    settings = step_inputs.step_settings(log_scores, x.shape, x, mask_id, draw)
    return _sedd_step(settings, log_scores, x, mask_id, factor)


def sedd_step(
    x: Tensor,
    log_scores: Tensor,
    t: float | Tensor,
    s: float | Tensor,
    *,
    mask_id: int,
    schedule: Schedule = Linear(1e-3),
    predictor: PredictorName = "analytic",
    **draw: Unpack[DrawOptions],
) -> Tensor:
    """Go from time t to s <= t: reveal each mask with chance min(1, c S), where S is the sum of its scores.

    Its token is drawn by score. Masks may outlast s = 0: `ancestral_step` to s = 0 is SEDD's last, denoising step.

    Args:
        x: tokens [B, L].
        log_scores: [B, L, V], as SEDD's network returns them. Only the rows of masks are read.
        t, s: numbers or [B], in [0, 1].
        mask_id: the id of the mask, which is neither drawn nor part of S. It may be V.
        schedule: gives the mask rate m, and the total noise sigma = -log(1 - m). The default is SEDD's "loglinear".
        predictor: c is exp(sigma(t) - sigma(s)) - 1 for "analytic", and (t - s) sigma'(t) for "euler". They are the
            same if m is linear.
        **draw: see `DrawOptions`. A temperature or a filter changes which token is drawn, but not S. With
            `gumbel_cap`, which is biased, "stay masked" runs in the capped race.

    Returns:
        A new int64 [B, L].

    >>> sedd_step(torch.tensor([[2, 2]]), torch.tensor([[[0.0, 50.0], [-50.0, -50.0]]]), 0.5, 0.4, mask_id=2)
    tensor([[1, 2]])
    """
    x = checks.sequences(x)
    mask_id = checks.integer("mask_id", mask_id, 0)
    checks.one_of("predictor", predictor, "analytic", "euler")
    factor = score_factor(schedule, predictor, *step_inputs.interval(t, s, x))
    return step_by_factor(x, log_scores, mask_id, factor, draw)
