"""Inputs that have broken other samplers, on every backend."""

import math
from pathlib import Path

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels.testing import assert_rate
from tests.rows import LARGEST_U, METHODS, assert_agrees, f64, mixed_logits


@pytest.fixture
def quick(target):
    """Rates need more draws than the reference or a stand-in can make. Those are tied to the others token for token."""
    if target.slow or target.backend in ("reference", "cpu-baseline"):
        pytest.skip("too slow for statistics")
    return target


def few(target, usual, slow):
    return slow if target.slow or target.backend == "reference" else usual


def repeated(row, count):
    return row.expand(count, -1)


@pytest.mark.parametrize("method", METHODS)
def test_a_one_hot_fp16_row_gives_only_its_token(target, method):
    weights = torch.zeros(151_936, dtype=torch.float16)
    weights[98_765] = 1
    assert (target(mk.sample_probs, repeated(weights, few(target, 2000, 1)), method=method, seed=0) == 98_765).all()


def test_extreme_random_bits_never_reach_a_token_of_no_weight(target):
    ends = f64(0, LARGEST_U)
    assert target(mk.sample_probs, repeated(f64(0, 1, 0), 2), uniforms=ends).tolist() == [1, 1]
    logits = torch.tensor([0, -math.inf, -100])
    assert target(mk.sample, repeated(logits, 2), uniforms=ends).tolist() == [0, 0]
    # Seeds at which the leading 16 bits of token 1, then of token 2, are all zero: the most noise that a kernel allows.
    assert not target(mk.sample, repeated(logits, 2), method="gumbel", seed=torch.tensor([61838, 140804])).any()


@pytest.mark.parametrize("method", METHODS)
def test_a_tail_of_tiny_weights_is_drawn_at_its_rate(quick, method):
    """One weight of 1 and 100,000 of 1e-9. An even grid of u measures the rate exactly; the race needs volume."""
    weights = torch.full((100_001,), 1e-9).index_fill(0, torch.tensor(0), 1)
    if method == "inverse_cdf":
        u = 1 - (torch.arange(200, dtype=torch.float64) + 0.5) * 1e-6
        assert (quick(mk.sample_probs, repeated(weights, 200), uniforms=u) > 0).sum() == 100
        return
    if quick.backend == "cpu-avx2":
        pytest.skip("a minute's worth of draws")
    tail = (quick(mk.sample, repeated(weights.log(), 120_000), method=method, seed=0) > 0).sum()
    assert_rate(tail, 120_000, 1e-4, false_alarm=1e-3)
    with pytest.raises(AssertionError):
        assert_rate(0, 120_000, 1e-4, false_alarm=1e-3)  # What float32 noise gives.


def test_a_short_ancestral_step_reveals_at_its_rate(quick):
    x, logits = torch.full((1000, 1000), 50_257), torch.zeros(50_257).expand(1000, 1000, -1)
    assert_rate((quick(mk.ancestral_step, x, logits, 1, 0.9999, mask_id=50_257, seed=0) != 50_257).sum(), 10**6, 1e-4)
    with pytest.raises(AssertionError):
        assert_rate(0, 10**6, 1e-4)  # What float32 noise gives.


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("columns", "value"), [(slice(None), math.nan), (1024, math.nan), (7, math.inf), (slice(None), -math.inf)]
)
def test_a_bad_middle_row_is_reported_and_the_others_are_as_if_alone(target, method, columns, value):
    logits, seeds = mixed_logits(3, 1025), torch.tensor([1, 2, 3])
    logits[1, columns] = value
    with pytest.raises(ValueError, match="row 1 of the logits"):
        target(mk.sample, logits, method=method, check=True)
    first, last = (mk.sample(logits[n], method=method, seed=seeds[n], backend="reference") for n in (0, 2))
    assert target(mk.sample, logits, method=method, seed=seeds, check=False).tolist() == [first, -1, last]


@pytest.mark.parametrize("options", [{}, {"method": "gumbel"}, {"temperature": 0}, {"top_k": 4, "top_p": 0.5}], ids=str)
def test_one_token_after_8192_banned_ones(target, options):
    assert target(mk.sample, torch.tensor([-math.inf] * 8192 + [0]), **options) == 8192


