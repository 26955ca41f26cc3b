"""DiffusionGemma's step, which has no mask."""

import torch
from torch import Tensor
from typing_extensions import Unpack

from mdm_kernels._core import checks
from mdm_kernels._core.entropy_bound import accept_or_renoise
from mdm_kernels._core.kernels import Backend
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._core.rng import Purpose
from mdm_kernels._core.runner import KernelRunner
from mdm_kernels._ops import step_inputs
from mdm_kernels._ops.registration import operator
from mdm_kernels._ops.sample import rows_in


def _fake_step_and_flags(logits: Tensor, x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.bool)


@operator(_fake_step_and_flags)
def _entropy_bound_step(
    backend: Backend, settings: Settings, logits: Tensor, x: Tensor, bound: float, given: Tensor | None
) -> tuple[Tensor, Tensor]:
    runner = KernelRunner(backend, settings, logits)
    if not x.numel():
        return _fake_step_and_flags(logits, x)
    rows = rows_in(logits, step_inputs.may_change(x, logits.shape[2], given))
    noise = (step_inputs.uniforms(runner, settings, Purpose.NOISE, x) * logits.shape[2]).long().view(x.shape)
    tokens, accepted = accept_or_renoise(runner, rows, settings.keys, bound, noise)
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
