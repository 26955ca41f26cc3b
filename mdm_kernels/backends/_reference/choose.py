"""The two ways to choose masks without looking at the logits."""

import torch
from torch import Tensor

from mdm_kernels._core import rng
from mdm_kernels._core.chances import chances
from mdm_kernels._core.kernels import Choice, CoinFlips, Remask
from mdm_kernels._core.keywords import take
from mdm_kernels._core.rng import Purpose, RngKeys
from mdm_kernels.backends._reference import philox


def choose(choice: Choice, keys: RngKeys) -> Tensor:
    batch, length = choice.x.shape
    starts = torch.arange(batch) * length
    counts = take(choice.counts, torch.arange(batch))
    u = rng.uniform(philox.words(keys, Purpose.CHOICE, starts[:, None], torch.arange(choice.width)))
    places = torch.full((batch, choice.width), -1)
    left = choice.x == choice.mask_id
    for turn in range(choice.width):
        # Take mask number floor(u n), from the left, of the n that have not been taken.
        n = left.sum(-1)
        taking = (n > 0) & (counts > turn)
        position = torch.searchsorted(left.cumsum(-1), (u[:, turn] * n).long()[:, None], right=True)[:, 0]
        places[taking, turn] = (starts + position)[taking]
        left[taking, position[taking]] = False
    return places


def flip_coins(flips: CoinFlips, keys: RngKeys) -> Tensor:
    x = flips.x
    places = torch.arange(x.numel()).view(x.shape)
    coins = philox.uniforms(keys, Purpose.COIN, places)
    reveal, again = chances(flips.rate_t[:, None], flips.rate_s[:, None], flips.remask, flips.eta)
    masked = x == flips.mask_id
    if flips.remask != Remask.NEVER:
        free = ~masked & (x >= 0) if flips.given is None else ~masked & (x >= 0) & ~flips.given
        x.masked_fill_(free & (coins < again), flips.mask_id)
    return torch.where(masked & (coins < reveal), places, -1)
