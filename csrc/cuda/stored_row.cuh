// Loads a row of a tensor in groups of 8 tokens, the number that one Philox call serves. Groups start at multiples of 8
// whatever the row's address, so no result depends on alignment or strides. No byte outside the row is read.
#pragma once

#include "cuda/bans.cuh"

namespace mdm::cuda {

template <class Real, int kGroups, int kCount, class Value>
MDM_DEVICE void fill(Real (&x)[kGroups][kCount], Value value) {
#pragma unroll
  for (int i = 0; i < kGroups * kCount; ++i) x[i / kCount][i % kCount] = value(i / kCount, i % kCount);
}

// Calls load(j, group) to get each x[j]. With kLoop there is one copy of that code, and the groups rotate through the
// registers, which have no run-time index.
template <bool kLoop, class T, int kGroups, int kCount, class Load>
MDM_DEVICE void fill_by_groups(T (&x)[kGroups][kCount], Load load) {
  fill(x, [](int, int) { return 0; });
#pragma unroll(kLoop ? 1 : kGroups)
  for (int turn = 0; turn < kGroups; ++turn) {
    T group[1][kCount];
    load(turn, group);
    fill(x, [&](int j, int k) { return j + 1 < kGroups ? x[j + 1][k] : group[0][k]; });
  }
}

// Moves `wide` down by `skew` < 16 bytes, a multiple of kBytes. Registers have no run-time index, so the words move in
// steps of 8, 4 and 2 bytes.
template <int kBytes, int kWords>
MDM_DEVICE void shift_words(uint32_t (&wide)[kWords + 4], int skew, uint32_t (&words)[kWords]) {
#pragma unroll
  for (int i = 0; i < kWords + 2; ++i) wide[i] = skew & 8 ? wide[i + 2] : wide[i];
#pragma unroll
  for (int i = 0; i < kWords + 1; ++i) wide[i] = kBytes <= 4 && skew & 4 ? wide[i + 1] : wide[i];
#pragma unroll
  for (int i = 0; i < kWords; ++i) words[i] = kBytes == 2 ? __funnelshift_r(wide[i], wide[i + 1], 8 * skew) : wide[i];
}

class StoredRow {
 public:
  // Tokens past the end read as -inf, or as 0 in a row of weights.
  MDM_DEVICE StoredRow(const char* data, Format format, int64_t token_stride, int vocabulary, bool weights)
      : data_(data),
        format_(format),
        token_stride_(token_stride),
        vocabulary_(vocabulary),
        bytes_(element_bytes(format)),
        dense_bytes_(token_stride == 1 ? vocabulary * bytes_ : 0),
        weights_(weights) {}

  // kGroups groups, a stripe apart, from token `first` on. The format must not be float64. kCompact makes the code
  // smaller, and a strided row slower.
  template <bool kCompact = false, int kGroups>
  MDM_DEVICE void load(int first, float (&x)[kGroups][kGroup]) const {
    if (format_ == Format::kFloat32) {
      uint32_t words[kGroups][8];
      load_words<uint32_t, kCompact>(first, 0xff800000, words);
      fill(x, [&](int j, int k) { return bit_cast<float>(words[j][k]); });
      return;
    }
    uint32_t words[kGroups][4];
    load_words<uint16_t, kCompact>(first, format_ == Format::kFloat16 ? 0xfc00 : 0xff80, words);
    if (format_ == Format::kFloat16) {
      fill(x, [&](int j, int k) { return widen_half(words[j][k / 2] >> k % 2 * 16); });
    } else {
      fill(x,
           [&](int j, int k) { return bit_cast<float>(k % 2 ? words[j][k / 2] & ~0xffffu : words[j][k / 2] << 16); });
    }
  }

  // One group, in any format.
  MDM_DEVICE void load(int first, double (&x)[1][kGroup]) const {
    if (format_ == Format::kFloat64) {
      uint32_t words[1][16];
      load_words<unsigned long long>(first, 0xfffull << 52, words);
      fill(x, [&](int, int k) { return bit_cast<double>(uint64_t{words[0][2 * k + 1]} << 32 | words[0][2 * k]); });
    } else {
      float narrow[1][kGroup];
      load(first, narrow);
      fill(x, [&](int, int k) { return narrow[0][k]; });
    }
  }

  // As everywhere, Real is double if the format is.
  template <class Real>
  MDM_DEVICE Real at(int token) const {
    const int64_t index = token * token_stride_;
    if (sizeof(Real) == 8 && format_ == Format::kFloat64) return __ldg(reinterpret_cast<const Real*>(data_) + index);
    if (format_ == Format::kFloat32) return __ldg(reinterpret_cast<const float*>(data_) + index);
    const uint16_t bits = __ldg(reinterpret_cast<const uint16_t*>(data_) + index);
    return format_ == Format::kFloat16 ? widen_half(bits) : from_bfloat16(bits);
  }

  // Asks L2 for 32 tokens from `first` on. That keeps memory busy during arithmetic, with no registers.
  template <class Real>
  MDM_DEVICE void prefetch_tokens(int first) const {
    const int offset = first * bytes_;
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
  // costs no traffic to memory.
  template <int kBytes>
  static MDM_DEVICE void load_skewed(const char* address, int skew, uint32_t (&words)[2 * kBytes]) {
    uint32_t wide[2 * kBytes + 4];
    load_vectors<kBytes / 2 + 1>(address - skew, wide);
    shift_words<kBytes>(wide, skew, words);
  }

  // For strided rows and the ends of the others.
  template <class Bits>
  MDM_DEVICE void load_singly(int first, Bits padding, uint32_t (&words)[2 * sizeof(Bits)]) const {
    // Relative to `first`, or the compiler keeps every token's offset in a register throughout the kernel.
    const Bits* address = reinterpret_cast<const Bits*>(data_) + first * token_stride_;
#pragma unroll
    for (int k = 0; k < kGroup; ++k, address += token_stride_) {
      const bool exists = k < vocabulary_ - first;  // Fault site: token_exists
      const Bits bits = exists ? __ldg(address) : padding;
      if constexpr (sizeof(Bits) == 2) {
        words[k / 2] = k % 2 ? words[k / 2] | uint32_t{bits} << 16 : bits;
      } else if constexpr (sizeof(Bits) == 4) {
        words[k] = bits;
      } else {
        words[2 * k] = static_cast<uint32_t>(bits), words[2 * k + 1] = static_cast<uint32_t>(bits >> 32);
      }
    }
  }

  template <class Bits, bool kCompact = false, int kGroups>
  MDM_DEVICE void load_words(int first, Bits minus_infinity, uint32_t (&words)[kGroups][2 * sizeof(Bits)]) const {
    constexpr int kBytes = sizeof(Bits);
    const int skew = reinterpret_cast<uintptr_t>(data_) % 16;          // Fault site: skew
    const int from = first * kBytes - skew;                            // Fault site: load_start
    const int to = from + extent(kGroups) * kBytes + (skew ? 16 : 0);  // Fault site: load_end
    if (from < 0 || to > dense_bytes_) {
      const Bits padding = weights_ ? 0 : minus_infinity;
      fill_by_groups<kCompact>(words, [&](int j, auto& group) { load_singly(first + j * kStripe, padding, group[0]); });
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

  const char* const data_;
  const Format format_;
  const int64_t token_stride_;
  const int vocabulary_;
  const int bytes_;        // In one value.
  const int dense_bytes_;  // In the row, or 0 if it is strided.
  const bool weights_;
};

}  // namespace mdm::cuda
