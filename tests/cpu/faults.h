// What each MDM_FAULT_SITE in csrc/cpu becomes when PLANTED_FAULT names it, so that one build serves for them all.
// `right` is the site's own expression. test_planted_faults.py lists the test that catches each.
#pragma once

#include <cstdlib>
#include <cstring>

inline const char* const planted_fault = getenv("PLANTED_FAULT");

#define MDM_FAULT_SITE(name, right) \
  (planted_fault && strcmp(planted_fault, #name) == 0 ? (WRONG_##name(right)) : (right))

template <class Call>
Call with_the_first_seed_only(Call call) {
  call.keys.seed.rows_per_value = ~0u;
  return call;
}

#define WRONG_whole_vectors(right) (right) + (count % kStep ? kStep : 0)
#define WRONG_whole_words_of_flags(right) i < count
#define WRONG_weights_underflow(right) false
#define WRONG_refined_mass(right) rough[b]
#define WRONG_counter_of_a_lead(right) lane
#define WRONG_nan_in_a_stream(right) true
#define WRONG_negative_in_a_stream(right) true
#define WRONG_top_excluded(right) false

#define WRONG_aim_left_behind(right) false
#define WRONG_crossing_inside(right) true
#define WRONG_margin_of_top_p(right) true
#define WRONG_unsure_mass(right) 0
#define WRONG_unsure_before(right) false
#define WRONG_unsure_after(right) false
#define WRONG_rounding_of_a_difference(right) kept[b]
#define WRONG_mass_left_out(right) 0

#define WRONG_remainder_of_a_bias(right) 0 * sum
#define WRONG_remainder_of_a_double(right) 0 * exact
#define WRONG_remainder_of_a_penalty(right) 0
#define WRONG_remainder_in_a_moment(right) distance(x.value, top)
#define WRONG_ban_under_guidance(right) sum
#define WRONG_penalties_behind(right) false
#define WRONG_top_penalised(right) false
#define WRONG_overflow_of_a_float(right) false
#define WRONG_fused_range(right) false
#define WRONG_exact_top(right) false
#define WRONG_exact_second(right) false
#define WRONG_exact_score(right) false
#define WRONG_exact_cutoff(right) false
#define WRONG_exact_tops_at_the_cutoff(right) false
#define WRONG_top_rounded_down(right) least
#define WRONG_top_rounded_up(right) least

#define WRONG_choice_index(right) 0
#define WRONG_flip_sequence(right) 0
#define WRONG_random_words(right) with_the_first_seed_only(right)

#define WRONG_float64_redo(right) false
#define WRONG_doubt_of_the_count(right) 0
#define WRONG_doubt_of_the_sum(right) false
#define WRONG_doubt_above_the_cut(right) false
#define WRONG_doubt_below_the_cut(right) false
#define WRONG_ties_go_left(right) a.entry > b.entry
