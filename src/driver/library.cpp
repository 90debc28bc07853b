#include "driver/library.h"

#include <dlfcn.h>

#include <filesystem>
#include <utility>

#include "driver/search.h"
#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire::driver {
namespace {

constexpr const char* kSystemDriver = "libcuda.so.1";
constexpr int kOldestDriver = 12040;  // green contexts and cuFuncLoad
constexpr int kNewestMajor = 13;
constexpr int kOldestMajor = 12;
constexpr std::pair kOldestNvrtc{12, 6};  // earlier ones reject the device library

constexpr int kNotInitialized = 3;
constexpr int kSystemNotReady = 802;

/// No driver, or no device: the two cases in which the CPU is the right default.
struct NoGpu : Error {
  explicit NoGpu(const std::string& message) : Error(ErrorKind::runtime, message) {}
};

[[noreturn]] void fail(const std::string& message) { throw Error(ErrorKind::runtime, message); }

void* open_driver() {
  void* chosen = open_chosen("TILEWIRE_LIBCUDA");
  return chosen ? chosen : open_library(kSystemDriver);
}

Cuda resolve_driver(void* library) {
  Cuda table;
#define TILEWIRE_FUNCTION(member, symbol, parameters) resolve(library, table.member);
#include "driver/libcuda.def"
#undef TILEWIRE_FUNCTION
  return table;
}

std::string describe(const Cuda& table, int result) {
  const char* name = nullptr;
  const char* text = nullptr;
  if (table.error_name.address) table.error_name.attempt(result, &name);
  if (table.error_text.address) table.error_text.attempt(result, &text);
  const char* hint = result == kNotInitialized   ? ", as in a fork of a process that has used CUDA"
                     : result == kSystemNotReady ? ", as when nvidia-fabricmanager is not running"
                                                 : "";
  return (name && text ? format("{}: {}", name, text) : format("CUDA error {}", result)) + hint;
}

Cuda load_driver() {
  void* library = open_driver();
  Cuda table = library ? resolve_driver(library) : Cuda{};
  int result = library ? table.init.attempt(0) : kStubLibrary;
  if (result == kStubLibrary)
    throw NoGpu("No NVIDIA driver was found: install one, or pass host arrays to run on the CPU");
  int count = 0;
  if (result == kSuccess) result = table.device_count.attempt(&count);
  if (result != kSuccess && result != kNoDevice) {
    fail(format("The NVIDIA driver cannot start ({}): check nvidia-smi, or choose the CPU",
                describe(table, result)));
  }
  if (count == 0) {
    throw NoGpu(
        "No GPU is visible: check CUDA_VISIBLE_DEVICES, or pass host arrays to run on the CPU");
  }
  int version = 0;
  table.version.attempt(&version);
  if (version < kOldestDriver) {
    fail(
        format("The NVIDIA driver supports only CUDA {}.{}: install release 550 or later, or "
               "choose the CPU",
               version / 1000, version % 1000 / 10));
  }
  table.is_system_driver = library == dlopen(kSystemDriver, RTLD_NOW | RTLD_NOLOAD);
  return table;
}

/// A driver loads no cubin from a later major release. This does not start the driver.
int newest_usable_nvrtc() {
  void* library = open_driver();
  int version = 0;
  if (library) resolve_driver(library).version.attempt(&version);
  return version / 1000 == kOldestMajor ? kOldestMajor : kNewestMajor;
}

Nvrtc resolve_nvrtc(void* library) {
  Nvrtc table;
#define TILEWIRE_FUNCTION(member, symbol, parameters) resolve(library, table.member);
#include "driver/libnvrtc.def"
#undef TILEWIRE_FUNCTION
  table.version(&table.major, &table.minor);
  table.path = path_of(reinterpret_cast<void*>(table.version.address));
  return table;
}

void* find_nvrtc() {
  std::string problem = "NVRTC was not found";
  const std::string oldest = format("{}.{}", kOldestNvrtc.first, kOldestNvrtc.second);
  const auto is_new_enough = [&](void* library) {
    const Nvrtc found = resolve_nvrtc(library);
    if (std::pair(found.major, found.minor) >= kOldestNvrtc) return true;
    problem = format("NVRTC must be {} or later, but {} is {}.{}", oldest, found.path, found.major,
                     found.minor);
    return false;
  };
  if (void* chosen = open_chosen("TILEWIRE_LIBNVRTC")) {
    if (is_new_enough(chosen)) return chosen;
    fail(problem + ": correct TILEWIRE_LIBNVRTC or unset it");
  }
  const int newest = newest_usable_nvrtc();
  for (int major = newest; major >= kOldestMajor; --major) {
    const std::string file = format("libnvrtc.so.{}", major);
    if (void* library = open_first(cuda_homes(major, "cuda_nvrtc"), file, is_new_enough))
      return library;
  }
  fail(format("{}: run `pip install '{}>={}'`, or set TILEWIRE_LIBNVRTC to the path of one",
              problem, wheel_name("cuda-nvrtc", newest), oldest));
}

Nvrtc load_nvrtc() {
  Nvrtc table = resolve_nvrtc(find_nvrtc());
  // NVRTC opens its builtins by bare name, which a wheel's folder can only serve once it is loaded.
  const auto builtins = format("libnvrtc-builtins.so.{}.{}", table.major, table.minor);
  open_library(std::filesystem::path(table.path).replace_filename(builtins));
  return table;
}

}  // namespace

void throw_missing(const char* function) {
  fail(format("The CUDA library in use has no {}: install a newer one", function));
}

void throw_cuda_error(const char* function, int result) {
  throw Error(result == kOutOfMemory ? ErrorKind::out_of_memory : ErrorKind::runtime,
              format("{} failed with {}", function, describe(cuda(), result)));
}

void throw_nvrtc_error(const char* function, int result) {
  throw Error(ErrorKind::compiler_failed, format("{} failed with error {}", function, result));
}

const Cuda& cuda() {
  static const Cuda table = load_driver();
  return table;
}

bool has_gpu() {
  try {
    cuda();
    return true;
  } catch (const NoGpu&) {
    return false;
  }
}

std::string wheel_name(const char* library, int major) {
  return format("nvidia-{}{}", library, major == 12 ? "-cu12" : "");
}

const Nvrtc& nvrtc() {
  static const Nvrtc& table = *new Nvrtc(load_nvrtc());  // a compile may outlast `main`
  return table;
}

}  // namespace tilewire::driver
