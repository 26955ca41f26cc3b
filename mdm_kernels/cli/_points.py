"""The points of `evaluate`: each is a sampler with one value for every option. A point's key records them."""

import argparse
import functools
import inspect
import itertools
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mdm_kernels.analysis._plots import Curve
from mdm_kernels.analysis._store import Record, as_json
from mdm_kernels.cli import Parser, _sampling, _values
from mdm_kernels.cli._audit import _keyword, _load
from mdm_kernels.models._kv_cache import APPROXIMATE_KINDS
from mdm_kernels.models._training_state import flag

_FLAGS = Parser(prog="mdm-kernels evaluate", allow_abbrev=False)
_sampling.add_arguments(_FLAGS)
_UNSET = vars(_FLAGS.parse_args([]))
#: They leave the distribution of a sample alone, so they may change when a run resumes. So does an exact cache.
_FREE = ("backend", "method", "lookahead")
_WARNINGS = {"gumbel_cap": "BIASED cap", "cache": "APPROXIMATE cache"}


class Point(NamedTuple):
    args: argparse.Namespace
    """The flags of `generate` that give its samples."""
    user_class: Record
    """What the key says of a user's sampler and its keywords."""

    def key(self, defaults: Mapping[str, Any]) -> Record:
        key = dict.fromkeys(["steps", "gumbel_cap"]) | _values.given(self.args, _UNSET.keys() - {*_FREE, "cache"})
        key["sampler"] = _sampling.sampler_name(self.args, defaults)
        key["temperature"] = _sampling.temperature(self.args, defaults)
        if self.args.cache in APPROXIMATE_KINDS:
            key["cache"] = self.args.cache
        return as_json(dict(sorted(key.items())) | self.user_class)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Three of `generate`'s flags take lists here."""
    parser.conflict_handler = "resolve"
    _sampling.add_arguments(parser)
    add = _values.group(parser, "what to compare")
    samplers = f"{', '.join(_sampling.SAMPLERS)} or MODULE:CLASS, then any OPTION=V,V,... for it alone; repeatable"
    add("--sampler NAME", str, samplers, nargs="+", action="append", dest="samplers")
    swept = {"action": "append", "dest": "sweep"}
    add("--sweep OPTION=V,V,...", str, "values of any sampler, draw or token flag, such as top-p=0.8,0.9", **swept)
    add("--steps N,N,...", "steps={}".format, "short for --sweep steps=N,N,...", **swept)
    add("--temperature T,T,...", "temperature={}".format, "short for --sweep temperature=T,T,...", **swept)


def listed(args: argparse.Namespace) -> Iterator[Point]:
    """For each sampler, every combination of the values that are swept."""
    shared = dict(map(_swept_flag, args.sweep or ()))
    for names, *options in args.samplers or [[""]]:
        for name in names.split(","):
            if ":" in name:
                for flags in _combinations(shared):
                    yield from _with_user_class(_UNSET | vars(args) | flags, name, options)
            else:
                own = dict(map(_swept_flag, [f"sampler={name}", *options])) if name else {}
                for flags in _combinations(shared | own):
                    yield Point(argparse.Namespace(**_UNSET | vars(args) | flags), {})


def _with_user_class(flags: Record, name: str, options: list[str]) -> Iterator[Point]:
    kind = _load(name)
    source = zlib.crc32(Path(inspect.getfile(kind)).read_bytes())  # Once it is edited, it is another sampler.
    lists = {option: [_keyword(f"{option}={word}")[1] for word in words] for option, words in map(_split, options)}
    for keywords in _combinations(lists):
        point = argparse.Namespace(**flags | {"sampler": functools.partial(kind, **keywords)})
        recorded = {f"{kind.__name__}.{option}": value for option, value in keywords.items()}
        yield Point(point, {"sampler": f"{name} ({source:08x})", **recorded})


def _combinations(lists: dict[str, list[Any]]) -> Iterator[Record]:
    return (dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values()))


def _split(option: str) -> tuple[str, list[str]]:
    """Values that hold commas themselves are parted by semicolons."""
    name, equals, words = option.partition("=")
    if not equals:
        raise ValueError(f"expected OPTION=VALUES, such as threshold=0.5,0.9 or anneal=on, got {option!r}")
    return name.replace("-", "_"), words.removesuffix(";").split(";" if ";" in words else ",")


def _swept_flag(option: str) -> tuple[str, list[Any]]:
    name, words = _split(option)
    if name not in _UNSET:
        raise ValueError(f"{option!r} names no sampler, draw or token flag")
    if name in _FREE and len(words) > 1:
        raise ValueError(f"{flag(name)} does not change the distribution of the samples, so it cannot be swept")
    typed = {"on": [flag(name)], "off": []}
    return name, [getattr(_FLAGS.parse_args(typed.get(word, [f"{flag(name)}={word}"])), name) for word in words]


def label(key: Record, points: list[Record]) -> str:
    """The sampler, and the options in which the `points` differ."""
    parts = [str(key.get("sampler"))]
    for name, value in key.items():
        differs = any(point["key"].get(name) != value for point in points)
        if name != "sampler" and value is not None and (differs or name in _WARNINGS):
            parts.append(f"{_WARNINGS.get(name, name)} {value}".removesuffix(".0"))
    return ", ".join(parts)


def curves(points: list[Record]) -> tuple[dict[str, Curve], str]:
    """Curves, each along the option that its points sweep most finely, and what is on the x axis.

    That is the model calls, unless all curves sweep one number that hardly changes them, such as the temperature.
    """
    variables = [_variable(point["key"], points) for point in points]
    values = [point["key"].get(variable) for point, variable in zip(points, variables, strict=True)]
    calls = [point["model_calls"] for point in points]
    is_numeric = len(set(variables)) == 1 and all(type(value) in (int, float) for value in values)
    xs, axis = (values, variables[0]) if is_numeric and max(calls) < 2 * min(calls) else (calls, "model calls")
    found: dict[str, Curve] = {}
    for x, variable, point in sorted(zip(xs, variables, points, strict=True), key=lambda row: row[0]):
        name = f"{label(point['key'] | {variable: None}, points)}, by {variable}"
        curve = found.setdefault(name, Curve([], [], point["key"].get("gumbel_cap") is not None))
        curve.xs.append(x)
        curve.points.append(point)
    return dict(sorted(found.items())), axis


def _variable(key: Record, points: list[Record]) -> str:
    def neighbours(name: str) -> int:
        return sum(point["key"] | {name: None} == key | {name: None} for point in points)

    names = {name for point in points for name in point["key"]} - {"sampler", *_WARNINGS}
    return max(["steps", *sorted(names)], key=neighbours)
