"""The one pass over the logits: a float32 summary of each block. docs/internals/triton.md derives the error bounds.

A warp has one block of a tile, so no reduction leaves its warp.
"""

import triton.language as tl

from mdm_kernels.backends._triton._language import (
    INF,
    INTERPRETED,
    Tensor,
    any_of,
    bits_of,
    column,
    filled,
    fma32,
    from_bits,
    jit,
    larger,
    steps,
)
from mdm_kernels.backends._triton._noise import GUMBEL_LEAD, RowKeys, lead_bits, words
from mdm_kernels.backends._triton._records import Call
from mdm_kernels.backends._triton._rows import WORDS, Row, open_group
from mdm_kernels.backends._triton._tiles import read_tile, shift_of

# The words of a block's summary. The last two are written only with scores.
TOP = tl.constexpr(0)  # The largest value, or +inf if the block makes its row invalid.
DRAW = tl.constexpr(1)  # The sum of the weights, or the two best entrants of the Gumbel race.
MASS = tl.constexpr(2)  # The sum of the weights of the scored distribution.
MOMENT = tl.constexpr(3)  # The sum of those weights times their logarithms, where the block's top has 0.

#: Of the first row's own words, that with the two counters of `_decide`'s queue.
COUNTERS = tl.constexpr(2)

LOG2_E = tl.constexpr(1.4426950408889634)
#: Adding this to a float32 below 2^22 rounds it to an integer, which is left in the low bits.
ROUNDER = tl.constexpr(1.5 * 2**23)
#: A token further below its block's top than this many powers of two gets that weight, or none.
REACH = tl.constexpr(100.0)


@jit
def summary(scratch: Tensor, block: Tensor) -> Tensor:
    return scratch + (block + 1) * WORDS


@jit
def anchor(top: Tensor, rate: Tensor) -> Tensor:
    """A block's weights are 2^(x * rate - anchor): an integer near top * rate, which each kernel works out alike."""
    return (top.to(tl.float32) * rate.to(tl.float32) + ROUNDER) - ROUNDER


@jit
def fast_weights(x: Tensor, top: Tensor, rate: Tensor) -> Tensor:
    """2^(x * rate - anchor) in float32. The error does not grow with top - x, since whole powers go to the exponent.

    The result is meaningless unless |top * rate| < 2^20 and 2^-60 < rate < 2^60, which `sums_hold` checks.
    """
    lowest = top - (REACH.value / rate).to(x.dtype)
    if x.dtype == tl.float64:
        # The sum's low word is the power in fixed point, laid out as a float32 is. That saves every conversion.
        power = bits_of(tl.fma(x, rate, 1.5 * 2**29 + 126 - anchor(top, rate).to(tl.float64))).to(tl.uint32)
        fraction = power & 0x7FFFFF | 0x3F800000  # Plus 1.
        bits = bits_of(tl.exp2(from_bits(fraction))) + power - fraction
        bits = tl.where(x >= lowest, bits, 0)
    else:
        high = rate.to(tl.float32)
        x = tl.maximum(x, lowest)
        bias = ROUNDER.value - anchor(top, rate)
        biased = fma32(x, high, bias)
        fraction = fma32(x, (rate - high).to(tl.float32), fma32(x, high, bias - biased))
        bits = bits_of(tl.exp2(fraction)) + (bits_of(biased) << 23)
    return from_bits(bits)


@jit
def _spread(numbers: Tensor) -> Tensor:
    """A column, over a tile."""
    return numbers[:, :, None, None, None]


@jit
def _max(x: Tensor, axis: tl.constexpr, keep_dims: tl.constexpr) -> Tensor:
    """NaN or +inf if there is a NaN. The interpreter would call `larger` for each token."""
    return (
        tl.max(tl.where(x == x, x, INF), axis, keep_dims=keep_dims)
        if INTERPRETED
        else tl.reduce(x, axis, larger, keep_dims)
    )


@jit
def _in_thread(x: Tensor, REDUCE: tl.constexpr) -> Tensor:
    return REDUCE(REDUCE(x, 1, keep_dims=True), 2, keep_dims=True)


@jit
def _in_block(x: Tensor, REDUCE: tl.constexpr) -> Tensor:
    return REDUCE(_in_thread(x, REDUCE), 4, keep_dims=True)


