#pragma once

#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "cpu/monitor.h"
#include "passes/origins.h"

namespace tilewire::cpu {

/// What a kernel makes of the values that its waits and atomic accesses read.
///
/// A value steers if it can reach a branch, an index, a mask or an atomic access. A block can rely
/// only on what steers it, so the checker lets it acquire no more than that tells it.
class Steering {
 public:
  /// A comparison that steers, one side of which is a value just as it was read.
  struct Judgement {
    std::size_t side;
    /// The numbers of the accesses that may have read it.
    std::vector<int> readers;
  };

  struct Reader {
    int number = -1;
    Steers steers = Steers::never;
  };

  Steering(const ir::Kernel& kernel, const passes::Origins& origins);

  [[nodiscard]] Reader reader(const ir::Op& access) const;
  /// Null unless `op` is one.
  [[nodiscard]] const Judgement* judgement(const ir::Op& op) const;

 private:
  using Values = std::unordered_set<const ir::Value*>;

  struct Edge {
    const ir::Value* to;
    bool copies;
  };

  void link(const ir::Op& op);
  void link_control(const ir::Op& op);
  void link_through_memory(const std::vector<ir::Op*>& ops, const passes::Origins& origins);
  void add_edge(const ir::Value* from, const ir::Value* to, bool copies);
  void spread_steering();
  [[nodiscard]] Values copies_of(const ir::Value* value) const;
  void classify(const ir::Op& access, const Values& all_copies);

  std::unordered_map<const ir::Value*, std::vector<Edge>> edges_;
  std::unordered_map<const ir::Value*, std::vector<const ir::Value*>> sources_;
  Values steer_directly_;
  Values steer_;
  std::unordered_map<const ir::Op*, Reader> readers_;
  std::unordered_map<const ir::Op*, Judgement> judgements_;
};

}  // namespace tilewire::cpu
