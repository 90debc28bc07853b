#include "comm/processes/mpi_network.h"

#include <limits>
#include <list>
#include <thread>

#include "comm/processes/mpi_window.h"
#include "support/format.h"
#include "sync/wait.h"

namespace tilewire::comm {
namespace {

using namespace std::chrono_literals;
using driver::Mpi;
using Handle = Mpi::Handle;

constexpr int kPacketTag = 0;
/// Of an empty message, which says that its sender takes no part in closing the network.
constexpr int kDesertionTag = 1;

class MpiNetwork final : public Network {
 public:
  MpiNetwork(const Job& job, const Mpi& mpi, Handle parent, const sync::InterruptPoll& poll)
      : job_(job), mpi_(mpi) {
    job_.timeout_seconds = job.give_up_seconds();  // To give up on MPI spoils it for later worlds.
    std::unique_lock lock(session_.calls);
    int rank = 0;
    int size = 0;
    mpi.comm_rank(parent, &rank);
    mpi.comm_size(parent, &size);
    if (rank != job.pe || size != job.n_pes) {
      throw Error(ErrorKind::comm,
                  format("The launcher made this process PE {} of {}, but in {} it is rank {} of "
                         "{}. Name the launcher's own MPI library in TILEWIRE_LIBMPI, and under "
                         "Slurm pass --mpi=pmix or --mpi=pmi2",
                         job.pe, job.n_pes, mpi.name, rank, size));
    }
    communicator_ = duplicate(parent, job, poll, lock);
    mpi.comm_set_errhandler(communicator_, mpi.errors_return);
  }

  ~MpiNetwork() override { close(Shutdown::alone); }

  [[nodiscard]] std::string describe() const override {
    return window_ ? "MPI one-sided operations" : "MPI messages";
  }

  void send(int pe, std::string bytes) override {
    const std::lock_guard lock(session_.calls);
    start_sending(pe, kPacketTag, std::move(bytes));
  }

  std::optional<Packet> receive(int from) override {
    const std::lock_guard lock(session_.calls);
    if (session_.is_stuck()) return std::nullopt;
    forget_what_has_left();
    while (std::optional<Packet> packet = take(from)) {
      if (!packet->bytes.empty()) return packet;
      ++last_packets_;
    }
    // Only now, since a PE's last packets may say why it has gone.
    return from == kAnyone ? lost_peers_.take_report() : std::nullopt;
  }

  Window* open_window() override {
    const auto window = std::make_shared<MpiWindow>(job_, mpi_, lost_peers_);
    if (window->open(communicator_)) window_ = window;
    return window_.get();
  }

  void close(Shutdown how) noexcept override {
    if (std::exchange(closing_, true) || session_.is_inherited()) return;
    try {
      if (how != Shutdown::alone && exchange_last_packets()) return release(how);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it then stays open, as below
    }
    if (window_) window_->abandon();
    const std::lock_guard lock(session_.calls);
    desert();
    for (const auto& sending : sendings_) session_.condemn(sending);
  }

 private:
  struct Sending {
    int pe;
    std::string bytes;
    Handle request = 0;
  };

  Handle duplicate(Handle parent, const Job& job, const sync::InterruptPoll& poll,
                   std::unique_lock<std::mutex>& lock) {
    const auto copy = std::make_shared<Handle>();
    Handle request = 0;
    mpi_.comm_idup(parent, copy.get(), &request);
    await(request, copy, [&, since = sync::Clock::now()] {
      lock.unlock();  // The poll may wait for a thread that wants it.
      const std::shared_ptr<void> relock(nullptr, [&](void*) { lock.lock(); });
      if (poll) poll();
      if (sync::has_timed_out(since, job.timeout_seconds)) {
        throw_timeout(job, "the communicator's other processes to join the world");
      }
      std::this_thread::sleep_for(100us);
    });
    return *copy;
  }

  /// `rest` may give up by throwing, and MPI may then still write to `target`.
  void await(Handle request, const std::shared_ptr<void>& target, const auto& rest) {
    try {
      while (!is_done(request)) rest();
    } catch (...) {
      session_.condemn(target);
      throw;
    }
  }

  bool is_done(Handle& request) const {
    int done = 0;
    Mpi::Status status{};
    mpi_.test(&request, &done, &status);
    return done != 0;
  }

