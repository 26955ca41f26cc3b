// A row as the kernels see it: one pass that finds each block's top, and then any block again, under the filters'
// cutoff. `Real` is the type of that pass. Floats are for logits that are not float64; doubles serve everything.
//
// In a fused row a float is only the nearest to the true value. Rounding keeps the order but makes ties, so whatever
// a tie could change is decided on `exact` values.
#pragma once

#include "cpu/reader.h"

namespace mdm::cpu {
namespace {

template <class Real>
class Row {
 public:
  MDM_INLINE Row(const Job& job, int64_t n, double* tops)
      : blocks(Scratch::blocks(job)),
        rounded(sizeof(Real) == 4 && job.rows.fused()),
        nothing(sizeof(Real) == 8 && job.params.weights ? 0 : -kInfinity),
        tops(tops),
        top(nothing),
        clamps_(sizeof(Real) == 8 && job.params.negatives_are_zero),
        reader_(job, n),
        cutoff_(nothing) {}

  const int blocks;
  const bool rounded;
  const Real nothing;
  // The largest value of each block, after `survey`. A rounded one is made exact if it ties with the top or the cutoff.
  double* const tops;
  double top;

  // The one pass over memory. Each block that has something to draw goes to visitors.add(block, its top) while it is in
  // the first-level cache, unless visitors.stream takes it first. Returns whether the row is valid as `Real`s.
  template <class Visitors>
  MDM_INLINE bool survey(const Visitors& visitors) {
    Block<Real> waiting = {nullptr, nullptr, 0, 0, nothing};
    for (int b = 0; b <= blocks; ++b) {
      // After a block with nothing to draw, more of the kind are likely, and each would end a stream at once.
      if (b == 0 || waiting.top > nothing) {
        const int end = sizeof(Real) == 4 || !reader_.fused ? reader_.end_of_plain(b) : b;
        if (end - b >= kShortestStream) b = visitors.stream(*this, b, end);
      }
      Block<Real> block = {};
      if (b < blocks) {
        block = look_over(b, buffers_[waiting.values == buffers_[0].values]);
        if (!(block.top < Real(kInfinity))) return false;
        tops[b] = block.top;
        top = block.top > top ? block.top : top;
      }
      // A block is visited one turn late, so that the long chain of operations behind its top has time to finish.
      if (waiting.top > nothing) visitors.add(waiting, waiting.top);
      waiting = block;
    }
    if (top == nothing || reader_.bad_excluded) return false;
    if (MDM_FAULT_SITE(exact_top, rounded)) top = sharpen(top);
    return true;
  }

  // The quick way through the plain blocks [b, end), for a single visitor: no copy, and a loop small enough to keep in
  // registers. Returns the first block that it left, which is the last at the latest.
  //
  // visit(b, its top, floats, meanwhile) gets the block as a `FloatsAt` or a `SumsAt`. It calls meanwhile(i) once for
  // each run, which looks over that part of the next block. So loads overlap arithmetic, and do not come in bursts. It
  // returns whether it has taken the block. With kSeesNan it must not take one that holds NaN, and otherwise it is
  // given none.
  template <bool kSeesNan, class Visit>
  MDM_INLINE int stream(int b, int end, Visit visit) {
    return reader_.with_plain_blocks<Real>(b,
                                           [&](auto floats) { return stream_from<kSeesNan>(floats, b, end, visit); });
  }

  // `stream` with no visitor.
  int skim(int b, int end) {
    return stream<false>(b, end, [](int, float, auto, auto meanwhile) {
      for (int start = 0; start < kBlock; start += kRun) meanwhile(start);
      return true;
    });
  }

  // Values below it are read as `nothing`.
  MDM_INLINE double cutoff() const { return cutoff_; }

  // After `survey`, unless the row has no `tops`.
  void set_cutoff(double least) {
    cutoff_ = least;
    if (sizeof(Real) == 4 && !rounded) {
      const float nearest = rounded_to_float(least);
      cutoff_ = nearest < least ? nextafterf(nearest, kInfinity) : nearest;
    }
    if (MDM_FAULT_SITE(exact_tops_at_the_cutoff, rounded) && tops && least > nothing) sharpen(rounded_to_float(least));
  }

  MDM_INLINE bool has_tokens(int b) const { return tops[b] >= cutoff_ && tops[b] > nothing; }

  // No block whose top is below this has a value of at least `least`.
  MDM_INLINE double lowest_top_with(double least) const {
    return rounded && rounded_to_float(least) < least ? rounded_to_float(least) : least;
  }

  // Again, for the blocks that the cutoff leaves something of.
  template <class Visitor>
  MDM_INLINE void revisit(Visitor* visitor) {
    Buffer<Real> buffer;
    for (int b = 0; b < blocks; ++b)
      if (has_tokens(b)) visitor->add(read(b, buffer), Real(tops[b]));
  }

  // As `Real`s, or as doubles, which are exact.
  template <class Value>
  __attribute__((noinline)) Block<Value> read(int b, Buffer<Value>& to) {
    const bool cuts = cutoff_ > nothing || clamps_;
    if constexpr (sizeof(Value) == 4) {
      if (cuts && MDM_FAULT_SITE(exact_cutoff, rounded)) {
        Buffer<double> exact;
        return split(read(b, exact), to);
      }
    }
    const Vector<Value> least = splat(Value(cutoff_)), none = splat(Value(nothing));
    const auto cut = [&](int, Vector<Value> x) { return x < least ? none : x; };
    if (reader_.is_stored(b)) {
      reader_.stored.convert<true>(b, kBlock, to.values, cut);
      return {to.values, nullptr, b, kBlock};
    }
    const Block<Value> block = reader_.read(b, to);
    if (cuts) transform(block, cut);
    return block;
  }

