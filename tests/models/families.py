"""Tiny checkpoints in each family's format, made from transformers' classes, and a plain way to run them."""

import copy
import functools
import json
import tempfile
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

#: 256 bytes, six added tokens, and ten columns that spell nothing.
VOCAB_SIZE = 272
EOS, START, END, MASK, THINK, THOUGHT = range(256, 262)
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content.split('</think>')[-1] if message.role == 'assistant' else message.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}"
)
SHAPE = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
SHAPE |= {"num_key_value_heads": 1, "head_dim": 8, "max_position_embeddings": 256, "vocab_size": VOCAB_SIZE}
SHAPE |= {"tie_word_embeddings": False, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
#: name -> the class that computes it, and what its config says.
FORMATS = {
    "llada": ("Llama", {"model_type": "llada", "architectures": ["LLaDAModelLM"]}),
    "dream": ("Qwen2", {"model_type": "Dream", "architectures": ["DreamModel"], "mask_token_id": MASK}),
    "sdar": ("Qwen3", {"model_type": "sdar", "architectures": ["SDARForCausalLM"], "mask_token_id": MASK}),
    "sdar-moe": (
        "Qwen3Moe",
        {"model_type": "sdar_moe", "architectures": ["SDARMoeForCausalLM"], "mask_token_id": MASK},
    ),
    "fast-dllm": (
        "Qwen2",
        {
            "model_type": "Fast_dLLM_Qwen",
            "architectures": ["Fast_dLLM_QwenForCausalLM"],
            "bd_size": 8,
            "mask_token_id": MASK,
        },
    ),
    "tiny-diffusion-mdlm": ("Llama", {"model_type": "a2d-llama", "architectures": ["A2DLlamaLMHeadModel"]}),
    "tiny-diffusion-bd3lm": ("Qwen3", {"model_type": "a2d-qwen3", "architectures": ["A2DQwen3LMHeadModel"]}),
}
_LLADA_CONFIG = {"d_model": 16, "mlp_hidden_size": 24, "n_layers": 2, "n_heads": 2, "n_kv_heads": 1, "rope": True}
_LLADA_CONFIG |= {"block_type": "llama", "activation_type": "silu", "layer_norm_type": "rms", "rope_theta": 10000.0}
_LLADA_CONFIG |= {"weight_tying": False, "include_bias": False, "rms_norm_eps": 1e-6, "max_sequence_length": 256}
_LLADA_CONFIG |= {"vocab_size": 262, "embedding_size": VOCAB_SIZE}


def tokenizer(template=TEMPLATE):
    """Its mask is an added token that is not special, as SDAR's is."""
    levels = tokenizers.pre_tokenizers.ByteLevel
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(sorted(levels.alphabet()))}, []))
    inner.pre_tokenizer = levels(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    inner.add_tokens(["<|mask|>", "<think>", "</think>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<|endoftext|>", chat_template=template
    )


def network(architecture, **changes):
    """Random weights, large enough that a misplaced token shows."""
    kind = getattr(transformers, f"{architecture}ForCausalLM")
    if architecture == "Qwen3Moe":
        changes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    torch.manual_seed(0)
    return kind(kind.config_class(initializer_range=0.4, **SHAPE | changes)).eval()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save(folder, model, **config):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    edit_config(folder, **config)
    return folder


def checkpoint(parent, name):
    """The folder, and the network whose weights it holds."""
    files, model = _built(name)
    folder = parent / name
    folder.mkdir(parents=True, exist_ok=True)
    for filename, content in files.items():
        (folder / filename).write_bytes(content)
    return folder, copy.deepcopy(model)


@functools.cache
def _built(name):
    architecture, config = FORMATS[name]
    model = network(architecture)
    with tempfile.TemporaryDirectory() as temporary:
        folder = save(Path(temporary), model, **config)
        if name == "llada":
            pytest.importorskip("safetensors.torch").save_file(_llada_weights(model), folder / "model.safetensors")
            (folder / "config.json").write_text(json.dumps(config | _LLADA_CONFIG))
        return {path.name: path.read_bytes() for path in folder.iterdir()}, model


def _llada_weights(llama):
    modules = {"wte": llama.model.embed_tokens, "ln_f": llama.model.norm, "ff_out": llama.lm_head}
    for number, layer in enumerate(llama.model.layers):
        parts = {name: getattr(layer.self_attn, name) for name in ("q_proj", "k_proj", "v_proj")}
        parts |= {"attn_norm": layer.input_layernorm, "attn_out": layer.self_attn.o_proj}
        parts |= {"ff_norm": layer.post_attention_layernorm, "ff_proj": layer.mlp.gate_proj}
        parts |= {"up_proj": layer.mlp.up_proj, "ff_out": layer.mlp.down_proj}
        modules |= {f"blocks.{number}.{name}": module for name, module in parts.items()}
    return {f"model.transformer.{name}.weight": module.weight.data for name, module in modules.items()}


def with_own_code(folder, body="    pass", *, preamble="", model_type="own", architecture="Qwen3"):
    """A checkpoint whose class has `body`. Importing its code leaves a file named "ran"."""
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Base", "AutoModelForCausalLM": "own.Model"}
    save(folder, network(architecture), model_type=model_type, architectures=["Model"], auto_map=classes)
    (folder / "own.py").write_text(
        f"import pathlib\nimport torch\nimport transformers\n{preamble}\n"
        f"pathlib.Path({str(folder / 'ran')!r}).touch()\n"
        f"class Config(transformers.{architecture}Config):\n    model_type = {model_type!r}\n"
        f"class Base(transformers.{architecture}Model):\n    config_class = Config\n"
        f"class Model(transformers.{architecture}ForCausalLM):\n    config_class = Config\n{body}\n"
    )
    return folder


@torch.no_grad()
def plain_logits(model, ids, block_size=0):
    """[L, V], of one sequence with no padding."""
    blocks = torch.arange(len(ids)) // (block_size or len(ids))
    mask = (blocks <= blocks[:, None]).to(model.dtype).log()
    return model(input_ids=torch.as_tensor(ids)[None], attention_mask=mask[None, None]).logits[0]
