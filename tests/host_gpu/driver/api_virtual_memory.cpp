// libcuda's virtual memory and multicast objects. Each handle is a memory file, so that other
// processes can map it too.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <set>

#include "driver/api.h"
#include "driver/graph.h"
#include "machine/global_memory.h"
#include "support/descriptor.h"

namespace tilewire::driver {

using host_gpu::kInvalidValue;
using host_gpu::refuse;
using host_gpu::Scheduler;
using host_gpu::text;
namespace memory = host_gpu::global_memory;

namespace {

constexpr std::size_t kGranularity = 2 << 20;
constexpr std::size_t kMulticastGranularity = 4 << 20;
constexpr std::size_t kDeviceBytes = std::size_t{80} << 30;
constexpr std::size_t kPoisonedBytes = 1 << 16;
constexpr std::size_t kHeaderBytes = 4096;
constexpr int kNotFound = 500;
constexpr int kNotPermitted = 800;
constexpr int kNotSupported = 801;

/// How any process of the machine opens a file that one of them holds. It is a fabric handle too.
struct Name {
  int process = 0;
  int number = 0;

  [[nodiscard]] Descriptor open() const {
    return Descriptor(::open(text("/proc/%d/fd/%d", process, number).c_str(), O_RDWR | O_CLOEXEC));
  }
};

/// The first page of a handle's file. The memory follows it.
struct Header {
  std::size_t bytes;
  HandleType shared_by;  // a set of bits
  int device;
  unsigned multicast_devices;  // zero for memory
  std::atomic<unsigned> added;
  std::atomic<unsigned> added_mask;
  Name bound[host_gpu::kMaxDevices];
};

std::byte* map_file(const Descriptor& file, std::size_t offset, std::size_t bytes,
                    void* at = nullptr) {
  void* address = mmap(at, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | (at ? MAP_FIXED : 0),
                       file.get(), static_cast<off_t>(offset));
  return address == MAP_FAILED ? nullptr : static_cast<std::byte*>(address);
}

struct File {
  explicit File(Descriptor opened)
      : descriptor(std::move(opened)),
        header(reinterpret_cast<Header*>(map_file(descriptor, 0, kHeaderBytes))) {}
  ~File() { munmap(header, kHeaderBytes); }

  [[nodiscard]] Name name() const { return {getpid(), descriptor.get()}; }

  Descriptor descriptor;
  Header* header;
  std::map<int, std::shared_ptr<File>> bound;  // by device: what this process has bound to it
};

struct Mapping {
  std::shared_ptr<File> file;
  std::vector<std::byte*> copies;
  std::set<int> granted;

