"""The gradient of a given token's log-probability."""

import math

import torch
from torch import Tensor

from mdm_kernels._core import sources
from mdm_kernels._core.kernels import Backward, Rows, RowStats
from mdm_kernels._core.params import SamplingParams
from mdm_kernels.backends._reference.draw import live_chunks, row_params


def gradient(rows: Rows, params: SamplingParams, backward: Backward) -> Tensor:
    places = sources.places_of(rows, torch.device("cpu"))
    result = rows.values.new_zeros(rows.size, rows.values.shape[-1])
    for entries in live_chunks(rows, places):
        table, cutoff, given, upstream = (part[..., entries, None] for part in backward)
        stats = RowStats(*table)
        own = row_params(params, places[entries])
        x = sources.with_bans(sources.read(rows, entries).double(), params, places[entries])

        weights = ((x - x.amax(-1, keepdim=True)) / own.temperature).exp()
        height = -upstream * stats.logprob.exp() / own.temperature
        gradient = torch.where((x >= cutoff) & (weights > 0), weights * height, 0.0)
        is_given = torch.arange(x.shape[1]) == given.clamp(0, x.shape[1] - 1)
        at_given = -upstream * stats.given_logprob.expm1() / own.temperature  # 1 - p would cancel.
        gradient = torch.where(is_given, at_given, gradient)

        is_flat = own.greedy | ~(stats.given_logprob > -math.inf)
        gradient = gradient.masked_fill(is_flat, 0).masked_fill(is_given & stats.given_logprob.isnan(), math.nan)
        result[entries] = gradient.to(result.dtype)
    return result