def test_offsets_past_two_to_the_31(target):
    """Only the rows that are read are ever touched, so the 4 GiB tensor costs almost nothing."""
    stored = torch.empty(17 * 1024, 126_464, dtype=torch.bfloat16, device=target.device)
    # An interpreter pays even for a row that it skips. Every 103rd still includes the last, at the same offset.
    logits = stored[:: target.size(1, 103)].unflatten(0, (17, -1))
    x = torch.zeros(logits.shape[:2]).long()
    rows = mixed_logits(2, 126_464, torch.bfloat16)
    logits[0, 0], logits[-1, -1], x[0, 0], x[-1, -1] = *rows, 126_464, 126_464
    seeds = torch.arange(x.numel()).view(x.shape)
    alone = mk.sample(rows, seed=seeds[x > 0], backend="reference")
    assert torch.equal(target(mk.sample, logits, where=x > 0, seed=seeds)[x > 0], alone)
    assert torch.equal(target(mk.first_hitting_step, x, logits, mask_id=126_464, temperature=0)[x > 0], rows.argmax(1))


def test_a_vocabulary_past_two_to_the_24(target):
    """The second half starts at u = 2/3, so it comes one time in three. Its last id is not a float32."""
    if target.slow:
        pytest.skip("16 million tokens a row are too many for a stand-in")
    weights = torch.ones(2**24 + 1, dtype=torch.bfloat16)
    weights[: 2**23] = 2
    tokens = target(mk.sample_probs, repeated(weights, 3), uniforms=f64(2 / 3 - 5e-8, 2 / 3, LARGEST_U))
    assert tokens.tolist() == [2**23 - 1, 2**23, 2**24]


@pytest.mark.parametrize("method", METHODS)
def test_views_give_what_a_contiguous_copy_does(target, method):
    buffer = torch.full((6, 64), 100.0)
    buffer[:, :5] = mixed_logits(6, 5).clamp(-9, 9)
    for view in (buffer[:, :5], buffer[:, :5].T, buffer[:1, :5].expand(6, 5)):
        expected = mk.sample(view.contiguous(), method=method, seed=0, backend="reference")
        assert torch.equal(target(mk.sample, view, method=method, seed=0), expected)


@pytest.mark.parametrize("method", METHODS)
def test_two_calls_in_a_row_are_unrelated(target, method):
    torch.manual_seed(0)
    weights = repeated(torch.ones(100_000), few(target, 8, 1))
    assert (target(mk.sample_probs, weights, method=method) != target(mk.sample_probs, weights, method=method)).all()


@pytest.mark.parametrize("method", METHODS)
def test_each_row_follows_its_own_seed(target, method):
    mixed, same = (
        target(mk.sample, torch.zeros(3, 999), method=method, seed=torch.tensor(s)) for s in [(1, 2, 3), (1, 1, 1)]
    )
    assert len(set(mixed.tolist())) == 3
    assert same.tolist() == [mixed[0]] * 3


@pytest.mark.parametrize("method", METHODS)
def test_bf16_gives_the_tokens_of_its_upcast(target, method):
    logits = mixed_logits(few(target, 200, 7), 1200, torch.bfloat16)
    expected = mk.sample(logits.double(), method=method, seed=0, backend="reference")
    assert torch.equal(target(mk.sample, logits, method=method, seed=0), expected)


def test_top_k_keeps_ties_alone_and_in_a_batch(target):
    row, u = torch.tensor([2.0, 1, 1, 0]), f64(0, 0.7, LARGEST_U)
    assert [target(mk.sample, row, top_k=2, uniforms=one) for one in u] == [0, 1, 2]
    assert target(mk.sample, repeated(row, 3), top_k=2, uniforms=u).tolist() == [0, 1, 2]


def test_greedy_never_takes_the_mask(target):
    x, logits = torch.tensor([[2]]), torch.tensor([[[0.0, 1, 5]]])
    for step, args in [(mk.first_hitting_step, ()), (mk.ancestral_step, (1, 0)), (mk.confidence_step, ())]:
        assert target(step, x, logits, *args, mask_id=2, temperature=0) == 1


