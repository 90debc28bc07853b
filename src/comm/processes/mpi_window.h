#pragma once

#include <vector>

#include "comm/processes/lost_peers.h"
#include "comm/processes/mpi_session.h"
#include "comm/processes/network.h"

namespace tilewire::comm {

/// MPI's one-sided operations. The window is dynamic because teams allocate without the other PEs.
class MpiWindow final : public Window, public std::enable_shared_from_this<MpiWindow> {
 public:
  /// `lost_peers` is used only during an access, and with the session's lock held.
  MpiWindow(const Job& job, const driver::Mpi& mpi, LostPeers& lost_peers)
      : job_(job), mpi_(mpi), lost_peers_(lost_peers), unflushed_(job.n_pes) {}

  /// Both are collective. The first says whether MPI offers such a window.
  bool open(driver::Mpi::Handle communicator);
  void close();
  /// Instead of `close`, which some PE will never call. A put may then be on its way for ever.
  void abandon();

  std::shared_ptr<std::byte> expose(std::shared_ptr<std::byte> memory, std::size_t bytes) override;
  void put(int pe, Runs runs) override;
  void get(int pe, Runs runs) override;
  void complete(int pe) override;

 private:
  enum class State : std::uint8_t { open, closed, abandoned };

  /// The addresses between which puts to a PE may be under way.
  struct Span {
    std::byte* low = nullptr;
    std::byte* high = nullptr;
  };

  /// A run whose bytes lie in `staging_`.
  struct Piece {
    std::byte* local;
    std::intptr_t remote;
    int count;
  };

  bool ends_in_time(std::function<void()> call);
  void together(const char* step, std::function<void()> call);
  void require_answers(int pe) const;
  void access(int pe, std::function<void()> call);
  void stage(int pe, Runs runs);
  template <class Operation>
  void transfer(const Operation& operation, int pe);
  Span order_after_puts(int pe, Runs runs);
  void flush(int pe);

  MpiSession& session_ = MpiSession::get();
  const Job job_;
  const driver::Mpi& mpi_;
  LostPeers& lost_peers_;
  driver::Mpi::Handle window_ = 0;
  State state_ = State::open;
  std::optional<int> silent_pe_;  // for which a call that was left behind waits
  std::vector<Span> unflushed_;   // by PE
  /// A call that was left behind must not touch the caller's memory, so it is given this instead.
  std::vector<std::byte> staging_;
  std::vector<Piece> pieces_;
};

}  // namespace tilewire::comm
