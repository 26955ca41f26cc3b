// Vector exp and log: to float64 rounding, and a float32 exp with the error bound of docs/internals/exactness.md.
#pragma once

#include "cpu/reader.h"

namespace mdm::cpu {
namespace {

constexpr double kLog2E = 0x1.71547652b82fep+0, kLn2 = 0x1.62e42fefa39efp-1;
// ln 2 in two parts. The first ends in zeros, so that its product with an exponent is exact.
constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;

// exp of N vectors, for x <= 100. Exactly 1 at 0, and it underflows gradually: u = 0 must reach the smallest weight.
template <int N>
MDM_INLINE void exp64(const Doubles (&x)[N], Doubles (&result)[N]) {
  // Adding this rounds to an integer n, and leaves the exponent field of 2^(n + 200) in the low bits.
  constexpr double kRounder = 0x1.8p52 + 1023 + 200;
  // A Chebyshev fit of exp(r) for |r| <= 0.3466, from the highest power. It is off by less than 2^-55.
  constexpr double kFit[] = {0x1.af38a71a18cb9p-26,
                             0x1.2891834686c7ep-22,
                             0x1.71de0daf7a6ccp-19,
                             0x1.a019b90eefe8ep-16,
                             0x1.a01a01a7c3d59p-13,
                             0x1.6c16c1788b646p-10,
                             0x1.11111111109b4p-7,
                             0x1.5555555553d64p-5,
                             0x1.5555555555556p-3,
                             0x1.0000000000001p-1,
                             1,
                             1};
  Doubles r[N], power[N];
  for_batch<N>([&](int k) {
    const auto counts = x[k] > -746.0;
    const Doubles safe = counts ? x[k] : Doubles{};
    const Doubles rounded = multiply_add(safe, splat(kLog2E), splat(kRounder)), n = rounded - kRounder;
    r[k] = multiply_add(n, splat(-kLn2Low), multiply_add(n, splat(-kLn2High), safe));
    power[k] = counts ? Doubles(U64s(rounded) << 52) : Doubles{};
    result[k] = splat(kFit[0]);
  });
#pragma GCC unroll 11
  for (int term = 1; term <= 11; ++term)
    for_batch<N>([&](int k) { result[k] = multiply_add(result[k], r[k], splat(kFit[term])); });
  for_batch<N>([&](int k) { result[k] = result[k] * power[k] * 0x1p-200; });
}

MDM_INLINE Doubles exp64(Doubles x) {
  Doubles result[1];
  exp64({x}, result);
  return result[0];
}

// For finite x >= 0.
Doubles log64(Doubles x) {
  const auto subnormal = x < 0x1p-1022;
  const U64s bits = U64s(subnormal ? x * 0x1p60 : x);
  // x = m 2^e with m in [sqrt(1/2), sqrt(2)), and log m = 2 atanh(s).
  const U64s field = (bits + (0x3ff0000000000000 - 0x3fe6a09e667f3bcd)) >> 52;
  const Doubles m = Doubles(bits - ((field - 1023) << 52));
  const Doubles e = Doubles(field | 0x4330000000000000) - (subnormal ? splat(0x1p52 + 1083) : splat(0x1p52 + 1023));
  const Doubles s = (m - 1) / (m + 1), square = s * s;
  Doubles series = splat(2.0 / 21);
#pragma GCC unroll 10
  for (int power = 19; power > 0; power -= 2) series = multiply_add(series, square, splat(2.0 / power));
  const Doubles result = multiply_add(e, splat(kLn2High), multiply_add(e, splat(kLn2Low), s * series));
  return x > 0 ? result : splat(-kInfinity);
}

// Relative errors, in units of 2^-24: of one float32 weight, and of a block's sum of them.
constexpr double kWeightError = 5 * 0x1p-24, kMassError = 8 * 0x1p-24;
constexpr double kSumError = kMassError - kWeightError;
// Added to every margin, as a share of the whole mass. It covers float64 rounding and the floor on small weights.
constexpr double kRoundingMargin = 0x1p-33;

// A block is summed within kSumError: each run in pairs, which makes three roundings, and the runs in float64.
class RunSum {
 public:
  // Vector k of the run. They come in order.
  MDM_INLINE void add(int k, Floats x) { carry(k, k % 2 ? pair_ + x : x); }

