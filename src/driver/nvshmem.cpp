#include "driver/nvshmem.h"

#include <atomic>
#include <cstdlib>

#include "driver/linker.h"
#include "driver/search.h"
#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire::driver {
namespace {

constexpr const char* kHostLibrary = "libnvshmem_host.so.3";

[[noreturn]] void fail(const std::string& message) { throw Error(ErrorKind::runtime, message); }

void* named_or_loaded() {
  if (void* chosen = open_chosen("TILEWIRE_LIBNVSHMEM")) return chosen;
  // A second copy beside PyTorch's would have a heap and a job of its own.
  return dlopen(kHostLibrary, RTLD_NOW | RTLD_NOLOAD);
}

void* find_nvshmem() {
  if (void* found = named_or_loaded()) return found;
  Folders homes = wheel_homes("nvshmem");
  if (const char* home = std::getenv("NVSHMEM_HOME"); home && *home)
    homes.emplace(homes.begin(), home);
  if (void* found = open_first(homes, kHostLibrary)) return found;
  fail(format("NVSHMEM was not found: run `pip install '{}'`, or set NVSHMEM_HOME",
              nvshmem_extra()));
}

Nvshmem load_nvshmem() {
  void* library = find_nvshmem();
  Nvshmem table;
  const auto find = [&]<class Function>(Function& function, const char* symbol) {
    function = reinterpret_cast<Function>(dlsym(library, symbol));
    if (!function) fail(format("The NVSHMEM in use has no {}: install 3.4 or later", symbol));
  };
#define TILEWIRE_FUNCTION(member, symbol, Result, parameters) find(table.member, #symbol);
#include "driver/libnvshmem.def"
#undef TILEWIRE_FUNCTION
  std::array<int, 3> parts{};
  table.get_version(parts.data(), &parts[1], &parts[2]);
  table.version = join(parts, ".");
  table.path = path_of(reinterpret_cast<void*>(table.init));
  const auto lto_ir = table.path.parent_path() / "libnvshmem_device.ltoir.fatbin";
  std::error_code ignored;
  if (std::filesystem::exists(lto_ir, ignored)) table.device_library = lto_ir;
  table.device_transport =
      static_cast<const DeviceTransport*>(dlsym(library, "nvshmem_selected_device_transport"));
  return table;
}

}  // namespace

const Nvshmem& nvshmem() {
  // A compile may outlast `main`, so it is never destroyed.
  static const Nvshmem& table = *new Nvshmem(load_nvshmem());
  return table;
}

bool is_nvshmem_running() {
  static std::atomic<bool> is_loaded = false;
  if (!is_loaded) is_loaded = named_or_loaded() != nullptr;
  return is_loaded && nvshmem().status() >= Nvshmem::kInitialised;
}

}  // namespace tilewire::driver
