#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <string>

#include "driver/types.h"

/// NVSHMEM's host library, loaded on first use. Where it is missing, its accessor throws one
/// sentence with the remedy.
namespace tilewire::driver {

/// Each of NVSHMEM's structures starts with this word.
constexpr int nvshmem_version_word(int bytes) { return (1 << 16) + bytes; }

struct NvshmemId {
  int version = nvshmem_version_word(128);
  std::array<char, 124> content{};
};

struct NvshmemAttributes {
  int version = nvshmem_version_word(144);
  void* mpi_communicator = nullptr;
  int arguments_version = nvshmem_version_word(128);
  alignas(8) int id_version = nvshmem_version_word(24);
  const NvshmemId* id = nullptr;
  int my_pe = -1;
  int n_pes = -1;
  std::array<char, 96> reserved{};
};
static_assert(sizeof(NvshmemId) == 128 && sizeof(NvshmemAttributes) == 144);

/// How kernels reach the network, by NVSHMEM's own numbers.
// NOLINTNEXTLINE(performance-enum-size): it is read from NVSHMEM's variable
enum class DeviceTransport : std::int32_t { proxy, ibgda, gpunetio };

struct Nvshmem {
  static constexpr unsigned kInitWithId = 8;
  static constexpr int kInitialised = 2;  // and any higher status

  // NOLINTBEGIN(bugprone-macro-parentheses): they are a declarator's parts
#define TILEWIRE_FUNCTION(member, symbol, Result, parameters) Result(*member) parameters = nullptr;
#include "driver/libnvshmem.def"
#undef TILEWIRE_FUNCTION
  // NOLINTEND(bugprone-macro-parentheses)

  std::string version;
  std::filesystem::path path;
  /// Its device code as LTO-IR, which has GPU-initiated networking. Empty if it ships none.
  std::filesystem::path device_library;
  /// What it chose as it started; until then, the proxy. Null in a release that does not tell.
  const DeviceTransport* device_transport = nullptr;
};

/// The file that TILEWIRE_LIBNVSHMEM names; or else the one that the process has loaded, or that of
/// NVSHMEM_HOME, NVIDIA's wheel or the library path. This does not start it.
const Nvshmem& nvshmem();

/// Whether the process has started it. This loads nothing that the process has not named or loaded.
bool is_nvshmem_running();

}  // namespace tilewire::driver
