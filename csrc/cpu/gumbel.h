// The lazy Gumbel race. A token's 16 leading random bits bound its noise, so nearly every token loses without a
// logarithm. The few that might win get the rest of their bits and a float64 score: the result is the full race's.
#pragma once

#include "cpu/block_leads.h"
#include "cpu/exponential.h"
#include "cpu/row.h"

namespace mdm::cpu {
namespace {

template <class Real>
class Race {
 public:
  MDM_INLINE Race(const Job& job, Row<Real>& row, double temperature, RowKeys keys)
      : row_(row),
        tempering_(job.params.weights, temperature),
        keys_(keys),
        lead_keys_(keys),
        floor_(job.params.noise_floor),
        first_token_(job.params.first_token) {}

  int winner = -1;

  MDM_INLINE void add(Block<Real> block, Real block_top) {
    BlockLeads leads;
    const auto value = [&](int i) { return block.values[i]; };
    if (may_win(block.index, block.size, block_top, value, [](int) {}, leads)) contend(block, leads);
  }

  // `add`, by way of `Row::stream`.
  int stream(int first, int end) {
    return row_.template stream<false>(first, end, [this](int b, float block_top, auto, auto meanwhile) {
      BlockLeads leads;
      const auto value = [&](int i) { return row_.streamed(b * kBlock + i); };
      if (may_win(b, kBlock, block_top, value, meanwhile, leads)) contend_again(b, leads);
      return true;
    });
  }

 private:
  // -log(2^-69), and -log(E + 1) at the largest E, both rounded outwards.
  static constexpr double kMostNoise = 47.9, kLeastNoise = -3.7;
  // More than the float32 rounding of a bound that matters: 2^-22 of a number below 100, and 2e-4 in a fused row.
  static constexpr double kSlack = 1e-3;

  // With more than this of 2^16 as the largest lead that could win, the tokens are too many to look at one by one.
  static constexpr int kFewLeads = 2048;

  Row<Real>& row_;
  const Tempering tempering_;
  const RowKeys keys_;
  const BlockLeads::Keys lead_keys_;
  const double floor_;
  const uint32_t first_token_;
  Real top_ = 0;
  double top_level_ = 0, winner_value_ = 0, winner_noise_ = 0,
         best_ = -kInfinity;  // Scores are relative to the top so far.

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
  MDM_INLINE bool may_win(int b, int size, Real block_top, Value value, Meanwhile meanwhile, BlockLeads& leads) {
    if (__builtin_expect(winner < 0 || block_top > top_, false)) raise_top(block_top);
    const double needed = shortfall(block_top);
    if (needed > kMostNoise) {
      for (int start = 0; start < kBlock; start += kRun) meanwhile(start);
      return false;
    }
    const uint16_t most = largest_lead(needed);
    const U16s least = leads.fill(lead_keys_, first_token_ + b * kBlock, size, meanwhile);
    if (!at_most_bits(least, U16s{} + most)) return false;
    return sizeof(Real) == 8 || most > kFewLeads || one_may_win(leads, most, value);
  }

  // The few tokens with a lead of at most `most` are seldom near their block's top.
  template <class Value>
  __attribute__((noinline)) bool one_may_win(const BlockLeads& leads, uint16_t most, Value value) const {
    return leads.any_at_most(most, [&](int i, uint32_t lead) {
      const double needed = shortfall(value(i));
      return needed <= kMostNoise && lead <= largest_lead(needed);
    });
  }

  __attribute__((noinline)) void contend_again(int b, const BlockLeads& leads) {
    Buffer<Real> buffer;
    contend(row_.read(b, buffer), leads);
  }

  MDM_INLINE Floats gaps_at(const Real* values) const {
    if constexpr (sizeof(Real) == 4) {
      return (load(values) - top_) * float(tempering_.inverse);
    } else {
      const HalfOfFloats halves[2] = {narrow(tempering_.gaps(load(values), top_level_)),
                                      narrow(tempering_.gaps(load(values + kLanes<double>), top_level_))};
      return load_as<Floats>(halves);
    }
  }

  // Bounds each token's score, and scores exactly from the highest bound down until none is left above the bar.
  __attribute__((noinline)) void contend(Block<Real> block, const BlockLeads& by_counter) {
    alignas(64) uint32_t packed[kBlock / 2];
    by_counter.in_order(block.size, packed);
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
      const double value = MDM_FAULT_SITE(exact_score, row_.rounded) ? row_.exact(token) : block.values[i];
      const double score = tempering_.gap(value, top_level_) + noise;
      if (score > best_ || (score == best_ && token < winner)) {
        winner = token;
        winner_value_ = value;
        winner_noise_ = noise;
        best_ = score;
      }
      bounds[i] = -kInfinity;
      highest = load(bounds);
      for (int j = kLanes<float>; j < block.size; j += kLanes<float>) highest = larger(highest, load(bounds + j));
    }
  }
};

}  // namespace
}  // namespace mdm::cpu
