#include "machine/global_memory.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "machine/fault.h"

namespace host_gpu::global_memory {
namespace {

constexpr std::size_t kAlignment = 256;
constexpr std::size_t kMaxPoisonedBytes = 1 << 22;

struct Range {
  std::uintptr_t start = 0;
  std::size_t bytes = 0;

  [[nodiscard]] bool holds(const void* address, std::size_t size) const {
    const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(address) - start;
    return offset < bytes && size <= bytes - offset;
  }
};

std::mutex mutex;
auto& allocations = *new std::map<std::uintptr_t, std::size_t>;
std::atomic<unsigned> releases;

/// The last allocation that starts at or before `address`, or an empty range.
Range nearest(const void* address) {
  const std::lock_guard lock(mutex);
  auto after = allocations.upper_bound(reinterpret_cast<std::uintptr_t>(address));
  if (after == allocations.begin()) return {};
  --after;
  return {after->first, after->second};
}

}  // namespace

void* allocate(std::size_t bytes) {
  void* address = nullptr;
  if (posix_memalign(&address, kAlignment, bytes) != 0) return nullptr;
  std::memset(address, 0xff, std::min(bytes, kMaxPoisonedBytes));
  const std::lock_guard lock(mutex);
  allocations[reinterpret_cast<std::uintptr_t>(address)] = bytes;
  return address;
}

bool release(void* address) {
  const std::lock_guard lock(mutex);
  if (allocations.erase(reinterpret_cast<std::uintptr_t>(address)) == 0) return false;
  ++releases;
  std::free(address);
  return true;
}

bool contains(const void* address, std::size_t bytes) {
  return nearest(address).holds(address, bytes);
}

void check(const char* access, const void* address, std::size_t bytes) {
  static std::array<Range, 8> recent;
  static unsigned oldest = 0;
  static unsigned releases_seen = 0;
  if (releases != releases_seen) {
    releases_seen = releases;
    recent = {};
  }
  for (const Range& range : recent) {
    if (range.holds(address, bytes)) return;
  }
  const Range range = nearest(address);
  if (!range.holds(address, bytes)) {
    fault(
        text("%s of %zu bytes at %p is outside global memory: offset %zu from an allocation of "
             "%zu bytes",
             access, bytes, address, reinterpret_cast<std::uintptr_t>(address) - range.start,
             range.bytes));
  }
  recent[oldest++ % recent.size()] = range;
}

}  // namespace host_gpu::global_memory
