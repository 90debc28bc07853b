#include "sync/atomics.h"

#include <atomic>
#include <bit>

#include "support/float_formats.h"
#include "support/for_width.h"
#include "tilewire/error.h"

namespace tilewire::sync {
namespace {

template <class T, class Change>
T change_atomically(std::atomic_ref<T> target, Change change) {
  T old = target.load();
  while (!target.compare_exchange_weak(old, change(old))) {
  }
  return old;
}

template <class T>
T add_floats(T x, T y, DType dtype) {
  if constexpr (sizeof(T) >= 4) {
    using Float = std::conditional_t<sizeof(T) == 4, float, double>;
    return std::bit_cast<T>(std::bit_cast<Float>(x) + std::bit_cast<Float>(y));
  } else {
    return static_cast<T>(encode_float(decode_float(x, dtype) + decode_float(y, dtype), dtype));
  }
}

template <class T>
T keep_extreme(std::atomic_ref<T> target, T update, DType dtype, bool greatest) {
  const T sign = is_signed_integer(dtype) ? T{1} << (8 * sizeof(T) - 1) : 0;
  return change_atomically(
      target, [=](T old) { return ((update ^ sign) > (old ^ sign)) == greatest ? update : old; });
}

template <class T>
T apply_one(Atomic operation, DType dtype, const AtomicAccess& access) {
  const std::atomic_ref<T> target(*reinterpret_cast<T*>(access.address));
  auto x = static_cast<T>(access.operand);
  switch (operation) {
    case Atomic::read: return target.load();
    // An exchange, unlike a store, hands on the releases of those who wrote before.
    case Atomic::set: return target.exchange(x);
    case Atomic::add:
      if (!is_float(dtype)) return target.fetch_add(x);
      return change_atomically(target, [=](T old) { return add_floats(old, x, dtype); });
    case Atomic::min: return keep_extreme(target, x, dtype, false);
    case Atomic::max: return keep_extreme(target, x, dtype, true);
    case Atomic::bit_and: return target.fetch_and(x);
    case Atomic::bit_or: return target.fetch_or(x);
    case Atomic::bit_xor: return target.fetch_xor(x);
    case Atomic::swap_if: break;
  }
  target.compare_exchange_strong(x, static_cast<T>(access.desired));
  return x;
}

}  // namespace

Atomic atomic_of(ir::Combine combine) {
  switch (combine) {
    case ir::Combine::add: return Atomic::add;
    case ir::Combine::set: return Atomic::set;
    case ir::Combine::min: return Atomic::min;
    case ir::Combine::max: return Atomic::max;
    case ir::Combine::bit_and: return Atomic::bit_and;
    case ir::Combine::bit_or: return Atomic::bit_or;
    case ir::Combine::bit_xor: return Atomic::bit_xor;
    default: throw Error(ErrorKind::internal, "there is no atomic product");
  }
}

void apply(Atomic operation, DType dtype, std::span<AtomicAccess> accesses) {
  for_width(byte_width(dtype), [&]<class T>(T) {
    for (AtomicAccess& access : accesses) access.operand = apply_one<T>(operation, dtype, access);
  });
}

}  // namespace tilewire::sync
