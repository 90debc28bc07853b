#include "comm/processes/mpi_session.h"

#include <limits>
#include <thread>
#include <tuple>

#include "support/format.h"
#include "sync/wait.h"

namespace tilewire::comm {
namespace {

using namespace std::chrono_literals;
using driver::Mpi;

bool is_ready_within(double seconds, const auto& future, const sync::InterruptPoll& poll = {}) {
  const auto since = sync::Clock::now();
  while (future.wait_for(sync::kInterruptPollInterval) != std::future_status::ready) {
    if (poll) poll();
    if (sync::has_timed_out(since, seconds)) return false;
  }
  return true;
}

/// The endpoint's progress thread calls MPI while the program may.
void require_threads(const Mpi& mpi) {
  int level = 0;
  mpi.query_thread(&level);
  if (level == Mpi::kThreadMultiple) return;
  throw Error(ErrorKind::comm,
              "A program that starts MPI itself must ask for MPI_THREAD_MULTIPLE, as mpi4py does "
              "unless it is told otherwise");
}

}  // namespace

MpiSession& MpiSession::get() {
  static auto* const only = new MpiSession;
  return *only;
}

void MpiSession::open(const Job& job, const Mpi& mpi, const sync::InterruptPoll& poll) {
  throw_if_stuck();
  int is_finalized = 0;
  mpi.finalized(&is_finalized);
  if (is_finalized != 0) throw Error(ErrorKind::comm, "MPI has been finalised already");
  ++unclosed_networks_;
  if (started_here_ == nullptr) {
    int is_started = 0;
    mpi.initialized(&is_started);
    if (is_started != 0) return require_threads(mpi);
    // Each symmetric array is attached on its own, and the default allows only a few dozen.
    setenv("OMPI_MCA_osc_rdma_max_attach", "4096", 0);
    started_here_ = &mpi;
    started_ = submit([&mpi] {
      int provided = 0;
      mpi.init_thread(nullptr, nullptr, Mpi::kThreadSerialized, &provided);
      // MPICH raises a failed request on this communicator, whichever it was sent on.
      mpi.comm_set_errhandler(mpi.comm_world, mpi.errors_return);
    });
  }
  if (!is_ready_within(job.timeout_seconds, started_, poll)) {
    throw_timeout(job, "the job's other processes to start MPI");
  }
  started_.get();
}

void MpiSession::close(double finalize_seconds) {
  finalize_seconds_ = finalize_seconds;
  --unclosed_networks_;
}

void MpiSession::finalize() {
  if (started_here_ == nullptr || is_inherited() || unclosed_networks_ > 0) return;
  // MPICH 4.0 over UCX's TCP often hangs if one process begins this while another is still in its
  // last call. A program that is only MPI does too.
  if (started_here_->name.starts_with("MPICH")) std::this_thread::sleep_for(100ms);
  // The thread that has started MPI must also finalise it.
  const auto call = [&mpi = *std::exchange(started_here_, nullptr)] { mpi.finalize(); };
  std::ignore = ends_within(finalize_seconds_, call);
}

bool MpiSession::ends_within(double seconds, std::function<void()> call) {
  throw_if_stuck();
  std::future<void> ended = submit(std::move(call));
  is_stuck_ = !is_ready_within(seconds, ended);
  if (!is_stuck_) ended.get();
  return !is_stuck_;
}

void MpiSession::throw_if_stuck() const {
  if (!is_stuck_) return;
  throw Error(ErrorKind::comm, "MPI cannot be used any more, since one of its calls has timed out");
}

std::future<void> MpiSession::submit(std::function<void()> call) {
  std::call_once(has_thread_, [this] { std::thread([this] { serve(); }).detach(); });
  const std::lock_guard lock(queue_mutex_);
  has_work_.notify_one();
  return queue_.emplace_back(std::move(call)).get_future();
}

void MpiSession::serve() {
  while (true) {
    std::unique_lock lock(queue_mutex_);
    has_work_.wait(lock, [this] { return !queue_.empty(); });
    std::packaged_task<void()> task = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    task();
  }
}

int as_mpi_count(std::size_t bytes) {
  if (bytes <= std::numeric_limits<int>::max()) return static_cast<int>(bytes);
  throw Error(ErrorKind::unsupported, format("MPI cannot carry {} bytes at once", bytes));
}

}  // namespace tilewire::comm
