"""The chances of an ancestral step, with ReMDM's remasking."""

from typing import Literal

import torch
from torch import Tensor

from mdm_kernels._core import checks
from mdm_kernels._core.kernels import Remask

RemaskName = Literal["cap", "rescale"] | None


def check_remask(remask: RemaskName, eta: float | None) -> tuple[Remask, float]:
    checks.one_of("remask", remask, None, "cap", "rescale")
    if (remask is None) != (eta is None):
        raise ValueError("remask and eta go together: remask names the rule, and eta in [0, 1] is its strength")
    if remask is None:
        return Remask.NEVER, 0.0
    return Remask.CAP if remask == "cap" else Remask.RESCALE, checks.number("eta", eta, 0, 1)


def chances(rate_t: Tensor, rate_s: Tensor, remask: Remask = Remask.NEVER, eta: float = 0.0) -> tuple[Tensor, Tensor]:
    """The chance that a mask is revealed, and that a known token is masked again, as the mask rate falls."""
    bound = torch.where(rate_s > 0, rate_s / (1 - rate_t), 0.0).clamp(max=1)
    again = bound.clamp(max=eta) if remask == Remask.CAP else eta * bound
    reveal = torch.where(rate_t > 0, (rate_t - rate_s + again * (1 - rate_t)) / rate_t, 1.0)
    return reveal.clamp(0, 1), again
