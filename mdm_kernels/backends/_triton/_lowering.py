"""Turns the parts of a backend's call into those of `_records`."""

# mypy: disable-error-code="arg-type"
# A field of `_records` has the type that a kernel sees. `_entry` says what the host may put there.

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mdm_kernels._core import sources
from mdm_kernels._core.kernels import Request, Rows, Rule, Scores
from mdm_kernels._core.limits import DTYPES
from mdm_kernels._core.params import SamplingParams
from mdm_kernels._core.rng import RngKeys
from mdm_kernels.backends._device_constants import id_list, once_for_a_run
from mdm_kernels.backends._layout import layout_of
from mdm_kernels.backends._triton import _records
from mdm_kernels.backends._triton._plan import ceil_div
from mdm_kernels.backends._triton._reader import PAGE


def _build_table(ids: tuple[int, ...], device: torch.device) -> Tensor:
    groups = ceil_div(ids[-1] + 1, 8)
    listed = id_list(ids, device)
    table = torch.zeros(groups + ceil_div(ids[-1] + 1, PAGE.value), dtype=torch.int32, device=device)
    bits = 1 << (listed & 7)  # The ids are distinct, so adding bits sets them.
    return table.index_add_(0, torch.cat([listed >> 3, groups + listed // PAGE.value]), bits.repeat(2))


@functools.lru_cache(maxsize=32)
def _table_on_host(ids: tuple[int, ...], pinned: bool) -> Tensor:
    """No copy is kept on a GPU: torch.compile's CUDA graphs refuse a tensor that outlives its call."""
    table = _build_table(ids, torch.device("cpu"))
    return table.pin_memory() if pinned else table


@once_for_a_run
def _id_set(ids: Sequence[int], device: torch.device) -> _records.IdSet:
    if not ids:
        return _records.IdSet()
    low, high = ids[0], ids[-1] + 1
    on_gpu = device.type == "cuda"
    if high - low == len(ids):
        table = None
    elif on_gpu and torch.cuda.is_current_stream_capturing():  # A graph outlives the cache, so it builds its own.
        table = _build_table(tuple(ids), device)
    else:
        table = _table_on_host(tuple(ids), on_gpu).to(device, non_blocking=True)
    return _records.IdSet(low, high, table)


def call(rows: Rows, params: SamplingParams, keys: RngKeys, request: Request) -> _records.Call:
    """It lacks its results and its batch."""
    values, scores = rows.values, request.scores
    allowed, bias, penalties = _records.TokenMask(), _records.Bias(), _records.Penalties()
    if params.allowed is not None:
        allowed = _records.TokenMask(params.allowed, params.allowed.dtype == torch.int32, layout_of(params.allowed))
    if rows.bias is not None:
        bias = _records.Bias(rows.bias, layout_of(rows.bias), rows.bias.stride(-1))
    if rows.penalties is not None:
        # Threads run in step here, so one lookup for each token beats a search among the sequence's keys.
        penalties = _records.Penalties(sources.token_counts(rows.penalties.keys, values.shape[-1]), *rows.penalties[1:])
    return _records.Call(
        data=values,
        layout=layout_of(values),
        token_stride=values.stride(-1),
        vocabulary=values.shape[-1],
        size=rows.size,
        places=rows.places,
        picks=rows.picks,
        guidance=rows.guidance or _records.Guidance(),
        bias=bias,
        penalties=penalties,
        params=params._replace(exclude=_id_set(params.exclude, values.device), allowed=allowed),
        keys=keys,
        filtered=params.filtered and (not params.greedy or scores == Scores.FILTERED),  # No filter removes the top.
        raw_scores=scores == Scores.RAW and (params.temperature != 1 or params.filtered),
        greedy_is_point=scores == Scores.PROCESSED,
        force_float64=request.force_float64,
        uniforms=None if params.gumbel else request.uniforms,
        given=request.given,
        cutoffs=request.cutoffs,
        canvas=request.canvas or _records.Canvas(),
    )


def rule(given: Rule, device: torch.device) -> _records.Rule:
    bits = exponent = 0.0
    if given.round_to >= 0:
        format = torch.finfo(DTYPES[given.round_to])
        bits, exponent = -math.log2(format.eps), math.log2(format.tiny)
    return _records.Rule(
        given.rank, given.limit, given.value, _id_set(given.last, device), bits, exponent, given.counted
    )
