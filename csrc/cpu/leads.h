// The leading 16 random bits of several short rows at once: common/random.h with one Philox counter in each 64-bit
// lane.
#pragma once

#include "common/random.h"
#include "cpu/simd.h"

namespace mdm::cpu {
namespace {

// Only the low half of a counter's lane counts; the high half is left as it falls.
struct Counters {
  U64s w0, w1, w2, w3;
};

// Vectors that are done together, to hide the multiplier's latency.
constexpr int kLeadVectors = 4;

// Calls use(k, first, last) for the counters that have k * step added to word 0. Each lane of `first` holds the leads
// of its counter's first four tokens, and of `last` the other four.
template <class Use>
MDM_INLINE void for_leads(U64s key, Counters base, uint64_t step, Use use) {
  Counters c[kLeadVectors];
  for_batch<kLeadVectors>([&](int k) { c[k] = base, c[k].w0 += k * step; });
  U64s k0 = key, k1 = key >> 32;
#pragma GCC unroll 10
  for (int round = 0; round < kPhiloxRounds; ++round) {
    for_batch<kLeadVectors>([&](int k) {
      const U64s p0 = multiply_low(c[k].w0, U64s{} + kPhiloxMultiplier0);
      const U64s p1 = multiply_low(c[k].w2, U64s{} + kPhiloxMultiplier1);
      c[k] = {(p1 >> 32) ^ c[k].w1 ^ k0, p1, (p0 >> 32) ^ c[k].w3 ^ k1, p0};
    });
    k0 += kPhiloxKeyStep0, k1 += kPhiloxKeyStep1;
  }
  for_batch<kLeadVectors>(
      [&](int k) { use(k, (c[k].w0 & 0xffffffffu) | c[k].w1 << 32, (c[k].w2 & 0xffffffffu) | c[k].w3 << 32); });
}

}  // namespace
}  // namespace mdm::cpu
