"""The random keys of a run. They follow slots, so padding changes nothing. See docs/reference/randomness.md."""

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import devices, rng
from mdm_kernels._core.devices import CPU
from mdm_kernels._core.drawer import random_words
from mdm_kernels._core.kernels import Backend
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.limits import MAX_ROWS, MAX_STEPS
from mdm_kernels._core.options import Settings, on_host
from mdm_kernels._core.rng import Purpose, RngKeys
from mdm_kernels._decode.state import State
from mdm_kernels.backends import _registry


def _host_backend(settings: Settings) -> Backend:
    """Plans are made on the CPU, wherever the logits are."""
    is_reference = settings.backend == "reference" or _registry.problem("cpu", CPU) is not None
    return _registry.select("reference" if is_reference else "cpu", CPU)


def _derived_seeds(backend: Backend, keys: RngKeys, batch: int, index: int) -> Tensor:
    words = random_words(backend, keys, Purpose.SEQUENCE_SEED, torch.from_numpy(np.full(batch, index))).numpy()
    return torch.from_numpy(words[:, 0] << 32 | words[:, 1])


def sequence_seeds(settings: Settings, batch: int) -> Tensor:
    """One seed for each sequence, on the CPU: those that were given, or else those that a single seed stands for."""
    seed = on_host(settings.keys.seed)
    if isinstance(seed, PerRow) and seed.rows_per_value < MAX_ROWS:
        return seed.values
    return _derived_seeds(_host_backend(settings), RngKeys(seed), batch, index=0)


class SlotKeys:
    def __init__(self, settings: Settings, state: State) -> None:
        batch, width = state.places.shape
        self._backend = _host_backend(settings)
        width = max(1, width)
        # The caller's offset goes into the seeds, which leaves the counter's offset free to number the calls.
        given = RngKeys(PerRow(sequence_seeds(settings, batch), 1), on_host(settings.keys.offset))
        self._host_seeds = PerRow(_derived_seeds(self._backend, given, batch, index=1), width)
        self._seeds = PerRow(devices.upload(self._host_seeds.values, state.home), width)

        ids = np.zeros(state.tokens.numel(), dtype=np.int64)
        ids[state.places[state.masked]] = np.flatnonzero(state.masked)
        #: By place: b M + j, for slot j of sequence b.
        self.ids = devices.upload(ids, state.home)

    def __call__(self, call: int) -> RngKeys:
        """For the draws from one model call. The next MAX_STEPS - 1 offsets are for more tries on its output."""
        return RngKeys(self._seeds, call * MAX_STEPS, self.ids)

    def uniforms(self, indices: Tensor, ids: Tensor | None = None) -> Tensor:
        """For samplers' own choices, on the CPU: one for each slot, [B, M], or for each of `ids`."""
        keys = RngKeys(self._host_seeds, 0, None if ids is None else ids.reshape(-1).contiguous())
        return rng.uniform(random_words(self._backend, keys, Purpose.TIME, indices))
