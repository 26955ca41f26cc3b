"""Comparisons with the reference, for a backend object: the interpreter's, the emulator's or a mutant."""

import torch

from mdm_kernels._core.kernels import Request, Rows, Rule, Scores, Window
from mdm_kernels._core.params import SamplingParams
from mdm_kernels._core.rng import RngKeys
from mdm_kernels.backends._reference import Reference
from tests.conformance.kernel_calls import copied
from tests.rows import rng

KEYS = RngKeys(-(2**62) - 5, 2**40 + 2**31)
PLAIN = SamplingParams()
GREEDY = SamplingParams(temperature=0.0)


def _close(actual, expected, tolerance):
    if expected is None:
        return actual is None
    return torch.allclose(actual, expected, 1e-14, tolerance, equal_nan=True)


def _same_canvas(actual, expected):
    return expected is None or (
        torch.equal(actual.tokens, expected.tokens)
        and torch.equal(actual.order, expected.order)
        and _close(actual.logprobs, expected.logprobs, 1e-5)
    )


def _rows(values, places):
    return Rows(values, len(values if places is None else places), places)


def agrees(backend, values, params=PLAIN, places=None, keys=KEYS, **request):
    request = Request(**request)
    own_request = copied(request)
    expected = Reference().draw(_rows(values, places), params, keys, own_request)
    actual = backend.draw(_rows(values, places), params, keys, request)
    return (
        torch.equal(actual.tokens, expected.tokens)
        and _close(actual.table, expected.table, 1e-11 if request.force_float64 else 1e-5)
        and _same_canvas(request.canvas, own_request.canvas)
    )


def selects_alike(backend, values, rule, window, params=GREEDY, drawn=None, **request):
    request = Request(**request)
    own_request = copied(request)
    expected = Reference().select(_rows(values, None), params, KEYS, own_request, rule, window, drawn)
    actual = backend.select(_rows(values, None), params, KEYS, request, rule, window, drawn)
    return torch.equal(actual.table, expected.table) and _same_canvas(request.canvas, own_request.canvas)


def exact_draws(values):
    return Reference().draw(_rows(values, None), GREEDY, KEYS, Request(Scores.RAW))


def near_ties(count, dtype=torch.float32):
    """Shuffles of one row of 701, in no order. A faint token of its own costs each 2e-9 more than another."""
    row = torch.randn(700, generator=rng()).to(dtype)
    row[0] = 5
    faint = row.double().logsumexp(0) + (2e-9 * (1 + torch.randperm(count, generator=rng()))).log()
    rows = torch.cat([row.expand(count, -1), faint[:, None].to(dtype)], 1)
    return torch.stack([own[torch.randperm(701, generator=rng(n))] for n, own in enumerate(rows)])


def cut_among_near_ties(backend):
    """Each sequence has its tokens in other blocks, so that float32 errs otherwise."""
    logits = torch.cat([near_ties(8).roll(97 * n, 1) for n in range(6)])
    return selects_alike(backend, logits, Rule(), Window(8, 4))
