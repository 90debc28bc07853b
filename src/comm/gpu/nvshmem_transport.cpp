#include "comm/gpu/nvshmem_transport.h"

#include <strings.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "driver/library.h"
#include "driver/nvshmem.h"
#include "driver/search.h"
#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire::comm {
namespace {

using driver::nvshmem;

constexpr const char* kTransport = "NVSHMEM_REMOTE_TRANSPORT";

/// NVSHMEM reads a switch by its first letter.
bool is_on(const char* variable) {
  const char* text = std::getenv(variable);
  return text && *text && !std::strchr("0nNfF", *text);
}

/// From 3.9 on, with a driver for CUDA 13.3, NVSHMEM maps a GPU's memory by itself.
bool has_own_cpu_mapping() {
  constexpr int kOldestDriver = 13030;
  int major = 0;
  int minor = 0;
  int patch = 0;
  int cuda = 0;
  nvshmem().get_version(&major, &minor, &patch);
  driver::cuda().version(&cuda);
  return std::pair(major, minor) >= std::pair(3, 9) && cuda >= kOldestDriver;
}

/// It needs both its library and its kernel module.
bool has_gdrcopy() {
  void* library = driver::open_library("libgdrapi.so.2");
  if (!library) return false;
  const auto open = reinterpret_cast<void* (*)()>(dlsym(library, "gdr_open"));
  const auto close = reinterpret_cast<int (*)(void*)>(dlsym(library, "gdr_close"));
  void* session = open && close ? open() : nullptr;
  if (session) close(session);
  return session != nullptr;
}

/// The transport `ibrc` has the owner's CPU run atomics, on a mapping that GDRCopy makes.
bool uses_ibrc_without_atomics() {
  const bool is_gpu_initiated =
      !nvshmem().device_library.empty() && is_on("NVSHMEM_IB_ENABLE_IBGDA");
  if (is_gpu_initiated || !is_set_to(kTransport, "ibrc", true)) return false;
  return is_on("NVSHMEM_DISABLE_GDRCOPY") || !(has_own_cpu_mapping() || has_gdrcopy());
}

}  // namespace

bool is_set_to(const char* variable, const char* value, bool by_default) {
  const char* text = std::getenv(variable);
  return text && *text ? strcasecmp(text, value) == 0 : by_default;
}

void choose_network_transport(const Team& everyone, const std::string& call) {
  const std::vector<std::string> lacks =
      everyone.run_collective(call, [] { return uses_ibrc_without_atomics() ? "atomics" : ""; });
  if (std::ranges::count(lacks, "atomics") > 0) setenv(kTransport, "ibdevx", /*overwrite=*/0);
}

void require_network_transport() {
  if (nvshmem().device_library.empty() && is_set_to(kTransport, "none", false)) {
    throw Error(ErrorKind::comm,
                format("NVSHMEM {} ships no LTO-IR, so kernels need its proxy thread: unset "
                       "NVSHMEM_REMOTE_TRANSPORT, or install NVSHMEM 3.9 or later",
                       nvshmem().version));
  }
  if (uses_ibrc_without_atomics()) {
    throw Error(ErrorKind::comm,
                "NVSHMEM's transport ibrc has no atomics without GDRCopy: install that, or set "
                "NVSHMEM_REMOTE_TRANSPORT=ibdevx");
  }
}

}  // namespace tilewire::comm
