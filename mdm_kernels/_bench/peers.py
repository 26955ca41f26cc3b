"""The contenders: yardsticks, our kernels, and the samplers that people would otherwise write."""

import functools
import importlib
import importlib.util
import types
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

import mdm_kernels as mk

READ, COPY = "torch.amax, one read", "device copy"
_CHUNK_LOGITS = 2**19


class Contender(NamedTuple):
    name: str
    kind: Literal["yardstick", "ours", "variant", "peer"]
    """A variant is one of our draws that does more than the peers do."""
    function: Callable[..., Tensor]
    """Logits [rows, V] -> tokens [rows]. Ours also take `seed`, `where` and `backend`."""
    inexact: str | None = None
    """Why it does not draw from the float64 law."""
    bytes_per_logit: int = 0
    """A bound on its temporaries, which decides whether it is run at all."""
    compiled: Literal["static", "dynamic"] | None = None
    capturable: bool = True
    """In a CUDA graph."""
    slow: bool = True
    """Whether it may be timed on a part of the rows."""


def gumbel_race(probs: Tensor) -> Tensor:
    return (probs / -torch.rand_like(probs).log()).argmax(-1)


def search(probs: Tensor) -> Tensor:
    mass = probs.cumsum(-1)
    targets = torch.rand_like(mass[..., -1:]) * mass[..., -1:]
    return torch.searchsorted(mass, targets, right=True)[..., 0].clamp(max=probs.shape[-1] - 1)


def gumbel_float32(logits: Tensor) -> Tensor:
    return gumbel_race(logits.softmax(-1, dtype=torch.float32))


def gumbel_float64(logits: Tensor) -> Tensor:
    return gumbel_race(logits.softmax(-1, dtype=torch.float64))


def multinomial(logits: Tensor) -> Tensor:
    return torch.multinomial(logits.softmax(-1, dtype=torch.float32), 1)[:, 0]


def cumsum_float32(logits: Tensor) -> Tensor:
    return search(logits.softmax(-1, dtype=torch.float32))


def cumsum_float64(logits: Tensor) -> Tensor:
    return search(logits.softmax(-1, dtype=torch.float64))


