#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>

#include "tilewire/error.h"

/// Messages between the processes of a job, which run the same version on the same kind of machine.
/// Kernel files and the disk cache are stored this way too, so the encoding must not change.
namespace tilewire {

/// Plain values as their bytes, and texts behind their length.
template <class... Fields>
std::string pack(const Fields&... fields) {
  std::string bytes;
  const auto append = [&bytes]<class T>(const T& field) {
    if constexpr (std::is_convertible_v<T, std::string_view>) {
      const std::string_view text = field;
      const std::uint64_t length = text.size();
      bytes.append(reinterpret_cast<const char*>(&length), sizeof(length)).append(text);
    } else {
      static_assert(std::is_trivially_copyable_v<T>);
      bytes.append(reinterpret_cast<const char*>(&field), sizeof(field));
    }
  };
  (append(fields), ...);
  return bytes;
}

/// Reads what `pack` wrote, in the same order.
class Unpacker {
 public:
  explicit Unpacker(std::string_view bytes) : rest_(bytes) {}

  template <class T>
  T value() {
    T field;
    std::memcpy(&field, take(sizeof(T)).data(), sizeof(T));
    return field;
  }
  std::string_view text() { return take(value<std::uint64_t>()); }
  [[nodiscard]] std::string_view rest() const { return rest_; }

 private:
  std::string_view take(std::size_t count) {
    if (count > rest_.size()) throw Error(ErrorKind::internal, "a PE's message is cut short");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  std::string_view rest_;
};

/// The one plain value that `bytes` starts with.
template <class T>
T unpack(std::string_view bytes) {
  return Unpacker(bytes).value<T>();
}

}  // namespace tilewire
