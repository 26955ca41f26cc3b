"""The table of the options that shape a draw."""

import functools
from collections.abc import Sequence
from typing import Annotated, NamedTuple, get_type_hints

import torch
from torch import Tensor

from mdm_kernels._core.keywords import Counts, Ids, Keyword, NoiseCap, Numbers, PerRow, Switch, TokenMask

#: Beyond half of V, the columns that a short `allowed` may leave out. Small vocabularies are padded to 64 or 128.
_MOST_PADDING = 128


class SamplingParams(NamedTuple):
    """The distribution that a row stands for, and the method that draws from it.

    A field's annotation names the keyword that sets it, with its check. The ops' schemas and the comparison across
    ranks are made from these lines, and csrc/common/params.h has the same fields. A `PerRow` is indexed by a row's
    place. Its values are unchecked: one that is out of range makes its row invalid.
    """

    temperature: Annotated[float | PerRow, Numbers("temperature", off=1.0)] = 1.0
    top_k: Annotated[int | PerRow, Counts("top_k", off=0)] = 0  # V or more is off too. 1 is temperature 0.
    top_p: Annotated[float | PerRow, Numbers("top_p", off=1.0, high=1, positive=True)] = 1.0
    min_p: Annotated[float | PerRow, Numbers("min_p", off=0.0, high=1)] = 0.0
    top_p_first: Annotated[bool, Switch("filter_order", off="top_k_first", on="top_p_first")] = False
    drop_crossing: Annotated[bool, Switch("top_p_boundary", off="keep", on="drop")] = False
    gumbel: Annotated[bool, Switch("method", off="inverse_cdf", on="gumbel")] = False
    noise_floor: Annotated[float, NoiseCap("gumbel_cap")] = 0.0  # Added to each exponential.
    # After `for_vocabulary`: sorted, distinct and below V. NaN or +inf at one of them still makes the row invalid.
    exclude: Annotated[Sequence[int], Ids("exclude")] = ()
    # After `for_vocabulary`: bool [..., V] or int32 [..., ceil(V / 32)] by place, with a last stride of 1. Token i
    # has bit i % 32 of word i // 32. What a row holds at other tokens is ignored, even NaN.
    allowed: Annotated[Tensor | None, TokenMask("allowed")] = None
    weights: bool = False  # Rows hold weights, not logits. Statistics are never asked of weights.
    negatives_are_zero: bool = False  # Otherwise a negative weight makes its row invalid.
    first_token: int = 0  # A multiple of 8, added to a column to get the token coordinate of its Gumbel noise.

    @property
    def filtered(self) -> bool:
        """Whether any row may have a filter."""
        return self.top_k != 0 or self.top_p != 1 or self.min_p != 0

    @property
    def greedy(self) -> bool:
        """Whether every row is known to be."""
        return self.temperature == 0 or self.top_k == 1


#: field -> the keyword that sets it.
KEYWORDS: dict[str, Keyword] = {
    field: hint.__metadata__[0]
    for field, hint in get_type_hints(SamplingParams, include_extras=True).items()
    if hasattr(hint, "__metadata__")
}
#: The fields that may differ among rows.
NUMBERS = {field: keyword for field, keyword in KEYWORDS.items() if isinstance(keyword, Numbers)}


def for_vocabulary(params: SamplingParams, vocabulary: int, mask_id: int | None = None) -> SamplingParams:
    """`params` as kernels expect them for rows of this length. They never draw `mask_id`."""
    if params.exclude or (mask_id is not None and mask_id < vocabulary):
        params = params._replace(exclude=_sorted_ids(params.exclude, vocabulary, mask_id))
    if params.allowed is not None:
        params = params._replace(allowed=_fitted_mask(params.allowed, vocabulary))
    if type(params.top_k) is int and params.top_k >= vocabulary:
        params = params._replace(top_k=0)
    return params


def check_mask_id(mask_id: int, vocabulary: int) -> None:
    if mask_id > vocabulary:
        raise ValueError(f"mask_id must be at most V = {vocabulary}, the size of the last dimension, got {mask_id}")


@functools.lru_cache(maxsize=256)
def _sorted_ids(exclude: Sequence[int], vocabulary: int, mask_id: int | None) -> tuple[int, ...]:
    for token in exclude:
        if token >= vocabulary and token != mask_id:
            raise ValueError(f"exclude holds id {token}, but ids must be below V = {vocabulary}")
    ids = set(exclude) if mask_id is None else {*exclude, mask_id}
    return tuple(sorted(token for token in ids if token < vocabulary))


def _fitted_mask(allowed: Tensor, vocabulary: int) -> Tensor:
    """Models pad their logits beyond the tokenizer's ids, so a mask may be a little short. It bans the rest."""
    *leading, given = allowed.shape
    bits = 1 if allowed.dtype == torch.bool else 32
    width = -(-vocabulary // bits)
    if given == width and allowed.stride(-1) == 1:
        return allowed
    covered = width if given == bits == 1 else given  # One flag serves a whole row.
    # One that is far too short is more likely a list of ids, or flags for positions.
    if not 0 < covered <= width or vocabulary - covered * bits > max(vocabulary // 2, _MOST_PADDING):
        unit = "flags" if bits == 1 else "words of 32 bits"
        raise ValueError(
            f"allowed must have {width} {unit} in its last dimension, as V = {vocabulary}, or enough for the "
            f"tokenizer's ids if the logits are padded, got {given}"
        )
    distinct = without_repeats(allowed)
    padded = distinct.new_zeros(*distinct.shape[:-1], width)
    padded[..., :covered] = distinct
    return padded.expand(*leading, width)


def without_repeats(values: Tensor) -> Tensor:
    """A view in which each dimension that was expanded has size 1 again."""
    return values[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in values.stride())]
