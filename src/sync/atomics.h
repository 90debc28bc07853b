#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "ir/attributes.h"
#include "tilewire/dtype.h"

namespace tilewire::sync {

enum class Atomic : std::uint8_t { read, set, add, min, max, bit_and, bit_or, bit_xor, swap_if };

Atomic atomic_of(ir::Combine combine);

/// Values are the element's bits, at the low end.
struct AtomicAccess {
  std::byte* address;
  std::uint64_t operand;  // for `swap_if`, what is expected
  std::uint64_t desired;  // for `swap_if` alone
};

/// Makes the accesses in order, each sequentially consistent, and leaves the element's old bits in
/// each `operand`.
void apply(Atomic operation, DType dtype, std::span<AtomicAccess> accesses);

}  // namespace tilewire::sync
