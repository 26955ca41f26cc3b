"""The manual's exactness.md and randomness.md in Python integers and 60 digits, sharing no code with the package."""

import itertools

import mpmath

mp = mpmath.mp.clone()
mp.dps = 60


def philox(key, counter):
    (k0, k1), (c0, c1, c2, c3) = key, counter
    for _ in range(10):
        (hi0, lo0), (hi1, lo1) = divmod(0xD2511F53 * c0, 2**32), divmod(0xCD9E8D57 * c2, 2**32)
        c0, c1, c2, c3 = hi1 ^ c1 ^ k0, lo1, hi0 ^ c3 ^ k1, lo0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return c0, c1, c2, c3


def words(seed, offset, row, purpose, index):
    return philox((seed % 2**32, seed % 2**64 >> 32), (index, row, offset % 2**32, (offset >> 32) * 256 + purpose))


def uniform(seed, offset, row, purpose=0, index=0):
    w = words(seed, offset, row, purpose, index)
    return ((w[0] * 2**32 + w[1]) >> 11) / 2**53


def exponential(seed, offset, row, token):
    lead = words(seed, offset, row, 1, token // 8)[token % 8 // 2] >> 16 * (token % 2) & 0xFFFF
    w = words(seed, offset, row, 2, token)
    return -mp.log(1 - (lead + (((w[0] * 2**32 + w[1]) >> 12) + mp.mpf(0.5)) / 2**52) / 2**16)


def weights(logits, temperature=1.0):
    return [mp.exp((mp.mpf(x) - max(logits)) / temperature) for x in logits]


def edges(w):
    total = mp.fsum(w)
    return [mass / total for mass in itertools.accumulate(w)]


def inverse_cdf(w, u):
    return next(i for i, edge in enumerate(edges(w)) if edge > u)


def gumbel(w, seed, offset, row, cap=None):
    floor = 0 if cap is None else mp.exp(-cap)
    return max(range(len(w)), key=lambda i: w[i] / (exponential(seed, offset, row, i) + floor))


def scores(w, token):
    p = [x / mp.fsum(w) for x in w]
    first, second = [*sorted(p, reverse=True), 0][:2]
    return float(mp.log(p[token])), float(-mp.fsum(x * mp.log(x) for x in p if x)), float(first - second)
