"""What diffusers' `BlockRefinementScheduler` decides in a step, from one read of the logits."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mdm_kernels._core import rules
from mdm_kernels._core.kernels import TOKENS_ONLY, Backend, Drawn, Outcome, Request, Rule, Scores, Window
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.limits import TIE_SLACK
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._core.runner import TOO_CLOSE, KernelRunner
from mdm_kernels._ops import step_inputs
from mdm_kernels._ops.registration import operator


class Refined(NamedTuple):
    """[B, L] each."""

    tokens: Tensor  # What every position drew.
    probabilities: Tensor  # Of those tokens, in float32.
    committed: Tensor  # The open positions that take their draws.
    edited: Tensor  # The others that do.


def _bar(threshold: float) -> float:
    """The log-probability to exceed. One right at the threshold does not, whichever way a logarithm rounds."""
    return math.log(threshold) * (1 - TIE_SLACK) if threshold > 0 else -math.inf


def _cuts(logprobs: Tensor, is_open: Tensor, quotas: Tensor) -> Tensor:
    """[B, 1]: half way between the last of a sequence's best `quotas` open positions and the next."""
    ranked = torch.where(is_open, logprobs, -math.inf).sort(1, descending=True).values
    ranked = torch.nn.functional.pad(ranked, (1, 1), value=-math.inf)
    ranked[:, 0] = math.inf
    return ranked.unfold(1, 2, 1).mean(2).gather(1, quotas.clamp(0, logprobs.shape[1])[:, None])


def _fake_refined(logits: Tensor, x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty((3, *x.shape)), x.new_empty(x.shape, dtype=torch.float32)


@operator(_fake_refined)
def _refine_block(
    backend: Backend,
    settings: Settings,
    logits: Tensor,
    x: Tensor,
    is_open: Tensor,
    quotas: Tensor,
    threshold: float,
    editing_threshold: float,
) -> tuple[Tensor, Tensor]:
    runner = KernelRunner.of(backend, settings, logits)
    if not x.numel():
        return _fake_refined(logits, x)
    bar = _bar(threshold)
    editing_bar = _bar(editing_threshold)

    def is_close(drawn: Drawn) -> Tensor:
        logprobs = drawn.stats.logprob.view(x.shape)
        to_beat = torch.where(is_open, _cuts(logprobs, is_open, quotas).clamp(max=bar), editing_bar)
        return (logprobs - to_beat).abs() < -TOO_CLOSE * logprobs

    rule = Rule(scores=rules.simplest(Scores.FILTERED, runner.params))
    drawn = runner.draw_settled(Request(rule.scores), is_close)
    window = Window(x.shape[1], PerRow(quotas.contiguous(), 1), is_open.contiguous())
    best = runner.select_among(drawn, TOKENS_ONLY, rule, window).outcomes
    tokens = drawn.tokens.view(x.shape)
    logprobs = drawn.stats.logprob.view(x.shape)
    committed = (best.view(x.shape) == Outcome.REVEALED) | (is_open & (logprobs > bar))
    edited = ~is_open & (logprobs > editing_bar) & (tokens != x)
    return torch.stack([tokens, committed, edited]), logprobs.exp().float()


def refine(
    x: Tensor,
    logits: Tensor,
    is_open: Tensor,
    quotas: Tensor,
    threshold: float,
    editing_threshold: float,
    draw: DrawOptions,
) -> Refined:
    """Commit the best `quotas` [B] of the open positions and all above `threshold`, and edit the other positions."""
    settings = step_inputs.step_settings(logits, x.shape, x, None, draw)
    table, probabilities = _refine_block(settings, logits, x, is_open, quotas, threshold, editing_threshold)
    tokens, committed, edited = table.unbind()
    return Refined(tokens, probabilities, committed.bool(), edited.bool())
