// Top-k, top-p and min-p as one cutoff value for each row. The vocabulary is never sorted.
#pragma once

#include "cpu/masses.h"
#include "cpu/quickselect.h"

namespace mdm::cpu {
namespace {

MDM_INLINE float next_above(float x) { return nextafterf(x, kInfinity); }
MDM_INLINE double next_above(double x) { return nextafter(x, kInfinity); }

template <class Real>
Real top_k_cutoff(Row<Real>& row, Real* values, int k) {
  // The k-th highest block top is a floor for the k-th highest value, and few values lie above it.
  Real least = row.nothing;
  if (k <= row.blocks) {
    for (int b = 0; b < row.blocks; ++b) values[b] = row.tops[b];
    least = Candidates<Real, false>(values, nullptr, row.blocks).select(k, false).value;
  }
  Candidates<Real, false> candidates(values, nullptr);
  candidates.collect(row, least);
  return candidates.select(k, false).value;
}

// Fills in the candidates' weights, relative to `top`, and returns their total.
template <class Real>
double weigh(const Candidates<Real, true>& candidates, const Row<Real>& row, const Tempering& tempering, Real top) {
  Real *const values = candidates.values, *const weights = candidates.weights;
  const int count = candidates.count;
  for_batch([&](int k) { store(values + count + k * kLanes<Real>, splat(row.nothing)); });
  Doubles sum = {};
  if constexpr (sizeof(Real) == 4) {
    Exp32 exp(tempering.temperature);
    exp.aim_at(top);
    for (int i = 0; i < count; i += kBatch * kLanes<float>) {
      Doubles parts[kBatch];
      exp.weigh(values + i, [&](int k, Floats series, Floats power) {
        store(weights + i + k * kLanes<float>, series * power);
        parts[k] = add_halves(series * power);
      });
      for_batch<kBatch / 2>([&](int k) { sum += parts[2 * k] + parts[2 * k + 1]; });
    }
  } else {
    tempering.weigh(values, count, top, weights);
    for (int i = 0; i < count; i += kLanes<double>) sum += load(weights + i);
  }
  return total(sum);
}

// Whether top-p works on a `WeighedRow`. Floats take half of the filters' scratch memory, which leaves room to narrow a
// long row down without using that up.
template <class Real>
MDM_INLINE bool wants_weighed_row(const Job& job, const RowLaw& own) {
  const bool is_long = job.rows.vocabulary >= 8 * Candidates<Real, true>::kSample;
  return sizeof(Real) == 4 && is_long && own.top_p < 1 && own.top_k == 0;
}

// Raises `cutoff`. Returns false if float32 weights leave it in doubt. If there is a `weighed` row, it lies in `all`'s
// memory, and becomes null if it has to be used up.
template <class Real>
bool top_p_cutoff(Row<Real>& row, Candidates<Real, true> all, const Law& law, const RowLaw& own, Real& cutoff,
                  WeighedRow*& weighed) {
  if (sizeof(Real) == 4 && Exp32(own.temperature).octaves(row.top) > Exp32::kMaxOctave) return false;
  const Tempering tempering(law.weights, own.temperature);
  const int64_t skipped = weighed ? 2 * (all.weights - all.values) : 0;
  Candidates<Real, true> few(all.values + skipped, all.weights + skipped);
  double whole = 0;
  if constexpr (sizeof(Real) == 4) {
    if (weighed) {
      all.count = row.blocks * kBlock;
      whole = weighed->finish(row);
      const double target = own.top_p * whole;
      few.take_range(all, target, whole);
      const double above = few.discarded_above;
      if (!(above < target && above + weigh(few, row, tempering, weighed->aim) > target)) weighed = nullptr;
    }
  }
  if (!skipped) {
    all.collect(row, cutoff);
    whole = weigh(all, row, tempering, row.top);
  }
  const double p = own.top_p, target = p * whole;
  const Crossing<Real> found = (weighed ? few : all).select(target, law.drop_crossing);
  cutoff = law.drop_crossing && found.value < row.top ? next_above(found.value) : found.value;

  const auto clear_of = [&](double mass) {
    const double margin = kWeightError * ((1 - p) * mass + p * (whole - mass)) + 16 * kRoundingMargin * whole;
    return __builtin_fabs(mass - target) > margin;
  };
  return sizeof(Real) == 8 || ((found.before == 0 || clear_of(found.before)) && clear_of(found.through));
}

// Sets the cutoff of a surveyed row. Returns false if it needs float64. `weighed` is as above.
template <class Real>
bool apply_filters(const Job& job, Row<Real>& row, const RowLaw& own, double* scratch, WeighedRow*& weighed) {
  const Law& law = job.law;
  Real* const values = reinterpret_cast<Real*>(scratch);
  Real cutoff = own.top_k > 0 ? top_k_cutoff(row, values, own.top_k) : row.nothing;
  if (own.top_p < 1) {
    Real by_mass = law.top_p_first ? row.nothing : cutoff;
    Real* const weights = values + Scratch::row(job);
    if (!top_p_cutoff(row, {values, weights}, law, own, by_mass, weighed)) return false;
    cutoff = by_mass > cutoff ? by_mass : cutoff;
  }
  if (own.min_p > 0) {
    const double least = min_p_cutoff(row.top, own.min_p, own.temperature, law.weights);
    if (least > cutoff) cutoff = Real(least) < least ? next_above(Real(least)) : Real(least);
  }
  row.cutoff = cutoff;
  return true;
}

}  // namespace
}  // namespace mdm::cpu
