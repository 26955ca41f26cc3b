"""What a kernel is given and what it must return. `backends/_reference/` is the specification of the results.

csrc/common has a struct with the same fields for each record here. Callers have checked every argument. Tensors are on
the backend's device and, apart from the logits, the bias and `SamplingParams.allowed`, contiguous.
"""

import abc
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.params import SamplingParams
from mdm_kernels._core.rng import Purpose, RngKeys


class RunIds(tuple[int, ...]):
    """Sorted ids that serve a whole run, as `exclude` or `last`. A backend converts and uploads them once.

    An op may keep nothing on a GPU between calls: torch.compile's CUDA graphs refuse a tensor that outlives its call.
    """

    converted: Any = None


class Guidance(NamedTuple):
    """Classifier-free guidance. With y from the twin row, x becomes (x - y) * scale + x. An x of -inf stays -inf."""

    distance: int  # The twin's pick less the row's own; at least 1.
    scale: float


class Penalties(NamedTuple):
    """Edits to the tokens that a row's sequence, which is number place // length, already holds.

    The x of such a token becomes x / repetition if it is positive, and otherwise x * repetition. If the sequence has
    generated the token n >= 1 times, that becomes (x - presence) - frequency * n.
    """

    keys: Tensor  # int64 [B, length], each row sorted: 2 token + generated. Tokens outside [0, V) are ignored.
    length: int
    repetition: float
    presence: float
    frequency: float


class Rows(NamedTuple):
    """The N entries of one call, each of which stands for a row of `values`.

    An entry's *place* says whose row it is. In a step that is b L + l, for position l of sequence b. It picks the
    entry's random bits and per-row options, and is where its token is written. Its *pick* says where the row is stored.

    A *fused* row is the stored one with guidance, then the bias, then the penalties, with every operation rounded to
    float64. Kernels treat it as they would a float64 row with those values. Rows of weights are never fused.
    """

    values: Tensor  # [..., V], any strides; never copied or changed. Rows are numbered as if it were [-1, V].
    size: int  # N.
    places: Tensor | None = None  # int64, N of them, where -1 skips the entry. None is 0, 1, ..., N - 1.
    picks: Tensor | None = None  # int64, N of them. None is `places`.
    guidance: Guidance | None = None
    bias: Tensor | None = None  # [..., V] by place, in any of the four formats and with any strides.
    penalties: Penalties | None = None


class Scores(enum.IntEnum):
    """The distribution that a row's statistics describe. Tokens that are excluded or not allowed are in none."""

    NONE = 0
    PROCESSED = 1  # The one that the token was drawn from. At temperature 0 that is a single point.
    RAW = 2  # At temperature 1 with no filters.
    FILTERED = 3  # As PROCESSED, but a row at temperature 0 is scored at temperature 1, with its filters.


class RowStats(NamedTuple):
    """Float64, in nats, and NaN where the token is -1. Kernels return them as the rows of one table, in this order."""

    logprob: Tensor  # Of the drawn token.
    entropy: Tensor
    margin: Tensor  # The largest probability less the second largest.
    margin_deficit: Tensor  # 1 - margin, with its own relative accuracy.
    log_normaliser: Tensor  # The log of the sum of exp(logit / T). For a single point, its logit.
    argmax: Tensor  # The lowest id that has the largest value.
    given_logprob: Tensor  # Of the entry's given token: -inf if it has no weight, and NaN if it is not in [0, V).


class Canvas(NamedTuple):
    """Where a step writes, in place and by place. An invalid row leaves `tokens` and `order` alone."""

    tokens: Tensor  # int64.
    mask_id: int
    logprobs: Tensor | None = None  # float64; 0 without scores. An invalid row writes NaN, which is never replaced.
    order: Tensor | None = None  # int64. It gets `call`.
    call: int | PerRow = 0  # By place: PerRow(int64 [B], L) gives each sequence its own.


class Request(NamedTuple):
    """What is wanted of a draw besides its tokens."""

    scores: Scores = Scores.NONE
    canvas: Canvas | None = None
    force_float64: bool = False  # Do whole rows in float64, so that statistics are good to float64 rounding.
    uniforms: Tensor | None = None  # float64 [N]: the inverse CDF's u. Outside [0, 1) it makes its row invalid.
    given: Tensor | None = None  # int64 [N]: the tokens of `given_logprob`. None is -1.
    # float64 [N], full of -inf. A valid row with PROCESSED scores and a temperature above 0 writes a value that parts
    # the tokens that its filters keep, which are at least that, from the others.
    cutoffs: Tensor | None = None
    take_argmax: bool = False  # Draw nothing, and give the argmax as the token. It is for a call with scores.

    def take(self, entries: Tensor) -> "Request":
        """For some of the entries, with copies of their parts."""
        uniforms, given, cutoffs = (
            None if part is None else part.view(-1)[entries] for part in (self.uniforms, self.given, self.cutoffs)
        )
        return self._replace(uniforms=uniforms, given=given, cutoffs=cutoffs)


