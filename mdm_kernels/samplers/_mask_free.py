"""What the samplers for models without a mask share. The mask id, V, only marks the positions to generate."""

from torch import Tensor

from mdm_kernels.samplers._prediction import Prediction
from mdm_kernels.samplers._run import Run


def uniform_ids(run: Run, index: int) -> Tensor:
    """An id in [0, V) for each slot, from `run.uniforms(index)`."""
    return (run.uniforms(index) * run.mask_id).long()


def start_from_noise(run: Run) -> None:
    """Every block gets its noise now, so that the denoiser never sees a mask. This uses up index 0."""
    run.fill(run.masked, uniform_ids(run, 0))


def check_vocabulary(run: Run, prediction: Prediction) -> None:
    if prediction.vocabulary != run.mask_id:
        raise ValueError(
            f"noise is drawn from the ids below mask_id, so for a model without a mask that must be "
            f"V = {prediction.vocabulary}, got {run.mask_id}"
        )
