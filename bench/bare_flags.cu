// The plainest way for PEs to meet: each releases a flag at every other, and acquires theirs.

#include "tilewire/device/ptx/memory.cuh"
#include "tilewire/device/ptx/thread.cuh"

using namespace tilewire::device;

// `flags` is (receiver, sender) with rows of `pitch`, and counts on from launch to launch.
extern "C" __global__ void __launch_bounds__(256)
    flag_rounds(u32* flags, int pitch, int me, int pes, int rounds) {
  const u32 other = thread_index();
  u32* theirs = flags + other * pitch + me;
  const u32* mine = flags + me * pitch + other;
  u32 round = other < pes ? load_ordered<4, Order::relaxed, Scope::system>(theirs) : 0;
  // A PE that is left alone gives up after some seconds, and leaves the count short.
  int polls_left = 1 << 24;
  for (int i = 0; i < rounds; ++i) {
    if (other < pes && polls_left > 0) {
      store_ordered<4, Order::release, Scope::system>(theirs, ++round);
      while (load_ordered<4, Order::acquire, Scope::system>(mine) < round && --polls_left > 0) {
      }
    }
    sync_threads(0, 256);
  }
}
