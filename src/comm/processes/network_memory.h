#pragma once

#include <map>
#include <mutex>

#include "comm/processes/endpoint.h"
#include "sync/rendezvous.h"
#include "sync/transport.h"
#include "sync/wait.h"

namespace tilewire::comm {

/// The memory of PEs on other machines. Puts and gets are one-sided where the network has a
/// window and their runs are long or few, and otherwise requests that the owner's endpoint serves.
///
/// Atomics are always requests. A network's own are not atomic against a processor's, and lack
/// half of the types, so this is what lets a flag's owner and its neighbours keep plain atomics.
class NetworkMemory final : public sync::RemoteMemory {
 public:
  /// Collective. `world` is asked whether it is dead.
  NetworkMemory(const Job& job, Endpoint& endpoint, const sync::Rendezvous& world)
      : job_(job), endpoint_(endpoint), world_(world), window_(endpoint.network()->open_window()) {}

  /// As in `Window`.
  std::shared_ptr<std::byte> expose(std::shared_ptr<std::byte> memory, std::size_t bytes);

  /// What kernels take for an address of the owner's. It can be no address of this process.
  static std::byte* tag_address(std::uintptr_t owners);

  void put(int pe, std::span<const Run> runs) override;
  void get(int pe, std::span<const Run> runs) override;
  void update(int pe, sync::Atomic operation, DType dtype,
              std::span<sync::AtomicAccess> accesses) override;
  /// Returns once every put so far has landed.
  void quiet();

  /// Takes a request, or the answer to one.
  void on_message(Message message);

 private:
  struct Request {
    int pe;
    std::size_t put_bytes;  // zero unless it is a put, for whose answer nobody waits
    std::optional<std::string> answer;
  };

  std::int64_t request(int pe, MessageKind kind, std::string_view bytes);
  std::string await_answer(std::int64_t number);
  void await_requested_puts();
  /// `holdout` is called with the lock held, and gives a PE that is still awaited, or -1.
  template <class Holdout>
  void await(Holdout holdout, sync::Clock::time_point since = sync::Clock::now());
  template <class Access>
  void through_window(Access access);
  void complete(int pe);

  const Job& job_;
  Endpoint& endpoint_;
  const sync::Rendezvous& world_;
  Window* const window_;

  std::mutex mutex_;  // guards all below
  std::int64_t requests_made_ = 0;
  std::map<std::int64_t, Request> requests_;
  std::size_t bytes_under_way_ = 0;
};

}  // namespace tilewire::comm
