"""The one pass over the logits: a float32 summary of each block. docs/internals/triton.md derives the error bounds.

A tile is [depth, workers, lanes, 8] tokens. A worker is a warp and has one block, so no reduction leaves its warp.
"""

import triton.language as tl

from mdm_kernels.backends._triton._language import INF, any_of, fma32, jit, only_if, steps
from mdm_kernels.backends._triton._noise import GUMBEL_LEAD, RowKeys, lead_bits, words
from mdm_kernels.backends._triton._reader import Reader, nothing, value_bytes
from mdm_kernels.backends._triton._records import Call
from mdm_kernels.backends._triton._rows import (
    DRAW,
    LOG2_E,
    MASS,
    MOMENT,
    ROW_ARRAYS,
    TOP,
    Row,
    field,
    field_count,
    open_entries,
    open_rows,
    row_array,
)
from mdm_kernels.backends._triton._tiles import groups, read_tile

#: Adding this to a float32 below 2^22 rounds it to an integer, which is left in the low bits.
ROUNDER = tl.constexpr(1.5 * 2**23)
#: Tokens further below their block's top than this many powers of two are raised to it.
REACH = tl.constexpr(100.0)


@jit
def anchor(top: tl.tensor, rate: tl.tensor) -> tl.tensor:
    """A block's weights are 2^(x * rate - anchor): an integer near top * rate, which each stage works out alike."""
    return (top.to(tl.float32) * rate.to(tl.float32) + ROUNDER) - ROUNDER


