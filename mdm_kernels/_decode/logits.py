"""The rows of one model call, as a sampler sees them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from mdm_kernels._core import checks, devices, rules, sources
from mdm_kernels._core.kernels import TOKENS_ONLY, Canvas, Drawn, Outcome, Request, Rule, Scores, Selected, Window
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.ranks import Noise, select_with_noise
from mdm_kernels._core.runner import KernelRunner
from mdm_kernels._core.sources import Chunk, Stage
from mdm_kernels._decode.state import State

ScoresName = Literal["processed", "raw", "filtered"]


@dataclass(slots=True)
class StepRunner(KernelRunner):
    """It never raises for an invalid row. The row leaves NaN on the canvas, whichever read meets it."""

    state: State
    canvas: Canvas

    def draw(self, request: Request = TOKENS_ONLY) -> Drawn:
        drawn = self.draw_unchecked(request)
        if not drawn.all_valid:
            self.state.all_valid = False
            if request.canvas is None:
                self.only(drawn.tokens < 0).draw_unchecked(Request(canvas=self.canvas))
        return drawn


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


@dataclass(slots=True)
class Logits:
    """The rows that a `Query` asked for. Arguments and results have the shape of its `positions`, [B, n].

    `where` is bool, and picks some of the rows. No method makes the host wait for a GPU.
    """

    positions: Tensor  # The query's, with -1 for sequences that take no part in this step.
    runner: StepRunner
    recorded: Scores  # What the log-probability of a revealed token describes.
    fit_rule: Callable[[Rule], Rule]  # `rule_for_vocabulary`, done once for a run.

    @property
    def vocabulary(self) -> int:
        """V, the length of a row."""
        return self.runner.vocabulary

    def only(self, where: Tensor | None) -> StepRunner:
        if where is None:
            return self.runner
        return self.runner.only(checks.flags("where", where, self.positions.shape, self.positions.device))

    def reveal(self, where: Tensor | None = None) -> None:
        """Draw tokens and write them."""
        runner = self.runner if where is None else self.only(where)
        runner.state.note_write()
        if not runner.reveal(Request(self.recorded, runner.canvas)):
            runner.state.all_valid = False

    def reveal_best(self, count: int | Tensor = 1, *, noise: Tensor | None = None, **rule: Any) -> Tensor:
        """Do `confidence_step` on the rows of masks, with `count` and `noise` [B]. Returns which it revealed."""
        checked = rules.check_rule(**rule)
        batch, device = self.positions.shape[:1], self.positions.device
        if isinstance(count, Tensor):
            count = checks.shaped("count", checks.integers("count", count, device), batch)
        else:
            count = checks.integer("count", count, 0)
        if noise is not None:
            rules.check_noisy(checked)
            checks.shaped("noise", checks.tensor("noise", noise, device), batch)
        own_noise = None if noise is None else Noise(noise.double(), rules.noise_is_on_log(rule.get("rank")))
        self.runner.state.note_write()  # The query may have left some masks out.
        return self.select(checked, count, own_noise).outcomes.view_as(self.positions) == Outcome.REVEALED

    def select(self, rule: Rule, count: int | Tensor, noise: Noise | None = None) -> Selected:
        """`reveal_best`, with checked arguments, after a query for all of the block's masks."""
        runner = self.runner
        rule = self.fit_rule(rule)
        counts = count if isinstance(count, int) else PerRow(count.contiguous(), 1)
        window = Window(self.positions.shape[1], counts, None, runner.state.note_select())
        request = Request(self.recorded, runner.canvas)
        if noise is None:
            selected = runner.select(request, rule, window)
        else:
            selected = select_with_noise(runner, request, rule, window, noise)
        if not selected.all_valid:
            runner.state.all_valid = False
        return selected

    def stats(self, where: Tensor | None = None, *, scores: ScoresName = "processed", exact: bool = True) -> Stats:
        """Read rows, and write nothing.

        `scores` is the distribution that is described: the "processed" one that is drawn from, the "raw" one, or
        "filtered", which is the processed one but takes temperature 0 as 1. Without `exact` the read is several times
        faster, and its numbers are within 1e-5 of float64's, by an error that depends on the backend.
        """
        checks.one_of("scores", scores, "processed", "raw", "filtered")
        state = self.runner.state
        present = state.tokens_at(self.positions).view(-1)
        present = present.where(present != state.mask_id, -1)
        request = Request(self.kind(Scores[scores.upper()]), force_float64=bool(exact), given=present)
        drawn = self.only(where).draw(request)
        logprob, entropy, margin, _, log_normaliser, argmax, present_logprob = drawn.stats
        parts = (drawn.tokens, logprob, entropy, margin, log_normaliser, argmax.nan_to_num(-1).long(), present_logprob)
        return Stats(*(part.view_as(self.positions) for part in parts))

    def kind(self, scores: Scores) -> Scores:
        """The name under which a kernel reads these scores fastest."""
        return rules.simplest(scores, self.runner.params) or scores

    def write(self, where: Tensor, tokens: Tensor) -> None:
        """Write tokens of your own, and record their log-probabilities."""
        state = self.runner.state
        checks.shaped("tokens", checks.tensor("tokens", tokens), self.positions.shape)
        given = checks.integers("tokens", tokens, self.positions.device).contiguous()
        request = Request(self.recorded or Scores.PROCESSED, given=given.view(-1))
        logprobs = self.only(where).draw(request).stats.given_logprob.view_as(tokens)
        positions = self.positions.where(where, -1)
        if devices.can_look_at(tokens) and (tokens[positions >= 0] >= self.vocabulary).any():
            raise ValueError(f"tokens must be below V = {self.vocabulary}, got {int(tokens[positions >= 0].max())}")
        if not state.all_valid:  # An invalid row leaves its sampler with no token.
            positions = positions.where(tokens >= 0, -1)
        state.write(positions, given, logprobs)

    def values(self, columns: slice = slice(None)) -> Tensor:
        """A copy [B, n, V] of the rows, or of some columns of them, with guidance, the bias and -inf at banned ids."""
        places = self.runner.places
        entries = torch.arange(len(places), device=places.device).view_as(self.positions)[:, columns]
        # An entry of -1 has no row, so it gets one that `process` has a right to see.
        shown = entries.where(self.positions[:, columns] >= 0, places.argmax()).flatten()
        rows = sources.with_bans(self.runner.read(shown), self.runner.params, places[shown].clamp(min=0))
        return rows.unflatten(0, entries.shape)

    def transform(self, function: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        """From now on, draw from `function(rows, sequence, column)`, which gets a few rows at a time.

        `rows` is float64 [m, V], as from `values`. Row i is that of `positions[sequence[i], column[i]]`.
        """
        params = self.runner.params
        width = self.positions.shape[1]

        def stage(rows: Tensor, chunk: Chunk) -> Tensor:
            banned = sources.with_bans(rows, params, chunk.places)
            result = function(banned, chunk.entries // width, chunk.entries % width)
            name = "the result of a transform"
            return checks.shaped(name, checks.returned_rows(name, result, rows.device), rows.shape)

        self.runner = self.runner.with_stage(Stage("the sampler's transform", stage))
        self.runner.state.is_transformed = True
