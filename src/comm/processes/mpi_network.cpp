#include "comm/processes/mpi_network.h"

#include <algorithm>
#include <future>
#include <limits>
#include <list>
#include <mutex>
#include <thread>

#include "cpu/waiting.h"
#include "support/format.h"

namespace tilewire::comm {
namespace {

using namespace std::chrono_literals;
using driver::Mpi;
using Handle = Mpi::Handle;

constexpr int kTag = 0;
constexpr double kShortestFarewellSeconds = 10;

/// MPI in this process. It is never destroyed, since threads may be inside MPI at the exit.
struct Session {
  /// Held for every call. Open MPI 4 has no window over TCP if it must allow concurrent ones.
  std::mutex calls;
  /// The thread that starts MPI must also finalise it.
  std::shared_future<void> started;
  std::promise<void> may_finalize;
  std::future<void> finalized;
  pid_t process = 0;
  std::atomic<int> unclosed_networks = 0;
  /// Memory to which a put may still be on its way, in a window that could not be freed.
  std::list<std::shared_ptr<const void>> condemned;
};

Session& session() {
  static auto* const only = new Session;
  return *only;
}

/// `MPI_Init` waits for every process, for ever, so it gets a thread that can be left behind.
void start_mpi(const Job& job, const Mpi& mpi, const cpu::InterruptPoll& poll) {
  Session& state = session();
  if (!state.started.valid()) {
    int is_started = 0;
    mpi.initialized(&is_started);
    if (is_started != 0) return;
    // Each symmetric array is attached on its own, and the default allows only a few dozen.
    setenv("OMPI_MCA_osc_rdma_max_attach", "4096", 0);
    std::packaged_task<void()> start([&mpi] {
      int provided = 0;
      mpi.init_thread(nullptr, nullptr, Mpi::kThreadSerialized, &provided);
      // MPICH raises a failed request on this communicator, whichever it was sent on.
      mpi.comm_set_errhandler(mpi.comm_world, mpi.errors_return);
    });
    std::packaged_task<void()> finalize([&mpi] {
      // MPICH 4.0 over UCX's TCP often hangs if one process begins this while another is still in
      // its last call. A program that is only MPI does too.
      if (mpi.name.starts_with("MPICH")) std::this_thread::sleep_for(100ms);
      mpi.finalize();
    });
    state.started = start.get_future();
    state.finalized = finalize.get_future();
    state.process = getpid();
    std::thread([start = std::move(start), finalize = std::move(finalize)]() mutable {
      start();
      session().may_finalize.get_future().wait();
      finalize();
    }).detach();
  }
  const auto since = cpu::Clock::now();
  while (state.started.wait_for(cpu::kInterruptPollInterval) != std::future_status::ready) {
    if (poll) poll();
    if (cpu::has_timed_out(since, job.timeout_seconds)) {
      throw_timeout(job, "the job's other processes to start MPI");
    }
  }
  state.started.get();
}

int as_count(std::size_t bytes) {
  if (bytes <= std::numeric_limits<int>::max()) return static_cast<int>(bytes);
  throw Error(ErrorKind::unsupported, format("MPI cannot carry {} bytes at once", bytes));
}

class MpiNetwork final : public Network, Window, public std::enable_shared_from_this<MpiNetwork> {
 public:
  MpiNetwork(const Job& job, const Mpi& mpi, Handle parent, const cpu::InterruptPoll& poll)
      : job_(job), mpi_(mpi), unflushed_(job.n_pes) {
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
    // MPI may still write to this after a timeout.
    const auto copy = std::make_shared<Handle>();
    Handle request = 0;
    mpi.comm_idup(parent, copy.get(), &request);
    const auto place = session().condemned.insert(session().condemned.end(), copy);
    for (const auto since = cpu::Clock::now();; std::this_thread::sleep_for(100us)) {
      int done = 0;
      Mpi::Status status{};
      mpi.test(&request, &done, &status);
      if (done != 0) break;
      if (poll) poll();
      if (cpu::has_timed_out(since, job.timeout_seconds)) {
        throw_timeout(job, "the communicator's other processes to join the world");
      }
    }
    session().condemned.erase(place);
    communicator_ = *copy;
    mpi.comm_set_errhandler(communicator_, mpi.errors_return);
  }

