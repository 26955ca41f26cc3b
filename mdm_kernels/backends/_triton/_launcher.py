"""The backend: it allocates, and launches. Nothing here waits for the device or reads from it."""

# mypy: disable-error-code="arg-type"
# A field of `_records` has the type that a kernel sees. `_entry` says what the host may put there.

import contextlib
import dataclasses
import functools
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import triton
from torch import Tensor

from mdm_kernels._core.kernels import (
    Backend,
    Backward,
    Choice,
    Classes,
    ClassStats,
    CoinFlips,
    Drawn,
    Limit,
    Rank,
    Request,
    Rows,
    RowStats,
    Rule,
    Scores,
    Selected,
    Window,
)
from mdm_kernels._core.params import SamplingParams
from mdm_kernels._core.rng import Purpose, RngKeys
from mdm_kernels.backends._triton import _choose, _classes, _gradient, _lowering, _noise, _plan, _records
from mdm_kernels.backends._triton._entry import entry_point, flattened
from mdm_kernels.backends._triton._language import INTERPRETED
from mdm_kernels.backends._triton._plan import Machine, Plan, ceil_div
from mdm_kernels.backends._triton._stages import DrawStages, rank_candidates

_STATS = len(RowStats._fields)
_WORKSPACE_ARRAYS = len(_records.Workspace._fields)
_ONE_EACH = Plan(block=256)  # For kernels whose places have nothing to do with each other.
_NO_READING = Plan()
_INTERPRETER_LOCK = threading.Lock()
#: (stage, plan, device) -> its compiled kernel. The interpreter has none.
_COMPILED: dict[tuple[str, Plan, int], Any] = {}


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    """The interpreter keeps global state, and NumPy warns of the infinities that the kernels use on purpose."""
    from triton.runtime.interpreter import interpreter_builder

    with _INTERPRETER_LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        usual = interpreter_builder.options
        # It ignores this option of a launch, and would spend a quarter of its time on checks that it then drops.
        interpreter_builder.options = dataclasses.replace(usual, sanitize_overflow=False)
        try:
            yield
        finally:
            interpreter_builder.options = usual


@functools.cache
def _gpu_problem(device: torch.device) -> str | None:
    if torch.version.hip or not torch.cuda.is_available():
        return "PyTorch finds no NVIDIA GPU"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"it needs compute capability 8.0 or later, and this GPU has {major}.{minor}"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton builds its driver module with the C compiler, which can fail in many ways.
        return f"Triton cannot start its driver: {error}"
    return None


@functools.cache
def _gpu(device: torch.device) -> Machine:
    return Machine(torch.cuda.get_device_properties(device).multi_processor_count)


def _needs_float64(rule: Rule) -> bool:
    """The sum of entropies then depends on an order that errors far from the cut can change."""
    return rule.limit == Limit.ENTROPY_BOUND and (rule.rank != Rank.ENTROPY or rule.round_to >= 0)


def _rescores(request: Request, rule: Rule) -> bool:
    """Whether the canvas records other statistics than the rule's, so that the revealed rows are read again."""
    records = request.canvas is not None and request.canvas.logprobs is not None
    return records and request.scores not in (Scores.NONE, rule.scores)


