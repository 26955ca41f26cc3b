// The pass over an automaton, for one sequence at a time: backwards for the mass that each state can still reach, and
// then forwards for a path and for the marginals.
//
// Masses are kept as logarithms, so none underflows at any length or temperature. An exp for each edge would be most of
// the time, so a position's arcs are summed as plain products, scaled by the largest weight and the largest mass. Only
// a state that falls far below that scale is summed again from logarithms.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/arcs.h"
#include "cpu/job.h"

namespace mdm::cpu {

class Walker {
 public:
  // `longest` is the largest `span` of the call.
  Walker(const Walking& call, const Arcs& arcs, Kernels kernels, int64_t longest)
      : call_(call),
        kernels_(kernels),
        walk_(call.walk),
        edges_(call.automaton),
        arcs_(arcs),
        states_(call.states),
        log_masses_((longest + 2) * states_),
        weights_(arcs.label_count()),
        flows_(arcs.label_count()),
        masses_(states_),
        sums_(states_),
        factors_(states_),
        chances_(states_),
        next_chances_(states_) {}

  // The first position of a sequence that is neither pinned nor skipped, or its end.
  static int64_t first_drawn(const Walking& call, int64_t sequence) {
    int64_t position = 0;
    while (position < call.walk.ends[sequence] && call.walk.rows[sequence * call.length + position] < 0) ++position;
    return position;
  }

  static int64_t span(const Walking& call, int64_t sequence) {
    return call.walk.ends[sequence] - first_drawn(call, sequence);
  }

  void run(int64_t sequence) {
    rows_ = walk_.rows + sequence * call_.length;
    pinned_ = walk_.pinned + sequence * call_.length;
    first_ = first_drawn(call_, sequence);
    const int64_t end = walk_.ends[sequence];
    const bool greedy = walk_.greedy[sequence];
    call_.log_z[sequence] = -INFINITY;
    int state = 0;
    for (int64_t position = 0; position < first_ && state >= 0; ++position) state = follow(state, position);
    if (state < 0) return;

    find_possible(end);
    for (int64_t position = end - 1; position >= first_; --position)
      step_back(position, greedy, before(position + 1), before(position));
    call_.log_z[sequence] = before(first_)[state];
    if (!walk_.uniforms || before(first_)[state] == -INFINITY) return;
    draw_path(state, end, greedy);
    if (!greedy) find_marginals(state, end);
  }

 private:
  // A scaled sum of at least this has lost under 1e-170 of itself to underflow.
  static constexpr double kLeastSum = 1e-130;

  const Walking& call_;
  const Kernels kernels_;
  const Walk& walk_;
  const Automaton& edges_;
  const Arcs& arcs_;
  const int states_;
  std::vector<double> log_masses_;               // [position, state].
  std::vector<double> weights_, flows_;          // Of each label, at one position and scaled.
  std::vector<double> masses_, sums_, factors_;  // The same of each state.
  std::vector<double> chances_, next_chances_;   // Of each state, given that the automaton accepts.
  const int64_t *rows_ = nullptr, *pinned_ = nullptr;
  int64_t first_ = 0;

  double* before(int64_t position) { return log_masses_.data() + (position - first_) * states_; }
  const double* log_weights(int64_t position) const { return walk_.weights + rows_[position] * call_.classes; }

  // The state after a position that has no row, or -1.
  int follow(int state, int64_t position) const {
    if (pinned_[position] < 0) return state;
    const int32_t* const end = edges_.classes + edges_.starts[state + 1];
    const int32_t* const found = std::lower_bound(edges_.classes + edges_.starts[state], end, pinned_[position]);
    return found < end && *found == pinned_[position] ? edges_.targets[found - edges_.classes] : -1;
  }

  double score(int edge, const double* weights, const double* after) const {
    return weights[edges_.classes[edge]] + after[edges_.targets[edge]];
  }

  double best_score(int state, const double* weights, const double* after) const {
    double best = -INFINITY;
    for (int edge = edges_.starts[state]; edge < edges_.starts[state + 1]; ++edge)
      best = std::max(best, score(edge, weights, after));
    return best;
  }

  double log_sum(int state, const double* weights, const double* after) const {
    const double best = best_score(state, weights, after);
    if (best == -INFINITY) return best;
    double sum = 0;
    for (int edge = edges_.starts[state]; edge < edges_.starts[state + 1]; ++edge)
      sum += std::exp(score(edge, weights, after) - best);
    return best + std::log(sum);
  }

  // Returns the log of the scale.
  double scale_down(const double* logs, int count, double* scaled) const {
    const double top = kernels_.highest(logs, count);
    kernels_.exps(logs, count, top, scaled);
    return top;
  }

  // Fills `weights_`, and `masses_` with those after the position. Returns the log of their products' scale.
  double scale_down(int64_t position, const double* after) {
    const double of_weights = scale_down(log_weights(position), call_.classes, weights_.data());
    arcs_.sum_sets(weights_.data());
    return of_weights + scale_down(after, states_, masses_.data());
  }

