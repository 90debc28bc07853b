#include "cuda/lower/tiles/halving.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "cuda/analysis/effects.h"
#include "cuda/analysis/element_bits.h"
#include "cuda/analysis/operand_axes.h"
#include "passes/alignment.h"
#include "passes/dead_code.h"
#include "passes/flow.h"
#include "passes/origins.h"

// What is computed from a halved tile is halved in place. What it is computed from is halved in a
// copy, since other users may need that whole, or halved along another axis.
namespace tilewire::cuda {
namespace {

using namespace ir;

class Halving {
 public:
  explicit Halving(Kernel& kernel)
      : kernel_(kernel), uses_(passes::find_uses(*kernel.body)), order_(*kernel.body) {
    for (const passes::Flow& flow : passes::all_flows(*kernel.body))
      flows_into_[flow.to].push_back(flow);
  }

  bool run(Value* tile, Axis axis) {
    extent_ = tile->type.shape[axis];
    mark(tile, axis);
    // The accesses in the span may bring in more operations, and those a longer span.
    for (std::size_t known = 0; known != ops_.size() + in_place_.size();) {
      while (!pending_.empty() && !failed_) {
        const auto [value, along] = pending_.back();
        pending_.pop_back();
        follow(value, along);
      }
      known = ops_.size() + in_place_.size();
      if (failed_ || !find_span() || !halves_are_independent()) return false;
    }
    for (const auto& [value, along] : copied_)
      failed_ = failed_ || (in_place_.contains(value) && in_place_[value] != along);
    if (failed_) return false;
    rewrite();
    return true;
  }

 private:
  using Half = std::pair<Value*, Axis>;

  // ---- Which tiles are halved

  void mark(Value* value, Axis axis) {
    const auto [entry, is_new] = in_place_.try_emplace(value, axis);
    failed_ = failed_ || entry->second != axis;
    if (is_new) pending_.emplace_back(value, axis);
  }

  void mark(Op& op, Axis axis) {
    const auto [entry, is_new] = ops_.try_emplace(&op, axis);
    failed_ = failed_ || entry->second != axis;
    if (!is_new) return;
    for (const auto& result : op.results) mark(result.get(), axis);
    need_operands(op, axis);
  }

  void need_operands(const Op& op, Axis axis) {
    // Only its upper bit can be added to the numbers of a smaller `iota`.
    const Shape& shape = subject_of(op)->type.shape;
    if (op.code == OpCode::iota && axis_bits(shape, axis).back() * 2 != element_count(shape))
      failed_ = true;
    for (std::size_t i = 0; i < op.operands.size(); ++i) {
      const std::optional<Axis> along = operand_axis(op, i, axis);
      failed_ = failed_ || !along;
      if (along && *along != kWhole) need(op.operands[i], *along);
    }
  }

  void need(Value* value, Axis axis) {
    const Op* op = value->op;
    if (op == nullptr || op->has(kControl) || op->results.size() > 1 ||
        passes::has_side_effect(*op))
      return mark(value, axis);
    if (!copied_.insert({value, axis}).second) return;
    need_operands(*op, axis);
  }

  void follow(Value* value, Axis axis) {
    if (value->op != nullptr && !value->op->has(kControl)) mark(*value->op, axis);
    for (const passes::Flow& flow : flows_into_[value]) {
      need(flow.from(), axis);
      follow_flows(*flow.op, flow.operand, axis);
    }
    for (Op* user : uses_[value]) {
      for (std::size_t i = 0; i < user->operands.size(); ++i) {
        if (user->operands[i] != value) continue;
        user->has(kControl) || user->has(kTerminator) ? follow_flows(*user, i, axis)
                                                      : follow_operand(*user, i, axis);
      }
    }
  }

  void follow_flows(Op& op, std::size_t operand, Axis axis) {
    for (const passes::Flow& flow : passes::flows_from(op)) {
      if (flow.operand == operand) mark(flow.to, axis);
    }
  }

  void follow_operand(Op& user, std::size_t i, Axis axis) {
    for (Axis own = 0; own < std::ssize(subject_of(user)->type.shape); ++own) {
      if (operand_axis(user, i, own) == axis) return mark(user, own);
    }
    failed_ = true;
  }

