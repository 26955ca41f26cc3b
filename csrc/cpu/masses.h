// The total weight of each block of a row: what the inverse CDF searches, and what the scores are made from.
#pragma once

#include "cpu/exponential.h"
#include "cpu/row.h"

namespace mdm::cpu {
namespace {

// Tokens that top-p has dropped and may have had to keep.
struct Unsure {
  double mass = 0;                   // They weigh at most this,
  int first = INT32_MAX, last = -1;  // and their ids lie in this range.
};

// Each block is summed relative to a value near its own top, as it streams by, and rescaled once the row's top is
// known. So every block's mass has a small relative error, however far below the others it lies.
template <class Real>
class Masses {
 public:
  static constexpr int kArrays = 3;

  MDM_INLINE Masses(const Job& job, double temperature, bool with_moments, double* scratch)
      : tempering(job.params.weights, temperature),
        mass(scratch),
        moment(mass + Scratch::padded(Scratch::blocks(job))),
        unit_(moment + Scratch::padded(Scratch::blocks(job))),
        with_moments_(with_moments),
        negatives_are_zero_(job.params.negatives_are_zero),
        exp_(temperature) {}

  const Tempering tempering;
  double* const mass;
  double* const moment;        // The sum of weight times log-weight, for the entropy.
  const double* rough = mass;  // For floats: each mass is within kMassError times this of the truth.
  Unsure unsure;

  MDM_INLINE void add(Block<Real> block, Real top) {
    if constexpr (sizeof(Real) == 4) {
      with_vectors(block, [&](auto vectors) {
        with_moments_ ? add_staged<true>(block.index, top, vectors) : add_staged<false>(block.index, top, vectors);
      });
    } else {
      add_float64(block, top);
    }
  }

  // `add`, by way of `Row::stream`.
  int stream(Row<Real>& row, int first, int end) {
    if constexpr (sizeof(Real) == 8) {
      if (!tempering.linear) return first;
      return row.template stream<true>(first, end, [this](auto... block) { return add_weights(block...); });
    } else if (with_moments_) {
      return row.template stream<true>(first, end, [this](auto... block) { return add_float32<true>(block...); });
    } else {
      return row.template stream<true>(first, end, [this](auto... block) { return add_float32<false>(block...); });
    }
  }

  // An array with room for each block, that nothing needs once the masses are relative to the top.
  MDM_INLINE double* spare() const { return unit_; }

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
      const Doubles gaps = tempering.gaps(load(unit_ + b), top_level), factor = exp64(gaps);
      const Doubles rescaled = load(mass + b) * factor;
      store(mass + b, rescaled);
      if (with_moments_) {
        const Doubles shifted = load(moment + b) * factor + rescaled * gaps;
        store(moment + b, rescaled > 0 ? shifted : Doubles{});
      }
    }
    return true;
  }

 private:
  double* const unit_;  // The value that had weight 1 when the block was summed.
  const bool with_moments_, negatives_are_zero_;
  Exp32 exp_;
  double aim_ = 0;
  float near_low_ = kInfinity, near_high_ = -kInfinity;

  // Returns false for a block so far out that it has no weight beside a top that `finish` accepts.
  __attribute__((noinline)) bool aim_at(float top) {
    if (exp_.octaves(top) > Exp32::kMaxOctave) return false;
    aim_ = exp_.aim_at(top);
    near_low_ = aim_ - 40 * kLn2 * tempering.temperature;
    near_high_ = aim_ + 40 * kLn2 * tempering.temperature;
    return true;
  }

  template <bool kMoments, class Vectors>
  __attribute__((noinline, flatten)) void add_staged(int b, float top, Vectors vectors) {
    add_float32<kMoments>(b, top, vectors, [](int) {});
  }

