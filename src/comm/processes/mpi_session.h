#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <list>
#include <mutex>

#include "comm/fork_detector.h"
#include "comm/processes/job.h"
#include "driver/mpi.h"
#include "sync/wait.h"

namespace tilewire::comm {

/// MPI in this process. Its waits have no deadline, so they run on a thread that can be left
/// behind.
class MpiSession {
 public:
  /// It is never destroyed, since threads may be inside MPI at the exit.
  static MpiSession& get();

  /// For each network: starts MPI unless it runs.
  void open(const Job& job, const driver::Mpi& mpi, const sync::InterruptPoll& poll);
  /// `finalize` waits no longer than the last network says here.
  void close(double finalize_seconds);
  /// As `finalize_mpi`.
  void finalize();

  /// In the child of a fork, which must leave MPI alone, and where `calls` may be held for ever.
  [[nodiscard]] bool is_inherited() const { return process_.is_inherited(); }

  /// Held for every call of MPI, and for the members below. Open MPI 4 has no window over TCP if it
  /// must allow concurrent calls.
  std::mutex calls;

  /// Runs `call`, which must own all that it touches, and says whether it ended in time.
  [[nodiscard]] bool ends_within(double seconds, std::function<void()> call);
  /// A call has not ended, and no other may be made.
  [[nodiscard]] bool is_stuck() const { return is_stuck_; }
  void throw_if_stuck() const;
  /// Keeps for ever what MPI may still read or write.
  void condemn(std::shared_ptr<const void> memory) { condemned_.push_back(std::move(memory)); }

 private:
  std::future<void> submit(std::function<void()> call);
  [[noreturn]] void serve();

  std::once_flag has_thread_;
  std::mutex queue_mutex_;
  std::condition_variable has_work_;
  std::deque<std::packaged_task<void()>> queue_;

  const driver::Mpi* started_here_ = nullptr;
  std::shared_future<void> started_;
  const ForkDetector process_;
  double finalize_seconds_ = 0;
  std::atomic<int> unclosed_networks_ = 0;
  bool is_stuck_ = false;
  std::list<std::shared_ptr<const void>> condemned_;
};

/// `bytes` as MPI counts them. Throws if it cannot.
int as_mpi_count(std::size_t bytes);

}  // namespace tilewire::comm
