"""The log-probability of a given token of each row, with its gradient."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from typing_extensions import Unpack

from mdm_kernels._core import checks, devices, invalid, options
from mdm_kernels._core.drawer import Drawer
from mdm_kernels._core.kernels import Backend, Curves, Request, Scores
from mdm_kernels._core.keywords import take
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._ops.registration import operator
from mdm_kernels._ops.sample import rows_in

# The statistics come with a draw. One u for all rows keeps a row's result the same wherever it stands, and an
# irrational one seldom falls on an edge, which would be redone in float64.
_ANY_UNIFORM = (math.sqrt(5) - 1) / 2


class _Kept(NamedTuple):
    """What the backward pass needs of each row: float64 [N]. NaN where the row was skipped or is invalid."""

    given_logprob: Tensor
    argmax: Tensor
    token: Tensor  # Any that has weight.
    logprob: Tensor  # Of that token.
    cutoff: Tensor


def _result_dtype(logits: Tensor) -> torch.dtype:
    return torch.promote_types(logits.dtype, torch.float32)


def _temperatures(settings: Settings, tokens: Tensor) -> Tensor:
    places = torch.arange(tokens.numel(), device=tokens.device)
    return take(settings.law.temperature, places).double()


def _logits_of(settings: Settings, logits: Tensor, tokens: Tensor) -> Tensor:
    """float64 [N]: each row's value at one token, with its bias. A token that is NaN stands for any."""
    index = tokens.nan_to_num(0).long().view(*logits.shape[:-1], 1).to(logits.device)
    parts = [logits] if settings.bias is None else [logits, settings.bias.expand(logits.shape)]
    return torch.stack([part.gather(-1, index).view(-1).to(tokens.device).double() for part in parts]).sum(0)


def _rounded_up_to_float32(values: Tensor) -> Tensor:
    rounded = values.float()
    return torch.where(rounded < values, rounded.nextafter(torch.full_like(rounded, math.inf)), rounded).double()


def _fake_gradient(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape)


def _second_derivatives(
    incoming: Tensor, _: Tensor, settings: Settings, logits: Tensor, tokens: Tensor, kept: Tensor, upstream: Tensor
) -> tuple[Tensor | None, ...]:
    """Seldom needed, so in plain PyTorch. The gradient is upstream (one_hot - p) / T."""
    slopes = _log_prob_gradient(settings, logits, tokens, kept, torch.ones_like(upstream)).to(upstream.dtype)
    temperature = _temperatures(settings, tokens).view(*tokens.shape, 1).to(upstream.dtype)
    one_hot = torch.arange(logits.shape[-1], device=tokens.device) == tokens[..., None]
    p = one_hot.to(slopes.dtype) - temperature * slopes
    spread = p * (incoming - (p * incoming).sum(-1, keepdim=True))
    is_flat = (slopes == 0).all(-1, keepdim=True)
    scale = upstream[..., None] / temperature.masked_fill(is_flat, 1) ** 2
    return (-scale * spread).masked_fill(is_flat, 0).to(logits.dtype), None, None, (incoming * slopes).sum(-1)


@operator(_fake_gradient, derivative=_second_derivatives)
def _log_prob_gradient(
    backend: Backend, settings: Settings, logits: Tensor, tokens: Tensor, kept: Tensor, upstream: Tensor
) -> Tensor:
    """upstream (one_hot - p) / T. `tokens` is -1 at the rows that were not read."""
    row = _Kept(*kept.view(torch.float64).unbind())
    given = tokens.reshape(-1)
    temperature = _temperatures(settings, tokens)
    is_curved = (row.given_logprob > -math.inf) & (temperature > 0)
    slope = upstream.reshape(-1).double()

    top = _logits_of(settings, logits, row.argmax)
    top_logprob = row.logprob + (top - _logits_of(settings, logits, row.token)) / temperature
    in_float64 = logits.dtype == torch.float64 or settings.bias is not None
    cutoff = row.cutoff if in_float64 else _rounded_up_to_float32(row.cutoff)
    curves = Curves(top, -slope * top_logprob.exp() / temperature, cutoff.contiguous())
    gradient = Drawer(backend, settings, logits).weigh(rows_in(logits, is_curved), curves)

    # 1 - p would cancel if it were formed from the weight. An invalid row must not pass for a flat one.
    at_given = torch.where(is_curved, -slope * row.given_logprob.expm1() / temperature, 0.0)
    at_given = at_given.masked_fill(row.given_logprob.isnan() & (given >= 0), math.nan)
    # Not `scatter_`, which on the CPU makes a float32 copy of a 16-bit tensor.
    numbers = torch.arange(len(given), device=given.device)
    gradient[numbers, given.clamp(0, logits.shape[-1] - 1)] = at_given.to(gradient.dtype)
    return gradient.view(logits.shape)


