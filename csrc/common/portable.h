// What lets one source serve the host compiler and nvcc.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define MDM_INLINE __host__ __device__ __forceinline__
#else
// Always inlined: the CPU kernels are compiled once per instruction set, and the linker must not share one copy.
#define MDM_INLINE inline __attribute__((always_inline))
#endif

namespace mdm {

template <class To, class From>
MDM_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
MDM_INLINE T load_unaligned(const void* from) {
  T value;
  memcpy(&value, from, sizeof(T));
  return value;
}

// Rounded on its own, as in the reference: nvcc would fuse it with a sum that follows.
MDM_INLINE double product(double a, double b) {
#ifdef __CUDA_ARCH__
  return __dmul_rn(a, b);
#else
  return a * b;
#endif
}

// The library's functions, whose last bits differ between host and device. The CUDA emulator plants such errors here.
#ifndef MDM_LIBRARY
#define MDM_LIBRARY
#endif
MDM_INLINE double library_exp(double x) { return MDM_LIBRARY::exp(x); }
MDM_INLINE double library_log(double x) { return MDM_LIBRARY::log(x); }
MDM_INLINE double library_pow(double x, double y) { return MDM_LIBRARY::pow(x, y); }

}  // namespace mdm
