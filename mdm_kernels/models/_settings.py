"""The settings of a training run, and what they take from a checkpoint that it starts from."""

import dataclasses
from collections.abc import Collection
from typing import Any, Literal

from mdm_kernels.models._config import MDMConfig

#: A run that leaves these at None stores neither, so its files are those of format version 1.
LATER_SETTINGS = ("block_size", "init_from")


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that decides the result, apart from the text and the machine. The names are those of the flags."""

    steps: int
    batch_size: int
    length: int
    vocab_size: int
    hidden_dim: int
    cond_dim: int
    blocks: int
    heads: int
    dropout: float
    time_conditioning: bool
    loss: Literal["time_free", "continuous"]
    max_weight: float
    optimizer: Literal["muon", "adamw"]
    learning_rate: float
    weight_decay: float
    bf16: bool
    align_lines: bool
    validation_fraction: float
    seed: int
    block_size: int | None = None
    init_from: str | None = None

    def config(self, vocab_size: int) -> MDMConfig:
        return MDMConfig(
            vocab_size=vocab_size,
            model_length=self.length,
            hidden_dim=self.hidden_dim,
            cond_dim=self.cond_dim,
            n_blocks=self.blocks,
            n_heads=self.heads,
            dropout=self.dropout,
            time_conditioning=self.time_conditioning,
            block_size=self.block_size,
        )

    def to_stored(self) -> dict[str, Any]:
        values = dataclasses.asdict(self)
        return {name: value for name, value in values.items() if value is not None or name not in LATER_SETTINGS}

    def inheriting(self, config: MDMConfig, given: Collection[str]) -> "Settings":
        """With the checkpoint's shape. Of the settings that the user has `given`, those that no weight shows stay."""
        fixed: dict[str, Any] = {
            "hidden_dim": config.hidden_dim,
            "cond_dim": config.cond_dim,
            "blocks": config.n_blocks,
            "heads": config.n_heads,
            "time_conditioning": config.time_conditioning,
            "vocab_size": config.vocab_size,
        }
        free = {"length": config.model_length, "dropout": config.dropout, "block_size": config.block_size}
        asked = {**dataclasses.asdict(self), "vocab_size": min(self.vocab_size, config.vocab_size)}  # It is a limit.
        for name, value in fixed.items():
            if name in given and asked[name] != value:
                raise ValueError(
                    f"{flag(name)} is {asked[name]}, and the weights of {self.init_from} are for {value}: "
                    f"with --init-from, leave {flag(name)} out"
                )
        taken: dict[str, Any] = fixed | {name: free[name] for name in free if name not in given}
        return dataclasses.replace(self, **taken)


def flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"
