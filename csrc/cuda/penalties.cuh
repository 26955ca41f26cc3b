// Finds the penalised tokens of a tile, and puts their values in place. They are few, so a warp deals them out to its
// lanes, whichever lanes hold them: the lowest ids of a text crowd into a few groups.
#pragma once

#include "cuda/bans.cuh"
#include "cuda/block.cuh"

namespace mdm::cuda {

// Shared memory starts with a block scan's. A kernel that holds tiles of float64 then has a stripe for each warp.
template <class Real>
MDM_INLINE int reserved_shared_bytes(int threads) {
  const int for_stripes = sizeof(Real) == 8 ? threads * kGroup * sizeof(double) : 0;  // Fault site: room_for_stripes
  return kScanBytes + for_stripes;
}

template <class Real>
MDM_DEVICE char* unreserved_shared() {
  return dynamic_shared<char>() + reserved_shared_bytes<Real>(blockDim.x);
}

// A run of one sequence's keys, which are 2 token + generated, in order. A whole warp must make each call.
struct SeenKeys {
  const int64_t* keys;
  int count;

  MDM_DEVICE SeenKeys after(int skipped) const { return {keys + skipped, count - skipped}; }
  MDM_DEVICE SeenKeys from(int64_t key) const { return after(count_below(keys, count, key)); }
  MDM_DEVICE SeenKeys below(int64_t key) const { return {keys, count_below(keys, count, key)}; }

  // Deals out the distinct tokens from `first` up to `end`. In each round, every lane calls visit(token, the number of
  // times that it was generated), where the token may be kNoToken.
  template <class Visit>
  MDM_DEVICE void deal(int first, int end, Visit visit) const {
    const int64_t end_key = 2 * int64_t{end};  // Fault site: end_of_dealt_keys
    for (SeenKeys rest = from(2 * int64_t{first}); rest.count;) {
      const int64_t key = lane() < rest.count ? rest.keys[lane()] : end_key;
      const int token = key < end_key ? static_cast<int>(key >> 1) : kNoToken;
      if (!__any_sync(kAllLanes, token != kNoToken)) return;

      // Of the neighbouring lanes that have one token, the first keeps it.
      const bool keeps = __shfl_up_sync(kAllLanes, token, 1) != token || lane() == 0;
      const unsigned later_keepers = __ballot_sync(kAllLanes, keeps) & ~1u << lane();
      const unsigned same_token = (later_keepers & -later_keepers) - (1u << lane());
      int generated = count_bits(__ballot_sync(kAllLanes, key & 1) & same_token);

      // The last token may have any number of further keys: the mask fills the canvas.
      const int last = __shfl_sync(kAllLanes, token, kLanes - 1);
      if (last == kNoToken) {
        rest.count = 0;
      } else {
        const SeenKeys further = rest.after(kLanes).from(2 * int64_t{last} + 1);
        rest = further.from(2 * int64_t{last} + 2);
        const int generated_further = further.count - rest.count;  // Fault site: generated_further
        if (token == last) generated += generated_further;
      }
      visit(keeps ? token : kNoToken, generated);
    }
  }
};

// `x` is this lane's group of a stripe. A lane whose `offset` lies within the stripe replaces that token's value.
// Registers have no run-time index, so the stripe goes through shared memory. A whole warp must call this.
MDM_DEVICE void replace_in_stripe(double (&x)[kGroup], unsigned offset, double value) {
  struct alignas(16) Pair {
    double values[2];
  };
  if (!__any_sync(kAllLanes, offset < kStripe)) return;
  // [kGroup / 2, kLanes], so that neighbouring lanes use different banks.
  Pair* const pairs = reinterpret_cast<Pair*>(dynamic_shared<char>() + kScanBytes) + threadIdx.x / kLanes * kStripe / 2;
#pragma unroll
  for (int k = 0; k < kGroup; k += 2) pairs[k / 2 * kLanes + lane()] = {x[k], x[k + 1]};
  __syncwarp();
  if (offset < kStripe) pairs[offset % kGroup / 2 * kLanes + offset / kGroup].values[offset % 2] = value;
  __syncwarp();
#pragma unroll
  for (int k = 0; k < kGroup; k += 2) {
    const Pair pair = pairs[k / 2 * kLanes + lane()];
    x[k] = pair.values[0];
    x[k + 1] = pair.values[1];
  }
}

}  // namespace mdm::cuda
