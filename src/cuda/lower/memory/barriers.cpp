#include <algorithm>
#include <set>

#include "cuda/analysis/effects.h"
#include "cuda/lower/passes.h"
#include "passes/alignment.h"
#include "passes/flow.h"
#include "passes/origins.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

/// One way in which an operation touches memory.
struct Access {
  enum class Space : std::uint8_t { buffer, array, all_arrays };

  const Op* op;
  Space space;
  const Value* target;  // null for all arrays
  bool writes;
  bool by_leader;
  bool waits = true;    // for the accesses before it that it conflicts with
  bool lingers = true;  // and those after it wait for it
};

/// Whether one thread makes all of an operation's accesses to its array.
bool by_leader(const Op& op) {
  const bool all_read =
      op.has(kReads) && !op.has(kWrites) && !op.has(kNeedsWorld) && !op.attrs.flag(Attr::order);
  const auto is_single_result = [](const auto& result) { return is_single(result.get()); };
  return !all_read && op.code != OpCode::await_previous_grid &&
         std::ranges::all_of(op.operands, is_single) &&
         std::ranges::all_of(op.results, is_single_result);
}

std::vector<Access> accesses_of(const Op& op) {
  using Space = Access::Space;
  if (op.code == OpCode::bulk_copy) return {};  // it has barriers of its own
  std::vector<Access> accesses;
  const bool leader = op.code == OpCode::store_wait || op.code == OpCode::tma_store;
  for (const Value* operand : op.operands) {
    if (operand->op == nullptr || operand->op->code != OpCode::shared_alloc) continue;
    const bool writes = op.code == OpCode::shared_store || op.code == OpCode::store_wait;
    accesses.push_back({&op, Space::buffer, operand, writes, leader, op.code != OpCode::store_wait,
                        op.code != OpCode::tma_store});
  }
  if (op.code == OpCode::store_wait && !op.operands.empty() && op.operands[0]->type.is_array()) {
    accesses.push_back({&op, Space::array, op.operands[0], true, true, false});
  }
  if (touches_array(op)) {
    accesses.push_back(
        {&op, Space::array, op.operands[0], op.has(kWrites), by_leader(op), true, !leader});
  }
  const bool orders_others = op.code == OpCode::send && op.operands.size() == 1 &&
                             op.operands[0]->op->attrs.get<Role>(Attr::from) == Role::consumer;
  if (op.has(kCollective)) return accesses;  // it has barriers of its own
  const bool acquiring = acquires(op) && op.code != OpCode::await_previous_grid;
  if (acquiring || releases(op) || orders_others) {
    accesses.push_back({&op, Space::all_arrays, nullptr, true, by_leader(op),
                        releases(op) || orders_others, acquiring});
  }
  return accesses;
}

/// Tracks the accesses since the last barrier along every path, until nothing changes.
class Analysis {
 public:
  explicit Analysis(const Kernel& kernel) : origins_(kernel), alignment_(kernel) {}

  void run(Region& role) {
    walk(role, [&](const Op& op) {
      for (const Access& access : accesses_of(op)) {
        ids_[&op].push_back(accesses_.size());
        accesses_.push_back(access);
      }
    });
    for (changed_ = true; changed_;) {
      changed_ = false;
      visit(role, {});
    }
    for (Op* op : all_ops(role)) {
      if (fenced_.contains(op)) Cursor::before(*op).add(OpCode::barrier);
    }
  }

 private:
  using Pending = std::set<std::size_t>;

  /// Returns what is pending where the region yields.
  Pending visit(const Region& region, Pending pending) {
    for (const auto& op : region.ops) {
      if (op->code == OpCode::if_) {
        Pending joined = visit(op->region(0), pending);
        joined.merge(visit(op->region(1), pending));
        pending = std::move(joined);
      } else if (passes::is_loop(*op)) {
        heads_[op.get()].merge(pending);
        visit(op->region(), heads_[op.get()]);
        pending = exits_[op.get()];
        if (op->code == OpCode::for_)
          pending.insert(heads_[op.get()].begin(), heads_[op.get()].end());
      } else if (op->code == OpCode::continue_ || op->code == OpCode::break_) {
        Pending& target = (op->code == OpCode::break_ ? exits_ : heads_)[target_of(*op)];
        const std::size_t before = target.size();
        target.merge(pending);
        changed_ = changed_ || target.size() != before;
        return {};
      } else {
        step(*op, pending);
      }
    }
    return pending;
  }

  void step(const Op& op, Pending& pending) {
    // Blocks are not ordered with one another, even on one CTA.
    if (op.code == OpCode::enter_block) {
      std::erase_if(pending,
                    [&](std::size_t id) { return accesses_[id].space != Access::Space::buffer; });
    }
    if (op.code == OpCode::arrive || op.code == OpCode::await_arrivals) pending.clear();
    const auto found = ids_.find(&op);
    if (found == ids_.end()) return;
    for (const std::size_t id : found->second) {
      if (std::ranges::any_of(pending, [&](std::size_t earlier) {
            return conflict(accesses_[earlier], accesses_[id]);
          })) {
        fenced_.insert(&op);
      }
    }
    if (fenced_.contains(&op)) pending.clear();
    for (const std::size_t id : found->second) {
      if (accesses_[id].lingers) pending.insert(id);
    }
  }

  [[nodiscard]] bool conflict(const Access& earlier, const Access& later) const {
    using Space = Access::Space;
    if (!later.waits || !(earlier.writes || later.writes) || (earlier.by_leader && later.by_leader))
      return false;
    if ((earlier.space == Space::buffer) != (later.space == Space::buffer)) return false;
    if (earlier.space == Space::all_arrays || later.space == Space::all_arrays) return true;
    if (earlier.space == Space::array) {
      return origins_.may_overlap(earlier.target, later.target) &&
             !same_threads(*earlier.op, *later.op);
    }
    const auto begin = [](const Access& access) {
      return access.target->op->attrs.get(Attr::offset);
    };
    const auto end = [&](const Access& access) {
      return begin(access) + access.target->op->attrs.get(Attr::bytes);
    };
    return begin(earlier) < end(later) && begin(later) < end(earlier);
  }

  /// Whether two accesses give each element of the array to one thread: they cut it into the same
  /// grid of tiles, and lay those out alike.
  [[nodiscard]] bool same_threads(const Op& a, const Op& b) const {
    const auto on_grid = [&](const Op& op) {
      if (op.code != OpCode::load && op.code != OpCode::store) return false;
      const Type& tile = passes::accessed_tile(op)->type;
      return alignment_.off_grid_axes(op, tile.shape) == 0 && tile.layout &&
             tile.layout->copy_bits() == 0;
    };
    return on_grid(a) && on_grid(b) && origins_.are_indexed_alike(a.operands[0], b.operands[0]) &&
           passes::accessed_tile(a)->type == passes::accessed_tile(b)->type;
  }

  passes::Origins origins_;
  passes::Alignment alignment_;
  std::vector<Access> accesses_;
  std::unordered_map<const Op*, std::vector<std::size_t>> ids_;
  std::unordered_map<const Op*, Pending> heads_;
  std::unordered_map<const Op*, Pending> exits_;
  std::set<const Op*> fenced_;
  bool changed_ = false;
};

}  // namespace

void insert_barriers(Kernel& kernel) {
  for (const Op* role : roles_of(kernel)) {
    if (role->attrs.get(Attr::threads) > 1) Analysis(kernel).run(role->region());
  }
}

}  // namespace tilewire::cuda
