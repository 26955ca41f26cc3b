// A copy of a long row of floats with each token's weight, made during the row's one pass over memory. Top-p works on
// it.
#pragma once

#include "cpu/exponential.h"
#include "cpu/row.h"

namespace mdm::cpu {
namespace {

// The row's top is not known yet, so weights are relative to the top of the first block that has one.
class WeighedRow {
 public:
  // Both arrays have room for whole blocks. `Row::survey` fills `values` for the blocks that it visits itself.
  MDM_INLINE WeighedRow(double temperature, float* values, float* weights)
      : values(values), weights(weights), exp_(temperature) {}

  float* const values;
  float* const weights;
  float aim = -kInfinity;  // What `Exp32::aim_at` was given.

  MDM_INLINE void add(Block<float> block, float top) {
    const auto read = [=](int i, int k) { return load(block.values + i + k * kLanes<float>); };
    weigh<false>(block.index, top, read, [](int) {});
  }

  // `add`, by way of `Row::stream`. Tokens then keep their block, but not their place in it.
  int stream(Row<float>& row, int b) {
    return row.stream<false>(b, [this](auto... block) { return weigh<true>(block...); });
  }

  // After the survey: the sum of the weights. They are made again if the row's top has left the aim too far behind.
  double finish(const Row<float>& row) {
    if (exp_.octaves(aim) > Exp32::kMaxOctave ||
        MDM_FAULT_SITE(aim_left_behind, exp_.octaves(double{row.top} - aim) > 40)) {
      sum_ = Doubles{};
      exp_.aim_at(aim = row.top);
      for (int b = 0; b < row.blocks; ++b)
        if (row.tops[b] > -kInfinity) add({values + b * kBlock, b, kBlock}, aim);
    }
    for (int b = 0; b < row.blocks; ++b)
      if (row.tops[b] == -kInfinity) memset(weights + b * kBlock, 0, kBlock * sizeof(float));
    return total(sum_);
  }

 private:
  Exp32 exp_;
  Doubles sum_ = {};

  template <bool kCopies, class Read, class Meanwhile>
  MDM_INLINE bool weigh(int b, float top, Read read, Meanwhile meanwhile) {
    if (__builtin_expect(aim == float(-kInfinity), false)) exp_.aim_at(aim = top);
    const Exp32& exp = exp_;
    float *const own_values = values + b * kBlock, *const own_weights = weights + b * kBlock;
#pragma GCC unroll 1
    for (int start = 0; start < kBlock; start += kRun) {
#pragma GCC unroll 2
      for (int batch = 0; batch < 8; batch += kBatch) {
        const auto at = [&](int k) { return start + (batch + k) * kLanes<float>; };
        const auto vector = [&](int k) {
          const Floats x = read(start, batch + k);
          if (kCopies) store(own_values + at(k), x);
          return x;
        };
        exp.weigh_vectors(vector,
                          [&](int k, Floats series, Floats power) { store(own_weights + at(k), series * power); });
      }
      meanwhile(start);
    }
    // In a loop of its own, so that the widening does not lengthen the chain of operations above.
    Doubles sums[4] = {};
    for (int i = 0; i < kBlock; i += 4 * kLanes<double>)
      for_batch<4>([&](int k) { sums[k] += widen(load_as<HalfOfFloats>(own_weights + i + k * kLanes<double>)); });
    sum_ += (sums[0] + sums[1]) + (sums[2] + sums[3]);
    return true;
  }
};

}  // namespace
}  // namespace mdm::cpu
