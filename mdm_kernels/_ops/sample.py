"""One token from each row of logits or weights."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Unpack

from mdm_kernels._core import checks, options, rules
from mdm_kernels._core.kernels import TOKENS_ONLY, Backend, Request, RowStats, Scores
from mdm_kernels._core.options import DrawOptions, Settings
from mdm_kernels._core.params import SamplingParams
from mdm_kernels._core.runner import KernelRunner
from mdm_kernels._ops import prepared
from mdm_kernels._ops.registration import operator


class Draw(NamedTuple):
    """A token with its scores, which are float64 (float32 on MPS) and in nats. They are NaN where the token is -1."""

    token: Tensor
    logprob: Tensor
    """Of the token. `-logprob.expm1()` is 1 - p, and keeps its relative accuracy near p = 1."""
    entropy: Tensor
    margin: Tensor
    """The largest probability less the second largest."""


def _fake_tokens(values: Tensor, *_: object) -> Tensor:
    return values.new_empty(values.shape[:-1], dtype=torch.int64)


def _table_shape(logits: Tensor, given: Tensor | None) -> tuple[int, ...]:
    """Without tokens the last statistic is all NaN, which no two runs of an op can agree on, so it is left out."""
    return len(RowStats._fields) - (given is None), *logits.shape[:-1]


def _fake_scored(logits: Tensor, given: Tensor | None, *_: object) -> tuple[Tensor, Tensor]:
    return _fake_tokens(logits), logits.new_empty(_table_shape(logits, given), dtype=torch.float64)


@operator(_fake_tokens)
def _sample(
    backend: Backend, settings: Settings, values: Tensor, where: Tensor | None, uniforms: Tensor | None
) -> Tensor:
    request = TOKENS_ONLY if uniforms is None else Request(uniforms=uniforms.contiguous())
    tokens = KernelRunner.of(backend, settings, values).only(where).draw(request).tokens
    return tokens if values.ndim == 2 else tokens.view(values.shape[:-1])


@operator(_fake_scored)
def _sample_scored(
    backend: Backend,
    settings: Settings,
    logits: Tensor,
    given: Tensor | None,
    where: Tensor | None,
    scores: Scores,
    force_float64: bool,
) -> tuple[Tensor, Tensor]:
    request = Request(scores, force_float64=force_float64, given=None if given is None else given.contiguous().view(-1))
    tokens, table, _ = KernelRunner.of(backend, settings, logits).only(where).draw(request)
    assert table is not None
    shape = _table_shape(logits, given)
    return tokens.view(shape[1:]), table[: shape[0]].view(shape)


def sample_rows(
    values: Tensor, params: SamplingParams, where: Tensor | None, uniforms: Tensor | None, draw: DrawOptions
) -> Tensor:
    """`sample` or `sample_probs`, as `params` says."""
    if where is None and uniforms is None and (tokens := prepared.sample(values, params, draw)) is not None:
        return tokens
    leading = checks.rows("weights" if params.weights else "logits", values).shape[:-1]
    device = values.device
    if where is not None:
        checks.flags("where", where, leading, device)
    if uniforms is not None:
        _check_uniforms(uniforms, leading, device, draw)
        draw = {**draw, "seed": 0}
    return _sample(options.resolve(draw, leading, device, params), values, where, uniforms)


def _check_uniforms(uniforms: Tensor, leading: torch.Size, device: torch.device, draw: DrawOptions) -> None:
    checks.shaped("uniforms", checks.tensor("uniforms", uniforms, device), leading)
    if uniforms.dtype != torch.float64:
        raise TypeError(f"uniforms must be float64, got {uniforms.dtype}: fewer bits cannot reach the tail")
    if draw.get("method") == "gumbel":
        raise ValueError("uniforms gives the inverse CDF its u, so it contradicts method='gumbel'")
    if draw.get("seed") is not None or draw.get("generator") is not None:
        raise ValueError("uniforms replaces the random stream, so it contradicts seed and generator")


def score_rows(
    logits: Tensor,
    draw: DrawOptions,
    scores: Scores = Scores.FILTERED,
    *,
    where: Tensor | None = None,
    given: Tensor | None = None,
    force_float64: bool = False,
) -> tuple[Tensor, RowStats]:
    """`sample_scored`, with every statistic and for any kind of scores. `given` defaults to the drawn tokens."""
    leading = checks.rows("logits", logits).shape[:-1]
    if where is not None:
        checks.flags("where", where, leading, logits.device)
    if given is not None:
        given = checks.shaped("the tokens", checks.integers("the tokens", given, logits.device), leading)
    settings = options.resolve(draw, leading, logits.device)
    tokens, table = _sample_scored(settings, logits, given, where, scores, force_float64)
    stats = table.unbind()
    return tokens, RowStats._make((*stats, stats[0]) if given is None else stats)


def sample(
    logits: Tensor, *, where: Tensor | None = None, uniforms: Tensor | None = None, **draw: Unpack[DrawOptions]
) -> Tensor:
    """Draw from softmax(logits / temperature): the token that float64 arithmetic gives, without copying the logits.

    Args:
        logits: [..., V] in float16, bfloat16, float32 or float64, with any strides.
        where: bool [...]. Other rows are not read, and give -1.
        uniforms: float64 [...] in [0, 1): the inverse CDF's u, in place of a seed.
        **draw: see `DrawOptions`.

    Returns:
        int64 [...], on the device of `logits`.

    >>> sample(torch.tensor([[0.0, 50.0, 0.0], [50.0, 0.0, 0.0]]), seed=0)
    tensor([1, 0])
    """
    return sample_rows(logits, options.PLAIN_LOGITS, where, uniforms, draw)


def sample_probs(
    weights: Tensor, *, where: Tensor | None = None, uniforms: Tensor | None = None, **draw: Unpack[DrawOptions]
) -> Tensor:
    """Like `sample`, for weights [..., V] >= 0 at any scale. A temperature T raises them to the power 1 / T.

    >>> sample_probs(torch.tensor([1.0, 2.0, 1.0]), uniforms=torch.tensor(0.75, dtype=torch.float64))
    tensor(2)
    """
    return sample_rows(weights, options.PLAIN_WEIGHTS, where, uniforms, draw)


def sample_scored(
    logits: Tensor,
    *,
    where: Tensor | None = None,
    scores: Literal["processed", "raw"] = "processed",
    **draw: Unpack[DrawOptions],
) -> Draw:
    """Draw the token that `sample` would, and score its row from the same read of memory.

    "processed" scores describe the distribution that the token was drawn from, which at temperature 0 is a single
    point. "raw" scores describe the one at temperature 1 with no filters. Ids that are excluded or not
    allowed are in neither, and the bias is in both. Scores are good to 1e-5, and have no gradient.

    >>> sample_scored(torch.zeros(4), seed=0).logprob.exp()
    tensor(0.2500, dtype=torch.float64)
    """
    token, stats = score_rows(logits, draw, rules.score_kind(scores), where=where)
    return Draw(token, stats.logprob, stats.entropy, stats.margin)
