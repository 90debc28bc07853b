#include "driver/nvml.h"

#include "driver/library.h"
#include "driver/search.h"
#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire::driver {
namespace {

using NvmlDevice = struct OpaqueNvmlDevice*;

constexpr int kAtomicsCapability = 3;
constexpr int kPeerStatusOk = 0;

[[noreturn]] void throw_nvml_error(const char* function, int result) {
  throw Error(ErrorKind::runtime, format("{} failed with error {}", function, result));
}

struct Nvml {
  Entry<int(), throw_nvml_error> init{"nvmlInit_v2"};
  Entry<int(const char* uuid, NvmlDevice*), throw_nvml_error> device{"nvmlDeviceGetHandleByUUID"};
  Entry<int(NvmlDevice, NvmlDevice, int capability, int* status), throw_nvml_error> peer_status{
      "nvmlDeviceGetP2PStatus"};
};

Nvml load_nvml() {
  void* library = open_chosen("TILEWIRE_LIBNVML");
  if (!library) library = open_library("libnvidia-ml.so.1");
  if (!library) throw Error(ErrorKind::runtime, "libnvidia-ml.so.1 was not found");
  Nvml table;
  resolve(library, table.init);
  resolve(library, table.device);
  resolve(library, table.peer_status);
  table.init();
  return table;
}

const Nvml& nvml() {
  static const Nvml table = load_nvml();
  return table;
}

NvmlDevice device_with(const Uuid& uuid) {
  std::string name = "GPU";
  for (std::size_t i = 0; i < uuid.size(); ++i) {
    const bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
    name += format("{}{:02x}", starts_group ? "-" : "", static_cast<unsigned char>(uuid[i]));
  }
  NvmlDevice device = nullptr;
  nvml().device(name.c_str(), &device);
  return device;
}

}  // namespace

bool has_peer_atomics(const Uuid& from, const Uuid& to) {
  int status = 0;
  nvml().peer_status(device_with(from), device_with(to), kAtomicsCapability, &status);
  return status == kPeerStatusOk;
}

}  // namespace tilewire::driver