def test_a_threshold_that_nothing_meets_still_reveals_the_best(target):
    logits = torch.tensor([[[0.4, 0.3, 0.3], [0.6, 0.2, 0.2]]]).log()
    stepped = target(mk.confidence_step, torch.tensor([[3, 3]]), logits, mask_id=3, threshold=0.9, temperature=0)
    assert stepped.tolist() == [[3, 0]]


def denoiser(x, t):
    """Depends on every token but padding."""
    context = torch.where(x >= 0, x + 1, 0).sum(1)[:, None, None]
    return ((context + torch.arange(x.shape[1], device=x.device)[:, None]) * torch.arange(5, device=x.device) % 7) / 3


SAMPLERS = [mk.FirstHitting, mk.Ancestral, mk.Confidence]


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_sequences_with_0_2_and_6_masks_in_two_steps(target, sampler):
    x = torch.tensor([[0, 1, 2, 3, 4, 0], [1, 5, 1, 5, 1, 1], [5] * 6])
    result = assert_agrees(
        target,
        lambda x, **options: mk.generate(denoiser, x, **options).tokens,
        x,
        mask_id=5,
        sampler=sampler(2),
        seed=0,
    )
    assert (result != 5).all()
    assert torch.equal(result[x != 5], x[x != 5])


def test_eos_goes_last_at_a_temperature(target):
    logits = torch.tensor([[[0.99, 0.01, 0], [0, 0.6, 0.4]]]).log()
    options = {"mask_id": 3, "temperature": 0.5, "seed": 0}
    assert target(mk.confidence_step, torch.tensor([[3, 3]]), logits, **options).tolist() == [[0, 3]]
    assert target(mk.confidence_step, torch.tensor([[3, 3]]), logits, last=[0], **options)[0, 0] == 3


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_prompts_of_3_and_7_are_each_as_if_alone(target, sampler):
    x, seeds = [torch.tensor([1] * n + [5] * 4) for n in (3, 7)], torch.tensor([8, 9])
    together = target(mk.generate, denoiser, x, mask_id=5, sampler=sampler(2), seed=seeds).tokens
    for n in (0, 1):
        alone = mk.generate(denoiser, x[n][None], mask_id=5, sampler=sampler(2), seed=seeds[n : n + 1]).tokens[0]
        assert torch.equal(together[n, : len(alone)], alone)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_nothing_needs_to_divide(target, sampler):
    x = [torch.tensor([1] * n + [5] * 10) for n in (4, 5)]
    result = target(mk.generate, denoiser, x, mask_id=5, sampler=sampler(7), block_length=4, seed=0)
    assert (result.order >= 0).sum(1).tolist() == [10, 10]
    assert (result.tokens != 5).all()
    assert result.nfe <= 7


@pytest.mark.parametrize("method", METHODS)
def test_peaked_bf16_rows_are_still_random(quick, method):
    logits = torch.zeros(300, dtype=torch.bfloat16).index_fill(0, torch.tensor(17), 12)
    others, rate = (
        (quick(mk.sample, repeated(logits, 50_000), method=method, seed=0) != 17).sum(),
        299 / (299 + math.e**12),
    )
    assert_rate(others, 50_000, rate)
    with pytest.raises(AssertionError):
        assert_rate(0, 50_000, rate)  # Greedy.


def peak_growth(device, call):
    """In bytes. On the CPU it is the process's, so that memory which torch does not know of counts too."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    def peak():
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        pytest.skip("this system cannot reset the peak resident size")
    before = peak()
    call()
    return peak() - before


def test_entropy_scores_need_no_large_temporary(quick):
    logits = quick.put(mixed_logits(1, 262_144, torch.bfloat16)).expand(8, 256, -1)
    x, limit = torch.full((8, 256), 262_144, device=quick.device), logits.numel() * 2 // 20
    step = {"mask_id": 262_144, "rank": "entropy", "backend": quick.backend}
    assert peak_growth(quick.device, lambda: mk.sample_scored(logits, backend=quick.backend)) < limit
    assert peak_growth(quick.device, lambda: mk.confidence_step(x[:1, :40], logits[:1, :40], **step)) < limit
    assert peak_growth(quick.device, lambda: logits[0].clone()) > limit  # An eighth of one copy is already seen.
