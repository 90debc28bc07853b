#include "cpu/monitors/traffic.h"

#include <mutex>

#include "cpu/monitors/footprint.h"
#include "sync/team_ranks.h"

namespace tilewire::cpu {
namespace {

using ir::OpCode;

class TrafficCounter final : public Monitor {
 public:
  explicit TrafficCounter(Traffic& traffic) : traffic_(traffic) {}

  Outcome visit(const Probe& probe) override {
    const Site& site = probe.site;
    if (site.is_access() && probe.array().pe != probe.block.launch->pe) count_access(probe);
    if (site.is_collective() && site.has_result && !probe.block.wait) count_collective(probe);
    return probe.proceed();
  }

 private:
  void count_access(const Probe& probe) {
    const std::lock_guard lock(mutex_);
    footprint_.find(probe);
    std::vector<std::int64_t>& counts = probe.site.code == OpCode::signal ? traffic_.signalled
                                        : probe.site.writes()             ? traffic_.sent
                                                                          : traffic_.fetched;
    counts[probe.array().pe] += static_cast<std::int64_t>(footprint_.bytes());
  }

  void count_collective(const Probe& probe) {
    const Site& site = probe.site;
    const ir::Team team = probe.team();
    const int me = probe.block.launch->pe;
    if (site.code == OpCode::pe_broadcast) {
      if (probe.block.get<std::int32_t>(probe.operand(1)) != sync::rank_of(team, me)) return;
    }
    const bool has_rows = site.code == OpCode::reduce_scatter || site.code == OpCode::all_to_all;
    const std::int64_t bytes =
        site.first.size() / (has_rows ? site.first.shape[0] : 1) * probe.width();
    const std::lock_guard lock(mutex_);
    for (int rank = 0; rank < team.size; ++rank) {
      if (const int pe = sync::member_of(team, rank); pe != me) traffic_.sent[pe] += bytes;
    }
  }

  std::mutex mutex_;
  Traffic& traffic_;
  Footprint footprint_;
};

}  // namespace

std::unique_ptr<Monitor> make_traffic_counter(Traffic& traffic, int n_pes) {
  for (auto* counts : {&traffic.sent, &traffic.fetched, &traffic.signalled}) {
    counts->resize(std::max<std::size_t>(counts->size(), n_pes));
  }
  return std::make_unique<TrafficCounter>(traffic);
}

}  // namespace tilewire::cpu
