// Rows of at most 256 tokens, in one launch: a team of 1 to 32 lanes holds a row in registers, and works in float64.
// The teams of a warp keep in step, so one whose row is skipped or invalid goes through the motions on a stand-in.
#pragma once

#include "cuda/batch.cuh"
#include "cuda/keys.cuh"
#include "cuda/race.cuh"

namespace mdm::cuda {

constexpr int kPackedVocabulary = kStripe;
constexpr int kPackedThreads = 128, kPackedBlocks = 3;

MDM_INLINE int team_width(int vocabulary) {
  int width = 1;
  while (width * kGroup < vocabulary) width *= 2;
  return width;
}

class PackedRow {
 public:
  MDM_DEVICE PackedRow(const Draw& call, const Batch& batch, uint32_t n, bool live, int width)
      : call_(call),
        n_(n),
        width_(width),
        first_((lane() & (width - 1)) * kGroup),
        own_(live ? call.row_params(n) : RowParams{0, 0, 1, 0}),
        weigher_{live ? batch.temperature_of(call, n) : batch.temperature, call.params.weights} {
    double values[1][kGroup] = {};
    if (live) Row(call, n).read(first_, values);
    double own = values[0][0];
#pragma unroll
    for (int k = 1; k < kGroup; ++k) own = max_or_nan(own, values[0][k]);
    top_ = team_max(own < kInfinity ? own : kInfinity, width);
    valid_ = live && is_drawable(top_, call.params);
    if (!valid_) top_ = 1;
#pragma unroll
    for (int k = 0; k < kGroup; ++k) x_[k] = valid_ ? values[0][k] : first_ + k ? nothing(call.params) : top_;
  }

  MDM_DEVICE Result decide() {
    const SamplingParams& params = call_.params;
    const bool greedy = weigher_.temperature.greedy;
    int argmax = kNoToken;
#pragma unroll
    for (int k = kGroup - 1; k >= 0; --k) argmax = x_[k] == top_ ? first_ + k : argmax;
    argmax = team_min(argmax, width_);

    double weights[kGroup] = {}, kept[kGroup];
    const bool draws = !greedy && !call_.request.take_argmax;
    const bool inverting = !params.gumbel && __any_sync(kAllLanes, draws);
    if (inverting || !params.top_p.is(1)) weigher_.weigh_each(x_, weigher_.frame(top_), weights);
    const double cutoff = params.filtered() ? find_cutoff(weights) : -kInfinity;
#pragma unroll
    for (int k = 0; k < kGroup; ++k) {
      kept[k] = x_[k] < cutoff ? nothing(params) : x_[k];
      weights[k] = x_[k] < cutoff ? 0 : weights[k];
    }

    int token = argmax;
    if (params.gumbel) {
      weigher_.log_ratios(kept, weigher_.level(top_), weights);
      Leader leader;
      leader.race(weights, first_, Noise(params, valid_ ? call_.row_keys(n_) : RowKeys{}), width_);
      token = leader.token;
    } else if (inverting) {
      Crossing crossing;
      const double u = valid_ ? call_.uniform(n_) : 0;
      crossing.advance(weights, first_, u * total(weights), width_);
      token = crossing.index;
    }
    Result result{draws ? token : argmax};
    const Scores scores = call_.request.scores;
    if (scores != Scores::kNone) {
      const Measures measures = measure(scores == Scores::kRaw ? -kInfinity : cutoff, argmax, result.token);
      const bool is_point = scores == Scores::kProcessed && greedy;
      result.stats = (is_point ? Measures::of_point(argmax, top_, call_.given(n_)) : measures).stats();
      if (call_.request.cutoffs && valid_ && first_ == 0) call_.request.cutoffs[n_] = cutoff;
    }
    return valid_ ? result : Result{};
  }

 private:
  MDM_DEVICE double total(const double (&weights)[kGroup]) const {
    double sum = 0;
#pragma unroll
    for (int k = 0; k < kGroup; ++k) sum += weights[k];
    return team_sum(sum, width_);
  }

  // For each of this lane's tokens, the sum of `amounts` over the tokens with a larger value, or with ties as well.
  MDM_DEVICE void sum_above(const double (&amounts)[kGroup], bool with_ties, double (&sums)[kGroup]) const {
#pragma unroll
    for (int k = 0; k < kGroup; ++k) sums[k] = 0;
#pragma unroll 1
    for (int source = 0; source * kGroup < call_.rows.vocabulary; ++source) {
#pragma unroll
      for (int j = 0; j < kGroup; ++j) {
        const double value = __shfl_sync(kAllLanes, x_[j], source, width_);
        const double amount = __shfl_sync(kAllLanes, amounts[j], source, width_);
#pragma unroll
        for (int k = 0; k < kGroup; ++k) sums[k] += value > x_[k] || (with_ties && value == x_[k]) ? amount : 0;
      }
    }
  }

