#pragma once

#include "tilewire/device/blocks.cuh"

/// The timeline and the random delays. Only a kernel that is compiled for them includes this.
namespace tilewire::device {

/// The leader of a role keeps one. It reserves `kBatch` events at a time, so that few of them wait
/// for an atomic.
template <u32 kBatch>
class Observer {
 public:
  TILEWIRE_DEVICE Observer(const Observation& observation, const Grid& grid, const Blocks& blocks)
      : observation_(observation), grid_(grid), blocks_(blocks) {}

  TILEWIRE_DEVICE void mark(u32 number, const void* address = nullptr, i64 value = 0,
                            i64 seen = 0) {
    if (observation_.reserved == nullptr) return;
    const u64 time = now_ns();
    if (next_ % kBatch == 0) {
      const u64 first = atomic_word<Atomic::add, Order::relaxed, Scope::device>(
          observation_.reserved, u64{kBatch});
      next_ = static_cast<u32>(first < observation_.capacity ? first : observation_.capacity);
    }
    if (const u32 place = next_++; place < observation_.capacity) {
      observation_.events[place] = {time,
                                    reinterpret_cast<u64>(address),
                                    value,
                                    seen,
                                    observation_.launch,
                                    number,
                                    cta_index<0>(),
                                    block()};
    }
  }

  /// One call in four lingers, for up to 65 microseconds and mostly far less.
  TILEWIRE_DEVICE void delay(u32 number) {
    if (observation_.delay_seed == 0) return;
    const u64 bits = mix(mix(observation_.delay_seed + block()) + (u64{number} << 32 | draws_++));
    if (bits % 4 != 0) return;
    const u64 end = now_ns() + ((bits >> 48) >> (bits >> 8) % 8);
    while (now_ns() < end) {
    }
  }

 private:
  TILEWIRE_DEVICE u32 block() const {
    const u32 row = static_cast<u32>(blocks_.id[2]) * grid_.size[1] + blocks_.id[1];
    return row * grid_.size[0] + blocks_.id[0];
  }

  TILEWIRE_DEVICE static u64 mix(u64 bits) {
    bits = (bits ^ bits >> 31) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 29) * 0x9e3779b97f4a7c15;
    return bits ^ bits >> 32;
  }

  const Observation& observation_;
  const Grid& grid_;
  const Blocks& blocks_;
  u32 next_ = 0;
  u32 draws_ = 0;
};

}  // namespace tilewire::device
