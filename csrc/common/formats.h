// The four float formats of a row, and their conversions.
#pragma once

#include "common/portable.h"

namespace mdm {

// The order of DTYPES in mdm_kernels/_core/limits.py.
enum class Format : int { kFloat16, kBFloat16, kFloat32, kFloat64 };

MDM_INLINE int element_bytes(Format format) {
  return format == Format::kFloat64 ? 8 : format == Format::kFloat32 ? 4 : 2;
}

MDM_INLINE float from_bfloat16(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }

MDM_INLINE float from_float16(uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000u} << 16;
  const uint32_t magnitude = bits & 0x7fffu;
  if (magnitude < 0x400u) return bit_cast<float>(sign | bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f));
  const uint32_t rebias = magnitude >= 0x7c00u ? 224u : 112u;  // Infinity and NaN keep an exponent of all ones.
  return bit_cast<float>(sign | ((magnitude << 13) + (rebias << 23)));
}

// These two round to the nearest, with ties to even. They take a float or a vector of them, and give 32-bit words.
template <class Words, class Reals>
MDM_INLINE Words to_bfloat16(Reals x) {
  const Words bits = bit_cast<Words>(x);
  return x == x ? (bits + 0x7fffu + (bits >> 16 & 1)) >> 16 : bits >> 16 | 0x40;
}

template <class Words, class Reals>
MDM_INLINE Words to_float16(Reals x) {
  const Words bits = bit_cast<Words>(x), magnitude = bits & 0x7fffffffu;
  const Words normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1)) >> 13;
  // Beside 0.5, a float32's last bit is worth the least float16, so the sum does the rounding.
  const Words subnormal = bit_cast<Words>(bit_cast<Reals>(magnitude) + 0.5f) - 0x3f000000u;
  const Words finite = magnitude < (113u << 23) ? subnormal : normal;
  const Words beyond = x == x ? Words{} + 0x7c00u : Words{} + 0x7e00u;
  return (bits >> 16 & 0x8000u) | (magnitude < (143u << 23) ? finite : beyond);
}

// Element `index` of a row. A tensor made from a byte buffer need not be aligned to its elements.
MDM_INLINE double stored_value(const char* row, Format format, int64_t index) {
  const char* const at = row + index * element_bytes(format);
  if (format == Format::kFloat64) return load_unaligned<double>(at);
  if (format == Format::kFloat32) return load_unaligned<float>(at);
  const uint16_t bits = load_unaligned<uint16_t>(at);
  return format == Format::kFloat16 ? from_float16(bits) : from_bfloat16(bits);
}

}  // namespace mdm
