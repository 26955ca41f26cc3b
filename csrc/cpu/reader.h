// Reads a row from memory, a block at a time. Formats, strides, alignment, fused terms, banned ids and the ragged end
// all stop here: the kernels see whole vectors, in which a token that cannot be drawn is `nothing`.
#pragma once

#include "cpu/stored_row.h"

namespace mdm::cpu {
namespace {

template <class Real>
struct Block {
  Real* values;
  // Null unless floats stand for a fused row's doubles. Then each value is the nearest float, and this has what is left
  // over. Beside -inf it may hold anything.
  const float* remainders;
  int index;
  int size;  // A whole number of float vectors, and always kBlock for floats.
  // The largest value, if reading came by it and saw no NaN. Otherwise NaN.
  Real top = NAN;
};

// Finds a block's `top` on the way.
class TopFinder {
 public:
  MDM_INLINE Floats see(int k, Floats x) {
    high_[k % 2] = larger(high_[k % 2], x);
    sums_[k % 2] += x;
    return x;
  }

  MDM_INLINE float top() const { return any_nan(sums_[0] + sums_[1]) ? NAN : largest(larger(high_[0], high_[1])); }

 private:
  Floats high_[2] = {splat(float(-kInfinity)), splat(float(-kInfinity))};
  Floats sums_[2] = {};  // The cheapest way to notice NaN. They also overflow, which only costs a closer look.
};

// Room for a block.
template <class Real>
struct alignas(64) Buffer {
  Real values[kBlock];
  float remainders[sizeof(Real) == 4 ? kBlock : 1];
};

// A vector of a block with remainders.
struct Split {
  Floats value, remainder;
};

MDM_INLINE Floats nearest(Floats x) { return x; }
MDM_INLINE Floats nearest(Split x) { return x.value; }

// Logits with a bias. The sum of two floats needs no doubles: Knuth's two-sum gives its remainder exactly.
template <class Logits, class Biases>
struct SumsAt {
  Logits logits;
  Biases biases;

  MDM_INLINE void next_block() {
    logits.next_block();
    biases.next_block();
  }

  MDM_INLINE void prefetch(int run_start) const {
    logits.prefetch(run_start);
    biases.prefetch(run_start);
  }

  MDM_INLINE Split at(int i) const {
    const Floats x = logits.at(i), bias = biases.at(i), sum = x + bias;
    const Floats bias_in_sum = sum - x, x_in_sum = sum - bias_in_sum;
    return {sum, MDM_FAULT_SITE(remainder_of_a_bias, (x - x_in_sum) + (bias - bias_in_sum))};
  }

  MDM_INLINE Split unordered(int run_start, int k) const { return at(run_start + k * kLanes<float>); }
};

struct SplitsAt {
  const float *values, *remainders;

