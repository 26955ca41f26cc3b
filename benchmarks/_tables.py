"""The text that `benchmarks.report` puts in the pages. Each function takes the stored parts that it shows."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from benchmarks import end_to_end, grid, lookahead
from benchmarks._parts import Parts, Record, records
from mdm_kernels._bench.report import duration, figure, printable, size

#: Of each part, the places of the records that are shown: the smallest and largest shapes.
OVERHEADS = {
    "small_calls": (1, 0),
    "ancestral_steps": (-1,),
    "first_hitting_runs": (0, -1),
    "confidence_runs": (0, -1),
    "adaptive_runs": (0, -1),
}
_LOOKAHEAD_RUNS = ("k = 4", "k = auto", "two ranks, k = 2")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Not padded, so that a new figure changes only its own line of a page."""
    first, *others = (printable(f"| {' | '.join(line)} |") for line in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *others])


def _pivot(corner: str, values: dict[tuple[str, str], str]) -> str:
    lefts = dict.fromkeys(left for left, _ in values)
    tops = dict.fromkeys(top for _, top in values)
    return _table([corner, *tops], ([left, *(values.get((left, top), "") for top in tops)] for left in lefts))


def headline(parts: Parts) -> str:
    (cell,) = records(parts)
    ours = grid.fastest(cell, "ours", "inverse CDF")
    if ours is None:
        raise ValueError("the inverse CDF failed in the headline: see python -m benchmarks.grid --only headline")
    usual = next(one for one in cell["results"] if one["name"] == "Gumbel float32")
    samplers = {
        "`mk.sample`": ours,
        "fastest peer: {name}": grid.fastest(cell, "peer"),
        "fastest exact peer: {name}": grid.fastest(cell, "peer", exact=True),
        "usual peer: {name}": usual,
    }
    rows = (
        [
            label.format(**one),
            duration(one["seconds"]),
            figure(one["seconds"] / ours["seconds"]),
            size(one.get("peak_bytes")),
        ]
        for label, one in samplers.items()
        if one and "seconds" in one
    )
    return _table(["sampler", "time", "ratio", "extra memory"], rows)


def reads(parts: Parts) -> str:
    draws = records(parts)
    values = {(f"{one['kernels']}, {one['dtype']}", one["draw"]): figure(one["value"]) for one in draws}
    return f"{_pivot('kernels, logits', values)}\n\nOne read took {duration(draws[0]['seconds'][1])}."


def draw_options(parts: Parts) -> str:
    allowed, _, bias, _ = (figure(one["value"]) for one in records(parts))
    return f"An `allowed` mask multiplies a draw's time by {allowed}, and a `bias` by {bias}."


def losses(parts: Parts) -> str:
    lost: dict[int, set[int]] = defaultdict(set)
    for cell in records(parts):
        lead = grid.lead(cell, "inverse CDF")
        if lead is not None and lead < 1:
            lost[cell["vocab"]].add(cell["rows"])
    shapes = [f"[{rows}, {vocabulary}]" for vocabulary in sorted(lost) for rows in sorted(lost[vocabulary])]
    return f"A peer beat the inverse CDF at {', '.join(shapes)}." if shapes else "No peer beat the inverse CDF."


def overheads(parts: Parts) -> str:
    rows = []
    for name, places in OVERHEADS.items():
        for record in (parts[name]["records"][place] for place in places):
            seconds = record["seconds"][::-1] if record["unit"] == "x faster" else record["seconds"]
            rows.append([record["case"], *map(duration, seconds)])
    return _table(["call, logits", "ours", "bare loop"], rows)


def whole_runs(parts: Parts) -> str:
    rows = []
    for run in records(parts):
        if run["paper_steps"] == end_to_end.PAPER_STEPS:
            model = f"{figure(run['parameters'] / 1e6)}M" + ", modelled" * ("modelled_from" in run)
            leads = (end_to_end.speedup(run, baseline) for baseline in (end_to_end.CACHED, end_to_end.COIN_FIRST))
            seconds = run["samplers"][end_to_end.OURS]["seconds"]
            rows.append([model, f"[{run['batch']}, {run['length']}]", duration(seconds), *map(figure, leads)])
    return _table(["parameters", "[B, L]", "first hitting", "lead over cached", "over coin-first"], rows)


