"""The two ways to choose masks without looking at the logits."""

import torch
from torch import Tensor

from mdm_kernels._core import rng
from mdm_kernels._core.chances import chances
from mdm_kernels._core.kernels import Choice, Remask, Toss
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


def toss(toss: Toss, keys: RngKeys) -> Tensor:
    x = toss.x
    places = torch.arange(x.numel()).view(x.shape)
    coins = philox.uniforms(keys, Purpose.COIN, places)
    reveal, again = chances(toss.rate_t[:, None], toss.rate_s[:, None], toss.remask, toss.eta)
    masked = x == toss.mask_id
    if toss.remask != Remask.NEVER:
        free = ~masked & (x >= 0) if toss.given is None else ~masked & (x >= 0) & ~toss.given
        x.masked_fill_(free & (coins < again), toss.mask_id)
    return torch.where(masked & (coins < reveal), places, -1)
