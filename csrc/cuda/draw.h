// What a selection needs of the draw, besides `run`.
#pragma once

#include "cuda/call.h"

namespace mdm::cuda {

// In a draw's `tokens`, between kernels: float32 was not enough for this row, and float64 is to redo it.
constexpr int64_t kUndecided = -2;

bool always_in_float64(const Rows& rows);

// Redoes the rows that were marked kUndecided after `run` had this call. The workspace must be as `run` left it.
void redo_undecided(const Queue& queue, const Draw& call, char* workspace);

}  // namespace mdm::cuda
