#pragma once

#include <cstdint>
#include <optional>
#include <vector>

/// Where a tile's elements live on a GPU, as linear maps over GF(2).
///
/// Number the elements of a tile in row-major order. Every extent is a power of two, so each axis
/// owns a run of that number's bits: in a 4x8 tile, bits 0-2 are the column and bits 3-4 the row.
/// Give 8 threads two neighbouring columns of two rows each:
///
///     row 0:  T0.r0 T0.r1  T1.r0 T1.r1  T2.r0 T2.r1  T3.r0 T3.r1
///     row 1:  T4.r0 T4.r1  T5.r0 T5.r1  T6.r0 T6.r1  T7.r0 T7.r1
///     row 2:  T0.r2 T0.r3  T1.r2 T1.r3  ...
///
/// Bit 0 of the register number adds 1 to the element number and bit 1 adds 16; the thread's three
/// bits add 2, 4 and 8. So `registers = {1, 16}` and `threads = {2, 4, 8}` are the whole layout,
/// and register r of thread t holds the XOR of the entries that the bits of r and t select.
///
/// Because the map ends in the flat element number, a reshape changes nothing, and a permutation,
/// broadcast or reduction only moves, adds or drops bits. Tensor-core fragments and swizzled
/// shared memory are maps of the same kind, so one routine serves where a class for each kind of
/// layout would need one for each pair.
namespace tilewire::ir {

/// A linear map over GF(2): entry i is the image of `1 << i`.
using LinearMap = std::vector<std::uint32_t>;

std::uint32_t evaluate(const LinearMap& map, std::uint32_t input);

/// `outer` after `inner`.
LinearMap compose(const LinearMap& outer, const LinearMap& inner);

/// An input that `map` sends to `output`, using the lowest bits that can; none if there is none.
std::optional<std::uint32_t> preimage(const LinearMap& map, std::uint32_t output);

/// The OR of the entries: the output bits that some input sets.
std::uint32_t reach(const LinearMap& map);

/// The identity on `bits` bits.
LinearMap identity_map(int bits);

/// A tile in registers. Each entry is one bit of the element number, and each bit appears once.
/// A thread's entry may instead be 0: threads that differ in that bit hold copies.
struct Layout {
  static constexpr int kLaneBits = 5;

  LinearMap registers;
  LinearMap threads;  // the lane's five bits, then the warp's

  [[nodiscard]] int register_count() const { return 1 << registers.size(); }

  /// The bits of the thread number that select among copies.
  [[nodiscard]] std::uint32_t copy_bits() const;

  /// The layout of the tile whose element numbers are `map` of ours. Registers that `map` makes
  /// equal become one, and threads that it makes equal hold copies.
  [[nodiscard]] Layout through(const LinearMap& map) const;

  bool operator==(const Layout&) const = default;
};

}  // namespace tilewire::ir
