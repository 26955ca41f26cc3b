"""The draw from weights that MDLM, SEDD, BD3-LM, ReMDM and Duo share."""

from torch import Tensor

from mdm_kernels._core import checks
from mdm_kernels._core.params import SamplingParams
from mdm_kernels._ops.sample import sample_rows

_CLAMPED_WEIGHTS = SamplingParams(weights=True, negatives_are_zero=True)


def sample_categorical(categorical_probs: Tensor, method: str = "hard") -> Tensor:
    """Draw exactly from weights [..., V] at any scale, with no copy of them. `torch.manual_seed` sets the seed.

    A negative weight counts as zero, since SEDD's weight for "stay masked" can fall below it.

    >>> import torch
    >>> sample_categorical(torch.tensor([[-0.001, 0.0, 0.3]]))
    tensor([2])
    """
    checks.one_of("method", method, "hard")
    return sample_rows(categorical_probs, _CLAMPED_WEIGHTS, None, None, {})
