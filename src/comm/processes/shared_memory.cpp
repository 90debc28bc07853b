#include "comm/processes/shared_memory.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>

#include <cerrno>
#include <cstring>

#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire::comm {
namespace {

[[noreturn]] void refuse(const char* action, std::size_t bytes, int reason) {
  throw Error(ErrorKind::out_of_memory, format("cannot {} {} bytes of shared memory: {}", action,
                                               bytes, std::strerror(reason)));
}

/// The kernel grants a file of any size, and would kill the process that fills it.
bool could_ever_fit(std::size_t bytes) {
  struct sysinfo machine {};
  return sysinfo(&machine) != 0 || bytes / machine.mem_unit <= machine.totalram + machine.totalswap;
}

}  // namespace

Descriptor make_shared_memory(std::size_t bytes) {
  if (!could_ever_fit(bytes)) refuse("allocate", bytes, ENOMEM);
  Descriptor memory(memfd_create("tilewire", MFD_CLOEXEC));
  if (!memory || fchmod(memory.get(), S_IRUSR | S_IWUSR) != 0 ||
      ftruncate(memory.get(), static_cast<off_t>(bytes)) != 0) {
    refuse("allocate", bytes, errno);
  }
  return memory;
}

std::shared_ptr<std::byte> map_shared_memory(const Descriptor& memory, std::size_t bytes) {
  // The kernel drops a descriptor that is sent to a process with no room for another.
  if (!memory) refuse("map", bytes, EMFILE);
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  if (address == MAP_FAILED) refuse("map", bytes, errno);
  madvise(address, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(address), [bytes](std::byte* start) { munmap(start, bytes); }};
}

}  // namespace tilewire::comm