  void start_sending(int pe, int tag, std::string bytes) {
    const int count = as_mpi_count(bytes.size());
    if (lost_peers_.contains(pe) || session_.is_stuck()) return;
    Sending& sending =
        *sendings_.emplace_back(std::make_shared<Sending>(Sending{pe, std::move(bytes)}));
    try {
      mpi_.isend(sending.bytes.data(), count, mpi_.byte, pe, tag, communicator_, &sending.request);
    } catch (const Error& error) {
      lost_peers_.add(pe, error.what());
    }
  }

  void forget_what_has_left() {
    while (!sendings_.empty()) {
      Sending& first = *sendings_.front();
      try {
        if (!lost_peers_.contains(first.pe) && !is_done(first.request)) return;
      } catch (const Error& error) {
        lost_peers_.add(first.pe, error.what());
      }
      if (lost_peers_.contains(first.pe)) session_.condemn(sendings_.front());
      sendings_.pop_front();
    }
  }

  std::optional<Packet> take(int from) {
    int found = 0;
    Mpi::Status status{};
    mpi_.iprobe(from == kAnyone ? mpi_.any_source : from, kPacketTag, communicator_, &found,
                &status);
    if (found == 0) return std::nullopt;
    int count = 0;
    mpi_.get_count(&status, mpi_.byte, &count);
    const int pe = status.at(mpi_.source_in_status);
    const auto bytes = std::make_shared<std::string>(count, 0);
    try {
      Handle request = 0;
      mpi_.irecv(bytes->data(), count, mpi_.byte, pe, kPacketTag, communicator_, &request);
      // The rest of a long packet is still with its sender.
      await(request, bytes, [&, since = sync::Clock::now()] {
        if (!sync::has_timed_out(since, job_.timeout_seconds)) return;
        throw Error(ErrorKind::comm, "its last message has broken off");
      });
      return Packet{pe, std::move(*bytes)};
    } catch (const Error& error) {
      lost_peers_.add(pe, error.what());
      return std::nullopt;
    }
  }

  void desert() {
    // A program that has started MPI may finalise it while a traceback still holds this network.
    int is_finalized = 0;
    if (!session_.is_stuck()) mpi_.finalized.attempt(&is_finalized);
    for (int pe = 0; pe < job_.n_pes && is_finalized == 0; ++pe) {
      if (pe != job_.pe) start_sending(pe, kDesertionTag, {});
    }
  }

  /// Whether every PE may yet say farewell.
  bool is_whole() {
    const std::lock_guard lock(session_.calls);
    if (session_.is_stuck() || !lost_peers_.empty()) return false;
    int has_deserter = 0;
    Mpi::Status status{};
    mpi_.iprobe(mpi_.any_source, kDesertionTag, communicator_, &has_deserter, &status);
    return has_deserter == 0;
  }

  /// An empty packet is a PE's last. Any left unread could reach a later communicator.
  bool exchange_last_packets() {
    for (int pe = 0; pe < job_.n_pes; ++pe) {
      if (pe != job_.pe) send(pe, {});
    }
    for (const auto since = sync::Clock::now();
         last_packets_ < job_.n_pes - 1 || !sendings_.empty();) {
      if (!is_whole() || sync::has_timed_out(since, job_.timeout_seconds)) return false;
      if (!receive(kAnyone)) std::this_thread::sleep_for(100us);
    }
    return true;
  }

  void release(Shutdown how) {
    if (window_) window_->close();
    const std::lock_guard lock(session_.calls);
    mpi_.comm_free(&communicator_);
    // Healthy PEs may each work on for any time, but one that has failed may never finalise MPI.
    session_.close(how == Shutdown::in_order ? std::numeric_limits<double>::infinity()
                                             : job_.timeout_seconds);
  }

  MpiSession& session_ = MpiSession::get();
  Job job_;
  const Mpi& mpi_;
  Handle communicator_ = 0;
  std::shared_ptr<MpiWindow> window_;
  bool closing_ = false;
  int last_packets_ = 0;
  std::list<std::shared_ptr<Sending>> sendings_;
  LostPeers lost_peers_;
};

}  // namespace

std::shared_ptr<Network> make_mpi_network(const Job& job, const Mpi& mpi,
                                          std::optional<Handle> communicator,
                                          const sync::InterruptPoll& poll) {
  MpiSession::get().open(job, mpi, poll);
  return std::make_shared<MpiNetwork>(job, mpi, communicator.value_or(mpi.comm_world), poll);
}

void finalize_mpi() { MpiSession::get().finalize(); }

}  // namespace tilewire::comm
