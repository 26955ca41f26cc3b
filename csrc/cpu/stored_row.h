// One row of a tensor as it lies in memory, and its conversion to vectors of floats or doubles.
#pragma once

#include "cpu/job.h"
#include "cpu/simd.h"

namespace mdm::cpu {
namespace {

// The tokens that are summed in float32, and looked over, at a time.
constexpr int kRun = 8 * kLanes<float>, kRuns = kBlock / kRun;

// The bytes from this offset on, which need not lie in any object.
MDM_INLINE void prefetch(const void* base, int64_t offset, int bytes) {
  for (int byte = 0; byte < bytes; byte += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset + byte));
}

// For bytes that are about to be read. The hardware's own prefetcher falls behind when there is this much arithmetic
// between loads, and starts afresh on each page. So the first lines of a later page are touched early, to wake it.
MDM_INLINE void prefetch_beyond(const char* from, int bytes) {
  constexpr int kLine = 64, kNear = 2048, kPage = 4096;
  prefetch(from, kNear, bytes);
  if (reinterpret_cast<uintptr_t>(from) % kPage < uintptr_t(bytes)) prefetch(from, 2 * kPage, 3 * kLine);
}

// Contiguous values in a format that a float holds exactly. Tokens are counted from `data`.
template <Format kFormat>
struct FloatsAt {
  static constexpr int kSize = kFormat == Format::kFloat32 ? 4 : 2;

  const char* data;

  MDM_INLINE void next_block() { data += kBlock * kSize; }
  MDM_INLINE void prefetch(int run_start) const { prefetch_beyond(data + run_start * kSize, kRun * kSize); }

  // The vector that starts at token i.
  MDM_INLINE Floats at(int i) const {
    if (kFormat == Format::kFloat32) return load_as<Floats>(data + i * kSize);
    const HalfOfU16s bits = load_as<HalfOfU16s>(data + i * kSize);
    return kFormat == Format::kFloat16 ? from_float16(bits) : Floats(widen(bits) << 16);
  }

  // Half 0 or 1 of that vector, as doubles.
  MDM_INLINE Doubles half_at(int i, int half) const {
    if (kFormat == Format::kFloat32) return widen(load_as<HalfOfFloats>(data + (i + half * kLanes<double>)*kSize));
    return half ? widen_half<1>(at(i)) : widen_half<0>(at(i));
  }

  // Vector k of a run, with its tokens in no set order. Taking bfloat16's even tokens and then its odd ones halves the
  // cost of widening them.
  MDM_INLINE Floats unordered(int run_start, int k) const {
    if (kFormat != Format::kBFloat16) return at(run_start + k * kLanes<float>);
    const U32s pairs = load_as<U32s>(data + run_start * kSize + k / 2 * kBytes);
    return Floats(k % 2 ? pairs & 0xffff0000u : pairs << 16);
  }
};

struct StoredRow {
  const char* data;
  Format format;
  int64_t stride;

  MDM_INLINE double value(int token) const { return stored_value(data, format, token * stride); }

  MDM_INLINE bool holds_floats() const { return stride == 1 && format != Format::kFloat64; }

  // For a row that holds floats: calls use(the `FloatsAt` that starts at block b).
  template <class Use>
  MDM_INLINE auto with_floats(int b, Use use) const {
    const int64_t first = int64_t{b} * kBlock;
    if (format == Format::kFloat32) return use(FloatsAt<Format::kFloat32>{data + 4 * first});
    if (format == Format::kBFloat16) return use(FloatsAt<Format::kBFloat16>{data + 2 * first});
    return use(FloatsAt<Format::kFloat16>{data + 2 * first});
  }

  // Writes pass(k, x) for each vector x of the first `count` tokens of block b, with k alternating between 0 and 1. The
  // row is contiguous, and `count` is a whole number of float vectors: kBlock, with kWhole.
  template <bool kWhole, class Real, class Pass>
  MDM_INLINE void convert(int b, int count, Real* to, Pass pass) const {
    constexpr int kStep = kLanes<float>, kUnrolled = kWhole ? 8 : 1;
    const auto each_vector = [&](auto step) __attribute__((always_inline)) {
      for (int start = 0; start < count; start += kUnrolled * kStep)
        for_batch<kUnrolled>([&](int k) __attribute__((always_inline)) { step(start + k * kStep, k); });
    };
    if constexpr (sizeof(Real) == 8) {
      if (format == Format::kFloat64)
        return each_vector([&](int i, int k) __attribute__((always_inline)) {
          const char* const at = data + (int64_t{b} * kBlock + i) * sizeof(double);
          if (kWhole && k == 0) prefetch_beyond(at, kRun * sizeof(double));
          store(to + i, pass(0, load_as<Doubles>(at)));
          store(to + i + kStep / 2, pass(1, load_as<Doubles>(at + kBytes)));
        });
    }
    with_floats(b, [&](auto floats) __attribute__((always_inline)) {
      each_vector([&](int i, int k) __attribute__((always_inline)) {
        if (kWhole && k == 0) floats.prefetch(i);
        if constexpr (sizeof(Real) == 4) {
          store(to + i, pass(k % 2, floats.at(i)));
        } else {
          store(to + i, pass(0, floats.half_at(i, 0)));
          store(to + i + kStep / 2, pass(1, floats.half_at(i, 1)));
        }
      });
    });
  }

  // Writes the `count` tokens of block b and pads them to a `Block`'s size, which it returns. It never reads past them.
  template <class Real>
  __attribute__((noinline)) int upcast(int b, int count, Real padding, Real* to) const {
    constexpr int kStep = kLanes<float>;
    const int size = sizeof(Real) == 4 ? kBlock : (count + kStep - 1) / kStep * kStep;
    const int whole = stride == 1 ? MDM_FAULT_SITE(whole_vectors, count / kStep * kStep) : 0;
    const auto unchanged = [](int, Vector<Real> x) { return x; };
    if (whole == kBlock) {
      convert<true>(b, kBlock, to, unchanged);
      return kBlock;
    }
    convert<false>(b, whole, to, unchanged);
    for (int i = count / kStep * kStep; i < size; i += kLanes<Real>) store(to + i, splat(padding));
    with_format(format, [&](auto stored, auto widened) {
      const int64_t bytes = stride * int64_t{sizeof stored};
      const char* const from = data + int64_t{b} * kBlock * bytes;
      for (int i = whole; i < count; ++i) to[i] = widened(load_as<decltype(stored)>(from + i * bytes));
    });
    return size;
  }
};

}  // namespace
}  // namespace mdm::cpu
