#pragma once

#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "cpu/monitors/monitor.h"
#include "passes/origins.h"

namespace tilewire::cpu {

/// What a kernel makes of the values that its waits and atomic accesses read.
///
/// A value steers if it can reach a branch, an index, a mask or an atomic access. A block can rely
/// only on what steers it, so the checker lets it acquire no more than that tells it.
class ReadDependences {
 public:
  /// A comparison or an `and` that steers, one side of which is a value just as it was read; or a
  /// right shift of that value, and each `and` that its result goes to.
  struct Predicate {
    std::size_t side;
    /// The numbers of the accesses that may have read it.
    std::vector<int> readers;
  };

  struct Reader {
    int number = -1;
    Steers steers = Steers::never;
  };

  ReadDependences(const ir::Kernel& kernel, const passes::Origins& origins);

  [[nodiscard]] Reader reader(const ir::Op& access) const;
  /// Null unless `op` is one.
  [[nodiscard]] const Predicate* predicate(const ir::Op& op) const;
  /// See `Site::contends`. A loop that does nothing but poll is a wait, and does not.
  [[nodiscard]] bool contends(const ir::Op& op) const { return contenders_.contains(&op); }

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
  /// `values`, and all that flows into them.
  [[nodiscard]] Values with_sources(Values values) const;
  [[nodiscard]] Values copies_of(const ir::Value* value) const;
  void classify(const ir::Op& access, const Values& all_copies);
  using Tests = std::vector<std::pair<const ir::Op*, std::size_t>>;
  /// False if `value` also steers in some other way.
  bool find_tests(const ir::Value* value, const Values& all_copies, Tests& tests) const;
  void find_contenders(const std::vector<ir::Op*>& ops, const Values& all_copies,
                       const passes::Origins& origins);

  std::unordered_map<const ir::Value*, std::vector<Edge>> edges_;
  std::unordered_map<const ir::Value*, std::vector<const ir::Value*>> sources_;
  /// Each with the operations that it steers.
  std::unordered_multimap<const ir::Value*, const ir::Op*> steer_directly_;
  Values steer_;
  std::unordered_map<const ir::Op*, Reader> readers_;
  std::unordered_map<const ir::Op*, Predicate> predicates_;
  std::unordered_set<const ir::Op*> contenders_;
};

}  // namespace tilewire::cpu
