// `Backend.gradient`, as every C++ kernel sees it. mdm_kernels/_core/kernels.py has `Backward`.
#pragma once

#include "common/draw.h"

namespace mdm {

struct Backward {
  const double* table = nullptr;
  const double* cutoffs = nullptr;
  const int64_t* given = nullptr;
  const double* upstream = nullptr;

  MDM_FIELDS(table, cutoffs, given, upstream)
};

// One row's gradient. A token with the value x gets height exp((x - top) / temperature), or 0 if it is banned or x is
// below the cutoff. The given token gets `at_given` instead.
struct Curve {
  bool flat = true;  // Every token but the given one gets 0, and the row is not to be read.
  double temperature = 1, top = 0, height = 0;
  double cutoff = 0;  // Float32 holds it and the top exactly, unless the rows are float64 or fused.
  int given = 0;
  double at_given = 0;
};

struct Gradient {
  Draw draw;  // Only its rows and its params are used.
  Backward backward;
  char* weights = nullptr;  // [size, vocabulary], contiguous, in the format of the rows.

  MDM_INLINE char* weights_of(int64_t n) const {
    return weights + n * draw.rows.vocabulary * element_bytes(draw.rows.format);
  }

  // Of any entry, skipped or not.
  MDM_INLINE Curve curve(int64_t n) const {
    const Rows& rows = draw.rows;
    Curve curve;
    if (rows.place(n) < 0) return curve;
    const RowStats stats = RowStats::load(backward.table, rows.size, n);
    const int64_t given = backward.given[n];
    curve.given = given < 0 ? 0 : given < rows.vocabulary ? static_cast<int>(given) : rows.vocabulary - 1;
    if (stats.given_logprob != stats.given_logprob) curve.at_given = NAN;  // An invalid row must not pass for flat.
    const double temperature = draw.row_params(n).temperature;
    if (!(stats.given_logprob > -INFINITY && temperature > 0)) return curve;

    curve.flat = false;
    curve.temperature = temperature;
    curve.top = rows.value(n, static_cast<int>(stats.argmax));
    curve.height = -backward.upstream[n] * library_exp(stats.logprob) / temperature;
    curve.at_given = -backward.upstream[n] * expm1(stats.given_logprob) / temperature;  // 1 - p would cancel.
    curve.cutoff = backward.cutoffs[n];
    if (rows.format != Format::kFloat64 && !rows.fused()) {
      const float rounded = static_cast<float>(curve.cutoff);
      curve.cutoff = rounded < curve.cutoff ? nextafterf(rounded, INFINITY) : rounded;
    }
    return curve;
  }

  MDM_FIELDS(draw, backward, weights)
};

}  // namespace mdm
