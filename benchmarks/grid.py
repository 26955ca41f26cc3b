"""`python -m benchmarks.grid`: float32 draws of each shape and distribution against every CPU peer."""

import argparse
import functools
import itertools
from collections.abc import Iterator

import torch

import mdm_kernels as mk
from benchmarks import _parts
from benchmarks._parts import CPU, Record
from mdm_kernels._bench import cell, inputs, peers, report

VOCABULARIES = (33, 1024, 50_258, 126_464, 262_144)
ROWS = (1, 8, 256, 2048)
_KEPT_FIELDS = ("name", "kind", "exact", "seconds", "scaled_from_rows", "problem")
_BUDGET, _QUICK_BUDGET = cell.Budget(0.03, longest_call=0.04), cell.Budget(0.0005)


def _own() -> list[peers.Contender]:
    return [*peers.yardsticks(CPU), *peers.ours(mk.backends.available(CPU)[:1])]


def headline(args: argparse.Namespace) -> Iterator[Record]:
    """Every peer on all the rows, compiled for this one shape."""
    rows, vocabulary, budget = (16, 257, _QUICK_BUDGET) if args.quick else (1024, 50_257, cell.Budget(1.0))
    bank = inputs.Bank("zipf", inputs.synthetic("zipf", vocabulary, 8 if args.quick else None), torch.float32)
    contenders = [*_own(), *peers.peers(CPU, None if args.quick else "static")]
    yield cell.measure(contenders, _parts.rotation(bank, rows, inputs.Arena(CPU), args.quick), budget)


def _sweep(vocabulary: int, args: argparse.Namespace) -> Iterator[Record]:
    arena = inputs.Arena(CPU)
    contenders = [*_own(), *peers.peers(CPU, None if args.quick else "dynamic")]
    names = ("zipf",) if args.quick else inputs.DISTRIBUTIONS
    size, bank_rows = (33 + vocabulary % 251, 8) if args.quick else (vocabulary, None)
    banks = [inputs.Bank(name, inputs.synthetic(name, size, bank_rows), torch.float32) for name in names]
    # The largest input comes first, so that the arena is mapped once.
    for rows, bank in itertools.product((4,) if args.quick else reversed(ROWS), banks):
        rotation = _parts.rotation(bank, rows, arena, args.quick)
        yield _trimmed(cell.measure(contenders, rotation, _QUICK_BUDGET if args.quick else _BUDGET, peaks=False))


def _trimmed(record: Record) -> Record:
    """Keeps our draws, the fastest peer, and whatever went wrong."""
    best = fastest(record, "peer")
    kept = [one for one in record["results"] if one["kind"] == "ours" or one is best or "problem" in one]
    return {**record, "results": [{key: one[key] for key in _KEPT_FIELDS if key in one} for one in kept]}


PARTS: dict[str, _parts.Part] = {
    "headline": headline,
    **{str(vocabulary): functools.partial(_sweep, vocabulary) for vocabulary in VOCABULARIES},
}


def fastest(record: Record, kind: str, containing: str = "", exact: bool = False) -> Record | None:
    timed = [
        result
        for result in record["results"]
        if result["kind"] == kind and containing in result["name"] and "seconds" in result
    ]
    return min((one for one in timed if not exact or one["exact"]), key=lambda one: one["seconds"], default=None)


def lead(record: Record, method: str) -> float | None:
    """How many times faster our method is than the fastest peer, exact or not. It is 0 if ours was wrong or failed."""
    own, peer = fastest(record, "ours", method), fastest(record, "peer")
    if own is None:
        return 0.0
    return None if peer is None else peer["seconds"] / own["seconds"]


def _line(record: Record) -> str:
    shown = [fastest(record, "ours", "inverse CDF"), fastest(record, "ours", "Gumbel"), fastest(record, "peer")]
    times = [f"{one['name']} {report.time_of(one)}" for one in shown if one]
    problems = [f"{one['name']} {one['problem']}" for one in record["results"] if "problem" in one]
    return report.printable(f"{report.title(record)}: {'; '.join(times + problems)}")


def main(argv: list[str] | None = None) -> None:
    _parts.run("grid", PARTS, _line, argv)


if __name__ == "__main__":
    main()
