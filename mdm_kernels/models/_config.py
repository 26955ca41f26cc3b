"""The shape of an MDM, under the names of MDLM's config.json."""

import dataclasses
from collections.abc import Mapping
from typing import Any

MODEL_TYPE = "mdlm"


@dataclasses.dataclass(frozen=True)
class MDMConfig:
    """The defaults are those of the published MDLM. The mask is the last of the `vocab_size` ids."""

    vocab_size: int = 50258
    model_length: int = 1024
    hidden_dim: int = 768
    cond_dim: int = 128
    n_blocks: int = 12
    n_heads: int = 12
    dropout: float = 0.1
    time_conditioning: bool = False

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


def config_to_json(config: MDMConfig) -> dict[str, Any]:
    return {"model_type": MODEL_TYPE, **dataclasses.asdict(config)}


def config_from_json(stored: Mapping[str, Any]) -> MDMConfig:
    """An absent key has its default, as in MDLM's loader. Other keys, such as pointers to code, are ignored."""
    names = [field.name for field in dataclasses.fields(MDMConfig)]
    return MDMConfig(**{name: stored[name] for name in names if name in stored})
