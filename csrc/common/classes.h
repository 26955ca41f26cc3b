// `Backend.draw_by_class`, as every C++ kernel sees it. mdm_kernels/_core/kernels.py has the records.
#pragma once

#include "common/draw.h"

namespace mdm {

struct Classes {
  const int32_t* members = nullptr;  // Every token, by class and then by id.
  const int32_t* starts = nullptr;   // [size + 1].
  int size = 0;

  MDM_INLINE int count(int c) const { return starts[c + 1] - starts[c]; }

  MDM_FIELDS(members, starts, size)
};

struct ClassStats {
  static constexpr int kCount = 7;

  double top = -INFINITY, argmax = -1, second_gap = -INFINITY, rest = 0, moment = 0, token = -1, value = -INFINITY;

  MDM_FIELDS(top, argmax, second_gap, rest, moment, token, value)
};

struct ClassDraw {
  Draw draw;  // Its table is [ClassStats::kCount, size, classes.size], and it has no tokens.
  Classes classes;

  MDM_INLINE double cutoff(int64_t n) const { return draw.request.cutoffs ? draw.request.cutoffs[n] : -INFINITY; }

  // The value of a token of a valid row, or -inf if it is banned or is -1.
  MDM_INLINE double value(int64_t n, int token) const {
    const TokenMask& allowed = draw.params.allowed;
    const bool counts = token >= 0 && allowed.allows(allowed.row(static_cast<uint32_t>(draw.rows.place(n))), token) &&
                        !draw.params.exclude.contains(token);
    return counts ? draw.rows.value(n, token) : -INFINITY;
  }

  MDM_INLINE void write(int64_t n, int c, const ClassStats& stats) const {
    const double fields[] = {stats.top,    stats.argmax, stats.second_gap, stats.rest,
                             stats.moment, stats.token,  stats.value};
    for (int field = 0; field < ClassStats::kCount; ++field)
      draw.table[(field * draw.rows.size + n) * classes.size + c] = fields[field];
  }

  MDM_FIELDS(draw, classes)
};

}  // namespace mdm
