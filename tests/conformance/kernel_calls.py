"""Calls of the backend interface, and their comparison with the reference."""

import math

import torch
from torch.utils._pytree import tree_map_only

from mdm_kernels._core.kernels import Canvas, Request, Rows
from mdm_kernels._core.params import SamplingParams
from mdm_kernels._core.rng import RngKeys
from tests.targets import REFERENCE

KEYS = RngKeys(11, 3)
LOGITS = SamplingParams()
UNTOUCHED = 7  # What a canvas's records hold at first. No log-probability is positive.


def all_rows(values):
    return Rows(values, values[..., 0].numel())


def copied(record):
    return tree_map_only(torch.Tensor, torch.clone, record)


def canvas_of(x, mask_id):
    logprobs = torch.full(x.shape, UNTOUCHED, dtype=torch.float64)
    return Canvas(x.clone(), mask_id, logprobs, torch.full_like(x, UNTOUCHED), call=2**33)


def draw(target, rows, params=LOGITS, keys=KEYS, **request):
    return target.run("draw", rows, params, keys, Request(**request))


def assert_stats_close(actual, expected, absolute=1e-5, relative=3e-5):
    """To the bounds that `Backend.draw` promises."""
    for name, got, wanted in zip(expected._fields, actual, expected, strict=True):
        close = {"equal_nan": True, "msg": lambda text, name=name: f"{name}: {text}"}
        torch.testing.assert_close(got, wanted, rtol=1e-14, atol=absolute, **close)
        if name in ("logprob", "entropy", "margin_deficit"):
            torch.testing.assert_close(got, wanted, rtol=relative, atol=1e-300, **close)


def assert_canvases_close(actual, expected, absolute=1e-5):
    torch.testing.assert_close(actual._replace(logprobs=None), expected._replace(logprobs=None), rtol=0, atol=0)
    torch.testing.assert_close(actual.logprobs, expected.logprobs, rtol=0, atol=absolute, equal_nan=True)


def assert_draw_agrees(target, rows, params=LOGITS, keys=KEYS, **request):
    """Returns the target's result. A canvas is left as the target wrote it."""
    own_request = copied(request)
    expected = draw(REFERENCE, rows, params, keys, **own_request)
    actual = draw(target, rows, params, keys, **request)
    bounds = (1e-11, 1e-11) if request.get("force_float64") else (1e-5, 3e-5)
    assert torch.equal(actual.tokens, expected.tokens)
    assert expected.all_valid or not actual.all_valid
    assert (actual.table is None) == (expected.table is None)
    if expected.table is not None:
        assert_stats_close(actual.stats, expected.stats, *bounds)
    if "canvas" in request:
        assert_canvases_close(request["canvas"], own_request["canvas"], bounds[0])
    return actual


def assert_select_agrees(target, rows, rule, window, params=LOGITS, keys=KEYS, drawn=None, **request):
    """Returns the target's result. A canvas is left as the target wrote it."""
    own_request = copied(request)
    own_window, window = (window._replace(left=torch.full((rows.size // window.width,), -7)) for _ in range(2))
    expected = REFERENCE.run("select", rows, params, keys, Request(**own_request), rule, own_window, drawn)
    actual = target.run("select", rows, params, keys, Request(**request), rule, window, drawn)
    assert torch.equal(window.left, own_window.left)
    assert torch.equal(actual.tokens, expected.tokens)
    assert torch.equal(actual.outcomes, expected.outcomes)
    assert expected.all_valid or not actual.all_valid
    if "canvas" in request:
        assert_canvases_close(request["canvas"], own_request["canvas"], 1e-11 if request.get("force_float64") else 1e-5)
    return actual


def spread_out(logits, vocabulary):
    """The same distributions in longer rows, with each token as far from the others as it can be."""
    wide = torch.full((*logits.shape[:-1], vocabulary), -math.inf, dtype=logits.dtype)
    wide[..., torch.linspace(0, vocabulary - 1, logits.shape[-1]).round().long()] = logits
    return wide
