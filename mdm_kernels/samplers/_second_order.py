"""The second-order forms of first hitting. Each takes the plan of the first-order one, and makes no extra call."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mdm_kernels._decode.blocks import Blocks
from mdm_kernels._decode.logits import Logits
from mdm_kernels._decode.state import State
from mdm_kernels.samplers._planned import Events, FollowsPlan, Plan, Planned, by_step, looked_up, shuffled


class _Refined(FollowsPlan):
    def __init__(self, first_order: Planned) -> None:
        self._first_order = first_order

    def _first_order_steps(self, state: State, blocks: Blocks) -> tuple[Tensor, Tensor, Tensor]:
        """The positions of each step and their own times, [B, S, K], and whether it ends its block, [B, S]."""
        moments, times = self._first_order.plan(state, blocks)
        reveals = Events.of_each_mask(blocks, moments)
        (numbers,) = by_step(state, blocks, reveals)
        assert state.timetable is not None
        positions = looked_up(reveals.of_mask(blocks.positions), numbers, -1)
        return positions, looked_up(reveals.of_mask(times), numbers, 0), state.timetable.ends


class _Line(NamedTuple):
    positions: Tensor  # [B, S, 2 K]: those that a step reveals, and then those of the next step of its block.
    t: Tensor
    slopes: Tensor  # [B, S, K]: how far each token's own time lies beyond the step's, in steps.
    earlier: Tensor  # [B, K, V]: what the step before gave for the positions that this one reveals.


class Extrapolation(_Refined):
    """Each call also fetches the rows that the next will reveal, which then has two points of their line."""

    def init(self, state: State, blocks: Blocks) -> Any:
        own, times, ends = self._first_order_steps(state, blocks)
        coming = own.roll(-1, 1).masked_fill((ends | (own[..., 0] < 0))[..., None], -1)
        t = times.amax(2, keepdim=True)
        span = t.roll(1, 1) - t
        slopes = torch.where((coming.roll(1, 1) >= 0) & (span > 0), (t - times) / span, 0.0)
        # The two halves alternate, so that they still line up when a wider plan joins the batch.
        positions = torch.stack([own, coming], 3).flatten(2)
        return _Line(
            positions, t[..., 0].float(), slopes, torch.zeros(len(t), 0, 0, dtype=torch.float16, device=t.device)
        )

    def update(self, state: State, logits: Logits) -> None:
        line = state.carry
        slopes = state.now(line.slopes)

        def continue_line(rows: Tensor, sequence: Tensor, column: Tensor) -> Tensor:
            slope = slopes[sequence, column // 2, None]
            now = rows.softmax(-1)
            before = line.earlier[sequence, (column // 2).clamp(max=line.earlier.shape[1] - 1)].double().softmax(-1)
            return torch.where(slope > 0, (now + slope * (now - before)).clamp(min=0).log(), rows)

        state.carry = line._replace(earlier=logits.values(slice(1, None, 2)))
        if line.earlier.numel():
            logits.transform(continue_line)
        columns = torch.arange(logits.positions.shape[1], device=slopes.device)
        logits.reveal((columns % 2 == 0).expand_as(logits.positions))


class PredictorCorrector(_Refined):
    """Rewind the step before, then choose its positions and this step's afresh.

    The network has seen the rewound tokens, so its answer at their positions is those tokens: one that is chosen again
    stays, and the others are masked again. None of that depends on the logits, so it is planned.
    """

    remasks = True

    def init(self, state: State, blocks: Blocks) -> Plan:
        planned, times, ends = self._first_order_steps(state, blocks)
        own_blocks = ends.cumsum(1) - ends.long()
        masked = blocks.exists.clone()
        predicted = torch.zeros_like(masked)
        reveals, remasks = [], []
        for step in range(planned.shape[1] - 1):
            in_block = blocks.index == own_blocks[:, step, None]
            predicted = predicted & in_block
            keys = state.uniforms(blocks.positions, 1 + step).masked_fill(~(masked & in_block | predicted), 2)
            rank = keys.argsort(dim=1, stable=True).argsort(dim=1)
            redone = predicted.sum(1, keepdim=True)
            chosen = rank < redone + (planned[:, step] >= 0).sum(1, keepdim=True)
            reveals.append(chosen & ~predicted)
            remasks.append(predicted & ~chosen)
            masked = masked & ~chosen | remasks[-1]
            predicted = chosen & (rank >= redone)
        shown, hidden = (Events(*torch.stack(flags, 2).flatten(0, 1).numpy().nonzero()) for flags in (reveals, remasks))
        own_times = times.amax(2).numpy()[shown.masks // masked.shape[1], shown.moments]
        return Plan.of(state, blocks, own_times, shown, hidden)

    def reseed(self, state: State) -> Any:
        return shuffled(state)