class Triton(Backend):
    runs_on_host = False  # Even under the interpreter, which stands in for a GPU.

    def problem_with(self, device: torch.device) -> str | None:
        if INTERPRETED.value:
            return None if device.type == "cpu" else "TRITON_INTERPRET is set, so Triton serves only CPU tensors"
        if device.type != "cuda":
            return "it serves CUDA tensors (and CPU tensors, slowly, under TRITON_INTERPRET=1)"
        return _gpu_problem(device)

    def machine(self, device: torch.device) -> Machine:
        return _gpu(device) if device.type == "cuda" else Machine(processors=8, coarse=True)

    def options(self, plan: Plan) -> dict[str, Any]:
        return {
            "num_warps": plan.warps,
            "num_stages": 1,
            "maxnreg": plan.registers,  # fault: registers
            "enable_fp_fusion": False,  # The error bounds count each rounding.
            "sanitize_overflow": False,  # The scan wraps on purpose, which TRITON_DEBUG=1 would make a device assert.
        }

    def launch(self, stage: Any, grid: tuple[int, ...], record: type, arguments: list[float], plan: Plan) -> None:
        """Triton's own lookup hashes every argument, which takes several times as long as the launch."""
        key = stage.__name__, plan, -1 if INTERPRETED.value else torch.cuda.current_device()
        if compiled := _COMPILED.get(key):
            compiled[(*grid, 1, 1)](*arguments, stage, plan)
        else:
            _COMPILED[key] = entry_point(record).kernel[grid](*arguments, stage, plan, **self.options(plan))

    def _on(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        """Triton launches on the current device, and on that device's current stream."""
        return torch.cuda.device(device) if device.type == "cuda" else _interpreting()

    def draw(self, rows: Rows, params: SamplingParams, keys: RngKeys, request: Request) -> Drawn:
        device = rows.values.device
        tokens = torch.empty(rows.size, dtype=torch.int64, device=device)
        table = torch.empty(_STATS, rows.size, dtype=torch.float64, device=device) if request.scores else None
        with self._on(device):
            stages = DrawStages(self.launch, self.machine(device), rows, params, keys, request)
            row_words = stages.row_words
            most = _plan.batch_size(rows.size, row_words, 1)
            scratch = torch.empty(most * row_words + 1, dtype=torch.float64, device=device) if row_words else None
            for first in range(0, rows.size, most):
                batch = stages.batch(first, min(most, rows.size - first), scratch)
                stages.draw(batch, flattened(stages.call._replace(tokens=tokens, table=table, batch=batch)))
        return Drawn(tokens, table, False)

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
        size = rows.size
        results = torch.empty(2, size, dtype=torch.int64, device=device)
        machine = self.machine(device)
        for_rule = Request(rule.scores, force_float64=request.force_float64 or _needs_float64(rule))
        if drawn is not None:  # Nothing is read, so nothing need be sent to the device.
            rows, params = Rows(rows.values, size, rows.places), SamplingParams()
        stages = DrawStages(self.launch, machine, rows, params, keys, for_rule)
        rescoring = DrawStages(self.launch, machine, rows, params, keys, request) if _rescores(request, rule) else None

        # One allocation holds the draw's scratch, the selection's arrays and the table, in that order.
        row_words = max(stages.row_words if drawn is None else 0, rescoring.row_words if rescoring else 0)
        most = _plan.batch_size(size, row_words, window.width)
        scratch_words = most * row_words + 1
        scratch = results.new_empty(scratch_words + (_WORKSPACE_ARRAYS + _STATS) * size, dtype=torch.float64)
        *arrays, own_table = (scratch.data_ptr() + 8 * (scratch_words + n * size) for n in range(_WORKSPACE_ARRAYS + 1))
        workspace = _records.Workspace(*arrays)

        tokens, table = (results, own_table) if drawn is None else (drawn.tokens, drawn.table)
        canvas = request.canvas or _records.Canvas()
        candidates = _records.Candidates(window.flags, canvas.tokens, canvas.mask_id)
        selection = _records.Selection(
            draw=None,
            rule=_lowering.rule(rule, device),
            width=window.width,
            counts=window.counts,
            canvas=canvas,
            scored=request.scores != Scores.NONE and request.scores == rule.scores,
            rescored=rescoring is not None,
            results=results,
            workspace=workspace,
        )
        plan = _plan.rank_plan(window.width, stages.plans.reading if rule.counted >= 0 else _NO_READING, machine.coarse)
        may_doubt = drawn is None and rule.rank != Rank.RANDOM and stages.uses_float32

        with self._on(device):
            for first in range(0, size, most):
                batch = stages.batch(first, min(most, size - first), scratch)
                draw = flattened(stages.call._replace(candidates=candidates, tokens=tokens, table=table, batch=batch))
                if drawn is None:
                    stages.draw(batch, draw)
                draw[-1] = 1  # `Batch.queue`: the rows in doubt have a counter of their own.
                if may_doubt:
                    rank_candidates(self.launch, selection._replace(draw=draw, doubting=True), batch, plan)
                    stages.redo(batch, draw)  # fault: redo-in-doubt
                rank_candidates(self.launch, selection._replace(draw=draw), batch, plan)
                if rescoring:
                    batch = rescoring.batch(first, batch.size, scratch)
                    revealed = rescoring.call._replace(places=workspace.revealed, tokens=workspace.redrawn)
                    rescoring.draw(batch, flattened(revealed._replace(table=own_table, batch=batch)))
        return Selected(results, False)

    def _run(self, stage: Any, grid: tuple[int, ...], call: tuple[Any, ...], plan: Plan, device: torch.device) -> None:
        with self._on(device):
            self.launch(stage, grid, type(call), flattened(call), plan)

    def _reading(
        self, rows: Rows, params: SamplingParams, keys: RngKeys, request: Request, table: Tensor
    ) -> tuple[Any, Plan]:
        """The call and the plan for a kernel that only reads the rows, with no filters and no scratch."""
        stages = DrawStages(self.launch, self.machine(table.device), rows, params, keys, request)
        draw = stages.call._replace(filtered=False, table=table, batch=_records.Batch(0, rows.size, 0, None))
        return draw, stages.plans.reading

    def gradient(self, rows: Rows, params: SamplingParams, backward: Backward) -> Tensor:
        values = rows.values
        vocabulary = values.shape[-1]
        request = Request(given=backward.given, cutoffs=backward.cutoffs)
        draw, reading = self._reading(rows, params, RngKeys(0), request, backward.table)
        plan = _plan.weigh_plan(reading, vocabulary, self.machine(values.device).coarse)
        weights = values.new_empty(rows.size, vocabulary)
        programs = ceil_div(rows.size, plan.rows) * ceil_div(vocabulary, plan.block)
        self._run(
            _gradient.gradient,
            (programs,),
            _records.Gradient(flattened(draw), backward.upstream, weights),
            plan,
            values.device,
        )
        return weights

    def draw_by_class(
        self, rows: Rows, params: SamplingParams, keys: RngKeys, request: Request, classes: Classes
    ) -> Tensor:
        table = rows.values.new_empty(len(ClassStats._fields), rows.size, classes.size, dtype=torch.float64)
        draw, reading = self._reading(rows, params, keys, request, table)
        plan = dataclasses.replace(reading, block=1024, registers=255)
        call = _records.ClassDraw(flattened(draw), *classes)
        self._run(_classes.draw_by_class, (rows.size * classes.size,), call, plan, table.device)
        return table

    def choose(self, choice: Choice, keys: RngKeys) -> Tensor:
        x = choice.x
        batch, length = x.shape
        machine = self.machine(x.device)
        plan = _plan.choose_plan(length, machine.coarse)
        span = _plan.choose_span(plan, batch, length, machine)
        places = x.new_empty(batch, choice.width)
        call = _records.Choice(**choice._asdict(), batch=batch, length=length, span=span, keys=keys, places=places)
        self._run(_choose.choose, (ceil_div(batch, plan.rows), ceil_div(length, span)), call, plan, x.device)
        return places

    def flip_coins(self, flips: CoinFlips, keys: RngKeys) -> Tensor:
        x = flips.x
        places = torch.empty_like(x)
        call = _records.CoinFlips(**flips._asdict(), size=x.numel(), length=x.shape[1], keys=keys, places=places)
        self._run(_choose.flip_coins, (ceil_div(call.size, _ONE_EACH.block),), call, _ONE_EACH, x.device)
        return places

    def random_words(self, keys: RngKeys, purpose: Purpose, indices: Tensor) -> Tensor:
        size = len(indices)
        words = indices.new_empty(size, 4)
        call = _records.RandomWords(keys, purpose, indices, size, words)
        self._run(_noise.random_words, (ceil_div(size, _ONE_EACH.block),), call, _ONE_EACH, indices.device)
        return words
