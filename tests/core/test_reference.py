"""The reference against a higher-precision oracle, and the random stream against known answers."""

import numpy as np
import pytest
import torch

import mdm_kernels as mk
from mdm_kernels._core import rng
from mdm_kernels.backends._reference import philox
from tests.core import oracle
from tests.rows import DTYPES, f64, mixed_logits, mixed_weights
from tests.targets import REFERENCE

# Random123's published vectors for Philox4x32-10: key, counter, result.
PHILOX = [
    ((0, 0), (0, 0, 0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 2, (0xFFFFFFFF,) * 4, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0xA4093822, 0x299F31D0),
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


@pytest.mark.parametrize(("key", "counter", "expected"), PHILOX)
def test_philox_known_answers(key, counter, expected):
    assert oracle.philox(key, counter) == expected
    arrays = (np.array([word], dtype=np.uint64) for word in (key[1] << 32 | key[0], *counter))
    assert tuple(int(word[0]) for word in philox.philox(*arrays)) == expected


def test_the_ends_of_the_noise_are_finite():
    """Catches v rounding to 1, which would give a token noise of -inf, or to 0, which would let any token win."""
    zeros, ones, token = torch.zeros(1, 4, dtype=torch.int64), torch.full((1, 4), 2**32 - 1), torch.tensor([5])
    assert rng.exponential(zeros, zeros, token).item() == pytest.approx(2.0**-69, rel=1e-15, abs=0)
    assert rng.exponential(ones, ones, token).item() == pytest.approx(53 * np.log(2))
    assert (rng.uniform(zeros).item(), rng.uniform(ones).item()) == (0, 1 - 2.0**-53)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("seed", "offset", "temperature"), [(0, 0, 1.0), (-(2**62) - 1, 2**40 + 3, 0.6)])
def test_tokens_and_scores_are_the_oracles(dtype, seed, offset, temperature):
    logits, options = mixed_logits(14, 41, dtype), {"seed": seed, "offset": offset, "temperature": temperature}
    draw = REFERENCE(mk.sample_scored, logits, **options)
    raced, capped = (REFERENCE(mk.sample, logits, method="gumbel", gumbel_cap=cap, **options) for cap in (None, 2))
    given = mixed_weights(14, 41, dtype)
    weighed = REFERENCE(mk.sample_probs, given, **options)
    for row in range(14):
        w, u = oracle.weights(logits[row].tolist(), temperature), oracle.uniform(seed, offset, row)
        assert draw.token[row] == oracle.inverse_cdf(w, u)
        assert [score[row].item() for score in draw[1:]] == pytest.approx(oracle.scores(w, draw.token[row]), abs=1e-13)
        assert (raced[row], capped[row]) == tuple(oracle.gumbel(w, seed, offset, row, cap) for cap in (None, 2))
        powers = [oracle.mp.mpf(x) ** (1 / oracle.mp.mpf(temperature)) for x in given[row].tolist()]
        assert weighed[row] == oracle.inverse_cdf(powers, u)


@pytest.mark.parametrize("hair", [1e-13, -1e-13])
def test_u_a_hair_from_each_edge(target, hair):
    """float32 sums would be a million hairs off."""
    logits = mixed_logits(1, 600)[0]
    w = oracle.weights(logits.tolist(), 0.9)
    tokens = torch.arange(0, 599, target.size(1, 100))
    edges = oracle.edges(w)
    u = f64(*(float(edges[token] + hair) for token in tokens))
    assert torch.equal(target(mk.sample, logits.expand(len(u), -1), uniforms=u, temperature=0.9), tokens + (hair > 0))


def test_first_hit_follows_the_documented_stream():
    x = torch.tensor([[1, 0, 1, 1, 1, 0, 1]] * 3)
    hit = REFERENCE(mk.first_hit, x, 0.7, mask_id=1, count=4, seed=12, offset=5)
    for b in range(3):
        masks, t = [0, 2, 3, 4, 6], 0.7
        for slot in range(4):
            t *= (1 - oracle.uniform(12, 5, b * 7, 4, slot)) ** (1 / len(masks))
            assert hit.positions[b, slot] == masks.pop(int(oracle.uniform(12, 5, b * 7, 3, slot) * len(masks)))
            assert hit.times[b, slot].item() == pytest.approx(t, rel=1e-12)
