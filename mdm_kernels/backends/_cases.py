"""Fixed cases on which a backend must agree with another. The guard runs the few here, and the doctor adds its own."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mdm_kernels._core import devices
from mdm_kernels._core.kernels import (
    Backend,
    Backward,
    Canvas,
    Choice,
    Classes,
    CoinFlips,
    Guidance,
    Penalties,
    Remask,
    Request,
    Rows,
    Rule,
    Scores,
    Window,
)
from mdm_kernels._core.params import SamplingParams
from mdm_kernels._core.rng import Purpose, RngKeys

#: Odd, so that rows are unaligned, and long enough for each backend to split them.
VOCABULARY = 12_301
MASK = VOCABULARY - 1
_KEYS = RngKeys(1)


class Case(NamedTuple):
    """A call of `function(*tensors, backend=..., **options)`, which returns one tensor or several."""

    function: Callable[..., Any]
    tensors: tuple[Tensor, ...]
    options: Mapping[str, Any]
    gives_weights: bool = False  # Their error is a share of their size. That of scores is absolute.

    def to(self, device: torch.device) -> "Case":
        def moved(value: Any) -> Any:
            return devices.upload(value, device) if isinstance(value, Tensor) else value

        options = {name: moved(value) for name, value in self.options.items()}
        return self._replace(tensors=tuple(map(moved, self.tensors)), options=options)

    def run(self, backend: Backend | str) -> list[Tensor]:
        result = self.function(*self.tensors, backend=backend, **self.options)
        return [result] if isinstance(result, Tensor) else list(result)

    def difference(self, results: list[Tensor], wanted: list[Tensor], *, rounding_sides: int = 1) -> str | None:
        """How `results` are wrong, or None. `rounding_sides` is 2 if `wanted` came from float32 sums too."""
        for actual, expected in zip((part.cpu() for part in results), wanted, strict=True):
            if not expected.is_floating_point():
                if not torch.equal(actual, expected):
                    return f"{int((actual != expected).sum())} of {expected.numel()} tokens differ"
                continue
            limits = torch.finfo(expected.dtype)
            error = 1e-5 * rounding_sides
            if self.gives_weights:
                # A gradient has the errors of its weight and of two scores, and the smallest are subnormal or flushed.
                relative, absolute = 5 * error + limits.eps, max(limits.tiny * limits.eps, 1e-28)
                complaint = "a weight is further off than rounding allows"
            else:
                relative, absolute = limits.eps, error
                complaint = f"a score is more than {rounding_sides}e-5 off"
            if not torch.allclose(actual.double(), expected.double(), relative, absolute, equal_nan=True):
                return complaint
        return None


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def varied_logits(rows: int, dtype: torch.dtype = torch.bfloat16, vocabulary: int = VOCABULARY) -> Tensor:
    """From nearly flat to sharply peaked."""
    scales = torch.tensor([0.1, 1.0, 3.0, 9.0], dtype=torch.float32)[torch.arange(rows) % 4, None]
    return (torch.randn(rows, vocabulary, generator=_generator(), dtype=torch.float32) * scales).to(dtype)


def near_edges(logits: Tensor) -> Tensor:
    """For each row, a u so close to the edge between two tokens that float32 cannot tell its side."""
    edges = logits.double().softmax(-1).cumsum(-1)
    edge = edges.gather(1, (edges > 0.3).int().argmax(1, keepdim=True))[:, 0]
    side = torch.where(torch.arange(len(logits)) < len(logits) // 2, 1, -1)
    return (edge + 1e-11 * side.double()).clamp(max=1 - 1e-9)


def crowded_cutoffs() -> Tensor:
    """Rows whose top four stand one bfloat16 step above all the rest, so a cutoff that is at all low changes the draw.

    A search ends differently for each distance from the top to the cutoff, so each row has its own.
    """
    steps = torch.zeros(8, VOCABULARY, dtype=torch.int16)
    steps[:, :4] = 1
    steps[:, 0] += torch.tensor([0, 2, 5, 11, 20, 50, 100, 600], dtype=torch.int16)
    crowd = torch.tensor(0.125, dtype=torch.bfloat16)
    return (crowd.view(torch.int16) + steps).view(torch.bfloat16)


def near_ties(dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Eight shuffles of one row. Only a faint token sets their confidences apart, by a few parts in a billion."""
    generator = _generator()
    row = torch.randint(-2, 2, (VOCABULARY,), generator=generator).double() / 2
    row[0] = 8
    rows = row.repeat(8, 1)
    rows[:, 1] = row.logsumexp(0) + math.log(4e-9) + torch.tensor([5, 1, 8, 2, 7, 3, 6, 4]).double().log()
    order = torch.rand(8, MASK, generator=generator, dtype=torch.float64).argsort()
    rows[:, :MASK] = rows.gather(1, order)  # The mask's column stays, so that excluding it keeps the ties.
    return rows.to(dtype)


