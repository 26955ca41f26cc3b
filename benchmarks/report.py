"""`python -m benchmarks.report`: writes the stored results into docs/performance.md and docs/figures/."""

import argparse
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks import _figures, _parts, end_to_end, grid, overheads, targets
from benchmarks._parts import Record
from mdm_kernels import _files
from mdm_kernels._bench import machine, report
from mdm_kernels._bench.report import duration, figure, table

_COMMANDS = ("targets", "grid", "end_to_end")


def _records(folder: Path, command: str, *parts: str) -> list[Record]:
    return _parts.records(_parts.load(folder, command), *parts)


def _hardware(folder: Path) -> str:
    users, notes = defaultdict(list), []
    for command in _COMMANDS:
        for name, part in _parts.load(folder, command).items():
            facts = part["machine"]
            users[f"{machine.summary(facts)}; {facts['date'][:10]}"].append(f"{command} {name}")
            if part["quick"] or not part["complete"]:
                notes.append(f"`{command} --only {name}` " + ("is a trial run." if part["quick"] else "was cut short."))
    lines = [f"{text} ({', '.join(parts)})." if len(users) > 1 else f"{text}." for text, parts in users.items()]
    return "\n".join(f"- {report.printable(line)}" for line in lines + notes)


def _headline(folder: Path) -> str:
    picture = "![The time of one call for each sampler](figures/headline.png)"
    cells = _records(folder, "grid", "headline")
    return "".join(f"{report.title(one)}:\n\n{report.cell_table(one)}\n\n{picture}" for one in cells)


def _targets(folder: Path) -> str:
    rows = [one for one in _records(folder, "targets") if one["target"]]
    if not rows:
        return ""
    rows += targets.from_other_results(folder)
    rows += [one for one in _records(folder, "targets", *overheads.PARTS) if not one["target"]]
    return table(["case", "measured", "target", "result", "from"], map(targets.columns, rows))


def _span(values: Iterable[float | None]) -> str:
    known = sorted(value for value in values if value is not None)
    return " to ".join(dict.fromkeys(figure(value) for value in known[:1] + known[-1:]))


def _grid_row(cells: list[Record]) -> list[str]:
    """One shape: the times on its first float32 logits, Zipf where there are some, and the leads over all its cells."""
    shown = min(cells, key=lambda one: (one["logits"] != "zipf", one["dtype"] != "float32"))
    own = [grid.fastest(shown, "ours", method) for method in ("inverse CDF", "Gumbel")]
    peer, exact_peer, in_full = (
        grid.fastest(shown, "peer"),
        grid.fastest(shown, "peer", exact=True),
        shown.get("in_full"),
    )

    def time_of(result: Record | None) -> str:
        if result is None or "seconds" not in result:
            return result["problem"].partition(":")[0] if result else ""
        return report.time_of(result) + " (one run)" * (result["runs"] == 1)

    return [
        f"{shown['rows']:,} x {shown['vocab']:,}",
        *(f"{time_of(one)} ({figure(one['reads'])})" if one else "failed" for one in own),
        f"{time_of(peer)}: {peer['name']}" if peer else "",
        time_of(in_full),
        time_of(exact_peer),
        *(_span(grid.lead(one, method) for one in cells) for method in ("inverse CDF", "Gumbel")),
    ]


def _grid_table(cells: list[Record]) -> str:
    shapes = defaultdict(list)
    for one in cells:
        shapes[one["vocab"], one["rows"]].append(one)
    header = ["rows x V", "inverse CDF (reads)", "Gumbel (reads)", "fastest peer", "it, on all rows"]
    header += ["fastest exact peer", "lead, inverse CDF", "lead, Gumbel"]
    return table(header, (_grid_row(shapes[shape]) for shape in sorted(shapes)))


def _left_out(cells: list[Record]) -> str:
    shapes: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for one in cells:
        for result in one["results"]:
            if "problem" in result:
                shape = f"{one['rows']:,} x {one['vocab']:,}"
                shapes[shape, result["problem"].partition(":")[0]][result["name"]].append(one["dtype"])
    lines = (f"- {shape}, {problem}: {'; '.join(names)}." for (shape, problem), names in shapes.items())
    return "\n".join(map(report.printable, lines))


def _grid(folder: Path) -> str:
    cells = _records(folder, "grid", *map(str, grid.SHAPES))
    picture = "![Our lead over the fastest peer, for each shape](figures/grid.png)"
    return "\n\n".join(filter(None, [_grid_table(cells), _left_out(cells), picture])) if cells else ""


def _real(folder: Path) -> str:
    cells = _records(folder, "grid", "real")
    return "\n\n".join(filter(None, [_grid_table(cells), _left_out(cells)])) if cells else ""


