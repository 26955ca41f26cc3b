// A number that is the same for every row, or not: `float | PerRow` in mdm_kernels/_core/keywords.py.
#pragma once

#include "common/fields.h"
#include "common/portable.h"

namespace mdm {

template <class T>
struct PerRow {
  T value = 0;
  const T* values = nullptr;  // If not null, they replace `value`.
  uint32_t rows_per_value = INT32_MAX;

  MDM_INLINE T operator[](uint32_t row) const { return values ? values[row / rows_per_value] : value; }

  // Whether every row is known to have this value.
  MDM_INLINE bool is(T known) const { return !values && value == known; }

  MDM_FIELDS(values, rows_per_value)
};

}  // namespace mdm
