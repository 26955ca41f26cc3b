"""Draws on an emulated GPU of a test's own size, and their comparison with the reference."""

import torch

from mdm_kernels._core.kernels import Request, Rows, Scores
from mdm_kernels._core.rng import RngKeys
from tests.conformance.kernel_calls import assert_stats_close
from tests.targets import REFERENCE

KEYS = RngKeys(5, 1)


def draw(backend, values, params, scores=Scores.RAW, places=None, uniforms=None, bias=None):
    size = len(values if places is None else places)
    given = torch.arange(size) * 37 % values.shape[-1]
    rows = Rows(values, size, places, bias=bias)
    return backend.draw(rows, params, KEYS, Request(scores, uniforms=uniforms, given=given))


def assert_is_reference(backend, values, params, scores=Scores.RAW, **more):
    actual = draw(backend, values, params, scores, **more)
    expected = draw(REFERENCE.kernels, values, params, scores, **more)
    assert actual.tokens.tolist() == expected.tokens.tolist()
    if scores:
        assert_stats_close(actual.stats, expected.stats)
    return actual
