"""The rows that one model call gave, as a sampler sees them."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import checks, devices, rules, sources
from mdm_kernels._core.capped_race import capped_race
from mdm_kernels._core.devices import CPU
from mdm_kernels._core.drawer import Drawer
from mdm_kernels._core.kernels import Request, RowStats, Rule, Scores, Window
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.ranks import Noise
from mdm_kernels._core.sources import Chunk, Source, Stage
from mdm_kernels._decode.caller import Call
from mdm_kernels._decode.decoder import Decoder
from mdm_kernels._decode.state import Array, Progress, left_aligned

ScoresName = Literal["processed", "raw", "filtered"]


@dataclass(frozen=True)
class Stats:
    """What one read of each slot's row tells. Ids are -1, and the rest NaN, at slots that were not read."""

    tokens: Tensor
    """The draws, which `reveal` would write."""
    logprob: Tensor
    """Of the draw."""
    entropy: Tensor
    margin: Tensor
    """The largest probability less the second largest."""
    log_normaliser: Tensor
    """The log of the sum of exp(logit / T)."""
    argmax: Tensor
    present_logprob: Tensor
    """Of the token that the slot holds, or NaN at a mask."""


class Prediction:
    """One model call, open inside `with run.predict(...)`. Its arguments and results are [B, M] over slots."""

    vocabulary: int
    """V, the length of a row."""

    def __init__(self, decoder: Decoder, slot_of_place: Tensor, wanted: Array, t: Array, shares: Array | None) -> None:
        self._decoder = decoder
        self._state = decoder.state
        self._slot_of_place = slot_of_place
        self._keys = decoder.keys(self._state.calls)
        # The model's rows form a grid [b, K]. Its entries that are not padding are the wanted slots, in order.
        self._wanted = wanted.copy()
        self._known = wanted & ~self._state.masked
        self._sequences = np.flatnonzero(wanted.any(1))
        self._places = left_aligned(wanted[self._sequences], self._state.places[self._sequences])
        self._present = self._places >= 0
        self._source: Source | None = self._ask(t, shares) if len(self._sequences) else decoder.no_rows()
        self._law = decoder.drawer.law
        self.vocabulary = sources.stored(self._source).values.shape[-1]

    def _ask(self, t: Array, shares: Array | None) -> Source:
        arrays = [self._sequences, self._places, t[self._sequences]]
        sequences, places, times = devices.upload_together(arrays, self._state.home)
        progress = self._progress(shares) if self._decoder.needs_progress else None
        everyone = len(self._sequences) == len(self._wanted)
        return self._decoder.ask(Call(None if everyone else sequences, places, times, progress))

    def _progress(self, shares: Array | None) -> Progress:
        may_change = (self._state.masked | self._known)[self._sequences]
        progress = self._state.progress(np.flatnonzero(self._wanted))
        return progress._replace(first=may_change.argmax(1), share=None if shares is None else shares[self._sequences])

    def scores(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The token, log-probability, entropy and margin that each wanted slot would get: -1 and NaN elsewhere."""
        drawn = self._checking().draw(self._rows(), self._keys, Request(self._decoder.options.scores), self._state.name)
        stats = drawn._replace(table=None if drawn.table is None else drawn.table.cpu()).stats
        logprob, entropy, margin = (
            self._to_slots(part, math.nan) for part in (stats.logprob, stats.entropy, stats.margin)
        )
        return self._to_slots(drawn.tokens, -1), logprob, entropy, margin

    def stats(self, slots: Tensor | None = None, *, scores: ScoresName = "processed", exact: bool = True) -> Stats:
        """Read these wanted slots, by default all. It waits for the device.

        `scores` is the distribution that is described: the "processed" one that is drawn from, the "raw" one, or
        "filtered", which is the processed one but takes temperature 0 as 1. Without `exact` the read is several times
        faster, and its numbers are within 1e-5 of float64's, by an error that depends on the backend.
        """
        checks.one_of("scores", scores, "processed", "raw", "filtered")
        chosen = self._among_wanted(slots)
        present = self._state.tokens.take(sources.places_of(sources.stored(self._rows()), self._state.home))
        tokens, stats = self._read(chosen, Request(Scores[scores.upper()], force_float64=bool(exact), given=present))
        return Stats(
            tokens=tokens,
            logprob=stats.logprob,
            entropy=stats.entropy,
            margin=stats.margin,
            log_normaliser=stats.log_normaliser,
            argmax=stats.argmax.nan_to_num(-1).long(),
            present_logprob=stats.given_logprob.masked_fill(torch.from_numpy(self._state.masked), math.nan),
        )

    def _read(self, slots: Array, request: Request) -> tuple[Tensor, RowStats]:
        """The draws and statistics of these slots, as [B, M] each."""
        table = np.full((len(RowStats._fields), *slots.shape), math.nan)
        tokens = np.full(slots.shape, -1)
        if slots.any():
            request = request._replace(scores=rules.simplest(request.scores, self._law) or request.scores)
            drawn = self._checking().draw(self._rows_at(slots), self._keys, request, self._state.name)
            assert drawn.table is not None
            entries = self._to_grid(slots).reshape(-1)
            table[:, slots] = devices.download(drawn.table)[:, entries]
            tokens[slots] = devices.download(drawn.tokens)[entries]
        return torch.from_numpy(tokens), RowStats(*torch.from_numpy(table))

    def reveal(self, slots: Tensor | None = None) -> None:
        """Draw and write these slots, by default all that were wanted. The tokens are those that `scores` shows."""
        chosen = self._among_wanted(slots) & (self._state.masked | self._known)
        self._decoder.reveal(self._rows_at(chosen), self._keys)
        self._state.mark_revealed(chosen)

    def reveal_best(self, counts: Tensor, *, noise: Tensor | None = None, **rule: Any) -> Tensor:
        """Do `confidence_step` on the wanted slots that are masked, with `counts` and `noise` [B].

        It waits for the device, and returns the slots that it revealed.
        """
        batch = self._wanted.shape[:1]
        own_counts = checks.shaped("counts", checks.integers("counts", counts, CPU), batch).numpy()[self._sequences]
        checked, own_noise = checked_rule(rule, noise, batch)
        source, home = self._rows(), self._state.home
        revealed = np.zeros_like(self._wanted)
        if len(self._sequences):
            if own_noise is not None:
                own_noise = own_noise._replace(scale=devices.upload(own_noise.scale.numpy()[self._sequences], home))
            window = Window(self._places.shape[1], PerRow(devices.upload(own_counts, home), 1))
            by_entry = self._decoder.select_and_wait(source, self._keys, checked, window, own_noise)
            revealed[self._wanted] = by_entry[self._present.reshape(-1)]
        self._state.mark_revealed(revealed)
        return torch.from_numpy(revealed)

    def write(self, slots: Tensor, tokens: Tensor) -> None:
        """Put `tokens` at these wanted slots, and record their log-probabilities. It waits for the device."""
        chosen = self._among_wanted(slots)
        new = checked_tokens(tokens, chosen, self._state.mask_id)
        if (new[chosen] >= self.vocabulary).any():
            raise ValueError(f"tokens must be below V = {self.vocabulary}, got {new[chosen].max()}")
        given = devices.upload(self._to_grid(np.where(chosen, new, -1)).reshape(-1), self._state.home)
        _, stats = self._read(chosen, Request(self._decoder.options.scores, given=given))
        self._state.write(chosen, new, stats.given_logprob.numpy())

    def logits(self, slots: Tensor) -> Tensor:
        """A copy [n, V] of the rows of these wanted slots, in order, with guidance, the bias and -inf at banned ids.

        It is on the device that draws, which it does not wait for.
        """
        entries = np.flatnonzero(self._to_grid(self._among_wanted(slots)))
        own_entries, places = devices.upload_together([entries, self._places.reshape(-1)[entries]], self._state.home)
        return sources.with_bans(sources.read(self._rows(), own_entries), self._decoder.drawer.law, places)

    def transform(self, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        """From now on, draw from `function(rows, slots)`. It is called on a few rows at a time, as they are needed.

        `rows` is float64 [n, V], as from `logits`. `slots` [n] has b M + j for slot j of sequence b, on their device.
        """
        law, slot_of_place = self._decoder.drawer.law, self._slot_of_place

        def stage(rows: Tensor, chunk: Chunk) -> Tensor:
            result = function(sources.with_bans(rows, law, chunk.places), slot_of_place[chunk.places])
            name = "the result of a transform"
            return checks.shaped(name, checks.returned_rows(name, result, rows.device), rows.shape)

        self._source = sources.followed_by(self._rows(), Stage("the sampler's transform", stage))

    def race(self, slots: Tensor, chance: Tensor) -> Tensor:
        """Race these slots' tokens, of total weight `chance` [B], against "stay masked". Reveal and return the winners.

        This is how float32 samplers step, so it needs `gumbel_cap`. Each further race has fresh noise.
        """
        if not self._decoder.drawer.law.noise_floor:
            raise ValueError("race reproduces the capped Gumbel race, so it needs gumbel_cap")
        chances = checks.shaped("chance", checks.tensor("chance", chance, CPU), self._wanted.shape[:1]).double().numpy()
        by_entry = devices.upload(chances[self._sequences].repeat(self._places.shape[1]), self._state.home)
        racing = self._rows_at(self._among_wanted(slots) & self._state.masked)
        _, won = capped_race(self._checking(), racing, self._keys, by_entry, self._state.name)
        winners = self._to_slots(won, False)
        if winners.any():
            self.reveal(winners)
        assert isinstance(self._keys.offset, int)
        self._keys = self._keys._replace(offset=self._keys.offset + 1)
        return winners

    def close(self) -> None:
        """Let go of the logits, or they would live through the next model call. `Run.predict` does this."""
        if self._source is not None:
            self._source = None
            self._decoder.finish_call(0)

    def _rows(self) -> Source:
        if self._source is None:
            raise ValueError("this prediction is closed: use it inside its `with run.predict(...)` block")
        if self._decoder.drawer.law is not self._law:
            raise ValueError("a model call inside this prediction's block has changed V or the temperature")
        return self._source

    def _rows_at(self, slots: Array) -> Source:
        chosen = self._to_grid(slots)
        if np.array_equal(chosen, self._present):
            return self._rows()
        return sources.at_places(self._rows(), devices.upload(np.where(chosen, self._places, -1), self._state.home))

    def _checking(self) -> Drawer:
        """For methods that look at the rows. They wait for the device anyway, and must not loop on an invalid row."""
        drawer = copy.copy(self._decoder.drawer)
        drawer.check = True
        return drawer

    def _among_wanted(self, slots: Tensor | None) -> Array:
        if slots is None:
            return self._wanted
        return self._wanted & checks.flags("slots", slots, self._wanted.shape, CPU).numpy()

    def _to_grid(self, slots: Array) -> Array:
        grid = np.zeros(self._present.shape, slots.dtype)
        grid[self._present] = slots[self._wanted]
        return grid

    def _to_slots(self, by_entry: Tensor, fill: float) -> Tensor:
        values = devices.download(by_entry)
        result = np.full(self._wanted.shape, fill, values.dtype)
        result[self._wanted] = values[self._present.reshape(-1)]
        return torch.from_numpy(result)


def checked_rule(keywords: dict[str, Any], noise: Tensor | None, shape: Sequence[int]) -> tuple[Rule, Noise | None]:
    rule = rules.check_rule(**keywords)
    if noise is None:
        return rule, None
    rules.check_noisy(rule)
    scale = checks.shaped("noise", checks.reals("noise", checks.tensor("noise", noise, CPU)), shape).detach().double()
    if not (scale.isfinite() & (scale >= 0)).all():
        raise ValueError("noise must be finite and at least 0")
    return rule, Noise(scale, rules.noise_is_on_log(keywords.get("rank")))


def checked_tokens(tokens: Tensor, slots: Array, mask_id: int) -> Array:
    """A sampler's own tokens, [B, M], of which only those at `slots` count."""
    values = checks.shaped("tokens", checks.integers("tokens", tokens, CPU), slots.shape).numpy()
    for token in values[slots & ((values < 0) | (values == mask_id))][:1].tolist():
        raise ValueError(f"tokens must be ids other than the mask, got {token}; run.remask masks a slot")
    return values