def _derivative(
    upstream: Tensor, kept: Tensor, settings: Settings, logits: Tensor, tokens: Tensor, where: Tensor | None
) -> tuple[Tensor | None, ...]:
    read = tokens.clamp(min=0) if where is None else tokens.clamp(min=0).masked_fill(~where, -1)
    return _log_prob_gradient(settings._replace(check=False), logits, read, kept, upstream), None, None


def _fake_log_prob(logits: Tensor, tokens: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    kept = logits.new_empty((len(_Kept._fields), tokens.numel()), dtype=torch.int64)
    return logits.new_empty(tokens.shape, dtype=_result_dtype(logits)), kept


@operator(_fake_log_prob, derivative=_derivative)
def _log_prob(
    backend: Backend, settings: Settings, logits: Tensor, tokens: Tensor, where: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The second result holds `_Kept` as integers, which autograd ignores and every device can store."""
    if settings.check:
        _check_tokens(tokens, where, logits.shape[-1])
    given = tokens.contiguous().view(-1)
    cutoffs = torch.full_like(given, -math.inf, dtype=torch.float64)
    request = Request(
        Scores.PROCESSED,
        force_float64=logits.dtype == torch.float64,
        uniforms=torch.full_like(cutoffs, _ANY_UNIFORM),
        given=given,
        cutoffs=cutoffs,
    )
    settings = settings._replace(law=settings.law._replace(gumbel=False))
    drawn = Drawer(backend, settings, logits).draw(rows_in(logits, where), settings.keys, request)
    stats = drawn.stats
    kept = _Kept(stats.given_logprob, stats.argmax, drawn.tokens.double().clamp(min=0), stats.logprob, cutoffs)
    result = stats.given_logprob.view(tokens.shape).to(_result_dtype(logits), copy=True)
    if where is not None:
        result.masked_fill_(~where, 0)
    return result, torch.stack(kept).view(torch.int64)


def _check_tokens(tokens: Tensor, where: Tensor | None, vocabulary: int) -> None:
    outside = (tokens < 0) | (tokens >= vocabulary)
    numbers = devices.wait_for(outside if where is None else outside & where).reshape(-1).nonzero()[0]
    if len(numbers):
        first = int(numbers[0])
        raise ValueError(
            f"tokens holds {int(tokens.reshape(-1)[first])} for {invalid.row_name(first, tokens.shape)}, but ids must "
            f"be in [0, {vocabulary:,}): leave padding and ignored labels out with where"
        )


def is_transformed(logits: Tensor) -> bool:
    """Whether it is under torch.func or forward-mode differentiation, which an op's own derivative does not serve."""
    if torch.compiler.is_compiling():
        return False
    return torch._C._functorch.is_functorch_wrapped_tensor(logits) or forward_ad.unpack_dual(logits).tangent is not None


def _check_options(draw: DrawOptions) -> None:
    if draw.get("gumbel_cap") is not None:
        raise ValueError("log_prob scores the exact law, so it contradicts gumbel_cap: see mdm_kernels.analysis")
    for name, value in draw.items():
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"only the logits get a gradient: detach {name}, or apply it to the logits yourself")


def log_prob(logits: Tensor, tokens: Tensor, *, where: Tensor | None = None, **draw: Unpack[DrawOptions]) -> Tensor:
    """The log-probability with which `sample(logits, **draw)` gives each token, in nats and with a gradient.

    The forward pass reads each row once and keeps five numbers of it. The backward pass allocates only the gradient.
    A token that cannot be drawn gets -inf. Its row has no gradient, and nor has a row at temperature 0.

    Args:
        logits: [..., V] in float16, bfloat16, float32 or float64, with any strides.
        tokens: integers [...] in [0, V). Without `check`, one outside gives NaN, as an invalid row does.
        where: bool [...]. Other rows are not read, may have any token, and give 0.
        **draw: see `DrawOptions`. Those that leave the law as it is, such as `seed` and `method`, are ignored.

    Returns:
        float32 [...], or float64 for float64 logits. Good to 1e-5.

    >>> log_prob(torch.zeros(2, 4), torch.tensor([0, 3]), exclude=[1, 2]).exp()
    tensor([0.5000, 0.5000])
    """
    leading = checks.rows("logits", logits).shape[:-1]
    tokens = checks.shaped("tokens", checks.integers("tokens", tokens, logits.device), leading)
    if where is not None:
        checks.flags("where", where, leading, logits.device)
    if is_transformed(logits):
        raise ValueError("log_prob has gradients in reverse mode, outside torch.func only: use log_softmax here")
    _check_options(draw)
    settings = options.resolve({**draw, "seed": 0, "offset": 0, "generator": None}, leading, logits.device)
    return _log_prob(settings, logits, tokens, where)[0]
