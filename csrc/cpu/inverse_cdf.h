// The certified inverse CDF: find the block from its approximate mass, walk it in float64, and accept the token only if
// the masses' error could not have moved it. If it could, the blocks that count most are summed again in float64.
// docs/internals/exactness.md derives the margin.
#pragma once

#include "cpu/masses.h"

namespace mdm::cpu {
namespace {

// The first index at which `before` plus the weights so far exceeds the target, or the last positive weight if rounding
// leaves them short. Adds the weights before it to `before`.
MDM_INLINE int crossing(const double* weights, int count, double target, double& before) {
  constexpr int kStep = 2 * kLanes<double>;
  int i = 0;
  for (; i + kStep < count; i += kStep) {
    const double through = before + total(load(weights + i) + load(weights + i + kLanes<double>));
    if (through > target) break;
    before = through;
  }
  for (; i < count; ++i) {
    if (before + weights[i] > target && weights[i] > 0) return i;
    before += weights[i];
  }
  while (--i > 0 && !(weights[i] > 0)) {
  }
  before -= weights[i];
  return i;
}

// The float64 weights of block b, relative to the row's top. Returns how many there are.
template <class Real>
int weigh_block(Row<Real>& row, const Tempering& tempering, int b, double* weights) {
  Buffer<double> buffer;
  const Block<double> block = row.read(b, buffer);
  tempering.weigh(block.values, block.size, row.top, weights);
  return block.size;
}

struct Found {
  int token;
  double clearance;  // From the target to the token's nearer edge, less what rounding and top-p's doubt could move.
  double whole;
};

// A row of one block needs no masses: `masses` may then be left unfilled.
template <class Real>
Found find_token(Row<Real>& row, const Masses<Real>& masses, double u) {
  int b = 0;
  double before = 0, after = 0;
  if (row.blocks > 1) {
    const double whole = sum_of(masses.mass, row.blocks);
    b = crossing(masses.mass, row.blocks, u * whole, before);
    after = whole - before - masses.mass[b];
    after = after > 0 ? after : 0;
  }
  alignas(64) double weights[kBlock];
  const int size = weigh_block(row, masses.tempering, b, weights);
  const double whole = before + sum_of(weights, size) + after, target = u * whole;
  const int i = crossing(weights, size, target, before);
  const int token = b * kBlock + i;
  // More weight before the token would raise its edges towards the target, and more after it would lower them.
  const Unsure& unsure = masses.unsure;
  const double rise = MDM_FAULT_SITE(unsure_before, unsure.first < token) ? (1 - u) * unsure.mass : 0;
  const double fall = MDM_FAULT_SITE(unsure_after, unsure.last > token) ? u * unsure.mass : 0;
  const double below = target - before - rise, above = before + weights[i] - target - fall;
  return {token, (below < above ? below : above) - kRoundingMargin * whole, whole};
}

// How far the blocks' float32 masses, `rough`, could move an edge in block `own` against the target.
MDM_INLINE double margin(const double* rough, int blocks, int own, double u) {
  double before = 0;
  int b = 0;
  for (; b + kLanes<double> <= own; b += kLanes<double>) before += total(load(rough + b));
  for (; b < own; ++b) before += rough[b];
  const double after = sum_of(rough, blocks) - before - rough[own];
  return kMassError * ((1 - u) * before + u * after);
}

// Sums blocks again in float64, those with the most of the margin first, until their part of it comes to `excess`.
// Their `rough` mass becomes 0.
template <class Real>
void refine(Row<Real>& row, Masses<Real>& masses, double* rough, const Found& found, double u, double excess) {
  alignas(64) double weights[kBlock];
  for (double least = found.whole / 16; excess > 0 && least > found.whole * 0x1p-30; least /= 4) {
    for (int b = 0; b < row.blocks && excess > 0; ++b) {
      const double leverage = (b < found.token / kBlock ? 1 - u : u) * rough[b];
      if (leverage < least || b == found.token / kBlock) continue;
      const int size = weigh_block(row, masses.tempering, b, weights);
      masses.mass[b] = MDM_FAULT_SITE(refined_mass, sum_of(weights, size));
      excess -= kMassError * leverage;
      rough[b] = 0;
    }
  }
}

template <class Real>
int invert_cdf(Row<Real>& row, Masses<Real>& masses, double u) {
  constexpr int kMostRefinements = 3;
  for (int refinements = 0;; ++refinements) {
    const Found found = find_token(row, masses, u);
    if (sizeof(Real) == 8) return found.token;
    const double doubt = margin(masses.rough, row.blocks, found.token / kBlock, u);
    if (found.clearance > doubt) return found.token;
    // Better masses seldom move the target far, so they would not make up for top-p's doubt.
    const bool is_hopeless = found.clearance + (masses.unsure.mass > 0 ? 0 : doubt) <= 0;
    if (is_hopeless || refinements == kMostRefinements) return kUncertain;
    if (masses.rough == masses.mass) memcpy(masses.spare(), masses.mass, Scratch::padded(row.blocks) * sizeof(double));
    masses.rough = masses.spare();
    // Better masses move the target a little, so it aims past what would just do.
    refine(row, masses, masses.spare(), found, u, doubt - 0.75 * found.clearance);
  }
}

}  // namespace
}  // namespace mdm::cpu
