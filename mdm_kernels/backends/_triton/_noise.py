"""The random bits of `_core/rng.py`, on the device."""

from typing import Any, NamedTuple

import triton.language as tl

from mdm_kernels._core.rng import Purpose
from mdm_kernels.backends._triton._language import element, jit, log1p, optional, per_row
from mdm_kernels.backends._triton._records import Keys, RandomWords

INVERSE_CDF = tl.constexpr(int(Purpose.INVERSE_CDF))
GUMBEL_LEAD = tl.constexpr(int(Purpose.GUMBEL_LEAD))
GUMBEL_TAIL = tl.constexpr(int(Purpose.GUMBEL_TAIL))
CHOICE = tl.constexpr(int(Purpose.CHOICE))
COIN = tl.constexpr(int(Purpose.COIN))
RANK = tl.constexpr(int(Purpose.RANK))


class RowKeys(NamedTuple):
    """The randomness of some rows."""

    seed: Any
    offset: Any
    coordinate: Any


@jit
def row_keys(keys: Keys, places: tl.tensor, mask: tl.tensor) -> RowKeys:
    ids = optional(keys.ids, places, mask, places).to(tl.uint32)
    coordinate = ids
    if keys.seed.array != 0:
        coordinate = ids % keys.seed.rows_per_value.to(tl.uint32)
    return RowKeys(per_row(keys.seed, ids, mask, tl.int64), per_row(keys.offset, ids, mask, tl.int64), coordinate)


@jit
def as_columns(keys: RowKeys) -> RowKeys:
    return RowKeys(keys.seed[:, None], keys.offset[:, None], keys.coordinate[:, None])


@jit
def words(keys: RowKeys, purpose: tl.tensor, index: tl.tensor) -> Any:
    """Philox's four words. The keys and `index` broadcast."""
    c0, c1 = index.to(tl.uint32), keys.coordinate
    c2, c3 = keys.offset.to(tl.uint32), (keys.offset >> 32 << 8 | purpose).to(tl.uint32)
    k0, k1 = keys.seed.to(tl.uint32), (keys.seed >> 32).to(tl.uint32)
    for _ in tl.static_range(10):  # `tl.philox` takes two multiplications for each of these 64-bit products.
        p0, p1 = c0.to(tl.uint64) * 0xD2511F53, c2.to(tl.uint64) * 0xCD9E8D57
        c0, c2 = (p1 >> 32).to(tl.uint32) ^ c1 ^ k0, (p0 >> 32).to(tl.uint32) ^ c3 ^ k1
        c1, c3 = p1.to(tl.uint32), p0.to(tl.uint32)
        k0, k1 = tl.add(k0, 0x9E3779B9, sanitize_overflow=False), tl.add(k1, 0xBB67AE85, sanitize_overflow=False)
    return c0, c1, c2, c3


@jit
def uniform(keys: RowKeys, purpose: tl.tensor, index: tl.tensor) -> tl.tensor:
    high, low, _, _ = words(keys, purpose, index)
    return (high.to(tl.int64) << 21 | (low >> 11).to(tl.int64)).to(tl.float64) * 2.0**-53


@jit
def only_uniform(keys: RowKeys, purpose: tl.tensor) -> tl.tensor:
    """For a purpose that needs one number for each row."""
    return uniform(keys, purpose, keys.coordinate * 0)


@jit
def lead_bits(w0: tl.tensor, w1: tl.tensor, w2: tl.tensor, w3: tl.tensor, half: tl.tensor) -> tl.tensor:
    """Half-word number `half` of the four words."""
    word = tl.where(half < 4, tl.where(half < 2, w0, w1), tl.where(half < 6, w2, w3))
    return tl.where((half & 1) == 0, word & 0xFFFF, word >> 16)


@jit
def exponential(keys: RowKeys, tokens: tl.tensor) -> tl.tensor:
    """The float64 E of each token."""
    w0, w1, w2, w3 = words(keys, GUMBEL_LEAD, tokens >> 3)
    high, low, _, _ = words(keys, GUMBEL_TAIL, tokens)
    tail = ((high.to(tl.int64) << 20 | (low >> 12).to(tl.int64)).to(tl.float64) + 0.5) * 2.0**-52
    v = (lead_bits(w0, w1, w2, w3, tokens & 7).to(tl.float64) + tail) * 2.0**-16
    return -log1p(-tl.where(v < 1.0, v, 1.0 - 2.0**-53))


@jit
def random_words(call: RandomWords, PLAN: tl.constexpr) -> None:
    place = tl.program_id(0).to(tl.int64) * PLAN.block + tl.arange(0, PLAN.block)
    present = place < call.size
    index = tl.load(element(call.indices, place, tl.int64), present)
    four = words(row_keys(call.keys, place, present), call.purpose, index)
    pointers = element(call.words, place * 4, tl.int64)
    for word in tl.static_range(4):
        tl.store(pointers + word, four[word].to(tl.int64), present)