  // A visitor of `Row::stream`. NaN in the block makes its mass NaN.
  template <bool kMoments, class Vectors, class Meanwhile>
  MDM_INLINE bool add_float32(int b, float top, Vectors vectors, Meanwhile meanwhile) {
    // The aim is kept while it is near enough, so that a block's exps need not wait for its top.
    if (__builtin_expect(!(top >= near_low_ && top <= near_high_), false) && !aim_at(top)) return false;
    // With remainders the chain of operations is too long for a processor to overlap, so it is cut in two.
    constexpr bool kStaged = sizeof(vectors.at(0)) == sizeof(Split);
    Exp32::Reduced staged[kStaged ? kRuns : 1][8];
    if constexpr (kStaged) {
#pragma GCC unroll 1
      for (int run = 0; run < kRuns; ++run)
        for_batch<8>([&](int k) { staged[run][k] = exp_.reduce(vectors.unordered(run * kRun, k)); });
    }
    Floats sums[kRuns], tilted[kRuns];
#pragma GCC unroll 1
    for (int run = 0; run < kRuns; ++run) {
      RunSum sum;
      Floats tilted_pairs[2] = {};
#pragma GCC unroll 2
      for (int batch = 0; batch < 8; batch += kBatch) {
        const auto vector = [&](int k) { return vectors.unordered(run * kRun, batch + k); };
        const auto reduced = [&](int k) { return kStaged ? staged[run][batch + k] : exp_.reduce(vector(k)); };
        exp_.weigh(reduced, [&](int k, Floats series, Floats power) {
          if constexpr (kMoments) {
            const Floats weight = series * power;
            sum.add(batch + k, weight);
            tilted_pairs[k % 2] = multiply_add(weight, exp_.distance(vector(k), top), tilted_pairs[k % 2]);
          } else {
            sum.add(batch + k, series, power);
          }
        });
      }
      sums[run] = sum.value();
      if constexpr (kMoments) tilted[run] = tilted_pairs[0] + tilted_pairs[1];
      meanwhile(run * kRun);
    }
    unit_[b] = aim_;
    mass[b] = sum_of_runs(sums);
    if constexpr (kMoments) moment[b] = (sum_of_runs(tilted) + mass[b] * (top - aim_)) * tempering.inverse;
    return MDM_FAULT_SITE(nan_in_a_stream, mass[b] == mass[b]);
  }

  // A visitor of `Row::stream`, for linear weights. A float needs no scaling in a sum of doubles.
  template <class Vectors, class Meanwhile>
  MDM_INLINE bool add_weights(int b, float top, Vectors vectors, Meanwhile meanwhile) {
    Doubles sums[4] = {};
    U32s signs = {};
#pragma GCC unroll 1
    for (int start = 0; start < kBlock; start += kRun) {
      for_batch<8>([&](int k) {
        const Floats x = vectors.unordered(start, k);
        signs |= U32s(x);
        sums[k % 4] += add_halves(larger(Floats{}, x));
      });
      meanwhile(start);
    }
    unit_[b] = top;
    mass[b] = total((sums[0] + sums[1]) + (sums[2] + sums[3]));
    const bool may_be_negative = greater_bits(Floats{}, Floats((signs & 0x80000000u) | 0x3f800000u));
    if (mass[b] == mass[b] && MDM_FAULT_SITE(negative_in_a_stream, negatives_are_zero_ || !may_be_negative))
      return true;
    mass[b] = 0;
    return false;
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
  Buffer<double> buffer;
  const auto gap_of = [&](int id) { return tempering.gap(row.read(id / kBlock, buffer).values[id % kBlock], row.top); };
  const double token_gap = tempering.gap(row.exact(token), row.top), given_gap = given < 0 ? NAN : gap_of(given);
  const Block<double> block = row.read(row.top_block(), buffer);
  double* const values = block.values;
  const int top_index = first_at_least(values, block.size, row.top);
  values[top_index] = -kInfinity;

  Doubles rests = {}, moments = {}, seconds = splat(-kInfinity);
  tempering.for_each(values, block.size, row.top, [&](int i, Doubles gaps, Doubles weights) {
    rests += weights;
    moments += weights > 0 ? weights * gaps : Doubles{};
    seconds = larger(seconds, load(values + i));
  });
  double rest = total(rests), moment = total(moments);
  for (int b = 0; b < row.blocks; ++b) {
    if (b == block.index || !row.has_tokens(b)) continue;
    rest += masses.mass[b];
    moment += masses.moment[b];
  }
  const double second = fmax(largest(seconds), row.top_beside(block.index));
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
