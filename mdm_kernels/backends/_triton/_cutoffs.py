"""The filters, with no sort: each is a cutoff, found by a search over the values that the row's format can hold.

A *rank* numbers those values in order. A pass measures what lies at or above each of several pivots, and so narrows a
bracket of ranks. It passes over the tiles that a first scan has found to lie wholly below the bracket.
"""

import triton.language as tl

from mdm_kernels._core.limits import TIE_SLACK
from mdm_kernels.backends._triton._language import (
    INF,
    INTERPRETED,
    Tensor,
    any_of,
    bits_of,
    column,
    filled,
    from_bits,
    jit,
    row_max,
    row_min,
    row_sum,
    steps,
)
from mdm_kernels.backends._triton._reader import any_listed, read, read_exactly
from mdm_kernels.backends._triton._records import Call
from mdm_kernels.backends._triton._rows import CUTOFF, Row, Tilt, block_count, is_valid, open_group, weight
from mdm_kernels.backends._triton._scan import LOG2_E, TOP, fast_weights
from mdm_kernels.backends._triton._summaries import CHUNK, block_scale, row_mass, summarised, sums_hold

#: min-p's cutoff is a hair low, so that a token right on it stays however the device's log rounds.
MIN_P_STRETCH = tl.constexpr(1 + TIE_SLACK)  # fault: min-p-slack
#: The relative error of a float32 mass against the scan's total. docs/internals/triton.md derives it.
MASS_ERROR = tl.constexpr(24 * 2.0**-24)  # fault: mass-error

#: What a search measures.
COUNT, ROUGH_MASS, EXACT_MASS = map(tl.constexpr, range(3))

PIVOTS = tl.constexpr(32 if INTERPRETED.value else 8)
#: The first passes space their pivots evenly by value, over at most 14 nats. Each later one leaves at most an eighth of
#: the ranks, and 8^22 > 2^64.
PASSES_BY_VALUE = tl.constexpr(4)
MOST_PASSES = tl.constexpr(PASSES_BY_VALUE.value + 22)


@jit
def _value(call: Call, rank: Tensor) -> Tensor:
    size = from_bits(tl.abs(rank) if call.plan.wide else tl.abs(rank).to(tl.int32) << call.plan.spare_bits)
    return tl.where(rank < 0, -size, size)


@jit
def _rank(call: Call, value: Tensor) -> Tensor:
    """The lowest rank whose value is at least this one."""
    size = bits_of(tl.abs(value)) if call.plan.wide else bits_of(tl.abs(value).to(tl.float32)) >> call.plan.spare_bits
    rank = tl.where(value < 0, -1, 1) * size.to(tl.int64)
    return rank + (_value(call, rank) < value).to(tl.int64)


@jit
def _measure(call: Call, row: Row, tilt: Tilt, pivots: Tensor, low: Tensor, high: Tensor, WHAT: tl.constexpr) -> tuple:
    """What lies at or above each pivot, the whole, and the least and the greatest value within the bracket."""
    PLAN: tl.constexpr = call.plan
    # Threads keep their own sums until the end. Each has 8 tokens at a time, or 4 where they take two registers.
    LANES: tl.constexpr = PLAN.block if PLAN.short else 32 * PLAN.warps
    EACH: tl.constexpr = 1 if PLAN.short else 4 if PLAN.wide or WHAT == EXACT_MASS else 8
    TILE: tl.constexpr = EACH * LANES
    above = tl.full((PLAN.rows, PIVOTS, LANES), 0, tl.int32 if WHAT == COUNT else tl.float64)
    whole = tl.full((PLAN.rows, LANES), 0, above.dtype)
    least = tl.full(whole.shape, INF, low.dtype)
    greatest = -least
    floor = tilt.cutoff if WHAT == EXACT_MASS else low
    for first in steps(0, call.vocabulary, TILE):
        blocks = first // PLAN.block + tl.arange(0, TILE // PLAN.block)
        if PLAN.short or any_of(summarised(call, row, TOP, blocks, -INF) >= floor):
            x = read(call, row, first + tl.arange(0, TILE), any_listed(call.exclude, first, first + TILE))
            if WHAT == COUNT:
                amounts = tl.full(x.shape, 1, tl.int32)
            elif WHAT == EXACT_MASS:
                amounts = weight(call, x.to(tl.float64), tilt)
            else:
                amounts = fast_weights(x, tilt.top.to(x.dtype), LOG2_E.value / tilt.temperature)
            x = x.reshape(PLAN.rows, EACH, LANES)
            amounts = amounts.reshape(x.shape)
            above += tl.sum(tl.where(x[:, None] >= pivots[:, :, None, None], amounts[:, None], 0), 2)
            whole += tl.sum(amounts, 1)
            least = tl.minimum(least, tl.min(tl.where((x >= low[:, None]) & (x > PLAN.nothing), x, INF), 1))
            greatest = tl.maximum(greatest, tl.max(tl.where(x <= high[:, None], x, -INF), 1))
    return tl.sum(above, 2), row_sum(whole), row_min(least), row_max(greatest)


@jit
def _pivots(call: Call, low: Tensor, high: Tensor, by_value: Tensor) -> Tensor:
    """Ranks in (low, high]. The first is just above `low`, which is often the answer."""
    place = tl.arange(0, PIVOTS)
    stride = (high - low).to(tl.uint64) // PIVOTS  # float64's ranks span more than 2^63.
    pivots = low + (stride.to(tl.int64) + 1) * place + 1
    if by_value and not call.plan.weights:
        end = _value(call, high)
        start = tl.maximum(_value(call, low), end - 14.0)
        pivots = _rank(call, start + (end - start) * (place.to(end.dtype) / PIVOTS))
    return tl.minimum(tl.maximum(pivots, low + 1), high)


