#include "cuda/analysis/product_layouts.h"

#include <algorithm>

#include "cuda/analysis/element_bits.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

constexpr int kStepBytes = 32;          // the depth of one WGMMA
constexpr int kMostAccumulators = 256;  // registers; more cannot be named by one thread

/// Takes the last entry of `bits`.
std::uint32_t pop(LinearMap& bits) {
  const std::uint32_t last = bits.back();
  bits.pop_back();
  return last;
}

/// Whether `bits` lie at `first`, twice that, and so on, but for the swizzle below.
bool doubles_from(const LinearMap& offsets, const LinearMap& bits, std::uint32_t first) {
  return std::ranges::all_of(bits, [&](std::uint32_t bit) {
    return std::bit_floor(evaluate(offsets, bit)) == std::exchange(first, 2 * first);
  });
}

/// The bits of a row's number, in the order in which fragments take them: three in the lanes, one
/// in the registers, then the warps'. Any order will do for a left operand in registers. One that
/// is not of 16 bits is there because it is contiguous along M, so a thread takes neighbouring
/// rows.
LinearMap fragment_rows(const Op& product, const LinearMap& m) {
  const Type& a = product.operands[0]->type;
  if (product.code != OpCode::wgmma || !a.is_tile() || byte_width(a.dtype) == 2) return m;
  // Bytes move by a transposing `ldmatrix`. For words, this order meets no bank twice.
  return (byte_width(a.dtype) == 1 ? LinearMap{m[1], m[2], m[3], m[0], m[4]}
                                   : LinearMap{m[1], m[4], m[2], m[0], m[3]}) +
         entries(m, 5);
}

}  // namespace

MatrixBits::MatrixBits(const Shape& shape)
    : batch(shape.size() == 3 ? axis_bits(shape, 0) : LinearMap{}),
      rows(axis_bits(shape, shape.size() - 2)),
      columns(axis_bits(shape, shape.size() - 1)) {}

Operand::Operand(const Op& product, std::size_t side)
    : element_bytes(byte_width(product.operands[side]->type.dtype)) {
  const MatrixBits own(product.operands[side]->type.shape);
  const MatrixBits acc(product.operands[2]->type.shape);
  outer = side == 0 ? own.rows : own.columns;
  depth = side == 0 ? own.columns : own.rows;
  from_acc = side == 0 ? LinearMap(acc.columns.size()) + outer : outer + LinearMap(acc.rows.size());
  from_acc = from_acc + own.batch;
}

const MatrixUnit& unit_for(const Type& a, const Type& acc, const Plan& plan) {
  const bool suits_tensor_cores = a.dtype != DType::float32 && a.dtype != DType::float64 &&
                                  acc.size() / plan.threads <= kMostAccumulators;
  const auto takes_it = [&](const MatrixUnit& unit) {
    return (suits_tensor_cores || !unit.tensor_cores) && plan.threads >= unit.warps * kWarp &&
           acc.shape[acc.shape.size() - 2] >= unit.least_m && acc.shape.back() >= unit.least_n &&
           a.shape.back() * byte_width(a.dtype) >= unit.k_bytes;
  };
  return *std::ranges::find_if(plan.target.chip().units, takes_it);
}

int step_depth(const Op& product) {
  return std::max(unit_of(product.code)->k_bytes / byte_width(product.operands[0]->type.dtype), 1);
}

Layout accumulator_layout(const Op& product, int thread_bits) {
  const MatrixBits bits(product.operands[2]->type.shape);
  const LinearMap m = fragment_rows(product, bits.rows);
  const LinearMap& n = bits.columns;
  const bool warpgroups = unit_of(product.code)->warps > 1;
  Layout layout{{n[0], m[3]}, {n[1], n[2], m[0], m[1], m[2]}};
  if (warpgroups) layout.threads = layout.threads + entries(m, 4, 6);
  LinearMap batch = bits.batch;
  LinearMap rows = entries(m, warpgroups ? 6 : 4);
  LinearMap columns = entries(n, 3);
  while (std::ssize(layout.threads) < thread_bits) {
    // Warpgroups take whole rows, so that a row's reduction stays in a warp. Single warps take
    // squares, which need the fewest fragments.
    const bool by_rows = !rows.empty() && (warpgroups || rows.size() + 1 >= columns.size());
    LinearMap& split = !batch.empty() ? batch : by_rows ? rows : columns;
    layout.threads.push_back(split.empty() ? 0 : pop(split));
  }
  layout.registers = layout.registers + columns + rows + batch;
  return layout;
}

Layout fragment_layout(const Op& product, std::size_t side, const Layout& acc) {
  const Operand operand(product, side);
  Layout layout = acc.through(operand.from_acc);
  if (product.code == OpCode::scalar_mma) return layout;
  const LinearMap& k = operand.depth;
  const int word = log2_of(4 / operand.element_bytes);
  const LinearMap lanes = entries(k, word, word + 2) + (side == 0 ? entries(layout.threads, 2, 5)
                                                                  : entries(operand.outer, 0, 3));
  std::ranges::copy(lanes, layout.threads.begin());
  // Either operand's first register came from the accumulator's instruction: row 8, or column 1.
  const LinearMap row_eight = side == 0 ? entries(layout.registers, 0, 1) : LinearMap{};
  layout.registers =
      entries(k, 0, word) + row_eight + LinearMap{k[word + 2]} + entries(layout.registers, 1);
  return layout;
}

Layout register_operand_layout(const Op& product, const Layout& acc) {
  const Layout step = fragment_layout(product, 0, acc);
  const int instruction = log2_of(step_depth(product)) - 1;
  const LinearMap later_steps = entries(Operand(product, 0).depth, instruction + 1);
  return {
      entries(step.registers, 0, instruction) + later_steps + entries(step.registers, instruction),
      step.threads};
}

int instruction_width(const Op& product, const Layout& acc) {
  const std::uint32_t columns = reach(MatrixBits(product.operands[2]->type.shape).columns);
  return std::min(4 << inputs_within(acc.registers, columns).size(), 256);
}

std::optional<Descriptor> describe(const Operand& operand, const LinearMap& offsets, int width) {
  const auto at = [&](std::uint32_t bit) { return std::bit_floor(evaluate(offsets, bit)); };
  const auto element = static_cast<std::uint32_t>(operand.element_bytes);
  const bool transposed = at(operand.depth[0]) != element;
  if (transposed && element != 2) return std::nullopt;

  const LinearMap depth = entries(operand.depth, 0, log2_of(kStepBytes / element));
  const LinearMap outer = entries(operand.outer, 0, log2_of(width));
  const LinearMap& along = transposed ? outer : depth;
  const LinearMap& across = transposed ? depth : outer;
  const std::uint32_t swizzle = at(across[0]);
  if (swizzle != 32 && swizzle != 64 && swizzle != 128) return std::nullopt;
  const LinearMap panels = entries(along, log2_of(swizzle / element));
  const std::uint32_t leading = panels.empty() ? 16 : at(panels[0]);
  const bool swizzled = evaluate(offsets, across[2]) == (4 * swizzle ^ swizzle / 2);
  if (!swizzled || !doubles_from(offsets, along - panels, element) ||
      !doubles_from(offsets, panels, leading) || !doubles_from(offsets, across, swizzle)) {
    return std::nullopt;
  }
  const std::uint64_t stride = std::uint64_t{8} * swizzle;
  const std::uint64_t mode = 8 - log2_of(swizzle);
  return Descriptor{transposed, std::uint64_t{leading} >> 4 << 16 | stride >> 4 << 32 | mode << 62};
}

}  // namespace tilewire::cuda
