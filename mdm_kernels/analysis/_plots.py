"""Plots of a sweep. They never touch pyplot, so they need no display."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mdm_kernels import _files
from mdm_kernels._extras import require
from mdm_kernels.analysis._store import Record

LABELS = {"perplexity": "generative perplexity", "entropy": "sentence entropy (nats)"}
_MARKERS = "osD^v<>P"


class Curve(NamedTuple):
    xs: list[Any]
    points: list[Record]
    biased: bool = False


def panels(count: int, width: float = 10.0, height: float = 3.9) -> tuple[Any, Any]:
    figure = require("matplotlib.figure", "analysis").Figure(figsize=(width, height), layout="constrained")
    row = figure.subplots(1, count, squeeze=False)[0]
    for axes in row:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, row


def save(figure: Any, path: str | os.PathLike[str], creator: str = "mdm-kernels") -> None:
    with _files.atomic_path(path) as temporary:
        figure.savefig(temporary, dpi=120, metadata={"Creator": creator})


def with_errors(points: Sequence[Record], name: str) -> tuple[Any, Any]:
    """Values, and their distances down and up to the ends of their intervals, as `errorbar` takes them."""
    value, low, high = np.array([[point[name][end] for point in points] for end in ("value", "low", "high")], float)
    return value, [value - low, high - value]


def _plain_log_axis(axis: Any) -> None:
    """A logarithmic axis with ordinary numbers at 1, 2 and 5, or closer if it spans less than a decade."""
    ticker = require("matplotlib.ticker", "analysis")
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    low, high = axis.get_view_interval()
    spaced = ticker.LogLocator(subs=(1, 2, 5) if high < 3000 * low else (1,))
    axis.set_major_locator(spaced if high > 8 * low else ticker.MaxNLocator(6))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
    axis.set_minor_locator(ticker.NullLocator())


def trade_off(curves: Mapping[str, Curve], variable: str, title: str) -> Any:
    """Perplexity and entropy against `variable`, and against each other."""
    figure, (left, middle, right) = panels(3)
    _draw(left, curves, variable, "perplexity")
    _draw(middle, curves, variable, "entropy")
    for number, curve in enumerate(curves.values()):
        (perplexity, down_up), (entropy, left_right) = (with_errors(curve.points, name) for name in LABELS)
        right.errorbar(entropy, perplexity, down_up, left_right, elinewidth=0.6, **_style(number, curve))
    right.set(xlabel=LABELS["entropy"], ylabel=LABELS["perplexity"])
    _plain_log_axis(left.yaxis)
    _plain_log_axis(right.yaxis)
    return _captioned(figure, curves, title)


def divergence(curves: Mapping[str, Curve], variable: str, title: str) -> Any:
    """`kl` against `variable`."""
    figure, (axes,) = panels(1, width=9, height=5.5)
    _draw(axes, curves, variable, "kl")
    return _captioned(figure, curves, title)


def _draw(axes: Any, curves: Mapping[str, Curve], variable: str, measure: str) -> None:
    for number, curve in enumerate(curves.values()):
        axes.errorbar(curve.xs, *with_errors(curve.points, measure), capsize=2, **_style(number, curve))
    axes.set(xlabel=variable, ylabel=LABELS.get(measure, "kl (nats a sequence)"))
    if variable in ("steps", "model calls"):
        _plain_log_axis(axes.xaxis)
    if variable == "steps":
        steps = sorted({x for curve in curves.values() for x in curve.xs})
        axes.set_xticks(steps[:: math.ceil(len(steps) / 5)])


def _style(number: int, curve: Curve) -> Record:
    line = "--" if curve.biased else "-"
    return {"color": f"C{number}", "marker": _MARKERS[number % len(_MARKERS)], "markersize": 4, "linestyle": line}


def _captioned(figure: Any, curves: Mapping[str, Curve], title: str) -> Any:
    title, *labels = (text.replace("$", r"\$") for text in (title, *curves))  # Or a name could be read as a formula.
    figure.legend(figure.axes[0].containers, labels, loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(title, fontsize="medium", wrap=True)
    return figure