  MDM_INLINE Split at(int i) const { return {load(values + i), load(remainders + i)}; }
  MDM_INLINE Split unordered(int run_start, int k) const { return at(run_start + k * kLanes<float>); }
};

// Calls use(the block as a `SplitsAt` or a `FloatsAt`).
template <class Use>
MDM_INLINE void with_vectors(Block<float> block, Use use) {
  if (block.remainders) return use(SplitsAt{block.values, block.remainders});
  use(FloatsAt<Format::kFloat32>{reinterpret_cast<const char*>(block.values)});
}

// `Guidance::apply`.
MDM_INLINE Doubles guided(Doubles conditional, Doubles unconditional, double scale) {
  const Doubles sum = (conditional - unconditional) * scale + conditional;
  return MDM_FAULT_SITE(ban_under_guidance, conditional == -kInfinity ? conditional : sum);
}

MDM_INLINE void store_split(Doubles exact, Buffer<float>& to, int i) {
  const HalfOfFloats rounded = narrow(exact);
  store(to.values + i, rounded);
  store(to.remainders + i, narrow(MDM_FAULT_SITE(remainder_of_a_double, exact - widen(rounded))));
}

// Rounds a fused block to floats.
MDM_INLINE Block<float> split(Block<double> block, Buffer<float>& to) {
#pragma GCC unroll 4
  for (int i = 0; i < block.size; i += kLanes<double>) store_split(load(block.values + i), to, i);
  for (int i = block.size; i < kBlock; i += kLanes<float>) {
    store(to.values + i, splat(float(-kInfinity)));
    store(to.remainders + i, Floats{});
  }
  return {to.values, to.remainders, block.index, kBlock};
}

class Reader {
 public:
  MDM_INLINE Reader(const Job& job, int64_t n)
      : stored{job.rows.data(n), job.rows.format, job.rows.token_stride},
        fused(job.rows.fused()),
        nothing(job.params.weights ? 0 : -kInfinity),
        job_(job),
        entry_(n),
        place_(static_cast<uint32_t>(job.rows.place(n))),
        twin_{job.rows.guidance.distance ? job.rows.twin(n) : nullptr, stored.format, stored.stride},
        bias_{job.rows.bias.values ? job.rows.bias.row(place_) : nullptr, job.rows.bias.format,
              job.rows.bias.token_stride},
        allowed_(job.params.allowed.row(place_)),
        plain_blocks_(
            stored.holds_floats() && !twin_.data && has_plain_bias() && !allowed_ ? job.rows.vocabulary / kBlock : 0),
        seen_(job.rows.penalties.keys ? job.rows.penalties.seen(place_, 0) : SeenTokens(nullptr, 0, 0)) {}

  const StoredRow stored;
  const bool fused;
  const double nothing;
  bool bad_excluded = false;  // Whether an excluded id was seen to hold a value that spoils the row.

  // The exact value of a token that is not banned.
  MDM_INLINE double value(int token) const { return fused ? job_.rows.value(entry_, token) : stored.value(token); }

  MDM_INLINE double unpenalised(int token) const {
    return fused ? job_.rows.unpenalised(entry_, token) : stored.value(token);
  }

  // Calls use(the plain blocks from b on, as a `FloatsAt` or a `SumsAt`). Doubles get them only if they are not fused.
  template <class Real, class Use>
  MDM_INLINE auto with_plain_blocks(int b, Use use) const {
    return stored.with_floats(b, [&](auto logits) {
      using Biases = FloatsAt<Format::kFloat32>;
      if constexpr (sizeof(Real) == 4) {
        if (bias_.data) return use(SumsAt<decltype(logits), Biases>{logits, {bias_.data + int64_t{b} * kBlock * 4}});
      }
      return use(logits);
    });
  }

  // Whether `stored` has all of the block's values, as contiguous floats.
  MDM_INLINE bool is_stored(int b) const { return !fused && b < plain_blocks_ && !has_excluded(b); }

  // The first block from b on that is not plain: whole and contiguous floats, with at most a float32 bias.
  MDM_INLINE int end_of_plain(int b) {
    if (b >= plain_blocks_ || has_excluded(b) || has_penalty(b)) return b;
    const int token = seen_.token(), end = token / kBlock < plain_blocks_ ? token / kBlock : plain_blocks_;
    if (!job_.excluded_from || job_.excluded_from[b] == job_.params.exclude.count) return end;
    const int excluded = job_.params.exclude[job_.excluded_from[b]] / kBlock;
    return excluded < end ? excluded : end;
  }

  MDM_INLINE bool is_valid(double x) const {
    return (x >= nothing || (x < 0 && job_.params.negatives_are_zero)) && x < kInfinity;
  }

  template <class Real>
  MDM_INLINE Block<Real> read(int b, Buffer<Real>& to) {
    Block<Real> block = allowed_ ? read_allowed(b, to) : read_unbanned(b, to);
    if (has_excluded(b))
      for (int e = job_.excluded_from[b]; e < job_.excluded_from[b + 1]; ++e) {
        Real& x = block.values[job_.params.exclude[e] - b * kBlock];
        bad_excluded |= !is_valid(x);
        if (MDM_FAULT_SITE(top_excluded, x == block.top)) block.top = NAN;
        x = nothing;
      }
    return block;
  }