  // The same for a product that is exact.
  MDM_INLINE void add(int k, Floats x, Floats y) { carry(k, k % 2 ? multiply_add(x, y, pair_) : x * y); }

  MDM_INLINE Floats value() const { return fours_[0] + fours_[1]; }

 private:
  Floats pair_ = {}, fours_[2] = {};

  MDM_INLINE void carry(int k, Floats pair) {
    pair_ = pair;
    if (k % 2) fours_[k / 4] = k % 4 == 1 ? pair : fours_[k / 4] + pair;
  }
};

// It comes after the loop over the runs, as widening would lengthen a chain of operations that is already its limit.
MDM_INLINE double sum_of_runs(const Floats (&runs)[kRuns]) {
  Doubles sum = add_halves(runs[0]);
  for (int run = 1; run < kRuns; ++run) sum += add_halves(runs[run]);
  return total(sum);
}

// exp(x / T) / 2^octave in float32, where 2^octave is the power of two nearest to exp(top / T).
//
// x - top is never formed, as its rounding error would grow with the gap. The integer part of x log2(e) / T is split
// off with a fused multiply-add instead, which leaves an error that is the same for every x.
class Exp32 {
 public:
  // The temperatures, and the values of |top| log2(e) / T, for which the bound holds.
  static constexpr double kMinTemperature = 0x1p-20, kMaxTemperature = 0x1p20, kMaxOctave = 0x1p16 - 128;
  // For a fused row. Its floats are then within 2e-4 T of the true values, wherever those have any weight.
  static constexpr double kMaxFusedOctave = 0x1p12;

  MDM_INLINE explicit Exp32(double temperature)
      : slope_(kLog2E / temperature),
        octave_size_(kLn2 * temperature),
        high_(splat(float(slope_))),
        low_(splat(float(slope_ - float(slope_)))) {}

  MDM_INLINE double octaves(double x) const { return __builtin_fabs(x * slope_); }

  // Returns the x at which a weight is 1.
  MDM_INLINE double aim_at(float top) {
    const double octave = top * slope_ + 0x1.8p52 - 0x1.8p52;
    rounder_ = splat(float(0x1.8p23 + 127 - octave));
    floor_ = splat(float((octave - 100) * octave_size_));
    return octave * octave_size_;
  }

  // Raises x to 100 octaves below the top, which keeps -inf out and every weight normal.
  MDM_INLINE Floats floored(Floats x) const { return larger(floor_, x); }

  MDM_INLINE Floats floored(Split x) const { return floored(x.value); }

  // Whether the floor leaves x as it is.
  MDM_INLINE auto above_floor(Floats x) const { return x > floor_; }
  MDM_INLINE auto above_floor(Split x) const { return x.value > floor_; }

  // The floored x less `top`.
  MDM_INLINE Floats distance(Floats x, float top) const { return floored(x) - top; }
  MDM_INLINE Floats distance(Split x, float top) const {
    return MDM_FAULT_SITE(remainder_in_a_moment, distance(x.value, top) + remainder(x));
  }

  // A weight as 2^r * power, with |r| <= 0.504.
  struct Reduced {
    Floats r, power;
  };

  MDM_INLINE Reduced reduce(Floats given) const {
    const Floats x = floored(given), rounded = fused(x, high_, rounder_);
    return {multiply_add(x, low_, fused(x, high_, rounder_ - rounded)), Floats(U32s(rounded) << 23)};
  }
  MDM_INLINE Reduced reduce(Split x) const {
    const Reduced nearest = reduce(x.value);
    return {multiply_add(remainder(x), high_, nearest.r), nearest.power};
  }
  MDM_INLINE Reduced reduce(Reduced x) const { return x; }

