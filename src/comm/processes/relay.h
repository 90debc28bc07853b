#pragma once

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <utility>
#include <vector>

#include "comm/processes/network.h"
#include "tilewire/error.h"

namespace tilewire::comm {

/// A network whose packets another thread carries, for a library that only Python can call. The
/// two queues keep the runtime's threads from ever needing Python's lock.
class Relay final : public Network {
 public:
  using Outgoing = std::vector<std::pair<int, std::string>>;

  explicit Relay(std::string carrier) : carrier_(std::move(carrier)) {}

  [[nodiscard]] std::string describe() const override { return carrier_; }

  void send(int pe, std::string bytes) override {
    const std::lock_guard lock(mutex_);
    outgoing_.emplace_back(pe, std::move(bytes));
  }

  std::optional<Packet> receive(int from) override {
    const std::lock_guard lock(mutex_);
    const auto place =
        from == kAnyone ? incoming_.begin() : std::ranges::find(incoming_, from, &Packet::from);
    if (place == incoming_.end()) {
      if (!breakdown_.empty()) throw Error(ErrorKind::comm, breakdown_);
      return std::nullopt;
    }
    Packet packet = std::move(*place);
    incoming_.erase(place);
    return packet;
  }

  void close(Shutdown /*how*/) noexcept override { closed_ = true; }

  // The carrier's side.

  Outgoing take_outgoing() {
    const std::lock_guard lock(mutex_);
    return std::exchange(outgoing_, {});
  }
  void deliver(Packet packet) {
    const std::lock_guard lock(mutex_);
    incoming_.push_back(std::move(packet));
  }
  void break_down(std::string reason) {
    const std::lock_guard lock(mutex_);
    breakdown_ = std::move(reason);
  }
  [[nodiscard]] bool closed() const { return closed_; }

 private:
  const std::string carrier_;
  std::atomic<bool> closed_ = false;
  std::mutex mutex_;
  Outgoing outgoing_;
  std::deque<Packet> incoming_;
  std::string breakdown_;
};

}  // namespace tilewire::comm
