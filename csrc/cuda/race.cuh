// The Gumbel race. A token's 16 lead bits give a lower bound on its E, and so a float32 upper bound on its score.
// Only tokens whose bound reaches the best score so far get their other bits and a float64 score.
#pragma once

#include "cuda/weigher.cuh"

namespace mdm::cuda {

// Bounds are in bits, with E in units of 2^-16. This undoes the unit, and covers every float32 rounding in a bound.
constexpr float kBoundOffset = 16 + 0x1p-14f;

class Noise {
 public:
  MDM_DEVICE Noise(const SamplingParams& params, const RowKeys& keys)
      : keys_(keys),
        params_(params),
        shift_(static_cast<float>(static_cast<int>(params.noise_floor * 0x1p16) - (1 << 23))) {}

  // For each token of a group, an integer that is at most 2^16 (E + floor): E is at least v, which is at least its
  // lead.
  MDM_DEVICE void least(int first, float (&result)[kGroup]) const {
    const Words w = keys_.words(kGumbelLead, (params_.first_token + first) / kGroup);
    const uint32_t words[] = {w.w0, w.w1, w.w2, w.w3};
#pragma unroll
    for (int k = 0; k < kGroup; ++k) {
      // The float 2^23 + lead. A conversion instruction would compete with the logarithm for its slow unit.
      result[k] = bit_cast<float>(__byte_perm(words[k / 2], 0x4b000000, k % 2 ? 0x7632 : 0x7610)) + shift_;
    }
  }

  // A positive bound for a token whose `least` is 0, from its next 16 bits, or 2^-53 if those are 0 as well.
  MDM_DEVICE float least_from_tail(int token) const {
    return fmaxf((keys_.words(kGumbelTail, params_.first_token + token).w0 >> 16) * 0x1p-16f, 0x1p-53f);
  }

  // -log(E + floor), given the token's `least`.
  MDM_DEVICE double gumbel(int token, float least) const {
    const uint32_t lead = bit_cast<uint32_t>(least - shift_) & 0xffff;
    return -log(keys_.exponential(params_.first_token + token, lead) + params_.noise_floor);
  }

 private:
  RowKeys keys_;
  const SamplingParams& params_;
  float shift_;
};

// gap(x) times rate is at least log2 of the weight of x, where `top` weighs 1.
template <bool kWeights>
struct Gaps {
  float base, rate, race_rate;

  // Logits are halved so that their difference cannot overflow. The margin on weights covers both logarithms' errors.
  MDM_DEVICE Gaps(float top, const Temperature& temperature)
      : base(kWeights ? approximate_log2_of_any(top) - 0x1p-13f : top / 2),
        rate(temperature.race_rate * (kWeights ? static_cast<float>(kLn2) : 2)),
        race_rate(temperature.race_rate) {}

  MDM_DEVICE float gap(float x) const { return kWeights ? approximate_log2_of_any(x) - base : fmaf(x, 0.5f, -base); }
  MDM_DEVICE float bound(float x, float least) const { return fmaf(gap(x), rate, -approximate_log2(least)); }