  [[nodiscard]] std::size_t bytes() const { return file->header->bytes; }
};

std::mutex mutex;
auto& handles = *new std::map<MemoryHandle, std::shared_ptr<File>>;
auto& reservations = *new std::map<std::byte*, std::size_t>;
auto& mappings = *new std::map<std::byte*, Mapping>;

bool includes(HandleType types, HandleType type) {
  return (static_cast<int>(types) & static_cast<int>(type)) != 0;
}

std::byte* as_bytes(void* address) { return static_cast<std::byte*>(address); }
std::size_t size_of(std::size_t reserved) { return reserved; }
std::size_t size_of(const Mapping& mapping) { return mapping.bytes(); }

/// These need the lock. The reservation or mapping that holds `address`; null if there is none.
template <class Ranges>
typename Ranges::value_type* holder_of(Ranges& ranges, void* address) {
  const auto after = ranges.upper_bound(as_bytes(address));
  if (after == ranges.begin()) return nullptr;
  auto& range = *std::prev(after);
  return address < range.first + size_of(range.second) ? &range : nullptr;
}

bool is_any_mapped(std::byte* start, std::size_t bytes) {
  return holder_of(mappings, start) ||
         mappings.lower_bound(start) != mappings.lower_bound(start + bytes);
}

/// Tells the machine anew what is mapped in the reservation around `address`. Like mappings in a
/// row become one region, since an access may cross from one to the next.
void note_mappings_around(void* address) {
  const auto [reserved, reserved_bytes] = *holder_of(reservations, address);
  const auto end = mappings.lower_bound(reserved + reserved_bytes);
  for (auto next = mappings.lower_bound(reserved); next != end;) {
    const auto& [start, first] = *next;
    std::size_t bytes = 0;
    for (; next != end && next->first == start + bytes && next->second.granted == first.granted;
         ++next) {
      memory::remove_mapping(next->first);
      bytes += next->second.bytes();
    }
    memory::add_mapping(start, bytes, first.file->header->device, first.copies);
    for (const int device : first.granted) memory::grant_access(start, device);
  }
}

/// These take the lock.
int give_handle(MemoryHandle* handle, std::shared_ptr<File> file) {
  static MemoryHandle last = 0;
  const std::lock_guard lock(mutex);
  handles[*handle = ++last] = std::move(file);
  return kSuccess;
}

std::shared_ptr<File> file_of(MemoryHandle handle) {
  const std::lock_guard lock(mutex);
  const auto found = handles.find(handle);
  return found == handles.end() ? nullptr : found->second;
}

int no_such_handle() { return refuse(kInvalidValue, "this is not a handle of the right kind"); }

int create(MemoryHandle* handle, std::size_t bytes, HandleType shared_by, int device,
           unsigned multicast_devices) {
  if (bytes == 0 || bytes % kGranularity != 0) {
    return refuse(kInvalidValue, text("%zu bytes are no multiple of the granularity", bytes));
  }
  if (includes(shared_by, HandleType::fabric) && !host_gpu::has_fabric()) {
    return refuse(kNotPermitted, "there is no IMEX channel");
  }
  Descriptor file(memfd_create("emulated GPU memory", MFD_CLOEXEC));
  if (bytes > kDeviceBytes || !file ||
      ftruncate(file.get(), static_cast<off_t>(kHeaderBytes + bytes)) != 0) {
    return refuse(kOutOfMemory, "out of memory");
  }
  const std::string poison(kPoisonedBytes, '\xff');
  std::ignore = pwrite(file.get(), poison.data(), poison.size(), kHeaderBytes);
  auto created = std::make_shared<File>(std::move(file));
  new (created->header) Header{bytes, shared_by, device, multicast_devices};
  return give_handle(handle, std::move(created));
}

/// Maps what each device has bound to a multicast object. Empty unless all have.
std::vector<std::byte*> map_copies(const Header& object) {
  std::vector<Descriptor> files;
  for (const Name& name : object.bound) {
    if (Descriptor file = name.open()) files.push_back(std::move(file));
  }
  if (files.size() != object.multicast_devices) return {};
  std::vector<std::byte*> copies;
  for (const Descriptor& file : files) {
    copies.push_back(map_file(file, kHeaderBytes, object.bytes));
    memory::add_mapping(copies.back(), object.bytes, memory::kHost);
  }
  return copies;
}

}  // namespace

int cuMemGetInfo_v2(std::size_t* free, std::size_t* total) {
  HOST_GPU_NEEDS_CONTEXT();
  *total = kDeviceBytes;
  *free = kDeviceBytes - memory::bytes_in_use(host_gpu::current_device().ordinal);
  return kSuccess;
}

int cuMemGetAllocationGranularity(std::size_t* bytes, const MemoryProperties*, Granularity) {
  *bytes = kGranularity;
  return kSuccess;
}

int cuMemCreate(MemoryHandle* handle, std::size_t bytes, const MemoryProperties* properties,
                unsigned long long) {
  if (const int result = host_gpu::check_no_capture_minds("cuMemCreate")) return result;
  if (const int result = host_gpu::check_device(properties->location.device)) return result;
  return create(handle, bytes, properties->shared_by, properties->location.device, 0);
}

int cuMemRelease(MemoryHandle handle) {
  const std::lock_guard lock(mutex);
  return handles.erase(handle) > 0 ? kSuccess : no_such_handle();
}

int cuMemRetainAllocationHandle(MemoryHandle* handle, void* address) {
  std::unique_lock lock(mutex);
  const auto* mapping = holder_of(mappings, address);
  if (!mapping) return refuse(kInvalidValue, "nothing is mapped here");
  std::shared_ptr<File> file = mapping->second.file;
  lock.unlock();
  return give_handle(handle, std::move(file));
}

int cuMemGetAllocationPropertiesFromHandle(MemoryProperties* properties, MemoryHandle handle) {
  const std::shared_ptr<File> file = file_of(handle);
  if (!file || file->header->multicast_devices > 0) return no_such_handle();
  *properties = {.shared_by = file->header->shared_by,
                 .location = {.device = file->header->device}};
  return kSuccess;
}

int cuMemGetAddressRange_v2(void** start, std::size_t* bytes, void* address) {
  HOST_GPU_NEEDS_CONTEXT();
  const std::lock_guard lock(mutex);
  const auto* mapping = holder_of(mappings, address);
  if (!mapping) return refuse(kNotFound, "the emulator gives the range of mappings only");
  *start = mapping->first;
  *bytes = mapping->second.bytes();
  return kSuccess;
}

int cuMemExportToShareableHandle(void* exported, MemoryHandle handle, HandleType type,
                                 unsigned long long) {
  const std::shared_ptr<File> file = file_of(handle);
  if (!file) return no_such_handle();
  if (!includes(file->header->shared_by, type)) {
    return refuse(kInvalidValue, "the memory was not created for this type of handle");
  }
  if (type == HandleType::descriptor) {
    *static_cast<int*>(exported) = fcntl(file->descriptor.get(), F_DUPFD_CLOEXEC, 0);
  } else {
    const Name name = file->name();
    std::memcpy(exported, &name, sizeof name);
  }
  Scheduler::instance().serialise_with_other_processes();
  return kSuccess;
}

int cuMemImportFromShareableHandle(MemoryHandle* handle, void* exported, HandleType type) {
  Name name{getpid(), static_cast<int>(reinterpret_cast<std::intptr_t>(exported))};
  if (type == HandleType::fabric) {
    if (!host_gpu::has_fabric()) return refuse(kNotPermitted, "there is no IMEX channel");
    std::memcpy(&name, exported, sizeof name);
  }
  Descriptor file = name.open();
  if (!file) return no_such_handle();
  Scheduler::instance().serialise_with_other_processes();
  return give_handle(handle, std::make_shared<File>(std::move(file)));
}

int cuMemAddressReserve(void** address, std::size_t bytes, std::size_t alignment, void*,
                        unsigned long long) {
  // The address is aligned as asked, and never by luck to more.
  alignment = std::max(alignment, kGranularity);
  const std::size_t spare = 2 * alignment;
  std::byte* const room = as_bytes(
      mmap(nullptr, bytes + spare, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  if (room == MAP_FAILED) return refuse(kOutOfMemory, "out of addresses");
  const std::size_t skipped = (alignment - reinterpret_cast<std::uintptr_t>(room)) % spare;
  munmap(room, skipped);
  munmap(room + skipped + bytes, spare - skipped);
  *address = room + skipped;
  const std::lock_guard lock(mutex);
  reservations[as_bytes(*address)] = bytes;
  return kSuccess;
}

int cuMemAddressFree(void* address, std::size_t bytes) {
  const std::lock_guard lock(mutex);
  const auto found = reservations.find(as_bytes(address));
  if (found == reservations.end() || found->second != bytes || is_any_mapped(found->first, bytes)) {
    return refuse(kInvalidValue, "this is not a whole reservation with nothing mapped in it");
  }
  reservations.erase(found);
  munmap(address, bytes);
  return kSuccess;
}

int cuMemMap(void* address, std::size_t bytes, std::size_t offset, MemoryHandle handle,
             unsigned long long) {
  Mapping mapping{file_of(handle)};
  if (!mapping.file) return no_such_handle();
  const Header& header = *mapping.file->header;
  const std::lock_guard lock(mutex);
  std::byte* start = as_bytes(address);
  const auto* reservation = holder_of(reservations, start);
  if (!reservation || start + bytes > reservation->first + reservation->second || offset != 0 ||
      bytes != header.bytes || is_any_mapped(start, bytes)) {
    return refuse(kInvalidValue, "only a whole handle can be mapped, to free reserved addresses");
  }
  if (header.multicast_devices > 0) {
    if (reinterpret_cast<std::uintptr_t>(address) % kMulticastGranularity != 0) {
      return refuse(kInvalidValue, "the address is no multiple of the multicast granularity");
    }
    mapping.copies = map_copies(header);
    if (mapping.copies.empty()) return refuse(kInvalidValue, "a device has yet to bind its memory");
  } else if (!map_file(mapping.file->descriptor, kHeaderBytes, bytes, address)) {
    return refuse(kOutOfMemory, "out of memory");
  }
  mappings[start] = std::move(mapping);
  note_mappings_around(start);
  return kSuccess;
}

int cuMemUnmap(void* address, std::size_t bytes) {
  HOST_GPU_NEEDS_CONTEXT();
  Scheduler::instance().await_all(host_gpu::current_device());  // as a card may
  const std::lock_guard lock(mutex);
  const auto unmapped = mappings.extract(as_bytes(address));
  if (!unmapped) return refuse(kInvalidValue, "nothing is mapped here");
  memory::remove_mapping(address);
  note_mappings_around(address);
  for (std::byte* copy : unmapped.mapped().copies) {
    memory::remove_mapping(copy);
    munmap(copy, bytes);
  }
  constexpr int kReserved = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
  if (mmap(address, bytes, PROT_NONE, kReserved, -1, 0) == MAP_FAILED)
    return refuse(kInvalidValue, "the addresses could not be reserved again");
  return kSuccess;
}

int cuMemSetAccess(void* address, std::size_t, const MemoryAccess* accesses, std::size_t count) {
  const std::lock_guard lock(mutex);
  const auto found = mappings.find(as_bytes(address));
  if (found == mappings.end()) return refuse(kInvalidValue, "nothing is mapped here");
  for (std::size_t i = 0; i < count; ++i) {
    const int device = accesses[i].location.device;
    if (device != found->second.file->header->device && !host_gpu::has_links()) {
      return refuse(kNotSupported, "the devices are not linked");
    }
    found->second.granted.insert(device);
  }
  note_mappings_around(address);
  return kSuccess;
}

int cuMulticastGetGranularity(std::size_t* bytes, const MulticastProperties*, Granularity) {
  *bytes = kMulticastGranularity;
  return host_gpu::has_multicast() ? kSuccess : refuse(kNotSupported, "there is no switch");
}

int cuMulticastCreate(MemoryHandle* handle, const MulticastProperties* properties) {
  if (!host_gpu::has_multicast()) return refuse(kNotSupported, "there is no switch");
  if (properties->devices < 2) return refuse(kInvalidValue, "multicast needs two devices");
  {
    const std::lock_guard lock(mutex);
    const auto in_use = std::ranges::count_if(
        mappings, [](const auto& entry) { return !entry.second.copies.empty(); });
    if (in_use >= host_gpu::setting("TILEWIRE_HOST_GPU_MULTICAST_MAPPINGS", 1024)) {
      return refuse(kOutOfMemory, "the switch has no room for another object");
    }
  }
  return create(handle, properties->bytes, static_cast<HandleType>(properties->shared_by),
                host_gpu::current_device().ordinal, properties->devices);
}

int cuMulticastAddDevice(MemoryHandle handle, int device) {
  const std::shared_ptr<File> object = file_of(handle);
  if (!object || object->header->multicast_devices == 0) return no_such_handle();
  if (const int result = host_gpu::check_device(device)) return result;
  if ((object->header->added_mask.fetch_or(1U << device) >> device & 1) != 0) {
    return refuse(kInvalidValue, "the device has been added already");
  }
  ++object->header->added;
  return kSuccess;
}

int cuMulticastBindMem(MemoryHandle handle, std::size_t offset, MemoryHandle memory_handle,
                       std::size_t memory_offset, std::size_t bytes, unsigned long long) {
  const std::shared_ptr<File> object = file_of(handle);
  const std::shared_ptr<File> bound = file_of(memory_handle);
  if (!object || !bound || object->header->multicast_devices == 0) return no_such_handle();
  Header& header = *object->header;
  const int device = bound->header->device;
  if (header.added != header.multicast_devices) {
    return refuse(kInvalidValue, "a card would block here, until every device has been added");
  }
  if ((header.added_mask >> device & 1) == 0 || bound->header->shared_by == HandleType::none) {
    return refuse(kInvalidValue, "the memory is private, or on a device that was not added");
  }
  if (offset != 0 || memory_offset != 0 || bytes != header.bytes || bytes != bound->header->bytes) {
    return refuse(kInvalidValue, "the emulator binds a whole handle to a whole object");
  }
  header.bound[device] = bound->name();
  const std::lock_guard lock(mutex);
  object->bound[device] = bound;
  return kSuccess;
}

int cuMulticastUnbind(MemoryHandle handle, int device, std::size_t, std::size_t) {
  const std::shared_ptr<File> object = file_of(handle);
  if (!object) return no_such_handle();
  const std::lock_guard lock(mutex);
  if (object->bound.erase(device) == 0) return refuse(kInvalidValue, "nothing is bound");
  object->header->bound[device] = {};
  return kSuccess;
}

}  // namespace tilewire::driver
