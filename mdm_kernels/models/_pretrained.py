"""Loading through `transformers`, and telling a damaged checkpoint from one that needs another release of it."""

import contextlib
import pickle
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from mdm_kernels._extras import require
from mdm_kernels.models import _adapters, _codecs
from mdm_kernels.models._checkpoint import Source, damaged, read_weights

#: A file cannot be parsed, or the weights do not have the config's shapes.
_SIGNS_OF_DAMAGE = (
    r"^(JSONDecode|UnicodeDecode|EOF|Safetensor)Error|EOF while parsing|PytorchStreamReader"
    r"|ignore_mismatched_sizes|size mismatch"
)
_RELEASE = re.compile(r"(\d{1,4})\.(\d{1,4})")
#: transformers takes a hub's failure to mean that there is no such file. So they are fetched first, into its cache.
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def built_in(auto_class: str) -> Mapping[str, str]:
    """The names of transformers' own networks, by their model_type."""
    names = require("transformers", "hf").models.auto.modeling_auto
    return {
        "AutoModelForMaskedLM": names.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        "AutoModelForCausalLM": names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    }.get(auto_class, {})


def own_class(source: Source, *auto_classes: str) -> str | None:
    """The first for which the checkpoint brings its own code."""
    classes = source.config.get("auto_map")
    return next((name for name in auto_classes if isinstance(classes, dict) and name in classes), None)


def class_for(source: Source, *auto_classes: str) -> str | None:
    """The first for which transformers has the checkpoint's network, or else the checkpoint has, if it is trusted."""
    for name in auto_classes:
        if str(source.config.get("model_type")) in built_in(name):
            return name
    own = own_class(source, *auto_classes)
    if own and not source.trust_remote_code:
        raise ValueError(
            f"{source.name} needs its own code to run: read it, and if you trust it pass --trust-remote-code "
            "(trust_remote_code=True in Python)"
        )
    return own


def load(auto_class: str, source: Source, dtype: torch.dtype) -> tuple[Any, Any]:
    """A whole model, with its adapter merged in, and its tokenizer."""
    runs_own_code = source.trust_remote_code and own_class(source, auto_class)
    options = {"revision": source.revision, "trust_remote_code": source.trust_remote_code, **dtype_option(dtype)}
    options["weights_only"] = True
    if source.adapter:  # Sent to a folder that is not there, transformers does not add the adapter a second time.
        options["adapter_kwargs"] = {"subfolder": "no-adapter"}
    from_pretrained = getattr(require("transformers", "hf"), auto_class).from_pretrained
    tokenizer = load_tokenizer("AutoTokenizer", source)
    with explained(source):
        if runs_own_code and source.config.get("model_type") == "Dream":  # Its loader cannot report on the weights.
            model, report = from_pretrained(source.name, **options), None
        else:
            model, report = from_pretrained(source.name, output_loading_info=True, **options)
        if runs_own_code:
            _adopt_own_code(model, auto_class)
    check_complete(source, report["missing_keys"] if report else _absent_weights(model, source))
    _adapters.merge(model, source.adapter)
    return model, tokenizer


def load_tokenizer(kind: str, source: Source) -> Any:
    place = source.with_tokenizer()
    for filename in _TOKENIZER_FILES:
        place.find(filename)
    with explained(source):
        tokenizer = getattr(require("transformers", "hf"), kind).from_pretrained(
            place.name, revision=place.revision, trust_remote_code=source.trust_remote_code
        )
    if len(tokenizer) <= len(_codecs.special_ids(tokenizer)):  # transformers made it up.
        raise damaged(place.name, "its tokenizer's files are missing")
    return tokenizer


def check_complete(source: Source, missing: Iterable[str]) -> None:
    if missing:  # transformers fills these with random numbers.
        raise ValueError(f"{source.name} lacks weights such as {min(missing)}: use a whole checkpoint, with its head")


def save(model: Any, folder: Path, **options: Any) -> None:
    with quiet():
        model.save_pretrained(folder, **options)


def _absent_weights(model: Any, source: Source) -> list[str]:
    """A tied weight is stored under any one of its names."""
    _, stored = read_weights(source)
    weights = dict(model.named_parameters(remove_duplicate=False))
    present = {id(weight) for name, weight in weights.items() if name in stored}
    return [name for name, weight in weights.items() if id(weight) not in present]


def _adopt_own_code(model: Any, auto_class: str) -> None:
    # transformers 5 loads older code without filling the buffers that no checkpoint holds, and raises nothing.
    for name, values in model.named_buffers():
        if name.endswith("inv_freq") and not (values.isfinite().all() and values.min() >= 0 and values.max() > 1e-6):
            raise RuntimeError(f"{name} was left unset")
    # Older releases save a model without its code unless they are told.
    for kind, auto in ((type(model), auto_class), (type(model.config), "AutoConfig")):
        if not kind.__module__.startswith("transformers."):
            kind.register_for_auto_class(auto)


def dtype_option(dtype: torch.dtype) -> dict[str, Any]:
    return {"dtype" if _installed() >= [4, 56] else "torch_dtype": dtype}


def newer_release_advice(config: Mapping[str, Any]) -> str:
    """The end of a message about an unknown model, if a newer transformers saved it."""
    saved = _release(config.get("transformers_version"))
    return f", or {_install(saved)}, which saved it" if saved > _installed() else ""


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
        raise damaged(source.name, cause) from error
    except Exception as error:  # Each file format's parser, and each model's code, has its own kind of error.
        raise _diagnosis(source, error) from error


def _diagnosis(source: Source, error: Exception) -> Exception:
    said = " ".join(str(error).split())[:400]
    if re.search(_SIGNS_OF_DAMAGE, f"{type(error).__name__} {error}"):
        return damaged(source.name, f"transformers could not load it ({said})")
    if "DefaultCPUAllocator" in said:
        return MemoryError(f"{source.name} does not fit in memory: load it with a smaller dtype, such as bfloat16")
    if isinstance(error, ImportError) and not (error.name or "").startswith("transformers"):
        return ImportError(f"{source.name} needs a package that is missing ({said}){source.alternative}")
    needed = _release(source.release or source.config.get("transformers_version"))
    if "CUDA" in said or "NVIDIA" in said:
        remedy = "it needs a working GPU"
    elif not needed:
        remedy = "its config.json does not say which release it needs"
    elif needed == _installed():
        remedy = "that is the release that it needs, so check its config.json and its tokenizer's files"
    else:
        remedy = f"{_install(needed)}, {'which it needs' if source.release else 'which saved it'}"
    installed = require("transformers", "hf").__version__
    return ValueError(
        f"{source.name} fails under transformers {installed} ({type(error).__name__}: {said}): "
        f"{remedy}{source.alternative}"
    )


def _release(version: object) -> list[int]:
    """Its major and minor numbers, or none."""
    found = _RELEASE.match(str(version))
    return list(map(int, found.groups())) if found else []


def _installed() -> list[int]:
    return _release(require("transformers", "hf").__version__)


def _install(release: list[int]) -> str:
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
