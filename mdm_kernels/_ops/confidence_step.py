"""Confidence decoding: draw every candidate, rank the positions, and reveal the best."""

from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor
from typing_extensions import Unpack

from mdm_kernels._core import checks, devices, ranks, rules
from mdm_kernels._core.kernels import Backend, Canvas, Request, Rule, Scores, Window
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._core.rules import RankName
from mdm_kernels._core.runner import KernelRunner
from mdm_kernels._ops import prepared, step_inputs
from mdm_kernels._ops.registration import operator
from mdm_kernels._ops.step_inputs import Count


@operator(step_inputs.fake_step)
def _confidence_step(
    backend: Backend,
    settings: Settings,
    logits: Tensor,
    x: Tensor,
    mask_id: int,
    rule: Rule,
    counts: int | PerRow,
    window: Tensor | None,
    noise: Tensor | None,
    on_log: bool,
) -> Tensor:
    runner = KernelRunner.of(backend, settings, logits, mask_id)
    x = step_inputs.copy_of(x)
    if not x.numel():
        return x
    candidates = Window(x.shape[1], counts, None if window is None else window.contiguous())
    rule = rules.rule_for_vocabulary(rule, runner.params, logits.shape[2])
    request = Request(canvas=Canvas(x, mask_id))
    if noise is None:
        runner.select(request, rule, candidates)
    else:
        ranks.select_with_noise(runner, request, rule, candidates, ranks.Noise(noise, on_log))
    return x


@operator(step_inputs.fake_step)
def _edit_step(
    backend: Backend,
    settings: Settings,
    logits: Tensor,
    x: Tensor,
    mask_id: int,
    editable: Tensor,
    threshold: float,
    scores: Scores,
) -> Tensor:
    runner = KernelRunner.of(backend, settings, logits, mask_id)
    if not x.numel():
        return step_inputs.copy_of(x)
    tokens = ranks.confident_draws(runner.only(editable), threshold, scores)
    return step_inputs.written(x, tokens)


def _editable(x: Tensor, mask_id: int, window: Tensor | None, given: Tensor | None) -> Tensor:
    editable = (x != mask_id) & (x >= 0)
    if window is not None:
        editable = editable & window
    return editable if given is None else editable & ~given


def confidence_step(
    x: Tensor,
    logits: Tensor,
    *,
    mask_id: int,
    count: Count | None = None,
    threshold: float | None = None,
    factor: float | None = None,
    entropy_bound: float | None = None,
    rank: RankName | None = None,
    last: Iterable[int] = (),
    scores: Literal["raw", "processed"] = "raw",
    round_to: torch.dtype | None = None,
    window: Tensor | None = None,
    noise: float = 0.0,
    edit: float | None = None,
    given: Tensor | None = None,
    **draw: Unpack[DrawOptions],
) -> Tensor:
    """Draw a token for every mask, and keep the most confident ones. Ties go to the leftmost position.

    Args:
        x: tokens [B, L].
        logits: [B, L, V].
        mask_id: the id of the mask, which is never drawn. It may be V.
        count: how many to reveal: an int, or one for each sequence. Default 1. With one of the next three it is the
            least number, and at least one position is revealed.
        threshold: reveal every position whose confidence is at least this.
        factor: reveal the largest k for which the k-th confidence is at least 1 - factor / (k + 1).
        entropy_bound: reveal in rank order while the entropies' sum, less their maximum, is at most this.
        rank: by the drawn token's "probability" (the default), the "margin" between the two likeliest, low "entropy"
            (the default with `entropy_bound`), or "random". "log_probability" differs from the first only under noise,
            and is the default there.
        last: ids, such as EOS, that are revealed only after every other candidate.
        scores: rank by the "raw" distribution, as LLaDA does, or the "processed" one, as Dream does. At
            temperature 0 that is the filtered one at temperature 1.
        round_to: round each confidence to this dtype first, to reproduce the ties of a bfloat16 codebase.
        window: bool [B, L]: the positions that may change. Others are not read.
        noise: rank by the confidence plus this much Gumbel noise. It is MaskGIT's choice temperature, and with a `rank`
            Dream's `alg_temp`.
        edit: draw at known tokens too, and replace those whose draw has at least this probability, as LLaDA2 does.
        given: bool [B, L]: positions that are never edited, such as a prompt. Nor are negative ids.
        **draw: see `DrawOptions`.

    Returns:
        A new int64 [B, L].

    >>> logits = torch.tensor([[[0.0, 1.0], [5.0, 0.0]]])
    >>> confidence_step(torch.tensor([[2, 2]]), logits, mask_id=2, temperature=0)
    tensor([[2, 0]])
    """
    x = checks.sequences(x)
    mask_id = checks.integer("mask_id", mask_id, 0)
    counts, _ = step_inputs.counts(1 if count is None else count, x)
    noise = checks.number("noise", noise, 0)
    last = checks.token_ids("last", last)
    options = (rank, threshold, factor, entropy_bound, scores, round_to)
    if window is None and given is None and edit is None and not noise and not last and type(counts) is int:
        result = prepared.confidence_step(x, logits, mask_id, options, counts, draw)
        if result is not None:
            return result
    rule = rules.check_rule(*options, last)
    if window is not None:
        checks.flags("window", window, x.shape, x.device)
    if given is not None:
        checks.flags("given", given, x.shape, x.device)
    settings = step_inputs.step_settings(logits, x.shape, x, mask_id, draw)
    scale = None
    if noise > 0:
        rules.check_noisy(rule)
        scale = devices.filled(noise, x.shape[:1], devices.with_float64(x.device))
    result = _confidence_step(settings, logits, x, mask_id, rule, counts, window, scale, rules.noise_is_on_log(rank))
    if edit is None:
        return result
    editable = _editable(x, mask_id, window, given)
    return _edit_step(
        settings, logits, result, mask_id, editable, rules.check_edit(edit), rules.confidence_kind(scores)
    )
