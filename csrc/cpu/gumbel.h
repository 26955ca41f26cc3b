// The lazy Gumbel race. A token's 16 leading random bits bound its noise, so nearly every token loses without a
// logarithm. The few that might win get the rest of their bits and a float64 score: the result is the full race's.
#pragma once

#include "cpu/exponential.h"
#include "cpu/leads.h"
#include "cpu/row.h"

namespace mdm::cpu {
namespace {

template <class Real>
class Race {
 public:
  MDM_INLINE Race(const Job& job, double temperature, RowKeys keys)
      : tempering_(job.law.weights, temperature),
        keys_(keys),
        round_keys_(U64s{} + keys.key),
        floor_(job.law.noise_floor),
        first_token_(job.law.first_token) {}

  int winner = -1;

  MDM_INLINE void add(Block<Real> block, Real block_top) {
    Leads leads;
    const auto value = [&](int i) { return block.values[i]; };
    if (may_win(block.index, block.size, block_top, value, [](int) {}, leads)) contend(block, leads);
  }

  // `add`, by way of `Row::stream`.
  int stream(Row<Real>& row, int first) {
    return row.template stream<false>(first, [this, &row](int b, float block_top, auto, auto meanwhile) {
      Leads leads;
      const auto value = [&](int i) { return row.stored(b * kBlock + i); };
      if (may_win(b, kBlock, block_top, value, meanwhile, leads)) contend_again(row, b, leads);
      return true;
    });
  }

 private:
  static constexpr int kCounters = kBlock / kTokensPerLead, kVectors = kCounters / kLanes<double>;
  // -log(2^-69), and -log(E + 1) at the largest E, both rounded outwards.
  static constexpr double kMostNoise = 47.9, kLeastNoise = -3.7;
  // Far more than the float32 rounding of a bound that matters: it is at most 2^-22 of a number below 100.
  static constexpr double kSlack = 1e-3;

  // With more than this of 2^16 as the largest lead that could win, the tokens are too many to look at one by one.
  static constexpr int kFewLeads = 2048;

  // A counter has a 64-bit lane in each: the leads of its first four tokens, and of its last four.
  struct Leads {
    U64s first[kVectors], last[kVectors];
  };

  const Tempering tempering_;
  const RowKeys keys_;
  const RoundKeys round_keys_;
  const double floor_;
  const uint32_t first_token_;
  Real top_ = 0, winner_value_ = 0;
  double top_level_ = 0, winner_noise_ = 0, best_ = -kInfinity;  // Scores are relative to the top so far.

  // A token whose score cannot reach this loses, to the winner so far or to the top token.
  MDM_INLINE double bar() const { return (best_ > kLeastNoise ? best_ : kLeastNoise) - kSlack; }

  MDM_INLINE void raise_top(Real top) {
    top_ = top;
    top_level_ = tempering_.level(top);
    if (winner >= 0) best_ = tempering_.gap(winner_value_, top_level_) + winner_noise_;
  }

  // The noise that a token of this value needs.
  MDM_INLINE double shortfall(double value) const {
    return bar() - (sizeof(Real) == 4 ? (value - top_level_) * tempering_.inverse : tempering_.gap(value, top_level_));
  }

  // No larger lead gives that much noise, which needs v < exp(-noise). Read as a float, a linear ramp of bits bounds
  // 2^x from above.
  static MDM_INLINE uint16_t largest_lead(double noise) {
    const double bits = (127 + 16) * 0x1p23 - (noise > 0 ? noise : 0) * (kLog2E * 0x1p23);
    const float limit = bit_cast<float>(static_cast<int32_t>(bits));
    return static_cast<int>(limit < 65535 ? limit : 65535);
  }

  // Most blocks lose on their top and their least lead alone. If it may win, the block's `leads` are filled in.
  template <class Value, class Meanwhile>
  MDM_INLINE bool may_win(int b, int size, Real block_top, Value value, Meanwhile meanwhile, Leads& leads) {
    if (__builtin_expect(winner < 0 || block_top > top_, false)) raise_top(block_top);
    const double needed = shortfall(block_top);
    if (needed > kMostNoise) {
      for (int start = 0; start < kBlock; start += kRun) meanwhile(start);
      return false;
    }
    const uint16_t most = largest_lead(needed);
    if (!at_most_bits(fill_leads(b, size, leads, meanwhile), U16s{} + most)) return false;
    return sizeof(Real) == 8 || most > kFewLeads || one_may_win(leads, most, value);
  }

  // The few tokens with a lead of at most `most` are seldom near their block's top.
  template <class Value>
  __attribute__((noinline)) bool one_may_win(const Leads& leads, uint16_t most, Value value) const {
    for (int v = 0; v < 2 * kVectors; ++v) {
      const U16s own = U16s(v % 2 ? leads.last[v / 2] : leads.first[v / 2]);
      for (unsigned bits = at_most_bits(own, U16s{} + most); bits; bits &= bits - 1) {
        const int lane = __builtin_ctz(bits), counter = v / 2 * kLanes<double> + lane / 4;
        const double needed =
            shortfall(value(MDM_FAULT_SITE(token_of_a_lead, counter * kTokensPerLead + v % 2 * 4 + lane % 4)));
        if (needed <= kMostNoise && own[lane] <= largest_lead(needed)) return true;
      }
    }
    return false;
  }

