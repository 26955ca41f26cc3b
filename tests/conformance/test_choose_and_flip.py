"""The kernels that choose masks without reading logits."""

import pytest
import torch

from mdm_kernels._core.kernels import Choice, CoinFlips, Remask
from mdm_kernels._core.keywords import PerRow
from mdm_kernels._core.rng import RngKeys
from tests.conformance.kernel_calls import KEYS, copied
from tests.rows import f64, problem, rng
from tests.targets import REFERENCE

MASK = 2**32 + 1  # Its low half is a token.


def sequences(batch, length):
    x, _ = problem(batch, length, 3)
    return x.masked_fill(x == 2, MASK)


def own_keys(batch, length):
    """A seed and an offset for each sequence, found through ids that reverse the batch."""
    ids = torch.arange(batch * length).view(batch, length).flip(0).reshape(-1)
    return RngKeys(PerRow(torch.arange(batch) << 35, length), PerRow(torch.arange(batch) << 33, length), ids)


@pytest.mark.parametrize(("length", "width"), [(1, 1), (31, 31), (64, 3), (65, 40), (1025, 9), (4500, 4)])
def test_choose(kernel, length, width):
    x = sequences(4, length)
    for counts, keys in [(width, KEYS), (PerRow(torch.tensor([5, 2**40, -1, 2]), 1), own_keys(4, length))]:
        call = ("choose", Choice(x, MASK, counts, width), keys)
        assert torch.equal(kernel.run(*call), REFERENCE.run(*call))


def test_choose_takes_each_mask_once_and_pads_with_minus_one(target):
    x = sequences(3, 70)
    before = x.clone()
    places = target.run("choose", Choice(x, MASK, 99, 70), KEYS)
    assert torch.equal(places[places >= 0].sort().values, (x.view(-1) == MASK).nonzero()[:, 0])
    assert torch.equal(places >= 0, torch.arange(70) < (x == MASK).sum(1, keepdim=True))
    assert torch.equal(x, before)


@pytest.mark.parametrize(("remask", "eta"), [(Remask.NEVER, 0.0), (Remask.CAP, 0.3), (Remask.RESCALE, 0.8)])
@pytest.mark.parametrize("length", [1, 37, 1100])
def test_flip_coins(kernel, remask, eta, length):
    """The rates include each case in which a chance would divide by zero."""
    x = sequences(7, length).roll(3, 0)
    x[:, 2::5] = -1
    rate_t, rate_s = f64(1, 1, 0, 0.5, 0.9, 0.4, 0.6), f64(0.5, 0, 0, 0.5, 0.7, 0.1, 0.3)
    for given, keys in [(None, KEYS), (torch.rand(x.shape, generator=rng()) < 0.3, own_keys(7, length))]:
        actual = CoinFlips(x.clone(), MASK, rate_t, rate_s, remask, eta, given)
        expected = copied(actual)
        assert torch.equal(kernel.run("flip_coins", actual, keys), REFERENCE.run("flip_coins", expected, keys))
        assert torch.equal(actual.x, expected.x)


def test_a_sure_flip_spares_given_tokens_and_padding(target):
    x = torch.tensor([[0, MASK, -1, 1, MASK]] * 2)
    given = torch.tensor([[False, False, False, True, True]] * 2)
    places = target.run("flip_coins", CoinFlips(x, MASK, f64(0.5, 0.5), f64(0.5, 0), Remask.CAP, 1.0, given), KEYS)
    assert places.tolist() == [[-1, 1, -1, -1, 4], [-1, 6, -1, -1, 9]]
    assert x.tolist() == [[MASK, MASK, -1, 1, MASK], [0, MASK, -1, 1, MASK]]
