#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "cuda/compile.h"

namespace tilewire::runtime {

/// Compiled kernels, a file each, shared by any number of processes. An entry appears whole, by a
/// rename, and holds its whole key and a checksum, so no collision, crash or damage gives a wrong
/// kernel. Nothing here throws: a cache that cannot be read or written only costs a compile.
class DiskCache {
 public:
  DiskCache(std::filesystem::path folder, std::uintmax_t limit_bytes)
      : folder_(std::move(folder)), limit_bytes_(limit_bytes) {}

  [[nodiscard]] std::optional<cuda::Binary> load(std::string_view key) const;

  /// Also drops the entries that were used longest ago, to keep to the limit.
  void store(std::string_view key, const cuda::Binary& binary) const;

  /// The right to compile one entry, which spares others the same work. It ends with its holder,
  /// however that dies. Nothing but speed depends on it.
  class Claim {
   public:
    Claim(const DiskCache& cache, std::string_view key);
    ~Claim();
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;

    /// False only while someone else holds it.
    bool try_take();

   private:
    std::filesystem::path path_;
    int file_ = -1;
    bool taken_ = false;
  };

 private:
  [[nodiscard]] std::filesystem::path path_of(std::string_view key, std::string_view suffix) const;
  void trim() const;

  std::filesystem::path folder_;
  std::uintmax_t limit_bytes_;
};

}  // namespace tilewire::runtime
