// What a selection decides about one candidate, for host and device. mdm_kernels/backends/_reference/select.py is the
// specification, and docs/internals/exactness.md shows why redoing only the rows in doubt gives float64's choice.
#pragma once

#include "common/draw.h"

namespace mdm {

enum class Rank : int { kProbability, kMargin, kEntropy, kRandom };
enum class Limit : int { kNone, kThreshold, kFactor, kEntropyBound };
enum Outcome : int { kInvalidRow = -1, kPassedOver = 0, kRevealed = 1 };
// A lower tier always goes first.
enum Tier : int { kNormal, kLast, kOut };

// Relative; three times what a float32 pass may get a shortfall or an entropy wrong by.
constexpr double kScoreError = 1e-4;

// To the nearest number with this many bits after the point and at least this exponent, ties to even.
MDM_INLINE double round_to_bits(double x, int bits, int least_exponent) {
  const int exponent = static_cast<int>(bit_cast<uint64_t>(x) >> 52 & 0x7ff) - 1023;
  const int unit = (exponent > least_exponent ? exponent : least_exponent) - bits;
  const double rounder = 1.5 * bit_cast<double>(static_cast<uint64_t>(unit + 52 + 1023) << 52);
  return x + rounder - rounder;
}

// A *shortfall* is a confidence as a number <= 0, which keeps its relative accuracy as a position nears certainty: the
// log-probability, minus the margin's deficit, or minus the entropy.
struct Rule {
  Rank rank = Rank::kProbability;
  Limit limit = Limit::kNone;
  double value = 0;
  Scores scores = Scores::kRaw;
  IdSet last;
  int round_to = -1;  // A Format.
  int counted = -1;

  MDM_INLINE bool rounds_coarsely() const { return round_to >= 0 && Format(round_to) != Format::kFloat64; }

  // The sum of entropies then depends on an order that errors far from the cut can change, so all rows get float64.
  MDM_INLINE bool needs_float64() const {
    return limit == Limit::kEntropyBound && (rank != Rank::kEntropy || round_to >= 0);
  }

  MDM_INLINE double confidence(double shortfall) const {
    if (rank != Rank::kProbability) return rank == Rank::kEntropy ? shortfall : 1 + shortfall;
    // Near 1 the last bit decides ties, and must not depend on a library's exp.
    return shortfall > -0x1p-20 ? 1 + (shortfall + product(shortfall, shortfall) / 2) : library_exp(shortfall);
  }

  // To 32 bits, so that equal distributions tie in whatever order their terms were added.
  static MDM_INLINE double coarsened(double shortfall) {
    return bit_cast<double>((bit_cast<uint64_t>(shortfall) + (1 << 19)) >> 20 << 20);
  }

  // What is ranked. It never falls as the shortfall rises.
  MDM_INLINE double key(double shortfall) const {
    if (rank == Rank::kRandom) return shortfall;
    if (!rounds_coarsely()) return round_to < 0 ? coarsened(shortfall) : confidence(coarsened(shortfall));
    const double single = round_to_bits(confidence(shortfall), 23, -126);  // As PyTorch does, by way of float32.
    if (Format(round_to) == Format::kFloat32) return single;
    return Format(round_to) == Format::kFloat16 ? round_to_bits(single, 10, -14) : round_to_bits(single, 7, -126);
  }

  // For a threshold or a factor: whether the candidate of this rank, from 1, meets it.
  MDM_INLINE bool confident_enough(double shortfall, int position) const {
    const double least = limit == Limit::kFactor ? 1 - value / (position + 1.0) : value;
    if (rounds_coarsely()) return key(shortfall) >= least;
    if (least <= 0) return true;
    const double lowest = rank == Rank::kProbability ? library_log(least) : least - 1;
    return shortfall >= product(lowest, 1 + kTieSlack) - 0x1p-54;  // The last term is what rounds away beside 1.
  }

  // For an entropy bound. `spent` adds up the lesser of each entropy and the largest before it.
  MDM_INLINE bool within_bound(double spent, double largest) const {
    return spent <= product(value, 1 + kTieSlack) + product(0x1p-53, largest);
  }

  MDM_FIELDS(rank, limit, value, scores, last, round_to, counted)
};

struct Window {
  int width = 0;
  PerRow<int64_t> counts;
  const bool* flags = nullptr;
  int64_t* left = nullptr;