@jit
def fast_weights(x: tl.tensor, top: tl.tensor, rate: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """2^(x * rate - anchor) in float32, and x as it was used. The error does not grow with top - x.

    The result is meaningless unless |top * rate| < 2^20 and 2^-60 < rate < 2^60, which `_decide` checks.
    """
    high = rate.to(tl.float32)
    x = tl.maximum(x, top - (REACH.value / rate).to(x.dtype))
    bias = ROUNDER.value - anchor(top, rate)
    biased = fma32(x.to(tl.float32), high, bias)
    minus_whole = bias - biased
    if x.dtype == tl.float64:
        fraction = (x * rate + minus_whole.to(tl.float64)).to(tl.float32)
    else:
        fraction = fma32(x, (rate - high.to(tl.float64)).to(tl.float32), fma32(x, high, minus_whole))
    bits = tl.exp2(fraction).to(tl.uint32, bitcast=True) + (biased.to(tl.uint32, bitcast=True) << 23)
    return bits.to(tl.float32, bitcast=True), x


@jit
def _total(w: tl.tensor) -> tl.tensor:
    """Each worker's sum: three roundings in float32, whatever order the compiler picks, and the rest in float64."""
    pairs = tl.reshape(w, (w.shape[0], w.shape[1], w.shape[2], 2, 2, 2))
    eights = tl.sum(tl.sum(tl.sum(pairs, 5), 4), 3)
    return tl.sum(tl.sum(eights.to(tl.float64), 0), 1)


@jit
def _least_noise(call: Call, row: Row, shift: tl.tensor, group: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """A lower bound on E + noise_floor from each token's leading bits, in the rotated order of the tile."""
    own = row.keys
    keys = RowKeys(own.seed[None, :, None], own.offset[None, :, None], own.coordinate[None, :, None])
    w0, w1, w2, w3 = words(keys, GUMBEL_LEAD, group + (call.params.first_token >> 3))
    if not PLAN.aligned:
        turn = (shift & 4)[None, :, None] != 0
        w0, w1, w2, w3 = tl.where(turn, w2, w0), tl.where(turn, w3, w1), tl.where(turn, w0, w2), tl.where(turn, w1, w3)
        turn = (shift & 2)[None, :, None] != 0
        w0, w1, w2, w3 = tl.where(turn, w3, w0), tl.where(turn, w0, w1), tl.where(turn, w1, w2), tl.where(turn, w2, w3)
        turn = (shift & 1)[None, :, None] != 0
        w0, w1, w2, w3 = (
            tl.where(turn, w0 << 16 | w3 >> 16, w0),
            tl.where(turn, w1 << 16 | w0 >> 16, w1),
            tl.where(turn, w2 << 16 | w1 >> 16, w2),
            tl.where(turn, w3 << 16 | w2 >> 16, w3),
        )
    lane = tl.arange(0, 8)[None, None, None, :]
    lead = lead_bits(w0[:, :, :, None], w1[:, :, :, None], w2[:, :, :, None], w3[:, :, :, None], lane)
    floor = tl.floor(call.params.noise_floor * 2.0**16) * 2.0**-16
    # These are the bits of 128 + lead / 2^16, which saves a conversion. The sum is exact.
    return (lead | 0x43000000).to(tl.float32, bitcast=True) + (floor - 128.0).to(tl.float32)


@jit
def _handicap(x: tl.tensor, top: tl.tensor, half_gap: tl.tensor, rate: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """At most 1.0001 / weight, where the block's top has a weight of 1. Every clamp errs downward."""
    rate = tl.where(rate < 2.0**100, rate, 2.0**100)
    if PLAN.weights:
        result = (top / x).to(tl.float32)
        if PLAN.tempered:
            powers = tl.maximum(tl.log2(tl.minimum(result, 2.0**126)) - 2.0**-20, 0.0)
            result = tl.where(x > 0, tl.exp2(powers * (rate / LOG2_E).to(tl.float32)), INF)
    else:
        result = tl.exp2((half_gap * (2 * rate).to(x.dtype)).to(tl.float32))
    return result


@jit
def _two_best(cost: tl.tensor, shift: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Each worker's cheapest token (low word), and a lower bound on the cost of all its others (high word)."""
    # Costs order as their bits do, with NaN last. Their low bits make way for the token's place in the block.
    place = tl.arange(0, PLAN.depth)[:, None, None, None] * (PLAN.lanes * 8) + tl.arange(0, 8)[None, None, None, :]
    keys = cost.to(tl.uint32, bitcast=True) & (2**32 - PLAN.block) | place.to(tl.uint32)
    firsts = tl.min(tl.min(keys, 3), 0)
    beyond = firsts ^ 0xFFFFFFFF  # Adding this wraps a lane's best key round to the very end.
    seconds = tl.min(tl.min(keys + beyond[None, :, :, None], 3), 0) - beyond
    firsts |= (tl.arange(0, PLAN.lanes)[None, :] * 8).to(tl.uint32)
    best = tl.min(firsts, 1)
    second = tl.min(tl.where(firsts == best[:, None], seconds, firsts), 1)
    token = best & (PLAN.block - 8) | (best - shift.to(tl.uint32)) & 7
    second = tl.minimum(second & (2**32 - PLAN.block), 0x7F800000)
    return (second.to(tl.uint64) << 32 | token.to(tl.uint64)).to(tl.float64, bitcast=True)


@jit
def _summarise(call: Call, row: Row, x: tl.tensor, shift: tl.tensor, block: tl.tensor, PLAN: tl.constexpr) -> None:
    largest = tl.max(tl.max(tl.max(x, 3), 0), 1)
    top = tl.where(largest > nothing(PLAN), largest, 1.0)[None, :, None, None]
    # Halves cannot overflow. As none is negative, their sum is NaN only if a value is NaN or +inf.
    half_gap = tl.fma(x, tl.full((), -0.5, x.dtype), top * 0.5)
    probe = tl.sum(tl.sum(tl.sum(half_gap, 3), 0), 1)
    # Thread p of the warp writes field p. With a shape of one entry for each worker, warps would have to swap them.
    fields = tl.arange(0, 32)[None, :]
    summary = tl.where(fields == TOP, tl.where(probe >= -1.0, largest, INF).to(tl.float64)[:, None], 0.0)

    rate = (LOG2_E.value / row.temperature)[None, :, None, None]
    kept = x >= row.cutoff.to(x.dtype)[None, :, None, None]
    if PLAN.method == "gumbel":
        # A cost of 0 * inf comes last, rightly: with v >= 2^-69 that token loses to the top, whose E is below 37.
        cost = _least_noise(call, row, shift, groups(block, PLAN), PLAN) * _handicap(x, top, half_gap, rate, PLAN)
        if PLAN.filtered:
            cost = tl.where(kept, cost, INF)
        summary = tl.where(fields == DRAW, _two_best(cost, shift, PLAN)[:, None], summary)
    elif PLAN.method == "inverse_cdf":
        w = x if PLAN.weights else fast_weights(x, top, rate)[0]
        if PLAN.filtered:
            w = tl.where(kept, w, 0.0)
        summary = tl.where(fields == DRAW, _total(w)[:, None], summary)

    if PLAN.scored:  # Unless the scores are raw, the compiler shares these weights with the draw.
        if PLAN.raw:
            rate = tl.full(rate.shape, LOG2_E, tl.float64)
        w, raised = fast_weights(x, top, rate)
        if PLAN.filtered and not PLAN.raw:
            w = tl.where(kept, w, 0.0)
        summary = tl.where(fields == MASS, _total(w)[:, None], summary)
        summary = tl.where(fields == MOMENT, _total(w * (raised - top).to(tl.float32))[:, None], summary)
    wanted = (row.live & (block * PLAN.block < call.vocabulary))[:, None] & (fields < field_count(PLAN))
    tl.store(field(row.summary, TOP, block, PLAN)[:, None] + fields, summary, wanted)


@jit
def _for_each(worker: tl.tensor, row: Row) -> Row:
    """With a value for each worker in the fields that the scan uses."""
    keys = RowKeys(*[tl.broadcast_to(part, worker.shape) for part in row.keys])
    return Row(
        entry=row.entry,
        live=only_if(row.live, tl.full(worker.shape, 1, tl.int1)),
        reader=Reader(*[tl.broadcast_to(part, worker.shape) for part in row.reader]),
        keys=keys,
        in_range=row.in_range,
        greedy=row.greedy,
        temperature=tl.broadcast_to(row.temperature, worker.shape),
        filters=row.filters,
        cutoff=tl.broadcast_to(row.cutoff, worker.shape),
        summary=tl.broadcast_to(row.summary, worker.shape),
    )


@jit
def scan(call: Call, PLAN: tl.constexpr) -> None:
    program = tl.program_id(0)
    span = call.batch.span
    parts = (call.vocabulary + span - 1) // span
    tl.store(row_array(call, ROW_ARRAYS, program, tl.int64), 0, program == 0)  # Zero both of the queue's counters.
    worker = tl.arange(0, PLAN.rows * PLAN.abreast)
    slot = program // parts * PLAN.rows
    if PLAN.rows > 1:  # A single row is opened in scalars, so that the compiler knows that all workers share them.
        slot += worker // PLAN.abreast
    entry = open_entries(call, slot, slot < call.batch.size)
    if any_of(entry.live) if PLAN.rows > 1 else entry.live:
        row = _for_each(worker, open_rows(call, entry, PLAN))
        shift = (row.reader.start // value_bytes(PLAN.format) & (0 if PLAN.aligned else 7)).to(tl.int32)
        begin = program % parts * span
        for first in steps(begin, tl.minimum(begin + span, call.vocabulary), PLAN.abreast * PLAN.block):
            block = first // PLAN.block + worker % PLAN.abreast
            _summarise(call, row, read_tile(call, row, shift, first, block, PLAN), shift, block, PLAN)
