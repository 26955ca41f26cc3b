"""`python -m benchmarks.lookahead`: the model calls and the time that lookahead saves, and what rounding changes."""

import functools

import torch

from benchmarks import _lookahead_calls as calls
from benchmarks import _lookahead_times as times
from benchmarks import _parts
from benchmarks._parts import Record
from mdm_kernels._bench import report

PARTS: dict[str, _parts.Part] = {
    "embedded": calls.embedded,
    "inverse_cdf": calls.inverse_cdf,
    "distilbert_short": functools.partial(calls.distilbert, (16, 32, 64)),
    "distilbert": functools.partial(calls.distilbert, (256,)),
    "blocks": calls.blocks,
    "confidence": calls.confidence,
    "float32": functools.partial(calls.rounding, torch.float32, 32),
    "bfloat16": functools.partial(calls.rounding, torch.bfloat16, 12),  # Slow on most CPUs.
    "time_embedded": times.embedded,
    "time_blocks": times.blocks,
    "time_auto": times.auto,
    "time_ranks": times.ranks,
}
TIMED = tuple(name for name in PARTS if name.startswith("time_"))
METHODS = {"gumbel": "Gumbel", "inverse_cdf": "inverse CDF"}


def _line(record: Record) -> str:
    shape = f"{record['case']}, L = {record['length']}, seeds: {record['seeds']}"
    if "changed" in record:
        changes = f"rounding changed {record['changed']} of {record['draws']:,} draws"
        return f"{shape}, k = {record['k']}: {changes}, and a log-probability by {record['largest_logprob_gap']:g}"
    if "seconds" in record:
        value = record["times_faster"]
        basis = f"{report.duration(record['plain_seconds'])} / {report.duration(record['seconds'])}"
        outcome = f"{record['run']}: {report.figure(value)} times faster, {basis}"
    else:
        value = record["times_fewer"]
        outcome = f"{METHODS[record['method']]}, k = {record['k']}: {report.figure(value)} times fewer calls"
    target = record["target"]
    verdict = "" if target is None else f" (target {target:.3g}, {'met' if value >= target else 'MISSED'})"
    return f"{shape}, {outcome}{verdict}. {record['calls']:,} calls for {record['plain_calls']:,}"


def main(argv: list[str] | None = None) -> None:
    _parts.run("lookahead", PARTS, _line, argv)


if __name__ == "__main__":
    main()
