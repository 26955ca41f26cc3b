"""The capped race of float32 samplers, in which "stay masked" runs against a row's tokens. It is biased on purpose."""

import torch
from torch import Tensor

from mdm_kernels._core import sources
from mdm_kernels._core.kernels import Request, Scores
from mdm_kernels._core.near_ties import TOO_CLOSE, redrawn
from mdm_kernels._core.rng import Purpose, RngKeys
from mdm_kernels._core.runner import KernelRunner
from mdm_kernels._core.sources import Source


def capped_race(runner: KernelRunner, source: Source, keys: RngKeys, reveal: Tensor) -> tuple[Tensor, Tensor]:
    """The best token of each entry, and whether it won, [N] each. Its tokens have the total weight `reveal` [N]."""
    floor = runner.params.noise_floor
    places = sources.places_of(sources.stored(source), reveal.device)
    request = Request(Scores.PROCESSED)
    drawn = runner.draw(source, keys, request)
    stay_noise = -torch.log1p(-runner.uniforms(keys, Purpose.STAY, places)) + floor
    token_noise = runner.exponentials(keys, places, drawn.tokens) + floor
    needed = ((1 - reveal) * token_noise).log() - (reveal * stay_noise).log()
    close = (drawn.stats.logprob - needed).abs() < TOO_CLOSE
    return drawn.tokens, redrawn(runner, source, keys, request, drawn, close).stats.logprob > needed
