"""The log-probability of a given token of each row, with its gradient."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from typing_extensions import Unpack

from mdm_kernels._core import checks, devices, invalid, options
from mdm_kernels._core.kernels import Backend, Backward, Guidance, Request, RowStats, Scores
from mdm_kernels._core.keywords import take
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._core.runner import KernelRunner
from mdm_kernels._ops.registration import operator


def _result_dtype(logits: Tensor) -> torch.dtype:
    return torch.promote_types(logits.dtype, torch.float32)


def _runner(
    backend: Backend, settings: Settings, logits: Tensor, where: Tensor | None, guidance: float
) -> KernelRunner:
    """Under guidance the logits are [2, ..., V], and the second half is the unconditional one."""
    runner = KernelRunner.of(backend, settings, logits)
    if guidance:
        size = runner.rows.size // 2
        runner.rows = runner.rows._replace(size=size, guidance=Guidance(size, guidance))
    return runner.only(where)


def _by_logits(by_rows: Tensor, guidance: float) -> Tensor:
    """The chain rule, from the rows that were scored to the logits that they were made of."""
    if not guidance:
        return by_rows
    both = by_rows.expand(2, *by_rows.shape) * guidance
    both[0] += by_rows
    both[1].neg_()
    return both


def _fake_gradient(logits: Tensor, guidance: float, tokens: Tensor, *_: object) -> Tensor:
    return logits.new_empty(*tokens.shape, logits.shape[-1])


def _second_derivatives(
    incoming: Tensor, _: object, settings: Settings, logits: Tensor, guidance: float, tokens: Tensor, *rest: Any
) -> tuple[Tensor | None, ...]:
    """Seldom needed, so in plain PyTorch. The gradient is upstream (one_hot - p) / T."""
    where, table, cutoffs, upstream = rest
    ones = torch.ones_like(upstream)
    slopes = _log_prob_gradient(settings, logits, guidance, tokens, where, table, cutoffs, ones).to(upstream.dtype)
    places = torch.arange(tokens.numel(), device=tokens.device)
    temperature = take(settings.params.temperature, places).view(*tokens.shape, 1).to(upstream.dtype)
    one_hot = torch.arange(logits.shape[-1], device=tokens.device) == tokens[..., None]
    p = one_hot.to(slopes.dtype) - temperature * slopes
    spread = p * (incoming - (p * incoming).sum(-1, keepdim=True))
    is_flat = (slopes == 0).all(-1, keepdim=True)
    scale = upstream[..., None] / temperature.masked_fill(is_flat, 1) ** 2
    by_rows = (-scale * spread).masked_fill(is_flat, 0).to(logits.dtype)
    return _by_logits(by_rows, guidance), *[None] * 5, (incoming * slopes).sum(-1)


@operator(_fake_gradient, derivative=_second_derivatives)
def _log_prob_gradient(
    backend: Backend,
    settings: Settings,
    logits: Tensor,
    guidance: float,
    tokens: Tensor,
    where: Tensor | None,
    table: Tensor,
    cutoffs: Tensor,
    upstream: Tensor,
) -> Tensor:
    slopes = upstream.double().contiguous().view(-1)
    table, cutoffs = (part.contiguous().view(torch.float64) for part in (table, cutoffs))
    backward = Backward(table, cutoffs, tokens.contiguous().view(-1), slopes)
    return _runner(backend, settings, logits, where, guidance).gradient(backward).view(*tokens.shape, logits.shape[-1])


def _derivative(
    upstream: Tensor, saved: list[Tensor], settings: Settings, logits: Tensor, guidance: float, *rest: Any
) -> tuple[Tensor | None, ...]:
    gradient = _log_prob_gradient(settings._replace(check=False), logits, guidance, *(*rest, *saved, upstream))
    return _by_logits(gradient, guidance), None, None, None


def _fake_log_prob(logits: Tensor, guidance: float, tokens: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    table = tokens.new_empty(len(RowStats._fields), tokens.numel())
    return logits.new_empty(tokens.shape, dtype=_result_dtype(logits)), table, tokens.new_empty(tokens.numel())


@operator(_fake_log_prob, derivative=_derivative)
def _log_prob(
    backend: Backend, settings: Settings, logits: Tensor, guidance: float, tokens: Tensor, where: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Also the statistics and the cutoffs, viewed as integers, which autograd ignores and every device can store."""
    if settings.check:
        _check_tokens(tokens, where, logits.shape[-1])
    given = tokens.contiguous().view(-1)
    cutoffs = torch.full_like(given, -math.inf, dtype=torch.float64)
    in_float64 = logits.dtype == torch.float64
    request = Request(Scores.PROCESSED, force_float64=in_float64, given=given, cutoffs=cutoffs, take_argmax=True)
    drawn = _runner(backend, settings, logits, where, guidance).draw(request)
    assert drawn.table is not None
    result = drawn.stats.given_logprob.view(tokens.shape).to(_result_dtype(logits), copy=True)
    if where is not None:
        result = torch.where(where, result, 0)
    return result, drawn.table.view(torch.int64), cutoffs.view(torch.int64)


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
        raise ValueError(
            "log_prob scores the exact distribution, so it contradicts gumbel_cap: see mdm_kernels.analysis"
        )
    for name, value in draw.items():
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"only the logits get a gradient: detach {name}, or apply it to the logits yourself")


def log_prob(logits: Tensor, tokens: Tensor, *, where: Tensor | None = None, **draw: Unpack[DrawOptions]) -> Tensor:
    """The log-probability with which `sample(logits, **draw)` gives each token, in nats and with a gradient.

    The forward pass reads each row once and keeps eight numbers of it. The backward pass allocates only the gradient.
    A token that cannot be drawn gets -inf. Its row has no gradient, and nor has a row at temperature 0.

    Args:
        logits: [..., V] in float16, bfloat16, float32 or float64, with any strides.
        tokens: integers [...] in [0, V). Without `check`, one outside gives NaN, as an invalid row does.
        where: bool [...]. Other rows are not read, may have any token, and give 0.
        **draw: see `DrawOptions`. Those that leave the distribution as it is, such as `seed` and `method`, are ignored.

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
    return _log_prob(settings._replace(params=settings.params._replace(gumbel=False)), logits, 0.0, tokens, where)[0]
