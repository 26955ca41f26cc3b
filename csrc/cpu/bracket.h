// Guesses, from a sample of a row's weights, a narrow range of them that holds top-p's crossing. It affects the speed
// alone, as the caller checks the guess.
#pragma once

#include "cpu/weighed_row.h"

namespace mdm::cpu {
namespace {

// It works from the mass `tail` that lies below the crossing, as a sample misses the few heavy tokens above it.
class Bracket {
 public:
  // `ceiling` is twice the largest weight.
  Bracket(const WeighedRow& row, int blocks, double tail, float ceiling)
      : sample_(row.sample),
        samples_(blocks * (kBlock / kStride)),
        tail_(tail),
        floor_{float(tail / kBlock / blocks / 2), 0},
        ceiling_{ceiling, NAN} {
    // Few tokens are heavier than this, and a sample says little about those.
    const Probe heavy = probe(fmax(fmin(tail / 64, ceiling), floor_.bound));
    const auto goal = [&](float bound) { return Goal{tail, 0.25 * deviation_at(bound)}; };
    anchor_ = heavy.mass < tail ? heavy : search(floor_, heavy, goal).low;
  }

  // The sample's own guess at the crossing.
  MDM_INLINE float anchor() const { return anchor_.bound; }

  struct Range {
    float low, high;
  };

  // The row's mass below the anchor exceeds the tail by `surplus`, which leaves the sample only a small correction to
  // estimate. The range runs from the anchor to at least this many standard deviations past that estimate.
  Range range(double surplus, double deviations) {
    const double side = surplus > 0 ? -1 : 1;
    const auto beyond = [&](double mass, double deviation) {
      return Goal{mass + side * (deviations + 0.5) * deviation, 0.5 * deviation};
    };
    const auto goal = [&](float bound) {
      const double step = kStride * double{bound > anchor() ? bound : anchor()};
      const Goal anchored = beyond(anchor_.mass - surplus, __builtin_sqrt(step * (__builtin_fabs(surplus) + step)));
      // Far below a heavy anchor, the sample knows better without it.
      const Goal alone = beyond(tail_, deviation_at(bound));
      return surplus > 0 && alone.mass > anchored.mass ? alone : anchored;
    };
    const float low = surplus > 0 ? search(floor_, anchor_, goal).low.bound : anchor();
    const float high = surplus > 0 ? anchor() : search(anchor_, ceiling_, goal).high.bound;
    // The caller cannot tell on which side of an end a weight lies that is within rounding of it.
    return {low * (1 - 0x1p-16f), high * (1 + 0x1p-16f)};
  }

 private:
  static constexpr int kStride = Scratch::kSampleStride, kMostProbes = 48;

  // The mass below a bound, by the sample. NaN if it is not known.
  struct Probe {
    float bound;
    double mass;
  };
  struct Between {
    Probe low, high;
  };
  struct Goal {
    double mass, tolerance;
  };

  const float* const sample_;
  const int samples_;
  const double tail_;
  const Probe floor_, ceiling_;  // The tokens below the floor weigh too little to hold the crossing.
  Probe anchor_, probes_[kMostProbes];
  int probed_ = 0;

  // Of the sample's estimate of the tail, at most.
  MDM_INLINE double deviation_at(float bound) const { return __builtin_sqrt(kStride * tail_ * bound); }

  __attribute__((noinline)) Probe probe(float bound) {
    Floats sums[4] = {};
    for (int i = 0; i < samples_; i += 4 * kLanes<float>)
      for_batch<4>([&](int k) { sums[k] += if_lighter(load(sample_ + i + k * kLanes<float>), bound); });
    return probes_[probed_++] = {bound, kStride * total(add_halves((sums[0] + sums[1]) + (sums[2] + sums[3])))};
  }

  // Narrows a range to a probe that meets goal_at(its bound), or to two close ones on either side of that. It starts
  // from the earlier probes. Mass is nearly linear in a bound's bits, so most steps interpolate.
  template <class GoalAt>
  Between search(Probe low, Probe high, GoalAt goal_at) {
    for (int i = 0, steps = 0;; ++i) {
      const int32_t first = bit_cast<int32_t>(low.bound), width = bit_cast<int32_t>(high.bound) - first;
      if (i == probed_) {
        // Tied weights make a step, which no probe may land on.
        if (width <= 1 << 16 || probed_ == kMostProbes) return {low, high};
        const double share = (goal_at(low.bound).mass - low.mass) / (high.mass - low.mass);
        const bool halves = ++steps % 3 == 0 || !(share > 0 && share < 1);
        probe(bit_cast<float>(first + 1 + static_cast<int32_t>((width - 2) * (halves ? 0.5 : share))));
      }
      const Probe own = probes_[i];
      if (own.bound < low.bound || own.bound > high.bound) continue;
      const Goal goal = goal_at(own.bound);
      if (__builtin_fabs(own.mass - goal.mass) <= goal.tolerance) return {own, own};
      (own.mass < goal.mass ? low : high) = own;
    }
  }
};

}  // namespace
}  // namespace mdm::cpu
