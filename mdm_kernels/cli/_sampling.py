"""The model, sampler and draw flags that `generate` and `evaluate` share."""

import argparse
from collections.abc import Collection
from typing import Any

import torch

import mdm_kernels as mk
from mdm_kernels import models, schedules
from mdm_kernels.cli import _values
from mdm_kernels.samplers import Sampler

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}
_SCHEDULES: dict[str, type[schedules.Schedule]] = {
    "linear": schedules.Linear,
    "cosine": schedules.Cosine,
    "cosine_squared": schedules.CosineSquared,
    "linear_sigma": schedules.LinearSigma,
    "geometric_sigma": schedules.GeometricSigma,
    "polynomial": schedules.Polynomial,
}
#: The flags that belong to one sampler alone.
_SAMPLER_FLAGS = {
    "first_hitting": ("solver",),
    "ancestral": ("times", "remask", "eta"),
    "confidence": ("rank", "threshold", "factor", "entropy_bound", "last", "rank_scores", "round_to"),
}
_PASSED_ON = (
    *("schedule", "block_length", "guidance", "shift_logits", "scores", "temperature", "top_k", "top_p", "min_p"),
    *("filter_order", "top_p_boundary", "method", "gumbel_cap", "backend"),
)
_SEED_STRIDE = 0x1E3779B97F4A7C15  # Odd, so that a run's seeds are distinct; large, so that near seeds share none.


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", metavar="NAME", help="folder or hub name of an MDM or a masked LM (default: the embedded model)")
    add("--revision", metavar="NAME", help="a branch, tag or commit of a --model on the hub (default: main)")
    add("--trust-remote-code", action="store_true", help="let a Hugging Face model run its own code")
    add("--device", type=_values.device, default="cpu", help="such as cuda (default: cpu)")
    add("--dtype", choices=_DTYPES, default="float32", help="of the network; draws stay exact (default: float32)")


def load_model(args: argparse.Namespace) -> models.TextModel:
    return models.load(
        args.model,
        revision=args.revision,
        device=args.device,
        dtype=_DTYPES[args.dtype],
        trust_remote_code=args.trust_remote_code,
    )


