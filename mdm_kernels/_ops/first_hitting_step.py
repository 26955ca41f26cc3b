"""First hitting, one step at a time: choose masked positions uniformly, and draw only their rows."""

from torch import Tensor
from typing_extensions import Unpack

from mdm_kernels._core import checks
from mdm_kernels._core.kernels import Backend, Canvas, Choice, Request, Rows
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._core.runner import KernelRunner
from mdm_kernels._ops import step_inputs
from mdm_kernels._ops.registration import operator
from mdm_kernels._ops.step_inputs import Count


@operator(step_inputs.fake_step)
def _first_hitting_step(
    backend: Backend, settings: Settings, logits: Tensor, x: Tensor, mask_id: int, counts: int | PerRow, width: int
) -> Tensor:
    runner = KernelRunner(backend, settings, logits, mask_id)
    x = step_inputs.copy_of(x)
    if x.numel() and width:
        places = backend.choose(Choice(x, mask_id, counts, min(width, x.shape[1])), settings.keys)
        runner.reveal(Rows(logits, places.numel(), places), settings.keys, Request(canvas=Canvas(x, mask_id)))
    return x


def first_hitting_step(
    x: Tensor, logits: Tensor, *, mask_id: int, count: Count = 1, **draw: Unpack[DrawOptions]
) -> Tensor:
    """Reveal `count` masked positions of each sequence, chosen uniformly. Only their rows of `logits` are read.

    With one reveal for each call of a network that ignores time, this is the reverse process with no error.

    Args:
        x: tokens [B, L].
        logits: [B, L, V].
        mask_id: the id of the mask, which is never drawn. It may be V.
        count: an int, or one for each sequence. A sequence with fewer masks reveals what it has.
        **draw: see `DrawOptions`. In a loop with a fixed seed, give each step its own `offset`.

    Returns:
        A new int64 [B, L].

    >>> import torch
    >>> x = torch.tensor([[2, 0, 2]])
    >>> first_hitting_step(x, torch.tensor([0.0, 50.0, 0.0]).expand(1, 3, 3), mask_id=2, count=2)
    tensor([[1, 0, 1]])
    """
    x = checks.sequences(x)
    mask_id = checks.integer("mask_id", mask_id, 0)
    counts, largest = step_inputs.counts(count, x)
    settings = step_inputs.step_settings(logits, x.shape, x, mask_id, draw)
    return _first_hitting_step(settings, logits, x, mask_id, counts, x.shape[1] if largest is None else largest)
