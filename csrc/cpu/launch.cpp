// Shares the rows of a draw out among threads. A row is always done whole by one, so the count changes no result.
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <system_error>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "cpu/calls.h"

namespace mdm::cpu {
namespace {

// Work is counted in tokens. A row costs about this many on top of its own, and a thread is worth waking for a task.
constexpr int64_t kRowOverhead = 256, kTask = 32768;

// A forked child inherits OpenMP's bookkeeping without its threads, and would hang in a parallel region.
std::atomic<bool> forked{false};
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

template <class Work>
void on_threads(int threads, Work work) {
  if (threads == 1) return work(0);
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  work(omp_get_thread_num());
#else
  std::vector<std::thread> others;
  others.reserve(threads);
  try {
    for (int thread = 1; thread < threads; ++thread) others.emplace_back(work, thread);
  } catch (const std::system_error&) {
    // The threads that did start take all the work.
  }
  work(0);
  for (std::thread& other : others) other.join();
#endif
}

std::vector<int32_t> index_excluded(const Job& job) {
  std::vector<int32_t> from(Scratch::blocks(job) + 1);
  for (int e = 0; e < job.law.exclude.count; ++e) ++from[job.law.exclude[e] / kBlock + 1];
  for (size_t b = 1; b < from.size(); ++b) from[b] += from[b - 1];
  return from;
}

}  // namespace

Tally run(const Draw& call, Machine machine) {
  Job job = {call};
  const DrawRows draw_rows = machine.draw_rows;
  const Rows& rows = job.rows;
  std::vector<int32_t> excluded_from;
  if (job.law.exclude.count > 0) job.excluded_from = (excluded_from = index_excluded(job)).data();

  const int64_t read =
      rows.places ? std::count_if(rows.places, rows.places + rows.size, [](int64_t i) { return i >= 0; }) : rows.size;
  const int64_t row_cost = rows.vocabulary + kRowOverhead;
  const int threads =
      std::max<int64_t>(1, std::min<int64_t>({forked ? 1 : machine.threads, read, read * row_cost / kTask}));

  // Allocated here, where running out of memory can still become an exception. Aligned to a cache line.
  const int64_t each = Scratch::doubles(job);
  const std::unique_ptr<double[]> memory(new double[threads * each + 8]);
  double* const scratch = memory.get() + (-reinterpret_cast<uintptr_t>(memory.get()) % 64) / sizeof(double);
  if (threads == 1) return draw_rows(job, 0, rows.size, scratch);

  // Rows differ in cost, so they are handed out as threads come free: in long runs at first, for the prefetcher's sake.
  const int64_t shortest_run = std::max<int64_t>(1, kTask / 2 / row_cost);
  std::atomic<int64_t> next{0}, invalid{0}, redone{0};
  on_threads(threads, [&](int thread) {
    for (;;) {
      const int64_t run = std::max(shortest_run, (rows.size - next) / (8 * threads)), begin = next.fetch_add(run);
      if (begin >= rows.size) return;
      const Tally tally = draw_rows(job, begin, std::min(begin + run, rows.size), scratch + thread * each);
      invalid += tally.invalid;
      redone += tally.redone;
    }
  });
  return {invalid, redone};
}

}  // namespace mdm::cpu