  // Calls use(k, series, power) for each of a batch of vectors read(k), whose weights are exactly series * power.
  template <class Read, class Use>
  MDM_INLINE void weigh(Read read, Use use) const {
    // A minimax fit of 2^r.
    constexpr float kSeries[] = {0x1.000000p+0f, 0x1.62e428p-1f, 0x1.ebf9b0p-3f,
                                 0x1.c6b80ep-5f, 0x1.3cf000p-7f, 0x1.5b89bap-10f};
    Reduced x[kBatch];
    Floats series[kBatch];
    for_batch([&](int k) { x[k] = reduce(read(k)); });
    for_batch([&](int k) { series[k] = splat(kSeries[5]); });
#pragma GCC unroll 5
    for (int power = 4; power >= 0; --power)
      for_batch([&](int k) { series[k] = multiply_add(series[k], x[k].r, splat(kSeries[power])); });
    for_batch([&](int k) { use(k, series[k], x[k].power); });
  }

 private:
  double slope_, octave_size_;
  Floats high_, low_, rounder_ = {}, floor_ = {};

  MDM_INLINE Floats remainder(Split x) const { return above_floor(x) ? x.remainder : Floats{}; }
};

// What a row's values mean in float64: logits or weights, at a temperature above 0.
class Tempering {
 public:
  MDM_INLINE Tempering(bool of_weights, double temperature)
      : of_weights(of_weights),
        linear(of_weights && temperature == 1),
        temperature(temperature),
        inverse(1 / temperature) {}

  const bool of_weights;
  const bool linear;  // Untempered weights, which are used as they are.
  const double temperature, inverse;

  MDM_INLINE bool has_inverse() const { return inverse > 0x1p-1000 && inverse < 0x1p1000; }

  // The same logarithm serves single values and vectors, or a tiny temperature would magnify their difference.
  MDM_INLINE double level(double x) const { return of_weights ? log64(splat(x))[0] : x; }

  // Log-weights, relative to the value whose level is given.
  MDM_INLINE double gap(double x, double top_level) const { return gaps(splat(x), top_level)[0]; }
  MDM_INLINE Doubles gaps(Doubles x, double top_level) const {
    Doubles difference = (of_weights ? log64(x) : x) - top_level;
    if (of_weights) difference = difference > 0 ? Doubles{} : difference;
    return has_inverse() ? difference * inverse : difference / temperature;
  }

  // Linear weights are scaled by a power of two, which rounds nothing, to keep their sum in range.
  static MDM_INLINE double scale(double top) { return top > 0x1p500 ? 0x1p-600 : top < 0x1p-500 ? 0x1p600 : 1; }

  // Calls use(i, log-weights, weights), relative to `top`, for the vector at each i. Not for linear weights.
  template <class Use>
  MDM_INLINE void for_each(const double* values, int count, double top, Use use) const {
    int i = 0;
    const auto batches = [&](auto& logs, auto& weights, auto log_weights) __attribute__((always_inline)) {
      constexpr int N = sizeof logs / sizeof logs[0];
      for (; i + (N - 1) * kLanes<double> < count; i += N * kLanes<double>) {
        for_batch<N>([&](int k) { logs[k] = log_weights(load(values + i + k * kLanes<double>)); });
        exp64(logs, weights);
        for_batch<N>([&](int k) { use(i + k * kLanes<double>, logs[k], weights[k]); });
      }
    };
    // The usual case has a loop of its own, as a call in it would empty the vector registers.
    Doubles many[2][kBatch], one[2][1];
    if (!of_weights && has_inverse())
      batches(many[0], many[1], [top, by = inverse](Doubles x) { return (x - top) * by; });
    const double top_level = level(top);
    batches(one[0], one[1], [&](Doubles x) { return gaps(x, top_level); });
  }

  // Writes the weights of whole vectors of values, relative to `top`.
  void weigh(const double* values, int count, double top, double* weights) const {
    if (!linear) return for_each(values, count, top, [&](int i, Doubles, Doubles w) { store(weights + i, w); });
    for (int i = 0; i < count; i += kLanes<double>) store(weights + i, load(values + i) * scale(top));
  }
};

}  // namespace
}  // namespace mdm::cpu
