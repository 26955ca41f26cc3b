"""`Run`: a batch of sequences that is decoded one model call at a time. `generate` steps one to its end."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Unpack

from mdm_kernels import _extras
from mdm_kernels._core import checks, devices, rules
from mdm_kernels._core.options import DrawOptions, seed_shape
from mdm_kernels._decode import trees
from mdm_kernels._decode.batch import Batch, Setup
from mdm_kernels._decode.blocks import Array, BlockAlign, BlockLength, checked_block_rule
from mdm_kernels._decode.graph import Graph
from mdm_kernels._decode.guides import Constraints
from mdm_kernels._decode.inputs import Keywords, Sequences
from mdm_kernels._decode.lookahead import Lookahead
from mdm_kernels._decode.model import Denoiser, checked_network
from mdm_kernels._decode.processing import Process, needs_pytorch
from mdm_kernels._decode.record import Generation, Step
from mdm_kernels._decode.sampler import Sampler
from mdm_kernels._decode.step import Stepper
from mdm_kernels._decode.stopping import checked_stop
from mdm_kernels._decode.width import Width
from mdm_kernels.samplers import FirstHitting
from mdm_kernels.schedules import Schedule

#: The options that may differ among the sequences of a run, and for each how many dimensions one sequence's has.
_OWN_DRAWS = {"temperature": 0, "top_k": 0, "top_p": 0, "min_p": 0, "allowed": 2, "bias": 2}
_OWN_OPTIONS = (*_OWN_DRAWS, "seed", "stop", "constraint", "model_kwargs", "uncond_kwargs")


class Run:
    """Decodes a batch one model call at a time. Between calls, sequences can be dropped, copied or added.

    Args:
        denoiser: `(x [b, L], t [b]) -> logits [b, L, V]`, called on the unfinished sequences only, with float32 t and
            no dropout. If it has `logits_at(x, t, positions) -> [b, count, V]`, that is called instead. Its `facts`,
            if it has any, give the defaults of `schedule`, the blocks and `shift_logits`.
        x: tokens [B, L], or a list of sequences of any lengths, which is padded on the right with `pad_id`. Masks are
            filled in. The other tokens are a prompt, or the text around a gap, and never change.
        mask_id: the id of the mask, which is never drawn. It may be V.
        sampler: `FirstHitting`, `Ancestral`, `Confidence`, another from `samplers`, or your own.
        schedule: turns mask rates into the times that the denoiser is given. By default `Linear()`.
        block_length: decode each sequence's masks from left to right, this many at a time. Blocks share the sampler's
            steps, and each gets at least one. None is a single block, and so is "auto" unless the denoiser is
            block-causal.
        block_align: with "absolute", a block is the masks among positions [k n, (k + 1) n), not counting padding, as
            block-causal models need. With "masks" it is the next n masks.
        stop: once one of these ids is generated with no mask before it, the rest of its gap becomes `pad_id`, with an
            `order` of -1. A sequence ends with its last gap. Its other tokens are those of the run without `stop`, so
            a sampler that remasks first finishes the block.
        constraint: a `Constraint`, or a list with one or None for each sequence. It reads a sequence from its first
            mask to its last, and the result always meets it. A `stop` id may end a match early. A step is a host sync.
        process: `(rows [n, V], at) -> rows`, on float64 copies of the needed rows, after guidance and the bias. See
            `At` and `Penalty`. It may get a step's rows in parts and more than once, so it should keep no state.
        cache: None uses the denoiser's exact cache if it has one, True insists, and False never does. A name asks for
            an approximate one.
        lookahead: run up to this many states of each sequence in a model call: the true one, and drafts of the next.
            The result is the same in fewer calls, each with that many times the arithmetic. At most 64. "auto" times
            the denoiser and picks the number. Drafts are right far more often with method="gumbel".
        graph: capture a step, with its model call, in a CUDA graph, and replay that. The denoiser must have no host
            sync, and gets finished sequences too. No cache is used.
        guidance: classifier-free guidance: logits = cond + guidance * (cond - uncond), where the unconditional pass, in
            the same call, has the given tokens masked.
        model_kwargs: keywords for the denoiser. A tensor whose first dimension is B follows its sequence.
        uncond_kwargs: replaces such tensors in guidance's unconditional pass.
        shift_logits: each position takes the logits of the one before it, as in Dream. The first keeps its own.
        pad_id: marks padding, as does any negative id. The denoiser must ignore it.
        scores: the distribution that `logprobs` refers to; see `sample_scored`.
        callback: gets a `Step` after each model call.
        progress: show a progress bar, which needs tqdm.
        **draw: see `DrawOptions`. With a seed for each sequence, [B], a sequence is the same alone as in any batch.
            `temperature` may be a function of the share of a sequence's masks that are revealed, from 0 to 1.

    >>> run = Run(lambda x, t: torch.tensor([0.0, 50.0]).expand(*x.shape, 2), [[0, 2, 2]], mask_id=2)
    >>> while not run.done:
    ...     run.step()
    >>> run.result().tokens
    tensor([[0, 1, 1]])
    """

    nfe: int
    """The number of model calls so far."""
    done: bool
    """Whether every sequence is finished."""
    batch: Batch  # For `steer`, and not for users.
    _finished: Array
    _engine: Stepper | Lookahead | None
    _graph: Graph | None

    @torch.no_grad()
    def __init__(
        self,
        denoiser: Denoiser,
        x: Sequences,
        *,
        mask_id: int,
        sampler: Sampler = FirstHitting(),
        schedule: Schedule | None = None,
        block_length: BlockLength = "auto",
        block_align: BlockAlign = None,
        stop: Iterable[int] | Tensor = (),
        constraint: Constraints = None,
        process: Process | None = None,
        cache: bool | str | None = None,
        lookahead: int | Literal["auto"] = 1,
        graph: bool = False,
        guidance: float = 0.0,
        model_kwargs: Keywords = None,
        uncond_kwargs: Keywords = None,
        shift_logits: bool | None = None,
        pad_id: int = -1,
        scores: Literal["processed", "raw"] = "processed",
        callback: Callable[[Step], object] | None = None,
        progress: bool = False,
        **draw: Unpack[DrawOptions],
    ) -> None:
        network = checked_network(denoiser, mask_id, pad_id, guidance, shift_logits, schedule)
        if not isinstance(sampler, Sampler):
            raise TypeError(f"sampler must be a Sampler, such as mdm_kernels.FirstHitting(), got {sampler!r}")
        for name, function in (("callback", callback), ("process", process)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be callable, got {type(function).__name__}")
        if "steps" in draw:
            raise TypeError("steps belongs to the sampler, as in sampler=mdm_kernels.FirstHitting(steps)")
        self._width = Width(lookahead)
        if isinstance(cache, str):
            if self._width.current > 1:
                raise ValueError(f"lookahead gives exact tokens, so it contradicts the approximate cache={cache!r}")
            self._width = Width(1)
        setup = Setup(
            network=network,
            sampler=sampler,
            block_rule=checked_block_rule(block_length, block_align, network.facts),
            scores=rules.score_kind(scores),
            process=process,
            cache=False if graph and cache is None else cache,
        )
        self._options: dict[str, Any] = {**draw, "model_kwargs": model_kwargs, "uncond_kwargs": uncond_kwargs}
        self._options["constraint"] = constraint
        self._options["stop"] = checked_stop(stop, network.mask_id)
        self._options["exclude"] = checks.token_ids("exclude", draw.get("exclude"))  # It may be an iterator.
        self._callback = callback
        self._has_graph = bool(graph)
        self._may_fail_midway = needs_pytorch(process)  # It is called between the writes of a step.
        self.nfe = 0
        self._use(Batch.start(setup, x, self._options))
        if self.done:
            self.batch.model()  # There will be no first step to check the cache.
        self._count = len(self._finished)  # Of all the sequences that have come.
        self._tqdm = _extras.require("tqdm.auto", "models").tqdm if progress else None
        self._bar: Any = None

    @property
    def tokens(self) -> Tensor:
        """A copy of the tokens now, int64 [B, L]."""
        return self.batch.shown(self.batch.state.tokens, self.batch.setup.network.pad_id)

    @property
    def finished(self) -> Tensor:
        """bool [B]."""
        return devices.upload(self._finished.copy(), self.batch.inputs.device)

    @property
    def remasks(self) -> bool:
        """Whether a later step may change a token that has been written."""
        return self.batch.setup.sampler.remasks

    @property
    def errors(self) -> dict[int, str]:
        """The sequences that an invalid row has ended, each with the cause. On a GPU this is a host sync."""
        return self.batch.all_errors()

    def result(self) -> Generation:
        """The generation so far. It does not change when the run goes on."""
        return self.batch.generation(self.nfe)

    def step(self) -> None:
        """Make one model call, unless the run is done. If the denoiser or a `process` raises, it can be made again."""
        if torch.is_grad_enabled():
            with torch.no_grad():
                return self.step()
        if self.done:
            return
        batch = self.batch
        engine = self._engine or self._start_engine()
        before = batch.state.copy() if self._may_fail_midway else batch.state
        try:
            if self._graph is None:
                may_have_finished = engine.step(batch.state, batch.history.steps)
            else:
                batch.state = self._graph.step(batch.state, batch.history.steps)
                may_have_finished = True
        except BaseException:
            batch.state = before.replaced({"drafts": None})
            self._engine = None
            raise
        self.nfe += 1
        if may_have_finished:
            self._finished = engine.finished(batch.state, self.nfe)
            self.done = bool(self._finished.all())
        if self._callback is not None or self._tqdm is not None:
            self._report()

    @torch.no_grad()
    def finish(self) -> Generation:
        """Step until the run is done, and return the result. An invalid row raises `ValueError`."""
        while not self.done and not self.batch.errors:
            self.step()
        if errors := self.errors:
            raise ValueError(next(iter(errors.values())))
        return self.result()

    @torch.no_grad()
    def take(self, index: Tensor | Sequence[int], seed: Tensor | Sequence[int] | None = None) -> None:
        """Keep these sequences, in this order, with their records and their rows of the cache.

        Args:
            index: sequence numbers, which may repeat, or a bool for each sequence.
            seed: one for each sequence that is kept, which gets new noise from it. Without, copies share their future.
        """
        self._use(self.batch.taken(trees.checked_index(index, len(self._finished)), seed))

    @torch.no_grad()
    def add(self, x: Sequences, **options: Any) -> None:
        """New sequences join at the end of the batch, at their own step 0. Shorter ones are padded on the right.

        Args:
            x: as for the run, of any length.
            **options: their own `seed`, `temperature`, `top_k`, `top_p`, `min_p`, `allowed`, `bias`, `stop`,
                `constraint`, `model_kwargs` and `uncond_kwargs`. Those that are left out are the run's. Under the run's
                single seed, they get the noise that they would have got as its next sequences.
        """
        new = Batch.start(self.batch.setup, x, self._inherited(options), 0 if "seed" in options else self._count)
        self._use(self.batch.joined(new))
        self._count += len(new.inputs.tokens)

    def _inherited(self, options: dict[str, Any]) -> dict[str, Any]:
        if unknown := set(options) - set(_OWN_OPTIONS):
            raise TypeError(f"all sequences of a run share {min(unknown)}: add takes {', '.join(_OWN_OPTIONS)}")
        for name, dimensions in _OWN_DRAWS.items():
            shape = np.shape(self._options.get(name, 0))
            if name not in options and len(shape) > dimensions and shape[0] > 1:
                raise ValueError(f"each sequence of this run has its own {name}, so add needs {name} too")
        if "constraint" not in options and isinstance(self._options["constraint"], list | tuple):
            raise ValueError("each sequence of this run has its own constraint, so add needs constraint too")
        run_seed = None if seed_shape({"seed": self._options.get("seed")}) else self._options.get("seed")
        inherited = {**self._options, "seed": run_seed, "model_kwargs": None, **options}
        if inherited["seed"] is not None:
            inherited["generator"] = None
        return {**inherited, "stop": checked_stop(inherited["stop"], self.batch.setup.network.mask_id)}

    def _use(self, batch: Batch) -> None:
        if self._has_graph:
            self._check_capture(batch)
        self.batch = batch
        self._engine = None
        self._finished = devices.download(batch.state.finished).copy()
        self.done = bool(self._finished.all())

    def _start_engine(self) -> Stepper | Lookahead:
        is_plain = self._width.current == 1 and not self._width.is_auto
        stepper = Stepper(self.batch, self._finished, self.nfe, has_graph=self._has_graph, has_lookahead=not is_plain)
        self._engine = (
            stepper if is_plain else Lookahead(stepper, self._width, None if self._has_graph else self._finished)
        )
        self._graph = Graph(self._engine.step) if self._has_graph else None
        return self._engine

    def _check_capture(self, batch: Batch) -> None:
        obstacles = {
            f"x on {batch.inputs.device} with its backend": batch.state.backend.runs_on_host,
            "a cache": batch.setup.cache is not False,
            "a constraint": any(batch.guides),
            "check=True": batch.draws.common.check,
            "lookahead='auto'": self._width.is_auto,
            "a temperature function": batch.draws.has_temperature_function,
            "a process function other than Penalty": needs_pytorch(batch.setup.process),
            "this sampler's options": batch.setup.sampler.needs_host,
        }
        if found := [name for name, is_there in obstacles.items() if is_there]:
            raise ValueError(f"graph=True contradicts {found[0]}, which needs the host in each step")

    def _report(self) -> None:
        tokens = self.tokens
        mask_id = self.batch.setup.network.mask_id
        total = int((self.batch.inputs.tokens == mask_id).sum())
        remaining = int((tokens == mask_id).sum())
        if self._tqdm is not None:
            self._bar = self._tqdm(total=total, unit="token") if self._bar is None else self._bar
            self._bar.total = total
            self._bar.update(total - remaining - self._bar.n)
            if self.done:
                self._bar.close()
                self._bar = None
        if self._callback is not None:
            self._callback(Step(self.nfe - 1, tokens, remaining, total))


def generate(denoiser: Denoiser, x: Sequences, *, mask_id: int, **options: Any) -> Generation:
    """Fill in every mask of x: a `Run`, which lists the options, stepped to its end. An invalid row raises.

    >>> def denoiser(x, t):
    ...     return torch.tensor([0.0, 50.0]).expand(*x.shape, 2)
    >>> generate(denoiser, torch.tensor([[0, 2, 2]]), mask_id=2).tokens
    tensor([[0, 1, 1]])
    """
    generation = Run(denoiser, x, mask_id=mask_id, **options).finish()
    if masks_left := int((generation.tokens == mask_id).sum()):
        raise RuntimeError(f"the sampler ended its last block with {masks_left} masks left")
    return generation


generate.__signature__ = inspect.signature(Run).replace(return_annotation=Generation)  # type: ignore[attr-defined]
