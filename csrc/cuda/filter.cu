// The launches of top-k, top-p and min-p, which follow a first scan with no filter.
#include "cuda/cutoff.cuh"
#include "cuda/draw.h"
#include "cuda/launch.cuh"
#include "cuda/scan.cuh"

namespace mdm::cuda {

constexpr int kFilterThreads = 256;
// On each multiprocessor. With more, the search would not fit in its registers.
template <class Real>
constexpr int kResidentThreads = sizeof(Real) == 4 ? 384 : 256;

// A row that has one block is searched and scanned again in one launch, while its tiles are in L2.
struct FilterJob {
  int slices;  // Blocks for each row.
  bool searches, rescans;
  bool only_unsure;  // Only the rows listed for a redo, and of those only the ones with no cutoff.
  void* pool;
};

template <class Real>
MDM_DEVICE void rescan(const Draw& call, const Batch& batch, uint32_t i, Real cutoff, int slice, int slices) {
  const Scanner<Real, Pass::kFiltered> scanner(call, batch, i, cutoff);
  if (cutoff != cutoff || !scanner.depends_on_cutoff()) return;
  for_each_live(
      batch.tiles, warp_in_block() * slices + slice, warps_in_block() * slices,
      [&](int index) { return !scanner.update_without_reading(index); }, [&](int index) { scanner.scan(index); });
}

template <class Real>
__global__ void __launch_bounds__(kResidentThreads<Real>, 1)
    filter_kernel(const Draw call, const Batch batch, const FilterJob job) {
  const uint32_t items = job.only_unsure ? batch.redo.counts[0] : batch.rows * job.slices;
  if (blockIdx.x >= items) return;
  Histogram<Real> histogram(unreserved_shared<Real>());
  const auto row_of = [&](uint32_t item) { return job.only_unsure ? batch.listed(0)[item] : item / job.slices; };
  for_each_live(
      items, blockIdx.x, gridDim.x,
      [&](uint32_t item) {
        const uint32_t i = row_of(item);
        return job.only_unsure ? batch.cutoffs[i] != batch.cutoffs[i] : batch.wants(call, i);
      },
      // nvcc would make a function of so long a body, and pass the kernel's arguments to it in local memory.
      [&](uint32_t item) __attribute__((always_inline)) {
        const uint32_t i = row_of(item);
        const int slice = item % job.slices;
        double cutoff;
        if (job.searches) {
          Bin<Real>* const pool = static_cast<Bin<Real>*>(job.pool) + (job.slices > 1 ? (item - slice) * kBins : 0);
          CutoffSearch<Real> search(call, batch, i, histogram, {slice, job.slices, pool});
          cutoff = search.find();
          // A search for an unsure cutoff has barriers, so every warp has already seen the NaN that this overwrites.
          if (threadIdx.x == 0 && search.has_result()) batch.cutoffs[i] = cutoff;
        } else {
          cutoff = batch.cutoffs[i];
        }
        if (job.rescans) rescan(call, batch, i, rounded_up<Real>(cutoff), slice, job.slices);
      });
}

namespace {

constexpr int kMostSlices = 16;

int slices_for(const Queue& queue, const Rows& rows, int64_t batch_rows) {
  const int64_t useful = divide_up(tiles_in(rows.vocabulary), kFilterThreads / kLanes);
  return std::clamp<int64_t>(std::min(queue.multiprocessors / batch_rows, useful), 1, kMostSlices);
}

template <class Real>
void launch_filter(const Queue& queue, const Draw& call, const Batch& batch, const FilterJob& job) {
  // Where rows are plenty, smaller blocks share a multiprocessor and work through each other's barriers. Float64 keeps
  // one shape, and so one order for its sums. Float32's answer is certified, so its order does not matter.
  const bool plenty = batch.rows > (batch.may_skip(call) ? 16u : 2u) * queue.multiprocessors;
  const bool small = (sizeof(Real) == 4 && plenty) || batch.tiles <= 4;
  const int threads = small ? 128 : kFilterThreads;
  const int for_queues = threads * WarpQueue::kBytesPerThread;  // Fault site: room_for_queues
  const Shape shape{batch.rows * job.slices, threads, kResidentThreads<Real> / threads,
                    reserved_shared_bytes<Real>(threads) + Histogram<Real>::shared_bytes() + for_queues};
  launch(queue, shape, filter_kernel<Real>, call, batch, job);
}

}  // namespace

// A last batch that is smaller may have more slices, but never more blocks than there are multiprocessors.
int64_t filter_workspace_bytes(const Queue& queue, const Rows& rows, int64_t batch_rows) {
  const int slices = slices_for(queue, rows, 1);
  const int64_t blocks = std::min<int64_t>(batch_rows * slices, queue.multiprocessors);  // Fault site: room_for_pool
  return slices > 1 ? blocks * kBins * sizeof(Bin<double>) : 0;
}

void filter(const Queue& queue, const Draw& call, const Batch& batch, char* workspace) {
  const auto launch_job = has_wide_values(call.rows) || batch.exact ? launch_filter<double> : launch_filter<float>;
  const int slices = slices_for(queue, call.rows, batch.rows);
  launch_job(queue, call, batch, {slices, true, slices == 1 && !batch.exact, false, workspace});
  if (slices > 1 && !batch.exact) launch_job(queue, call, batch, {slices, false, true});
}

void find_unsure_cutoffs(const Queue& queue, const Draw& call, const Batch& batch) {
  Batch exact = batch;
  exact.exact = true;
  launch_filter<double>(queue, call, exact, {1, true, false, true});
}

}  // namespace mdm::cuda
