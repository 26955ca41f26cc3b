"""`llada.generate` against a plain restatement of LLaDA's loop."""

import inspect
import math
from types import SimpleNamespace

import pytest
import torch

import mdm_kernels as mk
from mdm_kernels.compat import llada
from tests.compat.oracles import EOS, EOT, LLADA_MASK, LLADA_VOCABULARY, ContextModel, greedy_llada

MASK = 7
PROMPT = torch.tensor([[3, 1, 4], [1, 5, 2], [6, 6, 0]])


def small_model():
    return ContextModel(12, [0, 1, 2, 3, 4, 5, 6, 8, 9], MASK)


class Fixed:
    """Gives each position its own logits, whatever the tokens, and keeps the inputs that it saw."""

    def __init__(self, logits):
        self.logits, self.seen = logits, []

    def __call__(self, x, attention_mask=None):
        self.seen.append(x)
        return SimpleNamespace(logits=self.logits.expand(len(x), -1, -1))


def no_prompt(batch):
    return torch.zeros(batch, 0, dtype=torch.int64)


def test_the_signature_is_upstreams():
    """Callers pass these by position."""
    parameters = inspect.signature(llada.generate).parameters.values()
    assert ", ".join(f"{p.name}={p.default}" for p in list(parameters)[2:12]) == (
        "attention_mask=None, steps=128, gen_length=128, block_length=128, temperature=0.0, cfg_scale=0.0, "
        "remasking=low_confidence, mask_id=126336, logits_eos_inf=False, confidence_eos_eot_inf=False"
    )


@pytest.mark.parametrize(
    ("steps", "length", "block", "counts"),
    [
        (12, 12, 12, [[1] * 12]),
        (6, 16, 8, [[3, 3, 2], [3, 3, 2]]),
        (7, 10, 4, [[2, 1, 1], [2, 2], [1, 1]]),  # Upstream refuses this and the next.
        (1, 5, 2, [[2], [2], [1]]),
        (9, 3, 128, [[1, 1, 1]]),
        (4, 0, 4, []),
    ],
)
def test_greedy_tokens_and_the_number_of_calls(steps, length, block, counts):
    """Catches a confidence that leaves the mask's column out of its softmax, and a wrong share of steps or tokens."""
    model = small_model()
    tokens = llada.generate(model, PROMPT, None, steps, length, block, mask_id=MASK)
    assert model.calls == sum(map(len, counts))
    assert torch.equal(tokens, greedy_llada(model, PROMPT, counts, MASK))


@pytest.mark.parametrize("attention_mask", [None, torch.tensor([[1, 1, 1], [0, 1, 1], [0, 0, 1]])])
@pytest.mark.parametrize("scale", [0.0, 1.5])
def test_guidance_and_left_padding(attention_mask, scale):
    tokens = llada.generate(small_model(), PROMPT, attention_mask, 6, 12, 6, cfg_scale=scale, mask_id=MASK)
    assert torch.equal(tokens, greedy_llada(small_model(), PROMPT, [[2] * 3] * 2, MASK, attention_mask, scale))


@pytest.mark.parametrize(("ban", "put_last"), [(True, False), (False, True), (True, True)])
def test_the_eos_flags(ban, put_last):
    """Upstream also takes EOS and EOT out of every other token's softmax, which changes the order."""
    model = ContextModel(LLADA_VOCABULARY, [5, 6, 7, EOS, EOT], LLADA_MASK)
    tokens = llada.generate(model, PROMPT, None, 4, 8, 8, logits_eos_inf=ban, confidence_eos_eot_inf=put_last)
    banned, last = [EOS] * ban, [EOS, EOT] * put_last
    assert torch.equal(tokens, greedy_llada(model, PROMPT, [[2] * 4], LLADA_MASK, banned=banned, last=last))


@pytest.mark.parametrize("scale", [0.0, 1.5])
@pytest.mark.parametrize("banned", [[8, 9, 10, 11], [2, MASK]])
def test_excluded_columns_count_as_minus_infinity(banned, scale):
    """Catches a ban that lasts one step, and a banned column that stays in the softmax of the confidence."""
    tokens = llada.generate(small_model(), PROMPT, None, 6, 12, 6, cfg_scale=scale, mask_id=MASK, exclude=iter(banned))
    assert torch.equal(tokens, greedy_llada(small_model(), PROMPT, [[2] * 3] * 2, MASK, scale=scale, banned=banned))


