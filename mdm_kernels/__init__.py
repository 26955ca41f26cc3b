"""Exact, fast sampling for masked diffusion models: the float64 answer at the cost of one read of the logits."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from mdm_kernels import backends, samplers, schedules
from mdm_kernels._constraints.constraint import Constraint
from mdm_kernels._core.facts import Facts
from mdm_kernels._core.options import DrawOptions
from mdm_kernels._decode.caches import Span
from mdm_kernels._decode.model import Denoiser
from mdm_kernels._decode.processing import At, Penalty
from mdm_kernels._decode.record import Generation, Step
from mdm_kernels._ops.ancestral_step import ancestral_step
from mdm_kernels._ops.confidence_step import confidence_step
from mdm_kernels._ops.entropy_bound_step import entropy_bound_step
from mdm_kernels._ops.first_hitting import Hit, first_hit, first_hitting_step, unmask
from mdm_kernels._ops.log_prob import log_prob
from mdm_kernels._ops.sample import Draw, sample, sample_probs, sample_scored
from mdm_kernels._ops.sedd_step import sedd_step
from mdm_kernels._ops.uniform_step import uniform_step
from mdm_kernels._run import Run, generate
from mdm_kernels._sample_constrained import ConstrainedDraw, sample_constrained
from mdm_kernels._scoring.elbo import Elbo, elbo
from mdm_kernels._scoring.loss import loss
from mdm_kernels._scoring.replay import replay
from mdm_kernels._steer import steer
from mdm_kernels.samplers import Ancestral, Confidence, FirstHitting

if TYPE_CHECKING:
    from mdm_kernels import analysis as analysis
    from mdm_kernels import compat as compat
    from mdm_kernels import distributed as distributed
    from mdm_kernels import models as models
    from mdm_kernels import testing as testing

__version__ = "0.3.0"

__all__ = [
    "Ancestral",
    "At",
    "Confidence",
    "ConstrainedDraw",
    "Constraint",
    "Denoiser",
    "Draw",
    "DrawOptions",
    "Elbo",
    "Facts",
    "FirstHitting",
    "Generation",
    "Hit",
    "Penalty",
    "Run",
    "Span",
    "Step",
    "ancestral_step",
    "backends",
    "confidence_step",
    "elbo",
    "entropy_bound_step",
    "first_hit",
    "first_hitting_step",
    "generate",
    "log_prob",
    "loss",
    "replay",
    "sample",
    "sample_constrained",
    "sample_probs",
    "sample_scored",
    "samplers",
    "schedules",
    "sedd_step",
    "steer",
    "uniform_step",
    "unmask",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        """Import the larger subpackages on first use, which keeps `import mdm_kernels` light."""
        if name in ("analysis", "compat", "distributed", "models", "testing"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
