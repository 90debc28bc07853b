#pragma once

#include <cstddef>
#include <vector>

#include "ir/ir.h"

/// How values and control move through branches and loops, so that no analysis spells it out again.
namespace tilewire::passes {

/// An operand that becomes a region's argument or an operation's result.
struct Flow {
  ir::Op* op;
  std::size_t operand;
  ir::Value* to;

  [[nodiscard]] ir::Value*& from() const { return op->operands[operand]; }
};

/// The flows that start at `op`: a loop's initial values, or a terminator's operands.
std::vector<Flow> flows_from(ir::Op& op);
std::vector<Flow> all_flows(const ir::Region& region);

bool is_loop(const ir::Op& op);

/// Whether a `for` is known to have a positive step.
bool counts_upward(const ir::Op& loop);

/// The region that defines `value`.
inline ir::Region* home_of(const ir::Value* value) {
  return value->op != nullptr ? value->op->parent : value->region;
}

/// The operation of `region` that is `op` or holds it; null if there is none.
ir::Op* ancestor_in(const ir::Region& region, ir::Op& op);

/// The innermost loop around `op`; null if there is none.
ir::Op* loop_around(const ir::Op& op);

/// Whether `value` may differ from one iteration of `loop` to the next.
bool varies_in(const ir::Value* value, const ir::Op& loop);

/// Whether `value` may differ from one block of a launch to another.
bool varies_by_block(const ir::Value* value);

/// Whether `op` is, or holds, a `break` or `continue` of a loop around it.
bool leaves_early(ir::Op& op);

/// Whether `region` is a branch that ends in a `break` or `continue`.
bool is_exit(const ir::Region& region);

/// Whether `op` lies in such a branch of one of `region`'s own operations.
bool is_on_exit_from(const ir::Region& region, const ir::Op& op);

/// Whether nothing reads `value` once `op` has, so that `op` may update it in place.
bool is_last_use(const ir::Op& op, const ir::Value* value, const std::vector<ir::Op*>& users);

/// Program order within one block, for a kernel that does not change meanwhile.
class ProgramOrder {
 public:
  explicit ProgramOrder(const ir::Region& body);

  /// The operation's place in the order of `walk`.
  [[nodiscard]] int index(const ir::Op& op) const { return indices_.at(&op); }

  /// Whether some run may execute `first` and later `second`.
  [[nodiscard]] bool may_precede(const ir::Op& first, ir::Op& second) const;

 private:
  std::unordered_map<const ir::Op*, int> indices_;
};

/// The operations that read each value, once for each operand.
using Uses = std::unordered_map<const ir::Value*, std::vector<ir::Op*>>;
Uses find_uses(const ir::Region& region);

}  // namespace tilewire::passes
