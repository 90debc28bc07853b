#include "comm/processes/post.h"

#include <algorithm>

#include "comm/processes/shared_memory.h"
#include "cpu/waiting.h"
#include "support/format.h"

namespace tilewire::comm {
namespace {

using namespace std::chrono_literals;

/// How long the pump sleeps. A network cannot wake it, and serves one-sided operations only while
/// it is asked for letters.
constexpr std::chrono::microseconds kRestOnOneMachine = 5ms;
constexpr std::chrono::microseconds kRestOnNetwork = 200us;
constexpr std::chrono::milliseconds kTick = 100ms;

bool can_end_a_wait(Topic topic) { return topic <= Topic::descriptor; }

// A PE's mailbox is its doorbell, and then a ring from each neighbour.

std::size_t mailbox_bytes(const Job& job) {
  return sizeof(Doorbell) + job.neighbours.size() * sizeof(Ring);
}

Doorbell& bell_in(std::byte* mailbox) { return *reinterpret_cast<Doorbell*>(mailbox); }

Ring& ring_in(std::byte* mailbox, const Job& job, int from) {
  const auto place = std::ranges::find(job.neighbours, from) - job.neighbours.begin();
  return reinterpret_cast<Ring*>(mailbox + sizeof(Doorbell))[place];
}

}  // namespace

Post::Post(const Job& job, std::shared_ptr<Network> network, const cpu::InterruptPoll& poll)
    : job_(job),
      network_(std::move(network)),
      sockets_(std::in_place, job, poll),
      bells_(job.n_pes),
      links_(job.n_pes) {
  exchange_mailboxes(poll);
}

void Post::exchange_mailboxes(const cpu::InterruptPoll& poll) {
  const Descriptor mine = make_shared_memory(mailbox_bytes(job_));
  mailbox_ = map_shared_memory(mine, mailbox_bytes(job_));
  bells_[job_.pe] = &bell_in(mailbox_.get());
  std::vector<int> absent = job_.neighbours;
  std::erase(absent, job_.pe);
  for (const int pe : absent) sockets_->send(pe, {}, mine);

  const auto link = [&](Message message) {
    const int pe = message.from;
    if (std::erase(absent, pe) == 0) return early_.push_back(std::move(message));
    const std::shared_ptr<std::byte> theirs =
        map_shared_memory(message.descriptor, mailbox_bytes(job_));
    Doorbell& bell = *(bells_[pe] = &bell_in(theirs.get()));
    // NOLINTNEXTLINE(modernize-make-unique): an aggregate, whose members cannot move
    links_[pe].reset(new Link{pe, theirs, Outbox(ring_in(theirs.get(), job_, job_.pe), bell),
                              Inbox(ring_in(mailbox_.get(), job_, pe), pe, bell)});
  };
  const auto lose = [&](int pe) {
    if (links_[pe]) return early_losses_.push_back(pe);
    throw Error(ErrorKind::peer_failed,
                format("PE {} stops because PE {} ended as the world started", job_.pe, pe));
  };
  for (const auto since = cpu::Clock::now(); !absent.empty();) {
    if (cpu::has_timed_out(since, job_.timeout_seconds)) {
      throw_timeout(job_, cpu::describe_pes(absent) + " to start");
    }
    sockets_->receive(cpu::kInterruptPollInterval, link, lose);
    if (poll) poll();
  }
}

void Post::start(Listener& listener) {
  listener_ = &listener;
  pump_ = std::make_unique<std::thread>([this] { pump(); });
}

void Post::stop(Parting parting) noexcept {
  if (stopped_.exchange(true)) return;
  // The child of a fork has no pump, and no part in the network.
  if (process_.is_inherited()) {
    [[maybe_unused]] const std::thread* leaked = pump_.release();
    return;
  }
  if (pump_) pump_->join();
  sockets_.reset();
  if (network_) network_->close(parting);
}

void Post::pump() noexcept {
  const auto hear = [this](Message message) {
    const std::lock_guard lock(hearing_);
    hand_over(std::move(message));
    bell().ring();
  };
  const auto lose = [this](int pe) {
    const std::lock_guard lock(hearing_);
    take_in();
    links_[pe]->lost = true;
    listener_->lose(pe, "its process was killed, crashed or exited without leaving the world");
    bell().ring();
  };
  try {
    for (Message& message : early_) hear(std::move(message));
    for (const int pe : early_losses_) lose(pe);
    for (auto ticked = cpu::Clock::now(); !stopped_;) {
      sockets_->receive(network_ ? kRestOnNetwork : kRestOnOneMachine, hear, lose);
      progress();
      if (cpu::Clock::now() - ticked < kTick) continue;
      ticked = cpu::Clock::now();
      listener_->tick();
    }
  } catch (...) {
    listener_->break_down(std::current_exception());
  }
}

void Post::send(int pe, Topic topic, std::string_view head, std::string_view tail) {
  if (stopped_ || process_.is_inherited()) return;
  if (can_end_a_wait(topic)) ++sent_;
  if (Link* link = links_[pe].get()) {
    if (!link->lost) link->outbox.send(topic, head, tail);
    return;
  }
  // The topic goes last, so that taking it off leaves a tile where it is, and aligned.
  std::string letter;
  letter.reserve(head.size() + tail.size() + 1);
  letter.append(head).append(tail).push_back(static_cast<char>(topic));
  network_->send(pe, std::move(letter));
}

void Post::send_to_all(Topic topic, std::string_view bytes) {
  for (int pe = 0; pe < job_.n_pes; ++pe) {
    if (pe != job_.pe) send(pe, topic, bytes);
  }
}

void Post::send_descriptor(int pe, std::string_view bytes, const Descriptor& descriptor) {
  if (stopped_) return;
  ++sent_;
  sockets_->send(pe, bytes, descriptor);
}

void Post::progress() {
  if (stopped_) return;
  const std::lock_guard lock(hearing_);
  take_in();
}

void Post::take_in() {
  bool heard_any = false;
  for (const int pe : job_.neighbours) {
    if (pe == job_.pe) continue;
    Link& link = *links_[pe];
    link.outbox.flush();
    while (std::optional<Message> message = link.inbox.take()) {
      hand_over(std::move(*message));
      heard_any = true;
    }
  }
  while (network_) {
    std::optional<Network::Letter> letter = network_->receive(Network::kAnyone);
    if (!letter) break;
    heard_any = true;
    if (letter->is_loss) {
      // It names both ends, since the lost PE may live to read it.
      listener_->lose(letter->from,
                      format("PE {} cannot reach PE {}: {}", job_.pe, letter->from, letter->bytes));
      continue;
    }
    const auto topic = static_cast<Topic>(letter->bytes.back());
    letter->bytes.pop_back();
    hand_over({letter->from, topic, std::move(letter->bytes)});
  }
  if (heard_any) bell().ring();
}

void Post::hand_over(Message message) {
  const bool counts = can_end_a_wait(message.topic);
  listener_->hear(std::move(message));
  if (counts) ++heard_;
}

bool Post::has_sent_all() {
  return std::ranges::all_of(
      links_, [](const auto& link) { return !link || link->lost || link->outbox.flush(); });
}

void Post::wake(int pe) const {
  if (bells_[pe] != nullptr) bells_[pe]->ring();
}

}  // namespace tilewire::comm
