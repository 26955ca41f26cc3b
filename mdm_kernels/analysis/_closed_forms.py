"""An ancestral sampler with no sampling: its bias under capped Gumbel noise (Zheng et al., 2024), and its calls."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mdm_kernels._core import checks, devices, invalid
from mdm_kernels._core.chances import chances
from mdm_kernels._core.limits import MAX_STEPS
from mdm_kernels._core.params import SamplingParams
from mdm_kernels._ops import step_inputs
from mdm_kernels.schedules import Linear, Schedule

_CHUNK_ELEMENTS = 2**20  # The closed form makes a dozen float64 temporaries, so it takes a few rows at a time.


def gumbel_cap(dtype: torch.dtype) -> float:
    """The largest Gumbel noise, -log(-log(u)), that a uniform u < 1 of this format can give.

    >>> round(gumbel_cap(torch.float32), 4)
    16.6355
    """
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise TypeError(f"dtype must be a floating-point torch.dtype, such as torch.float32, got {dtype!r}")
    return -math.log(-math.log1p(-torch.finfo(dtype).eps / 2))


class CapEffect(NamedTuple):
    """The bias of one capped ancestral step. Each field is float64, with one entry for each row."""

    entropy_loss: Tensor
    """The entropy of the row less that of the token that is revealed, in nats."""
    total_variation: Tensor
    """Between the row's distribution and that of the token that is revealed."""
    unmask_ratio: Tensor
    """The chance of a reveal, over the chance that the schedule asks for. An exact sampler has 1."""


def truncated_gumbel_probs(probs: Tensor | Sequence[float], cap: float | torch.dtype) -> Tensor:
    """The biased distribution of argmax(log p + g), when the Gumbel noise g is truncated at `cap`.

    With the cap M, token i finishes a race at (E_i + exp(-M)) / p_i, where E_i is exponential. So it starts at
    exp(-M) / p_i, and from then on finishes at the rate p_i. Summing over the stretches between those starts gives the
    closed form of Zheng et al. (arXiv 2409.02908) with no difference of nearly equal terms. It matches their formula,
    in 700 digits, to a relative 1e-11.

    Args:
        probs: weights [..., V] >= 0, at any scale.
        cap: a number >= 0, or a float format, which stands for its `gumbel_cap`.

    Returns:
        float64 [..., V]. Ties stay ties, zeros stay zeros, and small results keep their relative accuracy.

    >>> truncated_gumbel_probs([0.05, 0.1, 0.15, 0.3, 0.4], 1.0).round(decimals=5).tolist()
    [0.0002, 0.0139, 0.06368, 0.34578, 0.57645]
    """
    floor = _noise_floor(cap)
    weights = probs if isinstance(probs, Tensor) else torch.tensor(probs, dtype=torch.float64)
    return _by_rows("probs", weights, True, lambda rows: _log_win_chances(rows, floor).exp())


def cap_effect(
    logits: Tensor,
    steps: int,
    *,
    cap: float | torch.dtype = torch.float32,
    t: float = 1.0,
    schedule: Schedule = Linear(),
) -> CapEffect:
    """Predict the bias that a cap gives to the ancestral step from t to t - 1 / steps, with no sampling.

    Args:
        logits: [..., V], with -inf for the mask and other ids that cannot be drawn.
        steps: of the whole run. 1 is a plain draw with no "stay masked", as in first hitting.
        cap: a number >= 0, or a float format, which stands for its `gumbel_cap`.
        t: where the step starts. On a linear schedule the bias is largest at 1.
        schedule: gives the chance of a reveal.

    >>> float(cap_effect(torch.zeros(50_257), 2048).unmask_ratio.round(decimals=4))
    0.0022
    """
    floor, start = _noise_floor(cap), checks.number("t", t, 0, 1, above=True)
    end = start - 1 / checks.integer("steps", steps, 1)
    rates = step_inputs.schedule(schedule).mask_rate(torch.tensor([start, max(end, 0)], dtype=torch.float64))
    reveal = float(chances(rates[0], rates[1])[0]) if end > 0 else 1.0
    if reveal == 0:
        raise ValueError(f"the schedule reveals nothing between t = {start} and {end}, so there is nothing to compare")

    def effects(rows: Tensor) -> Tensor:
        exact = rows.softmax(-1)
        stay = exact.new_full((len(rows), 1), 1 - reveal)
        wins = _log_win_chances(torch.cat([reveal * exact, stay], 1), floor)[:, :-1]
        capped = wins.softmax(-1)  # From logarithms, since a reveal can be too rare for float64.
        loss = (torch.special.entr(exact) - torch.special.entr(capped)).sum(-1)
        return torch.stack([loss, (capped - exact).abs().sum(-1) / 2, wins.logsumexp(-1).exp() / reveal], -1)

    return CapEffect(*_by_rows("logits", logits, False, effects).unbind(-1))


