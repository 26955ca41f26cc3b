"""The sampler and draw flags that `generate`, `chat` and `evaluate` share."""

import argparse
import dataclasses
import sys
from collections.abc import Collection
from typing import Any, get_args

import mdm_kernels as mk
from mdm_kernels import models, schedules
from mdm_kernels._core.rules import RankName
from mdm_kernels._decode.lookahead.pace import MOST_LANES
from mdm_kernels.cli import _token_flags, _values
from mdm_kernels.models._kv_cache import APPROXIMATE_KINDS
from mdm_kernels.samplers import Sampler
from mdm_kernels.samplers._counts import CountsName

_SCHEDULES: dict[str, type[schedules.Schedule]] = {
    "linear": schedules.Linear,
    "cosine": schedules.Cosine,
    "cosine_squared": schedules.CosineSquared,
    "linear_sigma": schedules.LinearSigma,
    "geometric_sigma": schedules.GeometricSigma,
    "polynomial": schedules.Polynomial,
}
#: The flags that only some samplers take.
_SAMPLER_FLAGS = {
    "first_hitting": ("solver",),
    "ancestral": ("times", "remask", "eta", "loop"),
    "confidence": (
        *("rank", "threshold", "factor", "entropy_bound", "last", "rank_scores", "round_to"),
        *("counts", "noise", "anneal", "remask", "eta", "edit", "edit_steps"),
    ),
}
_SAMPLERS = {"first_hitting": mk.FirstHitting, "ancestral": mk.Ancestral, "confidence": mk.Confidence}
#: Together these say what a confidence step reveals, so a flag for one sets aside all of the model's own.
_REVEAL_RULE = ("rank", "threshold", "factor", "entropy_bound")
_REMASKING = {"ancestral": ("cap", "rescale", "conf", "loop"), "confidence": ("mask_predict", "p2")}
_PASSED_ON = (
    *("schedule", "guidance", "scores", "temperature", "top_k", "top_p", "min_p"),
    *("filter_order", "top_p_boundary", "method", "gumbel_cap", "backend", "lookahead"),
)
_EXACT_CACHES = {"auto": None, "exact": True, "off": False}
_SEED_STRIDE = 0x1E3779B97F4A7C15  # Odd, so that a run's seeds are distinct; large, so that near seeds share none.


