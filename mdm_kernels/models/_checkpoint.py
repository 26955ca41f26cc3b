"""Finding, reading and writing a checkpoint's files. Nothing here unpickles, or runs a checkpoint's code."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor

from mdm_kernels import _files
from mdm_kernels._extras import require

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
PIECES = "pieces.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER = "adapter_config.json"

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_SHARD_NAME = re.compile(r"[^/\\:\0]+\.safetensors")


class Source(NamedTuple):
    """A checkpoint in a folder or on the hub."""

    name: str | os.PathLike[str]
    revision: str | None = None
    config: Mapping[str, Any] = {}
    trust_remote_code: bool = False
    #: A LoRA adapter that goes on top. Its `config` is its own.
    adapter: "Source | None" = None
    #: For the message if it fails: the release of transformers that it needs, if not the one that saved it,
    release: str | None = None
    #: and another way out.
    alternative: str = ""

    @classmethod
    def locate(
        cls, name: str | os.PathLike[str], revision: str | None = None, trust_remote_code: bool = False
    ) -> "Source":
        """If `name` holds an adapter alone, this is the base model that it names."""
        source, adapter = cls(name, revision), None
        has_config = source.find(CONFIG)
        if path := source.find(ADAPTER):
            adapter = cls(name, revision, read_json(path))
            if not has_config:
                base = adapter.config.get("base_model_name_or_path") or ""
                is_folder = base and Path(base).is_dir()
                if not (is_folder or _HUB_NAME.fullmatch(base)):
                    raise FileNotFoundError(f"the base model {base!r} is not there: correct it in {path}")
                source = cls(base, None if is_folder else adapter.config.get("revision"))
        path = source.find(CONFIG, optional=False)
        if path is None:
            raise FileNotFoundError(f"{source.name} is not a checkpoint: it has no {CONFIG}")
        # With a `trust_remote_code` of None, transformers would ask at the terminal.
        return cls(source.name, source.revision, read_json(path), bool(trust_remote_code), adapter)

    def find(self, filename: str, *, optional: bool = True) -> Path | None:
        """None if the model has no such file.

        A hub that is out of reach is an error, unless its cache knows the answer. With HF_HUB_OFFLINE the cache is all
        that there is, so an `optional` file that is not in it is absent.
        """
        name, revision = self.name, self.revision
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
        hub = require("huggingface_hub", "models")
        try:
            return Path(hub.hf_hub_download(name, filename, revision=revision))
        except Exception as error:  # The hub's errors derive from those of whichever HTTP client it uses.
            if isinstance(error, hub.utils.LocalEntryNotFoundError):
                # A mirror's 404 has no header to say that the file is absent.
                is_absent = getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404
                was_absent = hub.try_to_load_from_cache(name, filename, revision=revision) is not None
                if was_absent or (optional and (is_absent or hub.constants.HF_HUB_OFFLINE)):
                    return None
            elif isinstance(error, hub.utils.EntryNotFoundError):
                return None
            at_revision = "" if revision is None else f" at revision {revision!r}"
            raise OSError(
                f"{name} is not a folder, and its {filename}{at_revision} could not be fetched from the "
                f"Hugging Face hub ({type(error).__name__}): check the name and the network, and log in if the model "
                "is private. With HF_HUB_OFFLINE=1, a model that was downloaded whole needs no hub"
            ) from error

    def tensors(self, filename: str) -> dict[str, Tensor]:
        path = self.find(filename, optional=False)
        if path is None:
            raise damaged(self.name, f"{filename} is missing (pickled weights are never loaded)")
        return read_tensors(path)

    def json(self, filename: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.find(filename)
        return read_json(path) if path else {}

    def with_tokenizer(self) -> "Source":
        """Fine-tuning may add a mask token or a chat template, and saves them with the adapter."""
        return self.adapter if self.adapter and self.adapter.find(TOKENIZER_CONFIG) else self


def damaged(path: object, cause: object) -> ValueError:
    return ValueError(f"damaged checkpoint: {path}: {cause}")


@contextlib.contextmanager
def as_damage(path: object) -> Iterator[None]:
    """A value that is refused here came from this file."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise damaged(path, error) from None


def check_version(path: Path, version: object, newest: int) -> None:
    if type(version) is not int or version < 1:
        raise damaged(path, "it has no format version")
    if version > newest:
        raise ValueError(f"{path} has format version {version} and this release reads up to {newest}: upgrade it")


def read_weights(source: Source) -> tuple[Path, dict[str, Tensor]]:
    """The file that stands for the model's weights in an error, and the weights, from one file or from shards."""
    if source.find(WEIGHTS) or not (index := source.find(SHARD_INDEX)):
        return Path(source.name, WEIGHTS), source.tensors(WEIGHTS)
    shard_of = read_json(index).get("weight_map")
    if not isinstance(shard_of, dict) or not all(_SHARD_NAME.fullmatch(str(shard)) for shard in shard_of.values()):
        raise damaged(index, "its weight_map must give each tensor a safetensors file in the same folder")
    weights: dict[str, Tensor] = {}
    for shard in sorted(set(shard_of.values())):
        weights |= source.tensors(shard)
    return index, weights


def read_json(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not JSON ({error})") from None
    if not isinstance(stored, dict):
        raise damaged(path, "it is not a JSON object")
    return stored


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise damaged(path, error) from None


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
    content = safetensors.torch.save({key: value.cpu().contiguous() for key, value in tensors.items()}, metadata)
    with _files.atomic_path(path) as temporary:
        temporary.write_bytes(content)
