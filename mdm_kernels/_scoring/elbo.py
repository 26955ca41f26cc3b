"""`elbo`: a lower bound on the log-likelihood of given tokens, with its standard error."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import checks, devices, rng
from mdm_kernels._core.devices import CPU
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.limits import MAX_ROWS
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._core.runner import random_words
from mdm_kernels._decode.blocks import Array, BlockAlign, BlockLength, Blocks, checked_block_rule
from mdm_kernels._decode.draws import batch_settings, host_backend, sequence_keys, sequence_seeds
from mdm_kernels._decode.inputs import Keywords, Sequences
from mdm_kernels._decode.model import Denoiser, checked_network
from mdm_kernels._scoring import masks
from mdm_kernels._scoring.scorer import Noisy, Policy, Scorer, check_exact_cache, scored_positions
from mdm_kernels.schedules import Schedule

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
    seed: int | Tensor | Sequence[int] | None = None,
    schedule: Schedule | None = None,
    block_length: BlockLength = "auto",
    block_align: BlockAlign = None,
    cache: bool | None = None,
    guidance: float = 0.0,
    model_kwargs: Keywords = None,
    uncond_kwargs: Keywords = None,
    shift_logits: bool | None = None,
    pad_id: int = -1,
    exclude: Iterable[int] | Tensor = (),
    allowed: Tensor | None = None,
    batch_size: int = 16,
    backend: str = "auto",
) -> Elbo:
    """An unbiased estimate of the time-free lower bound on log p(x[where] | the rest of x).

    A draw masks n of the N scored tokens, with n stratified over 1..N, and weights their log-probabilities by N / n.
    Dropout is off. The keywords that are not listed here are those of `generate`.

    Args:
        x: tokens [B, L], or a list of sequences of any lengths. A mask may stand only outside `where`.
        where: bools in the shape of x: the tokens to score, by default all, but never padding. An empty one gives 0.
        draws: the masked copies of each sequence that the denoiser gets. If that is enough for all 2^N - 1 masks, each
            is taken once and the result is exact.
        seed: an int, or one for each sequence, [B], with which a sequence is the same alone as in any batch. It fixes
            the masks, whatever the model and `batch_size`.
        schedule: the denoiser is given the time at which the mask rate is n / N.
        block_length: sum the bounds of blocks, each with the earlier ones clean, the later ones masked, and `draws`
            of its own. A block-causal denoiser is scored in its own blocks.
        cache: None or True uses the denoiser's exact cache, unless there is a gradient. False never does.
        exclude, allowed: take tokens out of the distribution, as the mask always is. Scoring one of them gives -inf.
        batch_size: the copies in one model call, twice that with guidance. Memory follows it, with gradients too.

    >>> def denoiser(x, t):
    ...     return torch.zeros(*x.shape, 2)
    >>> elbo(denoiser, [[0, 1, 1]], mask_id=2).value.exp().float()
    tensor([0.1250])
    """
    network = checked_network(denoiser, mask_id, pad_id, guidance, shift_logits, schedule)
    rule = checked_block_rule(block_length, block_align, network.facts)
    check_exact_cache(cache)
    draws = checks.integer("draws", draws, 1, _MOST_DRAWS)
    batch_size = checks.integer("batch_size", batch_size, 1)
    network, inputs = network.with_inputs(x, model_kwargs, uncond_kwargs)
    scored = scored_positions(where, x, inputs, network.mask_id)
    options: DrawOptions = {"seed": seed, "exclude": exclude, "allowed": allowed, "backend": backend}
    settings = batch_settings(options, inputs.tokens.shape, inputs.device, network.facts.exclude)

    tokens = network.first_tokens(inputs).numpy()
    start = np.where(scored, network.mask_id, tokens)
    inputs = inputs._replace(tokens=inputs.tokens.masked_fill(torch.from_numpy(scored), network.mask_id))
    scorer = Scorer(network, inputs, Policy(lambda _: settings), tokens)
    scorer.check_vocabulary(scored)
    blocks = _each_block(rule.blocks(scored, inputs.padding.numpy()), settings)
    for_states, for_weights = itertools.tee(_draws(blocks, draws, settings, network.schedule, tokens, start))

    device = devices.with_float64(inputs.device)
    totals = torch.zeros(len(blocks) * masks.group_count(draws), dtype=torch.float64, device=device)
    for count, logprobs in scorer.scores((draw.state for draw in for_states), batch_size, cache):
        own = list(itertools.islice(for_weights, count))
        counts = [draw.state.scored.sum() for draw in own]
        cells = devices.upload(np.repeat([draw.cell for draw in own], counts), device)
        weights = devices.upload(np.repeat([draw.weight for draw in own], counts), device)
        totals.index_add_(0, cells, weights * logprobs)
    result = _estimate(totals.view(len(blocks), masks.group_count(draws)), blocks, draws, len(tokens))
    return Elbo(*(devices.delivered(part, inputs.device) for part in result))


class _Block(NamedTuple):
    sequence: int
    positions: Array
    key: Tensor  # [1]: its sequence's,
    ranks: Tensor  # and each position's rank among that one's scored tokens. They pick the random bits.


def _each_block(blocks: Blocks, settings: Settings) -> list[_Block]:
    keys = sequence_keys(settings, sequence_seeds(settings, len(blocks.windows)))
    found = []
    for sequence, first in np.argwhere((blocks.exists & (blocks.rank == 0)).numpy()).tolist():
        ranks = torch.arange(first, first + int(blocks.sizes[sequence, first]), device=CPU)
        found.append(_Block(sequence, blocks.positions[sequence, ranks].numpy(), keys[sequence, None], ranks))
    return found


class _Draw(NamedTuple):
    state: Noisy
    weight: float
    cell: int  # Its block's number times the number of groups, plus its group.


def _draws(
    blocks: list[_Block], draws: int, settings: Settings, schedule: Schedule, tokens: Array, start: Array
) -> Iterator[_Draw]:
    for number, block in enumerate(blocks):
        hidden, weights, groups = _masks(block, draws, settings)
        counts = hidden.sum(1)
        times = schedule.time_at(torch.from_numpy(counts / len(block.positions))).tolist()
        end = block.positions[-1] + 1
        clean = np.concatenate([tokens[block.sequence, :end], start[block.sequence, end:]])
        for draw in counts.argsort(kind="stable"):  # A call pays for its widest draw's rows in every sequence.
            scored = np.zeros(len(clean), dtype=bool)
            scored[block.positions] = hidden[draw]
            state = Noisy(block.sequence, np.where(scored, start[block.sequence], clean), scored, times[draw])
            yield _Draw(state, weights[draw], number * masks.group_count(draws) + groups[draw])


def _masks(block: _Block, draws: int, settings: Settings) -> masks.Masks:
    if masks.can_list_all(len(block.positions), draws):
        return masks.all_masks(len(block.positions))

    def uniforms(ranks: Tensor, indices: Tensor) -> Array:
        keys = rng.RngKeys(PerRow(block.key, MAX_ROWS), 0, ranks.repeat(draws))
        words = random_words(host_backend(settings), keys, rng.Purpose.TIME, indices[:, None].expand(-1, len(ranks)))
        return rng.uniform(words).numpy()

    indices = _FIRST_UNIFORM + 2 * torch.arange(draws, device=CPU)
    return masks.random_masks(uniforms(block.ranks[:1], indices)[:, 0], uniforms(block.ranks, indices + 1))


def _estimate(totals: Tensor, blocks: list[_Block], draws: int, batch: int) -> Elbo:
    """From the weighted sums [blocks, groups]. Draws differ by design, so only whole groups show the error."""
    sequences = np.array([block.sequence for block in blocks], dtype=np.int64)
    value = totals.new_zeros(batch).index_add(0, devices.upload(sequences, totals.device), totals.sum(1))
    sums = devices.download(totals)
    invalid = sequences[np.isnan(sums).any(1)]
    if len(invalid):
        raise ValueError(
            f"a row of the denoiser's for sequence {invalid[0]} held NaN or +inf, or had no token left that is allowed"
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
