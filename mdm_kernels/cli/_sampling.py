"""The sampler and draw flags that `generate`, `chat` and `evaluate` share. A flag that is not typed is None."""

import argparse
import copy
import dataclasses
import inspect
import sys
from collections.abc import Mapping
from typing import Any, get_args

import mdm_kernels as mk
from mdm_kernels import models, schedules
from mdm_kernels._core.rules import RankName
from mdm_kernels.cli import _model_flags, _token_flags, _values
from mdm_kernels.cli._values import count, integer, number
from mdm_kernels.models._gaps import checked_stop_strings
from mdm_kernels.models._kv_cache import APPROXIMATE_KINDS
from mdm_kernels.models._training_state import flag

SAMPLERS: dict[str, Any] = {"first_hitting": mk.FirstHitting, "ancestral": mk.Ancestral, "confidence": mk.Confidence}
_SCHEDULES: dict[str, type[schedules.Schedule]] = {
    "linear": schedules.Linear,
    "cosine": schedules.Cosine,
    "cosine_squared": schedules.CosineSquared,
    "linear_sigma": schedules.LinearSigma,
    "geometric_sigma": schedules.GeometricSigma,
    "polynomial": schedules.Polynomial,
}
#: Together these say what a confidence step reveals, so a flag for one sets aside all of the model's own.
_REVEAL_RULE = ("rank", "threshold", "factor", "entropy_bound")
#: The flags that are keywords of `generate` as they stand.
_PASSED_ON = (
    *("schedule", "block_align", "guidance", "scores", "lookahead", "temperature", "top_k", "top_p"),
    *("min_p", "filter_order", "top_p_boundary", "method", "gumbel_cap", "backend"),
)
_EXACT_CACHES = {"auto": None, "exact": True, "off": False}
_SEED_STRIDE = 0x1E3779B97F4A7C15  # Odd, so that a run's seeds are distinct; large, so that near seeds share none.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    share, size = number(0, 1), number(0)
    add = _values.group(parser, "sampler")
    add("--sampler", SAMPLERS, "default: the model's own, or else first_hitting")
    add("--steps N", count, "default: one per token; ancestral needs it, or --times")
    add("--schedule NAME[:NUMBERS]", _schedule, f"{', '.join(_SCHEDULES)} (default: the model's)")
    add("--block-length N", integer(0), "fill blocks of N tokens from left to right; 0 is none (default: the model's)")
    add("--block-align", ("masks", "absolute"), "count blocks from the first mask or position (default: the model's)")
    add("--guidance SCALE", float, "classifier-free guidance (default: 0)")
    add("--scores", ("processed", "raw"), "which log-probabilities to report (default: processed)")

    add = _values.group(parser, "speed")
    add(
        "--cache", (*_EXACT_CACHES, *APPROXIMATE_KINDS), "prefix and dual are APPROXIMATE (default: auto, exact if any)"
    )
    add("--lookahead K|auto", _lookahead, "the same tokens in fewer calls, each on K states; best with --method gumbel")

    add = _values.group(parser, "with --sampler first_hitting")
    add("--solver", ("parallel", "extrapolation", "predictor_corrector"), "with --steps (default: parallel)")

    add = _values.group(parser, "with --sampler ancestral")
    add("--times T,T,...", _numbers, "a falling time grid, such as 1,0.6,0.2,0")
    add("--loop T_ON,T_OFF,ALPHA_ON", _numbers, "for --remask loop (default: 0.55,0.05,0.9)")

    add = _values.group(parser, "with --sampler ancestral or confidence")
    rules = ("cap", "rescale", "conf", "loop", "mask_predict", "p2")
    add("--remask", rules, "ReMDM's four rules are for ancestral, and need --eta; the last two are for confidence")
    add("--eta ETA", size, "the strength of remasking")

    add = _values.group(parser, "with --sampler confidence")
    add("--rank", get_args(RankName), "what to reveal first (default: the model's, or else probability)")
    add("--threshold C", float, "reveal every position at least this confident")
    add("--factor F", size, "Fast-dLLM's factor rule")
    add("--entropy-bound G", size, "reveal the lowest entropies while their sum less the largest is within this")
    add("--last TOKEN", str, "reveal this id, or this one token's text, last; repeatable", action="append")
    add("--rank-scores", ("raw", "processed"), "rank before or after temperature and filters (default: raw)")
    add("--round-to", ("bfloat16", "float16"), "round confidence, ties and all, as LLaDA's code does")
    add("--counts", ("equal", "schedule", "cosine", "dream"), "how the steps share the masks (default: equal)")
    add("--noise G", size, "Gumbel noise on the ranks, as in MaskGIT or Dream's alg_temp (default: 0)")
    add("--anneal", bool, "lower --noise to 0 over each block's steps")
    add("--edit P", share, "replace a generated token by a draw at least this likely, as LLaDA2 does")
    add("--edit-steps N", integer(0), "the most calls that only edit a block (default: 16)")

    add = _values.group(parser, "draws")
    add("--temperature T", size, "0 is greedy (default: the model's, or else 1)")
    add("--final-temperature T", size, "move to this in a straight line as the masks are revealed")
    add("--repetition-penalty R", number(0, exclusive=True), "above 1, discourage every token in the sequence")
    add("--presence-penalty P", number(-1e6, 1e6), "subtract P from the logit of each token that was generated")
    add("--frequency-penalty P", number(-1e6, 1e6), "subtract P for each time that it was generated")
    add("--top-k K", integer(0), "keep the K likeliest tokens; 0 keeps all (default: the model's)")
    add("--top-p P", share, "keep the likeliest tokens that hold this share of the mass (default: the model's)")
    add("--min-p P", share, "keep tokens at least P times as likely as the likeliest")
    add("--filter-order", ("top_k_first", "top_p_first"), "default: top_k_first")
    add("--top-p-boundary", ("keep", "drop"), "for the token that crosses P (default: keep)")
    add("--method", ("inverse_cdf", "gumbel"), "both are exact (default: inverse_cdf)")
    add("--gumbel-cap M", size, "BIASED on purpose: cap the Gumbel noise, as float32 does at 16.6355")
    add("--backend", ("auto", "cpu", "cuda", "triton", "reference"), "the kernels to use", "auto")
    _token_flags.add_arguments(parser)


