"""Parts of `benchmarks.targets`: whole runs, steps and options, against the barest code that does the same job."""

import argparse
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

import mdm_kernels as mk
from benchmarks import _bare, _parts
from benchmarks._parts import CPU, Record
from benchmarks._ratios import Target, checked, race, ratio, usual_shape, zipf
from mdm_kernels._bench import cell, inputs, timing

Spellings = Mapping[str, Callable[..., Tensor]]

_BLOCK, _THRESHOLD = 32, 0.9
#: The reference is too slow for whole runs. This many calls reach into a second block.
_CHECKED_CALLS = 36
_OURS = "ours"


def _timer(call: Callable[[], object]) -> timing.Timer:
    return timing.timer(lambda _: call(), timing.no_input, CPU)


def _against_fastest(case: str, timed: dict[str, timing.Timing], target: Target | None) -> Record:
    """A target of "at least" is for our lead. Any other is for our time."""
    others = {name: one for name, one in timed.items() if name != _OURS}
    fastest = min(others, key=lambda name: others[name].median)
    if target and target[0] == "at least":
        record = ratio(case, timed[fastest], timed[_OURS], "x faster", target)
    else:
        record = ratio(case, timed[_OURS], timed[fastest], "x the time", target)
    return {**record, "basis": f"{record['basis']}; against {fastest}"}


def _free_run(batch: int, length: int, vocabulary: int) -> tuple[Callable[[Tensor, Tensor], Tensor], Tensor, int]:
    """A denoiser that costs nothing, a batch of masks, and the mask's id."""
    logits = inputs.varied(batch * length, vocabulary).view(batch, length, vocabulary)
    return (lambda x, t: logits), torch.full((batch, length), vocabulary), vocabulary


class _Enough(Exception):
    pass


def _first_calls(generate: Callable[..., object], **options: Any) -> Tensor:
    """The tokens after each of a run's first calls."""
    seen = []

    def keep(step: mk.Step) -> None:
        seen.append(step.tokens)
        if len(seen) == _CHECKED_CALLS:
            raise _Enough

    with contextlib.suppress(_Enough):
        generate(seed=1, callback=keep, **options)
    return torch.stack(seen)


def _check(case: str, ours: Callable[..., Tensor]) -> None:
    if not torch.equal(ours(), ours(backend="reference")):
        raise cell.WrongTokens(f"{case} differs from the reference")


def _whole_run(
    name: str,
    shape: tuple[int, int, int],
    options: dict[str, Any],
    spellings: Spellings,
    target: Target | None,
    args: argparse.Namespace,
) -> Record:
    """The spellings first race on one block, as a slow one could take minutes over a whole run."""
    batch, length, vocabulary = shape
    case = f"generate, {name}, {list(shape)}"
    denoiser, x, mask_id = _free_run(*shape)
    ours = functools.partial(mk.generate, denoiser, x, mask_id=mask_id, **options)
    _check(case, functools.partial(_first_calls, ours))

    short = _free_run(batch, min(length, _BLOCK if "block_length" in options else 4 * _BLOCK), vocabulary)
    heats = race({key: _timer(functools.partial(loop, *short)) for key, loop in spellings.items()}, 0.1, args)
    fastest = min(heats, key=lambda key: heats[key].median)
    timers = {_OURS: _timer(ours), fastest: _timer(functools.partial(spellings[fastest], denoiser, x, mask_id))}
    return _against_fastest(case, race(timers, 2.5, args), target)


def _small_shapes(args: argparse.Namespace) -> list[tuple[int, int, int]]:
    batches, lengths = ((1, 2), (8,)) if args.quick else ((1, 64), (128, 1024, 4096))
    return [(batch, length, 64) for batch, length in itertools.product(batches, lengths)]


def _large_shape(length: int, args: argparse.Namespace) -> tuple[int, int, int]:
    return (1, 8, 258) if args.quick else (1, length, 50_258)


def _given(spellings: Spellings, **keywords: object) -> Spellings:
    return {name: functools.partial(function, **keywords) for name, function in spellings.items()}


def first_hitting_runs(args: argparse.Namespace) -> Iterator[Record]:
    for shape in _small_shapes(args):
        yield _whole_run("first hitting", shape, {}, _bare.FIRST_HITTING, ("at most", 1.25), args)
    yield _whole_run("first hitting", _large_shape(1024, args), {}, _bare.FIRST_HITTING, ("at least", 10), args)


def confidence_runs(args: argparse.Namespace) -> Iterator[Record]:
    name = "confidence"
    options = {"sampler": mk.Confidence(), "block_length": _BLOCK}
    spellings = _given(_bare.CONFIDENCE, block_length=_BLOCK)
    for shape in _small_shapes(args):
        yield _whole_run(name, shape, options, spellings, ("at most", 1.25), args)
    yield _whole_run(name, _large_shape(128, args), options, spellings, ("at least", 5), args)


