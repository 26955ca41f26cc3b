"""The weight of every token of a row."""

import torch
from torch import Tensor

from mdm_kernels._core import sources
from mdm_kernels._core.kernels import Curves, Rows
from mdm_kernels._core.keywords import take
from mdm_kernels._core.law import Law
from mdm_kernels.backends._reference.draw import live_chunks


def weigh(rows: Rows, law: Law, curves: Curves) -> Tensor:
    places = sources.places_of(rows, torch.device("cpu"))
    result = rows.values.new_zeros(rows.size, rows.values.shape[-1])
    for entries in live_chunks(rows, places):
        top, height, cutoff = (part[entries, None] for part in curves)
        x = sources.with_bans(sources.read(rows, entries).double(), law, places[entries])
        weights = ((x - top) / take(law.temperature, places[entries])[:, None]).exp()
        result[entries] = torch.where((x >= cutoff) & (weights > 0), weights * height, 0.0).to(result.dtype)
    return result