  MDM_INLINE void write_left(int sequence, int valid, int revealed) const {
    if (left && valid > 0) left[sequence] = valid - revealed;
  }

  MDM_FIELDS(width, counts, flags, left)
};

struct Selection {
  Draw draw;  // If it has `tokens`, they and its `table` are inputs, and exact.
  Rule rule;
  Window window;
  int64_t* results = nullptr;  // [2, size]: tokens and outcomes.

  MDM_INLINE int64_t size() const { return draw.rows.size; }
  MDM_INLINE int sequences() const { return static_cast<int>(size() / window.width); }

  // The place of entry n, or -1 if it is no candidate.
  MDM_INLINE int64_t candidate(int64_t n) const {
    const Canvas& canvas = draw.request.canvas;
    const int64_t place = draw.rows.place(n);
    if (place < 0 || (window.flags && !window.flags[place])) return -1;
    return !canvas.tokens || canvas.tokens[place] == canvas.mask_id ? place : -1;
  }

  // Whether the first draw may leave statistics that are only good to kScoreError. `exact_rows` says that rows of this
  // format and length are always done in float64.
  MDM_INLINE bool may_doubt(bool exact_rows) const {
    return !draw.tokens && rule.rank != Rank::kRandom && !first_draw_in_float64() && !exact_rows;
  }

  MDM_INLINE bool first_draw_in_float64() const { return draw.request.force_float64 || rule.needs_float64(); }

  // Whether the canvas wants other statistics than the rule, so that the revealed rows are read again.
  MDM_INLINE bool rescores() const {
    return draw.request.canvas.tokens && draw.request.scores != Scores::kNone && draw.request.scores != rule.scores;
  }

  // A draw of the entries at `places` for the rule's sake, which writes nothing on the canvas.
  MDM_INLINE Draw draw_for_rule(const int64_t* places, bool in_float64, int64_t* tokens, double* table) const {
    Draw part = draw;
    part.rows.places = places;
    part.request = {rule.scores, {}, in_float64};
    part.tokens = tokens;
    part.table = rule.scores == Scores::kNone ? nullptr : table;
    return part;
  }

  // The draw that `rescores` calls for. It writes the revealed tokens, which are at `places`.
  MDM_INLINE Draw draw_for_canvas(const int64_t* places, int64_t* tokens, double* table) const {
    Draw part = draw;
    part.rows.places = places;
    part.tokens = tokens;
    part.table = table;
    return part;
  }

  MDM_INLINE Tier tier(int64_t token) const {
    return token < 0 ? kOut : rule.last.contains(static_cast<int>(token)) ? kLast : kNormal;
  }

  // Of a valid candidate. With a random rank it is the uniform.
  MDM_INLINE double shortfall(int64_t n, const RowStats& stats) const {
    if (rule.rank == Rank::kRandom) return draw.row_keys(n).uniform(kRank, 0);
    if (rule.rank != Rank::kProbability) return rule.rank == Rank::kEntropy ? -stats.entropy : -stats.margin_deficit;
    if (rule.counted < 0) return stats.logprob;
    const double odds = draw.rows.value(n, rule.counted) - stats.log_normaliser;
    return stats.logprob - (fmax(odds, 0.0) + log1p(library_exp(-fabs(odds))));
  }

  // How many a sequence reveals, of its `valid` candidates, if the limit lets `passed` through.
  MDM_INLINE int count(int sequence, int passed, int valid) const {
    const int64_t asked = window.counts[sequence];
    const int least = rule.limit == Limit::kNone ? 0 : passed > 1 ? passed : 1;
    const int64_t wanted = asked > least ? asked : least;
    return wanted < valid ? static_cast<int>(wanted) : valid;
  }

  // The result of entry n, whose candidate place, token and log-probability are given. Returns the place if its row has
  // to be read again for the canvas, and otherwise -1.
  MDM_INLINE int64_t write(int64_t n, int64_t place, int64_t token, double logprob, bool revealed) const {
    const bool invalid = place >= 0 && token < 0;
    results[n] = place < 0 ? -1 : token;
    results[size() + n] = invalid ? kInvalidRow : revealed ? kRevealed : kPassedOver;
    if (revealed && rescores()) return place;
    if (revealed || invalid)
      draw.request.canvas.write(place, token, draw.request.scores == Scores::kNone ? 0 : logprob);
    return -1;
  }

  MDM_FIELDS(draw, rule, window, results)
};

}  // namespace mdm
