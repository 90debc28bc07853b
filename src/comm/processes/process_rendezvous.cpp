#include "comm/processes/process_rendezvous.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "support/format.h"
#include "support/packing.h"
#include "sync/team_ranks.h"

namespace tilewire::comm {
namespace {

using namespace std::chrono_literals;
using sync::Clock;

/// A wait first spins, then gives its core to whoever wants it, and only then sleeps, since being
/// woken takes tens of microseconds.
constexpr auto kSpin = 4us;
constexpr auto kSpinAndYield = 200us;
/// A flag may also be written by a plain store, or by the host, and neither wakes anyone.
constexpr auto kLongestNap = 10ms;
/// Shorter waits take no part in deadlock detection.
constexpr auto kSuspiciousWait = 20ms;
/// How long the PEs of an abandoned world wait for each other. A launcher kills them all when the
/// first exits, and each should have raised its own error by then.
constexpr auto kGrace = 2s;
constexpr int kTicksBetweenHeartbeats = 10;

std::exception_ptr comm_error(const std::string& message) {
  return std::make_exception_ptr(Error(ErrorKind::comm, message));
}

std::string message_of(const std::exception_ptr& error) {
  try {
    if (error) std::rethrow_exception(error);
  } catch (const Error& known) {
    return known.what();
  } catch (...) {  // NOLINT(bugprone-empty-catch): Python's message would need its lock
  }
  return "it was interrupted";
}

/// The members of `team` but `pe` that pass `keep`.
template <class Keep>
std::vector<int> others_in(const ir::Team& team, int pe, Keep keep) {
  std::vector<int> pes;
  for (int rank = 0; rank < team.size; ++rank) {
    const int member = sync::member_of(team, rank);
    if (member != pe && keep(member)) pes.push_back(member);
  }
  return pes;
}

}  // namespace

class ProcessRendezvous::AllGatherWait final : public sync::WaitCondition {
 public:
  AllGatherWait(ProcessRendezvous& owner, MessageKind kind, std::int32_t team,
                const std::vector<int>& senders, std::string_view what)
      : owner_(owner), kind_(kind), team_(team), senders_(senders), what_(what) {}

  [[nodiscard]] bool is_over() const override { return absent().empty(); }
  [[nodiscard]] std::string describe() const override {
    return format("PE {} waits for {}", owner_.job_.pe, awaited());
  }
  void check_deadline() const override {
    if (sync::has_timed_out(since_, owner_.job_.timeout_seconds) && !is_over()) {
      throw_timeout(owner_.job_, awaited());
    }
  }

 private:
  [[nodiscard]] std::vector<int> absent() const {
    const std::lock_guard lock(owner_.mutex_);
    std::vector<int> pes = senders_;
    std::erase_if(pes, [&](int pe) { return owner_.parts_.contains({kind_, team_, pe}); });
    return pes;
  }
  [[nodiscard]] std::string awaited() const {
    return format("{} to reach {}", sync::describe_pes(absent()), what_);
  }

