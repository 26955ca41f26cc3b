"""Checkpoints whose network is one of transformers' own with the causal mask taken out.

They run on that class, with an attention mask of ours. So they need none of their own code, and no one release.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mdm_kernels import _files
from mdm_kernels._extras import require
from mdm_kernels.models import _adapters, _pretrained
from mdm_kernels.models._checkpoint import CONFIG, TOKENIZER, Source, read_weights

_SAME_LAYOUT = {
    "Dream": "qwen2",
    "Fast_dLLM_Qwen": "qwen2",
    "sdar": "qwen3",
    "sdar_moe": "qwen3_moe",
    "a2d-llama": "llama",
    "a2d-qwen2": "qwen2",
    "a2d-qwen3": "qwen3",
}
#: A checkpoint with another class than these may compute something else from the same weights.
_ARCHITECTURES = re.compile(
    r"DreamModel|(SDAR|SDARMoe|Fast_dLLM_Qwen)ForCausalLM|A2D(Llama|Qwen2|Qwen3)LMHeadModel|LLaDAModelLM"
)
_ABOUT_CODE = ("model_type", "architectures", "auto_map", "attn_implementation", "_attn_implementation")

#: LLaDA's code has many switches. Set like this, as in the published models, it is Llama.
_LLADA_SETTINGS = {"block_type": "llama", "activation_type": "silu", "layer_norm_type": "rms", "rope": True}
_LLADA_SETTINGS |= {"weight_tying": False, "include_bias": False}
_LLADA_OFF = (
    *("alibi", "attention_layer_norm", "bias_for_layer_norm", "clip_qkv", "include_qkv_bias", "input_emb_norm"),
    *("multi_query_attention", "scale_logits"),
)
_LLADA_SIZES = {
    "d_model": "hidden_size",
    "mlp_hidden_size": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "max_sequence_length": "max_position_embeddings",
    "rms_norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
}
#: Parts of a weight's name, in LLaDA and in Llama.
_LLADA_NAMES = (
    ("model.transformer.ff_out.", "lm_head."),
    ("model.transformer.wte.", "model.embed_tokens."),
    ("model.transformer.ln_f.", "model.norm."),
    ("model.transformer.blocks.", "model.layers."),
    (".attn_norm.", ".input_layernorm."),
    (".q_proj.", ".self_attn.q_proj."),
    (".k_proj.", ".self_attn.k_proj."),
    (".v_proj.", ".self_attn.v_proj."),
    (".attn_out.", ".self_attn.o_proj."),
    (".ff_norm.", ".post_attention_layernorm."),
    (".ff_proj.", ".mlp.gate_proj."),
    (".up_proj.", ".mlp.up_proj."),
    (".ff_out.", ".mlp.down_proj."),
)


class StandIn(NamedTuple):
    model_type: str
    settings: Mapping[str, Any]  # Of its config.
    renamed: tuple[tuple[str, str], ...] = ()

    def running_name(self, stored: str) -> str:
        for theirs, ours in self.renamed:
            stored = stored.replace(theirs, ours)
        return stored

    def stored_name(self, running: str) -> str:
        for theirs, ours in reversed(self.renamed):
            running = running.replace(ours, theirs)
        return running

    def load(self, source: Source, dtype: torch.dtype) -> tuple[Any, Any]:
        """The network and its tokenizer."""
        transformers = require("transformers", "hf")
        # Its own class runs, whichever release saved the weights. The last of those classes came with 4.51.
        has_class = self.model_type in transformers.CONFIG_MAPPING
        source = source._replace(release=transformers.__version__ if has_class else "4.51")
        with _pretrained.explained(source):
            config = transformers.AutoConfig.for_model(self.model_type, **self.settings)
        # `AutoTokenizer` would ask for the checkpoint's code. Dream's and SDAR's is a copy of Qwen2's.
        is_fast = source.with_tokenizer().find(TOKENIZER)
        if not is_fast and not source.with_tokenizer().find("merges.txt"):
            raise FileNotFoundError(f"{source.name} has no tokenizer: it needs {TOKENIZER} or merges.txt")
        tokenizer = _pretrained.load_tokenizer("PreTrainedTokenizerFast" if is_fast else "Qwen2Tokenizer", source)
        tokenizer.init_kwargs.pop("auto_map", None)  # Or a saved copy would point at code that it does not have.
        weights = {self.running_name(key): value for key, value in read_weights(source)[1].items()}
        with _pretrained.explained(source):
            model, report = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
                None, config=config, state_dict=weights, output_loading_info=True, **_pretrained.dtype_option(dtype)
            )
        if extra := report["unexpected_keys"]:
            raise ValueError(
                f"{source.name} holds {self.stored_name(min(extra))}, which the networks of its family do not: if it "
                "brings its own code, and you trust that, pass --trust-remote-code (trust_remote_code=True in Python)"
            )
        _pretrained.check_complete(source, list(map(self.stored_name, report["missing_keys"])))
        _adapters.merge(model, source.adapter, self.running_name)
        return model, tokenizer

    def save(self, model: Any, config: Mapping[str, Any], folder: Path) -> None:
        """With the names and the `config` with which it came."""
        weights = {self.stored_name(key): value for key, value in model.state_dict().items()}
        _pretrained.save(model, folder, state_dict=weights)
        dtype = str(model.dtype).removeprefix("torch.")
        changed = {"dtype": dtype, "torch_dtype": dtype, "tie_word_embeddings": model.config.tie_word_embeddings}
        kept = {key: changed.get(key, value) for key, value in config.items() if key != "auto_map"}
        _files.write_json(folder / CONFIG, kept)


def find(config: Mapping[str, Any]) -> StandIn | None:
    classes = config.get("architectures") or []
    if not isinstance(classes, list) or not all(_ARCHITECTURES.fullmatch(str(name)) for name in classes):
        return None
    kind = str(config.get("model_type"))
    if kind in _SAME_LAYOUT:
        return StandIn(_SAME_LAYOUT[kind], {key: value for key, value in config.items() if key not in _ABOUT_CODE})
    is_llama = (
        kind == "llada"
        and all(config.get(key) == value for key, value in _LLADA_SETTINGS.items())
        and not any(config.get(key) for key in _LLADA_OFF)
        and all(config.get(key) for key in _LLADA_SIZES)
        and config.get("block_group_size", 1) == 1
        and config.get("layer_norm_with_affine", True)
    )
    if not is_llama:
        return None
    settings = {ours: config[theirs] for theirs, ours in _LLADA_SIZES.items()}
    settings["num_key_value_heads"] = config.get("n_kv_heads") or config["n_heads"]
    settings["vocab_size"] = config.get("embedding_size") or config.get("vocab_size")
    settings["tie_word_embeddings"] = False
    return StandIn("llama", settings, _LLADA_NAMES)
