"""One step of diffusion with uniform noise, which has no mask."""

from torch import Tensor
from typing_extensions import Unpack

from mdm_kernels._core import checks
from mdm_kernels._core.kernels import Backend
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._core.rng import Purpose
from mdm_kernels._core.runner import KernelRunner
from mdm_kernels._core.uniform import Dice, Noised, PosteriorName, denoise
from mdm_kernels._ops import step_inputs
from mdm_kernels._ops.registration import operator
from mdm_kernels._ops.sample import rows_in
from mdm_kernels.schedules import Linear, Schedule


@operator(step_inputs.fake_step)
def _uniform_step(
    backend: Backend,
    settings: Settings,
    logits: Tensor,
    x: Tensor,
    rate_t: Tensor,
    rate_s: Tensor,
    is_ddim: bool,
    given: Tensor | None,
) -> Tensor:
    runner = KernelRunner(backend, settings, logits)
    if not x.numel():
        return step_inputs.copy_of(x)
    rows = rows_in(logits, step_inputs.may_change(x, logits.shape[2], given))
    noised = Noised(x.contiguous().view(-1), step_inputs.by_place(rate_t, x), step_inputs.by_place(rate_s, x))
    purposes = (Purpose.COIN, Purpose.ROUTE, Purpose.NOISE)
    dice = Dice(*(step_inputs.uniforms(runner, settings, purpose, x) for purpose in purposes))
    return denoise(runner, rows, settings.keys, noised, "ddim" if is_ddim else "duo", dice).view(x.shape)


def uniform_step(
    x: Tensor,
    logits: Tensor,
    t: float | Tensor,
    s: float | Tensor,
    *,
    schedule: Schedule = Linear(),
    posterior: PosteriorName = "duo",
    given: Tensor | None = None,
    **draw: Unpack[DrawOptions],
) -> Tensor:
    """Go from time t to s <= t under uniform noise. Only the rows of tokens that might change are read.

    With a = 1 - m, r = a(t) / a(s) and the network's p, the next token z has the weight
    (r [z = x] + (1 - r) / V) (a(s) p(z) + m(s) / V).

    Args:
        x: tokens [B, L]. At t = 1 they are uniform ids. An id outside [0, V), such as padding, never changes.
        logits: [B, L, V].
        t, s: numbers or [B], in [0, 1].
        schedule: gives m, the chance that a token has been replaced by noise.
        posterior: "duo" is the distribution above. "ddim" is that of diffusers' `DiscreteDDIMScheduler`, which first
            draws a clean token and puts all of p on it.
        given: bool [B, L]: positions that never change, such as a prompt.
        **draw: see `DrawOptions`. They shape p. The noise always covers all V ids, and is gone once m(s) = 0.

    Returns:
        A new int64 [B, L].

    >>> import torch
    >>> uniform_step(torch.tensor([[0, 1]]), torch.tensor([0.0, 50.0]).expand(1, 2, 2), 0.5, 0.0)
    tensor([[1, 1]])
    """
    x = checks.sequences(x)
    checks.one_of("posterior", posterior, "duo", "ddim")
    start, end = step_inputs.interval(t, s, x)
    if given is not None:
        checks.flags("given", given, x.shape, x.device)
    rate_t = step_inputs.mask_rates(schedule, start)
    rate_s = step_inputs.mask_rates(schedule, end)
    settings = step_inputs.step_settings(logits, x.shape, x, None, draw)
    return _uniform_step(settings, logits, x, rate_t, rate_s, posterior == "ddim", given)
