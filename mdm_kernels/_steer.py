"""`steer`: sequential Monte Carlo over runs, towards a reward and a constraint."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import checks, devices
from mdm_kernels._decode.blocks import Array
from mdm_kernels._decode.constrained import Outlook
from mdm_kernels._decode.guides import Constraints
from mdm_kernels._decode.inputs import Sequences
from mdm_kernels._decode.model import Denoiser
from mdm_kernels._decode.record import Generation
from mdm_kernels._run import Run
from mdm_kernels.samplers import Ancestral, FirstHitting

Reward = Callable[[Tensor], Any]

_FIRST_INDEX = 3 * 2**30  # Of a sequence's uniforms. No sampler gets this far.


class _Particles:
    """Sequence b of a run gets the particles b P to (b + 1) P - 1."""

    def __init__(self, run: Run, particles: int) -> None:
        self._run = run
        self._particles = particles
        self._is_stuck = np.zeros(len(run.finished) * particles, dtype=bool)

    @property
    def _finished(self) -> Array:
        return devices.download(self._run.finished)

    def steered(self, reward: Reward | None, resample_below: float) -> Generation:
        run, particles = self._run, self._particles
        count = len(run.finished)
        setup = run.batch.setup
        is_blind = type(setup.sampler) in (FirstHitting, Ancestral)
        if any(run.batch.guides) and not is_blind:
            raise ValueError(
                "steer can weigh a constrained run only if its order ignores the logits and it never remasks: "
                "use FirstHitting(steps) or Ancestral(steps)"
            )
        least_ess = np.full(count, float(particles))
        if run.done:
            return _with_ess(run.result(), least_ess)
        outlooks: list[Outlook] = []
        run.batch.setup = setup._replace(watch=outlooks.append)
        run.take(np.arange(count).repeat(particles).tolist())
        self._fork(np.arange(count * particles))
        log_weights = np.zeros(count * particles)
        potentials = np.zeros_like(log_weights)  # What each weight holds in advance, and gives back at the next step.

        while not run.done:
            running = ~self._finished
            run.step()
            guess, (log_z_before, log_z_after) = outlooks.pop()
            self._check_errors(log_z_before)
            log_weights[running] += (log_z_before - potentials)[running]
            running &= log_weights > -np.inf
            potentials[running] = log_z_after[running]
            if reward is not None and running.any():
                rewards = self._rewards(reward, guess, running)
                rewards[(rewards == -np.inf) & ~self._finished[running]] = 0  # A guess must not rule a particle out.
                rewards *= self._trust()[running]
                log_weights[running] += rewards
                potentials[running] += rewards

            weights = self._weights(log_weights)
            ess = 1 / (weights**2).sum(1)
            least_ess = least_ess.clip(max=ess)
            is_due = (ess < resample_below * particles) & ~self._finished.reshape(count, -1).all(1)
            if is_due.any():
                due = is_due.repeat(particles)
                index = np.where(due, self._resampled(weights, particles), np.arange(len(due)))
                log_weights[due] = 0
                potentials = potentials[index]
                self._fork(index)
        return _with_ess(run.result().take(self._resampled(self._weights(log_weights), 1).tolist()), least_ess)

    def _check_errors(self, log_z: Array) -> None:
        """A particle that the logits leave no way to meet the constraint only loses its weight."""
        self._is_stuck |= log_z == -np.inf
        for particle, cause in self._run.errors.items():
            if not self._is_stuck[particle]:
                raise ValueError(cause.replace(f"sequence {particle}", f"sequence {particle // self._particles}"))

    def _uniforms(self, index: Array) -> Array:
        state = self._run.batch.state
        indices = devices.upload(_FIRST_INDEX + index, state.key.device)
        return devices.download(state.uniforms(torch.zeros_like(indices[:, None]), indices))[:, 0]

    def _fork(self, index: Array) -> None:
        seeds = self._uniforms(1 + np.arange(len(index)) % self._particles) * 2**53
        self._is_stuck = self._is_stuck[index]
        self._run.take(torch.from_numpy(index), torch.from_numpy(seeds.astype(np.int64)))

    def _rewards(self, reward: Reward, guess: Array, running: Array) -> Array:
        batch = self._run.batch
        network = batch.setup.network
        tokens = devices.upload(guess, batch.state.tokens.device)
        tokens = batch.state.tokens.where(devices.upload(self._finished[:, None], tokens.device), tokens)
        guessed = dataclasses.replace(batch, state=batch.state.replaced({"tokens": tokens}))
        shown = guessed.shown(tokens, network.pad_id)[devices.upload(np.flatnonzero(running), batch.inputs.device)]
        values = torch.as_tensor(reward(shown.masked_fill(shown == network.mask_id, network.pad_id))).cpu().double()
        rewards = devices.download(checks.shaped("the result of reward", values, [len(shown)])).copy()
        if len(invalid := np.flatnonzero(~(rewards < np.inf))):
            sequence = np.flatnonzero(running)[invalid[0]] // self._particles
            raise ValueError(f"reward gave {rewards[invalid[0]]} for a particle of sequence {sequence}")
        return rewards

    def _trust(self) -> Array:
        """A guess is mostly noise at first, so it counts by the share of the masks that are revealed."""
        state = self._run.batch.state
        masked = devices.download((state.tokens == state.mask_id).sum(1) / (state.rank >= 0).sum(1))
        return np.where(self._finished, 1, 1 - masked)

    def _weights(self, log_weights: Array) -> Array:
        """[B, P], with rows that sum to 1."""
        by_sequence = log_weights.reshape(-1, self._particles)
        top = by_sequence.max(1, keepdims=True)
        if (top == -np.inf).any():
            raise ValueError(f"every particle of sequence {top.argmin()} has a reward or a chance of -inf")
        weights = np.exp(by_sequence - top)
        return weights / weights.sum(1, keepdims=True)

    def _resampled(self, weights: Array, count: int) -> Array:
        """Systematic resampling: `count` particles of each sequence, at equal steps from one uniform."""
        offsets = self._uniforms(np.zeros(weights.size, dtype=np.int64))[:: self._particles, None]
        sums = weights.cumsum(1)
        reached = np.ceil(sums / sums[:, -1:] * count - offsets).astype(np.int64)
        return np.arange(weights.size).repeat(np.diff(reached, axis=1, prepend=0).ravel())


def _with_ess(generation: Generation, ess: Array) -> Generation:
    generation.ess = devices.delivered(torch.from_numpy(ess), generation.tokens.device)
    return generation


@torch.no_grad()
def steer(
    denoiser: Denoiser,
    x: Sequences,
    *,
    mask_id: int,
    reward: Reward | None = None,
    constraint: Constraints = None,
    particles: int = 8,
    resample_below: float = 0.5,
    **options: Any,
) -> Generation:
    """Run `particles` copies of each sequence of x, favour the better ones on the way, and return one for each.

    With more particles, the result's distribution tends to that of the plain run, times exp(reward), given the
    constraint. Its `ess` [B] is the lowest effective sample size that each sequence had, from 1 to `particles`.

    Args:
        reward: `tokens [n, L] -> [n]`, which may be -inf. On the way, it gets each block's masks filled in with that
            step's draws, and padding in place of later blocks.
        constraint: as for `Run`. It needs `FirstHitting` or `Ancestral` in their plain forms.
        resample_below: a sequence is resampled when its effective sample size falls below this share of `particles`.
        **options: those of `Run`, except `lookahead` and `graph`.
    """
    checks.integer("particles", particles, 1)
    checks.number("resample_below", resample_below, 0, 1)
    if reward is not None and not callable(reward):
        raise TypeError(f"reward must be callable, got {type(reward).__name__}")
    if options.get("lookahead", 1) != 1 or options.get("graph"):
        raise ValueError(
            "steer weighs its particles on the host after each step, so it contradicts lookahead and graph"
        )
    run = Run(denoiser, x, mask_id=mask_id, constraint=constraint, **options)
    return _Particles(run, particles).steered(reward, resample_below)