  ~MpiNetwork() override { close(false); }

  [[nodiscard]] std::string describe() const override {
    return window_ ? "MPI one-sided operations" : "MPI messages";
  }

  void send(int pe, std::string bytes) override {
    const std::lock_guard lock(session().calls);
    Sending& sending = sendings_->emplace_back(Sending{pe, std::move(bytes)});
    call_for(pe, mpi_.isend, sending.bytes.data(), as_count(sending.bytes.size()), mpi_.byte, pe,
             kTag, communicator_, &sending.request);
  }

  std::optional<Letter> receive(int from) override {
    const std::lock_guard lock(session().calls);
    while (!sendings_->empty() && has_left(sendings_->front())) sendings_->pop_front();
    int found = 0;
    Mpi::Status status{};
    mpi_.iprobe(from == kAnyone ? mpi_.any_source : from, kTag, communicator_, &found, &status);
    if (found == 0) return std::nullopt;
    int count = 0;
    mpi_.get_count(&status, mpi_.byte, &count);
    Letter letter{status.at(mpi_.source_in_status), std::string(count, 0)};
    call_for(letter.from, mpi_.recv, letter.bytes.data(), count, mpi_.byte, letter.from, kTag,
             communicator_, &status);
    if (count > 0) return letter;
    ++farewells_;
    return std::nullopt;
  }

  /// The window is dynamic because teams allocate without the other PEs.
  Window* open_window() override {
    const std::lock_guard lock(session().calls);
    Handle window = 0;
    if (mpi_.win_create_dynamic.attempt(mpi_.info_null, communicator_, &window) != 0)
      return nullptr;
    mpi_.win_set_errhandler(window, mpi_.errors_return);
    // Only then can a kernel's plain loads and stores meet puts and gets.
    int* model = nullptr;
    int has_model = 0;
    mpi_.win_get_attr(window, mpi_.win_model, &model, &has_model);
    if (has_model == 0 || *model != mpi_.win_unified) {
      mpi_.win_free(&window);
      return nullptr;
    }
    mpi_.win_lock_all(mpi_.mode_nocheck, window);
    window_ = window;
    return this;
  }

  void close(bool together) noexcept override {
    if (std::exchange(closing_, true)) return;
    try {
      if (together && say_farewell()) return release();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it then stays open, as below
    }
    const std::lock_guard lock(session().calls);
    session().condemned.push_back(sendings_);
    state_ = State::condemned;
  }

 private:
  enum class State : std::uint8_t { open, released, condemned };

  struct Sending {
    int pe;
    std::string bytes;
    Handle request = 0;
  };

  /// The addresses between which puts to a PE may be under way.
  struct Span {
    std::byte* low = nullptr;
    std::byte* high = nullptr;
  };

  std::shared_ptr<std::byte> expose(std::shared_ptr<std::byte> memory, std::size_t bytes) override {
    {
      const std::lock_guard lock(session().calls);
      mpi_.win_attach(window_, memory.get(), static_cast<std::intptr_t>(bytes));
    }
    std::byte* const address = memory.get();
    return {address, [self = shared_from_this(), memory](std::byte* start) {
              const std::lock_guard lock(session().calls);
              if (self->state_ == State::open) self->mpi_.win_detach.attempt(self->window_, start);
              if (self->state_ == State::condemned) session().condemned.push_back(memory);
            }};
  }

  void put(int pe, Runs runs) override {
    const std::lock_guard lock(session().calls);
    const Span span = order_after_puts(pe, runs);
    Span& unflushed = unflushed_[pe];
    unflushed = unflushed.low == nullptr
                    ? span
                    : Span{std::min(span.low, unflushed.low), std::max(span.high, unflushed.high)};
    transfer(mpi_.put, pe, runs);
  }

  void get(int pe, Runs runs) override {
    const std::lock_guard lock(session().calls);
    order_after_puts(pe, runs);
    transfer(mpi_.get, pe, runs);
  }

  void complete(int pe) override {
    const std::lock_guard lock(session().calls);
    if (unflushed_[pe].low != nullptr) flush(pe);
  }

