// Reads one row block by block, as float or as double. Formats, strides, alignment, banned ids, the filters' cutoff
// and the ragged end all stop here: the kernels see whole vectors, in which a token that cannot be drawn is `nothing`.
#pragma once

#include "cpu/job.h"
#include "cpu/simd.h"

namespace mdm::cpu {
namespace {

template <class Real>
struct Block {
  const Real* values;  // Good until the next block is read.
  int index;
  int size;  // A whole number of float vectors, and always kBlock for floats.
};

// The tokens that are summed in float32, and looked over, at a time.
constexpr int kRun = 8 * kLanes<float>;

// For bytes that are about to be read. The hardware's own prefetcher falls behind when there is this much arithmetic
// between loads, and starts afresh on each page. So the first lines of a later page are touched early, to wake it.
MDM_INLINE void prefetch_beyond(const char* from, int bytes) {
  constexpr int kLine = 64, kNear = 2048, kPage = 4096;
  const uintptr_t start = reinterpret_cast<uintptr_t>(from);
  const auto touch = [=](int ahead) { __builtin_prefetch(reinterpret_cast<const void*>(start + ahead)); };
  for (int byte = 0; byte < bytes; byte += kLine) touch(kNear + byte);
  if (start % kPage < uintptr_t(bytes))
    for (int line = 0; line < 3; ++line) touch(2 * kPage + line * kLine);
}

template <class Real>
class Row {
 public:
  // Floats are for logits that are not float64; doubles serve everything.
  MDM_INLINE Row(const Job& job, int64_t n, double* tops)
      : blocks(Scratch::blocks(job)),
        nothing(sizeof(Real) == 8 && job.law.weights ? 0 : -kInfinity),
        tops(tops),
        cutoff(nothing),
        top(nothing),
        job_(job),
        data_(job.rows.data(n)),
        allowed_(job.law.allowed.row(job.rows.place(n))),
        format_(job.rows.format),
        plain_blocks_(job.rows.token_stride == 1 ? job.rows.vocabulary / kBlock : 0),
        excluded_from_(job.excluded_from) {}

  const int blocks;
  const Real nothing;
  double* const tops;  // The largest value of each block, after `survey`.
  Real cutoff;         // Values below it are read as `nothing`.
  Real top;

  // The one pass over memory. Each block that has something to draw goes to visitors.add(block, its top) while it is in
  // the first-level cache, unless visitors.stream takes it first. All but those are left in `copy`, if there is one.
  // Returns whether the row is valid.
  template <class Visitors>
  MDM_INLINE bool survey(Real* copy, const Visitors& visitors) {
    const bool clamps = sizeof(Real) == 8 && job_.law.negatives_are_zero;
    const V none = splat(nothing);
    Real waiting_top = nothing;
    Block<Real> waiting = {};
    for (int b = 0, end = blocks; b <= end; ++b) {
      if constexpr (sizeof(Real) == 4) {
        // After a block with nothing to draw, more of the kind are likely, and each would end a stream at once.
        const bool is_worth_it = b == 0 || waiting_top > nothing;
        if (is_worth_it && is_plain(b) && is_plain(b + 1)) b = visitors.stream(*this, b);
      }
      Block<Real> block = {};
      Real block_top = nothing;
      if (b < end) {
        V high[2] = {none, none}, check[2] = {};
        block = fill(b, copy ? copy + b * kBlock : buffers_[waiting.values == buffers_[0]], [&](int k, V x) {
          if (clamps) x = x < 0 ? none : x;
          high[k] = larger(high[k], x);
          // A sum is the cheapest way to notice NaN. It also overflows, so it is only a reason to look closer.
          check[k] += sizeof(Real) == 4 ? x : x < none ? splat(Real(__builtin_nan(""))) : x;
          return x;
        });
        block_top = largest(larger(high[0], high[1]));
        if (__builtin_expect(any_nan(check[0] + check[1]), false) && !all_valid(block)) return false;
        if (block_top == Real(kInfinity)) return false;
        tops[b] = block_top;
        top = block_top > top ? block_top : top;
      }
      // A block is visited one turn late, so that the long chain of operations behind its top has time to finish.
      if (waiting_top > nothing) visitors.add(waiting, waiting_top);
      waiting = block, waiting_top = block_top;
    }
    return top > nothing && !bad_excluded_;
  }

