"""`process`, `Penalty` and a temperature that follows the run."""

import math

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels._core import runner
from tests.rows import rng
from tests.samplers.test_generate import MASK, Network, WithHead, each_sampler, run

#: The short sequence comes first, so the others move up in the batch when it finishes.
X = torch.tensor([[0, MASK, 0, 0, 0, 0], [1, *[MASK] * 5], [MASK] * 6])


@each_sampler
@pytest.mark.parametrize("network", [Network, WithHead])
def test_process_is_told_whose_rows_it_has(name, network, monkeypatch):
    monkeypatch.setitem(runner.CHUNK_ELEMENTS, "cpu", 14)  # Two rows at a time.
    bias = torch.randn(3, 6, 7, generator=rng())
    states = [X]

    def add(rows, at):
        assert rows.dtype == torch.float64 and torch.equal(at.generated, X == MASK) and at.call == len(states) - 1
        assert (at.tokens[at.sequence, at.position] == MASK).all()
        if not name.startswith("remask"):  # They mask tokens again between calls.
            assert torch.equal(at.tokens, states[-1])
        return rows + bias[at.sequence, at.position]

    options = {"guidance": 0.5, "block_length": 4}
    ours = run(name, X, network=network(), process=add, callback=lambda step: states.append(step.tokens), **options)
    torch.testing.assert_close(ours, run(name, X, network=network(), bias=bias, **options))


def test_process_gets_only_the_needed_rows():
    for name, counts in [("first hitting", [3, 2, 2, 2, 2, 1]), ("confidence", [12, 9, 7, 5, 3, 1])]:
        seen = []
        run(name, X, steps=6, process=lambda rows, at, seen=seen: seen.append(len(rows)) or rows)
        assert seen == counts


@pytest.mark.parametrize(
    ("process", "message"),
    [
        (lambda rows, at: rows[:, 1:], r"given, \[3, 7\], but gave shape \[3, 6\] .* position 1 of sequence 0"),
        (lambda rows, at: None, "but gave NoneType"),
        (lambda rows, at: rows.long(), "the result of process must be float16"),
        (lambda rows, at: rows - math.inf, "after process, .* position 1 of sequence 0 has nothing left to draw"),
        ("upper", "process must be callable"),
    ],
)
def test_a_bad_process_gets_one_clear_line(process, message):
    with pytest.raises((ValueError, TypeError), match=message) as error:
        run("first hitting", X, process=process)
    assert "\n" not in str(error.value)


def test_penalties_by_hand():
    tokens = torch.tensor([[0, 1, 4, -1, 9], [2, 3, 4, 4, 9]])
    generated = torch.tensor([[0, 1, 1, 0, 1], [0, 0, 1, 1, 1]]).bool()
    at = mk.At(torch.tensor([1, 0]), torch.tensor([2, 2]), 0, tokens, generated)
    rows = torch.tensor([[4.0, -4, 4, -4]]).double().repeat(2, 1)
    assert mk.Penalty(repetition=2)(rows, at).tolist() == [[4, -4, 2, -8], [2, -8, 4, -4]]
    assert mk.Penalty(repetition=2, presence=1)(rows, at).tolist() == [[4, -4, 2, -8], [2, -9, 4, -4]]
    with pytest.raises(ValueError, match="repetition must be in"):
        mk.Penalty(repetition=0)


def test_the_repetition_penalty_is_that_of_transformers():
    transformers = pytest.importorskip("transformers")
    tokens, rows = torch.randint(50, (4, 20), generator=rng()), torch.randn(4, 50, generator=rng()).double()
    at = mk.At(torch.arange(4), torch.zeros(4).long(), 0, tokens, tokens < 0)
    theirs = transformers.RepetitionPenaltyLogitsProcessor(1.3)(tokens, rows.clone())
    assert torch.equal(mk.Penalty(repetition=1.3)(rows, at), theirs)


@each_sampler
def test_a_temperature_follows_each_sequences_own_progress(name):
    def cooling(share):
        return 2.0 ** round(1 - 3 * share)

    def by_hand(rows, at):
        done = (at.generated & (at.tokens != MASK)).sum(1).double() / at.generated.sum(1)
        return rows / torch.tensor([cooling(share) for share in done.tolist()]).double()[at.sequence, None]

    ours = run(name, X, steps=4, temperature=cooling, block_length=4)
    if name in ("confidence", "margin", "entropy bound", "extrapolation"):  # These tell T from the logits.
        alone = run(name, X[2:], steps=4, temperature=cooling, block_length=4, seed=torch.tensor([7]))
        together = run(name, X, steps=4, temperature=cooling, block_length=4, seed=torch.tensor([5, 6, 7]))
        assert torch.equal(alone.tokens[0], together.tokens[2])
        torch.testing.assert_close(run(name, X, temperature=lambda _: 0.5), run(name, X, temperature=0.5))
    else:
        torch.testing.assert_close(ours, run(name, X, steps=4, process=by_hand, block_length=4))


def test_a_temperature_may_fall_to_zero_but_no_further():
    shares = []
    result = run("confidence", X[2:], temperature=lambda share: shares.append(share) or float(share == 0))
    assert shares == [0, 1 / 3, 2 / 3] and (result.logprobs == 0).sum() == 4
    with pytest.raises(ValueError, match=r"temperature\(0.6667\) must be in \[0, inf\), got -0.1"):
        run("confidence", X[2:], temperature=lambda share: 0.5 - share)
    with pytest.raises(TypeError, match="temperature must be a number, got function"):
        mk.sample(torch.zeros(3), temperature=lambda share: 1)


def test_bans_are_not_written_into_a_tensor_that_process_keeps():
    kept = torch.zeros(8, 3, dtype=torch.float64)
    options = {"sampler": mk.FirstHitting(2, solver="extrapolation"), "exclude": [1]}
    mk.generate(
        lambda x, t: torch.zeros(1, 4, 3), [[3] * 4], mask_id=3, process=lambda rows, at: kept[: len(rows)], **options
    )
    assert not kept.any()
