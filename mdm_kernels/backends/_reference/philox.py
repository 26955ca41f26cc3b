"""The random stream in plain array code: Philox4x32-10 and its counter layout."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mdm_kernels._core import rng
from mdm_kernels._core.keywords import PerRow, take
from mdm_kernels._core.limits import MAX_OFFSET
from mdm_kernels._core.rng import Purpose, RngKeys

Words = NDArray[np.uint64]

_LOW = np.uint64(0xFFFFFFFF)
_HALF = np.uint64(32)


def philox(key: Words, c0: Words, c1: Words, c2: Words, c3: Words) -> tuple[Words, Words, Words, Words]:
    """Philox4x32-10 (Salmon et al., 2011) of a 64-bit key and four 32-bit counter words, all broadcast."""
    k0, k1 = key & _LOW, key >> _HALF
    for _ in range(10):
        p0, p1 = c0 * np.uint64(0xD2511F53), c2 * np.uint64(0xCD9E8D57)
        c0, c1, c2, c3 = (p1 >> _HALF) ^ c1 ^ k0, p1 & _LOW, (p0 >> _HALF) ^ c3 ^ k1, p0 & _LOW
        k0, k1 = (k0 + np.uint64(0x9E3779B9)) & _LOW, (k1 + np.uint64(0xBB67AE85)) & _LOW
    return c0, c1, c2, c3


def words(keys: RngKeys, purpose: Purpose, places: Tensor, indices: Tensor) -> Tensor:
    """The int64 [..., 4] words at `indices` of the rows at `places`. The two broadcast."""
    places = torch.atleast_1d(places)
    ids = places if keys.ids is None else keys.ids[places]
    row = ids % keys.seed.rows_per_value if isinstance(keys.seed, PerRow) else ids
    offset = take(keys.offset, ids) & MAX_OFFSET
    counter = (indices, row, offset & 0xFFFFFFFF, (offset >> 32) << 8 | int(purpose))
    result = philox(*(part.contiguous().numpy().view(np.uint64) for part in (take(keys.seed, ids), *counter)))
    return torch.from_numpy(np.stack(np.broadcast_arrays(*result), axis=-1).view(np.int64))


def uniforms(keys: RngKeys, purpose: Purpose, places: Tensor) -> Tensor:
    return rng.uniform(words(keys, purpose, places, torch.zeros_like(places)))


def exponentials(keys: RngKeys, places: Tensor, first_token: int, vocabulary: int) -> Tensor:
    """[n, V]: the E of every token."""
    tokens = torch.arange(first_token, first_token + vocabulary)
    group = rng.TOKENS_PER_LEAD
    lead = words(keys, Purpose.GUMBEL_LEAD, places[:, None], tokens[::group] // group)
    tail = words(keys, Purpose.GUMBEL_TAIL, places[:, None], tokens)
    return rng.exponential(lead.repeat_interleave(group, 1)[:, :vocabulary], tail, tokens)
