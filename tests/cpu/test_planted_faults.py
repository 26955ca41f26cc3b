"""The tests that run on the sanitized build catch each fault that faults.h plants in it."""

import re

import pytest
import torch

from tests.conformance import test_allowed_and_bias as allowed
from tests.conformance import test_choose_and_flip as choice
from tests.conformance import test_draws as draws
from tests.conformance import test_kernel_interface as interface
from tests.conformance import test_near_ties as near_ties
from tests.conformance import test_steps as steps
from tests.cpu import test_cpu as cpu
from tests.cpu import test_fused as fused
from tests.cpu import test_top_p as top_p
from tests.cpu.drivers import CSRC, HERE
from tests.cpu.out_of_process import Crash
from tests.rows import packed
from tests.targets import Target, problem_with

pytestmark = pytest.mark.toolchain

# With as many rows as the fast targets get, so that no fault hides behind one processor's lucky rounding.
SANITIZED = Target("cpu-sanitized")
HAIRS = [(1e-10,), (-1e-10,)]
NEAR_TIES = [(rank, torch.float32) for rank in near_ties.RANKS]

#: fault -> (a test, the arguments of some of its cases)
CRASHES = {
    "whole_vectors": (draws.test_every_tail_length, [("inverse_cdf", 257)]),
    "whole_words_of_flags": (allowed.test_allowed_at_every_ragged_end, [(packed, 321)]),
    "top_excluded": (cpu.test_an_excluded_id_that_is_the_largest_value, [()]),
    "top_penalised": (fused.test_penalties_on_the_largest_values, [()]),
    "exact_top": (fused.test_values_that_tie_as_floats, [("greedy",)]),
}
WRONG_RESULTS = {
    "weights_underflow": (cpu.test_rows_whose_doubt_is_subnormal_are_still_ranked, [("probability",)]),
    "refined_mass": (cpu.test_a_target_within_float32s_margin_is_settled_by_refining, [(0.0,), (2.0,)]),
    "counter_of_a_lead": (cpu.test_a_late_token_of_a_streamed_row_can_win_the_race, [(torch.float32,)]),
    "nan_in_a_stream": (cpu.test_nan_anywhere_in_a_streamed_row, [({"temperature": 0}, torch.float32)]),
    "negative_in_a_stream": (cpu.test_a_bad_weight_anywhere_in_a_streamed_row, [(torch.float32,)]),
    "aim_left_behind": (top_p.test_a_first_block_far_below_the_top, [()]),
    "crossing_inside": (top_p.test_a_row_that_misleads_the_sample, [()]),
    "margin_of_top_p": (top_p.test_a_share_within_float32s_margin_of_an_edge, [("keep",)]),
    "unsure_mass": (top_p.test_a_share_within_float32s_margin_of_an_edge, [("drop",)]),
    "unsure_before": (top_p.test_a_token_in_doubt_moves_the_others_edges, [("keep",)]),
    "unsure_after": (top_p.test_a_token_in_doubt_moves_the_others_edges, [("drop",)]),
    "rounding_of_a_difference": (top_p.test_a_target_near_an_edge_of_a_thin_nucleus, [()]),
    "mass_left_out": (top_p.test_the_faint_tail_of_a_steep_row_counts, [()]),
    "remainder_of_a_bias": (fused.test_masses_keep_to_the_error_bound, [("bias",)]),
    "remainder_of_a_double": (fused.test_masses_keep_to_the_error_bound, [("guidance",)]),
    "remainder_of_a_penalty": (fused.test_masses_keep_to_the_error_bound, [("penalty",)]),
    "remainder_in_a_moment": (fused.test_values_that_tie_as_floats, [("scored",)]),
    "ban_under_guidance": (fused.test_a_ban_holds_under_guidance, [()]),
    "penalties_behind": (fused.test_penalties_on_the_largest_values, [()]),
    "overflow_of_a_float": (fused.test_values_beyond_what_floats_can_do, [()]),
    "fused_range": (fused.test_values_beyond_what_floats_can_do, [()]),
    "exact_second": (fused.test_values_that_tie_as_floats, [("scored",)]),
    "exact_score": (fused.test_a_race_that_rounding_would_decide, [()]),
    "exact_cutoff": (fused.test_values_that_tie_as_floats, [("top 3",)]),
    "exact_tops_at_the_cutoff": (fused.test_values_that_tie_as_floats, [("top 3",)]),
    "top_rounded_down": (fused.test_values_that_tie_as_floats, [("top 3, then top-p",)]),
    "top_rounded_up": (fused.test_values_that_tie_as_floats, [("top 3",)]),
    "choice_index": (choice.test_choose, [(65, 40)]),
    "flip_sequence": (choice.test_flip_coins, [(choice.Remask.NEVER, 0.0, 37)]),
    "random_words": (interface.test_random_words, [()]),
    "float64_redo": (near_ties.test_a_count_that_cuts_through_near_ties, NEAR_TIES),
    "doubt_of_the_count": (steps.test_a_limit_a_hair_from_the_scores_is_decided_in_float64, HAIRS),
    "doubt_of_the_sum": (steps.test_a_limit_a_hair_from_the_scores_is_decided_in_float64, HAIRS),
    "doubt_above_the_cut": (near_ties.test_a_count_that_cuts_through_near_ties, NEAR_TIES),
    "doubt_below_the_cut": (near_ties.test_a_count_that_cuts_through_near_ties, NEAR_TIES),
    "ties_go_left": (steps.test_confidence_ties_and_near_ties_are_decided_in_float64, [()]),
}
FAULTS = CRASHES | WRONG_RESULTS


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
    crash = pytest.raises(Crash, match=r"buffer-overflow|runtime error")
    caught = crash if fault in CRASHES else pytest.raises(AssertionError)
    with driver.planted(fault), caught:
        run()
