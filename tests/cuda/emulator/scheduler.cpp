// Compiled without a sanitizer, even in a sanitized build: only the kernels' accesses are to be checked.
#include "scheduler.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>

// Null unless ThreadSanitizer is linked in.
extern "C" {
__attribute__((weak)) void* __tsan_get_current_fiber();
__attribute__((weak)) void* __tsan_create_fiber(unsigned flags);
__attribute__((weak)) void __tsan_switch_to_fiber(void* fiber, unsigned flags);
__attribute__((weak)) void __tsan_acquire(void* address);
__attribute__((weak)) void __tsan_release(void* address);
}

int emulated_device_changes;
unsigned emulated_launches, emulated_shapes[32][3];

namespace emulator {

Index thread_index, block_index, block_size, grid_size;
void* shared_memory;

namespace {

constexpr unsigned kLanes = 32, kMostThreads = 1024;
constexpr size_t kStackBytes = 256 << 10;
constexpr unsigned kSwitchWithoutOrdering = 1;

enum class Wait { kWarp, kBlock, kDone };

struct Fiber {
  void* registers[5];
  void *stack, *sanitizer_fiber;
  bool started;
  Wait wait;
  int line;
  unsigned exchanges, warp_syncs, block_syncs;
  bool fenced;        // Since it last waited.
  void* last_atomic;  // Its address.
};

// Blocks run one after another, but ThreadSanitizer must not take that for an order. So under it they alternate between
// two multiprocessors, which have nothing in common.
struct Multiprocessor {
  Fiber fibers[kMostThreads];
  void* shared_memory;
  unsigned blocks_run;
  // Two of each, used in turn: one thread may reach the next meeting before another has left the last.
  char warp_order[2][kMostThreads / kLanes], block_order[2], end_order[2];
};

Multiprocessor multiprocessors[2], *current;
Fiber host;
void (*kernel)(void*);
void* kernel_argument;
const char* failure;
unsigned launches;
bool votes_cast, votes_counted;  // At the next barrier, and at the last.

uint64_t exchanged[2][kMostThreads];  // Used in turn as well.
char start_order;

Fiber& own_fiber() { return current->fibers[thread_index.x]; }

void release(void* address) {
  if (__tsan_release) __tsan_release(address);
}

void acquire(void* address) {
  if (__tsan_acquire) __tsan_acquire(address);
}

void fiber_main();

// swapcontext would make a system call at each switch.
[[noreturn]] __attribute__((noinline)) void jump(Fiber& to) {
  if (to.started) __builtin_longjmp(to.registers, 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {};
  context.uc_stack.ss_sp = to.stack, context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  to.started = true;
  setcontext(&context);
  abort();
}

__attribute__((noinline)) void transfer(Fiber& from, Fiber& to) {
  if (__builtin_setjmp(from.registers)) return;
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(to.sanitizer_fiber, kSwitchWithoutOrdering);
  jump(to);
}

void pause(Wait wait, int line) {
  Fiber& self = own_fiber();
  self.wait = wait, self.line = line, self.fenced = false;
  transfer(self, host);
}

void meet(void* order, Wait wait, int line) {
  release(order);
  pause(wait, line);
  acquire(order);
}

void fiber_main() {
  while (true) {
    acquire(&start_order);
    acquire(&current->end_order[(current->blocks_run + 1) % 2]);  // The last block here is done with shared memory.
    kernel(kernel_argument);
    release(&current->end_order[current->blocks_run % 2]);
    pause(Wait::kDone, 0);
  }
}

// Every other launch runs lanes, warps and blocks backwards, so that no result can rest on their order.
unsigned in_order(unsigned turn, unsigned count) { return launches % 2 ? count - 1 - turn : turn; }

bool together(const Fiber& a, const Fiber& b) { return a.wait == b.wait && a.line == b.line; }

void run_warp(unsigned first) {
  Fiber* const fibers = current->fibers;
  do {
    for (unsigned turn = 0; turn < kLanes && !failure; ++turn) {
      thread_index.x = first + in_order(turn, kLanes);
      transfer(host, fibers[thread_index.x]);
    }
    for (unsigned lane = 1; lane < kLanes && !failure; ++lane) {
      if (!together(fibers[first], fibers[first + lane])) failure = "the lanes of a warp wait at different places";
    }
  } while (!failure && fibers[first].wait == Wait::kWarp);
}

void prepare(Fiber& fiber) {
  fiber.exchanges = fiber.warp_syncs = fiber.block_syncs = 0;
  fiber.last_atomic = nullptr;
  if (fiber.stack) return;
  fiber.stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (fiber.stack == MAP_FAILED) abort();
  if (__tsan_create_fiber) fiber.sanitizer_fiber = __tsan_create_fiber(0);
}

void run_block(size_t shared_bytes) {
  const unsigned warps = block_size.x / kLanes;
  Fiber* const fibers = current->fibers;
  for (unsigned t = 0; t < block_size.x; ++t) prepare(fibers[t]);
  shared_memory = current->shared_memory;
  // Huge, as any type, if it is read unwritten. ThreadSanitizer would see a memset.
  std::fill_n(static_cast<volatile uint32_t*>(shared_memory), shared_bytes / 4, 0x7f7f7f7f);
  do {
    for (unsigned turn = 0; turn < warps && !failure; ++turn) run_warp(in_order(turn, warps) * kLanes);
    for (unsigned warp = 1; warp < warps && !failure; ++warp) {
      if (!together(fibers[0], fibers[warp * kLanes])) failure = "the warps of a block wait at different places";
    }
    votes_counted = votes_cast;
    votes_cast = false;
  } while (!failure && fibers[0].wait == Wait::kBlock);
  ++current->blocks_run;
}

}  // namespace

const uint64_t* exchange(uint64_t value, int line) {
  const unsigned thread = thread_index.x;
  uint64_t* const values = exchanged[own_fiber().exchanges++ % 2];
  values[thread] = value;
  pause(Wait::kWarp, line);
  return values + thread / kLanes * kLanes;
}

void sync_warp(int line) {
  meet(&current->warp_order[own_fiber().warp_syncs++ % 2][thread_index.x / kLanes], Wait::kWarp, line);
}

bool sync_block(int line, bool vote) {
  votes_cast |= vote;
  meet(&current->block_order[own_fiber().block_syncs++ % 2], Wait::kBlock, line);
  return votes_counted;
}

void fence() {
  Fiber& self = own_fiber();
  if (self.last_atomic) acquire(self.last_atomic);
  self.fenced = true;
}

void note_atomic(void* address) {
  Fiber& self = own_fiber();
  if (self.fenced) release(address);
  self.last_atomic = address;
}

void fault(const char* message) {
  failure = message;
  pause(Wait::kDone, 0);
  abort();
}

const char* run(unsigned blocks, unsigned threads, size_t shared_bytes, void (*body)(void*), void* argument) {
  if (blocks < 1 || blocks >= 1u << 31 || threads < 1 || threads > kMostThreads || threads % kLanes ||
      shared_bytes > 48 << 10) {
    return "invalid launch shape";
  }
  static std::mutex one_launch;
  const std::lock_guard<std::mutex> lock(one_launch);
  host.started = true;
  if (__tsan_get_current_fiber) host.sanitizer_fiber = __tsan_get_current_fiber();
  kernel = body, kernel_argument = argument, failure = nullptr, ++launches;
  grid_size.x = blocks, block_size.x = threads;
  for (Multiprocessor& one : multiprocessors) one.shared_memory = malloc(shared_bytes);
  release(&start_order);
  for (unsigned turn = 0; turn < blocks && !failure; ++turn) {
    block_index.x = in_order(turn, blocks);
    current = &multiprocessors[__tsan_create_fiber ? turn % 2 : 0];
    run_block(shared_bytes);
  }
  for (Multiprocessor& one : multiprocessors) {
    for (char& order : one.end_order) acquire(&order);
    free(one.shared_memory);
    if (!failure) continue;
    for (Fiber& fiber : one.fibers) fiber.started = false;
  }
  return failure;
}

}  // namespace emulator
