"""The loops of a run. Each call costs a copy of x, the model, and one native call on that call's own rows."""

import itertools

import numpy as np

from mdm_kernels._core import devices
from mdm_kernels._core.kernels import Limit, Rule, Window
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.ranks import Noise
from mdm_kernels._decode.blocks import Blocks
from mdm_kernels._decode.caller import Call
from mdm_kernels._decode.decoder import Decoder
from mdm_kernels._decode.plan import Plan
from mdm_kernels._decode.quotas import Quotas, noise_at
from mdm_kernels._decode.state import Array, Progress, State, left_aligned


def follow(decoder: Decoder, calls: Array, times: Array) -> None:
    """Reveal each slot at the step that `calls` gives it. The plan is made again only when a sequence stops."""
    state = decoder.state
    while (calls := np.where(state.masked & (calls >= state.calls), calls, -1)).max() >= 0:
        _follow_until_a_stop(decoder, Plan(calls, times, state.home))


def _follow_until_a_stop(decoder: Decoder, plan: Plan) -> None:
    """All that the calls need goes to the device before the first."""
    state = decoder.state
    masked = state.masked.reshape(-1)
    slot_bounds = itertools.pairwise([*plan.turn_starts[plan.call_starts].tolist(), len(plan.slots)])
    by_call = (plan.numbers.tolist(), plan.grids(state.places, state.home), plan.batches(), slot_bounds)
    for number, places, (sequences, t), (low, high) in zip(*by_call, strict=True):
        state.calls = number
        progress = None
        if decoder.needs_progress:
            progress = state.progress(plan.slots[low:high])
            masked[plan.slots[low:high]] = False
        decoder.reveal(decoder.ask(Call(sequences, places, t, progress)), decoder.keys(number))
        if decoder.finish_call(high - low):
            break
    masked[plan.slots[:high]] = False


def reveal_best(
    decoder: Decoder, blocks: Blocks, rule: Rule, quotas: Quotas, times: Array, noise: Noise | None = None
) -> None:
    """Confidence decoding of every block, in the calls that `quotas` allows.

    `times` [B, M] has the time of a call before which j of its sequence's slots were revealed, and so does the scale
    of `noise`.
    """
    if rule.limit == Limit.NONE and decoder.options.stopper is None:
        _reveal_planned_counts(decoder, blocks, rule, quotas.calls(), times, noise)
    else:
        _reveal_and_look(decoder, blocks, rule, quotas, times, noise)
    decoder.state.masked[:] = False


def _places_by_block(state: State, blocks: Blocks) -> Array:
    """[B, blocks, blocks.length], padded with -1."""
    exists = blocks.exists.numpy()
    index = blocks.index.numpy()
    by_block = np.full((len(index), index.max() + 1, blocks.length), -1)
    by_block[exists.nonzero()[0], index[exists], blocks.rank.numpy()[exists]] = state.places[exists]
    return by_block


def _reveal_planned_counts(
    decoder: Decoder, blocks: Blocks, rule: Rule, calls: Array, times: Array, noise: Noise | None
) -> None:
    """The host knows how many each call reveals, and only the device knows which. So nothing waits."""
    state = decoder.state
    plan = Plan(calls, times, state.home)
    by_block = _places_by_block(state, blocks)
    sequences, done = plan.sequences, plan.first_slots  # Slot number `done` lies in the turn's block.
    rank = blocks.rank.numpy()[sequences, done]
    all_blocks = devices.upload(by_block.reshape(-1, blocks.length), state.home)
    turn_blocks = devices.upload(sequences * by_block.shape[1] + blocks.index.numpy()[sequences, done], state.home)
    turn_counts = devices.upload(plan.turn_sizes, state.home)
    turn_noise = noise_at(noise, (sequences, done), state.home)

    opens_a_block = plan.over_calls(np.logical_or, rank == 0).tolist()
    widths = plan.over_calls(np.maximum, blocks.sizes.numpy()[sequences, done] - rank).tolist()
    totals = plan.over_calls(np.add, plan.turn_sizes).tolist()
    largest = plan.over_calls(np.maximum, plan.turn_sizes).tolist()
    window = all_blocks[:0]
    for number, (turns, (own_sequences, t)) in enumerate(zip(plan.turns(), plan.batches(), strict=True)):
        size = turns.stop - turns.start
        if opens_a_block[number] or size != window.shape[0]:
            window = all_blocks.index_select(0, turn_blocks[turns])
        places = window
        if decoder.pays_for_each_row:
            masks_first = state.order.take(window).argsort(dim=1, stable=True)  # A mask's order is still -1.
            places = window.gather(1, masks_first[:, : widths[number]])
        counts = largest[number] if totals[number] == size * largest[number] else PerRow(turn_counts[turns], 1)
        progress = _within_block(sequences[turns], done[turns]) if decoder.needs_progress else None
        own_noise = None if turn_noise is None else turn_noise._replace(scale=turn_noise.scale[turns])
        source = decoder.ask(Call(own_sequences, places, t, progress))
        decoder.select(source, decoder.keys(number), rule, Window(places.shape[1], counts), own_noise)
        del source  # Or the logits would live through the next model call.
        decoder.finish_call(totals[number])


def _within_block(sequences: Array, done: Array) -> Progress:
    return Progress(sequences, done, first=done, last=done)


def _reveal_and_look(
    decoder: Decoder, blocks: Blocks, rule: Rule, quotas: Quotas, times: Array, noise: Noise | None
) -> None:
    """A limit or a stop id decides what the next call is, so each ends with a wait."""
    state = decoder.state
    by_block = _places_by_block(state, blocks)
    index = blocks.index.numpy()
    block_ends = np.arange(index.shape[1]) - blocks.rank.numpy() + blocks.sizes.numpy()
    sequences = np.flatnonzero(state.totals)
    done = np.zeros_like(sequences)
    spent = np.zeros_like(sequences)  # The calls that the current block has had.
    while len(sequences):
        block = (sequences, index[sequences, done])
        window = by_block[block]
        left = block_ends[sequences, done] - done
        places = left_aligned(window >= 0, window) if decoder.pays_for_each_row else window
        least = quotas.least((sequences, done), left, spent)
        t = times[sequences, done].astype(np.float32)
        revealed = _select_and_wait(decoder, rule, _within_block(sequences, done), places, least, t, noise)

        by_block[block] = -1
        by_block[(*block, slice(places.shape[1]))] = np.where(revealed, -1, places)
        counts = revealed.sum(1)
        done = done + counts
        spent = (spent + 1) * (counts < left)
        decoder.finish_call(int(counts.sum()))
        goes_on = (done < state.totals[sequences]) & ~state.stopped[sequences]
        sequences, done, spent = sequences[goes_on], done[goes_on], spent[goes_on]


def _select_and_wait(
    decoder: Decoder, rule: Rule, progress: Progress, places: Array, least: Array, t: Array, noise: Noise | None
) -> Array:
    """Which of `places` were revealed."""
    state = decoder.state
    sequences, own_places, counts, own_t = devices.upload_together([progress.sequences, places, least, t], state.home)
    everyone = len(places) == len(state.places)
    own_noise = noise_at(noise, (progress.sequences, progress.done), state.home)
    source = decoder.ask(Call(None if everyone else sequences, own_places, own_t, progress))
    window = Window(places.shape[1], PerRow(counts, 1))
    return decoder.select_and_wait(source, decoder.keys(state.calls), rule, window, own_noise).reshape(places.shape)
