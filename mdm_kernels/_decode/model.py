"""Calls a denoiser, with its padding, keywords, guidance, logit shift and cache, for as few rows as it can give."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mdm_kernels._core import checks, devices
from mdm_kernels._core.facts import Facts
from mdm_kernels._core.kernels import Guidance, Rows
from mdm_kernels._decode.blocks import Array
from mdm_kernels._decode.caches import Cache
from mdm_kernels._decode.eval_mode import EvalMode
from mdm_kernels._decode.inputs import Inputs, Keywords, Sequences, as_batch, read_inputs, with_keywords
from mdm_kernels._ops import step_inputs
from mdm_kernels.schedules import Schedule

Denoiser = Callable[..., Tensor]
"""`(x [B, L], t [B]) -> logits [B, L, V]`, for any B. It may also have `logits_at(x, t, positions) -> [B, count, V]`,
`facts` (see `Facts`) and `new_cache` (see docs/guides/caches.md)."""

_NO_FACTS = Facts()


@dataclasses.dataclass(frozen=True)
class Network:
    """A denoiser, and the checked options that say how it is called."""

    denoiser: Denoiser
    facts: Facts
    mask_id: int
    pad_id: int  # The caller's.
    guidance: float
    shift_logits: bool
    schedule: Schedule
    keywords: dict[str, Any] = dataclasses.field(default_factory=dict)  # Those that all sequences share.
    has_dropout: bool = False  # True leaves the denoiser's mode alone, for training.

    @functools.cached_property
    def eval_mode(self) -> EvalMode:
        return EvalMode(None if self.has_dropout else self.denoiser)

    @property
    def own_pad_id(self) -> int:
        return self.pad_id if self.facts.pad_id is None else self.facts.pad_id

    def options(self) -> dict[str, Any]:
        """As the keywords of `generate`."""
        return {"pad_id": self.pad_id, "guidance": self.guidance, "shift_logits": self.shift_logits}

    def with_inputs(self, x: Sequences, keywords: Keywords, uncond: Keywords = None) -> tuple["Network", Inputs]:
        """The network gets the keywords that all sequences share, and the inputs get the others."""
        inputs = read_inputs(x, as_batch(x, self.pad_id), self.pad_id, self.facts)
        inputs, shared = with_keywords(inputs, keywords, uncond)
        return dataclasses.replace(self, keywords=shared), inputs

    def first_tokens(self, inputs: Inputs) -> Tensor:
        """A copy of the tokens, with the padding that the denoiser knows."""
        if self.facts.pad_id is None and self.facts.tokenizer_pad_id is None:
            return inputs.tokens.clone()
        return inputs.tokens.masked_fill(inputs.padding, self.own_pad_id)

    def open_cache(self, kind: object, batch: int, length: int) -> Cache | None:
        with self.eval_mode:
            return Cache.open(self.denoiser, kind, batch * (2 if self.guidance else 1), length)

    def cache_rows(self, sequences: Array, batch: int) -> Array:
        """The row of each of these sequences of a `batch`, and under guidance then those of their twins. -1 stays."""
        return np.append(sequences, np.where(sequences < 0, -1, sequences + batch)) if self.guidance else sequences


def facts_of(denoiser: Denoiser) -> Facts:
    owner = getattr(denoiser, "__self__", denoiser)
    if isinstance(owner, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        owner = owner.module
    facts = getattr(owner, "facts", None)
    return facts if isinstance(facts, Facts) else _NO_FACTS


def checked_network(
    denoiser: Denoiser, mask_id: int, pad_id: int, guidance: float, shift_logits: bool | None, schedule: Schedule | None
) -> Network:
    if not callable(denoiser):
        raise TypeError(f"denoiser must be callable as denoiser(x, t), got {type(denoiser).__name__}")
    facts = facts_of(denoiser)
    network = Network(
        denoiser=denoiser,
        facts=facts,
        mask_id=checks.integer("mask_id", mask_id, 0),
        pad_id=checks.integer("pad_id", pad_id, -(2**53), 2**53),
        guidance=checks.number("guidance", guidance, -1),
        shift_logits=facts.shift_logits if shift_logits is None else bool(shift_logits),
        schedule=step_inputs.schedule(facts.schedule if schedule is None else schedule),
    )
    if network.pad_id == network.mask_id:
        raise ValueError(f"pad_id and mask_id are both {mask_id}, so padding would be filled in")
    return network


class Which(NamedTuple):
    """The sequence that each row of a call is a state of."""

    on_host: Array
    on_device: Tensor


class Model:
    """A network with the inputs of one batch. The denoiser runs on their device, and all else is on `device`."""

    def __init__(self, network: Network, inputs: Inputs, device: torch.device, cache: Cache | None = None) -> None:
        self.network = network
        self.inputs = inputs
        self.cache = cache
        self._checked_form: object = None
        self._must_move = device != inputs.device
        self._logits_at: Any = getattr(network.denoiser, "logits_at", None)
        #: Whether the denoiser computes only the rows that are asked for.
        self.gathers = cache is not None or self._logits_at is not None
        self._numbers = torch.arange(0, device=device)
        self._eval_mode = network.eval_mode if network.eval_mode.modules else None
        if network.guidance:
            self._prompt = devices.upload(inputs.is_text & (inputs.tokens != network.mask_id), device)
        self._columns = devices.upload(_shifted_columns(inputs.padding), device) if network.shift_logits else None

    def rows(self, logits: Tensor, places: Tensor, picks: Tensor | None, bias: Tensor | None) -> Rows:
        """Those that a call gave, for a kernel."""
        scale = self.network.guidance
        guidance = Guidance(logits.shape[0] // 2 * logits.shape[1], scale) if scale else None
        return Rows(logits, places.numel(), places, picks, guidance, bias)

    def __call__(
        self,
        x: Tensor,
        t: Tensor,
        positions: Tensor,
        which: Which | None = None,
        window: Tensor | None = None,
        most: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Run the denoiser on states x [n, L], which it may overwrite, for the rows at `positions` [n, K].

        `which` is None for one state of each sequence. `window` holds the positions of each state's block, for a cache.
        No state has more than `most` positions that are not -1.

        Returns:
            The logits, with the unconditional half last under guidance, and [n, K]: the row for each position, as if
            the logits were [-1, V]. That is None if each position's row lies at its place in x.
        """
        if self.gathers:
            asked, picks = self._packed(positions, most)
            if self.cache is not None:  # In place of -1 it gets a position that does not widen its span.
                asked = asked.where(asked >= 0, (asked if window is None else window)[:, :1])
            return self._run(x, t, self._column_of(asked, which), which, window), picks
        logits = self._run(x, t, None, which, None)
        if which is None and self._columns is None:
            return logits, None
        return logits, self._column_of(positions, which) + self._first_rows(len(x), x.shape[1])

    def _first_rows(self, count: int, width: int) -> Tensor:
        return self._counting(count * width)[::width, None]

    def _counting(self, size: int) -> Tensor:
        if len(self._numbers) < size:
            self._numbers = torch.arange(size, device=self._numbers.device)
        return self._numbers[:size]

    def _packed(self, positions: Tensor, most: int | None) -> tuple[Tensor, Tensor]:
        """`positions` in as few columns as are known to hold them, and the row that each then gets."""
        count, width = positions.shape
        if most is None and width > 1 and devices.can_look_at(positions):
            most = max(1, int((positions.numpy() >= 0).sum(1).max()))
        if most is None or most >= width:
            return positions, self._counting(count * width).view(count, width)
        asked = positions.sort().values[:, -most:].contiguous()
        return asked, torch.searchsorted(asked, positions.contiguous()) + self._first_rows(count, most)

    def _column_of(self, positions: Tensor, which: Which | None) -> Tensor:
        """Where each position's logits lie. -1 gets a column too."""
        positions = positions.clamp(min=0)
        return positions if self._columns is None else _rows_of(self._columns, which).gather(1, positions)

    def _run(self, x: Tensor, t: Tensor, columns: Tensor | None, which: Which | None, window: Tensor | None) -> Tensor:
        network = self.network
        name, function, arguments = "the denoiser's output", network.denoiser, [x, t]
        if columns is not None:
            name, function, arguments = "the output of logits_at", self._logits_at, [x, t, columns]
            if self.cache is not None:
                name, function = "the output of the cache", self._cache_for(which)
                arguments.append(columns if window is None else self._with_shifted(window, which))
        if network.guidance:
            twins = [x.masked_fill(_rows_of(self._prompt, which), network.mask_id), *arguments[1:]]
            arguments = [torch.cat(pair) for pair in zip(arguments, twins, strict=True)]
        if self._must_move:
            arguments = [argument.to(self.inputs.device) for argument in arguments]
        keywords = self._keywords(which) if self.inputs.keywords else network.keywords
        try:
            if self._eval_mode is None:
                logits = function(*arguments, **keywords)
            else:
                with self._eval_mode:
                    logits = function(*arguments, **keywords)
        except IndexError as error:
            self._explain(error, x)
            raise
        return self._checked(name, arguments[0 if columns is None else 2].shape, logits)

    def _with_shifted(self, window: Tensor, which: Which | None) -> Tensor:
        return window if self._columns is None else torch.cat([self._column_of(window[:, :1], which), window], 1)

    def _cache_for(self, which: Which | None) -> Denoiser:
        batch = len(self.inputs.tokens)
        rows = self.network.cache_rows(np.arange(batch) if which is None else which.on_host, batch)
        cache: Any = self.cache
        return lambda *arguments, **keywords: cache(*arguments, rows, **keywords)

    def _keywords(self, which: Which | None) -> dict[str, Any]:
        keywords = dict(self.network.keywords)
        for name, values in self.inputs.keywords.items():
            keywords[name] = _rows_of(values, which)
            if self.network.guidance:
                keywords[name] = torch.cat([keywords[name], _rows_of(self.inputs.uncond_keywords[name], which)])
        return keywords

    def _explain(self, error: IndexError, x: Tensor) -> None:
        """An embedding's own error does not say which id it lacks, and ours are the likeliest."""
        if error.args != ("index out of range in self",):
            return
        network = self.network
        if (x < 0).any():
            error.args = (f"{error}: the denoiser was given padding, pad_id={network.pad_id}, which it must ignore",)
        elif (x == network.mask_id).any():
            error.args = (f"{error}: does the denoiser have an embedding for mask_id={network.mask_id}?",)

    def _checked(self, name: str, leading: torch.Size, logits: Tensor) -> Tensor:
        is_plain = type(logits) is Tensor and not logits.is_nested
        form = (leading, logits.shape, logits.dtype, logits.device, logits.layout) if is_plain else None
        if form is None or form != self._checked_form:
            checked_logits(name, logits, leading, self.inputs.device)
            self._checked_form = form
        checks.readable(name, logits)
        return logits


def checked_logits(name: str, logits: Tensor, leading: torch.Size, device: torch.device) -> Tensor:
    if hasattr(logits, "logits") and not isinstance(logits, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(logits).__name__}: return its .logits")
    shape = checks.rows(name, logits, device).shape
    if shape[:-1] != leading:
        raise ValueError(f"{name} must have shape [{leading[0]}, {leading[1]}, V], got {list(shape)}")
    return logits


def _rows_of(values: Tensor, which: Which | None) -> Tensor:
    return values if which is None else values.index_select(0, which.on_device.to(values.device))


def _shifted_columns(padding: Tensor) -> Tensor:
    """The last position before each that is not padding. The first keeps its own."""
    columns = torch.arange(padding.shape[1], device=padding.device).expand(padding.shape)
    before = columns.masked_fill(padding, -1).cummax(1).values.roll(1, 1)
    before[:, :1] = -1
    return torch.where(before < 0, columns, before)
