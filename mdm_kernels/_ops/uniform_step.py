"""The posterior of uniform noise, which has no mask.

With a = 1 - m and r = a_t / a_s, Duo gives the next token z the weight (r [z = x] + (1 - r) / V) (a_s p(z) + m_s / V).
Multiplied out, x moves with chance (1 - r) / (a_t V p(x) + m_t). It then becomes a draw from p with chance a_s, and
otherwise a uniform id. DDIM draws a clean token first, and puts all of p on it.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Unpack

from mdm_kernels._core import checks
from mdm_kernels._core.kernels import Backend, Drawn, Request, Scores
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._core.rng import Purpose
from mdm_kernels._core.runner import TOO_CLOSE, KernelRunner
from mdm_kernels._ops import step_inputs
from mdm_kernels._ops.registration import operator
from mdm_kernels.schedules import Linear, Schedule

PosteriorName = Literal["duo", "ddim"]


class Dice(NamedTuple):
    """Uniforms, float64 [b, K] each."""

    moves: Tensor  # Whether a token is replaced,
    to_noise: Tensor  # whether by noise,
    noise: Tensor  # and by which id. Bans do not apply: the noise is the one that the network was trained on.


class Posterior:
    """That of a step from the noise rate `rate_t` to `rate_s`, which are float64."""

    def __init__(self, rate_t: Tensor, rate_s: Tensor, vocabulary: int) -> None:
        fall = rate_t - rate_s
        self._fresh_share = torch.where(fall > 0, fall / (1 - rate_s), 0.0)  # 1 - r.
        self._rate_t = rate_t
        self._rate_s = rate_s
        self._vocabulary = vocabulary

    def move_chance(self, own_probability: Tensor | None = None) -> Tensor:
        """The chance that a token is drawn anew, where p gives it this much. It is largest at the default of 0."""
        total = self._rate_t
        if own_probability is not None:
            total = (1 - total) * self._vocabulary * own_probability + total
        return torch.where(total > 0, self._fresh_share / total, 0.0)

    def denoise(self, runner: KernelRunner, tokens: Tensor, name: PosteriorName, dice: Dice) -> Tensor:
        """The next of contiguous `tokens` [b, K]. An entry that is skipped or invalid keeps its own.

        A row whose coin is above even the largest chance is not read, and in a run of many steps that is most rows.
        """
        coins = dice.moves
        runner = runner.only(coins < self.move_chance())

        def chance(drawn: Drawn) -> Tensor:
            return self.move_chance(drawn.stats.given_logprob.exp().view_as(tokens))

        if name == "ddim":
            clean = runner.draw().tokens.view_as(tokens)
            moves = coins < self.move_chance((clean == tokens).double())
        else:
            request = Request(Scores.PROCESSED, given=tokens.view(-1))
            drawn = runner.draw_settled(request, lambda drawn: (chance(drawn) - coins).abs() < TOO_CLOSE * coins)
            clean = drawn.tokens.view_as(tokens)
            moves = coins < chance(drawn)
        fresh = torch.where(dice.to_noise < self._rate_s, (dice.noise * self._vocabulary).long(), clean)
        return torch.where(moves & (clean >= 0), fresh, tokens)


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
    runner = KernelRunner.of(backend, settings, logits)
    if not x.numel():
        return step_inputs.copy_of(x)
    dice = Dice(*(runner.uniforms(purpose).view(x.shape) for purpose in (Purpose.COIN, Purpose.ROUTE, Purpose.NOISE)))
    posterior = Posterior(rate_t[:, None], rate_s[:, None], logits.shape[2])
    runner = runner.only(step_inputs.may_change(x, logits.shape[2], given))
    return posterior.denoise(runner, x.contiguous(), "ddim" if is_ddim else "duo", dice)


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
