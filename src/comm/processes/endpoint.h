#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "comm/fork_detector.h"
#include "comm/processes/mailbox.h"
#include "comm/processes/network.h"
#include "comm/processes/sockets.h"

namespace tilewire::comm {

/// Messages between the processes of a job: through shared memory to a neighbour, and through the
/// network to any other. A progress thread receives them while the PE is busy, so no sender
/// depends on the receiver's making a call. Thread-safe, but for `start` and `stop`.
class Endpoint {
 public:
  /// Called by one thread at a time, but for `tick`.
  class Listener {
   public:
    virtual void on_message(Message message) = 0;
    /// A PE is gone, and all that has come from it has been received.
    virtual void on_peer_lost(int pe, const std::string& reason) = 0;
    /// Nothing more can be received.
    virtual void on_error(std::exception_ptr error) noexcept = 0;
    /// About ten times a second.
    virtual void tick() = 0;

   protected:
    ~Listener() = default;
  };

  /// Of the messages that can end a wait. One counts as received once the listener has dealt with
  /// it.
  struct Counts {
    std::int64_t sent;
    std::int64_t received;
  };

  /// Connects to the neighbours. `network` is null if they are all the PEs.
  Endpoint(const Job& job, std::shared_ptr<Network> network, const sync::InterruptPoll& poll);
  ~Endpoint() { stop(Shutdown::alone); }

  void start(Listener& listener);
  /// Closes the network too. Later messages are dropped.
  void stop(Shutdown how) noexcept;

  [[nodiscard]] bool is_neighbour(int pe) const { return bells_[pe] != nullptr; }
  [[nodiscard]] Network* network() const { return network_.get(); }

  /// The two parts arrive as one message, after this process's earlier ones. Never waits.
  void send(int pe, MessageKind kind, std::string_view head = {}, std::string_view tail = {});
  void send_to_all(MessageKind kind, std::string_view bytes = {});
  /// To a neighbour, and in no order with other messages. `descriptor` may be empty.
  void send_descriptor(int pe, std::string_view bytes, const Descriptor& descriptor);

  /// Hands the listener what has arrived, and sends on what did not fit before.
  void progress();
  [[nodiscard]] bool has_sent_all();
  [[nodiscard]] Counts counts() const { return {sent_, received_}; }

  /// This PE's. Every message rings it.
  [[nodiscard]] Doorbell& bell() const { return *bells_[job_.pe]; }
  /// Does nothing for a PE on another machine.
  void wake(int pe) const;

 private:
  /// A neighbour, other than this PE.
  struct Link {
    int pe;
    std::shared_ptr<std::byte> memory;
    Outbox outbox;
    Inbox inbox;
    std::atomic<bool> lost = false;
  };

  void exchange_mailboxes(const sync::InterruptPoll& poll);
  void pump() noexcept;
  /// These two need `receive_mutex_`.
  void receive_all();
  void dispatch(Message message);

  const Job& job_;
  const std::shared_ptr<Network> network_;
  std::optional<Sockets> sockets_;
  std::shared_ptr<std::byte> mailbox_;
  std::vector<Doorbell*> bells_;              // by PE
  std::vector<std::unique_ptr<Link>> links_;  // by PE
  std::vector<Message> early_;                // descriptors that came before the listener
  std::vector<int> early_losses_;

  Listener* listener_ = nullptr;
  std::mutex receive_mutex_;
  std::atomic<std::int64_t> sent_ = 0;
  std::atomic<std::int64_t> received_ = 0;
  std::atomic<bool> stopped_ = false;
  const ForkDetector process_;
  std::unique_ptr<std::thread> pump_;
};

}  // namespace tilewire::comm