def test_excluded_columns_beside_the_eos_flags():
    model, padded = ContextModel(LLADA_VOCABULARY, [5, 6, EOS, EOT, 126400], LLADA_MASK), range(126349, 126464)
    tokens = llada.generate(model, PROMPT, None, 4, 8, 8, 0, 0, "low_confidence", LLADA_MASK, 1, 1, exclude=padded)
    expected = greedy_llada(model, PROMPT, [[2] * 4], LLADA_MASK, banned=[EOS, *padded], last=[EOS, EOT])
    assert torch.equal(tokens, expected)


@pytest.mark.parametrize("numbers", [{"cfg_scale": -1}, {"cfg_scale": torch.tensor(0), "temperature": torch.zeros(1)}])
def test_a_negative_scale_is_no_guidance_and_numbers_may_be_tensors(numbers):
    tokens = llada.generate(small_model(), PROMPT, None, 3, 6, 6, mask_id=MASK, **numbers)
    assert torch.equal(tokens, greedy_llada(small_model(), PROMPT, [[2] * 3], MASK))


def test_only_the_ids_in_use_need_a_column():
    logits = torch.zeros(1, EOS + 1).index_fill(1, torch.tensor([3, EOS]), 1)
    logits[0, EOS] = 2
    assert llada.generate(Fixed(logits), no_prompt(1), None, 1, 1, 1, logits_eos_inf=True).tolist() == [[3]]


def test_eos_goes_last_at_a_temperature_too():
    logits = torch.full((2, LLADA_VOCABULARY), -math.inf)
    logits[0, EOS], logits[1, 3], logits[1, 4] = 0, math.log(0.6), math.log(0.4)
    model = Fixed(logits)
    tokens = llada.generate(model, no_prompt(4), None, 2, 2, 2, temperature=0.5, confidence_eos_eot_inf=True)
    assert (model.seen[1][:, 0] == LLADA_MASK).all() and (tokens[:, 0] == EOS).all()


@pytest.mark.parametrize(("round_to", "after_one_step"), [(None, [2, 0]), (torch.bfloat16, [0, 2])])
def test_bfloat16_confidence_ties_at_one_and_goes_leftmost(round_to, after_one_step):
    model = Fixed(torch.tensor([[7.0, 0.0], [30.0, 0.0]]))
    llada.generate(model, no_prompt(1), None, 2, 2, 2, mask_id=2, round_to=round_to)
    assert model.seen[1].tolist() == [after_one_step]


@pytest.mark.parametrize("remasking", ["low_confidence", "random"])
def test_the_law_at_a_temperature(remasking):
    """Tokens are tempered, and confidence is not. The mask, which is likeliest at position 0, is never drawn."""
    logits = torch.tensor([[0.2, 0.1, 0.7], [0.6, 0.25, 0.15]], dtype=torch.float64).log()
    model, tempered, raw = Fixed(logits), (logits[:, :2] / 0.5).softmax(1), logits[:, :2].exp()
    torch.manual_seed(0)
    llada.generate(model, no_prompt(4000), None, 2, 2, 2, 0.5, remasking=remasking, mask_id=2)
    left_first = (raw[0, :, None] >= raw[1]).double() if remasking == "low_confidence" else 0.5
    pairs, law = tempered[0, :, None] * tempered[1], torch.zeros(3, 3, dtype=torch.float64)
    law[:2, 2], law[2, :2] = (pairs * left_first).sum(1), (pairs * (1 - left_first)).sum(0)
    mk.testing.assert_law(model.seen[1], law)
    law[2, :2] = raw[1] / raw[1].sum() * law[2, :2].sum()
    with pytest.raises(AssertionError):  # The planted fault: no temperature.
        mk.testing.assert_law(model.seen[1], law)


def test_guidance_keeps_a_ban():
    model = Fixed(torch.tensor([[-math.inf, 0.0]]))
    assert llada.generate(model, no_prompt(1), None, 1, 1, 1, cfg_scale=1.0, mask_id=2).tolist() == [[1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"remasking": "best"}, "remasking must be 'low_confidence' or 'random'"),
        ({"prompt": torch.tensor([1, 2])}, r"prompt must be \[B, P\]"),
        ({"prompt": torch.tensor([[1, MASK]])}, "prompt holds the mask"),
        ({"attention_mask": torch.ones(3, 2)}, "attention_mask must have shape"),
        ({"logits_eos_inf": True}, "need LLaDA's ids"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"model": Fixed(torch.full((5, 12), math.nan))}, "holds NaN"),
        ({"model": Fixed(torch.zeros(4, 12))}, "the model's logits must have shape"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        llada.generate(**{"model": small_model(), "prompt": PROMPT, "gen_length": 2, "mask_id": MASK, **arguments})
