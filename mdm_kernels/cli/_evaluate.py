"""`mdm-kernels evaluate`: generative perplexity and entropy, swept over steps or temperature."""

import argparse
import itertools
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mdm_kernels import _files
from mdm_kernels._extras import require
from mdm_kernels.analysis import Scorer, _plots, _sweep
from mdm_kernels.analysis._sweep import Record, Sweep
from mdm_kernels.analysis._text_quality import PAPER_SCORER
from mdm_kernels.cli import _model_flags, _prompts, _sampling, _token_flags, _values
from mdm_kernels.cli._live_text import harmless
from mdm_kernels.models import TextModel

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_SAMPLES = 2**22  # Every sample's text stays in memory.
_MOST_BATCH_TOKENS = 2**16
_DEFAULT_BATCH_SIZE = 16
#: Flags that may change when a run resumes: they pick points, or leave the law of a sample alone.
_FREE_FLAGS = frozenset(
    {"steps", "temperature", "gumbel_cap", "samples", "batch_size", "device", "backend", "trust_remote_code"}
    | {"method", "out", "plot", "overwrite", "quiet", "prompt", "prompt_file", "encoding", "command"}
    | {"lookahead", "cache", "sampler_named"}
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = _values.integer(1)
    add = parser.add_argument_group("sweep").add_argument
    add("--steps", type=_listed(count), metavar="N,N,...", help="default: one per token")
    add("--temperature", type=_listed(_values.number(0)), metavar="T,T,...", help="default: 1")
    add("--samples", type=_values.integer(2), default=64, metavar="N", help="at each point (default: 64)")
    add(
        "--batch-size", type=count, default=_DEFAULT_BATCH_SIZE, metavar="N", help="samples between saves (default: 16)"
    )
    add("--seed", type=_values.seed, default=0, help="default: 0")
    add("--scorer", default=PAPER_SCORER, metavar="NAME", help=f"a causal LM (default: {PAPER_SCORER})")
    add("--scorer-revision", metavar="NAME", help="a branch, tag or commit of a --scorer on the hub (default: main)")

    group = parser.add_argument_group("text")
    add = group.add_mutually_exclusive_group().add_argument
    add("--prompt", action="append", metavar="TEXT", help="not scored; repeatable, and samples take them in turn")
    add("--prompt-file", metavar="FILE", help="one prompt per line; - is standard input")
    add = group.add_argument
    add("--encoding", help="of a file that is neither UTF-8 nor UTF-16, such as cp1252")
    add("--length", type=count, metavar="N", help="new tokens (default: all that an MDM has room for; else 64)")

    add = parser.add_argument_group("output").add_argument
    add("--out", type=Path, default="evaluation.json", metavar="FILE", help="resumed (default: evaluation.json)")
    add("--plot", type=Path, metavar="FILE", help=".png, .svg or .pdf (default: the same name as --out, as .png)")
    add("--overwrite", action="store_true", help="start afresh, and replace --out")
    add("--quiet", action="store_true", help="print the table alone")
    _model_flags.add_arguments(parser)
    _sampling.add_arguments(parser, skip=("--steps", "--temperature"))


def run(args: argparse.Namespace) -> None:
    plot = _plot_path(args)
    keys = _keys(args)
    for needed in ("tqdm", "matplotlib", "scipy"):  # Fail now, and not after the sampling.
        require(needed, "analysis")
    with _files.exclusive(args.out, "--out"), _files.exclusive(plot, "--plot"):
        _evaluate(args, keys, plot)


def _evaluate(args: argparse.Namespace, keys: list[Record], plot: Path) -> None:
    prompts = _prompts.read(args.prompt, args.prompt_file, args.encoding)
    model = _model_flags.load(args)
    starts = _prompts.encoded(prompts, lambda text: model.prompt(text, args.length))
    options = [_sampling.generate_options(args, model, **key) for key in keys]
    sweep = Sweep(args.out, _settings(args, model, [text for _, text in prompts]), overwrite=args.overwrite)
    if not all(_is_key(point["key"]) for point in sweep.points):
        raise ValueError(f"{args.out} is damaged: choose another --out, or pass --overwrite to replace it")
    _sampling.warn_if_inexact(args)

    total = len(keys) * args.samples
    done = sum(min(args.samples, len(sweep.samples(key))) for key in keys)
    with sweep.journaling():
        if done < total:
            scorer = Scorer.from_pretrained(
                args.scorer, revision=args.scorer_revision, device=args.device, trust_remote_code=args.trust_remote_code
            )
            batch_size = _batch_size(args, starts)
            with _progress_bar(total, done, args.quiet) as bar:
                for key, keywords in zip(keys, options, strict=True):
                    for indices in sweep.missing(key, args.samples, batch_size):
                        sweep.add(key, _samples(args, model, scorer, starts, indices, keywords))
                        bar.update(len(indices))
    points = sweep.points
    print(_table(points))
    method = _sampling.sampler_name(args, model).replace("_", " ")
    if _sampling.is_approximate(args):
        method += f", APPROXIMATE {args.cache} cache"
    title = f"{model.name}, {method}, scored by {args.scorer}. Bars: 95% intervals."
    _plots.save(_plots.trade_off(*_curves(points), harmless(title)), plot)
    if not args.quiet:
        print(harmless(f"{total - done:,} new samples. Results: {args.out}. Plot: {plot}"), file=sys.stderr)


def _keys(args: argparse.Namespace) -> list[Record]:
    """What sets each point of the sweep apart."""
    axes = args.steps or [None], args.temperature or [1.0]
    points = math.prod(map(len, axes))
    if points * args.samples > _MOST_SAMPLES:
        raise ValueError(
            f"--samples {args.samples} at {points:,} point{'s' * (points > 1)} is more than the {_MOST_SAMPLES:,} "
            "samples that one run can hold: ask for fewer, or split them among files by --seed"
        )
    grid = itertools.product(*axes)
    return [{"steps": steps, "temperature": temperature, "gumbel_cap": args.gumbel_cap} for steps, temperature in grid]


def _batch_size(args: argparse.Namespace, starts: list[Tensor]) -> int:
    most = max(_DEFAULT_BATCH_SIZE, _MOST_BATCH_TOKENS // max(map(len, starts)))
    if min(args.batch_size, args.samples) > most and not args.quiet:
        print(f"--batch-size is held to {most:,}, to bound the memory", file=sys.stderr)
    return min(args.batch_size, most)


def _progress_bar(total: int, done: int, quiet: bool) -> Any:
    interval = 0.1 if sys.stderr.isatty() else 30  # A log gets a line now and then.
    tqdm = require("tqdm.auto", "analysis").tqdm
    return tqdm(total=total, initial=done, unit="sample", disable=quiet, mininterval=interval)


def _samples(
    args: argparse.Namespace, model: TextModel, scorer: Scorer, starts: list[Tensor], indices: range, keywords: Record
) -> list[Record]:
    x = [starts[index % len(starts)] for index in indices]
    seeds = [_sampling.sample_seed(args.seed, index) for index in indices]
    result = model.generate(x, seed=torch.tensor(seeds, device=model.device), **keywords)
    rows = zip(result.tokens.tolist(), result.order.tolist(), strict=True)
    texts = [_token_flags.text_of(args, model, ids, order) for ids, order in rows]
    # A tokenizer may tidy the text where the prompt ends, so the prompt is as much of it as the sample still shows.
    shown = [model.decode(start[start != model.mask_id]) for start in x]
    prompts = [_common_start(text, prompt) for text, prompt in zip(texts, shown, strict=True)]
    calls = (result.order.amax(1) + 1).tolist()
    records = _sweep.score(scorer, texts, result.tokens.masked_fill(result.order < 0, -1), calls, prompts)
    return [{"seed": seed, **record} for seed, record in zip(seeds, records, strict=True)]


def _common_start(text: str, prompt: str) -> str:
    return next(prompt[:size] for size in range(len(prompt), -1, -1) if text.startswith(prompt[:size]))


def _settings(args: argparse.Namespace, model: TextModel, prompts: list[str]) -> Record:
    # Unset flags are left out, so that a file still resumes when a release adds a flag.
    given = {name: value for name, value in vars(args).items() if value is not None and value is not False}
    given = {name: value for name, value in given.items() if name not in _FREE_FLAGS}
    given["sampler"] = _sampling.sampler_name(args, model)
    if _sampling.is_approximate(args):
        given["cache"] = args.cache
    if "schedule" in given:
        given["schedule"] = repr(given["schedule"])
    return {**given, "prompts": prompts, "weights_digest": _model_flags.weights_digest(model)}


def _is_key(key: Record) -> bool:
    if key.keys() != {"steps", "temperature", "gumbel_cap"} or key["temperature"] is None:
        return False
    return all(value is None or (type(value) in (int, float) and 0 <= value < math.inf) for value in key.values())


def _plot_path(args: argparse.Namespace) -> Path:
    for path in (args.out, args.plot):
        if path is not None and path.is_dir():
            raise IsADirectoryError(f"{path} is a folder, expected a file name")
    plot: Path = args.plot or args.out.with_suffix(".png")
    if plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"--plot must end in {', '.join(_PLOT_SUFFIXES)}, got {plot}")
    if _files.destination(plot) == _files.destination(args.out):
        raise ValueError(f"the plot would replace the results in {args.out}: give --out a name that ends in .json")
    return plot


def _noise(cap: float | None) -> str:
    return "exact" if cap is None else f"BIASED (cap {cap:g})"


def _table(points: list[Record]) -> str:
    rows = [("noise", "steps", "temperature", "samples", "calls", "perplexity (95%)", "entropy (95%)")]
    for point in points:
        key = point["key"]
        setting = (_noise(key["gumbel_cap"]), str(key["steps"] or "-"), f"{key['temperature']:g}", str(point["count"]))
        results = (_sweep.shown(point["perplexity"], 1), _sweep.shown(point["entropy"], 3))
        rows.append((*setting, f"{point['model_calls']:.1f}", *results))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _curves(points: list[Record]) -> tuple[dict[str, _plots.Curve], str]:
    """One curve along the more finely swept variable for each value of the other, and that variable."""
    spread = {name: len({point["key"][name] for point in points}) for name in ("temperature", "steps")}
    variable = max(spread, key=spread.__getitem__)

    def place(point: Record) -> float:
        value = point["key"][variable]
        return point["model_calls"] if value is None else value

    groups: dict[str, list[Record]] = {}
    for point in sorted(points, key=place):
        key = point["key"]
        steps = f"{key['steps']:,} steps" if key["steps"] else "default steps"
        other = f"temperature {key['temperature']:g}" if variable == "steps" else steps
        groups.setdefault(f"{_noise(key['gumbel_cap'])}, {other}", []).append(point)
    return {
        label: _plots.Curve([place(point) for point in group], group, group[0]["key"]["gumbel_cap"] is not None)
        for label, group in groups.items()
    }, variable


def _listed(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda word: list(dict.fromkeys(parse(part) for part in word.split(",")))
