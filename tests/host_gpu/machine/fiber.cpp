#include "machine/fiber.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "machine/fault.h"

// `swapcontext` makes a system call, and a matrix product switches millions of times.
extern "C" void host_gpu_switch(void** save, void* load);
asm(R"(
  .pushsection .text
  .local host_gpu_switch
  .type host_gpu_switch, @function
host_gpu_switch:
  push %rbx; push %r12; push %r13; push %r14; push %r15; push %rbp
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %rbp; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx
  ret
  .popsection
)");

namespace host_gpu {
namespace {

constexpr int kSavedRegisters = 6;
constexpr int kStacksPerMapping = 32;

void* scheduler_stack_pointer;

/// Stacks of 2^size_class bytes are kept for ever, since mapping them costs more than most kernels.
std::vector<std::byte*>& spare_stacks(int size_class) {
  static auto* const spares = new std::vector<std::byte*>[64];
  return spares[size_class];
}

}  // namespace

void Fiber::prepare(std::size_t stack_bytes, void (*body)()) {
  size_class_ = std::bit_width(stack_bytes);
  const std::size_t bytes = std::size_t{1} << size_class_;
  std::vector<std::byte*>& spares = spare_stacks(size_class_);
  if (spares.empty()) {
    const std::size_t stride = bytes + 320;  // so that the tops fall into different cache sets
    void* mapping = mmap(nullptr, stride * kStacksPerMapping, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) fault(text("no memory for stacks of %zu bytes", bytes));
    for (int i = 0; i < kStacksPerMapping; ++i) {
      spares.push_back(static_cast<std::byte*>(mapping) + i * stride);
    }
  }
  stack_ = spares.back();
  spares.pop_back();

  // From the top: a null return address for `body`, `body` itself, and zeroed registers.
  void** words = reinterpret_cast<void**>(stack_ + bytes) - (kSavedRegisters + 2);
  std::fill_n(words, kSavedRegisters + 2, nullptr);
  words[kSavedRegisters] = reinterpret_cast<void*>(body);
  stack_pointer_ = words;
}

Fiber::~Fiber() {
  if (stack_ != nullptr) spare_stacks(size_class_).push_back(stack_);
}

void Fiber::resume() { host_gpu_switch(&scheduler_stack_pointer, stack_pointer_); }

void Fiber::suspend() { host_gpu_switch(&stack_pointer_, scheduler_stack_pointer); }

}  // namespace host_gpu
