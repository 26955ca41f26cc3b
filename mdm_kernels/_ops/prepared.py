"""A short way for eager calls on the CPU whose options are plain numbers and words, which are checked only once.

On a few short rows, checking them again would take longer than the kernel. Each function returns None for a call that
it does not serve, and for an invalid row. The usual way then takes the call, and says what is wrong.
"""

import functools
from typing import Any, cast

import torch
from torch import Tensor

from mdm_kernels._core import checks, options, rules
from mdm_kernels._core.devices import CPU, is_traced
from mdm_kernels._core.kernels import Backend, Canvas, Request, Rows, Rule, Scores, Window
from mdm_kernels._core.limits import MAX_OFFSET
from mdm_kernels._core.options import DrawOptions
from mdm_kernels._core.params import SamplingParams, for_vocabulary
from mdm_kernels._core.rng import RngKeys
from mdm_kernels._ops import step_inputs
from mdm_kernels.backends._cpu import Cpu, PreparedDraw
from mdm_kernels.backends._registry import select

_PLAIN_TYPES = frozenset({int, float, str})
_RULE_TYPES = _PLAIN_TYPES | {type(None), torch.dtype}
_UNPREPARED = (options.OTHER_KEYWORDS | {"exclude"}) - {"seed", "offset"}


def _plain(values: Tensor, draw: DrawOptions) -> tuple[int | None, int, dict[str, Any]] | None:
    """The seed, the offset and the other options, if the call can take the short way."""
    if is_traced() or type(values) is not Tensor or not values.is_cpu:
        return None
    if values.layout is not torch.strided or values.is_nested or not values.is_contiguous():
        return None
    if not (_PLAIN_TYPES.issuperset(map(type, draw.values())) and _UNPREPARED.isdisjoint(draw)):
        return None
    others: dict[str, Any] = {**draw}
    seed, offset = others.pop("seed", None), others.pop("offset", 0)
    if type(offset) is not int or not 0 <= offset <= MAX_OFFSET:
        return None
    return (seed, offset, others) if seed is None or (type(seed) is int and 0 <= seed < 2**63) else None


def _checked(params: SamplingParams, shape: torch.Size, dtype: torch.dtype, draw: dict[str, Any]) -> SamplingParams:
    checks.rows("weights" if params.weights else "logits", torch.empty(shape, dtype=dtype, device="meta"))
    return options.resolve(cast(DrawOptions, draw | {"seed": 0}), shape[:-1], CPU, params).params


@functools.lru_cache(maxsize=256, typed=True)
def _draw(
    backend: Backend, params: SamplingParams, shape: torch.Size, dtype: torch.dtype, /, **draw: Any
) -> PreparedDraw | None:
    if not (isinstance(backend, Cpu) and len(shape) > 1 and shape.numel()):
        return None
    return backend.prepared_draw(shape, dtype, for_vocabulary(_checked(params, shape, dtype, draw), shape[-1]))


def sample(values: Tensor, params: SamplingParams, draw: DrawOptions) -> Tensor | None:
    if (plain := _plain(values, draw)) is None:
        return None
    seed, offset, others = plain
    prepared = _draw(select("auto", CPU), params, values.shape, values.dtype, **others)
    if prepared is None:
        return None
    checks.readable("values", values)
    return prepared(values, options.fresh_seed(CPU) if seed is None else seed, offset)


@functools.lru_cache(maxsize=256, typed=True)
def _step(
    leading: torch.Size, shape: torch.Size, dtype: torch.dtype, mask_id: int, /, *rule: Any, **draw: Any
) -> tuple[SamplingParams, Rule] | None:
    if shape[:-1] != leading or not shape.numel() or mask_id > shape[-1]:
        return None
    params = for_vocabulary(_checked(options.PLAIN_LOGITS, shape, dtype, draw), shape[-1], mask_id)
    return params, rules.rule_for_vocabulary(rules.check_rule(*rule), params, shape[-1])


def confidence_step(
    x: Tensor, logits: Tensor, mask_id: int, rule: tuple[object, ...], count: int, draw: DrawOptions
) -> Tensor | None:
    """`rule` has the first arguments of `check_rule`. x, `mask_id` and `count` are checked."""
    plain = _plain(logits, draw)
    if plain is None or type(x) is not Tensor or not x.is_cpu or not _RULE_TYPES.issuperset(map(type, rule)):
        return None
    seed, offset, others = plain
    batch, length = x.shape
    prepared = _step(x.shape, logits.shape, logits.dtype, mask_id, *rule, **others)
    if prepared is None:
        return None
    checks.readable("logits", logits)
    checks.readable("x", x)
    params, fitted = prepared
    x = step_inputs.copy_of(x)
    keys = RngKeys(options.fresh_seed(CPU) if seed is None else seed, offset)
    request = Request(Scores.NONE, Canvas(x, mask_id))
    window = Window(length, count)
    selected = select("auto", CPU).select(Rows(logits, batch * length), params, keys, request, fitted, window, None)
    return x if selected.all_valid else None
