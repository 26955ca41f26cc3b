"""Huge arguments are refused at once or served in bounded memory, and wrapped tensors are told what they are."""

import itertools

import pytest
import torch

import mdm_kernels as mk
from tests.core.memory import at_most_bytes

LOGITS, X = torch.zeros(1, 4, 5), torch.full((1, 4), 4)
HUGE = torch.zeros(1, 1, dtype=torch.int32).expand(2, 2**30)


def flat(x, t):
    return torch.zeros(*x.shape, 5)


REFUSED = {
    "each id in exclude must be at most": lambda: mk.sample(LOGITS, exclude=range(10**9)),
    "exclude holds id 5, but": lambda: mk.sample(LOGITS, exclude=range(6 * 10**7)),
    "exclude holds id 5": lambda: mk.generate(flat, X, mask_id=4, exclude=range(6 * 10**7)),
    "exclude yields more than": lambda: mk.sample(LOGITS, exclude=itertools.repeat(0)),
    "exclude may have at most": lambda: mk.sample(LOGITS, exclude=HUGE[0]),
    "each id in last must be at most": lambda: mk.Confidence(last=range(10**30)),
    "no sequence has more than L = 4 masks": lambda: mk.first_hit(X, 1.0, mask_id=4, count=2**26),
    "x may have at most": lambda: mk.first_hit(HUGE, 1.0, mask_id=4),
    "positions may have at most": lambda: mk.unmask(X.repeat(2, 1), HUGE, LOGITS, mask_id=4),
    "x may have at most 2,147,483,647 entries": lambda: mk.compat.llada.generate(flat, X * 0, gen_length=2**31),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_huge_argument_is_refused_before_it_is_spelled_out(message):
    with at_most_bytes(2**28), pytest.raises(ValueError, match=message):
        REFUSED[message]()


def test_huge_arguments_that_do_no_harm_are_served():
    with at_most_bytes(2**28):
        assert (mk.first_hitting_step(X, LOGITS, mask_id=4, count=2**26) != 4).all()
        assert (mk.confidence_step(X, LOGITS, mask_id=4, count=2**26, last=range(6 * 10**7)) != 4).all()
        assert (mk.first_hit(X, 1.0, mask_id=4, count=2**20).positions >= 0).sum() == 4
    assert mk.sample(torch.zeros(2**17), exclude=range(2**17 - 1, 0, -1)) == 0


def test_remasking_runs_ahead_by_many_steps_at_a_time():
    """Catches a round of PyTorch ops for each step, which made 10,000 steps take seconds."""

    class Counting(mk.schedules.Linear):
        def mask_rate(self, t):
            rounds.append(t.numel())
            return t

    rounds = []
    result = mk.generate(flat, X, mask_id=4, sampler=mk.Ancestral(10_000, remask="cap", eta=1e-5), schedule=Counting())
    assert 4 <= result.nfe <= 8 and len(rounds) < 50 and max(rounds) <= 2**18


@pytest.mark.parametrize(
    "call",
    [
        lambda logits: mk.sample(logits, seed=0),
        lambda logits: mk.first_hitting_step(X, logits, mask_id=4, seed=0),
        lambda logits: mk.generate(lambda x, t: logits, X, mask_id=4, seed=0).tokens,
        lambda logits: mk.sample(LOGITS, bias=logits, seed=0),
    ],
)
@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad])
def test_a_tensor_under_torch_func_is_told_so(call, transform):
    with pytest.raises((ValueError, RuntimeError), match=r"inside a torch\.func transform"):
        transform(lambda logits: call(logits.view(LOGITS.shape)).sum() * logits.sum())(LOGITS[None])