  void step_back(int64_t position, bool takes_best, const double* after, double* logs) {
    if (rows_[position] < 0) {
      for (int state = 0; state < states_; ++state) {
        const int target = follow(state, position);
        logs[state] = target < 0 ? -INFINITY : after[target];
      }
    } else if (takes_best) {
      for (int state = 0; state < states_; ++state) logs[state] = best_score(state, log_weights(position), after);
    } else {
      const double scale = scale_down(position, after);
      std::fill(sums_.begin(), sums_.end(), 0.0);
      for (const Arcs::Arc& arc : arcs_.all) sums_[arc.origin] += weights_[arc.label] * masses_[arc.target];
      kernels_.logs(sums_.data(), states_, logs);
      for (int state = 0; state < states_; ++state)
        logs[state] = sums_[state] >= kLeastSum ? scale + logs[state] : log_sum(state, log_weights(position), after);
    }
  }

  // Over the positions from `end` on. A run of equal rows soon changes nothing more, so a long tail costs little.
  void find_possible(int64_t end) {
    double *const possible = before(end), *const spare = before(end + 1);
    for (int state = 0; state < states_; ++state) possible[state] = edges_.accepting[state] ? 0 : -INFINITY;
    int64_t settled_row = -1;
    for (int64_t position = call_.length - 1; position >= end; --position) {
      if (rows_[position] < 0 ? pinned_[position] < 0 : rows_[position] == settled_row) continue;
      step_back(position, true, possible, spare);
      settled_row = std::equal(spare, spare + states_, possible) ? rows_[position] : -1;
      std::copy(spare, spare + states_, possible);
    }
  }

  // A tie goes to the lowest class. If rounding leaves the sum short, the last possible edge is taken.
  int choose_edge(int state, int64_t position, bool greedy) {
    const double *const weights = log_weights(position), *const after = before(position + 1);
    const double best = best_score(state, weights, after);
    const int first = edges_.starts[state], count = edges_.starts[state + 1] - first;
    for (int i = 0; i < count; ++i) weights_[i] = score(first + i, weights, after);
    if (greedy) return first + (std::find(weights_.begin(), weights_.end(), best) - weights_.begin());
    kernels_.exps(weights_.data(), count, best, weights_.data());
    const double total = std::accumulate(weights_.begin(), weights_.begin() + count, 0.0);
    const double target = walk_.uniforms[rows_[position]] * total;
    int chosen = 0;
    double sum = 0;
    for (int i = 0; i < count && sum <= target; ++i) {
      if (weights_[i] > 0) chosen = i;
      sum += weights_[i];
    }
    return first + chosen;
  }

  void draw_path(int state, int64_t end, bool greedy) {
    for (int64_t position = first_; position < end; ++position) {
      if (rows_[position] < 0) {
        state = follow(state, position);
        continue;
      }
      const int edge = choose_edge(state, position, greedy);
      call_.path[rows_[position]] = edges_.classes[edge];
      state = edges_.targets[edge];
    }
  }

  // Shares each state's chance out among its edges.
  void spread(int64_t position) {
    const double *const weights = log_weights(position), *const logs = before(position),
                        *const after = before(position + 1);
    const double scale = scale_down(position, after);
    kernels_.exps(logs, states_, scale, sums_.data());
    double* const marginals = call_.marginals + rows_[position] * call_.classes;
    for (int state = 0; state < states_; ++state) {
      const bool is_scaled = sums_[state] >= kLeastSum;
      factors_[state] = is_scaled ? chances_[state] / sums_[state] : 0;
      if (is_scaled || chances_[state] == 0) continue;
      for (int edge = edges_.starts[state]; edge < edges_.starts[state + 1]; ++edge) {
        const double chance = chances_[state] * std::exp(score(edge, weights, after) - logs[state]);
        marginals[edges_.classes[edge]] += chance;
        next_chances_[edges_.targets[edge]] += chance;
      }
    }
    std::fill(flows_.begin(), flows_.end(), 0.0);
    for (const Arcs::Arc& arc : arcs_.all) {
      const double flow = factors_[arc.origin] * masses_[arc.target];  // For each unit of weight.
      flows_[arc.label] += flow;
      next_chances_[arc.target] += flow * weights_[arc.label];
    }
    arcs_.pass_to_classes(flows_.data());
    for (int c = 0; c < call_.classes; ++c) marginals[c] += flows_[c] * weights_[c];
  }

  void find_marginals(int start, int64_t end) {
    std::fill(chances_.begin(), chances_.end(), 0.0);
    chances_[start] = 1;
    for (int64_t position = first_; position < end; ++position) {
      std::fill(next_chances_.begin(), next_chances_.end(), 0.0);
      if (rows_[position] >= 0) {
        spread(position);
      } else {
        for (int state = 0; state < states_; ++state)
          if (chances_[state] > 0) next_chances_[follow(state, position)] += chances_[state];
      }
      chances_.swap(next_chances_);
    }
  }
};

}  // namespace mdm::cpu
