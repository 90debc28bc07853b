// The loops of comm_kernels.py in NVSHMEM's own calls, for one block. `out` ends as it does there.
// All take the same arguments: `source`, `inbox` and `words` lie on NVSHMEM's heap.

#include <nvshmem.h>
#include <nvshmemx.h>

namespace {

constexpr int kFloats = 1024;
constexpr int kFloatsIn1MiB = 1 << 18;

__device__ int right() { return (nvshmem_my_pe() + 1) % nvshmem_n_pes(); }

template <class Value>
__device__ void fill(float* out, Value value) {
  for (int i = threadIdx.x; i < kFloats; i += blockDim.x) out[i] = value(i);
}

// Or else the next launch could pass its check on what this one received.
__device__ float take(float* inbox, int i) {
  const float value = inbox[i];
  inbox[i] = nanf("");
  return value;
}

}  // namespace

extern "C" __global__ void barriers(float* source, float* inbox, uint64_t*, float* out,
                                    int rounds) {
  nvshmemx_float_put_block(inbox, source, kFloats, right());
  for (int round = 0; round < rounds; ++round) nvshmemx_barrier_all_block();
  fill(out, [&](int i) { return take(inbox, i); });
}

// `words` holds the flag, and how many rounds this PE has made in earlier launches.
extern "C" __global__ void signalled_puts(float* source, float* inbox, uint64_t* words, float* out,
                                          int rounds) {
  const uint64_t before = words[1];
  const int to = right();
  for (uint64_t round = before + 1; round <= before + rounds; ++round) {
    nvshmemx_float_put_signal_block(inbox, source, kFloats, words, round, NVSHMEM_SIGNAL_SET, to);
    if (threadIdx.x == 0) {
      nvshmem_signal_wait_until(words, NVSHMEM_CMP_GE, round);
      // That wait does not acquire, so the data could be stale. This is the cheapest cure.
      [[maybe_unused]] uint64_t seen;
      asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(seen) : "l"(words) : "memory");
    }
    __syncthreads();
  }
  if (threadIdx.x == 0) words[1] = before + rounds;
  fill(out, [&](int i) { return take(inbox, i) + rounds; });
}

extern "C" __global__ void all_reduces(float* source, float* inbox, uint64_t*, float* out,
                                       int rounds) {
  for (int round = 0; round < rounds; ++round) {
    nvshmemx_float_sum_reduce_block(NVSHMEM_TEAM_WORLD, inbox, source, kFloats);
  }
  fill(out, [&](int i) { return source[i] + rounds * (take(inbox, i) / nvshmem_n_pes()); });
}

// The result stays in `inbox`.
extern "C" __global__ void large_puts(float* source, float* inbox, uint64_t*, float*, int rounds) {
  for (int round = 0; round < rounds; ++round) {
    nvshmemx_float_put_block(inbox, source, kFloatsIn1MiB, right());
    if (threadIdx.x == 0) nvshmem_quiet();
    __syncthreads();
  }
  nvshmemx_barrier_all_block();
}