@jit
def _total(w: Tensor) -> Tensor:
    """Each block's sum: three roundings in float32, whatever order the compiler picks, and the rest in float64."""
    for _ in tl.static_range(3):
        w = tl.sum(w.reshape(w.shape[0], 2, w.shape[1] // 2, w.shape[2], w.shape[3], 32), 1)
    return _in_block(w.to(tl.float64), tl.sum)


@jit
def _least_noise(call: Call, row: Row, group: Tensor, place: Tensor, shift: Tensor) -> Tensor:
    """A lower bound on E + noise_floor from each token's leading bits, in the rotated order of the tile."""
    keys = RowKeys(*[_spread(part) for part in row.keys])
    four = words(keys, GUMBEL_LEAD, group + (call.params.first_token >> 3))
    if call.plan.loads == "shifted":  # Rotate the 128 bits by `shift` half-words.
        four = [tl.where(shift & 4 != 0, four[n - 2], four[n]) for n in (0, 1, 2, 3)]
        four = [tl.where(shift & 2 != 0, four[n - 1], four[n]) for n in (0, 1, 2, 3)]
        four = [tl.where(shift & 1 != 0, four[n] << 16 | four[n - 1] >> 16, four[n]) for n in (0, 1, 2, 3)]
    floor = tl.floor(call.params.noise_floor * 2.0**16) * 2.0**-16
    # These are the bits of 128 + lead / 2^16, which saves a conversion. The sum is exact.
    return from_bits(lead_bits(four, place) | 0x43000000) + (floor - 128.0).to(tl.float32)


@jit
def _handicap(call: Call, x: Tensor, top: Tensor, half_gap: Tensor, rate: Tensor) -> Tensor:
    """At most 1.0001 / weight, where the block's top has a weight of 1. Every clamp errs downward."""
    rate = tl.minimum(rate, 2.0**100)
    if call.plan.weights:
        result = (top / x).to(tl.float32)
        if any_of(rate != LOG2_E):
            powers = tl.maximum(tl.log2(tl.minimum(result, 2.0**126)) - 2.0**-20, 0.0)
            result = tl.where(x > 0, tl.exp2(powers * (rate / LOG2_E).to(tl.float32)), INF)
    else:
        result = tl.exp2((half_gap * (2 * rate).to(x.dtype)).to(tl.float32))
    return result


@jit
def _race(call: Call, row: Row, block: Tensor, handicap: Tensor) -> Tensor:
    """Each block's cheapest token (low word), and a lower bound on the cost of all its others (high word)."""
    BLOCK: tl.constexpr = call.plan.block
    place = tl.arange(0, 8)[:, None, None, None]
    line = tl.arange(0, BLOCK // 256)[:, None, None]
    lane = tl.arange(0, 32)
    shift = _spread(shift_of(call, row.logits))
    # A cost of 0 * inf comes last, rightly: with v >= 2^-69 that token loses to the top, whose E is below 37.
    cost = _least_noise(call, row, block * (BLOCK // 8) + line * 32 + lane, place, shift) * handicap
    # Costs order as their bits do, with NaN last. Their low bits make way for the token's place in the block.
    keys = bits_of(cost) & 2**32 - BLOCK | line * 256 + place
    firsts = _in_thread(keys, tl.min)
    beyond = firsts ^ 0xFFFFFFFF  # Adding this wraps a thread's best key round to the very end.
    seconds = _in_thread(keys + beyond, tl.min) - beyond
    firsts |= lane * 8
    best = tl.min(firsts, 4, keep_dims=True)
    second = tl.min(tl.where(firsts == best, seconds, firsts), 4, keep_dims=True)
    second = tl.minimum(second & 2**32 - BLOCK, 0x7F800000)
    group = best & BLOCK - 8
    return from_bits(second.to(tl.uint64) << 32 | group | (best - shift) & 7)


@jit
def _kept(call: Call, row: Row, x: Tensor, amounts: Tensor, otherwise: Tensor) -> Tensor:
    return tl.where(x >= _spread(row.cutoff).to(x.dtype), amounts, otherwise) if call.plan.filtered else amounts


@jit
def _summarise(call: Call, row: Row, first: Tensor) -> None:
    PLAN: tl.constexpr = call.plan
    x = read_tile(call, row, first)
    block = first // PLAN.block + column(PLAN.abreast)
    largest = _in_block(x, _max)
    top = tl.where(largest > PLAN.nothing, largest, 1.0)
    half_gap = tl.fma(x, tl.full((), -0.5, x.dtype), top * 0.5)  # Halves cannot overflow.
    # Thread n of the warp writes word n. With a shape of one entry for each block, warps would have to swap them.
    word = tl.arange(0, 32)
    found = tl.where(largest < INF, largest, INF).to(tl.float64)

    rate = _spread(LOG2_E.value / row.temperature)
    if PLAN.method == "gumbel":
        handicap = _kept(call, row, x, _handicap(call, x, top, half_gap, rate), INF)
        found = tl.where(word == DRAW, _race(call, row, block, handicap), found)
    elif PLAN.method == "inverse_cdf":
        w = _kept(call, row, x, x if PLAN.weights else fast_weights(x, top, rate), 0.0)
        found = tl.where(word == DRAW, _total(w), found)

    if PLAN.scored:  # Unless the scores are raw, the compiler shares these weights with the draw.
        if PLAN.raw:
            rate = filled(rate, LOG2_E)
        w = fast_weights(x, top, rate) if PLAN.raw else _kept(call, row, x, fast_weights(x, top, rate), 0.0)
        moment = _total(w * tl.minimum(half_gap.to(tl.float32), (REACH.value / 2 / rate).to(tl.float32)))
        found = tl.where(word == MASS, _total(w), tl.where(word == MOMENT, moment * (rate * (-2 / LOG2_E)), found))
    wanted = _spread(row.live) & (block * PLAN.block < call.vocabulary) & (word < WORDS)
    tl.store(summary(_spread(row.scratch), block) + word, found, wanted)


@jit
def scan(call: Call) -> None:
    program = tl.program_id(0)
    span = call.batch.span
    parts = (call.vocabulary - 1) // span + 1
    tl.store(call.batch.scratch + COUNTERS, 0.0, program == 0)
    row = open_group(call, program // parts)
    if any_of(row.live):
        begin = program % parts * span
        for first in steps(begin, tl.minimum(begin + span, call.vocabulary), call.plan.tile):
            _summarise(call, row, first)
