"""What every stage of a draw shares: a row's state, its scratch memory, and the float64 weights of its tokens."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mdm_kernels.backends._triton._language import INF, element, jit, optional, per_row
from mdm_kernels.backends._triton._noise import row_keys
from mdm_kernels.backends._triton._reader import Reader, nothing, open_reader, read
from mdm_kernels.backends._triton._records import Call

LOG2_E = tl.constexpr(1.4426950408889634)

# The fields of a block's summary, of 8 bytes each. The last two exist only with scores.
TOP = tl.constexpr(0)  # The largest value, or +inf if the block makes its row invalid.
DRAW = tl.constexpr(1)  # The sum of the weights, or the two best entrants of the Gumbel race.
MASS = tl.constexpr(2)  # The sum of the weights of the scored distribution.
MOMENT = tl.constexpr(3)  # The sum of those weights times their logarithms.

# The per-row arrays at the start of the scratch memory. A word with the queue's counters follows, then the summaries.
CUTOFFS = tl.constexpr(0)
QUEUE = tl.constexpr(1)  # The rows to redo in float64.
TICKETS = tl.constexpr(2)  # How many pieces of each are done.
ROW_ARRAYS = tl.constexpr(3)


class Entry(NamedTuple):
    """The entries that a program works on. Each field here, and in `Row`, has a value for each of them."""

    slot: Any  # Its number within the batch.
    number: Any  # Within the call.
    present: Any
    place: Any
    live: Any  # Present, and not skipped. Nothing may be looked up for any other.


class Filters(NamedTuple):
    """Each is off where it is out of range."""

    top_k: Any
    top_p: Any
    min_p: Any


class Row(NamedTuple):
    entry: Any
    live: Any
    reader: Any
    keys: Any
    in_range: Any  # Its options are. If not, the row is invalid.
    greedy: Any
    temperature: Any  # 1 where greedy or out of range.
    filters: Any
    cutoff: Any
    summary: Any  # An address.


class Tilt(NamedTuple):
    """How values become weights. Columns, which broadcast over [rows, tokens]."""

    top: Any
    boost: Any  # 1 / T is boost * inverse, since it overflows for a subnormal T.
    inverse: Any
    plain: Any  # T is 1.
    cutoff: Any


@triton.constexpr_function
def field_count(plan: Any) -> int:
    return 4 if plan.scored else 2


@jit
def block_count(call: Call, PLAN: tl.constexpr) -> tl.tensor:
    return (call.vocabulary + (PLAN.block - 1)) // PLAN.block


@jit
def row_array(call: Call, WHICH: tl.constexpr, slot: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return (call.batch.scratch + (call.batch.size.to(tl.int64) * WHICH + slot) * 8).to(tl.pointer_type(DTYPE))


@jit
def field(summary: tl.tensor, WHICH: tl.constexpr, block: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return (summary + (block * field_count(PLAN) + WHICH).to(tl.int64) * 8).to(tl.pointer_type(tl.float64))


@jit
def open_entries(call: Call, slot: tl.tensor, present: tl.tensor) -> Entry:
    slot = slot.to(tl.int64)
    number = slot + call.batch.first
    place = optional(call.places, number, present, number)
    live = present & (place >= 0)
    if call.candidates.flags != 0:
        live &= tl.load(element(call.candidates.flags, place, tl.uint8), live) != 0
    if call.candidates.tokens != 0:
        live &= tl.load(element(call.candidates.tokens, place, tl.int64), live) == call.candidates.mask_id
    return Entry(slot, number, present, place, live)


@jit
def program_entries(call: Call, PLAN: tl.constexpr) -> Entry:
    """For a stage with one program for each `PLAN.rows` entries."""
    slot = tl.program_id(0) * PLAN.rows + tl.arange(0, PLAN.rows)
    return open_entries(call, slot, slot < call.batch.size)


@jit
def _filters(call: Call, entry: Entry) -> tuple[Filters, tl.tensor]:
    """And whether all three are in range."""
    top_k = per_row(call.params.top_k, entry.place, entry.live, tl.int64)
    top_p = per_row(call.params.top_p, entry.place, entry.live, tl.float64)
    min_p = per_row(call.params.min_p, entry.place, entry.live, tl.float64)
    in_range = (top_k >= 0) & (top_p > 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)
    top_k = tl.where(in_range & (top_k < call.vocabulary), top_k, 0).to(tl.int32)
    return Filters(top_k, tl.where(in_range, top_p, 1.0), tl.where(in_range, min_p, 0.0)), in_range


@jit
def open_rows(call: Call, entry: Entry, PLAN: tl.constexpr) -> Row:
    """The compiler drops whatever a stage does not use."""
    live = entry.live
    filters, in_range = _filters(call, entry)
    temperature = per_row(call.params.temperature, entry.place, live, tl.float64)
    in_range &= (temperature >= 0) & (temperature < INF)
    greedy = (temperature == 0) | (per_row(call.params.top_k, entry.place, live, tl.int64) == 1)
    if call.uniforms != 0:
        u = tl.load(element(call.uniforms, entry.number, tl.float64), live)
        in_range &= (u >= 0) & (u < 1)

    cutoff = tl.full(live.shape, -INF, tl.float64)
    if call.filtered != 0:
        cutoff = tl.load(row_array(call, CUTOFFS, entry.slot, tl.float64), live, other=-INF)
    summaries = call.batch.scratch + (call.batch.size.to(tl.int64) * ROW_ARRAYS + 1) * 8
    summary = summaries + entry.slot * block_count(call, PLAN) * (field_count(PLAN) * 8)
    reader = open_reader(call, entry, PLAN)
    keys = row_keys(call.keys, entry.place, live)
    temperature = tl.where(in_range & ~greedy, temperature, 1.0)
    return Row(entry, live, reader, keys, in_range, greedy, temperature, filters, cutoff, summary)


@jit
def read_columns(call: Call, row: Row, columns: tl.tensor, excluding: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """[rows, n]."""
    return read(call, Reader(*[part[:, None] for part in row.reader]), row.live[:, None], columns, excluding, PLAN)


@jit
def read_exactly(call: Call, row: Row, columns: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """float64 [rows, n]."""
    return read_columns(call, row, columns, call.params.exclude.high > 0, PLAN).to(tl.float64)


@jit
def is_valid(row: Row, top: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return row.live & row.in_range & (top > nothing(PLAN)) & (top < INF)


@jit
def tilted(top: tl.tensor, temperature: tl.tensor, cutoff: tl.tensor) -> Tilt:
    boost = tl.where(temperature < 2.0**-500, tl.full(top.shape, 2.0**500, tl.float64), 1.0)
    inverse = 1.0 / (temperature * boost)
    return Tilt(top[:, None], boost[:, None], inverse[:, None], (temperature == 1)[:, None], cutoff[:, None])


@jit
def scored_temperature(call: Call, row: Row) -> tl.tensor:
    return tl.where(call.raw_scores != 0, 1.0, row.temperature)


@jit
def scored_tilt(call: Call, row: Row, top: tl.tensor) -> Tilt:
    return tilted(top, scored_temperature(call, row), tl.where(call.raw_scores != 0, -INF, row.cutoff))


@jit
def level(x: tl.tensor, tilt: Tilt, PLAN: tl.constexpr) -> tl.tensor:
    """The logarithm of the weight, which is 0 at the top."""
    gap = tl.log(x) - tl.log(tilt.top) if PLAN.weights else x - tilt.top
    return tl.where(x >= tilt.cutoff, gap * tilt.boost * tilt.inverse, -INF)


@jit
def unit(top: tl.tensor) -> tl.tensor:
    """Untempered weights are used as they are, times this power of two, which keeps their sum in range."""
    one = tl.full(top.shape, 1.0, tl.float64)
    return tl.where(top > 2.0**500, one * 2.0**-600, tl.where(top < 2.0**-500, one * 2.0**600, one))


@jit
def weight(x: tl.tensor, tilt: Tilt, PLAN: tl.constexpr) -> tl.tensor:
    if PLAN.weights:
        w = tl.where(x >= tilt.cutoff, x * unit(tilt.top), 0.0)
        if tl.min(tilt.plain.to(tl.int32)) == 0:
            w = tl.where(tilt.plain, w, tl.exp(level(x, tilt, PLAN)))
    else:
        w = tl.exp(level(x, tilt, PLAN))
    return w
