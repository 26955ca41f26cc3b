"""The backend: it allocates, and launches. Nothing here waits for the device or reads from it."""

# mypy: disable-error-code="arg-type"
# A field of a record has the type that a kernel sees. `_entry` says what the host may put there.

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
from mdm_kernels.backends._triton import _choose, _classes, _gradient, _noise, _select
from mdm_kernels.backends._triton._draw import Draw, address, id_set
from mdm_kernels.backends._triton._entry import entry_point, flattener
from mdm_kernels.backends._triton._language import INTERPRETED
from mdm_kernels.backends._triton._plan import Machine, Plan, ceil_div, choose_plan, rank_plan
from mdm_kernels.backends._triton._records import Batch, Keys

_STATS = len(RowStats._fields)
_PLAIN = Plan()  # For kernels that read no rows.
_INTERPRETER_LOCK = threading.Lock()
#: (kernel's name, plan, device) -> its compiled form. The interpreter has none.
_COMPILED: dict[tuple[str, Plan, torch.device], Any] = {}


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


def _rank(draw: Draw, plan: Plan, batch: Batch, width: int, *arguments: float) -> None:
    """One launch if a sequence is one block. Otherwise one for each phase, so that many programs share the sorting."""
    launches = [(_select.ALL_PHASES, width)]
    if width > plan.block:
        launches = [(_select.MEASURE, plan.block), (_select.SORT, plan.abreast), (_select.CUT, width)]
    for phases, span in launches:
        draw.launch(_select.rank, plan, ceil_div(width, span), batch, *arguments, phases.value, span, width=width)


