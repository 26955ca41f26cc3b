// What the lanes of a warp do together. All 32 must make each call. With `width`, a power of two, they form teams of
// that many lanes, each with its own result. Sums are taken in a fixed order, so every run gives the same bits.
#pragma once

#include <climits>
#include <cmath>

#include "common/portable.h"
#include "cuda/integers.cuh"

namespace mdm::cuda {

constexpr int kLanes = 32;
constexpr unsigned kAllLanes = ~0u;
constexpr float kInfinity = INFINITY;
constexpr int kNoToken = INT_MAX;

MDM_DEVICE int lane() { return threadIdx.x % kLanes; }

// The shuffle tells the compiler that the lanes agree, so what follows from this can live in uniform registers.
MDM_DEVICE int warp_in_block() { return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kLanes), 0); }
MDM_DEVICE int warps_in_block() { return blockDim.x / kLanes; }
MDM_DEVICE uint32_t warp_in_grid() { return blockIdx.x * warps_in_block() + warp_in_block(); }
MDM_DEVICE uint32_t warps_in_grid() { return gridDim.x * warps_in_block(); }

MDM_DEVICE double max_or_nan(double a, double b) { return a > b || a != a ? a : b; }

template <class T, class Combine>
MDM_DEVICE T team_reduce(T value, int width, Combine combine) {
  for (int step = width / 2; step > 0; step /= 2) value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

template <class T>
MDM_DEVICE T team_sum(T value, int width = kLanes) {
  return team_reduce(value, width, [](T a, T b) { return a + b; });
}

template <class Integer>
MDM_DEVICE Integer team_min(Integer value, int width = kLanes) {
  return team_reduce(value, width, [](Integer a, Integer b) { return min(a, b); });
}

// No value may be NaN.
MDM_DEVICE double team_max(double value, int width) {
  return team_reduce(value, width, [](double a, double b) { return a > b ? a : b; });
}

MDM_DEVICE int warp_max(int value) {
#ifdef MDM_HAS_WARP_REDUCE
  return __reduce_max_sync(kAllLanes, value);
#else
  return team_reduce(value, kLanes, [](int a, int b) { return max(a, b); });
#endif
}

MDM_DEVICE float team_max(float value) {
  const auto ordered = [](int bits) { return bits ^ (bits >> 31 & INT_MAX); };  // Its own inverse.
  return bit_cast<float>(ordered(warp_max(ordered(bit_cast<int>(value)))));
}

// The high words decide, and then the low ones.
MDM_DEVICE double team_max(double value) {
  const auto ordered = [](int64_t bits) { return bits ^ (bits >> 63 & INT64_MAX) ^ 1u << 31; };  // Its own inverse.
  const int64_t own = ordered(bit_cast<int64_t>(value));
  const int high = warp_max(static_cast<int>(own >> 32));
  const uint32_t low = warp_max(static_cast<int>(own >> 32) == high ? static_cast<int>(own) : INT_MIN);
  return bit_cast<double>(ordered(static_cast<int64_t>(static_cast<uint64_t>(high) << 32 | low)));
}

MDM_DEVICE unsigned team_ballot(bool vote, int width) {
  return __ballot_sync(kAllLanes, vote) >> (lane() & -width) & kAllLanes >> (kLanes - width);
}

// How many of the sorted values are below `bound`. The lanes probe 32 places at once, so 1,024 take two rounds.
MDM_DEVICE int count_below(const int64_t* sorted, int size, int64_t bound) {
  int below = 0;
  while (size > 0) {
    const unsigned last = size - 1;
    const int step = last / kLanes + 1;
    const unsigned probe = (lane() + 1u) * step - 1;
    const bool is_below = sorted[below + min(probe, last)] < bound;  // Every lane loads, which saves a branch.
    const int passed = step * count_bits(__ballot_sync(kAllLanes, is_below && probe <= last));
    below += passed;
    size = min(step - 1, size - passed);
  }
  return below;
}

// Follows a running sum of weights until it exceeds a target. A weight of zero is never chosen: if rounding leaves
// the sum short of the target, the last positive weight is.
struct Crossing {
  int index = -1;
  double before = 0, weight = 0;  // The sum before the chosen weight, and that weight.
  bool found = false;
  double passed = 0;

  // Takes the next weights: kCount from each lane in turn, of which this lane's are numbered from `first`.
  template <int kCount>
  MDM_DEVICE void advance(const double (&weights)[kCount], int first, double target, int width = kLanes) {
    const int rank = lane() & (width - 1);
    double sum = weights[0];
#pragma unroll
    for (int k = 1; k < kCount; ++k) sum += weights[k];
    for (int step = 1; step < width; step *= 2) {
      const double earlier = __shfl_up_sync(kAllLanes, sum, step, width);
      if (rank >= step) sum += earlier;
    }
    const double earlier = __shfl_up_sync(kAllLanes, sum, 1, width);
    double running = rank ? passed + earlier : passed;
    passed += __shfl_sync(kAllLanes, sum, width - 1, width);

    Crossing own;
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (weights[k] > 0 && !own.found) own = {first + k, running, weights[k], running + weights[k] > target};
      running += weights[k];
    }
    const unsigned crossed = team_ballot(own.found, width), positive = team_ballot(own.index >= 0, width);
    const int source = crossed ? lowest_bit(crossed) : bit_width(positive | 1) - 1;
    own = {__shfl_sync(kAllLanes, own.index, source, width), __shfl_sync(kAllLanes, own.before, source, width),
           __shfl_sync(kAllLanes, own.weight, source, width), crossed != 0, passed};
    if (positive && !found) *this = own;
  }
};

// Calls `work` on those of the items worker, worker + workers, ... that are live. The lanes test 32 items at once, so
// a call in which nearly every row is skipped costs a few loads.
template <class IsLive, class Work>
MDM_DEVICE void for_each_live(uint32_t items, uint32_t worker, uint32_t workers, IsLive is_live, Work work) {
  for (uint32_t base = worker; base < items; base += kLanes * workers) {
    const uint32_t own = base + lane() * workers;
    for (unsigned live = __ballot_sync(kAllLanes, own < items && is_live(own)); live; live &= live - 1) {
      work(base + lowest_bit(live) * workers);
      __syncwarp();  // For the compiler, which then keeps what the lanes share in uniform registers.
    }
  }
}

}  // namespace mdm::cuda
