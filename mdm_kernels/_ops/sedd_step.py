"""One step of SEDD's Euler or analytic predictor on the absorbing graph."""

from torch import Tensor
from typing_extensions import Unpack

from mdm_kernels._core import checks
from mdm_kernels._core.kernels import Backend
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._core.rng import Purpose
from mdm_kernels._core.runner import KernelRunner
from mdm_kernels._core.sedd import PredictorName, reveal_by_score, score_factor
from mdm_kernels._ops import step_inputs
from mdm_kernels._ops.registration import operator
from mdm_kernels._ops.sample import rows_in
from mdm_kernels.schedules import Linear, Schedule


@operator(step_inputs.fake_step)
def _sedd_step(backend: Backend, settings: Settings, logits: Tensor, x: Tensor, mask_id: int, factor: Tensor) -> Tensor:
    runner = KernelRunner(backend, settings, logits, mask_id)
    if not x.numel():
        return step_inputs.copy_of(x)
    coins = step_inputs.uniforms(runner, settings, Purpose.COIN, x)
    tokens = reveal_by_score(
        runner, rows_in(logits, x == mask_id), settings.keys, step_inputs.by_place(factor, x), coins
    )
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

    >>> import torch
    >>> sedd_step(torch.tensor([[2, 2]]), torch.tensor([[[0.0, 50.0], [-50.0, -50.0]]]), 0.5, 0.4, mask_id=2)
    tensor([[1, 2]])
    """
    x = checks.sequences(x)
    mask_id = checks.integer("mask_id", mask_id, 0)
    checks.one_of("predictor", predictor, "analytic", "euler")
    start, end = step_inputs.interval(t, s, x)
    rate_t = step_inputs.mask_rates(schedule, start)
    if predictor == "analytic":
        fall = rate_t - step_inputs.mask_rates(schedule, end)
    else:
        fall = (start - end) * checks.tensor("the schedule's derivative", schedule.derivative(start), start.device)
    return step_by_factor(x, log_scores, mask_id, score_factor(rate_t, fall), draw)
