// Which kernels a call launches, and in what shape. Nothing here waits for the device, allocates or keeps state.
#include <algorithm>
#include <stdexcept>

#include "cuda/choose.cuh"
#include "cuda/cutoff.cuh"
#include "cuda/decide.cuh"
#include "cuda/packed.cuh"
#include "cuda/scan.cuh"

namespace mdm::cuda {
namespace {

// Longer spans spread a row's set-up over more tiles, but leave the GPU idler when most rows are skipped.
constexpr int kLongestSpan = 8, kLongestSpanWithSkips = 4;
// Keeps the count of a batch's tiles, plus one stride of the grid, within 32 bits.
constexpr int64_t kMostTiles = int64_t{1} << 30;

int64_t divide_up(int64_t amount, int64_t unit) { return (amount + unit - 1) / unit; }

std::string describe(cudaError_t error) {
  cudaGetLastError();  // Reported here, so that it is not blamed on a later call.
  return std::string(cudaGetErrorString(error)) + " (" + cudaGetErrorName(error) + ")";
}

void check(cudaError_t error, const char* what) {
  if (error != cudaSuccess) throw std::runtime_error(std::string("mdm_kernels: ") + what + ": " + describe(error));
}

// This module has its own copy of the runtime, but shares the thread's context with PyTorch's. Setting the device binds
// its primary context, which would replace one that the caller has made current. A thread with no context yet reports
// the device that its first launch will bind. The caller restores the device.
cudaError_t select_device(int device) {
  int current = -1;
  return cudaGetDevice(&current) == cudaSuccess && current == device ? cudaSuccess : cudaSetDevice(device);
}

void enter(const Queue& queue) { check(select_device(queue.device), "cannot select the CUDA device"); }

struct Shape {
  int64_t blocks;
  int threads, blocks_per_multiprocessor;  // Every kernel loops over its work, so the grid can be capped.
  int shared_bytes = 0;
};

template <class... Parameters, class... Arguments>
void launch(const Queue& queue, Shape shape, void (*kernel)(Parameters...), const Arguments&... arguments) {
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(std::min<int64_t>(shape.blocks, queue.multiprocessors * shape.blocks_per_multiprocessor));
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(queue.stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "cannot launch a CUDA kernel");
}

template <class Real>
void find_cutoffs(const Queue& queue, const Draw& call, const Batch& batch) {
  // Where rows are plenty, two smaller blocks share a multiprocessor and work through each other's barriers. Float64
  // keeps one shape, and so one order for its sums. Float32's answer is certified, so its order does not matter.
  const bool plenty = sizeof(Real) == 4 && !call.rows.index && batch.rows > 1u * queue.multiprocessors;
  const int resident = sizeof(Real) == 4 ? 384 : 256;
  const int threads = std::min(batch.tiles * kLanes, plenty ? resident / 2 : kCutoffThreads<Real>);
  const Shape shape{batch.rows, threads, resident / threads, cutoff_shared_bytes(threads)};
  launch(queue, shape, cutoff_kernel<Real>, call, batch);
}

template <class Real, bool kGumbel>
void scan_and_decide(const Queue& queue, const Draw& call, Batch batch) {
  auto scan = scan_kernel<Real, kGumbel, true>;
  if constexpr (sizeof(Real) == 4) {
    if (call.scores == Scores::kNone) scan = scan_kernel<Real, kGumbel, false>;
  }
  // A redo has few rows, wherever they are: single tiles spread each over the whole GPU.
  const int longest = batch.redo ? 1 : call.rows.index ? kLongestSpanWithSkips : kLongestSpan;
  const int64_t warps = queue.multiprocessors * kScanBlocks<Real, kGumbel> * (kScanThreads / kLanes);
  const int64_t wanted = std::min<int64_t>(divide_up(int64_t{batch.rows} * batch.tiles, warps), longest);
  batch.span = divide_up(batch.tiles, divide_up(batch.tiles, wanted));
  const int64_t items = batch.rows * divide_up(batch.tiles, batch.span);
  launch(queue, {divide_up(items, kScanThreads / kLanes), kScanThreads, kScanBlocks<Real, kGumbel>}, scan, call, batch);
  launch(queue, {divide_up(batch.rows, kDecideThreads / kLanes), kDecideThreads, kDecideBlocks}, decide_kernel<Real>,
         call, batch);
}

void draw_batch(const Queue& queue, const Draw& call, Batch batch) {
  const Law& law = call.law;
  const bool narrow = call.rows.format != Format::kFloat64, scored = call.scores != Scores::kNone;
  if (law.filtered()) {
    if (narrow) find_cutoffs<float>(queue, call, batch);
    batch.redo = narrow;
    if (!narrow || law.top_p < 1) find_cutoffs<double>(queue, call, batch);
  }

  const bool greedy = !law.temperatures && batch.temperature.greedy;
  const bool sums = scored || !(law.gumbel || greedy);  // Nothing else can leave a row undecided.
  const bool tempered_weights = law.weights && !law.temperatures && batch.temperature.value != 1;
  batch.redo = false;
  if (narrow && !call.exact && !(sums && tempered_weights)) {
    (law.gumbel ? scan_and_decide<float, true> : scan_and_decide<float, false>)(queue, call, batch);
    if (!sums) return;
    batch.redo = true;
  }
  scan_and_decide<double, true>(queue, call, batch);
}

}  // namespace

std::string problem_with(int device) {
  cudaError_t error = select_device(device);
  cudaFuncAttributes attributes;
  if (error == cudaSuccess) error = cudaFuncGetAttributes(&attributes, words_kernel);
  return error == cudaSuccess ? "" : describe(error);
}

int64_t workspace_per_row(int vocabulary) {
  return vocabulary <= kPackedVocabulary ? 0 : tiles_in(vocabulary) * sizeof(Summary) + sizeof(double);
}

void draw(const Queue& queue, const Draw& call, char* workspace, int64_t workspace_bytes) {
  enter(queue);
  Batch batch = {};
  batch.temperature = Temperature::of(call.law.temperature);
  const int64_t per_row = workspace_per_row(call.rows.vocabulary);
  if (per_row == 0) {
    batch.rows = call.rows.size;
    const int64_t blocks = divide_up(call.rows.size * team_width(call.rows.vocabulary), kPackedThreads);
    return launch(queue, {blocks, kPackedThreads, 8 * kPackedBlocks}, packed_kernel, call, batch);
  }

  batch.tiles = tiles_in(call.rows.vocabulary);
  const int64_t room = std::min(workspace_bytes / per_row, kMostTiles / batch.tiles);
  if (room < 1) throw std::invalid_argument("the workspace has no room for one row");
  batch.summaries = reinterpret_cast<Summary*>(workspace);
  if (call.law.filtered()) batch.cutoffs = reinterpret_cast<double*>(batch.summaries + room * batch.tiles);
  for (; batch.first < call.rows.size; batch.first += room) {
    batch.rows = std::min(room, call.rows.size - batch.first);
    draw_batch(queue, call, batch);
  }
}

void choose(const Queue& queue, const Choice& call) {
  enter(queue);
  const int threads = std::min<int64_t>(divide_up(call.length, kLanes) * kLanes, kChooseThreads);
  const int shared_bytes = threads / kLanes * sizeof(int);
  launch(queue, {call.batch, threads, 2 * kChooseThreads / threads, shared_bytes}, choose_kernel, call);
}

void random_words(const Queue& queue, const Stream& stream, uint32_t purpose, const int64_t* indices, int64_t size,
                  int64_t* words) {
  enter(queue);
  launch(queue, {divide_up(size, kWordsThreads), kWordsThreads, 8}, words_kernel, stream, purpose, indices, size,
         words);
}

}  // namespace mdm::cuda