  // The quick way through floats, for a single visitor: no copy, and a loop small enough to keep in registers. It goes
  // on while blocks are plain, and returns the first that it left.
  //
  // visit(b, its top, read, meanwhile) gets vector k of the run at token i as read(i, k), with the run's tokens in no
  // set order. It calls meanwhile(i) once for each run, which looks over that part of the next block. So loads overlap
  // arithmetic, and do not come in bursts. It returns whether it has taken the block. With kSeesNan it must not take
  // one that holds NaN, and otherwise it is given none.
  template <bool kSeesNan, class Visit>
  int stream(int b, Visit visit) {
    if (format_ == Format::kFloat32) return stream_as<Format::kFloat32, kSeesNan>(b, visit);
    if (format_ == Format::kBFloat16) return stream_as<Format::kBFloat16, kSeesNan>(b, visit);
    return stream_as<Format::kFloat16, kSeesNan>(b, visit);
  }

  // `stream` with no visitor.
  int skim(int b) {
    return stream<false>(b, [](int, float, auto, auto meanwhile) {
      for (int start = 0; start < kBlock; start += kRun) meanwhile(start);
      return true;
    });
  }

  // Leaves alone the buffers that `survey` is using.
  MDM_INLINE Block<Real> read_into(int b, Real* to) {
    return fill(b, to, [](int, V x) { return x; });
  }

  // A token of a plain block.
  MDM_INLINE double stored(int token) const { return stored_value(data_, format_, token); }

  // Again, for the blocks that the cutoff leaves something of.
  template <class Visitors>
  MDM_INLINE void revisit(const Visitors& visitors) {
    for (int b = 0; b < blocks; ++b)
      if (tops[b] >= cutoff && tops[b] > nothing) visitors.add(read(b), Real(tops[b]));
  }

  // The first block that holds `top`.
  MDM_INLINE int top_block() const { return blocks == 1 ? 0 : first_at_least(tops, blocks, double(top)); }

  int first_top_token() {
    const Block<Real> block = read(top_block());
    return block.index * kBlock + first_at_least(block.values, block.size, top);
  }

  // After `survey`.
  Block<Real> read(int b) {
    if (blocks == 1 && cutoff == nothing) return {buffers_[0], 0, size_of(job_.rows.vocabulary)};
    return read_at_least(b, cutoff);
  }

  // At any time.
  MDM_INLINE Block<Real> read_at_least(int b, Real own_cutoff) {
    const V least = splat(own_cutoff), none = splat(nothing);
    return fill(b, buffers_[1], [&](int, V x) { return x < least ? none : x; });
  }

 private:
  using V = Vector<Real>;
  static constexpr int kStep = kLanes<float>;

  const Job& job_;
  const char* const data_;
  const uint8_t* const allowed_;  // Or null.
  const Format format_;
  const int plain_blocks_;
  const int32_t* const excluded_from_;
  bool bad_excluded_ = false;
  alignas(64) Real buffers_[2][kBlock];

  static MDM_INLINE int size_of(int count) { return sizeof(Real) == 4 ? kBlock : (count + kStep - 1) / kStep * kStep; }

  MDM_INLINE bool is_valid(Real x) const {
    return (x >= nothing || (x < 0 && job_.law.negatives_are_zero)) && x < Real(kInfinity);
  }

  bool all_valid(Block<Real> block) const {
    for (int i = 0; i < block.size; ++i)
      if (!is_valid(block.values[i])) return false;
    return true;
  }

