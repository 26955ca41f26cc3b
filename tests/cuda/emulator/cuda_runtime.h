// Stands in for CUDA's header of this name, with the little that csrc/cuda uses, so that a host compiler can build it.
//
// Toolkits and GPUs differ. This is CUDA 13.2 on an ARM host, for sm_90. With EMULATE_T4 it is an x86 host, for sm_75.
#pragma once

#include <math.h>

#include <algorithm>
#include <type_traits>

#include "common/formats.h"
#include "library.h"
#include "scheduler.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)

static const emulator::Index &threadIdx = emulator::thread_index, &blockIdx = emulator::block_index;
static const emulator::Index &blockDim = emulator::block_size, &gridDim = emulator::grid_size;

// The runtime.

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

using cudaStream_t = void*;
using cudaError_t = const char*;
constexpr cudaError_t cudaSuccess = nullptr;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};
struct cudaFuncAttributes {};

// The machine has two devices.
namespace emulator {
inline thread_local int current_device = 0;
}

inline cudaError_t cudaGetDevice(int* device) {
  *device = emulator::current_device;
  return cudaSuccess;
}

inline cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device > 1) return "invalid device ordinal";
  emulator::current_device = device;
  ++emulated_device_changes;
  return cudaSuccess;
}

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) { return error; }
inline const char* cudaGetErrorName(cudaError_t) { return "emulated"; }

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t) {
  memset(memory, value, bytes);
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  unsigned* const shape = emulated_shapes[emulated_launches++ % 32u];
  shape[0] = config->gridDim.x;
  shape[1] = config->blockDim.x;
  shape[2] = config->dynamicSmemBytes;
  auto body = [&] { kernel(arguments...); };
  const auto call = [](void* closure) { (*static_cast<decltype(body)*>(closure))(); };
  return emulator::run(config->gridDim.x, config->blockDim.x, config->dynamicSmemBytes, call, &body);
}

// Warps and blocks. Every lane must take part: the kernels use no other mask.

inline void __syncthreads(int line = __builtin_LINE()) { emulator::sync_block(line); }

inline int __syncthreads_or(int vote, int line = __builtin_LINE()) { return emulator::sync_block(line, vote); }

inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  if (mask != ~0u) emulator::fault("a warp operation has a partial mask");
  emulator::sync_warp(line);
}

namespace emulator {

inline int own_lane() { return threadIdx.x % 32; }

template <class T>
const uint64_t* gather(unsigned mask, T value, int line) {
  if (mask != ~0u) fault("a warp operation has a partial mask");
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  return exchange(bits, line);
}

template <class T>
T shuffle(unsigned mask, T value, int source, int line) {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) >= 4, "CUDA would promote this type, or refuse it");
  memcpy(&value, gather(mask, value, line) + source, sizeof(T));
  return value;
}

}  // namespace emulator

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32, int line = __builtin_LINE()) {
  return emulator::shuffle(mask, value, (emulator::own_lane() & -width) | (source & (width - 1)), line);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned step, int width = 32, int line = __builtin_LINE()) {
  const unsigned lane = emulator::own_lane();
  return emulator::shuffle(mask, value, lane % width >= step ? lane - step : lane, line);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int step, int width = 32, int line = __builtin_LINE()) {
  const int lane = emulator::own_lane(), source = lane ^ step;
  return emulator::shuffle(mask, value, source / width > lane / width ? lane : source, line);
}

inline unsigned __ballot_sync(unsigned mask, int vote, int line = __builtin_LINE()) {
  const uint64_t* votes = emulator::gather(mask, vote != 0, line);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= static_cast<unsigned>(votes[lane]) << lane;
  return bits;
}

inline int __any_sync(unsigned mask, int vote, int line = __builtin_LINE()) {
  return __ballot_sync(mask, vote, line) != 0;
}

#ifndef EMULATE_T4
#define MDM_HAS_WARP_REDUCE
template <class T>
T __reduce_max_sync(unsigned mask, T value, int line = __builtin_LINE()) {
  static_assert(std::is_same_v<T, int> || std::is_same_v<T, unsigned>);
  const uint64_t* values = emulator::gather(mask, value, line);
  for (int lane = 0; lane < 32; ++lane) value = std::max(value, static_cast<T>(values[lane]));
  return value;
}
#endif

// Atomics order nothing without fences, as on a GPU.

inline void __threadfence() { emulator::fence(); }

template <class T, class Change>
T atomically(T* address, Change change) {
  emulator::note_atomic(address);
  const T old = __atomic_load_n(address, __ATOMIC_RELAXED);
  __atomic_store_n(address, change(old), __ATOMIC_RELAXED);
  return old;
}