@jit
def _search(call: Call, row: Row, tilt: Tilt, low: Tensor, high: Tensor, target: Tensor, WHAT: tl.constexpr) -> tuple:
    """Narrow [low, high] to the highest rank at or above which the row has enough, or until float32 cannot tell.

    `target` is a count, a mass in the units of `fast_weights`, or for the exact mass a share of the whole.
    """
    searching = any_of(low < high)
    for turn in steps(0, tl.where(searching, MOST_PASSES, 0), 1):
        if searching:
            pivots = _pivots(call, low, high, turn < PASSES_BY_VALUE)
            above, whole, least, greatest = _measure(
                call, row, tilt, _value(call, pivots), _value(call, low), _value(call, high), WHAT
            )
            if WHAT == ROUGH_MASS:
                enough = above > target + target * MASS_ERROR
                too_little = above < target - target * MASS_ERROR
            else:
                enough = above >= target
                if WHAT == EXACT_MASS:
                    enough = tl.where(call.params.drop_crossing, above > target * whole, above >= target * whole)
                too_little = ~enough
            low = row_max(tl.where(enough, pivots, low))
            high = row_min(tl.where(too_little, pivots - 1, high))
            # The answer is a value of the row. Without this, the search would go on among ranks that none has.
            high = tl.maximum(tl.minimum(high, _rank(call, greatest)), low)
            low = tl.minimum(tl.maximum(low, _rank(call, least)), high)
            searching = any_of(low < high) and not any_of(enough == too_little)
    return low, high


@jit
def _floor(call: Call, tops: Tensor, amounts: Tensor, needed: Tensor, tilt: Tilt) -> Tensor:
    """A rank at which the tops of a row's blocks have enough by themselves. In a peaked row it is near the answer."""
    floor = tilt.cutoff
    if not call.plan.short:
        levels = tilt.top - column(16) * 0.75
        floor = tl.max(
            tl.where(row_sum(tl.where(tops >= levels, amounts, 0)) >= needed, levels, floor), 0, keep_dims=True
        )
    return _rank(call, floor)


@jit
def _at_weight(call: Call, share: Tensor, tilt: Tilt) -> Tensor:
    """The rank of a token that weighs this share of the top."""
    fall = tilt.temperature * MIN_P_STRETCH * tl.log(share)
    value = tilt.top * tl.where(tilt.temperature == 1, share, tl.exp(fall)) if call.plan.weights else tilt.top + fall
    return _rank(call, value)


@jit
def _top_p(call: Call, row: Row, tilt: Tilt, tops: Tensor, wanted: Tensor) -> Tensor:
    """Float32 narrows the bracket as far as it can be sure. Float64 does the rest, which is seldom any."""
    high = _rank(call, tilt.top)
    # All the tokens that weigh less than this, where the top weighs 1, could not make up the rest of the mass.
    low = tl.maximum(_at_weight(call, 0.5 * (1 - row.top_p) / call.vocabulary, tilt), _rank(call, tilt.cutoff))
    low = tl.where(wanted, low, high)
    if not (call.plan.short or call.plan.weights):
        has_total = (tilt.cutoff == -INF) & sums_hold(call, tilt)  # Top-k would change it.
        if any_of((low < high) & has_total):
            target = row.top_p * row_mass(call, row, tilt)
            floor = _floor(call, tops, weight(call, tops, tilt).to(tl.float32), target * 1.001, tilt)  # Past any error.
            target /= block_scale(call, tilt.top, tilt)
            low, high = _search(call, row, tilt, tl.maximum(low, floor), high, target, ROUGH_MASS)
    low, _ = _search(call, row, tilt, low, high, row.top_p, EXACT_MASS)
    return low + call.params.drop_crossing.to(tl.int64)


@jit
def find_cutoffs(call: Call) -> None:
    row = open_group(call, tl.program_id(0))
    if any_of(row.live):
        if call.plan.short:
            tops = read_exactly(call, row, tl.arange(0, call.plan.block))
        else:
            tops = summarised(call, row, TOP, tl.arange(0, CHUNK), -INF)
            for first in steps(CHUNK, block_count(call), CHUNK):
                tops = tl.maximum(tops, summarised(call, row, TOP, first + tl.arange(0, CHUNK), -INF))
        top = row_max(tops)
        valid = is_valid(call, row, top)  # Any cutoff will do for the others.
        tilt = Tilt(top, row.temperature, filled(top, -INF))
        rank = _rank(call, tilt.cutoff)

        wanted = valid & (row.top_k > 0) & (row.top_k < call.vocabulary)
        if any_of(wanted):
            top_k = row.top_k.to(tl.int32)
            high = _rank(call, top)
            low, _ = _search(
                call, row, tilt, tl.where(wanted, _floor(call, tops, 1, top_k, tilt), high), high, top_k, COUNT
            )
            rank = tl.where(wanted, low, rank)
        wanted = valid & (row.top_p < 1)
        if any_of(wanted):
            seen = tl.where(call.params.top_p_first, tilt.cutoff, _value(call, rank))
            rank = tl.where(
                wanted, tl.maximum(rank, _top_p(call, row, Tilt(top, row.temperature, seen), tops, wanted)), rank
            )
        if any_of(row.min_p > 0):
            rank = tl.where(row.min_p > 0, tl.maximum(rank, _at_weight(call, row.min_p, tilt)), rank)
        tl.store(row.scratch + CUTOFF, tl.minimum(_value(call, rank), top), row.live)
