"""Reads `config.sampling` of MDLM and ReMDM. Each setting is honoured, or else is named in an error or a warning."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from mdm_kernels._core import checks
from mdm_kernels.compat import _arguments, _remdm
from mdm_kernels.samplers import Ancestral, Sampler
from mdm_kernels.schedules import Schedule

_MAX_STEPS = 2**24 - 1  # Ancestral's limit, less the step for leftover masks.
_NOTABLE_LEFTOVER = 1e-3
_TINY_NUCLEUS = 1e-30  # Keeps only the likeliest, as upstream does for any smaller p.
_READ_HERE = {"predictor", "steps", "noise_removal", "nucleus_p", "sampler", "eta", "t_on", "t_off", "alpha_on", "dfm"}
# Upstream's `_sample` does not read these either: its callers do.
_READ_BY_CALLERS = {
    "num_sample_batches",
    "num_sample_log",
    "semi_ar",
    "stride_length",
    "num_strides",
    "generated_seqs_path",
    "logdir",
}


def read(config: Any) -> Any:
    """`config.sampling`, or None. A setting that it lacks has ReMDM's default, which is what MDLM does."""
    sampling = getattr(config, "sampling", None)
    names = sampling if isinstance(sampling, Mapping) else getattr(sampling, "__dict__", ())
    if unknown := sorted(set(names) - _READ_HERE - _READ_BY_CALLERS):
        listed = ", ".join(f"config.sampling.{name}" for name in unknown)
        warnings.warn(f"mdlm.sample knows only MDLM's and ReMDM's settings, and ignores {listed}", stacklevel=3)
    return sampling


def nucleus(sampling: Any) -> dict[str, Any]:
    """`nucleus_p` as options of a draw. Upstream's other predictors pass it over."""
    if not getattr(sampling, "dfm", False) and getattr(sampling, "predictor", None) in ("ddpm", "analytic"):
        return {}
    p = _arguments.real("config.sampling.nucleus_p", getattr(sampling, "nucleus_p", 1.0))
    return {"top_p": max(p, _TINY_NUCLEUS), "top_p_boundary": "drop"} if p < 1 else {}


def sampler(
    sampling: Any, noise_type: str, num_steps: int | None, eps: float, schedule: Schedule
) -> Sampler | _remdm.Remasking:
    steps = _steps(sampling) if num_steps is None else checks.integer("num_steps", num_steps, 1, _MAX_STEPS)
    eps = checks.number("eps", _arguments.real("eps", eps), 0, 1)
    if eps == 1:
        raise ValueError("eps must be below 1, the time at which sampling starts")
    if getattr(sampling, "dfm", False):
        checks.one_of("with config.sampling.dfm, config.noise.type", noise_type, "loglinear")
        # Upstream takes the length of a step from the config, and only the time to stop at from its arguments.
        return _remdm.flow_corrector(1 / _steps(sampling), (1 - eps) / steps)
    grid = torch.linspace(1, eps, steps + 1, dtype=torch.float64, device="cpu")
    if rule := _remasking_rule(sampling):
        checks.one_of(f"with config.sampling.sampler={rule!r}, config.noise.type", noise_type, "loglinear")
        return _remdm.on_grid(rule, sampling, grid)
    leftover = float(schedule.mask_rate(grid[-1]) / schedule.mask_rate(grid[0]))
    if leftover > _NOTABLE_LEFTOVER and hasattr(sampling, "noise_removal"):
        warnings.warn(
            f"{leftover:.2%} of the masks are left at eps, and are drawn whatever config.sampling.noise_removal says",
            stacklevel=3,
        )
    return Ancestral(times=[*grid.tolist(), 0.0] if eps else grid)


def _steps(sampling: Any) -> int:
    return checks.integer("config.sampling.steps", getattr(sampling, "steps", None), 1, _MAX_STEPS)


def _remasking_rule(sampling: Any) -> str | None:
    """Upstream's three predictors have one distribution, but only the cached one looks at `sampler`."""
    predictor = getattr(sampling, "predictor", "ddpm_cache")
    checks.one_of("without sampler=, config.sampling.predictor", predictor, "ddpm_cache", "ddpm", "analytic")
    if predictor != "ddpm_cache":
        return None
    name: str = getattr(sampling, "sampler", "mdlm")
    checks.one_of("without sampler=, config.sampling.sampler", name, "mdlm", *_remdm.RULES)
    never_remasks = name in ("remdm-cap", "remdm-rescale") and getattr(sampling, "eta", None) == 0
    return None if name == "mdlm" or never_remasks else name
