#include "comm/gpu/nvshmem_allocator.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "comm/gpu/nvshmem_job.h"
#include "comm/gpu/nvshmem_staging.h"
#include "comm/gpu/nvshmem_transport.h"
#include "comm/heap/range_pool.h"
#include "comm/world.h"
#include "driver/nvshmem.h"
#include "support/format.h"
#include "support/packing.h"

namespace tilewire::comm {
namespace {

using driver::nvshmem;

constexpr std::size_t kAlignment = 256;
constexpr std::size_t kLeastArenaBytes = 256 << 20;

/// What the process has taken from NVSHMEM. Every PE has taken the same.
struct ProcessHeap {
  /// Other memory is named by its distance from here.
  std::byte* staging = nullptr;
  std::vector<std::shared_ptr<RangePool>> arenas;
  bool is_lost = false;
};

ProcessHeap& process_heap() {
  static ProcessHeap& instance = *new ProcessHeap;  // an array may outlast `main`
  return instance;
}

std::size_t aligned(std::size_t bytes) {
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

/// NVSHMEM's heap does not survive a growth that fails, and its other PEs would wait for ever.
void require_free_memory(std::size_t bytes) {
  constexpr std::size_t kGrowthBytes = 512 << 20;
  if (std::getenv("NVSHMEM_DISABLE_CUDA_VMM")) return;  // It has its memory already.
  std::size_t free = 0;
  std::size_t total = 0;
  driver::cuda().memory_info(&free, &total);
  if (bytes <= free / kGrowthBytes * kGrowthBytes) return;
  throw Error(
      ErrorKind::out_of_memory,
      format("NVSHMEM's heap must grow by {} bytes, in steps of 512 MiB, and the GPU has {} free",
             bytes, free));
}

/// Collective, among all.
std::byte* take_from_nvshmem(const Team& everyone, const driver::Gpu& gpu, const std::string& call,
                             std::size_t bytes) {
  const driver::OutsideCapture scope(gpu);
  // NVSHMEM does not check that the sizes agree, nor that all have come.
  for (const std::string& size : everyone.run_collective(call, [&] {
         require_free_memory(bytes);
         return pack(bytes);
       })) {
    bytes = std::max(bytes, unpack<std::size_t>(size));
  }
  if (void* memory = nvshmem().allocate(bytes)) return static_cast<std::byte*>(memory);
  process_heap().is_lost = true;
  const Error error(
      ErrorKind::out_of_memory,
      format("PE {}: {}: NVSHMEM could not allocate {} bytes, and its heap is lost; "
             "raise NVSHMEM_MAX_MEMORY_PER_GPU, or without VMM NVSHMEM_SYMMETRIC_SIZE",
             everyone.pe, call, bytes));
  everyone.world->fail(everyone.pe, std::make_exception_ptr(error));
  throw Error(error);
}

void add_arena(const Team& everyone, const driver::Gpu& gpu, const std::string& call,
               std::size_t bytes) {
  const std::shared_ptr<std::byte> memory(std::shared_ptr<void>(),
                                          take_from_nvshmem(everyone, gpu, call, bytes));
  process_heap().arenas.push_back(std::make_shared<RangePool>(memory, bytes));
}

std::string handle_of(const std::byte* address) {
  return pack(distance(process_heap().staging, address));
}

}  // namespace

NvshmemAllocator::NvshmemAllocator(const Team& everyone, driver::Gpu& gpu, driver::Stream stream,
                                   bool maps_peers, std::size_t team_bytes)
    : GpuAllocator(gpu), numbers_(join_nvshmem(everyone, gpu)) {
  const std::string call = "the start of NVSHMEM's heap";
  ProcessHeap& held = process_heap();
  if (held.is_lost) throw Error(ErrorKind::comm, "NVSHMEM lost its heap in an earlier world");
  if (!held.staging) held.staging = take_from_nvshmem(everyone, gpu, call, NvshmemStaging::kBytes);
  if (held.arenas.empty()) add_arena(everyone, gpu, call, aligned(team_bytes));
  const std::vector<std::string> needs = everyone.run_collective(call, [&] {
    int near = 0;
    for (int pe = 0; pe < everyone.size; ++pe) {
      const bool is_near = nvshmem().address_on(held.staging, numbers_[pe]) != nullptr;
      if (!is_near) require_network_transport();
      near += is_near ? 1 : 0;
      is_mapped_.push_back(pe == everyone.pe || (maps_peers && is_near));
    }
    return near > 1 && near < everyone.size && !orders_nic_writes_for_peers(gpu) ? "flushes" : "";
  });
  network_ = NvshmemStaging::prepare(held.staging, numbers_[everyone.pe],
                                     std::ranges::count(needs, "flushes") > 0, stream);
}

void NvshmemAllocator::reserve(const Team& team, const std::string& call, std::size_t bytes) {
  const auto& arenas = process_heap().arenas;
  bytes = aligned(bytes);
  reserved_ = nullptr;
  if (team.size < std::ssize(numbers_)) {
    reserved_ = arenas.front()->take(bytes);
    return;
  }
  for (std::size_t i = 1; i < arenas.size() && !reserved_; ++i) reserved_ = arenas[i]->take(bytes);
  const std::vector<std::string> needs =
      team.run_collective(call, [&] { return reserved_ ? "" : "more"; });
  if (std::ranges::count(needs, "more") == 0) return;
  add_arena(team, gpu(), call, std::max(bytes, kLeastArenaBytes));
  if (!reserved_) reserved_ = arenas.back()->take(bytes);
}

ExportedMemory NvshmemAllocator::allocate(std::size_t bytes) {
  if (!reserved_) {
    throw Error(ErrorKind::out_of_memory,
                format("the teams' share of NVSHMEM's heap has no room for {} bytes; raise "
                       "TILEWIRE_TEAM_HEAP_BYTES, or allocate among all PEs",
                       bytes));
  }
  std::string handle = handle_of(reserved_.get());
  return {std::exchange(reserved_, nullptr), std::move(handle)};
}

Copies NvshmemAllocator::map(const Team& team, const ExportedMemory& /*mine*/,
                             const std::vector<std::string>& handles, std::size_t /*bytes*/) {
  Copies copies;
  for (int rank = 0; rank < team.size; ++rank) {
    const int pe = team.members()[rank];
    const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(process_heap().staging) +
                                   unpack<std::int64_t>(handles[rank]) +
                                   device::network_tag(numbers_[pe], is_mapped_[pe]);
    copies.emplace_back(std::shared_ptr<void>(), reinterpret_cast<std::byte*>(address));
  }
  return copies;
}

Copies NvshmemAllocator::map_remote_buffers(const Team& team, const std::string& call,
                                            Extent mine) {
  const std::vector<std::string> handles = team.run_collective(call, [&] {
    if (nvshmem().address_on(mine.start, network_.my_pe)) return handle_of(mine.start);
    throw Error(ErrorKind::comm,
                "the PEs talk through NVSHMEM, and the buffer is outside its heap; allocate the "
                "array with world.empty or nvshmem_malloc");
  });
  return map(team, {}, handles, mine.bytes);
}

std::string NvshmemAllocator::memory_domain() const {
  return format("the neighbours of PE {}",
                std::ranges::find(is_mapped_, true) - is_mapped_.begin());
}

}  // namespace tilewire::comm
