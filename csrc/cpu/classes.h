// Sums and draws each class of a row, in float64 and in one read. Most tokens are usually of one class, which is summed
// block by block where it lies. The others are first taken out of each block, and laid out class by class.
#pragma once

#include "cpu/inverse_cdf.h"

namespace mdm::cpu {
namespace {

// Some tokens of one class. Their top weighs 1, and is left out of the sums.
struct Part {
  double top = -kInfinity, second_gap = -kInfinity, rest = 0, moment = 0;
  int argmax = -1;  // An index into the values.
};

MDM_INLINE void drop_below(double cutoff, double* values, int count) {
  for (int i = 0; i < count; i += kLanes<double>)
    store(values + i, load(values + i) < cutoff ? splat(-kInfinity) : load(values + i));
}

// The largest of whole vectors of values, or NaN if one makes the row invalid.
MDM_INLINE double top_if_valid(const double* values, int count) {
  const Doubles none = splat(-kInfinity);
  Doubles high = none;
  auto is_valid = none < 0;
  for (int i = 0; i < count; i += kLanes<double>) {
    high = larger(high, load(values + i));
    is_valid &= load(values + i) < kInfinity;
  }
  return any_nan(is_valid ? none : splat(double(NAN))) ? NAN : largest(high);
}

// Replaces whole vectors of values by their weights.
Part weigh_part(double* values, int count, const Tempering& tempering, double cutoff) {
  Part part = {top_if_valid(values, count)};
  if (!(part.top > -kInfinity)) return part;

  part.argmax = first_at_least(values, count, part.top);
  values[part.argmax] = -kInfinity;
  if (cutoff > -kInfinity) drop_below(cutoff, values, count);
  Doubles rest = {}, moment = {}, second = splat(-kInfinity);
  tempering.for_each(values, count, part.top, [&](int i, Doubles gaps, Doubles weights) {
    store(values + i, weights);
    rest += weights;
    moment = multiply_add(weights, larger(gaps, splat(-DBL_MAX)), moment);
    second = larger(second, gaps);
  });
  values[part.argmax] = 1;
  return {part.top, largest(second), total(rest), total(moment), part.argmax};
}

// All that most blocks of the largest class need. Here the sums include the top.
struct BlockSums {
  double top, mass, moment;
};

// For `sum_block`: the top of a whole block, which may hide a NaN, or NaN for a shorter block.
MDM_INLINE double unchecked_top(const double* values, int count) {
  if (count < kBlock) return NAN;
  Doubles high[4];
  for_batch<4>([&](int k) { high[k] = load(values + k * kLanes<double>); });
  for (int i = 4 * kLanes<double>; i < kBlock; i += 4 * kLanes<double>)
    for_batch<4>([&](int k) { high[k] = larger(high[k], load(values + i + k * kLanes<double>)); });
  return largest(larger(larger(high[0], high[1]), larger(high[2], high[3])));
}

// Nearly all the time goes here, so it has an exp of its own, with fewer operations than `exp64`. Its error is under
// 5e-16 on top of the rounding of its argument. Calls meanwhile(i) for at least every 16th token.
template <class Meanwhile>
__attribute__((noinline)) BlockSums sum_block(double* values, int count, double top, const Tempering& tempering,
                                              double cutoff, Meanwhile meanwhile) {
  // A Chebyshev fit of 2^r for |r| <= 1/2, from the highest power.
  constexpr double kSeries[] = {0x1.e6063f7217bc6p-28, 0x1.b675bca4eeebbp-24, 0x1.62bfd47773353p-20,
                                0x1.ffcb54062e698p-17, 0x1.430913096fd9fp-13, 0x1.5d87fe9d7a584p-10,
                                0x1.3b2ab6fba1ddap-7,  0x1.c6b08d703ce49p-5,  0x1.ebfbdff82c598p-3,
                                0x1.62e42fefa3a19p-1,  0x1.0000000000000p+0};
  constexpr double kRounder = 0x1.8p52;
  const auto in_full = [&] {
    const Part part = weigh_part(values, count, tempering, cutoff);
    return BlockSums{part.top, 1 + part.rest, part.moment};
  };
  if (!(__builtin_fabs(top) < kInfinity) || !tempering.has_inverse()) return in_full();
  if (top < cutoff) return {top_if_valid(values, count), 0, 0};
  if (cutoff > -kInfinity) drop_below(cutoff, values, count);

  // A weight on the floor is lost beside the top's. NaN gets through to the moment.
  const Doubles slope = splat(kLog2E * tempering.inverse), floor = splat(-1020 * kLn2 * tempering.temperature);
  constexpr int kVectors = kBlock / kLanes<double>, kAhead = 2 * kBatch;
  Doubles distances[kVectors], r[kVectors];
  U64s exponents[kVectors];
  const auto reduce = [&](int first) __attribute__((always_inline)) {
    for_batch([&](int k) {
      const int i = first + k;
      distances[i] = larger(floor, load(values + i * kLanes<double>) - top);
      const Doubles rounded = multiply_add(distances[i], slope, splat(kRounder));
      r[i] = multiply_add(distances[i], slope, kRounder - rounded);
      exponents[i] = U64s(rounded) << 52;
    });
  };
  // Arguments are reduced two batches ahead. One chain of all the operations is too long for a processor to overlap.
  reduce(0);
  reduce(kBatch);
  Doubles mass = {}, moment = {};
#pragma GCC unroll 1
  for (int i = 0; i < kVectors; i += kBatch) {
    for (int token = 0; token < kBatch * kLanes<double>; token += 16) meanwhile(i * kLanes<double> + token);
    Doubles series[kBatch];
    for_batch([&](int k) { series[k] = splat(kSeries[0]); });
#pragma GCC unroll 10
    for (int power = 1; power <= 10; ++power)
      for_batch([&](int k) { series[k] = multiply_add(series[k], r[i + k], splat(kSeries[power])); });
    if (i + kAhead < kVectors) reduce(i + kAhead);
    for_batch([&](int k) {
      const Doubles weights = Doubles(U64s(series[k]) + exponents[i + k]);
      mass += weights;
      moment = multiply_add(weights, distances[i + k], moment);
    });
  }
  if (any_nan(moment)) return {NAN, 0, 0};
  return {top, total(mass), total(moment) * tempering.inverse};
}

class ClassRow {
 public:
  MDM_INLINE ClassRow(const Job& job, const ClassJob& call, int64_t n, double* scratch)
      : call_(call),
        entry_(n),
        blocks_(Scratch::blocks(job)),
        greedy_(job.row_params(n).temperature == 0),
        tempering_(false, greedy_ ? 1 : job.row_params(n).temperature),
        cutoff_(call.cutoff(n)),
        uniform_(job.uniform(n)),
        reader_(job, n),
        others_(scratch),
        block_tops_(others_ + call.slots[call.classes.size]),
        block_masses_(block_tops_ + Scratch::padded(blocks_)),
        block_moments_(block_masses_ + Scratch::padded(blocks_)) {}

