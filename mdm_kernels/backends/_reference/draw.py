"""The draw: a token and the statistics of each row."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mdm_kernels._core import sources
from mdm_kernels._core.kernels import Canvas, Drawn, Request, Rows, RowStats, Scores
from mdm_kernels._core.keywords import take
from mdm_kernels._core.limits import TIE_SLACK
from mdm_kernels._core.params import NUMBERS, SamplingParams
from mdm_kernels._core.rng import Purpose, RngKeys
from mdm_kernels.backends._reference import philox

_CHUNK_ELEMENTS = 2**18


class _RowParams(NamedTuple):
    """The options that may differ among rows, as columns [n, 1]."""

    temperature: Tensor  # 1 where greedy.
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    greedy: Tensor
    in_range: Tensor


def row_params(params: SamplingParams, places: Tensor) -> _RowParams:
    columns = {}
    in_range = torch.ones(len(places), 1, dtype=torch.bool)
    for field, keyword in NUMBERS.items():
        values = take(getattr(params, field), places)[:, None]
        in_range &= keyword.holds(values)
        columns[field] = torch.where(keyword.holds(values), values, keyword.off)
    greedy = (columns["temperature"] == 0) | (columns["top_k"] == 1)
    columns["temperature"] = columns["temperature"].double().masked_fill(greedy, 1.0)
    return _RowParams(**columns, greedy=greedy, in_range=in_range)


def _nothing(params: SamplingParams) -> float:
    """The value of a token that cannot be drawn."""
    return 0.0 if params.weights else -math.inf


def _log_weights(x: Tensor, params: SamplingParams, temperature: Tensor) -> Tensor:
    levels = x.log() if params.weights else x
    gaps = levels - levels.amax(-1, keepdim=True)
    return gaps / temperature


def _weights(x: Tensor, params: SamplingParams, temperature: Tensor) -> Tensor:
    tempered = _log_weights(x, params, temperature).exp()
    if not params.weights:
        return tempered
    # Untempered weights are used as they are. A power of two, which rounds nothing, keeps their sum in range.
    top = x.amax(-1, keepdim=True)
    scaled = torch.where(top > 2.0**500, x * 2.0**-600, torch.where(top < 2.0**-500, x * 2.0**600, x))
    return torch.where(temperature == 1, scaled, tempered)


def _top_p_cutoff(ranked: Tensor, params: SamplingParams, own: _RowParams) -> Tensor:
    mass = _weights(ranked, params, own.temperature).cumsum(-1)
    target = own.top_p * mass[:, -1:]
    place = torch.searchsorted(mass, target, right=params.drop_crossing)
    crossing = ranked.gather(-1, place.clamp(max=ranked.shape[-1] - 1))
    if params.drop_crossing:
        return crossing.nextafter(torch.full_like(crossing, math.inf)).minimum(ranked[:, :1])
    return crossing


def _min_p_cutoff(top: Tensor, params: SamplingParams, own: _RowParams) -> Tensor:
    """Where a logarithm or a power is involved, the cutoff is a hair lower, so that a token right on it stays."""
    stretched = own.temperature * (1 + TIE_SLACK)
    if params.weights:
        return top * torch.where(own.temperature == 1, own.min_p, own.min_p**stretched)
    return top + stretched * own.min_p.double().log()


def _filter(x: Tensor, params: SamplingParams, own: _RowParams) -> Tensor:
    """Each filter is a cutoff: values below it go, so ties stay or go together."""
    ranked = x.sort(-1, descending=True).values
    kept = torch.where(own.top_k > 0, own.top_k.clamp(max=x.shape[-1]), x.shape[-1])
    cutoff = ranked.gather(-1, kept - 1)
    seen = ranked if params.top_p_first else ranked.masked_fill(ranked < cutoff, _nothing(params))
    cutoff = torch.where(own.top_p < 1, cutoff.maximum(_top_p_cutoff(seen, params, own)), cutoff)
    cutoff = torch.where(own.min_p > 0, cutoff.maximum(_min_p_cutoff(ranked[:, :1], params, own)), cutoff)
    return x.masked_fill(x < cutoff, _nothing(params))


def _statistics(logits: Tensor, temperature: Tensor, tokens: Tensor, given: Tensor) -> RowStats:
    top, argmax = logits.max(-1, keepdim=True)
    log_weights = (logits - top) / temperature
    # The top token's weight of 1 is kept out of the sum, or 1 - p would be lost to rounding near p = 1.
    others = log_weights.scatter(-1, argmax, -math.inf)
    weights = others.exp()
    rest = weights.sum(-1)
    second = others.amax(-1)
    logprobs = log_weights - rest.log1p()[:, None]
    is_token = (given >= 0) & (given < logits.shape[-1])
    return RowStats(
        logprob=logprobs.gather(-1, tokens[:, None])[:, 0],
        entropy=rest.log1p() - torch.where(weights > 0, weights * others, 0.0).sum(-1) / (1 + rest),
        margin=-second.expm1() / (1 + rest),
        margin_deficit=(rest + second.exp()) / (1 + rest),
        log_normaliser=(top / temperature)[:, 0] + rest.log1p(),
        argmax=argmax[:, 0].double(),
        given_logprob=logprobs.gather(-1, (given * is_token)[:, None])[:, 0].masked_fill(~is_token, math.nan),
    )


def _drawable(x: Tensor, params: SamplingParams, places: Tensor) -> tuple[Tensor, Tensor]:
    """The rows with `nothing` at each token that is banned, and which of them are valid."""
    if params.allowed is not None:
        x = x.masked_fill(~sources.is_allowed(params.allowed, places, x.shape[-1]), _nothing(params))
    if params.negatives_are_zero:
        x = x.clamp(min=0)
    valid = ((x >= _nothing(params)) & (x < math.inf)).all(-1)
    x[:, list(params.exclude)] = _nothing(params)
    valid &= x.amax(-1) > _nothing(params)
    x[~valid] = 1.0  # Any valid row: its result is thrown away.
    return x, valid


def _draw_chunk(
    x: Tensor, places: Tensor, params: SamplingParams, keys: RngKeys, request: Request
) -> tuple[Tensor, Tensor | None]:
    """Draw from x, a float64 [n, V] copy. The request's tensors are those of its rows."""
    own = row_params(params, places)
    x, valid = _drawable(x, params, places)
    valid &= own.in_range[:, 0]
    kept = _filter(x, params, own) if params.filtered else x
    if params.filtered and request.cutoffs is not None:
        request.cutoffs.copy_(kept.masked_fill(kept == _nothing(params), math.inf).amin(-1))
    if params.gumbel:
        noise = philox.exponentials(keys, places, params.first_token, x.shape[-1]) + params.noise_floor
        tokens = (_log_weights(kept, params, own.temperature) - noise.log()).argmax(-1)
    else:
        u = philox.uniforms(keys, Purpose.INVERSE_CDF, places) if request.uniforms is None else request.uniforms
        valid &= (u >= 0) & (u < 1)
        mass = _weights(kept, params, own.temperature).cumsum(-1)
        tokens = torch.searchsorted(mass, u.masked_fill(~valid, 0)[:, None] * mass[:, -1:], right=True)[:, 0]
    tokens = torch.where(own.greedy[:, 0] | request.take_argmax, x.argmax(-1), tokens)
    if not request.scores:
        return tokens.masked_fill(~valid, -1), None

    if request.scores == Scores.PROCESSED:
        kept = kept.masked_fill(own.greedy & (torch.arange(x.shape[-1]) != tokens[:, None]), -math.inf)
    given = torch.full_like(tokens, -1) if request.given is None else request.given
    if request.scores == Scores.RAW:
        stats = _statistics(x, torch.ones_like(own.temperature), tokens, given)
    else:
        stats = _statistics(kept, own.temperature, tokens, given)
    return tokens.masked_fill(~valid, -1), torch.stack(stats).masked_fill(~valid, math.nan)


