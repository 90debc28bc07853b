#include "runtime/nvshmem_link.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "driver/linker.h"
#include "driver/nvshmem.h"
#include "driver/search.h"
#include "runtime/nvrtc.h"
#include "runtime/nvshmem_pruning.h"
#include "support/format.h"

namespace tilewire::runtime {
namespace {

namespace fs = std::filesystem;

/// For a release that ships no LTO-IR: makes some from its headers, in which the calls are inline.
/// The macro leaves out what NVRTC cannot compile, and with it GPU-initiated networking.
constexpr const char* kAdapter = R"(
#define NVSHMEM_HOSTLIB_ONLY
#include "non_abi/nvshmem_build_options.h"
#include "non_abi/nvshmem_version.h"
#include "device/nvshmem_defines.h"
#include "tilewire/device/comm/nvshmem_calls.cuh"

__constant__ nvshmemi_device_host_state_t nvshmemi_device_state_d;
__constant__ nvshmemi_version_t nvshmemi_device_lib_version_d = {
    NVSHMEM_VENDOR_MAJOR_VERSION, NVSHMEM_VENDOR_MINOR_VERSION, NVSHMEM_VENDOR_PATCH_VERSION};

// An inline function is emitted only if something uses it.
#define USE(Result, name, parameters) *uses++ = (void*)name;
extern "C" __device__ void tilewire_use_nvshmem(void** uses) { TILEWIRE_NVSHMEM_CALLS(USE) }
)";

/// For a release that ships LTO-IR. Its assertions and messages are calls into the driver, and one
/// such call anywhere in a kernel serialises WGMMA.
constexpr const char* kWithoutAssertions = R"(
extern "C" __device__ void __assertfail(const char*, const char*, unsigned, const char*, size_t) {
  asm volatile("trap;");
}
)";
constexpr const char* kWithoutMessages = R"(
extern "C" __device__ int vprintf(const char*, void*) { return 0; }
)";

/// What follows `prefix` in each option that starts with it.
std::vector<std::string> values_of(const std::vector<std::string>& options,
                                   std::string_view prefix) {
  std::vector<std::string> values;
  for (const std::string& option : options) {
    if (option.starts_with(prefix)) values.push_back(option.substr(prefix.size()));
  }
  return values;
}

std::vector<std::string> adapter_options(const std::string& architecture) {
  std::vector<std::string> options{"--gpu-architecture=" + architecture,
                                   "--std=c++17",
                                   "-default-device",
                                   "-rdc=true",
                                   "--disable-warnings",
                                   std::string(cuda::kLinkOption)};
  driver::Folders homes{driver::nvshmem().path.parent_path().parent_path()};
  for (const char* wheel : {"cuda_cccl", "cuda_nvcc"}) {
    for (const fs::path& home : driver::wheel_homes(wheel)) homes.push_back(home);
  }
  for (const fs::path& home : driver::cuda_homes(driver::nvrtc().major, "cuda_runtime"))
    homes.push_back(home);
  for (const fs::path& home : homes) {
    for (const fs::path& folder : {home / "include", home / "include" / "cccl"})
      options.push_back("--include-path=" + folder.string());
  }
  return options;
}

/// Compiles each source once.
const std::string& lto_ir_of(const std::string& source, const std::string& architecture,
                             const std::atomic<bool>& cancelled) {
  static auto& mutex = *new std::mutex;  // a compile may outlast `main`
  static auto& compiled = *new std::map<std::pair<std::string, std::string>, std::string>;
  const std::lock_guard lock(mutex);
  std::string& ir = compiled[{source, architecture}];
  try {
    if (ir.empty()) ir = run_nvrtc(source, adapter_options(architecture), cancelled).cubin;
  } catch (const Error& error) {
    throw Error(ErrorKind::compiler_failed,
                format("NVSHMEM {} must be compiled from its headers and CUDA's: run `pip install "
                       "'{}'`, or set NVSHMEM_HOME and CUDA_HOME. {}",
                       driver::nvshmem().version, driver::nvshmem_extra(), error.what()));
  }
  return ir;
}

}  // namespace

cuda::Network nvshmem_linkage() {
  return driver::nvshmem().device_library.empty() ? cuda::Network::inlined : cuda::Network::called;
}

NvshmemLink::NvshmemLink(const std::vector<std::string>& options) {
  const driver::Nvshmem& nvshmem = driver::nvshmem();
  if (nvshmem.device_library.empty()) {
    source_ = kAdapter;
    return;
  }
  source_ = kWithoutAssertions;
  if (std::ranges::count(options, cuda::kPrintsOption) == 0) source_ += kWithoutMessages;
  source_ += nvshmem_pruning(nvshmem.device_transport ? std::optional(*nvshmem.device_transport)
                                                      : std::nullopt);
}

std::string NvshmemLink::key() const {
  static const std::string libraries = format(
      "NVSHMEM {} {}\nnvJitLink {}\n", driver::nvshmem().version,
      driver::identity_of(driver::nvshmem().path), driver::identity_of(driver::linker().path));
  return libraries + source_;
}

cuda::Binary NvshmemLink::run(const std::string& lto_ir, const std::vector<std::string>& options,
                              const std::atomic<bool>& cancelled) const {
  const driver::Linker& linker = driver::linker();
  const driver::Nvshmem& nvshmem = driver::nvshmem();
  const std::string architecture = values_of(options, "--gpu-architecture=").at(0);
  // No option may let it drop unused variables: NVSHMEM's host half looks some up, and fills them.
  std::vector<std::string> link_options{"-arch=" + architecture, "-lto", "-fma=0", "-lineinfo"};
  for (const std::string& option : values_of(options, "--ptxas-options="))
    link_options.push_back("-Xptxas=" + option);

  driver::LinkJob job = nullptr;
  linker.create(&job, link_options.size(), c_strings(link_options).data());
  const std::shared_ptr<void> destroy(nullptr, [&](void*) { linker.destroy.attempt(&job); });
  const auto check = [&](int result, const std::string& remedy) {
    if (result == driver::kSuccess) return;
    throw Error(ErrorKind::compiler_failed,
                format("nvJitLink {}.{} could not link the kernel with NVSHMEM {}{}:\n{}",
                       linker.major, linker.minor, nvshmem.version, remedy,
                       text_of(job, linker.errors_size, linker.errors)));
  };
  const int major = driver::nvrtc().major;
  const std::string too_old = format(
      "; it must be as new as NVRTC and as the CUDA that built NVSHMEM, so upgrade {}, or "
      "install an earlier nvidia-nvshmem-cu{}",
      driver::wheel_name("nvjitlink", major), major);
  const auto add = [&](const std::string& ir, const char* name) {
    check(linker.add_data.attempt(job, driver::LinkInput::lto_ir, ir.data(), ir.size(), name),
          too_old);
  };
  add(lto_ir, "kernel");
  add(lto_ir_of(source_, architecture, cancelled), "nvshmem");
  if (!nvshmem.device_library.empty()) {
    // For CUDA 13 the file is a fatbin. For CUDA 12 it is bare LTO-IR, under the same name.
    check(linker.add_file.attempt(job, driver::LinkInput::any, nvshmem.device_library.c_str()),
          too_old);
  }
  check(linker.complete.attempt(job), "");
  return {"", output_of(job, linker.cubin_size, linker.cubin),
          text_of(job, linker.log_size, linker.log)};
}

}  // namespace tilewire::runtime
