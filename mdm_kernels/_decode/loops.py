"""The loops of a run. Each call costs a copy of x, the model, and one native call on that call's own rows."""

import numpy as np
from torch import Tensor

from mdm_kernels._core import devices
from mdm_kernels._core.kernels import Limit, Outcome, Rule, Window
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._decode.blocks import Blocks
from mdm_kernels._decode.caller import Call
from mdm_kernels._decode.decoder import Decoder
from mdm_kernels._decode.plan import Plan
from mdm_kernels._decode.state import Array, State, left_aligned


def follow(decoder: Decoder, calls: Array, times: Array) -> None:
    """Reveal each slot at its planned call. All that the calls need goes to the device before the first."""
    state = decoder.state
    plan = Plan(calls, times, state.home)
    widths = plan.over_calls(np.maximum, plan.turn_sizes)
    # Each call gets a grid [its turns, the longest of them]. The grids lie end to end.
    row_widths = widths.repeat(plan.call_sizes)
    row_starts = row_widths.cumsum() - row_widths
    grids = np.full(row_widths.sum(), -1)
    entries = (row_starts - plan.turn_starts).repeat(plan.turn_sizes) + np.arange(len(plan.slots))
    grids[entries] = state.places.reshape(-1)[plan.slots]
    all_places = devices.upload(grids, state.home)

    starts = row_starts[plan.call_starts].tolist()
    counts = plan.over_calls(np.add, plan.turn_sizes).tolist()
    for (first, size), width, start, count in zip(plan.turns(), widths.tolist(), starts, counts, strict=True):
        places = all_places.as_strided((size, width), (width, 1), start)
        decoder.reveal(decoder.ask(plan.call(first, size, places)), decoder.keys(state.calls))
        decoder.finish_call(count)
    state.masked &= calls < 0


def reveal_best(decoder: Decoder, blocks: Blocks, rule: Rule, steps: Tensor | None, times: Array) -> None:
    """Confidence decoding of every block, in at most `steps` [B, M] calls for each, or one for each slot.

    `times` [B, M] has the time of a call before which j of its sequence's slots were revealed.
    """
    if rule.limit == Limit.NONE:
        _reveal_planned_counts(decoder, blocks.length, rule, blocks.calls(blocks.spread(steps)).numpy(), times)
    else:
        _reveal_while_sure(decoder, blocks.length, rule, (blocks.sizes if steps is None else steps).numpy(), times)
    decoder.state.masked[:] = False


def _places_by_block(state: State, length: int) -> Array:
    """[B, blocks, length], padded with -1."""
    batch, width = state.places.shape
    padded = np.full((batch, width + -width % length), -1)
    padded[:, :width] = state.places
    return padded.reshape(batch, -1, length)


def _reveal_planned_counts(decoder: Decoder, length: int, rule: Rule, calls: Array, times: Array) -> None:
    """The host knows how many each call reveals, and only the device knows which. So nothing waits."""
    state = decoder.state
    plan = Plan(calls, times, state.home)
    by_block = _places_by_block(state, length)
    sequences, done = np.divmod(plan.slots[plan.turn_starts], calls.shape[1])
    left = np.minimum(length - done % length, state.masked.sum(1)[sequences] - done)
    all_blocks = devices.upload(by_block.reshape(-1, length), state.home)
    turn_blocks = devices.upload(sequences * by_block.shape[1] + done // length, state.home)
    turn_counts = devices.upload(plan.turn_sizes, state.home)

    opens_a_block = plan.over_calls(np.logical_or, done % length == 0).tolist()
    widths = plan.over_calls(np.maximum, left).tolist()
    totals = plan.over_calls(np.add, plan.turn_sizes).tolist()
    largest = plan.over_calls(np.maximum, plan.turn_sizes).tolist()
    window = all_blocks[:0]
    for number, (first, size) in enumerate(plan.turns()):
        if opens_a_block[number] or size != len(window):
            window = all_blocks.index_select(0, turn_blocks[first : first + size])
        places = window
        if decoder.caller.pays_for_each_row:
            masks_first = state.order.take(window).argsort(dim=1, stable=True)  # A mask's order is still -1.
            places = window.gather(1, masks_first[:, : widths[number]])
        are_equal = totals[number] == size * largest[number]
        counts = largest[number] if are_equal else PerRow(turn_counts[first : first + size], 1)
        decoder.select(decoder.ask(plan.call(first, size, places)), rule, Window(places.shape[1], counts))
        decoder.finish_call(totals[number])


def _reveal_while_sure(decoder: Decoder, length: int, rule: Rule, budgets: Array, times: Array) -> None:
    """The rule's limit decides how many a call reveals, so each ends with one wait, for its outcomes."""
    state = decoder.state
    by_block = _places_by_block(state, length)
    totals = state.masked.sum(1)
    sequences = np.flatnonzero(totals)
    done = np.zeros_like(sequences)
    spent = np.zeros_like(sequences)  # The calls that the current block has had.
    while len(sequences):
        window = by_block[sequences, done // length]
        is_masked = window >= 0
        left = is_masked.sum(1)
        least = -(-left // np.maximum(budgets[sequences, done] - spent, 1))
        t = times[sequences, done].astype(np.float32)
        places = left_aligned(is_masked, window)
        revealed = _select_and_wait(decoder, rule, sequences, places, least, t)

        window[is_masked] = np.where(revealed, -1, places)[places >= 0]
        by_block[sequences, done // length] = window
        counts = revealed.sum(1)
        done += counts
        spent = (spent + 1) * (counts < left)
        decoder.finish_call(int(counts.sum()))
        unfinished = done < totals[sequences]
        sequences, done, spent = sequences[unfinished], done[unfinished], spent[unfinished]


def _select_and_wait(decoder: Decoder, rule: Rule, sequences: Array, places: Array, least: Array, t: Array) -> Array:
    """Which of `places` were revealed."""
    state = decoder.state
    own_sequences, own_places, counts, own_t = devices.upload_together([sequences, places, least, t], state.home)
    everyone = len(sequences) == len(state.places)
    source = decoder.ask(Call(None if everyone else own_sequences, own_places, own_t))
    outcomes = devices.download(decoder.select(source, rule, Window(places.shape[1], PerRow(counts, 1))).outcomes)
    if outcomes.min() == Outcome.INVALID:  # Its position would stay masked for ever.
        decoder.drawer.refuse(source, int(outcomes.argmin()), state.name)
    return (outcomes == Outcome.REVEALED).reshape(places.shape)
