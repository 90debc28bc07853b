#pragma once

#include <filesystem>
#include <vector>

#include "runtime/variant.h"

/// The file that `tilewire export` writes. docs/export.md has its layout, and what it promises.
namespace tilewire::runtime {

/// A kernel for one kind of arguments.
struct ExportedVariant {
  /// An extent or a stride that is compiled in.
  struct StaticAxis {
    std::uint32_t parameter;
    std::uint32_t axis;
    bool is_stride;
    std::int64_t value;
  };

  struct Compiled {
    cuda::Target target;
    std::shared_ptr<const cuda::Program> program;
  };

  /// As the front end made it.
  ir::Kernel kernel;
  std::vector<StaticAxis> static_axes;
  std::vector<Compiled> compiled;
};

std::string encode_kernel_file(const std::vector<ExportedVariant>& variants);

/// Throws, with the reason, unless the whole file can be used.
std::vector<ExportedVariant> read_kernel_file(const std::filesystem::path& path);

/// From the stored cubin if there is one for `aliasing` and `target`, and otherwise compiled from
/// the IR.
std::shared_ptr<const Variant> make_variant(const ExportedVariant& exported,
                                            const ir::Aliasing& aliasing,
                                            const std::optional<cuda::Target>& target);

}  // namespace tilewire::runtime
