#pragma once

#include "tilewire/device/failure.cuh"

/// Teams, and the way from this PE's copy of a symmetric allocation to the others.
namespace tilewire::device {

template <int kMembers>
using TeamPointer = const Team<kMembers>*;

/// The number in the world of a team's member.
TILEWIRE_DEVICE i32 pe_of(const Membership& team, i32 member) {
  return team.start + member * team.stride;
}

/// The rank in `to` of a member of `from`, or -1 if it is outside.
template <int kMembers>
TILEWIRE_DEVICE i32 translate(const Membership& from, i32 member, const Team<kMembers>& to) {
  const i32 distance = pe_of(from, member) - to.start;
  const i32 rank = distance == 0 ? 0 : kMembers > 1 ? distance / to.stride : -1;
  return rank >= 0 && rank < kMembers && rank * to.stride == distance ? rank : -1;
}

template <class T>
TILEWIRE_DEVICE T* displaced(T* address, i64 bytes) {
  return (T*)((char*)address + bytes);  // Through an integer it would no longer be known as global.
}

/// An address in a symmetric allocation. As a kernel's parameter it should be `__grid_constant__`,
/// or choosing a PE at run time copies it to local memory.
template <class T, int kPes>
struct Pointer {
  T* local;
  Copies<kPes> copies;

  /// These two are null where there is no such address.
  TILEWIRE_DEVICE T* on(i32 pe) const {
    return static_cast<u32>(pe) < kPes ? at(copies.offsets[pe]) : nullptr;
  }
  TILEWIRE_DEVICE T* multicast() const { return at(copies.multicast_offset); }

 private:
  TILEWIRE_DEVICE T* at(i64 offset) const {
    return offset == kAbsent ? nullptr : displaced(local, offset);
  }
};

/// Fails unless a team of `kMembers` has this member.
template <int kMembers>
TILEWIRE_DEVICE bool check_member(const Site& site, i32 member) {
  const bool exists = static_cast<u32>(member) < kMembers;
  if (!exists) fail(site, FailureKind::pe_out_of_range, member, 0, kMembers);
  return exists;
}

/// The copy of PE `start + member * stride`. Where there is none it fails, and gives this PE's.
template <int kMembers, class T, int kRank, class Index>
TILEWIRE_DEVICE Array<T, kRank, Index> peer(const Site& site, Array<T, kRank, Index> array,
                                            i32 member, i32 start = 0, i32 stride = 1) {
  const bool exists = static_cast<u32>(member) < kMembers;
  const i32 pe = exists ? start + member * stride : member;
  i64 displacement = exists ? array.peer_offsets[pe] : kAbsent;
  if (displacement == kAbsent) {
    fail(site, exists ? FailureKind::no_copy : FailureKind::pe_out_of_range, pe, 0, kMembers);
    displacement = 0;
  }
  array.data = displaced(array.data, displacement - array.displacement);
  array.displacement = displacement;
  return array;
}

}  // namespace tilewire::device
