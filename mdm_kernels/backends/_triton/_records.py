"""The run-time arguments of every kernel, each declared once. `_core/kernels.py` defines the words.

No field may be called `values` or `type`, which Triton's tuples use themselves.
"""

from typing import NamedTuple

from mdm_kernels.backends._triton._entry import Address, Float64, Int32, Int64, Integers, Reals, Switch


class Keys(NamedTuple):
    seed: Integers
    offset: Integers
    ids: Address


class Layout(NamedTuple):
    """As in `backends/_layout.py`."""

    inner: Int32 = 1
    outer_stride: Int64 = 0
    inner_stride: Int64 = 0
    starts: Address = None


class IdSet(NamedTuple):
    """The ids in [low, high) that the table lists, or all of them if there is no table."""

    low: Int32 = 0
    high: Int32 = 0
    table: Address = None  # An int32 with a bit for each of 8 ids, and then a flag for each `PAGE` of ids.


class Guidance(NamedTuple):
    distance: Int32 = 0
    scale: Float64 = 0.0


class Bias(NamedTuple):
    data: Address = None
    layout: Layout = Layout()
    token_stride: Int64 = 1


class Penalties(NamedTuple):
    counts: Address = None  # `sources.token_counts`, where a sequence takes V + 2 words of 8 bytes.
    length: Int32 = 1
    repetition: Float64 = 1.0
    presence: Float64 = 0.0
    frequency: Float64 = 0.0


class TokenMask(NamedTuple):
    flags: Address = None
    packed: Switch = False
    layout: Layout = Layout()


class Options(NamedTuple):
    """The fields of a `SamplingParams` that are read at run time."""

    temperature: Reals
    top_k: Integers
    top_p: Reals
    min_p: Reals
    top_p_first: Switch
    drop_crossing: Switch
    noise_floor: Float64
    exclude: IdSet
    allowed: TokenMask
    negatives_are_zero: Switch
    first_token: Int32


class Canvas(NamedTuple):
    tokens: Address = None
    mask_id: Int64 = 0
    logprobs: Address = None
    order: Address = None
    call: Integers = 0  # type: ignore[assignment]


class Candidates(NamedTuple):
    """An entry is skipped if the flag at its place is False, or the token there is no mask."""

    flags: Address = None
    tokens: Address = None
    mask_id: Int64 = 0


class Batch(NamedTuple):
    """The entries that one round of launches covers, and their scratch memory."""

    first: Int32
    size: Int32
    span: Int32  # The tokens of a row for one program of the scan.
    scratch: Address
    queue: Int32 = 0  # Which of two counters holds the length of the queue. The scan zeroes both.


class Call(NamedTuple):
    """A draw. Every stage of it takes the same one."""

    data: Address
    layout: Layout
    token_stride: Int64
    vocabulary: Int32
    size: Int32
    places: Address
    picks: Address
    guidance: Guidance
    bias: Bias
    penalties: Penalties
    params: Options
    keys: Keys
    filtered: Switch  # Cutoffs were found.
    raw_scores: Switch
    greedy_is_point: Switch
    force_float64: Switch
    uniforms: Address
    given: Address
    cutoffs: Address
    canvas: Canvas
    tokens: Address = None
    table: Address = None
    candidates: Candidates = Candidates()
    batch: Batch = Batch(0, 0, 0, None)


class Rule(NamedTuple):
    rank: Int32
    limit: Int32
    limit_value: Float64
    last: IdSet
    round_bits: Int32  # After the point, in the format that a confidence is rounded to. 0 for none.
    round_exponent: Int32  # That format's least.
    counted: Int32


class Workspace(NamedTuple):
    """A selection's arrays, of 8 bytes for each entry."""

    places: Address  # Of the candidates, and -1 elsewhere.
    tiers: Address
    shortfalls: Address
    keys: Address
    order: Address  # Each sequence's columns, from best to worst.
    revealed: Address  # The places whose rows are read again for the canvas, and -1 elsewhere.
    redrawn: Address  # The tokens of that draw.


class Selection(NamedTuple):
    draw: Call  # Its tokens and table are inputs.
    rule: Rule
    width: Int32
    counts: Integers
    canvas: Canvas
    scored: Switch  # The canvas gets the draw's log-probabilities.
    rescored: Switch  # Another draw will write the revealed tokens.
    results: Address
    workspace: Workspace
    doubting: Switch = False  # Queue the candidates in doubt, and reveal nothing.
    phases: Int32 = 0
    span: Int32 = 0  # The columns of a sequence for one program.


class Gradient(NamedTuple):
    draw: Call  # Its table, its cutoffs and its given tokens are inputs.
    upstream: Address
    weights: Address


class ClassDraw(NamedTuple):
    draw: Call  # Its cutoffs are an input.
    members: Address
    starts: Address
    classes: Int32


class Choice(NamedTuple):
    x: Address
    batch: Int32
    length: Int32
    span: Int64  # The positions of a sequence for one program.
    mask_id: Int64
    counts: Integers
    width: Int32
    keys: Keys
    places: Address


class CoinFlips(NamedTuple):
    x: Address
    mask_id: Int64
    rate_t: Address
    rate_s: Address
    remask: Int32
    eta: Float64
    given: Address
    size: Int32
    length: Int32
    keys: Keys
    places: Address


class RandomWords(NamedTuple):
    keys: Keys
    purpose: Int32
    indices: Address
    size: Int64
    words: Address
