"""Lets a decision that hangs on a row's statistics come out as float64's, at the cost of float32's for most rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from mdm_kernels._core import sources
from mdm_kernels._core.kernels import Drawn, Request, RowStats
from mdm_kernels._core.rng import RngKeys
from mdm_kernels._core.runner import KernelRunner
from mdm_kernels._core.sources import Computed, Source

#: Ten times the error that a kernel's statistic may have, and three times the relative one where that is promised.
TOO_CLOSE = 1e-4


def draw_settled(
    runner: KernelRunner,
    source: Source,
    keys: RngKeys,
    request: Request,
    is_close: Callable[[RowStats], Tensor],
) -> Drawn:
    """A scored draw, in which the entries that `is_close` flags, as bool [N], have float64's statistics.

    On a GPU the second kernel is always launched, as looking would mean a wait. It reads only the flagged rows.
    """
    if isinstance(source, Computed):  # Its rows are float64 already, and dear to make twice.
        return runner.draw(source, keys, request._replace(force_float64=True))
    drawn = runner.draw(source, keys, request)
    return redrawn(runner, source, keys, request, drawn, is_close(drawn.stats))


def redrawn(
    runner: KernelRunner, source: Source, keys: RngKeys, request: Request, drawn: Drawn, close: Tensor
) -> Drawn:
    """`drawn`, with float64's statistics where `close` is set."""
    if runner.backend.runs_on_host and not close.any():
        return drawn
    in_doubt = sources.at_places(
        source, torch.where(close, sources.places_of(sources.stored(source), close.device), -1)
    )
    exact = runner.draw_unchecked(in_doubt, runner.params, keys, request._replace(force_float64=True))
    assert drawn.table is not None and exact.table is not None
    return drawn._replace(table=torch.where(close, exact.table, drawn.table))
