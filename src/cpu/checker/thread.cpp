#include "cpu/checker/thread.h"

#include "cpu/checker/arguments.h"

namespace tilewire::cpu::check {

void Thread::restart(Point start) {
  point = std::move(start);
  attempt = {};
  quieted = fenced = {};
  accesses.clear();
  arrivals.clear();
  flag_reads.clear();
  if (!acquired.empty()) acquired = Readings();
  if (!relaxed.empty()) relaxed = Readings();
}

Ref<Access> Thread::access_of(const Probe& probe, History& history,
                              const Ref<const Launch>& launch) {
  const std::int32_t parameter = probe.array().parameter;
  const std::int32_t owner = probe.array().pe;
  for (const Ref<Access>& access : accesses) {
    if (access->site == &probe.site && access->parameter == parameter && access->owner == owner) {
      return access;
    }
  }
  const Ref<Access>& access =
      accesses.emplace_back(history.make_access(kind_of(probe.site), point, launch));
  access->site = &probe.site;
  access->parameter = parameter;
  access->owner = owner;
  access->attempt = attempt;
  return access;
}

}  // namespace tilewire::cpu::check
