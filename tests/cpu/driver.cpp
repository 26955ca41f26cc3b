// Runs the CPU kernels as a program of their own, for builds that Python cannot load: another architecture, or a
// sanitizer. It stands in for csrc/cpu/module.cpp, and out_of_process.py describes what it reads and writes.
// Each tensor gets a heap block of its exact size, so that AddressSanitizer sees one byte too many.
#include <cstdio>
#include <cstdlib>
#include <type_traits>
#include <vector>

#include "cpu/calls.h"

namespace mdm::cpu::driven {
extern const Kernels kKernels;
}

namespace {

using namespace mdm;

constexpr int kThreads = 2;

struct Block {
  void* data;
  int64_t bytes;
  bool writable;
};

[[noreturn]] void fail(const char* reason) {
  fprintf(stderr, "driver: %s\n", reason);
  exit(1);
}

void receive(void* to, size_t bytes) {
  if (fread(to, 1, bytes, stdin) != bytes) fail("the call ends early");
}

template <class T>
T receive() {
  T value;
  receive(&value, sizeof value);
  return value;
}

void send(int64_t value) { fwrite(&value, sizeof value, 1, stdout); }

template <class T>
struct IsPerRow : std::false_type {};
template <class T>
struct IsPerRow<PerRow<T>> : std::true_type {};

// It takes what csrc/common/binding.h takes.
template <class T>
void read(int tag, T& value, std::vector<Block>& blocks) {
  if constexpr (std::is_pointer_v<T>) {
    value = nullptr;
    if (tag == 'n') return;
    if (tag != 'm') fail("expected a tensor");
    const auto bytes = receive<int64_t>();
    blocks.push_back({malloc(bytes), bytes, !std::is_const_v<std::remove_pointer_t<T>>});
    receive(blocks.back().data, bytes);
    value = static_cast<T>(blocks.back().data);
  } else if constexpr (!std::is_class_v<T>) {
    if (tag != 'i' && !(tag == 'f' && std::is_floating_point_v<T>)) fail("expected another kind of number");
    value = tag == 'i' ? static_cast<T>(receive<int64_t>()) : static_cast<T>(receive<double>());
  } else if (tag == 't') {
    value.visit_fields([&](auto&... fields) {
      if (receive<int64_t>() != sizeof...(fields)) fail("a tuple does not fit its struct");
      (read(getchar(), fields, blocks), ...);
    });
  } else if constexpr (IsPerRow<T>::value) {
    read(tag, value.value, blocks);
  } else if (tag != 'n') {
    fail("expected a tuple");
  }
}

template <class Call>
void serve() {
  Call call;
  std::vector<Block> blocks;
  read(getchar(), call, blocks);
  send(cpu::run(call, {cpu::driven::kKernels, kThreads}).invalid);
  for (const Block& block : blocks) {
    send(block.writable);
    if (block.writable) fwrite(block.data, 1, block.bytes, stdout);
    free(block.data);
  }
  fflush(stdout);
}

}  // namespace

int main() {
  // The order of KERNELS in out_of_process.py.
  void (*const kernels[])() = {serve<Draw>,        serve<Selection>, serve<Choice>,    serve<CoinFlips>,
                               serve<RandomWords>, serve<Gradient>,  serve<ClassDraw>, serve<Walking>};
  for (int kernel; (kernel = getchar()) != EOF;) kernels[kernel]();
}
