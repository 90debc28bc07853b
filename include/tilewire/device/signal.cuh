#pragma once

#include "tilewire/device/atomic.cuh"
#include "tilewire/device/failure.cuh"

/// Other PEs' copies of symmetric arrays, and flags.
namespace tilewire::device {

enum class Compare { ge, gt, le, lt, eq, ne };

/// A `pe` out of range fails, and gives this PE's copy.
template <int kPes, class T, int kRank, class Index>
TILEWIRE_DEVICE Array<T, kRank, Index> peer(const Site& site, Array<T, kRank, Index> array,
                                            i32 pe) {
  const bool exists = static_cast<u32>(pe) < kPes;
  if (!exists) fail(site, FailureKind::pe_out_of_range, pe);
  const i64 displacement = exists ? array.peer_offsets[pe] : 0;
  array.data = reinterpret_cast<T*>(reinterpret_cast<char*>(array.data) +
                                    (displacement - array.displacement));
  array.displacement = displacement;
  return array;
}

/// The flag's row-major number; where it is out of range, fails and gives -1.
template <class T, int kRank, class Index, class... At>
TILEWIRE_DEVICE i64 flag_number(const Site& site, const Array<T, kRank, Index>& flags, At... at) {
  const i64 coordinates[] = {at..., 0};
  i64 number = 0;
#pragma unroll
  for (int axis = 0; axis < kRank; ++axis) {
    if (coordinates[axis] < 0 || coordinates[axis] >= flags.shape[axis]) {
      fail(site, FailureKind::flag_out_of_range, -1, coordinates[axis], flags.shape[axis], axis);
      return -1;
    }
    number = number * flags.shape[axis] + coordinates[axis];
  }
  return number;
}

/// One thread calls this, after a barrier with those whose accesses it releases.
template <bool kAdds, Scope kScope, class T, int kRank, class Index, class... At>
TILEWIRE_DEVICE void signal(const Site& site, const Array<T, kRank, Index>& flags, T value,
                            At... at) {
  if (flag_number(site, flags, at...) < 0 || failed()) return;
  if constexpr (kAdds) {
    atomic<Atomic::add, Order::release, kScope>(flags.address(at...), value);
  } else {
    store<Order::release, kScope>(flags.address(at...), value);
  }
}

/// Orders by the wrapping difference, so that a flag may count for ever.
template <Compare kCompare, class T>
TILEWIRE_DEVICE bool passes(T seen, T value) {
  const auto lead = static_cast<Choose<sizeof(T) == 4, i32, i64>>(to_word(seen) - to_word(value));
  switch (kCompare) {
    case Compare::ge: return lead >= 0;
    case Compare::gt: return lead > 0;
    case Compare::le: return lead <= 0;
    case Compare::lt: return lead < 0;
    case Compare::eq: return lead == 0;
    case Compare::ne: return lead != 0;
  }
  return false;
}

/// One thread calls this, before a barrier with those that rely on it. Returns what it saw.
template <Compare kCompare, Scope kScope, class T, int kRank, class Index, class... At>
TILEWIRE_DEVICE T wait(const Site& site, const Array<T, kRank, Index>& flags, T value, At... at) {
  const i64 number = flag_number(site, flags, at...);
  if (number < 0) return value;
  for (Patience patience;;) {
    const T seen = load<Order::acquire, kScope>(flags.address(at...));
    if (passes<kCompare>(seen, value)) return seen;
    if (patience.is_over(site.world)) {
      fail(site, FailureKind::wait_timeout, -1, number, static_cast<i64>(value),
           static_cast<i64>(seen));
      return value;
    }
  }
}

}  // namespace tilewire::device