 private:
  const Job& job_;
  const int64_t entry_;
  const uint32_t place_;
  const StoredRow twin_, bias_;   // Their data may be null,
  const uint8_t* const allowed_;  // and so may this.
  const int plain_blocks_;
  SeenTokens seen_;  // At the first penalised token from `seen_from_` on.
  int seen_from_ = 0;

  MDM_INLINE bool has_plain_bias() const {
    return !bias_.data || (bias_.format == Format::kFloat32 && bias_.stride == 1);
  }

  MDM_INLINE int tokens_in(int b) const {
    const int left = job_.rows.vocabulary - b * kBlock;
    return left < kBlock ? left : kBlock;
  }

  MDM_INLINE bool has_excluded(int b) const {
    return job_.excluded_from && job_.excluded_from[b] < job_.excluded_from[b + 1];
  }

  // Blocks mostly come in order, so `seen_` seldom needs a search.
  MDM_INLINE bool has_penalty(int b) {
    if (!job_.rows.penalties.keys) return false;
    const int first = b * kBlock;
    if (MDM_FAULT_SITE(penalties_behind, first < seen_from_) || seen_.token() < first) {
      seen_ = job_.rows.penalties.seen(place_, first);
      seen_from_ = first;
    }
    return seen_.token() < first + tokens_in(b);
  }

  // Calls set(i, its value) for each penalised token i of the block.
  template <class Set>
  MDM_INLINE void penalise(int b, Set set) {
    if (!has_penalty(b)) return;
    for (const int end = b * kBlock + tokens_in(b); seen_.token() < end; seen_.next()) {
      const double unpenalised = job_.rows.unpenalised(entry_, seen_.token());
      set(seen_.token() - b * kBlock, job_.rows.penalties.apply(unpenalised, seen_.generated()));
    }
    seen_from_ = (b + 1) * kBlock;
  }

  // `Rows::value` for a whole block, with the same operations.
  __attribute__((noinline)) Block<double> read_unbanned(int b, Buffer<double>& to) {
    const int count = tokens_in(b), size = stored.upcast(b, count, nothing, to.values);
    const auto combine = [&](const StoredRow& row, auto operation) {
      alignas(64) double terms[kBlock];
      row.upcast(b, count, 0.0, terms);
#pragma GCC unroll 4
      for (int i = 0; i < size; i += kLanes<double>)
        store(to.values + i, operation(load(to.values + i), load(terms + i)));
    };
    const double scale = job_.rows.guidance.scale;
    if (twin_.data) combine(twin_, [scale](Doubles x, Doubles y) { return guided(x, y, scale); });
    if (bias_.data) combine(bias_, [](Doubles x, Doubles bias) { return x + bias; });
    penalise(b, [&](int i, double x) { to.values[i] = x; });
    return {to.values, nullptr, b, size};
  }

  MDM_INLINE Block<float> read_unbanned(int b, Buffer<float>& to) {
    const int count = tokens_in(b);
    const bool is_whole = count == kBlock && stored.holds_floats();
    Block<float> block = {to.values, to.remainders, b, kBlock};
    if (!twin_.data && !bias_.data) {
      if (is_whole) {
        block.top = copy(b, to);
      } else {
        stored.upcast(b, count, float(-kInfinity), to.values);
      }
      if (!has_penalty(b)) return {to.values, nullptr, b, kBlock, block.top};
#pragma GCC unroll 16
      for (int i = 0; i < kBlock; i += kLanes<float>) store(to.remainders + i, Floats{});
    } else if (is_whole && !bias_.data) {
      block.top = guide(b, to);
    } else if (is_whole && !twin_.data && bias_.holds_floats()) {
      block.top = add_bias(b, to);
    } else {
      Buffer<double> exact;
      return split(read_unbanned(b, exact), to);
    }
    penalise(b, [&](int i, double x) {
      const float rounded = rounded_to_float(x);
      if (MDM_FAULT_SITE(top_penalised, to.values[i] == block.top) || !(rounded <= block.top)) block.top = NAN;
      to.values[i] = rounded;
      to.remainders[i] = rounded_to_float(MDM_FAULT_SITE(remainder_of_a_penalty, x - rounded));
    });
    return block;
  }