def add_sampling_arguments(parser: argparse.ArgumentParser, *, skip: Collection[str] = ()) -> None:
    """`skip` names flags, such as "--steps", that the command defines itself and gives to `generate_options`."""
    count, share, size = _values.integer(1), _values.number(0, 1), _values.number(0)

    def add(flag: str, text: str, **details: Any) -> None:
        if "choices" in details:
            details["type"] = _name
        if flag not in skip:
            group.add_argument(flag, help=text, **details)

    group = parser.add_argument_group("sampler")
    add("--sampler", "default: first_hitting", choices=_SAMPLER_FLAGS, default="first_hitting")
    add("--steps", "default: one per token; ancestral needs it, or --times", type=count, metavar="N")
    add("--schedule", f"{', '.join(_SCHEDULES)} (default: the model's)", type=_schedule, metavar="NAME[:NUMBERS]")
    add("--block-length", "fill blocks of this many tokens from left to right", type=count, metavar="N")
    add("--guidance", "classifier-free guidance scale (default: 0)", type=float, metavar="SCALE")
    add("--shift-logits", "position i takes the logits of i - 1, as in Dream", action="store_true")
    add("--scores", "which log-probabilities to report (default: processed)", choices=("processed", "raw"))

    group = parser.add_argument_group("with --sampler first_hitting")
    add("--solver", "with --steps (default: parallel)", choices=("parallel", "extrapolation", "predictor_corrector"))

    group = parser.add_argument_group("with --sampler ancestral")
    add("--times", "a falling time grid, such as 1,0.6,0.2,0", type=_numbers, metavar="T,T,...")
    add("--remask", "ReMDM's remasking rule; needs --eta", choices=("cap", "rescale"))
    add("--eta", "the strength of remasking", type=share)

    group = parser.add_argument_group("with --sampler confidence")
    add("--rank", "what to reveal first (default: probability)", choices=("probability", "margin", "entropy", "random"))
    add("--threshold", "reveal every position at least this confident", type=float)
    add("--factor", "Fast-dLLM's factor rule", type=size)
    add("--entropy-bound", "reveal the lowest entropies while their sum less the largest is within this", type=size)
    add("--last", "reveal this id, or this one token's text, last; repeatable", action="append", metavar="TOKEN")
    add("--rank-scores", "rank before or after temperature and filters (default: raw)", choices=("raw", "processed"))
    add("--round-to", "round confidence, ties and all, as LLaDA's code does", choices=("bfloat16", "float16"))

    group = parser.add_argument_group("draws")
    add("--temperature", "0 is greedy (default: 1)", type=size, metavar="T")
    add("--top-k", "keep the K likeliest tokens", type=count, metavar="K")
    add("--top-p", "keep the likeliest tokens that hold this share of the mass", type=share, metavar="P")
    add("--min-p", "keep tokens at least P times as likely as the likeliest", type=share, metavar="P")
    add("--filter-order", "default: top_k_first", choices=("top_k_first", "top_p_first"))
    add("--top-p-boundary", "for the token that crosses P (default: keep)", choices=("keep", "drop"))
    add("--exclude", "never draw this id, or this one token's text; repeatable", action="append", metavar="TOKEN")
    add("--method", "both are exact (default: inverse_cdf)", choices=("inverse_cdf", "gumbel"))
    add("--gumbel-cap", "BIASED on purpose: cap the Gumbel noise, as float32 does at 16.6355", type=size, metavar="M")
    add("--backend", "default: auto", choices=("auto", "cpu", "cuda", "triton", "reference"), default="auto")


def generate_options(args: argparse.Namespace, model: models.TextModel, **overrides: Any) -> dict[str, Any]:
    """The keywords for `model.generate`, all but the seed. `overrides`, such as steps=8, stand in for flags."""
    given = {name: value for name, value in {**vars(args), **overrides}.items() if value is not None}
    options = {name: given[name] for name in _PASSED_ON if name in given}
    if "gumbel_cap" in options and options.setdefault("method", "gumbel") != "gumbel":
        raise ValueError("--gumbel-cap truncates Gumbel noise, so it contradicts --method inverse_cdf")
    options["exclude"] = [_token(model, "--exclude", word) for word in given.get("exclude", ())]
    options["sampler"] = _sampler(given, model)
    return options


def backend_name(args: argparse.Namespace) -> str:
    return mk.backends.available(args.device)[0] if args.backend == "auto" else args.backend


def sample_seed(seed: int, index: int) -> int:
    """The seed of a run's sample number `index`. Given as --seed, it makes that sample the first."""
    return (seed + index * _SEED_STRIDE) % 2**63


def _sampler(given: dict[str, Any], model: models.TextModel) -> Sampler:
    chosen = given["sampler"]
    for owner, flags in _SAMPLER_FLAGS.items():
        if owner != chosen and (stray := [flag for flag in flags if flag in given]):
            raise ValueError(f"--{stray[0].replace('_', '-')} needs --sampler {owner}")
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
        keywords["round_to"] = _DTYPES[keywords["round_to"]]
    keywords["last"] = tuple(_token(model, "--last", word) for word in keywords.get("last", ()))
    return mk.Confidence(**keywords)


def _token(model: models.TextModel, flag: str, word: str) -> int:
    ids = [int(word)] if word.isdecimal() else model.encode(word)
    if len(ids) != 1:
        raise ValueError(f"{flag} takes an id or one token's text, and {word!r} is {len(ids)} tokens: {ids}")
    if ids[0] >= model.vocab_size:
        raise ValueError(f"{flag} {word} is past the model's last id, {model.vocab_size - 1}")
    return ids[0]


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
