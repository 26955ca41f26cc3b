"""One step of confidence decoding. Everything is float64 here, so no row has to be redone."""

import math

import torch
from torch import Tensor

from mdm_kernels._core import sources
from mdm_kernels._core.kernels import Drawn, Limit, Outcome, Rank, Request, Rows, Rule, Scores, Selected, Window
from mdm_kernels._core.keywords import take
from mdm_kernels._core.limits import DTYPES, TIE_SLACK
from mdm_kernels._core.params import SamplingParams
from mdm_kernels._core.rng import Purpose, RngKeys
from mdm_kernels.backends._reference import philox
from mdm_kernels.backends._reference.draw import draw, live_chunks, write

_NORMAL, _LAST, _OUT = 0, 1, 2  # Tiers: a lower one always goes first.


def _shortfalls(rows: Rows, rule: Rule, drawn: Drawn) -> Tensor:
    """Confidence as a number <= 0, which keeps its relative accuracy as a position nears certainty."""
    stats = drawn.stats
    if rule.rank != Rank.PROBABILITY:
        return -stats.entropy if rule.rank == Rank.ENTROPY else -stats.margin_deficit
    if rule.counted < 0:
        return stats.logprob
    counted = torch.zeros_like(stats.logprob)
    for entries in live_chunks(rows, sources.places_of(rows, counted.device)):
        counted[entries] = sources.read(rows, entries)[:, rule.counted].double()
    return stats.logprob - torch.logaddexp(torch.zeros_like(counted), counted - stats.log_normaliser)


def _confidences(rule: Rule, shortfalls: Tensor) -> Tensor:
    if rule.rank != Rank.PROBABILITY:
        return shortfalls if rule.rank == Rank.ENTROPY else 1 + shortfalls
    # Near 1 the last bit decides ties, and must not depend on a library's exp.
    return torch.where(shortfalls > -(2.0**-20), 1 + (shortfalls + shortfalls * shortfalls / 2), shortfalls.exp())


def _rounds_coarsely(rule: Rule) -> bool:
    return rule.round_to >= 0 and DTYPES[rule.round_to] != torch.float64


def _keys(rule: Rule, shortfalls: Tensor) -> Tensor:
    """What is ranked."""
    if _rounds_coarsely(rule):
        return _confidences(rule, shortfalls).float().to(DTYPES[rule.round_to]).double()
    # Rounded to 32 bits, so that equal distributions tie in whatever order their terms were added.
    rounded = ((shortfalls.contiguous().view(torch.int64) + 2**19) & -(2**20)).view(torch.float64)
    return rounded if rule.round_to < 0 else _confidences(rule, rounded)


def _confident_enough(rule: Rule, shortfalls: Tensor) -> Tensor:
    """Whether each of [b, K], which are in rank order, meets the threshold or the factor."""
    ranks = torch.arange(1, shortfalls.shape[1] + 1, dtype=torch.float64)
    limits = 1 - rule.value / (ranks + 1) if rule.limit == Limit.FACTOR else torch.full_like(ranks, rule.value)
    if _rounds_coarsely(rule):
        return _keys(rule, shortfalls) >= limits
    least = limits.clamp(min=0).log() if rule.rank == Rank.PROBABILITY else limits - 1
    return shortfalls >= least * (1 + TIE_SLACK) - 2.0**-54  # The last term is what rounds away beside 1.


def _within_bound(rule: Rule, entropies: Tensor) -> Tensor:
    """Whether the entropies' sum less their maximum, up to each of [b, K], is within the bound."""
    largest = entropies.cummax(1).values
    largest_before = torch.nn.functional.pad(largest[:, :-1], (1, 0))
    spent = entropies.minimum(largest_before).cumsum(1)  # Subtracting the maximum would cancel.
    return spent <= rule.value * (1 + TIE_SLACK) + 2.0**-53 * largest


def _revealed(rows: Rows, keys: RngKeys, rule: Rule, window: Window, drawn: Drawn) -> Tensor:
    """bool [b, K]."""
    shape = (rows.size // window.width, window.width)
    tiers = torch.where(torch.isin(drawn.tokens, torch.tensor(rule.last, dtype=torch.int64)), _LAST, _NORMAL)
    tiers = tiers.masked_fill(drawn.tokens < 0, _OUT).view(shape)
    if rule.rank == Rank.RANDOM:
        assert rows.places is not None
        shortfalls = ranked = philox.uniforms(keys, Purpose.RANK, rows.places.clamp(min=0)).view(shape)
    else:
        shortfalls = _shortfalls(rows, rule, drawn).view(shape).masked_fill(tiers == _OUT, -math.inf)
        ranked = _keys(rule, shortfalls)
    order = ranked.argsort(dim=1, descending=True, stable=True)
    tiers, regroup = tiers.gather(1, order).sort(dim=1, stable=True)
    order = order.gather(1, regroup)

    ranks = torch.arange(1, window.width + 1)
    counts = take(window.counts, torch.arange(shape[0]))
    if rule.limit != Limit.NONE:
        if rule.limit == Limit.ENTROPY_BOUND:
            passed = _within_bound(rule, drawn.stats.entropy.view(shape).gather(1, order))
        else:
            passed = _confident_enough(rule, shortfalls.gather(1, order))
        passed &= tiers == tiers[:, :1]
        counts = counts.maximum((ranks * passed).amax(1)).clamp(min=1)
    among_best = (ranks <= counts[:, None]) & (tiers != _OUT)
    return torch.zeros_like(among_best).scatter_(1, order, among_best)


def select(
    rows: Rows, params: SamplingParams, keys: RngKeys, request: Request, rule: Rule, window: Window, drawn: Drawn | None
) -> Selected:
    canvas = request.canvas
    places = sources.candidates(sources.places_of(rows, torch.device("cpu")), window, canvas)
    rows = rows._replace(places=places)
    if drawn is None:
        drawn = draw(rows, params, keys, Request(rule.scores))
    drawn = drawn._replace(tokens=drawn.tokens.masked_fill(places < 0, -1))
    revealed = _revealed(rows, keys, rule, window, drawn).view(-1)
    invalid = (places >= 0) & (drawn.tokens < 0)

    if window.left is not None:
        valid, shown = (flags.view(-1, window.width).sum(1) for flags in (drawn.tokens >= 0, revealed))
        window.left.copy_(torch.where(valid > 0, valid - shown, window.left))
    if canvas is not None:
        write(canvas, places[invalid], drawn.tokens[invalid], None)
        if request.scores in (Scores.NONE, rule.scores):
            logprobs = drawn.stats.logprob[revealed] if request.scores else None
            write(canvas, places[revealed], drawn.tokens[revealed], logprobs)
        else:
            draw(rows._replace(places=places.masked_fill(~revealed, -1)), params, keys, request)
    outcomes = torch.where(revealed, Outcome.REVEALED, Outcome.PASSED_OVER).masked_fill(invalid, Outcome.INVALID)
    return Selected(torch.stack([drawn.tokens, outcomes]), not invalid.any())
