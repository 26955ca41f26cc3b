"""Every statistic of a row, for the drop-in replacements that need more than `sample_scored` returns."""

import torch
from torch import Tensor

from mdm_kernels._core import checks, options
from mdm_kernels._core.kernels import Backend, Request, RowStats, Scores
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._core.runner import KernelRunner
from mdm_kernels._ops.registration import operator


def _fake_table(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty((len(RowStats._fields), *logits.shape[:-1]), dtype=torch.float64)


@operator(_fake_table)
def _row_stats(
    backend: Backend,
    settings: Settings,
    logits: Tensor,
    where: Tensor | None,
    given: Tensor | None,
    force_float64: bool,
) -> Tensor:
    given = None if given is None else given.contiguous().view(-1)
    request = Request(Scores.FILTERED, force_float64=force_float64, given=given)
    table = KernelRunner.of(backend, settings, logits).only(where).draw(request).table
    assert table is not None
    return table.view(len(table), *logits.shape[:-1])


def row_stats(
    logits: Tensor,
    draw: DrawOptions,
    *,
    where: Tensor | None = None,
    given: Tensor | None = None,
    force_float64: bool = False,
) -> RowStats:
    """Of logits [..., V] at the temperature of `draw`, or at 1 if that is 0. They are NaN outside `where` [...]."""
    leading = checks.rows("logits", logits).shape[:-1]
    if where is not None:
        checks.flags("where", where, leading, logits.device)
    if given is not None:
        given = checks.shaped("the tokens", checks.integers("the tokens", given, logits.device), leading)
    settings = options.resolve({"seed": 0, **draw}, leading, logits.device)
    return RowStats(*_row_stats(settings, logits, where, given, force_float64).unbind())
