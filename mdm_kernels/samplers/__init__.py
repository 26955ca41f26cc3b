"""The samplers that `generate` runs, and what a new one is written against. See docs/guides/adding-a-sampler.md."""

from mdm_kernels._decode.blocks import Blocks
from mdm_kernels.samplers._ancestral import Ancestral
from mdm_kernels.samplers._confidence import Confidence
from mdm_kernels.samplers._entropy_bound import EntropyBound
from mdm_kernels.samplers._first_hitting import FirstHitting
from mdm_kernels.samplers._prediction import Prediction, Stats
from mdm_kernels.samplers._run import Run, Sampler
from mdm_kernels.samplers._sedd import SEDD
from mdm_kernels.samplers._uniform_noise import UniformNoise

__all__ = [
    "SEDD",
    "Ancestral",
    "Blocks",
    "Confidence",
    "EntropyBound",
    "FirstHitting",
    "Prediction",
    "Run",
    "Sampler",
    "Stats",
    "UniformNoise",
]
