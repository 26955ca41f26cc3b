// What the host asks of the GPU. Plain C++, so that the Python binding needs no CUDA headers. The calls are the structs
// of csrc/common, and their pointers are device pointers.
#pragma once

#include <cstdint>
#include <string>

#include "common/choose.h"
#include "common/classes.h"
#include "common/gradient.h"
#include "common/select.h"

namespace mdm::cuda {

// Where kernels run. No result depends on it.
struct Queue {
  int device = 0;
  intptr_t stream = 0;
  int multiprocessors = 1;     // Sizes the grids.
  int64_t draw_workspace = 0;  // A draw that would need more bytes takes its rows in batches.

  MDM_FIELDS(device, stream, multiprocessors, draw_workspace)
};

// Why the kernels cannot run on this device, or nothing if they can.
std::string problem_with(int device);

// A call's workspace has this size, is aligned to 16 bytes, and may hold anything.
int64_t workspace_bytes(const Queue& queue, const Draw& call);
int64_t workspace_bytes(const Queue& queue, const Selection& call);
int64_t workspace_bytes(const Queue& queue, const Choice& call);
inline int64_t workspace_bytes(const Queue&, const Gradient&) { return 0; }
inline int64_t workspace_bytes(const Queue&, const ClassDraw&) { return 0; }
inline int64_t workspace_bytes(const Queue&, const CoinFlips&) { return 0; }
inline int64_t workspace_bytes(const Queue&, const RandomWords&) { return 0; }

// These return without waiting for the device, and throw std::runtime_error if a launch fails.
void run(const Queue& queue, const Draw& call, char* workspace);
void run(const Queue& queue, const Selection& call, char* workspace);
void run(const Queue& queue, const Gradient& call, char* workspace);
void run(const Queue& queue, const ClassDraw& call, char* workspace);
void run(const Queue& queue, const Choice& call, char* workspace);
void run(const Queue& queue, const CoinFlips& call, char* workspace);
void run(const Queue& queue, const RandomWords& call, char* workspace);

}  // namespace mdm::cuda
