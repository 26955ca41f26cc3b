"""What the doctor compares: calls of the public functions, which the guard's cases do not make."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import mdm_kernels as mk
from mdm_kernels.backends._cases import MASK, VOCABULARY, Case, near_edges, near_ties, varied_logits


def _seeded(function: Callable[..., Any], *tensors: Tensor, **options: Any) -> Case:
    return Case(function, tensors, {"seed": 1, **options})


def _gradient(logits: Tensor, tokens: Tensor, **options: Any) -> Tensor:
    logits = logits.detach().requires_grad_()
    return torch.autograd.grad(mk.log_prob(logits, tokens, **options).sum(), logits)[0]


def _generated(x: Tensor, table: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """The denoiser looks a row up by the token to the left, so one wrong token changes those after it."""
    result = mk.generate(lambda tokens, _: table[tokens.roll(1, 1) % len(table)], x, mask_id=MASK, **options)
    return result.tokens, result.order


def _every_other_token(logits: Tensor, **options: Any) -> Tensor:
    return mk.sample(logits[:, ::2], **options)


def _mostly_masks(batch: int, length: int) -> Tensor:
    places = torch.arange(batch * length).view(batch, length)
    return torch.where(places % 3 == 1, places, MASK)


def _stepping(logits: Tensor) -> Callable[..., Case]:
    """Makes the case of a step on two sequences, which share these rows."""
    x, by_sequence = _mostly_masks(2, len(logits) // 2), logits.unflatten(0, (2, -1))
    return lambda function, **options: _seeded(function, x, by_sequence, mask_id=MASK, **options)


def _tied(dtype: torch.dtype, **options: Any) -> Case:
    return _seeded(
        mk.confidence_step, torch.full((1, 8), MASK), near_ties(dtype)[None], mask_id=MASK, count=4, **options
    )


def basic(rows: int = 8) -> dict[str, Case]:
    """With the guard's, they reach every kernel. They share shapes and formats, since Triton compiles for each."""
    logits = varied_logits(rows)
    spoiled = logits.clone()
    spoiled[1, 7], spoiled[2, -1], spoiled[3] = math.nan, math.inf, -math.inf
    draw, step = functools.partial(_seeded, mk.sample, logits), _stepping(logits)
    return {
        "inverse CDF": draw(temperature=0.8, exclude=[0, 9000]),
        "filters": draw(top_k=500, top_p=0.9, min_p=1e-4),
        "scores": _seeded(mk.sample_scored, logits, temperature=0, scores="raw"),
        "short rows of weights": _seeded(mk.sample_probs, varied_logits(40, torch.float32, 33).abs()),
        "invalid rows": _seeded(mk.sample, spoiled, check=False),
        "a mask and a filter for each row": draw(
            top_k=torch.arange(rows) % 2 * 40, allowed=torch.arange(VOCABULARY) % 3 > 0
        ),
        "first hitting": step(mk.first_hitting_step, count=2),
        "a remasking step": step(mk.ancestral_step, t=0.5, s=0.2, remask="cap", eta=0.4),
        "a confidence step": step(mk.confidence_step, count=2, temperature=0),
    }


