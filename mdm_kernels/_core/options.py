"""The keywords that every draw and step shares, and their checked form."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from mdm_kernels._core import checks, devices
from mdm_kernels._core.keywords import PerRow, checked_list, per_row
from mdm_kernels._core.limits import FORMATS, MAX_OFFSET, MAX_ROWS
from mdm_kernels._core.params import KEYWORDS, SamplingParams, without_repeats
from mdm_kernels._core.rng import RngKeys

_Numbers = float | Tensor | Sequence[float | None] | Sequence[Sequence[float | None]] | None


class DrawOptions(TypedDict, total=False):
    """The `**draw` keywords. docs/reference/options.md has the details."""

    temperature: _Numbers | Callable[[float], float]
    """A number, or a tensor or list over leading dimensions, as are the next three. 0 is the argmax. None is 1.

    Default 1. In `generate` it may also be a function of a sequence's progress.
    """
    top_k: _Numbers
    """Keep the k largest values, and their ties. 1 is greedy, as temperature 0 is. 0 is off."""
    top_p: _Numbers
    """Keep the largest values until they hold this share of the mass, and their ties."""
    min_p: _Numbers
    """Keep the tokens that are at least this many times as likely as the likeliest."""
    filter_order: Literal["top_k_first", "top_p_first"]
    """With "top_k_first", the default, top-p sees the mass that top-k left."""
    top_p_boundary: Literal["keep", "drop"]
    """What happens to the token that crosses top_p. Default "keep". The likeliest token always stays."""
    exclude: Iterable[int] | Tensor
    """Ids that are never drawn."""
    allowed: Tensor | None
    """The tokens that may be drawn: bools that broadcast to [..., V], or an int32 bitmask [..., ceil(V / 32)].

    It acts as -inf at the other ids would. One that is only as wide as the tokenizer bans the padded columns.
    """
    bias: Tensor | None
    """Floats that broadcast to [..., V], added to the logits in float64 as they are read. Not for weights."""
    method: Literal["inverse_cdf", "gumbel"]
    """Both are exact. Default "inverse_cdf"."""
    gumbel_cap: float | None
    """BIASED on purpose: truncate the Gumbel noise here, as float32 does at 16.6355."""
    seed: int | Tensor | Sequence[int] | Sequence[Sequence[int]] | None
    """An int, or a tensor or list over leading dimensions. By default it is drawn from `generator` or from torch's."""
    offset: int | Tensor
    """Separates calls that share a seed, such as the steps of a loop. A 0-d tensor is read on the device."""
    generator: torch.Generator | None
    check: bool | None
    """Whether an invalid row raises, or gives -1. By default it raises in eager calls that are not on a GPU."""
    backend: str
    """"auto", "cpu", "cuda", "triton" or "reference". A named backend runs or raises."""


class Settings(NamedTuple):
    """Checked options."""

    params: SamplingParams
    keys: RngKeys
    bias: Tensor | None  # [..., V] or [..., 1], by place.
    check: bool
    backend: str


PLAIN_LOGITS = SamplingParams()
PLAIN_WEIGHTS = SamplingParams(weights=True)

#: keyword -> its field's index in `SamplingParams`, and its check. The other keywords are read by name below.
_PARAM_KEYWORDS = {keyword.name: (SamplingParams._fields.index(field), keyword) for field, keyword in KEYWORDS.items()}
OTHER_KEYWORDS = frozenset({"bias", "seed", "offset", "generator", "check", "backend"})