def expected_model_calls(steps: int, length: int, batch: int = 1, *, schedule: Schedule = Linear()) -> float:
    """The expected number of steps that reveal any of `batch` x `length` masks: the calls that the usual cache needs.

    With `batch=1` this is also the number of calls that `Ancestral` spends on each sequence of any batch.

    >>> round(expected_model_calls(10_000, 1024)), round(expected_model_calls(10_000, 1024, batch=16))
    (973, 8057)
    """
    steps = checks.integer("steps", steps, 1, MAX_STEPS)
    masks = checks.integer("length", length, 1) * checks.integer("batch", batch, 1)
    rates = step_inputs.schedule(schedule).mask_rate(1 - torch.arange(steps, dtype=torch.float64) / steps)
    shares = -torch.nn.functional.pad(rates, (0, 1)).diff() / rates[0]  # The last step reveals all that is left.
    return float(-torch.expm1(float(masks) * torch.log1p(-shares)).sum())


def _noise_floor(cap: float | torch.dtype) -> float:
    if isinstance(cap, torch.dtype):
        return math.exp(-gumbel_cap(cap))
    return 0.0 if cap == math.inf else math.exp(-checks.number("cap", cap, 0))


def _by_rows(name: str, values: Tensor, weights: bool, function: Callable[[Tensor], Tensor]) -> Tensor:
    """`function` of checked float64 rows [n, V], put back into the leading shape of `values`."""
    leading = checks.rows(name, values).shape[:-1]
    size = max(1, _CHUNK_ELEMENTS // values.shape[-1])
    results: list[Tensor] = []
    for chunk in values.detach().reshape(-1, values.shape[-1]).split(size):
        rows = chunk.to(devices.with_float64(values.device)).double()
        top = rows.amax(-1)
        valid = top.isfinite() & (top > 0) & (rows.amin(-1) >= 0) if weights else top.isfinite()
        if not valid.all():
            row = int(valid.int().argmin())
            problem = invalid.cause(rows[row], SamplingParams(weights=weights))
            raise ValueError(f"{invalid.row_name(len(results) * size + row, leading)} of {name} {problem}")
        results.append(function(rows))
    return torch.cat(results).view(*leading, results[0].shape[-1])


def _log_win_chances(weights: Tensor, floor: float) -> Tensor:
    """Token i finishes at (E_i + floor) / p_i: it starts at floor / p_i, and from then on finishes at the rate p_i.

    Between the starts of the k-th and the next likeliest token, k tokens run. Summing over these stretches gives the
    paper's formula with no difference of nearly equal terms.
    """
    p, order = (weights / weights.amax(-1, keepdim=True)).sort(-1, descending=True)
    following, running = torch.nn.functional.pad(p[:, 1:], (0, 1)), p.cumsum(-1)
    hazard = running * (floor / following) * ((p - following) / p)
    hazard = hazard.masked_fill(following == 0, math.inf).masked_fill((p == following) & (p > 0), 0)
    before = torch.nn.functional.pad(hazard[:, :-1].cumsum(-1), (1, 0))
    ends_here = (-torch.expm1(-hazard) / running).log() - before
    return torch.empty_like(p).scatter_(-1, order, p.log() + ends_here.flip(-1).logcumsumexp(-1).flip(-1))
