#include "comm/gpu/watchdog.h"

#include <condition_variable>

#include "support/format.h"

namespace tilewire::comm {

Watchdog::Watchdog(sync::Rendezvous& rendezvous, driver::Gpu& gpu)
    : rendezvous_(rendezvous), memory_(gpu.pinned_blocks.take(sizeof(Status))) {
  status() = {};
  thread_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

void Watchdog::stop() {
  thread_ = {};
  status().timeouts_suspended = 0;
}

void Watchdog::release() {
  explainers_.clear();
  memory_.reset();
}

device::World Watchdog::kernel_view(int pe, std::uint32_t kernel, const Explain& explain) {
  const std::lock_guard lock(mutex_);
  explainers_.try_emplace(kernel, explain);
  return {.my_pe = pe,
          .kernel = kernel,
          .timeout_ns = static_cast<device::u64>(rendezvous_.timeout_seconds() * 1e9),
          .dead = &status().dead,
          .failure = &status().failures[pe]};
}

void Watchdog::load(int pe, const std::string& kernel_name,
                    const std::function<void()>& load_code) {
  std::unique_lock lock(mutex_);
  loads_[pe] = kernel_name;
  lock.unlock();
  load_code();
  lock.lock();
  // A load that was blocked ends only after the timeout that it caused.
  if (!is_aborted()) loads_.erase(pe);
}

void Watchdog::abort(int pe, std::exception_ptr error) noexcept {
  rendezvous_.fail(pe, std::move(error));
  if (memory_) std::atomic_ref(status().dead).store(1);
}

void Watchdog::abort_for_device_error(int pe, std::exception_ptr error) {
  const std::lock_guard lock(mutex_);
  note_device_error(pe, std::move(error));
}

void Watchdog::note_device_error(int pe, std::exception_ptr error) {
  if (!device_error_) device_error_ = error;
  abort(pe, std::move(error));
}

bool Watchdog::has_unreported_failure() const {
  const std::lock_guard lock(mutex_);
  const std::optional<sync::Failure> first = rendezvous_.failure();
  return first && device_error_ && first->error == device_error_ && !is_reported_;
}

void Watchdog::watch(const std::stop_token& stop) {
  constexpr auto kPeriod = std::chrono::milliseconds(10);
  std::mutex unshared;
  std::unique_lock lock(unshared);
  std::condition_variable_any never;
  while (!never.wait_for(lock, stop, kPeriod, [&] { return stop.stop_requested(); })) {
    try {
      collect();
    } catch (...) {
      abort(-1, std::current_exception());
    }
    if (rendezvous_.failure()) std::atomic_ref(status().dead).store(1);
    std::atomic_ref(status().timeouts_suspended)
        .store(rendezvous_.compiles().suspends_timeouts() ? 1 : 0);
  }
}

std::optional<Error> Watchdog::recorded_failure(int pe) const {
  device::Failure& record = status().failures[pe];
  if (std::atomic_ref(record.kind).load() == device::FailureKind::none) return std::nullopt;
  Error error = explainers_.at(record.kernel)(record, pe);
  if (error.kind() != ErrorKind::comm_timeout) return error;
  std::string message = error.what();
  for (const auto& [loader, kernel_name] : loads_) {
    message += format(
        "\nMeanwhile PE {} was loading the kernel {}, and a load waits for all running kernels. "
        "Load it beforehand, with world.prepare.",
        loader, kernel_name);
  }
  return Error(error.kind(), message, error.location());
}

void Watchdog::throw_if_recorded(int pe) const {
  const std::lock_guard lock(mutex_);
  if (const std::optional<Error> error = recorded_failure(pe)) throw Error(*error);
}

void Watchdog::collect() {
  if (!is_aborted()) return;
  // The flag may be seen a moment before the record that explains it.
  const auto since = sync::Clock::now();
  while (!rendezvous_.failure()) {
    for (const int pe : rendezvous_.local_pes()) {
      const std::lock_guard lock(mutex_);
      if (rendezvous_.failure()) return;
      if (const std::optional<Error> error = recorded_failure(pe)) {
        return note_device_error(pe, std::make_exception_ptr(*error));
      }
    }
    if (sync::has_timed_out(since, 1)) {
      throw Error(ErrorKind::internal, "A kernel stopped its world and did not say why");
    }
    std::this_thread::yield();
  }
}

}  // namespace tilewire::comm
