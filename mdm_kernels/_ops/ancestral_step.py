"""One ancestral step from t to s, with ReMDM's remasking and the capped race of float32 samplers."""

import functools

import torch
from torch import Tensor
from typing_extensions import Unpack

from mdm_kernels._core import checks
from mdm_kernels._core.chances import RemaskName, chances, check_remask
from mdm_kernels._core.kernels import Backend, Canvas, CoinFlips, Remask, Request, Scores
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._core.rng import Purpose
from mdm_kernels._core.runner import TOO_CLOSE, KernelRunner
from mdm_kernels._ops import step_inputs
from mdm_kernels._ops.registration import operator
from mdm_kernels.schedules import Linear, Schedule


def capped_race(runner: KernelRunner, reveal: Tensor) -> tuple[Tensor, Tensor]:
    """The best token of each entry, and whether it beat "stay masked". Its tokens have the total weight `reveal` [N].

    This is how float32 samplers draw, and it is biased on purpose.
    """
    floor = runner.params.noise_floor
    stay_noise = -torch.log1p(-runner.uniforms(Purpose.STAY)) + floor

    @functools.cache
    def needed(tokens: Tensor) -> Tensor:
        return ((1 - reveal) * (runner.exponentials(tokens) + floor)).log() - (reveal * stay_noise).log()

    drawn = runner.draw_settled(
        Request(Scores.PROCESSED), lambda drawn: (drawn.stats.logprob - needed(drawn.tokens)).abs() < TOO_CLOSE
    )
    return drawn.tokens, drawn.stats.logprob > needed(drawn.tokens)


@operator(step_inputs.fake_step)
def _ancestral_step(
    backend: Backend,
    settings: Settings,
    logits: Tensor,
    x: Tensor,
    mask_id: int,
    rate_t: Tensor,
    rate_s: Tensor,
    remask: Remask,
    eta: float,
    given: Tensor | None,
) -> Tensor:
    runner = KernelRunner.of(backend, settings, logits, mask_id)
    result = step_inputs.copy_of(x)
    if not x.numel():
        return result
    given = None if given is None else given.contiguous()
    flips = CoinFlips(result, mask_id, rate_t.contiguous(), rate_s.contiguous(), remask, eta, given)
    places = backend.flip_coins(flips, settings.keys)
    if not settings.params.noise_floor:
        runner.at(places).reveal(Request(canvas=Canvas(result, mask_id)))
        return result
    # Under a cap, a race takes the place of each mask's coin.
    reveal = chances(rate_t, rate_s, remask, eta)[0].repeat_interleave(x.shape[1])
    tokens, won = capped_race(runner.only(x == mask_id), reveal)
    return torch.where(won.view(x.shape), tokens.view(x.shape), result)


def ancestral_step(
    x: Tensor,
    logits: Tensor,
    t: float | Tensor,
    s: float | Tensor,
    *,
    mask_id: int,
    schedule: Schedule = Linear(),
    remask: RemaskName = None,
    eta: float | None = None,
    given: Tensor | None = None,
    **draw: Unpack[DrawOptions],
) -> Tensor:
    """Go from time t to s <= t: reveal each mask with chance 1 - m(s) / m(t). Only the revealed rows are read.

    Args:
        x: tokens [B, L].
        logits: [B, L, V].
        t, s: numbers or [B], in [0, 1].
        mask_id: the id of the mask, which is never drawn. It may be V.
        schedule: gives the mask rate m.
        remask, eta: ReMDM. A known token is masked again with chance min(eta, b) for "cap" or eta * b for "rescale",
            where b = min(1, m(s) / (1 - m(t))).
        given: bool [B, L]: positions that are never masked again, such as a prompt. Nor are negative ids.
        **draw: see `DrawOptions`. With `gumbel_cap`, which is biased, "stay masked" runs in the capped race, and
            every masked row is read.

    Returns:
        A new int64 [B, L].

    >>> ancestral_step(torch.tensor([[2, 0]]), torch.tensor([0.0, 50.0]).expand(1, 2, 2), 0.5, 0.0, mask_id=2)
    tensor([[1, 0]])
    """
    x = checks.sequences(x)
    mask_id = checks.integer("mask_id", mask_id, 0)
    start, end = step_inputs.interval(t, s, x)
    if given is not None:
        checks.flags("given", given, x.shape, x.device)
    rate_t = step_inputs.mask_rates(schedule, start)
    rate_s = step_inputs.mask_rates(schedule, end)
    rule, strength = check_remask(remask, eta)
    settings = step_inputs.step_settings(logits, x.shape, x, mask_id, draw)
    return _ancestral_step(settings, logits, x, mask_id, rate_t, rate_s, rule, strength, given)
