#include "comm/gpu/stream_order.h"

#include <thread>

namespace tilewire::comm {

using driver::cuda;
using namespace std::chrono_literals;

void StreamOrder::enqueue(driver::Stream stream, bool is_serialized,
                          const std::function<void()>& launch) {
  const bool on_side = stream != main_;
  if (is_serialized) {
    if (on_side && !last_serialized_) {
      last_serialized_ = driver::make_event();
      cuda().record_event(last_serialized_.get(), main_);
    }
    if (last_serialized_) cuda().wait_for_event(stream, last_serialized_.get(), 0);
    if (!on_side) last_serialized_.reset();
  }
  launch();
  if (!on_side) return;
  driver::OwnedEvent& latest = side_streams_[stream];
  if (!latest) latest = driver::make_event();
  cuda().record_event(latest.get(), stream);
  if (is_serialized) cuda().record_event(last_serialized_.get(), stream);
}

void StreamOrder::join() {
  for (const auto& [side, latest] : side_streams_) cuda().wait_for_event(main_, latest.get(), 0);
  side_streams_.clear();
}

void StreamOrder::poll_until_idle(const sync::InterruptPoll& poll) const {
  // A short wait spins, as the driver's does. A longer one can afford to wake a little late.
  constexpr auto kLongestSpin = 2ms;
  constexpr auto kNap = 50us;
  const driver::OwnedEvent end = driver::make_event();
  cuda().record_event(end.get(), main_);
  const auto since = sync::Clock::now();
  for (auto polled = since; cuda().query_event.attempt(end.get()) == driver::kNotReady;) {
    const auto now = sync::Clock::now();
    if (now - since > kLongestSpin) std::this_thread::sleep_for(kNap);
    if (now - polled < sync::kInterruptPollInterval) continue;
    polled = now;
    poll();
  }
}

}  // namespace tilewire::comm
