// The total weight of each block of a row: what the inverse CDF searches, and what the scores are made from.
#pragma once

#include "cpu/exponential.h"
#include "cpu/row.h"

namespace mdm::cpu {
namespace {

// A whole row with its float32 weights, relative to its top.
template <class Real>
struct WeighedRow {
  const Real* values = nullptr;
  const Real* weights = nullptr;
};

// Each block is summed relative to a value near its own top, as it streams by, and rescaled once the row's top is
// known. So every block's mass has a small relative error, however far below the others it lies.
template <class Real>
class Masses {
 public:
  static constexpr int kArrays = 3;

  MDM_INLINE Masses(const Job& job, double temperature, bool with_moments, double* scratch)
      : tempering(job.law.weights, temperature),
        mass(scratch),
        moment(mass + Scratch::padded(Scratch::blocks(job))),
        unit_(moment + Scratch::padded(Scratch::blocks(job))),
        with_moments_(with_moments),
        exp_(temperature) {}

  const Tempering tempering;
  double* const mass;
  double* const moment;  // The sum of weight times log-weight, for the entropy.

  MDM_INLINE void add(Block<Real> block, Real top) {
    if constexpr (sizeof(Real) == 4) {
      // The aim is kept while it is near enough, so that a block's exps need not wait for its top.
      if (__builtin_expect(!(top >= near_low_ && top <= near_high_), false)) {
        // A block this far out has no weight beside a top that `finish` accepts.
        if (exp_.octaves(top) > Exp32::kMaxOctave) return;
        aim_ = exp_.aim_at(top);
        near_low_ = aim_ - 40 * kLn2 * tempering.temperature, near_high_ = aim_ + 40 * kLn2 * tempering.temperature;
      }
      with_moments_ ? add_float32<true>(block, top) : add_float32<false>(block, top);
    } else {
      add_float64(block, top);
    }
  }

  // In place of `add` for every block, without moments. The floor on weights is then the row's, which the margin
  // covers.
  void add_all(const Row<Real>& row, WeighedRow<Real> weighed) {
    using V = Vector<Real>;
    const double unit = exp_.aim_at(row.top);
    const V least = splat(row.cutoff);
    for (int b = 0; b < row.blocks; ++b) {
      if (row.tops[b] < row.cutoff) continue;
      Doubles sum = {};
      for (int start = b * kBlock; start < (b + 1) * kBlock; start += 8 * kLanes<Real>) {
        V sums[4] = {};
#pragma GCC unroll 8
        for (int k = 0; k < 8; ++k) {
          const int i = start + k * kLanes<Real>;
          sums[k % 4] += load(weighed.values + i) >= least ? load(weighed.weights + i) : V{};
        }
        sum += add_halves((sums[0] + sums[1]) + (sums[2] + sums[3]));
      }
      unit_[b] = unit, mass[b] = total(sum);
    }
  }

  MDM_INLINE void clear(const Row<Real>& row) {
    for (int b = 0; b < row.blocks; b += kLanes<double>) {
      store(mass + b, Doubles{});
      store(unit_ + b, splat(double(row.nothing)));
      if (with_moments_) store(moment + b, Doubles{});
    }
  }

  // Makes the masses relative to the row's top. Returns false if the row lies outside float32's range.
  bool finish(const Row<Real>& row) {
    if (sizeof(Real) == 4 && exp_.octaves(row.top) > Exp32::kMaxOctave / 2) return false;
    if (tempering.linear) {
      if (sizeof(Real) == 8)
        for (int b = 0; b < row.blocks; ++b) {
          const double own = Tempering::scale(unit_[b]), common = Tempering::scale(row.top);
          if (own != common && mass[b] > 0) mass[b] *= common / own;
        }
      return true;
    }
    const double top_level = tempering.level(row.top);
    for (int b = 0; b < row.blocks; b += kLanes<double>) {
      const Doubles factor = exp64(tempering.gaps(load(unit_ + b), top_level)), rescaled = load(mass + b) * factor;
      store(mass + b, rescaled);
      if (with_moments_) {
        const Doubles shifted = load(moment + b) * factor + rescaled * tempering.gaps(load(row.tops + b), top_level);
        store(moment + b, rescaled > 0 ? shifted : Doubles{});
      }
    }
    return true;
  }