  void write_all() {
    const bool has_given = call_.draw.request.given;
    const int given = call_.draw.given(entry_);
    const double given_value = call_.value(entry_, given);
    const auto write = [&](int c, ClassStats stats) {
      if (has_given) stats.token = given, stats.value = given_value;
      call_.write(entry_, c, stats);
    };
    write(call_.largest, largest_class());
    for (int c = 0; c < call_.classes.size; ++c)
      if (c != call_.largest) write(c, other_class(c));
  }

 private:
  const ClassJob& call_;
  const int64_t entry_;
  const int blocks_;
  const bool greedy_;
  const Tempering tempering_;
  const double cutoff_, uniform_;
  Reader reader_;
  double *const others_, *const block_tops_, *const block_masses_, *const block_moments_;

  // Leaves the values of the largest class in `buffer`, and those of the other tokens in their slots.
  MDM_INLINE int read_block(int b, Buffer<double>& buffer) {
    const int size = reader_.read(b, buffer).size;
    for (int i = call_.moves_from[b]; i < call_.moves_from[b + 1]; ++i) {
      const ClassJob::Move move = call_.moves[i];
      others_[move.slot] = buffer.values[move.column];
      buffer.values[move.column] = -kInfinity;
    }
    return size;
  }

  MDM_INLINE Part weigh_block(int b, Buffer<double>& buffer) {
    return weigh_part(buffer.values, read_block(b, buffer), tempering_, cutoff_);
  }

  MDM_INLINE ClassStats stats_of(const Part& part, int argmax, int token) const {
    const double value = token == argmax ? part.top : reader_.value(token);
    return {part.top, double(argmax), part.second_gap, part.rest, part.moment, double(token), value};
  }

  // To `whole`, which holds block `best`. The blocks' masses become relative to its top.
  MDM_INLINE void add_other_blocks(int best, Part& whole) {
    block_tops_[best] = -kInfinity;
    store(block_tops_ + blocks_, splat(-kInfinity));
    store(block_masses_ + blocks_, Doubles{});
    drop_below(cutoff_, block_tops_, blocks_);
    Doubles rest = {}, moment = {}, second = splat(whole.second_gap);
    tempering_.for_each(block_tops_, blocks_, whole.top, [&](int b, Doubles gaps, Doubles scales) {
      const Doubles masses = load(block_masses_ + b);
      second = larger(second, gaps);
      moment += scales > 0 ? scales * (load(block_moments_ + b) + gaps * masses) : Doubles{};
      rest += masses * scales;
      store(block_masses_ + b, masses * scales);
    });
    block_masses_[best] = 1 + whole.rest;
    whole.second_gap = largest(second);
    whole.rest += total(rest);
    whole.moment += total(moment);
  }