def adaptive_runs(args: argparse.Namespace) -> Iterator[Record]:
    """Greedy, so that both sides make the same calls."""
    options = {"sampler": mk.Confidence(threshold=_THRESHOLD), "block_length": _BLOCK, "temperature": 0.0}
    spellings = _given(_bare.ABOVE_THRESHOLD, block_length=_BLOCK, threshold=_THRESHOLD)
    for shape in ((1, 8 if args.quick else 1024, 64), _large_shape(128, args)):
        yield _whole_run(f"threshold {_THRESHOLD}", shape, options, spellings, None, args)


def _one_call(
    case: str,
    ours: Callable[..., Tensor],
    spellings: Spellings,
    feed: timing.Feed,
    target: Target | None,
    args: argparse.Namespace,
) -> Record:
    """Each function takes the logits."""
    _check(case, functools.partial(ours, feed(1)[0], seed=1))
    timers = {name: timing.timer(function, feed, CPU) for name, function in {_OURS: ours, **spellings}.items()}
    return _against_fastest(case, race(timers, 0.3, args), target)


def _repeated(logits: Tensor) -> timing.Feed:
    return lambda calls: [logits] * calls


def _on(x: Tensor, spellings: Spellings, **keywords: object) -> Spellings:
    return {name: functools.partial(function, x, **keywords) for name, function in spellings.items()}


def small_calls(args: argparse.Namespace) -> Iterator[Record]:
    x = torch.full((1, _BLOCK), 64)
    ours = functools.partial(mk.confidence_step, x, mask_id=64)
    feed = _repeated(inputs.varied(_BLOCK, 64)[None])
    spellings = _on(x, _bare.CONFIDENCE_STEP, mask_id=64)
    yield _one_call(f"confidence_step, [1, {_BLOCK}, 64]", ours, spellings, feed, ("at most", 1.5), args)

    ours = functools.partial(mk.sample, temperature=0.8, seed=0)
    feed = _repeated(inputs.synthetic("zipf", 33, 1))
    case = "sample, [1, 33], against NumPy"
    yield _one_call(case, ours, _given(_bare.NUMPY_GUMBEL, temperature=0.8), feed, ("at most", 1.25), args)


def ancestral_steps(args: argparse.Namespace) -> Iterator[Record]:
    """The first of 64 steps."""
    for shape in ((8, 64, 64),) if args.quick else ((1, 1024, 64), (64, 1024, 64), (1, 1024, 50_258)):
        denoiser, x, mask_id = _free_run(*shape)
        step = {"t": 1.0, "s": 1 - 1 / 64, "mask_id": mask_id}
        ours = functools.partial(mk.ancestral_step, x, **step)
        case = f"ancestral_step, {list(shape)}"
        yield _one_call(case, ours, _on(x, _bare.ANCESTRAL_STEP, **step), _repeated(denoiser(x, x)), None, args)


def _packed(flags: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(flags, (0, -len(flags) % 32))
    return torch.from_numpy(np.packbits(padded.numpy(), bitorder="little").view(np.int32))


def draw_options(args: argparse.Namespace) -> Iterator[Record]:
    rows, vocabulary = usual_shape(args)
    shape = f"{rows:,} x {vocabulary:,}"
    rotation = zipf(rows, vocabulary, args.quick)
    generator = torch.Generator().manual_seed(0)
    half = torch.rand(vocabulary, generator=generator) < 0.5
    bias = torch.randn(vocabulary, generator=generator)
    masks = {"bools": half, "bits": _packed(half)}
    timers = {name: checked(functools.partial(mk.sample, allowed=mask), rotation) for name, mask in masks.items()}
    timed = race({**timers, "plain": checked(mk.sample, rotation)}, 1.0, args)
    for name in masks:
        case = f"allowed at {shape}, one mask of {name} for all rows, against the plain draw"
        yield ratio(case, timed[name], timed["plain"], "x the time", ("at most", 1.3))

    timers = {name: timing.timer(one, rotation.take, CPU) for name, one in _given(_bare.BIASED, bias=bias).items()}
    timers[_OURS] = checked(functools.partial(mk.sample, bias=bias), rotation)
    timed = race({**timers, "plain": checked(mk.sample, rotation)}, 1.0, args)
    yield ratio(f"bias at {shape}, against the plain draw", timed[_OURS], timed.pop("plain"), "x the time")
    yield _against_fastest(f"bias at {shape}, against PyTorch in float64", timed, None)


PARTS: dict[str, _parts.Part] = {
    part.__name__: part
    for part in (first_hitting_runs, confidence_runs, adaptive_runs, small_calls, ancestral_steps, draw_options)
}
