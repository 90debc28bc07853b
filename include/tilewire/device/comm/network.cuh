#pragma once

#include "tilewire/device/comm/nvshmem_calls.cuh"
#include "tilewire/device/signal.cuh"

#define TILEWIRE_DECLARE(Result, name, parameters) extern "C" __device__ Result name parameters;
TILEWIRE_NVSHMEM_CALLS(TILEWIRE_DECLARE)
#undef TILEWIRE_DECLARE

/// Accesses to addresses that may have a `network_tag`. What goes through NVSHMEM is complete when
/// its operation ends, so the fences and barriers that order mapped memory order this too.
namespace tilewire::device {

/// NVSHMEM's number for the PE of an address, or -1 if it has no tag.
TILEWIRE_DEVICE i32 tagged_pe(const void* address) {
  return static_cast<i32>(reinterpret_cast<u64>(address) >> kTagBit) - 1;
}

template <class T>
TILEWIRE_DEVICE T* untagged(T* address) {
  return reinterpret_cast<T*>(reinterpret_cast<u64>(address) % (u64{1} << kUnmappedBit));
}

/// Where loads and stores reach an address; null if they do not.
template <class T>
TILEWIRE_DEVICE T* mapped(T* address) {
  if (tagged_pe(address) < 0) return address;
  if ((reinterpret_cast<u64>(address) >> kUnmappedBit & 1) != 0) return nullptr;
  return static_cast<T*>(nvshmem_ptr(untagged(address), tagged_pe(address)));
}

template <class T, int kRank, class Index>
TILEWIRE_DEVICE Array<T, kRank, Index> mapped(Array<T, kRank, Index> array) {
  array.data = mapped(array.data);
  return array;
}

/// Follows an acquire. On some machines a GPU can see a NIC's flag before the data that came first.
/// NVSHMEM mends that after a test that passes, as this one does on any readable word.
TILEWIRE_DEVICE void acquire_from_network(void* word) {
  constexpr int kAtLeast = 5;
  nvshmem_uint_test(static_cast<u32*>(word), kAtLeast, 0);
}

/// Follows the `quiet` that completes writes to an unmapped PE. Its own GPU would see them, but a
/// neighbour that maps its memory might not. A read through the NIC cannot pass them, so it flushes
/// them. The word after the locks says whether the world needs this, and the next takes the read.
TILEWIRE_DEVICE void flush_writes_to(const Network& network, i32 pe) {
  u32* const is_needed = network.locks + kStagingSlots;
  if (*is_needed == 0 || failed()) return;
  // `nvshmem_uint_g` would stay a call, and serialise WGMMA.
  nvshmem_getmem_nbi(is_needed + 1, is_needed, sizeof(u32), pe);
  nvshmem_quiet();
}

/// One thread's accesses in one operation, which ends with `complete`. The members are the
/// functions of like names, for such addresses.
class Link {
 public:
  TILEWIRE_DEVICE explicit Link(const Network& network) : network_(network) {}

  TILEWIRE_DEVICE void complete() const {
    if (!has_sent_) return;
    nvshmem_quiet();
    if (written_pe_ >= 0) flush_writes_to(network_, written_pe_);
  }

  template <int kBytes>
  TILEWIRE_DEVICE Bits<kBytes> load_global(const void* address) const {
    if (const void* near = mapped(address)) return device::load_global<kBytes>(near);
    if constexpr (kBytes == 16) {
      const auto* words = static_cast<const u64*>(address);
      return bit_cast<Bits<16>>(Line{{fetch(words), fetch(words + 1)}});
    } else {
      const auto word = fetch(static_cast<const Piece<kBytes>*>(address));
      return pack(&word);
    }
  }

  template <int kBytes>
  TILEWIRE_DEVICE void store_global(void* address, const Bits<kBytes>& bits) {
    if (void* near = mapped(address)) return device::store_global(near, bits);
    using Word = Piece<kBytes>;
#pragma unroll
    for (u32 i = 0; i < kBytes / sizeof(Word); ++i)
      send(static_cast<Word*>(address) + i, element_of<Word>(bits, i));
  }

