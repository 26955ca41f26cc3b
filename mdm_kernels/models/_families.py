"""What each family of diffusion language models needs, and what a checkpoint's own files say before that."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mdm_kernels import _files
from mdm_kernels._core import checks
from mdm_kernels.models import _gaps, _pretrained
from mdm_kernels.models._checkpoint import (
    CONFIG,
    TOKENIZER_CONFIG,
    Source,
    as_damage,
    check_version,
    damaged,
    read_json,
)
from mdm_kernels.models._text_model import TextModel
from mdm_kernels.samplers import Confidence, Sampler

_TRAITS_FILE = "mdm_kernels.json"
_VERSION = 1
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p")
#: dllm's BERT models end a turn with this plain text.
_END_OF_ANSWER = "[/Answer]"
_SDAR_NAME = re.compile(r"SDAR-[\w.-]*?Chat-b([1-9]\d{0,3})(?!\d)", re.IGNORECASE)


class Family(NamedTuple):
    """Tokens are spelled out, since their ids differ between the checkpoints of one family."""

    model_types: tuple[str, ...] = ()
    #: Tried in order, if neither the config nor the tokenizer names a mask.
    mask_tokens: tuple[str, ...] = ("<|mask|>",)
    #: These end a reply, as do <|endoftext|> and every EOS that the checkpoint names.
    stop_tokens: tuple[str, ...] = ("<|im_end|>",)
    shift_logits: bool = False
    #: Attention is block-causal, in blocks of this size unless the checkpoint has its own. 0 is full attention.
    block_size: int = 0
    #: With full attention: decode this many masks at a time.
    block_length: int | None = None
    sampler: Sampler = Confidence()
    #: The authors' temperature and filters.
    sampling: Mapping[str, float] = {"temperature": 0.0}
    reply_length: int = 128
    #: The length that it was trained for, if its config claims more.
    max_length: int | None = None
    #: A release of transformers under which the family's own code runs.
    transformers: str | None = "4.57"
    #: What its own code needs to be told before it writes to a cache.
    cache_keywords: Mapping[str, Any] = {}
    template_keywords: Mapping[str, Any] = {}


_DLLM = Family(
    model_types=("a2d-llama", "a2d-qwen2", "a2d-qwen3"),
    stop_tokens=("<|im_end|>", "<|eot_id|>"),
    template_keywords={"enable_thinking": False},
)
FAMILIES = {
    "llada": Family(
        model_types=("llada", "lladamoe"),
        mask_tokens=("<|mdm_mask|>", "<|mask|>"),
        stop_tokens=("<|eot_id|>", "<|role_end|>"),
        block_length=32,
    ),
    "dream": Family(
        model_types=("Dream",),
        shift_logits=True,
        sampler=Confidence(rank="entropy", scores="processed"),
        sampling={"temperature": 0.2, "top_p": 0.95},
        reply_length=512,
        max_length=2048,
    ),
    "sdar": Family(
        model_types=("sdar", "sdar_moe"),
        mask_tokens=("<|MASK|>",),
        block_size=4,
        sampler=Confidence(threshold=0.85, scores="processed"),
        sampling={},
        transformers="4.52",
        cache_keywords={"store_kv": True},
    ),
    "llada2": Family(
        model_types=("llada2_moe", "llada21_moe"),
        stop_tokens=("<|role_end|>",),
        block_size=32,
        sampler=Confidence(threshold=0.95, scores="processed"),
        reply_length=512,
    ),
    "fast-dllm-v2": Family(
        model_types=("Fast_dLLM_Qwen",),
        mask_tokens=("|<MASK>|",),
        shift_logits=True,
        block_size=32,
        sampler=Confidence(threshold=0.9, scores="processed"),
        transformers="4.53",
    ),
    "dllm-mdlm": _DLLM._replace(block_length=32),
    "dllm-bd3lm": _DLLM._replace(block_size=32),
    "other": Family(mask_tokens=(), stop_tokens=(), sampling={}, transformers=None),
}


class Traits(NamedTuple):
    """What holds for one checkpoint."""

    family: str
    mask_id: int
    shift_logits: bool
    block_size: int
    stop: tuple[int, ...]


#: Those of the traits that a user gave, or that were saved. The others are left to the checkpoint and its family.
Overrides = dict[str, Any]


def checked_overrides(**given: Any) -> Overrides:
    """Without those that are None."""
    traits = {name: value for name, value in given.items() if value is not None}
    checks.one_of("family", traits.get("family", "other"), *FAMILIES)
    if not isinstance(traits.get("shift_logits", False), bool):
        raise TypeError(f"shift_logits must be True or False, got {traits['shift_logits']!r}")
    for name in traits.keys() & {"mask_id", "block_size"}:
        traits[name] = checks.integer(name, traits[name], 0, 2**31 - 1)
    if "stop" in traits:
        traits["stop"] = tuple(sorted(set(checks.token_ids("stop", traits["stop"]))))
    return traits


def recognize(source: Source, given: Overrides) -> Overrides:
    """`given`, over what was saved with the checkpoint. It has no family if this is no diffusion language model."""
    kind = str(source.config.get("model_type"))
    path = source.find(_TRAITS_FILE)
    known = given if path is None else _read_traits(path) | given
    if kind.startswith("diffusion_gemma"):
        raise ValueError(
            f"{source.name} is DiffusionGemma, which has no mask token: load it with transformers, "
            "and give it the kernels with mdm_kernels.compat.diffusion_gemma.patch(model)"
        )
    if source.config.get("use_regular_causal") and (known.get("block_size"), known.get("shift_logits")) != (1, True):
        raise ValueError(
            f"{source.name} has use_regular_causal, as I-DLM has: it is causal, and its decoding is not supported. "
            "With block_size=1 and shift_logits=True, it writes one token at a time"
        )
    if "family" in known:
        return known
    if matches := [key for key, family in FAMILIES.items() if kind in family.model_types]:
        return known | {
            "family": _dllm_family(source.name, known.get("block_size")) if len(matches) > 1 else matches[0]
        }
    is_encoder = kind in _pretrained.built_in("AutoModelForMaskedLM")
    if is_encoder and _END_OF_ANSWER in _chat_template(source.with_tokenizer()):
        return known | {"family": "dllm-mdlm"}
    if not known:
        return known
    if "shift_logits" not in known and not is_encoder:
        raise ValueError(
            f"{source.name} is of no known family, and its files do not say whether its logits are shifted: pass "
            "shift_logits=True if position i predicts token i + 1, as in Dream, Open-dCoder and RND1, or else "
            "shift_logits=False"
        )
    return known | {"family": "other"}


def settle(
    source: Source, generation: Mapping[str, Any], given: Overrides, tokenizer: Any
) -> tuple[Traits, tuple[int, ...]]:
    """Each trait is the first of: what was given, the checkpoint's, and the family's. Then the model's own stop ids."""
    family = FAMILIES[given["family"]]
    vocabulary = tokenizer.get_vocab()
    masks = [given.get("mask_id"), source.config.get("mask_token_id"), tokenizer.mask_token_id]
    mask_id = next((one for one in [*masks, *map(vocabulary.get, family.mask_tokens)] if one is not None), None)
    if mask_id is None:
        raise ValueError(f"neither the config nor the tokenizer of {source.name} names a mask token: pass mask_id")
    named = [*map(vocabulary.get, (*family.stop_tokens, "<|endoftext|>")), tokenizer.eos_token_id]
    for config in (source.config, generation):
        stored = config.get("eos_token_id")
        named += stored if isinstance(stored, list) else [stored]
    ends = tuple(end for end in named if end not in (None, mask_id))
    # Some of SDAR's checkpoints give their block size only in their names.
    in_name = _SDAR_NAME.search(f"{source.name} {Path(source.name).resolve()} {source.config.get('_name_or_path')}")
    own_size = source.config.get("block_size") or source.config.get("bd_size") or (in_name and int(in_name[1]))
    block_size = family.block_size and (own_size or family.block_size)
    with as_damage(Path(source.name, CONFIG)):
        found = checked_overrides(mask_id=mask_id, shift_logits=family.shift_logits, block_size=block_size, stop=ends)
    return Traits(**found | given), ends


