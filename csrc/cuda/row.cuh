// Reads a row in groups of 8 tokens, the number that one Philox call serves. Groups start at multiples of 8 whatever
// the row's address, so no result depends on alignment or strides. No byte outside the row is read.
#pragma once

#include "cuda/bans.cuh"

namespace mdm::cuda {

// The value of a token that cannot be drawn.
MDM_DEVICE float nothing(const Law& law) { return law.weights ? 0.0f : -kInfinity; }

// Of an entry that is not skipped.
class Row {
 public:
  MDM_DEVICE Row(const Draw& call, int64_t n)
      : rows_(call.rows),
        law_(call.law),
        bytes_(element_bytes(rows_.format)),
        dense_bytes_(rows_.token_stride == 1 ? rows_.vocabulary * bytes_ : 0),
        data_(rows_.data(n)),
        place_(static_cast<uint32_t>(rows_.place(n))) {}

  // Reads kGroups groups, a stripe apart, from token `first` on. Tokens that are excluded, not allowed or past the end
  // become `nothing`. An allowed value that makes the row invalid becomes NaN or +inf, even if it is excluded.
  template <class Real, int kGroups>
  MDM_DEVICE void read(int first, Real (&x)[kGroups][kGroup]) const {
    load(first, x);
    if (law_.weights) settle_negatives(x);
    if (law_.allowed.flags) keep_allowed(first, x);
    if (any_excluded(law_.exclude, first, first + extent(kGroups))) exclude(first, x);
  }

  MDM_DEVICE bool is_banned(int token) const {
    return !law_.allowed.allows(law_.allowed.row(place_), token) || law_.exclude.contains(token);
  }

  // One logit of a valid row, as `read` gives it.
  MDM_DEVICE double logit(int token) const { return is_banned(token) ? -kInfinity : stored<double>(token); }

  MDM_DEVICE int vocabulary() const { return rows_.vocabulary; }

  // One value as it is stored. As everywhere, Real is double if the format is.
  template <class Real>
  MDM_DEVICE Real stored(int token) const {
    const int64_t index = token * rows_.token_stride;
    if (sizeof(Real) == 8 && rows_.format == Format::kFloat64) {
      return __ldg(reinterpret_cast<const Real*>(data_) + index);
    }
    if (rows_.format == Format::kFloat32) return __ldg(reinterpret_cast<const float*>(data_) + index);
    const uint16_t bits = __ldg(reinterpret_cast<const uint16_t*>(data_) + index);
    return rows_.format == Format::kFloat16 ? widen_half(bits) : from_bfloat16(bits);
  }

  // Asks L2 for 32 tokens for each lane, from `first` on. That keeps memory busy during arithmetic, with no registers.
  template <class Real>
  MDM_DEVICE void prefetch_tile(int first) const {
    const int offset = (first + lane() * 32) * bytes_;
    const int end = offset + 32 * bytes_;  // Fault site: prefetch_end
    if (end > dense_bytes_) return;
    prefetch(data_ + offset);
    if (bytes_ > 2) prefetch(data_ + offset + 64);
    if (sizeof(Real) == 8 && bytes_ > 4) prefetch(data_ + offset + 128), prefetch(data_ + offset + 192);
  }