  template <class Operation>
  void transfer(const Operation& operation, int pe, Runs runs) {
    for (const auto& run : runs) {
      const int count = as_count(run.bytes);
      call_for(pe, operation, run.local, count, mpi_.byte, pe,
               reinterpret_cast<std::intptr_t>(run.remote), count, mpi_.byte, window_);
    }
    call_for(pe, mpi_.win_flush_local, pe, window_);
  }

  /// MPI orders nothing, not even two puts to one address.
  Span order_after_puts(int pe, Runs runs) {
    Span span{runs.front().remote, runs.front().remote};
    for (const auto& run : runs) {
      span = {std::min(span.low, run.remote), std::max(span.high, run.remote + run.bytes)};
    }
    if (span.low < unflushed_[pe].high && unflushed_[pe].low < span.high) flush(pe);
    return span;
  }

  void flush(int pe) {
    call_for(pe, mpi_.win_flush, pe, window_);
    unflushed_[pe] = {};
  }

  bool has_left(Sending& sending) const {
    int done = 0;
    Mpi::Status status{};
    call_for(sending.pe, mpi_.test, &sending.request, &done, &status);
    return done != 0;
  }

  /// MPI's errors name no process, and one may be the first sign that `pe` has died.
  template <class Function, class... Arguments>
  void call_for(int pe, const Function& function, Arguments... arguments) const {
    try {
      function(arguments...);
    } catch (const Error& error) {
      throw Error(ErrorKind::peer_failed, format("PE {} stops because PE {} cannot be reached: {}",
                                                 job_.pe, pe, error.what()));
    }
  }

  /// An empty letter is a PE's last. Any left unread could reach a later communicator.
  bool say_farewell() {
    for (int pe = 0; pe < job_.n_pes; ++pe) {
      if (pe != job_.pe) send(pe, {});
    }
    const double patience = std::max(job_.timeout_seconds, kShortestFarewellSeconds);
    for (const auto since = cpu::Clock::now();
         farewells_ < job_.n_pes - 1 || !sendings_->empty();) {
      if (cpu::has_timed_out(since, patience)) return false;
      if (!receive(kAnyone)) std::this_thread::sleep_for(100us);
    }
    return true;
  }

  void release() {
    const std::lock_guard lock(session().calls);
    if (Handle window = window_) {
      mpi_.win_unlock_all(window);
      mpi_.win_free(&window);
    }
    mpi_.comm_free(&communicator_);
    state_ = State::released;
    --session().unclosed_networks;
  }

  const Job job_;
  const Mpi& mpi_;
  Handle communicator_ = 0;
  Handle window_ = 0;
  bool closing_ = false;
  State state_ = State::open;
  int farewells_ = 0;
  std::shared_ptr<std::list<Sending>> sendings_ = std::make_shared<std::list<Sending>>();
  std::vector<Span> unflushed_;  // by PE
};

/// The post's thread calls MPI while the program may.
void require_threads(const Mpi& mpi) {
  int level = 0;
  mpi.query_thread(&level);
  if (session().started.valid() || level == Mpi::kThreadMultiple) return;
  throw Error(ErrorKind::comm,
              "A program that starts MPI itself must ask for MPI_THREAD_MULTIPLE, as mpi4py does "
              "unless it is told otherwise");
}

}  // namespace

std::shared_ptr<Network> make_mpi_network(const Job& job, const Mpi& mpi,
                                          std::optional<Handle> communicator,
                                          const cpu::InterruptPoll& poll) {
  int is_finalized = 0;
  mpi.finalized(&is_finalized);
  if (is_finalized != 0) throw Error(ErrorKind::comm, "MPI has been finalised already");
  ++session().unclosed_networks;
  start_mpi(job, mpi, poll);
  require_threads(mpi);
  return std::make_shared<MpiNetwork>(job, mpi, communicator.value_or(mpi.comm_world), poll);
}

void finalize_mpi() {
  Session& state = session();
  if (!state.finalized.valid() || state.process != getpid() || state.unclosed_networks > 0) return;
  state.may_finalize.set_value();
  state.finalized.get();
}

}  // namespace tilewire::comm
