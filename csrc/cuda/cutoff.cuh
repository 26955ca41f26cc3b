// Finds the value below which the filters drop a row's tokens, with one block for each row and no sort.
//
// Values have integer keys in the same order. Each pass over the row, which stays in L2, counts or weighs the tokens in
// 16 ranges of keys and keeps the range where the sum from the top crosses the target. Each thread has its own bins,
// so there are no atomics, and sums are the same on every run. Counts are integers, as float64 is slow on most GPUs.
#pragma once

#include <type_traits>

#include "cuda/batch.cuh"
#include "cuda/keys.cuh"

namespace mdm::cuda {

// The most in a block: as many as have bins in 48 KiB or, for float64, as have registers.
template <class Real>
constexpr int kCutoffThreads = sizeof(Real) == 4 ? 352 : 256;
constexpr int kBinBits = 4, kBins = 1 << kBinBits;

MDM_INLINE int cutoff_shared_bytes(int threads) {
  const int columns = threads + 1;  // Fault site: room_for_totals
  return columns * kBins * sizeof(double);
}

template <class Real>
class CutoffSearch {
 public:
  MDM_DEVICE CutoffSearch(const Draw& call, const Batch& batch, uint32_t i)
      : law_(call.law),
        own_(call.row_law(batch.first + i)),
        needed_(own_.filtered() && (own_.temperature != 0 || call.request.scores == Scores::kFiltered)),
        row_(call, batch.first + i),
        tiles_(batch.tiles),
        keys_(call.rows.format),
        weigher_{batch.temperature_of(call, i), call.law.weights} {}

  // The same in every thread: the cutoff, or NaN if float32 cannot be sure of it.
  MDM_DEVICE double find() {
    if (!needed_) return -kInfinity;
    const Real least_of_top_k = survey();
    if (!is_drawable(top_, law_)) return -kInfinity;
    if (own_.top_p < 1 && !weigher_.covers(top_)) return NAN;

    const Key lowest = law_.weights ? 0 : keys_.lowest_finite();
    Key kept = lowest;  // The least key that stays.
    if (own_.top_k > 0) kept = top_k_key(least_of_top_k > nothing(law_) ? keys_.of(least_of_top_k) : lowest);
    if (own_.top_p < 1) {
      Key low = law_.top_p_first ? lowest : kept;
      if (!raise_to_top_p(low)) return NAN;
      if (law_.drop_crossing && low < keys_.of(top_)) ++low;
      kept = max(kept, low);
    }
    const double cutoff = keys_.value(kept);
    if (own_.min_p == 0) return cutoff;
    return fmax(cutoff, min_p_cutoff(top_, own_.min_p, weigher_.temperature.value, law_.weights));
  }

 private:
  using Key = typename Keys<Real>::Key;
  using Distance = typename Keys<Real>::Distance;
  static constexpr bool kCoarse = sizeof(Real) == 4;

  // Sets the top. Returns the k-th largest of the threads' own tops, if there are k: the top k are all at least that.
  MDM_DEVICE Real survey() {
    Real own = -kInfinity;
#pragma unroll 1
    for (int index = warp_in_block(); index < tiles_; index += warps_in_block()) {
      row_.prefetch_tile<Real>((index + warps_in_block()) * kTile);
      own = max_or_nan(own, lane_top(Tile<Real>(row_, index)));
    }
    Real* const tops = dynamic_shared<Real>();  // The bins are not in use yet.
    Real* const floors = tops + blockDim.x;
    tops[threadIdx.x] = own;
    __syncthreads();
    int at_least_own = 0;
    if (own_.top_k > 0 && own_.top_k <= blockDim.x) {
      for (unsigned thread = 0; thread < blockDim.x; ++thread) at_least_own += tops[thread] >= own;
    }
    floors[threadIdx.x] = at_least_own >= own_.top_k ? own : -kInfinity;
    __syncthreads();
    Real top = -kInfinity, floor = -kInfinity;
    for (unsigned thread = lane(); thread < blockDim.x; thread += kLanes) {
      top = max_or_nan(top, tops[thread]), floor = max_or_nan(floor, floors[thread]);
    }
    __syncthreads();
    top_ = team_max(top);
    return team_max(floor);
  }

