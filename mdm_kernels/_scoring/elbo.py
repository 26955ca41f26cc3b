"""`elbo`: a lower bound on the log-likelihood of given tokens, with its standard error."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import checks, devices
from mdm_kernels._core.devices import CPU
from mdm_kernels._core.options import DrawOptions
from mdm_kernels._decode.blocks import Blocks, checked_block_rule
from mdm_kernels._decode.caller import Denoiser, Model, checked_model
from mdm_kernels._decode.keys import SlotKeys
from mdm_kernels._decode.state import Array, State
from mdm_kernels._generate import Sequences, as_batch, batch_settings
from mdm_kernels._ops import step_inputs
from mdm_kernels._scoring import inputs, masks
from mdm_kernels._scoring.scorer import Policy, Query, Scorer
from mdm_kernels.schedules import Linear, Schedule

_MOST_DRAWS = 2**20
#: Samplers number their uniforms from 0. A text's masks must not depend on the order in which the same seed wrote it.
_FIRST_UNIFORM = 2**31
_Z = 1.959964  # The normal's 97.5% point.


class Elbo(NamedTuple):
    """What `elbo` returns."""

    value: Tensor
    """float64 [B]: the estimated bound, in nats for the sequence. It has a gradient."""
    stderr: Tensor
    """float64 [B]: its standard error, widened by Student's t so that `value` +- 1.96 `stderr` is a 95% interval.

    0 where the value is exact, and inf where there are fewer than 4 draws to tell it from.
    """


def elbo(
    denoiser: Denoiser,
    x: Sequences,
    *,
    mask_id: int,
    where: Tensor | Sequence[Tensor] | Sequence[Sequence[bool]] | None = None,
    draws: int = 128,
    seed: int | Tensor | None = None,
    schedule: Schedule = Linear(),
    block_length: int | None = None,
    block_align: Literal["masks", "absolute"] = "masks",
    cache: bool | None = None,
    guidance: float = 0.0,
    shift_logits: bool = False,
    pad_id: int = -1,
    exclude: Iterable[int] | Tensor = (),
    allowed: Tensor | None = None,
    batch_size: int = 16,
    backend: str = "auto",
) -> Elbo:
    """An unbiased estimate of the time-free lower bound on log p(x[where] | the rest of x).

    A draw masks n of the N scored tokens, with n stratified over 1..N, and weights their log-probabilities by N / n.
    The keywords that are not listed here are those of `generate`.

    Args:
        x: tokens [B, L], or a list of sequences of any lengths. A mask may stand only outside `where`.
        where: bools in the shape of x: the tokens to score, by default all, but never padding. An empty one gives 0.
        draws: the masked copies of each sequence that the denoiser gets. If that is enough for all 2^N - 1 masks, each
            is taken once and the result is exact.
        seed: an int, or one for each sequence, [B], with which a sequence is the same alone as in any batch. It fixes
            the masks, whatever the model and `batch_size`.
        schedule: the denoiser is given the time at which the mask rate is n / N.
        block_length: sum the bounds of blocks, each with the earlier ones clean, the later ones masked, and `draws`
            of its own. A block-causal model needs its block size here, and block_align="absolute".
        cache: None or True uses the denoiser's exact cache, unless there is a gradient. False never does.
        exclude, allowed: take tokens out of the law, as the mask always is. Scoring one of them gives -inf.
        batch_size: the copies in one model call, twice that with guidance. Memory follows it, with gradients too.

    >>> def denoiser(x, t):
    ...     return torch.zeros(*x.shape, 2)
    >>> elbo(denoiser, [[0, 1, 1]], mask_id=2).value.exp().float()
    tensor([0.1250])
    """
    model = checked_model(denoiser, mask_id, pad_id, guidance, shift_logits)
    rule = checked_block_rule(block_length, block_align)
    inputs.check_exact_cache(cache)
    draws = checks.integer("draws", draws, 1, _MOST_DRAWS)
    batch_size = checks.integer("batch_size", batch_size, 1)
    schedule = step_inputs.schedule(schedule)
    batch = as_batch(x, model.pad_id)
    tokens = devices.download(batch).copy()  # The backward pass reads them again.
    scored = _scored(where, x, tokens, model)
    options: DrawOptions = {"seed": seed, "exclude": exclude, "allowed": allowed, "backend": backend}
    settings = batch_settings(options, batch)

    start = np.where(scored, model.mask_id, tokens)
    scorer = Scorer(model, Policy(settings), tokens, start, batch.device)
    scorer.check_vocabulary(scored)
    slots = State(torch.from_numpy(scored.astype(np.int64)), 1, CPU)
    blocks = _each_block(slots, rule.blocks(slots.places, model.is_padding(tokens)))
    for_queries, for_weights = itertools.tee(_draws(blocks, draws, SlotKeys(settings, slots), schedule, tokens, start))

    home = devices.with_float64(batch.device)
    totals = torch.zeros(len(blocks) * masks.group_count(draws), dtype=torch.float64, device=home)
    for called, logprobs in scorer.scores((draw.query for draw in for_queries), batch_size, cache):
        own = list(itertools.islice(for_weights, len(called)))
        counts = [draw.query.scored.sum() for draw in own]
        cells = devices.upload(np.repeat([draw.cell for draw in own], counts), home)
        weights = devices.upload(np.repeat([draw.weight for draw in own], counts), home)
        totals.index_add_(0, cells, weights * logprobs)
    result = _estimate(totals.view(len(blocks), masks.group_count(draws)), blocks, draws, len(tokens))
    return Elbo(*(devices.delivered(part, batch.device) for part in result))


def _scored(where: object, x: Sequences, tokens: Array, model: Model) -> Array:
    scored = ~model.is_padding(tokens)
    if isinstance(where, list | tuple):
        scored &= _padded_flags(where, [len(one) for one in x], tokens.shape[1])
    elif where is not None:
        flags = checks.tensor("where", where)
        scored &= devices.download(checks.flags("where", flags, tokens.shape, flags.device))
    if (is_mask := scored & (tokens == model.mask_id)).any():
        raise ValueError(
            f"{inputs.first_place(is_mask)} holds the mask, {model.mask_id}, which has no likelihood: "
            "fill it in, or leave it out of `where`"
        )
    return scored


def _padded_flags(where: Sequence[object], lengths: list[int], width: int) -> Array:
    if len(where) != len(lengths):
        raise ValueError(f"where lists {len(where)} sequences, but x has {len(lengths)}")
    padded = np.zeros((len(lengths), width), dtype=bool)
    for number, (one, length) in enumerate(zip(where, lengths, strict=True)):
        if isinstance(one, list | tuple):
            one = torch.tensor(one, dtype=None if one else torch.bool, device=CPU)
        flags = checks.tensor(f"where[{number}]", one)
        padded[number, :length] = devices.download(checks.flags(f"where[{number}]", flags, [length], flags.device))
    return padded


class _Block(NamedTuple):
    sequence: int
    positions: Array
    slot_ids: Array  # b M + j, which pick the random bits.


def _each_block(slots: State, blocks: Blocks) -> list[_Block]:
    ids = np.flatnonzero(slots.places >= 0)
    found = []
    for own in np.split(ids, np.flatnonzero(blocks.rank.numpy().take(ids) == 0))[1:]:
        sequences, positions = np.divmod(slots.places.take(own), slots.length)
        found.append(_Block(int(sequences[0]), positions, own))
    return found


class _Draw(NamedTuple):
    query: Query
    weight: float
    cell: int  # Its block's number times the number of groups, plus its group.


def _draws(
    blocks: list[_Block], draws: int, keys: SlotKeys, schedule: Schedule, tokens: Array, start: Array
) -> Iterator[_Draw]:
    for number, block in enumerate(blocks):
        hidden, weights, groups = _masks(block, draws, keys)
        counts = hidden.sum(1)
        times = schedule.time_at(torch.from_numpy(counts / len(block.positions))).tolist()
        end = block.positions[-1] + 1
        clean = np.concatenate([tokens[block.sequence, :end], start[block.sequence, end:]])
        for draw in counts.argsort(kind="stable"):  # A call pays for its widest draw's rows in every sequence.
            scored = np.zeros(len(clean), dtype=bool)
            scored[block.positions] = hidden[draw]
            query = Query(block.sequence, np.where(scored, start[block.sequence], clean), scored, times[draw])
            yield _Draw(query, weights[draw], number * masks.group_count(draws) + groups[draw])


def _masks(block: _Block, draws: int, keys: SlotKeys) -> masks.Masks:
    if masks.can_list_all(len(block.positions), draws):
        return masks.all_masks(len(block.positions))
    ids = torch.from_numpy(block.slot_ids).expand(draws, -1)
    indices = _FIRST_UNIFORM + 2 * torch.arange(draws, device=CPU)
    for_counts = keys.uniforms(indices, ids[:, 0])
    for_ties = keys.uniforms((indices + 1)[:, None].expand_as(ids), ids)
    return masks.random_masks(for_counts.numpy(), for_ties.numpy())


def _estimate(totals: Tensor, blocks: list[_Block], draws: int, batch: int) -> Elbo:
    """From the weighted sums [blocks, groups]. Draws differ by design, so only whole groups show the error."""
    sequences = np.array([block.sequence for block in blocks], dtype=np.int64)
    value = totals.new_zeros(batch).index_add(0, devices.upload(sequences, totals.device), totals.sum(1))
    sums = devices.download(totals)
    for sequence in sequences[np.isnan(sums).any(1)][:1]:
        raise ValueError(
            f"a row of the denoiser's for sequence {sequence} held NaN or +inf, or had no token left that is allowed"
        )
    is_impossible = np.isin(sequences, sequences[np.isinf(sums).any(1)])  # One such draw settles the bound.
    is_exact = np.array([masks.can_list_all(len(block.positions), draws) for block in blocks], dtype=bool)
    is_random = ~is_exact & ~is_impossible
    stderr = _standard_errors(sums[is_random], sequences[is_random], batch)
    return Elbo(value, devices.upload(stderr, totals.device))


def _standard_errors(sums: Array, sequences: Array, batch: int) -> Array:
    groups = sums.shape[1]
    if groups == 1:
        return np.where(np.bincount(sequences, minlength=batch) > 0, math.inf, 0.0)
    variances = groups * sums.var(1, ddof=1)
    total = np.bincount(sequences, variances, batch)
    shares = np.divide(variances, total[sequences], out=np.zeros_like(variances), where=variances > 0)
    # Satterthwaite's degrees of freedom, inverted, and Fisher's series for Student's point over the normal's.
    inverse = np.bincount(sequences, shares**2, batch) / (groups - 1)
    z2 = _Z**2
    terms = [1, (z2 + 1) / 4, (5 * z2**2 + 16 * z2 + 3) / 96, (3 * z2**3 + 19 * z2**2 + 17 * z2 - 15) / 384]
    return np.sqrt(total) * np.polynomial.polynomial.polyval(inverse, terms)