  __attribute__((noinline)) void contend_again(Row<Real>& row, int b, const Leads& leads) {
    alignas(64) Real values[kBlock];
    contend(row.read_into(b, values), leads);
  }

  // Returns lanes among which is the least lead.
  template <class Meanwhile>
  MDM_INLINE U16s fill_leads(int b, int size, Leads& leads, Meanwhile meanwhile) const {
    constexpr int kVectorTokens = kLanes<double> * kTokensPerLead;
    const Words base = keys_.counter(kGumbelLead, (first_token_ + b * kBlock) / kTokensPerLead);
    Counters counters = {U64s{} + base.w0, U64s{} + base.w1, U64s{} + base.w2, U64s{} + base.w3};
    U64s lane;
    for (int i = 0; i < kLanes<double>; ++i) lane[i] = i;
    counters.w0 += lane;
    U16s least = U16s{} + 0xffff;
#pragma GCC unroll 1
    for (int v = 0; v * kVectorTokens < size; v += kLeadVectors) {
      for_leads(round_keys_, counters, kLanes<double>, [&](int k, U64s a, U64s b) {
        leads.first[v + k] = a;
        leads.last[v + k] = b;
        const U16s lower = U16s(a) < U16s(b) ? U16s(a) : U16s(b);
        least = lower < least ? lower : least;
      });
      counters.w0 += kLeadVectors * kLanes<double>;
      for (int start = 0; start < kLeadVectors * kVectorTokens; start += kRun) meanwhile(v * kVectorTokens + start);
    }
    return least;
  }

  MDM_INLINE Floats gaps_at(const Real* values) const {
    if constexpr (sizeof(Real) == 4) {
      return (load(values) - top_) * float(tempering_.inverse);
    } else {
      const HalfOfFloats halves[2] = {
          __builtin_convertvector(tempering_.gaps(load(values), top_level_), HalfOfFloats),
          __builtin_convertvector(tempering_.gaps(load(values + kLanes<double>), top_level_), HalfOfFloats)};
      return load_as<Floats>(halves);
    }
  }

  // Bounds each token's score, and scores exactly from the highest bound down until none is left above the bar.
  __attribute__((noinline)) void contend(Block<Real> block, const Leads& by_counter) {
    alignas(64) uint64_t packed[2 * kCounters];
    for (int v = 0; v * kLanes<double> * kTokensPerLead < block.size; ++v) {
      U64s low, high;
      interleave(by_counter.first[v], by_counter.last[v], low, high);
      store(packed + 2 * v * kLanes<double>, low);
      store(packed + (2 * v + 1) * kLanes<double>, high);
    }
    const char* leads = reinterpret_cast<const char*>(packed);

    alignas(64) float bounds[kBlock];
    const Floats floor = splat(float(floor_ > 0x1p-69 ? floor_ : 0x1p-69));
    Floats highest = splat(float(-kInfinity));
    const int size = sizeof(Real) == 4 ? kBlock : block.size;
#pragma GCC unroll 4
    for (int i = 0; i < size; i += kLanes<float>) {
      const Floats lead = __builtin_convertvector(I32s(widen(load_as<HalfOfU16s>(leads + 2 * i))), Floats);
      const Floats least_e = multiply_add(lead, splat(0x1p-16f), floor);
      // A float's bits, read as a number, bound its logarithm from below.
      const Floats bits = __builtin_convertvector(I32s(least_e) - (127 << 23), Floats);
      const Floats bound = multiply_add(bits, splat(float(-kLn2 * 0x1p-23)), gaps_at(block.values + i));
      store(bounds + i, bound);
      highest = larger(highest, bound);
    }
    while (at_least_bits(highest, splat(float(bar())))) {
      const int i = first_at_least(bounds, block.size, largest(highest)), token = block.index * kBlock + i;
      const double noise = -log(keys_.exponential(first_token_ + token, load_as<uint16_t>(leads + 2 * i)) + floor_);
      const double score = tempering_.gap(block.values[i], top_level_) + noise;
      if (score > best_ || (score == best_ && token < winner))
        winner = token, winner_value_ = block.values[i], winner_noise_ = noise, best_ = score;
      bounds[i] = -kInfinity;
      highest = load(bounds);
      for (int j = kLanes<float>; j < block.size; j += kLanes<float>) highest = larger(highest, load(bounds + j));
    }
  }

  static MDM_INLINE void interleave(U64s a, U64s b, U64s& low, U64s& high) {
    constexpr int kHalf = kLanes<double> / 2;
#pragma GCC unroll 4
    for (int i = 0; i < kHalf; ++i) {
      low[2 * i] = a[i], low[2 * i + 1] = b[i];
      high[2 * i] = a[kHalf + i], high[2 * i + 1] = b[kHalf + i];
    }
  }
};

}  // namespace
}  // namespace mdm::cpu
