// Top-p on a row of floats, from the weights that its pass over memory kept.
//
// A sample of the weights suggests an anchor near the crossing. One pass sums each block's weights below the anchor,
// which tells how far off it is. Another lists the few tokens from there to the crossing, and a quickselect on their
// exact values finds it. docs/internals/exactness.md says why it is float64's.
#pragma once

#include "cpu/bracket.h"
#include "cpu/masses.h"
#include "cpu/quickselect.h"
#include "cpu/weighed_row.h"

namespace mdm::cpu {
namespace {

// Only rows of floats use it.
template <class Real>
class Nucleus {
 public:
  // How much scratch memory it takes.
  static MDM_INLINE int64_t doubles(const Job& job) {
    return Scratch::row(job) * 5 / 2 + Scratch::padded(Scratch::blocks(job));
  }

  // `scratch` is null if nothing will be asked of it.
  MDM_INLINE Nucleus(const Job& job, Row<Real>& row, WeighedRow& weighed, const RowParams& own, double* scratch)
      : row_(row),
        weighed_(weighed),
        tempering_(false, own.temperature),
        p_(own.top_p),
        strictly_(job.params.drop_crossing),
        inside_(scratch, scratch ? scratch + Scratch::row(job) : nullptr),
        tokens_(scratch ? reinterpret_cast<int32_t*>(scratch + 2 * Scratch::row(job)) : nullptr),
        block_light_(scratch ? scratch + Scratch::row(job) * 5 / 2 : nullptr) {}

  // The value at which the mass from the top reaches the share p, or with `drop_crossing` passes it.
  double crossing = 0;

  // Returns false if the sample misled it. With `may_be_unsure` it may leave the last few tokens in doubt, which
  // `give_masses` reports.
  bool find(bool may_be_unsure) {
    whole_ = weighed_.finish(row_);
    const double tail = (1 - p_) * whole_;
    Bracket bracket(weighed_, row_.blocks, tail, 2 * weight_of(row_.top));
    anchor_ = bracket.anchor();
    sum_the_light();
    for (double deviations = 2.5; deviations < 100; deviations *= 8) {
      range_ = bracket.range(light_ - tail, deviations);
      list_the_range();
      if (select(may_be_unsure)) return true;
    }
    return false;
  }

  // Finds the crossing again with every weight exact, from one that is inside the range. The row must have no cutoff.
  __attribute__((noinline)) bool settle() {
    const double value = crossing;
    unsure_ = {};
    Doubles whole = {}, higher = {};
    Buffer<double> buffer;
    for (int b = 0; b < row_.blocks; ++b) {
      if (!row_.has_tokens(b)) continue;
      const Block<double> block = row_.read(b, buffer);
      tempering_.for_each(block.values, block.size, row_.top, [&](int i, Doubles, Doubles weights) {
        whole += weights;
        higher += load(block.values + i) > value ? weights : Doubles{};
      });
    }
    gather();
    inside_.weigh(tempering_, row_.top, row_.nothing);
    inside_.discarded_above = total(higher);
    for (int i = 0; i < count_; ++i) inside_.discarded_above -= inside_.values[i] > value ? inside_.weights[i] : 0;
    const double target = p_ * total(whole);
    const Crossing<double> found = inside_.select(target, strictly_);
    crossing = found.value;
    return is_inside(found, target);
  }

