// Turns values into weights, in float64, or in float32 with the error bounds of docs/internals/cuda.md.
//
// A weight is taken in a *frame*: a scale, chosen from a nearby top value, that keeps it in range. So a tile can be
// summed before the top of its row is known, and a tile far below that top keeps its relative accuracy.
#pragma once

#include "cuda/tile.cuh"

namespace mdm::cuda {

constexpr double kLog2E = 1.4426950408889634, kLn2 = 0.6931471805599453;

// The relative error of the float32 sum of a tile, and of one weight that is taken in its own frame.
constexpr double kSumError = 15 * 0x1p-24;
constexpr double kWeightError = 6 * 0x1p-24;
// Covers underflow and float64 rounding, as a share of a row's mass.
constexpr double kErrorFloor = 0x1p-36;

// What the kernels need of a temperature.
struct Temperature {
  double value;        // 1 if greedy.
  double boost, rate;  // Their product is 1 / value, which may itself overflow.
  float high, low;     // Their sum is log2(e) / value, if `fits_float`.
  float race_rate;     // A little less than log2(e) / value.
  bool greedy, fits_float;

  static MDM_INLINE Temperature of(double given) {
    Temperature t;
    t.greedy = given == 0;
    t.value = t.greedy ? 1 : given;
    t.boost = t.value < 0x1p-900 ? 0x1p200 : 1;
    t.rate = 1 / (t.value * t.boost);
    const double wanted = kLog2E * t.rate, binary = fmin(fmax(wanted, 0x1p-60), 0x1p60);
    t.fits_float = binary == wanted;
    // Both parts are positive, or a logit of -inf would give NaN.
    t.high = static_cast<float>(bit_cast<double>(bit_cast<uint64_t>(binary) >> 29 << 29));
    t.low = static_cast<float>(fmax(binary - t.high, binary * 0x1p-50));
    t.race_rate = static_cast<float>(fmin(wanted, 0x1p100) * (1 - 0x1p-20));
    return t;
  }
};

// A tile's sum of w, and of w log w, in the frame of its top.
struct Sums {
  double mass, spread;
};

// In pairs, so that each weight passes through 3 roundings and not 7.
MDM_DEVICE float pairwise_sum(const float (&w)[kGroup]) {
  return ((w[0] + w[1]) + (w[2] + w[3])) + ((w[4] + w[5]) + (w[6] + w[7]));
}

// The sum of 2^r over a group, where r = exponent(x). With kSpread it also adds up r 2^r.
template <bool kSpread, class Real, class Exponent>
MDM_DEVICE float sum_powers(const Real (&x)[kGroup], Exponent exponent, float& spread) {
  float w[kGroup], group_spread = 0;
#pragma unroll
  for (int k = 0; k < kGroup; ++k) {
    const float r = exponent(x[k]);
    w[k] = approximate_exp2(r);
    if (kSpread) group_spread = fmaf(w[k], fmaxf(r, -256.0f), group_spread);  // Not 0 times -inf.
  }
  spread += group_spread;
  return pairwise_sum(w);
}

// 2^exponent, or 0 where that would be subnormal.
MDM_DEVICE double power_of_two(int exponent) {
  return bit_cast<double>(static_cast<uint64_t>(max(exponent + 1023, 0)) << 52);
}

// Adds up the lanes' sums of 2^r and of r 2^r, where this lane's weights are 2^(r + shift) in the tile's frame.
template <bool kSpread>
MDM_DEVICE Sums sum_lanes(const float (&masses)[kStripes], float spread, int shift) {
  const float mass = (masses[0] + masses[1]) + (masses[2] + masses[3]);
  const double factor = power_of_two(shift);
  if (kSpread) spread = team_sum(static_cast<float>(factor) * fmaf(shift, mass, spread));
  return {team_sum(factor * mass), spread * kLn2};
}

template <class Real>
struct Weigher;

// The frame is the level of the top or, for weights that are used as they are, a power of two.
template <>
struct Weigher<double> {
  Temperature temperature;
  bool weights;

