// The compiled versions of the kernels that this processor can run.
#pragma once

#include <vector>

#include "cpu/job.h"

namespace mdm::cpu {

struct InstructionSet {
  const char* name;
  Kernels kernels;
};

// Widest first, and never empty.
const std::vector<InstructionSet>& instruction_sets();

}  // namespace mdm::cpu
