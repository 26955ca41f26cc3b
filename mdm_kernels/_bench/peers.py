"""The contenders: reads, our kernels, and the baselines that people would otherwise write."""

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

READ, COPY = "one read", "device copy"
_CHUNK_LOGITS, _BLOCK = 2**20, 256
_NUMPY_RANDOM = np.random.default_rng(0)

Takes = Literal["logits", "probs"]


class Contender(NamedTuple):
    name: str
    kind: Literal["yardstick", "ours", "variant", "peer", "yours"]
    """A variant is one of our draws that does more than the baselines do. A peer is a baseline."""
    function: Callable[..., Tensor]
    """Rows [N, V] -> tokens [N]. Ours also take `seed`, `where` and `backend`."""
    inexact: str | None = None
    """Why it does not draw from the float64 distribution."""
    bytes_per_logit: int = 0
    """A bound on its temporaries, which decides whether it is run at all."""
    compiled: bool = False
    capturable: bool = True
    """In a CUDA graph."""
    slow: bool = False
    """Whether it may be timed on a part of the rows."""
    overwrites: bool = False
    """If so, each call gets a copy of its input."""
    is_right: Callable[[Tensor], bool] | None = None
    """Given the rows, it checks a function that is not a draw."""
    steps: int = 1
    """That one call of it takes."""


def gumbel_race(probs: Tensor) -> Tensor:
    return (probs / torch.rand_like(probs).log_()).argmin(-1)


def multinomial(probs: Tensor) -> Tensor:
    return torch.multinomial(probs, 1)[:, 0]


def search(probs: Tensor) -> Tensor:
    mass = probs.cumsum(-1)
    targets = torch.rand_like(mass[..., -1:]) * mass[..., -1:]
    return torch.searchsorted(mass, targets, right=True)[..., 0].clamp(max=probs.shape[-1] - 1)


