// Chooses the masked positions to reveal, with one block for each sequence, and hands out raw random words.
#pragma once

#include "cuda/call.h"
#include "cuda/warp.cuh"

namespace mdm::cuda {

constexpr int kChooseThreads = 1024, kWordsThreads = 256;

// Lists the positions of a sequence's masks, in order, and returns their number to every thread.
MDM_DEVICE int list_masks(const Choice& call, int64_t start, int32_t* masks) {
  int* const warp_counts = dynamic_shared<int>();
  const int warp = warp_in_block();
  int count = 0;
  for (int64_t base = 0; base < call.length; base += blockDim.x) {
    const int64_t position = base + threadIdx.x;
    bool masked = false;
    if (position < call.length) {
      const int64_t token = call.x[start + position];
      if (call.copy) call.copy[start + position] = token;
      masked = token == call.mask_id;
    }
    const unsigned votes = __ballot_sync(kAllLanes, masked);
    if (lane() == 0) warp_counts[warp] = count_bits(votes);
    __syncthreads();
    const int counted = lane() < warps_in_block() ? warp_counts[lane()] : 0;
    const int earlier = count + team_sum(lane() < warp ? counted : 0) + count_bits(votes & ((1u << lane()) - 1));
    if (masked) masks[earlier] = static_cast<int32_t>(position);
    count += team_sum(counted);
    __syncthreads();
  }
  return count;
}

// Slot s takes mask number ranks[s] of those that earlier slots left. Putting those slots' masks back, last first,
// turns that into a number among all the masks. So the slots need not wait for each other.
__global__ void __launch_bounds__(kChooseThreads) choose_kernel(const Choice call) {
  for (int64_t b = blockIdx.x; b < call.batch; b += gridDim.x) {
    const int64_t start = b * call.length;
    int32_t* const masks = call.scratch + b * (int64_t{call.length} + call.width);
    int32_t* const ranks = masks + call.length;
    const int count = list_masks(call, start, masks);
    int64_t taken = min(count, call.width);
    if (call.counts && call.counts[b] < taken) taken = call.counts[b];

    for (int64_t slot = threadIdx.x; slot < taken; slot += blockDim.x) {
      const double u = call.stream.of_id(static_cast<uint32_t>(start)).uniform(kChoice, static_cast<uint32_t>(slot));
      ranks[slot] = static_cast<int32_t>(u * static_cast<double>(count - slot));
    }
    __syncthreads();
    for (int64_t slot = threadIdx.x; slot < call.width; slot += blockDim.x) {
      int position = -1;
      if (slot < taken) {
        int rank = ranks[slot];
        for (int earlier = static_cast<int>(slot) - 1; earlier >= 0; --earlier) rank += rank >= ranks[earlier];
        position = masks[rank];
      }
      const int64_t n = b * call.width + slot;
      call.positions[n] = position;
      if (!call.copy) continue;
      call.ids[n] = start + max(position, 0);
      call.starts[n] = position < 0 ? -1 : b * call.sequence_stride + position * call.position_stride;
    }
  }
}

__global__ void __launch_bounds__(kWordsThreads)
    words_kernel(const Stream stream, uint32_t purpose, const int64_t* indices, int64_t size, int64_t* words) {
  for (int64_t n = blockIdx.x * blockDim.x + threadIdx.x; n < size; n += gridDim.x * blockDim.x) {
    const Words w = stream.of_row(n).words(purpose, static_cast<uint32_t>(indices[n]));
    words[4 * n] = w.w0, words[4 * n + 1] = w.w1, words[4 * n + 2] = w.w2, words[4 * n + 3] = w.w3;
  }
}

}  // namespace mdm::cuda
