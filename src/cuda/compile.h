#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cuda/target/target.h"
#include "ir/ir.h"

namespace tilewire::cuda {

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

/// Keeps a compile going in the background until it is dropped. Null if none was started.
using HeadStart = std::shared_ptr<void>;

struct Assembler {
  using Options = std::vector<std::string>;

  /// Compiles `source` with `options`; its includes are `device_headers()`. Throws if that fails.
  std::function<Binary(const std::string& source, const Options& options)> run;
  /// For what `run` may be asked next. It starts nothing if that is cached, or no core is spare.
  std::function<HeadStart(const std::string& source, const Options& options)> start;
};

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
  bool consumers_spill = false;  // and not only the warps that issue transfers
  /// Unless it is `direct`, CTAs are persistent, and a launch must say how many
  /// fit. With a dynamic schedule it must also lend a counter.
  ir::Schedule schedule = ir::Schedule::direct;
  std::shared_ptr<const Interface> interface;
};

/// What `compile` gives the assembler.
std::vector<std::string> compiler_options(const Target& target, const ir::Hints& hints);

/// Lowers a simplified kernel to CUDA C++ and assembles it. Needs no GPU. Without a `symbol`, the
/// entry is named after the kernel.
Program compile(const ir::Kernel& kernel, const Target& target, const Assembler& assembler,
                const std::string& symbol = "", const PassObserver& observe = {});

}  // namespace tilewire::cuda
