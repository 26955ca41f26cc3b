"""The samplers for models without a mask. The mask id, V, only marks the positions to generate."""

from dataclasses import KW_ONLY, dataclass
from typing import get_args

import torch
from torch import Tensor

from mdm_kernels._core import checks
from mdm_kernels._core.kernels import Drawn, Request, Scores
from mdm_kernels._core.limits import MAX_STEPS
from mdm_kernels._core.runner import TOO_CLOSE
from mdm_kernels._decode.blocks import Blocks
from mdm_kernels._decode.logits import Logits
from mdm_kernels._decode.sampler import Query, Sampler
from mdm_kernels._decode.state import State, Timetable
from mdm_kernels._ops.entropy_bound_step import accept_or_renoise
from mdm_kernels._ops.uniform_step import Dice, Posterior, PosteriorName
from mdm_kernels.samplers._grids import Grid, Times, checked_times


def _uniform_ids(state: State, positions: Tensor, index: int | Tensor) -> Tensor:
    return (state.uniforms(positions, index) * state.mask_id).long()


def _start_from_noise(state: State, blocks: Blocks) -> None:
    """Every block gets its noise now, so that the denoiser never sees a mask. This uses up index 0."""
    state.write(blocks.positions, _uniform_ids(state, blocks.positions, 0))


def _check_vocabulary(state: State, logits: Logits) -> None:
    if logits.vocabulary != state.mask_id:
        raise ValueError(
            f"noise is drawn from the ids below mask_id, so for a model without a mask that must be "
            f"V = {logits.vocabulary}, got {state.mask_id}"
        )


@dataclass(frozen=True)
class UniformNoise(Sampler):
    """The steps of `uniform_step`, from uniform ids. Mark the positions to generate with `mask_id` = V.

    `order` and `logprobs` are those of the last step that changed a token, or else of its block's first. A temperature
    function gets the share of the block's steps that are done.

    Args:
        steps, times: as in `Ancestral`. Every step is a call, and the last leaves no noise.
        posterior: "duo" or "ddim".
    """

    remasks = True
    starts_from_noise = True

    steps: int | None = None
    _: KW_ONLY
    times: Times | None = None
    posterior: PosteriorName = "duo"

    def __post_init__(self) -> None:
        checks.one_of("posterior", self.posterior, *get_args(PosteriorName))
        object.__setattr__(self, "times", checked_times(self, self.steps, self.times))

    def init(self, state: State, blocks: Blocks) -> Tensor:
        """Each step's time, its share of the block's steps, and the noise rates before and after it."""
        _start_from_noise(state, blocks)
        grid = Grid(state.schedule, blocks, self.steps, self.times)
        state.timetable = Timetable.of_lengths(blocks.by_block(grid.steps))
        step, steps = grid.every_step()
        return grid.table(
            grid.time(step, steps), step.double() / steps, grid.rate(step, steps), grid.rate(step + 1, steps)
        )

    def query(self, state: State) -> Query:
        """Most tokens stay whatever the network says. A block's first step gives each its log-probability."""
        t, done, rate_t, rate_s = state.of_step(state.carry)[..., None].unbind(1)
        coins = state.uniforms(state.window, 3 * state.clock + 1)
        may_move = coins < Posterior(rate_t, rate_s, state.mask_id).move_chance()
        return Query(state.window.where(may_move | (done == 0), -1), t[:, 0].float(), done[:, 0])

    def update(self, state: State, logits: Logits) -> None:
        _check_vocabulary(state, logits)
        positions = logits.positions
        _, done, rate_t, rate_s = state.of_step(state.carry)[..., None].unbind(1)
        before = state.tokens_at(positions)
        dice = Dice(*(state.uniforms(positions, 3 * state.clock + number) for number in (1, 2, 3)))
        tokens = Posterior(rate_t, rate_s, state.mask_id).denoise(logits.runner, before, self.posterior, dice)
        logits.write((done == 0) | (tokens != before), tokens)


@dataclass(frozen=True)
class EntropyBound(Sampler):
    """The steps of `entropy_bound_step`, from uniform ids. Mark the positions to generate with `mask_id` = V.

    A block becomes the argmax of its last call, which `order` and `logprobs` describe. A temperature function gets the
    share of `block_steps` that are done: DiffusionGemma's is `lambda done: 0.8 - 0.4 * done`.

    Args:
        block_steps: the most calls for each block.
        entropy_bound: in order of rising entropy, a draw is kept while the entropies before it sum to at most this.
        stop_entropy: a block ends early once its argmax repeats and its mean entropy is below this.
    """

    remasks = True
    starts_from_noise = True

    block_steps: int = 48
    _: KW_ONLY
    entropy_bound: float = 0.1
    stop_entropy: float = 0.005

    def __post_init__(self) -> None:
        checks.integer("block_steps", self.block_steps, 1, MAX_STEPS)
        checks.number("entropy_bound", self.entropy_bound, 0)
        checks.number("stop_entropy", self.stop_entropy, 0)

    def init(self, state: State, blocks: Blocks) -> Tensor:
        """The argmax of the step before, at each position of the window."""
        _start_from_noise(state, blocks)
        return torch.full_like(state.window, -1)

    def query(self, state: State) -> Query:
        done = state.block_step.double() / self.block_steps
        return Query(state.window, (1 - done).float(), done)

    def update(self, state: State, logits: Logits) -> Tensor:
        _check_vocabulary(state, logits)
        positions = logits.positions
        argmax, is_certain = self._look(logits)
        ends = (is_certain & (argmax == state.carry).all(1)) | (state.block_step + 1 == self.block_steps)
        is_final = ends[:, None].expand_as(positions)
        noise = _uniform_ids(state, positions, state.clock + 1)
        tokens, _ = accept_or_renoise(logits.only(~is_final), float(self.entropy_bound), noise)
        logits.write(is_final, argmax)
        state.write(positions.where(tokens >= 0, -1), tokens)
        state.carry = argmax.masked_fill(is_final, -1)
        return ends

    def _look(self, logits: Logits) -> tuple[Tensor, Tensor]:
        """Each position's argmax, and whether each sequence's mean entropy is low enough to stop."""
        shape = logits.positions.shape

        def excess(drawn: Drawn) -> Tensor:
            return drawn.stats.entropy.view(shape).nanmean(1) - self.stop_entropy

        def is_close(drawn: Drawn) -> Tensor:
            return (excess(drawn).abs() < TOO_CLOSE * self.stop_entropy)[:, None].expand(shape).flatten()

        drawn = logits.runner.draw_settled(Request(logits.kind(Scores.FILTERED)), is_close)
        return drawn.stats.argmax.nan_to_num(-1).long().view(shape), excess(drawn) < 0
