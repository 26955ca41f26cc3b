"""One call of every draw and step, each as `call(x, logits, **draw)` with most of its options in use."""

import torch
from torch.utils._pytree import tree_leaves

import mdm_kernels as mk


def inputs(batch=3, length=7, vocabulary=19):
    """Tokens, about two thirds of them masked with the last id, and logits."""
    generator = torch.Generator().manual_seed(batch + length + vocabulary)
    x = torch.randint(vocabulary - 1, (batch, length), generator=generator)
    masked = torch.rand(batch, length, generator=generator) < 0.7
    return x.masked_fill(masked, vocabulary - 1), torch.randn(batch, length, vocabulary, generator=generator)


def _mask(logits):
    return logits.shape[-1] - 1


def _each(x):
    return torch.arange(x.shape[0], device=x.device) + 1


def _sample(x, logits, **draw):
    return mk.sample(logits, where=x == _mask(logits), temperature=0.9, top_k=9, top_p=0.95, exclude=[0, 3], **draw)


def _sample_probs(x, logits, **draw):
    return mk.sample_probs(logits.abs().transpose(0, 1).contiguous().transpose(0, 1), method="gumbel", **draw)


def _sample_scored(x, logits, **draw):
    return mk.sample_scored(logits, temperature=_each(x) / 2, min_p=0.01, scores="raw", **draw)


def _first_hitting_step(x, logits, **draw):
    return mk.first_hitting_step(x, logits, mask_id=_mask(logits), count=_each(x), **draw)


def _first_hit_and_unmask(x, logits, **draw):
    hit = mk.first_hit(x, 0.75, mask_id=_mask(logits), count=2, schedule=mk.schedules.Cosine(), **draw)
    return hit, mk.unmask(x, hit.positions, logits[:, :2], mask_id=_mask(logits), **draw)


def _ancestral_step(x, logits, **draw):
    t = 1 / _each(x)
    return mk.ancestral_step(x, logits, t, t / 3, mask_id=_mask(logits), remask="cap", eta=0.3, given=x == 0, **draw)


def _confidence_step(x, logits, **draw):
    options = {"count": 2, "threshold": 0.2, "last": (1,), "round_to": torch.bfloat16, "window": x >= 0}
    return mk.confidence_step(x, logits, mask_id=_mask(logits), **options, **draw)


def _noisy_confidence_step(x, logits, **draw):
    return mk.confidence_step(x, logits, mask_id=_mask(logits), count=_each(x), noise=1.5, **draw)


def _edit_step(x, logits, **draw):
    return mk.confidence_step(x, logits, mask_id=_mask(logits), edit=0.1, given=x == 0, **draw)


def _sedd_step(x, logits, **draw):
    t = 0.9 / _each(x)
    return mk.sedd_step(x, logits - 2, t, t / 2, mask_id=_mask(logits), predictor="euler", top_k=9, **draw)


def _uniform_step(x, logits, **draw):
    return mk.uniform_step(x, logits, 1 / _each(x), 0.1, given=x == 0, temperature=0.9, **draw)


def _entropy_bound_step(x, logits, **draw):
    return mk.entropy_bound_step(x, logits, entropy_bound=3.0, given=x == 0, temperature=0.9, **draw)


CALLS = {
    call.__name__.lstrip("_"): call
    for call in (
        _sample,
        _sample_probs,
        _sample_scored,
        _first_hitting_step,
        _first_hit_and_unmask,
        _ancestral_step,
        _confidence_step,
        _noisy_confidence_step,
        _edit_step,
        _sedd_step,
        _uniform_step,
        _entropy_bound_step,
    )
}


def every_call(x, logits, **draw):
    return [call(x, logits, **draw) for call in CALLS.values()]


def assert_same(actual, expected):
    """Tokens are equal. Times and scores may differ by float64 rounding."""
    torch.testing.assert_close(tree_leaves(actual), tree_leaves(expected), rtol=1e-12, atol=0, equal_nan=True)


def differ(first, second):
    return any(not torch.equal(a, b) for a, b in zip(tree_leaves(first), tree_leaves(second), strict=True))