  // ---- Which operations run once for each half

  void cover(Op& op) {
    if (first_ == nullptr) first_ = last_ = &op;
    while (passes::ancestor_in(*first_->parent, op) == nullptr ||
           passes::ancestor_in(*first_->parent, op)->has(kTerminator)) {
      first_ = last_ = first_->parent->parent;
    }
    Op* outer = passes::ancestor_in(*first_->parent, op);
    if (order_.index(*outer) < order_.index(*first_)) first_ = outer;
    if (order_.index(*outer) > order_.index(*last_)) last_ = outer;
  }

  [[nodiscard]] std::vector<Op*> span() const {
    std::vector<Op*> ops;
    for (auto at = first_->position; at != std::next(last_->position); ++at)
      ops.push_back(at->get());
    return ops;
  }

  bool find_span() {
    for (const auto& [op, axis] : ops_) cover(*op);
    for (const auto& [value, axis] : in_place_)
      cover(value->op != nullptr ? *value->op : *value->region->parent);
    // A copy of a load must be made where the load is, and not after a later store.
    for (const auto& [value, axis] : copied_) {
      if (!value->op->has(kPure)) cover(*value->op);
    }
    for (std::pair<Op*, Op*> before; before != std::pair{first_, last_};) {
      before = {first_, last_};
      for (Op* op : span()) {
        if (passes::leaves_early(*op)) return false;
        for (const auto& result : op->results) {
          for (Op* user : uses_[result.get()]) cover(*user);
        }
      }
    }
    return true;
  }

  /// A store among the halved operations cannot run twice, but may have a like axis to be halved.
  void mark_bystander(Op& store) {
    const Shape& shape = subject_of(store)->type.shape;
    const auto axis = std::ranges::find(shape, extent_);
    if (axis != shape.end()) mark(store, static_cast<Axis>(axis - shape.begin()));
  }

  bool halves_are_independent() {
    std::vector<Op*> accesses;
    bool repeatable = true;
    const auto visit = [&](Op& op) {
      if (touches_array(op)) accesses.push_back(&op);
      if (op.has(kWrites) && !ops_.contains(&op)) mark_bystander(op);
      if (passes::has_side_effect(op) && !ops_.contains(&op) && op.code != OpCode::assert_)
        repeatable = false;
    };
    for (Op* op : span()) {
      visit(*op);
      for (const auto& region : op->regions) walk(*region, visit);
    }
    const passes::Origins origins(kernel_);
    const passes::Alignment alignment(kernel_);
    // Two accesses may meet if each element of the array falls into the same half of both.
    const auto cut_alike = [&](Op& write, Op& other) {
      const Axis axis = ops_.at(&write);
      const auto is_on_grid = [&](const Op& op) {
        if (op.code != OpCode::load && op.code != OpCode::store) return false;
        const Shape& shape = subject_of(op)->type.shape;
        return shape[axis] == subject_of(write)->type.shape[axis] &&
               (alignment.off_grid_axes(op, shape) >> axis & 1U) == 0;
      };
      if (!origins.are_indexed_alike(write.operands[0], other.operands[0]) || !is_on_grid(write) ||
          !is_on_grid(other)) {
        return false;
      }
      // In place, so that no user is left that reads the whole of it.
      mark(other, axis);
      return true;
    };
    const auto runs_once = [&](const Op& op) {
      return passes::loop_around(op) == passes::loop_around(*first_);
    };
    for (Op* write : accesses) {
      if (!repeatable || !write->has(kWrites)) continue;
      for (Op* other : accesses) {
        if (other == write && runs_once(*write)) continue;
        if (origins.may_overlap(write->operands[0], other->operands[0]) &&
            !cut_alike(*write, *other)) {
          return false;
        }
      }
    }
    return repeatable;
  }

  // ---- The rewrite

