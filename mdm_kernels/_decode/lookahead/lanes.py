"""A run made several times as wide, so that one model call can take several states of each sequence."""

from typing import NamedTuple, NoReturn

import numpy as np
from torch import Tensor

from mdm_kernels._core import devices, sources
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.law import NUMBERS
from mdm_kernels._core.limits import MAX_ROWS, MAX_STEPS
from mdm_kernels._core.options import Settings
from mdm_kernels._core.rng import RngKeys
from mdm_kernels._core.sources import Chunk, Source, Stage
from mdm_kernels._decode.caller import Call, ModelCaller
from mdm_kernels._decode.decoder import Decoder
from mdm_kernels._decode.keys import SlotKeys, sequence_seeds
from mdm_kernels._decode.processing import At, Process, processed
from mdm_kernels._decode.state import Array, Progress, State, left_aligned


class Chain(NamedTuple):
    """k states of each sequence, on the host. Lane 0 is true, and each later one is a guess at one more step."""

    tokens: Array  # [k, B, M], over slots.
    order: Array  # [k, B, M]: the step that revealed each slot, or -1.
    turn: Array  # [k, B]: how many steps the sequence has had.
    live: Array  # bool [k, B]: the states that exist and have work left.


class Turns(NamedTuple):
    """What the policy does next in each state of a chain."""

    slots: Array  # bool [k, B, M]: the ones to draw.
    step: Array  # [k, B]: its number, which picks the noise.
    t: Array  # [k, B].
    counts: Array | None = None  # [k, B]: how many of the slots to reveal at least, if not all.
    done: Array | None = None  # [k, B]: with `counts`, how many slots are revealed.


def _widened(settings: Settings, batch: int, lanes: int) -> Settings:
    """Lane j of sequence b is sequence j B + b, with the options and the seed of b."""

    def repeated(value: Tensor | None) -> Tensor | None:
        return None if value is None else value.expand(lanes, *value.shape)

    law = settings.law._replace(allowed=repeated(settings.law.allowed))
    for field in NUMBERS:
        value = getattr(law, field)
        if isinstance(value, PerRow) and value.rows_per_value < MAX_ROWS:
            law = law._replace(**{field: value._replace(values=value.values.repeat(lanes))})  # type: ignore[arg-type]
    keys = settings.keys._replace(seed=PerRow(sequence_seeds(settings, batch).repeat(lanes), 1))
    # An invalid row is an error only in a state that turns out to be true.
    return settings._replace(law=law, keys=keys, bias=repeated(settings.bias), check=False)


class Lanes:
    """The device's side of a chain."""

    def __init__(self, run: Decoder, most: int) -> None:
        self._true = true = run.state
        self._batch = len(true.places)
        if most * true.tokens.numel() > MAX_ROWS:
            raise ValueError(f"lookahead times the positions of x may be at most {MAX_ROWS:,}")
        x = true.tokens.masked_fill(true.generated, true.mask_id).repeat(most, 1)
        self.state = State(x, true.mask_id, true.home)
        self._host_tokens = devices.download(x)
        settings = _widened(run.settings, self._batch, most)
        self._keys = SlotKeys(settings, self.state)(0)
        caller = ModelCaller(run.caller.model, x, true.device)
        options = run.options._replace(process=None, stopper=None, after_call=None)
        self.decoder = Decoder(self.state, caller, run.backend, settings, lambda _: self._keys, options)
        self._process = run.options.process
        self._most = most

    def keys_by_lane(self, steps: Array) -> RngKeys:
        """With the noise of these steps, [k, B]."""
        return self._with_offsets(steps.reshape(-1), self._true.places.shape[1])

    def keys_by_slot(self, steps: Array) -> RngKeys:
        """With the noise of these steps, [B, M], in every lane."""
        return self._with_offsets(np.tile(steps.reshape(-1), self._most), 1)

    def _with_offsets(self, steps: Array, slots_per_step: int) -> RngKeys:
        return self._keys._replace(offset=PerRow(devices.upload(steps * MAX_STEPS, self.state.home), slots_per_step))

    def ask(self, chain: Chain, turns: Turns, wanted: Array) -> Source:
        """Put the chain on the canvas, and call the model for the `wanted` slots, [k, B, M], of its live states."""
        state = self.state
        count = chain.live.size
        places = state.places[:count]
        exists = places >= 0
        self._host_tokens.reshape(-1)[places[exists]] = chain.tokens.reshape(count, -1)[exists]
        state.tokens[:count] = devices.upload(self._host_tokens[:count], state.home)
        state.logprobs[:count] = 0

        lanes = np.flatnonzero(chain.live)
        wanted = wanted[chain.live]
        arrays = [lanes, left_aligned(wanted, places[lanes]), turns.t[chain.live].astype(np.float32)]
        sequences, own_places, t = devices.upload_together(arrays, state.home)
        progress = self._progress(chain, lanes, wanted) if self.decoder.needs_progress else None
        source = self.decoder.ask(Call(sequences, own_places, t, progress))
        if self._process is None:
            return source
        return sources.followed_by(source, self._processing(self._process, turns.step.reshape(-1)))

    def _progress(self, chain: Chain, lanes: Array, wanted: Array) -> Progress:
        masked = chain.tokens == self.state.mask_id
        done = self.state.totals[lanes] - masked[chain.live].sum(1)
        first = masked[0].argmax(1)[lanes % self._batch]  # Only what is true is final.
        return Progress(lanes, done, first, last=wanted.shape[1] - 1 - wanted[:, ::-1].argmax(1))

    def _processing(self, process: Process, steps: Array) -> Stage:
        """`process` sees each state as the plain run would show it: with the others that are at the same step."""
        length, batch = self.state.length, self._batch
        before = self.state.tokens[: len(steps)].clone()

        def stage(rows: Tensor, chunk: Chunk) -> Tensor:
            lanes = chunk.places // length
            own_steps = steps[devices.download(lanes)]
            for step in np.unique(own_steps).tolist():
                chosen = devices.upload(np.flatnonzero(own_steps == step), rows.device)
                sequences = lanes[chosen] % batch
                tokens = before[:batch].index_put((sequences,), before[lanes[chosen]])
                at = At(sequences, chunk.places[chosen] % length, step, tokens, self._true.generated)
                rows[chosen] = processed(process, rows[chosen], at).double()
            return rows

        return Stage("process", stage)

    def read(self, values: Tensor, lanes: int) -> Array:
        """[lanes, B, M], from the canvas's tokens or log-probabilities. This waits for the device."""
        places = self.state.places[: lanes * self._batch]
        by_slot = np.where(places >= 0, devices.download(values[: len(places)]).reshape(-1)[places], -1)
        return by_slot.reshape(lanes, self._batch, -1)

    def refuse(self, source: Source, lane: int, sequence: int, slot: int) -> NoReturn:
        """Raise for an invalid row, by the name that it has in the plain run."""
        place = int(self.state.places[lane * self._batch + sequence, slot])
        entry = int((sources.places_of(sources.stored(source), self.state.home) == place).nonzero())
        self.decoder.drawer.refuse(source, entry, lambda place: self._true.name(place % self._true.tokens.numel()))