TOKENS_ONLY = Request()


class Drawn(NamedTuple):
    tokens: Tensor  # int64 [N]: -1 where the row is invalid or was skipped.
    table: Tensor | None  # float64 [len(RowStats), N], or None without scores.
    all_valid: bool  # True if known without waiting for the device; False only means "look".

    @property
    def stats(self) -> RowStats:
        assert self.table is not None
        return RowStats(*self.table.unbind())


class Backward(NamedTuple):
    """What the gradient of `given_logprob` needs. The first three are a draw's, with `take_argmax` and PROCESSED."""

    table: Tensor
    cutoffs: Tensor
    given: Tensor
    upstream: Tensor  # float64 [N].


class Choice(NamedTuple):
    """Choose min(counts[b], width, its masks) masked positions of each sequence, uniformly and in order."""

    x: Tensor  # int64 [B, L], with B, L >= 1.
    mask_id: int
    counts: int | PerRow  # By sequence. A negative one is 0.
    width: int  # In [1, L].


class Remask(enum.IntEnum):
    NEVER = 0
    CAP = 1
    RESCALE = 2


class CoinFlips(NamedTuple):
    """Flip the coin of each position for an ancestral step, as the mask rate falls from `rate_t` to `rate_s`."""

    x: Tensor  # int64 [B, L], with B, L >= 1. Known tokens that lose their flip are masked in place.
    mask_id: int
    rate_t: Tensor  # float64 [B].
    rate_s: Tensor
    remask: Remask
    eta: float
    given: Tensor | None  # bool [B, L]: never masked again. Nor are negative ids.


class Rank(enum.IntEnum):
    PROBABILITY = 0
    MARGIN = 1
    ENTROPY = 2
    RANDOM = 3


class Limit(enum.IntEnum):
    """What may reveal more than a sequence's count."""

    NONE = 0
    THRESHOLD = 1
    FACTOR = 2
    ENTROPY_BOUND = 3


class Rule(NamedTuple):
    """How candidates are ranked, and how many are revealed. A threshold or a factor needs a probability or a margin."""

    rank: Rank = Rank.PROBABILITY
    limit: Limit = Limit.NONE
    value: float = 0.0  # Of the limit.
    scores: Scores = Scores.RAW  # NONE if neither the rank nor the limit needs any.
    last: Sequence[int] = ()  # Sorted, distinct and below 2^26. Candidates that drew one go after all the others.
    round_to: int = -1  # The format that a confidence is rounded to first, or -1.
    counted: int = -1  # An excluded id whose weight is put back into a RAW probability's denominator, or -1.
    # It is for params with no `allowed`.


class Window(NamedTuple):
    """The entries of a selection, as `size // width` sequences with `width` each, from left to right.

    An entry is a candidate unless it is skipped, its flag is False, or the canvas has no mask at its place.
    """

    width: int
    counts: int | PerRow  # By sequence: how many to reveal, or with a limit the least number. A negative one is 0.
    flags: Tensor | None = None  # bool, by place.
    # int64, by sequence. One that has valid candidates gets the number of those that were not revealed.
    left: Tensor | None = None


class Outcome(enum.IntEnum):
    INVALID = -1
    PASSED_OVER = 0  # Also what an entry that was no candidate gets.
    REVEALED = 1


class Selected(NamedTuple):
    table: Tensor  # int64 [2, N].
    all_valid: bool  # As in `Drawn`.

    @property
    def tokens(self) -> Tensor:
        """What each candidate drew; -1 elsewhere."""
        return self.table[0]

    @property
    def outcomes(self) -> Tensor:
        return self.table[1]


class Classes(NamedTuple):
    """A partition of the vocabulary. A class may be empty."""

    members: Tensor  # int32 [V]: every token, by class and then by id.
    starts: Tensor  # int32 [size + 1]: where each class begins.
    size: int


class ClassStats(NamedTuple):
    """Float64 [N, classes]. A gap is a log-weight, where the class's top weighs 1. Kernels return one table."""

    top: Any  # The largest value: -inf if there is none, and NaN in some class of a row that is invalid or skipped.
    argmax: Any  # The lowest id that has it, or -1.
    second_gap: Any
    rest: Any  # The sum of the weights, without the argmax's.
    moment: Any  # The sum of weight times gap.
    token: Any  # Drawn by the inverse CDF, with the row's one u, or -1. With `Request.given` it is that token.
    value: Any  # Of `token`, whatever the cutoff: -inf if it is banned or -1.


class Automaton(NamedTuple):
    """A deterministic automaton over classes of tokens, which starts in state 0. Its integers are int32."""

    starts: Tensor  # [states + 1]: where each state's edges begin.
    classes: Tensor  # Of each edge. Those of one state rise.
    targets: Tensor
    accepting: Tensor  # bool [states].


