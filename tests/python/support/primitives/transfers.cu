// Moves `count` elements of type ELEMENT by the device library's call that WAY names.
#include "tilewire/device/communication.cuh"

namespace tw = tilewire::device;

using Block = tw::Group<128>;
using Element = ELEMENT;

template <class Threads>
void by_put(Element* to, const Element* from, int count) {
  if (tw::thread_index() < Threads::kSize) tw::put<Threads>(to, from, count);
}

template <class Threads>
void by_put_add(Element* to, const Element* from, int count) {
  if (tw::thread_index() < Threads::kSize) tw::put_add<Threads>(to, from, count);
}

// In two calls, so that the second starts in the middle of the ring.
template <class>
void by_courier(Element* to, const Element* from, int count) {
  if (tw::thread_index() != 0) return;
  tw::Courier<256, 3> courier(tw::shared_base() + 1024);
  const int first = count / 32 * 16;
  courier.copy(to, from, first * sizeof(Element));
  courier.copy(to + first, from + first, (count - first) * sizeof(Element));
}

// In two halves through one buffer, which `flush` frees between them.
template <class>
void by_tma(Element* to, const Element* from, int count) {
  if (tw::thread_index() != 0) return;
  const tw::u32 barrier = tw::shared_base() + 512, buffer = tw::shared_base() + 1024;
  const int half = count / 2;
  tw::mbarrier_init(barrier, 1);
  tw::fence_async_shared();
  for (int i = 0; i < 2; ++i) {
    tw::tma_get(buffer, from + i * half, half * sizeof(Element), barrier);
    tw::mbarrier_wait(barrier, i);
    tw::tma_put(to + i * half, buffer, half * sizeof(Element));
    tw::flush();
  }
}

// `seen` gets what the block finds in `to` once `quiet` has returned.
extern "C" __global__ void __launch_bounds__(128)
    test(Element* to, const Element* from, Element* seen, int count, int dead) {
  const tw::World world{};
  const tw::Caller<128> caller(world);
  if (tw::thread_index() == 0) tw::set_failed(dead != 0);
  Block::sync();
  WAY<THREADS>(to, from, count);
  tw::quiet<Block>();
  tw::get<Block>(seen, to, count);
}
