#pragma once

#include "tilewire/device/atomic.cuh"
#include "tilewire/device/comm/symmetric.cuh"
#include "tilewire/device/ptx/multimem.cuh"
#include "tilewire/device/reduction.cuh"

namespace tilewire::device {

/// All the copies behind a multicast address that lies `offset` bytes from this GPU's own copy, in
/// which an access names its address. Elements have 32 or 64 bits, and the scope is the system.
struct MulticastAddress {
  i64 offset;

  /// Comes between accesses through this and those through a copy's own address.
  TILEWIRE_DEVICE void fence() const { fence_aliases(); }

  template <Order kOrder, Scope, class T>
  TILEWIRE_DEVICE void store(T* address, T value) const {
    multimem_store<kOrder>(displaced(address, offset), pack(&value));
  }

  template <Reduction kHow, Order kOrder, Scope, class T>
  TILEWIRE_DEVICE void update(T* address, T value) const {
    multimem_update<kHow, T, kOrder>(displaced(address, offset), pack(&value));
  }
};

/// All the copies of an allocation on the members of a team. An access names an address in this
/// PE's copy. It is one multimem instruction where there is one, and otherwise a loop.
template <int kMembers, Fabric kFabric = Fabric::peers>
class Multicast {
 public:
  /// `offsets` starts the allocation's `Copies`. A member that has no copy fails.
  TILEWIRE_DEVICE Multicast(const Site& site, const i64* offsets, int n_pes, i32 start = 0,
                            i32 stride = 1)
      : offsets_(offsets + start), stride_(stride) {
    i32 absent = -1;
    for (i32 member = 0; member < kMembers; ++member) {
      if (offsets_[member * stride] == kAbsent) absent = start + member * stride;
    }
    if (absent >= 0) {
      fail(site, FailureKind::no_copy, absent);
      offsets_ = offsets + site.world.my_pe;
      stride_ = 0;
    } else if constexpr (kFabric == Fabric::switched) {
      // The address reaches every copy, so it serves only a team that has them all.
      int copies = 0;
      for (int pe = 0; pe < n_pes; ++pe) copies += offsets[pe] != kAbsent ? 1 : 0;
      if (copies == kMembers) multicast_offset_ = offsets[n_pes];
    }
  }

  template <class T, int kPes>
  TILEWIRE_DEVICE Multicast(const Site& site, const Pointer<T, kPes>& pointer, i32 start = 0,
                            i32 stride = 1)
      : Multicast(site, pointer.copies.offsets, kPes, start, stride) {}

  TILEWIRE_DEVICE Displacements displacements() const { return {offsets_, kMembers, stride_}; }

  /// Comes between accesses through this and those through a copy's own address.
  TILEWIRE_DEVICE void fence() const {
    if constexpr (kFabric == Fabric::switched) {
      if (multicast_offset_ != kAbsent) fence_aliases();
    }
  }

  template <int kBytes>
  TILEWIRE_DEVICE void store_vector(void* address, const Bits<kBytes>& bits) const {
    if constexpr (kFabric == Fabric::switched && kBytes >= 4) {
      if (multicast_offset_ != kAbsent) return multimem_store<Order::relaxed>(all(address), bits);
    }
    for (i32 member = 0; member < kMembers; ++member) store_global(on(member, address), bits);
  }

  /// The copies' sum. The loop adds in the members' order, and a switch in an order of its own.
  template <int kBytes, class T>
  TILEWIRE_DEVICE Bits<kBytes> load_vector(const T* address) const {
    constexpr bool kInVectors = Half<T> || Same<T, float>;
    if constexpr (kFabric == Fabric::switched && kBytes >= 4 && (kInVectors || sizeof(T) >= 4)) {
      if (multicast_offset_ != kAbsent) {
        constexpr int kPiece = kInVectors ? kBytes : sizeof(T);
        struct {
          Bits<kPiece> pieces[kBytes / kPiece];
        } sum;
#pragma unroll
        for (int i = 0; i < kBytes / kPiece; ++i)
          sum.pieces[i] = multimem_load<Reduction::sum, T, kPiece>(all(address + i));
        return bit_cast<Bits<kBytes>>(sum);
      }
    }
    Total<Reduction::sum, T, kBytes> total;
    for (i32 member = 0; member < kMembers; ++member)
      total.take(member == 0, load_global<kBytes>(on(member, address)));
    return total.bits();
  }

  template <class T>
  TILEWIRE_DEVICE void store(T* address, T value) const {
    store_vector(address, pack(&value));
  }

  template <class T>
  TILEWIRE_DEVICE T load(const T* address) const {
    return element_of<T>(load_vector<sizeof(T)>(address), 0);
  }

  /// These two move a vector that an array's edge cuts after `count` elements.
  template <int kBytes, class T, class Count>
  TILEWIRE_DEVICE Bits<kBytes> load_part(const T* address, Count count, T padding) const {
    Bits<kBytes> bits{};
#pragma unroll
    for (u32 j = 0; j < kBytes / sizeof(T); ++j)
      put_element(bits, j, j < count ? load(address + j) : padding);
    return bits;
  }

  template <class T, class Count, int kBytes>
  TILEWIRE_DEVICE void store_part(T* address, Count count, const Bits<kBytes>& bits) const {
#pragma unroll
    for (u32 j = 0; j < kBytes / sizeof(T); ++j) {
      if (j < count) store(address + j, element_of<T>(bits, j));
    }
  }

  /// As `signal`, on every copy of a flag.
  template <bool kAdds, class T>
  TILEWIRE_DEVICE void signal(T* flag, T value) const {
    constexpr Scope kScope = scope_of(kFabric);
    if (failed()) return;
    if constexpr (kFabric == Fabric::switched) {
      if (multicast_offset_ != kAbsent) {
        // The flag is reset, and awaited, through a copy's own address.
        fence_aliases();
        if constexpr (kAdds) {
          multimem_update<Reduction::sum, T, Order::release>(all(flag), pack(&value));
        } else {
          multimem_store<Order::release>(all(flag), pack(&value));
        }
        return fence_aliases();
      }
    }
    device::fence<kScope>();
    for (i32 member = 0; member < kMembers; ++member) {
      if constexpr (kAdds) {
        atomic<Atomic::add, Order::relaxed, kScope>(on(member, flag), value);
      } else {
        device::store<Order::relaxed, kScope>(on(member, flag), value);
      }
    }
  }

 private:
  template <class T>
  TILEWIRE_DEVICE T* on(i32 member, T* address) const {
    return displaced(address, offsets_[member * stride_]);
  }

  template <class T>
  TILEWIRE_DEVICE T* all(T* address) const {
    return displaced(address, multicast_offset_);
  }

  const i64* offsets_;
  i32 stride_;
  i64 multicast_offset_ = kAbsent;
};

}  // namespace tilewire::device
