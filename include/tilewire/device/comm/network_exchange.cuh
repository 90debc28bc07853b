#pragma once

#include "tilewire/device/comm/network.cuh"
#include "tilewire/device/exchange.cuh"

namespace tilewire::device {

/// A round among members that may be unmapped. A message costs far more than its bytes there, so
/// the only wire is the plain one: vectors gather in an outbox, and `publish` sends each member one
/// put and then the call. The outbox is the part of the inbox that the other wires would use.
template <int kMembers, class Threads>
class Exchange<kMembers, Threads, Fabric::network> : public Exchange<kMembers, Threads> {
  using Mapped = Exchange<kMembers, Threads>;
  static_assert(u32{Mapped::kPlainArea} >= u32{kPlainPlaces});

 public:
  using Mapped::Mapped;

  TILEWIRE_DEVICE static Exchange begin(const Site& site, const Team<kMembers>& team, Slot& slot,
                                        Call call) {
    return Exchange(Mapped::begin(site, team, slot, call));
  }

  template <bool kScatters>
  TILEWIRE_DEVICE void will_fill(u32 first, u32 count) {
    first_ = first;
    count_ = count;
    pitch_ = kScatters ? count : 0;
  }

  template <Wire kWire, int kBytes>
  TILEWIRE_DEVICE void send(i32 member, Place place, const Bits<kBytes>& vector) const {
    static_assert(kWire == Wire::plain);
    const u32 number = place.number + place.constant;
    Line* near = mapped(place_on(member, number));
    store_global(near != nullptr ? near : outbox(member) + (number - first_), vector);
  }

  template <Wire kWire, int kBytes>
  TILEWIRE_DEVICE void broadcast(Place place, const Bits<kBytes>& vector,
                                 bool to_self = true) const {
    static_assert(kWire == Wire::plain);
    const u32 number = place.number + place.constant;
    store_global(outbox(0) + (number - first_), vector);
#pragma unroll 1
    for (i32 member = 0; member < kMembers; ++member) {
      Line* near = mapped(place_on(member, number));
      if (near != nullptr && (to_self || member != this->team_.rank)) store_global(near, vector);
    }
  }

  template <Order kOrder>
  TILEWIRE_DEVICE void announce() const {
    if (!this->speaks_) return;
    const Line call = this->stamped_call();
    for (u32 member = Threads::thread(); member < kMembers; member += Threads::kSize) {
      Line* line =
          displaced(this->call_line(this->team_.rank), this->team_.scratch_copies.offsets[member]);
      if (Line* near = mapped(line)) {
        store_line<kOrder, Scope::system>(near, call);
        continue;
      }
      const i32 pe = tagged_pe(line);
      fence<Scope::system>();
      if (count_ > 0) {
        nvshmem_putmem_nbi(untagged(place_on(member, first_)), outbox(member),
                           count_ * sizeof(Line), pe);
        nvshmem_fence();
      }
      for (int i = 0; i < 2; ++i) nvshmem_ulonglong_p(untagged(line)->words + i, call.words[i], pe);
      nvshmem_quiet();
    }
  }

  template <Order kOrder>
  TILEWIRE_DEVICE void finish() {
    Mapped::template finish<kOrder>();
    if (Threads::thread() < kMembers) acquire_from_network(this->inbox_);
  }

  TILEWIRE_DEVICE void publish() {
    Threads::sync();
    announce<Order::release>();
    finish<Order::acquire>();
    Threads::sync();
  }

 private:
  TILEWIRE_DEVICE explicit Exchange(const Mapped& round) : Mapped(round) {}

  TILEWIRE_DEVICE Line* outbox(u32 member) const { return this->inbox_ + member * pitch_; }

  TILEWIRE_DEVICE Line* place_on(u32 member, u32 number) const {
    return this->at({number, Mapped::kPlainArea}, this->team_.scratch_copies.offsets[member]);
  }

  u32 first_ = 0;
  u32 count_ = 0;
  u32 pitch_ = 0;
};

}  // namespace tilewire::device
