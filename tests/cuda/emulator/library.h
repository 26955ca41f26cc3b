// A GPU's float64 functions are not the host's. These differ from the host's unless the result is 0 or 1. Every
// emulated build includes this first, so that csrc/common uses them too.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>

#define MDM_LIBRARY ::emulator::library

namespace emulator::library {

inline double nudged(double result, double x, int ulps) {
  if (result == 1 || !isnormal(result)) return result;
  int64_t bits, argument;
  memcpy(&bits, &result, sizeof(bits));
  memcpy(&argument, &x, sizeof(argument));
  bits += __builtin_parityll(argument) ? ulps : -ulps;
  memcpy(&result, &bits, sizeof(bits));
  return result;
}

inline double exp(double x) { return nudged(::exp(x), x, 1); }
inline double log(double x) { return nudged(::log(x), x, 1); }
inline double pow(double x, double y) { return nudged(::pow(x, y), x, 2); }

}  // namespace emulator::library