  MDM_INLINE bool has_excluded(int b) const { return excluded_from_ && excluded_from_[b] < excluded_from_[b + 1]; }

  // Whole, contiguous and with no bans.
  MDM_INLINE bool is_plain(int b) const { return b < plain_blocks_ && !has_excluded(b) && !allowed_; }

  // Vector k of a run. Taking bfloat16's even tokens and then its odd ones halves the cost of widening them.
  template <Format kFormat>
  static MDM_INLINE Floats unordered(const char* run, int k) {
    if (kFormat == Format::kFloat32) return load_as<Floats>(run + k * kBytes);
    if (kFormat == Format::kFloat16) return from_float16(load_as<HalfOfU16s>(run + k * kBytes / 2));
    const U32s pairs = load_as<U32s>(run + k / 2 * kBytes);
    return Floats(k % 2 ? pairs & 0xffff0000u : pairs << 16);
  }

  template <Format kFormat, bool kSeesNan, class Visit>
  __attribute__((noinline, flatten)) int stream_as(int b, Visit visit) {
    constexpr int kSize = kFormat == Format::kFloat32 ? 4 : 2;
    const char* from = data_ + int64_t{b} * kBlock * kSize;
    const Floats none = splat(float(-kInfinity));
    Floats high = none, check = {};
    const auto look_over = [&](const char* run) {
      prefetch_beyond(run, kRun * kSize);
      Floats highs[4], sums[4];
      for_batch<4>([&](int k) {
        const Floats x = unordered<kFormat>(run, 2 * k), y = unordered<kFormat>(run, 2 * k + 1);
        highs[k] = larger(x, y);
        sums[k] = x + y;
      });
      high = larger(high, larger(larger(highs[0], highs[1]), larger(highs[2], highs[3])));
      if (!kSeesNan) check += (sums[0] + sums[1]) + (sums[2] + sums[3]);
    };
    const auto read = [&](int i, int k) { return unordered<kFormat>(from + i * kSize, k); };
    const auto meanwhile = [&](int i) { look_over(from + (kBlock + i) * kSize); };

    for (int i = 0; i < kBlock; i += kRun) look_over(from + i * kSize);
    for (; is_plain(b + 1); ++b, from += kBlock * kSize) {
      const float block_top = largest(high);
      if (any_nan(check) || !(__builtin_fabsf(block_top) < float(kInfinity))) break;
      high = none;
      check = Floats{};
      if (!visit(b, block_top, read, meanwhile)) break;
      tops[b] = block_top;
      top = block_top > top ? block_top : top;
    }
    return b;
  }

  // Writes pass(k, x) for each vector x of block b, with k alternating between 0 and 1.
  template <class Pass>
  MDM_INLINE Block<Real> fill(int b, Real* to, Pass pass) {
    if (__builtin_expect(is_plain(b), true)) {
      convert<true>(b, kBlock, to, pass);
      return {to, b, kBlock};
    }
    const int size = stage(b, to);
    for (int i = 0; i < size; i += 2 * kLanes<Real>) {
      store(to + i, pass(0, load(to + i)));
      store(to + i + kLanes<Real>, pass(1, load(to + i + kLanes<Real>)));
    }
    return {to, b, size};
  }

