"""Merging a LoRA adapter into a network's weights, with peft."""

from collections.abc import Callable
from typing import Any

import torch

from mdm_kernels._extras import require
from mdm_kernels.models._checkpoint import Source

_PREFIX = "base_model.model."


def merge(model: Any, adapter: Source | None, running_name: Callable[[str], str] = str) -> None:
    """`running_name` takes the name of a weight in the checkpoint to its name in `model`."""
    if adapter is None:
        return
    peft = require("peft", "hf")
    if adapter.config.get("peft_type") != "LORA":
        raise ValueError(f"{adapter.name} holds a {adapter.config.get('peft_type')} adapter, and only LoRA is merged")
    stored = adapter.tensors("adapter_model.safetensors")
    weights = {running_name(key): value for key, value in stored.items()}
    config = peft.LoraConfig.from_peft_type(**adapter.config)
    config.task_type = None  # A task's wrapper needs methods that a diffusion model may lack.
    if weights.keys() != stored.keys():
        if config.alpha_pattern:
            raise ValueError(f"the alpha_pattern of {adapter.name} needs the model's own code: pass trust_remote_code")
        config.target_modules = {key.removeprefix(_PREFIX).partition(".lora_")[0] for key in weights if ".lora_" in key}
    head: Any = getattr(model.config, "tie_word_embeddings", False) and model.get_output_embeddings()
    if head:  # Or an update of the head would change the embeddings too.
        head.weight = torch.nn.Parameter(head.weight.clone())
    try:
        wrapped = peft.get_peft_model(model, config)
        report = peft.set_peft_model_state_dict(wrapped, weights)
        if misfits := report.unexpected_keys + [key for key in report.missing_keys if ".lora_" in key]:
            raise ValueError(f"they differ at {misfits[0]}")
        wrapped.merge_and_unload(safe_merge=True)
    except (ValueError, KeyError, RuntimeError) as error:
        raise ValueError(f"the adapter in {adapter.name} does not fit its base model: {str(error)[:300]}") from error
    if head:
        weight = model.get_output_embeddings().weight
        model.config.tie_word_embeddings = torch.equal(weight, model.get_input_embeddings().weight)
        model.tie_weights()
