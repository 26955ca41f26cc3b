"""The shape of an MDM, under the names of MDLM's and BD3-LM's config.json."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mdm_kernels.models._checkpoint import as_damage

MODEL_TYPE = "mdlm"
BLOCK_MODEL_TYPE = "bd3lm"
MODEL_TYPES = (MODEL_TYPE, BLOCK_MODEL_TYPE)
_BLOCK_DEFAULTS = {"block_size": 1, "cond_dim": 129}  # Where BD3-LM's differ from MDLM's.
#: The one value of each of BD3-LM's switches that an MDM can run.
_BLOCK_SWITCHES = {"adaln": True, "causal": False}


@dataclasses.dataclass(frozen=True)
class MDMConfig:
    """The defaults are those of the published MDLM. The mask is the last of the `vocab_size` ids.

    `n_blocks` counts transformer layers. With `block_size`, the model is block-causal, as BD3-LM is: the sequence is
    cut into blocks of that many tokens, and a token sees its own block and those before it.
    """

    vocab_size: int = 50258
    model_length: int = 1024
    hidden_dim: int = 768
    cond_dim: int = 128
    n_blocks: int = 12
    n_heads: int = 12
    dropout: float = 0.1
    time_conditioning: bool = False
    block_size: int | None = None

    def __post_init__(self) -> None:
        for name in ("vocab_size", "model_length", "hidden_dim", "cond_dim", "n_blocks", "n_heads"):
            value, least = getattr(self, name), 2 if name == "vocab_size" else 1
            if type(value) is not int or not least <= value < 2**31:
                raise ValueError(f"{name} must be an integer from {least} to 2^31 - 1, got {value!r}")
        if self.hidden_dim % (2 * self.n_heads):
            raise ValueError(
                f"hidden_dim ({self.hidden_dim}) must be a multiple of twice n_heads ({self.n_heads}), "
                "since the rotary embedding pairs each head's dimensions"
            )
        if not isinstance(self.dropout, int | float) or not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be in [0, 1), got {self.dropout!r}")
        if not isinstance(self.time_conditioning, bool):
            raise ValueError(f"time_conditioning must be true or false, got {self.time_conditioning!r}")
        if self.block_size is not None and (type(self.block_size) is not int or not 1 <= self.block_size < 2**31):
            raise ValueError(f"block_size must be None or an integer from 1 to 2^31 - 1, got {self.block_size!r}")


def config_to_json(config: MDMConfig) -> dict[str, Any]:
    fields = dataclasses.asdict(config)
    if config.block_size is None:
        del fields["block_size"]
        return {"model_type": MODEL_TYPE, **fields}
    # BD3-LM's code samples only with "sdpa", and with var_min it expects the state of its search for a noise schedule.
    theirs = {"cross_attn": True, **_BLOCK_SWITCHES, "attn_backend": "sdpa", "var_min": False}
    return {"model_type": BLOCK_MODEL_TYPE, **fields, **theirs}


def config_from_json(path: object, stored: Mapping[str, Any]) -> MDMConfig:
    """An absent key has its default, as in its format's loader. Other keys, such as pointers to code, are ignored."""
    kind = stored.get("model_type")
    if kind not in MODEL_TYPES:
        raise ValueError(
            f"{path} has model_type {kind!r}, not {MODEL_TYPE!r} or {BLOCK_MODEL_TYPE!r}: "
            "mk.models.load also takes masked language models"
        )
    fields = {name: stored[name] for name in vars(MDMConfig()) if name in stored}
    in_blocks = False
    if kind == BLOCK_MODEL_TYPE:
        for switch, needed in _BLOCK_SWITCHES.items():
            if stored.get(switch, needed) != needed:
                raise ValueError(f"{path} is a BD3-LM with {switch}={stored[switch]!r}, and only {needed} is supported")
        fields = _BLOCK_DEFAULTS | fields
        in_blocks = stored.get("cross_attn", True)  # Without it, BD3-LM applies no attention mask.
    with as_damage(path):
        if not isinstance(in_blocks, bool) or (in_blocks and fields["block_size"] is None):
            raise ValueError("cross_attn must be false, or else true with an integer block_size")
        if not in_blocks:
            fields["block_size"] = None
        return MDMConfig(**fields)
