#include "machine/global_memory.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

#include "machine/fault.h"

namespace host_gpu::global_memory {
namespace {

constexpr std::size_t kAlignment = 256;
constexpr std::size_t kMaxPoisonedBytes = 1 << 22;

struct Range {
  const std::byte* start = nullptr;
  std::size_t bytes = 0;

  [[nodiscard]] std::size_t offset_of(const void* address) const {
    return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(start);
  }
  [[nodiscard]] bool holds(const void* address, std::size_t size) const {
    return offset_of(address) < bytes && size <= bytes - offset_of(address);
  }
};

struct Region : Range {
  int owner = kHost;
  bool is_mapping = false;
  std::set<int> granted;
  std::vector<std::byte*> copies;
};

std::mutex mutex;
auto& regions = *new std::map<const void*, Region>;
auto& peers = *new std::set<std::pair<int, int>>;
std::atomic<unsigned> releases;

// These two need the lock.

/// The last region that starts at or before `address`, or an empty one.
const Region& nearest(const void* address) {
  static const Region& nothing = *new Region;
  const auto after = regions.upper_bound(address);
  return after == regions.begin() ? nothing : std::prev(after)->second;
}

bool reaches(int device, const Region& region) {
  if (region.owner == kHost) return true;
  if (region.is_mapping) return region.granted.contains(device);
  return region.owner == device || peers.contains({device, region.owner});
}

/// The region that a kernel's access lies in. It needs the lock, and opens it before a fault.
const Region& accessed(const char* access, const void* address, std::size_t bytes, bool multicast,
                       std::unique_lock<std::mutex>& lock) {
  const Region& region = nearest(address);
  std::string problem;
  if (!region.holds(address, bytes)) {
    problem = text("is outside global memory: offset %zu from an allocation of %zu bytes",
                   region.offset_of(address), region.bytes);
  } else if (!reaches(running_device, region)) {
    problem = text("is in memory that device %d has no access to", running_device);
  } else if (region.copies.empty() == multicast) {
    problem = multicast ? "is not at a multicast address" : "is at a multicast address";
  } else {
    return region;
  }
  lock.unlock();
  fault(text("%s of %zu bytes at %p %s", access, bytes, address, problem.c_str()));
}

}  // namespace

void* allocate(std::size_t bytes, int owner) {
  void* address = nullptr;
  if (posix_memalign(&address, kAlignment, bytes) != 0) return nullptr;
  std::memset(address, 0xff, std::min(bytes, kMaxPoisonedBytes));
  const std::lock_guard lock(mutex);
  regions[address] = {{static_cast<std::byte*>(address), bytes}, owner};
  return address;
}

bool release(void* address) {
  const std::lock_guard lock(mutex);
  const auto found = regions.find(address);
  if (found == regions.end() || found->second.is_mapping) return false;
  regions.erase(found);
  ++releases;
  std::free(address);
  return true;
}

bool enable_peer_access(int from, int to) {
  const std::lock_guard lock(mutex);
  return peers.emplace(from, to).second;
}

void add_mapping(void* address, std::size_t bytes, int owner, std::vector<std::byte*> copies) {
  const std::lock_guard lock(mutex);
  regions[address] = {
      {static_cast<std::byte*>(address), bytes}, owner, true, {}, std::move(copies)};
}

void remove_mapping(void* address) {
  const std::lock_guard lock(mutex);
  regions.erase(address);
  ++releases;
}

void grant_access(void* mapping, int device) {
  const std::lock_guard lock(mutex);
  regions.at(mapping).granted.insert(device);
}

bool contains(const void* address, std::size_t bytes) {
  const std::lock_guard lock(mutex);
  return nearest(address).holds(address, bytes);
}

std::optional<int> owner_of(const void* address) {
  const std::lock_guard lock(mutex);
  const Region& region = nearest(address);
  return region.holds(address, 1) ? std::optional(region.owner) : std::nullopt;
}

bool is_reached(const void* address, int device) {
  const std::lock_guard lock(mutex);
  const Region& region = nearest(address);
  return region.holds(address, 1) && reaches(device, region);
}

std::size_t bytes_in_use(int device) {
  const std::lock_guard lock(mutex);
  std::size_t bytes = 0;
  for (const auto& [start, region] : regions) bytes += region.owner == device ? region.bytes : 0;
  return bytes;
}

void check(const char* access, const void* address, std::size_t bytes) {
  static std::array<Range, 8> recent;
  static unsigned oldest = 0;
  static std::pair<unsigned, int> valid_for;
  if (const std::pair<unsigned, int> now{releases, running_device}; now != valid_for) {
    valid_for = now;
    recent = {};
  }
  for (const Range& range : recent) {
    if (range.holds(address, bytes)) return;
  }
  std::unique_lock lock(mutex);
  const Range& range = accessed(access, address, bytes, false, lock);
  recent[oldest++ % recent.size()] = range;
}

std::vector<void*> multicast_copies(const void* address, std::size_t bytes) {
  std::unique_lock lock(mutex);
  const Region& region = accessed("a multimem access", address, bytes, true, lock);
  std::vector<void*> copies;
  for (std::byte* copy : region.copies) copies.push_back(copy + region.offset_of(address));
  return copies;
}

}  // namespace host_gpu::global_memory
