"""`Penalty`, as a function and as a term of fused rows."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mdm_kernels as mk
from mdm_kernels._core import sources
from mdm_kernels._core.kernels import Rows

TOKENS = torch.tensor([[-1, -100, 0, 1, 1, 1, 4], [3, 2, 2, 3, 4, 4, 4]])
GENERATED = (torch.arange(7) >= 3).expand(2, -1)
PENALTY = mk.Penalty(repetition=2, presence=1, frequency=0.25)
LOGITS = torch.tensor([4.0, -4, 4, -4]).double()
EXPECTED = [[2, -9.75, 4, -4], [4, -4, 2, -9.25]]


@pytest.mark.parametrize("sequences", [[1], [0, 1], [1, 0, 0]])
def test_each_penalty_counts_its_own_tokens_and_no_padding(sequences):
    sequence = torch.tensor(sequences)
    at = mk.At(sequence, sequence * 0, 0, TOKENS, GENERATED)
    assert PENALTY(LOGITS.repeat(len(sequences), 1), at).tolist() == [EXPECTED[n] for n in sequences]


def test_the_kernels_record_keeps_the_tokens_as_they_were_before_the_step():
    tokens = TOKENS.clone()
    rows = Rows(LOGITS.expand(14, -1), 2, torch.tensor([6, 7]), penalties=PENALTY.for_kernels(tokens, GENERATED))
    tokens.zero_()
    assert sources.read(rows, torch.arange(2)).tolist() == EXPECTED


def test_a_long_sequence_is_not_copied_for_each_row():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    length, vocabulary = 3000, 8
    tokens = torch.arange(length)[None] % vocabulary
    at = mk.At(torch.zeros(length, dtype=torch.int64), torch.arange(length), 0, tokens, tokens > 3)
    with Sizes():
        mk.Penalty(repetition=2, presence=1)(torch.ones(length, vocabulary), at)
    assert max(sizes) <= 2 * length * vocabulary
