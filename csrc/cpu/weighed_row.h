// The float32 weight of each token of a row, kept from the row's one pass over memory. Top-p works on it.
#pragma once

#include "cpu/exponential.h"
#include "cpu/row.h"

namespace mdm::cpu {
namespace {

// The row's top is not known yet, so weights are relative to the top of the first block that has one.
class WeighedRow {
 public:
  // `scratch` has room for `masses`, `weights` and `sample`. It is null if nothing will be added.
  MDM_INLINE WeighedRow(const Job& job, double temperature, double* scratch)
      : masses(scratch),
        weights(scratch ? reinterpret_cast<float*>(scratch + Scratch::padded(Scratch::blocks(job))) : nullptr),
        sample(scratch ? weights + Scratch::row(job) : nullptr),
        exp_(temperature) {}

  double* const masses;  // Of each block.
  float* const weights;
  float* const sample;       // Evenly spaced vectors of the weights. `finish` pads it with four of zeros.
  double unit = -kInfinity;  // The value whose weight is 1.

  MDM_INLINE void add(Block<float> block, float top) {
    with_vectors(block, [&](auto vectors) { weigh(block.index, top, vectors, [](int) {}); });
  }

  // `add`, by way of `Row::stream`.
  int stream(Row<float>& row, int first, int end) {
    return row.stream<true>(first, end, [this](auto... block) { return weigh(block...); });
  }

  // After the survey: the sum of the weights. They are made now if the survey did not make them, or if the
  // row's top has left their unit too far behind.
  double finish(Row<float>& row) {
    if (MDM_FAULT_SITE(aim_left_behind, exp_.octaves(row.top - unit) > 40) || unit == -kInfinity) {
      unit = exp_.aim_at(row.top);
      row.revisit(this);
    }
    for (int b = 0; b < row.blocks; ++b) {
      if (row.has_tokens(b)) continue;
      masses[b] = 0;
      memset(weights + b * kBlock, 0, kBlock * sizeof(float));
      take_sample(b);
    }
    memset(sample + row.blocks * kSampled, 0, 4 * kBytes);
    store(masses + row.blocks, Doubles{});
    return sum_of(masses, row.blocks);
  }

 private:
  static constexpr int kSampled = kBlock / Scratch::kSampleStride;  // Of each block.

  Exp32 exp_;

  MDM_INLINE void take_sample(int b) {
    for (int i = 0; i < kSampled; i += kLanes<float>)
      store(sample + b * kSampled + i, load(weights + b * kBlock + i * Scratch::kSampleStride));
  }

  // NaN in the block makes its sum NaN.
  template <class Vectors, class Meanwhile>
  MDM_INLINE bool weigh(int b, float top, Vectors vectors, Meanwhile meanwhile) {
    if (__builtin_expect(unit == -kInfinity, false)) unit = exp_.aim_at(top);
    Floats sums[kRuns];
    float* const to = weights + b * kBlock;
#pragma GCC unroll 1
    for (int run = 0; run < kRuns; ++run) {
      RunSum sum;
#pragma GCC unroll 2
      for (int batch = 0; batch < 8; batch += kBatch) {
        const auto at = [&](int k) { return run * kRun + (batch + k) * kLanes<float>; };
        exp_.weigh([&](int k) { return vectors.at(at(k)); },
                   [&](int k, Floats series, Floats power) {
                     const Floats weight = series * power;
                     store(to + at(k), weight);
                     sum.add(batch + k, weight);
                   });
      }
      sums[run] = sum.value();
      meanwhile(run * kRun);
    }
    take_sample(b);
    masses[b] = sum_of_runs(sums);
    return masses[b] == masses[b];
  }
};

}  // namespace
}  // namespace mdm::cpu
