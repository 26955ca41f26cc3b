// The four float formats of a row, and their exact upcasts.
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

// Element `index` of a row. A tensor made from a byte buffer need not be aligned to its elements.
MDM_INLINE double stored_value(const char* row, Format format, int64_t index) {
  const char* const at = row + index * element_bytes(format);
  if (format == Format::kFloat64) return load_unaligned<double>(at);
  if (format == Format::kFloat32) return load_unaligned<float>(at);
  const uint16_t bits = load_unaligned<uint16_t>(at);
  return format == Format::kFloat16 ? from_float16(bits) : from_bfloat16(bits);
}

}  // namespace mdm
