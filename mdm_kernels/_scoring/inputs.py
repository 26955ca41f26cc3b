"""Checks of the arguments that `elbo` and `replay` share."""

from typing import Literal, NamedTuple

import numpy as np

from mdm_kernels._core import checks
from mdm_kernels._decode.blocks import Blocks, absolute_blocks, blocks_of_masks
from mdm_kernels._decode.caller import Denoiser, Model
from mdm_kernels._decode.state import Array


def checked_model(denoiser: Denoiser, mask_id: int, pad_id: int, guidance: float, shift_logits: bool) -> Model:
    if not callable(denoiser):
        raise TypeError(f"denoiser must be callable as denoiser(x, t), got {type(denoiser).__name__}")
    model = Model(
        denoiser=denoiser,
        mask_id=checks.integer("mask_id", mask_id, 0),
        pad_id=checks.integer("pad_id", pad_id, -(2**53), 2**53),
        guidance=checks.number("guidance", guidance, -1),
        shift_logits=bool(shift_logits),
    )
    if model.pad_id == model.mask_id:
        raise ValueError(f"pad_id and mask_id are both {mask_id}, so padding could not be told from a mask")
    return model


def check_exact_cache(cache: object) -> None:
    if isinstance(cache, str):
        raise ValueError(
            f"the stale keys of the approximate cache={cache!r} cannot be rebuilt: "
            "leave it out to score with the exact model"
        )
    if cache is not None and not isinstance(cache, bool):
        raise TypeError(f"cache must be None, True or False, got {cache!r}")


def is_padding(tokens: Array, model: Model) -> Array:
    return (tokens == model.pad_id) | (tokens < 0)


class BlockRule(NamedTuple):
    """`block_length` and `block_align`."""

    length: int | None
    align: Literal["masks", "absolute"]

    def blocks(self, places: Array, padding: Array) -> Blocks:
        """`places` is as in `State`, and `padding` is bool [B, L]."""
        if self.length is None or self.align == "masks":
            return blocks_of_masks(places, self.length)
        return absolute_blocks(places, padding, self.length)


def checked_block_rule(length: int | None, align: Literal["masks", "absolute"]) -> BlockRule:
    checks.one_of("block_align", align, "masks", "absolute")
    if length is None and align == "absolute":
        raise ValueError("block_align='absolute' needs block_length")
    return BlockRule(None if length is None else checks.integer("block_length", length, 1), align)


def first_place(flags: Array) -> str:
    """Names the first true entry of [B, L], for an error."""
    sequence, position = np.argwhere(flags)[0]
    return f"position {position} of sequence {sequence}"
