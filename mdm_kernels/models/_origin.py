"""The checkpoint that `train --init-from` starts from: its shape and its tokenizer, in a form that a run can store."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

from mdm_kernels import _files
from mdm_kernels.models import _checkpoint, _codecs, _config
from mdm_kernels.models._config import MDMConfig
from mdm_kernels.models._pieces import Pieces

_GPT2 = "openai-community/gpt2"


class TokenizerFile:
    """The text of a tokenizer.json, with the methods of `Pieces`."""

    def __init__(self, content: str, vocab_size: int) -> None:
        self.content = content
        self._size = vocab_size - 1
        with tempfile.TemporaryDirectory() as folder:  # Read as `load` will read it, so that both give the same ids.
            self.write(Path(folder, _checkpoint.TOKENIZER))
            codec = _codecs.for_mdm(folder, None, vocab_size)
        self.encode = codec.encode
        self.decode = codec.decode

    def __len__(self) -> int:
        return self._size

    def write(self, path: Path) -> None:
        with _files.atomic_path(path) as temporary:
            temporary.write_bytes(self.content.encode())


Tokenizer = Pieces | TokenizerFile


@dataclasses.dataclass(frozen=True)
class Origin:
    config: MDMConfig
    tokenizer: Tokenizer

    @classmethod
    def read(cls, name: str) -> "Origin":
        """From a folder or the hub. The weights are not fetched yet."""
        folder = _checkpoint.locate(name)
        stored = _checkpoint.read_config(folder)
        if stored.get("model_type") not in _config.MODEL_TYPES:
            raise ValueError(
                f"--init-from takes an MDM, in MDLM's or BD3-LM's format, and {name} has model_type "
                f"{stored.get('model_type')!r}"
            )
        _config.check_supported(name, stored)
        try:
            config = _config.config_from_json(stored)
        except ValueError as error:
            raise _checkpoint.damaged(folder / _checkpoint.CONFIG, error) from None
        return cls(config, _tokenizer(name, config.vocab_size))

    @classmethod
    def from_stored(cls, path: Path, stored: dict[str, Any], pieces: list[str]) -> "Origin":
        """From a training state, so that resuming needs neither the checkpoint nor the network."""
        content = stored.get("tokenizer")
        if not isinstance(stored.get("config"), dict) or not isinstance(content, str | None):
            raise _checkpoint.damaged(path, "its record of the checkpoint that it started from is incomplete")
        try:
            config = _config.config_from_json(stored["config"])
        except ValueError as error:
            raise _checkpoint.damaged(path, error) from None
        if content is None:
            return cls(config, Pieces.from_stored(path, pieces))
        try:
            return cls(config, TokenizerFile(content, config.vocab_size))
        except ValueError:
            raise _checkpoint.damaged(path, "its copy of the tokenizer cannot be read") from None

    def to_stored(self) -> dict[str, Any]:
        """Pieces have a field of their own in a run's record."""
        content = self.tokenizer.content if isinstance(self.tokenizer, TokenizerFile) else None
        return {"config": _config.config_to_json(self.config), "tokenizer": content}


def _tokenizer(name: str, vocab_size: int) -> Tokenizer:
    """The one that `load` would take."""
    _codecs.for_mdm(name, None, vocab_size)  # It refuses a tokenizer that is damaged or does not fit, by its own path.
    if path := _checkpoint.find_file(name, _checkpoint.PIECES, optional=True):
        return Pieces.read(path)
    path = _checkpoint.find_file(name, _checkpoint.TOKENIZER, optional=True)
    if path is None and vocab_size == MDMConfig.vocab_size:
        path = _checkpoint.find_file(_GPT2, _checkpoint.TOKENIZER)
    if path is None:
        raise ValueError(
            f"{name} has no tokenizer, so --init-from cannot turn text into its ids: "
            f"put its {_checkpoint.PIECES} or {_checkpoint.TOKENIZER} in the folder"
        )
    return TokenizerFile(path.read_bytes().decode(), vocab_size)
