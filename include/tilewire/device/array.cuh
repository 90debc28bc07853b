#pragma once

#include "tilewire/device/registers.cuh"

/// Arrays in global memory, and the windows of them that tiles load and store.
namespace tilewire::device {

/// The bytes from an address to each of its copies. By default there is one, the address itself.
struct Displacements {
  const i64* table = nullptr;
  i32 count = 1;
  i32 stride = 0;

  TILEWIRE_DEVICE i64 operator[](i32 i) const { return table != nullptr ? table[i * stride] : 0; }
};

template <class T, int kRank, class Index>
struct Array {
  T* data;
  Index shape[kRank > 0 ? kRank : 1];
  Index strides[kRank > 0 ? kRank : 1];
  // For a symmetric array:
  const i64* peer_offsets;  // the start of its `Copies`
  i64 displacement;         // the bytes from this PE's copy to the one that `data` is in
  i32 epoch;

  /// Takes a coordinate of any integer type for each axis. A negative one is outside.
  template <class... At>
  TILEWIRE_DEVICE bool contains(At... at) const {
    [[maybe_unused]] int axis = 0;
    return (below(at, shape[axis++]) && ...);
  }

  template <class... At>
  TILEWIRE_DEVICE T* address(At... at) const {
    i64 offset = 0;
    [[maybe_unused]] int axis = 0;
    ((offset += static_cast<i64>(at) * strides[axis++]), ...);
    return data + offset;
  }

  /// Bounds outside the array are pulled in. An empty view may start past the end, where it is
  /// still as aligned as the compiler expects.
  TILEWIRE_DEVICE Array slice(int axis, Index start, Index stop) const {
    start = start > 0 ? start : 0;
    stop = stop < shape[axis] ? stop : shape[axis];
    Array view = *this;
    view.data += static_cast<i64>(start) * strides[axis];
    view.shape[axis] = stop > start ? stop - start : 0;
    return view;
  }

  TILEWIRE_DEVICE Array<T, 1, i64> raw_memory() const {
    return {data, {0x7fffffffffffffff}, {1}, peer_offsets, displacement, epoch};
  }

  /// Takes the extents, and then the strides. A negative extent counts as zero.
  template <int kViewRank, class ViewIndex, class... Numbers>
  TILEWIRE_DEVICE Array<T, kViewRank, ViewIndex> strided_view(Numbers... numbers) const {
    const ViewIndex layout[] = {static_cast<ViewIndex>(numbers)..., 0};
    Array<T, kViewRank, ViewIndex> view{data, {}, {}, peer_offsets, displacement, epoch};
#pragma unroll
    for (int axis = 0; axis < kViewRank; ++axis) {
      view.shape[axis] = layout[axis] > 0 ? layout[axis] : 0;
      view.strides[axis] = layout[kViewRank + axis];
    }
    return view;
  }

  TILEWIRE_DEVICE i32 misalignment() const { return reinterpret_cast<u64>(data) % 16; }

 private:
  template <class At>
  TILEWIRE_DEVICE static bool below(At at, Index extent) {
    using Unsigned = Choose<sizeof(At) <= 4 && sizeof(Index) == 4, u32, u64>;
    return static_cast<Unsigned>(at) < static_cast<Unsigned>(extent);
  }
};

/// For each array: its address, extents and strides, and then its `Copies` if it is symmetric.
template <class T, int kRank, class Index>
struct List {
  const i64* words;
  i32 length;
  i32 copies_words = 0;

  TILEWIRE_DEVICE bool has(i32 i) const { return static_cast<u32>(i) < static_cast<u32>(length); }

  /// The axes in `kUnitStrides` are known to have stride 1. An index out of range gives an array
  /// that contains nothing.
  template <u32 kUnitStrides>
  TILEWIRE_DEVICE Array<T, kRank, Index> item(i32 i) const {
    const bool exists = has(i);
    const i64* row = words + static_cast<i64>(exists ? i : 0) * (1 + 2 * kRank + copies_words);
    Array<T, kRank, Index> array{reinterpret_cast<T*>(row[0])};
    array.peer_offsets = row + 1 + 2 * kRank;
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) {
      array.shape[axis] = exists ? static_cast<Index>(row[1 + axis]) : 0;
      array.strides[axis] =
          (kUnitStrides >> axis & 1) != 0 ? 1 : static_cast<Index>(row[1 + kRank + axis]);
    }
    return array;
  }
};

