// `Backend.weigh`, as every C++ kernel sees it. mdm_kernels/_core/kernels.py has `Curves`.
#pragma once

#include "common/draw.h"

namespace mdm {

struct Curves {
  const double* tops = nullptr;
  const double* heights = nullptr;
  const double* cutoffs = nullptr;

  MDM_FIELDS(tops, heights, cutoffs)
};

struct Weighing {
  Draw draw;  // Only its rows and its law are used.
  Curves curves;
  char* weights = nullptr;  // [size, vocabulary], contiguous, in the format of the rows.

  MDM_INLINE char* weights_of(int64_t n) const {
    return weights + n * draw.rows.vocabulary * element_bytes(draw.rows.format);
  }

  MDM_FIELDS(draw, curves, weights)
};

}  // namespace mdm