  // A token stays if fewer than top_k lie above it. Keys and counts are integers, as float64 is slow on most GPUs.
  MDM_DEVICE double top_k_cutoff() const {
    int64_t own[kGroup];
#pragma unroll
    for (int k = 0; k < kGroup; ++k) own[k] = key_of(x_[k]);
    int above[kGroup] = {};
#pragma unroll 1
    for (int source = 0; source * kGroup < call_.rows.vocabulary; ++source) {
#pragma unroll
      for (int j = 0; j < kGroup; ++j) {
        const int64_t key = __shfl_sync(kAllLanes, own[j], source, width_);
#pragma unroll
        for (int k = 0; k < kGroup; ++k) above[k] += key > own[k];
      }
    }
    int64_t least = key_of(top_);
#pragma unroll
    for (int k = 0; k < kGroup; ++k) least = above[k] < own_.top_k ? min(least, own[k]) : least;
    return value_of_key<double>(team_min(least, width_));
  }

  // A token stays if the mass above it leaves room. Tokens below `floor` have no mass.
  MDM_DEVICE double top_p_cutoff(const double (&weights)[kGroup], double floor) const {
    const bool drop = call_.params.drop_crossing;
    double amounts[kGroup], above[kGroup], least = top_;
#pragma unroll
    for (int k = 0; k < kGroup; ++k) amounts[k] = x_[k] >= floor ? weights[k] : 0;
    const double room = own_.top_p * total(amounts);
    sum_above(amounts, drop, above);
#pragma unroll
    for (int k = 0; k < kGroup; ++k) least = (drop ? above[k] <= room : above[k] < room) ? fmin(least, x_[k]) : least;
    return -team_max(-least, width_);
  }

  // Every team searches for a cutoff that any team needs.
  MDM_DEVICE double find_cutoff(const double (&weights)[kGroup]) const {
    const SamplingParams& params = call_.params;
    double cutoff = -kInfinity;
    const bool searches_top_k = __any_sync(kAllLanes, own_.top_k > 0);  // Fault site: teams_in_step
    if (searches_top_k) {
      const double least = top_k_cutoff();
      if (own_.top_k > 0) cutoff = least;
    }
    if (__any_sync(kAllLanes, own_.top_p < 1)) {
      const double least = top_p_cutoff(weights, params.top_p_first ? -kInfinity : cutoff);
      if (own_.top_p < 1) cutoff = fmax(cutoff, least);
    }
    if (own_.min_p == 0) return cutoff;
    return fmax(cutoff, min_p_cutoff(top_, own_.min_p, weigher_.temperature.value, params.weights));
  }

  MDM_DEVICE double value_of(int token) const {
    double value = -kInfinity;
#pragma unroll
    for (int k = 0; k < kGroup; ++k) value = first_ + k == token ? x_[k] : value;
    return team_max(value, width_);
  }

  MDM_DEVICE Measures measure(double cutoff, int argmax, int token) const {
    const Weigher<double> scored{scored_temperature(call_, weigher_.temperature), false};
    double others[kGroup], second = -kInfinity;
#pragma unroll
    for (int k = 0; k < kGroup; ++k) {
      others[k] = x_[k] < cutoff || first_ + k == argmax ? -kInfinity : x_[k];
      second = fmax(second, others[k]);
    }
    Sums rest{0, 0};
    scored.add<true>(others, top_, rest);
    Measures measures = {argmax, top_ / scored.temperature.value};
    measures.rest = team_sum(rest.mass, width_);
    measures.moment = team_sum(rest.spread, width_);
    measures.second_gap = scored.log_ratio(team_max(second, width_), top_);
    measures.token_gap = scored.log_ratio(value_of(token), top_);
    if (!call_.request.given) return measures;
    const int given = call_.given(n_);
    const double logit = value_of(given);
    if (given >= 0) measures.given_gap = logit < cutoff ? -kInfinity : scored.log_ratio(logit, top_);
    return measures;
  }

  const Draw& call_;
  const int64_t n_;
  const int width_, first_;
  const RowParams own_;
  const Weigher<double> weigher_;
  double x_[kGroup], top_;
  bool valid_;
};

__global__ void __launch_bounds__(kPackedThreads, kPackedBlocks) packed_kernel(const Draw call, const Batch batch) {
  const int width = team_width(call.rows.vocabulary), teams = kLanes / width;
  for (uint32_t base = warp_in_grid() * teams; base < batch.rows; base += warps_in_grid() * teams) {
    const uint32_t own = base + lane() / width, i = min(own, batch.rows - 1);
    const bool live = own == i && batch.wants(call, i);
    const bool any_live = __any_sync(kAllLanes, live);  // Fault site: any_live
    Result result;
    if (any_live) result = PackedRow(call, batch, i, live, width).decide();
    if (own == i && lane() % width == 0) result.write(call, i);
  }
}

}  // namespace mdm::cuda
