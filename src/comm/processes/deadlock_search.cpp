#include "comm/processes/deadlock_search.h"

#include "support/packing.h"

namespace tilewire::comm {

void DeadlockSearch::hear(const Message& message) {
  Unpacker fields(message.bytes);
  const auto round = fields.value<std::int64_t>();
  const std::lock_guard lock(mutex_);
  if (message.topic == Topic::probe) {
    probes_[message.from] = round;
  } else if (round == round_) {
    answers_[message.from] = {fields.value<std::int64_t>(), fields.value<Post::Counts>(),
                              std::string(fields.text())};
  }
}

void DeadlockSearch::fall_asleep() {
  ++sleep_;
  has_probed_ = false;
  earlier_.clear();
}

std::optional<DeadlockSearch::Report> DeadlockSearch::report(const cpu::Blockage* blockage) const {
  // In this order, so that the blockage has seen every message that is counted.
  const Post::Counts counts = post_.counts();
  if (blockage == nullptr) return Report{sleep_, counts};
  if (blockage->is_over()) return std::nullopt;
  return Report{sleep_, counts, blockage->describe()};
}

void DeadlockSearch::answer(const cpu::Blockage* blockage) {
  std::unique_lock lock(mutex_);
  std::map<int, std::int64_t> probes = std::exchange(probes_, {});
  lock.unlock();
  if (probes.empty()) return;
  const std::optional<Report> mine = report(blockage);
  if (!mine) {
    lock.lock();
    return probes_.merge(probes);
  }
  for (const auto& [pe, round] : probes) {
    post_.send(pe, Topic::idle, pack(round, mine->sleep, mine->counts, mine->blockage));
  }
}

void DeadlockSearch::search(const cpu::Blockage& blockage) {
  std::unique_lock lock(mutex_);
  if (has_probed_ && std::ssize(answers_) < job_.n_pes - 1) return;
  Reports reports = std::exchange(answers_, {});
  const std::int64_t round = ++round_;
  lock.unlock();

  if (std::exchange(has_probed_, false)) {
    const std::optional<Report> mine = report(&blockage);
    if (!mine) return earlier_.clear();
    reports[job_.pe] = *mine;
    if (proves_deadlock(reports)) throw_deadlock(reports, blockage.location());
    earlier_ = std::move(reports);
  }
  has_probed_ = true;
  post_.send_to_all(Topic::probe, pack(round));
}

bool DeadlockSearch::proves_deadlock(const Reports& reports) const {
  if (earlier_.empty()) return false;
  std::int64_t under_way = 0;
  for (const auto& [pe, report] : reports) {
    if (report.sleep != earlier_.at(pe).sleep) return false;
    under_way += report.counts.sent - report.counts.heard;
  }
  return under_way == 0;
}

void DeadlockSearch::throw_deadlock(const Reports& reports, Location location) const {
  std::vector<std::string> blockages;
  bool some_finished = false;
  for (const auto& [pe, report] : reports) {
    blockages.push_back(report.blockage);
    some_finished = some_finished || report.blockage.empty();
  }
  const bool some_exited = some_finished && job_.lasts_until_exit;
  throw Error(some_exited ? ErrorKind::peer_failed : ErrorKind::deadlock,
              cpu::deadlock_message(blockages), std::move(location));
}

}  // namespace tilewire::comm
