"""Replacing the checkpoint in a folder, so that it is never read as a mixture of two."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import Tensor

from mdm_kernels import _files
from mdm_kernels.models._checkpoint import ADAPTER, CONFIG, read_json
from mdm_kernels.models._config import MODEL_TYPES

_STAGING = ".mdm-kernels-saving-"
_PREVIOUS = ".mdm-kernels-previous-"
#: Left in place, an older checkpoint's file of these could be read instead of the new one's.
_NETWORK_FILES = r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?|config\.json"
_ALL_FILES = _NETWORK_FILES + (
    r"|(generation_config|mdm_kernels|pieces|tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json"
    r"|vocab\.(json|txt)|merges\.txt|tokenizer\.model|chat_template\.(jinja|json)|additional_chat_templates"
)


def check_finite(weights: Iterable[tuple[str, Tensor]]) -> None:
    for key, weight in weights:
        if not weight.isfinite().all():
            raise ValueError(f"{key} is not finite in {weight.dtype}; nothing was saved")


@contextlib.contextmanager
def replacing_checkpoint(folder: str | os.PathLike[str], *, mdm_alone: bool = False) -> Iterator[Path]:
    """Yield an empty folder, whose files replace the checkpoint in `folder` if the block succeeds.

    Files that are no part of a checkpoint stay. The folder itself is never renamed: it may be in use, or a mount.
    With `mdm_alone` a tokenizer's files stay unless they are written anew, so only another MDM is replaced.
    """
    target = Path(folder)
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{folder} is a file: name a folder to save the model in")
    with _files.exclusive(target / CONFIG, "folder"):
        pattern = _NETWORK_FILES if mdm_alone else _ALL_FILES
        replaced = sorted(name for name in os.listdir(target) if re.fullmatch(pattern, name))
        _check_replaceable(target, replaced, mdm_alone)
        _remove_all(target, _STAGING)
        with _files.naming(target), tempfile.TemporaryDirectory(prefix=_STAGING, dir=target) as staging:
            try:
                yield Path(staging)
            except Exception as error:  # safetensors and tokenizers report a full disk with errors of their own.
                if found := re.search(r"\(os error (\d+)\)", str(error)):
                    raise OSError(int(found[1]), os.strerror(int(found[1]))) from error
                raise
            _swap(Path(staging), target, replaced)
        _remove_all(target, _PREVIOUS)


def _check_replaceable(target: Path, replaced: list[str], mdm_alone: bool) -> None:
    """A file with a checkpoint's name is replaced only as part of a checkpoint, or of a save that was killed."""
    if (target / ADAPTER).exists():
        raise FileExistsError(
            f"{target} holds an adapter, which `load` would add to these weights: choose another folder"
        )
    if not replaced or any(target.glob(f"{_PREVIOUS}*")):
        return
    with contextlib.suppress(ValueError, FileNotFoundError):
        kind = read_json(target / CONFIG).get("model_type")
        if kind in MODEL_TYPES or (kind and not mdm_alone):
            return
    whole = "an MDM's checkpoint" if mdm_alone else "a checkpoint"
    raise FileExistsError(f"{target} has a {replaced[0]} that is not part of {whole}: choose another folder")


def _swap(staging: Path, target: Path, replaced: list[str]) -> None:
    """The config leaves first and arrives last, so a run that is killed in between leaves nothing that loads."""
    for path in filter(Path.is_file, staging.rglob("*")):
        with contextlib.suppress(OSError):  # safetensors writes files that only their owner can read.
            shutil.copymode(staging / CONFIG, path)
        with path.open("rb+") as written:
            os.fsync(written.fileno())
    arriving = sorted(os.listdir(staging), key=lambda name: name == CONFIG)
    leaving = [name for name in os.listdir(target) if name in arriving or name in replaced]
    leaving.sort(key=lambda name: name != CONFIG)
    previous = Path(tempfile.mkdtemp(prefix=_PREVIOUS, dir=target))
    moves = [(target / name, previous / name) for name in leaving]
    moves += [(staging / name, target / name) for name in arriving]
    begun = []
    try:
        for source, destination in moves:
            begun.append((source, destination))
            os.replace(source, destination)
    except BaseException:
        for source, destination in reversed(begun):
            if os.path.lexists(destination):
                os.replace(destination, source)
        previous.rmdir()
        raise


def _remove_all(target: Path, prefix: str) -> None:
    for path in list(target.glob(f"{prefix}*")):
        shutil.rmtree(path, ignore_errors=True)
