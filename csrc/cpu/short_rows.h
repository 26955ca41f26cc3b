// Unfiltered and greedy draws from small vocabularies, such as proteins' and DNA's. One such row is too short to fill
// the vector units, so each lane takes a row of its own. It is all float64, and there is no branch on the data.
#pragma once

#include "cpu/exponential.h"
#include "cpu/job.h"
#include "cpu/leads.h"

namespace mdm::cpu {
namespace {

class ShortRows {
 public:
  static constexpr int kMostTokens = 96, kMostRows = kLanes<double>;

  static MDM_INLINE bool suit(const Job& job) {
    const SamplingParams& params = job.params;
    if (job.rows.vocabulary > kMostTokens || job.rows.fused()) return false;
    if (!params.shares_temperature() || params.top_p.values || params.min_p.values || params.allowed.flags)
      return false;
    if (params.greedy()) return !params.weights && job.request.scores != Scores::kFiltered;
    if (params.filtered()) return false;
    const Tempering tempering(params.weights, params.temperature.value);
    return params.weights ? tempering.linear && job.request.scores == Scores::kNone : tempering.has_inverse();
  }

  // Finds the tokens of up to kMostRows entries, none of them skipped. A close race is left as kUncertain.
  static void draw(const Job& job, const int64_t* numbers, int count, int* found, RowStats* stats) {
    ShortRows rows(job);
    for (int lane = 0; lane < kMostRows; ++lane) rows.numbers_[lane] = numbers[lane < count ? lane : 0];
    rows.read();
    const Scores scores = job.request.scores;
    const double temperature = job.params.shared_temperature(), scored_at = scores == Scores::kRaw ? 1 : temperature;
    const bool has_sums = scores != Scores::kNone && scored_at > 0;
    const Sums sums = has_sums ? rows.sum_all_but_top(scored_at) : Sums{};
    Integers tokens;
    if (temperature == 0 || job.request.take_argmax) {
      tokens = has_sums ? sums.argmax : rows.argmax();
    } else {
      if (!has_sums || scored_at != temperature) rows.weigh(temperature);
      tokens = job.params.gumbel ? rows.race() : rows.invert_cdf();
    }
    for (int lane = 0; lane < count; ++lane) {
      found[lane] = rows.valid_[lane] ? tokens[lane] : kInvalid;
      if (scores == Scores::kNone || found[lane] < 0) continue;
      const Measures measures = rows.measures(sums, scored_at, lane, found[lane]);
      if (job.table) {
        stats[lane] = measures.stats();
      } else {
        stats[lane].logprob = measures.stats().logprob;  // All that a canvas takes. The compiler drops the rest.
      }
    }
  }

 private:
  using Integers = decltype(Doubles{} < Doubles{});

  static constexpr int kTogether = kBatch == 8 ? 6 : 4;

  struct Sums {
    Integers argmax;
    Doubles rest, moment, second;
  };

  const Job& job_;
  const int size_;
  const Doubles nothing_;
  int64_t numbers_[kMostRows];
  Doubles values_[kMostTokens + kBatch], weights_[kMostTokens + kBatch], top_;
  Integers valid_;

  MDM_INLINE explicit ShortRows(const Job& job)
      : job_(job), size_(job.rows.vocabulary), nothing_(splat(job.params.weights ? 0 : -kInfinity)) {}

  MDM_INLINE void read() {
    const Rows& rows = job_.rows;
    const Doubles nothing = nothing_;
    const bool clamps = job_.params.negatives_are_zero;
    Integers valid = nothing == nothing;
    with_format(rows.format, [&](auto stored, auto upcast) {
      const int64_t bytes = sizeof stored, stride = rows.token_stride * bytes;
      const char* starts[kMostRows];
      for (int lane = 0; lane < kMostRows; ++lane) starts[lane] = rows.data(numbers_[lane]);
      for (int i = 0; i < size_; ++i) {
        Doubles x = from_lanes([&](int lane) { return upcast(load_as<decltype(stored)>(starts[lane] + i * stride)); });
        if (clamps) x = x < 0 ? nothing : x;
        valid &= (x >= nothing) & (x < kInfinity);
        values_[i] = x;
      }
    });
    for (int e = 0; e < job_.params.exclude.count; ++e) values_[job_.params.exclude[e]] = nothing;
    for_batch<kTogether>([&](int k) { values_[size_ + k] = nothing; });
    Doubles tops[2] = {nothing, nothing};
    for (int i = 0; i < size_; i += 2) for_batch<2>([&](int k) { tops[k] = larger(tops[k], values_[i + k]); });
    top_ = larger(tops[0], tops[1]);
    valid_ = valid & (top_ > nothing);
  }

  // For logits. It also calls use(values, log-weights, weights) on each token, and on some padding.
  template <class Use>
  MDM_INLINE void weigh_logits(double temperature, Use use) {
    const double inverse = 1 / temperature;
    const Doubles top = top_;
    for (int i = 0; i < size_; i += kTogether) {
      Doubles gaps[kTogether], weights[kTogether];
      for_batch<kTogether>([&](int k) { gaps[k] = (values_[i + k] - top) * inverse; });
      exp64(gaps, weights);
      for_batch<kTogether>([&](int k) {
        weights_[i + k] = weights[k];
        use(values_[i + k], gaps[k], weights[k]);
      });
    }
  }

