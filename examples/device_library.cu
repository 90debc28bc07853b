// Hand-written CUDA on Tilewire's device library: a ring all-gather made of puts, signals and
// waits, and a low-latency all-reduce. It needs the headers and nothing else of Tilewire.
//
//   nvcc -std=c++20 -arch=sm_90a -Iinclude examples/device_library.cu -o device_library
//
// The PEs are streams of one GPU, each with a `Heap` of its own. With a GPU each, the heaps would
// be mapped by peer access and the fabric would be `Fabric::peers`; the kernel would not change.

#include "tilewire/device/communication.cuh"

namespace tw = tilewire::device;

constexpr int kPes = 4;
constexpr int kThreads = 256;
constexpr int kEach = 4;  // a thread's floats, which make the 16 bytes that travel together
constexpr int kLength = kThreads * kEach;
constexpr tw::Fabric kFabric = tw::Fabric::one_gpu;

/// The symmetric memory: every PE has a copy, which starts as zeros.
struct Heap {
  alignas(128) char scratch[tw::slot_bytes(kPes)];  // the collectives' own
  float rows[kPes][kLength];                        // at first, only this PE's is filled
  float sum[kLength];
  tw::u32 arrivals;
  tw::u32 failure_claim;
};

/// What a PE knows of itself and of the others.
struct Pe {
  tw::World world;
  tw::Team<kPes> team;
  tw::Pointer<Heap, kPes> heap;
};

__global__ void gather_and_sum(const __grid_constant__ Pe pe) {
  using Block = tw::Group<kThreads>;
  constexpr tw::Scope kScope = tw::scope_of(kFabric);
  const tw::Caller<kThreads> caller(pe.world);
  const int me = pe.world.my_pe;
  Heap& mine = *pe.heap.local;
  Heap& right = *pe.heap.on((me + 1) % kPes);

  // Each step passes on the row that the one before brought.
  for (tw::u32 step = 0; step < kPes - 1; ++step) {
    const int row = (me + kPes - step) % kPes;
    tw::put_signal<Block, true, kScope>(right.rows[row], mine.rows[row], kLength, &right.arrivals,
                                        1U);
    if (Block::thread() < tw::Warp::kSize)
      tw::wait<tw::Compare::ge, kScope, tw::Warp>(caller.at(__LINE__), &mine.arrivals, step + 1);
    Block::sync();
  }

  // The all-reduce goes from registers to registers. Its flags travel inside the data.
  const int first = Block::thread() * kEach;
  float terms[kEach];
  float sums[kEach];
  for (int i = 0; i < kEach; ++i) terms[i] = mine.rows[me][first + i];
  tw::Collectives<Block, kFabric> collectives;
  collectives.claim(caller.at(__LINE__), pe.team, /*block=*/0, /*blocks=*/1);
  collectives.all_reduce<tw::Reduction::sum, kLength>(caller.at(__LINE__), pe.team, sums, terms);
  collectives.release(caller.at(__LINE__), pe.team);
  for (int i = 0; i < kEach; ++i) mine.sum[first + i] = sums[i];
}

// ---- The host

#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

namespace {

constexpr tw::u64 kTimeoutNs = 5'000'000'000;

/// In mapped host memory, where kernels say what went wrong.
struct Status {
  alignas(8) tw::u32 dead[2];
  tw::Failure failures[kPes];
};

void check(cudaError_t result) {
  if (result == cudaSuccess) return;
  std::fprintf(stderr, "CUDA failed: %s\n", cudaGetErrorString(result));
  std::exit(2);
}

Pe describe(int me, Heap* heaps, Status* status) {
  tw::Copies<kPes> copies;
  for (int pe = 0; pe < kPes; ++pe) copies.offsets[pe] = (pe - me) * tw::i64{sizeof(Heap)};
  const tw::World world{.my_pe = me,
                        .kernel = 0,
                        .timeout_ns = kTimeoutNs,
                        .dead = status->dead,
                        .failure = &status->failures[me],
                        .failure_claim = &heaps[me].failure_claim};
  const tw::Membership membership{
      .rank = me, .start = 0, .stride = 1, .number = 0, .slots = 1, .scratch = heaps[me].scratch};
  return {world, {membership, copies}, {&heaps[me], copies}};
}

/// Runs the PEs on copies of `heaps`, and copies those back.
void run(std::vector<Heap>& heaps, Status* status) {
  constexpr std::size_t kBytes = kPes * sizeof(Heap);
  Heap* on_gpu = nullptr;
  cudaStream_t streams[kPes];
  check(cudaMalloc(&on_gpu, kBytes));
  check(cudaMemcpy(on_gpu, heaps.data(), kBytes, cudaMemcpyHostToDevice));
  for (cudaStream_t& stream : streams)
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  check(cudaDeviceSynchronize());

  // From the first launch to the last, nothing may wait for the GPU: the PEs wait for each other.
  for (int pe = 0; pe < kPes; ++pe) {
    gather_and_sum<<<1, kThreads, tw::kReservedSharedBytes, streams[pe]>>>(
        describe(pe, on_gpu, status));
    check(cudaGetLastError());
  }

  check(cudaDeviceSynchronize());
  check(cudaMemcpy(heaps.data(), on_gpu, kBytes, cudaMemcpyDeviceToHost));
  for (cudaStream_t stream : streams) check(cudaStreamDestroy(stream));
  check(cudaFree(on_gpu));
}

/// The all-reduce adds in the order of the PEs, so even its bits can be predicted.
bool is_right(const Heap& result, const std::vector<Heap>& inputs) {
  for (int i = 0; i < kLength; ++i) {
    float sum = 0;
    for (int pe = 0; pe < kPes; ++pe) {
      if (result.rows[pe][i] != inputs[pe].rows[pe][i]) return false;
      sum += inputs[pe].rows[pe][i];
    }
    if (result.sum[i] != sum) return false;
  }
  return true;
}

}  // namespace

int main() {
  std::vector<Heap> inputs(kPes);
  std::mt19937 random;
  std::normal_distribution<float> noise;
  for (int pe = 0; pe < kPes; ++pe) {
    for (float& value : inputs[pe].rows[pe]) value = noise(random);
  }

  Status* status = nullptr;
  check(cudaHostAlloc(&status, sizeof(Status), cudaHostAllocMapped));
  *status = {};
  std::vector<Heap> results = inputs;
  run(results, status);

  int wrong = 0;
  for (int pe = 0; pe < kPes; ++pe) {
    const tw::Failure& failure = status->failures[pe];
    if (failure.kind != tw::FailureKind::none) {
      std::printf("PE %d failed at line %u, with FailureKind %u\n", pe, failure.site,
                  static_cast<unsigned>(failure.kind));
    }
    const bool right = status->dead[0] == 0 && is_right(results[pe], inputs);
    std::printf("PE %d is %s\n", pe, right ? "right" : "wrong");
    wrong += !right;
  }
  check(cudaFreeHost(status));
  return wrong != 0;
}