  // Of a token that is not banned, whatever the cutoff.
  MDM_INLINE double exact(int token) const { return reader_.value(token); }

  // `exact`, for many.
  void gather(const int32_t* tokens, int count, double* values) const {
    if (reader_.fused) {
      for (int i = 0; i < count; ++i) values[i] = exact(tokens[i]);
      return;
    }
    const StoredRow row = reader_.stored;
    with_format(row.format, [&](auto stored, auto widened) {
      const int64_t bytes = row.stride * int64_t{sizeof stored};
      for (int i = 0; i < count; ++i) values[i] = widened(load_as<decltype(stored)>(row.data + tokens[i] * bytes));
    });
  }

  // A token of a plain block.
  MDM_INLINE double streamed(int token) const { return reader_.unpenalised(token); }

  // The first block that holds `top`.
  MDM_INLINE int top_block() const { return blocks == 1 ? 0 : first_at_least(tops, blocks, top); }

  int first_top_token() {
    Buffer<double> buffer;
    const Block<double> block = read(top_block(), buffer);
    return block.index * kBlock + first_at_least(block.values, block.size, top);
  }

  // The exact largest value that the cutoff leaves outside block `own`, or -inf.
  double top_beside(int own) {
    const auto highest = [&] {
      double found = -kInfinity;
      for (int b = 0; b < blocks; ++b) found = b != own && tops[b] >= cutoff_ && tops[b] > found ? tops[b] : found;
      return found;
    };
    const double second = highest();
    if (!MDM_FAULT_SITE(exact_second, rounded) || second == -kInfinity) return second;
    sharpen(second);
    return highest();
  }

 private:
  using V = Vector<Real>;

  // Starting one costs about as much as it saves on a few blocks.
  static constexpr int kShortestStream = 3;

  const bool clamps_;
  Reader reader_;
  double cutoff_;
  Buffer<Real> buffers_[2];

  // Makes exact each block's top that is this float. Returns the largest of them.
  __attribute__((noinline)) double sharpen(double tie) {
    Buffer<double> buffer;
    double highest = -kInfinity;
    for (int b = 0; b < blocks; ++b) {
      if (tops[b] != tie) continue;
      const Block<double> block = reader_.read(b, buffer);
      Doubles high = splat(-kInfinity);
      for (int i = 0; i < block.size; i += kLanes<double>) high = larger(high, load(block.values + i));
      tops[b] = largest(high);
      highest = tops[b] > highest ? tops[b] : highest;
    }
    return highest;
  }

  // Reads a block with its `top`, which is NaN or +inf if a value is not valid.
  MDM_INLINE Block<Real> look_over(int b, Buffer<Real>& to) {
    Block<Real> block = reader_.read(b, to);
    if (block.top == block.top) return block;
    const V none = splat(nothing);
    V high[2] = {none, none}, check[2] = {};
    const bool clamps = sizeof(Real) == 8 && clamps_;
    transform(block, [&](int k, V x) {
      if (clamps) x = x < 0 ? none : x;
      high[k] = larger(high[k], x);
      check[k] += sizeof(Real) == 4 ? x : x < none ? splat(Real(NAN)) : x;
      return x;
    });
    if (__builtin_expect(any_nan(check[0] + check[1]), false))
      for (int i = 0; i < block.size; ++i)
        if (!reader_.is_valid(block.values[i])) return block;
    block.top = largest(larger(high[0], high[1]));
    return block;
  }

  // Replaces each vector x by pass(k, x), where k alternates between 0 and 1.
  template <class Value, class Pass>
  static MDM_INLINE void transform(Block<Value> block, Pass pass) {
    const int size = sizeof(Value) == 4 ? kBlock : block.size;
#pragma GCC unroll 4
    for (int i = 0; i < size; i += 2 * kLanes<Value>)
      for_batch<2>([&](int k) {
        Value* const at = block.values + i + k * kLanes<Value>;
        store(at, pass(k, load(at)));
      });
  }

  template <bool kSeesNan, class Source, class Visit>
  __attribute__((noinline, flatten)) int stream_from(Source floats, int b, int end, Visit visit) {
    const Floats none = splat(float(nothing));
    Floats high = none, check = {};
    const auto look_over_run = [&](int start) {
      floats.prefetch(start);
      Floats highs[4], sums[4];
      for_batch<4>([&](int k) {
        const Floats x = nearest(floats.unordered(start, 2 * k)), y = nearest(floats.unordered(start, 2 * k + 1));
        highs[k] = larger(x, y);
        sums[k] = x + y;
      });
      high = larger(high, larger(larger(highs[0], highs[1]), larger(highs[2], highs[3])));
      if (!kSeesNan) check += (sums[0] + sums[1]) + (sums[2] + sums[3]);
    };
    const auto meanwhile = [&](int start) { look_over_run(kBlock + start); };

    for (int start = 0; start < kBlock; start += kRun) look_over_run(start);
    for (; b + 1 < end; ++b, floats.next_block()) {
      const float block_top = largest(high);
      if (any_nan(check) || !(__builtin_fabsf(block_top) < float(kInfinity))) break;
      high = none;
      check = Floats{};
      if (!visit(b, block_top, floats, meanwhile)) break;
      tops[b] = block_top;
      top = block_top > top ? block_top : top;
    }
    return b;
  }
};

}  // namespace
}  // namespace mdm::cpu