  // After `find`, once the row has the cutoff that the crossing gives. They are made relative to the row's top.
  __attribute__((noinline)) void give_masses(Masses<float>& masses) const {
    double *const kept = masses.mass, *const rough = masses.spare();
    for (int b = 0; b < row_.blocks; ++b) kept[b] = weighed_.masses[b] - block_light_[b];
    const float at_cutoff = weight_of(row_.cutoff());
    const float surely_kept = at_cutoff * (1 + kApart), surely_dropped = at_cutoff * (1 - kApart);
    for (int i = 0; i < count_; ++i) {
      const int token = tokens_[i];
      const float weight = weighed_.weights[token];
      bool is_kept = weight > surely_kept;
      if (__builtin_expect(is_kept != (weight > surely_dropped), false)) is_kept = row_.exact(token) >= row_.cutoff();
      kept[token / kBlock] += double{weight} * (is_kept - (weight >= anchor_));
    }
    const double scale = 1 / weight_of(row_.top);
    for (int b = 0; b < row_.blocks; ++b) {
      // A difference of two sums has the rounding of both. Where nothing is kept, that would be all there is.
      const double own_scale = row_.has_tokens(b) ? scale : 0;
      const double summed = MDM_FAULT_SITE(rounding_of_a_difference, weighed_.masses[b] + block_light_[b]);
      rough[b] = (kWeightError * kept[b] + kSumError * summed) * (own_scale / kMassError);
      kept[b] *= own_scale;
    }
    store(rough + row_.blocks, Doubles{});
    masses.rough = rough;
    masses.unsure = unsure_;
    masses.unsure.mass *= scale;
  }

 private:
  // A weight that differs from another's true one by this share is on the same side of it as its value is.
  static constexpr float kApart = 2 * kMassError;
  // In bytes. A long row's weights are only in the last cache.
  static constexpr int kAhead = 3 * kBlock * sizeof(float);

  Row<Real>& row_;
  WeighedRow& weighed_;
  const Tempering tempering_;
  const double p_;
  const bool strictly_;
  Candidates<double, true> inside_;
  int32_t* const tokens_;      // Those inside the range, in no set order.
  double* const block_light_;  // Each block's mass below the anchor.
  int count_ = 0;
  float anchor_ = 0;
  Bracket::Range range_ = {};  // It holds the weights in [low, high), and the anchor.
  double whole_ = 0, light_ = 0;
  Unsure unsure_;

  MDM_INLINE double weight_of(double value) const { return __builtin_exp(tempering_.gap(value, weighed_.unit)); }

  __attribute__((noinline)) void sum_the_light() {
    const float anchor = anchor_;
    // Backwards, so that this pass and the next each start on what is still in the nearest cache.
    for (int b = row_.blocks - 1; b >= 0; --b) {
      const float* weights = weighed_.weights + b * kBlock;
      Floats sums[kRuns];
#pragma GCC unroll 4
      for (int run = 0; run < kRuns; ++run, weights += kRun) {
        prefetch(weights, -kAhead, kRun * sizeof(float));
        RunSum sum;
        for_batch<8>([&](int k) { sum.add(k, if_lighter(load(weights + k * kLanes<float>), anchor)); });
        sums[run] = sum.value();
      }
      block_light_[b] = sum_of_runs(sums);
    }
    store(block_light_ + row_.blocks, Doubles{});
    light_ = sum_of(block_light_, row_.blocks);
  }

  // No branch here depends on a weight. Each group of 64 tokens that has any in the range is noted with a bit for each,
  // and then every round takes one token from every group that is left.
  __attribute__((noinline)) void list_the_range() {
    struct Group {
      uint64_t bits;
      int64_t first;
    };
    double* const groups = inside_.values;
    int64_t left = 0;
    const auto note = [&](Group group) {
      store(groups + 2 * left, group);
      left += group.bits != 0;
    };
    // Moving the range to the lowest integers makes one comparison enough.
    const U32s shift = U32s(splat(range_.low)) + 0x80000000u;
    const I32s end = I32s(U32s(splat(range_.high)) - shift);
    const float* const weights = weighed_.weights;
    for (int64_t first = 0, size = int64_t{row_.blocks} * kBlock; first < size; first += 64) {
      prefetch(weights + first, kAhead, 64 * sizeof(float));
      uint64_t bits = 0;
      for_batch<16 / kLanes<float>>([&](int part) {
        const int start = 4 * part * kLanes<float>;
        I32s is_inside[4];
        for_batch<4>(
            [&](int k) { is_inside[k] = I32s(U32s(load(weights + first + start + k * kLanes<float>)) - shift) < end; });
        bits |= lane_bits(is_inside) << start;
      });
      note({bits, first});
    }
    int32_t* to = tokens_;
    while (left > 0) {
      const int64_t count = left;
      left = 0;
      for (int64_t i = 0; i < count; ++i) {
        const Group group = load_as<Group>(groups + 2 * i);
        *to++ = group.first + __builtin_ctzll(group.bits);
        note({group.bits & (group.bits - 1), group.first});
      }
    }
    count_ = to - tokens_;
  }

