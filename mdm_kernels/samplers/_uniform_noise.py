"""The ancestral sampler of diffusion with uniform noise, as in Duo and UDLM."""

from dataclasses import KW_ONLY, dataclass
from typing import get_args

from torch import Tensor

from mdm_kernels._core import checks
from mdm_kernels._core.near_ties import TOO_CLOSE
from mdm_kernels._core.uniform import Noised, PosteriorName, move_chance
from mdm_kernels.samplers._grids import Grids, Times, checked_times
from mdm_kernels.samplers._mask_free import check_vocabulary, start_from_noise, uniform_ids
from mdm_kernels.samplers._prediction import Prediction, Stats
from mdm_kernels.samplers._run import Run, Sampler
from mdm_kernels.samplers._walk import Walk, settled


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

    steps: int | None = None
    _: KW_ONLY
    times: Times | None = None
    posterior: PosteriorName = "duo"

    def __post_init__(self) -> None:
        checks.one_of("posterior", self.posterior, *get_args(PosteriorName))
        object.__setattr__(self, "times", checked_times(self, self.steps, self.times))

    def decode(self, run: Run) -> None:
        grids = Grids(run, self.steps, self.times)
        start_from_noise(run)
        walk = Walk(run)
        while walk.slots.any():
            steps = walk.of_block(grids.steps)
            noised = Noised(run.tokens(), *(grids.rate(walk.step + ahead, steps)[:, None] for ahead in (0, 1)))
            coins = run.uniforms(3 * walk.call + 1)
            is_first = (walk.step == 0)[:, None]
            # Most tokens stay whatever the network says. A block's first slot keeps its sequence in the call.
            may_move = coins < move_chance(noised, 0.0, run.mask_id)
            wanted = walk.slots & (may_move | is_first | (run.blocks.rank == 0))
            with run.predict(wanted, grids.time(walk.step, steps), walk.step.double() / steps) as prediction:
                check_vocabulary(run, prediction)
                clean, moves = self._moves(prediction, wanted & may_move, noised, coins)
                to_noise = run.uniforms(3 * walk.call + 2) < noised.rate_s
                tokens = uniform_ids(run, 3 * walk.call + 3).where(to_noise, clean).where(moves, noised.tokens)
                prediction.write(is_first | (tokens != noised.tokens), tokens)
            walk.advance(walk.step + 1 == steps)

    def _moves(self, prediction: Prediction, slots: Tensor, noised: Noised, coins: Tensor) -> tuple[Tensor, Tensor]:
        """The network's draws, and which tokens are replaced."""

        def chance(stats: Stats) -> Tensor:
            own = stats.present_logprob.exp() if self.posterior == "duo" else (stats.tokens == noised.tokens).double()
            return move_chance(noised, own, prediction.vocabulary)

        stats = settled(prediction, slots, "processed", lambda stats: (chance(stats) - coins).abs() < TOO_CLOSE * coins)
        return stats.tokens, slots & (coins < chance(stats))
