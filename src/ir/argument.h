#pragma once

#include <array>
#include <cstdint>
#include <span>

/// The run-time values of a kernel's parameters, as both back ends take them. All are views: the
/// caller keeps what they point to alive during the launch call.
namespace tilewire::ir {

/// What one PE knows of a symmetric allocation.
struct Symmetric {
  /// For each PE, the bytes from this PE's copy to that PE's.
  std::span<const std::int64_t> peer_offsets;
  /// How many of this PE's finished launches asked for the allocation's epoch. It starts at zero,
  /// and lies in the memory of the device that runs the kernels.
  std::uint32_t* epoch = nullptr;
};

struct ArrayArgument {
  void* data = nullptr;
  std::span<const std::int64_t> shape;
  std::span<const std::int64_t> strides;  // in elements, of either sign
  const Symmetric* symmetric = nullptr;   // null for ordinary memory
};

/// The parameter's type says which member holds.
struct Argument {
  std::uint64_t scalar = 0;  // the value's bytes, at the low end
  ArrayArgument array;
  std::span<const ArrayArgument> list;
};

using Grid = std::array<std::int32_t, 3>;

}  // namespace tilewire::ir
