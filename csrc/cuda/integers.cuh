// Integer functions whose types are the same in every toolkit. Kernels use these, and not CUDA's own: from CUDA 13.2,
// __clz and __clzll are unsigned on ARM hosts and signed on others.
#pragma once

#include "cuda/intrinsics.cuh"

namespace mdm::cuda {

// These hide CUDA's, which would compare a signed and an unsigned value as unsigned. Here that does not compile.
template <class T>
MDM_DEVICE T min(T a, T b) {
  return ::min(a, b);
}

template <class T>
MDM_DEVICE T max(T a, T b) {
  return ::max(a, b);
}

// The number of bits that the value needs: 0 for 0.
MDM_DEVICE int bit_width(uint32_t bits) { return 32 - static_cast<int>(__clz(bits)); }
MDM_DEVICE int bit_width(uint64_t bits) { return 64 - static_cast<int>(__clzll(bits)); }

// The place of the lowest bit that is set: -1 for 0.
MDM_DEVICE int lowest_bit(uint32_t bits) { return static_cast<int>(__ffs(bits)) - 1; }

MDM_DEVICE int count_bits(uint32_t bits) { return static_cast<int>(__popc(bits)); }

}  // namespace mdm::cuda
