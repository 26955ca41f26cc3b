"""What a selection decides about one candidate. `_reference/select.py` is the specification.

A *shortfall* is a confidence as a number <= 0, which keeps its relative accuracy as a position nears certainty: the
log-probability, minus the margin's deficit, or minus the entropy. With a random rank it is the uniform.
"""

from typing import NamedTuple

import triton.language as tl

from mdm_kernels._core.kernels import Limit, Rank
from mdm_kernels._core.limits import DTYPES, TIE_SLACK
from mdm_kernels._core.rng import Purpose
from mdm_kernels.backends._triton._entry import Float64, Int32
from mdm_kernels.backends._triton._language import Tensor, bfloat16_bits, bits_of, from_bits, jit, log1p
from mdm_kernels.backends._triton._noise import uniform
from mdm_kernels.backends._triton._reader import read
from mdm_kernels.backends._triton._records import Call, IdSet
from mdm_kernels.backends._triton._results import ENTROPY, LOG_NORMALISER, LOGPROB, MARGIN_DEFICIT, statistic
from mdm_kernels.backends._triton._rows import Row

BY_PROBABILITY, BY_MARGIN, BY_ENTROPY, AT_RANDOM = (tl.constexpr(rank.value) for rank in Rank)
NO_LIMIT, _, FACTOR, ENTROPY_BOUND = (tl.constexpr(limit.value) for limit in Limit)
FLOAT16, BFLOAT16, _, FLOAT64 = map(tl.constexpr, range(len(DTYPES)))
RANK = tl.constexpr(Purpose.RANK.value)
WITH_SLACK = tl.constexpr(1 + TIE_SLACK)  # fault: limit-slack


class Rule(NamedTuple):
    rank: Int32
    limit: Int32
    value: Float64
    last: IdSet
    round_to: Int32
    counted: Int32


@jit
def shortfall_of(call: Call, rule: Rule, row: Row, valid: Tensor) -> Tensor:
    if rule.rank == AT_RANDOM:
        shortfall = uniform(row.keys, RANK, 0)
    elif rule.rank == BY_PROBABILITY:
        shortfall = tl.load(statistic(call, LOGPROB, row.number), valid)
        if rule.counted >= 0:
            counted = read(call, row, tl.broadcast_to(rule.counted, valid.shape), False)
            odds = counted - tl.load(statistic(call, LOG_NORMALISER, row.number), valid)
            shortfall -= tl.maximum(odds, 0.0) + log1p(tl.exp(-tl.abs(odds)))
    else:
        which = tl.where(rule.rank == BY_MARGIN, MARGIN_DEFICIT, ENTROPY)
        shortfall = -tl.load(statistic(call, which, row.number), valid)
    return tl.where(valid, shortfall, 0.0)


@jit
def coarsened(shortfall: Tensor) -> Tensor:
    """To 32 bits, so that equal distributions tie in whatever order their terms were added."""
    return from_bits(bits_of(shortfall) + 2**19 >> 20 << 20)


@jit
def _confidence(rule: Rule, shortfall: Tensor) -> Tensor:
    # Near 1 the last bit decides ties, and must not depend on a library's exp.
    near_one = 1.0 + (shortfall + shortfall * shortfall * 0.5)
    probability = tl.where(shortfall > -(2.0**-20), near_one, tl.exp(shortfall))
    others = tl.where(rule.rank == BY_ENTROPY, shortfall, 1.0 + shortfall)
    return tl.where(rule.rank == BY_PROBABILITY, probability, others)


@jit
def _rounds_coarsely(rule: Rule) -> Tensor:
    return (rule.round_to >= 0) & (rule.round_to != FLOAT64)


@jit
def key_of(rule: Rule, shortfall: Tensor) -> Tensor:
    """What is ranked. It never falls as the shortfall rises."""
    key = coarsened(shortfall)
    if rule.rank == AT_RANDOM:
        key = shortfall
    elif rule.round_to >= 0:
        key = _confidence(rule, tl.where(_rounds_coarsely(rule), shortfall, key))
        if _rounds_coarsely(rule):  # By way of float32, as PyTorch does.
            single = key.to(tl.float32)
            key = tl.where(rule.round_to == BFLOAT16, from_bits(bfloat16_bits(single) << 16), single).to(tl.float64)
            key = tl.where(rule.round_to == FLOAT16, single.to(tl.float16).to(tl.float32), key)
    return key


@jit
def confident_enough(rule: Rule, shortfall: Tensor, rank: Tensor) -> Tensor:
    """Whether the candidate of this rank, from 0, meets the threshold or the factor."""
    least = tl.where(rule.limit == FACTOR, 1.0 - rule.value / (rank + 2), rule.value)
    if _rounds_coarsely(rule):
        enough = key_of(rule, shortfall) >= least
    else:
        lowest = tl.where(rule.rank == BY_PROBABILITY, tl.log(least), least - 1.0)
        enough = (least <= 0) | (shortfall >= lowest * WITH_SLACK - 2.0**-54)  # The last term rounds away beside 1.
    return enough
