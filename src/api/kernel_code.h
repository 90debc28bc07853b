#pragma once

#include "runtime/launch.h"
#include "tilewire/kernel.h"

namespace tilewire::api {

/// What lies behind a `Kernel`: a C++ function, or the contents of a file. Thread-safe.
class KernelCode {
 public:
  /// What a launch compiles for.
  struct Setting {
    std::optional<cuda::Target> target;  // nothing for the CPU
    int n_pes;
  };

  virtual ~KernelCode() = default;

  /// Puts the run-time values of `given` into `bound`, and gives the variant that serves them.
  virtual std::shared_ptr<const runtime::Variant> variant_for(
      std::span<const Argument> given, const Setting& setting,
      std::optional<runtime::Arguments>& bound) = 0;
};

ArrayView view_of(const ArrayRef& array);

/// Adds an array, a list, a team, or a scalar as `scalar_dtype`, and returns what is known of the
/// arrays. Errors do not name the argument.
runtime::ArraySignature bind(runtime::Arguments& bound, const Argument& given, ir::Type::Kind kind,
                             DType index_dtype, std::optional<DType> scalar_dtype = {});

/// `error`, with the argument that it is about.
Error about_argument(const Error& error, const std::string& argument, const std::string& kernel);

}  // namespace tilewire::api
