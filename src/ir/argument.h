#pragma once

#include <array>
#include <cstdint>
#include <span>

/// The run-time values of a kernel's parameters, as both back ends take them. All are views: the
/// caller keeps what they point to alive during the launch call.
namespace tilewire::ir {

/// An offset that leads nowhere.
inline constexpr std::int64_t kNoCopy = INT64_MIN;

/// What one PE knows of a symmetric allocation.
struct Symmetric {
  /// For each PE of the world, the bytes from this PE's copy to that PE's, or `kNoCopy` if it is
  /// outside the team that made the allocation.
  std::span<const std::int64_t> peer_offsets;
  /// How many of this PE's finished launches asked for the allocation's epoch. It starts at zero,
  /// and lies in the memory of the device that runs the kernels.
  std::uint32_t* epoch = nullptr;
  /// The bytes to the multicast address of all the copies, where there is one.
  std::int64_t multicast_offset = kNoCopy;
};

struct ArrayArgument {
  void* data = nullptr;
  std::span<const std::int64_t> shape;
  std::span<const std::int64_t> strides;  // in elements, of either sign
  const Symmetric* symmetric = nullptr;   // null for ordinary memory
};

/// What one member knows of its team. Member i is PE `start + i * stride` of the world.
struct Team {
  std::int32_t start = 0;
  std::int32_t stride = 1;
  std::int32_t size = 0;
  /// The same on every member, and no other team's that shares one; 0 is the world.
  std::int32_t id = 0;
  /// The symmetric memory that its tile collectives use, if the back end needs any.
  void* scratch = nullptr;
  const Symmetric* scratch_copies = nullptr;
};

/// The parameter's type says which member holds.
struct Argument {
  std::uint64_t scalar = 0;  // the value's bytes, at the low end
  ArrayArgument array;
  std::span<const ArrayArgument> list;
  const Team* team = nullptr;
};

using Grid = std::array<std::int32_t, 3>;

}  // namespace tilewire::ir
