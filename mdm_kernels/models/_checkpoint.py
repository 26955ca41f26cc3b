"""Finding, reading and writing a checkpoint's files. Nothing here unpickles, or runs a checkpoint's code."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mdm_kernels import _files
from mdm_kernels._extras import require

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
PIECES = "pieces.json"
TOKENIZER = "tokenizer.json"

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_SHARD_NAME = re.compile(r"[^/\\:\0]+\.safetensors")
_FLOAT_TYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}


def damaged(path: Path, cause: object) -> ValueError:
    return ValueError(f"damaged checkpoint: {path}: {cause}")


def check_version(path: Path, version: object, newest: int) -> None:
    if type(version) is not int or version < 1:
        raise damaged(path, "it has no format version")
    if version > newest:
        raise ValueError(f"{path} has format version {version} and this release reads up to {newest}: upgrade it")


def find_file(
    name: str | os.PathLike[str], filename: str, revision: str | None = None, *, optional: bool = False
) -> Path | None:
    """A file of the model in a folder or on the hub, or None if the model has no such file."""
    if revision is not None and not (isinstance(revision, str) and revision):
        raise ValueError(f"revision must be the name of a branch, a tag or a commit, got {revision!r}")
    if Path(name).is_dir():
        if revision is not None:
            raise ValueError(f"{name} is a folder, and only a model on the hub has a revision such as {revision!r}")
        return Path(name, filename) if Path(name, filename).is_file() else None
    if Path(name).exists():
        raise NotADirectoryError(f"{name} is a file: name the folder that holds {CONFIG}")
    if not isinstance(name, str) or not _HUB_NAME.fullmatch(name):
        raise FileNotFoundError(f"there is no model folder {name}")
    hub, errors = require("huggingface_hub", "models"), require("huggingface_hub.utils", "models")
    pinned = {} if revision is None else {"revision": revision}
    try:
        return Path(hub.hf_hub_download(name, filename, **pinned))
    except Exception as error:  # The hub's errors derive from those of whichever HTTP client it uses.
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            return None
        if optional and isinstance(error, errors.LocalEntryNotFoundError):
            return None  # Offline, a file that the model lacks looks like one that was never cached.
        wanted = filename if revision is None else f"{filename} at revision {revision!r}"
        raise OSError(
            f"{name} is not a folder, and its {wanted} could not be fetched from the Hugging Face hub "
            f"({type(error).__name__}): check the name and the network, and log in if the model is private"
        ) from error


def locate(name: str | os.PathLike[str], revision: str | None = None) -> Path:
    """The local folder that holds the model's config."""
    path = find_file(name, CONFIG, revision)
    if path is None:
        at_revision = "" if revision is None else f" at revision {revision!r}"
        raise FileNotFoundError(f"{name} is not a checkpoint: it has no {CONFIG}{at_revision}")
    return path.parent


def read_weights(name: str | os.PathLike[str], revision: str | None) -> tuple[Path, dict[str, Tensor]]:
    """The file that stands for the model's weights in an error, and the weights, from one file or from shards."""
    path = find_file(name, WEIGHTS, revision, optional=True)
    if path is None and (index := find_file(name, SHARD_INDEX, revision, optional=True)):
        return index, _read_shards(name, revision, index)
    path = path or find_file(name, WEIGHTS, revision)  # This time a hub that is out of reach is an error.
    if path is None:
        raise damaged(Path(name), f"it has no {WEIGHTS} or {SHARD_INDEX} (pickled weights are never loaded)")
    return path, read_tensors(path)


def _read_shards(name: str | os.PathLike[str], revision: str | None, index: Path) -> dict[str, Tensor]:
    shard_of = read_json(index).get("weight_map")
    if not isinstance(shard_of, dict) or not all(
        isinstance(shard, str) and _SHARD_NAME.fullmatch(shard) for shard in shard_of.values()
    ):
        raise damaged(index, "its weight_map must give each tensor a safetensors file in the same folder")
    weights = {}
    for shard in sorted(set(shard_of.values())):
        path = find_file(name, shard, revision)
        if path is None:
            raise damaged(index, f"its shard {shard} is missing")
        for key, value in read_tensors(path).items():
            if shard_of.get(key) != shard:
                raise damaged(path, f"it holds {key}, which {SHARD_INDEX} does not place there")
            weights[key] = value
    return weights


def read_json(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not JSON ({error})") from None
    if not isinstance(stored, dict):
        raise damaged(path, "it is not a JSON object")
    return stored


def read_config(folder: Path) -> dict[str, Any]:
    return read_json(folder / CONFIG)


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        import safetensors.torch
    except ImportError:
        return _read_float_tensors(path)
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise damaged(path, error) from None


def _read_float_tensors(path: Path) -> dict[str, Tensor]:
    """Just enough of the safetensors format for the embedded model to run on an install with no extras."""
    content = memoryview(path.read_bytes())
    start = 8 + int.from_bytes(content[:8], "little")
    tensors = {}
    try:
        header = json.loads(bytes(content[8:start]))
        header.pop("__metadata__", None)
        for key, entry in header.items():
            dtype, (begin, end) = _FLOAT_TYPES[entry["dtype"]], entry["data_offsets"]
            if (
                not 0 <= begin <= end <= len(content) - start
                or end - begin != math.prod(entry["shape"]) * dtype.itemsize
            ):
                raise ValueError(f"{key} does not fit the file")
            stored = bytearray(content[start + begin : start + end])
            tensors[key] = torch.frombuffer(stored, dtype=dtype).reshape(entry["shape"])
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
        raise damaged(path, f"it is not a safetensors file of floats ({error})") from None
    return tensors


def check_weights(path: Path, weights: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    if extra := sorted(weights.keys() - expected.keys()):
        raise damaged(path, f"it holds {extra[0]}, for which the config has no place")
    for key, wanted in expected.items():
        if key not in weights:
            raise damaged(path, f"it lacks {key}")
        if weights[key].shape != wanted.shape:
            raise damaged(path, f"{key} has shape {list(weights[key].shape)}; the config implies {list(wanted.shape)}")
        if not weights[key].is_floating_point() or not weights[key].isfinite().all():
            raise damaged(path, f"{key} holds values that are not finite floats")


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    # Written by Python, so that a full disk is an OSError and the file gets the user's usual permissions.
    content = require("safetensors.torch", "models").save(
        {key: value.cpu().contiguous() for key, value in tensors.items()}, metadata
    )
    with _files.atomic_path(path) as temporary:
        temporary.write_bytes(content)
