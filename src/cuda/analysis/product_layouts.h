#pragma once

#include <cstdint>
#include <optional>

#include "cuda/plan.h"
#include "ir/ir.h"

/// The units that multiply tiles, and the layouts that each imposes.
namespace tilewire::cuda {

/// One of a product's three tiles, as the bits of its element number along each axis.
struct MatrixBits {
  ir::LinearMap batch;
  ir::LinearMap rows;
  ir::LinearMap columns;

  explicit MatrixBits(const ir::Shape& shape);
};

/// A product's left or right operand, in the terms that do not depend on the side.
struct Operand {
  Operand(const ir::Op& product, std::size_t side);

  ir::LinearMap outer;     // the bits of M for the left operand, and of N for the right
  ir::LinearMap depth;     // the bits of K
  ir::LinearMap from_acc;  // from the accumulator's element number to ours, at depth 0
  int element_bytes;
};

/// The fastest of the target's units that takes an `mma` with this left operand and accumulator.
const MatrixUnit& unit_for(const ir::Type& a, const ir::Type& acc, const Plan& plan);

/// Elements along K that one step of the product's unit takes.
int step_depth(const ir::Op& product);

/// The accumulator's layout for `wgmma` or `warp_mma`. The first registers are one instruction's.
ir::Layout accumulator_layout(const ir::Op& product, int thread_bits);

/// What a thread holds of an operand in one step, given the accumulator's layout: the registers of
/// one instruction, then those that the accumulator's other instructions need.
ir::Layout fragment_layout(const ir::Op& product, std::size_t side, const ir::Layout& acc);

/// The layout of a left operand that WGMMA reads from registers.
ir::Layout register_operand_layout(const ir::Op& product, const ir::Layout& acc);

/// The N of one WGMMA instruction.
int instruction_width(const ir::Op& product, const ir::Layout& acc);

/// How WGMMA reads an operand from shared memory.
struct Descriptor {
  bool transposed = false;
  std::uint64_t bits = 0;  // all but the start address
};

/// None if WGMMA cannot read an operand of `width` along M or N that lies at these byte offsets.
std::optional<Descriptor> describe(const Operand& operand, const ir::LinearMap& offsets, int width);

}  // namespace tilewire::cuda
