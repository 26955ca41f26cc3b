// The leading 16 random bits of many tokens at once: common/random.h with one Philox counter in each 64-bit lane.
#pragma once

#include "common/random.h"
#include "cpu/simd.h"

namespace mdm::cpu {
namespace {

// Only the low half of a counter's lane counts; the high half is left as it falls.
struct Counters {
  U64s w0, w1, w2, w3;
};

// Worked out once, they are read from memory, which leaves the registers to the counters.
struct RoundKeys {
  U64s k0[kPhiloxRounds], k1[kPhiloxRounds];

  MDM_INLINE explicit RoundKeys(U64s key) {
    for (uint64_t round = 0; round < kPhiloxRounds; ++round) {
      k0[round] = key + round * kPhiloxKeyStep0;
      k1[round] = (key >> 32) + round * kPhiloxKeyStep1;
    }
  }
};

// Vectors that are done together, to hide the multiplier's latency. Each takes four registers, of 16 or 32.
constexpr int kLeadVectors = kBytes == 64 ? 4 : 2;

MDM_INLINE U64s joined(U64s low, U64s high) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return U64s(_mm256_blend_epi32(__m256i(low), __m256i(high << 32), 0xaa));
#else
  return (low & 0xffffffffu) | high << 32;
#endif
}

// Calls use(k, first, last) for the counters that have k * step added to word 0. Each lane of `first` holds the leads
// of its counter's first four tokens, and of `last` the other four.
template <class Use>
MDM_INLINE void for_leads(const RoundKeys& keys, Counters base, uint64_t step, Use use) {
  Counters c[kLeadVectors];
  for_batch<kLeadVectors>([&](int k) { c[k] = base, c[k].w0 += k * step; });
#pragma GCC unroll 10
  for (int round = 0; round < kPhiloxRounds; ++round) {
    for_batch<kLeadVectors>([&](int k) {
      const U64s p0 = multiply_low(c[k].w0, U64s{} + kPhiloxMultiplier0);
      const U64s p1 = multiply_low(c[k].w2, U64s{} + kPhiloxMultiplier1);
      c[k] = {(p1 >> 32) ^ (c[k].w1 ^ keys.k0[round]), p1, (p0 >> 32) ^ (c[k].w3 ^ keys.k1[round]), p0};
    });
  }
  for_batch<kLeadVectors>([&](int k) { use(k, joined(c[k].w0, c[k].w1), joined(c[k].w2, c[k].w3)); });
}

}  // namespace
}  // namespace mdm::cpu