def in_chunks(sampler: Callable[[Tensor], Tensor], logits: Tensor) -> Tensor:
    """Its temporaries then stay in a CPU's cache, and need no fresh pages."""
    return torch.cat([sampler(part) for part in logits.split(max(2, _CHUNK_LOGITS // logits.shape[-1]))])


def sorted_top_p(logits: Tensor, top_p: float) -> Tensor:
    """The usual top-p. It ends in the cheapest draw, on the sums that it has already."""
    ranked, ids = logits.sort(-1, descending=True)
    mass = ranked.softmax(-1, dtype=torch.float32).cumsum(-1)
    last = (mass < top_p).sum(-1, keepdim=True).clamp(max=logits.shape[-1] - 1)
    kept = mass.gather(-1, last)
    return ids.gather(-1, torch.searchsorted(mass, torch.rand_like(kept) * kept, right=True).minimum(last))[:, 0]


_NUMPY_RANDOM = np.random.default_rng(0)


def _array(logits: Tensor) -> Any:
    return (logits.float() if logits.dtype == torch.bfloat16 else logits).numpy()


def numpy_gumbel(logits: Tensor) -> Tensor:
    noise = _NUMPY_RANDOM.standard_exponential(logits.shape)
    return torch.from_numpy(np.subtract(_array(logits), np.log(noise, out=noise), out=noise).argmax(-1))


def numpy_cumsum(logits: Tensor) -> Tensor:
    mass = _array(logits).astype(np.float64)
    mass -= mass.max(-1, keepdims=True)
    np.exp(mass, out=mass).cumsum(-1, out=mass)
    return torch.from_numpy((mass > _NUMPY_RANDOM.random((len(mass), 1)) * mass[:, -1:]).argmax(-1))


def _flashinfer(logits: Tensor) -> Tensor:
    tokens: Tensor = importlib.import_module("flashinfer.sampling").sampling_from_logits(logits)
    return tokens


def _scored_token(logits: Tensor, **options: Any) -> Tensor:
    return mk.sample_scored(logits, **options).token


def yardsticks(device: torch.device) -> list[Contender]:
    read = Contender(READ, "yardstick", functools.partial(torch.amax, dim=-1), slow=False)
    # On a CPU, a copy would time the mapping of fresh pages.
    copy = Contender(COPY, "yardstick", torch.clone, bytes_per_logit=8, slow=False)
    return [read, copy] if device.type == "cuda" else [read]


def ours(backends: Sequence[str], *, variants: bool = False, on_gpu: bool = False) -> list[Contender]:
    """Called as users call them: with the seed taken from torch, and with the default checks."""
    found = []
    for backend in backends:
        slow = backend == "reference" or (backend == "cpu" and on_gpu)  # From a GPU, it copies the rows and waits.
        is_default = backend == "cpu" and not on_gpu
        draw = mk.sample if is_default else functools.partial(mk.sample, backend=backend)
        calls: list[tuple[str, Any, Any]] = [("inverse CDF", "ours", draw)]
        if not slow or len(backends) == 1:
            calls.append(("Gumbel", "ours", functools.partial(draw, method="gumbel")))
        if variants and not slow:
            calls.append(("scored", "variant", functools.partial(_scored_token, backend=backend)))
            calls.append(("top-p 0.9", "variant", functools.partial(draw, top_p=0.9)))
        found += [
            Contender(f"mdm_kernels {name} ({backend})", kind, function, capturable=not slow, slow=slow)
            for name, kind, function in calls
        ]
    return found


def peers(device: torch.device, compiled: Literal["static", "dynamic"] | None) -> list[Contender]:
    found = [
        Contender("Gumbel float32", "peer", gumbel_float32, "its noise is capped at 16.6", 12),
        Contender("Gumbel float64", "peer", gumbel_float64, None, 24),
        # Some releases check its input on the host, which a graph cannot hold.
        Contender("multinomial", "peer", multinomial, "float32 probabilities and race", 12, capturable=False),
        Contender("cumsum float32", "peer", cumsum_float32, "float32 sums and u lose the tail", 8),
        Contender("cumsum float64", "peer", cumsum_float64, None, 16),
    ]
    if compiled:
        found += [
            peer._replace(
                name=f"{peer.name}, compiled",
                inexact=peer.inexact or "Inductor draws float64 noise in float32",
                compiled=compiled,
                slow=compiled == "dynamic",  # Another shape would be another compilation.
            )
            for peer in found
        ]
    if device.type == "cpu":
        found += [
            peer._replace(name=f"{peer.name}, in chunks", function=functools.partial(in_chunks, peer.function))
            for peer in found
            if peer.name.startswith("cumsum") and not peer.compiled
        ]
        found.append(Contender("NumPy Gumbel float64", "peer", numpy_gumbel, None, 12))
        found.append(Contender("NumPy cumsum float64", "peer", numpy_cumsum, None, 16))
    elif importlib.util.find_spec("flashinfer"):
        # It reads its generator's state on the host.
        found.append(Contender("FlashInfer", "peer", _flashinfer, "float32 arithmetic", 4, capturable=False))
    return found


def prepared(contender: Contender, logits: Tensor) -> Callable[..., Tensor]:
    """The function to time on inputs like `logits`, with any compilation already done."""
    if contender.compiled == "dynamic":
        rows, vocabulary = logits.shape
        function = _for_any_shape(contender.function, logits.dtype, logits.device, rows == 1)
        # Inductor compiles again for short rows. That must not happen in a timed call, nor on a small example.
        function(logits.new_zeros(1 if rows == 1 else max(2, 2**16 // vocabulary), vocabulary))
        return function
    if contender.compiled == "static":
        return _compile(contender.function, logits, dynamic=False)
    # A first call loads code and starts threads, FlashInfer builds its kernels, and Triton compiles for each shape.
    contender.function(logits.new_zeros(2, 256) if contender.slow else logits)
    return contender.function


@functools.cache
def _for_any_shape(function: Any, dtype: torch.dtype, device: torch.device, one_row: bool) -> Callable[..., Tensor]:
    # Inductor shares out the work by the example's sizes: a small one would leave the kernel on one thread.
    return _compile(function, torch.zeros(1 if one_row else 64, 50_257, dtype=dtype, device=device), dynamic=True)


def _compile(function: Any, example: Tensor, *, dynamic: bool) -> Callable[..., Tensor]:
    # Dynamo keeps a few graphs for each code object and then gives up, so every compilation gets its own.
    fresh = types.FunctionType(function.__code__.replace(), function.__globals__)
    compiled: Callable[..., Tensor] = torch.compile(fresh, dynamic=dynamic, fullgraph=True)
    compiled(example)
    return compiled
