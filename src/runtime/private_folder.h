#pragma once

#include <cstdint>
#include <ctime>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "support/descriptor.h"

namespace tilewire::runtime {

/// A folder that only this user and root can write. It is checked once it is open, and its files
/// are reached through that descriptor, so it does not matter who can rename the folders above it.
/// Once it is open, nothing throws.
class PrivateFolder {
 public:
  /// Makes it if need be. Throws `Error` if others could write it, and `std::system_error` if it
  /// cannot be opened. Where only the group could, as after a umask of 002, that right is removed.
  explicit PrivateFolder(const std::filesystem::path& path);

  /// Whether the constructor would remove the group's right. Throws what that would, also if the
  /// folder is missing, and changes nothing.
  static bool is_shared(const std::filesystem::path& path);

  /// Whether the group could write it until the constructor ran.
  [[nodiscard]] bool was_shared() const { return was_shared_; }

  /// Nothing for a file that is missing, or that someone else could have written.
  [[nodiscard]] std::optional<std::string> read(const std::string& name) const;
  /// The file appears whole, by a rename, or not at all.
  void write(const std::string& name, std::string_view bytes) const;
  /// How the name of a file ends while it is being written.
  static constexpr std::string_view kPartialSuffix = ".partial";

  /// For writing. It is made if need be.
  [[nodiscard]] Descriptor open(const std::string& name) const;
  void touch(const std::string& name) const;
  void remove(const std::string& name) const;

  struct File {
    std::string name;
    std::uintmax_t bytes;
    std::timespec modified;
  };
  [[nodiscard]] std::vector<File> files() const;

 private:
  Descriptor folder_;
  bool was_shared_ = false;
};

}  // namespace tilewire::runtime