  MDM_DEVICE bool untempered() const { return weights && temperature.value == 1; }
  // Whether the bound on a held tile's sums holds.
  MDM_DEVICE bool covers(double) const { return temperature.fits_float; }
  MDM_DEVICE double level(double x) const { return weights ? log(x) : x; }
  MDM_DEVICE double log_ratio(double level, double base) const {
    return (level - base) * temperature.boost * temperature.rate;
  }

  MDM_DEVICE double frame(double top) const {
    if (!untempered()) return level(top);
    return top > 0x1p500 ? 0x1p-600 : top < 0x1p-500 ? 0x1p600 : 1;
  }

  // The factor that takes a weight from one frame to a higher one.
  MDM_DEVICE double rescale(double from, double to) const {
    return untempered() ? to / from : exp(log_ratio(from, to));
  }

  // For logits: the log of the factor that takes a weight from a frame to where the value `top` weighs 1.
  MDM_DEVICE double log_rescale(double from, double top) const { return log_ratio(from, top); }

  MDM_DEVICE void log_ratios(const double (&x)[kGroup], double base, double (&result)[kGroup]) const {
#pragma unroll
    for (int k = 0; k < kGroup; ++k) result[k] = x[k];
    if (weights) {
      // Rotating through the registers keeps this a loop. Eight logarithms at each use would double the code.
#pragma unroll 1
      for (int turn = 0; turn < kGroup; ++turn) {
        const double logarithm = log(result[0]);
#pragma unroll
        for (int k = 0; k + 1 < kGroup; ++k) result[k] = result[k + 1];
        result[kGroup - 1] = logarithm;
      }
    }
#pragma unroll
    for (int k = 0; k < kGroup; ++k) result[k] = log_ratio(result[k], base);
  }

  MDM_DEVICE double weight(double x, double frame) const {
    return untempered() ? x * frame : exp(log_ratio(level(x), frame));
  }

  MDM_DEVICE void weigh_each(const double (&x)[kGroup], double frame, double (&w)[kGroup]) const {
    if (untempered()) {
#pragma unroll
      for (int k = 0; k < kGroup; ++k) w[k] = x[k] * frame;
    } else {
      log_ratios(x, frame, w);
#pragma unroll
      for (int k = 0; k < kGroup; ++k) w[k] = exp(w[k]);
    }
  }

  MDM_DEVICE void weigh(const double (&x)[kGroup], double, double top, double (&w)[kGroup]) const {
    weigh_each(x, frame(top), w);
  }

  template <bool kSpread>
  MDM_DEVICE void add(const double (&x)[kGroup], double frame, Sums& sums) const {
    double w[kGroup];
    weigh_each(x, frame, w);
#pragma unroll
    for (int k = 0; k < kGroup; ++k) {
      sums.mass += w[k];
      if (kSpread && w[k] > 0) sums.spread += w[k] * log_ratio(x[k], frame);
    }
  }

  // A held tile of logits is summed in float32, to within kSumError. Each lane adds whole octaves to bring its own top
  // near 0, and only then rounds an exponent. So the error does not depend on what cancelled in a fused row.
  template <bool kSpread>
  MDM_DEVICE Sums sums(const HeldTile<double>& tile, double lane_top, double top) const {
    const double rate = kLog2E * temperature.rate;
    const int octaves = static_cast<int>(fmin((top - lane_top) * rate + 0.5, 2048.0));
    const auto exponent = [&](double x) {
      return static_cast<float>(fma(x - top, rate, static_cast<double>(octaves)));
    };
    float masses[kStripes], spread = 0;
    int j = 0;
    tile.for_each_group(
        [&](const double (&x)[kGroup], int) { masses[j++] = sum_powers<kSpread>(x, exponent, spread); });
    return sum_lanes<kSpread>(masses, spread, -octaves);
  }

  // `sums` of a tile that holds nothing but its top.
  MDM_DEVICE Sums sums_of_top(double) const { return {1, 0}; }

