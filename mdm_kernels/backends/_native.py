"""What the two C++ backends share: they allocate the results, and hand records to csrc/common/binding.h.

A record arrives as the struct with the same fields, a tensor as its address, and None as null.
"""

import abc
from collections.abc import Sequence

import torch
from torch import Tensor

from mdm_kernels._core.devices import CPU
from mdm_kernels._core.kernels import (
    Automaton,
    Backend,
    Backward,
    Choice,
    Classes,
    ClassStats,
    CoinFlips,
    Drawn,
    Request,
    Rows,
    RowStats,
    Rule,
    Selected,
    Walk,
    Walked,
    Window,
)
from mdm_kernels._core.limits import FORMATS
from mdm_kernels._core.params import SamplingParams
from mdm_kernels._core.rng import Purpose, RngKeys
from mdm_kernels.backends._device_constants import id_list, once_for_a_run
from mdm_kernels.backends._layout import layout_of, two_level_layout

_STATS = len(RowStats._fields)
_INT64 = torch.int64
_EXCLUDE, _ALLOWED = SamplingParams._fields.index("exclude"), SamplingParams._fields.index("allowed")


def _rows(rows: Rows) -> tuple[object, ...]:
    values, size, places, picks, guidance, bias, penalties = rows
    shape, strides = values.shape, values.stride()
    layout = two_level_layout(shape, strides) or layout_of(values)
    added = None if bias is None else (bias, FORMATS[bias.dtype], layout_of(bias), bias.stride(-1))
    format = FORMATS[values.dtype]
    return values, format, shape[-1], layout, strides[-1], size, places, picks, guidance, added, penalties


@once_for_a_run
def _id_set(ids: Sequence[int], device: torch.device) -> tuple[object, ...]:
    """Kernels know a single run of ids, such as the mask alone, by its ends. Only other lists go to the device."""
    if not ids:
        return ()
    is_one_run = ids[-1] - ids[0] < len(ids)
    return None if is_one_run else id_list(tuple(ids), device), len(ids), ids[0], ids[-1]


def _params(params: SamplingParams, device: torch.device) -> tuple[object, ...]:
    if not params.exclude and params.allowed is None:
        return params
    fields: list[object] = list(params)
    fields[_EXCLUDE] = _id_set(params.exclude, device)
    if params.allowed is not None:
        fields[_ALLOWED] = (params.allowed, params.allowed.dtype == torch.int32, layout_of(params.allowed))
    return tuple(fields)


class Native(Backend):
    @abc.abstractmethod
    def run(self, kernel: str, device: torch.device, call: tuple[object, ...]) -> bool:
        """Run the compiled module's function `kernel`. Returns whether every row is known to be valid."""

    def draw(self, rows: Rows, params: SamplingParams, keys: RngKeys, request: Request) -> Drawn:
        device = rows.values.device
        tokens = torch.empty(rows.size, dtype=_INT64, device=device)
        table = torch.empty(_STATS, rows.size, dtype=torch.float64, device=device) if request.scores else None
        call = (_rows(rows), _params(params, device), keys, request, tokens, table)
        return Drawn(tokens, table, self.run("draw", device, call))

    def reveal(self, rows: Rows, params: SamplingParams, keys: RngKeys, request: Request) -> bool:
        if not self.runs_on_host:
            return super().reveal(rows, params, keys, request)  # A GPU's kernels pass their state in the results.
        return self.run("draw", CPU, (_rows(rows), _params(params, CPU), keys, request, None, None))

    def select(
        self,
        rows: Rows,
        params: SamplingParams,
        keys: RngKeys,
        request: Request,
        rule: Rule,
        window: Window,
        drawn: Drawn | None,
    ) -> Selected:
        device = (rows.values if drawn is None else drawn.tokens).device
        like = rows.places if request.canvas is None else request.canvas.tokens  # `new_empty` is twice as fast.
        table = torch.empty(2, rows.size, dtype=_INT64, device=device) if like is None else like.new_empty(2, rows.size)
        tokens, stats = (None, None) if drawn is None else drawn[:2]
        draw = (_rows(rows), _params(params, device), keys, request, tokens, stats)
        lowered = rule._replace(last=_id_set(rule.last, device)) if rule.last else rule  # type: ignore[arg-type]
        return Selected(table, self.run("select", device, (draw, lowered, window, table)))

    def gradient(self, rows: Rows, params: SamplingParams, backward: Backward) -> Tensor:
        values = rows.values
        weights = values.new_empty(rows.size, values.shape[-1])
        draw = (_rows(rows), _params(params, values.device), None, None, None, None)
        self.run("gradient", values.device, (draw, backward, weights))
        return weights

    def draw_by_class(
        self, rows: Rows, params: SamplingParams, keys: RngKeys, request: Request, classes: Classes
    ) -> Tensor:
        device = rows.values.device
        table = torch.empty(len(ClassStats._fields), rows.size, classes.size, dtype=torch.float64, device=device)
        self.run("draw_by_class", device, ((_rows(rows), _params(params, device), keys, request, None, table), classes))
        return table

    def walk(self, automaton: Automaton, call: Walk) -> Walked:
        walked = call.blank()
        self.run(
            "walk", CPU, (automaton, call, len(automaton.accepting), call.weights.shape[1], *call.rows.shape, *walked)
        )
        return walked

    def choose(self, choice: Choice, keys: RngKeys) -> Tensor:
        x = choice.x
        places = x.new_empty(x.shape[0], choice.width)
        self.run("choose", x.device, (*choice, *x.shape, keys, places))
        return places

    def flip_coins(self, flips: CoinFlips, keys: RngKeys) -> Tensor:
        places = torch.empty_like(flips.x)
        self.run("flip_coins", places.device, (*flips, *places.shape, keys, places))
        return places

    def random_words(self, keys: RngKeys, purpose: Purpose, indices: Tensor) -> Tensor:
        words = indices.new_empty(indices.shape[0], 4)
        self.run("random_words", indices.device, (keys, purpose, indices, indices.shape[0], words))
        return words