  // Upcasts `count` contiguous values, a whole number of float vectors.
  template <bool kWhole, class Pass>
  MDM_INLINE void convert(int b, int count, Real* to, Pass pass) const {
    const auto each = [&](auto stored, auto upcast) __attribute__((always_inline)) {
      const char* from = data_ + int64_t{b} * kBlock * sizeof stored;
      // Vector k of a run that starts at `start`.
      const auto step = [&](int start, int k) __attribute__((always_inline)) {
        const char* at = from + (start + k * kStep) * sizeof stored;
        Real* const place = to + start + k * kStep;
        if (kWhole && k % 8 == 0) prefetch_beyond(at, kRun * sizeof stored);
        if constexpr (sizeof(Real) == 4) {
          store(place, pass(k % 2, upcast(at)));
        } else if constexpr (sizeof stored == 8) {
          store(place, pass(0, load_as<V>(at)));
          store(place + kStep / 2, pass(1, load_as<V>(at + kBytes)));
        } else {
          const Floats x = upcast(at);
          store(place, pass(0, widen_half<0>(x)));
          store(place + kStep / 2, pass(1, widen_half<1>(x)));
        }
      };
      constexpr int kUnrolled = kWhole ? 16 : 1;
      for (int start = 0; start < count; start += kUnrolled * kStep)
#pragma GCC unroll 16
        for (int k = 0; k < kUnrolled; ++k) step(start, k);
    };
    if (format_ == Format::kFloat32) {
      each(float{}, [](const char* at) { return load_as<Floats>(at); });
    } else if (format_ == Format::kBFloat16) {
      each(uint16_t{}, [](const char* at) { return Floats(widen(load_as<HalfOfU16s>(at)) << 16); });
    } else if (format_ == Format::kFloat16) {
      each(uint16_t{}, [](const char* at) { return from_float16(load_as<HalfOfU16s>(at)); });
    } else if constexpr (sizeof(Real) == 8) {
      each(double{}, nullptr);
    }
  }

  void drop_disallowed(int b, int count, Real* values) const {
    const TokenMask& mask = job_.law.allowed;
    const V none = splat(nothing);
    int i = 0;
    for (; MDM_FAULT_SITE(whole_words_of_flags, i + 64 <= count); i += 64) {
      const int first = b * kBlock + i;
      const uint64_t bits = mask.packed ? load_as<uint64_t>(allowed_ + first / 8) : nonzero_bits(allowed_ + first);
#pragma GCC unroll 8
      for (int k = 0; k < 64; k += kLanes<Real>) store(values + i + k, blend(bits >> k, load(values + i + k), none));
    }
    for (; i < count; ++i)
      if (!mask.allows(allowed_, b * kBlock + i)) values[i] = nothing;
  }

  // The general case, which returns the block's size. It never reads past the row's last element.
  int stage(int b, Real* to) {
    const int left = job_.rows.vocabulary - b * kBlock, count = left < kBlock ? left : kBlock, size = size_of(count);
    const int whole = job_.rows.token_stride == 1 ? MDM_FAULT_SITE(whole_vectors, count / kStep * kStep) : 0;
    const auto unchanged = [](int, V x) { return x; };
    whole == kBlock ? convert<true>(b, whole, to, unchanged) : convert<false>(b, whole, to, unchanged);
    for (int i = count / kStep * kStep; i < size; i += kLanes<Real>) store(to + i, splat(nothing));
    with_format(format_, [&](auto stored, auto upcast) {
      const int64_t stride = job_.rows.token_stride * int64_t{sizeof stored};
      const char* from = data_ + int64_t{b} * kBlock * stride;
      for (int i = whole; i < count; ++i) to[i] = upcast(load_as<decltype(stored)>(from + i * stride));
    });
    if (allowed_) drop_disallowed(b, count, to);
    if (has_excluded(b))
      for (int e = excluded_from_[b]; e < excluded_from_[b + 1]; ++e) {
        Real& x = to[job_.law.exclude[e] - b * kBlock];
        bad_excluded_ |= !is_valid(x);
        x = nothing;
      }
    return size;
  }
};

// Copies a block as doubles.
template <class Real>
MDM_INLINE void upcast(Block<Real> block, double* to) {
  int i = 0;
  do {
    if constexpr (sizeof(Real) == 4) {
      store(to + i, widen(load_as<HalfOfFloats>(block.values + i)));
    } else {
      store(to + i, load(block.values + i));
    }
  } while ((i += kLanes<double>) < block.size);
}

}  // namespace
}  // namespace mdm::cpu
