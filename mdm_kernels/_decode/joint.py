"""One draw of many positions together, given that an automaton accepts. See docs/internals/constraints.md."""

from typing import NamedTuple

import numpy as np
import torch

from mdm_kernels._core import devices, rules
from mdm_kernels._core.kernels import ClassStats, Request, RowStats, Scores, Walked
from mdm_kernels._core.keywords import take
from mdm_kernels._core.rng import Purpose
from mdm_kernels._core.runner import KernelRunner
from mdm_kernels._decode.blocks import Array
from mdm_kernels._decode.guides import Guide


class Layout(NamedTuple):
    """Some sequences of a guide, as [n, L] each. Drawn positions have rows, and open ones lie beyond them."""

    numbers: Array  # [n].
    tokens: Array
    is_open: Array
    is_drawn: Array
    has_row: Array  # A known token that has a row is drawn again within its class.


class _Sums(NamedTuple):
    """Of each row."""

    classes: ClassStats
    temperature: Array  # 1 where greedy.
    is_greedy: Array
    cutoff: Array
    gaps: Array  # [R, C]: the log-weight of each class's top, where the row's top weighs 1.
    weights: Array  # The same for the whole class.
    log_total: Array


class Joint:
    """`runner` has an entry for each position of `layout.has_row`, in order. Results are on the host, by entry."""

    @np.errstate(all="ignore")
    def __init__(self, guide: Guide, layout: Layout, runner: KernelRunner) -> None:
        self._guide = guide
        self._layout = layout
        self._runner = runner
        self._sequences = layout.has_row.nonzero()[0]
        self._entries = np.arange(len(self._sequences))
        self._is_drawn = layout.is_drawn[layout.has_row]
        self._known = guide.class_of(layout.tokens[layout.has_row])
        self._uniforms = devices.download(runner.uniforms(Purpose.CLASS))
        self._scored: dict[bool, tuple[_Sums, Array, Array]] = {}

        self._sums = sums = self._read(runner)
        self._is_greedy = np.bincount(self._sequences, sums.is_greedy, len(layout.numbers)) > 0
        if (self._is_greedy[self._sequences] != sums.is_greedy).any():
            raise ValueError("under a constraint, temperature 0 must hold at all of a sequence's positions, or at none")
        # Gaps are exact, so that every backend breaks a tie between two likeliest sequences alike.
        self._walked = self._walk(np.where(sums.is_greedy[:, None], sums.gaps, sums.weights), self._is_greedy)
        path = self._known.copy()
        path[self._is_drawn] = self._walked.path.numpy()[: self._is_drawn.sum()]
        #: By entry: whether the rows of its sequence leave nothing that the constraint accepts.
        self.is_stuck = (self._walked.log_z.numpy() == -np.inf)[self._sequences]
        has_failed = self.is_stuck | ~np.isfinite(sums.classes.top.max(1))
        self.tokens = np.where(has_failed, -1, sums.classes.token[self._entries, path]).astype(np.int64)
        self._values = sums.classes.value[self._entries, path]

    def _read(self, runner: KernelRunner) -> _Sums:
        params, places = runner.params, runner.places
        temperature = devices.download(take(params.temperature, places))
        is_greedy = (temperature == 0) | (devices.download(take(params.top_k, places)) == 1)
        temperature = np.where(is_greedy, 1.0, temperature)
        cutoffs = torch.full_like(places, -torch.inf, dtype=torch.float64)
        if params.filtered:
            runner.draw_unchecked(Request(Scores.PROCESSED, cutoffs=cutoffs, take_argmax=True))
            cutoffs.masked_fill_(devices.upload(is_greedy, cutoffs.device), -torch.inf)
        classes = self._by_class(runner, Request(cutoffs=cutoffs))
        top = classes.top.max(1, keepdims=True)
        is_valid = np.isfinite(top)  # An invalid row counts as flat, so that it alone fails.
        gaps = np.where(is_valid, (classes.top - top) / temperature[:, None], 0)
        weights = np.where(is_valid, gaps + np.log1p(classes.rest), 0)
        log_total = np.log(np.exp(weights).sum(1))
        return _Sums(classes, temperature, is_greedy, devices.download(cutoffs), gaps, weights, log_total)

    def _by_class(self, runner: KernelRunner, request: Request) -> ClassStats:
        classes = self._guide.classes(runner.vocabulary, runner.device)
        return ClassStats(*devices.download(runner.draw_by_class(request, classes)))

    def _walk(self, weights: Array, greedy: Array | None = None) -> Walked:
        return self._guide.walk(*self._layout[:4], weights[self._is_drawn], greedy, self._uniforms[self._is_drawn])

    def _score(self, is_raw: bool) -> tuple[_Sums, Array, Array]:
        """The sums, each class's marginal, and log Z. Temperature 0 is taken as 1, with no filter."""
        params = self._runner.params
        is_raw = is_raw and rules.simplest(Scores.FILTERED, params) != Scores.RAW
        if is_raw not in self._scored:
            raw = params._replace(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0)
            sums = self._read(self._runner.with_params(raw)) if is_raw else self._sums
            walked = self._walk(sums.weights) if is_raw or self._is_greedy.any() else self._walked
            marginals = np.zeros_like(sums.weights)
            marginals[self._entries, self._known] = 1
            marginals[self._is_drawn] = walked.marginals.numpy()[: self._is_drawn.sum()]
            self._scored[is_raw] = (sums, marginals, self._log_z(walked, sums, self._is_drawn))
        return self._scored[is_raw]

    def _log_z(self, walked: Walked, sums: _Sums, is_drawn: Array) -> Array:
        return walked.log_z.numpy() - np.bincount(self._sequences, sums.log_total * is_drawn, len(walked.log_z))

    @np.errstate(all="ignore")
    def log_z(self) -> Array:
        """By sequence: the log of the chance that independent draws would have been accepted."""
        return self._score(False)[2]

    def log_z_after(self, tokens: Array, is_mask: Array) -> Array:
        """The same, once only these of the drawn positions are still masked."""
        layout = self._layout
        is_drawn = layout.is_drawn & is_mask
        left = is_drawn[layout.has_row]
        walked = self._guide.walk(layout.numbers, tokens, layout.is_open, is_drawn, self._sums.weights[left])
        return self._log_z(walked, self._sums, left)

    def _log_marginal(self, marginals: Array, classes: Array) -> Array:
        """From the other classes' share, so that a class that is certain gets exactly 0 on every backend."""
        others = marginals.copy()
        others[self._entries, classes] = 0
        return -np.log1p(others.sum(1) / marginals[self._entries, classes])

    @np.errstate(all="ignore")
    def logprobs(self, is_raw: bool = False, tokens: Array | None = None, values: Array | None = None) -> Array:
        """The log marginals of the draws, or of other tokens with these values."""
        sums, marginals, _ = self._score(is_raw)
        tokens, values = (self.tokens, self._values) if tokens is None or values is None else (tokens, values)
        classes = self._guide.class_of(tokens)
        own = ClassStats(*(field[self._entries, classes] for field in sums.classes))
        is_kept = ((values >= sums.cutoff) | (tokens == own.argmax)) & (values > -np.inf)
        within = np.where(is_kept, (values - own.top) / sums.temperature - np.log1p(own.rest), -np.inf)
        return np.where((tokens < 0) | (self.tokens < 0), np.nan, self._log_marginal(marginals, classes) + within)

    @np.errstate(all="ignore")
    def stats(self, scores: Scores, given: Array | None) -> Array:
        """A kernel's table, for the marginals. The normaliser is still the row's own."""
        is_raw = scores == Scores.RAW
        sums, marginals, _ = self._score(is_raw)
        classes = sums.classes
        likeliest = marginals.argmax(1)
        log_marginals = np.log(marginals / marginals.sum(1, keepdims=True))
        log_marginals[self._entries, likeliest] = self._log_marginal(marginals, likeliest)
        log_tops = log_marginals - np.log1p(classes.rest)
        entropies = np.exp(log_marginals) * (-log_tops - classes.moment / (1 + classes.rest))
        best = (self._entries, log_tops.astype(np.float32).argmax(1))  # Rounded, so that ties stay ties.
        log_first = log_tops[best]
        log_tops[best] += classes.second_gap[best]
        deficit = np.exp(log_tops.max(1)) - np.expm1(log_first)
        given_logprob = np.full_like(deficit, np.nan)
        if given is not None:
            values = self._by_class(self._runner, Request(given=devices.upload(given, self._runner.device))).value
            given_logprob = self.logprobs(is_raw, given, values[:, 0])
        log_normaliser = classes.top.max(1) / sums.temperature + sums.log_total
        parts = (self.logprobs(is_raw), np.nansum(entropies, 1), 1 - deficit, deficit, log_normaliser)
        stats = RowStats(*parts, classes.argmax[best], given_logprob)  # type: ignore[arg-type]
        if scores == Scores.PROCESSED:
            point = RowStats(0, 0, 1, 0, self._values, self.tokens, np.log(1.0 * (given == self.tokens)))  # type: ignore[arg-type]
            stats = RowStats(*(np.where(sums.is_greedy, *pair) for pair in zip(point, stats, strict=True)))  # type: ignore[arg-type]
        return np.where(self.tokens < 0, np.nan, stats)