  void rewrite() {
    const Type index = Type::scalar(DType::int32);
    const std::vector<Op*> moved = span();
    Cursor before = Cursor::before(*first_);
    Op& loop = before.add(OpCode::for_, {before.constant(index, 0), before.constant(index, 2),
                                         before.constant(index, 1)});
    which_ = loop.add_region().add_argument(index, "half");
    Cursor inside = Cursor::at_end(loop.region(), loop.location);
    for (Op* op : moved) inside.take(*op);
    inside.add(OpCode::continue_);

    // Every copy is made from the shapes as they were, before any changes in place.
    std::vector<std::pair<Value**, Value*>> rewired;
    std::vector<Op*> ops = all_ops(loop.region());
    ops.push_back(&loop);
    for (Op* op : ops) {
      for (const passes::Flow& flow : passes::flows_from(*op)) {
        if (in_place_.contains(flow.to))
          rewired.emplace_back(&flow.from(), half_of(flow.from(), in_place_[flow.to]));
      }
      if (!ops_.contains(op)) continue;
      const Values operands = halved_operands(*op, ops_[op], Cursor::before(*op));
      for (std::size_t i = 0; i < operands.size(); ++i)
        rewired.emplace_back(&op->operands[i], operands[i]);
    }
    for (const auto& [operand, half] : rewired) *operand = half;
    for (const auto& [value, axis] : in_place_) value->type.shape[axis] /= 2;
    passes::remove_dead_code(*kernel_.body);
  }

  Value* offset(Cursor& at, DType dtype, std::int64_t half) const {
    const Type type = Type::scalar(dtype);
    Value* which = type == which_->type ? which_ : at.value(OpCode::convert, {which_}, type);
    return at.value(OpCode::mul, {which, at.constant(type, half)}, type);
  }

  Values halved_operands(const Op& op, Axis axis, Cursor at) {
    Values operands = op.operands;
    for (std::size_t i = 0; i < operands.size(); ++i) {
      const Axis along = operand_axis(op, i, axis).value_or(kWhole);
      if (along != kWhole) operands[i] = half_of(operands[i], along);
    }
    if (op.code == OpCode::load || op.code == OpCode::store) {
      Value*& start = operands[1 + axis];
      Value* shift = offset(at, start->type.dtype, subject_of(op)->type.shape[axis] / 2);
      start = at.value(OpCode::add, {start, shift}, start->type);
    }
    return operands;
  }

  Value* half_of(Value* value, Axis axis) {
    if (in_place_.contains(value)) return value;
    if (const auto made = halves_.find({value, axis}); made != halves_.end()) return made->second;
    Op& op = *value->op;
    Region& body = *which_->region;
    const bool is_inside = passes::ancestor_in(body, op) != nullptr;
    const Cursor place = Cursor::before(is_inside ? op : *first_);
    const Values operands = halved_operands(op, axis, place);
    Cursor at = place;
    ValueMap copies;
    Op& copy = clone(op, at, copies);
    copy.operands = operands;
    Value* half = copy.result();
    half->type.shape[axis] /= 2;
    if (op.code == OpCode::iota) {
      const Type one = Type::tile(DType::int32, Shape(half->type.shape.size(), 1));
      Value* first = at.value(OpCode::reshape, {offset(at, DType::int32, half->type.size())}, one);
      half = at.value(OpCode::add, {half, at.value(OpCode::broadcast, {first}, half->type)},
                      half->type);
    }
    return halves_[{value, axis}] = half;
  }

  Kernel& kernel_;
  passes::Uses uses_;
  passes::ProgramOrder order_;
  std::unordered_map<const Value*, std::vector<passes::Flow>> flows_into_;
  std::unordered_map<Value*, Axis> in_place_;
  std::unordered_map<Op*, Axis> ops_;  // that are halved in place
  std::set<Half> copied_;
  std::vector<Half> pending_;
  std::int64_t extent_ = 0;  // of the axis that is halved
  bool failed_ = false;
  Op* first_ = nullptr;  // the ends of the span, in one region
  Op* last_ = nullptr;
  Value* which_ = nullptr;  // 0 or 1
  std::map<Half, Value*> halves_;
};

}  // namespace

bool halve(Kernel& kernel, Value* tile, Axis axis) { return Halving(kernel).run(tile, axis); }

}  // namespace tilewire::cuda
