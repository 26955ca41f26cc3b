"""The random bits of `_core/rng.py`, on the device."""

from typing import Any, NamedTuple

import triton.language as tl

from mdm_kernels._core.rng import Purpose
from mdm_kernels.backends._triton._entry import Int32, Int64, Int64s
from mdm_kernels.backends._triton._language import Tensor, jit, log1p, optional, per_row
from mdm_kernels.backends._triton._records import Keys

GUMBEL_LEAD = tl.constexpr(Purpose.GUMBEL_LEAD.value)
GUMBEL_TAIL = tl.constexpr(Purpose.GUMBEL_TAIL.value)


class RowKeys(NamedTuple):
    """The randomness of some rows."""

    seed: Any
    offset: Any
    coordinate: Any


@jit
def row_keys(keys: Keys, places: Tensor, mask: Tensor) -> RowKeys:
    ids = optional(keys.ids, places, mask, places).to(tl.uint32)
    coordinate = ids
    if keys.seed.array:
        coordinate = ids % keys.seed.rows_per_value.to(tl.uint32)
    return RowKeys(per_row(keys.seed, ids, mask), per_row(keys.offset, ids, mask), coordinate)


@jit
def words(keys: RowKeys, purpose: Tensor, index: Tensor) -> tuple:
    """Philox's four words. The keys and `index` broadcast."""
    c0, c1 = tl.cast(index, tl.uint32), keys.coordinate
    c2, c3 = keys.offset.to(tl.uint32), (keys.offset >> 32 << 8 | purpose).to(tl.uint32)
    k0, k1 = keys.seed.to(tl.uint32), (keys.seed >> 32).to(tl.uint32)
    for _ in tl.static_range(10):  # `tl.philox` takes two multiplications for each of these 64-bit products.
        p0, p1 = c0.to(tl.uint64) * 0xD2511F53, c2.to(tl.uint64) * 0xCD9E8D57
        c0, c2 = (p1 >> 32).to(tl.uint32) ^ c1 ^ k0, (p0 >> 32).to(tl.uint32) ^ c3 ^ k1
        c1, c3 = p1.to(tl.uint32), p0.to(tl.uint32)
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c0, c1, c2, c3


@jit
def uniform(keys: RowKeys, purpose: Tensor, index: Tensor) -> Tensor:
    high, low, _, _ = words(keys, purpose, index)
    return (high.to(tl.int64) << 21 | low >> 11).to(tl.float64) * 2.0**-53


@jit
def lead_bits(four: tl.tuple, half: Tensor) -> Tensor:
    """Half-word number `half` of four words."""
    word = tl.where(half < 4, tl.where(half < 2, four[0], four[1]), tl.where(half < 6, four[2], four[3]))
    return tl.where(half % 2 == 0, word & 0xFFFF, word >> 16)


@jit
def exponential(keys: RowKeys, tokens: Tensor) -> Tensor:
    """The float64 E of each token."""
    high, low, _, _ = words(keys, GUMBEL_TAIL, tokens)
    tail = ((high.to(tl.int64) << 20 | low >> 12).to(tl.float64) + 0.5) * 2.0**-52
    v = (lead_bits(words(keys, GUMBEL_LEAD, tokens >> 3), tokens & 7) + tail) * 2.0**-16
    return -log1p(-tl.where(v < 1.0, v, 1.0 - 2.0**-53))


@jit
def random_words(
    results: "Int64s", keys: Keys, purpose: "Int32", indices: "Int64s", size: "Int64", PLAN: tl.constexpr
) -> None:
    place = tl.program_id(0).to(tl.int64) * PLAN.block + tl.arange(0, PLAN.block)
    present = place < size
    four = words(row_keys(keys, place, present), purpose, tl.load(indices + place, present))
    for word in tl.static_range(4):
        tl.store(results + place * 4 + word, four[word], present)
