"""dllm's sampler interface, against what its `MDLMSampler` computes, restated in plain float64."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch

from mdm_kernels.compat.dllm import MDLMSampler
from mdm_kernels.testing import assert_law
from tests.compat.oracles import ContextModel

MASK, EOS, BOS = 11, 1, 2
TOKENIZER = SimpleNamespace(mask_token_id=MASK, eos_token_id=EOS, bos_token_id=BOS)
PROMPTS = [[3, 4, 5], [6]]


@pytest.fixture
def sampler():
    return MDLMSampler(model=ContextModel(12, list(range(11)), MASK), tokenizer=TOKENIZER)


def greedy(model, ids, blocks, cfg_scale=0.0, cfg_keep_tokens=(), suppress_tokens=(), late=(), shift=False):
    """Every state of one sequence. A block is its positions, and the number that each of its steps reveals."""
    x = torch.tensor([ids])
    given = torch.tensor([[token not in (MASK, *cfg_keep_tokens) for token in ids]])
    states = [ids]
    for positions, counts in blocks:
        for count in counts:
            logits = model(x).logits[0].double()
            logits += cfg_scale * (logits - model(x.masked_fill(given, MASK)).logits[0].double())
            logits[:, list(suppress_tokens)] = -math.inf
            ranked = []
            for position in (position for position in positions if x[0, position] == MASK):
                row = logits[max(position - shift, 0)].clone()
                token = int(row[:MASK].argmax())
                row[list(late)] = -math.inf
                ranked.append((-float(row.softmax(0)[token]), position, token))
            for _, position, token in sorted(ranked)[:count]:
                x[0, position] = token
            states.append(x[0].tolist())
    return states


@pytest.mark.parametrize(
    ("options", "plain"),
    [
        ({}, {}),
        ({"cfg_scale": 2.0, "cfg_keep_tokens": [4]},) * 2,
        ({"suppress_tokens": [0, 7, 8]},) * 2,
        ({"begin_suppress_tokens": [0, 3, 7, 8]}, {"late": [0, 3, 7, 8]}),
        ({"right_shift_logits": True}, {"shift": True}),
    ],
)
def test_greedy_prompts_of_two_lengths_pass_through_the_same_states(sampler, options, plain):
    result = sampler.sample(PROMPTS, max_new_tokens=12, block_size=7, steps=5, return_dict=True, **options)
    for row, prompt in enumerate(PROMPTS):
        start = len(prompt)
        # Halves of 5 and of 3 both round down, as upstream's do in float32.
        blocks = [(range(start, start + 7), [2, 2, 3]), (range(start + 7, start + 12), [2, 1, 2])]
        states = greedy(sampler.model, prompt + [MASK] * 12, blocks, **plain)
        assert [state[row].tolist() for state in result.histories] == [one + [EOS] * (3 - start) for one in states]
    assert torch.equal(result.sequences, result.histories[-1])


@pytest.mark.parametrize("shift", [False, True])
def test_infill_counts_blocks_from_position_0_and_passes_over_those_with_no_mask(sampler, shift):
    ids = [MASK, 3, MASK, 4, 5, 6, MASK, MASK]
    given = torch.tensor(ids)
    tokens = sampler.infill([given], block_size=3, steps=6, right_shift_logits=shift)
    assert sampler.model.calls == 4
    assert tokens.tolist() == greedy(sampler.model, ids, [([0, 2], [1, 1]), ([6, 7], [1, 1])], shift=shift)[-1:]
    assert given.tolist() == ids


def revealed(result):
    return torch.stack([(state == MASK).sum(1) for state in result.histories]).diff(dim=0).neg()


def test_the_scheduler_sets_the_counts_and_empty_steps_cost_no_call(sampler):
    assert revealed(sampler.sample([[3]], max_new_tokens=3, steps=50, return_dict=True)).tolist() == [[1]] * 3
    sampler.scheduler = SimpleNamespace(reverse_mask_prob=lambda s, t: (s / t) ** 2)
    result = sampler.sample([[3]], max_length=17, max_new_tokens=None, steps=4, return_dict=True)
    assert revealed(result)[:, 0].tolist() == [7, 5, 3, 1]


def test_stochastic_counts_are_binomial(sampler):
    torch.manual_seed(0)
    result = sampler.sample([[3]] * 2000, max_new_tokens=3, steps=2, stochastic_transfer=True, return_dict=True)
    first = revealed(result)[0]
    assert_law(first, torch.tensor([0.0, 3, 3, 2]))  # A first step that reveals none is passed over.
    with pytest.raises(AssertionError):
        assert_law(first, torch.tensor([0.0, 1, 1, 1]))


def test_ids_that_come_last_keep_the_law_of_one_draw(sampler):
    late = [0, 3, 7, 8]
    logits = sampler.model(torch.tensor([[3, MASK, MASK]])).logits[0, 1:].double()
    chances = (logits[:, :MASK] / 1.5).softmax(1)

    def law_of_the_first_reveal(ranked_last):
        confidence = logits.index_fill(1, torch.tensor(ranked_last, dtype=torch.int64), -math.inf).softmax(1)
        law = torch.zeros(12, 12, dtype=torch.float64)
        for left, right in itertools.product(range(MASK), repeat=2):
            state = (left, MASK) if confidence[0, left] >= confidence[1, right] else (MASK, right)
            law[state] += chances[0, left] * chances[1, right]
        return law

    torch.manual_seed(0)
    options = {"max_new_tokens": 2, "temperature": 1.5, "begin_suppress_tokens": late, "return_dict": True}
    states = sampler.sample([[3]] * 10_000, **options).histories[1][:, 1:]
    assert_law(states, law_of_the_first_reveal(late))
    with pytest.raises(AssertionError):
        assert_law(states, law_of_the_first_reveal([]))


def test_keywords_override_a_config(sampler):
    fields = {"max_new_tokens": 5, "max_length": None, "block_size": 128, "steps": 128, "temperature": 0.0}
    fields |= {"remasking": "random", "stochastic_transfer": False, "cfg_scale": 0.0, "right_shift_logits": True}
    fields |= dict.fromkeys(["cfg_keep_tokens", "suppress_tokens", "begin_suppress_tokens"])
    config = SimpleNamespace(return_dict=True, **fields)
    tokens = sampler.sample(inputs=[[]], config=config, return_dict=False)
    assert tokens.shape == (1, 6)
    assert tokens[0, 0] == BOS
    assert MASK not in tokens


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([[3, MASK]], {}, "use infill"),
        ([], {}, "empty list"),
        (PROMPTS, {"step": 4}, "step is not a field"),
        (PROMPTS, {"config": SimpleNamespace(steps_per_block=2)}, "must be an MDLMSamplerConfig"),
        (PROMPTS, {"max_new_tokens": None, "max_length": 3}, "max_length"),
        (PROMPTS, {"steps": 0}, "steps"),
        (PROMPTS, {"block_size": 0}, "block_size"),
        (PROMPTS, {"remasking": "entropy"}, "remasking"),
        (PROMPTS, {"temperature": -1}, "temperature"),
    ],
)
def test_bad_input_is_named_before_any_model_call(sampler, inputs, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sampler.sample(inputs, **options)
    assert sampler.model.calls == 0
