"""`python -m benchmarks.lookahead`: the model calls and the time that lookahead saves, and what rounding changes."""

import functools
from collections import defaultdict
from pathlib import Path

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
_PLOTTED = ("embedded", "inverse_cdf", "distilbert_short", "distilbert")
_METHODS = {"gumbel": "Gumbel", "inverse_cdf": "inverse CDF"}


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
        outcome = f"{_METHODS[record['method']]}, k = {record['k']}: {report.figure(value)} times fewer calls"
    target = record["target"]
    verdict = "" if target is None else f" (target {target:.3g}, {'met' if value >= target else 'MISSED'})"
    return f"{shape}, {outcome}{verdict}. {record['calls']:,} calls for {record['plain_calls']:,}"


def _plot(records: list[Record], path: Path) -> None:
    against_k: dict[str, list[tuple[int, float]]] = defaultdict(list)
    against_length: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for record in records:
        mean = record["calls"] / record["seeds"]
        if record["case"] == "embedded":
            line = against_k[f"L = {record['length']}, {_METHODS[record['method']]}"]
            line += [(1, record["length"])] * (not line) + [(record["k"], mean)]
        if record["method"] == "gumbel" and record["k"] in (4, 16):
            against_length[f"{record['case']}, k = {record['k']}"].append((record["length"], mean))
    against_length["no lookahead"] = sorted({(record["length"], record["length"]) for record in records})

    drawing = report.new_figure(8, 3.8)
    left, right = drawing.subplots(1, 2, sharey=True)
    panels = ((left, against_k, "the embedded model", "lookahead, k"), (right, against_length, "Gumbel", "length, L"))
    for axes, lines, title, xlabel in panels:
        for label, points in lines.items():
            style = "k:" if label == "no lookahead" else "s--" if "CDF" in label else "o-"
            axes.plot(*zip(*sorted(points), strict=True), style, label=label)
        axes.set(xscale="log", yscale="log", title=title, xlabel=xlabel)
        xticks = sorted({x for points in lines.values() for x, _ in points})
        axes.set_xticks(xticks, map(str, xticks))
        axes.minorticks_off()
        axes.grid(color="#eeeeee")
        axes.spines[["top", "right"]].set_visible(False)
        if lines:
            axes.legend(fontsize=9, frameon=False)
    yticks = [2**power for power in range(2, 9)]
    left.set_yticks(yticks, map(str, yticks))
    left.set_ylabel("model calls for one sequence")
    report.save_figure(drawing, path)


def main(argv: list[str] | None = None) -> None:
    folder = _parts.run("lookahead", PARTS, _line, argv)
    if records := _parts.records(_parts.load(folder, "lookahead"), *_PLOTTED):
        _plot(records, (_parts.ROOT / "docs" / "figures" if folder == _parts.RESULTS else folder) / "lookahead.png")


if __name__ == "__main__":
    main()
