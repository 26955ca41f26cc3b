// Vectors of the widest kind that this translation unit is compiled for. Arithmetic uses the compiler's vector
// extensions; the few operations that they lack are spelled out for each instruction set.
//
// Everything that includes this lives in an unnamed namespace and avoids the standard library's templates. Otherwise
// the linker could keep one AVX-512 copy of a function and hand it to the baseline.
#pragma once

#include "common/formats.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace mdm::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif

typedef float Floats __attribute__((vector_size(kBytes)));
typedef double Doubles __attribute__((vector_size(kBytes)));
typedef uint16_t U16s __attribute__((vector_size(kBytes)));
typedef uint32_t U32s __attribute__((vector_size(kBytes)));
typedef int32_t I32s __attribute__((vector_size(kBytes)));
typedef uint64_t U64s __attribute__((vector_size(kBytes)));
typedef float HalfOfFloats __attribute__((vector_size(kBytes / 2)));
typedef uint16_t HalfOfU16s __attribute__((vector_size(kBytes / 2)));

constexpr double kInfinity = __builtin_inf();

MDM_INLINE Floats splat(float x) { return x - Floats{}; }
MDM_INLINE Doubles splat(double x) { return x - Doubles{}; }

template <class Real>
using Vector = decltype(splat(Real{}));
template <class Real>
constexpr int kLanes = kBytes / sizeof(Real);

template <class V>
MDM_INLINE V load_as(const void* from) {
  V v;
  memcpy(&v, from, sizeof v);
  return v;
}
MDM_INLINE Floats load(const float* from) { return load_as<Floats>(from); }
MDM_INLINE Doubles load(const double* from) { return load_as<Doubles>(from); }

template <class V>
MDM_INLINE void store(void* to, V v) {
  memcpy(to, &v, sizeof v);
}

// larger(a, b) is NaN if b is. What a NaN in a gives differs between instruction sets.
#if defined(__AVX512F__)