class Walked(NamedTuple):
    log_z: Tensor  # [B]: the log of the accepted paths' total weight, or for a greedy sequence of the best one's.
    path: Tensor  # int64 [R]: the class that each row got, or -1.
    marginals: Tensor  # [R, classes]: the chance of each. 0 in a greedy sequence.


class Walk(NamedTuple):
    """Sequences of positions, each of which has a row of weights, or else a pinned class, or else is skipped."""

    weights: Tensor  # float64 [R, classes], as logs. Never NaN or +inf.
    rows: Tensor  # int64 [B, W], or -1.
    pinned: Tensor  # int64 [B, W], or -1.
    # int64 [B]. Before its end each position has a row of its own. Later ones only have to stay possible: their
    # weights are 0 or -inf, they may share rows, and they get no results.
    ends: Tensor
    greedy: Tensor  # bool [B]: take the heaviest path. Of equal ones, that with the lowest class first.
    uniforms: Tensor | None = None  # float64 [R], for the inverse CDF from left to right. None asks for `log_z` alone.

    def blank(self) -> Walked:
        weights = self.weights[: 0 if self.uniforms is None else None]
        return Walked(
            weights.new_empty(len(self.ends)), self.ends.new_full([len(weights)], -1), torch.zeros_like(weights)
        )


class Unavailable(Exception):
    """Raised by a backend's constructor, with the reason."""


class Backend(abc.ABC):
    """The kernels. Those of a GPU run on the tensors' device and its current stream, and never wait for it."""

    #: Whether it takes CPU tensors only and has finished when it returns. It serves other devices through copies.
    runs_on_host: bool

    @abc.abstractmethod
    def problem_with(self, device: torch.device) -> str | None:
        """Why this backend cannot serve tensors on `device`, or None if it can."""

    @abc.abstractmethod
    def draw(self, rows: Rows, params: SamplingParams, keys: RngKeys, request: Request) -> Drawn:
        """Draw one token for each of N >= 1 entries.

        Tokens are always float64's. Statistics are within 1e-5. The log-probability, the entropy and the margin's
        deficit are also within 3e-5 of their own size, plus 1e-300.
        """

    def reveal(self, rows: Rows, params: SamplingParams, keys: RngKeys, request: Request) -> bool:
        """`draw`, for a caller that wants only what goes on the canvas. Returns `all_valid`."""
        return self.draw(rows, params, keys, request).all_valid

    @abc.abstractmethod
    def select(
        self,
        rows: Rows,
        params: SamplingParams,
        keys: RngKeys,
        request: Request,
        rule: Rule,
        window: Window,
        drawn: Drawn | None,
    ) -> Selected:
        """Draw the candidates among N >= 1 entries, rank them as float64 would, and reveal the best on the canvas.

        Of `request`, `scores` says what the canvas's log-probabilities describe: if that is neither NONE nor
        `rule.scores`, the revealed rows are read again. It has no `uniforms` or `given`. With `drawn`, those tokens and
        statistics are taken as exact and `rows.values` is not read; `request.scores` is then NONE or `rule.scores`, and
        the rule has no `counted`.
        """

    @abc.abstractmethod
    def gradient(self, rows: Rows, params: SamplingParams, backward: Backward) -> Tensor:
        """[N >= 1, V] in the dtype of `rows.values`: the gradient upstream (one_hot(given) - p) / T.

        A row is 0 if it is skipped or greedy, or if its given token has no weight. If its `given_logprob` is NaN, it is
        0 but for a NaN at the id nearest to the given one. Before it is rounded, an element is within 3e-5 of its own
        size, plus 1e-29 of the argmax's upstream p / T; for float64 logits, within 1e-12 and 1e-300.
        """

    @abc.abstractmethod
    def draw_by_class(
        self, rows: Rows, params: SamplingParams, keys: RngKeys, request: Request, classes: Classes
    ) -> Tensor:
        """[len(ClassStats), N >= 1, classes]: sum and draw each class of each row of logits on its own, in float64.

        Filters and the method are ignored. In their place it reads `request.cutoffs`: values below a row's have no
        weight, except for each class's argmax. A greedy row is summed at temperature 1, and draws each argmax.
        """

    def walk(self, automaton: Automaton, call: Walk) -> Walked:
        """Draw a path that the automaton accepts, in proportion to its weight. Only backends on the host have it."""
        raise NotImplementedError

    @abc.abstractmethod
    def choose(self, choice: Choice, keys: RngKeys) -> Tensor:
        """int64 [B, width]: the places of the chosen masks, padded with -1. A sequence has its first place's bits."""

    @abc.abstractmethod
    def flip_coins(self, flips: CoinFlips, keys: RngKeys) -> Tensor:
        """int64 [B, L]: the place of each mask that is to be revealed, and -1 elsewhere."""

    @abc.abstractmethod
    def random_words(self, keys: RngKeys, purpose: Purpose, indices: Tensor) -> Tensor:
        """Philox's four words for place n at indices[n], which is int64 [N >= 1]. Returns int64 [N, 4] in [0, 2^32)."""
