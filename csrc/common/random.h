// The random stream: Philox4x32-10 keyed by logical coordinates. docs/reference/randomness.md gives the layout, and
// mdm_kernels/backends/_reference/philox.py is its specification. Users' seeds depend on every line here.
#pragma once

#include <cmath>

#include "common/per_row.h"

namespace mdm {

// The first values of Purpose in mdm_kernels/_core/rng.py.
enum Purpose : uint32_t { kInverseCdf, kGumbelLead, kGumbelTail, kChoice, kTime, kCoin, kStay, kRank };

constexpr uint32_t kPhiloxMultiplier0 = 0xD2511F53, kPhiloxMultiplier1 = 0xCD9E8D57;
constexpr uint32_t kPhiloxKeyStep0 = 0x9E3779B9, kPhiloxKeyStep1 = 0xBB67AE85;
constexpr int kPhiloxRounds = 10;
constexpr int kTokensPerLead = 8;

struct Words {
  uint32_t w0, w1, w2, w3;
};

MDM_INLINE uint64_t wide_product(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  // Written in C++, this gains an addition of zero from nvcc 13: two more instructions for each logit of a race.
  uint64_t product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
#else
  return uint64_t{a} * b;
#endif
}

MDM_INLINE Words philox(uint64_t key, Words c) {
  uint32_t k0 = static_cast<uint32_t>(key), k1 = static_cast<uint32_t>(key >> 32);
  for (int round = 0; round < kPhiloxRounds; ++round) {
    const uint64_t p0 = wide_product(c.w0, kPhiloxMultiplier0), p1 = wide_product(c.w2, kPhiloxMultiplier1);
    c = {static_cast<uint32_t>(p1 >> 32) ^ c.w1 ^ k0, static_cast<uint32_t>(p1),
         static_cast<uint32_t>(p0 >> 32) ^ c.w3 ^ k1, static_cast<uint32_t>(p0)};
    k0 += kPhiloxKeyStep0;
    k1 += kPhiloxKeyStep1;
  }
  return c;
}

// The randomness of one row.
struct RowKeys {
  uint64_t key;
  uint64_t offset;
  uint32_t row;

  MDM_INLINE Words counter(uint32_t purpose, uint32_t index) const {
    return {index, row, static_cast<uint32_t>(offset), static_cast<uint32_t>(offset >> 32) << 8 | purpose};
  }

  MDM_INLINE Words words(uint32_t purpose, uint32_t index) const { return philox(key, counter(purpose, index)); }

  // In [0, 1), with 53 random bits.
  MDM_INLINE double uniform(uint32_t purpose, uint32_t index) const {
    const Words w = words(purpose, index);
    return static_cast<double>(static_cast<int64_t>(uint64_t{w.w0} << 21 | w.w1 >> 11)) * 0x1p-53;
  }

  // The leading 16 bits of a token's v: one of the eight halves, low half first, of the words at token / 8.
  MDM_INLINE uint32_t lead(uint32_t token) const {
    const Words w = words(kGumbelLead, token / kTokensPerLead);
    const uint32_t word = token & 4 ? (token & 2 ? w.w3 : w.w2) : (token & 2 ? w.w1 : w.w0);
    return token & 1 ? word >> 16 : word & 0xffffu;
  }

  // A token's E = -log(1 - v), where v in [2^-69, 1 - 2^-53] lies between lead / 2^16 and (lead + 1) / 2^16.
  MDM_INLINE double exponential(uint32_t token, uint32_t lead) const {
    const Words w = words(kGumbelTail, token);
    const double tail = (static_cast<double>(static_cast<int64_t>(uint64_t{w.w0} << 20 | w.w1 >> 12)) + 0.5) * 0x1p-52;
    const double v = (lead + tail) * 0x1p-16;
    return -log1p(-(v < 1.0 ? v : 1.0 - 0x1p-53));
  }
};

// `RngKeys` in mdm_kernels/_core/rng.py.
struct RngKeys {
  PerRow<int64_t> seed, offset;
  const int64_t* ids = nullptr;

  MDM_INLINE RowKeys at(uint32_t place) const {
    const uint32_t id = ids ? static_cast<uint32_t>(ids[place]) : place;
    const uint32_t row = seed.values ? id % seed.rows_per_value : id;
    return {static_cast<uint64_t>(seed[id]), static_cast<uint64_t>(offset[id]), row};
  }

  MDM_FIELDS(seed, offset, ids)
};

}  // namespace mdm
