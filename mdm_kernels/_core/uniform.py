"""The posterior of uniform noise, which has no mask.

With a = 1 - m and r = a_t / a_s, Duo gives the next token z the weight (r [z = x] + (1 - r) / V) (a_s p(z) + m_s / V).
Multiplied out, x moves with chance (1 - r) / (a_t V p(x) + m_t). It then becomes a draw from p with chance a_s, and
otherwise a uniform id. DDIM draws a clean token first, and puts all of p on it.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from mdm_kernels._core import sources
from mdm_kernels._core.kernels import TOKENS_ONLY, Request, RowStats, Scores
from mdm_kernels._core.near_ties import TOO_CLOSE, draw_settled
from mdm_kernels._core.rng import RngKeys
from mdm_kernels._core.runner import KernelRunner
from mdm_kernels._core.sources import Source

PosteriorName = Literal["duo", "ddim"]


class Noised(NamedTuple):
    """N tokens on their way from the noise rate `rate_t` to `rate_s`."""

    tokens: Tensor  # int64 [N], contiguous.
    rate_t: Tensor  # float64 [N].
    rate_s: Tensor


class Dice(NamedTuple):
    """Uniforms, float64 [N] each."""

    moves: Tensor  # Whether a token is replaced,
    to_noise: Tensor  # whether by noise,
    noise: Tensor  # and by which id. Bans do not apply: the noise is the one that the network was trained on.


def _fresh_share(noised: Noised) -> Tensor:
    """1 - r."""
    fall = noised.rate_t - noised.rate_s
    return torch.where(fall > 0, fall / (1 - noised.rate_s), 0.0)


def move_chance(noised: Noised, own_probability: Tensor | float, vocabulary: int) -> Tensor:
    """The chance that a token is drawn anew, where p gives it `own_probability`. It may come out the same."""
    total = (1 - noised.rate_t) * vocabulary * own_probability + noised.rate_t
    return torch.where(total > 0, _fresh_share(noised) / total, 0.0)


def denoise(
    runner: KernelRunner, source: Source, keys: RngKeys, noised: Noised, posterior: PosteriorName, dice: Dice
) -> Tensor:
    """int64 [N]: the next tokens. An entry that is skipped or invalid keeps its own.

    The chance to move is largest at p(x) = 0. A row whose coin is above even that is not read, and in a run of many
    steps that is most rows.
    """
    rows = sources.stored(source)
    vocabulary = rows.values.shape[-1]
    places = sources.places_of(rows, noised.tokens.device)
    coins = dice.moves
    may_move = coins < move_chance(noised, 0.0, vocabulary)
    source = sources.at_places(source, torch.where(may_move, places, -1))

    def chance(stats: RowStats) -> Tensor:
        return move_chance(noised, stats.given_logprob.exp(), vocabulary)

    def is_close(stats: RowStats) -> Tensor:
        return (chance(stats) - coins).abs() < TOO_CLOSE * coins

    if posterior == "ddim":
        clean = runner.draw(source, keys, TOKENS_ONLY).tokens
        moves = coins < move_chance(noised, (clean == noised.tokens).double(), vocabulary)
    else:
        drawn = draw_settled(runner, source, keys, Request(Scores.PROCESSED, given=noised.tokens), is_close)
        clean = drawn.tokens
        moves = coins < chance(drawn.stats)
    fresh = torch.where(dice.to_noise < noised.rate_s, (dice.noise * vocabulary).long(), clean)
    return torch.where(moves & (clean >= 0), fresh, noised.tokens)
