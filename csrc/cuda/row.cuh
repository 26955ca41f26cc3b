// The values of a row: what is stored, with guidance, a bias and penalties, and without the tokens that are banned.
// A fused row is read as double, in the very operations of `Rows::value`, so its values are exact.
#pragma once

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
        seen_(rows_.penalties.keys ? rows_.penalties.keys_at(place_) : nullptr),
        seen_count_(seen_ ? rows_.penalties.length : 0) {}

  // The same row, for reading only the tokens from `first` up to `end`. A whole warp must call this.
  MDM_DEVICE Row between(int first, int end) const {
    Row part = *this;
    const int skipped = count_below(seen_, seen_count_, 2 * int64_t{first});
    const int64_t end_key = 2 * int64_t{end};  // Fault site: end_of_penalties
    part.seen_ += skipped;
    part.seen_count_ = count_below(seen_, seen_count_, end_key) - skipped;
    return part;
  }

  // Reads kGroups groups, a stripe apart, from token `first` on. Tokens that are excluded, not allowed or past the end
  // become `nothing`. An allowed value that makes the row invalid becomes NaN or +inf, even if it is excluded.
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
    double x[1] = {};
    for_each_term<false>([&](int term) {
      const double own[] = {stored(term).at<double>(token)};
      combine(term, own, x);
    });
    const SeenTokens seen(seen_, seen_count_, token);
    return seen.token() == token ? rows_.penalties.apply(x[0], seen.generated()) : x[0];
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

  // Unless it is unrolled, the terms share one copy of the loads for each format and alignment.
  template <bool kUnrolled, class Visit>
  MDM_DEVICE void for_each_term(Visit visit) const {
    if constexpr (kUnrolled) {
      visit(kLogits);
      if (rows_.guidance.distance) visit(kTwin);
      if (rows_.bias.values) visit(kBias);
    } else {
      const int last = rows_.bias.values ? kBias : rows_.guidance.distance ? kTwin : kLogits;
#pragma unroll 1
      for (int term = kLogits; term <= last; term += rows_.guidance.distance ? 1 : 2) visit(term);
    }
  }

  template <class Real, int kCount>
  MDM_DEVICE void combine(int term, const Real (&own)[kCount], double (&x)[kCount]) const {
    if (term == kLogits) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) x[k] = own[k];
    } else if (term == kTwin) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) x[k] = rows_.guidance.apply(x[k], own[k]);
    } else {
#pragma unroll
      for (int k = 0; k < kCount; ++k) x[k] = x[k] + own[k];
    }
  }

  template <int kGroups>
  MDM_DEVICE void load(int first, float (&x)[kGroups][kGroup]) const {
    stored(kLogits).load(first, x);
  }

  template <int kGroups>
  MDM_DEVICE void load(int first, double (&x)[kGroups][kGroup]) const {
    fill(x, [](int, int) { return 0; });
    for_each_term<(kGroups > 1)>([&](int term) {
      const StoredRow source = stored(term);
      if (source.format() == Format::kFloat64) {
#pragma unroll
        for (int j = 0; j < kGroups; ++j) {
          double own[1][kGroup];
          source.load(first + j * kStripe, own);
          combine(term, own[0], x[j]);
        }
      } else {
        float own[kGroups][kGroup];
        source.load(first, own);
#pragma unroll
        for (int j = 0; j < kGroups; ++j) combine(term, own[j], x[j]);
      }
    });
    if (seen_count_) penalise(first, x);
  }

  // Each lane searches for its own tokens: the lowest ids of a text crowd into one tile.
  template <int kGroups>
  MDM_DEVICE void penalise(int first, double (&x)[kGroups][kGroup]) const {
    for (int offset = 0;; ++offset) {
      SeenTokens seen(nullptr, 0, 0);
      // Lanes find their next tokens first, and then go through the arithmetic together.
      do {
        if (offset % kStripe >= kGroup) offset += kStripe - offset % kStripe;
        seen = {seen_, seen_count_, first + offset};
        offset = seen.token() - first;
      } while (offset < extent(kGroups) && offset % kStripe >= kGroup);
      if (offset >= extent(kGroups)) return;
      // A bit for the token, since a compiler may turn comparisons with an index into an array in local memory.
      const unsigned bit = 1u << (offset / kStripe * kGroup + offset % kGroup);
      double value = 0;
#pragma unroll
      for (int i = 0; i < kGroups * kGroup; ++i) value = bit >> i & 1 ? x[i / kGroup][i % kGroup] : value;
      value = rows_.penalties.apply(value, seen.generated());
      fill(x, [&](int j, int k) { return bit >> (j * kGroup + k) & 1 ? value : x[j][k]; });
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
  const int64_t* seen_;  // The penalties' keys.
  int seen_count_;
};

}  // namespace mdm::cuda
