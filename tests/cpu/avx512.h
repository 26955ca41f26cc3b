// The AVX-512 intrinsics that simd.h uses, a lane at a time, so that any x86 machine can test the 64-byte kernels.
#pragma once

#include <immintrin.h>

#include <cmath>
#include <cstdint>

#define __AVX512F__ 1

namespace emulated {

template <class Lane>
using Wide [[gnu::vector_size(64)]] = Lane;

template <class Lane, class Function>
Wide<Lane> lanes(uint64_t mask, Function lane) {
  Wide<Lane> result{};
  for (int i = 0; i < int(64 / sizeof(Lane)); ++i)
    if (mask >> i & 1) result[i] = lane(i);
  return result;
}

template <class Lane, class Function>
uint64_t bits(Function holds) {
  uint64_t result = 0;
  for (int i = 0; i < int(64 / sizeof(Lane)); ++i) result |= uint64_t{holds(i)} << i;
  return result;
}

template <class Lane>
Wide<Lane> fmadd(Wide<Lane> a, Wide<Lane> b, Wide<Lane> c) {
  return lanes<Lane>(~0, [&](int i) { return std::fma(a[i], b[i], c[i]); });
}

// As the instruction does, it gives b if either is NaN.
template <class Lane>
Wide<Lane> max(uint64_t mask, Wide<Lane> a, Wide<Lane> b) {
  return lanes<Lane>(mask, [&](int i) { return a[i] > b[i] ? a[i] : b[i]; });
}

template <class Lane, int kPredicate>
uint64_t compare(Wide<Lane> a, Wide<Lane> b) {
  static_assert(kPredicate == _CMP_GT_OQ || kPredicate == _CMP_GE_OQ);
  return bits<Lane>([&](int i) { return kPredicate == _CMP_GT_OQ ? a[i] > b[i] : a[i] >= b[i]; });
}

template <class Lane>
Wide<Lane> compress(uint64_t mask, Wide<Lane> x) {
  Wide<Lane> result{};
  for (int i = 0, kept = 0; i < int(64 / sizeof(Lane)); ++i)
    if (mask >> i & 1) result[kept++] = x[i];
  return result;
}

template <class Lane>
Wide<Lane> blend(uint64_t mask, Wide<Lane> clear, Wide<Lane> set) {
  return lanes<Lane>(~0, [&](int i) { return mask >> i & 1 ? set[i] : clear[i]; });
}

inline Wide<float> shuffle(uint64_t mask, Wide<float> a, Wide<float> b, int order) {
  return lanes<float>(mask, [&](int i) { return (i & 2 ? b : a)[i / 4 * 4 + (order >> i % 4 * 2 & 3)]; });
}

inline Wide<double> widen_floats(uint64_t mask, __m256 x) {
  return lanes<double>(mask, [&](int i) { return x[i]; });
}

inline Wide<uint32_t> widen_words(uint64_t mask, __m256i x) {
  return lanes<uint32_t>(mask, [&](int i) { return __v16hu(x)[i]; });
}

inline Wide<float> widen_halves(uint64_t mask, __m256i x) {
  return lanes<float>(mask, [&](int i) { return _cvtsh_ss(__v16hu(x)[i]); });
}

inline Wide<uint64_t> multiply_low(uint64_t mask, __m512i a, __m512i b) {
  return lanes<uint64_t>(mask, [&](int i) { return uint64_t{uint32_t(a[i])} * uint32_t(b[i]); });
}

inline uint64_t words_at_most(__m512i a, __m512i b) {
  return bits<uint16_t>([&](int i) { return Wide<uint16_t>(a)[i] <= Wide<uint16_t>(b)[i]; });
}

inline uint64_t bytes_in_common(__m512i a, __m512i b) {
  return bits<uint8_t>([&](int i) { return Wide<uint8_t>(a & b)[i] != 0; });
}

inline __m512i repeated_byte(uint8_t byte) { return __m512i(Wide<uint8_t>{} + byte); }

}  // namespace emulated

#define _mm512_fmadd_ps emulated::fmadd<float>
#define _mm512_fmadd_pd emulated::fmadd<double>
#define _mm512_maskz_max_ps emulated::max<float>
#define _mm512_maskz_max_pd emulated::max<double>
#define _mm512_cmp_ps_mask(a, b, predicate) emulated::compare<float, predicate>(a, b)
#define _mm512_cmp_pd_mask(a, b, predicate) emulated::compare<double, predicate>(a, b)
#define _mm512_maskz_compress_ps emulated::compress<float>
#define _mm512_maskz_compress_pd emulated::compress<double>
#define _mm512_mask_blend_ps emulated::blend<float>
#define _mm512_mask_blend_pd emulated::blend<double>
#define _mm512_maskz_shuffle_ps emulated::shuffle
#define _mm512_maskz_cvtps_pd emulated::widen_floats
#define _mm512_maskz_cvtepu16_epi32 emulated::widen_words
#define _mm512_maskz_cvtph_ps emulated::widen_halves
#define _mm512_maskz_mul_epu32 emulated::multiply_low
#define _mm512_cmple_epu16_mask emulated::words_at_most
#define _mm512_test_epi8_mask emulated::bytes_in_common
#define _mm512_set1_epi8 emulated::repeated_byte
