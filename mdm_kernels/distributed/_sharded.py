"""A draw from logits whose vocabulary is split among ranks, as a tensor-parallel output layer leaves them."""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import Unpack

from mdm_kernels._core import checks, invalid, options, sources
from mdm_kernels._core.kernels import Request, Scores
from mdm_kernels._core.keywords import PerRow, take
from mdm_kernels._core.limits import MAX_VOCABULARY
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._core.params import for_vocabulary, without_repeats
from mdm_kernels._core.rng import TOKENS_PER_LEAD, Purpose
from mdm_kernels._core.runner import KernelRunner, work_device
from mdm_kernels.backends import _registry
from mdm_kernels.distributed._ranks import Ranks, describe, digest, require_equal


class _Bids(NamedTuple):
    """What each of several parts of the vocabulary says about each row: float64 [parts, ...].

    A part's level is logit / temperature + bonus. The two stay apart until the largest logit has been subtracted, so
    that neither a large logit nor a small temperature rounds the bonus away.
    """

    token: Tensor  # The part's own draw, as an id in the whole vocabulary.
    logit: Tensor  # That token's. -inf if the part has nothing to draw, and NaN if it holds NaN or +inf.
    bonus: Tensor  # The token's Gumbel noise, or minus its log-probability, which makes the level the part's log-mass.

    def levels(self, temperature: Tensor) -> Tensor:
        gaps = self.logit - self.logit.amax(0)
        return torch.where(temperature == 0, gaps, gaps / temperature + self.bonus).nan_to_num(-math.inf, 0, -math.inf)

    def best(self, temperature: Tensor) -> Tensor:
        """[3, ...]: the bid of the highest level, or of the first part on ties. Its logit is NaN if any was."""
        winner = self.levels(temperature).argmax(0, keepdim=True)
        token, logit, bonus = (field.gather(0, winner)[0] for field in self)
        return torch.stack([token, logit.masked_fill(self.logit.isnan().any(0), math.nan), bonus])


class _Columns:
    """Some columns of the logits, from id `first` on. A row that is empty here need not be on other ranks."""

    def __init__(self, values: Tensor, first: int, settings: Settings) -> None:
        backend = _registry.select(settings.backend, values.device)
        end = first + values.shape[-1]
        params = settings.params
        params = params._replace(
            exclude=tuple(token - first for token in params.exclude if first <= token < end),
            allowed=None if params.allowed is None else _allowed_among(params.allowed, first, end),
            first_token=first if params.gumbel else 0,
        )
        bias = settings.bias if settings.bias is None or settings.bias.shape[-1] == 1 else settings.bias[..., first:end]
        self._first = first
        self._leading = values.shape[:-1]
        self.runner = KernelRunner.of(backend, settings._replace(params=params, bias=bias, check=False), values)

    def bid(self, where: Tensor | None) -> Tensor:
        """[3, ...]: the fields of `_Bids`."""
        runner = self.runner.only(where)
        params = runner.params
        if params.gumbel:
            token = runner.draw().tokens
            bonus = -(runner.exponentials(token) + params.noise_floor).log()
        elif params.temperature == 0:
            token = runner.draw().tokens
            bonus = torch.zeros_like(token, dtype=torch.float64)
        else:
            drawn = runner.draw(Request(Scores.PROCESSED, force_float64=True))
            token = drawn.tokens
            bonus = -drawn.stats.logprob
        logit = _at(runner.rows.values, token)
        if runner.rows.bias is not None:
            logit += _at(runner.rows.bias, token)
        logit.masked_fill_(token < 0, -math.inf)
        failed = ((token < 0) & (runner.places >= 0)).nonzero()[:, 0]
        for places in failed.split(16) if len(failed) else ():
            # A kernel does not say whether a row was empty, or held NaN or +inf.
            tops = sources.with_bans(runner.read(places), params, places).amax(-1)
            logit[places[~(tops < math.inf)]] = math.nan
        return torch.stack([(token + self._first).double(), logit, bonus]).view(3, *self._leading)