  ClassStats largest_class() {
    Buffer<double> buffers[2], &buffer = buffers[0];
    int best = 0, size = read_block(0, buffer);
    bool is_valid = true;
    // Each block is read a turn early, so that nothing waits for its stores or for its top.
    for (int b = 0; b < blocks_; ++b) {
      double* const values = buffers[b % 2].values;
      const double top = unchecked_top(values, size);
      const int next_size = b + 1 < blocks_ ? read_block(b + 1, buffers[(b + 1) % 2]) : 0;
      // The reader's own prefetches come in bursts, which would stall it.
      const int64_t bytes = element_bytes(reader_.stored.format);
      const auto meanwhile = [data = reader_.stored.data, ahead = (b + 5) * bytes * kBlock, bytes](int i) {
        prefetch(data, ahead + i * bytes, 1);
      };
      const BlockSums sums = sum_block(values, size, top, tempering_, cutoff_, meanwhile);
      size = next_size;
      block_tops_[b] = sums.top;
      block_masses_[b] = sums.mass;
      block_moments_[b] = sums.moment;
      is_valid &= sums.top == sums.top;
      best = sums.top > block_tops_[best] ? b : best;
    }
    if (!is_valid || reader_.bad_excluded) return {NAN};
    if (block_tops_[best] == -kInfinity) return {};

    Part whole = weigh_block(best, buffer);
    const int argmax = best * kBlock + whole.argmax;
    add_other_blocks(best, whole);
    if (greedy_ || whole.rest == 0) return stats_of(whole, argmax, argmax);

    const double target = uniform_ * (1 + whole.rest);
    double before = 0;
    const int b = crossing(block_masses_, blocks_, target, before);
    const double within = (target - before) * ((1 + weigh_block(b, buffer).rest) / block_masses_[b]);
    const int left = call_.draw.rows.vocabulary - b * kBlock;
    before = 0;
    return stats_of(whole, argmax, b * kBlock + crossing(buffer.values, left < kBlock ? left : kBlock, within, before));
  }

  MDM_INLINE ClassStats other_class(int c) {
    const int32_t* const members = call_.classes.members + call_.classes.starts[c];
    const int size = call_.classes.count(c), padded = call_.slots[c + 1] - call_.slots[c];
    double* const values = others_ + call_.slots[c];
    if (size == 1 && __builtin_fabs(values[0]) < kInfinity) return stats_of({values[0]}, members[0], members[0]);
    for (int i = size; i < padded; ++i) values[i] = -kInfinity;
    const Part part = weigh_part(values, size, tempering_, cutoff_);
    if (part.argmax < 0) return {part.top};
    double before = 0;
    const int drawn = greedy_ ? part.argmax : crossing(values, size, uniform_ * (1 + part.rest), before);
    return stats_of(part, members[part.argmax], members[drawn]);
  }
};

void draw_classes(const Job& job, const ClassJob& call, int64_t begin, int64_t end, double* scratch) {
  for (int64_t n = begin; n < end; ++n) {
    if (job.rows.place(n) >= 0 && job.options_in_range(n)) {
      ClassRow(job, call, n, scratch).write_all();
    } else {
      for (int c = 0; c < call.classes.size; ++c) call.write(n, c, {NAN});
    }
  }
}

// The rest is for the walk over an automaton, whose arrays are not padded.

double highest(const double* values, int count) {
  Doubles high = splat(-kInfinity);
  int i = 0;
  for (; i + kLanes<double> <= count; i += kLanes<double>) high = larger(high, load(values + i));
  for (; i < count; ++i) high = larger(high, splat(values[i]));
  return largest(high);
}

void exps(const double* values, int count, double shift, double* results) {
  int i = 0;
  for (; i + kBatch * kLanes<double> <= count; i += kBatch * kLanes<double>) {
    Doubles x[kBatch], y[kBatch];
    for_batch([&](int k) { x[k] = load(values + i + k * kLanes<double>) - shift; });
    exp64(x, y);
    for_batch([&](int k) { store(results + i + k * kLanes<double>, y[k]); });
  }
  for (; i + kLanes<double> <= count; i += kLanes<double>) store(results + i, exp64(load(values + i) - shift));
  for (; i < count; ++i) results[i] = exp64(splat(values[i] - shift))[0];
}

__attribute__((flatten)) void logs(const double* values, int count, double* results) {
  int i = 0;
  for (; i + kLanes<double> <= count; i += kLanes<double>) store(results + i, log64(load(values + i)));
  for (; i < count; ++i) results[i] = log64(splat(values[i]))[0];
}

}  // namespace
}  // namespace mdm::cpu