  // Fills `inside_` with exact values and float32 weights.
  __attribute__((noinline)) void gather() {
    row_.gather(tokens_, count_, inside_.values);
    for (int i = 0; i < count_; ++i) inside_.weights[i] = weighed_.weights[tokens_[i]];
    inside_.count = count_;
    store(inside_.weights + count_, Doubles{});
    Doubles heavy = {};
    for (int i = 0; i < count_; i += kLanes<double>)
      heavy += load(inside_.weights + i) >= double{anchor_} ? load(inside_.weights + i) : Doubles{};
    // It is 0 only if nothing is above the range, and then in spite of rounding.
    const bool holds_the_top = weight_of(row_.top) * (1 + kApart) < range_.high;
    inside_.discarded_above = holds_the_top ? 0 : fmax(whole_ - light_ - total(heavy), DBL_MIN);
  }

  // Whether the tokens outside the range all lie on the side of this crossing that they were counted on.
  bool is_inside(const Crossing<double>& found, double target) const {
    const double weight = weight_of(found.value);
    const bool is_apart = weight > range_.low * (1 + kApart) && weight < range_.high * (1 - kApart);
    return MDM_FAULT_SITE(crossing_inside, is_apart && found.before < target && target < found.through);
  }

  bool select(bool may_be_unsure) {
    if (count_ == 0) return false;
    gather();
    const double target = p_ * whole_;
    const Crossing<double> found = inside_.select(target, strictly_);
    if (!is_inside(found, target)) return false;
    crossing = found.value;
    const double of_sums = kSumError * ((1 - p_) * whole_ + light_);
    const double margin = (2 * p_ * (1 - p_) * kWeightError + 16 * kRoundingMargin) * whole_ + of_sums;
    const bool is_certain = (found.before == 0 || target - found.before > margin) && found.through - target > margin;
    if (MDM_FAULT_SITE(margin_of_top_p, is_certain)) return true;
    return (may_be_unsure && bound_the_doubt(found, target, margin)) || settle();
  }

  // The true crossing lies between those of the two ends of the margin. It takes the one that keeps the fewest tokens.
  bool bound_the_doubt(const Crossing<double>& found, double target, double margin) {
    Crossing<double> ends[2] = {found, found};
    for (int end = 0; end < 2; ++end) {
      const double own_target = end ? target + margin : target - margin;
      if (!is_inside(found, own_target)) {
        gather();
        ends[end] = inside_.select(own_target, strictly_);
      }
      if (!is_inside(ends[end], own_target) || ends[end].before == 0) return false;
    }
    const double between = strictly_ ? ends[1].before - ends[0].before : ends[1].through - ends[0].through;
    crossing = ends[0].value;
    unsure_.mass = MDM_FAULT_SITE(unsure_mass, 1.01 * between);
    const float most = weight_of(ends[0].value) * (1 + kApart), least = weight_of(ends[1].value) * (1 - kApart);
    const double spared = ends[strictly_].value;  // The tokens at this end have the same fate either way.
    for (int i = 0; i < count_; ++i) {
      const int token = tokens_[i];
      const float weight = weighed_.weights[token];
      const bool is_near = (weight >= least) & (weight <= most);
      if (!is_near || row_.exact(token) == spared) continue;
      unsure_.first = unsure_.first < token ? unsure_.first : token;
      unsure_.last = unsure_.last > token ? unsure_.last : token;
    }
    return true;
  }
};

}  // namespace
}  // namespace mdm::cpu
