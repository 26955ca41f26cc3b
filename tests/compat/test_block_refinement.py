"""The decisions behind the swap for diffusers' `BlockRefinementScheduler`, where float32 could not make them."""

import math

import pytest
import torch

from mdm_kernels.compat import _block_refinement
from tests.compat.oracles import noise
from tests.targets import TARGETS

VOCABULARY, LENGTH = 600, 6
X = torch.zeros(1, LENGTH, dtype=torch.int64)


def rows_a_hair_apart():
    """Shuffles of one row, each with its smallest logit raised by a different amount, and their confidences."""
    row = noise(VOCABULARY)
    row[0] = -12
    rows = row.repeat(LENGTH, 1)
    rows[:, 0] += torch.tensor([3, 0, 5, 1, 4, 2]) / 5
    rows = rows.gather(1, noise(LENGTH, VOCABULARY, seed=1).argsort(1))[None]
    return rows, rows.double().softmax(-1).amax(-1)


def decisions(target, logits, is_open, quota, threshold, editing_threshold):
    def refine(*arguments, backend):
        return _block_refinement.refine(*arguments, {"temperature": 0.0, "backend": backend})

    refined = target(
        refine, X, logits, torch.full(X.shape, is_open), torch.tensor([quota]), threshold, editing_threshold
    )
    return refined.committed | refined.edited


def follow_float64(target):
    logits, confidences = rows_a_hair_apart()
    middle = float(confidences.quantile(0.5))
    cases = [(True, 3, 1.0, math.inf), (True, 0, middle, math.inf), (False, 3, 0.0, middle)]
    return [torch.equal(decisions(target, logits, *case), confidences > middle) for case in cases]


def test_the_quota_and_both_thresholds_follow_float64(target):
    assert all(follow_float64(target))


def test_they_would_not_without_the_redo(monkeypatch):
    pytest.importorskip("mdm_kernels.backends._cpu_native")
    monkeypatch.setattr(_block_refinement, "TOO_CLOSE", 0.0)
    assert not any(follow_float64(TARGETS["cpu"]))


def test_a_probability_that_equals_the_threshold_is_not_above_it_and_ties_go_left(target):
    logits = torch.full((1, LENGTH, VOCABULARY), -math.inf)
    logits[..., 1:11] = 0
    assert decisions(target, logits, True, 2, 0.1, math.inf).tolist() == [[True] * 2 + [False] * 4]
