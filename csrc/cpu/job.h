// A draw, with what the CPU kernels need besides.
#pragma once

#include "common/classes.h"
#include "common/gradient.h"
#include "cpu/fault_site.h"

namespace mdm::cpu {

// Tokens that are summed, raced or skipped together.
constexpr int kBlock = 256;
// Scratch arrays have this much room past their end, for a batch of vectors.
constexpr int kPadding = 128;

// In place of a token. A row is uncertain when a short cut could not settle it, and is then redone in full.
constexpr int kInvalid = -1, kUncertain = -2;

// A single block is walked in float64 anyway.
MDM_INLINE bool always_in_float64(const Rows& rows) {
  return rows.format == Format::kFloat64 || rows.vocabulary <= kBlock;
}

// Calls use(a value of the stored type, the function that upcasts one).
template <class Use>
MDM_INLINE void with_format(Format format, Use use) {
  if (format == Format::kFloat32) use(float{}, [](float x) { return x; });
  if (format == Format::kBFloat16) use(uint16_t{}, [](uint16_t x) { return from_bfloat16(x); });
  if (format == Format::kFloat16) use(uint16_t{}, [](uint16_t x) { return mdm::from_float16(x); });
  if (format == Format::kFloat64) use(double{}, [](double x) { return x; });
}

struct Job : Draw {
  // With excluded ids, those of block b are params.exclude[excluded_from[b] .. excluded_from[b + 1]). Otherwise null.
  const int32_t* excluded_from = nullptr;
};

// One thread's memory: seven numbers for each block, and with top-k or top-p three for each token. Most rows
// touch only a sixth of those.
struct Scratch {
  static constexpr int kBlockArrays = 7;
  // Top-p samples one vector in this many.
  static constexpr int kSampleStride = 16;

  static MDM_INLINE int64_t padded(int64_t count) { return (count + 15) / 16 * 16 + kPadding; }
  static MDM_INLINE int blocks(const Job& job) { return (job.rows.vocabulary + kBlock - 1) / kBlock; }
  static MDM_INLINE int64_t row(const Job& job) { return padded(int64_t{blocks(job)} * kBlock); }
  // For one float in kSampleStride.
  static MDM_INLINE int64_t sample(const Job& job) { return padded(row(job) / kSampleStride / 2); }
  static MDM_INLINE int64_t doubles(const Job& job) {
    const bool selects = !job.params.top_k.is(0) || !job.params.top_p.is(1);
    return kBlockArrays * padded(blocks(job)) + (selects ? 3 * row(job) + 2 * padded(blocks(job)) + sample(job) : 0);
  }
};

// A draw by class, and where the tokens go that are not of the largest class.
struct ClassJob : ClassDraw {
  struct Move {
    int32_t column, slot;  // In its block, and in the scratch memory.
  };

  int largest = 0;
  const int32_t* slots = nullptr;       // [classes.size + 1]: where each class begins, at a whole vector.
  const Move* moves = nullptr;          // By token.
  const int32_t* moves_from = nullptr;  // [blocks + 1].
};

// What a range of rows came to.
struct Tally {
  int64_t invalid = 0;
  int64_t redone = 0;  // Rows on which float32 could not be certified.
};

using DrawRows = Tally (*)(const Job& job, int64_t begin, int64_t end, double* scratch);
using WeighRows = void (*)(const Job& job, const Gradient& call, int64_t begin, int64_t end);
using DrawClasses = void (*)(const Job& job, const ClassJob& call, int64_t begin, int64_t end, double* scratch);

// What is compiled once for each instruction set.
struct Kernels {
  DrawRows draw_rows;
  WeighRows weigh_rows;
  DrawClasses draw_classes;
  double (*highest)(const double* values, int count);
  void (*exps)(const double* values, int count, double shift, double* results);  // Of value - shift, at most 100.
  void (*logs)(const double* values, int count, double* results);
};

}  // namespace mdm::cpu
