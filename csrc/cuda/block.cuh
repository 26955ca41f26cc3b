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

// Whether this block is the last of those that share a piece of work, in which case it sees all that they wrote. One
// thread calls `count`, an atomic operation that says so. No block waits for another, so any grid will do.
template <class Count>
MDM_DEVICE bool arrives_last(Count count) {
  __syncthreads();  // All of this block's writes come before its count.
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = count();
    __threadfence();
  }
  return __syncthreads_or(last);
}

// The same, of `blocks` blocks. The counter starts at 0, and ends there.
MDM_DEVICE bool arrives_last(uint32_t* counter, uint32_t blocks) {
  return arrives_last([&] { return atomicInc(counter, blocks - 1) == blocks - 1; });
}

// Gathers items that a few lanes find at a time, so that all of the lanes can work on them. Each warp has its own, and
// all of its lanes make each call.
class WarpQueue {
 public:
  static constexpr int kBytesPerThread = 2 * sizeof(int);

  MDM_DEVICE explicit WarpQueue(char* memory) : items_(reinterpret_cast<int*>(memory) + warp_in_block() * 2 * kLanes) {}

  MDM_DEVICE int size() const { return size_; }

  // There is room if the size is below kLanes.
  MDM_DEVICE void push(bool has_item, int item) {
    const unsigned pushing = __ballot_sync(kAllLanes, has_item);
    if (has_item) items_[size_ + count_bits(pushing & ((1u << lane()) - 1))] = item;
    size_ += count_bits(pushing);
  }

  // Gives each lane an item, as far as they go.
  template <class Work>
  MDM_DEVICE void pop(Work work) {
    __syncwarp();
    if (lane() < size_) work(items_[size_ - 1 - lane()]);
    size_ = max(size_ - kLanes, 0);
    __syncwarp();
  }

 private:
  int* const items_;
  int size_ = 0;
};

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