// The masked forms avoid a false warning in GCC 12 about the unmasked ones, and compile to the same instructions.
MDM_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
MDM_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
MDM_INLINE Floats larger(Floats a, Floats b) { return _mm512_maskz_max_ps(0xffff, a, b); }
MDM_INLINE Doubles larger(Doubles a, Doubles b) { return _mm512_maskz_max_pd(0xff, a, b); }
MDM_INLINE Doubles widen(HalfOfFloats x) { return _mm512_maskz_cvtps_pd(0xff, x); }
MDM_INLINE U32s widen(HalfOfU16s x) { return U32s(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(x))); }
MDM_INLINE Floats from_float16(HalfOfU16s x) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(x)); }
MDM_INLINE U64s multiply_low(U64s a, U64s b) { return U64s(_mm512_maskz_mul_epu32(0xff, __m512i(a), __m512i(b))); }
MDM_INLINE unsigned greater_bits(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
MDM_INLINE unsigned greater_bits(Doubles a, Doubles b) { return _mm512_cmp_pd_mask(a, b, _CMP_GT_OQ); }
MDM_INLINE unsigned at_least_bits(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }
MDM_INLINE unsigned at_least_bits(Doubles a, Doubles b) { return _mm512_cmp_pd_mask(a, b, _CMP_GE_OQ); }
MDM_INLINE unsigned at_most_bits(U16s a, U16s b) { return _mm512_cmple_epu16_mask(__m512i(a), __m512i(b)); }
MDM_INLINE Floats pack(Floats x, unsigned bits) { return _mm512_maskz_compress_ps(bits, x); }
MDM_INLINE Doubles pack(Doubles x, unsigned bits) { return _mm512_maskz_compress_pd(bits, x); }
MDM_INLINE Floats blend(uint64_t bits, int first, Floats set, Floats clear) {
  return _mm512_mask_blend_ps(bits >> first, clear, set);
}
MDM_INLINE Doubles blend(uint64_t bits, int first, Doubles set, Doubles clear) {
  return _mm512_mask_blend_pd(bits >> first, clear, set);
}

#elif defined(__AVX2__)

MDM_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
MDM_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
MDM_INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
MDM_INLINE Doubles larger(Doubles a, Doubles b) { return _mm256_max_pd(a, b); }
MDM_INLINE Doubles widen(HalfOfFloats x) { return _mm256_cvtps_pd(x); }
MDM_INLINE U32s widen(HalfOfU16s x) { return U32s(_mm256_cvtepu16_epi32(__m128i(x))); }
MDM_INLINE Floats from_float16(HalfOfU16s x) { return _mm256_cvtph_ps(__m128i(x)); }
MDM_INLINE U64s multiply_low(U64s a, U64s b) { return U64s(_mm256_mul_epu32(__m256i(a), __m256i(b))); }
MDM_INLINE unsigned greater_bits(Floats a, Floats b) { return _mm256_movemask_ps(Floats(a > b)); }
MDM_INLINE unsigned greater_bits(Doubles a, Doubles b) { return _mm256_movemask_pd(Doubles(a > b)); }
MDM_INLINE unsigned at_least_bits(Floats a, Floats b) { return _mm256_movemask_ps(Floats(a >= b)); }
MDM_INLINE unsigned at_least_bits(Doubles a, Doubles b) { return _mm256_movemask_pd(Doubles(a >= b)); }
MDM_INLINE unsigned at_most_bits(U16s a, U16s b) {
  const __m256i flags = __m256i(a <= b);
  return _mm_movemask_epi8(_mm_packs_epi16(_mm256_castsi256_si128(flags), _mm256_extracti128_si256(flags, 1)));
}

// For each set of lanes, the 32-bit words that move it to the front, one in each 4 bits.
template <int Lanes>
struct PackOrders {
  uint32_t of[1 << Lanes] = {};
  constexpr PackOrders() {
    for (int bits = 0; bits < 1 << Lanes; ++bits)
      for (int word = 7; word >= 0; --word)
        if (bits >> (word * Lanes / 8) & 1) of[bits] = of[bits] << 4 | word;
  }
};

template <class V>
MDM_INLINE V pack(V x, unsigned bits) {
  static constexpr PackOrders<sizeof(V) / sizeof(x[0])> kOrders;
  const U32s order = (kOrders.of[bits] + U32s{}) >> U32s{0, 4, 8, 12, 16, 20, 24, 28};
  return V(_mm256_permutevar8x32_ps(Floats(x), __m256i(order)));
}

#else

MDM_INLINE Doubles widen(HalfOfFloats x) { return __builtin_convertvector(x, Doubles); }
MDM_INLINE U32s widen(HalfOfU16s x) { return __builtin_convertvector(x, U32s); }

#if defined(__aarch64__)
MDM_INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
MDM_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
MDM_INLINE Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }
MDM_INLINE Doubles larger(Doubles a, Doubles b) { return vmaxq_f64(a, b); }
MDM_INLINE Floats from_float16(HalfOfU16s x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
MDM_INLINE U64s multiply_low(U64s a, U64s b) {
  return U64s(vmull_u32(vmovn_u64(uint64x2_t(a)), vmovn_u64(uint64x2_t(b))));
}
#else
#define MDM_NO_FMA
// The product of two floats is exact in double, so this rounds as a fused multiply-add does, to one part in 2^29.
MDM_INLINE Floats fused(Floats a, Floats b, Floats c) {
  typedef double Wide __attribute__((vector_size(2 * kBytes)));
  const Wide product = __builtin_convertvector(a, Wide) * __builtin_convertvector(b, Wide);
  return __builtin_convertvector(product + __builtin_convertvector(c, Wide), Floats);
}
MDM_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return a * b + c; }
MDM_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
MDM_INLINE Doubles larger(Doubles a, Doubles b) { return a > b ? a : b; }
MDM_INLINE Floats from_float16(HalfOfU16s x) {
  return Floats{mdm::from_float16(x[0]), mdm::from_float16(x[1]), mdm::from_float16(x[2]), mdm::from_float16(x[3])};
}
#if defined(__SSE2__)
MDM_INLINE U64s multiply_low(U64s a, U64s b) { return U64s(_mm_mul_epu32(__m128i(a), __m128i(b))); }
#else
MDM_INLINE U64s multiply_low(U64s a, U64s b) { return (a & 0xffffffffu) * (b & 0xffffffffu); }
#endif
#endif

