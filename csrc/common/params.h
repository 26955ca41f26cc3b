// The options of a draw: `SamplingParams` in mdm_kernels/_core/params.py, which says what each means.
#pragma once

#include <cfloat>
#include <cmath>

#include "common/per_row.h"
#include "common/rows.h"

namespace mdm {

// TIE_SLACK in mdm_kernels/_core/limits.py.
constexpr double kTieSlack = 0x1p-40;

// Sorted and distinct token ids.
struct IdSet {
  const int32_t* ids = nullptr;  // Null if they are one run.
  int count = 0;
  int first = 0, last = -1;  // Copies of the ends of the list, so that most tokens need no look at it.

  MDM_INLINE int operator[](int index) const { return ids ? ids[index] : first + index; }

  // The index of the first id that is at least `token`.
  MDM_INLINE int lower_bound(int token) const {
    int low = 0, high = count;
    while (low < high) {
      const int middle = (low + high) / 2;
      if ((*this)[middle] < token) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  MDM_INLINE bool contains(int token) const {
    return token >= first && token <= last && (!ids || ids[lower_bound(token)] == token);
  }

  MDM_FIELDS(ids, count, first, last)
};

// A flag for each token of each place: a byte, or a bit of a little-endian int32.
struct TokenMask {
  const uint8_t* flags = nullptr;  // Null allows every token.
  bool packed = false;
  Layout layout;

  MDM_INLINE const uint8_t* row(uint32_t place) const {
    return flags ? flags + layout.start(place) * (packed ? 4 : 1) : nullptr;
  }

  MDM_INLINE bool allows(const uint8_t* row, int token) const {
    return !row || (packed ? row[token / 8] >> token % 8 & 1 : row[token]);
  }

  MDM_FIELDS(flags, packed, layout)
};

// One row's own numbers.
struct RowParams {
  double temperature;
  int top_k;  // 0 is off; otherwise below the vocabulary.
  double top_p, min_p;

  // If not, the row is invalid.
  MDM_INLINE bool in_range() const {
    return temperature >= 0 && temperature <= DBL_MAX && top_k >= 0 && top_p > 0 && top_p <= 1 && min_p >= 0 &&
           min_p <= 1;
  }

  MDM_INLINE bool filtered() const { return top_k > 0 || top_p < 1 || min_p > 0; }
};

struct SamplingParams {
  PerRow<double> temperature = {1};
  PerRow<int64_t> top_k = {0};
  PerRow<double> top_p = {1}, min_p = {0};
  bool top_p_first = false, drop_crossing = false, gumbel = false;
  double noise_floor = 0;
  IdSet exclude;
  TokenMask allowed;
  bool weights = false, negatives_are_zero = false;
  uint32_t first_token = 0;

  // Whether any row may have a filter.
  MDM_INLINE bool filtered() const { return !top_k.is(0) || !top_p.is(1) || !min_p.is(0); }

  // Whether every row is known to be greedy.
  MDM_INLINE bool greedy() const { return temperature.is(0) || top_k.is(1); }

  // Whether all rows are drawn at one temperature, and that temperature.
  MDM_INLINE bool shares_temperature() const { return !temperature.values && !top_k.values; }
  MDM_INLINE double shared_temperature() const { return greedy() ? 0 : temperature.value; }

  // top_k = 1 is temperature 0, so that a tie goes to the lowest id. A temperature that is out of range stays so.
  MDM_INLINE RowParams at(uint32_t place, int vocabulary) const {
    const int64_t k = top_k[place];
    const double given = temperature[place];
    const double own = k == 1 && given > 0 && given <= DBL_MAX ? 0 : given;
    return {own, k < 0 ? -1 : k < vocabulary ? static_cast<int>(k) : 0, top_p[place], min_p[place]};
  }

  MDM_FIELDS(temperature, top_k, top_p, min_p, top_p_first, drop_crossing, gumbel, noise_floor, exclude, allowed,
             weights, negatives_are_zero, first_token)
};

// The least value that min-p keeps, at a temperature above 0. A logarithm or a power rounds differently in each
// library, so with one the cutoff is a hair lower, and a token right on it stays.
MDM_INLINE double min_p_cutoff(double top, double min_p, double temperature, bool weights) {
  const double stretched = temperature * (1 + kTieSlack);
  if (weights) return top * (temperature == 1 ? min_p : library_pow(min_p, stretched));
  return top + product(stretched, library_log(min_p));
}

}  // namespace mdm
