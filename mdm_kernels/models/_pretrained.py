"""Loading through `transformers`, and telling a damaged checkpoint from one that needs another release of it."""

import contextlib
import json
import os
import pickle
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mdm_kernels._extras import require
from mdm_kernels.models import _checkpoint

_RELEASE = re.compile(r"(\d{1,4})\.(\d{1,4})")


class Source(NamedTuple):
    """A checkpoint, and what to say if it fails."""

    name: str | os.PathLike[str]
    revision: str | None
    config: Mapping[str, Any]
    trust_remote_code: bool
    #: The release of transformers that it is known to need. By default, the one that saved it.
    release: str | None = None
    #: Another way out, to end a message with.
    alternative: str = ""
    #: Its code has a `from_pretrained` that fails when it is asked which weights were missing.
    own_loader: bool = False

    @property
    def options(self) -> dict[str, Any]:
        # With None, transformers would ask at the terminal.
        return {"revision": self.revision, "trust_remote_code": bool(self.trust_remote_code)}

    @property
    def own_classes(self) -> tuple[str, ...]:
        """The auto classes for which the checkpoint brings its own code."""
        classes = self.config.get("auto_map")
        return tuple(classes) if isinstance(classes, dict) else ()


def untrusted(name: str | os.PathLike[str]) -> ValueError:
    return ValueError(
        f"{name} needs its own code to run: read it, and if you trust it pass --trust-remote-code "
        "(trust_remote_code=True in Python)"
    )


def load(auto_class: str, source: Source, **model_options: Any) -> tuple[Any, Any, list[str]]:
    """A model, its tokenizer, and the names of the weights that its checkpoint lacks."""
    transformers = require("transformers", "hf")
    runs_own_code = bool(source.trust_remote_code) and auto_class in source.own_classes
    options = {"weights_only": True, **source.options, **model_options}
    from_pretrained = getattr(transformers, auto_class).from_pretrained
    with explained(source):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source.name, **source.options)
        if runs_own_code and source.own_loader:
            model, report = from_pretrained(source.name, **options), None
        else:
            model, report = from_pretrained(source.name, output_loading_info=True, **options)
        if runs_own_code:
            _check_rotary_frequencies(model)
            _keep_own_code(model, auto_class)
    return model, tokenizer, _absent_weights(model, source) if report is None else sorted(report["missing_keys"])


def _absent_weights(model: Any, source: Source) -> list[str]:
    """A tied weight is stored under any one of its names."""
    _, stored = _checkpoint.read_weights(source.name, source.revision)
    weights = dict(model.named_parameters(remove_duplicate=False))
    present = {id(weight) for name, weight in weights.items() if name in stored}
    return [name for name, weight in weights.items() if id(weight) not in present]


def _keep_own_code(model: Any, auto_class: str) -> None:
    """Older releases of transformers save a model without its code unless they are told."""
    for kind, auto in ((type(model), auto_class), (type(model.config), "AutoConfig")):
        if not kind.__module__.startswith("transformers."):
            kind.register_for_auto_class(auto)


def dtype_option(dtype: torch.dtype) -> dict[str, torch.dtype]:
    return {"dtype" if _installed() >= (4, 56) else "torch_dtype": dtype}


def is_empty(tokenizer: Any) -> bool:
    """transformers makes up a tokenizer whose files are missing."""
    return len(tokenizer) <= len({*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder})


def newer_release_advice(config: Mapping[str, Any]) -> str:
    """The end of a message about an unknown model, if a newer transformers saved it."""
    saved = _release(config.get("transformers_version"))
    return f", or {_install(saved)}, which saved it" if saved and saved > _installed() else ""


@contextlib.contextmanager
def explained(source: Source) -> Iterator[None]:
    """Turn a failure of transformers, or of a checkpoint's code, into one line that names the cause."""
    try:
        with quiet():
            yield
    except (OSError, MemoryError, torch.OutOfMemoryError):
        raise
    except pickle.UnpicklingError as error:  # torch's own message advises loading it unsafely.
        cause = "its pickled weights are not plain tensors, so they were not loaded"
        raise _checkpoint.damaged(Path(source.name), cause) from error
    except Exception as error:  # Each file format's parser, and each model's code, has its own kind of error.
        raise _diagnosis(source, error) from error


def _diagnosis(source: Source, error: Exception) -> Exception:
    said = " ".join(str(error).split())[:400]
    if _shows_damage(error):
        return _checkpoint.damaged(Path(source.name), f"transformers could not load it ({said})")
    if isinstance(error, ImportError) and not (error.name or "").startswith("transformers"):
        return ImportError(f"{source.name} needs a package that is missing ({said}){source.alternative}")
    needed = _release(source.release or source.config.get("transformers_version"))
    if "CUDA" in said or "NVIDIA" in said:
        advice = "it needs a working GPU"
    elif needed is None:
        advice = "its config.json does not say which release it needs"
    elif needed == _installed():
        advice = "that is the release that it needs, so check its config.json and its tokenizer's files"
    else:
        advice = f"{_install(needed)}, {'which it needs' if source.release else 'which saved it'}"
    installed = require("transformers", "hf").__version__
    return ValueError(
        f"{source.name} fails under transformers {installed} ({type(error).__name__}: {said}): "
        f"{advice}{source.alternative}"
    )


def _shows_damage(error: Exception) -> bool:
    """A file cannot be parsed, or the weights do not have the config's shapes."""
    if isinstance(error, json.JSONDecodeError | UnicodeDecodeError | EOFError):
        return True
    signs = ("ignore_mismatched_sizes", "size mismatch", "EOF while parsing", "PytorchStreamReader")
    return type(error).__name__ == "SafetensorError" or any(sign in str(error) for sign in signs)


def _check_rotary_frequencies(model: Any) -> None:
    """transformers 5 loads older code without filling the buffers that no checkpoint holds, and raises nothing."""
    for name, values in model.named_buffers():
        if name.endswith("inv_freq") and not (values.isfinite().all() and values.min() >= 0 and values.max() > 1e-6):
            raise RuntimeError(f"{name} was left unset")


def _release(version: object) -> tuple[int, int] | None:
    found = _RELEASE.match(version) if isinstance(version, str) else None
    return (int(found[1]), int(found[2])) if found else None


def _installed() -> tuple[int, int]:
    return _release(require("transformers", "hf").__version__) or (0, 0)


def _install(release: tuple[int, int]) -> str:
    return f'run `pip install "transformers=={release[0]}.{release[1]}.*"`'


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hide the report on unused weights, such as a pooler's, and keep progress bars out of logs."""
    logging = require("transformers", "hf").utils.logging
    verbosity = logging.get_verbosity()
    hide_bars = logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    logging.set_verbosity_error()
    if hide_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if hide_bars:
            logging.enable_progress_bar()
