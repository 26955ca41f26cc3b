// Shares the rows of a call out among threads. A row is always done whole by one, so the count changes no result.
#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <system_error>
#include <thread>
#include <vector>

#include "cpu/calls.h"
#include "cpu/walker.h"

namespace mdm::cpu {
namespace {

// Work is counted in tokens. A row costs about this many on top of its own, and a thread is worth waking for a task.
constexpr int64_t kRowOverhead = 256, kTask = 32768;

// Doubles of scratch memory. It is enough for short rows, on which an allocation would show.
constexpr int64_t kMostOnTheStack = 1024;

// A forked child inherits OpenMP's bookkeeping without its threads, and would hang in a parallel region.
std::atomic<bool> forked{false};
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// What GCC makes of `#pragma omp parallel`. LLVM's and Intel's runtimes have it too.
using Parallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

// That of PyTorch's runtime, looked up in the order that the loader used for PyTorch, or null. Linking a runtime could
// bring in a second pool of threads: PyTorch's builds differ in which one they have, and in what they call its file.
Parallel find_parallel() {
  void* found = dlsym(RTLD_DEFAULT, "GOMP_parallel");
  void* const torch = found ? nullptr : dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  return reinterpret_cast<Parallel>(torch ? dlsym(torch, "GOMP_parallel") : found);
}
const Parallel parallel = find_parallel();

template <class Work>
void on_threads(int threads, Work work) {
  if (threads == 1) return work(0);
  if (parallel) {
    std::atomic<int> started{0};
    auto body = [&] { work(started++); };
    return parallel([](void* data) noexcept { (*static_cast<decltype(body)*>(data))(); }, &body, threads, 0);
  }
  std::vector<std::thread> others;
  others.reserve(threads);
  try {
    for (int thread = 1; thread < threads; ++thread) others.emplace_back(work, thread);
  } catch (const std::system_error&) {
    // The threads that did start take all the work.
  }
  work(0);
  for (std::thread& other : others) other.join();
}

// `index` is the memory that the job's `excluded_from` points into.
Job job_for(const Draw& call, std::vector<int32_t>& index) {
  Job job = {call};
  if (job.params.exclude.count == 0) return job;
  index.resize(Scratch::blocks(job) + 1);
  for (int e = 0; e < job.params.exclude.count; ++e) ++index[job.params.exclude[e] / kBlock + 1];
  for (size_t b = 1; b < index.size(); ++b) index[b] += index[b - 1];
  job.excluded_from = index.data();
  return job;
}

int64_t row_cost(const Rows& rows) { return rows.vocabulary + kRowOverhead; }

int threads_for(const Rows& rows, int64_t count, int most) {
  return std::max<int64_t>(1, std::min<int64_t>({forked ? 1 : most, count, count * row_cost(rows) / kTask}));
}

// Calls work(thread, begin, end) until every entry is done. Rows differ in cost, so they are handed out as threads come
// free: in long runs at first, for the prefetcher's sake.
template <class Work>
void share_rows(const Rows& rows, int threads, Work work) {
  const int64_t shortest_run = std::max<int64_t>(1, kTask / 2 / row_cost(rows));
  std::atomic<int64_t> next{0};
  on_threads(threads, [&](int thread) {
    for (;;) {
      const int64_t run = std::max(shortest_run, (rows.size - next) / (8 * threads));
      const int64_t begin = next.fetch_add(run);
      if (begin >= rows.size) return;
      work(thread, begin, std::min(begin + run, rows.size));
    }
  });
}

// Fresh memory costs a fault for each page, which with small pages takes several times as long as filling them.
void ask_for_huge_pages([[maybe_unused]] char* begin, [[maybe_unused]] char* end) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t first = (reinterpret_cast<uintptr_t>(begin) + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t last = reinterpret_cast<uintptr_t>(end) / kHugePage * kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);  // It is only advice.
#endif
}

}  // namespace

