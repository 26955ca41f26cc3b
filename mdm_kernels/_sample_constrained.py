"""`sample_constrained`: one step's draw under a constraint, for a loop of your own."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Unpack

from mdm_kernels._constraints.constraint import Constraint
from mdm_kernels._core import checks, devices
from mdm_kernels._core.options import DrawOptions, settings_on_host
from mdm_kernels._core.runner import KernelRunner
from mdm_kernels._decode.guides import Guide
from mdm_kernels._decode.joint import Joint, Layout
from mdm_kernels._ops import step_inputs
from mdm_kernels.backends import _registry


class ConstrainedDraw(NamedTuple):
    """The scores are float64. At temperature 0 they are those of temperature 1."""

    tokens: Tensor
    """int64 [B, L]: x with its masks filled in."""
    marginals: Tensor
    """[B, L]: the chance of each drawn token at its position, given the constraint. 1 where nothing was drawn."""
    log_z: Tensor
    """[B]: the log of the chance that independent draws would have met the constraint."""


@torch.no_grad()
def sample_constrained(
    logits: Tensor,
    constraint: Constraint,
    x: Tensor | None = None,
    *,
    mask_id: int | None = None,
    end: int | None = None,
    stop: Iterable[int] = (),
    **draw: Unpack[DrawOptions],
) -> ConstrainedDraw:
    """Draw all positions together, from the product of their rows' distributions given that the constraint is met.

    Reveal any part of the result, and the rest can still be completed. Temperature 0 gives the likeliest valid
    sequence. It is a host sync, and it raises for what cannot be drawn unless `check=False`, which gives -1 there.

    Args:
        logits: [B, L, V]. The constraint reads all L positions, so leave a prompt out.
        x: [B, L]: tokens that are given, negative ids for padding, and `mask_id` where to draw. None draws all.
        end: masks from this position on are not drawn, and only have to stay possible.
        stop: one of these ids may end a match early. Any tokens may follow it.

    >>> only_increasing = Constraint([[1, 2, 3], [-1, 2, 3], [-1, -1, 3], [-1, -1, -1]], [True] * 4)
    >>> sample_constrained(torch.zeros(1, 3, 3), only_increasing).tokens
    tensor([[0, 1, 2]])
    """
    if not isinstance(constraint, Constraint):
        raise TypeError(f"constraint must be a Constraint, got {type(constraint).__name__}")
    if checks.rows("logits", logits).dim() != 3:
        raise ValueError(f"logits must have shape [B, L, V], got {list(logits.shape)}")
    if x is not None and mask_id is None:
        raise TypeError("x needs mask_id, which marks the positions to draw")
    checks.readable("logits", logits)
    shape = logits.shape[:2]
    marker = logits.shape[2] if mask_id is None else checks.integer("mask_id", mask_id, 0)
    tokens = np.full(shape, marker)
    if x is not None:
        tokens[:] = devices.download(checks.shaped("x", checks.integers("x", x), shape))
    is_mask = tokens == marker
    is_drawn = is_mask & (np.arange(shape[1]) < (shape[1] if end is None else checks.integer("end", end, 0)))

    settings = step_inputs.sequence_settings(draw, shape, logits.device)
    backend = _registry.select(settings.backend, logits.device)
    settings = settings_on_host(settings) if backend.runs_on_host else settings
    runner = KernelRunner.of(backend, settings._replace(check=False), logits, marker)
    stop = checks.token_ids("stop", stop)
    guide = Guide(constraint, stop, settings._replace(params=runner.params), tokens >= 0, np.ones(shape, dtype=bool))
    layout = Layout(np.arange(shape[0]), tokens, is_mask & ~is_drawn, is_drawn, is_drawn)
    runner = runner.at(devices.upload(np.flatnonzero(is_drawn), runner.device))
    joint = Joint(guide, layout, runner)

    log_z = joint.log_z()
    if draw.get("check") is not False:
        if (log_z == -np.inf).any():
            guide.check(layout.numbers, tokens, is_mask)
            raise ValueError(f"the logits of sequence {log_z.argmin()} are -inf for every way to meet its constraint")
        if (joint.tokens < 0).any():
            runner.refuse(int(joint.tokens.argmin()))
    marginals = np.ones(shape)
    marginals[is_drawn] = np.exp(joint.logprobs())
    tokens[is_drawn] = joint.tokens
    return ConstrainedDraw(
        *(devices.delivered(torch.from_numpy(part), logits.device) for part in (tokens, marginals, log_z))
    )
