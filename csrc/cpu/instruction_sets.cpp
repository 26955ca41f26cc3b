#include "cpu/instruction_sets.h"

namespace mdm::cpu {

#define MDM_DECLARE(isa)         \
  namespace isa {                \
  extern const Kernels kKernels; \
  }
MDM_DECLARE(avx512)
MDM_DECLARE(avx2)
MDM_DECLARE(baseline)

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> supported = [] {
    std::vector<InstructionSet> sets;
#if defined(__x86_64__)
    // Every processor with AVX2 and FMA also has F16C, which older compilers cannot ask about.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
          __builtin_cpu_supports("avx512vl"))
        sets.push_back({"avx512", avx512::kKernels});
      sets.push_back({"avx2", avx2::kKernels});
    }
#endif
#if defined(__aarch64__)
    sets.push_back({"neon", baseline::kKernels});
#else
    sets.push_back({"baseline", baseline::kKernels});
#endif
    return sets;
  }();
  return supported;
}

}  // namespace mdm::cpu
