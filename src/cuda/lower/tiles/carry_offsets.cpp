#include <algorithm>
#include <unordered_map>
#include <utility>

#include "cuda/analysis/access_layouts.h"
#include "cuda/lower/passes.h"
#include "passes/recompute.h"

namespace tilewire::cuda {
namespace {

using namespace ir;
using passes::Flow;

/// The constant, or the value of one element, that fills `tile`; null if there is none.
Value* filling_of(Value* tile) {
  while (tile->type.size() > 1 && tile->op != nullptr) {
    const OpCode code = tile->op->code;
    if (code == OpCode::constant) return tile;
    if (code != OpCode::broadcast && code != OpCode::reshape) break;
    tile = tile->op->operands[0];
  }
  return tile->type.size() == 1 ? tile : nullptr;
}

/// A tile as another, to all of whose elements some scalars are added. Integers wrap, so the order
/// of the additions changes nothing.
struct ShiftedTile {
  Value* base;
  std::vector<std::pair<OpCode, Value*>> steps;  // `add` or `sub`, and a filling

  explicit ShiftedTile(Value* tile) : base(tile) {
    for (const Op* op = base->op; op != nullptr; op = base->op) {
      if (op->code != OpCode::add && op->code != OpCode::sub) return;
      const bool swapped = op->code == OpCode::add && filling_of(op->operands[1]) == nullptr;
      Value* step = filling_of(op->operands[swapped ? 0 : 1]);
      if (step == nullptr) return;
      steps.emplace_back(op->code, step);
      base = op->operands[swapped ? 1 : 0];
    }
  }

  Value* add_steps(Cursor& at, Value* offset) const {
    for (auto [code, step] : steps) {
      if (step->type.size() > 1) {
        step = at.value(OpCode::constant, {}, offset->type, step->op->attrs);
      } else if (!step->type.is_scalar()) {
        step = at.value(OpCode::reshape, {step}, offset->type);
      }
      offset = at.value(code, {offset, step}, offset->type);
    }
    return offset;
  }
};

class Carrier {
 public:
  explicit Carrier(Region& body) : uses_(passes::find_uses(body)) {
    for (const Flow& flow : passes::all_flows(body)) flows_[flow.to].push_back(flow);
  }

  /// Inner regions come first, so that what they give is a sum to those around them.
  void run(Region& region) {
    for (const auto& op : region.ops) {
      for (const auto& inner : op->regions) run(*inner);
      if (!op->has(kControl)) continue;
      if (op->code == OpCode::loop) {
        for (const auto& argument : op->region().arguments) carry(*op, {argument.get()});
      }
      for (std::size_t i = 0; i < op->results.size(); ++i) {
        // A counted loop has one list for what it carries and what it gives.
        carry(*op, op->code == OpCode::for_ ? Values{op->region().argument(i + 1), op->result(i)}
                                            : Values{op->result(i)});
      }
    }
  }

 private:
  /// The tile from outside `op` that each source is a shift of, unless it shifts `carried` itself.
  /// Null if there is none.
  static Value* common_base(const Op& op, const std::vector<ShiftedTile>& sources,
                            const Value* carried) {
    Value* base = nullptr;
    for (const ShiftedTile& source : sources) {
      if (source.base == carried) continue;
      if (passes::is_defined_in(source.base, op) || (base != nullptr && base != source.base))
        return nullptr;
      base = source.base;
    }
    return base;
  }

  /// Makes the `targets` scalars, in place. All that flows into the first also flows into the last.
  void carry(const Op& op, const Values& targets) {
    Value* carried = targets.front();
    const Type tile = carried->type;
    if (!needs_layout(tile) || !is_integer(tile.dtype)) return;
    const std::vector<Flow>& flows = flows_[targets.back()];
    std::vector<ShiftedTile> sources;
    sources.reserve(flows.size());
    for (const Flow& flow : flows) sources.emplace_back(flow.from());
    Value* base = common_base(op, sources, carried);
    if (base == nullptr) return;
    if (std::ranges::all_of(sources, [](const auto& source) { return source.steps.empty(); })) {
      for (Value* target : targets) redirect_uses(target, base);
      return;
    }

    for (Value* target : targets) {
      target->type = Type::scalar(tile.dtype);
      Cursor at = Cursor::after_definition(*target, op.location);
      Value* one =
          at.value(OpCode::reshape, {target}, Type::tile(tile.dtype, Shape(tile.shape.size(), 1)));
      Value* sum = at.value(OpCode::add, {base, at.value(OpCode::broadcast, {one}, tile)}, tile);
      sum->name = target->name;
      uses_[base].push_back(sum->op);
      redirect_uses(target, sum);
    }
    for (std::size_t i = 0; i < flows.size(); ++i) {
      Cursor at = Cursor::before(*flows[i].op);
      Value* start = sources[i].base == base ? at.constant(carried->type, 0) : carried;
      flows[i].from() = sources[i].add_steps(at, start);
    }
  }

  void redirect_uses(Value* from, Value* to) {
    for (Op* user : std::exchange(uses_[from], {})) {
      std::ranges::replace(user->operands, from, to);
      uses_[to].push_back(user);
    }
  }

  passes::Uses uses_;  // of each tile that may still become a scalar
  std::unordered_map<const Value*, std::vector<Flow>> flows_;  // by where they end
};

}  // namespace

void carry_offsets(Kernel& kernel) { Carrier(*kernel.body).run(*kernel.body); }

}  // namespace tilewire::cuda
