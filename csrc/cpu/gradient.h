// Writes the weight of every token of a row: one read and one write, a block at a time.
#pragma once

#include "cpu/exponential.h"
#include "cpu/row.h"

namespace mdm::cpu {
namespace {

// Rounds `count` floats to `format`. It may read a vector past them, but writes only those.
MDM_INLINE void store_as(Format format, const float* values, int count, char* to) {
  if (format == Format::kFloat32) return void(memcpy(to, values, count * sizeof(float)));
  alignas(64) uint16_t narrow[kBlock];
  for (int i = 0; i < count; i += kLanes<float>) {
    const Floats x = load(values + i);
    const U32s bits = format == Format::kFloat16 ? to_float16<U32s>(x) : to_bfloat16<U32s>(x);
    store(narrow + i, __builtin_convertvector(bits, HalfOfU16s));
  }
  memcpy(to, narrow, count * sizeof(uint16_t));
}

MDM_INLINE void store_as(Format format, const double* values, int count, char* to) {
  if (format == Format::kFloat64) return void(memcpy(to, values, count * sizeof(double)));
  alignas(64) float rounded[kBlock] = {};
  for (int i = 0; i < count; ++i) rounded[i] = values[i];
  store_as(format, rounded, count, to);
}

// Calls weigh(block, its weights) to fill each block of entry n.
template <class Real, class Weigh>
MDM_INLINE void write_blocks(const Job& job, const Gradient& call, int64_t n, const Curve& curve, Weigh weigh) {
  Row<Real> row(job, n, nullptr);
  row.set_cutoff(curve.cutoff);
  Buffer<Real> buffer;
  alignas(64) Real weights[kBlock];
  for (int b = 0; b < row.blocks; ++b) {
    weigh(row.read(b, buffer), weights);
    const int first = b * kBlock, left = job.rows.vocabulary - first;
    char* const to = call.weights_of(n) + int64_t{first} * element_bytes(job.rows.format);
    store_as(job.rows.format, weights, left < kBlock ? left : kBlock, to);
  }
}

// Returns false, having done nothing, if the row lies outside float32's range.
bool weigh_in_float32(const Job& job, const Gradient& call, int64_t n, const Curve& curve) {
  const double top = curve.top, temperature = curve.temperature;
  Exp32 exp(temperature);
  if (exp.octaves(top) > (job.rows.fused() ? Exp32::kMaxFusedOctave : Exp32::kMaxOctave)) return false;
  const double unit = exp.aim_at(top);
  const Floats height = splat(float(curve.height * __builtin_exp((unit - top) / temperature)));
  write_blocks<float>(job, call, n, curve, [&](Block<float> block, float* weights) {
    with_vectors(block, [&](auto vectors) {
      for (int start = 0; start < kBlock; start += kBatch * kLanes<float>) {
        const auto vector = [&](int k) { return vectors.at(start + k * kLanes<float>); };
        exp.weigh(vector, [&](int k, Floats series, Floats power) {
          store(weights + start + k * kLanes<float>, exp.above_floor(vector(k)) ? series * power * height : Floats{});
        });
      }
    });
  });
  return true;
}

void weigh_in_float64(const Job& job, const Gradient& call, int64_t n, const Curve& curve) {
  const Tempering tempering(false, curve.temperature);
  const double height = curve.height;
  write_blocks<double>(job, call, n, curve, [&](Block<double> block, double* weights) {
    tempering.for_each(block.values, block.size, curve.top, [&](int i, Doubles, Doubles weight) {
      store(weights + i, weight > 0 ? weight * height : Doubles{});
    });
  });
}

}  // namespace
}  // namespace mdm::cpu