 private:
  double* const unit_;  // The value that had weight 1 when the block was summed.
  const bool with_moments_;
  Exp32 exp_;
  double aim_ = 0;
  float near_low_ = kInfinity, near_high_ = -kInfinity;

  template <bool kMoments>
  MDM_INLINE void add_float32(Block<float> block, float top) {
    const Exp32 exp = exp_;
    unit_[block.index] = aim_;
    Doubles sum = {}, tilted_sum = {};
    // Eight vectors are summed in float32, in three roundings, and the rest in float64: kMassError counts on it.
#pragma GCC unroll 2
    for (int start = 0; start < kBlock; start += 8 * kLanes<float>) {
      Floats sums[4] = {}, tilted[2] = {};
#pragma GCC unroll 4
      for (int batch = 0; batch < 8; batch += kBatch) {
        const float* values = block.values + start + batch * kLanes<float>;
        exp.weigh(values, [&](int k, Floats series, Floats power) {
          if constexpr (kMoments) {
            const Floats weight = series * power, x = exp.floored(load(values + k * kLanes<float>));
            sums[k % 4] += weight;
            tilted[k % 2] = multiply_add(weight, x - top, tilted[k % 2]);
          } else {
            sums[k % 4] = multiply_add(series, power, sums[k % 4]);
          }
        });
      }
      sum += add_halves((sums[0] + sums[1]) + (sums[2] + sums[3]));
      if constexpr (kMoments) tilted_sum += add_halves(tilted[0] + tilted[1]);
    }
    mass[block.index] = total(sum);
    if constexpr (kMoments) moment[block.index] = total(tilted_sum) * tempering.inverse;
  }

  void add_float64(Block<double> block, double top) {
    Doubles sum = {}, tilted = {};
    if (tempering.linear) {
      const double scale = Tempering::scale(top);
      Doubles second = {};
      for (int i = 0; i < block.size; i += 2 * kLanes<double>) {
        sum += load(block.values + i) * scale;
        second += load(block.values + i + kLanes<double>) * scale;
      }
      sum += second;
    } else {
      tempering.for_each(block.values, block.size, top, [&](int, Doubles gaps, Doubles weights) {
        sum += weights;
        if (with_moments_) tilted += weights > 0 ? weights * gaps : Doubles{};
      });
    }
    unit_[block.index] = top;
    mass[block.index] = total(sum);
    if (with_moments_) moment[block.index] = total(tilted);
  }
};

// A float32 block's unit lies up to 40 octaves from its top, so the factor that rescales it may underflow when its mass
// would not, or the reverse. That only shows when every token but the top one is as faint.
MDM_INLINE bool near_underflow(const Measures& measures) {
  return measures.second_gap < -670 && measures.second_gap > -780;
}

// The top token's block is redone in float64 without it, so that 1 - p keeps its relative accuracy near p = 1.
template <class Real>
Measures measure(Row<Real>& row, const Masses<Real>& masses, int token, int given) {
  const Tempering& tempering = masses.tempering;
  const auto gap_of = [&](int id) { return tempering.gap(row.read(id / kBlock).values[id % kBlock], row.top); };
  const double token_gap = gap_of(token), given_gap = given < 0 ? NAN : gap_of(given);
  alignas(64) double values[kBlock];
  const Block<Real> block = row.read(row.top_block());
  upcast(block, values);
  const int top_index = first_at_least(block.values, block.size, row.top);
  values[top_index] = -kInfinity;

  Doubles rests = {}, moments = {}, seconds = splat(-kInfinity);
  tempering.for_each(values, block.size, row.top, [&](int i, Doubles gaps, Doubles weights) {
    rests += weights;
    moments += weights > 0 ? weights * gaps : Doubles{};
    seconds = larger(seconds, load(values + i));
  });
  double rest = total(rests), moment = total(moments), second = largest(seconds);
  for (int b = 0; b < row.blocks; ++b) {
    if (b == block.index || row.tops[b] < row.cutoff) continue;
    rest += masses.mass[b];
    moment += masses.moment[b];
    second = row.tops[b] > second ? row.tops[b] : second;
  }
  Measures measures = {block.index * kBlock + top_index, row.top / tempering.temperature};
  measures.rest = rest;
  measures.moment = moment;
  measures.second_gap = tempering.gap(second, row.top);
  measures.token_gap = token_gap;
  measures.given_gap = given_gap;
  return measures;
}

}  // namespace
}  // namespace mdm::cpu
