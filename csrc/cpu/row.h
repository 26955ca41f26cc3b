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

  // The one pass over memory. Calls visit(block, its top) on each block that has something to draw, while it is in the
  // first-level cache. Leaves the blocks in `copy`, unless that is null. Returns whether the row is valid.
  template <class Visit>
  MDM_INLINE bool survey(Real* copy, Visit visit) {
    const bool clamps = sizeof(Real) == 8 && job_.law.negatives_are_zero;
    const V none = splat(nothing);
    Real highest = nothing, waiting_top = nothing;
    Block<Real> waiting = {};
    for (int b = 0, end = blocks; b <= end; ++b) {
      Block<Real> block = {};
      Real block_top = nothing;
      if (b < end) {
        V high[2] = {none, none}, check[2] = {};
        block = fill(b, copy ? copy + b * kBlock : buffers_[b % 2], [&](int k, V x) {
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
        highest = block_top > highest ? block_top : highest;
      }
      // A block is visited one turn late, so that the long chain of operations behind its top has time to finish.
      if (waiting_top > nothing) visit(waiting, waiting_top);
      waiting = block, waiting_top = block_top;
    }
    top = highest;
    return top > nothing && !bad_excluded_;
  }

  // Again, for the blocks that the cutoff leaves something of.
  template <class Visit>
  MDM_INLINE void revisit(Visit visit) {
    for (int b = 0; b < blocks; ++b)
      if (tops[b] >= cutoff && tops[b] > nothing) visit(read(b), Real(tops[b]));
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

  // Starts to fetch element i of what is most often the next row, while memory has nothing else to do.
  MDM_INLINE void prefetch_next(int i) const {
    const int64_t bytes = (int64_t{job_.rows.vocabulary} + i) * element_bytes(format_);
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data_) + bytes), 0, 2);
  }

 private:
  using V = Vector<Real>;
  static constexpr int kStep = kLanes<float>;
  // The hardware's own prefetcher falls behind when there is this much arithmetic between loads.
  static constexpr int kPrefetchBytes = 4096;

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

  // Writes pass(k, x) for each vector x of block b, with k alternating between 0 and 1.
  template <class Pass>
  MDM_INLINE Block<Real> fill(int b, Real* to, Pass pass) {
    const bool has_excluded = excluded_from_ && excluded_from_[b] < excluded_from_[b + 1];
    if (__builtin_expect(b < plain_blocks_ && !has_excluded && !allowed_, true)) {
      convert<true>(b, kBlock, to, pass);
      return {to, b, kBlock};
    }
    const int size = stage(b, to, has_excluded);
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
        constexpr int kStepBytes = kStep * sizeof stored;
        const char* at = from + start * sizeof stored + k * kStepBytes;
        Real* const place = to + start + k * kStep;
        if (kWhole)
          for (int byte = -(k * kStepBytes) & 63; byte < kStepBytes; byte += 64)
            __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(at) + byte + kPrefetchBytes));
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
      constexpr int kRun = kWhole ? 16 : 1;
      for (int start = 0; start < count; start += kRun * kStep)
#pragma GCC unroll 16
        for (int k = 0; k < kRun; ++k) step(start, k);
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
  int stage(int b, Real* to, bool has_excluded) {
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
    if (has_excluded)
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
