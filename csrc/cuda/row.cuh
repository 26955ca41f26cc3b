// The values of a row: what is stored, with guidance, a bias and penalties, and without the tokens that are banned.
// A fused row is read as double, in the very operations of `Rows::value`, so its values are exact.
#pragma once

#include "cuda/penalties.cuh"
#include "cuda/stored_row.cuh"

namespace mdm::cuda {

// The value of a token that cannot be drawn.
MDM_DEVICE float nothing(const SamplingParams& params) { return params.weights ? 0.0f : -kInfinity; }

// Whether float32 may not hold the values.
inline bool has_wide_values(const Rows& rows) { return rows.format == Format::kFloat64 || rows.fused(); }

// Of an entry that is not skipped.
class Row {
 public:
  MDM_DEVICE Row(const Draw& call, int64_t n)
      : rows_(call.rows),
        params_(call.params),
        place_(static_cast<uint32_t>(rows_.place(n))),
        logits_(rows_.data(n)),
        twin_(rows_.guidance.distance ? rows_.twin(n) : nullptr),
        bias_(rows_.bias.values ? rows_.bias.row(place_) : nullptr),
        seen_{rows_.penalties.keys ? rows_.penalties.keys_at(place_) : nullptr,
              rows_.penalties.keys ? rows_.penalties.length : 0} {}

  // The same row, for reading only the tokens from `first` up to `end`. A whole warp must call this.
  MDM_DEVICE Row between(int first, int end) const {
    Row part = *this;
    const int64_t end_key = 2 * int64_t{end};  // Fault site: end_of_penalties
    part.seen_ = seen_.from(2 * int64_t{first}).below(end_key);
    return part;
  }

  // Reads kGroups groups, a stripe apart, from token `first` on. Tokens that are excluded, not allowed or past the end
  // become `nothing`. An allowed value that makes the row invalid becomes NaN or +inf, even if it is excluded.
  // Several groups are a lane's share of a tile, and the whole warp must read them together.
  template <class Real, int kGroups>
  MDM_DEVICE void read(int first, Real (&x)[kGroups][kGroup]) const {
    load(first, x);
    if (params_.weights) settle_negatives(x);
    if (params_.allowed.flags) keep_allowed(first, x);
    if (any_excluded(params_.exclude, first, first + extent(kGroups))) exclude(first, x);
  }

  MDM_DEVICE bool is_banned(int token) const {
    return !params_.allowed.allows(params_.allowed.row(place_), token) || params_.exclude.contains(token);
  }

  // One value, before any ban.
  template <class Real>
  MDM_DEVICE Real value(int token) const {
    if constexpr (sizeof(Real) == 4) return stored(kLogits).at<float>(token);
    const double x = unpenalised(token);
    const SeenTokens seen(seen_.keys, seen_.count, token);
    return seen.token() == token ? rows_.penalties.apply(x, seen.generated()) : x;
  }

  MDM_DEVICE int vocabulary() const { return rows_.vocabulary; }

  // Asks L2 for 32 tokens from `first` on. A bias is mostly shared among rows, and so is there already.
  template <class Real>
  MDM_DEVICE void prefetch_tokens(int first) const {
    stored(kLogits).prefetch_tokens<Real>(first);
    if (sizeof(Real) == 8 && twin_) stored(kTwin).prefetch_tokens<Real>(first);
  }

  template <class Real>
  MDM_DEVICE void prefetch_tile(int first) const {
    prefetch_tokens<Real>(first + lane() * 32);
  }

 private:
  static constexpr int kLogits = 0, kTwin = 1, kBias = 2;

  MDM_DEVICE StoredRow stored(int term) const {
    const bool is_bias = term == kBias;
    return {is_bias         ? bias_
            : term == kTwin ? twin_
                            : logits_,
            is_bias ? rows_.bias.format : rows_.format, is_bias ? rows_.bias.token_stride : rows_.token_stride,
            rows_.vocabulary, params_.weights};
  }

  // Forms x from its terms, which load(row, values) reads. They share one copy of the loads for each format and
  // alignment.
  template <int kCount, class Load>
  MDM_DEVICE void combine(double (&x)[1][kCount], Load load) const {
    const int last = rows_.bias.values ? kBias : rows_.guidance.distance ? kTwin : kLogits;
    fill(x, [](int, int) { return 0; });
#pragma unroll 1
    for (int term = kLogits; term <= last; term += rows_.guidance.distance ? 1 : 2) {
      double own[1][kCount];
      load(stored(term), own);
      if (term == kLogits) {
        fill(x, [&](int, int k) { return own[0][k]; });
      } else if (term == kTwin) {
        fill(x, [&](int, int k) { return rows_.guidance.apply(x[0][k], own[0][k]); });
      } else {
        fill(x, [&](int, int k) { return x[0][k] + own[0][k]; });
      }
    }
  }

  MDM_DEVICE double unpenalised(int token) const {
    double x[1][1];
    combine(x, [&](const StoredRow& row, double (&own)[1][1]) { own[0][0] = row.at<double>(token); });
    return x[0][0];
  }

