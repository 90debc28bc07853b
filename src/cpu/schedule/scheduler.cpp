#include "cpu/schedule/scheduler.h"

#include <algorithm>
#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

#include "cpu/schedule/scheduling.h"
#include "cpu/schedule/thread_pool.h"
#include "cpu/world_state.h"

namespace tilewire::cpu {
namespace {

/// One launch. `take_block` alone decides the order of its blocks.
///
/// Blocks start in order of their ids, and one that cannot go on gives up its thread but keeps its
/// frame. So the lowest unfinished block is always resident, which is the progress rule.
class Scheduler final : SharedWork, sync::WaitCondition {
 public:
  Scheduler(const LaunchContext& launch, std::span<const std::byte> preamble,
            const sync::InterruptPoll& poll)
      : launch_(launch),
        code_(*launch.code),
        preamble_(preamble),
        poll_(poll),
        total_(launch.blocks()),
        resident_limit_(resident_limit(code_)) {}

  void run_to_end() {
    try {
      if (total_ > kFuel / code_.cost) request_helpers();
      Worker owner{.is_owner = true};
      do {
        work(owner);
      } while (await_work());
    } catch (...) {
      fail(std::current_exception());
    }
    withdraw();
    if (error_) std::rethrow_exception(error_);
  }

 private:
  /// Lists, so that a block changes its state with no allocation and keeps its address.
  using Blocks = std::list<Block>;

  struct Worker {
    bool is_owner;
    std::int64_t fuel = kFuel;
    Blocks::iterator block;
    std::int64_t batch_end = 0;  // the block goes on to be each of those below this id
  };

  void help() noexcept override {
    try {
      Worker helper{.is_owner = false};
      work(helper);
    } catch (...) {
      fail(std::current_exception());
    }
  }

  void fail(const std::exception_ptr& error) {
    if (launch_.world != nullptr) launch_.world->rendezvous.fail(launch_.pe, error);
    const std::lock_guard lock(mutex_);
    if (!error_) error_ = error;
    stopped_ = true;
    changed_.notify_one();
  }

  void work(Worker& worker) {
    const DefaultFloatEnvironment environment;
    std::unique_lock lock(mutex_);
    while (!stopped_ && take_block(worker)) {
      lock.unlock();
      const Outcome outcome = run_batch(worker);
      lock.lock();
      Blocks& queue = outcome == Outcome::park   ? parked_
                      : outcome == Outcome::spin ? spinning_
                                                 : spare_;
      queue.splice(queue.end(), running_, worker.block);
      if (!worker.is_owner) changed_.notify_one();
    }
  }

  [[nodiscard]] std::int64_t startable() const {
    const std::int64_t resident =
        std::ssize(running_) + std::ssize(parked_) + std::ssize(spinning_);
    return std::min(total_ - started_, resident_limit_ - resident);
  }

  /// Prefers a block whose wait is over, then a new one, then one that polls.
  bool take_block(Worker& worker) {
    const bool can_start = startable() > 0;
    // While there are new blocks, one look for each keeps the cost of a long queue low.
    for (std::size_t looks = can_start ? !parked_.empty() : parked_.size(); looks > 0; --looks) {
      if (parked_.front().wait->is_over()) return take_first(parked_, worker);
      parked_.splice(parked_.end(), parked_, parked_.begin());
    }
    if (!can_start) return !spinning_.empty() && take_first(spinning_, worker);

    if (spare_.empty()) spare_.push_back(make_block(launch_, preamble_));
    take_first(spare_, worker);
    become(*worker.block, started_);
    worker.batch_end = started_ += batch_size();
    return true;
  }

  bool take_first(Blocks& queue, Worker& worker) {
    worker.block = queue.begin();
    worker.batch_end = 0;
    running_.splice(running_.end(), queue, worker.block);
    return true;
  }

  /// Blocks that never wait cannot tell in which order they start, so a thread takes several.
  [[nodiscard]] std::int64_t batch_size() const {
    if (code_.suspends) return 1;
    const std::int64_t share = (total_ - started_) / (4 * thread_count());
    return std::max<std::int64_t>(1, std::min(share, kFuel / code_.cost));
  }

