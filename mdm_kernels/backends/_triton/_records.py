"""The run-time arguments of the kernels that read rows. `_core/kernels.py` defines the words.

No field may be called `values` or `type`, which Triton's tuples use themselves.
"""

from typing import NamedTuple

import triton.language as tl

from mdm_kernels.backends._triton._entry import (
    Address,
    Flags,
    Float64,
    Float64s,
    Int32,
    Int32s,
    Int64,
    Int64s,
    Integers,
    Reals,
    Switch,
)


class Keys(NamedTuple):
    seed: Integers
    offset: Integers
    ids: Int64s


class Matrix(NamedTuple):
    """A tensor of [..., V], with the fields of its `Layout`."""

    data: Address
    inner: Int32
    outer_stride: Int64
    inner_stride: Int64
    starts: Int64s
    token_stride: Int64


class IdSet(NamedTuple):
    """Ids in [low, high). With no table it has them all."""

    low: Int32
    high: Int32
    table: Int32s  # For each number in that range, the lowest of the ids that is at least as high.


class Guidance(NamedTuple):
    distance: Int32
    scale: Float64


class Penalties(NamedTuple):
    repetition: Float64
    presence: Float64
    frequency: Float64


class Params(NamedTuple):
    """The fields of `SamplingParams` that are read at run time."""

    temperature: Reals
    top_k: Integers
    top_p: Reals
    min_p: Reals
    top_p_first: Switch
    drop_crossing: Switch
    noise_floor: Float64
    negatives_are_zero: Switch
    first_token: Int32


class Canvas(NamedTuple):
    tokens: Int64s
    mask_id: Int64
    logprobs: Float64s
    order: Int64s
    call: Integers


class Batch(NamedTuple):
    """The entries that one round of launches covers, and where their results go. The host fills it with integers."""

    first: Int32 = 0
    size: Int32 = 0
    span: Int32 = 0  # The tokens of a row for one program of the scan.
    row_words: Int32 = 0  # Of scratch memory.
    scratch: Float64s = 0
    places: Int64s = 0
    tokens: Int64s = 0
    table: Float64s = 0
    greedy_is_point: Switch = 0
    selecting: Switch = 0  # An entry is skipped unless it is a candidate, and the canvas is left to `rank`.
    doubting: Switch = 0  # `rank` queues the candidates in doubt, under a counter of their own, and reveals nothing.


class Call(NamedTuple):
    """A draw. Its inputs are flattened once, and each launch adds a batch and a plan."""

    logits: Matrix
    bias: Matrix
    counts: Matrix  # For penalties: 0 if the sequence does not hold a token, else 1 + how often it has generated it.
    allowed: Matrix
    exclude: IdSet
    vocabulary: Int32
    size: Int32
    picks: Int64s
    guidance: Guidance
    penalties: Penalties
    params: Params
    keys: Keys
    force_float64: Switch
    uniforms: Float64s
    given: Int64s
    cutoffs: Float64s
    canvas: Canvas
    flags: Flags  # Of the candidates.
    batch: Batch
    plan: tl.constexpr
