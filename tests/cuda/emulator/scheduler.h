// Runs a grid of CUDA threads on one CPU thread, each as a fiber that goes on until it has to wait for others.
#pragma once

#include <cstddef>
#include <cstdint>

// Tests read these through ctypes, to see what the host has asked for.
extern "C" {
#pragma GCC visibility push(default)
extern int emulated_device_changes;
extern unsigned emulated_launches;
extern unsigned emulated_shapes[32][3];  // The blocks, threads and shared bytes of launch n are in row n % 32.
#pragma GCC visibility pop
}

namespace emulator {

struct Index {
  unsigned x = 0;
};

extern Index thread_index, block_index, block_size, grid_size;
extern void* shared_memory;

// Waits for the whole warp, which must come from the same `line`, and returns the value that each lane brought.
const uint64_t* exchange(uint64_t value, int line);
// These two also order memory. An exchange does not, as on a GPU, so ThreadSanitizer sees races within a warp too.
void sync_warp(int line);
bool sync_block(int line, bool vote = false);  // Returns whether any thread voted.

// ThreadSanitizer sees blocks ordered as in PTX's memory model: a fence and then an atomic operation release, and an
// atomic operation and then a fence acquire.
void fence();
void note_atomic(void* address);

// Ends the launch, as a fault on a GPU would.
[[noreturn]] void fault(const char* message);

// Returns what went wrong, or null.
const char* run(unsigned blocks, unsigned threads, size_t shared_bytes, void (*body)(void*), void* argument);

}  // namespace emulator