class _StoreSampler(argparse.Action):
    """Tells `--sampler first_hitting` from the default, which gives way to a model's own sampler."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option_string: Any = None) -> None:
        namespace.sampler = value
        namespace.sampler_named = True


def add_arguments(parser: argparse.ArgumentParser, *, skip: Collection[str] = ()) -> None:
    """`skip` names flags, such as "--steps", that the command defines itself and gives to `generate_options`."""
    count, share, size = _values.integer(1), _values.number(0, 1), _values.number(0)

    def add(flag: str, text: str, **details: Any) -> None:
        if "choices" in details:
            details["type"] = _name
        if flag not in skip:
            group.add_argument(flag, help=text, **details)

    group = parser.add_argument_group("sampler")
    default = "default: the model's own, or else first_hitting"
    add("--sampler", default, choices=_SAMPLER_FLAGS, default="first_hitting", action=_StoreSampler)
    parser.set_defaults(sampler_named=False)
    add("--steps", "default: one per token; ancestral needs it, or --times", type=count, metavar="N")
    add("--schedule", f"{', '.join(_SCHEDULES)} (default: the model's)", type=_schedule, metavar="NAME[:NUMBERS]")
    blocks = "fill blocks of this many tokens from left to right; 0 is no blocks (default: the model's)"
    add("--block-length", blocks, type=_values.integer(0), metavar="N")
    align = "count blocks from the first mask or the first position (default: the model's, or else masks)"
    add("--block-align", align, choices=("masks", "absolute"))
    add("--guidance", "classifier-free guidance scale (default: 0)", type=float, metavar="SCALE")
    add("--shift-logits", "position i takes the logits of i - 1, as in Dream", action="store_true")
    add("--no-shift-logits", "do not, even if the model's family does", action="store_true")
    add("--scores", "which log-probabilities to report (default: processed)", choices=("processed", "raw"))

    group = parser.add_argument_group("speed")
    caches = "auto uses an exact one if there is one; prefix and dual are APPROXIMATE (default: auto)"
    add("--cache", caches, choices=(*_EXACT_CACHES, *APPROXIMATE_KINDS))
    drafts = "the same tokens in fewer calls, each on up to K states; best with --method gumbel (default: 1)"
    add("--lookahead", drafts, type=_lookahead, metavar="K|auto")

    group = parser.add_argument_group("with --sampler first_hitting")
    add("--solver", "with --steps (default: parallel)", choices=("parallel", "extrapolation", "predictor_corrector"))

    group = parser.add_argument_group("with --sampler ancestral")
    add("--times", "a falling time grid, such as 1,0.6,0.2,0", type=_numbers, metavar="T,T,...")
    add("--loop", "for --remask loop (default: 0.55,0.05,0.9)", type=_numbers, metavar="T_ON,T_OFF,ALPHA_ON")

    group = parser.add_argument_group("with --sampler ancestral or confidence")
    rules = "ReMDM's four rules are for ancestral, and need --eta; mask_predict and p2 are for confidence"
    add("--remask", rules, choices=(*_REMASKING["ancestral"], *_REMASKING["confidence"]))
    add("--eta", "the strength of remasking", type=size)

    group = parser.add_argument_group("with --sampler confidence")
    add("--rank", "what to reveal first (default: probability)", choices=get_args(RankName))
    add("--threshold", "reveal every position at least this confident", type=float)
    add("--factor", "Fast-dLLM's factor rule", type=size)
    add("--entropy-bound", "reveal the lowest entropies while their sum less the largest is within this", type=size)
    add("--last", "reveal this id, or this one token's text, last; repeatable", action="append", metavar="TOKEN")
    add("--rank-scores", "rank before or after temperature and filters (default: raw)", choices=("raw", "processed"))
    add("--round-to", "round confidence, ties and all, as LLaDA's code does", choices=("bfloat16", "float16"))
    add("--counts", "how the steps share the masks; cosine is MaskGIT's (default: equal)", choices=get_args(CountsName))
    add("--noise", "Gumbel noise on the ranks, as in MaskGIT or Dream's alg_temp (default: 0)", type=size)
    add("--anneal", "lower --noise to 0 over each block's steps", action="store_const", const=True)
    add("--edit", "replace a generated token by a draw at least this likely, as LLaDA2 does", type=share, metavar="P")
    add("--edit-steps", "the most calls that only edit a block (default: 16)", type=_values.integer(0), metavar="N")

    group = parser.add_argument_group("draws")
    add("--temperature", "0 is greedy (default: 1)", type=size, metavar="T")
    add("--final-temperature", "move to this in a straight line as the masks are revealed", type=size, metavar="T")
    repetition = "above 1, discourage every token in the sequence, as transformers does (default: 1)"
    add("--repetition-penalty", repetition, type=_values.number(0, exclusive=True), metavar="R")
    presence = "subtract this from the logit of each token that was generated (default: 0)"
    add("--presence-penalty", presence, type=_values.number(-1e6, 1e6), metavar="P")
    add("--top-k", "keep the K likeliest tokens", type=count, metavar="K")
    add("--top-p", "keep the likeliest tokens that hold this share of the mass", type=share, metavar="P")
    add("--min-p", "keep tokens at least P times as likely as the likeliest", type=share, metavar="P")
    add("--filter-order", "default: top_k_first", choices=("top_k_first", "top_p_first"))
    add("--top-p-boundary", "for the token that crosses P (default: keep)", choices=("keep", "drop"))
    add("--method", "both are exact (default: inverse_cdf)", choices=("inverse_cdf", "gumbel"))
    add("--gumbel-cap", "BIASED on purpose: cap the Gumbel noise, as float32 does at 16.6355", type=size, metavar="M")
    add("--backend", "default: auto", choices=("auto", "cpu", "cuda", "triton", "reference"), default="auto")
    _token_flags.add_arguments(parser)


def generate_options(args: argparse.Namespace, model: models.TextModel, **overrides: Any) -> dict[str, Any]:
    """The keywords for `model.generate`, all but the seed. `overrides`, such as steps=8, stand in for flags."""
    given = {name: value for name, value in {**vars(args), **overrides}.items() if value is not None}
    options = {name: given[name] for name in _PASSED_ON if name in given}
    if "gumbel_cap" in options and options.setdefault("method", "gumbel") != "gumbel":
        raise ValueError("--gumbel-cap truncates Gumbel noise, so it contradicts --method inverse_cdf")
    if args.shift_logits and args.no_shift_logits:
        raise ValueError("--shift-logits contradicts --no-shift-logits")
    if args.shift_logits or args.no_shift_logits:
        options["shift_logits"] = args.shift_logits
    if args.final_temperature is not None:
        first = given.get("temperature", 1.0)
        options["temperature"] = lambda revealed: first * (1 - revealed) + args.final_temperature * revealed
    penalties = {kind: given[f"{kind}_penalty"] for kind in ("repetition", "presence") if f"{kind}_penalty" in given}
    if penalties:
        options["process"] = mk.Penalty(**penalties)
    options["sampler"] = _sampler(sampler_name(args, model), given, model)
    options |= _blocks(args, model)
    options["cache"] = _cache(args, model)
    return options | _token_flags.options(args, model)


def sampler_name(args: argparse.Namespace, model: models.TextModel) -> str:
    own = (name for name, kind in _SAMPLERS.items() if isinstance(model.defaults.get("sampler"), kind))
    return args.sampler if args.sampler_named else next(own, args.sampler)


def is_approximate(args: argparse.Namespace) -> bool:
    return args.cache in APPROXIMATE_KINDS


def warn_if_inexact(args: argparse.Namespace) -> None:
    if args.gumbel_cap is not None:
        print(f"BIASED sampling: the Gumbel noise is capped at {args.gumbel_cap:g}", file=sys.stderr)
    if is_approximate(args):
        print(f"APPROXIMATE sampling: the {args.cache} cache changes the tokens", file=sys.stderr)


def backend_name(args: argparse.Namespace) -> str:
    return mk.backends.available(args.device)[0] if args.backend == "auto" else args.backend


def sample_seed(seed: int, index: int) -> int:
    """The seed of a run's sample number `index`. Given as --seed, it makes that sample the first."""
    return (seed + index * _SEED_STRIDE) % 2**63


