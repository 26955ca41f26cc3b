// Top-k, top-p and min-p as one cutoff value for each row. The vocabulary is never sorted.
#pragma once

#include "cpu/nucleus.h"

namespace mdm::cpu {
namespace {

template <class Real>
class Filters {
 public:
  // `scratch` is what `Scratch` adds for top-k and top-p. The weighed row comes last.
  MDM_INLINE Filters(const Job& job, Row<Real>& row, const RowParams& own, double* scratch)
      : job_(job),
        params_(job.params),
        row_(row),
        own_(own),
        scratch_(scratch),
        weighs_(sizeof(Real) == 4 && own.top_p < 1 && (own.top_k == 0 || job.params.top_p_first)),
        weighed_(job, own.temperature, weighs_ ? scratch + Nucleus<Real>::doubles(job) : nullptr),
        nucleus_(job, row, weighed_, own, weighs_ ? scratch : nullptr) {}

  // What top-p would like the survey to visit, or null.
  MDM_INLINE WeighedRow* weighed_row() { return weighs_ ? &weighed_ : nullptr; }

  // Sets the cutoff of the surveyed row. Returns whether it has also finished `masses`, which may be null.
  // Which of two faint tokens ends a nucleus seldom changes the token drawn, so it may leave the masses `unsure`.
  __attribute__((noinline)) bool apply(Masses<Real>* masses) {
    const double by_count = own_.top_k > 0 ? top_k_cutoff() : row_.nothing;
    const double by_ratio =
        own_.min_p > 0 ? min_p_cutoff(row_.top, own_.min_p, own_.temperature, params_.weights) : row_.nothing;
    const auto cut = [&](double by_mass) { row_.set_cutoff(fmax(by_mass, fmax(by_count, by_ratio))); };
    if (own_.top_p == 1) {
      cut(row_.nothing);
      return false;
    }
    const double least = params_.top_p_first ? row_.nothing : by_count;
    double crossing;
    if (least == row_.nothing && crossing_of_a_steep_row(crossing)) {
      cut(kept_from(crossing));
      return false;
    }
    if constexpr (sizeof(Real) == 4) {
      if (weighs_ && Exp32(own_.temperature).octaves(row_.top) <= Exp32::kMaxOctave / 2) {
        const bool is_alone = fmax(by_count, by_ratio) == row_.nothing;
        if (nucleus_.find(masses && is_alone && !job_.request.cutoffs)) {
          cut(kept_from(nucleus_.crossing));
          const bool has_masses = masses && fmax(by_count, by_ratio) <= nucleus_.crossing;
          if (has_masses) nucleus_.give_masses(*masses);
          return has_masses;
        }
      }
    }
    double whole;
    cut(kept_from(crossing_among(least, whole).value));
    return false;
  }

  // Makes the cutoff and the masses sure. Returns false if it cannot.
  __attribute__((noinline)) bool settle(Masses<float>& masses) {
    row_.set_cutoff(row_.nothing);
    if (!nucleus_.settle()) return false;
    row_.set_cutoff(kept_from(nucleus_.crossing));
    nucleus_.give_masses(masses);
    return true;
  }

 private:
  const Job& job_;
  const SamplingParams& params_;
  Row<Real>& row_;
  const RowParams own_;
  double* const scratch_;
  const bool weighs_;
  WeighedRow weighed_;
  Nucleus<Real> nucleus_;

  MDM_INLINE double kept_from(double crossing) const {
    return params_.drop_crossing && crossing < row_.top ? nextafter(crossing, kInfinity) : crossing;
  }

  template <class Value>
  double kth_largest(double least) {
    Candidates<Value, false> candidates(reinterpret_cast<Value*>(scratch_), nullptr);
    candidates.collect(row_, least);
    return candidates.select(own_.top_k, false).value;
  }

  double top_k_cutoff() {
    // The k-th highest block top is a floor for the k-th highest value, and few values lie above it.
    double least = row_.nothing;
    if (own_.top_k <= row_.blocks) {
      memcpy(scratch_, row_.tops, row_.blocks * sizeof(double));
      least = Candidates<double, false>(scratch_, nullptr, row_.blocks).select(own_.top_k, false).value;
    }
    if (!row_.rounded) return kth_largest<Real>(least);
    return kth_largest<double>(MDM_FAULT_SITE(top_rounded_up, nextafterf(rounded_to_float(least), -kInfinity)));
  }

  // Top-p in float64, over the values that are at least `least`. They weigh `whole`, where the top weighs 1.
  Crossing<double> crossing_among(double least, double& whole) {
    Candidates<double, true> candidates(scratch_, scratch_ + Scratch::row(job_));
    candidates.collect(row_, least);
    whole = candidates.weigh(Tempering(params_.weights, own_.temperature), row_.top, row_.nothing);
    return candidates.select(own_.top_p * whole, params_.drop_crossing);
  }

  // A sure model or a low temperature leaves nearly all the mass in a few blocks. The others can be left unread if the
  // most that they could weigh would not move the crossing. Returns whether that is so.
  bool crossing_of_a_steep_row(double& crossing) {
    constexpr double kMostLeftOut = 0x1p-14;
    if (params_.weights) return false;
    const double least = row_.top + own_.temperature * __builtin_log(kMostLeftOut / (row_.blocks * kBlock));
    int heavy_blocks = 0;
    for (int b = 0; b < row_.blocks; ++b) heavy_blocks += row_.tops[b] >= least;
    if (heavy_blocks > row_.blocks / 4) return false;
    double whole;
    const Crossing<double> found = crossing_among(least, whole);
    crossing = found.value;
    return found.through > own_.top_p * (whole + MDM_FAULT_SITE(mass_left_out, 2 * kMostLeftOut));
  }
};

}  // namespace
}  // namespace mdm::cpu
