// A draw, as every C++ kernel sees it. mdm_kernels/_core/kernels.py has the records of the same names.
#pragma once

#include "common/params.h"
#include "common/random.h"

namespace mdm {

enum class Scores : int { kNone, kProcessed, kRaw, kFiltered };

struct RowStats {
  static constexpr int kCount = 7;

  double logprob = NAN, entropy = NAN, margin = NAN, margin_deficit = NAN;
  double log_normaliser = NAN, argmax = NAN, given_logprob = NAN;

  // Column n of a table [kCount, size].
  MDM_INLINE void store(double* table, int64_t size, int64_t n) const {
    const double column[kCount] = {logprob, entropy, margin, margin_deficit, log_normaliser, argmax, given_logprob};
    for (int field = 0; field < kCount; ++field) table[field * size + n] = column[field];
  }

  static MDM_INLINE RowStats load(const double* table, int64_t size, int64_t n) {
    const double* column = table + n;
    return {column[0],        column[size],     column[2 * size], column[3 * size],
            column[4 * size], column[5 * size], column[6 * size]};
  }

  MDM_FIELDS(logprob, entropy, margin, margin_deficit, log_normaliser, argmax, given_logprob)
};

// What a kernel measures of the distribution that it scores. A gap is a log-weight, where the top token weighs 1.
struct Measures {
  int argmax;
  double top_level;  // The top logit over the temperature.
  // Sums of w and of w log w. They leave out the top token, or 1 - p would be lost to rounding near p = 1.
  double rest = 0, moment = 0;
  double second_gap = -INFINITY, token_gap = 0;
  double given_gap = NAN;

  // Of a greedy draw's own distribution. `given` is -1 for none.
  static MDM_INLINE Measures of_point(int token, double logit, int given) {
    Measures measures = {token, logit};
    if (given >= 0) measures.given_gap = given == token ? 0 : -INFINITY;
    return measures;
  }

  MDM_INLINE RowStats stats() const {
    const double log_total = log1p(rest), total = 1 + rest;
    RowStats stats;
    stats.logprob = token_gap - log_total;
    stats.entropy = log_total - moment / total;
    stats.margin = -expm1(second_gap) / total;
    stats.margin_deficit = (rest + library_exp(second_gap)) / total;
    stats.log_normaliser = top_level + log_total;
    stats.argmax = argmax;
    stats.given_logprob = given_gap - log_total;
    return stats;
  }
};

struct Canvas {
  int64_t* tokens = nullptr;  // Null if there is no canvas.
  int64_t mask_id = 0;
  double* logprobs = nullptr;
  int64_t* order = nullptr;
  PerRow<int64_t> call;

  // A negative token stands for an invalid row.
  MDM_INLINE void write(int64_t place, int64_t token, double logprob) const {
    if (tokens && token >= 0) tokens[place] = token;
    if (order && token >= 0) order[place] = call[static_cast<uint32_t>(place)];
    if (logprobs && logprobs[place] == logprobs[place]) logprobs[place] = token >= 0 ? logprob : NAN;
  }

  MDM_FIELDS(tokens, mask_id, logprobs, order, call)
};

struct Request {
  Scores scores = Scores::kNone;
  Canvas canvas;
  bool force_float64 = false;
  const double* uniforms = nullptr;
  const int64_t* given = nullptr;
  double* cutoffs = nullptr;
  bool take_argmax = false;

  MDM_FIELDS(scores, canvas, force_float64, uniforms, given, cutoffs, take_argmax)
};

struct Draw {
  Rows rows;
  SamplingParams params;
  RngKeys keys;
  Request request;
  int64_t* tokens = nullptr;  // [size]. On the CPU it may be null, as may the table, if there is a canvas.
  double* table = nullptr;    // [RowStats::kCount, size], or null with no scores.

  // The rest are for an entry that is not skipped.

  MDM_INLINE RowParams row_params(int64_t n) const {
    return params.at(static_cast<uint32_t>(rows.place(n)), rows.vocabulary);
  }
  MDM_INLINE RowKeys row_keys(int64_t n) const { return keys.at(static_cast<uint32_t>(rows.place(n))); }
  MDM_INLINE double uniform(int64_t n) const {
    return request.uniforms ? request.uniforms[n] : row_keys(n).uniform(kInverseCdf, 0);
  }

  // If not, the row is invalid.
  MDM_INLINE bool options_in_range(int64_t n) const {
    return row_params(n).in_range() && (!request.uniforms || (request.uniforms[n] >= 0 && request.uniforms[n] < 1));
  }

  // The entry's given token, or -1 if it has none within the row.
  MDM_INLINE int given(int64_t n) const {
    const int64_t token = request.given ? request.given[n] : -1;
    return token >= 0 && token < rows.vocabulary ? static_cast<int>(token) : -1;
  }

  // The final result of any entry. The token is -1 if it is skipped or invalid.
  MDM_INLINE void write(int64_t n, int64_t token, const RowStats& stats) const {
    if (tokens) tokens[n] = token;
    if (table) stats.store(table, rows.size, n);
    if (request.canvas.tokens && rows.place(n) >= 0) {
      request.canvas.write(rows.place(n), token, request.scores == Scores::kNone ? 0 : stats.logprob);
    }
  }

  MDM_FIELDS(rows, params, keys, request, tokens, table)
};

struct RandomWords {
  RngKeys keys;
  uint32_t purpose = 0;
  const int64_t* indices = nullptr;
  int64_t size = 0;
  int64_t* words = nullptr;  // [size, 4].

  MDM_INLINE void write(int64_t n) const {
    const Words w = keys.at(static_cast<uint32_t>(n)).words(purpose, static_cast<uint32_t>(indices[n]));
    const uint32_t four[] = {w.w0, w.w1, w.w2, w.w3};
    for (int k = 0; k < 4; ++k) words[4 * n + k] = four[k];
  }

  MDM_FIELDS(keys, purpose, indices, size, words)
};

}  // namespace mdm
