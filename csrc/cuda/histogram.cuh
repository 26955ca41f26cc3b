// A block's histogram of values by their distance from the top of a range. Amounts are integers, so atomics give the
// same sums in any order. Each bin also keeps its least and its largest value: they are the next, narrower range.
#pragma once

#include <cfloat>

#include "cuda/block.cuh"
#include "cuda/keys.cuh"

namespace mdm::cuda {

constexpr int kBins = 512;

template <class Real>
struct Range {
  Real least, most;
  Real bins_per_unit;

  // The bins share `extent`, from `most` down. What lies further down joins the last one.
  static MDM_DEVICE Range of(Real least, Real most, Real extent) {
    constexpr Real kLargest = sizeof(Real) == 4 ? FLT_MAX : DBL_MAX;
    return {least, most, static_cast<Real>(fmin((kBins - 1) / extent, kLargest))};
  }
  static MDM_DEVICE Range of(Real least, Real most) { return of(least, most, most - least); }

  MDM_DEVICE bool contains(Real x) const { return x >= least && x <= most; }

  // It never falls as x does, whatever is rounded, and the two ends of a range never share a bin. A distance that
  // overflows gives NaN, and so the last bin.
  MDM_DEVICE int bin(Real x) const { return static_cast<int>(ceil(fmin((most - x) * bins_per_unit, Real{kBins - 1}))); }
};

template <class Real>
struct Bin {
  static constexpr Key<Real> kBeyond = sizeof(Real) == 4 ? INT_MAX : LLONG_MAX;

  uint64_t amount = 0;
  Key<Real> least = kBeyond, most = -kBeyond;

  MDM_DEVICE void add(const Bin& other) {
    amount += other.amount;
    least = min(least, other.least);
    most = max(most, other.most);
  }
};

// The bin in which the sum from the top first exceeds a target. If none does, `before` is the whole sum.
template <class Real>
struct CrossedBin {
  uint64_t before, amount;
  Real least, most;
  bool found;
};

// Every thread of the block must make each call but `add`. The block's size divides kBins.
template <class Real>
class Histogram {
 public:
  static MDM_INLINE int shared_bytes() { return sizeof(Shared); }

  MDM_DEVICE explicit Histogram(char* memory) : shared_(*reinterpret_cast<Shared*>(memory)) {
    for_own_bins([&](int bin) { store(bin, {}); });
    __syncthreads();
  }

  // A thread gathers a run of values of one bin in registers, or a row of ties would queue up at one address.
  MDM_DEVICE void add(int bin, Real x, uint64_t amount) {
    if (bin != run_bin_) flush();
    run_bin_ = bin;
    run_.add({amount, key_of(x), key_of(x)});
  }

  // After the last `add`.
  MDM_DEVICE void finish() {
    flush();
    __syncthreads();
  }

  // Pools the histograms of a row's `slices` blocks through `pool` [slices, kBins]. The last to arrive gets the sum and
  // returns true. The others are left empty.
  MDM_DEVICE bool merge(Bin<Real>* pool, int slice, int slices, uint32_t* counter) const {
    for_own_bins([&](int bin) {
      pool[slice * kBins + bin] = load(bin);
      store(bin, {});
    });
    if (!arrives_last(counter, slices)) return false;
    for_own_bins([&](int bin) {
      Bin<Real> sum;
      const int pooled = slices;  // Fault site: slices_pooled
#pragma unroll 4
      for (int other = 0; other < pooled; ++other) sum.add(pool[other * kBins + bin]);
      store(bin, sum);
    });
    return true;
  }

  // `above` is the amount above the range. This leaves the histogram empty.
  MDM_DEVICE CrossedBin<Real> cross(uint64_t above, double target) const {
    uint64_t own = 0;
    for_own_bins([&](int bin) { own += load(bin).amount; });
    const Scanned<uint64_t> sums = block_scan(own, Sum{});
    const auto exceeds = [&](uint64_t amount) { return static_cast<double>(amount) > target; };
    const bool is_here = !exceeds(above + sums.before) && exceeds(above + sums.before + own);
    uint64_t before = above + sums.before;
    for_own_bins([&](int bin) {
      if (is_here) {
        const Bin<Real> held = load(bin);
        if (!exceeds(before) && exceeds(before + held.amount)) {
          shared_.crossed = {before, held.amount, value_of_key<Real>(held.least), value_of_key<Real>(held.most), true};
        }
        before += held.amount;
      }
      store(bin, {});
    });
    __syncthreads();
    return exceeds(above + sums.total) ? shared_.crossed : CrossedBin<Real>{above + sums.total, 0, 0, 0, false};
  }

 private:
  // An array for each field, so that neighbouring bins lie in different banks. A 64-bit sum would be no single atomic.
  struct Shared {
    CrossedBin<Real> crossed;
    Key<Real> least[kBins], most[kBins];
    uint32_t low[kBins], high[kBins];
  };

  template <class Visit>
  MDM_DEVICE void for_own_bins(Visit visit) const {
    const int count = kBins >> lowest_bit(blockDim.x);
#pragma unroll 1
    for (int k = 0; k < count; ++k) visit(threadIdx.x * count + k);
  }

  MDM_DEVICE Bin<Real> load(int bin) const {
    return {uint64_t{shared_.high[bin]} << 32 | shared_.low[bin], shared_.least[bin], shared_.most[bin]};
  }

  MDM_DEVICE void store(int bin, const Bin<Real>& value) const {
    shared_.low[bin] = static_cast<uint32_t>(value.amount);
    shared_.high[bin] = static_cast<uint32_t>(value.amount >> 32);
    shared_.least[bin] = value.least;
    shared_.most[bin] = value.most;
  }

  MDM_DEVICE void flush() {
    if (run_bin_ < 0) return;
    const uint32_t low = static_cast<uint32_t>(run_.amount);
    const uint32_t earlier = atomicAdd(shared_.low + run_bin_, low);
    atomicMin(shared_.least + run_bin_, run_.least);
    atomicMax(shared_.most + run_bin_, run_.most);
    const uint32_t carry = earlier + low < low;  // Fault site: carry
    const uint32_t high = static_cast<uint32_t>(run_.amount >> 32) + carry;
    if (high) atomicAdd(shared_.high + run_bin_, high);
    run_ = {};
    run_bin_ = -1;
  }

  Shared& shared_;
  Bin<Real> run_;
  int run_bin_ = -1;
};

}  // namespace mdm::cuda