  template <Order kOrder = Order::weak, Scope kScope = Scope::none, class T>
  TILEWIRE_DEVICE T load(const T* address) const {
    const T* near = mapped(address);
    // Where NVSHMEM has mapped the peer after all, its get is a weak load, which L1 may serve.
    if (kOrder != Order::weak && near == nullptr) fence<Scope::system>();
    const T value = near != nullptr ? device::load<kOrder, kScope>(near)
                                    : element_of<T>(load_global<sizeof(T)>(address), 0);
    after<kOrder>();
    return value;
  }

  template <Order kOrder = Order::weak, Scope kScope = Scope::none, class T>
  TILEWIRE_DEVICE void store(T* address, T value) {
    if constexpr (kOrder != Order::weak && sizeof(T) >= 4) {
      return update<false, kOrder, kScope>(address, value);
    } else {
      if (T* near = mapped(address)) return device::store<kOrder, kScope>(near, value);
      before<kOrder>();
      store_global(address, pack(&value));
    }
  }

#define TILEWIRE_CALL(name, ...)                                     \
  [&] {                                                              \
    if constexpr (sizeof(T) == 4) {                                  \
      return nvshmem_uint_atomic_##name(word, __VA_ARGS__, pe);      \
    } else {                                                         \
      return nvshmem_ulonglong_atomic_##name(word, __VA_ARGS__, pe); \
    }                                                                \
  }()

  template <Order kOrder, Scope kScope, class T>
  TILEWIRE_DEVICE T compare_and_swap(T* address, T expected, T desired) const {
    const i32 pe = owner(address);
    if (pe < 0) return device::compare_and_swap<kOrder, kScope>(address, expected, desired);
    auto* word = reinterpret_cast<WordFor<T>*>(untagged(address));
    before<kOrder>();
    const T old = from_word<T>(TILEWIRE_CALL(compare_swap, to_word(expected), to_word(desired)));
    after<kOrder>();
    return old;
  }

  template <Atomic kAtomic, Order kOrder, Scope kScope, class T>
  TILEWIRE_DEVICE T atomic(T* address, T operand) const {
    const i32 pe = owner(address);
    if (pe < 0) return device::atomic<kAtomic, kOrder, kScope>(address, operand);
    auto* word = reinterpret_cast<WordFor<T>*>(untagged(address));
    WordFor<T> old = to_word(operand);
    before<kOrder>();
    if constexpr (kAtomic == Atomic::add) {
      old = TILEWIRE_CALL(fetch_add, old);
    } else if constexpr (kAtomic == Atomic::exchange) {
      old = TILEWIRE_CALL(swap, old);
    } else if constexpr (kAtomic == Atomic::bit_and) {
      old = TILEWIRE_CALL(fetch_and, old);
    } else if constexpr (kAtomic == Atomic::bit_or) {
      old = TILEWIRE_CALL(fetch_or, old);
    } else if constexpr (kAtomic == Atomic::bit_xor) {
      old = TILEWIRE_CALL(fetch_xor, old);
    } else {
      // A network has no minimum, maximum or sum of floats.
      WordFor<T> seen = 0;
      do {
        old = seen;
        const T wanted = combined<kAtomic>(from_word<T>(old), operand);
        seen = TILEWIRE_CALL(compare_swap, old, to_word(wanted));
      } while (seen != old);
    }
    after<kOrder>();
    return from_word<T>(old);
  }

  template <bool kAdds, Scope kScope, class T>
  TILEWIRE_DEVICE void signal(T* flag, T value) {
    if (!failed()) update<kAdds, Order::release, kScope>(flag, value);
    written_pe_ = -1;  // Only its owner waits on a flag.
  }

  /// An integer add or a store, whose old value nobody awaits.
  template <bool kAdds, Order kOrder, Scope kScope, class T>
  TILEWIRE_DEVICE void update(T* address, T value) {
    const i32 pe = owner(address);
    if (pe < 0) {
      if constexpr (kAdds) device::atomic<Atomic::add, kOrder, kScope>(address, value);
      if constexpr (!kAdds) device::store<kOrder, kScope>(address, value);
      return;
    }
    auto* word = reinterpret_cast<WordFor<T>*>(untagged(address));
    before<kOrder>();
    kAdds ? TILEWIRE_CALL(add, to_word(value)) : TILEWIRE_CALL(set, to_word(value));
    note_sent(address);
  }

#undef TILEWIRE_CALL

