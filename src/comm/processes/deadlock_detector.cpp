#include "comm/processes/deadlock_detector.h"

#include "support/packing.h"

namespace tilewire::comm {

void DeadlockDetector::on_message(const Message& message) {
  Unpacker fields(message.bytes);
  const auto round = fields.value<std::int64_t>();
  const std::lock_guard lock(mutex_);
  if (message.kind == MessageKind::probe) {
    probes_[message.from] = round;
  } else if (round == round_) {
    answers_[message.from] = {fields.value<std::int64_t>(), fields.value<Endpoint::Counts>(),
                              std::string(fields.text())};
  }
}

void DeadlockDetector::fall_asleep() {
  ++sleep_;
  has_probed_ = false;
  earlier_.clear();
}

std::optional<DeadlockDetector::Report> DeadlockDetector::report(
    const sync::WaitCondition* condition) const {
  // In this order, so that the condition has seen every message that is counted.
  const Endpoint::Counts counts = endpoint_.counts();
  if (condition == nullptr) return Report{sleep_, counts};
  if (condition->is_over()) return std::nullopt;
  return Report{sleep_, counts, condition->describe()};
}

void DeadlockDetector::answer(const sync::WaitCondition* condition) {
  std::unique_lock lock(mutex_);
  std::map<int, std::int64_t> probes = std::exchange(probes_, {});
  lock.unlock();
  if (probes.empty()) return;
  const std::optional<Report> mine = report(condition);
  if (!mine) {
    lock.lock();
    return probes_.merge(probes);
  }
  for (const auto& [pe, round] : probes) {
    endpoint_.send(pe, MessageKind::idle, pack(round, mine->sleep, mine->counts, mine->condition));
  }
}

void DeadlockDetector::search(const sync::WaitCondition& condition) {
  std::unique_lock lock(mutex_);
  if (has_probed_ && std::ssize(answers_) < job_.n_pes - 1) return;
  Reports reports = std::exchange(answers_, {});
  const std::int64_t round = ++round_;
  lock.unlock();

  if (std::exchange(has_probed_, false)) {
    const std::optional<Report> mine = report(&condition);
    if (!mine) return earlier_.clear();
    reports[job_.pe] = *mine;
    if (proves_deadlock(reports)) throw_deadlock(reports, condition.location());
    earlier_ = std::move(reports);
  }
  has_probed_ = true;
  endpoint_.send_to_all(MessageKind::probe, pack(round));
}

bool DeadlockDetector::proves_deadlock(const Reports& reports) const {
  if (earlier_.empty()) return false;
  std::int64_t under_way = 0;
  for (const auto& [pe, report] : reports) {
    if (report.sleep != earlier_.at(pe).sleep) return false;
    under_way += report.counts.sent - report.counts.received;
  }
  return under_way == 0;
}

void DeadlockDetector::throw_deadlock(const Reports& reports, Location location) const {
  std::vector<std::string> conditions;
  bool some_finished = false;
  for (const auto& [pe, report] : reports) {
    conditions.push_back(report.condition);
    some_finished = some_finished || report.condition.empty();
  }
  const bool some_exited = some_finished && job_.lasts_until_exit;
  throw Error(some_exited ? ErrorKind::peer_failed : ErrorKind::deadlock,
              sync::deadlock_message(conditions), std::move(location));
}

}  // namespace tilewire::comm
