#pragma once

#include "cpu/block.h"
#include "cpu/world_state.h"
#include "ir/ir.h"
#include "support/format.h"

namespace tilewire::cpu {

/// The optional last operand of an operation that names, counts or joins PEs.
class TeamOperand {
 public:
  explicit TeamOperand(const ir::Op& op)
      : given_(!op.operands.empty() && op.operands.back()->type.is_team()),
        position_(op.results.size() + op.operands.size() - 1) {}

  /// `slots` are all those of the step.
  [[nodiscard]] ir::Team read(const Block& block, const Slot* slots) const {
    if (given_) return *block.get<const ir::Team*>(slots[position_]);
    return {.size = block.launch->world->rendezvous.n_pes()};
  }

 private:
  bool given_;
  std::size_t position_;
};

inline void require_member(const char* name, std::int32_t rank, const ir::Team& team) {
  if (rank >= 0 && rank < team.size) return;
  throw Error(ErrorKind::comm, format("{} {} is out of range: the {}PEs are 0 to {}", name, rank,
                                      team.id == 0 ? "" : "team's ", team.size - 1));
}

}  // namespace tilewire::cpu
