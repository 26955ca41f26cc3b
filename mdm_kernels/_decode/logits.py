"""The rows of one model call, as a sampler sees them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from mdm_kernels._core import checks, devices, rules, sources
from mdm_kernels._core.kernels import (
    TOKENS_ONLY,
    Canvas,
    Drawn,
    Outcome,
    Request,
    Rule,
    RunIds,
    Scores,
    Selected,
    Window,
)
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.ranks import Noise, select_with_noise
from mdm_kernels._core.rng import RngKeys
from mdm_kernels._core.runner import KernelRunner
from mdm_kernels._core.sources import Chunk, Source, Stage
from mdm_kernels._decode.state import State

ScoresName = Literal["processed", "raw", "filtered"]


class StepRunner(KernelRunner):
    """It never raises for an invalid row. The row leaves NaN on the canvas, whichever read meets it."""

    canvas: Canvas
    all_valid = True  # Since the step began, as far as is known without a host sync.
    _rules: tuple[Rule, Rule] | None = None  # The latest, as given and as fitted.

    def draw(self, source: Source, keys: RngKeys, request: Request = TOKENS_ONLY) -> Drawn:
        drawn = self.draw_unchecked(source, self.params, keys, request)
        if not drawn.all_valid:
            self.all_valid = False
            if request.canvas is None:
                places = sources.places_of(sources.stored(source), drawn.tokens.device)
                invalid = sources.at_places(source, places.where(drawn.tokens < 0, -1))
                self.draw_unchecked(invalid, self.params, keys, Request(canvas=self.canvas))
        return drawn

    def _report(self, *_: object) -> None:  # type: ignore[override]
        """The step says what was wrong, once it has ended that sequence alone."""

    def fitted(self, rule: Rule, source: Source) -> Rule:
        if self._rules is None or self._rules[0] is not rule:
            fitted = rules.rule_for_vocabulary(rule, self.params, sources.stored(source).values.shape[-1])
            self._rules = (rule, fitted._replace(last=RunIds(fitted.last)) if fitted.last else fitted)
        return self._rules[1]


@dataclass(frozen=True)
class Stats:
    """What one read of each row tells. Ids are -1, and the rest is NaN, where no row was read."""

    tokens: Tensor
    """The draws, which `reveal` would write."""
    logprob: Tensor
    """Of the draw."""
    entropy: Tensor
    margin: Tensor
    """The largest probability less the second largest."""
    log_normaliser: Tensor
    """The log of the sum of exp(logit / T)."""
    argmax: Tensor
    present_logprob: Tensor
    """Of the token that the position holds now."""


class Logits:
    """The rows that a `Query` asked for. Arguments and results have the shape of its `positions`, [B, n].

    `where` is bool, and picks some of the rows. No method makes the host wait for a GPU.
    """

    __slots__ = ("_recorded", "_state", "keys", "places", "positions", "runner", "source")

    def __init__(
        self,
        state: State,
        positions: Tensor,
        places: Tensor,
        source: Source,
        runner: StepRunner,
        keys: RngKeys,
        recorded: Scores,
    ) -> None:
        self._state = state
        self._recorded = recorded
        #: The query's, with -1 for sequences that take no part in this step.
        self.positions = positions
        self.places = places
        self.source = source
        self.runner = runner
        self.keys = keys

    @property
    def vocabulary(self) -> int:
        """V, the length of a row."""
        return sources.stored(self.source).values.shape[-1]

    def narrowed(self, positions: Tensor, places: Tensor, source: Source) -> "Logits":
        """The same step, for some of its rows."""
        return Logits(self._state, positions, places, source, self.runner, self.keys, self._recorded)

    def rows(self, where: Tensor | None) -> Source:
        if where is None:
            return self.source
        checks.flags("where", where, self.places.shape, self.places.device)
        return sources.at_places(self.source, self.places.where(where, -1))

    def reveal(self, where: Tensor | None = None) -> None:
        """Draw tokens and write them."""
        runner = self.runner
        self._state.note_write()
        if not runner.reveal(
            self.source if where is None else self.rows(where), self.keys, Request(self._recorded, runner.canvas)
        ):
            runner.all_valid = False

    def reveal_best(self, count: int | Tensor = 1, *, noise: Tensor | None = None, **rule: Any) -> Tensor:
        """Do `confidence_step` on the rows of masks, with `count` and `noise` [B]. Returns which it revealed."""
        checked = rules.check_rule(**rule)
        if isinstance(count, Tensor):
            count = checks.shaped("count", checks.integers("count", count, self.places.device), self.places.shape[:1])
        else:
            count = checks.integer("count", count, 0)
        if noise is not None:
            rules.check_noisy(checked)
            checks.shaped("noise", checks.tensor("noise", noise, self.places.device), self.places.shape[:1])
        own_noise = None if noise is None else Noise(noise.double(), rules.noise_is_on_log(rule.get("rank")))
        return self.select(checked, count, own_noise).outcomes.view_as(self.places) == Outcome.REVEALED

    def select(self, rule: Rule, count: int | Tensor, noise: Noise | None = None) -> Selected:
        """`reveal_best`, with checked arguments."""
        runner = self.runner
        self._state.note_write()
        rule = runner.fitted(rule, self.source)
        window = Window(self.places.shape[1], count if isinstance(count, int) else PerRow(count.contiguous(), 1))
        request = Request(self._recorded, runner.canvas)
        if noise is None:
            selected = runner.select(self.source, self.keys, request, rule, window)
        else:
            selected = select_with_noise(runner, self.source, self.keys, request, rule, window, noise)
        if not selected.all_valid:
            runner.all_valid = False
        return selected

    def stats(self, where: Tensor | None = None, *, scores: ScoresName = "processed", exact: bool = True) -> Stats:
        """Read rows, and write nothing.

        `scores` is the distribution that is described: the "processed" one that is drawn from, the "raw" one, or
        "filtered", which is the processed one but takes temperature 0 as 1. Without `exact` the read is several times
        faster, and its numbers are within 1e-5 of float64's, by an error that depends on the backend.
        """
        checks.one_of("scores", scores, "processed", "raw", "filtered")
        present = self._state.tokens_at(self.positions).view(-1)
        present = present.where(present != self._state.mask_id, -1)
        request = Request(self.kind(Scores[scores.upper()]), force_float64=bool(exact), given=present)
        drawn = self.runner.draw(self.rows(where), self.keys, request)
        stats = drawn.stats
        argmax = stats.argmax.nan_to_num(-1).long()
        parts = (
            drawn.tokens,
            stats.logprob,
            stats.entropy,
            stats.margin,
            stats.log_normaliser,
            argmax,
            stats.given_logprob,
        )
        return Stats(*(part.view_as(self.places) for part in parts))

    def kind(self, scores: Scores) -> Scores:
        """The name under which a kernel reads these scores fastest."""
        return rules.simplest(scores, self.runner.params) or scores

    def write(self, where: Tensor, tokens: Tensor) -> None:
        """Write tokens of your own, and record their log-probabilities."""
        tokens = checks.shaped("tokens", checks.integers("tokens", tokens, self.places.device), self.places.shape)
        request = Request(self._recorded or Scores.PROCESSED, given=tokens.contiguous().view(-1))
        logprobs = self.runner.draw(self.rows(where), self.keys, request).stats.given_logprob.view_as(tokens)
        positions = self.positions.where(where, -1)
        if devices.can_look_at(tokens) and (tokens[positions >= 0] >= self.vocabulary).any():
            raise ValueError(f"tokens must be below V = {self.vocabulary}, got {int(tokens[positions >= 0].max())}")
        if not self.runner.all_valid:  # An invalid row leaves its sampler with no token.
            positions = positions.where(tokens >= 0, -1)
        self._state.write(positions, tokens, logprobs)

    def values(self, columns: slice = slice(None)) -> Tensor:
        """A copy [B, n, V] of the rows, or of some columns of them, with guidance, the bias and -inf at banned ids."""
        places = self.places[:, columns]
        entries = torch.arange(self.places.numel(), device=places.device).view_as(self.places)[:, columns]
        # An entry of -1 has no row, so it gets one that `process` has a right to see.
        entries = entries.where(places >= 0, self.places.argmax()).flatten()
        rows = sources.with_bans(
            sources.read(self.source, entries), self.runner.params, self.places.take(entries).clamp(min=0)
        )
        return rows.unflatten(0, places.shape)

    def transform(self, function: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        """From now on, draw from `function(rows, sequence, column)`, which gets a few rows at a time.

        `rows` is float64 [m, V], as from `values`. Row i is that of `positions[sequence[i], column[i]]`.
        """
        params = self.runner.params
        width = self.places.shape[1]

        def stage(rows: Tensor, chunk: Chunk) -> Tensor:
            banned = sources.with_bans(rows, params, chunk.places)
            result = function(banned, chunk.entries // width, chunk.entries % width)
            name = "the result of a transform"
            return checks.shaped(name, checks.returned_rows(name, result, rows.device), rows.shape)

        self.source = sources.followed_by(self.source, Stage("the sampler's transform", stage))
        self._state.is_transformed = True
