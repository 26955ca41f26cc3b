"""What a sampler is written against. docs/guides/adding-a-sampler.md is the guide."""

import abc
from typing import Any, NamedTuple

from torch import Tensor

from mdm_kernels._decode.blocks import Blocks
from mdm_kernels._decode.logits import Logits
from mdm_kernels._decode.state import State


class Query(NamedTuple):
    """What a step needs of the denoiser."""

    positions: Tensor
    """int64 [B, n]: distinct positions of the current block, with -1 for none."""
    t: Tensor
    """float32 [B]: the time that the denoiser is given."""
    progress: Tensor | None = None
    """[B]: what a temperature function gets. By default the share of a sequence's masks that are revealed."""
    most: int | None = None
    """No sequence has more positions than this. It saves rows on a GPU, where counting them would be a host sync."""


class Sampler(abc.ABC):
    """Decides which positions each step reveals. It keeps nothing of a run in itself: that goes in `state.carry`."""

    remasks = False
    """Set it if a step may remask or rewrite a token of the current block. `stop` then waits for the block's end."""

    starts_from_noise = False
    """Set it if an unfinished block holds noise in place of masks. A constraint then holds from the block's end."""

    takes_any_mask_id = False  # Even one above V, as LLaDA's own loop does.
    has_fixed_order = False  # Whether the logits have no say in which positions a step reveals.
    needs_host = False  # Whether a step has a host sync of its own, which no CUDA graph can hold.

    def init(self, state: State, blocks: Blocks) -> Any:
        """The first `state.carry`. This runs on the CPU, and the result then moves to the device."""
        return None

    def query(self, state: State) -> Query:
        """By default the masks of the current block, at the time that goes with their number."""
        return Query(state.masks(), state.time())

    @abc.abstractmethod
    def update(self, state: State, logits: Logits) -> Tensor | None:
        """Write tokens, and set `state.carry`.

        Return bool [B] to say whose blocks are final. By default a block is final once it has no mask.
        """

    def upcoming(self, state: State, steps: int) -> Tensor:
        """The positions [B, n] that the next `steps` queries may ask for, from whose rows lookahead drafts."""
        return state.window if self.remasks else state.masks()

    def reseed(self, state: State) -> Any:
        """`state.carry` for sequences that have just got new seeds. It matters only if `init` drew random numbers."""
        return state.carry

    def for_run(self, state: State) -> "Sampler":
        """The sampler that does the work, for a class whose options choose among several."""
        return self


class Wrapper(Sampler):
    """Takes the steps of another sampler, once that has been through `init`."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self.remasks = sampler.remasks
        self.starts_from_noise = sampler.starts_from_noise
        self.takes_any_mask_id = sampler.takes_any_mask_id
        self.has_fixed_order = sampler.has_fixed_order
