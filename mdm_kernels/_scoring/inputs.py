"""Checks of the arguments that `elbo` and `replay` share."""

import numpy as np

from mdm_kernels._decode.state import Array


def check_exact_cache(cache: object) -> None:
    if isinstance(cache, str):
        raise ValueError(
            f"the stale keys of the approximate cache={cache!r} cannot be rebuilt: "
            "leave it out to score with the exact model"
        )
    if cache is not None and not isinstance(cache, bool):
        raise TypeError(f"cache must be None, True or False, got {cache!r}")


def first_place(flags: Array) -> str:
    """Names the first true entry of [B, L], for an error."""
    sequence, position = np.argwhere(flags)[0]
    return f"position {position} of sequence {sequence}"
