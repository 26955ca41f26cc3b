"""DiffusionGemma's step: the draws of lowest entropy are accepted, and every other position becomes noise again."""

import torch
from torch import Tensor
from typing_extensions import Unpack

from mdm_kernels._core import checks, rules
from mdm_kernels._core.kernels import TOKENS_ONLY, Backend, Limit, Outcome, Rank, Rule, Scores, Window
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._core.rng import Purpose
from mdm_kernels._core.runner import KernelRunner
from mdm_kernels._ops import step_inputs
from mdm_kernels._ops.registration import operator


def accept_or_renoise(runner: KernelRunner, bound: float, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The next token of each entry, or -1 if it is skipped or invalid, and whether it is an accepted draw.

    The others get their `noise`, int64 [b, K]. Entropies are those of the distribution that is drawn from.
    """
    rule = Rule(Rank.ENTROPY, Limit.ENTROPY_BOUND, bound, rules.simplest(Scores.FILTERED, runner.params))
    selected = runner.select(TOKENS_ONLY, rule, Window(noise.shape[1], 1))
    tokens = selected.tokens.view_as(noise)
    accepted = selected.outcomes.view_as(noise) == Outcome.REVEALED
    return torch.where(accepted | (tokens < 0), tokens, noise), accepted


def _fake_step_and_flags(logits: Tensor, x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.bool)


@operator(_fake_step_and_flags)
def _entropy_bound_step(
    backend: Backend, settings: Settings, logits: Tensor, x: Tensor, bound: float, given: Tensor | None
) -> tuple[Tensor, Tensor]:
    runner = KernelRunner.of(backend, settings, logits)
    if not x.numel():
        return _fake_step_and_flags(logits, x)
    noise = (runner.uniforms(Purpose.NOISE) * logits.shape[2]).long().view(x.shape)
    tokens, accepted = accept_or_renoise(runner.only(step_inputs.may_change(x, logits.shape[2], given)), bound, noise)
    return step_inputs.written(x, tokens.view(-1)), accepted


def step_and_accepted(
    x: Tensor, logits: Tensor, entropy_bound: float, given: Tensor | None, draw: DrawOptions
) -> tuple[Tensor, Tensor]:
    """`entropy_bound_step`, and which positions kept their draws, as bool [B, L]."""
    x = checks.sequences(x)
    bound = checks.number("entropy_bound", entropy_bound, 0)
    if given is not None:
        checks.flags("given", given, x.shape, x.device)
    return _entropy_bound_step(step_inputs.step_settings(logits, x.shape, x, None, draw), logits, x, bound, given)


def entropy_bound_step(
    x: Tensor, logits: Tensor, *, entropy_bound: float = 0.1, given: Tensor | None = None, **draw: Unpack[DrawOptions]
) -> Tensor:
    """Draw a token for every position, keep the draws of lowest entropy, and put uniform ids everywhere else.

    Nothing stays accepted from one step to the next. A run's answer is the argmax of its last logits.

    Args:
        x: tokens [B, L]. An id outside [0, V), such as padding, never changes.
        logits: [B, L, V].
        entropy_bound: in order of rising entropy, a draw is kept while the entropies before it sum to at most this.
            Ties go to the leftmost position.
        given: bool [B, L]: positions that never change, and are neither read nor counted.
        **draw: see `DrawOptions`. Entropies are taken after the temperature and the filters, and at temperature 1
            where it is 0. The uniform ids cover all V.

    Returns:
        A new int64 [B, L].

    >>> entropy_bound_step(torch.tensor([[0, 0]]), torch.tensor([0.0, 50.0]).expand(1, 2, 2))
    tensor([[1, 1]])
    """
    return step_and_accepted(x, logits, entropy_bound, given, draw)[0]
