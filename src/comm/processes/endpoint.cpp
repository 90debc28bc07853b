#include "comm/processes/endpoint.h"

#include <algorithm>

#include "comm/processes/shared_memory.h"
#include "support/format.h"
#include "sync/wait.h"

namespace tilewire::comm {
namespace {

using namespace std::chrono_literals;

/// How long the pump sleeps. A network cannot wake it, and serves one-sided operations only while
/// it is asked for packets.
constexpr std::chrono::microseconds kRestOnOneMachine = 5ms;
constexpr std::chrono::microseconds kRestOnNetwork = 200us;
constexpr std::chrono::milliseconds kTick = 100ms;

bool can_end_a_wait(MessageKind kind) { return kind <= MessageKind::descriptor; }

// A PE's mailbox is its doorbell, and then a ring from each neighbour.

std::size_t mailbox_bytes(const Job& job) {
  return sizeof(Doorbell) + job.neighbours.size() * sizeof(RingBuffer);
}

Doorbell& bell_in(std::byte* mailbox) { return *reinterpret_cast<Doorbell*>(mailbox); }

RingBuffer& ring_in(std::byte* mailbox, const Job& job, int from) {
  const auto place = std::ranges::find(job.neighbours, from) - job.neighbours.begin();
  return reinterpret_cast<RingBuffer*>(mailbox + sizeof(Doorbell))[place];
}

}  // namespace

Endpoint::Endpoint(const Job& job, std::shared_ptr<Network> network,
                   const sync::InterruptPoll& poll)
    : job_(job),
      network_(std::move(network)),
      sockets_(std::in_place, job, poll),
      bells_(job.n_pes),
      links_(job.n_pes) {
  exchange_mailboxes(poll);
}

void Endpoint::exchange_mailboxes(const sync::InterruptPoll& poll) {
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
  const auto on_peer_lost = [&](int pe) {
    if (links_[pe]) return early_losses_.push_back(pe);
    throw Error(ErrorKind::peer_failed,
                format("PE {} stops because PE {} ended as the world started", job_.pe, pe));
  };
  for (const auto since = sync::Clock::now(); !absent.empty();) {
    if (sync::has_timed_out(since, job_.timeout_seconds)) {
      throw_timeout(job_, sync::describe_pes(absent) + " to start");
    }
    sockets_->receive(sync::kInterruptPollInterval, link, on_peer_lost);
    if (poll) poll();
  }
}

void Endpoint::start(Listener& listener) {
  listener_ = &listener;
  pump_ = std::make_unique<std::thread>([this] { pump(); });
}

void Endpoint::stop(Shutdown how) noexcept {
  if (stopped_.exchange(true)) return;
  // The child of a fork has no pump, and no part in the network.
  if (process_.is_inherited()) {
    [[maybe_unused]] const std::thread* leaked = pump_.release();
    return;
  }
  if (pump_) pump_->join();
  sockets_.reset();
  if (network_) network_->close(how);
}

void Endpoint::pump() noexcept {
  const auto on_message = [this](Message message) {
    const std::lock_guard lock(receive_mutex_);
    dispatch(std::move(message));
    bell().ring();
  };
  const auto on_peer_lost = [this](int pe) {
    const std::lock_guard lock(receive_mutex_);
    receive_all();
    links_[pe]->lost = true;
    listener_->on_peer_lost(pe,
                            "its process was killed, crashed or exited without leaving the world");
    bell().ring();
  };
  try {
    for (Message& message : early_) on_message(std::move(message));
    for (const int pe : early_losses_) on_peer_lost(pe);
    for (auto ticked = sync::Clock::now(); !stopped_;) {
      sockets_->receive(network_ ? kRestOnNetwork : kRestOnOneMachine, on_message, on_peer_lost);
      progress();
      if (sync::Clock::now() - ticked < kTick) continue;
      ticked = sync::Clock::now();
      listener_->tick();
    }
  } catch (...) {
    listener_->on_error(std::current_exception());
  }
}

void Endpoint::send(int pe, MessageKind kind, std::string_view head, std::string_view tail) {
  if (stopped_ || process_.is_inherited()) return;
  if (can_end_a_wait(kind)) ++sent_;
  if (Link* link = links_[pe].get()) {
    if (!link->lost) link->outbox.send(kind, head, tail);
    return;
  }
  // The kind goes last, so that taking it off leaves a tile where it is, and aligned.
  std::string packet;
  packet.reserve(head.size() + tail.size() + 1);
  packet.append(head).append(tail).push_back(static_cast<char>(kind));
  network_->send(pe, std::move(packet));
}

void Endpoint::send_to_all(MessageKind kind, std::string_view bytes) {
  for (int pe = 0; pe < job_.n_pes; ++pe) {
    if (pe != job_.pe) send(pe, kind, bytes);
  }
}

void Endpoint::send_descriptor(int pe, std::string_view bytes, const Descriptor& descriptor) {
  if (stopped_) return;
  ++sent_;
  sockets_->send(pe, bytes, descriptor);
}

void Endpoint::progress() {
  if (stopped_) return;
  const std::lock_guard lock(receive_mutex_);
  receive_all();
}

void Endpoint::receive_all() {
  bool received_any = false;
  for (const int pe : job_.neighbours) {
    if (pe == job_.pe) continue;
    Link& link = *links_[pe];
    link.outbox.flush();
    while (std::optional<Message> message = link.inbox.take()) {
      dispatch(std::move(*message));
      received_any = true;
    }
  }
  while (network_) {
    std::optional<Network::Packet> packet = network_->receive(Network::kAnyone);
    if (!packet) break;
    received_any = true;
    if (packet->is_loss) {
      // It names both ends, since the lost PE may live to read it.
      listener_->on_peer_lost(packet->from, format("PE {} cannot reach PE {}: {}", job_.pe,
                                                   packet->from, packet->bytes));
      continue;
    }
    const auto kind = static_cast<MessageKind>(packet->bytes.back());
    packet->bytes.pop_back();
    dispatch({packet->from, kind, std::move(packet->bytes)});
  }
  if (received_any) bell().ring();
}

void Endpoint::dispatch(Message message) {
  const bool counts = can_end_a_wait(message.kind);
  listener_->on_message(std::move(message));
  if (counts) ++received_;
}

bool Endpoint::has_sent_all() {
  return std::ranges::all_of(
      links_, [](const auto& link) { return !link || link->lost || link->outbox.flush(); });
}

void Endpoint::wake(int pe) const {
  if (bells_[pe] != nullptr) bells_[pe]->ring();
}

}  // namespace tilewire::comm