  MDM_INLINE void weigh(double temperature) {
    if (!job_.params.weights) return weigh_logits(temperature, [](Doubles, Doubles, Doubles) {});
    const Doubles scale = from_lanes([&](int lane) { return Tempering::scale(top_[lane]); });
    for (int i = 0; i < size_; ++i) weights_[i] = values_[i] * scale;
  }

  MDM_INLINE Integers argmax() const {
    Integers first = {}, index = Integers{} + size_;
    for (int i = size_ - 1; i >= 0; --i) {
      index -= 1;
      first = values_[i] == top_ ? index : first;
    }
    return first;
  }

  // It also weighs the row. The top token is hidden meanwhile.
  MDM_INLINE Sums sum_all_but_top(double temperature) {
    Sums sums = {argmax(), {}, {}, nothing_};
    for (int lane = 0; lane < kMostRows; ++lane) values_[sums.argmax[lane]][lane] = -kInfinity;
    weigh_logits(temperature, [&](Doubles values, Doubles gaps, Doubles weights) {
      sums.rest += weights;
      sums.moment = multiply_add(weights, larger(gaps, splat(-DBL_MAX)), sums.moment);
      sums.second = larger(sums.second, values);
    });
    for (int lane = 0; lane < kMostRows; ++lane) {
      values_[sums.argmax[lane]][lane] = top_[lane];
      weights_[sums.argmax[lane]][lane] = 1;
    }
    return sums;
  }

  MDM_INLINE Measures measures(const Sums& sums, double temperature, int lane, int token) const {
    const double top = top_[lane];
    const auto gap = [&](double value) { return (value - top) * (1 / temperature); };
    const int given = job_.given(numbers_[lane]);
    if (temperature == 0) return Measures::of_point(token, top, given);
    Measures measures = {static_cast<int>(sums.argmax[lane]), top / temperature};
    measures.rest = sums.rest[lane];
    measures.moment = sums.moment[lane];
    measures.second_gap = gap(sums.second[lane]);
    measures.token_gap = gap(values_[token][lane]);
    if (given >= 0) measures.given_gap = gap(values_[given][lane]);
    return measures;
  }

  MDM_INLINE Integers invert_cdf() {
    Doubles u, mass = {};
    for (int lane = 0; lane < kMostRows; ++lane) {
      const bool is_spare = lane > 0 && numbers_[lane] == numbers_[0];
      u[lane] = is_spare ? 0 : job_.uniform(numbers_[lane]);
    }
    valid_ &= (u >= 0) & (u < 1);
    for (int i = 0; i < size_; ++i) weights_[i] = mass += weights_[i];
    const Doubles target = u * mass;
    Integers tokens = {};
    for (int i = 0; i < size_; ++i) tokens -= weights_[i] <= target;
    return tokens;
  }

  // The winner has the largest weight / (E + floor). A token's lead puts its E in a narrow range, which nearly always
  // settles the race: the best token at its largest E still beats every other at its smallest.
  MDM_INLINE Integers race() {
    U64s key;
    Counters counters;
    for (int lane = 0; lane < kMostRows; ++lane) {
      const RowKeys keys = job_.row_keys(numbers_[lane]);
      const Words words = keys.counter(kGumbelLead, job_.params.first_token / kTokensPerLead);
      key[lane] = keys.key, counters.w0[lane] = words.w0, counters.w1[lane] = words.w1;
      counters.w2[lane] = words.w2, counters.w3[lane] = words.w3;
    }
    U64s leads[kMostTokens / 4];
    static_assert(kMostTokens % (kLeadVectors * kTokensPerLead) == 0);
    for (int i = 0; i < size_; i += kLeadVectors * kTokensPerLead, counters.w0 += kLeadVectors)
      for_leads(key, counters, 1,
                [&](int k, U64s first, U64s last) { leads[i / 4 + 2 * k] = first, leads[i / 4 + 2 * k + 1] = last; });

    // E = -log(1 - v) = 2 atanh(s) with s = v / (2 - v), so three terms of the series bound it from below.
    const double floor = job_.params.noise_floor;
    Doubles best = {}, second = {}, best_v = {}, best_weight = {};
    Integers tokens = {};
    for (int i = 0; i < size_; ++i) {
      const Doubles v = (Doubles((leads[i / 4] >> 16 * (i % 4) & 0xffff) | 0x4330000000000000) - 0x1p52) * 0x1p-16;
      const Doubles s = v / (2 - v), square = s * s;
      const Doubles least_e = s * multiply_add(square, multiply_add(square, splat(0.4), splat(2.0 / 3)), splat(2.0));
      const Doubles most = weights_[i] / (least_e + (floor + 0x1p-70));
      const Integers leading = most > best;
      second = leading ? best : larger(second, most);
      best = leading ? most : best, best_v = leading ? v : best_v, best_weight = leading ? weights_[i] : best_weight;
      tokens = leading ? Integers{} + i : tokens;
    }
    const Doubles most_e = floor - log64(1 - 0x1p-16 - best_v);
    return best_weight > second * most_e * (1 + 0x1p-30) ? tokens : Integers{} + kUncertain;
  }
};

}  // namespace
}  // namespace mdm::cpu
