#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "cuda/compile.h"
#include "runtime/private_folder.h"
#include "runtime/settings.h"

namespace tilewire::runtime {

/// Compiled kernels, a file each, shared by any number of one user's processes. An entry appears
/// whole, and holds its whole key and a checksum, so no collision, crash or damage gives a wrong
/// kernel. Only the constructor throws: what cannot be read or written only costs a compile.
class DiskCache {
 public:
  /// Throws what `PrivateFolder` does.
  explicit DiskCache(const Settings& settings);

  /// Null if the cache is off or cannot be used. Warns once of a folder that others could write.
  static std::shared_ptr<const DiskCache> open(const Settings& settings);

  /// Where the tuner keeps its timings, under the same conditions.
  static std::shared_ptr<const PrivateFolder> open_timings(const Settings& settings);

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
    const PrivateFolder& folder_;
    std::string name_;
    Descriptor file_;
    bool taken_ = false;
  };

 private:
  void trim(std::uintmax_t limit_bytes) const;

  PrivateFolder folder_;
  std::uintmax_t limit_bytes_;
};

}  // namespace tilewire::runtime
