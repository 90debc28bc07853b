#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "support/array_view.h"

namespace tilewire::runtime {

struct ArrayLayout {
  std::vector<std::int64_t> shape;
  DType dtype{};
};

/// A part of a workspace. It keeps its memory after the workspace has outgrown that.
struct WorkspaceArray {
  std::byte* data = nullptr;
  ArrayLayout layout;
  std::vector<std::int64_t> strides;
  Device device;
  std::shared_ptr<const void> owner;
};

/// Symmetric memory that launches of any shape take in turn. It only grows.
class Workspace {
 public:
  /// Collective: makes a symmetric vector of so many elements, which may have to be zeroed.
  using Allocate = std::function<WorkspaceArray(std::int64_t length, DType dtype, bool zeroed)>;

  /// In bytes.
  [[nodiscard]] std::int64_t size() const;

  /// Arrays with any content, whose rows are aligned for TMA.
  std::vector<WorkspaceArray> buffers(std::span<const ArrayLayout> layouts,
                                      const Allocate& allocate);
  /// For a channel with so many flags.
  WorkspaceArray state(int members, std::int64_t flags, const Allocate& allocate);

 private:
  WorkspaceArray data_;
  WorkspaceArray state_;
};

}  // namespace tilewire::runtime