class Triton(Backend):
    runs_on_host = False  # Even under the interpreter, which stands in for a GPU.

    def problem_with(self, device: torch.device) -> str | None:
        if INTERPRETED.value:
            return None if device.type == "cpu" else "TRITON_INTERPRET is set, so Triton serves only CPU tensors"
        if device.type != "cuda":
            return "it serves CUDA tensors (and CPU tensors, slowly, under TRITON_INTERPRET=1)"
        return _gpu_problem(device)

    def machine(self, device: torch.device) -> Machine:
        return _gpu(device) if device.type == "cuda" else Machine(processors=1, coarse=True)

    def options(self, plan: Plan) -> dict[str, Any]:
        return {
            "num_warps": plan.warps,
            "num_stages": 1,
            "maxnreg": plan.registers,  # fault: registers
            "enable_fp_fusion": False,  # The error bounds count each rounding.
            "sanitize_overflow": False,  # The scan wraps on purpose, which TRITON_DEBUG=1 would make a device assert.
        }

    def launch(self, device: torch.device, kernel: Any, plan: Plan, programs: int, *arguments: float) -> None:
        """Triton's own lookup hashes every argument, which takes several times as long as the launch."""
        key = kernel.__name__, plan, device
        with self._on(device):
            if compiled := _COMPILED.get(key):
                compiled[programs, 1, 1](*arguments, plan)
            else:
                _COMPILED[key] = entry_point(kernel)[programs, 1, 1](*arguments, plan, **self.options(plan))

    def _on(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        """Triton launches on the current device, and on that device's current stream."""
        if device.type != "cuda":
            return _interpreting()
        return contextlib.nullcontext() if device.index == torch.cuda.current_device() else torch.cuda.device(device)

    def draw(self, rows: Rows, params: SamplingParams, keys: RngKeys, request: Request) -> Drawn:
        values, scores = rows.values, request.scores
        tokens = values.new_empty(rows.size, dtype=torch.int64)
        table = values.new_empty(_STATS, rows.size, dtype=torch.float64) if scores else None
        draw = Draw(self, rows, params, keys, request)
        plans = draw.plans(scores, request.take_argmax)
        batches, _ = draw.allocate(plans.scan)
        for entries in batches:
            draw.run(plans, Batch(*entries, address(tokens), address(table), int(scores == Scores.PROCESSED)))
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
        size, width = rows.size, window.width
        if drawn is not None:  # No row is read, so any tensor of the device can stand for them.
            rows, params = Rows(drawn.tokens.view(torch.float64), size, rows.places), SamplingParams()
        if _needs_float64(rule):
            request = request._replace(force_float64=True)
        results = torch.empty(2, size, dtype=torch.int64, device=rows.values.device)
        draw = Draw(self, rows, params, keys, request, window.flags)
        plans = draw.plans(rule.scores)
        batches, spare = draw.allocate(plans.scan, width, (6 + _STATS) * size)
        tiers, shortfalls, ranked, order, revealed, redrawn, own_table = range(spare, spare + 7 * 8 * size, 8 * size)
        tokens, table = (address(results), own_table) if drawn is None else map(address, drawn[:2])

        scored = request.scores == rule.scores != Scores.NONE
        # If the canvas records other statistics than the rule's, the revealed rows are read again.
        records = request.canvas is not None and request.canvas.logprobs is not None
        rescored = records and request.scores not in (Scores.NONE, rule.scores)
        lowered = rule._replace(last=id_set(rule.last, results.device))
        selection = _select.Selection(
            lowered,
            width,
            window.counts,
            window.left,
            scored,
            rescored,
            results,
            tiers,
            shortfalls,
            ranked,
            order,
            revealed,
        )
        arguments = flattener(_select.Selection)(selection)
        plan = rank_plan(plans.classes if rule.counted >= 0 else _PLAIN, width, draw.machine.coarse)
        may_doubt = drawn is None and rule.rank != Rank.RANDOM and not (plans.scan.short or request.force_float64)

        for entries in batches:
            batch = Batch(*entries, tokens, table, int(rule.scores == Scores.PROCESSED), selecting=1)
            if drawn is None:
                draw.run(plans, batch)
            if may_doubt:
                doubting = batch._replace(doubting=1)
                _rank(draw, plan, doubting, width, *arguments)
                draw.redo(plans.redo, doubting)  # fault: redo-in-doubt
            _rank(draw, plan, batch, width, *arguments)
            if rescored:
                batch = Batch(*entries[:-1], revealed, redrawn, own_table, int(request.scores == Scores.PROCESSED))
                draw.run(draw.plans(request.scores), batch)
        return Selected(results, False)

    def gradient(self, rows: Rows, params: SamplingParams, backward: Backward) -> Tensor:
        vocabulary = rows.values.shape[-1]
        results = rows.values.new_empty(rows.size, vocabulary)
        draw = Draw(self, rows, params, RngKeys(0), Request(given=backward.given, cutoffs=backward.cutoffs))
        plan = draw.plans().gradient
        arguments = address(backward.upstream), address(results)
        draw.read(_gradient.gradient, plan, ceil_div(vocabulary, plan.block), backward.table, *arguments)
        return results

    def draw_by_class(
        self, rows: Rows, params: SamplingParams, keys: RngKeys, request: Request, classes: Classes
    ) -> Tensor:
        table = rows.values.new_empty(len(ClassStats._fields), rows.size, classes.size, dtype=torch.float64)
        draw = Draw(self, rows, params, keys, request)
        arguments = address(classes.members), address(classes.starts), classes.size
        draw.read(_classes.draw_by_class, draw.plans().classes, classes.size, table, *arguments)
        return table

    def _fill(self, results: Tensor, kernel: Any, plan: Plan, programs: int, keys: RngKeys, *more: float) -> Tensor:
        """For a kernel that reads no rows."""
        self.launch(results.device, kernel, plan, programs, address(results), *flattener(Keys)(keys), *more)
        return results

    def choose(self, choice: Choice, keys: RngKeys) -> Tensor:
        batch, length = choice.x.shape
        plan = choose_plan(length, self.machine(choice.x.device).coarse)
        programs = ceil_div(batch, plan.rows) * ceil_div(length, plan.block)
        arguments = *flattener(_choose.Choice)(choice), batch, length
        return self._fill(choice.x.new_empty(batch, choice.width), _choose.choose, plan, programs, keys, *arguments)

    def flip_coins(self, flips: CoinFlips, keys: RngKeys) -> Tensor:
        x = flips.x
        arguments = *flattener(_choose.CoinFlips)(flips), x.numel(), x.shape[1]
        programs = ceil_div(x.numel(), _PLAIN.block)
        return self._fill(torch.empty_like(x), _choose.flip_coins, _PLAIN, programs, keys, *arguments)

    def random_words(self, keys: RngKeys, purpose: Purpose, indices: Tensor) -> Tensor:
        size = len(indices)
        arguments = purpose.value, address(indices), size
        programs = ceil_div(size, _PLAIN.block)
        return self._fill(indices.new_empty(size, 4), _noise.random_words, _PLAIN, programs, keys, *arguments)
