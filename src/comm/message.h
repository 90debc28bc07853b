#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>

#include "tilewire/error.h"

/// Values as the bytes that PEs gather. All PEs run one version of Tilewire on one kind of machine,
/// so a value travels as it lies in memory.
namespace tilewire::comm {

template <class T>
requires std::is_trivially_copyable_v<T> std::string to_bytes(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(T)};
}

/// Takes a value off the front of `bytes`.
template <class T>
requires std::is_trivially_copyable_v<T> T take(std::string_view& bytes) {
  if (bytes.size() < sizeof(T)) throw Error(ErrorKind::internal, "a PE's message is too short");
  T value;
  std::memcpy(&value, bytes.data(), sizeof(T));
  bytes.remove_prefix(sizeof(T));
  return value;
}

template <class T>
T from_bytes(std::string_view bytes) {
  return take<T>(bytes);
}

}  // namespace tilewire::comm