  ProcessRendezvous& owner_;
  MessageKind kind_;
  std::int32_t team_;
  const std::vector<int>& senders_;
  std::string_view what_;
  Clock::time_point since_ = Clock::now();
};

std::unique_ptr<ProcessRendezvous> ProcessRendezvous::join(Job job,
                                                           std::shared_ptr<Network> network,
                                                           sync::InterruptPoll poll) {
  job.neighbours.resize(job.n_pes);
  std::iota(job.neighbours.begin(), job.neighbours.end(), 0);
  if (network) {
    exchange_greetings(job, *network, poll);
    if (std::ssize(job.neighbours) == job.n_pes)
      std::exchange(network, nullptr)->close(Shutdown::in_order);
  }
  return std::make_unique<ProcessRendezvous>(std::move(job), std::move(network), std::move(poll));
}

ProcessRendezvous::ProcessRendezvous(Job job, std::shared_ptr<Network> network,
                                     sync::InterruptPoll poll)
    : sync::Rendezvous(job.n_pes, job.timeout_seconds),
      job_(std::move(job)),
      poll_(std::move(poll)),
      endpoint_(job_, std::move(network), poll_),
      others_(job_.n_pes) {
  occupy_launchers_place();
  if (endpoint_.network() != nullptr) network_memory_.emplace(job_, endpoint_, *this);
  endpoint_.start(*this);
}

std::string ProcessRendezvous::describe_transport() const {
  if (endpoint_.network() == nullptr) return "shared memory";
  return (job_.neighbours.size() > 1 ? "shared memory and " : "") + endpoint_.network()->describe();
}

std::optional<int> ProcessRendezvous::agree_on_local_rank() {
  const LocalRanks mine = find_local_ranks();
  const std::vector<std::string> all =
      all_gather(job_.pe, {.size = job_.n_pes}, "the start of the world", pack(mine), {});
  // Processes that one task has spawned all inherit its rank.
  for (std::size_t launcher = 0; launcher < mine.size(); ++launcher) {
    std::set<int> distinct;
    for (const int pe : job_.neighbours) {
      if (const auto rank = unpack<LocalRanks>(all[pe]).at(launcher)) distinct.insert(*rank);
    }
    if (distinct.size() == job_.neighbours.size()) return mine.at(launcher);
  }
  return std::ranges::find(job_.neighbours, job_.pe) - job_.neighbours.begin();
}

std::vector<std::string> ProcessRendezvous::all_gather(int pe, const ir::Team& team,
                                                       std::string_view what, std::string bytes,
                                                       const sync::InterruptPoll& poll) {
  throw_if_dead(pe);
  const std::vector<int> others = others_in(team, pe, [](int) { return true; });
  for (const int other : others)
    endpoint_.send(other, MessageKind::all_gather, bytes, pack(team.id));
  std::vector<std::string> given(team.size);
  given[sync::rank_of(team, pe)] = std::move(bytes);
  for (Message& part : collect(MessageKind::all_gather, team, others, what, poll)) {
    given[sync::rank_of(team, part.from)] = std::move(part.bytes);
  }
  if (team.id == 0) ++all_gathers_ended_;
  return given;
}

std::vector<Descriptor> ProcessRendezvous::exchange_descriptors(int pe, const ir::Team& team,
                                                                const Descriptor& mine) {
  throw_if_dead(pe);
  const std::vector<int> others = others_in(team, pe, [&](int to) { return is_neighbour(to); });
  for (const int other : others) endpoint_.send_descriptor(other, pack(team.id), mine);
  std::vector<Descriptor> given(team.size);
  for (Message& part :
       collect(MessageKind::descriptor, team, others, "the exchange of memory", {})) {
    given[sync::rank_of(team, part.from)] = std::move(part.descriptor);
  }
  return given;
}

std::vector<Message> ProcessRendezvous::collect(MessageKind kind, const ir::Team& team,
                                                const std::vector<int>& senders,
                                                std::string_view what,
                                                const sync::InterruptPoll& poll) {
  const auto poll_both = [&] {
    if (poll) poll();
    if (poll_) poll_();
  };
  sleep_on(AllGatherWait(*this, kind, team.id, senders, what), poll_both,
           kind == MessageKind::all_gather && team.id == 0);
  const std::lock_guard lock(mutex_);
  std::vector<Message> parts;
  for (const int sender : senders) {
    const auto queue = parts_.find({kind, team.id, sender});
    parts.push_back(std::move(queue->second.front()));
    queue->second.pop_front();
    if (queue->second.empty()) parts_.erase(queue);
  }
  return parts;
}

void ProcessRendezvous::send(int pe, std::string_view header, std::span<const std::byte> payload) {
  endpoint_.send(pe, MessageKind::active, header,
                 {reinterpret_cast<const char*>(payload.data()), payload.size()});
}

void ProcessRendezvous::set_receiver(Receiver receiver) {
  const std::lock_guard lock(receiver_mutex_);
  receiver_ = std::move(receiver);
  for (std::string& message : std::exchange(unexpected_, {})) receiver_(std::move(message));
}

void ProcessRendezvous::deliver(std::string active_message) {
  const std::lock_guard lock(receiver_mutex_);
  if (receiver_) return receiver_(std::move(active_message));
  unexpected_.push_back(std::move(active_message));
}

void ProcessRendezvous::quiet() {
  if (network_memory_) network_memory_->quiet();
}

sync::RemoteMemory* ProcessRendezvous::memory_of(int pe) {
  return is_neighbour(pe) ? nullptr : network_memory();
}

bool ProcessRendezvous::spin(const sync::WaitCondition& condition) {
  for (const auto since = Clock::now();;) {
    endpoint_.progress();
    if (condition.is_over()) return true;
    const auto waited = Clock::now() - since;
    if (waited > kSpinAndYield) return false;
    if (waited > kSpin) std::this_thread::yield();
  }
}

template <class IsOver>
bool ProcessRendezvous::nap(IsOver is_over) {
  Doorbell& bell = endpoint_.bell();
  bell.listen();
  endpoint_.progress();
  const bool over = is_over();
  if (!over) bell.wait(kLongestNap);
  bell.ignore();
  return over;
}

void ProcessRendezvous::sleep_on(const sync::WaitCondition& condition,
                                 const sync::InterruptPoll& poll, bool gathers_world) {
  try {
    if (spin(condition)) return;
    quiet();  // The deadlock detector cannot count puts.
    detector_.fall_asleep();
    const auto since = Clock::now();
    for (auto polled = since, searched = since; !nap([&] { return condition.is_over(); });) {
      if (failure()) {
        if (condition.is_over()) return;  // What ended the wait came just ahead of the failure.
        // A failure may overtake the last part of an all-gather that has ended on another PE. If
        // that is the start of the world, this PE's `main` must still run, to catch the error.
        const bool will_end = gathers_world && all_gathers_ended_ < all_gathers_before_failure_;
        if (!will_end || abandoned_) throw_if_dead(job_.pe);
      }
      const auto now = Clock::now();
      if (now - since > kSuspiciousWait) detector_.answer(&condition);
      if (now - searched > kSuspiciousWait) {
        detector_.search(condition);
        searched = now;
      }
      if (abandoned_ && now - since > kGrace) blame_departed();
      if (!compiles().suspends_timeouts()) condition.check_deadline();
      if (poll && now - polled >= sync::kInterruptPollInterval) {
        poll();
        polled = Clock::now();
      }
    }
  } catch (...) {
    fail(job_.pe, std::current_exception());
    throw;
  }
}

void ProcessRendezvous::blame_departed() {
  for (int pe = 0; pe < job_.n_pes; ++pe) {
    if (others_[pe].lost)
      return fail(pe, comm_error("it has left the world, and others still wait"));
  }
}

void ProcessRendezvous::announce(const sync::Failure& failure) noexcept {
  try {
    // What was received is passed on too: only its neighbours see a process end.
    const std::int32_t culprit = failure.pe < 0 ? job_.pe : failure.pe;
    const std::int64_t ended =
        std::max(all_gathers_ended_.load(), all_gathers_before_failure_.load());
    endpoint_.send_to_all(MessageKind::failed, pack(culprit, ended, message_of(failure.error)));
  } catch (...) {
    abandoned_ = true;
  }
  endpoint_.bell().ring();
}

void ProcessRendezvous::abandon() {
  if (!abandoned_.exchange(true)) endpoint_.send_to_all(MessageKind::abandoned);
  endpoint_.bell().ring();
}

void ProcessRendezvous::on_message(Message message) {
  switch (message.kind) {
    case MessageKind::all_gather:
    case MessageKind::descriptor: {
      const std::size_t length = message.bytes.size() - sizeof(std::int32_t);
      const auto team = Unpacker(std::string_view(message.bytes).substr(length)).value<int32_t>();
      message.bytes.resize(length);
      const std::lock_guard lock(mutex_);
      return parts_[{message.kind, team, message.from}].push_back(std::move(message));
    }
    case MessageKind::active: return deliver(std::move(message.bytes));
    case MessageKind::put:
    case MessageKind::get:
    case MessageKind::update:
    case MessageKind::served: return network_memory()->on_message(std::move(message));
    case MessageKind::probe:
    case MessageKind::idle: return detector_.on_message(message);
    case MessageKind::compiling: return compiles().note_remote();
    case MessageKind::heartbeat: others_[message.from].last_heartbeat = Clock::now(); return;
    case MessageKind::failed: {
      Unpacker fields(message.bytes);
      const int culprit = fields.value<std::int32_t>();
      const auto ended = fields.value<std::int64_t>();
      all_gathers_before_failure_ = std::max(all_gathers_before_failure_.load(), ended);
      return fail(culprit, comm_error(std::string(fields.text())));
    }
    case MessageKind::abandoned: return abandon();  // passed on, since its sender may not reach all
    case MessageKind::finished: others_[message.from].finished = true; return;
  }
}

void ProcessRendezvous::on_peer_lost(int pe, const std::string& reason) {
  others_[pe].lost = true;
  // A neighbour's memory outlives it, but a remote PE must serve its own while this one runs.
  if (others_[pe].finished && (is_neighbour(pe) || others_[job_.pe].finished)) return;
  fail(pe, comm_error(reason));
  abandon();
}

void ProcessRendezvous::on_error(std::exception_ptr error) noexcept {
  fail(job_.pe, error);
  abandoned_ = true;
}

void ProcessRendezvous::tick() {
  if (compiles().is_compiling()) endpoint_.send_to_all(MessageKind::compiling);
  if (++ticks_ % kTicksBetweenHeartbeats != 0) return;
  for (int pe = 0; pe < job_.n_pes; ++pe) {
    if (others_[pe].finished && !is_neighbour(pe)) endpoint_.send(pe, MessageKind::heartbeat);
  }
}

void ProcessRendezvous::finish(int pe) noexcept {
  try {
    others_[pe].finished = true;
    endpoint_.send_to_all(MessageKind::finished);
    await_others();
  } catch (...) {
    on_error(std::current_exception());
  }
  if (std::ranges::any_of(others_, [](const Peer& peer) { return !peer.finished; })) {
    return endpoint_.stop(Shutdown::alone);
  }
  endpoint_.stop(abandoned_ ? Shutdown::after_error : Shutdown::in_order);
}

/// A PE may work on for any time after the others have finished, so this has no timeout. It ends
/// all the same, since a neighbour's death is seen, and a PE elsewhere must send heartbeats.
void ProcessRendezvous::await_others() {
  const auto is_gone = [](const Peer& peer) { return peer.finished || peer.lost; };
  const auto is_over = [&] {
    return std::ranges::all_of(others_, is_gone) && endpoint_.has_sent_all();
  };
  const double timeout = job_.give_up_seconds();
  auto healthy_at = Clock::now();
  for (Peer& peer : others_) peer.last_heartbeat = healthy_at;
  detector_.fall_asleep();
  while (!nap(is_over)) {
    detector_.answer(nullptr);
    if (poll_) poll_();
    if (!abandoned_) healthy_at = Clock::now();
    if (Clock::now() - healthy_at > kGrace) return;
    for (int pe = 0; pe < job_.n_pes; ++pe) {
      const Peer& peer = others_[pe];
      if (is_neighbour(pe) || is_gone(peer) || !sync::has_timed_out(peer.last_heartbeat, timeout)) {
        continue;
      }
      fail(pe, comm_error(format("PE {} has had no sign of life from PE {} for {:g} s", job_.pe, pe,
                                 timeout)));
      abandon();
    }
  }
}

}  // namespace tilewire::comm