def configured(args: argparse.Namespace, model: models.TextModel) -> tuple[models.TextModel, dict[str, Any]]:
    """The model with the stops that the flags ask for, and the keywords for its `generate`, all but the seed.

    What no flag sets is left to the model.
    """
    model = copy.copy(model)
    if args.no_default_stop:
        model.defaults = model.defaults | {"stop": ()}
        model.stop_strings = ()
    model.stop_strings += checked_stop_strings(args.stop_text or ())
    last = tuple(_token_flags.token_id(model, "--last", word) for word in args.last or ())
    options = decoding_options(args, model.defaults, last) | _token_flags.options(args, model)
    model.generate(model.prompt("", 1)[:0], **options)  # With no mask, it checks the options and calls no model.
    return model, options


def decoding_options(args: argparse.Namespace, defaults: Mapping[str, Any], last: tuple[int, ...]) -> dict[str, Any]:
    """The keywords that need no tokenizer. `last` is --last as ids."""
    options = _values.given(args, _PASSED_ON) | _model_flags.shift(args)
    options["sampler"] = _sampler(args, defaults, last)
    options["cache"] = _EXACT_CACHES.get(args.cache, args.cache)
    if args.gumbel_cap is not None and options.setdefault("method", "gumbel") != "gumbel":
        raise ValueError("--gumbel-cap truncates Gumbel noise, so it contradicts --method inverse_cdf")
    if args.block_length is not None:
        options["block_length"] = args.block_length or None
    if args.final_temperature is not None:
        first = temperature(args, defaults)
        options["temperature"] = lambda revealed: first * (1 - revealed) + args.final_temperature * revealed
    if penalties := _values.given(args, ("repetition_penalty", "presence_penalty", "frequency_penalty")):
        options["process"] = mk.Penalty(**{name.removesuffix("_penalty"): size for name, size in penalties.items()})
    return options


def temperature(args: argparse.Namespace, defaults: Mapping[str, Any]) -> float:
    return defaults.get("temperature", 1.0) if args.temperature is None else args.temperature


def sampler_name(args: argparse.Namespace, defaults: Mapping[str, Any]) -> str:
    own = (name for name, kind in SAMPLERS.items() if isinstance(defaults.get("sampler"), kind))
    return args.sampler or next(own, "first_hitting")


def warn_if_inexact(args: argparse.Namespace) -> None:
    if args.gumbel_cap is not None:
        print(f"BIASED sampling: the Gumbel noise is capped at {args.gumbel_cap:g}", file=sys.stderr)
    if args.cache in APPROXIMATE_KINDS:
        print(f"APPROXIMATE sampling: the {args.cache} cache changes the tokens", file=sys.stderr)


def backend_name(args: argparse.Namespace) -> str:
    return mk.backends.available(args.device)[0] if args.backend == "auto" else args.backend


def sample_seed(seed: int, index: int) -> int:
    """The seed of a run's sample number `index`. Given as --seed, it makes that sample the first."""
    return (seed + index * _SEED_STRIDE) % 2**63


def _sampler(args: argparse.Namespace, defaults: Mapping[str, Any], last: tuple[int, ...]) -> Any:
    """A sampler's flags are its constructor's keywords. `evaluate` may put a user's class in place of a name."""
    chosen = sampler_name(args, defaults)
    constructor: Any = SAMPLERS.get(chosen, chosen)
    flags = {
        **vars(args),
        "scores": args.rank_scores,
        "round_to": _values.DTYPES.get(args.round_to),
        "last": last or None,
    }
    keywords = {}
    for owner, kind in SAMPLERS.items():
        for name in inspect.signature(kind).parameters:
            if flags.get(name) is None:
                continue
            if name not in inspect.signature(constructor).parameters:
                typed = flag("rank_scores" if name == "scores" else name)
                raise ValueError(f"{typed} needs --sampler {owner}, and the sampler is {chosen}")
            keywords[name] = flags[name]
    own = defaults.get("sampler")
    if chosen != "confidence" or not isinstance(own, mk.Confidence):
        return constructor(**keywords)
    if keywords.keys() & {*_REVEAL_RULE, "remask"}:
        keywords = dict.fromkeys(_REVEAL_RULE) | keywords
    elif args.noise:
        keywords["threshold"] = None  # Noise ranks for a set count. Dream's keeps its rank.
    return dataclasses.replace(own, **keywords)


def _lookahead(word: str) -> int | str:
    return word if word == "auto" else count(word)


def _numbers(word: str) -> tuple[float, ...]:
    return tuple(map(number(0), word.split(",")))


def _schedule(word: str) -> schedules.Schedule:
    name, _, parameters = word.partition(":")
    try:
        return _SCHEDULES[name.replace("-", "_")](*(_numbers(parameters) if parameters else ()))
    except (KeyError, TypeError):
        raise argparse.ArgumentTypeError(
            f"expected one of {', '.join(_SCHEDULES)} with its numbers, such as polynomial:2 or linear_sigma:0,10, "
            f"got {word!r}"
        ) from None
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
