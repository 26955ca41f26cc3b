"""The tests that run on the sanitized build catch each fault that faults.h plants in it."""

import re

import pytest
import torch

from tests.conformance import test_allowed_and_bias as allowed
from tests.conformance import test_choose_and_toss as choice
from tests.conformance import test_draws as draws
from tests.conformance import test_kernel_interface as interface
from tests.conformance import test_near_ties as near_ties
from tests.conformance import test_steps as steps
from tests.cpu import test_cpu as cpu
from tests.cpu.out_of_process import CSRC, HERE, Crash
from tests.rows import packed
from tests.targets import Target, problem_with

pytestmark = pytest.mark.toolchain

# With as many rows as the fast targets get, so that no fault hides behind one processor's lucky rounding.
SANITIZED = Target("cpu-sanitized")
HAIRS = [(1e-10,), (-1e-10,)]
NEAR_TIES = [(rank, torch.float32) for rank in near_ties.RANKS]

#: fault -> (a test, the arguments of some of its cases)
BAD_READS = {
    "whole_vectors": (draws.test_every_tail_length, [("inverse_cdf", 257)]),
    "whole_words_of_flags": (allowed.test_allowed_at_every_ragged_end, [(packed, 321)]),
}
WRONG_RESULTS = {
    "weights_underflow": (cpu.test_rows_whose_doubt_is_subnormal_are_still_ranked, [("probability",)]),
    "refined_mass": (cpu.test_a_target_within_float32s_margin_is_settled_by_refining, [(0.0,), (2.0,)]),
    "counter_of_a_lead": (cpu.test_a_late_token_of_a_streamed_row_can_win_the_race, [(torch.float32,)]),
    "nan_in_a_stream": (cpu.test_nan_anywhere_in_a_streamed_row, [({"temperature": 0}, torch.float32)]),
    "aim_left_behind": (cpu.test_top_p_with_a_first_block_far_below_the_top, [()]),
    "choice_index": (choice.test_choose, [(65, 40)]),
    "toss_sequence": (choice.test_toss, [(choice.Remask.NEVER, 0.0, 37)]),
    "random_words": (interface.test_random_words, [()]),
    "float64_redo": (near_ties.test_a_count_that_cuts_through_near_ties, NEAR_TIES),
    "doubt_of_the_count": (steps.test_a_limit_a_hair_from_the_scores_is_decided_in_float64, HAIRS),
    "doubt_of_the_sum": (steps.test_a_limit_a_hair_from_the_scores_is_decided_in_float64, HAIRS),
    "doubt_above_the_cut": (near_ties.test_a_count_that_cuts_through_near_ties, NEAR_TIES),
    "doubt_below_the_cut": (near_ties.test_a_count_that_cuts_through_near_ties, NEAR_TIES),
    "ties_go_left": (steps.test_confidence_ties_and_near_ties_are_decided_in_float64, [()]),
}
FAULTS = BAD_READS | WRONG_RESULTS


def test_each_site_has_a_fault_and_a_test():
    source = "".join(path.read_text() for path in (CSRC / "cpu").iterdir())
    assert sorted(re.findall(r"(?<!#define )MDM_FAULT_SITE\((\w+),", source)) == sorted(FAULTS)
    assert sorted(re.findall(r"#define WRONG_(\w+)", (HERE / "faults.h").read_text())) == sorted(FAULTS)


@pytest.fixture(scope="module")
def driver():
    if problem := problem_with(SANITIZED):
        pytest.skip(problem)
    return SANITIZED.kernels


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(driver, fault):
    test, cases = FAULTS[fault]

    def run():
        for case in cases:
            test(SANITIZED, *case)

    run()
    caught = pytest.raises(Crash, match="heap-buffer-overflow") if fault in BAD_READS else pytest.raises(AssertionError)
    with driver.planted(fault), caught:
        run()