inline unsigned atomicAdd(unsigned* address, unsigned value) {
  return atomically(address, [&](unsigned old) { return old + value; });
}

inline unsigned atomicSub(unsigned* address, unsigned value) { return atomicAdd(address, -value); }

inline unsigned atomicInc(unsigned* address, unsigned largest) {
  return atomically(address, [&](unsigned old) { return old >= largest ? 0 : old + 1; });
}

template <class T>
T atomicMin(T* address, T value) {
  return atomically(address, [&](T old) { return std::min(old, value); });
}

template <class T>
T atomicMax(T* address, T value) {
  return atomically(address, [&](T old) { return std::max(old, value); });
}

// Loads and arithmetic.

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

template <class T>
T __ldg(const T* address) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof(T)) emulator::fault("misaligned address");
  return *address;
}

template <class T>
void __stcs(T* address, T value) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof(T)) emulator::fault("misaligned address");
  *address = value;
}

// As in CUDA, a signed value beside an unsigned one becomes unsigned.
template <class A, class B, class Common = std::common_type_t<A, B>>
Common min(A a, B b) {
  static_assert(std::is_integral_v<Common>, "use fmin, which says what becomes of NaN");
  return std::min<Common>(a, b);
}

template <class A, class B, class Common = std::common_type_t<A, B>>
Common max(A a, B b) {
  static_assert(std::is_integral_v<Common>, "use fmax, which says what becomes of NaN");
  return std::max<Common>(a, b);
}

#ifdef EMULATE_T4
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __clzll(long long bits) { return bits ? __builtin_clzll(bits) : 64; }
#else
inline unsigned __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline unsigned __clzll(unsigned long bits) { return bits ? __builtin_clzll(bits) : 64; }
#endif

inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __float2int_rn(float x) { return static_cast<int>(rintf(x)); }
inline unsigned long long __double2ull_rn(double x) { return static_cast<uint64_t>(rint(x)); }
inline double __dmul_rn(double a, double b) { return a * b; }

inline float __double2float_ru(double x) {
  const float nearest = static_cast<float>(x);
  return nearest < x ? nextafterf(nearest, INFINITY) : nearest;
}

inline float __fmaf_ru(float a, float b, float c) {
  const double product = double{a} * b, sum = product + c, part = sum - product;  // The product is exact.
  const double lost = (product - (sum - part)) + (c - part);
  return __double2float_ru(lost > 0 ? nextafter(sum, INFINITY) : sum);
}

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return static_cast<uint32_t>((uint64_t{high} << 32 | low) >> shift % 32);
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= static_cast<uint32_t>(bytes >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}

// What csrc/cuda/intrinsics.cuh has in PTX. The approximate ones are as wrong as the PTX ISA allows.
namespace mdm::cuda {

// The sign of the error flips at each eighth of x. So equal values err together, and errors do not average out.
inline float approximate_exp2(float x) {
  const float rounded = static_cast<float>(exp2(double{x}));
  if (rounded < 0x1p-126f) return 0;
  if (x == 0 || !(rounded < 0x1p127f)) return rounded;
  return bit_cast<float>(bit_cast<int32_t>(rounded) + (static_cast<int>(floorf(8 * x)) % 2 ? 2 : -2));
}

inline float approximate_log2_of_any(float x) {
  const double exact = log2(double{x});
  if (!isfinite(exact)) return static_cast<float>(exact);
  const double error = 0x1p-22 * fmax(1, fabs(exact));
  return __builtin_parity(bit_cast<uint32_t>(x)) ? __double2float_ru(exact - error)
                                                 : -__double2float_ru(-exact - error);
}

inline float approximate_log2(float x) { return approximate_log2_of_any(fabsf(x) < 0x1p-126f ? 0 : x); }

// These hide the host's.
using emulator::library::exp;
using emulator::library::log;
using emulator::library::pow;

inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float widen_half(uint16_t bits) { return from_float16(bits); }

inline uint32_t pack_float16(float low, float high) {
  return to_float16<uint32_t>(low) | to_float16<uint32_t>(high) << 16;
}
inline uint32_t pack_bfloat16(float low, float high) {
  return to_bfloat16<uint32_t>(low) | to_bfloat16<uint32_t>(high) << 16;
}

// A real read, so that AddressSanitizer holds prefetches to the row as well.
inline void prefetch(const void* address) { static_cast<void>(*static_cast<const volatile char*>(address) + 0); }

template <class T>
T* dynamic_shared() {
  return static_cast<T*>(emulator::shared_memory);
}

}  // namespace mdm::cuda