template <class Mask>
MDM_INLINE unsigned bits_of(Mask mask) {
  unsigned bits = 0;
  for (unsigned lane = 0; lane < sizeof(Mask) / sizeof(mask[0]); ++lane) bits |= mask[lane] & (1 << lane);
  return bits;
}
template <class V>
MDM_INLINE unsigned greater_bits(V a, V b) {
  return bits_of(a > b);
}
template <class V>
MDM_INLINE unsigned at_least_bits(V a, V b) {
  return bits_of(a >= b);
}

MDM_INLINE unsigned at_most_bits(U16s a, U16s b) {
  const U64s found = U64s(a <= b);
  return found[0] | found[1] ? bits_of(a <= b) : 0;
}

template <class V>
MDM_INLINE V pack(V x, unsigned bits) {
  V packed = x;
  for (unsigned lane = 0, to = 0; lane < sizeof(V) / sizeof(x[0]); to += bits >> lane++ & 1) packed[to] = x[lane];
  return packed;
}

#endif

#if !defined(__AVX512F__)
// Each lane from `set` or from `clear`, as the bits from `first` on say. Vectors in one half of them share a broadcast.
template <class V>
MDM_INLINE V blend(uint64_t bits, int first, V set, V clear) {
  U32s own_bit;
  for (int word = 0; word < kLanes<float>; ++word) own_bit[word] = 1u << word * sizeof(float) / sizeof(set[0]);
  own_bit <<= first % 32;
  return V(((uint32_t(bits >> first / 32 * 32) + U32s{}) & own_bit) == 0 ? U32s(clear) : U32s(set));
}
#endif

// A bit for each of 64 bools.
MDM_INLINE uint64_t nonzero_bits(const uint8_t* flags) {
#if defined(__AVX512F__)
  return _mm512_test_epi8_mask(load_as<__m512i>(flags), _mm512_set1_epi8(-1));
#elif defined(__AVX2__)
  const auto zeros = [&](int i) -> uint32_t {
    return _mm256_movemask_epi8(_mm256_cmpeq_epi8(load_as<__m256i>(flags + i), __m256i{}));
  };
  return ~(uint64_t{zeros(32)} << 32 | zeros(0));
#else
  uint64_t bits = 0;
  // The product gathers the low bits of eight bytes, each 0 or 1, in its top byte.
  for (int i = 0; i < 64; i += 8) bits |= load_as<uint64_t>(flags + i) * 0x0102040810204080 >> 56 << i;
  return bits;
#endif
}

// Fused where the hardware has it. The error bound allows for either.
MDM_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#ifdef MDM_NO_FMA
  return a * b + c;
#else
  return fused(a, b, c);
#endif
}

// A processor overlaps only instructions that lie close together, so long chains are written a batch at a time.
constexpr int kBatch = kBytes == 64 ? 8 : 4;

template <int N = kBatch, class Step>
MDM_INLINE void for_batch(Step step) {
#pragma GCC unroll 8
  for (int k = 0; k < N; ++k) step(k);
}

// Of every four lanes: a's second and fourth, then b's.
MDM_INLINE U32s odd_lanes_of(U32s a, U32s b) {
#if defined(__AVX512F__)
  return U32s(_mm512_maskz_shuffle_ps(0xffff, Floats(a), Floats(b), 0xdd));
#elif defined(__AVX2__)
  return U32s(_mm256_shuffle_ps(Floats(a), Floats(b), 0xdd));
#elif defined(__SSE2__)
  return U32s(_mm_shuffle_ps(Floats(a), Floats(b), 0xdd));
#else
  return U32s{a[1], a[3], b[1], b[3]};
#endif
}

// Half 0 or 1 of a vector. Copying its lanes is the form that compilers turn into a register move.
template <int kHalf, class Real, int Bytes, class V>
MDM_INLINE auto half(V v) {
  typedef Real Half __attribute__((vector_size(Bytes / 2)));
  constexpr int kCount = Bytes / 2 / sizeof(Real), i = kHalf * kCount;
  if constexpr (kCount == 8) {
    return Half{v[i], v[i + 1], v[i + 2], v[i + 3], v[i + 4], v[i + 5], v[i + 6], v[i + 7]};
  } else if constexpr (kCount == 4) {
    return Half{v[i], v[i + 1], v[i + 2], v[i + 3]};
  } else {
    return Half{v[i], v[i + 1]};
  }
}

