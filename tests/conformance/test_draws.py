"""Every backend gives the reference's tokens, one for one."""

import math

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels._core.rng import RngKeys
from mdm_kernels.backends._reference import philox
from tests.rows import DTYPES, LARGEST_U, METHODS, assert_agrees, f64, mixed_logits, mixed_weights, rng


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("vocabulary", [1, 2, 7, 33, 255, 256, 257, 1025, 4099, 50258])
def test_every_tail_length(kernel, method, vocabulary):
    """Catches a lost head or tail at a vector, block or split boundary."""
    rows = kernel.size(70, 7) if vocabulary < 5000 else kernel.size(21, 2)
    assert_agrees(kernel, mk.sample, mixed_logits(rows, vocabulary, seed=vocabulary), method=method, seed=vocabulary)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocabulary", [19, 2307])
def test_logits_and_weights_in_every_format(kernel, method, dtype, vocabulary):
    rows = kernel.size(70, 7)
    assert_agrees(kernel, mk.sample, mixed_logits(rows, vocabulary, dtype), method=method, seed=-3)
    assert_agrees(kernel, mk.sample_probs, mixed_weights(rows, vocabulary, dtype), method=method, seed=2**63 + 5)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("vocabulary", [40, 1300])
def test_temperatures_from_zero_to_huge(kernel, method, vocabulary):
    """Catches a temperature that became float32, and overflow in x / T."""
    temperatures = f64(0, 5e-324, 1e-30, 1e-4, 0.1, 0.7, 1, 1.0000001, 30, 1e30, 1e308).repeat(kernel.size(7, 1))
    for function, make in [(mk.sample, mixed_logits), (mk.sample_probs, mixed_weights)]:
        values = make(len(temperatures), vocabulary)
        assert_agrees(kernel, function, values, temperature=temperatures, method=method, seed=1)
        for temperature in (0, 0.7):
            assert_agrees(kernel, function, values[:7], temperature=temperature, method=method, seed=1)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_ends_of_each_format(kernel, method, dtype):
    """Catches overflow in x - max or in a sum, and subnormals flushed to zero."""
    info = torch.finfo(dtype)
    pattern = torch.rand(4, 600, generator=rng(), dtype=torch.float64)
    logits = torch.stack(
        [
            torch.where(pattern[0] < 0.5, f64(info.max), -info.max),
            torch.where(pattern[1] < 0.99, -info.max, pattern[1]),
            torch.full((600,), -info.max, dtype=torch.float64),
            torch.where(pattern[3] < 0.5, -min(1e6, info.max), -min(1e6, info.max) + 64 * pattern[3].double()),
        ]
    ).to(dtype)
    assert_agrees(kernel, mk.sample, logits, method=method, seed=2)
    weights = torch.cat([pattern * info.max, (pattern * 8).floor() * (info.tiny * info.eps)]).to(dtype)
    assert_agrees(kernel, mk.sample_probs, weights, method=method, seed=2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(("vocabulary", "temperature"), [(50, 1.0), (3001, 1.0), (3001, 0.37), (20011, 1.9)])
def test_u_a_hair_from_an_edge(kernel, dtype, vocabulary, temperature):
    """Catches a float32 result that was accepted too near an edge."""
    hairs = f64(1e-11, -1e-11, 2e-9, -2e-9, 3e-8, -3e-8, 4e-7, -4e-7)
    for row in mixed_logits(kernel.size(7, 1), vocabulary, dtype):
        edges = torch.softmax(row.double() / temperature, -1).cumsum(-1)
        spots = torch.rand(kernel.size(24, 1), dtype=torch.float64, generator=rng())
        u = (edges[torch.searchsorted(edges, spots)][:, None] + hairs).clamp(0, LARGEST_U).flatten()
        u = u[u < 1 - 1e-12]
        assert_agrees(kernel, mk.sample, row.expand(len(u), -1), uniforms=u, temperature=temperature)


@pytest.mark.parametrize("vocabulary", [8, 2048])
def test_u_exactly_on_an_edge_takes_the_next_token(target, vocabulary):
    expected = torch.tensor([0, 1, vocabulary // 8, vocabulary // 2, vocabulary - 1])
    u = expected.double() / vocabulary
    assert torch.equal(target(mk.sample, torch.full((5, vocabulary), 3.3), uniforms=u), expected)
    assert torch.equal(target(mk.sample_probs, torch.full((5, vocabulary), 3.0), uniforms=u), expected)


@pytest.mark.parametrize("vocabulary", [5, 3000])
def test_u_of_zero_reaches_weights_that_float32_cannot_hold(target, vocabulary):
    logits = torch.full((3, vocabulary), -math.inf)
    logits[:, -1], logits[:, 1] = 0, torch.tensor([-200.0, -700.0, -800.0])
    assert target(mk.sample, logits, uniforms=f64(0, 0, 0)).tolist() == [1, 1, vocabulary - 1]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_strided_and_unaligned_views(kernel, method, dtype):
    """The buffer around each view is large, so reading one element too many changes the token."""
    buffer = torch.full((3, 4, 1500), 1000.0, dtype=dtype)
    for view in [
        buffer[:, 1:3, 1:701],
        buffer[::2, :2, 3:1403:2],
        buffer.transpose(0, 1)[:2, :, 5:40],
        buffer.view(1500, 12).T[:3, :1100],
        buffer[0, 0, 7:600],
        buffer.view(3, 2, 2, 1500).permute(2, 0, 1, 3)[:, ::2, :, 2:300],
    ]:
        buffer.fill_(1000.0)
        view.copy_(mixed_logits(view[..., 0].numel(), view.shape[-1], dtype).view(view.shape))
        expected = assert_agrees(kernel, mk.sample, view, method=method, seed=4)
        assert torch.equal(expected, mk.sample(view.contiguous(), method=method, seed=4, backend="reference"))
    assert_agrees(kernel, mk.sample, torch.zeros(1, 1, dtype=dtype).expand(4, 900), method=method, seed=4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("vocabulary", [30, 2600])
def test_excluded_ids(kernel, method, vocabulary):
    logits = mixed_logits(kernel.size(42, 4), vocabulary).clamp(min=-2000)
    for exclude in [[vocabulary - 1], [0, 7, 8, 29], list(range(3, vocabulary - 2, 2)), list(range(1, vocabulary))]:
        boosted = logits.clone()
        boosted[:, exclude] = 5000
        for temperature in (0, 1):
            options = {"exclude": exclude, "method": method, "temperature": temperature, "seed": 5}
            tokens = assert_agrees(kernel, mk.sample, boosted, **options)
            assert not torch.isin(tokens, torch.tensor(exclude)).any()
    assert_agrees(kernel, mk.sample_probs, mixed_weights(3, vocabulary) + 1e-9, exclude=[0, 29], method=method, seed=5)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("vocabulary", [9, 1500])
def test_rows_outside_where_are_not_read(target, method, vocabulary):
    logits, where = mixed_logits(6, vocabulary).view(2, 3, -1), torch.tensor([[1, 0, 1], [0, 0, 1]]).bool()
    expected = mk.sample(logits, method=method, seed=6, backend="reference").masked_fill(~where, -1)
    logits[~where] = math.nan
    assert torch.equal(target(mk.sample, logits, where=where, method=method, seed=6, check=True), expected)


@pytest.mark.parametrize("method", METHODS)
def test_seed_tensors_and_offsets(kernel, method):
    """Catches a counter word that was dropped or cut to fewer bits."""
    logits = torch.zeros(2, 3, 500)
    for seed in [torch.tensor(-(2**63)), torch.tensor([2**40, -1]), torch.arange(6).view(2, 3) << 33]:
        for offset in (0, 2**32 - 1, 2**56 - 1):
            assert_agrees(kernel, mk.sample, logits, method=method, seed=seed, offset=offset)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("vocabulary", [50, 500])
def test_a_tensor_offset_is_the_int_offset(target, method, vocabulary):
    logits = torch.zeros(2, 2, vocabulary)
    for seed, offset in [(3, 2**56 - 1), (torch.tensor([4, 5]), 2**32 + 1)]:
        expected = mk.sample(logits, method=method, seed=seed, offset=offset, backend="reference")
        assert torch.equal(target(mk.sample, logits, method=method, seed=seed, offset=torch.tensor(offset)), expected)


@pytest.mark.parametrize("cap", [0, 1, 4.5, 16.6355])
@pytest.mark.parametrize("vocabulary", [12, 3000])
def test_capped_gumbel(kernel, cap, vocabulary):
    options = {"method": "gumbel", "gumbel_cap": cap, "seed": 7}
    assert_agrees(kernel, mk.sample, mixed_logits(kernel.size(70, 7), vocabulary), **options)
    assert_agrees(kernel, mk.sample_probs, mixed_weights(kernel.size(70, 4), vocabulary), **options)


@pytest.mark.parametrize("vocabulary", [64, 3000])
def test_a_gumbel_race_that_float32_cannot_call(kernel, vocabulary):
    """Logits that cancel each token's noise leave a race that is decided by 1e-7, among all the tokens at once."""
    noise = philox.exponentials(RngKeys(8), torch.arange(2), 0, vocabulary).log()
    assert_agrees(kernel, mk.sample, noise.float(), method="gumbel", seed=8)
    assert_agrees(kernel, mk.sample, noise + 1e-7 * mixed_logits(2, vocabulary), method="gumbel", seed=8)


@pytest.mark.parametrize("vocabulary", [10, 5000])
def test_greedy_takes_the_lowest_id_on_ties(target, vocabulary):
    logits = torch.zeros(3, vocabulary)
    logits[1, [vocabulary - 1, vocabulary // 2, 3]] = 1
    logits[2, 0] = -0.0
    assert target(mk.sample, logits, temperature=0).tolist() == [0, 3, 0]


@pytest.mark.parametrize("shape", [(0, 5), (2, 0, 5)])
def test_no_rows(target, shape):
    assert target(mk.sample, torch.zeros(shape)).shape == shape[:-1]
    assert target(mk.sample_scored, torch.zeros(shape)).entropy.shape == shape[:-1]


OPTIONS = [{}, {"method": "gumbel"}, {"temperature": 0}, {"top_k": 3, "top_p": 0.9}, {"exclude": [2]}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("vocabulary", [6, 1025])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_invalid_rows_give_minus_one_and_leave_the_others(kernel, options, vocabulary, dtype):
    logits, weights = mixed_logits(8, vocabulary, dtype).clamp(min=-900), mixed_weights(8, vocabulary, dtype) + 0.01
    for values, nothing in [(logits, -math.inf), (weights, 0)]:
        values[1, 2], values[2, -1], values[3], values[4], values[6] = math.nan, math.inf, nothing, math.nan, nothing
        values[6, 0], values[6, -1] = 1, math.nan
    weights[5, 4] = -1e-3
    options = {**options, "seed": 9, "check": False}
    assert (assert_agrees(kernel, mk.sample, logits, **options) < 0).tolist() == [0, 1, 1, 1, 1, 0, 1, 0]
    assert (assert_agrees(kernel, mk.sample_probs, weights, **options) < 0).tolist() == [0, 1, 1, 1, 1, 1, 1, 0]
    assert_agrees(kernel, mk.sample_scored, logits, **options)
