#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "ir/ir.h"
#include "passes/multicast.h"

namespace tilewire::cuda {

/// How NVSHMEM's code comes into a kernel.
enum class Network : std::uint8_t {
  none,
  inlined,
  /// As functions. ptxas takes tens of seconds over them, and can fail if registers move between
  /// roles.
  called,
};

struct Target {
  int sm = 90;  // compute capability, times ten
  /// Use only what every GPU from sm_80 on has: `mma.sync` and `cp.async`, no TMA or WGMMA.
  bool portable = false;
  int n_pes = 0;  // zero outside a world
  /// Peers may be on other GPUs, so their memory is ordered at system scope.
  bool system_scope = false;
  /// `multimem` may be used. Each array under a `multicast` operation then has a multicast address
  /// for exactly that operation's team; a team's scratch may still lack one.
  bool multicast = false;
  /// Unless `none`, some peers may be unmapped, and the kernel reaches them through NVSHMEM.
  Network network = Network::none;
  /// The launch lends memory in which the kernel writes tensor maps for views, peers and lists.
  bool switches_maps = true;
  /// The launch can start thread blocks in clusters of two.
  bool pairs_workers = true;
  /// The kernel can record a timeline, and linger at random.
  bool observed = false;

  /// "sm_90a" is Hopper with TMA and WGMMA; any other name, such as "sm_90", is the portable path.
  static Target named(const std::string& architecture);

  [[nodiscard]] bool hopper() const { return sm == 90 && !portable; }
  [[nodiscard]] bool spans_network() const { return network != Network::none; }
  /// NVRTC's name for it, such as "sm_90a".
  [[nodiscard]] std::string architecture() const;
  [[nodiscard]] int max_shared_bytes() const;
  [[nodiscard]] passes::NativeMulticasts native_multicasts() const;

  bool operator==(const Target&) const = default;
};

/// What NVRTC and ptxas made of a source.
struct Binary {
  std::string ptx;
  std::string cubin;
  std::string log;  // with the report of `--ptxas-options=-v`
};

/// Among the options of a source that calls NVSHMEM, and so must be linked with it.
inline constexpr std::string_view kLinkOption = "-dlto";
/// Beside that, if the kernel prints.
inline constexpr std::string_view kPrintsOption = "-DTILEWIRE_PRINTS";

/// Compiles `source` with `options`; its includes are `device_headers()`. Throws if that fails.
using Assembler =
    std::function<Binary(const std::string& source, const std::vector<std::string>& options)>;

/// Is shown the kernel after each pass, for every plan that is tried.
using PassObserver = std::function<void(std::string_view pass, const ir::Kernel& kernel)>;

struct Header {
  const char* name;  // as it is included
  const char* text;
};

/// The files of include/tilewire/device/, which the build embeds.
const std::vector<Header>& device_headers();

/// A fast path that a line missed, and why.
struct Remark {
  Location location;
  std::string text;
};

/// How a launch fills the kernel's parameters, and how it explains a failure.
struct Interface;

struct Program {
  std::string entry;  // the kernel's symbol
  std::string lowered_ir;
  std::string source;
  Binary binary;
  std::vector<Remark> remarks;
  int threads = 0;
  int shared_bytes = 0;  // all dynamic
  int registers = 0;
  int spilled_bytes = 0;
  /// Unless it is `direct`, thread blocks are persistent workers, and a launch must say how many
  /// fit. With `counted` it must also lend a counter.
  ir::Schedule schedule = ir::Schedule::direct;
  std::shared_ptr<const Interface> interface;
};

/// What `compile` gives the assembler.
std::vector<std::string> compiler_options(const Target& target, const ir::Hints& hints);

/// Lowers a simplified kernel to CUDA C++ and assembles it. Needs no GPU. Without a `symbol`, the
/// entry is named after the kernel.
Program compile(const ir::Kernel& kernel, const Target& target, const Assembler& assemble,
                const std::string& symbol = "", const PassObserver& observe = {});

}  // namespace tilewire::cuda
