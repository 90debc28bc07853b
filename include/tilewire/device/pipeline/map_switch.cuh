#pragma once

#include "tilewire/device/array.cuh"
#include "tilewire/device/ptx/tensor_map.cuh"

namespace tilewire::device {

/// The tensor map of TMA operations whose array only the device knows: a slice, a peer's copy or a
/// list's item. It is rewritten when the array changes, each time into the next of its slots in
/// global memory, since operations in flight still read the earlier ones.
///
/// One thread calls the members, and edits the slot in place. With `kInShared` a whole warp does,
/// edits a map in shared memory, and copies that out.
template <bool kInShared>
class MapSwitch {
 public:
  /// `state` is 256 bytes of shared memory: the map, a word for each field, and a count. `slots`
  /// has `kMapSlots` maps for each CTA and each `number`.
  TILEWIRE_DEVICE MapSwitch(u32 state, TensorMap* slots, u32 number)
      : state_(state), slots_(slots + (number * cta_count() + cta_index<0>()) * kMapSlots) {}

  TILEWIRE_DEVICE void reset() const {
    if (leads()) {
#pragma unroll
      for (u32 i = 0; i <= kSwitches; ++i) set_word(i, 0);
    }
    meet();
  }

  /// A map of `array`, whose axes are `kAxes` from the innermost on. `seed` has all the other
  /// fields, and serves as it is for an empty array, which no map can describe.
  template <int... kAxes, class T, int kRank>
  TILEWIRE_DEVICE const TensorMap* select(const TensorMap* seed,
                                          const Array<T, kRank, i32>& array) const {
    if (((array.shape[kAxes] <= 0) || ...)) return seed;
    const u64 fields[] = {
        reinterpret_cast<u64>(array.data),
        static_cast<u64>(array.strides[kAxes]) << 32 | static_cast<u32>(array.shape[kAxes])...};
    bool changed = false;
#pragma unroll
    for (u32 i = 0; i <= kRank; ++i) changed |= word(i) != fields[i];
    const u32 switches = static_cast<u32>(word(kSwitches)) + (changed ? 1 : 0);
    TensorMap* slot = slots_ + switches % kMapSlots;
    if (!changed) return slot;

    meet();
    if (leads()) {
#pragma unroll
      for (u32 i = 0; i <= kRank; ++i) set_word(i, fields[i]);
      set_word(kSwitches, switches);
      if constexpr (kInShared) {
        write<kRank, sizeof(T)>(state_, *seed, fields);
      } else {
        write<kRank, sizeof(T)>(slot, *seed, fields);
        release_map(slot);
      }
    }
    meet();
    if constexpr (kInShared) release_map(slot, state_);
    if (leads()) acquire_map(slot);
    return slot;
  }

 private:
  enum : u32 { kSwitches = 6 };  // the word after the address and five axes

  TILEWIRE_DEVICE static bool leads() { return !kInShared || thread_index() % 32 == 0; }
  TILEWIRE_DEVICE static void meet() {
    if constexpr (kInShared) sync_warp();
  }

  TILEWIRE_DEVICE u64 word(u32 i) const {
    return element_of<u64>(load_shared<8>(state_ + sizeof(TensorMap) + 8 * i), 0);
  }
  TILEWIRE_DEVICE void set_word(u32 i, u64 value) const {
    store_shared(state_ + sizeof(TensorMap) + 8 * i, pack(&value));
  }

  template <int kRank, int kElementBytes, class Map>
  TILEWIRE_DEVICE static void write(Map map, const TensorMap& seed, const u64* fields) {
#pragma unroll
    for (u32 i = 0; i < 16; i += 2) {
      if constexpr (kInShared) {
        store_shared(map + 8 * i, pack<1>(seed.words, i));
      } else {
        store_global(map->words + i, pack<1>(seed.words, i));
      }
    }
    replace_address(map, fields[0]);
    write_axes<kRank - 1, kElementBytes>(map, fields + 1);
  }

  template <int kAxis, int kElementBytes, class Map>
  TILEWIRE_DEVICE static void write_axes(Map map, const u64* axes) {
    replace_extent<kAxis>(map, static_cast<u32>(axes[kAxis]));
    if constexpr (kAxis > 0) {
      replace_stride<kAxis>(map, (axes[kAxis] >> 32) * kElementBytes);
      write_axes<kAxis - 1, kElementBytes>(map, axes);
    }
  }

  u32 state_;
  TensorMap* slots_;
};

}  // namespace tilewire::device
