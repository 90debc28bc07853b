#include <bit>
#include <cmath>
#include <map>
#include <unordered_map>

#include "cuda/analysis/effects.h"
#include "cuda/analysis/shared_layouts.h"
#include "cuda/lower/passes.h"
#include "cuda/lower/rewriting.h"
#include "passes/flow.h"
#include "passes/recompute.h"

// In the order of their ids, one wave of a large GEMM's blocks is a single line of the grid. It
// reads all of one operand, and the next wave reads that from DRAM again. Taken in groups of a few
// blocks along x, a wave is a rectangle. Any order is right for blocks that do not wait for each
// other, so a wrong guess here costs only time.
namespace tilewire::cuda {
namespace {

using namespace ir;

constexpr int kWave = 128;  // about the CTAs that run at once

/// Which of a block's two coordinates a value follows from.
enum Coordinates : std::uint8_t { kX = 1, kY = 2, kBoth = 3 };

/// For `bid(0) // n` or `bid(0) % n`, where n is the same in every block: that n. Else null.
Value* divisor_of_id(const Op& op) {
  if (op.code != OpCode::floordiv && op.code != OpCode::mod) return nullptr;
  const Op* id = op.operands[0]->op;
  const bool divides_id =
      id != nullptr && id->code == OpCode::block_id && !id->attrs.flag(Attr::axis);
  return divides_id && !passes::varies_by_block(op.operands[1]) ? op.operands[1] : nullptr;
}

/// The coordinates are the grid's first two, or with a `width` the remainder and the quotient of
/// the first.
class Plane {
 public:
  explicit Plane(Value* width) : width_(width) {}

  /// The bytes that a pipelined loop's iteration loads by each combination of the coordinates.
  std::map<int, int> loaded_bytes(const Region& body) {
    std::map<int, int> bytes;
    walk(body, [&](const Op& op) {
      if (!fills_channel(op) || passes::loop_around(*passes::loop_around(op)) == nullptr) return;
      const auto buffer = std::ranges::find(op.operands, Type::Kind::shared,
                                            [](const Value* value) { return value->type.kind; });
      bytes[of({op.operands.begin(), buffer})] += tile_bytes((*buffer)->type);
    });
    return bytes;
  }

 private:
  int of(const Values& values) {
    int coordinates = 0;
    for (const Value* value : values) {
      const auto known = known_.find(value);
      coordinates |= known != known_.end() ? known->second : known_[value] = of(*value);
    }
    return coordinates;
  }

  int of(const Value& value) {
    const Op* op = value.op;
    if (op == nullptr) {
      const Op* loop = value.region->parent;
      if (loop == nullptr) return 0;
      const bool counts = loop->code == OpCode::for_ && &value == value.region->argument(0);
      return counts ? of({loop->operands[0], loop->operands[2]}) : kBoth;
    }
    if (op->has(kControl)) return kBoth;
    if (op->code == OpCode::block_id) {
      const auto axis = op->attrs.get(Attr::axis);
      if (width_ != nullptr) return axis == 0 ? kBoth : 0;
      return axis < 2 ? kX << axis : 0;
    }
    if (width_ != nullptr && divisor_of_id(*op) == width_) return op->code == OpCode::mod ? kX : kY;
    return of(op->operands);
  }

  Value* width_;
  std::unordered_map<const Value*, int> known_;
};

/// Renumbers the blocks of each plane. `width` is null for a plane of the grid's own.
void swizzle(Op& enter, Value* width, int group) {
  Value* id = enter.operands[0];
  Cursor at = Cursor::before(enter);
  const auto op = [&](OpCode code, Value* x, Value* y) { return at.value(code, {x, y}, x->type); };
  const auto grid = [&](int axis) {
    return at.value(OpCode::grid_size, {}, id->type, {{Attr::axis, axis}});
  };
  ValueMap copies;
  Value* plane = width != nullptr ? grid(0) : op(OpCode::mul, grid(0), grid(1));
  width = width != nullptr ? passes::recompute(width, at, copies, is_parameter) : grid(0);
  Value* wide = at.constant(id->type, group);
  // The divisions would delay a small grid's first loads.
  Op& branch = at.add(OpCode::if_,
                      {op(OpCode::bit_and, is_below(at, wide, width),
                          is_below(at, at.constant(id->type, kWave), plane))},
                      {id->type});
  enter.operands[0] = branch.result();
  at = Cursor::at_end(branch.add_region(), enter.location);
  Value* height = op(OpCode::floordiv, plane, width);
  Value* place = op(OpCode::mod, id, plane);
  Value* in_group = op(OpCode::mul, wide, height);
  Value* first = op(OpCode::mul, op(OpCode::floordiv, place, in_group), wide);
  Value* size = op(OpCode::min, wide, op(OpCode::sub, width, first));
  Value* rest = op(OpCode::mod, place, in_group);
  Value* x = op(OpCode::add, first, op(OpCode::mod, rest, size));
  Value* y = op(OpCode::floordiv, rest, size);
  Value* swizzled =
      op(OpCode::add, op(OpCode::sub, id, place), op(OpCode::add, op(OpCode::mul, y, width), x));
  // The blocks of an incomplete last row keep their ids.
  Value* is_inside = is_below(at, place, op(OpCode::mul, width, height));
  at.add(OpCode::yield, {at.value(OpCode::select, {is_inside, swizzled, id}, id->type)});
  Cursor::at_end(branch.add_region(), enter.location).add(OpCode::yield, {id});
}

}  // namespace

void swizzle_blocks(Kernel& kernel) {
  Op* enter = nullptr;
  Values widths{nullptr};
  walk(*kernel.body, [&](Op& op) {
    if (op.code == OpCode::enter_block) enter = &op;
    if (op.code == OpCode::mod && divisor_of_id(op) != nullptr) widths.push_back(op.operands[1]);
  });
  if (enter == nullptr) return;
  const Attributes& source = enter->operands[0]->op->attrs;
  if (source.get<Schedule>(Attr::schedule) == Schedule::dynamic_persistent &&
      !source.flag(Attr::any_order)) {
    return;
  }
  for (Value* width : widths) {
    std::map<int, int> bytes = Plane(width).loaded_bytes(*kernel.body);
    if (bytes[kX] == 0 || bytes[kY] == 0) continue;
    // The width at which a wave loads the fewest bytes.
    const double best = std::sqrt(static_cast<double>(kWave) * bytes[kY] / bytes[kX]);
    return swizzle(*enter, width, static_cast<int>(std::bit_ceil(static_cast<unsigned>(best))));
  }
}

}  // namespace tilewire::cuda
