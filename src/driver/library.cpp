#include "driver/library.h"

#include <dlfcn.h>

#include <filesystem>

#include "driver/search.h"
#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire::driver {
namespace {

constexpr const char* kSystemDriver = "libcuda.so.1";
constexpr int kOldestDriver = 12040;  // green contexts and cuFuncLoad
constexpr int kNewestNvrtc = 13;
constexpr int kOldestNvrtc = 12;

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
  return name && text ? format("{}: {}", name, text) : format("CUDA error {}", result);
}

Cuda load_driver() {
  void* library = open_driver();
  Cuda table = library ? resolve_driver(library) : Cuda{};
  const int result = library ? table.init.attempt(0) : kStubLibrary;
  if (result == kStubLibrary) {
    fail("No NVIDIA driver was found: install one, or pass host arrays to run on the CPU");
  }
  if (result == kNoDevice) {
    fail("No GPU is visible: check CUDA_VISIBLE_DEVICES, or pass host arrays to run on the CPU");
  }
  if (result != kSuccess) {
    fail(
        format("The NVIDIA driver cannot start ({}): check nvidia-smi, and do not fork a process "
               "that has used CUDA",
               describe(table, result)));
  }
  int version = 0;
  table.version.attempt(&version);
  if (version < kOldestDriver) {
    fail(format("The NVIDIA driver supports only CUDA {}.{}: install release 550 or later",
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
  return version / 1000 == kOldestNvrtc ? kOldestNvrtc : kNewestNvrtc;
}

void* find_nvrtc() {
  if (void* chosen = open_chosen("TILEWIRE_LIBNVRTC")) return chosen;
  const int newest = newest_usable_nvrtc();
  for (int major = newest; major >= kOldestNvrtc; --major) {
    const std::string file = format("libnvrtc.so.{}", major);
    if (void* library = open_first(cuda_homes(major, "cuda_nvrtc"), file)) return library;
  }
  fail(format("NVRTC was not found: run `pip install {}`, or set TILEWIRE_LIBNVRTC to its path",
              newest == kOldestNvrtc ? "nvidia-cuda-nvrtc-cu12" : "nvidia-cuda-nvrtc"));
}

Nvrtc load_nvrtc() {
  void* library = find_nvrtc();
  Nvrtc table;
#define TILEWIRE_FUNCTION(member, symbol, parameters) resolve(library, table.member);
#include "driver/libnvrtc.def"
#undef TILEWIRE_FUNCTION
  table.version(&table.major, &table.minor);
  table.path = path_of(reinterpret_cast<void*>(table.version.address));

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

const Nvrtc& nvrtc() {
  static const Nvrtc& table = *new Nvrtc(load_nvrtc());  // a compile may outlast `main`
  return table;
}

}  // namespace tilewire::driver
