// NVSHMEM's device functions. What need not be complete on return waits for a `quiet`, reads its
// source only then, and lands in the reverse of the order in which it was made, but for fences.

#include <atomic>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "driver/api.h"
#include "machine/block.h"
#include "nvshmem/heap.h"
#include "tilewire/device/comm/nvshmem_calls.cuh"

namespace host_gpu::nvshmem {
namespace {

/// Those between each two fences.
auto& pending = *new std::vector<std::vector<std::function<void()>>>(1);

/// By PE: writes that are complete for the NIC, on a machine where only that PE's GPU is sure to
/// see them. They land before the next access to that PE, other than a put of a run.
auto& posted = *new std::map<int, std::vector<std::pair<void*, std::string>>>;

void write_on(int pe, void* to, const void* from, std::size_t bytes) {
  if (is_mapped(pe) || rdma_ordering() >= kOrderedForAllDevices) {
    std::memcpy(to, from, bytes);
  } else {
    posted[pe].emplace_back(to, std::string(static_cast<const char*>(from), bytes));
  }
}

void land_writes_on(int pe) {
  for (const auto& [to, bytes] : posted[pe]) std::memcpy(to, bytes.data(), bytes.size());
  posted.erase(pe);
}

void begin_call() {
  if (!running->block->grid.kernel->knows_nvshmem)
    fault("the kernel calls NVSHMEM, which has not been told of its module");
  poll();
  ++work_done;
}

template <class Word>
std::atomic_ref<Word> word_on(int pe, const Word* address) {
  begin_call();
  if (reinterpret_cast<std::uintptr_t>(address) % sizeof(Word) != 0)
    fault(text("NVSHMEM's access of %zu bytes at %p is misaligned", sizeof(Word),
               static_cast<const void*>(address)));
  land_writes_on(pe);
  return std::atomic_ref(*static_cast<Word*>(copy_on(pe, address, sizeof(Word))));
}

void copy(int to_pe, void* to, int from_pe, const void* from, std::size_t bytes) {
  begin_call();
  to = copy_on(to_pe, to, bytes);
  from = copy_on(from_pe, from, bytes);
  land_writes_on(from_pe);
  pending.back().emplace_back([=] { write_on(to_pe, to, from, bytes); });
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int nvshmem_my_pe();
#define HOST_GPU_DECLARE(Result, name, parameters) Result name parameters;
TILEWIRE_NVSHMEM_CALLS(HOST_GPU_DECLARE)

void nvshmem_putmem_nbi(void* to, const void* from, unsigned long bytes, int pe) {
  copy(pe, to, nvshmem_my_pe(), from, bytes);
}

void nvshmem_getmem_nbi(void* to, const void* from, unsigned long bytes, int pe) {
  copy(nvshmem_my_pe(), to, pe, from, bytes);
}

void nvshmem_fence() {
  begin_call();
  pending.emplace_back();
}

void nvshmem_quiet() {
  begin_call();
  for (const auto& unordered : pending) {
    for (std::size_t i = unordered.size(); i-- > 0;) unordered[i]();
  }
  pending.assign(1, {});
}

int nvshmem_uint_test(unsigned* word, int comparison, unsigned value) {
  constexpr int kAtLeast = 5;
  if (comparison != kAtLeast) fault("the emulated NVSHMEM has no such comparison");
  return word_on(nvshmem_my_pe(), word) >= value ? 1 : 0;
}

// NOLINTBEGIN(bugprone-macro-parentheses): `Word` is a type
#define HOST_GPU_LATER(function, Word, method)       \
  void function(Word* address, Word value, int pe) { \
    const auto word = word_on(pe, address);          \
    pending.back().emplace_back([=] {                \
      land_writes_on(pe);                            \
      word.method(value);                            \
    });                                              \
  }
#define HOST_GPU_NOW(function, Word, method) \
  Word function(Word* address, Word value, int pe) { return word_on(pe, address).method(value); }
#define HOST_GPU_ELEMENTS(name, Word)             \
  HOST_GPU_LATER(nvshmem_##name##_p, Word, store) \
  Word nvshmem_##name##_g(const Word* address, int pe) { return word_on(pe, address); }
#define HOST_GPU_WORDS(name, Word)                                                              \
  HOST_GPU_ELEMENTS(name, Word)                                                                 \
  HOST_GPU_LATER(nvshmem_##name##_atomic_add, Word, fetch_add)                                  \
  HOST_GPU_LATER(nvshmem_##name##_atomic_set, Word, store)                                      \
  HOST_GPU_NOW(nvshmem_##name##_atomic_fetch_add, Word, fetch_add)                              \
  HOST_GPU_NOW(nvshmem_##name##_atomic_fetch_and, Word, fetch_and)                              \
  HOST_GPU_NOW(nvshmem_##name##_atomic_fetch_or, Word, fetch_or)                                \
  HOST_GPU_NOW(nvshmem_##name##_atomic_fetch_xor, Word, fetch_xor)                              \
  HOST_GPU_NOW(nvshmem_##name##_atomic_swap, Word, exchange)                                    \
  Word nvshmem_##name##_atomic_compare_swap(Word* address, Word expected, Word value, int pe) { \
    word_on(pe, address).compare_exchange_strong(expected, value);                              \
    return expected;                                                                            \
  }
// NOLINTEND(bugprone-macro-parentheses)

HOST_GPU_ELEMENTS(uchar, unsigned char)
HOST_GPU_ELEMENTS(ushort, unsigned short)
HOST_GPU_WORDS(uint, unsigned)
HOST_GPU_WORDS(ulonglong, unsigned long long)

}  // extern "C"
#pragma GCC visibility pop

}  // namespace host_gpu::nvshmem
