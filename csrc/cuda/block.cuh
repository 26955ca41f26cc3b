// What the threads of a block do together. All of them must make each call. The order of a sum depends only on the
// size of the block, so every run gives the same bits.
#pragma once

#include "cuda/warp.cuh"

namespace mdm::cuda {

// A scan uses this much at the start of shared memory.
constexpr int kScanBytes = kLanes * sizeof(double);

struct Sum {
  template <class T>
  MDM_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Largest {
  template <class T>
  MDM_DEVICE T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

template <class T>
struct Scanned {
  T before;  // Of the values of the threads before this one, or 0 with none.
  T total;
};

template <class T, class Combine>
MDM_DEVICE Scanned<T> warp_scan(T value, Combine combine) {
  for (int step = 1; step < kLanes; step *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, step);
    if (lane() >= step) value = combine(earlier, value);
  }
  const T before = __shfl_up_sync(kAllLanes, value, 1);
  return {lane() ? before : 0, __shfl_sync(kAllLanes, value, kLanes - 1)};
}

// No value may be negative. This is also a barrier.
template <class T, class Combine>
MDM_DEVICE Scanned<T> block_scan(T value, Combine combine) {
  T* const totals = dynamic_shared<T>();
  const int warp = warp_in_block();
  const Scanned<T> lanes = warp_scan(value, combine);
  if (lane() == 0) totals[warp] = lanes.total;
  __syncthreads();
  const Scanned<T> warps = warp_scan<T>(lane() < warps_in_block() ? totals[lane()] : 0, combine);
  __syncthreads();
  return {combine(__shfl_sync(kAllLanes, warps.before, warp), lanes.before), warps.total};
}

// Calls keep(item, the number kept before it) on each of `items` that is wanted, and returns how many are.
template <class IsWanted, class Keep>
MDM_DEVICE int compact(uint32_t items, IsWanted is_wanted, Keep keep) {
  int count = 0;
  for (uint32_t base = 0; base < items; base += blockDim.x) {
    const uint32_t item = base + threadIdx.x;
    const bool wanted = item < items && is_wanted(item);
    const Scanned<int> kept = block_scan<int>(wanted, Sum{});
    if (wanted) keep(item, count + kept.before);
    count += kept.total;
  }
  return count;
}

}  // namespace mdm::cuda