 private:
  template <int kVectors>
  static MDM_DEVICE void load_vectors(const char* address, uint32_t (&words)[4 * kVectors]) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const uint4 vector = __ldg(reinterpret_cast<const uint4*>(address) + v);
      words[4 * v] = vector.x, words[4 * v + 1] = vector.y, words[4 * v + 2] = vector.z, words[4 * v + 3] = vector.w;
    }
  }

  // A group that starts `skew` bytes into an aligned vector. The extra vector is also the next lane's first, so it
  // costs no traffic to memory. Registers have no run-time index, so the words move in steps of 8, 4 and 2 bytes.
  template <int kBytes>
  static MDM_DEVICE void load_skewed(const char* address, int skew, uint32_t (&words)[2 * kBytes]) {
    constexpr int kWords = 2 * kBytes;
    uint32_t wide[kWords + 4];
    load_vectors<kBytes / 2 + 1>(address - skew, wide);
#pragma unroll
    for (int i = 0; i < kWords + 2; ++i) wide[i] = skew & 8 ? wide[i + 2] : wide[i];
#pragma unroll
    for (int i = 0; i < kWords + 1; ++i) wide[i] = kBytes <= 4 && skew & 4 ? wide[i + 1] : wide[i];
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = kBytes == 2 ? __funnelshift_r(wide[i], wide[i + 1], 8 * skew) : wide[i];
  }

  // For strided rows and the ends of the others.
  template <class Bits>
  MDM_DEVICE void load_singly(int first, Bits padding, uint32_t (&words)[2 * sizeof(Bits)]) const {
    int64_t index = first * rows_.token_stride;
#pragma unroll
    for (int k = 0; k < kGroup; ++k, index += rows_.token_stride) {
      const bool exists = first + k < rows_.vocabulary;  // Fault site: token_exists
      const Bits bits = exists ? __ldg(reinterpret_cast<const Bits*>(data_) + index) : padding;
      if constexpr (sizeof(Bits) == 2) {
        words[k / 2] = k % 2 ? words[k / 2] | uint32_t{bits} << 16 : bits;
      } else if constexpr (sizeof(Bits) == 4) {
        words[k] = bits;
      } else {
        words[2 * k] = static_cast<uint32_t>(bits), words[2 * k + 1] = static_cast<uint32_t>(bits >> 32);
      }
    }
  }

  template <class Bits, int kGroups>
  MDM_DEVICE void load_words(int first, Bits minus_infinity, uint32_t (&words)[kGroups][2 * sizeof(Bits)]) const {
    constexpr int kBytes = sizeof(Bits);
    const int skew = reinterpret_cast<uintptr_t>(data_) % 16;          // Fault site: skew
    const int from = first * kBytes - skew;                            // Fault site: load_start
    const int to = from + extent(kGroups) * kBytes + (skew ? 16 : 0);  // Fault site: load_end
    if (from < 0 || to > dense_bytes_) {
      const Bits padding = law_.weights ? 0 : minus_infinity;
#pragma unroll
      for (int j = 0; j < kGroups; ++j) load_singly(first + j * kStripe, padding, words[j]);
      return;
    }
    const char* address = data_ + first * kBytes;
    if (skew) {
#pragma unroll
      for (int j = 0; j < kGroups; ++j) load_skewed<kBytes>(address + j * kStripe * kBytes, skew, words[j]);
    } else {
#pragma unroll
      for (int j = 0; j < kGroups; ++j) load_vectors<kBytes / 2>(address + j * kStripe * kBytes, words[j]);
    }
  }

  template <class Real, int kGroups, class Value>
  static MDM_DEVICE void fill(Real (&x)[kGroups][kGroup], Value value) {
#pragma unroll
    for (int i = 0; i < kGroups * kGroup; ++i) x[i / kGroup][i % kGroup] = value(i / kGroup, i % kGroup);
  }

  template <class Real, int kGroups>
  MDM_DEVICE void load(int first, Real (&x)[kGroups][kGroup]) const {
    if constexpr (sizeof(Real) == 8) {
      if (rows_.format == Format::kFloat64) {
        uint32_t words[kGroups][16];
        load_words<unsigned long long>(first, 0xfffull << 52, words);
        fill(x, [&](int j, int k) { return bit_cast<double>(uint64_t{words[j][2 * k + 1]} << 32 | words[j][2 * k]); });
        return;
      }
    }
    if (rows_.format == Format::kFloat32) {
      uint32_t words[kGroups][8];
      load_words<uint32_t>(first, 0xff800000, words);
      fill(x, [&](int j, int k) { return bit_cast<float>(words[j][k]); });
      return;
    }
    uint32_t words[kGroups][4];
    load_words<uint16_t>(first, rows_.format == Format::kFloat16 ? 0xfc00 : 0xff80, words);
    if (rows_.format == Format::kFloat16) {
      fill(x, [&](int j, int k) { return widen_half(words[j][k / 2] >> k % 2 * 16); });
    } else {
      fill(x,
           [&](int j, int k) { return bit_cast<float>(k % 2 ? words[j][k / 2] & ~0xffffu : words[j][k / 2] << 16); });
    }
  }

  template <class Real, int kGroups>
  MDM_DEVICE void settle_negatives(Real (&x)[kGroups][kGroup]) const {
    const Real replacement = law_.negatives_are_zero ? 0.0f : NAN;
    fill(x, [&](int j, int k) { return x[j][k] < 0 ? replacement : x[j][k]; });
  }

  template <class Real, int kGroups>
  MDM_DEVICE void keep_allowed(int first, Real (&x)[kGroups][kGroup]) const {
    const uint8_t* const mask = law_.allowed.row(place_);
    const unsigned bits = law_.allowed.packed ? allowed_by_bits<kGroups>(mask, rows_.vocabulary, first)
                                              : allowed_by_flags<kGroups>(mask, rows_.vocabulary, first);
    const Real gone = nothing(law_);
    fill(x, [&](int j, int k) { return bits >> (j * kGroup + k) & 1 ? x[j][k] : gone; });
  }

  template <class Real, int kGroups>
  MDM_DEVICE void exclude(int first, Real (&x)[kGroups][kGroup]) const {
    unsigned bits = 0;
#pragma unroll 1
    for (int j = 0; j < kGroups; ++j) bits |= excluded_bits(law_.exclude, first + j * kStripe) << j * kGroup;
    if (!bits) return;
    const Real gone = nothing(law_);
    fill(x, [&](int j, int k) { return bits >> (j * kGroup + k) & 1 && x[j][k] < kInfinity ? gone : x[j][k]; });
  }

  const Rows& rows_;
  const Law& law_;
  const int bytes_;        // In one value.
  const int dense_bytes_;  // In the row, or 0 if it is strided.
  const char* const data_;
  const uint32_t place_;  // The mask's row is found at each use, which saves a register.
};

}  // namespace mdm::cuda