  // The next three are the usual cases, in one loop each. They take a whole block of floats, and return its `top`.

  MDM_INLINE float copy(int b, Buffer<float>& to) const {
    TopFinder finder;
    stored.convert<true>(b, kBlock, to.values, [&](int k, Floats x) { return finder.see(k, x); });
    return finder.top();
  }

  __attribute__((noinline, flatten)) float guide(int b, Buffer<float>& to) const {
    const double scale = job_.rows.guidance.scale;
    return stored.with_floats(b, [&](auto conditional) {
      const decltype(conditional) unconditional = {conditional.data + (twin_.data - stored.data)};
      TopFinder finder;
      for (int start = 0; start < kBlock; start += kRun) {
        conditional.prefetch(start);
        unconditional.prefetch(start);
#pragma GCC unroll 2
        for (int i = start; i < start + kRun; i += kLanes<float>)
          for_batch<2>([&](int half) {
            const Doubles x = conditional.half_at(i, half), y = unconditional.half_at(i, half);
            store_split(guided(x, y, scale), to, i + half * kLanes<double>);
          });
      }
      for (int start = 0; start < kBlock; start += kRun)
        for_batch<8>([&](int k) { finder.see(k, load(to.values + start + k * kLanes<float>)); });
      return finder.top();
    });
  }

  __attribute__((noinline, flatten)) float add_bias(int b, Buffer<float>& to) const {
    return stored.with_floats(b, [&](auto logits) {
      return bias_.with_floats(b, [&](auto biases) {
        const SumsAt<decltype(logits), decltype(biases)> sums = {logits, biases};
        TopFinder finder;
        for (int start = 0; start < kBlock; start += kRun) {
          sums.prefetch(start);
          for_batch<8>([&](int k) {
            const int i = start + k * kLanes<float>;
            const Split sum = sums.at(i);
            store(to.values + i, finder.see(k, sum.value));
            store(to.remainders + i, sum.remainder);
          });
        }
        return finder.top();
      });
    });
  }

  // A bit for each of the 64 tokens from this one on.
  MDM_INLINE uint64_t allowed_bits(int token) const {
    return job_.params.allowed.packed ? load_as<uint64_t>(allowed_ + token / 8) : nonzero_bits(allowed_ + token);
  }

  // `copy`, under the mask.
  MDM_INLINE float copy_allowed(int b, Buffer<float>& to) const {
    return stored.with_floats(b, [&](auto logits) {
      TopFinder finder;
#pragma GCC unroll 1
      for (int start = 0; start < kBlock; start += 64) {
        if (start % kRun == 0) logits.prefetch(start);
        if constexpr (kRun < 64) logits.prefetch(start + kRun);
        const uint64_t bits = allowed_bits(b * kBlock + start);
        for_batch<64 / kLanes<float>>([&](int k) {
          const int i = k * kLanes<float>;
          store(to.values + start + i, finder.see(k, blend(bits, i, logits.at(start + i), splat(float(-kInfinity)))));
        });
      }
      return finder.top();
    });
  }

  template <class Real>
  __attribute__((noinline)) Block<Real> read_allowed(int b, Buffer<Real>& to) {
    const int count = tokens_in(b);
    if constexpr (sizeof(Real) == 4) {
      if (!fused && count == kBlock && stored.holds_floats())
        return {to.values, nullptr, b, kBlock, copy_allowed(b, to)};
    }
    Block<Real> block = read_unbanned(b, to);
    block.top = NAN;
    const Vector<Real> none = splat(Real(nothing));
    Real* const values = block.values;
    int i = 0;
    for (; MDM_FAULT_SITE(whole_words_of_flags, i + 64 <= count); i += 64) {
      const uint64_t bits = allowed_bits(b * kBlock + i);
#pragma GCC unroll 8
      for (int k = 0; k < 64; k += kLanes<Real>) store(values + i + k, blend(bits, k, load(values + i + k), none));
    }
    for (; i < count; ++i)
      if (!job_.params.allowed.allows(allowed_, b * kBlock + i)) values[i] = nothing;
    return block;
  }
};

}  // namespace
}  // namespace mdm::cpu