def _search_blocks(probs: Tensor) -> Tensor:
    last = probs.shape[1] - 1
    whole = last // _BLOCK * _BLOCK
    masses = [probs[:, :whole].unflatten(1, (whole // _BLOCK, _BLOCK)).sum(-1), probs[:, whole:].sum(-1, keepdim=True)]
    first = _BLOCK * search(torch.cat(masses, 1))
    ids = first[:, None] + torch.arange(_BLOCK, device=probs.device)
    return (first + search(probs.gather(1, ids.clamp(max=last)) * (ids <= last))).clamp(max=last)


def two_level(rows: Tensor, takes: Takes, dtype: torch.dtype) -> Tensor:
    """Draw a block by its sum, and then a token in it. On a CPU, a few rows at a time share a buffer in the cache."""
    if takes == "probs" and rows.dtype == dtype:
        return _search_blocks(rows)
    parts = rows.split(max(2, _CHUNK_LOGITS // rows.shape[1]) if rows.is_cpu else len(rows))
    memory = torch.empty_like(parts[0], dtype=dtype)
    tokens = []
    for part in parts:
        buffer = memory[: len(part)]
        probs = part if part.dtype == dtype else buffer.copy_(part)
        tokens.append(_search_blocks(torch.softmax(probs, -1, out=buffer) if takes == "logits" else probs))
    return torch.cat(tokens)


def whole_rows(pick: Callable[[Tensor], Tensor], takes: Takes, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    return lambda rows: pick(rows.softmax(-1, dtype=dtype) if takes == "logits" else rows.to(dtype))


def _numpy_gumbel(rows: Tensor, takes: Takes) -> Tensor:
    values = (rows.float() if rows.dtype == torch.bfloat16 else rows).numpy()
    noise = _NUMPY_RANDOM.standard_exponential(rows.shape)
    if takes == "probs":
        np.divide(values, noise, out=noise)
    else:
        np.subtract(values, np.log(noise, out=noise), out=noise)
    return torch.from_numpy(noise.argmax(-1))


def yardsticks(device: torch.device) -> list[Contender]:
    """No one way to read memory is the fastest on every machine, so a result keeps the best of these."""
    reads: dict[str, Callable[[Tensor], Tensor]] = {
        "torch.amax": lambda rows: rows.amax(-1),
        "x @ v": lambda rows: rows @ rows[0],
        "torch.dot": lambda rows: rows.view(-1) @ rows.view(-1),
        "our argmax": functools.partial(mk.sample, temperature=0.0, seed=0),
    }
    found = [Contender(f"{READ}: {name}", "yardstick", read) for name, read in reads.items()]
    if device.type == "cuda":  # On a CPU, a copy would time the mapping of fresh pages.
        found.append(Contender(COPY, "yardstick", torch.clone, bytes_per_logit=8))
    return found


def ours(
    backends: Sequence[str], takes: Takes = "logits", *, variants: bool = False, on_gpu: bool = False
) -> list[Contender]:
    """Called as users call them: with the seed taken from torch, and with the default checks."""
    found = []
    for backend in backends:
        slow = backend == "reference" or (backend == "cpu" and on_gpu)  # From a GPU, it copies the rows to the host.
        named = {} if backend == "cpu" and not on_gpu else {"backend": backend}
        draw = mk.sample if takes == "logits" else mk.sample_probs
        calls: list[tuple[str, Any, Any]] = [("inverse CDF", "ours", draw)]
        if not slow or len(backends) == 1:
            calls.append(("Gumbel", "ours", functools.partial(draw, method="gumbel")))
        if variants and not slow and takes == "logits":
            calls.append(("scored", "variant", lambda rows, **options: mk.sample_scored(rows, **options).token))
            calls.append(("top-p 0.9", "variant", functools.partial(draw, top_p=0.9)))
        for name, kind, function in calls:
            own = functools.partial(function, **named)
            found.append(Contender(f"mdm_kernels {name} ({backend})", kind, own, capturable=not slow, slow=slow))
    return found


def peers(device: torch.device, takes: Takes = "logits", *, compiled: bool = False) -> list[Contender]:
    single, double = torch.float32, torch.float64
    peer = functools.partial(Contender, kind="peer", slow=True)
    lost_tail = "float32 sums and u lose the tail"
    found = [
        peer(name, function=whole_rows(pick, takes, dtype), inexact=why, bytes_per_logit=3 * dtype.itemsize)
        for name, pick, dtype, why in (
            ("Gumbel float32", gumbel_race, single, "its noise is capped at 16.6"),
            ("Gumbel float64", gumbel_race, double, None),
            ("cumsum float32", search, single, lost_tail),
            ("cumsum float64", search, double, None),
            ("multinomial", multinomial, single, "float32 probabilities and race"),
        )
    ]
    found[-1] = found[-1]._replace(capturable=False)  # Some releases check its input on the host.
    if compiled:
        why = "Inductor draws float64 noise in float32"
        found += [
            one._replace(name=f"{one.name}, compiled", inexact=one.inexact or why, compiled=True, slow=False)
            for one in found
        ]
    for name, dtype, why_not in (("two-level float32", single, lost_tail), ("two-level float64", double, None)):
        function = functools.partial(two_level, takes=takes, dtype=dtype)
        found.append(peer(name, function=function, inexact=why_not, bytes_per_logit=8))
    if device.type == "cpu":
        function = functools.partial(_numpy_gumbel, takes=takes)
        found.append(peer("NumPy Gumbel float64", function=function, bytes_per_logit=12))
    elif importlib.util.find_spec("flashinfer"):

        def flashinfer(rows: Tensor) -> Any:
            return getattr(importlib.import_module("flashinfer.sampling"), f"sampling_from_{takes}")(rows)

        # It reads its generator's state on the host.
        found.append(peer("FlashInfer", function=flashinfer, inexact="float32 arithmetic", capturable=False))
    return found


def prepared(contender: Contender, rows: Tensor) -> Callable[..., Tensor]:
    """The function to time on inputs like `rows`, once its code is loaded or compiled and its threads started."""
    function: Any = contender.function
    if contender.compiled:
        # Dynamo keeps a few graphs for each code object and then gives up, so every compilation gets its own.
        fresh = types.FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
        function = torch.compile(fresh, dynamic=False, fullgraph=True)
    if contender.slow:
        function(rows.new_ones(2, 256))
    else:
        function(rows.clone() if contender.overwrites else rows)
    return function  # type: ignore[no-any-return]
