// The last launches of a draw: float64 for the rows that are listed, and in a selection the ranking.
//
// The host cannot know how many rows are listed, or wait to see. So the blocks share out whatever the list holds. The
// last block to finish a row decides it, and the last to finish a sequence ranks it. A ranking that float32's errors
// could change lists the rows in doubt for a second round, which is one more launch of this kernel.
#include "cuda/decide.cuh"
#include "cuda/draw.h"
#include "cuda/launch.cuh"
#include "cuda/ranking.cuh"
#include "cuda/scan.cuh"

namespace mdm::cuda {

// As many as have the registers that float64 needs.
constexpr int kRedoThreads = 256;

// Returns whether this block completed the row.
MDM_DEVICE bool redo_slice(const Draw& call, const Batch& batch, uint32_t i, int slice, int slices) {
  const Scanner<double, Pass::kExact> scanner(call, batch, i, batch.cutoff_of<double>(i));
#pragma unroll 1
  for (int index = slice * warps_in_block() + warp_in_block(); index < batch.tiles;
       index += slices * warps_in_block()) {
    scanner.scan(index);
  }
  if (!arrives_last(batch.arrivals + i, slices)) return false;
  if (warp_in_block() == 0) {
    const Result result = Decision<double, false>(call, batch, i).decide();
    if (lane() == 0) result.write(call, batch.first + i);
  }
  return true;
}

__global__ void __launch_bounds__(kRedoThreads, 1)
    redo_kernel(const Draw call, const Batch batch, const Contest contest, int round) {
  // In the first round each sequence also has an item of its own, so that one with no listed row is ranked too.
  const uint32_t sequences = batch.width && round == 0 ? batch.rows / batch.width : 0;
  const uint32_t listed = batch.redo.counts[round];
  const uint32_t useful = (batch.tiles - 1) / warps_in_block() + 1;
  const uint32_t slices = min(useful, max(gridDim.x / max(listed, 1u), 1u));
  for (uint32_t item = blockIdx.x; item < listed * slices + sequences; item += gridDim.x) {
    uint32_t sequence = item - listed * slices;
    if (item < listed * slices) {
      const uint32_t i = batch.listed(round)[item / slices];
      if (!redo_slice(call, batch, i, item % slices, slices) || !batch.width) continue;
      sequence = i / batch.width;
    }
    // The sequence's own item leaves the count at -1, so in both rounds the last to arrive finds 0.
    if (!arrives_last([&] { return atomicSub(batch.redo.pending + sequence, 1u) == 0; })) continue;
    Ranking ranking(contest.call, contest.standings, static_cast<uint32_t>(batch.first) / batch.width + sequence);
    ranking.reveal(contest.may_doubt && round == 0, [&](int64_t n) { batch.list_for_redo(n - batch.first, 1); });
  }
}

void redo(const Queue& queue, const Draw& call, const Batch& batch, const Contest& contest, int round) {
  const int threads = std::max(threads_for(batch.width, kRedoThreads), 128);
  const int64_t blocks = batch.rows * divide_up(batch.tiles, threads / kLanes);
  const Shape shape{blocks, threads, kRedoThreads / threads, ranking_shared_bytes(batch.width)};
  launch(queue, shape, redo_kernel, call, batch, contest, round);
}

}  // namespace mdm::cuda
