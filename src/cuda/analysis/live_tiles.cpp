#include "cuda/analysis/live_tiles.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "cuda/analysis/access_layouts.h"
#include "cuda/analysis/effects.h"
#include "cuda/analysis/shared_layouts.h"
#include "passes/flow.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

class Liveness {
 public:
  explicit Liveness(const Kernel& kernel)
      : uses_(passes::find_uses(*kernel.body)), order_(*kernel.body) {
    const bool multiplies = contains(*kernel.body, OpCode::mma);
    walk(*kernel.body, [&](Op& op) {
      // Elementwise work streams through the registers, and beside an accumulator loads do too.
      if (op.code == OpCode::mma || !op.regions.empty() || (op.has(kReads) && !multiplies))
        stops_.insert(order_.index(op));
      for (const auto& result : op.results) add(result.get(), end_of(op));
      if (!passes::is_loop(op)) return;
      for (const auto& argument : op.region().arguments) add(argument.get(), order_.index(op));
    });
  }

  [[nodiscard]] Peak peak() const {
    std::map<int, std::int64_t> changes;
    for (const int stop : stops_) changes[stop] = 0;
    for (const Range& range : ranges_) {
      changes[range.begin] += tile_bytes(range.tile->type);
      changes[range.end] -= tile_bytes(range.tile->type);
    }
    Peak peak;
    int when = 0;
    std::int64_t live = 0;
    for (const auto& [index, change] : changes) {
      live += change;
      if (live <= peak.bytes || !stops_.contains(index)) continue;
      peak.bytes = live;
      when = index;
    }
    for (const auto& [tile, begin, end] : ranges_) {
      if (begin <= when && when < end &&
          (peak.largest == nullptr || tile_bytes(tile->type) > tile_bytes(peak.largest->type))) {
        peak.largest = tile;
      }
    }
    return peak;
  }

 private:
  /// A result can have the registers of an operand that dies at its operation.
  struct Range {
    Value* tile;
    int begin;
    int end;
  };

  [[nodiscard]] int end_of(const Op& op) const {
    return order_.index(op.regions.empty() ? op : op.regions.back()->terminator());
  }

  void add(Value* tile, int begin) {
    if (!needs_layout(tile->type)) return;
    if (is_recomputed(tile)) return void(recomputed_.insert(tile));
    if (is_only_a_factor(tile)) return;
    int end = begin;
    for (Op* user : uses_[tile]) {
      const Op& outer = *passes::ancestor_in(*passes::home_of(tile), *user);
      end = std::max(
          end, &outer != user && passes::is_loop(outer) ? end_of(outer) : order_.index(*user));
    }
    ranges_.push_back({tile, begin, end});
  }

  [[nodiscard]] bool is_recomputed(const Value* tile) const {
    const Op* op = tile->op;
    if (op == nullptr || !op->has(kPure) || !op->regions.empty() || op->code == OpCode::mma)
      return false;
    if (op->code == OpCode::broadcast && op->operands[0]->type.size() < tile->type.size())
      return true;
    return std::ranges::all_of(op->operands, [&](const Value* operand) {
      return is_single(operand) || recomputed_.contains(operand);
    });
  }

  bool is_only_a_factor(const Value* tile) {
    return std::ranges::all_of(uses_[tile], [&](const Op* user) {
      if (user->code == OpCode::mma) return user->operands[2] != tile;
      const bool passes_on = relabels(*user) || user->code == OpCode::bitcast ||
                             (user->code == OpCode::convert && tile->op != nullptr &&
                              !tile->op->has(kControl) && tile->op->code != OpCode::mma);
      return passes_on && is_only_a_factor(user->result());
    });
  }

  passes::Uses uses_;
  passes::ProgramOrder order_;
  std::unordered_set<const Value*> recomputed_;
  std::vector<Range> ranges_;
  std::unordered_set<int> stops_;  // the operations at which every live tile is held whole
};

}  // namespace

Peak peak_of_live_tiles(const Kernel& kernel) { return Liveness(kernel).peak(); }

}  // namespace tilewire::cuda
