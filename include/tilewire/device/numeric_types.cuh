#pragma once

#include "tilewire/device/abi.h"

/// The element types of tiles, and what generic code needs to know about them.
namespace tilewire::device {

// The floats that C++ lacks are bare bit patterns: `convert` and `op` give them their meaning.
// clang-format off
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct tf32 { u32 bits; };  // a float whose low 13 bits are zero
struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };
struct e8m0 { u8 bits; };
struct e5m3 { u8 bits; };
struct e2m1 { u8 bits; };  // in the low half
// clang-format on

/// `standard` is nearest-even, or full precision for exp and tanh.
enum class Round { standard, zero, down, up, away, full, approx };

// Concepts and enumerators stand in for constants, each of which NVRTC would put in device memory.
template <class T, class U>
struct Sameness {};
template <class T>
struct Sameness<T, T> {
  using Holds = void;
};
template <class T, class U>
concept Same = requires {
  typename Sameness<T, U>::Holds;
};
template <class T, class... Candidates>
concept OneOf = (Same<T, Candidates> || ...);

template <class T>
concept Signed = OneOf<T, i8, i16, i32, i64>;
template <class T>
concept Integer = Signed<T> || OneOf<T, u8, u16, u32, u64>;
template <class T>
concept Half = OneOf<T, f16, bf16>;

template <bool kCondition, class Then, class Else>
struct Choice {
  using Type = Then;
};
template <class Then, class Else>
struct Choice<false, Then, Else> {
  using Type = Else;
};
template <bool kCondition, class Then, class Else>
using Choose = typename Choice<kCondition, Then, Else>::Type;

template <class To, class From>
TILEWIRE_DEVICE To bit_cast(From x) {
  static_assert(sizeof(To) == sizeof(From));
  return __builtin_bit_cast(To, x);
}

}  // namespace tilewire::device
