#pragma once

#include <cstddef>
#include <vector>

#include "ir/ir.h"
#include "runtime/arguments.h"

namespace tilewire::runtime {

/// Finds which of a launch's arrays share memory, where that matters to a kernel: it accesses both
/// and writes one. A kernel is compiled for each answer, so that arrays that lie apart pay nothing.
class AliasFinder {
 public:
  explicit AliasFinder(const ir::Kernel& kernel);

  /// Takes n log n steps for n arrays, and allocates only if some overlap.
  [[nodiscard]] ir::Aliasing operator()(Arguments& arguments) const;

  /// An array or a list that the kernel accesses, and that is not `restrict`.
  struct Parameter {
    std::size_t index;
    DType dtype;
    bool is_list;
    bool written;
    bool reaches_gaps;  // between its elements, through raw memory
  };

 private:
  std::vector<Parameter> parameters_;
};

/// Whether code that was compiled for `assumed` is right for `actual`.
bool covers(const ir::Aliasing& assumed, const ir::Aliasing& actual);

}  // namespace tilewire::runtime