def _pivot(corner: str, entries: list[tuple[str, str, str]]) -> str:
    values = {(left, top): text for left, top, text in entries}
    lefts, tops = (list(dict.fromkeys(key[side] for key in values)) for side in (0, 1))
    rows = ([left, *(values.get((left, top), "") for top in tops)] for left in lefts)
    return table([corner, *tops], rows) if entries else ""


def _instruction_sets(folder: Path) -> str:
    entries = []
    for one in _records(folder, "targets", "instruction_sets"):
        kernels, _, draw = one["case"].partition(" kernels, ")
        entries.append((kernels, draw, f"{duration(one['timings'][0]['seconds'])} ({figure(one['value'])})"))
    return _pivot("kernels", entries)


def _redone(folder: Path) -> str:
    rows = _records(folder, "targets", "redone")
    return _pivot("logits", [(one["logits"], f"V = {one['vocab']:,}", f"{one['value']:.2f}%") for one in rows])


def _runs_table(runs: list[Record]) -> str:
    rows = []
    for run in runs:
        rows.append([f"{run['model']} ({figure(run['parameters'] / 1e6)}M)"])
        rows[-1] += [f"{run[key]:,}" for key in ("batch", "length", "steps")]
        rows[-1] += [duration(one["seconds"]) + " †" * (one.get("runs") == 1) for one in run["samplers"].values()]
        rows[-1] += [
            figure(end_to_end.speedup(run, baseline)) for baseline in (end_to_end.CACHED, end_to_end.COIN_FIRST)
        ]
    header = ["model", "batch", "L", "steps", *runs[0]["samplers"], "lead over cached", "lead over coin-first"]
    return table(header, rows)


def _measured_runs(folder: Path) -> str:
    runs = [one for one in _records(folder, "end_to_end") if "modelled_from" not in one]
    picture = "![The lead of first hitting against the baseline's steps, for each model size](figures/end_to_end.png)"
    return f"{_runs_table(runs)}\n\n{picture}" if runs else ""


def _modelled_runs(folder: Path) -> str:
    runs = _records(folder, "end_to_end", "modelled")
    if not runs:
        return ""
    costs = ([name, duration(cost["seconds"]), report.spread(cost)] for name, cost in runs[0]["modelled_from"].items())
    return f"{table(['measured part', 'time', 'spread'], costs)}\n\nModelled from those:\n\n{_runs_table(runs)}"


#: Each marked section of the page, with the command that measures it.
SECTIONS: dict[str, tuple[Callable[[Path], str], str]] = {
    "hardware": (_hardware, "targets"),
    "headline": (_headline, "grid"),
    "targets": (_targets, "targets"),
    "grid": (_grid, "grid"),
    "real": (_real, "grid"),
    "instruction_sets": (_instruction_sets, "targets"),
    "redone": (_redone, "targets"),
    "measured_runs": (_measured_runs, "end_to_end"),
    "modelled_runs": (_modelled_runs, "end_to_end"),
}


def filled(page: str, folder: Path) -> str:
    for name, (write, command) in SECTIONS.items():
        opening, closing = f"<!-- results: {name} -->", "<!-- end -->"
        found = re.search(f"{opening}((?!<!-- results).)*?{closing}", page, re.DOTALL)
        if found is None:
            raise ValueError(f"the page lacks the markers {opening} and {closing}")
        body = write(folder) or f"Not measured: run `python -m benchmarks.{command}`."
        page = f"{page[: found.start()]}{opening}\n{body}\n{closing}{page[found.end() :]}"
    return page


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=_parts.RESULTS, help="default: benchmarks/results")
    parser.add_argument("--docs", type=Path, default=_parts.ROOT / "docs", help="holds performance.md (default: docs)")
    args = parser.parse_args(argv)
    page, figures, folder = args.docs / "performance.md", args.docs / "figures", args.results
    try:
        if not any(_parts.load(folder, command) for command in _COMMANDS):
            raise ValueError(f"{folder} holds no results: run python -m benchmarks.targets, .grid or .end_to_end")
        text = filled(page.read_text(encoding="utf-8"), folder)
        for one in _parts.load(folder, "grid").get("headline", {}).get("records", []):
            _figures.headline(one, _parts.load(folder, "grid")["headline"]["machine"], figures / "headline.png")
        if cells := _records(folder, "grid", *map(str, grid.SHAPES)):
            _figures.leads(cells, figures / "grid.png")
        if runs := _records(folder, "end_to_end"):
            _figures.whole_runs(runs, figures / "end_to_end.png")
        _files.write_text(page, text)
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"report: error: {report.printable(str(error))}")
    print(f"Wrote {page} and its figures.")


if __name__ == "__main__":
    main()
