"""A run's settings, and the one file from which it resumes: weights, optimizer moments and a JSON record."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any, Literal

import safetensors
import torch
from torch import Tensor
from torch.optim import Optimizer

from mdm_kernels.models import MDM, MDMConfig, _checkpoint
from mdm_kernels.models._checkpoint import damaged

STATE = "training_state.safetensors"
_VERSION = 2  # Version 1 is the same, without `origin` and the settings `block_size` and `init_from`.
_FLOAT32_COUNT_LIMIT = 2**24  # AdamW counts its steps in float32.
#: The settings that shape the model, and their names in its config.
_CONFIG_FIELDS = {
    "vocab_size": "vocab_size",
    "length": "model_length",
    "hidden_dim": "hidden_dim",
    "cond_dim": "cond_dim",
    "blocks": "n_blocks",
    "heads": "n_heads",
    "dropout": "dropout",
    "time_conditioning": "time_conditioning",
    "block_size": "block_size",
}
_SHOWN_BY_NO_WEIGHT = ("length", "dropout", "block_size")


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that decides the result, apart from the text and the machine. The names are those of the flags."""

    steps: int = 2000
    batch_size: int = 64
    length: int = 64
    vocab_size: int = 4096
    hidden_dim: int = 160
    cond_dim: int = 16
    blocks: int = 4
    heads: int = 5
    dropout: float = 0.0
    time_conditioning: bool = False
    loss: Literal["time_free", "continuous"] = "time_free"
    max_weight: float = 4.0
    optimizer: str = "muon" if hasattr(torch.optim, "Muon") else "adamw"
    learning_rate: float = 4e-3
    weight_decay: float = 0.1
    bf16: bool = False
    align_lines: bool = False
    validation_fraction: float = 0.02
    seed: int = 0
    block_size: int | None = None
    init_from: str | None = None

    def config(self, vocab_size: int) -> MDMConfig:
        shape = {field: getattr(self, name) for name, field in _CONFIG_FIELDS.items()}
        shape["vocab_size"] = vocab_size
        return MDMConfig(**shape)


def inherited(given: dict[str, Any], config: MDMConfig) -> Settings:
    """The settings that the user has `given`, with the rest of the shape from the checkpoint of `init_from`."""
    shape = {name: getattr(config, field) for name, field in _CONFIG_FIELDS.items()}
    chosen = shape | given
    chosen["vocab_size"] = min(chosen["vocab_size"], config.vocab_size)  # It is a limit.
    for name, value in shape.items():
        if chosen[name] != value and name not in _SHOWN_BY_NO_WEIGHT:
            raise ValueError(
                f"{flag(name)} is {chosen[name]}, and the weights of {given['init_from']} are for {value}: "
                f"with --init-from, leave {flag(name)} out"
            )
    return Settings(**chosen)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclasses.dataclass
class Record:
    settings: dict[str, Any]
    text_sha256: str
    pieces: list[str]
    step: int = 0
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    origin: dict[str, Any] | None = None  # The `config` and any `tokenizer` file of the checkpoint of `init_from`.


def read_record(path: Path) -> Record:
    try:
        with safetensors.safe_open(path, "pt") as opened:
            stored = json.loads((opened.metadata() or {})["record"])
        version = stored.pop("version", None)
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(path, f"it is not a training state ({error})") from None
    _checkpoint.check_version(path, version, _VERSION)
    kinds = {"settings": dict, "text_sha256": str, "pieces": list, "step": int, "history": list}
    if "origin" in stored:
        kinds["origin"] = dict
    if _kinds(stored) != kinds:
        raise damaged(path, "its record of the run is incomplete")
    record = Record(**stored)
    if {*record.settings, "block_size", "init_from"} != vars(Settings()).keys():
        raise damaged(path, "its settings are not those of `train`")
    if (record.settings.get("init_from") is None) != (record.origin is None):
        raise damaged(path, "its record of the checkpoint that it started from is incomplete")
    planned = record.settings.get("steps")
    if type(planned) is not int or not 0 <= record.step <= planned:
        raise damaged(path, f"it records step {record.step} of {planned}")
    saved_at: float = 0
    for entry in record.history:
        if _kinds(entry) != {"step": int, "validation_bound": float} or not 0 <= entry["validation_bound"] < math.inf:
            raise damaged(path, "its history is not a list of steps and their bounds")
        if entry["step"] <= saved_at:
            raise damaged(path, "its history is out of order")
        saved_at = entry["step"]
    if saved_at != record.step:
        raise damaged(path, f"it records step {record.step}, and its history ends at step {saved_at}")
    return record


def _kinds(fields: object) -> object:
    return isinstance(fields, dict) and {key: type(value) for key, value in fields.items()}


def _tensors(model: MDM, optimizers: list[Optimizer]) -> dict[str, Tensor]:
    tensors = {f"model/{key}": value for key, value in model.state_dict().items()}
    for number, optimizer in enumerate(optimizers):
        for parameter, moments in optimizer.state_dict()["state"].items():
            tensors.update({f"optimizer{number}/{parameter}/{key}": value for key, value in moments.items()})
    return tensors


def save(path: Path, record: Record, model: MDM, optimizers: list[Optimizer]) -> None:
    fields = {name: value for name, value in vars(record).items() if value is not None}
    metadata = {"record": json.dumps({"version": _VERSION, **fields})}
    _checkpoint.write_tensors(path, _tensors(model, optimizers), metadata)


def restore(path: Path, step: int, model: MDM, optimizers: list[Optimizer]) -> None:
    """Load the state after `step` steps. Fused optimizers trust their moments' sizes, so all is checked."""
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for optimizer in optimizers:  # It has no moments until its first step.
        optimizer.step()
    live = _tensors(model, optimizers)
    stored = _checkpoint.read_tensors(path)
    _checkpoint.check_weights(path, stored, live)
    for key, value in stored.items():
        if value.dtype != live[key].dtype:
            raise damaged(path, f"{key} is {value.dtype}, not {live[key].dtype}")
        if key.endswith("/exp_avg_sq") and (value < 0).any():
            raise damaged(path, f"{key} is a mean of squares and holds a negative value")
        if key.endswith("/step") and float(value) != min(step, _FLOAT32_COUNT_LIMIT):
            raise damaged(path, f"{key} is {float(value):g}, and its record is of step {step}")
        live[key].copy_(value)
