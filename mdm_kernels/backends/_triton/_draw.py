"""The arguments and the launches of one draw. No result changes their sequence, so a CUDA graph can capture it."""

# mypy: disable-error-code="arg-type"
# A field of a record has the type that a kernel sees. `_entry` says what the host may put there.

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from mdm_kernels._core.kernels import Penalties, Request, Rows, Scores
from mdm_kernels._core.params import SamplingParams
from mdm_kernels._core.rng import RngKeys
from mdm_kernels.backends._device_constants import id_list, once_for_a_run
from mdm_kernels.backends._layout import layout_of
from mdm_kernels.backends._triton._cutoffs import find_cutoffs
from mdm_kernels.backends._triton._decide import finish, redo
from mdm_kernels.backends._triton._entry import flattener
from mdm_kernels.backends._triton._plan import Plan, Plans, ceil_div, draw_plans, scan_span
from mdm_kernels.backends._triton._records import Batch, Call, IdSet, Matrix
from mdm_kernels.backends._triton._rows import WORDS
from mdm_kernels.backends._triton._scan import scan

#: The most scratch memory for one batch of rows, in 8-byte words (64 MiB).
SCRATCH_WORDS = 2**23

_STORED = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.uint16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
    torch.bool: tl.uint8,
    torch.int32: tl.int32,
}


def address(array: Tensor | None) -> int:
    return 0 if array is None else array.data_ptr()


@once_for_a_run
def id_set(ids: Sequence[int], device: torch.device) -> IdSet | None:
    if not ids:
        return None
    low, high = ids[0], ids[-1] + 1
    if high - low == len(ids):
        return IdSet(low, high, None)
    listed = id_list(tuple(ids), device)
    return IdSet(low, high, listed[torch.searchsorted(listed, torch.arange(low, high, device=device))])


def _counts(penalties: Penalties, vocabulary: int) -> Tensor:
    """Threads run in step here, so one lookup for each token beats a search among the sequence's keys."""
    keys = penalties.keys
    columns = (keys >> 1).clamp_(-1, vocabulary).add_(8)  # Padding, and a mask beyond the logits, go to spare columns.
    counts = keys.new_zeros(len(keys), vocabulary + 16, dtype=torch.int32)
    counts.scatter_(1, columns, 1).scatter_add_(1, columns, (keys & 1).int())
    return counts[:, None, 8:-8].expand(-1, penalties.length, -1)


def _matrix(values: Tensor | None) -> Matrix | None:
    return None if values is None else Matrix(values, *layout_of(values), values.stride(-1))


def _stored(matrix: Matrix | None) -> Any:
    return matrix and _STORED[matrix.data.dtype]


def _is_aligned(matrix: Matrix) -> bool:
    """Whether every row starts at a multiple of 8 tokens in memory."""
    first = matrix.data.data_ptr() // matrix.data.element_size()
    return matrix.starts is None and (first | matrix.outer_stride | matrix.inner_stride) % 8 == 0


