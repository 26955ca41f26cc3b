"""`generate` with the sequences, or the states of each model call, shared among ranks."""

import dataclasses
import functools
import inspect
import numbers
from typing import Any, Literal, cast

import torch
import torch.distributed as dist
from torch import Tensor

from mdm_kernels import _generate
from mdm_kernels._core import checks
from mdm_kernels._core.devices import CPU
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.law import NUMBERS
from mdm_kernels._core.limits import MAX_ROWS
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._decode.keys import sequence_seeds
from mdm_kernels._decode.processing import At, Process
from mdm_kernels._generate import Denoiser, Generation, Sequences
from mdm_kernels._ops import step_inputs
from mdm_kernels.distributed._ranks import Ranks, describe, digest, require_equal
from mdm_kernels.distributed._states import SharedDenoiser

#: Every keyword of `generate` that can change a result, with its default.
_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(_generate.generate).parameters.items()
    if parameter.kind == parameter.KEYWORD_ONLY and name not in ("callback", "progress")
}


def _description(value: object) -> object:
    """A frozen dataclass, such as a sampler of ours, is its fields. Other objects may hold a rank's own state."""
    if isinstance(value, Tensor):
        return value.item() if value.dim() == 0 else digest(value)
    if isinstance(value, list | tuple):
        return [_description(item) for item in value]
    if isinstance(value, numbers.Number | str | range | torch.dtype | None):
        return value
    if inspect.isfunction(value):
        return value.__qualname__
    if dataclasses.is_dataclass(value) and getattr(value, "__dataclass_params__").frozen:  # noqa: B009
        fields = {field.name: _description(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return type(value).__name__, fields
    return type(value).__name__


def _schedule_description(schedule: object) -> str:
    """By what it does, since its parameters may be anywhere. The digits leave room for another processor's rounding."""
    times = torch.linspace(0, 1, 5, dtype=torch.float64, device=CPU)
    rates = ", ".join(f"{rate:.10g}" for rate in step_inputs.schedule(schedule).mask_rate(times).tolist())
    return f"{type(schedule).__name__} with mask rates {rates} from t = 0 to 1"


def _temperature_description(draw: DrawOptions) -> list[str] | None:
    schedule = _generate.temperature_schedule(draw)
    return None if schedule is None else [f"{float(schedule(share)):.10g}" for share in (0.0, 0.25, 0.5, 0.75)]


def _check_split(split: str, options: dict[str, Any]) -> None:
    checks.one_of("split", split, "sequences", "states")
    if split == "sequences":
        return
    if isinstance(options["lookahead"], str) and options["lookahead"] == "auto":
        raise ValueError(
            "lookahead='auto' follows each rank's own clock, so it contradicts split='states': "
            "give a number, such as a multiple of the number of ranks"
        )
    if isinstance(options["cache"], str):
        raise ValueError(
            f"the approximate cache={options['cache']!r} depends on the calls that a rank has seen, "
            "so it contradicts split='states'"
        )


class _Job:
    """The arguments of one call, and the decoding of a part of its sequences."""

    x: Tensor
    _settings: Settings

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options

    def check(self, x: Sequences, batch_size: int | None, split: str) -> tuple[dict[str, object], Tensor]:
        """What the ranks must agree on, and the seed that a single call would give each sequence."""
        self.options["stop"] = checks.token_ids("stop", self.options.get("stop"))  # It may be an iterator.
        options = _DEFAULTS | self.options
        _check_split(split, options)
        self.x = _generate.as_batch(x, checks.integer("pad_id", options["pad_id"], -(2**53), 2**53))
        draw = cast(DrawOptions, {name: options[name] for name in options if name in DrawOptions.__annotations__})
        self._settings = _generate.batch_settings(draw, self.x)
        description = {
            "x": digest(self.x),
            "split": split,
            "batch_size": None if batch_size is None else checks.integer("batch_size", batch_size, 1),
            **{name: _description(options[name]) for name in _DEFAULTS},
            "schedule": _schedule_description(options["schedule"]),
            **describe(self._settings, draw),
            "a temperature function": _temperature_description(draw),
        }
        return description, sequence_seeds(self._settings, len(self.x))

    def _options_of(self, batch: slice) -> dict[str, Any]:
        """Those that differ among sequences, and `exclude`, which may have been an iterator that is now spent."""
        law, bias = self._settings.law, self._settings.bias
        options: dict[str, Any] = {
            "exclude": law.exclude,
            "allowed": None if law.allowed is None else law.allowed[batch],
            "bias": None if bias is None else bias[batch],
        }
        if callable(process := self.options.get("process")):
            options["process"] = functools.partial(self._process_in_all, process, batch)
        for field, keyword in NUMBERS.items():
            value = getattr(law, field)
            if isinstance(value, PerRow) and value.rows_per_value < MAX_ROWS:
                options[keyword.name] = self.options[keyword.name][batch]
        return options

    def _process_in_all(self, process: Process, batch: slice, rows: Tensor, at: At) -> Tensor:
        """Number the sequences as in the whole of x. Those of other batches are shown as they were at the start."""
        tokens = self.x.to(rows.device, copy=True)
        generated = tokens == self.options["mask_id"]
        tokens[batch] = at.tokens
        return process(rows, At(at.sequence + batch.start, at.position, at.call, tokens, generated))

    def run(self, denoiser: Denoiser, batch: slice, seeds: Tensor) -> Generation:
        options = {**self.options, **self._options_of(batch), "seed": seeds[batch].to(self.x.device), "generator": None}
        try:
            result = _generate.generate(denoiser, self.x[batch], **options)
        except ValueError as error:
            if batch.start and type(error) is ValueError:  # Its message counts sequences from the start of the batch.
                raise ValueError(f"in the batch that starts at sequence {batch.start}, {error}") from error
            raise
        return Generation(result.tokens.cpu(), result.order.cpu(), result.logprobs.cpu(), result.nfe)


def _batches(count: int, size: int) -> list[slice]:
    size = max(1, size)
    return [slice(start, start + size) for start in range(0, max(1, count), size)]


def _split_sequences(ranks: Ranks, job: _Job, denoiser: Denoiser, size: int | None, seeds: Tensor) -> list[Generation]:
    batches = _batches(len(job.x), size or -(-len(job.x) // ranks.size))
    shares = ranks.gather(lambda: [job.run(denoiser, batch, seeds) for batch in batches[ranks.rank :: ranks.size]])
    return [shares[number % ranks.size][number // ranks.size] for number in range(len(batches))]


def _split_states(ranks: Ranks, job: _Job, denoiser: Denoiser, size: int | None, seeds: Tensor) -> list[Generation]:
    shared = SharedDenoiser(denoiser, ranks, job.x.device, job.options.get("cache"))
    batches = _batches(len(job.x), size or len(job.x))
    return [shared.run(functools.partial(job.run, shared, batch, seeds)) for batch in batches]


def generate(
    denoiser: Denoiser,
    x: Sequences,
    *,
    mask_id: int,
    group: "dist.ProcessGroup | None" = None,
    batch_size: int | None = None,
    split: Literal["sequences", "states"] = "sequences",
    **options: Any,
) -> Generation:
    """`mdm_kernels.generate`, with each rank doing a share of the work. Every rank gets the whole result.

    Call it on every rank with the same arguments. The result is that of one process with the same seed, at any world
    size, and `nfe` is the most calls that any sequence took. An error on one rank is raised on all of them.
    To tell whether ranks agree, a schedule is compared by its mask rates, and a sampler by its fields if it is a frozen
    dataclass, or else by its name.

    Args:
        denoiser: this rank's copy of the model. It must not communicate, since ranks make different numbers of calls.
        x: all the sequences, on this rank's device.
        group: by default the whole world, or this process alone if torch.distributed is not in use.
        batch_size: the sequences in one model call. By default each rank takes its share at once. With a number, the
            batches are the same at any world size, which matters if the model's rounding depends on its batch.
        split: with "states", all ranks decode each batch together, by default the whole of x, and share the states of
            every model call. With a number for `lookahead`, that cuts the time of even a single sequence. Each
            rank keeps its own cache, and runs `process` and `callback` for all of it. If their states come to differ,
            all raise.
        **options: for `mdm_kernels.generate`. Without a seed, rank 0 draws it. `callback` sees this rank's batches,
            and only rank 0 shows `progress`. `process` gets sequences numbered as in x, and in `at.tokens` those of
            other batches are as they were at the start.
    """
    ranks, job = Ranks(group), _Job({**options, "mask_id": mask_id})
    descriptions, seeds = zip(*ranks.gather(lambda: job.check(x, batch_size, split)), strict=True)
    require_equal(descriptions)
    if ranks.rank:
        job.options.pop("progress", None)

    decode = _split_states if split == "states" and ranks.size > 1 else _split_sequences
    parts = decode(ranks, job, denoiser, batch_size, seeds[0])
    tokens, order, logprobs, calls = zip(*parts, strict=True)
    device = job.x.device
    return Generation(
        torch.cat(tokens).to(device), torch.cat(order).to(device), torch.cat(logprobs).to(device), max(calls)
    )