def _words(indices: Tensor, *, backend: Backend) -> Tensor:
    return backend.random_words(_KEYS, Purpose.GUMBEL_TAIL, indices)


def _draw(logits: Tensor, uniforms: Tensor | None = None, *, backend: Backend, **params: Any) -> Tensor:
    return backend.draw(Rows(logits, len(logits)), SamplingParams(**params), _KEYS, Request(uniforms=uniforms)).tokens


def _fused(logits: Tensor, bias: Tensor, keys: Tensor, *, backend: Backend) -> Tensor:
    size = len(logits) // 2
    terms = Guidance(size, 0.5), bias.expand(size, -1), Penalties(keys, keys.shape[1], 1.3, 0.5, 0.25)
    return backend.draw(Rows(logits, size, None, None, *terms), SamplingParams(), _KEYS, Request()).tokens


def _select(logits: Tensor, *, backend: Backend) -> tuple[Tensor, Tensor]:
    size = len(logits)
    tokens = logits.new_full((size,), MASK, dtype=torch.int64)
    logprobs = logits.new_zeros(size, dtype=torch.float64)
    request = Request(Scores.RAW, Canvas(tokens, MASK, logprobs))
    params = SamplingParams(temperature=0.0, exclude=(MASK,))
    backend.select(Rows(logits, size), params, _KEYS, request, Rule(), Window(size, size // 2), None)
    return tokens, logprobs


def _gradient(logits: Tensor, upstream: Tensor, *, backend: Backend) -> Tensor:
    rows, params = Rows(logits, len(logits)), SamplingParams(min_p=3e-4)
    given, cutoffs = logits.argmax(-1), torch.full_like(upstream, -math.inf)
    request = Request(Scores.PROCESSED, given=given, cutoffs=cutoffs, take_argmax=True)
    table = backend.draw(rows, params, _KEYS, request).table
    assert table is not None
    return backend.gradient(rows, params, Backward(table, cutoffs, given, upstream))


def _by_class(logits: Tensor, members: Tensor, starts: Tensor, *, backend: Backend) -> Tensor:
    classes = Classes(members, starts, len(starts) - 1)
    return backend.draw_by_class(Rows(logits, len(logits)), SamplingParams(), _KEYS, Request(), classes)


def _choose(x: Tensor, *, backend: Backend) -> Tensor:
    return backend.choose(Choice(x, MASK, counts=5, width=5), _KEYS)


def _flip_coins(x: Tensor, rates: Tensor, *, backend: Backend) -> Tensor:
    return backend.flip_coins(CoinFlips(x, MASK, rates[0], rates[1], Remask.NEVER, eta=0.0, given=None), _KEYS)


@functools.cache
def kernel_cases() -> dict[str, Case]:
    """They call each method of a `Backend`. They share one format and length, since Triton compiles for each."""
    with torch.device("cpu"):
        logits = varied_logits(8)
        finite = logits.clamp(min=-50)  # A twin's -inf would make its row invalid.
        seen = (2 * finite[:4].topk(16).indices + torch.arange(16) % 2).view(1, -1).sort().values
        classes = torch.arange(VOCABULARY).int(), torch.tensor([0, 7, VOCABULARY]).int()
        x = torch.where(torch.arange(64).view(2, 32) % 3 > 0, MASK, 7)
        return {
            "random words": Case(_words, (torch.arange(8) * 1001,), {}),
            "u near an edge": Case(_draw, (logits, near_edges(logits)), {}),
            "Gumbel": Case(_draw, (logits,), {"gumbel": True, "temperature": 0.8, "exclude": (0, 9000)}),
            "top-p": Case(_draw, (logits,), {"top_p": 0.9}),
            "top-k in a crowd": Case(_draw, (crowded_cutoffs(),), {"top_k": 4}),
            "fused rows": Case(_fused, (finite, torch.arange(VOCABULARY).sin(), seen), {}),
            "near ties": Case(_select, (near_ties(),), {}),
            "weights": Case(_gradient, (logits, torch.arange(8.0).double().cos()), {}, gives_weights=True),
            "classes of tokens": Case(_by_class, (finite, *classes), {}),
            "choosing masks": Case(_choose, (x,), {}),
            "flipping coins": Case(_flip_coins, (x, torch.tensor([[0.9, 0.5], [0.4, 0.3]], dtype=torch.float64)), {}),
        }