def _blocks(args: argparse.Namespace, model: models.TextModel) -> dict[str, Any]:
    length = model.defaults.get("block_length") if args.block_length is None else args.block_length
    if length:
        return {"block_length": length, "block_align": args.block_align or model.defaults.get("block_align", "masks")}
    if args.block_align == "absolute":
        raise ValueError("--block-align absolute needs a --block-length of 1 or more")
    return {"block_length": None, "block_align": "masks"}


def _cache(args: argparse.Namespace, model: models.TextModel) -> bool | str | None:
    if args.cache in (None, "auto", "off"):
        return _EXACT_CACHES.get(args.cache)
    name = args.cache if is_approximate(args) else None
    if name and args.lookahead not in (None, 1, "auto"):
        raise ValueError(f"--lookahead gives exact tokens, so it contradicts the approximate --cache {name}")
    new_cache = getattr(model.denoiser, "new_cache", None)
    if new_cache is None or new_cache(name, 1, 1) is None:
        raise ValueError(f"{model.name} has no {args.cache} cache: leave out --cache")
    return name or True


def _sampler(chosen: str, given: dict[str, Any], model: models.TextModel) -> Sampler:
    for owner, names in _REMASKING.items():
        if owner != chosen and given.get("remask") in names:
            raise ValueError(f"--remask needs --sampler {owner} for {given['remask']}, and the sampler is {chosen}")
    for owner, flags in _SAMPLER_FLAGS.items():
        if stray := [flag for flag in flags if flag in given and flag not in _SAMPLER_FLAGS[chosen]]:
            raise ValueError(f"--{stray[0].replace('_', '-')} needs --sampler {owner}, and the sampler is {chosen}")
    keywords = {flag: given[flag] for flag in ("steps", *_SAMPLER_FLAGS[chosen]) if flag in given}
    if chosen == "first_hitting":
        return mk.FirstHitting(**keywords)
    if chosen == "ancestral":
        if ("steps" in keywords) == ("times" in keywords):
            raise ValueError("--sampler ancestral needs one of --steps and --times")
        return mk.Ancestral(**keywords)
    if "rank_scores" in keywords:
        keywords["scores"] = keywords.pop("rank_scores")
    if "round_to" in keywords:
        keywords["round_to"] = _values.DTYPES[keywords["round_to"]]
    if "last" in keywords:
        keywords["last"] = tuple(_token_flags.token_id(model, "--last", word) for word in keywords["last"])
    own = model.defaults.get("sampler")
    if not isinstance(own, mk.Confidence):
        return mk.Confidence(**keywords)
    if not keywords.keys().isdisjoint((*_REVEAL_RULE, "remask")):
        keywords = dict.fromkeys(_REVEAL_RULE) | keywords
    elif keywords.get("noise"):
        keywords = {"threshold": None} | keywords  # Noise ranks for a set count. Dream's keeps its rank.
    return dataclasses.replace(own, **keywords)


def _lookahead(word: str) -> int | str:
    try:
        return word if word == "auto" else _values.integer(1, MOST_LANES)(word)
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"expected auto or a number from 1 to {MOST_LANES}, got {word!r}") from None


def _name(word: str) -> str:
    return word.replace("-", "_")


def _numbers(word: str) -> tuple[float, ...]:
    try:
        return tuple(float(part) for part in word.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers separated by commas, got {word!r}") from None


def _schedule(word: str) -> schedules.Schedule:
    name, _, parameters = word.partition(":")
    if _name(name) not in _SCHEDULES:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(_SCHEDULES)}, got {name!r}")
    try:
        return _SCHEDULES[_name(name)](*(_numbers(parameters) if parameters else ()))
    except TypeError:
        raise argparse.ArgumentTypeError(
            f"{word!r} has too few or too many numbers: write, say, polynomial:2 or linear_sigma:0,10"
        ) from None
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
