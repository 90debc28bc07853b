// How a PE that waits for its stream hears of Ctrl-C, which the driver's own wait would sit out.

#include "comm/gpu/gpu_world.h"
#include "cpu/waiting.h"

namespace tilewire::comm {

using driver::cuda;
using namespace std::chrono_literals;

void GpuWorld::await_stream_or_interrupt(int pe) {
  // A short wait spins, as the driver's does. A longer one can afford to wake a little late.
  constexpr auto kLongestSpin = 2ms;
  constexpr auto kNap = 50us;
  const cpu::InterruptPoll* poll = rendezvous().interrupt_poll();
  if (poll == nullptr || failure()) return;
  const driver::OwnedEvent end = driver::make_event();
  cuda().record_event(end.get(), stream(pe));
  const auto since = cpu::Clock::now();
  for (auto polled = since; cuda().query_event.attempt(end.get()) == driver::kNotReady;) {
    const auto now = cpu::Clock::now();
    if (now - since > kLongestSpin) std::this_thread::sleep_for(kNap);
    if (now - polled < cpu::kInterruptPollInterval) continue;
    polled = now;
    try {
      (*poll)();
    } catch (...) {
      fail(pe, std::current_exception());  // so that the kernels' waits fall through
      throw;
    }
  }
}

}  // namespace tilewire::comm