  MDM_DEVICE void load_unpenalised(int first, double (&x)[1][kGroup]) const {
    combine(x, [&](const StoredRow& row, double (&own)[1][kGroup]) { row.load(first, own); });
  }

  // For a tile with no float64 term. Each branch forms its values in one go: updating them term by term costs several
  // register moves for each.
  template <int kGroups>
  MDM_DEVICE void load_from_floats(int first, double (&x)[kGroups][kGroup]) const {
    float logits[kGroups][kGroup], term[kGroups][kGroup];
    stored(kLogits).load<true>(first, logits);
    if (!rows_.guidance.distance && !rows_.bias.values) {
      fill(x, [&](int j, int k) { return logits[j][k]; });
    } else if (!rows_.guidance.distance) {
      stored(kBias).load<true>(first, term);
      fill(x, [&](int j, int k) { return double{logits[j][k]} + term[j][k]; });
    } else {
      stored(kTwin).load<true>(first, term);
      // A product stays in a register. The compiler would load the argument again for each token.
      const Guidance guidance{rows_.guidance.distance, product(rows_.guidance.scale, 1)};
      fill(x, [&](int j, int k) { return guidance.apply(logits[j][k], term[j][k]); });
      if (!rows_.bias.values) return;
      stored(kBias).load<true>(first, term);
      fill(x, [&](int j, int k) { return x[j][k] + term[j][k]; });
    }
  }

  template <int kGroups>
  MDM_DEVICE void load(int first, float (&x)[kGroups][kGroup]) const {
    stored(kLogits).load(first, x);
  }

  template <int kGroups>
  MDM_DEVICE void load(int first, double (&x)[kGroups][kGroup]) const {
    if constexpr (kGroups == 1) {
      load_unpenalised(first, x);
      if (seen_.count) penalise_group(first, x);
    } else {
      if (rows_.format == Format::kFloat64 || rows_.bias.format == Format::kFloat64) {
        fill_by_groups<true>(x, [&](int j, auto& group) { load_unpenalised(first + j * kStripe, group); });
      } else {
        load_from_floats(first, x);
      }
      if (seen_.count) penalise_tile(first - lane() * kGroup, x);
    }
  }

  template <int kGroups>
  MDM_DEVICE void penalise_tile(int first, double (&x)[kGroups][kGroup]) const {
    seen_.deal(first, min(first + kGroups * kStripe, rows_.vocabulary), [&](int token, int generated) {
      const double value = token == kNoToken ? 0 : rows_.penalties.apply(unpenalised(token), generated);
#pragma unroll
      for (int j = 0; j < kGroups; ++j) replace_in_stripe(x[j], token - first - j * kStripe, value);
    });
  }

  // The other lanes may have other rows.
  MDM_DEVICE void penalise_group(int first, double (&x)[1][kGroup]) const {
    for (SeenTokens seen(seen_.keys, seen_.count, first); seen.token() - first < kGroup; seen.next()) {
      // A bit for the token, since a compiler may turn comparisons with an index into an array in local memory.
      const unsigned bit = 1u << (seen.token() - first);
      double value = 0;
#pragma unroll
      for (int k = 0; k < kGroup; ++k) value = bit >> k & 1 ? x[0][k] : value;
      value = rows_.penalties.apply(value, seen.generated());
      fill(x, [&](int, int k) { return bit >> k & 1 ? value : x[0][k]; });
    }
  }

  template <class Real, int kGroups>
  MDM_DEVICE void settle_negatives(Real (&x)[kGroups][kGroup]) const {
    const Real replacement = params_.negatives_are_zero ? 0.0f : NAN;
    fill(x, [&](int j, int k) { return x[j][k] < 0 ? replacement : x[j][k]; });
  }

  template <class Real, int kGroups>
  MDM_DEVICE void keep_allowed(int first, Real (&x)[kGroups][kGroup]) const {
    const uint8_t* const mask = params_.allowed.row(place_);
    const unsigned bits = params_.allowed.packed ? allowed_by_bits<kGroups>(mask, rows_.vocabulary, first)
                                                 : allowed_by_flags<kGroups>(mask, rows_.vocabulary, first);
    const Real gone = nothing(params_);
    fill(x, [&](int j, int k) { return bits >> (j * kGroup + k) & 1 ? x[j][k] : gone; });
  }

  template <class Real, int kGroups>
  MDM_DEVICE void exclude(int first, Real (&x)[kGroups][kGroup]) const {
    unsigned bits = 0;
#pragma unroll 1
    for (int j = 0; j < kGroups; ++j) bits |= excluded_bits(params_.exclude, first + j * kStripe) << j * kGroup;
    if (!bits) return;
    const Real gone = nothing(params_);
    fill(x, [&](int j, int k) { return bits >> (j * kGroup + k) & 1 && x[j][k] < kInfinity ? gone : x[j][k]; });
  }

  const Rows& rows_;
  const SamplingParams& params_;
  const uint32_t place_;  // The mask's row is found at each use, which saves a register.
  const char *const logits_, *const twin_, *const bias_;
  SeenKeys seen_;
};

}  // namespace mdm::cuda