  // The same in two steps, of which only the first is paid for each token: the top comes off the largest result.
  // Rounding up keeps that a bound at any size of logit. It cannot truly pass 0, as a `least` that is not 0 is >= 1.
  MDM_DEVICE float unshifted_bound(float x, float least) const {
    return kWeights ? bound(x, least) : __fmaf_ru(x, race_rate, -approximate_log2(least));
  }
  MDM_DEVICE float shift(float unshifted, float top) const {
    return kWeights ? unshifted : fminf(__fmaf_ru(-top, race_rate, unshifted), 0);
  }
};

// The NaN of a token that has neither weight nor lead is ignored, here and below, by fmaxf and by comparisons.
MDM_DEVICE float bound_of(double log_weight, float least) {
  return fmaf(static_cast<float>(log_weight), static_cast<float>(kLog2E * (1 - 0x1p-20)), -approximate_log2(least));
}

template <bool kWeights>
MDM_DEVICE float lane_bound(const Tile<float>& tile, const Row& row, const Noise& noise, const Gaps<kWeights>& gaps,
                            float top) {
  float bound = -kInfinity;
  unsigned unbounded = 0;
  int start = 0, j = 0;
  tile.for_each_group([&](const float (&x)[kGroup], int first) {
    float least[kGroup], group = -kInfinity;
    noise.least(first, least);
#pragma unroll
    for (int k = 0; k < kGroup; ++k) group = fmaxf(group, gaps.unshifted_bound(x[k], least[k]));
    if (j == 0) start = first;
    if (group < kInfinity) {
      bound = fmaxf(bound, group);
    } else {
      unbounded = unbounded | 1u << j;  // Fault site: unbounded_groups
    }
    ++j;
  });
  bound = gaps.shift(bound, top);
  // A lead of 0 bounds nothing. Left at that, the decision would revisit one more tile for each 65,536 tokens.
  for (; unbounded; unbounded &= unbounded - 1) {
    const int first = start + lowest_bit(unbounded) * kStripe;
    float least[kGroup];
    noise.least(first, least);
#pragma unroll 1
    for (int token = first; token < min(first + kGroup, row.vocabulary()); ++token) {
      // What is stored may since have been banned or filtered out, which only loosens the bound.
      const float x = fminf(row.value<float>(token), top);
      bound = fmaxf(bound, gaps.bound(x, least[0] > 0 ? least[0] : noise.least_from_tail(token)));
#pragma unroll
      for (int k = 0; k + 1 < kGroup; ++k) least[k] = least[k + 1];
    }
  }
  return bound;
}

// An upper bound, in bits, on the best score in a tile, where its top weighs 1.
MDM_DEVICE float race_bound(const Tile<float>& tile, const Row& row, const Noise& noise, const Weigher<float>& weigher,
                            float top) {
  const float bound = weigher.weights ? lane_bound(tile, row, noise, Gaps<true>(top, weigher.temperature), top)
                                      : lane_bound(tile, row, noise, Gaps<false>(top, weigher.temperature), top);
  return team_max(bound) + kBoundOffset;
}

template <class AnyTile>
MDM_DEVICE float race_bound(const AnyTile& tile, const Row&, const Noise& noise, const Weigher<double>& weigher,
                            double top) {
  const double base = weigher.level(top);
  float bound = -kInfinity;
  tile.for_each_group([&](const double (&x)[kGroup], int first) {
    double log_weights[kGroup];
    float least[kGroup];
    weigher.log_ratios(x, base, log_weights);
    noise.least(first, least);
#pragma unroll
    for (int k = 0; k < kGroup; ++k) bound = fmaxf(bound, bound_of(log_weights[k], least[k]));
  });
  return team_max(bound) + kBoundOffset;
}

// The best token so far. Scores are float64, with the top of the row at a log weight of 0.
struct Leader {
  double score = -4;  // The top token beats this: E + floor is below 38.
  int token = kNoToken;

  MDM_DEVICE void meet(double other_score, int other_token) {
    if (other_score > score || (other_score == score && other_token < token)) score = other_score, token = other_token;
  }

  // Races one group from each lane. In each round every lane scores its most promising token, if that could lead.
  MDM_DEVICE void race(const double (&log_weights)[kGroup], int first, const Noise& noise, int width = kLanes) {
    float least[kGroup], bounds[kGroup];
    noise.least(first, least);
#pragma unroll
    for (int k = 0; k < kGroup; ++k) bounds[k] = bound_of(log_weights[k], least[k]) + kBoundOffset;
    while (true) {
      float highest = static_cast<float>(score * kLog2E), own_least = 0;
      double log_weight = 0;
      int chosen = -1;
#pragma unroll
      for (int k = 0; k < kGroup; ++k) {
        if (bounds[k] >= highest) highest = bounds[k], chosen = k, own_least = least[k], log_weight = log_weights[k];
      }
      if (!__any_sync(kAllLanes, chosen >= 0)) return;
      if (chosen >= 0) meet(log_weight + noise.gumbel(first + chosen, own_least), first + chosen);
#pragma unroll
      for (int k = 0; k < kGroup; ++k) bounds[k] = k == chosen ? -kInfinity : bounds[k];
      for (int step = width / 2; step > 0; step /= 2) {
        const double other_score = __shfl_xor_sync(kAllLanes, score, step);
        meet(other_score, __shfl_xor_sync(kAllLanes, token, step));
      }
    }
  }
};

}  // namespace mdm::cuda
