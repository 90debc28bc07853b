#pragma once

#include "tilewire/device/atomic.cuh"
#include "tilewire/device/comm/symmetric.cuh"

/// Flags: integers of 32 or 64 bits. One thread makes each call, a `signal` after a barrier with
/// those whose accesses it releases, and the others before a barrier with those that rely on them.
namespace tilewire::device {

/// The first four order by the wrapping difference, so that a flag may count for ever. The last
/// eight order as signed and as unsigned integers.
enum class Compare { ge, gt, le, lt, eq, ne, sge, sgt, sle, slt, uge, ugt, ule, ult };

template <Compare kCompare, class T>
TILEWIRE_DEVICE bool passes(T seen, T value) {
  using Signed = Choose<sizeof(T) == 4, i32, i64>;
  const auto x = to_word(seen);
  const auto y = to_word(value);
  const auto lead = static_cast<Signed>(x - y);
  switch (kCompare) {
    case Compare::ge: return lead >= 0;
    case Compare::gt: return lead > 0;
    case Compare::le: return lead <= 0;
    case Compare::lt: return lead < 0;
    case Compare::eq: return lead == 0;
    case Compare::ne: return lead != 0;
    case Compare::sge: return static_cast<Signed>(x) >= static_cast<Signed>(y);
    case Compare::sgt: return static_cast<Signed>(x) > static_cast<Signed>(y);
    case Compare::sle: return static_cast<Signed>(x) <= static_cast<Signed>(y);
    case Compare::slt: return static_cast<Signed>(x) < static_cast<Signed>(y);
    case Compare::uge: return x >= y;
    case Compare::ugt: return x > y;
    case Compare::ule: return x <= y;
    case Compare::ult: return x < y;
  }
  return false;
}

/// Adds to a flag or sets it, and releases.
template <bool kAdds = true, Scope kScope = Scope::system, class T>
TILEWIRE_DEVICE void signal(T* flag, T value) {
  if (failed()) return;
  if constexpr (kAdds) {
    atomic<Atomic::add, Order::release, kScope>(flag, value);
  } else {
    store<Order::release, kScope>(flag, value);
  }
}

template <Compare kCompare = Compare::ge, Scope kScope = Scope::system, class T>
TILEWIRE_DEVICE bool test(const T* flag, T value) {
  return passes<kCompare>(load<Order::acquire, kScope>(flag), value);
}

/// Acquires, and returns what it saw. A timeout calls the flag `number`. All of `Lanes`, a thread
/// or a warp, call it and the next, and the first of them waits.
template <Compare kCompare = Compare::ge, Scope kScope = Scope::system, class Lanes = Thread,
          class T>
TILEWIRE_DEVICE T wait(const Site& site, const T* flag, T value, i64 number = 0) {
  const bool waits = Lanes::thread() == 0;
  T seen = value;
  const auto look = [&] {
    if (waits) seen = load<Order::acquire, kScope>(flag);
    return !waits || passes<kCompare>(seen, value);
  };
  if (Lanes::succeeds_soon(look)) return seen;
  Patience patience;
  Lanes::spin(waits, [&] { return look() || patience.is_over(site.world); });
  if (!waits || passes<kCompare>(seen, value)) return seen;
  fail(site, FailureKind::wait_timeout, -1, number, static_cast<i64>(value),
       static_cast<i64>(seen));
  return value;
}

/// Acquires, and returns the lowest index of the flags that one sweep saw pass.
template <Compare kCompare = Compare::ge, Scope kScope = Scope::system, class Lanes = Thread,
          class T>
TILEWIRE_DEVICE i32 wait_any(const Site& site, const T* flags, i64 count, T value, i64 stride = 1) {
  constexpr int kTogether = 4;  // loads whose latencies overlap
  if (count == 0) {
    fail(site, FailureKind::flag_out_of_range);
    return 0;
  }
  i64 first = 0;
  i64 found = -1;
  Patience patience;
  Lanes::spin(Lanes::thread() == 0, [&] {
    if (patience.is_over(site.world)) return true;
#pragma unroll
    for (int i = kTogether - 1; i >= 0; --i) {
      const i64 at = first + i < count ? first + i : first;
      if (passes<kCompare>(load<Order::relaxed, kScope>(flags + at * stride), value) &&
          at == first + i)
        found = at;
    }
    first = first + kTogether < count ? first + kTogether : 0;
    return found >= 0;
  });
  if (Lanes::thread() != 0) return 0;
  if (found >= 0) {
    fence<kScope>();
    return static_cast<i32>(found);
  }
  fail(site, FailureKind::wait_any_timeout, -1, count, static_cast<i64>(value),
       static_cast<i64>(load<Order::relaxed, kScope>(flags)));
  return 0;
}

/// An element of an array of flags.
template <class T>
struct Flag {
  T* address;
  i64 number;  // row-major

  TILEWIRE_DEVICE explicit operator bool() const { return number >= 0; }
};

/// Where a coordinate is out of range, fails and gives a flag that is false.
template <class T, int kRank, class Index, class... At>
TILEWIRE_DEVICE Flag<T> flag_at(const Site& site, const Array<T, kRank, Index>& flags, At... at) {
  const i64 coordinates[] = {at..., 0};
  i64 number = 0;
#pragma unroll
  for (int axis = 0; axis < kRank; ++axis) {
    if (coordinates[axis] < 0 || coordinates[axis] >= flags.shape[axis]) {
      fail(site, FailureKind::flag_out_of_range, -1, coordinates[axis], flags.shape[axis], axis);
      return {nullptr, -1};
    }
    number = number * flags.shape[axis] + coordinates[axis];
  }
  return {flags.address(at...), number};
}

}  // namespace tilewire::device