def caches(parts: Parts) -> str:
    rows = []
    for record in records(parts):
        before, after = record["runs"].values()
        if "speedup" in record:
            case = f"the cache, {figure(record['parameters'] / 1e6)}M parameters"
            rows.append([case, duration(before["seconds"]), duration(after["seconds"]), figure(record["speedup"])])
        else:
            calls = before["model_calls"], after["model_calls"]
            rows.append(["`stop`", *(f"{count} calls" for count in calls), figure(calls[0] / calls[1])])
    return _table(["case", "without", "with", "ratio"], rows)


def lookahead_calls(parts: Parts) -> str:
    """The longest sequences of each case."""
    longest: dict[str, int] = defaultdict(int)
    for one in records(parts):
        longest[one["case"]] = max(longest[one["case"]], one["length"])
    values = {}
    for one in records(parts):
        if one["length"] == longest[one["case"]]:
            method = "" if one["method"] == "gumbel" else f", {lookahead.METHODS[one['method']]}"
            case = f"{one['case']}{method} ({one['length']}, {one['seeds']})"
            values[case, f"k={one['k']}"] = figure(one["times_fewer"])
    return _pivot("case (length, seeds)", values)


def lookahead_times(parts: Parts) -> str:
    rows = (
        [
            f"{one['case']}, {one['run'].replace(' = ', '=')}",
            duration(one["plain_seconds"]),
            figure(one["times_faster"]),
        ]
        for one in records(parts)
        if one["run"] in _LOOKAHEAD_RUNS
    )
    return _table(["case", "without", "times faster"], rows)


def rounding(parts: Parts) -> str:
    return " ".join(
        f"In {one['case']}, {one['changed']} of {one['draws']:,} draws changed, "
        f"and `logprobs` moved by at most {one['largest_logprob_gap']:.2g}."
        for one in records(parts)
    )


def _mebibytes(run: Record) -> str:
    return "unknown" if run["peak_bytes"] is None else f"{run['peak_bytes'] / 2**20:,.0f}"


def adapters(parts: Parts) -> str:
    rows = []
    for one in records(parts):
        steps = one["theirs"], one["ours"]
        shape = "\N{MULTIPLICATION SIGN}".join(f"{count:,}" for count in one["shape"][1:])
        milliseconds = " → ".join(figure(1e3 * step["seconds"]) for step in steps)
        rows.append([one["case"], shape, milliseconds, figure(one["speedup"]), " → ".join(map(_mebibytes, steps))])
    return _table(["step", "logits", "ms", "speed-up", "MiB"], rows)


def likelihood(parts: Parts) -> str:
    rows = []
    for one in records(parts):
        ours, theirs = one["elbo"], one["llada"]
        if ours["coverage"] is None:
            bias = theirs["mean"] - ours["mean"]
            cells = [f"0, in {ours['passes']} copies", f"{theirs['error']:.2f}, biased by {bias:.1f}", "", ""]
        else:
            cells = [f"{ours['error']:.2f}", f"{theirs['error']:.2f}"]
            cells += [str(theirs["passes_for_the_same_error"]), f"{ours['coverage']:.0%}"]
        rows.append([str(one["tokens"]), *cells])
    return _table(["N", "our error, nats", "LLaDA's", "copies LLaDA's needs", "intervals holding the mean"], rows)


def log_prob(parts: Parts) -> str:
    columns = {"x amax on float32": "reads", "x faster": "speed-up", "x the peak memory": "share of memory"}
    values = {
        (one["dtype"], columns[one["unit"]]): "unknown" if one["value"] is None else figure(one["value"])
        for one in records(parts)
    }
    return _pivot("logits", values)