def resolve(
    options: DrawOptions, leading: Sequence[int], device: torch.device, params: SamplingParams = PLAIN_LOGITS
) -> Settings:
    """Check the options of a call whose rows have the shape `leading`. They are set on top of `params`."""
    fields: list[Any] | None = None
    for name, value in options.items():
        if name in OTHER_KEYWORDS:
            continue
        if name not in _PARAM_KEYWORDS:
            known = ", ".join(sorted(DrawOptions.__annotations__))
            raise TypeError(f"unexpected keyword argument {name!r}; draws take {known}")
        index, keyword = _PARAM_KEYWORDS[name]
        if fields is None:
            fields = list(params)
        fields[index] = keyword.parse(value, leading, device)
    if fields is not None:
        params = SamplingParams(*fields)
        if options.get("gumbel_cap") is not None and not params.gumbel:
            raise ValueError("gumbel_cap truncates Gumbel noise, so it needs method='gumbel'")

    bias = _bias(options["bias"], params, leading, device) if "bias" in options else None
    offset = _offset(options["offset"], device) if "offset" in options else 0
    check = options.get("check")
    if check is None:
        check = (device == devices.CPU or device.type != "cuda") and not is_compiling()
    elif not isinstance(check, bool):
        raise TypeError(f"check must be True, False or None, got {check!r}")
    backend = options.get("backend", "auto")
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a name, got {type(backend).__name__}")
    seed = _seed(options.get("seed"), options.get("generator"), leading, device)
    return Settings(params, RngKeys(seed, offset), bias, check, backend)


def _bias(value: object, params: SamplingParams, leading: Sequence[int], device: torch.device) -> Tensor | None:
    if value is None:
        return None
    if params.weights:
        raise ValueError("bias is added to logits, so it does not apply to weights: use sample(weights.log(), ...)")
    bias = checks.option_tensor("bias", value, device)
    if bias.dtype not in FORMATS:
        raise TypeError(f"bias must be float16, bfloat16, float32 or float64, got {bias.dtype}")
    return checks.broadcast_rows("bias", bias, leading)


def _offset(value: object, device: torch.device) -> int | PerRow:
    if not (isinstance(value, Tensor) and value.device == device):
        return checks.integer("offset", value, 0, MAX_OFFSET)
    offset = checks.shaped("offset", checks.integers("offset", checks.option_tensor("offset", value, device)), ())
    if devices.can_look_at(offset) and type(offset) is Tensor:
        checks.integer("offset", offset, 0, MAX_OFFSET)
    return PerRow(offset.view(1), MAX_ROWS)


def _seed(seed: object, generator: object, leading: Sequence[int], device: torch.device) -> int | PerRow:
    if seed is None:
        return fresh_seed(device) if generator is None else _seed_from(generator, device)
    if generator is not None:
        raise ValueError("seed and generator contradict each other: pass one of them")
    if type(seed) is int and not is_compiling() and 0 <= seed < 2**63:
        return seed
    if isinstance(seed, (list, tuple, np.ndarray)):
        return per_row("seed", devices.listed("seed", checked_list(seed, _signed_seed), torch.int64, device), leading)
    if isinstance(seed, Tensor):
        return per_row("seed", checks.integers("seed", checks.option_tensor("seed", seed, device)), leading)
    return _signed_seed(seed)


def _signed_seed(value: object) -> int:
    seed = checks.integer("seed", value, -(2**63), 2**64 - 1)
    return seed - 2**64 if seed >= 2**63 else seed


def seed_shape(draw: DrawOptions) -> tuple[int, ...]:
    """The shape in which a seed that `resolve` accepts was given: () for one int, or for none."""
    seed = draw.get("seed")
    if isinstance(seed, (Tensor, np.ndarray)):
        return tuple(seed.shape)
    return (len(seed), *seed_shape({"seed": seed[0] if seed else 0})) if isinstance(seed, (list, tuple)) else ()


def fresh_seed(device: torch.device) -> PerRow:
    """It is drawn outside the ops, which stay pure: a compiler may merge two equal calls of an op."""
    return PerRow(torch.randint(2**63 - 1, (1,), device=device), MAX_ROWS)


def _seed_from(generator: object, device: torch.device) -> PerRow:
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}")
    drawn = torch.randint(2**63 - 1, (1,), device=generator.device, generator=generator)
    return PerRow(drawn.to(device, non_blocking=device.type == "cuda"), MAX_ROWS)


def on_host(value: Any) -> Any:
    """An argument with its tensors on the CPU, for a backend that runs there. Expanded ones stay small."""
    if isinstance(value, Tensor):
        return value if value.is_cpu else without_repeats(value).cpu().expand(value.shape)
    return type(value)(*map(on_host, value)) if hasattr(value, "_fields") else value


def settings_on_host(settings: Settings) -> Settings:
    """The bias stays where it is: it may be as large as the logits, and is copied row by row as they are."""
    return settings._replace(params=on_host(settings.params), keys=on_host(settings.keys))