  // A lazy tile is summed in float64.
  template <bool kSpread>
  MDM_DEVICE Sums sums(const LazyTile<double>& tile, double, double top) const {
    const double own = frame(top);
    Sums lane_sums{0, 0};
    tile.for_each_group([&](const double (&x)[kGroup], int) { add<kSpread>(x, own, lane_sums); });
    return {team_sum(lane_sums.mass), kSpread ? team_sum(lane_sums.spread) : 0};
  }
};

// The frame is an integer n, in which a logit x weighs 2^(x c - n), with c = log2(e) / T. So frames differ by exact
// powers of two. Each lane has its own, which keeps x c - n, and so its rounding error, small for the weights that
// matter. Weights are used as they are, in frame 0.
template <>
struct Weigher<float> {
  static constexpr float kFrameLimit = 0x1p18f;

  Temperature temperature;
  bool weights;

  // Whether the bounds hold in a row with this top. The weight of what lies 2,048 below it is 0 in float64 too.
  MDM_DEVICE bool covers(float top) const {
    if (weights) return temperature.value == 1;
    return temperature.fits_float && fabsf(top * temperature.high) < kFrameLimit - 2048;
  }

  MDM_DEVICE int frame(float top) const {
    return weights ? 0 : __float2int_rn(fminf(fmaxf(top * temperature.high, -kFrameLimit), kFrameLimit));
  }

  MDM_DEVICE double rescale(int from, int to) const { return power_of_two(from - to); }

  MDM_DEVICE double log_rescale(int from, double top) const { return from * kLn2 - top * temperature.rate; }

  MDM_DEVICE float exponent(float x, float frame) const {
    return fmaf(x, temperature.low, fmaf(x, temperature.high, -frame));
  }

  // The very weights that `sums` added up, in the frame of `top`.
  MDM_DEVICE void weigh(const float (&x)[kGroup], float lane_top, float top, double (&w)[kGroup]) const {
    const int own = frame(lane_top);
    const double factor = rescale(own, frame(top));
#pragma unroll
    for (int k = 0; k < kGroup; ++k) w[k] = factor * (weights ? x[k] : approximate_exp2(exponent(x[k], own)));
  }

  // To within kWeightError, for sums over any subset of a row.
  MDM_DEVICE float weight(float x, int row_frame) const {
    // Adding this rounds to an integer, which lands in the low bits. Conversions would compete with exp2 for its unit.
    constexpr float kRounder = 0x1.8p23f;
    const float rounded = fmaxf(fmaf(x, temperature.high, kRounder), kRounder + (row_frame - 127));
    const float power = bit_cast<float>((bit_cast<uint32_t>(rounded) + 127 - row_frame) << 23);
    return weights ? x : power * approximate_exp2(exponent(x, rounded - kRounder));
  }

  MDM_DEVICE void weigh_each(const float (&x)[kGroup], int row_frame, double (&w)[kGroup]) const {
#pragma unroll
    for (int k = 0; k < kGroup; ++k) w[k] = weight(x[k], row_frame);
  }

  // `sums` of a tile that holds nothing but its top.
  MDM_DEVICE Sums sums_of_top(float top) const {
    const float r = exponent(top, frame(top)), w = weights ? top : approximate_exp2(r);
    return {w, w * r * kLn2};
  }

  template <bool kSpread>
  MDM_DEVICE Sums sums(const Tile<float>& tile, float lane_top, float top) const {
    const int own = frame(lane_top), common = frame(top);
    float masses[kStripes], spread = 0;
    int j = 0;
    if (!kSpread && weights) {
      tile.for_each_group([&](const float (&x)[kGroup], int) { masses[j++] = pairwise_sum(x); });
    } else {
      const auto in_frame = [&](float x) { return exponent(x, own); };
      tile.for_each_group(
          [&](const float (&x)[kGroup], int) { masses[j++] = sum_powers<kSpread>(x, in_frame, spread); });
    }
    return sum_lanes<kSpread>(masses, spread, own - common);
  }
};

}  // namespace mdm::cuda
