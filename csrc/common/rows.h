// Which rows a call reads, and where they lie: `Rows` in mdm_kernels/_core/kernels.py, which defines place and pick.
#pragma once

#include "common/fields.h"
#include "common/formats.h"

namespace mdm {

// `Layout` in mdm_kernels/backends/_layout.py.
struct Layout {
  uint32_t inner = 1;
  int64_t outer_stride = 0, inner_stride = 0;
  const int64_t* starts = nullptr;

  // In elements.
  MDM_INLINE int64_t start(uint32_t row) const {
    if (starts) return starts[row];
    return inner == 1 ? row * outer_stride : row / inner * outer_stride + row % inner * inner_stride;
  }

  MDM_FIELDS(inner, outer_stride, inner_stride, starts)
};

struct Rows {
  const char* values = nullptr;
  Format format = Format::kFloat32;
  int vocabulary = 0;
  Layout layout;
  int64_t token_stride = 1;
  int64_t size = 0;
  const int64_t* places = nullptr;
  const int64_t* picks = nullptr;

  // Negative if entry n is skipped. Nothing may then be looked up by it.
  MDM_INLINE int64_t place(int64_t n) const { return places ? places[n] : n; }

  MDM_INLINE const char* data(int64_t n) const {
    return values + layout.start(static_cast<uint32_t>(picks ? picks[n] : place(n))) * element_bytes(format);
  }

  MDM_FIELDS(values, format, vocabulary, layout, token_stride, size, places, picks)
};

}  // namespace mdm