def write(canvas: Canvas, places: Tensor, tokens: Tensor, logprobs: Tensor | None) -> None:
    """Reveal `tokens`, where -1 stands for an invalid row."""
    valid = tokens >= 0
    canvas.tokens.view(-1)[places[valid]] = tokens[valid]
    if canvas.order is not None:
        canvas.order.view(-1)[places[valid]] = take(canvas.call, places[valid])
    if canvas.logprobs is not None:
        record = canvas.logprobs.view(-1)
        logprobs = torch.zeros_like(record[places]) if logprobs is None else logprobs
        record[places] = logprobs.masked_fill(~valid | record[places].isnan(), math.nan)


def live_chunks(rows: Rows, places: Tensor) -> tuple[Tensor, ...]:
    """The entries that are not skipped, a few at a time."""
    live = (places >= 0).nonzero()[:, 0]
    return live.split(max(1, _CHUNK_ELEMENTS // rows.values.shape[-1])) if len(live) else ()


def draw(rows: Rows, params: SamplingParams, keys: RngKeys, request: Request) -> Drawn:
    places = sources.places_of(rows, torch.device("cpu"))
    tokens = torch.full((rows.size,), -1)
    table = torch.full((len(RowStats._fields), rows.size), math.nan, dtype=torch.float64) if request.scores else None
    live = places >= 0
    for entries in live_chunks(rows, places):
        own = request.take(entries)
        tokens[entries], part = _draw_chunk(sources.read(rows, entries).double(), places[entries], params, keys, own)
        if request.cutoffs is not None and own.cutoffs is not None:
            request.cutoffs[entries] = own.cutoffs
        if table is not None and part is not None:
            table[:, entries] = part
    drawn = Drawn(tokens, table, bool((tokens[live] >= 0).all()))
    if request.canvas is not None:
        write(request.canvas, places[live], tokens[live], drawn.stats.logprob[live] if request.scores else None)
    return drawn
