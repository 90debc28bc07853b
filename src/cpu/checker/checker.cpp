#include "cpu/checker/checker.h"

#include "cpu/checker/arguments.h"
#include "cpu/checker/history.h"
#include "cpu/checker/launch_check.h"

namespace tilewire::cpu::check {

Checker::Checker(int n_pes) : history_(std::make_unique<History>(n_pes)) {}
Checker::~Checker() = default;

void Checker::watch(const std::shared_ptr<std::byte>& memory, std::size_t bytes, bool blank) {
  if (blank) {
    std::fill_n(reinterpret_cast<std::uint32_t*>(memory.get()), bytes / sizeof(kBlankWord),
                kBlankWord);
    for (std::size_t at = bytes - bytes % sizeof(kBlankWord); at < bytes; ++at) {
      memory.get()[at] = blank_byte(at);
    }
  }
  const std::lock_guard lock(history_->mutex);
  history_->watch(memory, bytes, blank);
}

void Checker::copy_on_host(int pe, const tilewire::ArrayView& view, bool writes,
                           const Location& line) {
  Footprint footprint;
  footprint.find(view);
  History& history = *history_;
  const std::lock_guard lock(history.mutex);
  Watched* watched = history.find_symmetric(view.data);
  if (watched == nullptr) return;
  const Ref<Launch> launch = history.begin_launch(pe);
  launch->host_line = line;
  launch->arrays.push_back(name_array(0, "the copy's elements ", view));
  const Point point{{.pe = pe, .launch = history.hosts[pe].next_launch}, launch->at_start};
  const AccessKind kind = writes ? AccessKind::write : AccessKind::read;
  history.touch(*watched, footprint.runs(),
                history.make_access(kind, point, Ref<const Launch>(launch.get())), pe, 0);
  history.end_launch(pe, launch->at_start);
}

void Checker::arrive(int pe, const ir::Team& team) {
  History& history = *history_;
  const std::lock_guard lock(history.mutex);
  History::Host& host = history.hosts[pe];
  const Point now{{.pe = pe, .tick = 0, .launch = host.next_launch}, host.known};
  host.barrier = history.arrive(now, team, -1);
  if (host.barrier->arrived.size() == history.hosts.size()) history.settle(host.barrier->known);
}

void Checker::depart(int pe) {
  const std::lock_guard lock(history_->mutex);
  History::Host& host = history_->hosts[pe];
  host.known = std::exchange(host.barrier, {})->known;
}

void Checker::review() {
  const std::lock_guard lock(history_->mutex);
  history_->review();
}

std::unique_ptr<Monitor> Checker::follow(const LaunchContext& launch,
                                         std::shared_ptr<const Code> code,
                                         std::span<const ir::Argument> arguments) {
  return make_launch_check(*history_, launch, std::move(code), arguments);
}

}  // namespace tilewire::cpu::check
