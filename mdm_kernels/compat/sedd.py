"""SEDD's sampling loop on the absorbing graph, which draws from the network's log-scores with no copy of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from mdm_kernels import ancestral_step
from mdm_kernels._core import checks, devices
from mdm_kernels._core.limits import MAX_STEPS
from mdm_kernels._core.options import DrawOptions
from mdm_kernels._ops.sedd_step import step_by_factor
from mdm_kernels.compat import _arguments

__all__ = ["get_pc_sampler"]


def _factors(noise: Any, predictor: str, steps: int, eps: float, device: torch.device) -> Tensor:
    """The c of each step, in float64. It comes from sigma itself, as the mask rate rounds to 1 when sigma is large."""
    times = torch.linspace(1, eps, steps + 1, dtype=torch.float64, device=devices.with_float64(device))
    sigma, rate = noise(times)
    factors: Tensor = (1 - eps) / steps * rate[:-1] if predictor == "euler" else (sigma[:-1] - sigma[1:]).expm1()
    if not (factors >= 0).all():
        raise ValueError("noise must give a total that rises with t, and no NaN")
    return factors.double()


def get_pc_sampler(
    graph: Any,
    noise: Any,
    batch_dims: Sequence[int],
    predictor: str,
    steps: int,
    denoise: bool = True,
    eps: float = 1e-5,
    device: torch.device | str = devices.CPU,
    proj_fun: Callable[[Tensor], Tensor] = lambda x: x,
    **draw: Unpack[DrawOptions],
) -> Callable[[Any], Tensor]:
    """Replaces the function in `sampling.py`: returns a function from the model to `batch_dims` tokens.

    Args:
        predictor: "euler", "analytic" or "none".
        denoise: end with one more model call, which reveals every mask that is left.
        proj_fun: writes the given tokens into the batch, before each step.
        **draw: see `DrawOptions`. Step n adds n to the offset.
    """
    if not getattr(graph, "absorb", False):
        raise ValueError("only the absorbing graph is supported: for another, swap in compat.sample_categorical")
    checks.one_of("predictor", predictor, "euler", "analytic", "none")
    steps = checks.integer("steps", steps, 1, MAX_STEPS)
    eps = checks.number("eps", _arguments.real("eps", eps), 0, 1)
    device = torch.device(device)
    mask_id = graph.dim - 1

    def options_of(step: int) -> DrawOptions:
        return {**draw, "offset": draw.get("offset", 0) + step}

    @torch.no_grad()
    def pc_sampler(model: Any) -> Tensor:
        model.eval()
        x = checks.sequences(graph.sample_limit(*batch_dims).to(device))
        factors = _factors(noise, predictor, steps, eps, device)
        sigmas = noise(torch.linspace(1, eps, steps + 1, device=device))[0]  # Rounded as the network is used to.
        for step in range(steps):
            x = proj_fun(x)
            if predictor != "none":
                factor = factors[step].expand(len(x))
                x = step_by_factor(x, model(x, sigmas[step].repeat(len(x))), mask_id, factor, options_of(step))
        if not denoise:
            return x
        x = proj_fun(x)
        # A GPU passes over an invalid row in silence, and leaves its mask for this step to report.
        last: DrawOptions = {"check": True, **options_of(steps)}
        return ancestral_step(x, model(x, sigmas[steps].repeat(len(x))), 1.0, 0.0, mask_id=mask_id, **last)

    return pc_sampler
