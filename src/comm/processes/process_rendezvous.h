#pragma once

#include <deque>
#include <map>
#include <tuple>

#include "comm/processes/deadlock_detector.h"
#include "comm/processes/endpoint.h"
#include "comm/processes/launchers.h"
#include "comm/processes/network_memory.h"
#include "sync/rendezvous.h"
#include "sync/transport.h"

namespace tilewire::comm {

/// For a world in which this process is one PE. It serves that PE's host, and its kernels on the
/// CPU.
class ProcessRendezvous final : public sync::Rendezvous, sync::Transport, Endpoint::Listener {
 public:
  /// Collective. Without a network all the PEs are on this machine, and `job` has a name. `poll` is
  /// for every wait on the host.
  static std::unique_ptr<ProcessRendezvous> join(Job job, std::shared_ptr<Network> network,
                                                 sync::InterruptPoll poll);
  ProcessRendezvous(Job job, std::shared_ptr<Network> network, sync::InterruptPoll poll);
  ~ProcessRendezvous() override { endpoint_.stop(Shutdown::alone); }

  [[nodiscard]] bool is_local(int pe) const override { return pe == job_.pe; }
  [[nodiscard]] bool is_neighbour(int pe) const override { return endpoint_.is_neighbour(pe); }

  std::optional<int> agree_on_local_rank() override;
  std::vector<std::string> all_gather(int pe, const ir::Team& team, std::string_view what,
                                      std::string bytes, const sync::InterruptPoll& poll) override;
  std::vector<Descriptor> exchange_descriptors(int pe, const ir::Team& team,
                                               const Descriptor& mine) override;

  [[nodiscard]] const sync::InterruptPoll* interrupt_poll() const override {
    return poll_ ? &poll_ : nullptr;
  }

  [[nodiscard]] sync::Transport* transport() override { return this; }

  void sleep(int /*pe*/, const sync::WaitCondition& condition,
             const sync::InterruptPoll& poll) override {
    sleep_on(condition, poll, /*gathers_world=*/false);
  }
  void wake(int pe) override { endpoint_.wake(pe); }

  /// Returns once every PE has finished, since they may still reach this one's memory and how the
  /// run ends depends on them. In an abandoned world it waits only briefly.
  void finish(int pe) noexcept override;

  /// Says that this PE's program has ended in an error, or will not wait for the others to end. A
  /// failure alone does not, since a program may catch it.
  void abandon();
  /// Whether any PE has said so, or been lost.
  [[nodiscard]] bool is_abandoned() const { return abandoned_; }

  [[nodiscard]] const Job& job() const { return job_; }
  /// Null if all the PEs are on this machine.
  [[nodiscard]] NetworkMemory* network_memory() {
    return network_memory_ ? &*network_memory_ : nullptr;
  }
  /// Such as "shared memory and MPI one-sided operations".
  [[nodiscard]] std::string describe_transport() const;

 private:
  class AllGatherWait;

  struct Peer {
    std::atomic<bool> finished = false;
    std::atomic<bool> lost = false;
    std::atomic<sync::Clock::time_point> last_heartbeat{};
  };

  void send(int pe, std::string_view header, std::span<const std::byte> payload) override;
  void set_receiver(Receiver receiver) override;
  void progress() override { endpoint_.progress(); }
  void quiet() override;
  void announce(const sync::Failure& failure) noexcept override;
  sync::RemoteMemory* memory_of(int pe) override;

  void on_message(Message message) override;
  void on_peer_lost(int pe, const std::string& reason) override;
  void on_error(std::exception_ptr error) noexcept override;
  void tick() override;

  /// Takes the next message of `kind` for the team from each of `senders`, in their order.
  std::vector<Message> collect(MessageKind kind, const ir::Team& team,
                               const std::vector<int>& senders, std::string_view what,
                               const sync::InterruptPoll& poll);
  void deliver(std::string active_message);
  void sleep_on(const sync::WaitCondition& condition, const sync::InterruptPoll& poll,
                bool gathers_world);
  /// A PE that has abandoned the world soon stops answering the search for a deadlock.
  void blame_departed();
  bool spin(const sync::WaitCondition& condition);
  /// Sleeps for a short while, unless `is_over` or a message comes.
  template <class IsOver>
  bool nap(IsOver is_over);
  void await_others();

  const Job job_;
  const sync::InterruptPoll poll_;
  Endpoint endpoint_;
  DeadlockDetector detector_{job_, endpoint_};
  std::optional<NetworkMemory> network_memory_;
  std::vector<Peer> others_;  // by PE
  std::atomic<bool> abandoned_ = false;
  std::int64_t ticks_ = 0;
  /// Of the all-gathers of the whole world: how many have ended here, and how many had ended on the
  /// PEs that have announced a failure.
  std::atomic<std::int64_t> all_gathers_ended_ = 0;
  std::atomic<std::int64_t> all_gathers_before_failure_ = 0;

  std::mutex mutex_;
  /// What has come for the host's collectives, by kind, team and sender.
  std::map<std::tuple<MessageKind, std::int32_t, int>, std::deque<Message>> parts_;

  std::mutex receiver_mutex_;  // guards all below
  Receiver receiver_;
  /// A peer may launch a kernel before this PE has finished making its world.
  std::vector<std::string> unexpected_;
};

}  // namespace tilewire::comm