Tally run(const Draw& call, Machine machine) {
  std::vector<int32_t> index;
  const Job job = job_for(call, index);
  const Rows& rows = job.rows;
  const int64_t read =
      rows.places ? std::count_if(rows.places, rows.places + rows.size, [](int64_t i) { return i >= 0; }) : rows.size;
  const int threads = threads_for(rows, read, machine.threads);

  const int64_t each = Scratch::doubles(job);
  if (threads == 1 && each <= kMostOnTheStack) {
    alignas(64) double local[kMostOnTheStack];
    return machine.kernels.draw_rows(job, 0, rows.size, std::end(local) - each);  // A sanitizer sees past this end.
  }
  // Allocated here, where running out of memory can still become an exception. Aligned to a cache line.
  const std::unique_ptr<double[]> memory(new double[threads * each + 8]);
  double* const scratch = memory.get() + (-reinterpret_cast<uintptr_t>(memory.get()) % 64) / sizeof(double);
  if (threads == 1) return machine.kernels.draw_rows(job, 0, rows.size, scratch);

  std::atomic<int64_t> invalid{0}, redone{0};
  share_rows(rows, threads, [&](int thread, int64_t begin, int64_t end) {
    const Tally tally = machine.kernels.draw_rows(job, begin, end, scratch + thread * each);
    invalid += tally.invalid;
    redone += tally.redone;
  });
  return {invalid, redone};
}

Tally run(const Gradient& call, Machine machine) {
  std::vector<int32_t> index;
  const Job job = job_for(call.draw, index);
  ask_for_huge_pages(call.weights, call.weights_of(job.rows.size));
  share_rows(job.rows, threads_for(job.rows, job.rows.size, machine.threads),
             [&](int, int64_t begin, int64_t end) { machine.kernels.weigh_rows(job, call, begin, end); });
  return {};
}

Tally run(const ClassDraw& call, Machine machine) {
  constexpr int kWidestVector = 8;
  std::vector<int32_t> index;
  const Job job = job_for(call.draw, index);
  const Classes& classes = call.classes;
  int largest = 0;
  for (int c = 1; c < classes.size; ++c) largest = classes.count(c) > classes.count(largest) ? c : largest;

  std::vector<int32_t> slots = {0}, slot_of(job.rows.vocabulary, -1);
  for (int c = 0; c < classes.size; ++c) {
    const int size = c == largest ? 0 : classes.count(c);
    for (int i = 0; i < size; ++i) slot_of[classes.members[classes.starts[c] + i]] = slots[c] + i;
    slots.push_back(slots[c] + (size + kWidestVector - 1) / kWidestVector * kWidestVector);
  }
  std::vector<ClassJob::Move> moves;
  std::vector<int32_t> moves_from;
  for (int token = 0; token < job.rows.vocabulary; ++token) {
    if (token % kBlock == 0) moves_from.push_back(moves.size());
    if (slot_of[token] >= 0) moves.push_back({token % kBlock, slot_of[token]});
  }
  moves_from.push_back(moves.size());

  const ClassJob laid_out = {call, largest, slots.data(), moves.data(), moves_from.data()};
  const int threads = threads_for(job.rows, job.rows.size, machine.threads);
  const int64_t each = slots.back() + 3 * Scratch::padded(Scratch::blocks(job));
  std::vector<double> scratch(threads * each);
  share_rows(job.rows, threads, [&](int thread, int64_t begin, int64_t end) {
    machine.kernels.draw_classes(job, laid_out, begin, end, scratch.data() + thread * each);
  });
  return {};
}

Tally run(const Walking& call, Machine machine) {
  int64_t longest = 0;
  for (int64_t sequence = 0; sequence < call.batch; ++sequence)
    longest = std::max(longest, Walker::span(call, sequence));
  const int64_t work = call.batch * (longest + 1) * call.automaton.starts[call.states];
  const int threads = std::max<int64_t>(1, std::min<int64_t>({forked ? 1 : machine.threads, call.batch, work / kTask}));
  const Arcs arcs(call.automaton, longest > 0 ? call.states : 0, call.classes);  // Only drawn positions use them.
  std::vector<Walker> walkers;
  for (int thread = 0; thread < threads; ++thread) walkers.emplace_back(call, arcs, machine.kernels, longest);
  std::atomic<int64_t> next{0};
  on_threads(threads, [&](int thread) {
    for (int64_t sequence; (sequence = next++) < call.batch;) walkers[thread].run(sequence);
  });
  return {};
}

}  // namespace mdm::cpu