def _at(values: Tensor, tokens: Tensor) -> Tensor:
    """float64 [N]: each row's value at its token. A token of -1 reads column 0."""
    index = tokens.clamp(min=0).to(values.device).view(*values.shape[:-1], 1)
    return values.gather(-1, index).reshape(-1).to(tokens.device).double()


def _allowed_among(allowed: Tensor, first: int, end: int) -> Tensor:
    """The bools of these ids. A shard need not start on a word of a bitmask."""
    if allowed.dtype == torch.bool:
        return allowed[..., first:end]
    tokens = torch.arange(first, end, device=allowed.device)
    distinct = without_repeats(allowed)
    return (distinct[..., tokens // 32] >> (tokens % 32).int() & 1).bool().expand(*allowed.shape[:-1], end - first)


class _Shard:
    """This rank's columns."""

    logits: Tensor
    where: Tensor | None
    settings: Settings
    device: torch.device  # Of everything but the logits.
    temperature: Tensor  # [...].
    _first: int  # The id of column 0.
    _is_empty: bool

    def check(self, logits: Tensor, where: Tensor | None, draw: DrawOptions) -> tuple[dict[str, object], int, int]:
        """What the ranks must agree on, the number of columns, and the seed that this rank drew if none was given."""
        logits = checks.tensor("logits", logits).detach()
        self._is_empty = logits.dim() > 0 and logits.shape[-1] == 0
        if self._is_empty and logits.is_floating_point():
            logits = logits.new_full((*logits.shape[:-1], 1), -math.inf)
        self.logits = checks.rows("logits", logits)
        checks.readable("logits", logits)
        leading = logits.shape[:-1]
        self.where = None if where is None else checks.flags("where", where, leading, logits.device)
        if where is not None:
            checks.readable("where", where)
        self.settings = settings = options.resolve(draw, leading, logits.device)
        if settings.params.filtered:
            raise ValueError(
                "top_k, top_p and min_p need a cutoff over the whole row, which sample_sharded does not find: "
                "gather the rows that you need, and call mdm_kernels.sample"
            )
        self.device = work_device(_registry.select(settings.backend, logits.device), logits.device)
        description = {"the shape of the rows": list(leading), "where": digest(where), **describe(settings, draw)}
        seed = settings.keys.seed
        own_seed = int(seed.values) if isinstance(seed, PerRow) and draw.get("seed") is None else 0
        return description, 0 if self._is_empty else logits.shape[-1], own_seed

    def place(self, first: int, vocabulary: int, seed: int | None) -> None:
        if not 1 <= vocabulary <= MAX_VOCABULARY:
            raise ValueError(f"the shards must have 1 to {MAX_VOCABULARY:,} columns in all, got {vocabulary:,}")
        settings = self.settings if self.device == self.logits.device else options.settings_on_host(self.settings)
        if settings.bias is not None:
            sources.checked_bias(settings.bias, vocabulary)
        settings = settings._replace(params=for_vocabulary(settings.params, vocabulary))
        if self._is_empty:
            settings = settings._replace(params=settings.params._replace(allowed=None), bias=None)
        if seed is not None:
            settings = settings._replace(keys=settings.keys._replace(seed=seed))
        leading = self.logits.shape[:-1]
        self.settings = settings
        self.where = None if self.where is None else self.where.to(self.device)
        self.temperature = take(settings.params.temperature, torch.arange(leading.numel(), device=self.device)).view(
            leading
        )
        self._first = first

    def bid(self) -> Tensor:
        """[3, ...]: the fields of `_Bids` for this rank."""
        before = self._first % TOKENS_PER_LEAD
        if not (self.settings.params.gumbel and before):
            return _Columns(self.logits, self._first, self.settings).bid(self.where)
        # Gumbel noise comes in aligned groups of tokens, so the columns ahead of the first whole group race apart.
        head = min(TOKENS_PER_LEAD - before, self.logits.shape[-1])
        padded = torch.nn.functional.pad(self.logits[..., :head], (before, 0), value=-math.inf)
        parts = [_Columns(padded, self._first - before, self.settings)]
        if head < self.logits.shape[-1]:
            parts.append(_Columns(self.logits[..., head:], self._first + head, self.settings))
        return _Bids(*torch.stack([part.bid(self.where) for part in parts], 1)).best(self.temperature)

    def invert(self, bids: _Bids, rank: int, valid: Tensor) -> Tensor:
        """The inverse CDF's token in the rows where it falls among this rank's columns, and -1 elsewhere."""
        runner = _Columns(self.logits, self._first, self.settings).runner
        levels = bids.levels(self.temperature)
        mass = (levels - levels.amax(0)).exp()
        ends = mass.cumsum(0)
        target = runner.uniforms(Purpose.INVERSE_CDF).view(valid.shape) * ends[-1]
        owner = torch.where(self.temperature == 0, levels.argmax(0), (ends <= target).sum(0))
        mine = valid & (owner == rank)
        u = ((target - ends[rank - 1] if rank else target) / mass[rank]).nan_to_num(0).clamp(0, 1 - 2.0**-53)
        token = runner.only(mine).draw(Request(uniforms=u.contiguous())).tokens.view(mine.shape)
        return torch.where(mine, token + self._first, -1).double()


def _explain(bids: _Bids, row: int) -> str:
    name = f"{invalid.row_name(row, bids.logit.shape[1:])} of the logits"
    broken = bids.logit.reshape(len(bids.logit), -1)[:, row].isnan().nonzero()
    if len(broken):
        return f"{name} holds NaN or +inf on rank {int(broken[0])}"
    return f"{name} has nothing left to draw on any rank: every token is -inf or excluded"


def sample_sharded(
    logits: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    where: Tensor | None = None,
    **draw: Unpack[DrawOptions],
) -> Tensor:
    """The token that `mdm_kernels.sample` would draw from the ranks' logits, joined in rank order along the last axis.

    Call it on every rank with the same options. Each rank sends at most four numbers for each row, and gets every
    token. An error on one rank, or an invalid row with `check`, is raised on all of them.

    The inverse CDF takes two rounds: each rank finds its shard's mass in float64, and the one that holds the target
    draws. Gumbel, or temperature 0, takes one round and no float64 pass: each rank races its own tokens, with the noise
    that they have unsharded. Either way a short header goes first, and the call waits for the device. As between
    backends, a token can differ only where a comparison is within float64 rounding.

    Args:
        logits: this rank's columns, [..., V_rank]. Shards may have any widths, also 0, and no mass.
        group: by default the whole world, or this process alone if torch.distributed is not in use.
        where: bool [...]. Other rows give -1.
        **draw: see `DrawOptions`, except for the filters. `exclude`, `allowed` and `bias` are over the whole
            vocabulary. Without a seed, rank 0 draws it.

    Returns:
        int64 [...]: ids in the whole vocabulary.
    """
    ranks, shard = Ranks(group), _Shard()
    descriptions, widths, seeds = zip(*ranks.gather(lambda: shard.check(logits, where, draw)), strict=True)
    require_equal(descriptions)
    shard.place(sum(widths[: ranks.rank]), sum(widths), seeds[0] if draw.get("seed") is None else None)

    leading, params = logits.shape[:-1], shard.settings.params
    bids = _Bids(*ranks.stack(shard.bid, (3, *leading), shard.device).unbind(1))
    valid = bids.logit.amax(0).isfinite()
    if params.gumbel or params.temperature == 0:
        tokens = bids.best(shard.temperature)[0]
    else:
        tokens = ranks.stack(lambda: shard.invert(bids, ranks.rank, valid), leading, shard.device).amax(0)
    if shard.settings.check:
        failed = (~valid if shard.where is None else ~valid & shard.where).reshape(-1).nonzero()
        if len(failed):
            raise ValueError(_explain(bids, int(failed[0])))
    return torch.where(valid, tokens, -1).long().to(logits.device)
