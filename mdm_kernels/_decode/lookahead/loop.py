"""Verify a chain, keep what is true, and draft the next."""

import time

import numpy as np

from mdm_kernels._core import devices
from mdm_kernels._core.kernels import Rule
from mdm_kernels._core.ranks import Noise
from mdm_kernels._decode.blocks import Blocks
from mdm_kernels._decode.decoder import Decoder
from mdm_kernels._decode.lookahead.lanes import Chain, Lanes
from mdm_kernels._decode.lookahead.pace import AutoPace, Pace
from mdm_kernels._decode.lookahead.policies import Confident, Planned, Policy
from mdm_kernels._decode.quotas import Quotas
from mdm_kernels._decode.state import Array, State


def follow(decoder: Decoder, steps: Array, times: Array) -> None:
    """As `loops.follow`."""
    pace = _pace(decoder)
    _decode(decoder, Planned(Lanes(decoder, pace.most), steps, times), pace)


def reveal_best(
    decoder: Decoder, blocks: Blocks, rule: Rule, quotas: Quotas, times: Array, noise: Noise | None = None
) -> None:
    """As `loops.reveal_best`."""
    pace = _pace(decoder)
    _decode(decoder, Confident(Lanes(decoder, pace.most), blocks, rule, quotas, times, noise), pace)


def _pace(decoder: Decoder) -> Pace:
    lookahead = decoder.options.lookahead
    return AutoPace() if lookahead == "auto" else Pace(lookahead)


def _decode(decoder: Decoder, policy: Policy, pace: Pace) -> None:
    state = decoder.state
    turn = np.zeros((1, len(state.places)), dtype=np.int64)
    chain = Chain(state.by_slot(state.tokens)[None], state.by_slot(state.order)[None], turn, ~state.stopped[None])
    while chain.live.any():
        chain = _call(decoder, policy, pace, chain)


def _call(decoder: Decoder, policy: Policy, pace: Pace, chain: Chain) -> Chain:
    """One model call. Returns the next chain."""
    started = time.perf_counter()
    state, lanes, stopper = decoder.state, policy.lanes, decoder.options.stopper
    turns = policy.turns(chain)
    live = chain.live & turns.slots.any(-1)
    if stopper is not None and not decoder.options.remasks:
        live &= ~stopper.stops(chain.tokens).any(-1)
    chain = chain._replace(live=np.logical_and.accumulate(live))
    if not chain.live.any():
        return chain
    width = pace.width
    source = lanes.ask(chain, turns, policy.wanted(chain, turns, width))
    drawn = policy.step(source, chain, turns)
    logprobs = lanes.read(lanes.state.logprobs, len(live))

    after = np.where(turns.slots, drawn, chain.tokens)
    is_true = true_lanes(chain, after)
    for lane, sequence, slot in np.argwhere(is_true[..., None] & turns.slots & np.isnan(logprobs))[:1].tolist():
        lanes.refuse(source, lane, sequence, slot)
    revealed = is_true[..., None] & (after != chain.tokens)
    order = np.where(revealed.any(0), (revealed * turns.step[..., None]).sum(0), chain.order[0])
    _record(state, revealed, after, turns.step, logprobs)

    taken = is_true.sum(0)
    newest = np.maximum(taken - 1, 0)
    tokens = np.where(taken[:, None] > 0, after[newest, np.arange(len(newest))], chain.tokens[0])
    true = Chain(tokens[None], order[None], chain.turn[:1] + taken, chain.live[:1])
    tried = int((is_true[:-1] & chain.live[1:]).sum())
    seconds = time.perf_counter() - started
    pace.record(int(chain.live.any(1).sum()), int(chain.live[0].sum()), seconds, tried, kept=int(is_true[1:].sum()))
    drafted = policy.draft(source, chain, drawn, newest, true, min(width, pace.width))
    del source  # Or the logits would live through the callback.
    state.model_calls += 1
    decoder.finish_call(int(revealed.sum()))
    return drafted


def true_lanes(chain: Chain, after: Array) -> Array:
    """bool [k, B]. A drafted state is true if the state before it is, and that one's real step leads to it."""
    follows = np.concatenate([np.ones_like(chain.live[:1]), (after[:-1] == chain.tokens[1:]).all(-1)])
    return np.logical_and.accumulate(chain.live & follows)


def _record(state: State, revealed: Array, tokens: Array, steps: Array, logprobs: Array) -> None:
    """Write the `revealed` entries of [k, B, M] into the run."""
    lane, sequence, slot = revealed.nonzero()
    arrays = [state.places[sequence, slot], tokens[revealed], steps[lane, sequence], logprobs[revealed]]
    places, *columns = devices.upload_together(arrays, state.home)
    for record, values in zip((state.tokens, state.order, state.logprobs), columns, strict=True):
        record.view(-1).index_copy_(0, places, values)
    state.masked[sequence, slot] = False
