"""Draws the tokens of given positions."""

import torch
from torch import Tensor
from typing_extensions import Unpack

from mdm_kernels._core import checks
from mdm_kernels._core.kernels import Backend
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._core.runner import KernelRunner
from mdm_kernels._ops import step_inputs
from mdm_kernels._ops.registration import operator
from mdm_kernels._ops.sample import rows_in


def _check_positions(positions: Tensor, inside: Tensor, length: int) -> None:
    outside = positions[~inside & (positions != -1)]
    if len(outside):
        raise ValueError(f"positions must be in [0, L = {length}) or -1 for padding, got {int(outside[0])}")
    ranked = positions.sort(1).values
    if ((ranked[:, 1:] == ranked[:, :-1]) & (ranked[:, 1:] >= 0)).any():
        raise ValueError("positions names a position twice in one sequence")


@operator(step_inputs.fake_step)
def _unmask(backend: Backend, settings: Settings, logits: Tensor, x: Tensor, mask_id: int, positions: Tensor) -> Tensor:
    runner = KernelRunner(backend, settings, logits, mask_id)
    batch, length = x.shape
    inside = (positions >= 0) & (positions < length)
    if settings.check or backend.runs_on_host:
        _check_positions(positions, inside, length)
    if not x.numel():
        return step_inputs.copy_of(x)
    x = x.contiguous()
    positions = positions.masked_fill(~inside, 0)

    # Each row gets the random bits of its position in x, which are those that the fused step gives it.
    starts = torch.arange(0, batch * length, length, device=x.device)
    keys = settings.keys._replace(ids=(positions + starts[:, None]).contiguous().view(-1))
    if isinstance(keys.seed, PerRow) and len(keys.seed.values) > 1:
        keys = keys._replace(seed=PerRow(keys.seed.values, length))
    tokens = runner.draw(rows_in(logits, inside & (x.gather(1, positions) == mask_id)), keys).tokens
    # A maximum lets entries of -1, which all point at position 0, leave a real token there alone.
    drawn = torch.full_like(x, -1).scatter_reduce_(1, positions, tokens.view(positions.shape), "amax")
    return torch.where(drawn >= 0, drawn, x)


def unmask(x: Tensor, positions: Tensor, logits: Tensor, *, mask_id: int, **draw: Unpack[DrawOptions]) -> Tensor:
    """Draw the tokens at `positions` [B, count] from `logits` [B, count, V], and return a new x with them in it.

    Entries of -1, and positions that are not masked, are passed over without being read.

    >>> unmask(torch.tensor([[2, 2]]), torch.tensor([[1]]), torch.tensor([[[50.0, 0.0]]]), mask_id=2)
    tensor([[2, 0]])
    """
    x = checks.sequences(x)
    mask_id = checks.integer("mask_id", mask_id, 0)
    positions = checks.integers("positions", positions, x.device)
    if positions.dim() != 2 or positions.shape[0] != x.shape[0]:
        raise ValueError(f"positions must have shape [{x.shape[0]}, count], got {list(positions.shape)}")
    settings = step_inputs.step_settings(logits, positions.shape, x, mask_id, draw)
    return _unmask(settings, logits, x, mask_id, positions)
