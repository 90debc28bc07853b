#pragma once

#include <cstdint>
#include <string_view>

namespace tilewire {

/// 64-bit FNV-1a. Unlike `std::hash`, it is the same in every build.
inline std::uint64_t fingerprint(std::string_view bytes) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  return hash;
}

}  // namespace tilewire