  // These three look at this PE's own flags.

  template <Compare kCompare, Scope kScope, class T>
  TILEWIRE_DEVICE bool test(const T* flag, T value) const {
    const bool has_passed = device::test<kCompare, kScope>(flag, value);
    if (has_passed) acquire_from_network(network_.locks);
    return has_passed;
  }

  template <Compare kCompare, Scope kScope, class Lanes, class T>
  TILEWIRE_DEVICE T wait(const Site& site, const T* flag, T value, i64 number) const {
    const T seen = device::wait<kCompare, kScope, Lanes>(site, flag, value, number);
    if (Lanes::thread() == 0) acquire_from_network(network_.locks);
    return seen;
  }

  template <Compare kCompare, Scope kScope, class Lanes, class T>
  TILEWIRE_DEVICE i32 wait_any(const Site& site, const T* flags, i64 count, T value,
                               i64 stride) const {
    const i32 found = device::wait_any<kCompare, kScope, Lanes>(site, flags, count, value, stride);
    if (Lanes::thread() == 0) acquire_from_network(network_.locks);
    return found;
  }

 private:
  template <int kBytes>
  using Piece = WordFor<u8[kBytes]>;

  /// The PE on which NVSHMEM must update a word, or -1 if the word is outside its heap. A NIC's
  /// atomics are not atomic against the GPU's, so that goes for this PE's own words too.
  TILEWIRE_DEVICE i32 owner(const void* address) const {
    if (tagged_pe(address) >= 0) return tagged_pe(address);
    return nvshmem_ptr(address, network_.my_pe) != nullptr ? network_.my_pe : -1;
  }

  template <Atomic kAtomic, class T>
  TILEWIRE_DEVICE static T combined(T old, T operand) {
    if constexpr (kAtomic == Atomic::add_float) {
      return op::add(old, operand);
    } else if constexpr (kAtomic == Atomic::min_signed || kAtomic == Atomic::min_unsigned) {
      return op::min(old, operand);
    } else {
      return op::max(old, operand);
    }
  }

  template <Order kOrder>
  TILEWIRE_DEVICE static void before() {
    if constexpr (kOrder == Order::release || kOrder == Order::acq_rel) fence<Scope::system>();
  }

  template <Order kOrder>
  TILEWIRE_DEVICE void after() const {
    if constexpr (kOrder == Order::acquire || kOrder == Order::acq_rel) {
      fence<Scope::system>();
      acquire_from_network(network_.locks);
    }
  }

  template <class Word>
  TILEWIRE_DEVICE static Word fetch(const Word* address) {
    if (failed()) return 0;  // the peer may be gone
    const i32 pe = tagged_pe(address);
    if constexpr (sizeof(Word) == 1) return nvshmem_uchar_g(untagged(address), pe);
    if constexpr (sizeof(Word) == 2) return nvshmem_ushort_g(untagged(address), pe);
    if constexpr (sizeof(Word) == 4) return nvshmem_uint_g(untagged(address), pe);
    if constexpr (sizeof(Word) == 8) return nvshmem_ulonglong_g(untagged(address), pe);
  }

  template <class Word>
  TILEWIRE_DEVICE void send(Word* address, Word word) {
    const i32 pe = tagged_pe(address);
    if constexpr (sizeof(Word) == 1) nvshmem_uchar_p(untagged(address), word, pe);
    if constexpr (sizeof(Word) == 2) nvshmem_ushort_p(untagged(address), word, pe);
    if constexpr (sizeof(Word) == 4) nvshmem_uint_p(untagged(address), word, pe);
    if constexpr (sizeof(Word) == 8) nvshmem_ulonglong_p(untagged(address), word, pe);
    note_sent(address);
  }

  template <class T>
  TILEWIRE_DEVICE void note_sent(T* address) {
    has_sent_ = true;
    if (mapped(address) == nullptr) written_pe_ = tagged_pe(address);
  }

  const Network& network_;
  bool has_sent_ = false;
  i32 written_pe_ = -1;  // if it is unmapped; an operation reaches only one
};

}  // namespace tilewire::device
