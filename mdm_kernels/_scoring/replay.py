"""`replay`: the log-probabilities of a finished run, computed again with gradients."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Unpack

from mdm_kernels._core import checks, devices, rules
from mdm_kernels._core.kernels import Scores
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.law import NUMBERS
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._decode.blocks import checked_block_rule
from mdm_kernels._decode.caller import Denoiser, checked_model, warn_of_dropout
from mdm_kernels._decode.lookahead.pace import check_lookahead
from mdm_kernels._decode.processing import At, Process, processed
from mdm_kernels._decode.state import Array
from mdm_kernels._generate import Generation, Sequences, Step, batch_settings, temperature_schedule
from mdm_kernels._ops import step_inputs
from mdm_kernels._scoring import inputs, times
from mdm_kernels._scoring.record import Record
from mdm_kernels._scoring.scorer import Policy, Query, Scorer
from mdm_kernels.samplers import Confidence, FirstHitting, Sampler
from mdm_kernels.schedules import Linear, Schedule


def replay(
    denoiser: Denoiser,
    generation: Generation,
    *,
    mask_id: int,
    x: Sequences | None = None,
    history: Sequence[Step] | None = None,
    batch_size: int = 16,
    sampler: Sampler = FirstHitting(),
    schedule: Schedule = Linear(),
    block_length: int | None = None,
    block_align: Literal["masks", "absolute"] = "masks",
    stop: Iterable[int] | Tensor | None = None,
    process: Process | None = None,
    cache: bool | None = None,
    lookahead: int | Literal["auto"] = 1,
    guidance: float = 0.0,
    shift_logits: bool = False,
    pad_id: int = -1,
    scores: Literal["processed", "raw"] = "processed",
    callback: Callable[[Step], object] | None = None,
    progress: bool = False,
    **draw: Unpack[DrawOptions],
) -> Tensor:
    """Each generated token's log-probability under `denoiser`, in the state in which it was revealed.

    Give it the keywords of the run. With the run's denoiser the result is then `generation.logprobs`, with a gradient.
    A run whose states cannot be rebuilt is refused: one with a second-order solver, a sampler that rewrites tokens, or
    an approximate cache. Finding the times of any sampler but `Confidence` takes the run's `seed`, unless the denoiser
    has `time_conditioning = False`.

    Args:
        x: what the run started from. It tells padding from the positions that `stop` erased.
        history: the `Step`s that the run's `callback` got. They hold the erased tokens that the denoiser saw.
        batch_size: the states in one model call, twice that with guidance. Memory follows it, with gradients too.
        callback, progress: ignored, so that the run's keywords can be passed as they are.

    Returns:
        float64 [B, L], and 0 where a token was given or erased.

    >>> from mdm_kernels import generate
    >>> def denoiser(x, t):
    ...     return torch.zeros(*x.shape, 2)
    >>> generation = generate(denoiser, [[0, 2, 2]], mask_id=2, seed=0)
    >>> replay(denoiser, generation, mask_id=2, seed=0).exp().float()
    tensor([[1.0000, 0.5000, 0.5000]])
    """
    model = checked_model(denoiser, mask_id, pad_id, guidance, shift_logits)
    rule = checked_block_rule(block_length, block_align)
    batch_size = checks.integer("batch_size", batch_size, 1)
    schedule = step_inputs.schedule(schedule)
    if process is not None and not callable(process):
        raise TypeError(f"process must be callable, got {type(process).__name__}")
    check_lookahead(lookahead)  # It changes no state.
    inputs.check_exact_cache(cache)
    _check_sampler(sampler)
    warn_of_dropout(denoiser, "replay cannot give the run's log-probabilities", stacklevel=2)

    record = Record(generation, model, rule, x)
    if x is None:
        record.check_nothing_was_erased(None if stop is None else checks.token_ids("stop", stop))
    if history is None:
        record.check_no_erased_token_was_seen()
    else:
        record.recover_erased_tokens(history)
    if sampler == FirstHitting() and not record.reveals_one_token_a_step():
        raise ValueError(
            "this run did not reveal one token at each step, as FirstHitting() does: pass its sampler. The states of "
            "a second-order solver, or of a sampler that rewrites tokens, cannot be rebuilt"
        )

    device = generation.tokens.device
    seeded: DrawOptions = {**draw, "seed": 0, "generator": None} if draw.get("seed") is None else draw
    settings = _scored_settings(batch_settings(seeded, generation.tokens), scores, temperature_schedule(draw), record)
    needs_times = getattr(denoiser, "time_conditioning", True) and record.kept.any()
    if type(sampler).decode is Confidence.decode or not needs_times:
        t = times.by_masks_left(record, schedule)
    else:
        t = times.by_rehearsal(record, model.is_padding(record.start), sampler, schedule, rule, draw)
    policy = Policy(settings, None if process is None else functools.partial(_process_by_step, process, record))
    scorer = Scorer(model, policy, record.tokens, record.start, device)
    scorer.check_vocabulary(record.kept)

    places = np.flatnonzero(record.kept)
    places = places[record.order.take(places).argsort(kind="stable")]
    home = devices.with_float64(device)
    result = torch.zeros(record.tokens.size, dtype=torch.float64, device=home)
    if len(places):
        logprobs = torch.cat([part for _, part in scorer.scores(_queries(record, places, t), batch_size, cache)])
        result = result.index_copy(0, devices.upload(places, home), logprobs)
    result = result.view(record.tokens.shape)
    if (is_invalid := np.isnan(devices.download(result))).any():
        raise ValueError(
            f"the denoiser's row for {inputs.first_place(is_invalid)} held NaN or +inf, had nothing left to draw, or "
            "had an option out of range"
        )
    return devices.delivered(result, device)


def _check_sampler(sampler: Sampler) -> None:
    if not isinstance(sampler, Sampler):
        raise TypeError(f"sampler must be a Sampler, such as mdm_kernels.FirstHitting(), got {sampler!r}")
    if isinstance(sampler, FirstHitting) and sampler.solver != "parallel":
        raise ValueError(
            f"replay cannot rebuild a run of solver={sampler.solver!r}, whose draws depend on more than the tokens "
            "before them: use solver='parallel', or score the result with elbo"
        )
    if sampler.remasks:
        raise ValueError(
            f"replay cannot rebuild a run of {sampler!r}, which rewrites tokens that the denoiser has seen: "
            "if the model has a mask, score the result with elbo"
        )


def _scored_settings(
    settings: Settings, scores: str, temperature: Callable[[float], float] | None, record: Record
) -> Settings:
    if rules.score_kind(scores) == Scores.RAW:
        off = {field: keyword.off for field, keyword in NUMBERS.items()}
        return settings._replace(law=settings.law._replace(**off))  # type: ignore[arg-type]
    if temperature is None:
        return settings
    totals = record.generated.sum(1)[record.kept.nonzero()[0]]
    shares, of_token = np.unique(record.revealed_before()[record.kept] / totals, return_inverse=True)
    values = [checks.number(f"temperature({share:.4g})", float(temperature(share)), 0) for share in shares.tolist()]
    by_place = np.ones(record.tokens.shape)
    by_place[record.kept] = np.array(values)[of_token]
    return settings._replace(law=settings.law._replace(temperature=PerRow(torch.from_numpy(by_place).view(-1), 1)))


def _queries(record: Record, places: Array, t: Array) -> Iterator[Query]:
    """One for each step of each sequence. `places` are sorted by step."""
    steps = record.order.take(places)
    sequences = places // record.tokens.shape[1]
    opens = (np.diff(steps, prepend=-1) != 0) | (np.diff(sequences, prepend=-1) != 0)
    for place, step, sequence in zip(places[opens], steps[opens], sequences[opens], strict=True):
        yield Query(sequence, record.before(step, sequence), record.order[sequence] == step, t.take(place))


def _process_by_step(process: Process, record: Record, rows: Tensor, places: Array) -> Tensor:
    """A model call has states of several steps, and an `At` describes one."""
    steps, starts, sizes = np.unique(record.order.take(places), return_index=True, return_counts=True)
    generated = devices.upload(record.generated, rows.device)
    results = []
    for step, own_places, own_rows in zip(
        steps.tolist(), np.split(places, starts[1:]), rows.split(sizes.tolist()), strict=True
    ):
        sequence, position = (devices.upload(part, rows.device) for part in np.divmod(own_places, generated.shape[1]))
        at = At(sequence, position, step, devices.upload(record.before(step), rows.device), generated)
        results.append(_with_gradient(process, own_rows.clone(), at))  # It may write to its rows.
    return torch.cat(results)


def _with_gradient(process: Process, rows: Tensor, at: At) -> Tensor:
    result = process(rows, at)
    processed(lambda *_: result, rows, at)  # For its checks alone, as it detaches what it returns.
    return result.double()