// Combines the lanes by halving the vector.
template <class Real, int Bytes, class V, class Combine>
MDM_INLINE Real fold(V v, Combine combine) {
  if constexpr (Bytes == 2 * sizeof(Real)) {
    return combine(v[0], v[1]);
  } else {
    return fold<Real, Bytes / 2>(combine(half<0, Real, Bytes>(v), half<1, Real, Bytes>(v)), combine);
  }
}

template <int kHalf>
MDM_INLINE Doubles widen_half(Floats v) {
  return widen(half<kHalf, float, kBytes>(v));
}

// The vector of lane(0), lane(1), ..., which are floats or doubles. Floats are widened all at once.
template <class Lane>
MDM_INLINE Doubles from_lanes(Lane lane) {
  const auto built = [&](auto empty) {
    using V = decltype(empty);
    if constexpr (sizeof(V) / sizeof(empty[0]) == 8) {
      return V{lane(0), lane(1), lane(2), lane(3), lane(4), lane(5), lane(6), lane(7)};
    } else if constexpr (sizeof(V) / sizeof(empty[0]) == 4) {
      return V{lane(0), lane(1), lane(2), lane(3)};
    } else {
      return V{lane(0), lane(1)};
    }
  };
  if constexpr (sizeof(lane(0)) == 4) {
    return widen(built(HalfOfFloats{}));
  } else {
    return built(Doubles{});
  }
}

MDM_INLINE HalfOfFloats narrow(Doubles v) { return __builtin_convertvector(v, HalfOfFloats); }

// Beyond a float's range it is infinite, which a plain cast does not promise.
MDM_INLINE float rounded_to_float(double x) { return narrow(splat(x))[0]; }

MDM_INLINE Doubles add_halves(Floats v) { return widen_half<0>(v) + widen_half<1>(v); }
MDM_INLINE Doubles add_halves(Doubles v) { return v; }

MDM_INLINE double total(Doubles v) {
  return fold<double, kBytes>(v, [](auto a, auto b) { return a + b; });
}
MDM_INLINE float largest(Floats v) {
  return fold<float, kBytes>(v, [](auto a, auto b) { return a > b ? a : b; });
}
MDM_INLINE double largest(Doubles v) {
  return fold<double, kBytes>(v, [](auto a, auto b) { return a > b ? a : b; });
}

// The array is padded with zeros to whole vectors.
MDM_INLINE double sum_of(const double* values, int count) {
  Doubles sum = {};
  for (int i = 0; i < count; i += kLanes<double>) sum += load(values + i);
  return total(sum);
}

// The weights that are below `bound`, and 0 for the rest. Their bits have the same order, and more of a processor's
// units can compare integers.
MDM_INLINE Floats if_lighter(Floats weights, float bound) {
  return I32s(weights) < I32s(splat(bound)) ? weights : Floats{};
}

// A bit for each lane of four comparisons' results.
MDM_INLINE uint64_t lane_bits(const I32s* masks) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const auto pair = [&](int k) { return _mm256_packs_epi32(__m256i(masks[k]), __m256i(masks[k + 1])); };
  const __m256i bytes = _mm256_packs_epi16(pair(0), pair(2));
  return uint32_t(_mm256_movemask_epi8(_mm256_permutevar8x32_epi32(bytes, __m256i(I32s{0, 4, 1, 5, 2, 6, 3, 7}))));
#else
  uint64_t bits = 0;
  for_batch<4>(
      [&](int k) { bits |= uint64_t{greater_bits(masks[k] ? splat(1.0f) : Floats{}, Floats{})} << k * kLanes<float>; });
  return bits;
#endif
}

template <class V>
MDM_INLINE bool any_nan(V v) {
  return at_least_bits(v, v) != (1u << sizeof(V) / sizeof(v[0])) - 1;
}

// The first i < count with values[i] >= top, or -1.
template <class Real>
MDM_INLINE int first_at_least(const Real* values, int count, Real top) {
  for (int i = 0; i < count; i += kLanes<Real>) {
    const unsigned bits = at_least_bits(load(values + i), splat(top));
    if (bits) return i + __builtin_ctz(bits);
  }
  return -1;
}

}  // namespace
}  // namespace mdm::cpu
