"""`generate` with the sequences, or the states of each model call, shared among ranks."""

import copy
import dataclasses
import functools
import inspect
import numbers
from typing import Any, Literal, cast

import torch
import torch.distributed as dist
from torch import Tensor

from mdm_kernels._constraints.constraint import Constraint
from mdm_kernels._core import checks
from mdm_kernels._core.devices import CPU
from mdm_kernels._core.options import DrawOptions
from mdm_kernels._decode import trees
from mdm_kernels._decode.draws import batch_settings, sequence_seeds
from mdm_kernels._decode.inputs import Sequences, as_batch, has_a_row_each
from mdm_kernels._decode.model import Denoiser, checked_network
from mdm_kernels._decode.processing import At, needs_pytorch
from mdm_kernels._decode.record import Generation, History
from mdm_kernels._decode.stopping import checked_stop
from mdm_kernels._run import Run
from mdm_kernels.distributed._ranks import Ranks, describe, digest, require_equal
from mdm_kernels.distributed._states import SharedDenoiser
from mdm_kernels.schedules import Schedule

#: Every keyword of `generate` that can change a result, with its default.
_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(Run).parameters.items()
    if parameter.kind == parameter.KEYWORD_ONLY and name not in ("callback", "progress")
}


def _description(value: object) -> object:
    """A frozen dataclass, such as a sampler of ours, is its fields. Other objects may hold a rank's own state."""
    if isinstance(value, Tensor):
        return value.item() if value.dim() == 0 else digest(value)
    if isinstance(value, Constraint):
        return [digest(torch.from_numpy(part.copy())) for part in value.table]
    if isinstance(value, list | tuple):
        return [_description(item) for item in value]
    if isinstance(value, dict):
        return {name: _description(item) for name, item in value.items()}
    if isinstance(value, numbers.Number | str | range | torch.dtype | None):
        return value
    if inspect.isfunction(value):
        return value.__qualname__
    if dataclasses.is_dataclass(value) and getattr(value, "__dataclass_params__").frozen:  # noqa: B009
        fields = {field.name: _description(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return type(value).__name__, fields
    return type(value).__name__


def _schedule_description(schedule: Schedule) -> str:
    """By what it does, since its parameters may be anywhere. The digits leave room for another processor's rounding."""
    times = torch.linspace(0, 1, 5, dtype=torch.float64, device=CPU)
    rates = ", ".join(f"{rate:.10g}" for rate in schedule.mask_rate(times).tolist())
    return f"{type(schedule).__name__} with mask rates {rates} from t = 0 to 1"


def _temperature_description(draw: DrawOptions) -> list[str] | None:
    function: object = draw.get("temperature")
    return [f"{float(function(share)):.10g}" for share in (0.0, 0.25, 0.5, 0.75)] if callable(function) else None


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
    """One run of all the sequences, which is never stepped. Each batch is taken from a copy of it."""

    x: Tensor
    seeds: Tensor

    def __init__(self, denoiser: Denoiser, x: Sequences, options: dict[str, Any]) -> None:
        self.denoiser = denoiser
        self.options = options
        self._given = x
        self._first = 0  # The number of the first sequence of the batch under way.

    def check(self, batch_size: int | None, split: str) -> tuple[dict[str, object], Tensor]:
        """What the ranks must agree on, and the seed that a single call would give each sequence."""
        self.options["stop"] = checked_stop(self.options.get("stop"), -1)  # These two may be iterators.
        self.options["exclude"] = checks.token_ids("exclude", self.options.get("exclude"))
        options = _DEFAULTS | self.options
        _check_split(split, options)
        network = checked_network(
            self.denoiser, options["mask_id"], options["pad_id"], 0.0, options["shift_logits"], options["schedule"]
        )
        self.x = as_batch(self._given, network.pad_id)
        draw = cast(DrawOptions, {name: options[name] for name in options if name in DrawOptions.__annotations__})
        settings = batch_settings(draw, self.x.shape, self.x.device)
        description = {
            "x": digest(self.x),
            "split": split,
            "batch_size": None if batch_size is None else checks.integer("batch_size", batch_size, 1),
            **{name: _description(options[name]) for name in _DEFAULTS},
            "schedule": _schedule_description(network.schedule),
            "shift_logits": network.shift_logits,
            **describe(settings, draw),
            "a temperature function": _temperature_description(draw),
        }
        return description, sequence_seeds(settings, len(self.x))

    @functools.cached_property
    def _whole(self) -> Run:
        options: dict[str, Any] = {**self.options, "seed": self.seeds.to(self.x.device), "generator": None}
        if callable(process := options.get("process")) and needs_pytorch(process):
            options["process"] = self._process_in_all
        return Run(self.denoiser, self._given, **options)

    def _process_in_all(self, rows: Tensor, at: At) -> Tensor:
        """Number the sequences as in the whole of x. Those of other batches are shown as they were at the start."""
        tokens = self.x.to(rows.device, copy=True)
        generated = tokens == self.options["mask_id"]
        tokens[self._first : self._first + len(at.tokens)] = at.tokens
        result: Tensor = self.options["process"](
            rows, At(at.sequence + self._first, at.position, at.call, tokens, generated)
        )
        return result

    def run(self, batch: range) -> Generation:
        """On the CPU, and with only the part of its record that another rank cannot make for itself."""
        run = copy.copy(self._whole)
        run.take(batch)
        self._first = batch.start
        try:
            result = run.finish()
        except ValueError as error:
            if batch.start and type(error) is ValueError:  # Its message counts sequences from the start of the batch.
                raise ValueError(f"in the batch that starts at sequence {batch.start}, {error}") from error
            raise
        record: Any = result.record
        part = Generation(*trees.map_tensors(Tensor.cpu, result[:3]), result.nfe)
        part.record = record._replace(inputs=None, draws=None, options=None, keywords=None)
        part.record = part.record._replace(
            tokens=record.tokens.cpu(), order=record.order.cpu(), history=record.history.tabulated()
        )
        return part

    def joined(self, parts: list[Generation]) -> Generation:
        generation = trees.map_tensors(lambda values: values.to(self.x.device), trees.join(*parts))
        generation = generation._replace(nfe=max(part.nfe for part in parts))
        records: list[Any] = [part.record for part in parts]
        tokens, order, table = trees.join(*((one.tokens, one.order, one.history) for one in records))
        record: Any = self._whole.result().record
        generation.record = record._replace(
            tokens=tokens,
            order=order,
            history=History(table, []),
            options={**record.options, "process": self.options.get("process")},
            obstacle=next((one.obstacle for one in records if one.obstacle), None),
        )
        return generation


def _batches(count: int, size: int) -> list[range]:
    size = max(1, size)
    return [range(start, min(start + size, count)) for start in range(0, max(1, count), size)]


def _split_sequences(ranks: Ranks, job: _Job, size: int | None) -> list[Generation]:
    batches = _batches(len(job.x), size or -(-len(job.x) // ranks.size))
    shares = ranks.gather(lambda: [job.run(batch) for batch in batches[ranks.rank :: ranks.size]])
    return [shares[number % ranks.size][number // ranks.size] for number in range(len(batches))]


def _split_states(ranks: Ranks, job: _Job, size: int | None) -> list[Generation]:
    keywords = job.options.get("model_kwargs") or {}
    common = {name for name, value in keywords.items() if not has_a_row_each(value, len(job.x))}
    shared = job.denoiser = SharedDenoiser(job.denoiser, ranks, job.x.device, job.options.get("cache"), common)
    return [shared.run(functools.partial(job.run, batch)) for batch in _batches(len(job.x), size or len(job.x))]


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
    ranks = Ranks(group)
    job = _Job(denoiser, x, {**options, "mask_id": mask_id})
    descriptions, seeds = zip(*ranks.gather(lambda: job.check(batch_size, split)), strict=True)
    require_equal(descriptions)
    job.seeds = seeds[0]
    if ranks.rank:
        job.options.pop("progress", None)
    decode = _split_states if split == "states" and ranks.size > 1 else _split_sequences
    return job.joined(decode(ranks, job, batch_size))
