// The functions of NVSHMEM's host library.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <thread>
#include <vector>

#include "driver/api.h"
#include "driver/nvshmem.h"
#include "machine/global_memory.h"
#include "machine/kernel.h"
#include "nvshmem/heap.h"
#include "support/descriptor.h"

namespace host_gpu::nvshmem {
namespace {

constexpr int kMostPes = 8;
constexpr std::size_t kHeapBytes = std::size_t{4} << 30;
constexpr std::size_t kPoisonedBytes = 1 << 20;
constexpr int kFailed = 7;
constexpr int kBootstrapped = 1;

/// It follows the heaps.
struct Header {
  std::atomic<unsigned> arrivals;
  std::array<std::array<char, 256>, kMostPes> hosts;
};

constexpr std::size_t kFileBytes = kMostPes * kHeapBytes + sizeof(Header);

std::byte* file = nullptr;
int my_pe = -1;
int n_pes = 0;
std::atomic<std::size_t> allocated = 0;
int users = 0;
bool has_ended = false;

Header& header() { return *reinterpret_cast<Header*>(file + kMostPes * kHeapBytes); }
std::byte* heap_of(int pe) { return file + pe * kHeapBytes; }

std::size_t offset_of(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) -
         reinterpret_cast<std::uintptr_t>(heap_of(my_pe));
}

/// The real one then reports success all the same, and exits at the first allocation.
bool fails_to_start() { return setting("TILEWIRE_HOST_GPU_NO_RDMA", 0) != 0; }

void barrier() {
  const unsigned all = (header().arrivals++ / n_pes + 1) * n_pes;
  while (header().arrivals < all) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

/// Team 0 is the world, and the two others that NVSHMEM predefines are the PEs of this host.
std::vector<int> members_of(int team) {
  if (team < 0 || team > 2) fault(text("NVSHMEM has no team %d", team));
  std::vector<int> members;
  for (int pe = 0; pe < n_pes; ++pe) {
    if (team == 0 || is_mapped(pe)) members.push_back(pe);
  }
  return members;
}

}  // namespace

bool is_mapped(int pe) { return header().hosts.at(pe) == header().hosts.at(my_pe); }

void* copy_on(int pe, const void* address, std::size_t bytes) {
  if (pe < 0 || pe >= n_pes) fault(text("NVSHMEM has no PE %d", pe));
  if (offset_of(address) > allocated || bytes > allocated - offset_of(address))
    fault(text("%zu bytes at %p are outside NVSHMEM's heap", bytes, address));
  return heap_of(pe) + offset_of(address);
}

using tilewire::driver::Module;
using tilewire::driver::NvshmemAttributes;
using tilewire::driver::NvshmemId;

#pragma GCC visibility push(default)
extern "C" {

#define TILEWIRE_FUNCTION(member, name, Result, parameters) Result name parameters;
#include "driver/libnvshmem.def"
#undef TILEWIRE_FUNCTION

void nvshmemx_vendor_get_version_info(int* major, int* minor, int* patch) {
  *major = 3;
  *minor = *patch = 0;
}

int nvshmemx_init_status() {
  if (has_ended) return kBootstrapped;
  if (!file) return 0;
  return fails_to_start() ? kBootstrapped : tilewire::driver::Nvshmem::kInitialised;
}

int nvshmemx_get_uniqueid(NvshmemId* id) {
  const int descriptor = memfd_create("nvshmem", MFD_CLOEXEC);
  if (ftruncate(descriptor, kFileBytes) != 0) return kFailed;
  text("/proc/%d/fd/%d", getpid(), descriptor).copy(id->content.data(), id->content.size() - 1);
  return 0;
}

int nvshmemx_set_attr_uniqueid_args(int pe, int count, const NvshmemId* id,
                                    NvshmemAttributes* attributes) {
  attributes->id = id;
  attributes->my_pe = pe;
  attributes->n_pes = count;
  return 0;
}

int nvshmemx_hostlib_init_attr(unsigned flags, NvshmemAttributes* attributes) {
  ++users;
  has_ended = false;
  if (file) return 0;
  if (flags != tilewire::driver::Nvshmem::kInitWithId || attributes->n_pes > kMostPes)
    return kFailed;
  const tilewire::Descriptor opened(open(attributes->id->content.data(), O_RDWR | O_CLOEXEC));
  void* mapping = mmap(nullptr, kFileBytes, PROT_READ | PROT_WRITE, MAP_SHARED, opened.get(), 0);
  if (mapping == MAP_FAILED) return kFailed;
  file = static_cast<std::byte*>(mapping);
  n_pes = attributes->n_pes;
  // A job that the program has started need not count as the world does, so this one does not.
  my_pe = (attributes->my_pe + 1) % n_pes;
  gethostname(header().hosts.at(my_pe).data(), header().hosts[0].size());
  barrier();
  for (int pe = 0; pe < n_pes; ++pe) {
    if (!is_mapped(pe)) continue;
    global_memory::add_mapping(heap_of(pe), kHeapBytes, current_device().ordinal);
    global_memory::grant_access(heap_of(pe), current_device().ordinal);
  }
  return 0;
}

int nvshmemx_cumodule_init(Module module) {
  if (!file) return kFailed;
  reinterpret_cast<Kernel*>(module)->knows_nvshmem = true;
  return 0;
}

int nvshmem_my_pe() { return my_pe; }
int nvshmem_n_pes() { return n_pes; }

void* nvshmem_malloc(std::size_t bytes) {
  if (fails_to_start()) _exit(kFailed);
  if (bytes > kHeapBytes - allocated) {
    allocated = 0;  // As the real one does, it loses the heap.
    return nullptr;
  }
  std::byte* memory = heap_of(my_pe) + allocated.fetch_add((bytes + 511) / 512 * 512);
  std::memset(memory, 0xff, std::min(bytes, kPoisonedBytes));
  barrier();
  return memory;
}

void* nvshmem_ptr(const void* address, int pe) {
  return offset_of(address) < allocated && is_mapped(pe) ? copy_on(pe, address, 0) : nullptr;
}

void nvshmem_barrier_all() { barrier(); }

int nvshmem_team_n_pes(int team) { return static_cast<int>(members_of(team).size()); }

int nvshmem_team_translate_pe(int team, int pe, int to_team) {
  const std::vector<int> others = members_of(to_team);
  const auto found = std::ranges::find(others, members_of(team).at(pe));
  return found == others.end() ? -1 : static_cast<int>(found - others.begin());
}

void nvshmemx_hostlib_finalize() {
  if (--users > 0) return;
  barrier();
  has_ended = true;
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace host_gpu::nvshmem
