"""Results as JSON, as Markdown tables that also read well in a terminal, and as a plot."""

import io
import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from mdm_kernels import _files
from mdm_kernels._bench import memory
from mdm_kernels._extras import require

Record = dict[str, Any]

FORMAT, VERSION = "mdm-kernels-bench", 1
COLORS = {
    "yours": "#CC79A7",
    "mdm_kernels, exact": "#0072B2",
    "exact": "#009E73",
    "not exact": "#E69F00",
    "yardstick": "#999999",
}


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def figure(value: float) -> str:
    """Three significant digits, with no exponent."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}" if value else "0"


def duration(seconds: float) -> str:
    units = ((3600, "h"), (1, "s"), (1e-3, "ms"))
    size, unit = next((pair for pair in units if seconds >= pair[0]), (1e-6, "us"))
    return f"{figure(seconds / size)} {unit}"


def time_of(result: Record) -> str:
    if "problem" in result:
        return str(result["problem"]).partition(":")[0]
    return ("~" if "scaled_from_rows" in result else "") + duration(result["seconds"])


def size(count: int | None) -> str:
    if count is None:
        return ""
    return "< 1 MiB" if count < memory.RESOLUTION else f"{figure(count / 2**20)} MiB"


def spread(timed: Record) -> str:
    """Half the distance between the quartiles, as a share of the median."""
    low, high = timed["quartiles"]
    return "one run" if timed["runs"] == 1 else f"{(high - low) / 2 / timed['seconds']:.1%} ({timed['runs']} runs)"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Short rows are padded."""
    grid = Table(*map(_escaped, header), box=box.MARKDOWN)
    for row in rows:
        grid.add_row(*map(_escaped, row))
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None, markup=False, emoji=False, force_jupyter=False).print(grid)
    return text.getvalue().strip()


def _escaped(text: str) -> str:
    return re.sub(r"[|\\]|<(?! )", r"\\\g<0>", printable(text))


def title(cell: Record) -> str:
    if "case" in cell:
        return printable(
            f"{cell['case']}, {' x '.join(f'{n:,}' for n in cell['shape'])} {cell['dtype']}, {cell['device']}"
        )
    rows = f"{cell['logits']} {'probabilities' if cell.get('takes') == 'probs' else 'logits'}"
    return printable(f"{cell['rows']:,} x {cell['vocab']:,} {cell['dtype']}, {rows}, {cell['device']}")


#: heading -> the field that a result needs for it, and its text.
_COLUMNS: dict[str, tuple[str, Callable[[Record], str]]] = {
    "sampler": ("name", lambda result: result["name"]),
    "exact": ("exact", lambda result: "yes" if result["exact"] else "no"),
    "time": ("name", time_of),
    "spread": ("seconds", spread),
    "GB/s": ("gb_per_second", lambda result: figure(result["gb_per_second"])),
    "reads": ("reads", lambda result: figure(result["reads"])),
    "peak memory": ("peak_bytes", lambda result: size(result["peak_bytes"])),
    "in a graph": ("graph", lambda result: time_of(result["graph"])),
}


def cell_table(cell: Record) -> str:
    """Of draws or of steps, the fastest first, with notes below."""
    results = sorted(cell["results"], key=lambda result: result.get("seconds", math.inf))
    columns = {heading: column for heading, column in _COLUMNS.items() if any(column[0] in one for one in results)}
    rows = [[text(one) if field in one else "" for field, text in columns.values()] for one in results]
    notes = []
    for one in results:
        if "problem" in one:
            notes.append(f"{one['name']}: {one['problem']}")
        if "scaled_from_rows" in one:
            notes.append(f"{one['name']}: timed on {one['scaled_from_rows']:,} rows and scaled up (~)")
        if "problem" in one.get("graph", {}):
            notes.append(f"{one['name']}, in a graph: {one['graph']['problem']}")
    return "\n".join([table(list(columns), rows), "", *(f"- {printable(note)}" for note in notes)]).rstrip()


def shown(cell: Record) -> str:
    return f"{title(cell)}\n\n{cell_table(cell)}"


def new_figure(width: float, height: float) -> Any:
    return require("matplotlib.figure", "bench").Figure(figsize=(width, height), layout="constrained")


def save_figure(drawing: Any, path: Path) -> None:
    with _files.atomic_path(path) as temporary:
        drawing.savefig(temporary, dpi=130, facecolor="white")


def _group(result: Record) -> str:
    if result["kind"] == "peer":
        return "exact" if result["exact"] else "not exact"
    return result["kind"] if result["kind"] in COLORS else "mdm_kernels, exact"


def draw_cell(axes: Any, cell: Record) -> None:
    """A dot for each contender, since a bar has no honest length on a logarithmic axis."""
    timed = sorted((result for result in cell["results"] if "seconds" in result), key=lambda result: result["seconds"])
    dots = {}
    for place, result in enumerate(timed):
        group, (low, high) = _group(result), result["quartiles"]
        axes.plot([1e3 * low, 1e3 * high], [place, place], color=COLORS[group], linewidth=2)
        dots[group] = axes.scatter(1e3 * result["seconds"], place, 80, COLORS[group], zorder=2)
        axes.annotate(time_of(result), (1e3 * high, place), (9, 0), textcoords="offset points", va="center", size=9)
    axes.set_yticks(range(len(timed)), [result["name"] for result in timed])
    axes.set(xscale="log", xlabel="milliseconds for one call (log scale)", ylim=(len(timed) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.grid(color="#eeeeee")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(title(cell), parse_math=False, fontsize=11)
    axes.margins(x=0.2)
    axes.legend(dots.values(), dots, loc="upper right", fontsize=9)


def plot(cells: Sequence[Record], path: Path) -> None:
    """One panel for each cell."""
    columns = math.ceil(math.sqrt(len(cells) / 2))
    rows, height = math.ceil(len(cells) / columns), 1.1 + 0.25 * max(len(cell["results"]) for cell in cells)
    drawing = new_figure(8 * columns, height * rows)
    for number, cell in enumerate(cells):
        draw_cell(drawing.add_subplot(rows, columns, number + 1), cell)
    save_figure(drawing, path)