  // Returns each bin's count of tokens if Amount is int, or its mass if Amount is double. The bins take the keys from
  // `high` down to `low`, 2^shift to a bin. Bit b of `live` says that this warp's tiles b, b + 32, ... may hold such
  // keys. Late passes read few tiles, and so do all but the first in a peaked row.
  template <class Amount>
  MDM_DEVICE const Amount* tally(Key low, Key high, int shift, unsigned& live) const {
    Amount* const bins = dynamic_shared<Amount>();  // [kBins, threads].
    // Past the bins of either type, since a warp may start the next pass while another still reads these.
    Amount* const totals = reinterpret_cast<Amount*>(dynamic_shared<double>() + kBins * blockDim.x);
    Amount* const own = bins + threadIdx.x;
    for (int bin = 0; bin < kBins; ++bin) own[bin * blockDim.x] = 0;
    const Real least = keys_.value(low), most = keys_.value(high);
    [[maybe_unused]] const auto frame = weigher_.frame(top_);
    unsigned still_live = 0;
#pragma unroll 1
    for (int index = warp_in_block(), turn = 0; index < tiles_; index += warps_in_block(), turn = (turn + 1) % 32) {
      if (!(live >> turn & 1)) continue;
      bool hit = false;
      Tile<Real>(row_, index).for_each_group([&](const Real(&x)[kGroup], int) {
        bool any = false;
#pragma unroll
        for (int k = 0; k < kGroup; ++k) any |= x[k] >= least && x[k] <= most;
        if (!any) return;
        hit = true;
        Amount amounts[kGroup] = {1, 1, 1, 1, 1, 1, 1, 1};
        if constexpr (std::is_same_v<Amount, double>) weigher_.weigh_each(x, frame, amounts);
#pragma unroll
        for (int k = 0; k < kGroup; ++k) {
          const Distance depth = static_cast<Distance>(high) - static_cast<Distance>(keys_.of(x[k]));
          if (x[k] >= least && x[k] <= most) own[static_cast<unsigned>(depth >> shift) * blockDim.x] += amounts[k];
        }
      });
      if (__any_sync(kAllLanes, hit)) still_live |= 1u << turn;
    }
    live = still_live;
    __syncthreads();
    for (int bin = warp_in_block(); bin < kBins; bin += warps_in_block()) {
      Amount sum = 0;
      for (unsigned thread = lane(); thread < blockDim.x; thread += kLanes) sum += bins[bin * blockDim.x + thread];
      sum = team_sum(sum);
      if (lane() == 0) totals[bin] = sum;
    }
    __syncthreads();
    return totals;
  }

  // Narrows the keys from the top's down to `low` to one. After each pass, `choose(totals)` names the bin to keep.
  template <class Amount, class Choose>
  MDM_DEVICE Key narrow(Key low, Choose choose) const {
    Key high = keys_.of(top_);
    unsigned live = ~0u;
    int shift;
    do {
      const Distance range = static_cast<Distance>(high) - static_cast<Distance>(low);
      shift = max(bit_width(range) - kBinBits, 0);
      const int bin = choose(tally<Amount>(low, high, shift, live));
      const Distance skipped = static_cast<Distance>(bin) << shift;
      const Distance width = (Distance{1} << shift) - 1;
      high = static_cast<Key>(static_cast<Distance>(high) - skipped);
      if (range - skipped > width) low = high - static_cast<Key>(width);
    } while (shift > 0);
    return low;
  }

  // The key at which the count from the top reaches top_k. If fewer tokens lie from `low` up, the least of theirs.
  MDM_DEVICE Key top_k_key(Key low) const {
    int above = 0;  // The tokens above the keys that remain.
    return narrow<int>(low, [&](const int* counts) {
      int chosen = 0;
#pragma unroll 1
      for (int bin = 0, passed = above; bin < kBins && passed < own_.top_k; passed += counts[bin], ++bin) {
        if (counts[bin] == 0) continue;
        chosen = bin;
        above = passed;
      }
      return chosen;
    });
  }

  // Raises `low` to the key at which the mass from the top crosses top_p of all the mass from `low` up. Returns whether
  // that is certain.
  MDM_DEVICE bool raise_to_top_p(Key& low) const {
    double total = -1, target = 0;
    Crossing crossing;
    low = narrow<double>(low, [&](const double* masses) {
      const double mass[] = {lane() < kBins ? masses[lane()] : 0};
      if (total < 0) {
        total = team_sum(mass[0]);
        // To keep the token that reaches the target is to look for the one that exceeds the float just below it.
        target = own_.top_p * total * (law_.drop_crossing ? 1 : 1 - 0x1p-53);
      }
      crossing = {-1, 0, 0, false, crossing.before};
      crossing.advance(mass, lane(), target);
      return crossing.index;
    });
    if (!kCoarse) return true;

    const auto margin = [&](double above) {
      const double p = own_.top_p;
      const double error = kWeightError * ((1 - p) * above + p * (total - above));  // Fault site: top_p_error
      return error + kErrorFloor * total;
    };
    const double before = crossing.before, through = before + crossing.weight;
    return (before == 0 || target - before > margin(before)) && through - target > margin(through);
  }

  const Law& law_;
  const RowLaw own_;
  const bool needed_;
  const Row row_;
  const int tiles_;
  const Keys<Real> keys_;
  const Weigher<Real> weigher_;
  Real top_;
};

// The float64 kernel follows the float32 one, and with `only_unsure` takes only the rows that it left at NaN.
template <class Real>
__global__ void __launch_bounds__(kCutoffThreads<Real>, 1)
    cutoff_kernel(const Draw call, const Batch batch, bool only_unsure) {
  for_each_live(
      batch.rows, blockIdx.x, gridDim.x,
      [&](uint32_t i) { return batch.wants(call, i) && (!only_unsure || batch.cutoffs[i] != batch.cutoffs[i]); },
      [&](uint32_t i) {
        const double cutoff = CutoffSearch<Real>(call, batch, i).find();
        // The search has barriers, so every warp has already seen the NaN that this may overwrite.
        if (threadIdx.x == 0) batch.cutoffs[i] = cutoff;
      });
}

}  // namespace mdm::cuda
