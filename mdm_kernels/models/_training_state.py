"""The one file from which a killed run resumes: weights, optimizer moments and a JSON record, in safetensors."""

import contextlib
import dataclasses
import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mdm_kernels._extras import require
from mdm_kernels.models import _checkpoint
from mdm_kernels.models._mdm import MDM
from mdm_kernels.models._settings import LATER_SETTINGS

STATE = "training_state.safetensors"
_VERSION = 2  # Written only by a run with one of the later settings, which a reader of version 1 would call damaged.
_FLOAT32_COUNT_LIMIT = 2**24  # AdamW counts its steps in float32.


@dataclasses.dataclass
class Record:
    settings: dict[str, Any]
    text_sha256: str
    pieces: list[str]
    step: int = 0
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    origin: dict[str, Any] | None = None  # An `Origin`, for a run that started from a checkpoint.


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Keep a second run out of `folder`. The lock goes with the process, so a kill leaves none behind."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file: --out names a folder")
    with contextlib.ExitStack() as cleanup:
        if not folder.exists():
            folder.mkdir(parents=True)
            cleanup.callback(_remove_if_empty, folder)
        if sys.platform != "win32":
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            cleanup.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FileExistsError(
                    f"another run is training in {folder}: stop it, or choose another --out"
                ) from None
            except OSError:  # Some network file systems have no locks.
                pass
        yield


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def read_record(path: Path) -> Record:
    safetensors = require("safetensors", "models")
    try:
        with safetensors.safe_open(path, "pt") as opened:
            stored = json.loads((opened.metadata() or {})["record"])
        version = stored.pop("version", None)
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise _checkpoint.damaged(path, f"it is not a training state ({error})") from None
    _checkpoint.check_version(path, version, _VERSION)
    kinds = {"settings": dict, "text_sha256": str, "pieces": list, "step": int, "history": list}
    if "origin" in stored:
        kinds["origin"] = dict
    if {key: type(value) for key, value in stored.items()} != kinds:
        raise _checkpoint.damaged(path, "its record of the run is incomplete")
    record = Record(**stored)
    _check_progress(path, record)
    return record


def _check_progress(path: Path, record: Record) -> None:
    planned = record.settings.get("steps")
    if type(planned) is not int or not 0 <= record.step <= planned:
        raise _checkpoint.damaged(path, f"it records step {record.step} of {planned}")
    saved_at: float = 0
    for entry in record.history:
        kinds = {key: type(value) for key, value in entry.items()} if isinstance(entry, dict) else None
        if kinds != {"step": int, "validation_bound": float} or not 0 <= entry["validation_bound"] < math.inf:
            raise _checkpoint.damaged(path, "its history is not a list of steps and their bounds")
        if entry["step"] <= saved_at:
            raise _checkpoint.damaged(path, "its history is out of order")
        saved_at = entry["step"]
    if saved_at != record.step:
        raise _checkpoint.damaged(path, f"it records step {record.step}, and its history ends at step {saved_at}")


def _tensors(model: MDM, optimizers: Sequence[torch.optim.Optimizer]) -> dict[str, Tensor]:
    tensors = {f"model/{key}": value for key, value in model.state_dict().items()}
    for number, optimizer in enumerate(optimizers):
        for parameter, moments in optimizer.state_dict()["state"].items():
            tensors.update({f"optimizer{number}/{parameter}/{key}": value for key, value in moments.items()})
    return tensors


def save(path: Path, record: Record, model: MDM, optimizers: Sequence[torch.optim.Optimizer]) -> None:
    version = 1 if record.settings.keys().isdisjoint(LATER_SETTINGS) else _VERSION
    fields = {name: value for name, value in vars(record).items() if value is not None}
    metadata = {"record": json.dumps({"version": version, **fields})}
    _checkpoint.write_tensors(path, _tensors(model, optimizers), metadata)


def restore(path: Path, step: int, model: MDM, optimizers: Sequence[torch.optim.Optimizer]) -> None:
    """Load the state after `step` steps. Fused optimizers trust their moments' sizes, so all is checked first."""
    _create_moments(model, optimizers)
    live = _tensors(model, optimizers)
    stored = _checkpoint.read_tensors(path)
    _checkpoint.check_weights(path, stored, live)
    for key, value in stored.items():
        if value.dtype != live[key].dtype:
            raise _checkpoint.damaged(path, f"{key} is {value.dtype}, not {live[key].dtype}")
        if key.endswith("/exp_avg_sq") and bool((value < 0).any()):
            raise _checkpoint.damaged(path, f"{key} is a mean of squares and holds a negative value")
        if key.endswith("/step") and float(value) != min(step, _FLOAT32_COUNT_LIMIT):
            raise _checkpoint.damaged(path, f"{key} is {float(value):g}, and its record is of step {step}")
    for key, value in stored.items():
        live[key].copy_(value)


def _create_moments(model: MDM, optimizers: Sequence[torch.optim.Optimizer]) -> None:
    """An optimizer has no state until its first step."""
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()
