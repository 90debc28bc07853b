#pragma once

#include <cstddef>
#include <optional>
#include <set>

#include "ir/ir.h"
#include "runtime/arguments.h"

namespace tilewire::runtime {

/// Finds whether a launch, in a world that spans a network, can do without NVSHMEM's code. It can
/// if the kernel reaches no peer and waits on no flag, and its atomics and ordered accesses are all
/// outside NVSHMEM's heap, where no NIC writes.
class NetworkUse {
 public:
  explicit NetworkUse(const ir::Kernel& kernel);

  [[nodiscard]] bool is_needed(Arguments& arguments) const;

  /// `target`, without its network unless the launch needs that.
  [[nodiscard]] std::optional<cuda::Target> narrow(std::optional<cuda::Target> target,
                                                   Arguments& arguments) const;

 private:
  bool communicates_ = false;
  std::set<std::size_t> ordered_;  // the parameters with an access whose scope is beyond the block
};

}  // namespace tilewire::runtime