/// An array as one thread of a tile sees it: coordinates count from the thread's first element, so
/// they are constants, and each access costs one comparison and one offset an axis.
///
/// Along the axes in `kStraddling` a tile may start before the array and reach into it, which takes
/// a second comparison. Along any other, a tile that starts before it ends before it.
template <class T, int kRank, class Index, u32 kStraddling = 0>
struct Window {
  using Unsigned = WordFor<Index>;

  TILEWIRE_DEVICE Window(const Array<T, kRank, Index>& array, const Index (&origin)[kRank],
                         const u32 (&own)[kRank])
      : first(array.data) {
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) {
      const auto start = static_cast<Index>(static_cast<Unsigned>(origin[axis]) + own[axis]);
      const auto extent = static_cast<Unsigned>(array.shape[axis]);
      const bool inside = static_cast<Unsigned>(start) < extent && origin[axis] >= 0;
      room[axis] = inside ? array.shape[axis] - start : 0;
      lead[axis] = 0;
      if (straddles(axis) && origin[axis] < 0 && origin[axis] > -Index{kLongestTile}) {
        lead[axis] = -start;
        room[axis] = (extent < 2 * kLongestTile ? array.shape[axis] : 2 * kLongestTile) - start;
      }
      strides[axis] = array.strides[axis];
      first += static_cast<i64>(start) * strides[axis];
    }
  }

  template <class... At>
  TILEWIRE_DEVICE bool contains(At... at) const {
    int axis = 0;
    return (contains_along(axis++, static_cast<Index>(at)) && ...);
  }

  template <class... At>
  TILEWIRE_DEVICE T* address(At... at) const {
    i64 offset = 0;
    int axis = 0;
    ((offset += static_cast<i64>(static_cast<i32>(at)) * strides[axis++]), ...);
    return first + offset;
  }

  /// Whether the array's edge cuts none of this thread's vectors along `axis`, given that the
  /// thread reaches `span` elements far.
  TILEWIRE_DEVICE bool has_whole_vectors(int axis, Index vector, Index span) const {
    return room[axis] >= span || (room[axis] & (vector - 1)) == 0;
  }

  T* first;
  Index lead[kRank];  // the least coordinate inside the array, if that is positive
  Index room[kRank];  // and the one after the greatest
  Index strides[kRank];

 private:
  enum : i32 { kLongestTile = 1 << 20 };

  TILEWIRE_DEVICE static constexpr bool straddles(int axis) {
    return (kStraddling >> axis & 1) != 0;
  }

  TILEWIRE_DEVICE bool contains_along(int axis, Index at) const {
    return at < room[axis] && (!straddles(axis) || at >= lead[axis]);
  }
};

template <Order kOrder = Order::weak, Scope kScope = Scope::none, class T>
TILEWIRE_DEVICE T load(const T* address) {
  if constexpr (kOrder == Order::weak) {
    T value;
    unpack(&value, 0, load_global<sizeof(T)>(address));
    return value;
  } else {
    return from_word<T>(load_ordered<sizeof(T), kOrder, kScope>(address));
  }
}

template <Order kOrder = Order::weak, Scope kScope = Scope::none, class T>
TILEWIRE_DEVICE void store(T* address, T value) {
  if constexpr (kOrder == Order::weak) {
    store_global(address, pack(&value));
  } else {
    store_ordered<sizeof(T), kOrder, kScope>(address, to_word(value));
  }
}

/// A vector with `value` in every element.
template <int kBytes, class T>
TILEWIRE_DEVICE Bits<kBytes> filled(T value) {
  Bits<kBytes> bits{};
#pragma unroll
  for (u32 j = 0; j < kBytes / sizeof(T); ++j) put_element(bits, j, value);
  return bits;
}

/// These two move a vector that an array's edge cuts after `count` elements.
template <int kBytes, class T, class Count>
TILEWIRE_DEVICE Bits<kBytes> load_part(const T* address, Count count, T padding) {
  Bits<kBytes> bits{};
#pragma unroll
  for (u32 j = 0; j < kBytes / sizeof(T); ++j)
    put_element(bits, j, j < count ? load(address + j) : padding);
  return bits;
}

template <class T, class Count, int kBytes>
TILEWIRE_DEVICE void store_part(T* address, Count count, const Bits<kBytes>& bits) {
#pragma unroll
  for (u32 j = 0; j < kBytes / sizeof(T); ++j) {
    if (j < count) store(address + j, element_of<T>(bits, j));
  }
}

}  // namespace tilewire::device