  Outcome run_batch(Worker& worker) {
    Block& block = *worker.block;
    while (true) {
      const Outcome outcome = run_naming_block(block, worker.fuel);
      if (outcome == Outcome::end) worker.fuel -= code_.cost;
      if (worker.fuel < 0) safepoint(worker);
      if (stopped_.load(std::memory_order_relaxed)) return Outcome::end;
      if (outcome == Outcome::spin && is_all_that_is_left()) std::this_thread::yield();
      if (outcome == Outcome::pause) continue;
      if (outcome != Outcome::end || block.number + 1 >= worker.batch_end) return outcome;
      become(block, block.number + 1);
    }
  }

  /// Whether no new block can start, so that what a spinning one polls is up to other threads.
  bool is_all_that_is_left() {
    const std::lock_guard lock(mutex_);
    return startable() == 0;
  }

  void safepoint(Worker& worker) {
    worker.fuel = kFuel;
    if (launch_.world != nullptr) launch_.world->rendezvous.throw_if_dead(launch_.pe);
    if (!worker.is_owner) return;
    request_helpers();
    check_clock();
  }

  void request_helpers() {
    std::unique_lock lock(mutex_);
    const auto waiting = startable() + std::ssize(parked_) + std::ssize(spinning_);
    const std::int64_t for_owner = running_.empty() ? 1 : 0;
    lock.unlock();
    offer(static_cast<int>(std::min<std::int64_t>(waiting - for_owner, thread_count())));
  }

  void check_clock() {
    const sync::Clock::time_point now = sync::Clock::now();
    if (checked_ == sync::Clock::time_point{}) checked_ = now;
    if (now - checked_ < sync::kInterruptPollInterval) return;
    checked_ = now;
    if (poll_) poll_();
    const std::lock_guard lock(mutex_);
    check_deadline();
  }

  /// For the owner, when it finds no block to run. False once the launch is over.
  bool await_work() {
    std::unique_lock lock(mutex_);
    if (stopped_) return false;
    if (startable() > 0 || !spinning_.empty()) return true;
    if (!running_.empty()) {
      // Nothing tells us when a parked block's wait ends, so we look often while there is one.
      changed_.wait_for(
          lock, parked_.empty() ? sync::kInterruptPollInterval : std::chrono::milliseconds(1));
      lock.unlock();
      check_clock();
      return true;
    }
    if (parked_.empty()) return false;
    lock.unlock();

    // With the helpers gone the blocks stand still, and other PEs may look at them.
    withdraw();
    if (!stopped_ && startable() == 0 && spinning_.empty() && !parked_.empty()) {
      launch_.world->rendezvous.sleep(launch_.pe, *this, poll_);
    }
    return true;
  }

  [[nodiscard]] bool is_over() const override {
    return std::ranges::any_of(parked_, [](const Block& block) { return block.wait->is_over(); });
  }

  [[nodiscard]] const Block& lowest_parked() const {
    return *std::ranges::min_element(parked_, {}, &Block::number);
  }

  [[nodiscard]] std::string describe() const override {
    return describe_parked(lowest_parked(), parked_.size(), started_);
  }

  [[nodiscard]] Location location() const override { return lowest_parked().location(); }

  void check_deadline() const override {
    const auto since = [](const Block& block) { return block.wait->since; };
    const auto oldest = std::ranges::min_element(parked_, {}, since);
    if (oldest != parked_.end()) check_wait(*oldest);
  }

  const LaunchContext& launch_;
  const Code& code_;
  const std::span<const std::byte> preamble_;
  const sync::InterruptPoll& poll_;
  const std::int64_t total_;
  const std::int64_t resident_limit_;
  sync::Clock::time_point checked_;
  std::atomic<bool> stopped_ = false;

  std::mutex mutex_;  // guards all below
  std::condition_variable changed_;
  std::int64_t started_ = 0;
  Blocks running_;
  Blocks parked_;
  Blocks spinning_;
  Blocks spare_;
  std::exception_ptr error_;
};

}  // namespace

std::int64_t resident_limit(const Code& code) {
  const std::int64_t budget_bytes = code.cooperative ? 1 << 30 : 16 << 20;
  const std::int64_t most = code.cooperative ? 1 << 14 : 1 << 10;
  const std::int64_t fitting = budget_bytes / static_cast<std::int64_t>(code.frame_bytes);
  return std::max<std::int64_t>(std::min(fitting, most), 2 * thread_count());
}

void run_grid(const LaunchContext& launch, std::span<const std::byte> preamble,
              const sync::InterruptPoll& poll) {
  Scheduler(launch, preamble, poll).run_to_end();
}

}  // namespace tilewire::cpu
