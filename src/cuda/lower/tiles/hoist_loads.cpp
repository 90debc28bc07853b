#include <algorithm>
#include <unordered_set>

#include "cuda/analysis/effects.h"
#include "cuda/analysis/shared_layouts.h"
#include "cuda/lower/passes.h"
#include "cuda/lower/rewriting.h"
#include "passes/origins.h"

// A load tests for the array's edge in a branch of its own, and ptxas moves nothing across that.
// Left where the user wrote it, each would start only once the arithmetic on the last has its data.
namespace tilewire::cuda {
namespace {

using namespace ir;

constexpr int kMostRegisters = 48;  // that a thread has loads in flight for

bool is_plain_load(const Op& op) {
  return (op.code == OpCode::load || op.code == OpCode::gather) && !op.attrs.flag(Attr::order) &&
         !op.attrs.flag(Attr::network) && multicast_of(op.operands[0]) == nullptr;
}

class Hoister {
 public:
  Hoister(const Kernel& kernel, const Plan& plan)
      : origins_(kernel),
        threads_(plan.threads),
        budget_(std::min(kMostRegisters, plan.most_registers() - plan.registers)) {}

  void run(Region& region) {
    std::vector<Op*> loads;
    for (const auto& op : region.ops) {
      if (is_plain_load(*op)) loads.push_back(op.get());
      if (op->has(kControl)) {
        for (const auto& inner : op->regions) run(*inner);
      }
    }
    int in_flight = 0;
    for (Op* load : loads) {
      const int registers = tile_bytes(load->result()->type) / threads_ / 4;
      const bool has_joined = in_flight + registers <= budget_ && join_earlier_load(*load);
      in_flight = (has_joined ? in_flight : 0) + registers;
    }
  }

 private:
  [[nodiscard]] bool may_pass(Op& op, const Op& load) const {
    if (op.code == OpCode::store || op.code == OpCode::scatter)
      return !op.attrs.flag(Attr::order) && !origins_.may_overlap(op.operands[0], load.operands[0]);
    if (op.code != OpCode::if_) return op.has(kPure) || op.code == OpCode::yield;
    return std::ranges::all_of(op.regions, [&](const auto& region) {
      return std::ranges::all_of(region->ops,
                                 [&](const auto& inner) { return may_pass(*inner, load); });
    });
  }

  /// Moves a load, with the arithmetic that gives its address, right behind the load before it.
  bool join_earlier_load(Op& load) {
    std::vector<Op*> moved{&load};
    std::unordered_set<const Op*> sources;
    const auto note_sources = [&](const Op& op) {
      for (const Value* operand : op.operands) sources.insert(operand->op);
    };
    note_sources(load);
    for (auto at = std::make_reverse_iterator(load.position); at != load.parent->ops.rend(); ++at) {
      Op& op = **at;
      if (sources.contains(&op)) {
        if (!op.has(kPure) || !op.regions.empty() || op.code == OpCode::list_item) return false;
        moved.push_back(&op);
        note_sources(op);
      } else if (is_plain_load(op)) {
        move_behind(op, {moved.rbegin(), moved.rend()});
        return true;
      } else if (!may_pass(op, load)) {
        return false;
      }
    }
    return false;
  }

  passes::Origins origins_;
  int threads_;
  int budget_;
};

}  // namespace

void hoist_loads(Kernel& kernel, const Plan& plan) { Hoister(kernel, plan).run(*kernel.body); }

}  // namespace tilewire::cuda
