// Which tokens of a row cannot be drawn, as one bit for each token of a group.
#pragma once

#include "common/draw.h"
#include "cuda/warp.cuh"

namespace mdm::cuda {

constexpr int kGroup = kTokensPerLead;
constexpr int kStripe = kLanes * kGroup;  // One group for each lane.

// From the first token of a lane's first group to the end of its last, where groups lie a stripe apart.
MDM_DEVICE constexpr int extent(int groups) { return (groups - 1) * kStripe + kGroup; }

MDM_DEVICE bool any_excluded(const IdSet& excluded, int from, int to) {
  if (from > excluded.last || to <= excluded.first) return false;
  return !excluded.ids || excluded.ids[excluded.lower_bound(from)] < to;
}

// Bit k says that token first + k is excluded.
MDM_DEVICE unsigned excluded_bits(const IdSet& excluded, int first) {
  if (!excluded.ids) {
    const int from = min(max(excluded.first - first, 0), kGroup), to = min(max(excluded.last + 1 - first, 0), kGroup);
    return (1u << to) - (1u << from);
  }
  unsigned bits = 0;
  for (int index = excluded.lower_bound(first); index < excluded.count; ++index) {
    const int k = excluded.ids[index] - first;
    if (k >= kGroup) break;
    bits |= 1u << k;
  }
  return bits;
}

// Bit k says that byte k is not 0. The sum carries into the top of each such byte, and the product gathers the tops.
MDM_DEVICE unsigned nonzero_bytes(uint32_t bytes) {
  const uint32_t tops = (((bytes & 0x7f7f7f7f) + 0x7f7f7f7f) | bytes) & 0x80808080;
  return tops * 0x00204081 >> 28;
}

// These two read one row of a mask. Bit 8 j + k says that token k of this lane's group j is allowed. No byte
// outside the row is read.
template <int kGroups>
MDM_DEVICE unsigned allowed_by_bits(const uint8_t* row, int vocabulary, int first) {
  unsigned bits = 0;
#pragma unroll
  for (int j = 0; j < kGroups; ++j) {
    const int token = first + j * kStripe;
    const bool exists = token < vocabulary;  // Fault site: mask_byte_exists
    if (exists) bits |= unsigned{__ldg(row + token / kGroup)} << j * kGroup;
  }
  return bits;
}

template <int kGroups>
MDM_DEVICE unsigned allowed_by_flags(const uint8_t* row, int vocabulary, int first) {
  const int skew = reinterpret_cast<uintptr_t>(row) % 8;  // Fault site: mask_skew
  const int from = first - skew;
  const int to = from + extent(kGroups) + (skew ? 8 : 0);  // Fault site: mask_load_end
  unsigned bits = 0;
  if (from < 0 || to > vocabulary) {
#pragma unroll 1
    for (int bit = 0; bit < kGroups * kGroup; ++bit) {
      const int token = first + bit / kGroup * kStripe + bit % kGroup;
      if (token < vocabulary && __ldg(row + token)) bits |= 1u << bit;
    }
    return bits;
  }
#pragma unroll
  for (int j = 0; j < kGroups; ++j) {
    const uint64_t* const words = reinterpret_cast<const uint64_t*>(row + from + j * kStripe);
    uint64_t flags = __ldg(words);
    if (skew) flags = flags >> 8 * skew | __ldg(words + 1) << (64 - 8 * skew);
    bits |= (nonzero_bytes(flags) | nonzero_bytes(flags >> 32) << 4) << j * kGroup;
  }
  return bits;
}

}  // namespace mdm::cuda
