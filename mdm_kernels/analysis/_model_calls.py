"""How many model calls an ancestral sampler makes when it reuses the output of a step that changed nothing."""

import torch

from mdm_kernels._core import checks
from mdm_kernels._core.limits import MAX_STEPS
from mdm_kernels._ops import step_inputs
from mdm_kernels.schedules import Linear, Schedule


def expected_model_calls(steps: int, length: int, batch: int = 1, *, schedule: Schedule = Linear()) -> float:
    """The expected number of steps that reveal any of `batch` x `length` masks: the calls that the usual cache needs.

    With `batch=1` this is also the number of calls that `Ancestral` spends on each sequence of any batch.

    >>> round(expected_model_calls(10_000, 1024)), round(expected_model_calls(10_000, 1024, batch=16))
    (973, 8057)
    """
    steps = checks.integer("steps", steps, 1, MAX_STEPS)
    masks = checks.integer("length", length, 1) * checks.integer("batch", batch, 1)
    rates = step_inputs.schedule(schedule).mask_rate(1 - torch.arange(steps, dtype=torch.float64) / steps)
    shares = -torch.nn.functional.pad(rates, (0, 1)).diff() / rates[0]  # The last step reveals all that is left.
    return float(-torch.expm1(float(masks) * torch.log1p(-shares)).sum())
