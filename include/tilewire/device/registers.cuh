#pragma once

#include "tilewire/device/numeric_types.cuh"
#include "tilewire/device/ptx/memory.cuh"
#include "tilewire/device/ptx/thread.cuh"

/// A thread's part of a tile is a plain array. These move its elements to and from vectors, and
/// combine them within a warp.
namespace tilewire::device {

template <class T>
using WordFor =
    Choose<sizeof(T) == 1, u8, Choose<sizeof(T) == 2, u16, Choose<sizeof(T) == 4, u32, u64>>>;

template <class T>
TILEWIRE_DEVICE WordFor<T> to_word(T value) {
  return bit_cast<WordFor<T>>(value);
}

/// Ignores the bits above the type's. Any byte but zero is true.
template <class T, class Word>
TILEWIRE_DEVICE T from_word(Word word) {
  if constexpr (Same<T, bool>) {
    return static_cast<u8>(word) != 0;
  } else {
    return bit_cast<T>(static_cast<WordFor<T>>(word));
  }
}

/// The OR of the entries that the bits of `i` select.
template <u32... kEntries>
TILEWIRE_DEVICE constexpr u32 spread(u32 i) {
  u32 result = 0;
  ((result |= (i & 1) * kEntries, i >>= 1), ...);
  return result;
}

/// Sets element `j` of a vector in which it is still zero.
template <int kBytes, class T>
TILEWIRE_DEVICE void put_element(Bits<kBytes>& bits, u32 j, T value) {
  const auto word = to_word(value);
  bits.words[j * sizeof(T) / 4] |= static_cast<u32>(word) << (j * sizeof(T) % 4 * 8);
  if constexpr (sizeof(T) == 8) bits.words[2 * j + 1] = static_cast<u32>(word >> 32);
}

template <class T, int kBytes>
TILEWIRE_DEVICE T element_of(const Bits<kBytes>& bits, u32 j) {
  if constexpr (sizeof(T) == 8) {
    return from_word<T>(bits.words[2 * j] | static_cast<u64>(bits.words[2 * j + 1]) << 32);
  } else {
    return from_word<T>(bits.words[j * sizeof(T) / 4] >> (j * sizeof(T) % 4 * 8));
  }
}

/// Element j of the vector is `x[first | spread<kEntries...>(j)]`.
template <u32... kEntries, class T>
TILEWIRE_DEVICE auto pack(const T* x, u32 first = 0) {
  Bits<(sizeof(T) << sizeof...(kEntries))> bits{};
#pragma unroll
  for (u32 j = 0; j < 1U << sizeof...(kEntries); ++j)
    put_element(bits, j, x[first | spread<kEntries...>(j)]);
  return bits;
}

template <u32... kEntries, class T, int kBytes>
TILEWIRE_DEVICE void unpack(T* x, u32 first, const Bits<kBytes>& bits) {
#pragma unroll
  for (u32 j = 0; j < 1U << sizeof...(kEntries); ++j)
    x[first | spread<kEntries...>(j)] = element_of<T>(bits, j);
}

template <class T>
TILEWIRE_DEVICE T shuffle_xor(T value, u32 lanes) {
  auto bits = pack(&value);
  bits.words[0] = shuffle_xor_word(bits.words[0], lanes);
  if constexpr (sizeof(T) == 8) bits.words[1] = shuffle_xor_word(bits.words[1], lanes);
  unpack(&value, 0, bits);
  return value;
}

/// One element from each operand of a reduction or a scan.
template <class First, class... Rest>
struct Item {
  First first;
  Item<Rest...> rest;
};

template <class First>
struct Item<First> {
  First first;
};

template <class First, class... Rest>
TILEWIRE_DEVICE Item<First, Rest...> shuffle_xor(Item<First, Rest...> item, u32 lanes) {
  item.first = shuffle_xor(item.first, lanes);
  if constexpr (sizeof...(Rest) > 0) item.rest = shuffle_xor(item.rest, lanes);
  return item;
}

/// Combines `items`, which it overwrites, with those of the lanes that differ in the bits `kLanes`.
/// Unless the function commutes, both lanes of a pair call it in one order, and so get one result.
template <u32 kLanes, bool kCommutes, class T, int kCount, class Combine>
TILEWIRE_DEVICE T reduce(T (&items)[kCount], Combine combine) {
#pragma unroll
  for (int step = 1; step < kCount; step *= 2) {
#pragma unroll(kCount <= 256 ? kCount : 1)
    for (int i = 0; i < kCount; i += 2 * step) items[i] = combine(items[i], items[i + step]);
  }
  T total = items[0];
#pragma unroll
  for (u32 lane = 1; lane < 32; lane *= 2) {
    if ((kLanes & lane) == 0) continue;
    const T other = shuffle_xor(total, lane);
    const bool second = !kCommutes && (thread_index() & lane) != 0;
    total = combine(second ? other : total, second ? total : other);
  }
  return total;
}

/// Turns `items` into inclusive prefixes. `kSteps` has an entry for each bit of the axis, lowest
/// first: the lane bit that holds it, or 0 where it is the next bit of the item's index. Each step
/// joins two neighbouring runs, and puts the first one's total in front of the second one's items.
template <bool kReverse, u32... kSteps, class T, int kCount, class Combine>
TILEWIRE_DEVICE void scan(T (&items)[kCount], Combine combine) {
  constexpr int kFlip = kReverse ? kCount - 1 : 0;
  T totals[kCount];
#pragma unroll(kCount <= 64 ? kCount : 1)
  for (int i = 0; i < kCount; ++i) totals[i] = items[i ^ kFlip];
  int run = 1;
  [[maybe_unused]] const auto step = [&](u32 lane) {
#pragma unroll(kCount <= 64 ? kCount : 1)
    for (int i = 0; i < kCount; ++i) {
      const int start = i & -run;
      const bool last = i == start + run - 1;
      if (lane == 0) {
        if ((i & run) == 0) continue;
        items[i ^ kFlip] = combine(totals[start - run], items[i ^ kFlip]);
        if (last) totals[start - run] = combine(totals[start - run], totals[start]);
      } else if (last) {
        const T other = shuffle_xor(totals[start], lane);
        const bool second = ((thread_index() & lane) != 0) != kReverse;
#pragma unroll(kCount <= 64 ? kCount : 1)
        for (int j = start; j <= i; ++j)
          items[j ^ kFlip] = second ? combine(other, items[j ^ kFlip]) : items[j ^ kFlip];
        totals[start] = combine(second ? other : totals[start], second ? totals[start] : other);
      }
    }
    if (lane == 0) run *= 2;
  };
  (step(kSteps), ...);
}

}  // namespace tilewire::device