def capturable(rows: int = 8) -> dict[str, Case]:
    """Triton has compiled nearly all of their kernels for the basic cases and the guard's."""
    logits = varied_logits(rows)
    x, by_sequence = _mostly_masks(2, rows // 2), logits.unflatten(0, (2, -1))
    log_scores = by_sequence.log_softmax(-1) - 0.5  # Scaled so that some masks stay.
    return {
        **basic(rows),
        "Gumbel": _seeded(mk.sample, logits, method="gumbel"),
        "log_prob": _seeded(mk.log_prob, logits, logits.argmin(-1)),
        "a uniform step": _seeded(mk.uniform_step, x, by_sequence, t=0.7, s=0.3),
        "an entropy-bound step": _seeded(mk.entropy_bound_step, x, by_sequence, entropy_bound=3.0),
        "a SEDD step": _seeded(mk.sedd_step, x, log_scores, t=0.7, s=0.3, mask_id=MASK),
    }


def _in_format(dtype: torch.dtype, rows: int) -> dict[str, Case]:
    logits = varied_logits(rows, dtype)
    likely = logits.topk(3).indices[torch.arange(rows), torch.arange(rows) % 3]
    cases = {
        "inverse CDF": _seeded(mk.sample, logits),
        "u near an edge": Case(mk.sample, (logits,), {"uniforms": near_edges(logits)}),
        "Gumbel": _seeded(mk.sample, logits, method="gumbel", temperature=1.3),
        "top-p": _seeded(mk.sample, logits, top_p=0.9),
        "scores": _seeded(mk.sample_scored, logits, temperature=0.7),
        "near ties in entropy": _tied(dtype, rank="entropy"),
        "log_prob": Case(mk.log_prob, (logits, likely), {}),
        "log_prob's gradient": Case(_gradient, (logits, likely), {"temperature": 0.7}, gives_weights=True),
    }
    return {f"{name} in {str(dtype).removeprefix('torch.')}": case for name, case in cases.items()}


def _options(rows: int) -> dict[str, Case]:
    logits = varied_logits(rows)
    numbers = torch.arange(rows)
    draw = functools.partial(_seeded, mk.sample, logits)
    return {
        "top-k": draw(top_k=50),
        "min-p": draw(min_p=0.05),
        "top-p first, without its crossing token": draw(
            top_k=300, top_p=0.8, filter_order="top_p_first", top_p_boundary="drop"
        ),
        "options for each row": draw(temperature=(numbers % 5) / 2, top_p=1 - (numbers % 3) / 4, seed=numbers * 7),
        "an offset and skipped rows": draw(offset=2**40, where=numbers % 3 > 0),
        "many excluded ids": draw(exclude=list(range(0, VOCABULARY, 7))),
        "capped Gumbel noise": draw(method="gumbel", gumbel_cap=4.0),
        "the gradient under top-k": Case(_gradient, (logits, logits.argmax(-1)), {"top_k": 50}, gives_weights=True),
        "a bias": draw(bias=torch.arange(VOCABULARY).sin()),
        "a bitmask": draw(allowed=torch.arange(-(-VOCABULARY // 32), dtype=torch.int32) * 40_503),
        "weights": _seeded(mk.sample_probs, logits.float().softmax(-1).bfloat16()),
    }


def _steps(rows: int) -> dict[str, Case]:
    step = _stepping(varied_logits(rows))
    confident = functools.partial(step, mk.confidence_step)
    run = functools.partial(_seeded, _generated, _mostly_masks(2, 6), varied_logits(11))
    return {
        "a count for each sequence": step(mk.first_hitting_step, count=torch.tensor([1, rows // 4])),
        "first_hit": _seeded(mk.first_hit, _mostly_masks(4, 3000), t=1.0, mask_id=MASK, count=40),
        "unmask": _seeded(
            mk.unmask,
            _mostly_masks(2, 4),
            torch.tensor([[0, 2], [3, -1]]),
            varied_logits(4).view(2, 2, -1),
            mask_id=MASK,
        ),
        "an ancestral step": step(mk.ancestral_step, t=0.8, s=0.3),
        **{f"a rank by {rank}": confident(rank=rank, count=3) for rank in ("probability", "margin", "random")},
        "a threshold": confident(threshold=0.3, temperature=0),
        "a factor": confident(factor=2.0, temperature=0),
        "an entropy bound": confident(entropy_bound=3.0),
        "noisy ranks": confident(noise=2.0, count=3),
        "edits of known tokens": confident(edit=0.3),
        "near ties in margin": _tied(torch.bfloat16, rank="margin", temperature=0),
        "a run by first hitting": run(sampler=mk.FirstHitting()),
        "a run by confidence": run(sampler=mk.Confidence()),
    }


def _shapes(rows: int) -> dict[str, Case]:
    def draw(count: int, vocabulary: int) -> Case:
        return _seeded(mk.sample, varied_logits(count, vocabulary=vocabulary))

    return {
        "one row of 262,145": draw(1, 262_145),
        "rows of 50,258": draw(rows // 2, 50_258),
        "aligned rows of 128,256": draw(rows // 4, 128_256),
        "many rows of 1,001": draw(16 * rows, 1001),
        "many rows of 33": draw(300 * rows, 33),
        "strided rows": _seeded(_every_other_token, varied_logits(rows // 2, vocabulary=2 * VOCABULARY)),
    }


def broad(rows: int) -> dict[str, Case]:
    """Most have `rows` rows, a multiple of 8. What more users need comes first, in case time runs out."""
    return {
        **_in_format(torch.bfloat16, rows),
        **capturable(rows),
        **_steps(rows),
        **_in_format(torch.float32, rows),
        **_in_format(torch.float16, rows),
        **_options(rows),
        **_shapes(rows),
        **_in_format(torch.float64, rows),
    }