def set_defaults(model: TextModel, generation: Mapping[str, Any]) -> None:
    """What the checkpoint's generation config says, and then its family."""
    traits = model.denoiser.traits
    family = FAMILIES[traits.family]
    stored = {key: value for key, value in generation.items() if value is not None}
    # A temperature and its filters were chosen together, so none of the family's is mixed in with the checkpoint's.
    keywords: dict[str, Any] = {key: stored[key] for key in _SAMPLING_KEYS if key in stored}
    for key, value in keywords.items():
        checks.number(key, value, 0)
    if stored.get("do_sample") is False:
        keywords = {"temperature": 0.0}
    elif not keywords and not stored.get("do_sample"):
        keywords = dict(family.sampling)
    sizes = {key: checks.integer(key, stored[key], 1) for key in ("block_length", "max_new_tokens") if key in stored}
    keywords["sampler"] = family.sampler
    block_length = sizes.get("block_length", family.block_length)
    if block_length and not traits.block_size:
        keywords["block_length"] = block_length
    if traits.stop:
        keywords["stop"] = traits.stop
    model.defaults = keywords
    model.prompt_length = sizes.get("max_new_tokens", model.prompt_length)
    model.reply_length = sizes.get("max_new_tokens", family.reply_length)
    model.stop_strings = _gaps.checked_stop_strings(stored.get("stop_strings", ()))
    if _END_OF_ANSWER in str(model.tokenizer.chat_template):  # A tokenizer may spell it otherwise: "[ / answer ]".
        model.stop_strings += (f"\n{_END_OF_ANSWER}", model.decode(model.encode(_END_OF_ANSWER)))


def _chat_template(source: Source) -> str:
    path = source.find("chat_template.jinja")
    return str(path.read_bytes() if path else source.json(TOKENIZER_CONFIG).get("chat_template"))


def _dllm_family(name: Any, block_size: int | None) -> str:
    """dllm stores the same config for both of its methods, and says which in a published checkpoint's name."""
    if block_size is not None:
        return "dllm-bd3lm" if block_size else "dllm-mdlm"
    named = [method for method in ("mdlm", "bd3lm") if f"-diffusion-{method}" in Path(name).name.lower()]
    if len(named) != 1:
        raise ValueError(
            f"{name} is in dllm's format, which does not record how a model was trained: "
            "pass family='dllm-mdlm' for full attention, or family='dllm-bd3lm' for blocks"
        )
    return f"dllm-{named[0]}"


def _read_traits(path: Path) -> Overrides:
    stored = read_json(path)
    check_version(path, stored.pop("version", None), _VERSION)
    if unknown := sorted(stored.keys() - set(Traits._fields)):
        raise damaged(path, f"it has {unknown[0]!r}, which is none of {', '.join(Traits._fields)}")
    with as_damage(path):
        return checked_overrides(**stored)


def write_traits(folder: Path, traits: Traits) -> None:
    _files.write_json(folder / _TRAITS_FILE, {"version": _VERSION, **traits._asdict()})
