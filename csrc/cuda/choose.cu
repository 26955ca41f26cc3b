// The kernels that read no logits.
#include "cuda/block.cuh"
#include "cuda/launch.cuh"

namespace mdm::cuda {

constexpr int kChooseThreads = 1024;

// One block for each sequence. Turn t takes mask number ranks[t] of those that earlier turns left. Putting their masks
// back, last first, makes that a number among all the masks. So the turns need not wait for each other.
__global__ void __launch_bounds__(kChooseThreads) choose_kernel(const Choice call, int32_t* scratch) {
  for (int64_t b = blockIdx.x; b < call.batch; b += gridDim.x) {
    const int64_t start = b * call.length;
    int32_t* const masks = scratch + b * (int64_t{call.length} + call.width);
    int32_t* const ranks = masks + call.length;
    const int count = compact(
        call.length, [&](uint32_t position) { return call.x[start + position] == call.mask_id; },
        [&](uint32_t position, int earlier) { masks[earlier] = position; });
    const int64_t taken = min<int64_t>(min(count, call.width), call.counts[b]);

    for (int64_t turn = threadIdx.x; turn < taken; turn += blockDim.x) {
      const double u = call.keys.at(start).uniform(kChoice, turn);
      ranks[turn] = static_cast<int32_t>(u * static_cast<double>(count - turn));
    }
    __syncthreads();
    for (int64_t turn = threadIdx.x; turn < call.width; turn += blockDim.x) {
      int64_t place = -1;
      if (turn < taken) {
        int rank = ranks[turn];
        for (int earlier = static_cast<int>(turn) - 1; earlier >= 0; --earlier) rank += rank >= ranks[earlier];
        place = start + masks[rank];
      }
      call.places[b * call.width + turn] = place;
    }
  }
}

__global__ void __launch_bounds__(kItemThreads) flip_coins_kernel(const CoinFlips call) {
  for_each_item(int64_t{call.batch} * call.length,
                [&](uint32_t place) { call.flip(place, call.chances(place / call.length)); });
}

__global__ void __launch_bounds__(kItemThreads) words_kernel(const RandomWords call) {
  for_each_item(call.size, [&](int64_t n) { call.write(n); });
}

std::string problem_with(int device) {
  cudaError_t error = select_device(device);
  cudaFuncAttributes attributes;
  if (error == cudaSuccess) error = cudaFuncGetAttributes(&attributes, words_kernel);
  return error == cudaSuccess ? "" : describe(error);
}

int64_t workspace_bytes(const Queue&, const Choice& call) {
  return call.batch * (int64_t{call.length} + call.width) * sizeof(int32_t);
}

void run(const Queue& queue, const Choice& call, char* workspace) {
  enter(queue);
  const int threads = threads_for(call.length, kChooseThreads);
  const Shape shape{call.batch, threads, 2 * kChooseThreads / threads, kScanBytes};
  launch(queue, shape, choose_kernel, call, reinterpret_cast<int32_t*>(workspace));
}

void run(const Queue& queue, const CoinFlips& call, char*) {
  enter(queue);
  launch(queue, shape_for_items(int64_t{call.batch} * call.length), flip_coins_kernel, call);
}

void run(const Queue& queue, const RandomWords& call, char*) {
  enter(queue);
  launch(queue, shape_for_items(call.size), words_kernel, call);
}

}  // namespace mdm::cuda