class Draw:
    def __init__(
        self,
        backend: Any,
        rows: Rows,
        params: SamplingParams,
        keys: RngKeys,
        request: Request,
        flags: Tensor | None = None,
    ) -> None:
        values = rows.values
        vocabulary = values.shape[-1]
        self.machine = backend.machine(values.device)
        self._launch = functools.partial(backend.launch, values.device)
        self._rows = rows
        self._params = params
        self._call = Call(
            logits=_matrix(values),
            bias=_matrix(rows.bias),
            counts=rows.penalties and _matrix(_counts(rows.penalties, vocabulary)),
            allowed=_matrix(params.allowed),
            exclude=id_set(params.exclude, values.device),
            vocabulary=vocabulary,
            size=rows.size,
            picks=rows.picks,
            guidance=rows.guidance,
            penalties=rows.penalties,
            params=params,
            keys=keys,
            force_float64=request.force_float64,
            uniforms=None if params.gumbel else request.uniforms,
            given=request.given,
            cutoffs=request.cutoffs,
            canvas=request.canvas,
            flags=flags,
            batch=None,
            plan=None,
        )
        self._inputs = flattener(Call)(self._call)[: -len(Batch._fields)]

    def plans(self, scores: Scores = Scores.NONE, take_argmax: bool = False) -> Plans:
        call = self._call
        params = self._params
        terms = [matrix for matrix in (call.logits, call.bias, call.counts) if matrix]
        strided = any(matrix.token_stride != 1 for matrix in terms)
        loads = "aligned"
        if strided or not all(map(_is_aligned, terms)):  # The terms of a fused row would each need their own shift.
            loads = "single" if strided or call.guidance or len(terms) > 1 else "shifted"
        filtered = params.filtered and (not params.greedy or scores == Scores.FILTERED)  # No filter removes the top.
        return draw_plans(
            call.vocabulary,
            self.machine.coarse,
            method="greedy" if params.greedy or take_argmax else "gumbel" if params.gumbel else "inverse_cdf",
            scored=scores != Scores.NONE,
            filtered=filtered,
            raw=scores == Scores.RAW and not params.greedy and (params.temperature != 1 or filtered),
            loads=loads,
            stored=_stored(call.logits),
            bias=_stored(call.bias),
            allowed=_stored(call.allowed),
            weights=params.weights,
            strided=strided,
            guided=call.guidance is not None,
            penalised=call.penalties is not None,
            divided=call.penalties is not None and call.penalties.repetition != 1,
        )

    def allocate(
        self, plan: Plan, width: int = 1, spare: int = 0
    ) -> tuple[list[tuple[int, int, int, int, int, int]], int]:
        """Scratch for batches of whole sequences of `width`, and `spare` more words.

        Returns the first fields of each `Batch`, and the address of the spare words.
        """
        size, vocabulary = self._call.size, self._call.vocabulary
        row_words = WORDS.value * (self._params.filtered if plan.short else 1 + ceil_div(vocabulary, plan.block))
        most = min(size, max(1, SCRATCH_WORDS // max(1, row_words * width)) * width)
        self._scratch = self._rows.values.new_empty(most * row_words + spare, dtype=torch.float64)
        scratch = address(self._scratch)
        common = scan_span(plan, most, vocabulary, self.machine), row_words, scratch, address(self._rows.places)
        batches = [(first, min(most, size - first), *common) for first in range(0, size, most)]
        return batches, scratch + 8 * most * row_words

    def read(self, kernel: Any, plan: Plan, parts: int, table: Tensor, *more: float) -> None:
        """Launch a kernel that needs no scratch."""
        batch = Batch(size=self._call.size, places=address(self._rows.places), table=address(table))
        self.launch(kernel, plan, parts, batch, *more)

    def launch(self, kernel: Any, plan: Plan, parts: int, batch: Batch, *more: float, width: int = 1) -> None:
        """With `parts` programs for each group of rows, or of sequences of `width`."""
        self._launch(kernel, plan, ceil_div(batch.size // width, plan.rows) * parts, *self._inputs, *batch, *more)

    def run(self, plans: Plans, batch: Batch) -> None:
        scanned = not plans.scan.short
        parts = ceil_div(self._call.vocabulary, batch.span)
        if plans.scan.filtered:
            if scanned:
                self.launch(scan, plans.survey, parts, batch)
            self.launch(find_cutoffs, plans.cutoffs, 1, batch)
        if scanned:
            self.launch(scan, plans.scan, parts, batch)
        self.launch(finish, plans.finish, 1, batch)
        if scanned and (plans.redo.scored or plans.redo.method == "inverse_cdf"):
            self.redo(plans.redo, batch)

    def redo(self, plan: Plan, batch: Batch) -> None:
        """Do the queued rows in float64. The scratch must still hold what `run` left there."""
        pieces = batch.size * ceil_div(self._call.vocabulary, plan.tile)
        self._launch(redo, plan, min(pieces, 3 * self.machine.processors), *self._inputs, *batch)
