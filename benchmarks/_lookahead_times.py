"""The parts of `benchmarks.lookahead` that need a quiet machine."""

import argparse
import datetime
import functools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import mdm_kernels as mk
from benchmarks import _baselines
from benchmarks._lookahead_calls import BLOCK, block_causal_model, large_model_name, masks, seeds
from benchmarks._parts import Record

EMBEDDED_TARGET = 1.4  # Times faster.
RANKS_TARGET = 1.5
AUTO_TARGET = 1 / 1.05  # At most 5% slower.

Run = Callable[..., mk.Generation | None]
"""Takes `seed`."""


def _race(runs: Mapping[str, Run], own_seeds: range) -> dict[str, Record]:
    """Totals over the seeds, since the calls depend on the seed. The runs take turns, so drift falls on all alike."""
    totals = {name: {"seconds": 0.0, "calls": 0} for name in runs}
    for seed in own_seeds:
        for name in reversed(list(runs)) if seed % 2 else runs:
            started = time.perf_counter()
            result = runs[name](seed=seed)
            totals[name]["seconds"] += time.perf_counter() - started
            totals[name]["calls"] += 0 if result is None else result.nfe
    return totals


def _records(case: str, length: int, count: int, totals: dict[str, Record], targets: Record) -> Iterator[Record]:
    """Each run against the first."""
    (_, plain), *others = totals.items()
    for name, own in others:
        record = {"case": case, "run": name, "length": length, "seeds": count}
        record |= {"plain_calls": plain["calls"], "calls": own["calls"]}
        record |= {"plain_seconds": round(plain["seconds"] / count, 5), "seconds": round(own["seconds"] / count, 5)}
        yield record | {"times_faster": round(plain["seconds"] / own["seconds"], 3), "target": targets.get(name)}


def _widths(case: str, model: Any, length: int, widths: tuple, own_seeds: range, targets: Record) -> Iterator[Record]:
    run = functools.partial(model.generate, masks(model, length), method="gumbel")
    model.generate(masks(model, 4), method="gumbel", lookahead=2)  # To warm up.
    totals = _race({f"k = {k}": functools.partial(run, lookahead=k) for k in (1, *widths)}, own_seeds)
    return _records(case, length, len(own_seeds), totals, targets)


def embedded(args: argparse.Namespace) -> Iterator[Record]:
    length = 4 if args.quick else 64
    targets = {"k = 4": EMBEDDED_TARGET}
    return _widths("embedded", mk.models.load(), length, (2, 4, 8, "auto"), seeds(12, args), targets)


def blocks(args: argparse.Namespace) -> Iterator[Record]:
    length = 4 if args.quick else 64
    return _widths(f"cached blocks of {BLOCK}", block_causal_model(), length, (4, 8, "auto"), seeds(12, args), {})


class _NeverRight:
    """A model's cost with drafts that all fail. An untrained model alone would accept nearly every one."""

    def __init__(self, model: mk.models.MDM) -> None:
        self._model = model
        self.mask_id = model.mask_id

    def __call__(self, x: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
        return self.logits_at(x, t, torch.arange(x.shape[1]).expand_as(x))

    def logits_at(self, x: torch.Tensor, t: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        logits = self._model.logits_at(x, t, positions)
        logits[torch.arange(len(x)), :, (x == self.mask_id).sum(1)] += 100  # Another winner at every step.
        return logits

    def generate(self, x: torch.Tensor, **options: Any) -> mk.Generation:
        return mk.generate(self, x, mask_id=self.mask_id, **options)


def auto(args: argparse.Namespace) -> Iterator[Record]:
    torch.manual_seed(0)
    model = _baselines.random_model("tiny", 65) if args.quick else _baselines.random_model("MDLM's size", 50_258)
    length = 8 if args.quick else 32
    for case, denoiser in (("MDLM's size, untrained", model), ("MDLM's size, every draft wrong", _NeverRight(model))):
        yield from _widths(case, denoiser, length, ("auto",), seeds(3, args), {"k = auto": AUTO_TARGET})


def _rank(rank: int, folder: Path, name: str | None, length: int, own_seeds: range) -> None:
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):  # Under OMP_PROC_BIND, both ranks start out bound to the same core.
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2, timeout=timeout)
    model = mk.models.load(name)
    options = {"mask_id": model.mask_id, "exclude": model.exclude, "method": "gumbel"}
    together = functools.partial(mk.distributed.generate, model.denoiser, split="states", **options)
    x = masks(model, length)

    def alone(seed: int, lookahead: int) -> mk.Generation | None:
        result = None if rank else mk.generate(model.denoiser, x, seed=seed, lookahead=lookahead, **options)
        dist.barrier()
        return result

    together(x, lookahead=2)  # To warm up.
    runs: dict[str, Run] = {f"one rank, k = {k}": functools.partial(alone, lookahead=k) for k in (1, 2)}
    runs |= {f"two ranks, k = {k}": functools.partial(together, x, lookahead=k) for k in (2, 4)}
    totals = _race(runs, own_seeds)
    if rank == 0:
        (folder / "totals.json").write_text(json.dumps(totals))
    dist.destroy_process_group()


def ranks(args: argparse.Namespace) -> Iterator[Record]:
    """Each rank has one thread."""
    name = large_model_name(args)
    length = 4 if args.quick else 64
    own_seeds = seeds(3, args)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (Path(folder), name, length, own_seeds), nprocs=2)
        totals = json.loads(Path(folder, "totals.json").read_text())
    targets = {"two ranks, k = 2": RANKS_TARGET}
    return _records("distilbert" if name else "stand-in", length, len(own_seeds), totals, targets)
