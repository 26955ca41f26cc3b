"""`mdm-kernels evaluate`: the quality of samples against the model calls that they took, for several samplers."""

import argparse
import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mdm_kernels import _files, generate
from mdm_kernels._extras import require
from mdm_kernels.analysis import Scorer, _plots, _sweep
from mdm_kernels.analysis._store import Record
from mdm_kernels.analysis._sweep import Sweep
from mdm_kernels.analysis._text_quality import PAPER_SCORER
from mdm_kernels.cli import _model_flags, _points, _prompts, _sampling, _values
from mdm_kernels.cli._live_text import harmless, progress_bar
from mdm_kernels.cli._points import Point
from mdm_kernels.models._gaps import before_gap
from mdm_kernels.models._training_state import flag
from mdm_kernels.testing import MarkovChain, why_no_kl

#: Draws and measures the samples of one point that have the given numbers and seeds.
Sampling = Callable[[range, list[int]], list[Record]]

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_SAMPLES = 2**22  # Every sample stays in memory.
_DECIMALS = {"perplexity": 1, "entropy": 3, "kl": 2}
_ORACLE_LENGTH = 32
#: The flags that mean nothing without a model and its tokenizer, and the one that hides a draw's true probability.
_NOT_FOR_ORACLE = (
    "shift_logits",
    "stop_text",
    "standard_residues",
    "model",
    "prompt",
    "prompt_file",
    "last",
    "exclude",
    "allow",
    "bias",
    "stop",
    "gumbel_cap",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = _values.group(parser, "measuring")
    add("--oracle", bool, "use an exact Markov chain in place of a model, and measure kl; nothing is downloaded")
    add("--scorer NAME", str, "the causal LM that judges a model's samples", PAPER_SCORER)
    add("--scorer-revision NAME", str, "a branch, tag or commit of a --scorer on the hub (default: main)")
    add("--samples N", _values.integer(2), "at each point", 64)
    add("--batch-size N", _values.batch_size, "samples between saves", 16)
    add("--seed N", _values.seed, "sample i has the same seed at every point", 0)

    add = _values.group(parser, "output")
    add("--out FILE", Path, "the results, which a later run adds to", "evaluation.json")
    add("--plot FILE", Path, ".png, .svg or .pdf (default: a .png named after --out)")
    add("--overwrite", bool, "start afresh, and replace --out")
    add("--quiet", bool, "print the table alone")
    _prompts.add_arguments(parser)
    _model_flags.add_arguments(parser)
    _points.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    points = list(itertools.islice(_points.listed(args), _MOST_SAMPLES // args.samples + 1))
    if len(points) * args.samples > _MOST_SAMPLES:
        raise ValueError(
            f"--samples {args.samples} at each point is more than the {_MOST_SAMPLES:,} samples that one run can hold: "
            "ask for fewer, or split them among files by --seed"
        )
    for needed in ("matplotlib", "scipy"):  # Fail now, and not after the sampling.
        require(needed, "analysis")
    creator = f"mdm-kernels evaluate {os.fsencode(args.out.name).hex()}"
    plot = _plot_path(args, creator)
    with _files.exclusive(args.out, "--out"), _files.exclusive(plot, "--plot"):
        subject = _Oracle(args) if args.oracle else _Model(args)
        sweep = Sweep(args.out, subject.settings, overwrite=args.overwrite)
        if not sweep.is_from_version_1:
            sweep.require(subject.identity)
        added = _fill(args, subject, sweep, points)
        results = sweep.points
        _print_table(results)
        figure = _plots.divergence if args.oracle else _plots.trade_off
        _plots.save(figure(*_points.curves(results), harmless(subject.title)), plot, creator)
    if not args.quiet:
        print(harmless(f"{added:,} new samples. Results: {args.out}. Plot: {plot}"), file=sys.stderr)


class _Model:
    """A model's samples, judged by a causal LM."""

    def __init__(self, args: argparse.Namespace) -> None:
        prompts = _prompts.read(args.prompt, args.prompt_file, args.encoding)
        self._args = args
        self._model = model = _model_flags.load(args)
        self._starts = _prompts.encoded(prompts, lambda text: model.prompt(text, args.length))
        self.defaults = model.defaults
        self.settings = _model_flags.settings(args, model, ("model", "revision", "scorer", "scorer_revision"))
        self.settings |= {"oracle": None, "seed": args.seed, "length": args.length, "prompts": list(prompts.values())}
        self.identity = _model_flags.identity(model) | {"model_defaults": [model.defaults, model.stop_strings]}
        self.identity["model_length"] = None if args.length else model.prompt_length
        self.title = f"{model.name}, scored by {args.scorer}. Bars: 95% intervals."

    def sampling(self, point: Point) -> Sampling:
        model, options = _sampling.configured(point.args, self._model)

        def draw(indices: range, seeds: list[int]) -> list[Record]:
            numbers = [index % len(self._starts) for index in indices]
            result = model.generate([self._starts[number] for number in numbers], seed=seeds, **options)
            prompts = [before_gap(self.settings["prompts"][number]) for number in numbers]
            texts = [model.decode(row, prompt=prompt) for row, prompt in zip(result.tokens, prompts, strict=True)]
            return _sweep.score(self._scorer, texts, result, prompts)

        return draw

    def load_scorer(self, sweep: Sweep) -> None:
        """Before samples are added. Results can be shown without the scorer."""
        args = self._args
        self._scorer = Scorer.from_pretrained(
            args.scorer, revision=args.scorer_revision, device=args.device, trust_remote_code=args.trust_remote_code
        )
        if not sweep.is_from_version_1:
            sweep.require({"scorer_checksum": _model_flags.checksum(self._scorer.model)})


class _Oracle:
    """Samples of a chain whose true probabilities are known."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._length = args.length or _ORACLE_LENGTH
        self.defaults: Record = {}
        self.identity: Record = {}
        self.settings = {"oracle": "counting", "seed": args.seed, "length": self._length}
        self.title = f"{self._length} tokens of a Markov chain, from its exact denoiser. Bars: 95% intervals."

    def sampling(self, point: Point) -> Sampling:
        if stray := list(_values.given(point.args, _NOT_FOR_ORACLE)):
            raise ValueError(f"{flag(stray[0])} does not apply to --oracle")
        options = _sampling.decoding_options(point.args, self.defaults, ())
        if reason := why_no_kl(**options):
            raise ValueError(f"kl does not apply to {point.key({})['sampler']} with these options. {reason}")
        options["scores"] = "processed"
        chain = MarkovChain.counting()

        def draw(indices: range, seeds: list[int]) -> list[Record]:
            x = torch.full((len(indices), self._length), chain.mask_id, device=point.args.device)
            result = generate(chain, x, mask_id=chain.mask_id, seed=seeds, **options)
            terms = result.logprobs.sum(1) - chain.log_prob(result.tokens)
            columns = zip(terms.round(decimals=9).tolist(), _sweep.model_calls(result), strict=True)
            return [{"kl": kl, "model_calls": calls} for kl, calls in columns]

        return draw


def _fill(args: argparse.Namespace, subject: _Model | _Oracle, sweep: Sweep, points: list[Point]) -> int:
    """Draw the samples that `sweep` lacks, and return their number. All points are checked first."""

    def samples(draw: Sampling, indices: range) -> list[Record]:
        seeds = [_sampling.sample_seed(args.seed, index) for index in indices]
        return [{"seed": seed, **record} for seed, record in zip(seeds, draw(indices, seeds), strict=True)]

    work: list[tuple[Record, Sampling]] = []
    for point in points:
        key = point.key(subject.defaults)
        if len(sweep.samples(key)) < args.samples and all(key != listed for listed, _ in work):
            work.append((key, subject.sampling(point)))
            _sampling.warn_if_inexact(point.args)
    if work and isinstance(subject, _Model):
        subject.load_scorer(sweep)
    for key, draw in work:
        if sweep.is_from_version_1 and sweep.samples(key):
            sweep.require_repeat(sweep.samples(key)[0]["loss"], samples(draw, range(1))[0]["loss"])
    total = sum(args.samples - len(sweep.samples(key)) for key, _ in work)
    with sweep.journaling(), progress_bar(total, 0, "sample", args.quiet) as bar:
        for key, draw in work:
            for indices in sweep.missing(key, args.samples, args.batch_size):
                sweep.add(key, samples(draw, indices))
                bar.update(len(indices))
    return total


def _plot_path(args: argparse.Namespace, creator: str) -> Path:
    """By default, the first name after --out's that is free, or holds the plot that `creator` saved."""
    results = _files.destination(args.out)
    if results.suffix.lower() in _PLOT_SUFFIXES or (args.plot and _files.destination(args.plot) == results):
        raise ValueError(f"the plot would replace the results in {args.out}: give --out a name that ends in .json")
    if args.plot and args.plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"--plot must end in {', '.join(_PLOT_SUFFIXES)}, got {args.plot}")
    names = (args.out.with_suffix(f".{number}.png" if number > 1 else ".png") for number in itertools.count(1))
    return args.plot or next(
        name
        for name in names
        if not os.path.lexists(name) or (name.is_file() and creator.encode() in name.read_bytes())
    )


def _print_table(points: list[Record]) -> None:
    measures = [name for name in _DECIMALS if name in points[0]]
    table = Table("sampler", "samples", "calls", *(f"{name} (95%)" for name in measures), box=None, pad_edge=False)
    for point in points:
        label = Text(harmless(_points.label(point["key"], points)))
        quality = (_sweep.shown(point[name], _DECIMALS[name]) for name in measures)
        table.add_row(label, str(point["count"]), f"{point['model_calls']:.1f}", *quality)
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)
