#include <algorithm>
#include <map>
#include <optional>

#include "cuda/analysis/effects.h"
#include "cuda/analysis/element_bits.h"
#include "cuda/analysis/index_patterns.h"
#include "cuda/lower/passes.h"
#include "passes/common_values.h"
#include "passes/dead_code.h"

// A kernel of a few microseconds runs each instruction once, so fetching them is much of its time.
// The paths for an array's edge are most of its code, and ptxas lays them out among the rest, or
// predicates them, so that they wait for the loads in flight. Extents are not compiled in, so one
// test at the start picks the body.
namespace tilewire::cuda {
namespace {

using namespace ir;

constexpr int kFewestAccesses = 3;
/// About the instructions of a thread. A longer kernel gains little, and compiles for longer.
constexpr int kMostWork = 2000;

bool is_short(const Region& body) {
  int work = 0;
  walk(body, [&](const Op& op) {
    for (const auto& result : op.results)
      work += result->type.layout.value_or(Layout{}).register_count();
  });
  return work <= kMostWork && !contains_if(body, [](const Op& op) {
           return op.has(kNeedsWorld) || is_product(op) || declares_channel(op);
         });
}

/// The axis of a parameter along which an access moves vectors; none for any other operation.
std::optional<std::size_t> vector_axis(const Op& op, const passes::Alignment& alignment,
                                       const IndexPatterns& patterns) {
  if (!touches_array(op) || !is_parameter(op.operands[0]) || op.attrs.flag(Attr::unchecked))
    return std::nullopt;
  if (op.code == OpCode::gather || op.code == OpCode::scatter) {
    const Run run = patterns.run_of(op);
    return run.vector > 1 ? std::optional(run.axis) : std::nullopt;
  }
  const bool moves_vectors = (op.code == OpCode::load || op.code == OpCode::store) &&
                             alignment.row_alignment(op) > byte_width(op.operands[0]->type.dtype);
  return moves_vectors ? alignment.contiguous_axis(op) : std::nullopt;
}

Value* edge_cuts_no_vector(Cursor& at, Value* array, std::size_t axis) {
  const Type index = Type::scalar(array->type.index_dtype);
  Value* extent = at.value(OpCode::extent, {array}, index, {{Attr::axis, axis}});
  Value* mask = at.constant(index, kVectorBytes / byte_width(array->type.dtype) - 1);
  return at.value(OpCode::compare,
                  {at.value(OpCode::bit_and, {extent, mask}, index), at.constant(index, 0)},
                  Type::scalar(DType::bool_), {{Attr::compare, Compare::eq}});
}

}  // namespace

void version_by_extents(Kernel& kernel) {
  Region& body = *kernel.body;
  if (!is_short(body)) return;
  const passes::Alignment alignment(kernel);
  const IndexPatterns patterns(kernel, alignment);
  const std::vector<Op*> ops = all_ops(body);
  std::map<std::size_t, std::size_t> axes;  // by the access's place in `ops`
  for (std::size_t i = 0; i < ops.size(); ++i) {
    if (const auto axis = vector_axis(*ops[i], alignment, patterns)) axes[i] = *axis;
  }
  if (axes.size() < kFewestAccesses) return;

  Cursor at = Cursor::at_start(body, kernel.location);
  Value* all_whole = at.constant(Type::scalar(DType::bool_), 1);
  for (const auto& [i, axis] : axes) {
    Value* whole = edge_cuts_no_vector(at, ops[i]->operands[0], axis);
    all_whole = at.value(OpCode::bit_and, {all_whole, whole}, whole->type);
  }
  Op& branch = at.add(OpCode::if_, {all_whole});
  Cursor whole = Cursor::at_end(branch.add_region(), kernel.location);
  Cursor general = Cursor::at_end(branch.add_region(), kernel.location);
  ValueMap copies;
  for (Op* op : ops) {
    if (op->parent != &body || op->has(kTerminator)) continue;
    clone(*op, whole, copies);
    general.take(*op);
  }
  whole.add(OpCode::yield);
  general.add(OpCode::yield);
  const std::vector<Op*> cloned = all_ops(branch.region(0));
  for (const auto& [i, axis] : axes) cloned[i]->attrs.set({Attr::whole_vectors, true});
  passes::merge_common_values(body);
  passes::remove_dead_code(body);
}

}  // namespace tilewire::cuda
