"""The parts of `benchmarks.lookahead` that only count, so that the machine's load does not matter."""

import argparse
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import mdm_kernels as mk
from benchmarks._parts import Record

DISTILBERT = "distilbert/distilbert-base-uncased"
EMBEDDED_TARGET = 3.5  # Times fewer calls at L = 64 and k = 8.
DISTILBERT_TARGET = 8.0  # At L = 256 and k = 16.
BLOCK = 16


def masks(model: mk.models.TextModel | mk.models.MDM, length: int) -> Tensor:
    return torch.full((1, length), model.mask_id)


def seeds(count: int, args: argparse.Namespace) -> range:
    return range(1 if args.quick else count)


def large_model_name(args: argparse.Namespace) -> str | None:
    """--quick downloads nothing."""
    return None if args.quick else DISTILBERT


def block_causal_model() -> mk.models.MDM:
    """The embedded weights, which were not trained in blocks. An untrained model would accept nearly every draft."""
    plain = mk.models.load().denoiser
    with torch.device("meta"):
        model = mk.models.MDM(dataclasses.replace(plain.config, block_size=BLOCK))
    model.load_state_dict(plain.state_dict(), assign=True)
    return model.eval()


def _calls(case: str, model: Any, length: int, k: int, runs: range, target: float | None = None, **own: Any) -> Record:
    """One sequence at a time. The plain run has a call for each step, and `order` counts the steps."""
    options = {"method": "gumbel", **own}
    results = [model.generate(masks(model, length), lookahead=k, seed=seed, **options) for seed in runs]
    steps = sum(int(result.order.max()) + 1 for result in results)
    calls = sum(result.nfe for result in results)
    record = {"case": case, "method": options["method"], "length": length, "k": k, "seeds": len(runs)}
    record |= {"plain_calls": steps, "calls": calls}
    return record | {"times_fewer": round(steps / calls, 3), "target": target}


def embedded(args: argparse.Namespace) -> Iterator[Record]:
    model = mk.models.load()
    for length in (8,) if args.quick else (64, 32, 16):
        for k in (2, 8) if args.quick else (2, 4, 8, 16):
            target = EMBEDDED_TARGET if (length, k) == (64, 8) else None
            yield _calls("embedded", model, length, k, seeds(12, args), target)


def inverse_cdf(args: argparse.Namespace) -> Iterator[Record]:
    model = mk.models.load()
    for k in (2,) if args.quick else (2, 4, 8, 16):
        yield _calls("embedded", model, 8 if args.quick else 64, k, seeds(12, args), method="inverse_cdf")


def distilbert(lengths: tuple[int, ...], args: argparse.Namespace) -> Iterator[Record]:
    """One seed, as a run at L = 256 takes minutes."""
    name = large_model_name(args)
    model = mk.models.load(name)
    for length in lengths:
        target = DISTILBERT_TARGET if length == 256 else None
        yield _calls("distilbert" if name else "stand-in", model, 4 if args.quick else length, 16, range(1), target)


def blocks(args: argparse.Namespace) -> Iterator[Record]:
    model = block_causal_model()
    for k in (4,) if args.quick else (4, 8):
        yield _calls(f"cached blocks of {BLOCK}", model, 20 if args.quick else 64, k, seeds(12, args), cache=True)


def confidence(args: argparse.Namespace) -> Iterator[Record]:
    model = mk.models.load()
    length = 8 if args.quick else 64
    for k in (4,) if args.quick else (4, 8):
        yield _calls("confidence, T = 1", model, length, k, seeds(6, args), sampler=mk.Confidence())
        yield _calls("confidence, greedy", model, length, k, range(1), sampler=mk.Confidence(), temperature=0)


def first_change(plain: mk.Generation, ahead: mk.Generation) -> int | None:
    """The first step that drew another token. Later steps have other inputs, so they say nothing of rounding."""
    steps = plain.order[plain.tokens != ahead.tokens]
    return int(steps.min()) if len(steps) else None


def rounding(dtype: torch.dtype, count: int, args: argparse.Namespace) -> Iterator[Record]:
    model = mk.models.load(dtype=dtype)
    length = 4 if args.quick else 64
    runs = seeds(count, args)
    changed = compared = 0
    largest_gap = 0.0
    for seed in runs:
        plain, ahead = (model.generate(masks(model, length), method="gumbel", seed=seed, lookahead=k) for k in (1, 8))
        step = first_change(plain, ahead)
        changed += step is not None
        compared += length if step is None else step + 1
        agreed = plain.order < (length if step is None else step)
        largest_gap = max(largest_gap, float(((plain.logprobs - ahead.logprobs).abs() * agreed).max()))
    record = {"case": str(dtype).removeprefix("torch."), "length": length, "k": 8, "seeds": len(runs)}
    yield record | {"changed": changed, "draws": compared, "largest_logprob_gap": float(f"{largest_gap:.3g}")}
