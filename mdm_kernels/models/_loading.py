"""`load`: telling which kind of model a checkpoint holds."""

import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from mdm_kernels import _files
from mdm_kernels.models import _codecs, _config, _families, _masked_lm, _mdm, _pretrained, _stand_ins
from mdm_kernels.models._checkpoint import GENERATION_CONFIG, TOKENIZER_CONFIG, Source, as_damage, damaged
from mdm_kernels.models._diffusion_lm import DiffusionLM
from mdm_kernels.models._text_model import EMBEDDED, TextModel

#: In this order, since `AutoModel` is often the network without its head.
_AUTO_CLASSES = ("AutoModelForMaskedLM", "AutoModelForCausalLM", "AutoModel")


def load(
    name: str | os.PathLike[str] | None = None,
    *,
    revision: str | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    trust_remote_code: bool = False,
    family: str | None = None,
    mask_id: int | None = None,
    shift_logits: bool | None = None,
    block_size: int | None = None,
    stop: Iterable[int] | None = None,
) -> TextModel:
    """The embedded model; or a folder or hub name that holds an MDM, a masked LM, a diffusion LLM or a LoRA of one.

    The last five arguments override what is known of a diffusion LLM. With any of them, any language model of
    `transformers` is loaded as one. Such a network is first run on four tokens, to see which form of attention mask
    it obeys and whether it can use a cache. One that stays causal, or cannot attend in its blocks, is refused.

    Args:
        revision: a branch, a tag or a commit on the hub.
        trust_remote_code: run the checkpoint's own code, if it has any.
        family: "llada", "dream", "sdar", "llada2", "fast-dllm-v2", "dllm-mdlm", "dllm-bd3lm" or "other".
        mask_id: the id of the mask. By default the checkpoint's, or else that of the family's usual token.
        shift_logits: whether position i takes the logits of position i - 1. With no family, a decoder needs it.
        block_size: a token sees its own block of this size, and those before it. 0 is full attention.
        stop: the ids that end a sequence.
    """
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise TypeError(f"dtype must be a floating torch.dtype, got {dtype!r}")
    if name is None and revision is not None:
        raise ValueError(f"the embedded model has no revision {revision!r}: name a model on the hub")
    given = _families.checked_overrides(
        family=family, mask_id=mask_id, shift_logits=shift_logits, block_size=block_size, stop=stop
    )
    label = "the embedded model" if name is None else str(name)
    source = Source.locate(EMBEDDED if name is None else name, revision, trust_remote_code)

    if source.config.get("model_type") in _config.MODEL_TYPES:
        if given:
            raise ValueError(f"{label} is an MDM, whose config says all that it needs: leave out {next(iter(given))}")
        denoiser: Any = _mdm.read(_mdm.MDM, source)
        codec = _codecs.for_mdm(source, denoiser.vocab_size)
        max_length = denoiser.config.model_length
        save = functools.partial(_mdm.write, denoiser)
    elif known := _families.recognize(source, given):
        return _diffusion_lm(label, source, known, device, dtype)
    else:
        denoiser = _masked_lm.MaskedLM(*_masked_lm.read(source))
        codec = _codecs.for_transformers(denoiser.tokenizer)
        max_length = denoiser.max_length
        save = functools.partial(_pretrained.save, denoiser.model)
    denoiser.requires_grad_(False).to(device)
    for parameter in denoiser.parameters():  # Not the buffers: rounded rotary frequencies would shift every position.
        parameter.data = parameter.data.to(dtype)
    return TextModel(label, denoiser, codec, max_length, save)


def _diffusion_lm(
    label: str, source: Source, given: _families.Overrides, device: torch.device | str, dtype: torch.dtype
) -> TextModel:
    """With `trust_remote_code` a checkpoint's own code runs, if it has any. Otherwise a class of transformers' does."""
    family = _families.FAMILIES[given["family"]]
    generation = source.json(GENERATION_CONFIG)
    stand_in = _stand_ins.find(source.config)
    own_class = _pretrained.own_class(source, *_AUTO_CLASSES)
    if own_class and source.trust_remote_code:
        alternative = ", or leave out trust_remote_code, to run it on transformers' own class" if stand_in else ""
        source = source._replace(release=family.transformers, alternative=alternative)
        stand_in = None
        model, tokenizer = _pretrained.load(own_class, source, dtype)
    elif stand_in:
        model, tokenizer = stand_in.load(source, dtype)
    elif built_in := _pretrained.class_for(source, *_AUTO_CLASSES):
        model, tokenizer = _pretrained.load(built_in, source, dtype)
    else:
        raise ValueError(
            f"{source.name} (model_type {source.config.get('model_type')!r}) brings no code, and transformers has none "
            f"for it: copy in its family's code and auto_map{_pretrained.newer_release_advice(source.config)}"
        )
    if "stop" not in given and not source.with_tokenizer().find(TOKENIZER_CONFIG):
        raise damaged(source.name, f"it has no {TOKENIZER_CONFIG}, which names its EOS")
    traits, ends = _families.settle(source, generation, given, tokenizer)
    count = len(model.get_input_embeddings().weight)
    if (last := max([traits.mask_id, *traits.stop])) >= count:
        argument = "mask_id" if last == traits.mask_id else "stop"
        raise ValueError(f"{source.name} has {count:,} ids, so {last} is none of them: pass its {argument}")
    if traits.mask_id in traits.stop:
        raise ValueError(f"stop has the mask's id, {traits.mask_id}, which is never drawn")
    model.requires_grad_(False).to(device)
    with _pretrained.explained(source):
        denoiser = DiffusionLM(model, tokenizer, traits, ends)
    if denoiser.is_causal:
        raise ValueError(f"{source.name} stays causal under any attention mask, so a mask cannot see the text after it")
    if traits.block_size and not denoiser.mask_form:
        raise ValueError(f"{source.name} cannot attend in blocks: it cannot be given a mask of [B, 1, L, L]")

    def save(folder: Path) -> None:
        """In the format in which it came, and with its own code if that is what runs."""
        if stand_in:
            stand_in.save(model, source.config, folder)
        else:
            _pretrained.save(model, folder)
        _files.write_json(folder / GENERATION_CONFIG, generation)
        _families.write_traits(folder, traits)

    codec = _codecs.for_transformers(tokenizer, [traits.mask_id, *traits.stop])
    room = denoiser.max_length - traits.shift_logits  # A text that is scored needs a BOS before it.
    max_length = min(room, family.max_length or room)
    text_model = TextModel(label, denoiser, codec, max_length, save)
    with as_damage(Path(source.name, GENERATION_CONFIG)):
        _families.set_defaults(text_model, generation)
    return text_model
