"""Random keys: which of Philox's bits a row gets, and what they become. docs/reference/randomness.md has the layout."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from mdm_kernels._core.keywords import PerRow

TOKENS_PER_LEAD = 8


class Purpose(enum.IntEnum):
    """Separates the uses of one seed. Users' results depend on these values, which csrc/common/random.h repeats."""

    INVERSE_CDF = 0
    GUMBEL_LEAD = 1
    GUMBEL_TAIL = 2
    CHOICE = 3
    TIME = 4
    COIN = 5
    STAY = 6
    RANK = 7
    SEQUENCE_SEED = 8
    NOISE = 9
    ROUTE = 10
    CLASS = 11


class RngKeys(NamedTuple):
    """A row's id picks its seed and its offset. Its row coordinate is its rank among the ids that share its seed."""

    seed: int | PerRow  # Signed 64-bit.
    offset: int | PerRow = 0  # Taken modulo 2^56.
    ids: Tensor | None = None  # int64, flat: the id of each place. With None, a row's id is its place.


def uniform(words: Tensor) -> Tensor:
    """u in [0, 1), from the leading 53 bits of words 0 and 1."""
    high, low, _, _ = words.unbind(-1)
    return torch.add(low >> 11, high, alpha=2**21).double().mul_(2.0**-53)


def exponential(lead_words: Tensor, tail_words: Tensor, tokens: Tensor) -> Tensor:
    """The tokens' E = -log(1 - v), from the words at index token // 8 (lead) and at index token (tail).

    v takes 16 leading bits from the first, which is enough for a kernel to rule out nearly every token, and 52 more
    from the second. It lies in [2^-69, 1 - 2^-53].
    """
    half = (tokens % TOKENS_PER_LEAD).expand(lead_words.shape[:-1])
    lead = lead_words.gather(-1, half[..., None] // 2)[..., 0] >> (half % 2 * 16) & 0xFFFF
    tail = ((tail_words[..., 0] << 20 | tail_words[..., 1] >> 12).double() + 0.5) * 2.0**-52
    v = ((lead + tail) * 2.0**-16).clamp(max=1 - 2.0**-53)
    return -(-v).log1p()
