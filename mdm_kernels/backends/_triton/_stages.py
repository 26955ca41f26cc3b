"""The launches that make a draw or a selection. No result changes their sequence, so a CUDA graph can capture it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from mdm_kernels._core.kernels import Request, Rows, Scores
from mdm_kernels._core.params import SamplingParams
from mdm_kernels._core.rng import RngKeys
from mdm_kernels.backends._triton import _lowering, _plan, _rows
from mdm_kernels.backends._triton._block import draw_short
from mdm_kernels.backends._triton._cutoffs import find_cutoffs
from mdm_kernels.backends._triton._decide import finish, redo
from mdm_kernels.backends._triton._entry import flattened
from mdm_kernels.backends._triton._plan import Machine, Plan, ceil_div
from mdm_kernels.backends._triton._records import Batch, Call, Selection
from mdm_kernels.backends._triton._scan import scan
from mdm_kernels.backends._triton._select import CUT, MEASURE, SORT, rank

Launch = Callable[[Any, tuple[int, ...], type, list[float], Plan], None]
"""Takes a stage, the grid, the type of the stage's record, that record `flattened`, and the plan."""


def _format(values: Tensor | None) -> str:
    return "" if values is None else str(values.dtype).removeprefix("torch.")


def _is_aligned(call: Call) -> bool:
    """Whether every row starts at a multiple of 8 tokens in memory."""
    if call.layout.starts is not None or call.layout.outer_stride % 8 or call.layout.inner_stride % 8:
        return False
    return bool(call.data.data_ptr() % (8 * call.data.element_size()) == 0)


class DrawStages:
    """The launches of one draw."""

    def __init__(
        self, launch: Launch, machine: Machine, rows: Rows, params: SamplingParams, keys: RngKeys, request: Request
    ) -> None:
        self._launch = launch
        self._machine = machine
        self.call = call = _lowering.call(rows, params, keys, request)
        strided = call.token_stride != 1 or call.bias.token_stride != 1
        terms = rows.guidance is not None, _format(rows.bias), rows.penalties is not None
        self.plans = _plan.draw_plans(
            call.vocabulary,
            machine.coarse,
            reading=(_format(rows.values), params.weights, strided, *terms),
            method="greedy" if params.greedy or request.take_argmax else "gumbel" if params.gumbel else "inverse_cdf",
            scored=request.scores != Scores.NONE,
            aligned=_is_aligned(call),
            filtered=call.filtered,
            raw=call.raw_scores,
            tempered=params.weights and params.gumbel and params.temperature != 1,
            allowed="" if params.allowed is None else "bits" if call.params.allowed.packed else "flags",
        )

    @property
    def uses_float32(self) -> bool:
        """Whether statistics may come from float32 sums."""
        return self.plans.scan is not None and not self.call.force_float64

    @property
    def row_words(self) -> int:
        """The scratch that each entry of a batch needs. The batch needs one word more."""
        plan = self.plans.scan
        if plan is None:
            return _rows.ROW_ARRAYS.value if self.call.filtered else 0
        return _rows.ROW_ARRAYS.value + ceil_div(self.call.vocabulary, plan.block) * _rows.field_count(plan)

    def batch(self, first: int, size: int, scratch: Tensor | None) -> Batch:
        plan = self.plans.scan
        span = _plan.scan_span(plan, size, self.call.vocabulary, self._machine) if plan else 0
        return Batch(first, size, span, scratch)

    def draw(self, batch: Batch, arguments: list[float]) -> None:
        """`arguments` are `call`, with its results and this batch, flattened."""
        call, plans = self.call, self.plans

        def run(stage: Any, plan: Plan | None) -> None:
            if plan is not None:
                parts = ceil_div(call.vocabulary, batch.span) if stage is scan else 1
                self._launch(stage, (ceil_div(batch.size, plan.rows) * parts,), Call, arguments, plan)

        if call.filtered:
            run(scan, plans.survey)
            run(find_cutoffs, plans.cutoffs)
        run(scan, plans.scan)
        run(finish if plans.scan else draw_short, plans.finish)
        self.redo(batch, arguments)

    def redo(self, batch: Batch, arguments: list[float]) -> None:
        """Do the queued rows in float64. The scratch must still hold what `draw` left there."""
        plan = self.plans.redo
        if plan:
            programs = _plan.redo_programs(plan, batch.size, self.call.vocabulary, self._machine)
            self._launch(redo, (programs,), Call, arguments, plan)


def rank_candidates(launch: Launch, call: Selection, batch: Batch, plan: Plan) -> None:
    """One launch if a sequence is one tile. Otherwise one for each phase, so that many programs share the sorting."""
    if call.width <= plan.block:
        launches = [(MEASURE.value | SORT.value | CUT.value, call.width)]
    else:
        launches = [(MEASURE.value, plan.block), (SORT.value, plan.abreast), (CUT.value, call.width)]
    groups = ceil_div(batch.size // call.width, plan.rows)
    for phases, span in launches:
        arguments = flattened(call._replace(phases=phases, span=span))
        launch(rank, (groups * ceil_div(call.width, span),), Selection, arguments, plan)
